"""`pk.store`, slices and iteration in the user's own `@cuda.jit` kernel."""

import numpy as np
import pytest
from numba import cuda

import packedarray as pk
from tests.cuda.support import Pair, assert_holds, on_host, wrapped


def test_neighbours_survive_atomic_stores_and_not_plain_ones():
    @cuda.jit
    def store(a):
        k = cuda.grid(1)
        pk.store(a, (0, k), k | 1)
        pk.store(a, (1, k), k | 1, store="cas")
        pk.store(a, (2, k), k | 1, "plain")
        if k % 32 == 10:  # It lies in two words, which no other thread writes.
            pk.store(a, (3, k), k | 1, store="plain")

    a, values = pk.zeros((4, 128), pk.int3, device="cuda"), wrapped(np.arange(128) | 1, "int3")
    store[1, 128](a)
    assert_holds(a[:2], [values] * 2)
    assert (on_host(a[2]) != values).any()
    assert_holds(a[3], np.where(np.arange(128) % 32 == 10, values, 0))


def test_slices_iteration_and_dtypes():
    @cuda.jit
    def weigh(a, totals):
        k = cuda.grid(1)
        totals[k] = a.dtype.bits
        for value in a.T[k, ::-2]:
            totals[k] = 3 * totals[k] + value

    pair, totals = Pair("int5", (5, 32)), cuda.device_array(32, np.int64)
    weigh[1, 32](pair.packed, totals)
    assert_holds(totals, 5 * 27 + np.array([9, 3, 1]) @ pair.expected[::-2])


def test_whole_array_calls_say_what_to_write():
    with pytest.raises(Exception, match="one element at a time: write a loop"):
        cuda.jit(lambda a: a.fill(1))[1, 1](pk.zeros(4, device="cuda"))
