"""Reductions that are not a ufunc's: argmin, argmax, mean, variance and standard deviation."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from packedarray_kernels.core.view import Shape, View

from .. import _layout
from .._device import cpu, on_host
from .._layout import Region
from . import blocks, elementwise, transfer
from .blocks import Scratch
from .folding import (
    as_numpy_dtype,
    by_results,
    checked_axes,
    deliver,
    fold_blocks,
    kept_shape,
    result_limit,
)
from .reductions import count_nonzero, reduce


def _first_extreme(view: View, greatest: bool) -> int:
    """Find the first part that holds the extreme value, by the kernel for that, and then search only that part."""
    if view.size <= 1 << 16:
        values = transfer.unpack(view)
        return int(values.argmax() if greatest else values.argmin())
    name, sign, limit = ("max", 1, view.element.max) if greatest else ("min", -1, view.element.min)
    head = transfer.unpack(_layout.crop(view, blocks.Grid(view.shape, 4096)[0])).ravel() == limit
    if head.any():  # Nothing later can beat the end of the range, which bools usually reach at once.
        return int(head.argmax())
    candidates, start = [], 0
    for region in blocks.Grid(view.shape, view.size // 16):
        part = _layout.crop(view, region)
        value = int(cpu.fold(name, part.ndim, part))
        candidates.append((-sign * value, start, part))
        start += part.size
        if value == limit:
            break
    _, start, part = min(candidates)
    return start + _first_extreme(part, greatest)


def arg_extreme(view: View, greatest: bool, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """``argmax`` or ``argmin``."""
    if out is not None and elementwise.probe(out).dtype.kind not in "iu":
        raise TypeError(f"out must hold integers, not {elementwise.probe(out).dtype}")
    find = np.argmax if greatest else np.argmin
    sample = np.zeros(view.shape if view.size == 0 else (1,) * view.ndim, np.int8)
    sampled = find(sample, axis, keepdims=keepdims)
    if view.size == 0:
        return deliver(np.asarray(sampled), out)
    axes = checked_axes(axis, view.ndim)
    if len(axes) == view.ndim and on_host(view) and not blocks.is_awkward(view):
        return deliver(np.full(sampled.shape, _first_extreme(view, greatest), np.intp), out)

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
        return np.asarray(fold_blocks(_layout.crop(view, region), 0, partial, combine, axes)[1])

    steps = _layout.dense_strides(view.shape, 1)
    return deliver(by_results(view, axes, np.intp, keepdims, compute, result_limit(view, axes)), out)


def _counts(shape: Shape, axes: Shape, mask: Any) -> Any:
    """How many elements go into each result, with the reduced axes kept."""
    if mask is None:
        return math.prod(shape[k] for k in axes)
    return (
        count_nonzero(mask, axes, keepdims=True)
        if isinstance(mask, View)
        else np.count_nonzero(mask, axes, keepdims=True)
    )


def moment(
    view: View,
    order: str,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    where: Any = True,
    ddof: float = 0,
    mean: Any = None,
) -> Any:
    """``order`` is "mean", "var" or "std". The sum is exact, and the rest is done in float64."""
    axes = checked_axes(axis if axis is None else normalize_axis_tuple(axis, view.ndim), view.ndim)
    mask = elementwise.as_mask(where)
    mask = None if mask is None else transfer.broadcast(mask, view.shape)
    dtype = np.dtype(np.float64 if dtype is None else as_numpy_dtype(dtype))
    centres = None if mean is None else np.broadcast_to(mean, kept_shape(view.shape, axes))

    def compute(region: Region) -> NDArray[Any]:
        part, chosen = _layout.crop(view, region), None if mask is None else blocks.part(mask, region)
        count = _counts(part.shape, axes, chosen)
        exact = np.int64 if view.size << view.element.bits < 1 << 63 else np.float64
        if centres is None:
            centre = reduce(np.add, part, axes, exact, keepdims=True, where=True if chosen is None else chosen) / count
        else:
            centre = centres[tuple(slice(None) if k in axes else s for k, s in enumerate(region))]
        if np.any(count <= ddof):
            message = "Mean of empty slice" if order == "mean" else "Degrees of freedom <= 0 for slice"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if order == "mean":
            return np.asarray(centre)
        variance = _squared_deviations(part, axes, centre, chosen) / np.maximum(count - ddof, 0)
        return np.asarray(variance if order == "var" else np.sqrt(variance))

    return deliver(by_results(view, axes, dtype, keepdims, compute), out)


def _squared_deviations(view: View, axes: Shape, centre: Any, mask: Any) -> Any:
    if view.size == 0:
        return np.zeros(kept_shape(view.shape, axes))
    centre = np.asarray(centre)

    def compute(outer: Region) -> NDArray[Any]:
        own = centre[tuple(slice(None) if k in axes else s for k, s in enumerate(outer))]

        def partial(values: NDArray[Any], region: Region, scratch: Scratch) -> Any:
            deviations = np.subtract(values, own, out=scratch.empty(values.shape, np.dtype(np.float64)))
            chosen = True if mask is None else blocks.read(blocks.part(blocks.part(mask, outer), region), scratch)
            return np.add.reduce(np.square(deviations, out=deviations), axes, keepdims=True, where=chosen)

        return np.asarray(fold_blocks(_layout.crop(view, outer), 9, partial, np.add, axes, rounds=True))

    return by_results(view, axes, np.float64, True, compute, result_limit(view, axes, 9, rounds=True))
