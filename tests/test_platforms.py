"""One pass through each kind of machine code. It is short, as `.ci/other-platforms` runs it under an emulator too."""

import numpy as np
import pytest

import packedarray as pk
from tests.support import assert_packed, assert_same, random_values, wrapped


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int4, pk.uint3], ids=str)
def test_packing_unpacking_and_sums(rng, dtype):
    values = random_values(rng, dtype, 1001)
    a = pk.asarray(values, dtype)
    assert_packed(a, values, dtype)
    assert_packed(a[3:], values[3:], dtype)
    assert_same(a.sum(), values.sum())


def test_arithmetic_on_threads(rng, small_blocks):
    values = random_values(rng, pk.int4, 100_001)
    a = pk.asarray(values, pk.int4)
    assert_packed(a + a, wrapped(2 * values, pk.int4), pk.int4)
    assert_packed(np.gcd(a, a), wrapped(abs(values), pk.int4), pk.int4)


def test_products(rng):
    values, x = random_values(rng, pk.int4, (16, 512)), rng.integers(-128, 128, 512, np.int8)
    assert_same(pk.asarray(values, pk.int4) @ x, values.astype(np.int64) @ x)
