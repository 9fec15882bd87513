"""Chooses the kernel for packed weights times vectors, and feeds it in bounded memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.products import MOST_VECTORS, WeightedProduct
from packedarray_kernels.core.programs import Plan

from .._planning import transfer
from .._planning.cache import compiled, plan
from .._planning.operands import Array, broadcast, distinct, dtype_of, element_of_kind, part
from .._planning.values import extremes
from .weights import Groups, Weights, as_stored, runs, values_as

_TILE_BYTES = (
    2 << 20
)  # For each of: a tile's vectors, its results, and its codes or groups' numbers if they are copied.
_INT8, _INT16, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, (np.int8, np.int16, np.int64, np.float32, np.float64))
_LEAST_SPLIT, _MOST_SPLIT = -(1 << 15), (1 << 15) - 129  # These are 256 times one signed byte, plus another.


def _multiplying(
    form: Form, dtype: np.dtype[Any], span: int, present: tuple[bool, ...], transposed: bool, rounded: bool
) -> Plan | None:
    flags = dict(zip(("scaled", "shifted", "offset", "tabled"), present, strict=True))
    program = WeightedProduct(form.element, dtype, span=span, **flags, transposed=transposed, rounded=rounded)
    return compiled(form.device, program)


def kernel_for(weights: Weights, dtype: np.dtype[Any], rounded: bool = False) -> Plan | None:
    codes, span = weights.codes, weights.span
    if not isinstance(codes, View) or span is None:
        return None
    present = (*map(bool, weights.groups), weights.table is not None)
    return plan(_multiplying, codes.form, dtype, span, present, _is_transposed(codes), rounded)


def _is_transposed(codes: View) -> bool:
    return codes.strides[0] == codes.element.bits != codes.strides[1] and codes.shape[0] > 1


def _range(array: Array) -> tuple[int, int]:
    if isinstance(array, View):
        return array.element.min, array.element.max
    return (-128, 127) if array.dtype == _INT8 else tuple(map(int, extremes(array)))  # type: ignore[return-value]


def exact_float(weights: Weights, x: Array, depth: int) -> np.dtype[Any] | None:
    """A float that holds every sum of so many products of integers: float32 to 2**24, and float64 to 2**53."""

    def size(array: Array) -> int:
        return max(map(abs, _range(array)))

    scale, zero_point, offset = (size(groups.numbers) if groups else 0 for groups in weights.groups)
    weight = (size(weights.codes if weights.table is None else weights.table) + zero_point) * max(scale, 1) + offset
    bound = depth * weight * size(x)
    return _FLOAT32 if bound <= 1 << 24 else _FLOAT64 if bound <= 1 << 53 else None


def by_kernel(weights: Weights, x: Array, out: NDArray[Any], rounds: bool) -> bool:
    """Fill ``out`` with ``weights @ x``, if a kernel can. If it ``rounds``, it may round ``x`` to 8 bits."""
    if not isinstance(weights.codes, View):
        return False
    if out.dtype.kind in "biu":
        if weights.is_plain and (kernel := kernel_for(weights, _INT64)):
            low, high = _range(x)
            if low >= _LEAST_SPLIT and high <= _MOST_SPLIT:
                return _in_tiles(kernel if low >= -128 and high <= 127 else _in_halves(kernel), weights, x, out, _INT64)
        working = exact_float(weights, x, x.shape[0])
    elif out.dtype.kind != "f" or out.itemsize > 8:
        return False
    elif rounds and (kernel := kernel_for(weights, _FLOAT32, True)) and _in_tiles(kernel, weights, x, out, _FLOAT32):
        return True
    else:
        working = _FLOAT64 if out.itemsize == 8 else _FLOAT32
    if working is None or not (kernel := kernel_for(weights, working)):
        return False
    return _in_tiles(kernel, weights, x, out, working)


def _in_halves(kernel: Plan) -> Plan:
    """From a kernel for vectors of signed bytes, one for vectors of 16 bits."""

    def run(operands: tuple[Any, ...]) -> None:
        codes, x, out, *rest = operands
        low_bytes, count = x.astype(_INT8), x.shape[1]
        for rows in runs(0, len(out), _TILE_BYTES // (2 * count * out.itemsize)):
            both = np.zeros((len(out[rows]), 2 * count), _INT64)
            kernel((part(codes, (rows, slice(0, len(x)))), np.hstack([low_bytes, x - low_bytes >> 8]), both, *rest))
            out[rows] += both[:, :count] + (both[:, count:] << 8)

    return run


def _is_readable(numbers: Array) -> bool:
    return numbers.element.bits <= 8 if isinstance(numbers, View) else element_of_kind(numbers.dtype) is not None


def _tile_numbers(groups: Groups, region: tuple[slice, slice], count: int, dtype: np.dtype[Any]) -> Array:
    """A tile's numbers as (rows, groups), of a type that kernels read."""
    numbers = groups.under(region)
    shape = numbers.shape[0], count
    if numbers.strides[0] == 0:  # A kernel reads one dense row of its own type in place.
        row = np.empty(count, dtype)
        row[:] = values_as(distinct(numbers), dtype)[0]
        return np.ndarray(shape, dtype, row, 0, (0, dtype.itemsize))
    spread: Array = broadcast(numbers if _is_readable(numbers) else as_stored(numbers, dtype), shape)
    return spread


def _in_tiles(kernel: Plan, weights: Weights, x: Array, out: NDArray[Any], working: np.dtype[Any]) -> bool:
    """False if a result is not finite, as a kernel's order of work may then give another than NumPy's."""
    codes, span, size = weights.codes, weights.span, working.itemsize
    assert isinstance(codes, View)
    (height, depth), bits = codes.shape, codes.element.bits
    table = None if weights.table is None else np.ascontiguousarray(weights.table, working)
    vectors = min(x.shape[1], MOST_VECTORS)
    across, in_place = min(depth, _TILE_BYTES // (size * vectors)), out.dtype == working
    is_dense = codes.strides[1] == bits or _is_transposed(codes)
    row_bytes = 0 if is_dense else across * bits // 8 + 1
    if not in_place or not weights.is_plain:
        row_bytes += size * vectors
    for groups in weights.groups:
        row_bytes += size * min(across, groups.numbers.shape[1]) if groups and not _is_readable(groups.numbers) else 0
    for chosen in runs(0, x.shape[1], vectors):
        for rows in runs(0, height, max(1, _TILE_BYTES // row_bytes) if row_bytes else height):
            total = out[rows, chosen] if in_place else np.empty(out[rows, chosen].shape, working)
            total[...] = 0
            for inner in weights.column_runs(across):
                tile, count = part(codes, (rows, inner)), -(-(inner.stop - inner.start) // span) if span else 1
                numbers = [groups and _tile_numbers(groups, (rows, inner), count, working) for groups in weights.groups]
                factors = part(x, (inner, chosen))
                if isinstance(factors, View) or working == _INT64:
                    factors = as_stored(factors, _INT16 if working == _INT64 else dtype_of(factors))
                kernel((tile if is_dense else transfer.copy(tile), factors, total, *numbers, table))
            if not weights.is_plain and not np.isfinite(total).all():
                return False
            if not in_place:
                out[rows, chosen] = total.astype(_INT64, copy=False) if out.dtype.kind in "iu" else total
    return True
