"""Reading and storing one element at a time."""

import numpy as np
import pytest

import packedarray as pk
from tests.support import LAYOUTS, Embedded, assert_same, random_values


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [pk.bool_, pk.bool8, pk.int4, pk.int13, pk.uint16, pk.uint32], ids=str)
def test_single_elements(dtype, layout, rng):
    for shape in [(40,), (5, 7)]:
        held, new = Embedded(random_values(rng, dtype, shape), dtype, layout, rng), random_values(rng, dtype, shape)
        for index in np.ndindex(shape):
            key = index[0] if len(shape) == 1 else (np.int8(index[0]), index[1] - 7)
            assert_same(held.array[key], held.values[index])
            held.array[key] = new[index] if index[0] % 2 else new[index].item()
        held.check(new)
