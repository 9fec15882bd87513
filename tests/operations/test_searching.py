"""Finding the elements that are not zero. argmin and argmax are tested with the reductions."""

import numpy as np
import pytest

import packedarray as pk
from tests.support import assert_same


@pytest.mark.parametrize("density", [0, 0.01, 0.9])
def test_nonzero_in_parallel(density, rng):
    values = rng.random((3, 1_500_001)) < density
    assert_same(np.flatnonzero(pk.asarray(values)[:, 1:]), np.flatnonzero(values[:, 1:]))
