"""`numpy.take`, `compress` and `put`: indexing with modes for indices out of range, and with values that repeat."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from packedarray_kernels.core.device import View
from packedarray_kernels.core.element import BOOL
from packedarray_kernels.core.shapes import Region
from packedarray_kernels.core.views import crop, is_dense

from ... import _layout
from ..._devices import allocate
from ..._planning import blocks, dispatch, transfer
from ..._planning.blocks import Grid, as_numbers
from ..._planning.cache import common_device, kind_of
from ..._planning.operands import (
    Array,
    as_array,
    as_typed,
    check_out,
    checked_choice,
    dtype_of,
    part,
    require_writeable,
)
from .. import shaping
from ..elementwise import ufunc_calls
from ..reductions.searching import count_true, flat_nonzero
from ..shaping import ravel
from . import element_lists, get_and_set, key_planning, key_running, scatter
from .key_checking import check_indices
from .key_parsing import as_indices, is_mask

_TAKEN_BLOCK = 1 << 20  # The elements in a temporary packed copy: at most 4 MiB.


def _index_blocks(view: View, indices: Array, length: int, mode: str, limit: int) -> Iterator[tuple[Region, Array]]:
    """Each block of the indices, wrapped or clipped to a length as the mode says. Bools count as 0 and 1."""
    for region in Grid(indices.shape, blocks.limit_on(view.device, min(limit, key_planning.INDEX_BLOCK))):
        numbers = part(indices, region)
        if length and mode != "raise":
            given = as_numbers(numbers)
            numbers = np.asarray(given % length if mode == "wrap" else given.clip(0, length - 1))
        yield region, as_numbers(numbers) if is_mask(numbers) else numbers


def _checked_mode(mode: object) -> str:
    return "raise" if mode == "raise" else checked_choice("mode", mode or "raise", ("raise", "wrap", "clip"))


def take(view: View, indices: object, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    index = as_indices(indices)
    mode = _checked_mode(mode)
    if not view.shape or (axis is None and is_dense(view)):
        view = ravel(view)
        axis = 0 if axis is None else axis
    k = 0 if axis is None else normalize_axis_index(axis, len(view.shape))
    shape = (view.size,) if axis is None else view.shape
    before, length, after = shape[:k], shape[k], shape[k + 1 :]
    if axis is not None and mode == "raise" and not is_mask(index) and 0 not in before:
        result = get_and_set.take_along(view, index, k)
    else:
        result = allocate(before + index.shape + after, view.form)
        limit = _TAKEN_BLOCK // max(math.prod(before + after), 1)
        for region, numbers in _index_blocks(view, index, length, mode, limit) if 0 not in before else ():
            taken = scatter.gather(view, numbers) if axis is None else get_and_set.take_along(view, numbers, k)
            transfer.assign(_layout.basic_index(result, (*[slice(None)] * k, *region)), taken, "wrap")
    if out is None:
        return ufunc_calls.finished(result)
    check_out(out, result.shape)
    transfer.store_result(out, result)
    return out


def compress(condition: object, a: object, axis: Any = None, out: Any = None, *, flatten: bool = False) -> Any:
    """An ordinary array, as NumPy's function gives. With ``flatten`` the condition may have any shape."""
    mask = as_typed(condition)
    common_device(kind_of(a), kind_of(mask))
    if not isinstance(a, View) or not a.shape or out is not None or (len(mask.shape) != 1 and not flatten):
        return NotImplemented
    blocks.require_host("compress", a)
    mask = mask if is_mask(mask) else transfer.pack(mask, BOOL) if isinstance(mask, View) else mask.astype(np.bool_)
    if axis is None and len(a.shape) == len(mask.shape) == 1:
        axis, flatten = 0, False
    done = 0
    if axis is None and mask.size == a.size:
        shaped = shaping.reshape(mask, a.shape) if isinstance(mask, View) else mask.reshape(a.shape)
        result = np.empty(count_true(mask), dtype_of(a))
        for region in Grid(a.shape, _TAKEN_BLOCK):
            taken = get_and_set.get(crop(a, region), part(shaped, region))
            transfer.assign(result[done : (done := done + taken.size)], taken)
        return result
    if axis is None or flatten or mask.size > a.shape[axis := normalize_axis_index(axis, len(a.shape))]:
        return NotImplemented
    if 0 < mask.size <= _TAKEN_BLOCK and a.size:
        return dispatch.call((key_running.taking_unpacked, axis), a, transfer.as_target(flat_nonzero(mask)))
    result = np.empty((*a.shape[:axis], count_true(mask), *a.shape[axis + 1 :]), dtype_of(a))
    for (span,) in Grid(mask.shape, _TAKEN_BLOCK) if result.size else ():
        chosen = part(mask, (span,))
        places = slice(done, done := done + count_true(chosen))
        for region in Grid((*a.shape[:axis], 1, *a.shape[axis + 1 :]), _TAKEN_BLOCK // chosen.size):
            first, last = region[:axis], region[axis + 1 :]
            taken = get_and_set.get(crop(a, (*first, span, *last)), (*[slice(None)] * axis, chosen))
            transfer.assign(result[(*first, places, *last)], taken)
    return result


def put(view: View, ind: object, v: object, mode: str = "raise") -> None:
    require_writeable(view)
    is_list = type(ind) is np.ndarray and ind.dtype == np.int64 and ind.size
    fits = type(v) is int or (type(v) is np.ndarray and type(ind) is np.ndarray and v.shape == ind.shape)
    if is_list and fits and mode == "raise" and is_dense(view):  # That is just ``flat[ind] = v``.
        dispatch.call((get_and_set.setting,), v, ravel(view), ind)
        return
    index = transfer.apart_from(view, as_indices(ind))
    mode = _checked_mode(mode)
    source = as_array(v)
    if mode == "raise" or not view.size:
        check_indices(index, view.size)
    if not source.size or not index.size:
        return
    cyclic = source.shape != index.shape
    if cyclic:  # The values repeat, or are cut, to the number of indices.
        flat = ravel(source) if isinstance(source, View) else source.reshape(-1)
        source = part(flat, (slice(0, min(index.size, flat.size)),))
    given = source.reshape(()) if isinstance(source, np.ndarray) and source.size == 1 else source
    stored = transfer.as_stored(given, view.element, "raise", view.device)
    values = transfer.checked_values(view, stored, source.shape, "raise")
    if mode == "raise" and not is_mask(index) and (isinstance(values, int) or not cyclic):
        return element_lists.store(view, index, values)
    done = 0
    for region, numbers in _index_blocks(view, index, view.size, mode, index.size):
        chosen = values
        if not isinstance(values, int) and cyclic:
            turns = np.arange(done, done + numbers.size).reshape(numbers.shape) % source.size
            chosen = get_and_set.take_along(values, turns, 0) if isinstance(values, View) else values[turns, ...]
        elif not isinstance(values, int):
            chosen = part(values, region)
        element_lists.store(view, numbers, chosen)
        done += numbers.size
