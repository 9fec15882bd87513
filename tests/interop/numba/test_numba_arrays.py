"""Slices, iteration, whole-array calls and new arrays in the user's own @njit functions."""

import ctypes
import mmap
import re
import sys

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import packedarray as pk
from packedarray_kernels import cpu
from tests.guarded import guarded
from tests.support import Embedded, assert_packed, random_values, run_python, slow_unless, wrapped


def test_slices_are_the_views_that_numpy_gives(rng):
    @numba.njit
    def views(a, start, stop, step):
        return a[start:stop:step], a[1, start:], a[..., :stop], a[None, ::step, -1], a.T[2:], a[0, 1, ...]

    held = Embedded(random_values(rng, pk.int3, (6, 9)), pk.int3, "padded", rng, "little")
    for bounds in [(1, 5, 2), (-2, -99, -1), (4, 2, 1), (99, 0, -3), (0, 2**62, 2**62)]:
        for view, expected in zip(views(held.array, *bounds), views.py_func(held.values, *bounds), strict=True):
            assert_packed(view, expected, pk.int3)
            assert not view.size or np.shares_memory(view, held.array)
    with pytest.raises(ValueError, match="step cannot be zero"):
        views(held.array, 0, 1, 0)


def test_assigning_to_slices(rng):
    @numba.njit
    def assign(a, row, other):
        a[1:, 2:] = a[:-1, :-2]
        a[0] = 2**40 + 3
        a[::-2, 1:] = row[1:]
        a[2:4, ::-1] = other[:2]
        other[2] = a[1]

    row = rng.integers(-99, 99, 150)
    for layout in ["mid_byte", "transposed"]:
        held, other = (
            Embedded(random_values(rng, pk.int3, (6, 150)), pk.int3, layout, rng, "little"),
            np.tile(row, (3, 1)),
        )
        expected, expected_other = held.values.astype(np.int64), other.copy()
        assign(held.array, row, other)
        assign.py_func(expected, row, expected_other)
        held.check(wrapped(expected, pk.int3))
        np.testing.assert_array_equal(other[2], wrapped(expected_other[2], pk.int3))
    with pytest.raises(ValueError, match="could not broadcast"):
        assign(held.array, row[:5], other)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_a_column_is_combined_with_another_without_reading_what_lies_between():
    @numba.njit
    def combine(a):
        a[:, 1] ^= a[::-1, 0]

    memory, page = guarded(3 * mmap.PAGESIZE, at_end=False), mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), ctypes.c_size_t(page), 0) == 0
    a = pk.frombuffer(memory, pk.uint4, (2, 2), bit_strides=(16 * page, 4))
    a[0], a[1] = [1, 4], [2, 8]
    combine(a)
    assert [a[0].tolist(), a[1].tolist()] == [[1, 6], [2, 9]]


def test_bitwise_updates_of_rows(rng):
    @numba.njit
    def update(a, row):
        a[0] ^= a[1]
        a[2, 1:] ^= a[2, :-1]
        a[3] ^= a[3]
        a[1:3, ::2] &= row[::2]
        last = a[-1]
        last |= 5

    row = rng.integers(-99, 99, 150)
    held = Embedded(random_values(rng, pk.int3, (5, 150)), pk.int3, "mid_byte", rng, "little")
    expected = held.values.astype(np.int64)
    update(held.array, row)
    update.py_func(expected, row)
    held.check(wrapped(expected, pk.int3))
    with pytest.raises(ValueError, match="could not broadcast"):
        update(held.array, row[:5])
    with pytest.raises(TypingError, match="takes integers or bools"):
        update(held.array, row / 2)
    with pytest.raises(TypingError, match="takes bools"):
        update(pk.zeros((5, 150), pk.bool_), row)


@numba.njit
def weighted_sums(a):
    by_index = by_iteration = 0
    for i in range(len(a)):
        by_index += np.int64(a[i]) * (i + 1)
    for i, value in enumerate(a):
        by_iteration += np.int64(value) * (i + 1)
    return by_index, by_iteration


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", slow_unless([pk.int6, pk.uint7], [pk.int6, pk.uint7, pk.int13, pk.uint24]), ids=str)
def test_loops_load_from_every_bit_offset(dtype, rng):
    """The buffers end at each distance from a page that cannot be read."""
    for data in (guarded(400 + gap, at_end=True)[:400] for gap in range(0, 44, 4)):
        data[:] = rng.integers(0, 256, 400)
        for spare in range(32):
            a = pk.frombuffer(data, dtype, 100, bit_offset=3200 - 100 * dtype.bits - spare)
            for view in (a, a[::-1]):
                assert weighted_sums(view) == (view.unpack(np.int64) @ np.arange(1, 101),) * 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", slow_unless([pk.uint4, pk.int7], [pk.uint4, pk.int7, pk.int13, pk.uint24]), ids=str)
def test_a_loop_that_looks_back_reads_nothing_before_its_buffer(dtype, rng):
    @numba.njit
    def weighted(a, lag):
        total = 0
        for i in range(len(a)):
            total += i * a[i - lag]
        return total

    for gap in range(0, 36, 4):
        a = pk.frombuffer(guarded(400, at_end=False)[gap:], dtype, 100)
        a[...] = values = random_values(rng, dtype, 100)
        for lag in range(9):
            assert weighted(a, lag) == np.roll(values, lag) @ np.arange(100)


@pytest.mark.skipif("+avx2" not in cpu.target()[1], reason="the choice to vectorise is LLVM's, for each processor")
@pytest.mark.parametrize("dtype", [pk.int4, pk.int13], ids=str)
def test_loops_over_a_dense_array_are_vector_code(dtype):
    @numba.njit
    def by_index(a):
        rises = 0
        for i in range(1, len(a)):
            rises += a[i] > a[i - 1]
        return rises

    @numba.njit
    def by_iteration(a):
        total = 0
        for value in a:
            total += value
        return total

    for kernel, expected in [(by_index, 50), (by_iteration, -50)]:
        assert kernel(pk.asarray([-3, 2] * 50, dtype)) == expected
        code = kernel.inspect_llvm(kernel.signatures[0])
        assert re.search(r"lshr <\d+ x i64> %broadcast|llvm.fshl.v\d+i64", code)
        assert "llvm.masked.gather" not in code


def test_a_generator_loads_in_a_loop():
    @numba.njit
    def from_second(a):
        for i in range(1, len(a)):
            yield a[i]

    assert list(from_second(pk.asarray([1, -2, 3], pk.int3))) == [-2, 3]


def test_loops_load_from_any_start(rng):
    @numba.njit
    def weighted(a, start, stop):
        total = 0
        for row in range(len(a)):
            for i in range(start, stop):
                if i == 7:
                    continue
                total += (row + i) * a[row, i] + a[row, i - 3] - a[row, 2 + row + i]
                start = i
            start = -row
        return total

    held = Embedded(random_values(rng, pk.int13, (3, 90)), pk.int13, "odd_bit", rng, "little")
    for bounds in [(0, 80), (5, 77), (-50, 9), (9, 9)]:
        assert weighted(held.array, *bounds) == weighted.py_func(held.values.astype(np.int64), *bounds)


def test_reductions_and_attributes(rng):
    @numba.njit
    def describe(a):
        weighted = 0
        for row in a:
            weighted = 3 * weighted + row.sum()
        return weighted, np.sum(a), a.min(), np.max(a), a.any(), a.all(), np.count_nonzero(a), a.mean(), sum(a[0])

    @numba.njit
    def facts(a, dtype):
        unpacked = np.zeros(1, a.dtype.dtype)
        return a.dtype, a.dtype.bits, a.dtype.min, dtype.max, a.dtype == dtype, a.nbytes, unpacked.itemsize

    for values in [random_values(rng, pk.int5, (4, 77)), np.full((2, 3), -16), np.zeros((3, 70), int)]:
        a = Embedded(values, pk.int5, "padded", rng, "little").array
        assert describe(a) == describe.py_func(values)
    with pytest.raises(ValueError, match="zero-size array"):
        describe(a[:, :0])
    assert facts(a, pk.uint9) == (pk.int5, 5, -16, 511, False, 132, 1)


def test_new_arrays():
    @numba.njit
    def make(n, a):
        made, like, copied = pk.zeros((n, 3), pk.uint3), np.zeros_like(a), a[::-1].copy()
        made[-1:] = 13
        like.fill(9)
        return made, like, copied, pk.zeros(n, "bool"), np.zeros_like(a, np.float32), a.unpack()

    a = pk.asarray([1, -2, 3], pk.int4)
    made, like, copied, flags, floats, unpacked = make(2, a)
    assert_packed(made, [[0, 0, 0], [5, 5, 5]], pk.uint3)
    assert_packed(like, [-7] * 3, pk.int4)
    assert_packed(copied, [3, -2, 1], pk.int4)
    assert_packed(flags, [False] * 2, pk.bool_)
    assert (floats.dtype, floats.tolist(), unpacked.dtype, unpacked.tolist()) == ("f4", [0] * 3, "i1", [1, -2, 3])
    assert (made.words.tolist(), made.flags.writeable, make(0, a)[0].shape) == ([0o555000], True, (0, 3))
    for n, message in [(-1, "negative dimensions"), (2**61, "too big")]:
        with pytest.raises(ValueError, match=message):
            make(n, a)


def test_copyto_checks_before_it_writes():
    @numba.njit
    def copy(a, values, out):
        pk.copyto(a[0], values)
        pk.copyto(a[1], values * 100, overflow="saturate")
        a[1].unpack(out=out)

    a, out = pk.zeros((2, 70), pk.uint3), np.zeros(70, np.float32)
    for bad, error in [(8, OverflowError), (-1, OverflowError), (np.nan, ValueError)]:
        with pytest.raises(error):
            copy(a, np.append(np.ones(69), bad), out)
    assert not a.any()
    copy(a, np.tile([7.9, -0.5], 35), out)
    assert a.tolist() == [[7, 0] * 35] * 2 == [out.tolist()] * 2
    with pytest.raises(ValueError, match="shape"):
        copy(a, np.ones(70), out[1:].copy())


def test_conversions_raise_as_they_do_in_python():
    @numba.njit
    def convert(a, way, out):
        if way == 0:
            return a.astype(pk.uint4).unpack()
        return a.unpack(np.uint8) if way == 1 else a.unpack(out=out)

    @numba.njit
    def cast(a):
        return a.astype(pk.uint4, overflow="wrap")[0], np.array(a, np.uint8)[0], np.asarray(a, np.uint8)[0]

    a, out = pk.asarray([300, 7], pk.uint12), np.zeros(2, np.uint8)
    for way in range(3):
        with pytest.raises(OverflowError, match="out of range"):
            convert(a, way, out)
        assert not out.any()
        assert convert(a[1:], way, out[1:].copy()).tolist() == [7]
    assert cast(a) == (12, 44, 44)
    with pytest.raises(OverflowError, match="out of range for uint64"):
        numba.njit(lambda a: a.unpack(np.uint64))(pk.asarray([-1], pk.int4))


def test_each_store_has_its_own_atomics(rng):
    for mode, used in [("clear_set", {"atomicrmw and"}), ("cas", {"cmpxchg"}), ("plain", set())]:
        store = numba.njit(lambda a, i, value: pk.store(a, (1, i), value, store=mode), boundscheck=True)  # noqa: B023
        held = Embedded(random_values(rng, pk.int5, (2, 9)), pk.int5, "mid_byte", rng, "little")
        for i in range(-9, 0):
            store(held.array, i, 7 * i)
        held.check([held.values[0], wrapped(7 * np.arange(-9, 0), pk.int5)])
        assert set(re.findall("atomicrmw and|cmpxchg", store.inspect_llvm(store.signatures[0]))) == used
        with pytest.raises(IndexError):
            store(held.array, 9, 0)


def test_what_does_not_compile_says_what_to_write():
    def add_in_place(a):
        a[1:] += 1

    flags = pk.zeros(1)

    for function, message in [
        (lambda a: a + 1, r"a\.unpack\(out=buffer\)"),
        (add_in_place, r"a\.unpack\(out=buffer\)"),
        (lambda a: np.maximum(a, 1), "no maximum for packed arrays"),
        (lambda a: a.argmax(), "no argmax in a kernel: loop over"),
        (lambda a: a.sum(axis=0), r"as in a\[i\]\.sum\(\)"),
        (lambda a: a[np.ones(4, np.bool_)], "loop over an array of indices or a mask"),
        (lambda a: pk.scatter(a, a, 1), "loop over the indices"),
        (lambda a: pk.copyto(a, [1, 2]), "to np.array first"),
        (lambda a: pk.copyto(a, 1, overflow="clip"), "'raise', 'wrap', 'saturate'"),
        (lambda a: pk.store(a, 0, 1, store=str(len(a))), "constant string"),
        (lambda a: pk.zeros(3, np.float32), "not a packed dtype"),
        (lambda a: pk.zeros(3, device="cuda"), r"takes \(shape, dtype\)"),
        (lambda a: flags[0], "pass it as an argument"),
        (lambda a: a.unpack(out=a), "out must be a NumPy array"),
    ]:
        with pytest.raises(TypingError, match=message):
            numba.njit(function)(pk.zeros(4))


@pytest.mark.slow
def test_rows_in_prange_from_the_cache_and_without_leaks(tmp_path):
    """The kernel is passed no packed array, and Numba is imported last, so nothing has told it about them."""
    (tmp_path / "program.py").write_text(
        """
import packedarray as pk
import numba, numpy as np

@numba.njit(parallel=True, cache=True)
def table(n):
    a, b = pk.zeros((n, 71), pk.uint3), pk.zeros((n, 71), pk.uint3)
    for i in numba.prange(n):
        row = pk.zeros(71, pk.uint3)
        for j in range(71):
            pk.store(row, j, i + j, "plain")
        a[i] = row
        b[i, 1:] = a[i, :-1]
    return b, np.sum(a)

b, total = table(999)
expected = np.add.outer(range(999), range(71)) % 8
assert np.array_equal(b[:, 1:], expected[:, :-1]) and total == expected.sum()
del b
counts = numba.core.runtime.rtsys.get_allocation_stats()
print(len(table.stats.cache_hits), counts.alloc > 999, counts.alloc - counts.free)
"""
    )
    printed = [run_python("import program", cwd=tmp_path, NUMBA_NRT_STATS="1").split() for _ in range(2)]
    assert printed == [["0", "True", "0"], ["1", "True", "0"]]
