"""Packing, unpacking, conversion and the overflow rules."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import ALL_DTYPES, LAYOUTS, SOME_DTYPES, Embedded, assert_packed, bits_of, random_values, wrapped


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_storage_is_one_little_endian_stream(dtype, rng):
    for size in (0, 1, 31, 513, 70001):
        values = random_values(rng, dtype, size)
        a = pk.asarray(values, dtype)
        stream = np.zeros(-(-size * dtype.bits // 32) * 32, np.uint8)
        stream[: size * dtype.bits] = bits_of(values, dtype.bits).ravel()
        assert a.words.tobytes() == np.packbits(stream, bitorder="little").tobytes()
        assert (a.words.dtype, a.nbytes, a.bit_strides) == (np.uint32, -(-size * dtype.bits // 8), (dtype.bits,))
        np.testing.assert_array_equal(a.unpack(), values, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_every_layout_reads_and_writes_only_its_elements(dtype, layout, rng, any_blocks):
    for shape in [(40003,), (3, 9001), (700, 7), (5, 33, 65)]:
        held = Embedded(random_values(rng, dtype, shape), dtype, layout, rng)
        assert_packed(held.array, held.values, dtype)
        assert_packed(held.array.copy(), held.values, dtype)
        new = random_values(rng, dtype, shape)
        held.array[...] = new
        held.check(new)
        held.array[...] = pk.asarray(held.values[:1], dtype)
        held.check(np.broadcast_to(held.values[:1], shape))
        held.array[...] = pk.asarray(new[..., :1], dtype)
        held.check(np.broadcast_to(new[..., :1], shape))
        held.array.fill(dtype.max)
        held.check(np.full(shape, dtype.max))


@strategies.seeded
@given(strategies.embedded(), strategies.dtypes, st.sampled_from(["wrap", "saturate", "raise"]))
def test_astype_between_packed_dtypes(source, dtype, overflow):
    wide = source.values.astype(np.int64)
    clipped = wide if dtype.kind == "b" else wide.clip(dtype.min, dtype.max)
    if overflow == "raise" and (clipped != wide).any():
        with pytest.raises(OverflowError):
            source.array.astype(dtype, overflow=overflow)
    else:
        expected = wrapped(clipped if overflow == "saturate" else wide, dtype)
        assert_packed(source.array.astype(dtype, overflow=overflow), expected, dtype)


@pytest.mark.parametrize("source", ["i1", "u1", "i2", "u4", "i8", "u8", ">i2", ">u8", "f2", "f4", ">f8", "g", "O"])
@pytest.mark.parametrize("dtype", [pk.int4, pk.uint3, pk.uint12, pk.int32], ids=str)
def test_overflow_rules_for_every_source_dtype(source, dtype):
    kind = np.dtype(source)
    limits = np.iinfo(kind) if kind.kind in "iu" else np.iinfo("i2" if source == "f2" else "i8")
    edges = [0, 1, dtype.min, dtype.min - 1, dtype.max, dtype.max + 1, limits.min, limits.max]
    values = np.array([edge for edge in edges if limits.min <= edge <= limits.max] * 90, kind)
    exact = [int(value) for value in values]
    span = 1 << dtype.bits
    assert pk.asarray(values, dtype, overflow="wrap").tolist() == [(v - dtype.min) % span + dtype.min for v in exact]
    assert pk.asarray(values, dtype, overflow="saturate").tolist() == [min(max(v, dtype.min), dtype.max) for v in exact]
    for value, number in zip(values[:8], exact, strict=False):
        one_bad = np.zeros(700, kind)
        one_bad[-1] = value
        if dtype.min <= number <= dtype.max:
            assert pk.asarray(one_bad, dtype)[-1] == number
        else:
            with pytest.raises(OverflowError, match=f"out of range for {dtype}"):
                pk.asarray(one_bad, dtype)


def test_floats_truncate_toward_zero():
    assert pk.asarray([7.9, -8.9, -0.5], pk.int4).tolist() == [7, -8, 0]
    assert pk.asarray([-0.9, Fraction(7, 2)], pk.uint4).tolist() == [0, 3]
    assert pk.asarray([0.5, 0.0], pk.bool_).tolist() == [True, False]
    assert pk.asarray([np.inf, -np.inf], pk.int4, overflow="saturate").tolist() == [7, -8]
    with pytest.raises(OverflowError, match="inf"):
        pk.asarray([np.inf, 1], pk.int4, overflow="wrap")


def test_huge_python_integers_keep_their_low_bits():
    assert pk.asarray([2**63 + 1, -1], pk.int4, overflow="wrap").tolist() == [1, -1]
    assert pk.asarray([10**5000 + 3, -(2**70)], pk.int4, overflow="saturate").tolist() == [7, -8]
    with pytest.raises(OverflowError, match="int4"):
        pk.asarray([10**5000, 0], pk.int4)


@pytest.mark.parametrize("overflow", ["raise", "wrap", "saturate"])
@pytest.mark.parametrize("dtype", [pk.int4, pk.bool_], ids=str)
def test_nan_is_always_refused(dtype, overflow):
    a = pk.zeros(3, dtype)
    for values in ([1, 1, np.nan], np.nan, np.array([1, 1, np.nan], object)):
        with pytest.raises(ValueError, match="NaN"):
            pk.copyto(a, values, overflow=overflow)
    assert not a.any()


@pytest.mark.parametrize("last", [np.int8(8), np.int64(-9), 8.0])
def test_a_failed_store_writes_nothing(last, any_blocks):
    a, values = pk.zeros(300_000, pk.int4), np.ones(300_000, type(last))
    values[-1] = last
    for write in (
        lambda: pk.copyto(a, values),
        lambda: pk.copyto(a, pk.asarray(values, pk.int6)),
        lambda: a.__setitem__(np.arange(a.size), values),
        lambda: a.__setitem__(np.ones(a.size, bool), values),
        lambda: pk.scatter(a, np.arange(a.size), values),
        lambda: np.copyto(a, values, "unsafe", where=values != 0),
    ):
        with pytest.raises(OverflowError):
            write()
    assert not a.words.any()


@pytest.mark.parametrize("values", [["1"], [1j], [None], "12", np.array(["2026"], "M8[Y]"), np.array([1], "m8[s]")])
def test_values_that_are_not_real_numbers_are_refused(values):
    with pytest.raises(TypeError, match="cannot pack"):
        pk.asarray(values, pk.int4)


def test_awkward_inputs_give_the_same_result(rng):
    plain = random_values(rng, pk.int12, (70, 130))
    frozen, unaligned = plain.copy(), np.zeros(plain.nbytes + 1, np.uint8)[1:].view(np.int16).reshape(plain.shape)
    frozen.flags.writeable, unaligned[...] = False, plain
    forms = [plain.astype(">i2"), np.asfortranarray(plain), plain.repeat(2, 1)[:, ::2], plain[::-1].copy()[::-1]]
    for form in [*forms, frozen, unaligned, plain.tolist()]:
        assert pk.asarray(form, pk.int12).tobytes() == pk.asarray(plain, pk.int12).tobytes()
    assert pk.asarray(np.array([2, 0, 255], np.uint8).view(bool), pk.int4).tolist() == [1, 0, 1]
    assert_packed(pk.asarray(np.int8(-3), pk.int4), -3, pk.int4)
    assert pk.asarray(np.empty((0, 3)), pk.int4).shape == (0, 3)


def test_asarray_keeps_the_dtype_and_the_array():
    a = pk.asarray(np.array([1, 2], ">i2"))
    assert a.dtype is pk.int16
    assert pk.asarray(a) is pk.asarray(a, pk.int16, device="CPU") is a
    with pytest.raises(TypeError, match=r"int64.*pk.min_dtype"):
        pk.asarray([1, 2])


@pytest.mark.parametrize("target", ["?", "i1", "u1", "i4", ">i4", "u8", "f2", "f4", "f8", "c8", "O"])
@pytest.mark.parametrize("dtype", [pk.bool_, pk.int3, pk.uint12, pk.uint32], ids=str)
def test_unpack_casts_as_numpy_does(dtype, target, rng):
    values = random_values(rng, dtype, (9, 301))
    a = pk.asarray(values, dtype)
    with np.errstate(over="ignore"):
        expected = values.astype(target)
        np.testing.assert_array_equal(a.unpack(target), expected, strict=True)
        for out in (np.zeros((301, 9), target).T, np.zeros((9, 602), target)[:, ::2]):
            assert a.unpack(out=out) is out
            np.testing.assert_array_equal(out, expected)


def test_unpack_checks_out():
    a, frozen = pk.zeros(4), np.zeros(4, np.int8)
    frozen.flags.writeable = False
    for out, error in [(np.zeros(5), ValueError), (frozen, ValueError), ([0] * 4, TypeError), (a, TypeError)]:
        with pytest.raises(error):
            a.unpack(out=out)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(a, copy=False)


def test_unpacking_over_the_array_itself(rng):
    buffer = rng.integers(0, 256, 40000, np.uint8)
    a = pk.frombuffer(buffer, pk.uint4, 40000)
    expected = a.unpack()
    np.testing.assert_array_equal(a.unpack(out=buffer), expected)


def test_astype_to_numpy_dtypes():
    a = pk.asarray([-300, 5], pk.int12)
    for name in ("int8", "i1", np.int8):
        np.testing.assert_array_equal(a.astype(name), np.array([-44, 5], np.int8), strict=True)
    assert a.astype(np.uint8, overflow="saturate").tolist() == [0, 5]
    assert a.astype(">u2", overflow="saturate").tolist() == [0, 5]
    assert a.astype("int4").dtype is pk.int4
    assert a.astype(pk.int12, copy=False) is a
    with pytest.raises(OverflowError, match="-300"):
        a.astype(np.int8, overflow="raise")
    with pytest.raises(TypeError, match="'safe'"):
        a.astype(pk.int11, casting="safe")
    with pytest.raises(ValueError, match="overflow must be one of"):
        a.astype(pk.int4, overflow="clip")


@pytest.mark.parametrize("dtype", [pk.dtype("bool2"), pk.bool8, pk.dtype("bool32")], ids=str)
def test_any_nonzero_wide_bool_is_true(dtype):
    a = pk.asarray([2, 0, 3, 1] * 200, pk.dtype(f"uint{dtype.bits}")).view(dtype)
    plain = np.array([True, False, True, True] * 200)
    assert_packed(a, plain, dtype)
    assert_packed(~a, ~plain, dtype)
    assert (a[0], a.sum(), a.max(), pk.bincount(a).tolist()) == (True, 600, True, [200, 600])
    assert pk.hamming(a, pk.asarray(plain, dtype)) == 0
    assert (a & pk.ones(800, dtype)).tolist() == (a == True).tolist() == plain.tolist()  # noqa: E712
    assert pk.gather(a, [0], out=np.zeros(1, np.int8)).tolist() == [1]
