"""Matrix products with a packed operand, optionally dequantised by group scales and zero points."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.layout import Region
from packedarray_kernels.core.programs import Plan, Product

from .. import _layout
from .._planning import blocks, transfer
from .._planning.blocks import Grid
from .._planning.cache import compiled, plan
from .._planning.operands import Array, as_operand, as_typed, broadcast, dtype_of, part, probe
from .._planning.values import extremes

_FEW_COLUMNS = 8  # Up to here, a pass over the packed matrix for each column beats unpacking it for BLAS.
_TILE = 1 << 18  # A megabyte of float32.
_SMALL_MATRIX = 4096  # Up to here, unpacking the whole of it takes less than preparing a kernel's vector.
_LONGEST_VECTOR = 1 << 19  # A kernel copies its vector, so a longer one would take too much memory.
_TILE_SIDE, _TILE_DEPTH = 512, 64  # The least extent that keeps BLAS efficient: along rows, and down columns.


def _index(array: Array, key: tuple[Any, ...]) -> Any:
    return _layout.basic_index(array, key) if isinstance(array, View) else array[key]


def _values(array: Array, dtype: Any) -> NDArray[Any]:
    values: NDArray[Any] = (
        transfer.unpack(array, np.dtype(dtype)) if isinstance(array, View) else array.astype(dtype, copy=False)
    )
    return values


def _transposed(matrix: Array) -> Any:
    return _layout.transposed(matrix) if isinstance(matrix, View) else matrix.T


def _result_dtype(a: Array, b: Array, tables: Sequence[object]) -> np.dtype[Any]:
    probes = [probe(x) for x in (a, b)]
    dtype = np.result_type(np.asarray(np.matmul(*probes)), *(probe(table) for table in tables))
    if dtype.kind in "iu" or (tables and dtype.kind == "b"):
        # Zero points can make an unsigned matrix negative.
        return np.dtype(np.uint64 if dtype.kind == "u" and not tables else np.int64)
    return dtype


def _group_table(name: str, table: Any, shape: tuple[int, ...]) -> Any:
    """Scales or zero points as (rows, groups)."""
    if table is None:
        return None
    array = as_typed(table)
    if len(shape) > 2:
        raise ValueError(f"{name} need a vector or a matrix on the left, not shape {shape}")
    rows = shape[0] if len(shape) == 2 else 1
    if array.ndim < 2:  # One for each row of a matrix, or for each group of a vector.
        array = _index(array, (None, None) if array.ndim == 0 else (..., None) if len(shape) == 2 else (None,))
    groups = array.shape[-1]
    if array.ndim > 2 or array.shape[0] not in (1, rows) or not groups or shape[-1] % groups:
        raise ValueError(
            f"{name} must have shape (rows, groups), with {rows} rows and groups that divide the "
            f"{shape[-1]} columns evenly, not {array.shape}"
        )
    return broadcast(array, (rows, groups))


def matmul(left: Any, right: Any, scales: Any = None, zero_points: Any = None) -> Any:
    blocks.require_host("matmul", left, right, scales, zero_points)
    a, b = as_typed(left), as_typed(right)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        np.matmul(np.broadcast_to(0, a.shape), np.broadcast_to(0, b.shape))  # Raises NumPy's error.
    dtype = _result_dtype(a, b, [as_operand(table) for table in (scales, zero_points) if table is not None])
    scales, zero_points = _group_table("scales", scales, a.shape), _group_table("zero_points", zero_points, a.shape)
    if a.ndim == 2 and b.ndim == 1 and a.size:  # The commonest case, and the one where microseconds show.
        product = np.zeros(a.shape[0], dtype)
        _multiply(a, _index(b, (..., None)), scales, zero_points, product[:, None])
        return product
    picks = (..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None))
    a, b = _index(a, (None,)) if a.ndim == 1 else a, _index(b, (..., None)) if b.ndim == 1 else b
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])
    result = np.zeros((*batch, a.shape[-2], b.shape[-1]), dtype)
    if result.size and a.shape[-1]:
        each = math.prod(a.shape[-2:]) + math.prod(b.shape[-2:]) + math.prod(result.shape[-2:])
        if batch and each <= _SMALL_MATRIX and scales is None and zero_points is None:
            for region in Grid(batch, _TILE // each):
                np.matmul(_values(_index(a, region), dtype), _values(_index(b, region), dtype), out=result[region])
        else:
            for index in np.ndindex(batch):
                x, y = (_index(a, index), _index(b, index)) if index else (a, b)
                _multiply(x, y, scales, zero_points, result[index])
    return result[picks][()]


def _multiply(a: Array, b: Array, scales: Any, zero_points: Any, out: NDArray[Any]) -> None:
    plain = scales is None and zero_points is None
    if _by_kernel(a, b, scales, zero_points, out):
        return
    if not (plain and _by_kernel(_transposed(b), _transposed(a), None, None, out.T)):
        _by_tiles(a, b, scales, zero_points, out)


def _by_kernel(a: Array, b: Array, scales: Any, zero_points: Any, out: NDArray[Any]) -> bool:
    """Multiply by each column in a fused loop, if there is one for these operands."""
    if not isinstance(a, View) or b.shape[1] > _FEW_COLUMNS or a.size < _SMALL_MATRIX or b.shape[0] > _LONGEST_VECTOR:
        return False
    if a.strides[1] != a.element.bits:
        return False
    if out.dtype.kind in "iu" and scales is zero_points is None:
        return _by_integer_kernel(a, b, out)
    return out.dtype == np.float32 and _by_float_kernel(a, b, scales, zero_points, out)


def _multiplying(form: Form, dtype: type, *tables: Any) -> Plan | None:
    return compiled(form.device, Product(form.element, np.dtype(dtype), *tables))


def _row_blocks(matrix: View, limit: int) -> Iterator[tuple[slice, View]]:
    rows, columns = matrix.shape
    for start in range(0, rows, limit):
        count = min(limit, rows - start)
        offset = matrix.offset + start * matrix.strides[0]
        yield slice(start, start + count), matrix.with_layout((count, columns), matrix.strides, offset)


def _by_integer_kernel(a: View, b: Array, out: NDArray[Any]) -> bool:
    low, high = (-128, 127) if dtype_of(b) == np.int8 else extremes(b)
    kernel = plan(_multiplying, a.form, np.int8)
    if not kernel or low < -(1 << 15) or high >= (1 << 15) - 128:
        return False
    for k in range(b.shape[1]):
        column = _values(_index(b, (..., k)), np.int16)
        low_bytes = column.astype(np.int8)
        for rows, block in _row_blocks(a, _TILE):
            products = kernel((block, low_bytes, None, None))
            if low < -128 or high > 127:  # A 16-bit number is 256 times one signed byte, plus another.
                products += kernel((block, (column - low_bytes >> 8).astype(np.int8), None, None)) << 8
            out[rows, k] = products
    return True


def _by_float_kernel(a: View, b: Array, scales: Any, zero_points: Any, out: NDArray[Any]) -> bool:
    tables = [table for table in (scales, zero_points) if table is not None]
    groups = max([table.shape[1] for table in tables], default=1)
    if any(table.shape[1] not in (1, groups) for table in tables):
        return False
    span = a.shape[1] // groups if groups > 1 else 0
    if not (kernel := plan(_multiplying, a.form, np.float32, span, scales is not None, zero_points is not None)):
        return False
    for rows, block in _row_blocks(a, max(1, 4 * _TILE // (groups + 1 if _need_copies(tables, groups) else 1))):
        dense = [None if table is None else _dense_table(table, rows, groups) for table in (scales, zero_points)]
        for k in range(b.shape[1]):
            out[rows, k] = kernel((block, _values(_index(b, (..., k)), np.float32), *dense))
    # The kernel scales sums of products, and pads with zeros, which can differ once an infinity is involved.
    if tables and not np.isfinite(out).all():
        out[...] = 0
        return False
    return True


def _need_copies(tables: list[Array], groups: int) -> bool:
    ready = (
        isinstance(t, np.ndarray) and t.dtype == np.float32 and t.flags.c_contiguous and t.shape[1] == groups
        for t in tables
    )
    return not all(ready)


def _dense_table(table: Array, rows: slice, groups: int) -> NDArray[np.float32]:
    values = _values(part(table, (rows, slice(0, table.shape[1]))), np.float32)
    return np.ascontiguousarray(values if values.shape[1] == groups else values.repeat(groups, axis=1))


def _working_dtype(a: Array, b: Array, depth: int, result: np.dtype[Any], plain: bool) -> np.dtype[Any]:
    """BLAS has no integer products, but floats are exact while every sum stays below 2**24 or 2**53."""
    if result.kind == "b" or result == np.float16:
        return np.dtype(np.float32)
    if result.kind not in "iu" or not plain:
        return result
    ranges = [(x.element.min, x.element.max) if isinstance(x, View) else extremes(x) for x in (a, b)]
    bound = depth * math.prod(max(-int(low), int(high)) for low, high in ranges)
    return np.dtype(np.float32 if bound <= 1 << 24 else np.float64 if bound <= 1 << 53 else result)


def _spread(table: Array, region: Region, columns: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A tile's scales or zero points, one for each element."""
    span, (rows, inner) = columns // table.shape[1], region
    groups = slice(inner.start // span, (inner.stop - 1) // span + 1)
    edges = np.clip(np.arange(groups.start, groups.stop + 1) * span, inner.start, inner.stop)
    return _values(part(table, (rows, groups)), dtype).repeat(np.diff(edges), axis=1)


def _by_tiles(a: Array, b: Array, scales: Any, zero_points: Any, out: NDArray[Any]) -> None:
    (rows, depth), columns = a.shape, b.shape[1]
    down_columns = abs(a.strides[0]) < abs(a.strides[1]) and rows > 1
    across = min(depth, max(_TILE_DEPTH if down_columns else _TILE_SIDE, _TILE // max(rows, columns)))
    side, plain = _TILE // across, scales is None and zero_points is None
    working = _working_dtype(a, b, across, out.dtype, plain)
    for (chosen,) in Grid((columns,), min(side, max(_TILE_SIDE, _TILE // rows))):
        for (tile_rows,) in Grid((rows,), min(side, _TILE // (chosen.stop - chosen.start))):
            target = out[tile_rows, chosen]
            total = np.zeros(target.shape, np.float32) if out.dtype == np.float16 else target
            for (inner,) in Grid((depth,), across):
                weights = _tile(part(a, (tile_rows, inner)), working)
                if zero_points is not None:
                    weights = weights - _spread(zero_points, (tile_rows, inner), depth, working)
                if scales is not None:
                    weights = weights * _spread(scales, (tile_rows, inner), depth, working)
                total += (weights @ _tile(part(b, (inner, chosen)), working)).astype(total.dtype, copy=False)
            target[...] = total


def _tile(matrix: Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Values in the order that they are stored in, since BLAS takes either."""
    if abs(matrix.strides[0]) < abs(matrix.strides[1]):
        return _values(_transposed(matrix), dtype).T
    return _values(matrix, dtype)
