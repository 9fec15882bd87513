"""Scatter and gather by flat index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from packedarray_kernels.core.device import Device, Ordinary, View
from packedarray_kernels.core.element import Overflow
from packedarray_kernels.core.layout import Region, StoreMode
from packedarray_kernels.core.programs import Gather, Plan, Scatter

from .. import _layout
from .._devices import view_of
from .._dtypes import numpy_dtype
from .._planning import blocks, transfer
from .._planning.blocks import Grid
from .._planning.cache import plan, required
from .._planning.operands import Array, array_leaf, dtype_of, part, require_writeable
from .selection import as_indices, beside, check_indices, is_mask

_BLOCK = 1 << 18  # Lists that a kernel cannot take as they are go this many at a time: 2 MiB of indices.


def _gathering(device: Device) -> Plan:
    return required("gather", device, Gather())


def _scattering(device: Device, mode: StoreMode, operation: str | None) -> Plan:
    return required("ufunc.at", device, Scatter(mode, operation))


def _flat_indices(view: View, indices: object, mode: str) -> Array:
    array = as_indices(indices)
    if is_mask(array):
        raise TypeError("indices must be integers, not bools: to use a mask, write a[mask]")
    if mode == "raise":
        check_indices(array, view.size)
    return transfer.within_reach(array, view)


def _as_list(array: Array, device: Device) -> View | None:
    """An array as one strided run of machine integers on a device, if it is one."""
    if isinstance(array, np.ndarray) and not array_leaf(0, array.dtype, device):
        return None
    view = view_of(array)
    if view.form.packed or view.form.element.kind == "f":
        return None
    return view if len(view.shape) == 1 else _layout.reshape_in_place(view, (view.size,))


def _listed(array: Array, view: View) -> View:
    """The same, copied if need be."""
    if (found := _as_list(array, view.device)) is None:
        if isinstance(array, View):
            copied = transfer.unpack(transfer.within_reach(array, view))
        else:
            copied = beside(view, np.ascontiguousarray(array))
        found = view_of(copied)
    return found.with_layout((array.size,), (found.element.bits,), found.offset) if len(found.shape) != 1 else found


def _regions(view: View, index: Array) -> Iterator[Region]:
    return iter(Grid(index.shape, blocks.limit_on(view.device, _BLOCK)))


def gather(view: View, indices: object, out: Ordinary = None, mode: str = "raise") -> Ordinary:
    index, device, own = _flat_indices(view, indices, mode), view.form.device, numpy_dtype(view.form.element)
    if out is None:
        target = transfer.as_target(out := device.allocate_ordinary(index.shape, own))
    else:
        target = transfer.checked_out(view, out, index.shape)
        if not np.can_cast(own, dtype_of(target), "same_kind"):
            raise TypeError(f"cannot gather {own} values into {dtype_of(target)}")
        view, index = transfer.apart_from(target, view), transfer.apart_from(target, index)
    if 0 in index.shape:
        return out
    kernel, listed, results = plan(_gathering, device), _as_list(index, device), _as_list(target, device)
    if listed and results:
        kernel((view, listed, results))
        return out
    for region in _regions(view, index):
        piece = part(target, region)
        direct = _as_list(piece, device)
        values = direct or view_of(device.allocate_ordinary((piece.size,), own))
        kernel((view, _listed(part(index, region), view), values))
        if not direct:
            transfer.assign(piece, _layout.reshape_in_place(values, piece.shape), "wrap")
    return out


def scatter(view: View, indices: object, values: object, store: StoreMode, overflow: Overflow, mode: str) -> None:
    require_writeable(view)
    index = transfer.apart_from(view, _flat_indices(view, indices, mode))
    source = transfer.as_stored(values, view.element, overflow, view.device)
    store_checked(view, index, transfer.checked_values(view, source, index.shape, overflow), overflow, store)


def store_checked(
    view: View, index: Array, values: Array | int, overflow: Overflow, store: StoreMode, operation: str | None = None
) -> None:
    """Hand indices and checked values to a kernel in order: at once if it can take them, or else in blocks."""
    if 0 in index.shape or 0 in view.shape:
        return
    device = view.form.device
    kernel, listed = plan(_scattering, device, store, operation), _as_list(index, device)
    given: Any = values if isinstance(values, int) else None if overflow == "saturate" else _as_list(values, device)
    if listed and given is not None:
        kernel((view, listed, given))
        return
    for region in _regions(view, index):
        if not isinstance(values, int):
            given = part(values, region)
            fits = overflow == "saturate" or dtype_of(given).kind == "f"
            given = _listed(transfer.pack(given, view.element, overflow) if fits else given, view)
        kernel((view, _listed(part(index, region), view), given))
