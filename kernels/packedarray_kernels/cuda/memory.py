"""Device memory: allocation, copies, and views of other libraries' arrays.

The ``data`` of a device view is any object with ``__cuda_array_interface__``.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from cuda.bindings.driver import CUpointer_attribute
from numpy.typing import DTypeLike, NDArray

from ..core.element import Element
from ..core.view import WORD_BITS, Shape, View
from .runtime import STREAM, allocate, current_gpu, driver, require
from .streams import in_turn

_KERNEL_TYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"}


def address(data: Any) -> int:
    """The address of the byte that a view's offset counts from."""
    return int(data.__cuda_array_interface__["data"][0])


def empty(shape: Shape, dtype: DTypeLike) -> Any:
    require()
    dtype = np.dtype(dtype)
    # A whole number of words, so that every word that covers an element can be read.
    word_count = max(1, -(-math.prod(shape) * dtype.itemsize // 4))
    return allocate(shape, _dense_strides(shape, dtype.itemsize), dtype, 4 * word_count)


def zeros(shape: Shape, dtype: DTypeLike, *, skip: int = 0) -> Any:
    """The first ``skip`` elements are left as `empty` leaves them."""
    array = empty(shape, dtype)
    if skip < array.size:
        start = skip * array.dtype.itemsize
        with in_turn():
            driver.cuMemsetD8Async(address(array) + start, 0, array.nbytes - start, STREAM)
    return array


def upload(host: NDArray[Any]) -> Any:
    # The driver has read pageable memory by the time that the call returns, but not page-locked memory.
    # Only a copy is sure to be pageable, and for a large array waiting is cheaper than making one.
    small = host.nbytes <= 1 << 16
    host = np.array(host, host.dtype.newbyteorder("="), order="C", copy=small or None)
    array = empty(host.shape, host.dtype)
    if host.size:
        with in_turn():
            driver.cuMemcpyHtoDAsync(address(array), host.ctypes.data, host.nbytes, STREAM)
        if not small:
            driver.cuStreamSynchronize(STREAM)
    return array


def download(view: View) -> tuple[NDArray[np.uint32], int]:
    """The words that cover a view, and its bit offset in them."""
    if view.size == 0:
        return np.empty(0, np.uint32), 0
    origin = 8 * address(view.data) + view.offset
    reaches = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    first_bit = origin + sum(reach for reach in reaches if reach < 0)
    end_bit = origin + sum(reach for reach in reaches if reach > 0) + view.element.bits
    first_word = first_bit // WORD_BITS
    words = np.zeros(-(-end_bit // WORD_BITS) - first_word, np.uint32)
    # Another library's allocation may end in the middle of a word.
    _copy_to_host(words.view(np.uint8)[: -(-end_bit // 8) - 4 * first_word], 4 * first_word, view)
    return words, origin - first_word * WORD_BITS


def to_host(array: Any) -> NDArray[Any]:
    """A copy of an array that `empty` made."""
    host = np.empty(array.shape, array.dtype)
    _copy_to_host(host, address(array))
    return host


def _copy_to_host(host: NDArray[Any], pointer: int, *views: View) -> None:
    with in_turn(*views):
        driver.cuMemcpyDtoHAsync(host.ctypes.data, pointer, host.nbytes, STREAM)
    driver.cuStreamSynchronize(STREAM)


def view_of(array: Any) -> View:
    """The elements of anything with ``__cuda_array_interface__``, in place."""
    require()
    interface = array.__cuda_array_interface__
    dtype, shape = _dtype_of(interface["typestr"]), tuple(map(int, interface["shape"]))
    strides = interface.get("strides") or _dense_strides(shape, dtype.itemsize)
    pointer, read_only = interface["data"]
    if interface.get("mask") is not None:
        raise TypeError("a masked device array cannot be used: fill its masked elements first")
    if math.gcd(pointer, *strides) % dtype.itemsize:
        raise ValueError(
            f"a device array of {dtype} at {pointer:#x} with strides {tuple(strides)} is not aligned to "
            f"{dtype.itemsize} bytes: copy it first"
        )
    if pointer and driver.get_device_count() > 1:
        _check_device(pointer)
    element = Element(dtype.kind, 8 * dtype.itemsize)
    return View(array, element, shape, tuple(8 * int(stride) for stride in strides), 0, not read_only)


def _dtype_of(typestr: str) -> np.dtype[Any]:
    if typestr[1:] not in _KERNEL_TYPES or not np.dtype(typestr).isnative:
        # The interface has no names for bfloat16 and its kin, which come as void or as floats of one byte.
        raise TypeError(
            f"a device array of {typestr} cannot be used: kernels take native bools, integers, float16, float32 "
            "and float64, so convert to one of those"
        )
    return np.dtype(typestr)


def _check_device(pointer: int) -> None:
    home = driver.cuPointerGetAttribute(CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)
    if home != (current := current_gpu().number):
        raise ValueError(
            f"an array on GPU {home} cannot be used while GPU {current} is current: "
            f"copy it there, or call numba.cuda.select_device({home}) first"
        )


def _dense_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
