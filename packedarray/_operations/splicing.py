"""New packed arrays made of parts of others: delete, insert, resize and block."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from packedarray_kernels.core.device import View
from packedarray_kernels.core.element import BOOL, Element
from packedarray_kernels.core.shapes import Shape
from packedarray_kernels.core.views import along

from .. import _layout
from .._devices import allocate
from .._planning import blocks, dispatch, transfer
from .._planning.blocks import Grid
from .._planning.cache import common_device
from .._planning.operands import Array, as_array, dtype_of, unwrap
from .._planning.partial_results import are_made_whole
from .._planning.values import as_numpy_would, extremes
from . import joining, quick_views
from .elementwise.result_types import grown_type
from .indexing import get_and_set
from .indexing.key_parsing import as_indices, is_mask
from .reductions.searching import count_true
from .shaping import ravel, with_axes

_BLOCK = 1 << 18  # Elements.
_LONG_RUN = 4096  # A run of this many elements is worth a call of its own. Shorter ones are moved under a mask.
_PLACE = (transfer.placing, "raise")


def _on_axis(view: View, axis: Any) -> tuple[View, int]:
    """With no axis, NumPy works on the flattened array."""
    return (quick_views.ravel(view, -1), 0) if axis is None else (view, normalize_axis_index(axis, len(view.shape)))


def _resized_along(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _has_long_runs(view: View, cuts: int) -> bool:
    return cuts <= 1 or cuts * _LONG_RUN <= view.size


def _all_but(view: View, axis: int, places: Any) -> View:
    """A mask of an axis, which is false at some places."""
    mask = transfer.full((view.shape[axis],), 1, view.device.form(BOOL))
    get_and_set.put(mask, places, 0)
    return mask


def _paired_blocks(long: View, short: View, axis: int, mask: View) -> Iterator[tuple[View, View, tuple[Any, ...]]]:
    """A block of each array, and the key under which the first has the elements of the second.

    NumPy copies the runs of a mask that is mostly true whole, where our indexing would list each element.
    """
    done = 0
    for (span,) in Grid(mask.shape, _BLOCK * mask.size // long.size) if long.size else ():
        chosen = blocks.values_of(along(mask, 0, span.start, span.stop))
        start, done = done, done + int(np.count_nonzero(chosen))
        yield along(long, axis, span.start, span.stop), along(short, axis, start, done), (*[slice(None)] * axis, chosen)


def _checked_place(place: int, length: int, end: int, axis: int) -> int:
    """A place counted from the start, which must lie before ``end``."""
    if not -length <= place < end:
        raise IndexError(f"index {place} is out of bounds for axis {axis} with size {length}")
    return place + length if place < 0 else place


def _without_runs(view: View, axis: int, gaps: Sequence[tuple[int, int]]) -> View:
    """A copy without the runs that have these starts and stops, which are in order."""
    runs, start = [], 0
    for stop, resume in gaps:
        runs.append(along(view, axis, start, stop))
        start = resume
    return joining.join_alike((*runs, along(view, axis, start, view.shape[axis])), axis)


def delete(view: View, obj: Any, axis: Any = None) -> Any:
    view, axis = _on_axis(view, axis)
    length = view.shape[axis]
    if type(obj) is int:
        place = _checked_place(obj, length, length, axis)
        return _without_runs(view, axis, [(place, place + 1)])
    if isinstance(obj, slice):
        places = range(length)[obj]
        if places and abs(places.step) == 1:
            first = min(places[0], places[-1])
            return _without_runs(view, axis, [(first, first + len(places))])
    elif is_mask(obj := as_indices(obj)):
        if obj.shape != (length,):
            raise ValueError(f"a mask for delete must have the shape ({length},) of its axis, not {obj.shape}")
    elif _has_long_runs(view, obj.size):
        chosen = {_checked_place(place, length, length, axis) for place in blocks.values_of(obj).ravel().tolist()}
        return _without_runs(view, axis, [(place, place + 1) for place in sorted(chosen)])
    mask = _all_but(view, axis, obj)
    if are_made_whole(view.device) or _has_long_runs(view, length):
        return get_and_set.get(view, (*[slice(None)] * axis, mask))
    result = allocate(_resized_along(view.shape, axis, count_true(mask)), view.form)
    for source, target, key in _paired_blocks(view, result, axis, mask):
        transfer.assign(target, blocks.values_of(source)[key], "wrap")
    return result


def _insertable(view: View, values: object) -> tuple[Array, Element]:
    """The values as NumPy would convert them, and an element that holds both them and the view's."""
    array = as_array(values)
    element = view.element
    if element.boolean or not array.size:
        return array, element
    is_one_number = array.size == 1 and dtype_of(array).kind in "biuf"
    low, high = [blocks.values_of(array).item()] * 2 if is_one_number else extremes(array)
    if element.min <= low and high <= element.max:
        return array, element
    array = as_numpy_would("np.insert", blocks.values_of(array), element.unpacked)
    grown = grown_type([view.form], dtype_of(view), extremes(array))
    assert isinstance(grown, Element)
    return array, grown


def insert(view: View, obj: Any, values: object, axis: Any = None) -> Any:
    blocks.require_host("insert", view)
    view, axis = _on_axis(view, axis)
    length = view.shape[axis]
    given = np.arange(*obj.indices(length)) if isinstance(obj, slice) else blocks.values_of(as_indices(obj))
    if given.ndim > 1:
        raise ValueError("index array argument obj to insert must be one dimensional or scalar")
    if is_mask(given):
        return NotImplemented  # Its meaning depends on NumPy's version.
    array, element = _insertable(view, values)
    form = view.device.form(element)
    if given.size == 1:
        place = _checked_place(given.item(), length, length + 1, axis)
        array = with_axes(array, operator.getitem, (*[None] * (view.ndim - array.ndim), ...))
        if given.ndim == 0 and axis:  # Each item of the values is one new slice.
            array = with_axes(array, np.moveaxis, 0, axis)
        stop = place + array.shape[axis]
        result = allocate(_resized_along(view.shape, axis, length + array.shape[axis]), form)
        dispatch.call(_PLACE, along(view, axis, 0, place), along(result, axis, 0, place))
        dispatch.call(_PLACE, along(view, axis, place, length), along(result, axis, stop, result.shape[axis]))
        transfer.assign(along(result, axis, place, stop), array)
        return result
    for end in extremes(given) if given.size else ():
        _checked_place(end, length, length + 1, axis)
    places = given.astype(np.intp)
    places[places < 0] += length
    order = places.argsort(kind="stable")
    cuts = places[order]
    places[order] += np.arange(len(places))
    result = allocate(_resized_along(view.shape, axis, length + len(places)), form)
    if _has_long_runs(view, len(places)):
        for shift, (start, stop) in enumerate(itertools.pairwise([0, *cuts.tolist(), length])):
            dispatch.call(_PLACE, along(view, axis, start, stop), along(result, axis, start + shift, stop + shift))
    else:
        for target, source, key in _paired_blocks(result, view, axis, _all_but(result, axis, places)):
            spread = np.zeros(target.shape, dtype_of(view))
            spread[key] = blocks.values_of(source)
            transfer.assign(target, spread, "wrap")
    get_and_set.put(result, (*[slice(None)] * axis, places), array)
    return result


def resize(view: View, new_shape: Any) -> View:
    shape = _layout.checked_shape(new_shape, view.element.bits)
    result = allocate(shape, view.form, zeroed=not view.size)
    if view.size:
        flat, target = ravel(view), ravel(result)
        whole, rest = divmod(result.size, view.size)
        bits = view.element.bits
        dispatch.call(_PLACE, flat, target.with_layout((whole, view.size), (view.size * bits, bits), 0))
        dispatch.call(_PLACE, along(flat, 0, 0, rest), along(target, 0, result.size - rest, result.size))
    return result


def _leaves(arrays: Any, depth: int = 0) -> list[tuple[int, Any]]:
    """What some nested lists hold, each with its depth. An empty list counts as a leaf."""
    if type(arrays) is list and arrays:
        return [leaf for item in arrays for leaf in _leaves(item, depth + 1)]
    return [(depth, unwrap(arrays))]


def _laid_out(arrays: Any, axis: int, ndim: int) -> tuple[Shape, list[tuple[list[int], View]]]:
    """The shape of nested blocks whose outermost list runs along an axis, and the corner of each block."""
    if type(arrays) is not list:
        view = unwrap(arrays)
        return (1,) * (ndim - view.ndim) + view.shape, [([0] * ndim, view)]
    parts = [_laid_out(item, axis + 1, ndim) for item in arrays]
    start = 0
    for shape, placed in parts:
        if _resized_along(shape, axis, 0) != _resized_along(parts[0][0], axis, 0):
            raise ValueError(f"blocks of shapes {parts[0][0]} and {shape} cannot be joined along axis {axis}")
        for corner, _ in placed:
            corner[axis] += start
        start += shape[axis]
    return _resized_along(parts[0][0], axis, start), [block for _, placed in parts for block in placed]


def block(arrays: Any) -> Any:
    """Beside an ordinary array or a scalar the result is NumPy's, as it is for `numpy.concatenate`."""
    depths, views = zip(*_leaves(arrays), strict=True)
    if len(set(depths)) > 1 or not all(isinstance(view, View) for view in views):
        return NotImplemented
    forms = {view.form for view in views}
    if not isinstance(element := joining.joined_type(forms), Element):
        return NotImplemented
    ndim = max(depths[0], *(view.ndim for view in views))
    shape, placed = _laid_out(arrays, ndim - depths[0], ndim)
    result = allocate(shape, common_device(*forms).form(element))
    for corner, view in placed:
        offset = sum(map(operator.mul, corner, result.strides))
        dispatch.call(_PLACE, view, result.with_layout(view.shape, result.strides[ndim - view.ndim :], offset))
    return result
