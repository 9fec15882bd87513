"""Writes that skip their atomics: they give the same values, and are never taken while another writer can exist."""

import pickle
import sys
import threading
import weakref

import numba
import numpy as np
import pytest

import packedarray as pk
from packedarray_kernels.cpu.runtime import team
from packedarray_kernels.runtime.threads import HAS_GIL
from tests.support import random_values, slow_unless

SIZE = 1 << 15


def keys(rng):
    indices = rng.integers(-SIZE, SIZE, 5000)
    indices[:4] = 0, SIZE - 1, -1, -SIZE
    return [np.s_[::2], np.s_[-2::-3], np.s_[5::7], indices, np.repeat(indices, 20), rng.random(SIZE) < 0.4]


WIDTHS = [pk.bool_, pk.uint32, pk.int3, pk.int4, pk.uint5, pk.uint8, pk.uint12, pk.int16, pk.int25, pk.uint26]


@pytest.mark.parametrize("dtype", slow_unless([pk.uint12], WIDTHS), ids=str)
def test_an_array_of_our_own_gets_numpys_values_and_keeps_its_neighbours(dtype):
    rng = np.random.default_rng(dtype.bits)
    expected = random_values(rng, dtype, SIZE + 6)
    whole = pk.asarray(expected, dtype)
    for key in keys(rng):
        for values in (random_values(rng, dtype, expected[3:-3][key].shape), dtype.dtype.type(dtype.max)):
            expected[3:-3][key] = whole[3:-3][key] = values
            np.testing.assert_array_equal(whole, expected)
        np.testing.assert_array_equal(whole[3:-3][key], expected[3:-3][key])
    columns = rng.integers(0, 128, 40)
    for key in (np.s_[:, columns], np.s_[:, 1:], np.s_[::-1, ::6]):
        values = random_values(rng, dtype, expected[:SIZE].reshape(-1, 128)[key].shape)
        expected[:SIZE].reshape(-1, 128)[key] = whole[:SIZE].reshape(-1, 128)[key] = values
        np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize("dtype", slow_unless([pk.uint5], [*WIDTHS, pk.uint2, pk.int7, pk.int15]), ids=str)
def test_small_steps_and_columns_from_every_start(dtype, any_blocks):
    rng = np.random.default_rng(dtype.bits)
    expected = random_values(rng, dtype, 280_001)
    whole = pk.asarray(expected, dtype)
    for step in (2, 3, 4, 8, 32):
        for start in range(8):
            values = random_values(rng, dtype, expected[start::step].shape)
            expected[start::step] = whole[start::step] = values
            np.testing.assert_array_equal(whole, expected)
            np.testing.assert_array_equal(whole[start::step].copy(), values)


@pytest.mark.parametrize("step", slow_unless([2], [2, 3, 4, 8]))
def test_a_stepped_row_that_one_index_picks(step, rng):
    """An axis of one index is merged away, and the index must still count."""
    expected = random_values(rng, pk.uint5, (4, 9000 * step))
    a = pk.asarray(expected, pk.uint5)
    for rows in ([3], np.arange(4) == 2):
        expected[rows, ::step] = a[rows, ::step] = random_values(rng, pk.uint5, (1, 9000))
        np.testing.assert_array_equal(a, expected)
        np.testing.assert_array_equal(a[rows, ::step], expected[rows, ::step])


@numba.njit(nogil=True)
def count_changes(words, before, rounds):
    changes = 0
    for _ in range(rounds):
        changes += np.sum(words != before)
    return changes


@pytest.mark.slow
def test_a_reader_without_the_gil_sees_no_change_in_the_gaps(rng):
    a = pk.asarray(random_values(rng, pk.uint5, 1 << 15), pk.uint5)
    words, values, found = a._view.data, a[::2].unpack(), []
    a[::2] = values
    count_changes(words, words, 0)
    reader = threading.Thread(target=lambda: found.append(count_changes(words, words.copy(), 100_000)))
    reader.start()
    while reader.is_alive():
        a[::2] = values
    assert found == [0]


def test_the_last_of_duplicates_wins_across_batches():
    rng = np.random.default_rng(0)
    indices, values = rng.integers(0, 999, 2_500_000), random_values(rng, pk.uint12, 2_500_000)
    a, expected = pk.zeros(999, pk.uint12), np.zeros(999, np.uint16)
    a[indices] = expected[indices] = values
    np.testing.assert_array_equal(a, expected)


@numba.njit(nogil=True)
def count_up(a, rounds):
    """Store 1, 2, 3 and so on into element 1. Gives how often a value had changed just before the next."""
    lost = 0
    for k in range(rounds):
        lost += pk.atomic.exchange(a, 1, (k + 1) % 16) != k % 16
    return lost


def loses_a_store(a, other_name):
    """Write the even elements again and again, while a kernel on another thread writes element 1."""
    count_up(other_name, 0)
    found = []
    indices, values = np.zeros(1 << 14, np.int64), np.arange(1 << 14, dtype=np.uint8) % 16
    a[indices] = values
    thread = threading.Thread(target=lambda: found.append(count_up(other_name, 16 * 200_000)))
    thread.start()
    while thread.is_alive():
        a[indices] = values
    return found[0] > 0


HANDED_OUT = {
    "to a kernel": lambda a: a,
    "as a view to a kernel": lambda a: a[:8],
    "as words": lambda a: pk.frombuffer(a.words, a.dtype),
    "as a base": lambda a: pk.frombuffer(a[1:].base, a.dtype),
    "by pickle": lambda a: pickle.loads(pickle.dumps(a, 5, buffer_callback=(kept := []).append), buffers=kept),
}


@pytest.mark.parametrize("way", HANDED_OUT)
def test_memory_that_was_handed_out_keeps_its_atomics(way):
    a = pk.zeros(64, pk.uint4)
    other_name = HANDED_OUT[way](a)
    assert np.shares_memory(a, other_name)
    assert not loses_a_store(a, other_name)


@pytest.mark.skipif(not HAS_GIL or pk.get_num_threads() < 2, reason="needs a GIL, and two cores")
def test_control_memory_that_is_taken_unmarked_loses_a_store():
    arrays = (pk.zeros(64, pk.uint4) for _ in range(50))
    assert any(loses_a_store(a, pk.frombuffer(a._view.data, a.dtype)) for a in arrays)


def test_every_attribute_that_shares_the_memory_marks_it():
    sharing = []
    for name in (name for name in dir(pk.PackedArray) if not name.startswith("_")):
        a = pk.zeros((8, 8), pk.uint8)[1:]
        given = getattr(a, name, None)
        if isinstance(given, np.ndarray) and np.may_share_memory(given, a._view.data):
            sharing.append(name)
        assert bool(weakref.getweakrefcount(a._view.data)) == (name in sharing), name
    assert sharing == ["base", "words"]


def test_the_mark_keeps_no_memory_alive():
    a = pk.zeros(64, pk.uint4)
    words = weakref.ref(a.words.base)
    del a
    assert words() is None


@pytest.mark.slow
def test_a_call_is_not_alone_while_another_of_ours_runs_without_the_gil():
    """A scatter lets go of the GIL, and counts in an element next to the one that the main thread keeps storing."""
    a = pk.zeros(1 << 22, pk.uint12)
    at_zero, at_one, values = np.zeros(1 << 14, np.int64), np.ones(1_000_001, np.int64), np.arange(1 << 14) % 999
    a[at_zero] = values
    thread = threading.Thread(target=lambda: [pk.scatter(a, at_one, 1, op="add", overflow="wrap") for _ in range(5)])
    thread.start()
    while thread.is_alive():
        a[at_zero] = values
    assert a[1] == 5 * len(at_one) % 4096
    assert team.BOARD[-1] == 0, "a call was never counted out, so no later one can be alone"


def test_a_step_over_several_batches():
    a = pk.zeros(6_000_000, pk.uint25)
    values = np.arange(3_000_000, dtype=np.uint32)
    a[1::2] = values
    a[::2] = 7
    np.testing.assert_array_equal(a.reshape(-1, 2), np.stack([np.full_like(values, 7), values], 1))


@pytest.mark.slow
@pytest.mark.parametrize("lends", [False, True], ids=["alone to the end", "lent on the way"])
def test_another_thread_gets_a_turn_within_a_long_store(lends):
    a = pk.zeros((1 << 23, 7), pk.bool_)
    ends, halfway = a[:: len(a) - 1, 0], []
    a[:, :2] = ends.tolist()[0]
    finished = threading.Event()

    def watch():
        while not (halfway or finished.is_set()):
            first, last = ends.tolist()
            if first != last:
                halfway.append(a.words if lends else None)

    interval = sys.getswitchinterval()
    thread = threading.Thread(target=watch)
    try:
        sys.setswitchinterval(0.001)
        thread.start()
        for value in (True, False) * 5:
            a[:, :2] = value
            assert np.count_nonzero(a) == 2 * len(a) * value
    finally:
        finished.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert halfway
