"""Scatter and gather by flat index."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.backend import Constant
from packedarray_kernels.core.element import Element, Overflow
from packedarray_kernels.core.view import Store, View

from .. import _device, _layout
from .._device import backend, device_of, is_device_array, on_host, ordinary_view
from .._dtypes import numpy_dtype
from .._layout import Region
from . import blocks, foreign, transfer
from .blocks import Array, Grid, Scratch
from .values import (
    as_array,
    check_values,
    extremes,
    fit_block,
    fit_cost,
    fit_number,
    require_writeable,
    unwrap,
)

_FAR = 1 << 62  # Outside every array.


def as_indices(indices: Any) -> Any:
    """A view or NumPy array of integers or bools. A device array comes back as a view."""
    given = foreign.adopt(unwrap(indices))
    if is_device_array(given):
        given = ordinary_view(given)
    if isinstance(given, View):
        array: Array = given
        kind = given.element.kind
    else:
        array = np.asarray(given)
        if not isinstance(given, np.ndarray) and array.dtype.kind in "fO":
            array = _huge_or_empty(given, array)
        kind = array.dtype.kind
    if kind not in "iub":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return array


def _huge_or_empty(given: Any, array: NDArray[Any]) -> NDArray[Any]:
    """Python integers that NumPy found no integer dtype for."""
    try:
        clipped = [min(max(operator.index(index), -_FAR), _FAR) for index in np.array(given, object).flat]
    except TypeError:
        return array
    return np.array(clipped, np.int64).reshape(array.shape)


def is_mask(indices: Array) -> bool:
    return indices.element.boolean if isinstance(indices, View) else indices.dtype.kind == "b"


def check_indices(indices: Array, length: int, axis: int = 0) -> None:
    plain = isinstance(indices, np.ndarray) and indices.flags.c_contiguous and blocks.is_machine_integer(indices.dtype)
    if not indices.size or (plain and length and _device.cpu.indices_fit(ordinary_view(indices), length)):
        return
    for index in extremes(indices):
        if not -length <= index < length:
            shown = "of 2**62 or more" if abs(index) >= _FAR else index
            raise IndexError(f"index {shown} is out of bounds for axis {axis} with size {length}")


def _flat_indices(view: View, indices: Any, mode: str) -> Any:
    array = as_indices(indices)
    if is_mask(array):
        raise TypeError("indices must be integers, not bools: to use a mask, write a[mask]")
    if on_host(view) and isinstance(array, View):
        backend(view, array)
    if mode == "raise":
        check_indices(array, view.size)
    return array


def _as_vector(array: Array) -> View | None:
    """A host array as one strided run that kernels can take, if it is one."""
    if isinstance(array, View) or not blocks.is_machine_integer(array.dtype):
        return None
    return _layout.reshape_in_place(ordinary_view(array), (array.size,))


def _index_block(indices: Array, scratch: Scratch) -> View:
    block = blocks.read(indices, scratch)
    return ordinary_view(scratch.dense(block, block.dtype.newbyteorder("=")).reshape(-1))


def device_vector(array: Array) -> View:
    """Indices or values as one run of a machine type on the device."""
    if isinstance(array, np.ndarray):
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
        return ordinary_view(_device.cuda().upload(flat))
    array = transfer.to_device(array, "cuda")
    flat_view = _layout.reshape_in_place(array, (array.size,))
    if flat_view is not None and (array.element.bits == 64 or array.placement == "whole"):
        return flat_view
    dense = ordinary_view(transfer.unpack(array))
    return dense.with_layout((array.size,), (dense.element.bits,), dense.offset)


def gather(view: View, indices: Any, out: Any = None, mode: str = "raise") -> Any:
    index = _flat_indices(view, indices, mode)
    if out is None:
        out = _device.allocate_ordinary(index.shape, numpy_dtype(view.element), device_of(view))
    else:
        transfer.check_out(view, out, index.shape)
        if not np.can_cast(numpy_dtype(view.element), transfer.ordinary_dtype(out), "same_kind"):
            raise TypeError(f"cannot gather {numpy_dtype(view.element)} values into {transfer.ordinary_dtype(out)}")
        target = out if on_host(view) else ordinary_view(out)
        view, index = transfer.apart_from(target, view), transfer.apart_from(target, index)
    if index.size:
        (_gather_on_host if on_host(view) else _gather_on_device)(view, index, out)
    return out


def _gather_on_host(view: View, index: Array, out: NDArray[Any]) -> None:
    flat_index, flat_out = _as_vector(index), _as_vector(out)
    if flat_index is not None and flat_out is not None:
        _device.cpu.gather(flat_out, view, flat_index)
        return

    def work(region: Region, scratch: Scratch) -> None:
        part = blocks.part(index, region)
        values = scratch.empty((part.size,), numpy_dtype(view.element))
        _device.cpu.gather(ordinary_view(values), view, _index_block(part, scratch))
        blocks.part(out, region)[...] = values.reshape(part.shape)

    blocks.for_each(Grid(index.shape, blocks.budget() // 16), work)


def _gather_on_device(view: View, index: Array, out: Any) -> None:
    flat_out = _layout.reshape_in_place(ordinary_view(out), (index.size,))
    if flat_out is None or flat_out.element.kind == "f":
        raise ValueError("on a device, out must be an integer array that can be flattened without a copy")
    backend(view).gather(flat_out, view, device_vector(index))


def checked_values(target: View, values: Any, shape: tuple[int, ...], overflow: Overflow) -> Any:
    """A `Constant`, or an array of this shape that can be stored and that writing the target leaves alone."""
    source = as_array(values)
    if is_device_array(source):
        source = transfer.kernel_source(target, source, overflow)
    elif isinstance(source, View):
        backend(target, source)
    spread = transfer.broadcast(source, shape)
    if isinstance(source, np.ndarray) and source.size == 1:
        return Constant(fit_number(source.item(), target.element, overflow), target.element)
    check_values(spread, target.element, overflow)
    return transfer.apart_from(target, spread)


def value_part(values: Any, region: Region) -> Any:
    return values if isinstance(values, Constant) else blocks.part(values, region)


def scatter(view: View, indices: Any, values: Any, store: Store, overflow: Overflow, mode: str) -> None:
    require_writeable(view)
    index = transfer.apart_from(view, _flat_indices(view, indices, mode))
    store_checked(view, index, checked_values(view, values, index.shape, overflow), overflow, store)


def store_checked(view: View, index: Array, values: Any, overflow: Overflow, store: Store | None = None) -> None:
    """Scatter `checked_values`. With no ``store`` the last duplicate wins on the host, and one does on CUDA."""
    if not index.size or not view.size:
        return
    if not on_host(view):
        if not isinstance(values, Constant):
            if overflow == "saturate" or isinstance(values, np.ndarray):
                values = transfer.pack(values, view.element, overflow)
            values = device_vector(values)
        backend(view).scatter(view, device_vector(index), values, store or "cas")
    elif store is None:
        feed(index, values, view.element, overflow, lambda i, v: _device.cpu.scatter_in_order(view, i, v))
    else:
        feed(index, values, view.element, overflow, lambda i, v: _device.cpu.scatter(view, i, v, store))


def feed(
    index: Array,
    values: Any,
    element: Element,
    overflow: Overflow,
    kernel: Callable[[View, View | Constant], None],
) -> None:
    """Hand host indices and values to a kernel in order: at once if it can take them, or else in blocks."""
    flat_index = _as_vector(index)
    flat_values = values if isinstance(values, Constant) else None if overflow == "saturate" else _as_vector(values)
    if flat_index is not None and flat_values is not None:
        kernel(flat_index, flat_values)
        return

    def work(region: Region, scratch: Scratch) -> None:
        part = value_part(values, region)
        if not isinstance(part, Constant):
            part = _index_block(fit_block(blocks.read(part, scratch), element, overflow), scratch)
        kernel(_index_block(blocks.part(index, region), scratch), part)

    cost = 8 if isinstance(values, Constant) else 8 + fit_cost(values)
    for region in Grid(index.shape, blocks.BLOCK_BYTES // cost):
        blocks.with_scratch(work, region)
