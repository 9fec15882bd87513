"""The diagonals and triangles of matrices. A diagonal is a view, so work on one touches nothing else."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from packedarray_kernels.core.device import View
from packedarray_kernels.core.views import along

from .._devices import allocate
from .._planning import dispatch, transfer
from . import quick_views
from .elementwise import ufunc_calls
from .indexing import taking
from .reductions import by_ufunc
from .shaping import ravel

_AND = (ufunc_calls.calling, np.bitwise_and)
_SUM = by_ufunc.OF_ALL[np.sum]


def trace(view: View, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    values = quick_views.diagonal(view, offset, axis1, axis2)
    if len(values.shape) == 1 and dtype is None and out is None:
        return dispatch.call(_SUM, values)
    return by_ufunc.reduce(np.add, values, -1, dtype, out)


def diag(view: View, k: Any = 0) -> View:
    if len(view.shape) not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    result: View = quick_views.diagonal(view, k) if len(view.shape) == 2 else diagflat(view, k)
    return result


def diagflat(view: View, k: Any = 0) -> View:
    k = operator.index(k)
    side = view.size + abs(k)
    result = allocate((side, side), view.form, zeroed=True)
    down, across = result.strides
    diagonal = result.with_layout((view.size,), (down + across,), k * across if k > 0 else -k * down)
    dispatch.call((transfer.placing, "raise"), ravel(view), diagonal)
    return result


def fill_diagonal(view: View, val: Any, wrap: bool = False) -> None:
    shape = view.shape
    if len(shape) < 2:
        raise ValueError("array must be at least 2-d")
    if len(shape) > 2 and len(set(shape)) > 1:
        raise ValueError("All dimensions of input must be of equal length")
    if type(val) in (int, bool) and not wrap:
        return transfer.assign(view.with_layout((min(shape),), (sum(view.strides),), view.offset), val)
    step = sum(shape[1] ** power for power in range(len(shape)))
    end = view.size if wrap or len(shape) > 2 else min(view.size, shape[1] ** 2)
    return taking.put(view, np.arange(0, end, step), val)


def triangle(upper: bool, view: View, k: Any = 0) -> Any:
    """`numpy.triu` or `numpy.tril`."""
    if not view.shape or not isinstance(k, int | np.integer):
        return NotImplemented
    rows, columns = view.shape[-2:] if len(view.shape) > 1 else view.shape * 2
    element = view.form.element
    # The mask is the same along each diagonal, so its rows are windows on one line, which has a place for each.
    line = allocate((rows + columns,), view.form, zeroed=True)
    edge = min(max(rows + int(k) + (not upper), 0), rows + columns)
    kept = along(line, 0, edge, rows + columns) if upper else along(line, 0, 0, edge)
    dispatch.call((transfer.placing, "raise"), -1 if element.signed else element.max, kept)
    mask = line.with_layout((rows, columns), (-element.bits, element.bits), rows * element.bits)
    return dispatch.call(_AND, view, mask)
