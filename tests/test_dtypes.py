import copy
import pickle

import numpy as np
import pytest

import packedarray as pk
from tests.support import ALL_DTYPES, INTEGERS


@pytest.mark.parametrize("bits", range(1, 33))
def test_every_width_has_its_range_and_numpy_dtype(bits):
    signed, unsigned = getattr(pk, f"int{bits}"), getattr(pk, f"uint{bits}")
    assert (signed.name, signed.bits, signed.kind) == (f"int{bits}", bits, "i")
    assert (signed.min, signed.max) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert (unsigned.min, unsigned.max, unsigned.kind) == (0, 2**bits - 1, "u")
    assert unsigned.dtype == np.min_scalar_type(unsigned.max)
    assert signed.dtype == np.min_scalar_type(signed.min)
    assert signed.itemsize == signed.dtype.itemsize


def test_bools():
    assert (pk.bool_.bits, pk.bool8.bits, pk.dtype("bool4").bits) == (1, 8, 4)
    assert (pk.bool8.min, pk.bool8.max, pk.dtype("bool32").dtype) == (0, 1, np.dtype(bool))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("int4", pk.int4),
        (" UInt12 ", pk.uint12),
        (bool, pk.bool_),
        (np.bool_, pk.bool_),
        ("bool", pk.bool_),
        (np.int16, pk.int16),
        (np.dtype(">u2"), pk.uint16),
    ],
)
def test_spellings(spec, expected):
    assert pk.dtype(spec) is expected
    assert expected == spec


@pytest.mark.parametrize("name", ["i4", "u4", "<i4", "I4"])
def test_short_names_are_ambiguous(name):
    with pytest.raises(TypeError, match="32 bits to NumPy and 4 bits to MLIR"):
        pk.dtype(name)


@pytest.mark.parametrize("spec", ["int0", "int33", "bool3", "", int, float, np.int64, None, 4])
def test_other_dtypes_are_refused(spec):
    with pytest.raises(TypeError):
        pk.dtype(spec)


def test_a_dtype_is_an_immutable_singleton():
    for dtype in ALL_DTYPES:
        assert pickle.loads(pickle.dumps(dtype)) is copy.deepcopy(dtype) is dtype
    assert pk.int4 != np.int8
    with pytest.raises(AttributeError):
        pk.int4.bits = 5


def test_min_dtype_is_the_narrowest_that_holds_the_values():
    for dtype in INTEGERS:
        assert pk.min_dtype([dtype.min, dtype.max]) is dtype
    assert pk.min_dtype([True]) is pk.bool_
    assert pk.min_dtype([]) is pk.uint1
    assert pk.min_dtype(np.array([-1.5, 3.9])) is pk.int3
    assert pk.min_dtype(pk.asarray([0, 3], pk.int12)) is pk.uint2
    for values, error in [
        ([2**32], OverflowError),
        ([-1, 2**31], OverflowError),
        ([np.inf], OverflowError),
        ([np.nan], ValueError),
    ]:
        with pytest.raises(error):
            pk.min_dtype(values)


def test_result_type_is_the_narrowest_that_holds_both_ranges():
    for a in INTEGERS:
        for b in INTEGERS:
            holders = [d for d in INTEGERS if d.min <= min(a.min, b.min) and d.max >= max(a.max, b.max)]
            assert pk.result_type(a, b) == (holders[0] if holders else np.int64)
    assert pk.result_type(pk.bool_, pk.int1) is pk.int2
    assert pk.result_type(pk.zeros(1), 3) is pk.int4
    assert pk.result_type(pk.int4, np.zeros(1, np.uint8)) == np.int16
    assert pk.result_type(pk.bool_, 1) == np.int64
