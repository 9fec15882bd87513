"""Copying to and from streams of bytes, which may have padded rows, either bit order, or swapped bytes."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from packedarray_kernels.core.device import View
from packedarray_kernels.core.element import BOOL, Element
from packedarray_kernels.core.shapes import WORD_BITS, Region, dense_strides, storage_order
from packedarray_kernels.core.views import bit_span, crop

from .. import _layout
from .._devices import CPU, allocate
from .._planning import blocks, dispatch, transfer
from .._planning.operands import checked_choice
from .buffers import (
    BitOrder,
    BufferLayout,
    as_bytes,
    checked_count,
    checked_row_align,
    covering_words,
    over_buffer,
    padded_bits,
)

_WORD_DTYPES = {"little": np.dtype("<u4"), "big": np.dtype(">u4")}
_BYTE = np.dtype(np.uint8)
_BITS = CPU.form(BOOL)
_WRAPPING = transfer.assignment, "wrap"
_BLOCK_BITS = 1 << 22  # Bytes are swapped in blocks that stay in the cache.
_MOST_SWAPPED = 4096  # In bytes. Words are far shorter, and blocks far longer.

BIT_ORDERS: tuple[BitOrder, ...] = ("little", "big")


def stream_options(row_align: int | None, bitorder: str, byteswap: int | None) -> tuple[int, BitOrder, int]:
    """The checked multiple of bits in a row, the bit order, and the number of bytes that are reversed."""
    unit = 1 if byteswap is None else checked_count("byteswap", byteswap, 1)
    if isinstance(byteswap, bool | np.bool_) or unit > _MOST_SWAPPED:
        raise ValueError(f"byteswap is the number of bytes in a word, from 1 to {_MOST_SWAPPED}, not {byteswap}")
    return checked_row_align(row_align), checked_choice("bitorder", bitorder, BIT_ORDERS), unit


def swapped(data: NDArray[np.uint8], unit: int) -> NDArray[np.uint8]:
    """A copy with each ``unit`` bytes reversed."""
    if unit in (2, 4, 8):
        return data.view(f">u{unit}").astype(f"<u{unit}").view(np.uint8)
    return data.reshape(-1, unit)[:, ::-1].flatten()


def _row_grid(view: View) -> blocks.Grid:
    """Blocks that each span about `_BLOCK_BITS` of storage, gaps included."""
    low, high = bit_span(view)
    limit = _BLOCK_BITS * view.size // max(high - low, view.size * view.element.bits)
    return blocks.Grid(view.shape, limit, storage_order(view.strides)[::-1])


def _unswapped(view: View, origin: int, unit: int) -> View:
    """The same elements in a copy of the bytes under them, reversed in units that are counted from byte ``origin``."""
    low, high = bit_span(view)
    first, last = low // 8 - (low // 8 - origin) % unit, -(-high // 8)
    data = swapped(view.data.view(np.uint8)[first : last + (origin - last) % unit], unit)
    words, lead = covering_words(data, view.is_big)
    return View(words, view.form, view.shape, view.strides, view.offset - 8 * first + lead)


def _check_whole_units(view: View, origin: int, size: int, unit: int, inferred: bool) -> None:
    """Refuse elements outside the whole units of the ``size`` bytes that follow byte ``origin``."""
    low, high = bit_span(view) if view.size else (8 * origin, 8 * origin)
    if low < 8 * origin:
        raise ValueError("with byteswap, no element may lie before offset: move the start into bit_offset")
    if size % unit and (inferred or high > 8 * (origin + size - size % unit)):
        raise ValueError(f"byteswap={unit} needs whole words, but there are {size} bytes after the offset")


def from_bytes(data: Any, element: Element, layout: BufferLayout, unit: int) -> View:
    """A new array of a stream's elements. ``unit`` is from `stream_options`."""
    data = as_bytes(np.ascontiguousarray(data) if isinstance(data, np.ndarray | memoryview) else data)
    source = over_buffer(data, Element("u", element.bits), layout)  # A wide bool keeps its bits.
    origin = (source.offset - layout.bit_offset) // 8
    if unit > 1:
        _check_whole_units(source, origin, data.size - layout.offset, unit, layout.is_inferred)
    if unit == 1 or not source.size:
        return transfer.copy(source).with_element(element)
    result = allocate(source.shape, source.form)

    def collect(region: Region, scratch: blocks.Scratch) -> None:
        transfer.assign(crop(result, region), _unswapped(crop(source, region), origin, unit), "wrap")

    blocks.for_each(_row_grid(source), collect)
    return result.with_element(element)


def to_bytes(view: View, row_align: int | None, bitorder: str, byteswap: int | None = None) -> bytes:
    blocks.require_host("tobytes", view)
    align, order, unit = stream_options(row_align, bitorder, byteswap)
    if not view.size:
        return b""
    # A BytesIO lends its bytes object for writing, and then gives it up without a copy.
    stream = io.BytesIO(bytes(-(-padded_bits(view.shape, view.element.bits, align) // (8 * unit)) * unit))
    layout = BufferLayout(view.shape, row_align=align, is_big=order == "big")
    transfer.assign(over_buffer(stream.getbuffer(), view.element, layout), view, "wrap")
    if unit > 1:
        _swap_in_place(as_bytes(stream.getbuffer()), unit)
    return stream.getvalue()


def _swap_in_place(data: NDArray[np.uint8], unit: int) -> None:
    length = -(-_BLOCK_BITS // (8 * unit)) * unit
    for start in range(0, data.size, length):
        data[start : start + length] = swapped(data[start : start + length], unit)


def packbits(view: View, axis: Any = None, bitorder: BitOrder = "big") -> NDArray[np.uint8]:
    """As `numpy.packbits`: a bit for each element, which is set unless the element is zero."""
    if axis is None and type(bitorder) is str and bitorder in _WORD_DTYPES and view.form.device is CPU:
        size = math.prod(shape := view.shape)
        result = np.zeros(-(-size // WORD_BITS) * 4, _BYTE)
        strides = (1,) if len(shape) == 1 else dense_strides(shape, 1)
        dispatch.call(_WRAPPING, view, View(result.view(_WORD_DTYPES[bitorder]), _BITS, shape, strides))
        if size % WORD_BITS:  # Unlike a slice, this leaves the result the owner of its memory, as NumPy's is.
            result.resize(-(-size // 8), refcheck=False)
        return result
    if blocks.is_small(view):
        return np.packbits(blocks.values_of(view), axis, bitorder)
    blocks.require_host("np.packbits", view)
    # NumPy raises its own errors, and shows how it reads the name of the order.
    is_big = np.packbits(np.ones((1,) * view.ndim, np.bool_), axis, bitorder).item() == 0x80
    if axis is None:
        return packbits(view, None, "big" if is_big else "little")
    along = normalize_axis_index(axis, view.ndim)
    result = np.zeros([-(-n // 8) if k == along else n for k, n in enumerate(view.shape)], np.uint8)
    if along == view.ndim - 1:
        layout = BufferLayout(view.shape, row_align=8, is_big=is_big)
        transfer.assign(over_buffer(result.reshape(-1), BOOL, layout), view, "wrap")
        return result
    # Along another axis, every eighth slice gives one bit of each byte.
    before = (slice(None),) * along
    for k in range(8):
        flags = _layout.basic_index(view, (*before, slice(k, None, 8)))
        for region in blocks.Grid(flags.shape, _BLOCK_BITS // 8):
            bits = transfer.unpack(crop(flags, region), np.dtype(np.bool_)).view(np.uint8)
            result[region] |= bits * (0x80 >> k if is_big else 1 << k)
    return result
