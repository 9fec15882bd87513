"""bincount, hamming and array_equal."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import SOME_DTYPES, Embedded, assert_same, random_values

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
@pytest.mark.slow
def test_hamming_and_array_equal(any_blocks, first, data):
    shape = first.values.shape
    shapes = st.sampled_from([shape, shape[-1:], (2, *[1] * len(shape[1:]), shape[-1]), ()])
    second = data.draw(strategies.embedded(st.just(first.dtype) | some, shapes))
    expected = (first.values != second.values).sum(axis=-1)
    for a, b in [(first.array, second.array), (first.array, second.values), (first.values, second.array)]:
        assert_same(pk.hamming(a, b), expected)
        assert np.array_equal(a, b) == np.array_equal(first.values, second.values)
    assert np.array_equal(first.array, first.array.copy())


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int4, pytest.param(pk.uint20, marks=pytest.mark.slow)], ids=str)
def test_bincount_with_weights_has_numpys_bits(rng, dtype):
    held = Embedded(random_values(rng, dtype, 70_001).clip(0), dtype, "mid_byte", rng)
    levels = random_values(rng, pk.int4, 70_001)
    floats = rng.standard_normal(70_001) * 10.0 ** rng.integers(-9, 9, 70_001)
    for weights in (floats, floats.astype(">f4")[::-1], levels.tolist(), pk.asarray(levels, pk.int4)):
        expected = np.bincount(held.values, np.asarray(weights), 9)
        with pk.errstate(unpack="raise"):
            totals = [np.bincount(x, weights, minlength=9) for x in (held.array, held.values)]
        np.testing.assert_array_equal(totals, [expected] * 2, strict=True)


def test_bincount_with_odd_weights():
    a = pk.asarray([1, 1, 3], pk.int4)
    assert_same(np.bincount(a, [np.inf, -np.inf, 2]), np.array([0, np.nan, 0, 2]))
    assert_same(np.bincount(a[:0], [], 2), np.bincount(a[:0].unpack(), [], 2))
    for x, weights, error in [
        (a, [1, 2], ValueError),
        (a - 2, [1, 2, 3], ValueError),
        (a[None], [[1, 2, 3]], ValueError),
        (a, np.ones(3, complex), TypeError),
        (np.ones(3), a, TypeError),
    ]:
        with pytest.raises(error):
            np.bincount(x, weights)
