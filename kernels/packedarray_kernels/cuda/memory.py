"""Device memory: allocation, copies, and views of other libraries' arrays.

The ``data`` of a device view is any object with ``__cuda_array_interface__``.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from cuda.bindings.driver import CUpointer_attribute
from numpy.typing import DTypeLike, NDArray

from ..core.device import Device, Ordinary, View
from ..core.element import Element
from ..core.layout import WORD_BITS, Shape, dense_strides
from ..core.views import bit_span
from .runtime import STREAM, allocate, current_gpu, driver, require
from .streams import in_turn

_KERNEL_TYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"}
# For a larger upload, waiting for the device is cheaper than making a copy on the host.
_MOST_BYTES_COPIED = 1 << 16


def address(array: Ordinary) -> int:
    """The address of the byte that a view's offset counts from."""
    return int(array.__cuda_array_interface__["data"][0])


def empty(shape: Shape, dtype: DTypeLike) -> Ordinary:
    require()
    dtype = np.dtype(dtype)
    # A whole number of words, so that every word that covers an element can be read.
    word_count = max(1, -(-math.prod(shape) * dtype.itemsize // 4))
    return allocate(shape, dense_strides(shape, dtype.itemsize), dtype, 4 * word_count)


def zeros(shape: Shape, dtype: DTypeLike, *, skip: int = 0) -> Ordinary:
    """The first ``skip`` elements are left as `empty` leaves them."""
    array = empty(shape, dtype)
    if skip < array.size:
        start = skip * array.dtype.itemsize
        with in_turn():
            driver.cuMemsetD8Async(address(array) + start, 0, array.nbytes - start, STREAM)
    return array


def upload(array: NDArray[Any]) -> Ordinary:
    # The driver has read pageable memory by the time that the call returns, but not page-locked memory.
    # Only a copy is sure to be pageable.
    small = array.nbytes <= _MOST_BYTES_COPIED
    host = np.array(array, array.dtype.newbyteorder("="), order="C", copy=small or None)
    array = empty(host.shape, host.dtype)
    if host.size:
        with in_turn():
            driver.cuMemcpyHtoDAsync(address(array), host.ctypes.data, host.nbytes, STREAM)
        if not small:
            driver.cuStreamSynchronize(STREAM)
    return array


def read_words(view: View) -> tuple[NDArray[np.uint32], int]:
    """The words that cover a view, and its bit offset in them."""
    if view.size == 0:
        return np.empty(0, np.uint32), 0
    base = 8 * address(view.data)
    first_bit, end_bit = (base + bit for bit in bit_span(view))
    first_word = first_bit // WORD_BITS
    words = np.zeros(-(-end_bit // WORD_BITS) - first_word, np.uint32)
    # Another library's allocation may end in the middle of a word.
    _copy_to_host(words.view(np.uint8)[: -(-end_bit // 8) - 4 * first_word], 4 * first_word, view)
    return words, base + view.offset - first_word * WORD_BITS


def download(array: Ordinary) -> NDArray[Any]:
    """A copy of an array that `empty` made."""
    host = np.empty(array.shape, array.dtype)
    if host.size:
        _copy_to_host(host, address(array))
    return host


def _copy_to_host(host: NDArray[Any], pointer: int, *views: View) -> None:
    with in_turn(*views):
        driver.cuMemcpyDtoHAsync(host.ctypes.data, pointer, host.nbytes, STREAM)
    driver.cuStreamSynchronize(STREAM)


def view_of(device: Device, array: Ordinary) -> View:
    """The elements of anything with ``__cuda_array_interface__``, in place."""
    require()
    interface = array.__cuda_array_interface__
    dtype, shape = _dtype_of(interface["typestr"]), tuple(map(int, interface["shape"]))
    strides = interface.get("strides") or dense_strides(shape, dtype.itemsize)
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
    form = device.form(Element(dtype.kind, 8 * dtype.itemsize), packed=False)
    return View(array, form, shape, tuple(8 * int(stride) for stride in strides), 0, not read_only)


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
