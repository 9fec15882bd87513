"""sort and unique."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import SOME_DTYPES, assert_packed, assert_same, random_values

some = st.sampled_from(SOME_DTYPES)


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


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int4, pk.int12], ids=str)
def test_sort_by_counting(dtype, rng):
    values = random_values(rng, dtype, (2, 300_001))
    a = pk.asarray(values, dtype)
    assert_packed(np.sort(a, axis=None), np.sort(values, axis=None), dtype)
    a.T.sort(axis=0)
    assert_packed(a, np.sort(values), dtype)
