"""Reading and writing by NumPy's indexing rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from packedarray_kernels.backend import Constant
from packedarray_kernels.core.view import View

from .. import _layout
from .._device import allocate, cpu, device_of, on_host
from . import blocks, scatter, transfer
from .device_indexing import flat_indices
from .selection import Selection, is_array, parse, select
from .values import as_array, require_writeable

_LEAST_ROW = 4  # Shorter rows go quicker an element at a time.
_LONG_ROW = 1 << 18  # Longer ones go one to a call.
_GATHER_BLOCK = 1 << 21
_ROW_BLOCK_BITS = 1 << 25


def get(view: View, key: Any) -> Any:
    """``view[key]``: a view, a new array, or a NumPy scalar."""
    items = parse(key)
    if any(map(is_array, items)):
        selection = select(view, items)
        result = allocate(_layout.checked_shape(selection.shape, view.element.bits), view.element, device_of(view))
        if result.size:
            _take(selection, result)
    else:
        result = _layout.basic_index(view, items)
    return result if result.ndim or any(item is ... for item in items) else transfer.scalar(result)


def put(view: View, key: Any, values: Any) -> None:
    """``view[key] = values``."""
    require_writeable(view)
    items = parse(key)
    if not any(map(is_array, items)):
        transfer.assign(_layout.basic_index(view, items), values)
        return
    selection, source = select(view, items, writing=True), as_array(values)
    checked = scatter.checked_values(view, source, selection.shape, "raise")
    if 0 in selection.shape:
        return
    mask = selection.terms[0].indices
    covers = scatter.is_mask(mask) and mask.shape == selection.view.shape
    if isinstance(checked, Constant) and covers and on_host(view) and 16 * selection.picked[0] > mask.size:
        transfer.assign_where(selection.view, checked.value, mask)
    else:
        _put(selection, checked)


def take_flat(view: View, indices: blocks.Array) -> View:
    """A new array of the elements at flat indices."""
    scatter.check_indices(indices, view.size)
    result = allocate(indices.shape, view.element, device_of(view))
    _gather_into(result, view, indices)
    return result


def _gather_into(result: View, view: View, indices: blocks.Array) -> None:
    for region in blocks.Grid(indices.shape, _GATHER_BLOCK if on_host(result) else indices.size):
        values = scatter.gather(view, blocks.part(indices, region), mode="drop")
        transfer.assign(_layout.crop(result, region), values, "wrap", fresh=True)


def _lone_indices(selection: Selection) -> Any:
    """The indices, if they are all that there is to a selection from one axis."""
    indices = selection.terms[0].indices
    return indices if selection.view.ndim == 1 and not scatter.is_mask(indices) else None


def _by_rows(selection: Selection) -> bool:
    return selection.row.size >= _LEAST_ROW


def _moved(row: View, offset: int) -> View:
    return row.with_layout(row.shape, row.strides, row.offset + offset)


def _take(selection: Selection, result: View) -> None:
    if (indices := _lone_indices(selection)) is not None:
        _gather_into(result, selection.view, indices)
    elif not on_host(selection.view):
        _gather_into(result, *flat_indices(selection))
    elif _by_rows(selection):
        for region, offsets in selection.pieces(1, whole_rows=True):
            cpu.copy_rows(_layout.crop(result, region), selection.row, offsets, to_rows=False)
    else:
        for region, flat, steps in selection.flat_pieces():
            _gather_into(_layout.crop(result, region), flat, steps)


def _put(selection: Selection, values: Any) -> None:
    if (indices := _lone_indices(selection)) is not None:
        scatter.store_checked(selection.view, indices, values, "wrap")
    elif not on_host(selection.view):
        scatter.store_checked(*flat_indices(selection), values, "wrap")
    elif _by_rows(selection):
        _put_rows(selection, values)
    else:
        for region, flat, steps in selection.flat_pieces():
            scatter.store_checked(flat, steps, scatter.value_part(values, region), "wrap")


def _put_rows(selection: Selection, values: Any) -> None:
    row = selection.row
    limit = 1 if row.size > _LONG_ROW else _ROW_BLOCK_BITS // (row.size * row.element.bits)
    for region, offsets in selection.pieces(1, whole_rows=True, most=limit):
        part = values.value if isinstance(values, Constant) else blocks.part(values, region)
        if offsets.size == 1:
            transfer.assign(_moved(row, offsets.item()), part, "wrap")
        else:
            shape = offsets.shape + row.shape
            dense = transfer.pack(
                np.asarray(part) if isinstance(part, int) else blocks.distinct(part), row.element, "wrap"
            )
            cpu.copy_rows(_layout.broadcast(dense, shape), row, offsets, to_rows=True)
