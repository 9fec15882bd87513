"""np.packbits. The other streams of bytes are tested with the buffers."""

import numpy as np
import pytest

import packedarray as pk
from tests.support import LAYOUTS, SOME_DTYPES, Embedded, assert_same, random_values


def check(array, values):
    for axis in (None, *range(-1, max(values.ndim, 1))):
        for bitorder in ("big", "little"):
            with pk.errstate(unpack="raise"):
                packed = np.packbits(array, axis, bitorder=bitorder)
            assert_same(packed, np.packbits(values, axis, bitorder=bitorder))
            assert packed.flags.c_contiguous and packed.flags.writeable


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 9), (13,), (21,), (3, 40), (16, 64), (19, 3, 21)])
def test_packbits(rng, small_blocks, shape):
    values = random_values(rng, pk.bool_, shape)
    check(pk.asarray(values), values)
    assert np.packbits(pk.asarray(values)).flags.owndata


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "layout"), list(zip(SOME_DTYPES, LAYOUTS * 2, strict=False))[1::2], ids=str)
def test_any_element_that_is_not_zero_sets_its_bit(rng, small_blocks, dtype, layout):
    held = Embedded(random_values(rng, dtype, (70, 131)), dtype, layout, rng)
    check(held.array, held.values)


def test_numpys_errors(small_blocks):
    with pytest.raises(np.exceptions.AxisError):
        np.packbits(pk.ones(30, pk.bool_), axis=1)
    with pytest.raises(ValueError, match="order"):
        np.packbits(pk.ones(30, pk.bool_), bitorder="middle")
