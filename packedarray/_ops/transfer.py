"""Moving values between arrays: packing, unpacking, copying and changing width."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from packedarray_kernels.backend import Constant
from packedarray_kernels.core.element import Element, Overflow
from packedarray_kernels.core.view import Shape, View, may_repeat

from .. import _device, _layout
from .._device import allocate, backend, device_of, is_device_array, on_host, ordinary_view
from .._dtypes import BY_ELEMENT, numpy_dtype, packed_or_none
from .._layout import Region
from . import blocks
from .blocks import Array, Scratch
from .values import as_array, check_values, extremes, fit_block, fit_cost, fit_number, require_writeable


def broadcast(array: Array, shape: Shape) -> Any:
    """A source for a target of this shape. As in NumPy, it may have extra leading axes of length 1."""
    if array.shape == shape:
        return array
    extra = max(array.ndim - len(shape), 0)
    fits = all(n in (1, wanted) for n, wanted in zip(array.shape[::-1], shape[::-1], strict=False))
    if not fits or any(length != 1 for length in array.shape[:extra]):
        raise ValueError(f"could not broadcast input array from shape {array.shape} into shape {shape}")
    if isinstance(array, View):
        return _layout.broadcast(array.with_layout(array.shape[extra:], array.strides[extra:], array.offset), shape)
    return np.broadcast_to(array[(0,) * extra + (...,)], shape)


def as_view(array: Any) -> View:
    return array if isinstance(array, View) else ordinary_view(np.asarray(array))


def apart_from(target: Array, source: Array, *, may_be_same: bool = False) -> Any:
    """``source``, or a copy if writing ``target`` could change it."""
    have, want = as_view(source), as_view(target)
    if not _device.may_overlap(want, have) or not source.size or not target.size:
        return source
    if may_be_same and _device.same_elements(want, have) and not may_repeat(want):
        return source
    unique = blocks.distinct(source)
    return broadcast(copy(unique) if isinstance(unique, View) else unique.copy(), source.shape)


def in_storage_order(target: Array, *others: Array) -> list[Any]:
    """The arrays with their axes flipped and ordered alike, so that the target is written front to back."""
    arrays, strides = [target, *others], target.strides
    if len(strides) == 1 and strides[0] >= 0:
        return arrays
    order = _layout.storage_order(strides)
    if min(strides, default=0) >= 0 and order == sorted(order):
        return arrays
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)

    def arrange(array: Any) -> Any:
        return array[flips].transpose(order)

    return [_layout.rearranged(a, arrange) if isinstance(a, View) else arrange(a) for a in arrays]


def write_blocks(target: Array, grid: blocks.Grid, work: Any) -> None:
    """Run ``work(region, scratch)`` everywhere: in order, if the target's elements may share bits."""
    if may_repeat(as_view(target)):
        for region in grid:
            blocks.with_scratch(work, region)
    else:
        blocks.for_each(grid, work)


def kernel_source(target: View, source: Any, overflow: Overflow) -> Any:
    """``source`` as a view where a kernel can take it as it is, uploaded if the target is on a device."""
    if is_device_array(source):
        source = ordinary_view(source)
        if source.element.kind == "f":
            source = _pack_device_floats(source, target.element, overflow)
    elif isinstance(source, np.ndarray) and not on_host(target):
        return _device.to_cuda(pack(source, target.element, overflow))
    elif isinstance(source, np.ndarray):
        direct = blocks.is_machine_integer(source.dtype) and source.flags.c_contiguous
        return ordinary_view(source) if direct else source
    backend(target, source)
    return source


def _pack_device_floats(source: View, element: Element, overflow: Overflow) -> View:
    packed = allocate(source.shape, element, "cuda")
    if source.size:
        for value in extremes(source):
            fit_number(value, element, overflow)
        backend(source).convert(packed, source, "wrap" if overflow == "raise" else overflow)
    return packed


def assign(target: View, values: Any, overflow: Overflow = "raise", *, fresh: bool = False) -> None:
    """``target[...] = values``. Unless the target is ``fresh``, nothing is written before all is checked."""
    require_writeable(target)
    source = as_array(values)
    if isinstance(source, np.ndarray) and source.size == 1:
        broadcast(source, target.shape)
        fill(target, source.item(), overflow)
        return
    source = broadcast(kernel_source(target, source, overflow), target.shape)
    if target.size == 0:
        return
    if not fresh:
        if isinstance(source, View) and source.element == target.element and _device.same_elements(target, source):
            return
        source = apart_from(target, source, may_be_same=True)
    target, source = in_storage_order(target, source)
    direct = isinstance(source, View) and not (on_host(source) and blocks.is_awkward(source))
    if not (direct and (fresh or overflow != "raise")):
        check_values(source, target.element, overflow)
    if not direct:
        _assign_blocks(target, source, overflow)
    elif not backend(target).convert(target, source, overflow if fresh or overflow != "raise" else "wrap"):
        check_values(source, target.element, overflow)


def _assign_blocks(target: View, source: Array, overflow: Overflow, where: Array | None = None) -> None:
    def work(region: Region, scratch: Scratch) -> None:
        values = fit_block(blocks.read(blocks.part(source, region), scratch), target.element, overflow)
        mask = None if where is None else blocks.read(blocks.part(where, region), scratch)
        blocks.write(blocks.part(target, region), values, scratch, mask)

    cost = fit_cost(source) + (0 if where is None else 13)
    write_blocks(target, blocks.grid_for([target, source], cost), work)


def assign_where(target: View, values: Any, where: Array, overflow: Overflow = "raise") -> None:
    """Assign only where a mask is true. Values elsewhere are ignored, in range or not."""
    require_writeable(target)
    source = as_array(values)
    _device.require_host("a masked write", target, source, where)
    source, where = (apart_from(target, broadcast(a, target.shape), may_be_same=True) for a in (source, where))
    if target.size == 0:
        return
    target, source, where = in_storage_order(target, source, where)
    try:
        check_values(source, target.element, overflow)
    except (OverflowError, ValueError):
        _assign_selected(target, source, where, overflow)
    else:
        _assign_blocks(target, source, overflow, where)


def _assign_selected(target: View, source: Array, where: Array, overflow: Overflow) -> None:
    def work(writing: bool, region: Region, scratch: Scratch) -> None:
        values, mask = (blocks.read(blocks.part(array, region), scratch) for array in (source, where))
        values = np.where(mask, values, 0)
        if writing:
            blocks.write(blocks.part(target, region), fit_block(values, target.element, overflow), scratch, mask)
        else:
            check_values(values, target.element, overflow)

    for writing in (False, True):
        write_blocks(target, blocks.grid_for([target, source], fit_cost(source) + 24), functools.partial(work, writing))


def fill(target: View, value: Any, overflow: Overflow = "raise") -> None:
    require_writeable(target)
    constant = Constant(fit_number(value, target.element, overflow), target.element)
    if target.size:
        backend(target).convert(in_storage_order(blocks.distinct(target))[0], constant, "wrap")


def pack(values: Any, element: Element, overflow: Overflow = "raise", device: str | None = None) -> View:
    """A new dense array of these values, by default on their device."""
    source = as_array(values)
    target = allocate(_layout.checked_shape(tuple(source.shape), element.bits), element, device or device_of(source))
    assign(target, source, overflow, fresh=True)
    return target


def full(shape: _layout.ShapeLike, value: Any, element: Element, device: str) -> View:
    zero = type(value) is int and value == 0
    view = allocate(_layout.checked_shape(shape, element.bits), element, device, zeroed=zero)
    if not zero:
        assign(view, value, fresh=True)
    return view


def check_casting(element: Element, dtype: Any, casting: Any) -> None:
    """NumPy's rules, with "safe" judged by the ranges of packed dtypes."""
    packed = packed_or_none(dtype)
    allowed = np.can_cast(numpy_dtype(element), packed.dtype if packed else dtype, casting)
    if packed and casting not in ("same_kind", "unsafe"):
        holds = packed.min <= element.min and element.max <= packed.max and (element.boolean or packed.kind != "b")
        allowed = holds if casting == "safe" else packed._element == element
    if not allowed:
        raise TypeError(
            f"Cannot cast array data from {BY_ELEMENT[element]} to {dtype} according to the rule {casting!r}"
        )


def astype(view: View, dtype: Any, overflow: Overflow, always_copy: bool = True) -> Any:
    """A packed array for a packed dtype, and an ordinary one for a dtype or name that is NumPy's."""
    if packed := packed_or_none(dtype):
        return pack(view, packed._element, overflow) if always_copy or packed._element != view.element else view
    wanted = np.dtype(dtype)
    if overflow == "wrap" or wanted.kind not in "iu" or np.can_cast(numpy_dtype(view.element), wanted):
        return unpack(view, wanted)
    out = _device.allocate_ordinary(view.shape, wanted.newbyteorder("="), device_of(view))
    assign(ordinary_view(out), view, overflow, fresh=True)
    return out if wanted.isnative else out.byteswap(inplace=True).view(wanted)


def copy(view: View, order: str | None = "C") -> View:
    """A dense copy: in Fortran order if that is asked for, and otherwise in C order."""
    if order not in ("C", "K", "k") and is_fortran_order(view, order):
        return transposed(copy(transposed(view)))
    return pack(view, view.element, "wrap")


def to_device(view: View, device: str) -> View:
    if device == device_of(view):
        return view
    if not view.size:
        return allocate(view.shape, view.element, device)
    dense = view if _layout.is_dense(view) and view.offset % 32 == 0 else copy(view)
    return _device.to_host(dense) if device == "cpu" else _device.to_cuda(dense)


def reshape(view: View, shape: _layout.ShapeLike, order: str = "C", copy_: bool | None = None) -> View:
    lengths = _layout.checked_shape(_layout.resolve_shape(shape, view.size), view.element.bits)
    if is_fortran_order(view, order):
        return transposed(reshape(transposed(view), lengths[::-1], "C", copy_))
    reshaped = None if copy_ else _layout.reshape_in_place(view, lengths)
    if reshaped is not None:
        return reshaped
    if copy_ is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return copy(view).with_layout(lengths, _layout.dense_strides(lengths, view.element.bits), 0)


def ravel(view: View, order: str = "C", *, always_copy: bool = False) -> View:
    if order in ("K", "k"):
        moving = iter(axis for axis in _layout.storage_order(view.strides) if view.strides[axis])
        view, order = _layout.permute(view, [next(moving) if s else k for k, s in enumerate(view.strides)]), "C"
    view = transposed(view) if is_fortran_order(view, order) else view
    return reshape(view, view.size, copy_=always_copy or not _layout.is_dense(view))


def transposed(view: View) -> View:
    return view.with_layout(view.shape[::-1], view.strides[::-1], view.offset)


def is_fortran_order(view: View, order: str | None) -> bool:
    letter = "C" if order is None else str(order).upper()
    if letter not in ("C", "F", "A"):
        raise ValueError(f"order must be one of 'C', 'F' or 'A', not {order!r}")
    return letter == "F" or (letter == "A" and not _layout.is_dense(view) and _layout.is_dense(transposed(view)))


def unpack(view: View, dtype: Any = None, out: Any = None) -> Any:
    """An ordinary array on the same device. Values are cast as by NumPy's ``astype``."""
    wanted = numpy_dtype(view.element) if dtype is None else np.dtype(dtype)
    if out is None:
        if wanted.itemsize == 0:  # Text: NumPy chooses the length.
            return unpack(view).astype(wanted)
        out = _device.allocate_ordinary(view.shape, wanted, device_of(view))
    else:
        check_out(view, out, view.shape)
        if dtype is not None and wanted != ordinary_dtype(out):
            raise TypeError(f"out has dtype {ordinary_dtype(out)}, but dtype is {wanted}")
        view = apart_from(out, view) if on_host(view) else apart_from(ordinary_view(out), view)
    if view.size == 0:
        return out
    if not on_host(view):
        backend(view).convert(ordinary_view(out), view, "wrap")
        return out
    target, source = in_storage_order(np.asarray(out), view)
    if has_kernel_type(target.dtype) and target.flags.c_contiguous and not blocks.is_awkward(source):
        _device.cpu.convert(ordinary_view(target), source, "wrap")
        return out

    def work(region: Region, scratch: Scratch) -> None:
        np.copyto(blocks.part(target, region), blocks.read(blocks.part(source, region), scratch), "unsafe")

    blocks.for_each(blocks.grid_for([target, source], 2 * blocks.read_cost(source)), work)
    return out


def has_kernel_type(dtype: np.dtype[Any]) -> bool:
    return blocks.is_machine_integer(dtype) or dtype in (np.float32, np.float64)


def ordinary_dtype(array: Any) -> np.dtype[Any]:
    return np.dtype(array.dtype if isinstance(array, np.ndarray) else array.__cuda_array_interface__["typestr"])


def check_out(view: View, out: Any, shape: Shape) -> None:
    """Check that ``out`` can take unpacked values of ``view``."""
    if not (isinstance(out, np.ndarray) if on_host(view) else is_device_array(out)):
        place = "a NumPy array" if on_host(view) else "a device array (or move the source with to_device)"
        raise TypeError(f"out must be {place}, not {'a packed array' if isinstance(out, View) else type(out).__name__}")
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {shape}")
    require_writeable(out if on_host(view) else ordinary_view(out))


def item(view: View, position: int) -> int:
    """The element at a bit position. On the host this needs no compiled code."""
    element = view.element
    if not on_host(view):
        view = _device.to_host(view.with_layout((), (), position))
        position = view.offset
    index, shift = divmod(position, 32)
    word: int = view.data.item(index)
    if shift + element.bits > 32:
        word |= view.data.item(index + 1) << 32
    field = word >> shift & element.mask
    return int(field != 0) if element.boolean else (field ^ -element.min) + element.min


def scalar(view: View) -> Any:
    """The only element of a view, as a NumPy scalar."""
    return numpy_dtype(view.element).type(item(view, view.offset))
