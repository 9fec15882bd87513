"""Viewing other people's bytes in place."""

from __future__ import annotations

import math
import operator
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.device import View
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.shapes import MAX_BITS, WORD_BITS, Shape, dense_strides
from packedarray_kernels.core.views import address_of, bit_span, is_dense
from packedarray_kernels.runtime.lending import lend

from .. import _layout
from .._devices import CPU, shared_bytes
from .._layout import ShapeLike
from .._planning import transfer

BitOrder: TypeAlias = Literal["little", "big"]

_OWNER_LINKS: dict[type, str] = {np.ndarray: "base", memoryview: "obj", SimpleNamespace: "owner"}


class BufferLayout(NamedTuple):
    """Where the elements lie in a buffer, as `frombuffer` is told."""

    shape: ShapeLike | None = None
    offset: int = 0
    bit_offset: int = 0
    bit_strides: ShapeLike | None = None
    row_align: int | None = None
    is_big: bool = False

    @property
    def is_inferred(self) -> bool:
        """Whether a length is left for the buffer's size to decide."""
        return self.shape is None or -1 in _layout.as_integers(self.shape)


def as_bytes(buffer: Any) -> NDArray[np.uint8]:
    """The bytes of a contiguous buffer. While they live, the buffer cannot be resized or closed."""
    if isinstance(buffer, np.ndarray) and buffer.dtype.hasobject:
        raise TypeError("an array of Python objects is not a buffer of packed values")
    if not (buffer.flags.c_contiguous if isinstance(buffer, np.ndarray) else memoryview(buffer).c_contiguous):
        raise ValueError("the buffer is not C-contiguous, so its memory cannot be shared: use frombytes to copy it")
    return np.frombuffer(buffer.reshape(-1).view(np.uint8) if isinstance(buffer, np.ndarray) else buffer, np.uint8)


def covering_words(data: NDArray[np.uint8], is_big: bool = False) -> tuple[NDArray[np.uint32], int]:
    """The aligned words that hold some bytes, and the bit where those start.

    The words can reach 3 bytes further each way. That is safe: an aligned word never crosses a page, and
    bits outside a view are never changed.
    """
    address = address_of(data)
    lead = address % 4 if data.size else 0
    interface = {
        "data": (address - address % 4, not data.flags.writeable),
        "shape": (-(-(lead + data.size) // 4),),
        "typestr": ">u4" if is_big else "<u4",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=data)), 8 * lead


def overhangs(words: NDArray[np.uint32]) -> bool:
    """Whether these words, from `covering_words`, reach past the ends of their buffer."""
    covering = words.base if isinstance(words.base, np.ndarray) else words  # A kernel gives back a view of them.
    return bool(getattr(covering.base, "owner", covering).nbytes != covering.nbytes)


def last_owner(words: NDArray[np.uint32]) -> Any:
    """The object whose memory it is: the words themselves, a user's buffer or a mapping."""
    owner: Any = words
    while link := _OWNER_LINKS.get(np.ndarray if isinstance(owner, np.ndarray) else type(owner)):
        if (further := getattr(owner, link, None)) is None:
            break
        owner = further
    return owner


def checked_count(name: str, value: Any, least: int) -> int:
    count = operator.index(value)
    if not least <= count < MAX_BITS:
        raise ValueError(f"{name} must be from {least} to 2**62, not {count}")
    return count


def checked_row_align(row_align: int | None) -> int:
    return 1 if row_align is None else checked_count("row_align", row_align, 1)


def padded_bits(shape: Shape, bits: int, align: int) -> int:
    """The bits in a stream whose rows are padded to a multiple of ``align`` bits."""
    return math.prod(shape[:-1]) * -(-math.prod(shape[-1:]) * bits // align) * align


def _most_that_fit(shape: Shape, bits: int, align: int, strides: Shape | None, start: int, end: int) -> int:
    """The greatest length in place of a -1 with which every element lies before bit ``end``."""
    axis = shape.index(-1)
    room = end - start
    if strides is not None:
        if not strides[axis]:
            raise ValueError(f"a length of -1 needs a stride that is not 0, but bit_strides is {strides}")
        reaches = [(abs(length) - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        below, above = start + sum(min(x, 0) for x in reaches), room - bits - sum(max(x, 0) for x in reaches)
        return 0 if min(below, above) < 0 else (above if strides[axis] > 0 else below) // abs(strides[axis]) + 1
    others = abs(math.prod(shape[:-1]))
    if axis < len(shape) - 1:  # The last row needs no padding.
        return max((room - shape[-1] * bits) // padded_bits(shape[-1:], bits, align) + 1, 0) // others
    # Either every row fits with its padding, or rows are ``align`` bits longer and the last lacks some padding.
    padded = max(room, 0) // others // align * align
    return max(padded, min(padded + align, room - (others - 1) * (padded + align))) // bits


def _lay_out(size: int, element: Element, layout: BufferLayout) -> tuple[View, int]:
    """The view that a layout describes in a buffer of ``size`` bytes, without its data, and the bytes that it needs."""
    shape, offset, bit_offset, bit_strides, row_align, _ = layout
    align = checked_row_align(row_align)
    start = 8 * checked_count("offset", offset, 0) + checked_count("bit_offset", bit_offset, 0)
    if bit_strides is not None and (shape is None or row_align is not None):
        raise ValueError("bit_strides needs a shape, and cannot be combined with row_align")
    lengths = (-1,) if shape is None else _layout.as_integers(shape)
    given = None if bit_strides is None else _layout.as_integers(bit_strides)
    if given is not None and len(given) != len(lengths):
        raise ValueError(f"bit_strides {given} must have one entry for each axis of shape {lengths}")
    if lengths.count(-1) == 1 and min(lengths) == -1 and 0 not in lengths:
        found = _most_that_fit(lengths, element.bits, align, given, start, 8 * size)
        lengths = tuple(found if length == -1 else length for length in lengths)
    lengths = _layout.checked_shape(lengths, element.bits)
    strides = dense_strides(lengths, element.bits, align) if given is None else given
    if (given or align > 1) and max(map(abs, strides), default=0) >= MAX_BITS:
        raise ValueError(f"bit strides must be less than 2**62 in size, not {strides}")
    view = View(None, CPU.form(element), lengths, strides, start)
    low, high = bit_span(view) if view.size else (start, start)
    if low < 0:
        raise ValueError(
            f"the layout needs {-(low // 8)} bytes before the start of the buffer, which has {size}: "
            "with negative strides, the offset must point at the first element"
        )
    return view, -(-high // 8)


def bytes_needed(element: Element, layout: BufferLayout) -> int:
    """The size of a new file with this layout, the last row's padding included."""
    if layout.is_inferred:
        raise ValueError("creating a file needs its whole shape")
    view, needed = _lay_out(0, element, layout)
    if layout.row_align is None:
        return needed
    return -(-(view.offset + padded_bits(view.shape, element.bits, layout.row_align)) // 8)


def over_buffer(buffer: Any, element: Element, layout: BufferLayout) -> View:
    """A view that shares a buffer's memory."""
    data = shared_bytes(buffer) or as_bytes(buffer)
    view, needed = _lay_out(data.size, element, layout)
    if needed > data.size:
        raise ValueError(f"the layout needs {needed} bytes, but the buffer has {data.size}")
    if isinstance(data, View):
        if layout.is_big:
            raise ValueError(
                "an array on a GPU has its lowest bit first: view the bytes on the host, and then use to_device"
            )
        form = data.device.form(element)
        return View(data.data, form, view.shape, view.strides, data.offset + view.offset, data.writeable)
    words, lead = covering_words(data, layout.is_big)
    return View(words, view.form, view.shape, view.strides, lead + view.offset, data.flags.writeable)


def own_words(view: View) -> NDArray[np.uint32]:
    """Words of only the elements, dense and with the lowest bit first: the storage if it is so, or else a copy."""
    whole, spare = divmod(view.size * view.element.bits, WORD_BITS)
    first, shift = divmod(view.offset, WORD_BITS)
    words: NDArray[np.uint32] = lend(view.data)[first : first + whole + (spare > 0)]
    if view.is_big or shift or not is_dense(view) or (spare and words[-1] >> spare):
        words = transfer.copy(view).data
    return words
