"""Binary ufuncs on layouts that have been seen before.

Working out types, broadcasting and the kernel takes as long as a million elements do, so the outcome is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import Shape, View

from .. import _layout
from .._device import cpu, new_words
from . import blocks, elementwise

_MOST_KEPT = 1024
_known: dict[tuple[Any, ...], tuple[Callable[[Any, Any, Any], None], int, Element, Shape, Shape]] = {}


def binary(ufunc: np.ufunc, a: View, b: View | int, out: View | None = None) -> Any:
    """``ufunc(a, b, out=out)``."""
    first = a.data
    key: tuple[Any, ...]
    if isinstance(b, View):
        second = b.data
        key = (ufunc, a.element, a.shape, a.strides, a.offset, b.element, b.shape, b.strides, b.offset)
    else:
        second, key = first, (ufunc, a.element, a.shape, a.strides, a.offset, b)
    if not type(first) is type(second) is np.ndarray or (out is not None and not _is_separate(out, a, b)):
        return elementwise.call(ufunc, a, b, out=out)
    if out is not None:
        key += (out.element, out.shape, out.strides, out.offset, out.data is first or out.data is second)
    known = _known.get(key)
    if known is None:
        result = elementwise.call(ufunc, a, b, out=out)
        _remember(key, ufunc, a, b, result, out)
        return result
    kernel, bit_count, element, shape, strides = known
    if out is None:
        out = View(new_words(bit_count), element, shape, strides)
    kernel(out.data, first, second)
    return out


def _is_separate(out: View, *sources: View | int) -> bool:
    """Whether ``out`` can be written, and each source is either the very same view or in other memory."""
    if not out.writeable or type(out.data) is not np.ndarray:
        return False
    for source in sources:
        if isinstance(source, View) and source is not out and np.may_share_memory(out.data, source.data):
            return False
    return True


def _remember(key: tuple[Any, ...], ufunc: np.ufunc, a: View, b: View | int, result: Any, out: View | None) -> None:
    if not isinstance(result, View) or not result.size or not _layout.is_dense(result):
        return
    operands = [_layout.broadcast(x, result.shape) if isinstance(x, View) else x for x in (a, b)]
    formula = elementwise.compiled_form(elementwise.ufunc_job(ufunc, operands, {}), operands, out)
    if formula and not any(blocks.is_awkward(x) for x in operands if isinstance(x, View)):
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        first, second = elementwise.with_constants(operands)
        assert isinstance(first, View)
        kernel = cpu.prepare(formula, result, first, second)
        _known[key] = kernel, result.size * result.element.bits, result.element, result.shape, result.strides
