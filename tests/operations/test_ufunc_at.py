"""``ufunc.at``."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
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
