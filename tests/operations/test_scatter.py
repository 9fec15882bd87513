import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import assert_same, random_values

STORES = ["clear_set", "cas", "plain"]


@strategies.seeded
@given(strategies.embedded(), st.sampled_from(STORES), strategies.generators)
def test_scatter_and_gather_count_in_c_order(held, store, rng):
    size = held.values.size
    indices = rng.permutation(size)[: size // 2 + 1]
    indices -= size * rng.integers(0, 2, indices.size)
    assert_same(pk.gather(held.array, indices), held.values.take(indices))
    values = random_values(rng, held.dtype, indices.shape)
    pk.scatter(held.array, indices, values, store=store)
    held.values.put(indices, values)
    held.check()


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("dtype", [pk.bool_, pk.int4, pk.uint5], ids=str)
def test_a_parallel_scatter_loses_nothing(dtype, store, rng):
    a, values = pk.zeros(200_000, dtype), random_values(rng, dtype, 200_000)
    indices = np.arange(200_000).reshape(-1, 2).T.ravel()  # Each thread gets a half of every word.
    pk.scatter(a, indices, values[indices], store=store)
    np.testing.assert_array_equal(a, values)


@pytest.mark.parametrize("dtype", [pk.uint4, pk.uint7], ids=str)
def test_cas_leaves_a_written_value_and_plain_the_last(dtype):
    a, indices = pk.zeros(64, dtype), np.arange(1 << 18) % 64
    values = np.repeat(np.array([1, 1 << dtype.bits - 1], np.uint8), 1 << 17)
    pk.scatter(a, indices, values, store="cas")
    assert set(a.tolist()) <= set(values[[0, -1]])
    pk.scatter(a, indices, values[::-1], store="plain")
    assert set(a.tolist()) == {1}


def test_forms_of_indices_and_values(any_blocks, rng):
    indices, values = rng.permutation(3000).reshape(30, 100), random_values(rng, pk.int4, (30, 100))
    expected = np.zeros(3000, np.int8)
    expected[indices] = values
    for index_form, value_form in [
        (indices.astype(">i4"), values.astype(">f8")),
        (np.asfortranarray(indices), values.tolist()),
        (indices.astype(np.uint16)[::-1, ::-1], values.astype(np.int64)[::-1, ::-1]),
        (pk.asarray(indices, pk.uint12), pk.asarray(values, pk.int7)),
    ]:
        a = pk.zeros(3000)
        pk.scatter(a, index_form, value_form)
        np.testing.assert_array_equal(a, expected)
        out = np.zeros((100, 30), np.float32).T
        assert pk.gather(a, index_form, out=out) is out
        np.testing.assert_array_equal(out, np.asarray(value_form))


def test_drop_and_overflow_modes():
    a, indices = pk.zeros(4), [0, 4, -5, -1, 2**70]
    pk.scatter(a, indices, [9, 1, 1, -9, 1], mode="drop", overflow="saturate")
    assert a.tolist() == [7, 0, 0, -8]
    pk.scatter(a, np.array([1, 2**64 - 1], np.uint64), 9, mode="drop", overflow="wrap")
    assert pk.gather(a, [1, *indices], mode="drop").tolist() == [-7, 7, 0, 0, -8, 0]
    assert pk.gather(pk.zeros(0), [0], mode="drop").tolist() == [0]
    assert pk.gather(a, []).shape == (0,)


def test_bad_calls_write_nothing():
    a, out = pk.zeros(4), np.full(2, 5, np.int8)
    for indices, options, error in [
        ([0, 4], {}, IndexError),
        ([0, -5], {}, IndexError),
        ([0.0], {}, IndexError),
        ([True], {}, TypeError),
        ([0], {"store": "fast"}, ValueError),
        ([0], {"mode": "wrap"}, ValueError),
    ]:
        with pytest.raises(error):
            pk.scatter(a, indices, 1, **options)
    with pytest.raises(ValueError, match="broadcast"):
        pk.scatter(a, [0, 1], [1, 2, 3])
    with pytest.raises(TypeError, match="must be a PackedArray"):
        pk.scatter(out, [0], 1)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        pk.gather(a, [0, 4], out=out)
    assert (a.any(), out.tolist()) == (False, [5, 5])
