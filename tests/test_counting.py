"""bincount, hamming, lookup, nonzero, unique and sort."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import SOME_DTYPES, Embedded, assert_packed, assert_same, random_values

countable = st.sampled_from([*SOME_DTYPES[:8], pk.uint5, pk.dtype("bool2")])
some = st.sampled_from(SOME_DTYPES)


def _histogram(values, dtype, axis):
    matches = values[..., None] == np.arange(dtype.min, dtype.max + 1)
    return matches.sum(tuple(range(values.ndim)) if axis is None else axis % values.ndim)


@strategies.seeded
@given(strategies.embedded(countable), st.data())
def test_bincount(any_blocks, held, data):
    axis = data.draw(st.sampled_from([None, *range(-held.values.ndim, held.values.ndim)]))
    assert_same(pk.bincount(held.array, axis=axis), _histogram(held.values, held.dtype, axis))


@pytest.mark.parametrize("dtype", [pk.uint2, pk.int4, pk.int6], ids=str)
def test_bincount_of_large_rows_and_columns(dtype, rng, any_blocks):
    for shape in [(3, 50_001), (3001, 90)]:
        held = Embedded(random_values(rng, dtype, shape), dtype, "padded", rng)
        for axis in (None, 0, 1):
            assert_same(pk.bincount(held.array, axis=axis), _histogram(held.values, dtype, axis))


def test_bincount_limits():
    with pytest.raises(ValueError, match="at most 16 bits"):
        pk.bincount(pk.zeros(1, pk.uint17))
    with pytest.raises(ValueError, match="negative"):
        np.bincount(pk.asarray([-1], pk.int4))
    with pytest.raises(ValueError):
        np.bincount(pk.zeros((2, 2)))
    for dtype in (pk.int4, pk.uint20):
        assert_same(np.bincount(pk.asarray([2, 0, 2], dtype), minlength=4), np.array([1, 0, 2, 0]))


@strategies.seeded
@given(strategies.embedded(some, strategies.shapes(min_dims=1)), st.data())
def test_hamming_and_array_equal(any_blocks, first, data):
    shape = first.values.shape
    shapes = st.sampled_from([shape, shape[-1:], (2, *[1] * len(shape[1:]), shape[-1]), ()])
    second = data.draw(strategies.embedded(st.just(first.dtype) | some, shapes))
    expected = (first.values != second.values).sum(axis=-1)
    for a, b in [(first.array, second.array), (first.array, second.values), (first.values, second.array)]:
        assert_same(pk.hamming(a, b), expected)
        assert np.array_equal(a, b) == np.array_equal(first.values, second.values)
    assert np.array_equal(first.array, first.array.copy())


@strategies.seeded
@given(
    strategies.embedded(countable),
    st.sampled_from(["u1", "f2", "f4", ">f8", "c16", "U3", "O"]),
    st.sampled_from([(), (3,)]),
)
def test_lookup(held, dtype, entry):
    table = np.arange((held.dtype.max + 1) * int(np.prod(entry))).reshape(-1, *entry).astype(dtype)
    expected = np.asarray(table[held.values.astype(np.intp), ...])
    np.testing.assert_array_equal(pk.lookup(table, held.array), expected, strict=True)


@pytest.mark.parametrize("dtype", [pk.bool_, pk.uint2, pk.int4, pk.uint8, pk.uint12, pk.uint20], ids=str)
def test_lookup_in_bulk(dtype, rng):
    values = random_values(rng, dtype, (7, 9001))
    table, out = rng.random(dtype.max - dtype.min + 1, np.float32), np.zeros((9001, 7)).T
    assert_same(pk.lookup(table, pk.asarray(values, dtype)), table[values.astype(int)])
    assert pk.lookup(table, pk.asarray(values, dtype), out=out) is out
    np.testing.assert_array_equal(out, table[values.astype(int)])


def test_a_short_table_is_checked():
    out = np.zeros(2)
    assert pk.lookup([5, 6, 7], pk.asarray([2, -3], pk.int4)).tolist() == [7, 5]
    with pytest.raises(IndexError, match="value 3 is out of bounds for a table of 3"):
        pk.lookup([5, 6, 7], pk.asarray([0, 3], pk.uint4), out=out)
    assert not out.any()


@strategies.seeded
@given(strategies.embedded(some, strategies.shapes(min_dims=1)), st.data())
def test_nonzero_unique_and_sort(held, data):
    a, values = held.array, held.values
    for function in (np.nonzero, np.where, lambda x: np.unique(x, return_counts=True), lambda x: [np.argwhere(x)]):
        for actual, expected in zip(function(a), function(values), strict=True):
            assert_same(actual, expected)
    axis = data.draw(st.integers(-1, values.ndim - 1))
    assert_packed(np.sort(a, axis=None), np.sort(values, axis=None), held.dtype)
    a.sort(axis)
    held.check(np.sort(values, axis))


@pytest.mark.parametrize("density", [0, 0.01, 0.9])
def test_nonzero_in_parallel(density, rng):
    values = rng.random((3, 1_500_001)) < density
    assert_same(np.flatnonzero(pk.asarray(values)[:, 1:]), np.flatnonzero(values[:, 1:]))


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int4, pk.int12], ids=str)
def test_sort_by_counting(dtype, rng):
    values = random_values(rng, dtype, (2, 300_001))
    a = pk.asarray(values, dtype)
    assert_packed(np.sort(a, axis=None), np.sort(values, axis=None), dtype)
    a.T.sort(axis=0)
    assert_packed(a, np.sort(values), dtype)
