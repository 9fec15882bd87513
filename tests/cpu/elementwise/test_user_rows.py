"""The row functions of users' kernels, called directly. Through Numba, each width would take a second to compile."""

import ctypes
import itertools
import sys

import numpy as np
import pytest

import packedarray as pk
from packedarray._dtypes import element_of
from packedarray_kernels.core import expression
from packedarray_kernels.core.builder import Value
from packedarray_kernels.core.element import Element
from packedarray_kernels.cpu.elementwise import user_rows
from packedarray_kernels.cpu.runtime.jit import function_address
from packedarray_kernels.cpu.simd.vectors import Pointer
from packedarray_kernels.emit.access import Access
from tests.guarded import guarded
from tests.support import ALL_DTYPES, Embedded, random_values, wrapped

DTYPES = [pk.bool_, pk.dtype("bool4"), pk.int3, pk.uint12]
LAYOUTS = ["dense", "mid_byte", "odd_bit", "reversed", "stepped"]


def call(emit, specialisation, *arguments):
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (len(arguments) + 1))
    return signature(function_address(emit, *specialisation))(*arguments)


def row_of(array):
    if isinstance(array, np.ndarray):
        return 8 * array.ctypes.data, 8 * array.strides[0]
    return 8 * array.words.ctypes.data + array.bit_offset, array.bit_strides[0]


def lengths(dtype):
    """Within a byte, around a group, and past a buffer."""
    return [1, 2, 9, 63, 64, 65, 200, 8 * 4096 // dtype.bits + 70]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_pack_unpack_and_reduce(dtype, rng):
    packed, ordinary = expression.array(0, element_of(dtype)), Element("i", 32)
    packing = expression.convert(expression.array(0, ordinary), packed.element), False, True
    unpacking = expression.convert(packed, ordinary), True, False
    for layout in LAYOUTS:
        for length in lengths(dtype):
            held, out = (
                Embedded(random_values(rng, dtype, length), dtype, layout, rng, "little"),
                np.full(length + 2, 99, np.int32),
            )
            call(user_rows.store_row, unpacking, length, *row_of(held.array), *row_of(out[1:-1]))
            assert out.tolist() == [99, *held.values.tolist(), 99]
            for name, start in [("add", 5), ("minimum", dtype.max), ("maximum", dtype.min)]:
                found = call(user_rows.reduce_row, (packed, True, name), length, *row_of(held.array), start)
                assert found == getattr(np, name).reduce(held.values.astype(np.int64), initial=start)
            new = random_values(rng, pk.int32, length)
            call(user_rows.store_row, packing, length, *row_of(new), *row_of(held.array))
            held.check(wrapped(new, dtype))


@pytest.mark.parametrize(
    ("dtype", "op"), [(pk.bool_, "xor"), (pk.int3, "and"), (pk.uint12, "or"), (pk.dtype("bool4"), "xor")], ids=str
)
def test_rows_combine_with_packed_and_ordinary_rows(dtype, op, rng):
    element, ufunc = element_of(dtype), getattr(np, f"bitwise_{op}")
    from_packed = expression.array(0, element), True, True, op
    from_ordinary = expression.convert(expression.array(0, element.unpacked), element), False, True, op
    for layout, other_layout in [*itertools.pairwise(LAYOUTS), ("dense", "dense"), ("odd_bit", "dense")]:
        for length in lengths(dtype):
            held, other = (
                Embedded(random_values(rng, dtype, length), dtype, x, rng, "little") for x in (layout, other_layout)
            )
            new = random_values(rng, dtype, length)
            call(user_rows.store_row, from_packed, length, *row_of(other.array), *row_of(held.array))
            call(user_rows.store_row, from_ordinary, length, *row_of(new), *row_of(held.array))
            held.check(ufunc(ufunc(held.values, other.values), new))


def test_a_wide_bool_is_combined_by_its_truth():
    a, b = (pk.asarray(values, pk.uint4).view("bool4") for values in ([2, 6, 0, 0], [4, 0, 8, 0]))
    call(user_rows.store_row, (expression.array(0, element_of(a.dtype)), True, True, "xor"), 4, *row_of(b), *row_of(a))
    assert a.tolist() == [False, True, True, False]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_rows_touch_nothing_past_a_guard_page(at_end, rng):
    packed, ordinary = expression.array(0, element_of(pk.int3)), Element("i", 32)
    packing = expression.convert(expression.array(0, ordinary), packed.element), False, True
    for length in (1, 64, 128, 131):
        a = pk.frombuffer(guarded(-(-3 * length // 8), at_end), pk.int3, length, bit_offset=-3 * length % 8)
        values, out = (guarded(4 * length, at_end).view(np.int32) for _ in range(2))
        values[:] = random_values(rng, pk.int3, length)
        call(user_rows.store_row, packing, length, *row_of(values), *row_of(a))
        call(user_rows.store_row, (expression.convert(packed, ordinary), True, False), length, *row_of(a), *row_of(out))
        assert out.tolist() == values.tolist()


def _load_all(b, words: "Pointer", start: "Value", out: "Pointer", count: "Value", elements, counted, features):
    with b.loop(0, count) as k:
        for column, element in enumerate(elements):
            access, rounds = Access(element, "straddling"), k + 5 if counted else None
            out[k * len(elements) + column] = access.load_in_row(words.words(), start, k, rounds, frozenset(features))


@pytest.mark.parametrize("features", [(), ("+avx512vl",), ("+avx512vl", "+sse4a")], ids=["portable", "Intel", "AMD"])
@pytest.mark.parametrize("counted", [False, True])
def test_windows_load_every_width_from_every_bit(counted, features, rng):
    data, out = rng.integers(0, 256, 160, np.uint8)[32:], np.zeros((17, len(ALL_DTYPES)), np.int64)
    for start in range(9):
        specialisation = tuple(map(element_of, ALL_DTYPES)), counted, features
        call(_load_all, specialisation, data.ctypes.data, start, out.ctypes.data, 17)
        stream = int.from_bytes(data, "little") >> start
        for dtype, column in zip(ALL_DTYPES, out.T, strict=True):
            fields = [stream >> k * dtype.bits & (1 << dtype.bits) - 1 for k in range(17)]
            np.testing.assert_array_equal(column, wrapped(fields, dtype))
