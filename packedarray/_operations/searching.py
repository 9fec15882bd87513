"""Finding elements: those that are not zero, and the first of the least or greatest."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.layout import Region, dense_strides
from packedarray_kernels.core.programs import Find, Plan
from packedarray_kernels.core.views import crop, is_dense

from .._planning import blocks
from .._planning.blocks import Grid, Scratch
from .._planning.cache import plan, required
from .._planning.operands import Array, dtype_of
from .._planning.partial_results import by_results, checked_axes, deliver, fold_blocks, result_limit
from .reductions import count_nonzero, reduce

_SEARCH_PARTS = 16  # Each round of a search reads all that is left, and then keeps one of this many parts.


def _finding(form: Form) -> Plan:
    return required("nonzero", form.device, Find(form.element))


def flat_nonzero(array: Array) -> Any:
    """An ordinary array on the same device."""
    return plan(_finding, array.form)((array,)) if isinstance(array, View) else array.ravel().nonzero()[0]


def count_true(mask: Array) -> int:
    return int(count_nonzero(mask) if isinstance(mask, View) else np.count_nonzero(mask))


def nonzero(view: View) -> tuple[NDArray[np.intp], ...]:
    if len(view.shape) == 1:
        return (flat_nonzero(view),)
    if not view.shape:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use np.atleast_1d(a).nonzero() instead.")
    blocks.require_host("nonzero along several axes", view)
    rest, indices = flat_nonzero(view), []
    for length in view.shape[:0:-1]:
        indices.append(np.divmod(rest, max(length, 1), out=(rest, np.empty_like(rest)))[1])
    return (rest, *indices[::-1])


def _first_extreme(view: View, greatest: bool) -> int:
    """Find the first part that holds the extreme value, by the kernel for that, and then search only that part."""
    if blocks.is_small(view):
        values = blocks.values_of(view)
        return int(values.argmax() if greatest else values.argmin())
    ufunc, sign, limit = (np.maximum, 1, view.element.max) if greatest else (np.minimum, -1, view.element.min)
    head = blocks.values_of(crop(view, Grid(view.shape, blocks.ROUND_LENGTH)[0])).ravel() == limit
    if head.any():  # Nothing later can beat the end of the range, which bools usually reach at once.
        return int(head.argmax())
    candidates, start = [], 0
    for region in Grid(view.shape, view.size // _SEARCH_PARTS):
        part = crop(view, region)
        value = int(reduce(ufunc, part, None))
        candidates.append((-sign * value, start, part))
        start += part.size
        if value == limit:
            break
    _, start, part = min(candidates)
    return start + _first_extreme(part, greatest)


def arg_extreme(greatest: bool, view: View, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """``argmax`` or ``argmin``."""
    find = np.ndarray.argmax if greatest else np.ndarray.argmin
    if out is not None and dtype_of(out).kind not in "iu":
        raise TypeError(f"out must hold integers, not {dtype_of(out)}")
    if blocks.is_small(view):
        found = find(blocks.values_of(view), axis, keepdims=keepdims)
        return found if out is None else deliver(view.device, np.asarray(found), out)
    blocks.require_host("this reduction", view)
    sampled, axes = find(np.zeros((1,) * view.ndim, np.int8), axis, keepdims=keepdims), checked_axes(axis, view.ndim)
    if len(axes) == view.ndim and is_dense(view):
        return deliver(view.device, np.full(sampled.shape, _first_extreme(view, greatest), np.intp), out)

    def partial(values: NDArray[Any], region: Region, scratch: Scratch) -> tuple[Any, Any]:
        if len(axes) == 1:
            index = find(values, axes[0], keepdims=True)
            return np.take_along_axis(values, index, axes[0]), index + region[axes[0]].start
        place = np.unravel_index(find(values), values.shape)
        flat = sum((k + part.start) * step for k, part, step in zip(place, region, steps, strict=True))
        return values[place], np.intp(flat)

    def combine(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
        wins = (b[0] > a[0] if greatest else b[0] < a[0]) | (b[0] == a[0]) & (b[1] < a[1])
        return np.where(wins, b[0], a[0]), np.where(wins, b[1], a[1])

    def compute(region: Region) -> NDArray[Any]:
        return np.asarray(fold_blocks(crop(view, region), 0, partial, combine, axes)[1])

    steps = dense_strides(view.shape, 1)
    return deliver(view.device, by_results(view, axes, np.intp, keepdims, compute, result_limit(view, axes)), out)
