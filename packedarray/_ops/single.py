"""One element at a time from Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import View

from .. import _layout
from .._device import cpu, cuda, on_host
from .._dtypes import numpy_dtype
from .values import fit_number, packed_view, require_writeable


@functools.cache
def scalar_maker(element: Element) -> Callable[[int], Any]:
    """From an element's bits to its NumPy scalar. Looking one up is quicker than making it."""
    make, low = numpy_dtype(element).type, element.min

    def convert(field: int) -> Any:
        return make((field ^ -low) + low)

    return [convert(field) for field in range(1 << element.bits)].__getitem__ if element.bits <= 8 else convert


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
            if not isinstance(index, np.integer):
                return None
            index = int(index)
        if not -length <= index < length:
            return None
        position += index % length * strides[axis]
        axis += 1  # noqa: SIM113
    return position


def atomic_step(name: str, array: Any, index: Any, *operands: Any) -> Any:
    view = packed_view("a", array)
    require_writeable(view)
    element = view.element
    kernel = (cpu if on_host(view) else cuda()).atomic_kernel(element, view.placement, name)
    position = position_of(view, index)
    if position is None:
        key = tuple(map(operator.index, index if isinstance(index, tuple) else (index,)))
        target = _layout.basic_index(view, key)
        if target.ndim:
            raise IndexError(f"atomic.{name} needs an integer for each of the array's {view.ndim} axes, not {index!r}")
        position = target.offset
    if name == "add_saturate":
        numbers = [fit_number(operands[0], Element("i", 64), "saturate")]
    else:
        stored_as_is = name in ("min", "max", "exchange", "cas")
        numbers = [fit_number(operand, element, "raise" if stored_as_is else "wrap") for operand in operands]
    return numpy_dtype(element).type(kernel((view.data, position, numbers[0], numbers[-1])))
