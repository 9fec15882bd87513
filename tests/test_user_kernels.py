"""A PackedArray in the user's own @njit functions."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import packedarray as pk
from tests.support import Embedded, assert_packed, random_values, run_python, wrapped


@numba.njit
def swap_all(a, new, old):
    for i in range(len(a)):
        row = a[i]
        for j in range(a.shape[1]):
            old[i, j] = a[i - len(a), np.uint8(j)]
            row[j - row.size] = new[i, j]


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(pk.bool_, "mid_byte"), (pk.bool8, "dense"), (pk.int4, "reversed"), (pk.int4, "odd_bit"), (pk.uint3, "transposed"),
     (pk.int16, "stepped"), (pk.int16, "padded"), (pk.uint32, "dense"), (pk.int32, "odd_bit")],
    ids=str,
)  # fmt: skip
def test_loads_and_stores(dtype, layout, rng):
    held = Embedded(random_values(rng, dtype, (5, 19)), dtype, layout, rng)
    new, old = rng.integers(-(2**40), 2**40, (5, 19)) * rng.integers(0, 2, (5, 19)), np.zeros((5, 19), np.int64)
    swap_all(held.array, new, old)
    np.testing.assert_array_equal(old, held.values)
    held.check(wrapped(new, dtype))


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int4, pk.uint12, pk.uint32], ids=str)
def test_a_load_has_the_unpacked_type(dtype):
    load = numba.njit(lambda a: a[0])
    load(pk.zeros(1, dtype))
    assert load.nopython_signatures[0].return_type == numba.from_dtype(dtype.dtype)


def test_attributes_rank_zero_and_returned_views():
    @numba.njit
    def inspect(a, one):
        one[()] = -2.9
        return a.shape, a.ndim, a.size, one.size, one[()], a[1, 2]

    a = pk.asarray(np.arange(24).reshape(2, 3, 4), pk.int6)
    *facts, row = inspect(a, a[0, 0, 1, ...])
    assert facts == [(2, 3, 4), 3, 24, 1, -2]
    assert_packed(row, [20, 21, 22, 23], pk.int6)
    assert np.shares_memory(row, a)
    assert a[0, 0].tolist() == [0, -2, 2, 3]


def test_boundscheck_is_honoured():
    @numba.njit(boundscheck=True)
    def poke(a, i, j):
        a[i, j] = a[i][j] + 1

    a = pk.zeros((2, 3))
    poke(a, -2, 2)
    for index in [(2, 0), (0, 3), (-3, 0)]:
        with pytest.raises(IndexError):
            poke(a, *index)
    assert a.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_what_cannot_work_does_not_compile():
    def store(a):
        a[0] = 1

    for function, array, message in [
        (store, pk.frombuffer(b"\0", pk.int4), "read-only"),
        (store, pk.zeros((2, 2)), "an integer for each"),
        (lambda a: a[0, 0], pk.zeros(2), "too many indices"),
        (lambda a: a[1:], pk.zeros(2), "only integers"),
        (lambda a: pk.atomic.add(a, 0, 1), pk.zeros(20, pk.uint3), "straddle"),
    ]:
        with pytest.raises(TypingError, match=message):
            numba.njit(function)(array)


def test_prange_and_cache(tmp_path):
    (tmp_path / "program.py").write_text(
        """
import numba, numpy as np, packedarray as pk

@numba.njit(parallel=True, cache=True)
def fill(a, counts):
    for j in numba.prange(a.shape[1]):
        for i in range(len(a)):
            row = a[i]
            row[j] = i + j
            pk.atomic.add(counts, i % 4, 1)

a, counts = pk.zeros((4000, 7), pk.uint3), pk.zeros(4, pk.uint16)
fill(a, counts)
assert np.array_equal(a, np.add.outer(range(4000), range(7)) % 8) and counts.tolist() == [7000] * 4
print(len(fill.stats.cache_hits))
"""
    )
    assert [run_python("import program", cwd=tmp_path).strip() for _ in range(2)] == ["0", "1"]


MODELS = {
    "add": lambda d, old, v: old + v,
    "sub": lambda d, old, v: old - v,
    "add_saturate": lambda d, old, v: min(max(old + v, d.min), d.max),
    "min": lambda d, old, v: min(old, v),
    "max": lambda d, old, v: max(old, v),
    "and_": lambda d, old, v: old & v,
    "or_": lambda d, old, v: old | v,
    "xor": lambda d, old, v: old ^ v,
    "exchange": lambda d, old, v: v,
    "cas": lambda d, old, expected, v: v if old == expected else old,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "compiled"),
    [(pk.int4, True), (pk.uint2, False), (pk.bool_, False), (pk.bool8, True), (pk.int32, False)],
    ids=str,
)
def test_atomics(name, dtype, compiled, rng):
    step = getattr(pk.atomic, name)
    if compiled:
        step = numba.njit(
            (lambda f: (lambda a, i, x, y: f(a, i, x, y)) if name == "cas" else lambda a, i, x: f(a, i, x))(step)
        )
    held = Embedded(random_values(rng, dtype, (3, 11)), dtype, "reversed", rng)
    if dtype.kind == "b" and name == "sub":
        with pytest.raises((TypeError, TypingError), match="not defined for bools"):
            step(held.array, (0, 0), 1)
        return
    for _ in range(300):
        index = (int(rng.integers(-3, 3)), int(rng.integers(11)))
        operands = [int(value) for value in random_values(rng, dtype, 1 + (name == "cas"))]
        if name == "add_saturate":
            operands = [int(rng.choice([operands[0], -operands[0], 2**63 - 1, -(2**63)]))]
        old = held.values[index]
        assert step(held.array, index, *operands) == old
        held.values[index] = wrapped(MODELS[name](dtype, int(old), *operands), dtype)
    held.check()


def test_atomics_from_python_refuse_bad_input():
    a = pk.zeros((2, 16), pk.uint4)
    for call, error, message in [
        (lambda: pk.atomic.add(pk.zeros(20, pk.uint3), 0, 1), ValueError, "straddle"),
        (lambda: pk.atomic.add(pk.frombuffer(bytearray(8), pk.uint4, 9, bit_offset=1), 0, 1), ValueError, "straddle"),
        (lambda: pk.atomic.add(a, (2, 0), 1), IndexError, "out of bounds"),
        (lambda: pk.atomic.add(a, 0, 1), IndexError, "for each"),
        (lambda: pk.atomic.exchange(a, (0, 0), 16), OverflowError, "0 to 15"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not a.any()
    spaced = pk.frombuffer(bytearray(8), pk.uint3, 16, bit_strides=(4,))
    assert (pk.atomic.sub(spaced, 7, 1), spaced[7]) == (0, 7)
