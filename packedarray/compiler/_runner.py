"""Runs an emitted SPIR-V kernel on a PackedArray."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import packedarray as pk
from packedarray._array import PackedArray
from packedarray._planning.operands import adopt, wrap

from . import _kernel_interface as interface
from ._layout import Layout, check_reach, numbers, position_unit
from ._request import INDEXED, WRITERS, layout_of
from ._vulkan import declared_capabilities, open_device


def run_vulkan(
    module: bytes,
    array: PackedArray,
    indices: ArrayLike | None = None,
    values: ArrayLike | None = None,
    *,
    device: int | str | None = None,
) -> PackedArray | NDArray[Any]:
    """Run a kernel from `emit_spirv` on a Vulkan device. This needs the ``vulkan`` extra.

    The words are copied to the device, and the device is released before the call returns.

    Parameters
    ----------
    module : bytes
        A "scatter", "gather", "pack" or "unpack" for the array's dtype. A view needs a module that was
        emitted for its layout, or for a dynamic one.
    array : PackedArray
    indices : array_like of int
        For "scatter" and "gather". They count elements in C order, and from the end if negative.
    values : array_like of int or bool
        For "scatter" and "pack". They are broadcast to the indices or to the array, and wrap.
    device : int or str, optional
        A device's number, or part of its name. By default a GPU is preferred.

    Returns
    -------
    PackedArray or numpy.ndarray
        "scatter" and "pack" change ``array`` and return it. "gather" and "unpack" return unpacked values.

    Examples
    --------
    >>> from packedarray.compiler import emit_spirv, run_vulkan
    >>> a = pk.zeros(4, pk.int4)
    >>> run_vulkan(emit_spirv("scatter", a.dtype), a, [0, -1], [-8, 7]).unpack()
    array([-8,  0,  0,  7], dtype=int8)
    """
    if not isinstance(module, bytes | bytearray | memoryview):
        raise TypeError(f"module must be the bytes of a SPIR-V binary, not {type(module).__name__}")
    module = bytes(module)
    kernel = interface.read_interface(module)
    _check_call(kernel, array, indices, values)
    dynamic = _dynamic_numbers(kernel, array)
    index_type = np.dtype(f"int{kernel.index_bits}")
    chosen = None if indices is None else _checked_indices(indices, array.size)
    shape = array.shape if chosen is None else chosen.shape
    source = np.zeros((), np.int32) if values is None else _wrapped_values(values, array)
    source = _broadcast(source, shape)
    count = math.prod(shape)
    if count == 0:
        return array if kernel.op in WRITERS else np.empty(shape, array.dtype.dtype)

    words = array.words[: layout_of(array).word_count(array.dtype)]
    with open_device(device, declared_capabilities(module)) as opened:
        opened.check_size("words", words.nbytes)
        opened.check_size("values", source.nbytes)
        buffers = {interface.WORDS: words, interface.VALUES: source.ravel()}
        if chosen is not None:
            opened.check_size("indices", count * index_type.itemsize)
            buffers[interface.INDICES] = chosen.astype(index_type).ravel()
        if dynamic:
            buffers[interface.DYNAMIC_NUMBERS] = np.array(dynamic, np.int64).astype(index_type)
        wanted = interface.WORDS if kernel.op in WRITERS else interface.VALUES
        result = opened.dispatch(module, kernel.name, buffers, -(-count // interface.WORKGROUP_SIZE), wanted)
    if kernel.op not in WRITERS:
        return result.astype(array.dtype.dtype).reshape(shape)
    _write_back(array, result, chosen)
    return array


def _check_call(kernel: interface.KernelInterface, array: object, indices: object, values: object) -> None:
    if not isinstance(array, PackedArray):
        raise TypeError(f"array must be a PackedArray, not {type(array).__name__}: pack it with pk.asarray")
    if array.device != "cpu":
        raise ValueError(f"array is on {array.device}, and Vulkan copies from the host: use to_device('cpu')")
    if array.dtype != kernel.dtype:
        raise TypeError(f"module is for {kernel.dtype}, but array holds {array.dtype}: emit it for that")
    for name, given, ops in (("indices", indices, INDEXED), ("values", values, WRITERS)):
        if (given is None) == (kernel.op in ops):
            raise TypeError(f"{kernel.op} {'needs' if given is None else 'takes no'} {name}")
    if kernel.op in WRITERS and not array.flags.writeable:
        raise ValueError(f"array is read-only, and {kernel.op} writes to it: pass a copy")


def _dynamic_numbers(kernel: interface.KernelInterface, array: PackedArray) -> list[int]:
    """Check the array against the kernel's layout. Gives the numbers that the kernel takes at run time."""
    actual = layout_of(array)
    expected = kernel.layout or Layout((None,) * array.ndim)
    if array.size and not _fits(expected, actual, array.dtype.bits):
        raise ValueError(
            f"module is for {kernel.layout or 'a dense array that starts at bit 0'}, but array has {actual}: "
            "emit it with layout=array"
        )
    check_reach(actual, array.dtype.bits, position_unit(expected, array.dtype.bits), kernel.index_bits)
    if kernel.layout is None:
        return []
    found = numbers(actual)
    return [found.get(name) or 0 for name, number in numbers(expected).items() if number is None]


def _fits(expected: Layout, actual: Layout, bits: int) -> bool:
    if len(expected.shape) != len(actual.shape):
        return False
    lengths = [length or 0 for length in actual.shape]
    dense = [bits * math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    strides = zip(expected.bit_strides or dense, actual.bit_strides or (), lengths, strict=True)
    pairs = [
        *zip(expected.shape, lengths, strict=True),
        *((wanted, found) for wanted, found, length in strides if length > 1),
        (expected.bit_offset, actual.bit_offset),
    ]
    return all(wanted in (None, found) for wanted, found in pairs)


def _integers(name: str, given: ArrayLike, kinds: str) -> NDArray[Any]:
    array = np.asarray(wrap(adopt(given)))
    if array.dtype.kind not in "iub" and np.can_cast(array.dtype, np.int64):  # The integers of ml_dtypes.
        array = array.astype(np.int64)
    if array.size and array.dtype.kind not in kinds:
        raise TypeError(f"{name} must be integers of at most 64 bits, not {array.dtype}: convert them first")
    return array


def _checked_indices(indices: ArrayLike, size: int) -> NDArray[np.int64]:
    given = _integers("indices", indices, "iu")
    for extreme in (int(given.min()), int(given.max())) if given.size else ():
        if not -size <= extreme < size:
            raise IndexError(f"index {extreme} is out of bounds for an array of {size} elements")
    signed = given.astype(np.int64)
    return np.where(signed < 0, signed + size, signed)


def _wrapped_values(values: ArrayLike, array: PackedArray) -> NDArray[np.int32]:
    given = _integers("values", values, "iub")
    return np.asarray(given != 0 if array.dtype.kind == "b" else given).astype(np.int32)


def _broadcast(values: NDArray[np.int32], shape: tuple[int, ...]) -> NDArray[np.int32]:
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"values of shape {values.shape} do not broadcast to {shape}") from None


def _write_back(array: PackedArray, words: NDArray[np.uint32], indices: NDArray[np.int64] | None) -> None:
    """Copy only the elements that the kernel wrote: other threads may own the rest of their words."""
    result = pk.frombuffer(words, array.dtype, array.shape, bit_offset=array.bit_offset, bit_strides=array.bit_strides)
    if indices is None:
        pk.copyto(array, result)
    else:
        pk.scatter(array, indices.ravel(), pk.gather(result, indices.ravel()))
