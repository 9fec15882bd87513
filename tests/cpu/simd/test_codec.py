"""Each form of the codec at every width, and the checks that whole words make of sums and differences."""

import ctypes
import uuid

import numpy as np
import pytest

import packedarray as pk
from packedarray_kernels import cpu
from packedarray_kernels.core.element import Element
from packedarray_kernels.cpu.runtime import jit
from packedarray_kernels.cpu.simd import codec
from packedarray_kernels.cpu.simd.vectors import Pointer
from tests.guarded import guarded
from tests.support import assert_packed, random_values, slow_unless, wrapped

# The features that each form is written without. It then runs as this processor can.
WITHOUT = {"host": (), "no-vbmi": ("+avx512vbmi",), "no-avx512": ("+avx512",), "portable": ("+",)}
SLOW_RUNS = ["uint3", "int5", "uint5", "int6", "uint6", "int7"]
ODD_WIDTHS = ["int3", "uint7", *[pytest.param(name, marks=pytest.mark.slow) for name in SLOW_RUNS]]


@pytest.fixture(params=slow_unless(["host"], WITHOUT))
def compiled(request, monkeypatch):
    name, features = cpu.target()
    kept = frozenset(feature for feature in features if not feature.startswith(WITHOUT[request.param]))
    monkeypatch.setattr(jit, "target", lambda: (name, kept))
    monkeypatch.setattr(jit, "_cached", lambda name, make: make())
    return lambda emit: ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(jit.function_address(emit, uuid.uuid4()))


def stream(values, bits, order):
    places = np.arange(bits)[:: 1 if order == "little" else -1]
    return np.packbits((values[:, None] >> places & 1).astype(np.uint8), bitorder=order)


@pytest.mark.parametrize("bits", range(1, 33))
def test_a_group_is_unpacked_and_packed_within_its_bytes(compiled, rng, bits):
    group = codec.group_size(bits)
    cases = [("u", group, "little"), ("i", group, "little"), ("i" if bits % 4 < 2 else "u", 32, "little")]
    cases += [("i" if bits % 2 else "u", group, "big"), ("u" if bits % 4 < 2 else "i", group, "roomy")]
    for kind, count, place in cases:
        order, margin = ("little", codec.MARGIN) if place == "roomy" else (place, 0)
        element = Element(kind, bits)

        def emit(b, source: "Pointer", lanes: "Pointer", target: "Pointer", unique, case=(element, count, place)):
            element, count, place = case
            garbled = lanes.load(element.unpacked.bits, count)
            if place == "roomy":
                source, target = (codec.Roomy(b, at.handle) for at in (source, target))
            if place == "big":
                source, target = (codec.BigStream.at(at, bits) for at in (source, target))
            decoded = codec.decode(source, element, count, 16 if place == "roomy" else 8)
            lanes.store(decoded.resize(element.unpacked.bits))
            codec.encode(target, garbled, bits)

        lanes = rng.integers(0, 1 << 32, count).astype(f"{kind}{element.unpacked.bits // 8}")
        values = rng.integers(element.min, element.max + 1, count)
        size, expected = count * bits // 8, stream(lanes.astype(int), bits, order)
        source = guarded(margin + size + (codec.OVERREAD if bits & bits - 1 else 0), not margin)[margin:]
        target = guarded(size + (codec.OVERWRITE if margin else 0), True)[:size]
        source[:] = 255
        source[:size] = stream(values, bits, order)
        compiled(emit)(source.ctypes.data, lanes.ctypes.data, target.ctypes.data)
        assert lanes.tolist() == values.tolist()
        assert target.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["uint1", "int2", "uint2", "int4", "uint4", "int8", "uint8", "uint5", "int3"])
@pytest.mark.parametrize("ufunc", [np.add, np.subtract])
def test_a_store_refuses_exactly_the_results_that_do_not_fit(name, ufunc):
    dtype = pk.dtype(name)
    values = {value for edge in (dtype.min, 0, dtype.max) for value in range(edge - 2, edge + 3)}
    values = [value for value in values if dtype.min <= value <= dtype.max]
    for x in values:
        for y in values:
            a, exact = pk.full(131, x, dtype), ufunc(x, y)
            # The zeros that follow the last element need not fit.
            for other in (y, pk.full(131, y, dtype)):
                out = pk.zeros(131, dtype)
                if dtype.min <= exact <= dtype.max:
                    assert set(ufunc(a, other, out=out).tolist()) == {exact}
                else:
                    with pytest.raises(OverflowError):
                        ufunc(a, other, out=out)
                    assert not out.any()


@pytest.mark.parametrize("name", ["uint2", "uint3", "uint4", "uint8", "uint12"])
@pytest.mark.parametrize("size", [131, 512, 70_000, 1 << 17])
def test_one_bad_element_anywhere_leaves_the_target_unchanged(name, size):
    for place in (0, 77, size // 2, size - 2, size - 1):
        a = pk.ones(size, name)
        a[place] = 0
        with pytest.raises(OverflowError):
            a -= 1
        assert np.flatnonzero(a != 1).tolist() == [place]
        a[place] = 1
        a -= 1
        assert not a.any()


@pytest.mark.parametrize("bits", [3, 5, 7, 8, 13, 27])
@pytest.mark.parametrize(("start", "size"), [(0, 1), (0, 129), (8, 1024), (8, 40_000), (3, 40_000), (16, 1_000_003)])
def test_a_dense_store_changes_only_its_own_elements(rng, bits, start, size):
    x, y = rng.integers(0, 1 << bits - 1, (2, start + size + 70))
    a, b = (pk.asarray(values, f"uint{bits}") for values in (x, y))
    part = slice(start, start + size)
    assert np.array_equal(a[part] + b[part], x[part] + y[part])
    a[part] += b[part]
    x[part] += y[part]
    assert np.array_equal(a, x)


@pytest.mark.parametrize("name", ODD_WIDTHS)
@pytest.mark.usefixtures("wrapping")
def test_results_of_an_odd_width_that_are_never_unpacked(rng, name):
    dtype = pk.dtype(name)
    x, y = random_values(rng, dtype, (2, 30_001))
    a, b = pk.asarray(x, dtype), pk.asarray(y, dtype)
    for call in (np.subtract, np.maximum, lambda p, q: abs(p), lambda p, q: p + 3, lambda p, q: np.bitwise_count(p)):
        result = call(a, b)
        assert_packed(result, wrapped(call(x, y), result.dtype), result.dtype)
    a[8:] = 2
    assert_packed(a, [*x[:8], *[2] * (len(x) - 8)], dtype)


def every_pair(rng, dtype):
    """Each pair of values a few times, in random order, so that ties and borrows have all sorts of neighbours."""
    pairs = np.indices((1 << dtype.bits,) * 2).reshape(2, -1) + dtype.min
    return rng.permutation(np.tile(pairs, 1 + 40_000 // pairs.shape[1]), axis=1)


@pytest.mark.parametrize("name", [*ODD_WIDTHS, "int4", "uint4"])
def test_sums_and_extremes_of_every_pair_of_values(rng, name):
    dtype = pk.dtype(name)
    x, y = every_pair(rng, dtype)
    a, b = pk.asarray(x, dtype), pk.asarray(y, dtype)
    calls = [np.add, np.minimum, np.maximum, lambda p, q: p + 1]
    calls += [np.subtract, lambda p, q: -2 - p] if dtype.min else []
    for call in calls:
        for part in (np.s_[:], np.s_[3:-8], np.s_[8:139]):
            assert np.array_equal(call(a[part], b[part]), call(x[part], y[part]))


@pytest.mark.parametrize("name", ODD_WIDTHS)
@pytest.mark.parametrize("ufunc", [np.add, np.subtract])
def test_a_checked_sum_of_an_odd_width_faults_only_where_it_overflows(rng, name, ufunc):
    dtype = pk.dtype(name)
    x, y = every_pair(rng, dtype)
    exact = ufunc(x, y)
    fits = (dtype.min <= exact) & (exact <= dtype.max)
    a, b = pk.asarray(x[fits], dtype), pk.asarray(y[fits], dtype)
    out = pk.zeros(len(a), dtype)
    assert np.array_equal(ufunc(a, b, out=out), exact[fits])
    for place, (first, second) in enumerate(zip(x[~fits][:200], y[~fits], strict=False)):
        a[place], b[place] = first, second
        with pytest.raises(OverflowError):
            ufunc(a, b, out=out)
        a[place] = b[place] = 0
    assert np.array_equal(out, exact[fits])


@pytest.mark.parametrize("place", [np.s_[:, :], np.s_[::-1, 3:], np.s_[1:, 8:520]], ids=str)
def test_checked_results_are_held_for_any_dense_rows(rng, place):
    x = rng.integers(0, 8, (301, 1003))
    a = pk.asarray(x, pk.uint5)
    for array in (a, x):
        array[place] += array[0][place[1]].copy()
        flat = array.reshape(-1)
        flat[5:] += flat[:-5]
    assert np.array_equal(a, x)


@pytest.mark.parametrize("bits", [3, 7, 31])
def test_a_fill_starts_and_ends_anywhere(bits):
    a, expected = pk.zeros(40_000, f"uint{bits}"), np.zeros(40_000)
    for value, part in enumerate([np.s_[8:], np.s_[:512], np.s_[24:1048], np.s_[3:30_000], np.s_[40:20_520]], 1):
        a[part] = expected[part] = value
        assert np.array_equal(a, expected)


@pytest.mark.parametrize("bits", slow_unless([5], [3, 5, 6, 7, 9, 12, 15, 18, 23, 31]))
def test_equality_sees_each_bit_of_each_element(bits, rng):
    dtype = pk.dtype(f"int{bits}")
    x = random_values(rng, dtype, 3001)
    y = wrapped(x.astype(np.int64) ^ (rng.random(x.size) < 0.5) << rng.integers(0, bits, x.size), dtype)
    a, b = pk.asarray(x, dtype), pk.asarray(y, dtype)
    assert_packed(a == b, x == y, pk.bool_)
    assert_packed(a[1:] != b[1:], x[1:] != y[1:], pk.bool_)
