"""Where a view lives: choosing its back end, allocating, and moving between host and device."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Collection
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from packedarray_kernels.backend import Backend
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import WORD_BITS, Shape, View

from ._extras import require
from ._layout import bit_span, dense_strides

_WORD = np.dtype(np.uint32)


class _LazyCpu:
    """The CPU back end. It needs Numba, which is slow to import, so that waits for the first use."""

    def __getattr__(self, name: str) -> Any:
        entry = getattr(importlib.import_module("packedarray_kernels.cpu"), name)
        setattr(self, name, entry)
        return entry


if TYPE_CHECKING:
    from packedarray_kernels import cpu as cpu
else:
    cpu = _LazyCpu()


@functools.cache
def cuda() -> Any:
    """The CUDA back end, or an error that says whether the extra or the GPU is missing."""
    module = require("packedarray_kernels.cuda", extra="cuda")
    module.require()
    return module


def checked_device(device: object) -> str:
    name = str(device).strip().lower()
    if name not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    return name


def on_host(view: View) -> bool:
    return isinstance(view.data, np.ndarray)


def device_of(array: Any) -> str:
    """The device of a view, or of an ordinary array."""
    return "cpu" if isinstance(array.data if isinstance(array, View) else array, np.ndarray) else "cuda"


def is_device_array(x: object) -> bool:
    return not isinstance(x, np.ndarray) and hasattr(x, "__cuda_array_interface__")


def backend(*views: View) -> Backend:
    """The back end for views that must all be on one device."""
    hosted = set(map(on_host, views))
    if len(hosted) > 1:
        raise TypeError("the operands are on different devices: move one with to_device")
    chosen: Backend = cpu if True in hosted else cuda()
    return chosen


def require_host(what: str, *operands: object) -> None:
    if any(not on_host(x) if isinstance(x, View) else is_device_array(x) for x in operands):
        raise TypeError(f"{what} has no CUDA kernel: move the array with to_device('cpu') first")


def new_words(bit_count: int, zeroed: bool = False) -> Any:
    """Host storage whose last word, at least, is zero."""
    if zeroed or bit_count < 8192:
        return np.zeros(-(-bit_count // WORD_BITS), _WORD)
    words = np.empty(-(-bit_count // WORD_BITS), _WORD)
    words[-1] = 0
    return words


def allocate(shape: Shape, element: Element, device: str = "cpu", *, zeroed: bool = False) -> View:
    """A new dense array. Its padding is zero."""
    bit_count = math.prod(shape) * element.bits
    if device != "cpu":
        words = cuda().zeros((-(-bit_count // WORD_BITS),), np.uint32, skip=0 if zeroed else bit_count // WORD_BITS)
    else:
        words = new_words(bit_count, zeroed)
    return View(words, element, shape, dense_strides(shape, element.bits))


def allocate_ordinary(shape: Shape, dtype: np.dtype[Any], device: str) -> Any:
    return np.empty(shape, dtype) if device == "cpu" else cuda().empty(shape, dtype)


def ordinary_view(array: Any) -> View:
    """An ordinary array of a machine type, on either device, as kernels take it."""
    if not isinstance(array, np.ndarray):
        view: View = cuda().view_of(array)
        return view
    strides = tuple([8 * stride for stride in array.strides])
    return View(array, Element(array.dtype.kind, 8 * array.itemsize), array.shape, strides)


def to_host(view: View) -> View:
    """A copy of the words that cover a device view."""
    words, offset = cuda().download(view)
    return View(words, view.element, view.shape, view.strides, offset)


def to_cuda(view: View) -> View:
    """A copy of the words that cover a host view."""
    low, high = bit_span(view) if view.size else (0, 0)
    first = low // WORD_BITS
    words = cuda().upload(view.data[first : -(-high // WORD_BITS)])
    return View(words, view.element, view.shape, view.strides, view.offset - first * WORD_BITS)


def beside(views: Collection[View], result: Any) -> Any:
    """A reduction's result, or a tuple of them, on the device of its operands. Scalars stay on the host."""
    if type(result) is tuple:
        return tuple(beside(views, part) for part in result)
    if isinstance(result, np.ndarray) and result.ndim and not all(map(on_host, views)):
        return cuda().upload(result)
    return result


def _address_in_bits(view: View) -> int:
    return 8 * int(view.data.ctypes.data if on_host(view) else cuda().address(view.data))


def may_overlap(a: View, b: View) -> bool:
    if a.data is b.data:
        apart = 0
    elif on_host(a) != on_host(b) or (on_host(a) and not np.may_share_memory(a.data, b.data)):
        return False
    else:
        apart = _address_in_bits(b) - _address_in_bits(a)
    (a_low, a_high), (b_low, b_high) = bit_span(a), bit_span(b)
    return a_low < b_high + apart and b_low + apart < a_high


def bits_as_bytes(view: View) -> Any:
    """An array with a byte for each bit of the view, for NumPy's exact overlap test. It must never be read."""
    interface = {
        "data": (_address_in_bits(view) + view.offset, True),
        "shape": (*view.shape, view.element.bits),
        "strides": (*view.strides, 1),
        "typestr": "|u1",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def same_elements(a: View, b: View) -> bool:
    """Whether each index means the same bits in both."""
    layouts_agree = (a.element.bits, a.shape, a.strides, a.offset) == (
        b.element.bits,
        b.shape,
        b.strides,
        b.offset,
    )
    return layouts_agree and a.data is b.data
