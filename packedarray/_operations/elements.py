"""Storing one element at a time from Python, plainly or in an atomic step."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.element import INDEX
from packedarray_kernels.core.emulation import atomic_refusal
from packedarray_kernels.core.layout import Placement
from packedarray_kernels.core.programs import Atomic, Plan

from .. import _layout
from .._dtypes import numpy_dtype
from .._planning.cache import plan, required
from .._planning.operands import packed_view, require_writeable
from .._planning.values import fit_number


def writer(form: Form) -> tuple[Plan, int, int]:
    """Plans a store of ``(view, bit position, value)``, and gives the range that the value must be in."""
    return required("a store", form.device, Atomic("store", form.element)), form.element.min, form.element.max


def position_of(view: View, key: Any) -> int | None:
    """The bit position of one element, if the key is plain integers that are in range."""
    shape, position = view.shape, view.offset
    if type(key) is not tuple:
        key = (key,)
    if len(key) != len(shape):
        return None
    axis, strides = 0, view.strides
    for index in key:  # This is the path of a[i, j], where even making a zip shows.
        length = shape[axis]
        if type(index) is not int:
            if not isinstance(index, np.integer) or index.dtype.kind == "m":
                return None
            index = int(index)
        if not -length <= index < length:
            return None
        position += index % length * strides[axis]
        axis += 1  # noqa: SIM113
    return position


def _atomic(name: str, form: Form, placement: Placement) -> Plan:
    if reason := atomic_refusal(name, form.element, placement):
        raise (ValueError if placement == "straddling" else TypeError)(reason)
    return required(f"atomic.{name}", form.device, Atomic(name, form.element))


def atomic_step(name: str, array: object, index: Any, *operands: object) -> Any:
    view = packed_view("a", array)
    require_writeable(view)
    element, kernel = view.element, plan(_atomic, name, view.form, view.placement)
    position = position_of(view, index)
    if position is None:
        key = tuple(map(operator.index, index if isinstance(index, tuple) else (index,)))
        target = _layout.basic_index(view, key)
        if target.ndim:
            raise IndexError(f"atomic.{name} needs an integer for each of the array's {view.ndim} axes, not {index!r}")
        position = target.offset
    if name == "add_saturate":
        numbers = [fit_number(operands[0], INDEX, "saturate")]
    else:
        stored_as_is = name in ("min", "max", "exchange", "cas")
        numbers = [fit_number(operand, element, "raise" if stored_as_is else "wrap") for operand in operands]
    return numpy_dtype(element).type(kernel((view, position, numbers[0], numbers[-1])))
