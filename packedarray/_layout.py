"""Shapes, strides and the views that can be made without moving any bits."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import Shape, View, merge_axes

ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Region: TypeAlias = tuple[slice, ...]

MAX_BITS = 1 << 62
MAX_AXES = 64


def as_integers(values: ShapeLike) -> Shape:
    if isinstance(values, tuple | list | range) or np.ndim(values):  # type: ignore[arg-type]
        return tuple(map(operator.index, values))  # type: ignore[arg-type]
    return (operator.index(values),)  # type: ignore[arg-type]


def checked_shape(shape: ShapeLike, bits: int) -> Shape:
    lengths = as_integers(shape)
    if len(lengths) > MAX_AXES:
        raise ValueError(f"an array has at most {MAX_AXES} dimensions, not {len(lengths)}")
    if lengths and min(lengths) < 0:
        raise ValueError(f"negative dimensions are not allowed: {lengths}")
    if math.prod(filter(None, lengths)) * bits >= MAX_BITS:
        raise ValueError(f"array is too big: shape {lengths} at {bits} bits an element passes the limit of 2**62 bits")
    return lengths


@functools.lru_cache(maxsize=256)
def dense_strides(shape: Shape, bits: int, row_align: int = 1) -> Shape:
    """C-order strides, with the last axis padded to a multiple of ``row_align`` bits."""
    strides, step = [], bits
    for length in reversed(shape):
        strides.append(step)
        step = -(-step * max(length, 1) // row_align) * row_align
    return tuple(reversed(strides))


def is_dense(view: View) -> bool:
    """Whether the elements follow one another in C order with no gaps."""
    if view.strides == dense_strides(view.shape, view.element.bits):
        return True
    return view.size == 0 or merge_axes(view.shape, view.strides)[1] in ((), (view.element.bits,))


def bit_span(view: View) -> tuple[int, int]:
    """The first bit of the lowest element, and the bit after the highest."""
    low = high = view.offset
    for length, stride in zip(view.shape, view.strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high + view.element.bits


def crop(view: View, region: Region) -> View:
    """The part under slices that have a start and a stop inside the view, and no step."""
    offset = view.offset + sum(part.start * stride for part, stride in zip(region, view.strides, strict=True))
    return view.with_layout(tuple(part.stop - part.start for part in region), view.strides, offset)


def permute(view: View, axes: Sequence[int]) -> View:
    return view.with_layout(tuple(view.shape[k] for k in axes), tuple(view.strides[k] for k in axes), view.offset)


def storage_order(strides: Shape) -> list[int]:
    """The axes from the slowest in storage to the fastest."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def fastest_axis(shape: Shape, strides: Shape) -> int | None:
    moving = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
    return min(reversed(moving), key=lambda axis: abs(strides[axis]), default=None)


def read_only(view: View) -> View:
    return View(view.data, view.element, view.shape, view.strides, view.offset, False)


def retyped(view: View, element: Element) -> View:
    """The same bits as another element type. The last axis absorbs a change of width."""
    shape, strides, bits = view.shape, view.strides, view.element.bits
    if element.bits != bits:
        if not shape or (shape[-1] > 1 and strides[-1] != bits and view.size):
            raise ValueError("to view elements of another width, the last axis must exist and be contiguous")
        if shape[-1] * bits % element.bits:
            raise ValueError(f"the last axis holds {shape[-1] * bits} bits, which is not a multiple of {element.bits}")
        shape, strides = (*shape[:-1], shape[-1] * bits // element.bits), (*strides[:-1], element.bits)
    return View(view.data, element, shape, strides, view.offset, view.writeable)


# NumPy already knows what every index and shape function does to a layout, and which mistakes to refuse. So
# those functions run on a *stand-in*: an array whose bytes are the view's bits. Its elements have no size, so
# its imaginary addresses are never read.
_ORIGIN = 1 << 62
_NO_BYTES = np.dtype([])


def stand_in(view: View) -> NDArray[Any]:
    interface = {
        "data": (_ORIGIN + view.offset, False),
        "shape": view.shape,
        "strides": view.strides,
        "typestr": "|V0",
        "descr": [],
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def from_stand_in(view: View, array: NDArray[Any]) -> View:
    """The view that a view of ``stand_in(view)`` describes."""
    shape = checked_shape(array.shape, view.element.bits)
    offset = array.ctypes.data - _ORIGIN if array.size else view.offset
    return View(view.data, view.element, shape, array.strides, offset, view.writeable and array.flags.writeable)


def rearranged(view: View, function: Callable[..., Any], *args: Any, **kwargs: Any) -> View:
    """Apply a NumPy function that always gives a view."""
    return from_stand_in(view, function(stand_in(view), *args, **kwargs))


def basic_index(view: View, key: tuple[Any, ...]) -> View:
    """Integers, slices, ``...`` and ``None``."""
    if len(key) == 1 and view.shape:  # A row or a plain slice is common enough to skip the stand-in.
        (item,), length, stride = key, view.shape[0], view.strides[0]
        if type(item) is int and -length <= item < length:
            return view.with_layout(view.shape[1:], view.strides[1:], view.offset + item % length * stride)
        if type(item) is slice and item.step is None:
            start, stop, _ = item.indices(length)
            return view.with_layout((max(stop - start, 0), *view.shape[1:]), view.strides, view.offset + start * stride)
    return from_stand_in(view, stand_in(view)[key if any(k is ... for k in key) else (*key, ...)])


def broadcast(view: View, shape: Shape) -> View:
    """As `numpy.broadcast_to`, for shapes that are known to agree."""
    if view.shape == shape:
        return view
    kept = (stride if length > 1 else 0 for length, stride in zip(view.shape, view.strides, strict=True))
    return view.with_layout(shape, (0,) * (len(shape) - view.ndim) + tuple(kept), view.offset)


def resolve_shape(shape: ShapeLike, size: int) -> Shape:
    """``shape``, with a -1 filled in so that it has ``size`` elements."""
    return np.empty(size, _NO_BYTES).reshape(as_integers(shape)).shape


def reshape_in_place(view: View, shape: Shape) -> View | None:
    """The view with another shape of the same size, if no bits have to move."""
    if is_dense(view):
        return view.with_layout(shape, dense_strides(shape, view.element.bits), view.offset)
    try:
        return from_stand_in(view, stand_in(view).reshape(shape, copy=False))
    except ValueError:
        return None
