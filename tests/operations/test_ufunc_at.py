"""``ufunc.at``."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from packedarray._planning.errstate import errstate
from tests import strategies
from tests.support import wrapped

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


@strategies.seeded
@given(strategies.embedded(st.sampled_from([pk.int4, pk.uint3, pk.int12]), strategies.shapes(1, 1)), st.data())
def test_at_applies_every_duplicate(any_blocks, held, data):
    ufunc = data.draw(st.sampled_from([np.add, np.multiply, np.maximum, np.floor_divide, np.negative, np.bitwise_xor]))
    rng, shape = data.draw(strategies.generators), held.values.shape
    key = tuple(rng.integers(-min(n, 2), min(n, 3), 12) for n in shape[: data.draw(st.integers(1, len(shape)))])
    operands = [rng.integers(-20, 20, held.values[key].shape)][: ufunc.nin - 1]
    ufunc.at(held.array, key, *operands)
    for k, index in enumerate(zip(*key, strict=True)):
        held.values[index] = wrapped(ufunc(held.values[index], *(operand[k] for operand in operands)), held.dtype)
    held.check()


def test_at_with_other_keys():
    counts, flags = pk.zeros(4, pk.uint4), pk.zeros(3, pk.bool_)
    np.add.at(counts, [1] * 17 + [2], 1)
    np.add.at(counts, slice(2, None), 2)
    np.add.at(counts, 0, pk.asarray(5, pk.uint3))
    np.logical_xor.at(flags, [0, 0, 1], True)
    plain = np.zeros(6)
    np.add.at(plain, counts, counts)
    assert (counts.tolist(), flags.tolist(), plain.tolist()) == ([5, 1, 3, 2], [False, True, False], [0, 1, 2, 3, 0, 5])


def stepwise(ufunc, values, places, operands, dtype, overflow):
    """Each step on Python's own numbers."""
    values = values.tolist()
    exact = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.gcd: math.gcd}
    exact |= {np.power: operator.pow, np.left_shift: operator.lshift, np.negative: operator.neg}
    for k, place in enumerate(places):
        result = int(exact[ufunc](values[place], *(operand[k].item() for operand in operands)))
        values[place] = int(pk.asarray(result, dtype, overflow=overflow))
    return values


@pytest.mark.parametrize("overflow", ["wrap", "saturate"])
@pytest.mark.parametrize(
    ("ufunc", "choices"),
    [
        (np.add, [1.0]),
        (np.add, [1, 3]),
        (np.add, [-1.5, 2.5, 0.25]),
        (np.subtract, [-3, 2]),
        (np.multiply, [-3, 2**40 + 1]),
        (np.gcd, [0, 6]),
        (np.power, [1, 3, 71]),
        (np.left_shift, [0, 1, 70]),
        (np.negative, []),
    ],
)
def test_each_step_is_fitted_before_the_next(rng, ufunc, choices, overflow):
    values = rng.integers(-8, 8, 100)
    places = rng.permutation(np.r_[np.arange(300) % 100, np.zeros(90, int)])  # Both rounds and a long run.
    operands = [rng.choice(choices, places.size)] if choices else []
    a = pk.asarray(values, pk.int4)
    with errstate(overflow=overflow):
        ufunc.at(a, places, *(choices if len(choices) == 1 else operands))
    assert a.tolist() == stepwise(ufunc, values, places, operands, pk.int4, overflow)


@pytest.mark.parametrize("overflow", ["raise", "widen"])
def test_a_step_that_does_not_fit_raises_and_nothing_is_written(any_blocks, overflow):
    a = pk.zeros(3, pk.uint4)
    with errstate(overflow=overflow):
        for operand in (1, [1] * 17 + [-9]):
            with pytest.raises(OverflowError, match="uint4"):
                np.add.at(a, [0] + [1] * 17, operand)
        assert not a.any()
        np.add.at(a, [1] * 15, 1)
        np.invert.at(a, [0])
    assert a.tolist() == [15, 15, 0]


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize(("ufunc", "operand"), [(np.add, 6), (np.multiply, 4), (np.left_shift, 2), (np.power, 3)])
def test_an_integer_that_does_not_fit_is_shown_as_one(ufunc, operand, count):
    with errstate(overflow="raise"), pytest.raises(OverflowError, match=r"^8 is out of range for int4"):
        ufunc.at(pk.full(count, 2, pk.int4), np.arange(count), operand)
