"""The loops under every reduction: over parts of the result, and over the blocks that go into each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from packedarray_kernels.core import threads
from packedarray_kernels.core.view import Shape, View

from .. import _layout
from .._device import backend, on_host, require_host
from .._dtypes import packed_or_none
from .._layout import Region
from . import blocks, elementwise, transfer
from .blocks import Grid, Scratch

Partial = TypeVar("Partial")

RESULT_BLOCK = 1 << 15


def checked_axes(axis: Any, ndim: int) -> Shape:
    if axis is None or (ndim == 0 and axis in (0, -1)):
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if k in axes else length for k, length in enumerate(shape))


def as_numpy_dtype(dtype: Any) -> Any:
    packed = packed_or_none(dtype)
    return dtype if packed is None else packed.dtype


def deliver(result: NDArray[Any], out: Any) -> Any:
    """Give a result, through ``out`` if there is one."""
    if out is None:
        return result if result.ndim else result[()]
    elementwise.check_outs([out])
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    if isinstance(out, View):
        transfer.assign(out, result, "wrap")
    else:
        np.copyto(out, result, "unsafe")
    return out


def by_results(
    view: View, axes: Shape, dtype: Any, keepdims: bool, compute: Callable[[Region], NDArray[Any]], limit: int = 0
) -> NDArray[Any]:
    """Fill a result from ``compute(region)``, for regions of the view that give at most ``limit`` results."""
    shape = kept_shape(view.shape, axes)
    result = np.empty(shape, dtype)

    def fill(place: Region) -> None:
        region = tuple(slice(0, view.shape[k]) if k in axes else part for k, part in enumerate(place))
        target = blocks.part(result, place)
        target[...] = compute(region).reshape(target.shape)

    # With few regions, or large ones, the threads are better used inside each.
    grid = Grid(shape, limit or RESULT_BLOCK)
    spread = on_host(view) and limit <= RESULT_BLOCK and len(grid) >= 2 * threads.available()
    threads.parallel_map(fill, grid, blocks.MAX_WORKERS // 2 if spread else 1)
    return result if keepdims else result.squeeze(axes)


def fold_blocks(
    view: View,
    cost: int,
    partial: Callable[[NDArray[Any], Region, Scratch], Partial],
    combine: Callable[[Partial, Partial], Partial],
    axes: Shape,
    rounds: bool = False,
) -> Partial:
    """Combine ``partial(values, region, scratch)`` over blocks that each span all the axes that are kept.

    If the arithmetic ``rounds``, the grouping does not depend on the number of threads, so the result does not.
    """
    require_host("this reduction", view)
    order = sorted(range(view.ndim), key=lambda axis: (axis in axes, abs(view.strides[axis]), -axis))
    kept = view.size // math.prod(view.shape[k] for k in axes)
    grid = Grid(view.shape, max(_block_length(view, cost, rounds), 2 * kept + 4096), order)

    def one(region: Region, scratch: Scratch) -> Partial:
        return partial(blocks.read(_layout.crop(view, region), scratch), region, scratch)

    def run(indices: range) -> Partial:
        return functools.reduce(combine, (blocks.with_scratch(one, grid[k]) for k in indices))

    length = -(-len(grid) // blocks.MAX_WORKERS)
    runs = [range(start, min(start + length, len(grid))) for start in range(0, len(grid), length)]
    return functools.reduce(combine, threads.parallel_map(run, runs))


def _block_length(view: View, cost: int, rounds: bool) -> int:
    return blocks.budget(blocks.MAX_WORKERS if rounds else 0) // (cost + blocks.read_cost(view))


def result_limit(view: View, axes: Shape, cost: int = 0, rounds: bool = False) -> int:
    """How many results to make at once, such that `fold_blocks` keeps whole runs of the fastest axis."""
    fastest = _layout.fastest_axis(view.shape, view.strides)
    if fastest is None or fastest not in axes:
        return RESULT_BLOCK
    return min(RESULT_BLOCK, max(1, (_block_length(view, cost, rounds) - 4096) // view.shape[fastest]))


def suits_kernel(view: View, axes: Shape) -> bool:
    """Kernels fold rows. Where the fastest axis is kept or has gaps, NumPy's loops over blocks do better."""
    axis = _layout.fastest_axis(view.shape, view.strides)
    if not on_host(view) or axis is None:
        return True
    return axis in axes and (abs(view.strides[axis]) == view.element.bits or view.size < blocks.AWKWARD_SIZE)


def fold(name: str, view: View, axes: Shape, dtype: Any, keepdims: bool, finish: Any = None) -> NDArray[Any]:
    """One of the back ends' folds, over the given axes of a view that is not empty."""
    order = [k for k in range(view.ndim) if k not in axes] + [
        k for k in _layout.storage_order(view.strides) if k in axes
    ]

    def compute(region: Region) -> NDArray[Any]:
        part = _layout.permute(_layout.crop(view, region), order)
        if any(stride < 0 for stride in part.strides[view.ndim - len(axes) :]):
            flips = [slice(None, None, -1 if part.strides[k] < 0 and order[k] in axes else 1) for k in range(view.ndim)]
            part = _layout.basic_index(part, tuple(flips))
        folded = backend(part).fold(name, len(axes), part)
        return np.asarray(folded if finish is None else finish(folded))

    return by_results(view, axes, dtype, keepdims, compute, 16 * RESULT_BLOCK)
