"""The same elements in another shape: a view where the layout allows one, and otherwise a packed copy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.programs import Plan
from packedarray_kernels.core.shapes import dense_strides, storage_order
from packedarray_kernels.core.views import is_dense, permute

from .. import _layout
from .._layout import ShapeLike, transposed
from .._planning import dispatch, transfer
from .._planning.cache import Kind
from .elementwise.conversion import is_fortran_order


def reshape(view: View, shape: ShapeLike, order: str = "C", copy: bool | None = None) -> View:
    lengths = _layout.resolve_shape(shape, math.prod(view.shape))
    if 0 in lengths:
        _layout.checked_shape(lengths, view.element.bits)
    if order != "C" and is_fortran_order(view, order):
        return transposed(reshape(transposed(view), lengths[::-1], "C", copy))
    if not copy and (reshaped := _layout.reshape_in_place(view, lengths)):
        return reshaped
    if copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return transfer.copy(view).with_layout(lengths, dense_strides(lengths, view.form.element.bits), 0)


def ravel(view: View, order: str = "C", *, always_copy: bool = False) -> View:
    if order in ("K", "k"):
        moving = iter(axis for axis in storage_order(view.strides) if view.strides[axis])
        view = permute(view, [next(moving) if stride else k for k, stride in enumerate(view.strides)])
    elif order != "C" and is_fortran_order(view, order):
        view = transposed(view)
    dense = transfer.copy(view) if always_copy or not is_dense(view) else view
    return dense.with_layout((math.prod(view.shape),), (view.form.element.bits,), dense.offset)


def transpose(view: View, axes: Any) -> View:
    """An empty tuple of axes reverses them."""
    is_reversal = type(axes) is tuple and not axes
    return transposed(view) if is_reversal else _layout.rearranged(view, np.ndarray.transpose, axes)


def swapaxes(view: View, axis1: int, axis2: int) -> View:
    order = list(range(len(view.shape)))
    first, second = normalize_axis_index(axis1, len(order), "axis1"), normalize_axis_index(axis2, len(order), "axis2")
    order[first], order[second] = second, first
    return permute(view, order)


def retyping(element: Element, form: Kind) -> Plan:
    """Plans ``(view,)``, which gives its bits as another element, in their own order."""
    if not isinstance(form, Form):  # A method that is taken from the class can be given any object.
        raise TypeError(f"self must be a PackedArray, not {form!r}: pack it with pk.asarray")
    return dispatch.rearranger(lambda view: _layout.retyped(view, element, any_order=True))


def with_axes(x: Any, function: Callable[..., Any], *args: object) -> Any:
    """Apply a NumPy function that only adds or moves axes."""
    return _layout.rearranged(x, function, *args) if isinstance(x, View) else function(x, *args)
