"""Reductions over any axes. Results are NumPy's for the unpacked array, and are made in bounded memory."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import NDArray

from packedarray_kernels import threads
from packedarray_kernels.view import Shape, View

from .. import _layout
from .._device import backend, on_host, require_host
from .._dtypes import numpy_dtype, packed_or_none
from .._layout import Region
from . import blocks, elementwise, transfer
from .blocks import Grid, Scratch

Partial = TypeVar("Partial")

NOTHING: Any = object()  # The default of ``initial``.
RESULT_BLOCK = 1 << 15
_REORDERABLE = frozenset(
    {
        np.add,
        np.multiply,
        np.minimum,
        np.maximum,
        np.fmin,
        np.fmax,
        np.gcd,
        np.hypot,
        np.logaddexp,
        np.logaddexp2,
    }
    | {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_and, np.logical_or, np.logical_xor}
)


def checked_axes(axis: Any, ndim: int) -> Shape:
    if axis is None or (ndim == 0 and axis in (0, -1)):
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if k in axes else length for k, length in enumerate(shape))


def _as_numpy_dtype(dtype: Any) -> Any:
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
    view: View, axes: Shape, dtype: Any, keepdims: bool, compute: Callable[[Region], NDArray[Any]], limit: int
) -> NDArray[Any]:
    """Fill a result from ``compute(region)``, for regions of the view that give at most ``limit`` results."""
    shape = kept_shape(view.shape, axes)
    result = np.empty(shape, dtype)
    for place in Grid(shape, limit):
        region = tuple(slice(0, view.shape[k]) if k in axes else part for k, part in enumerate(place))
        target = blocks.part(result, place)
        target[...] = compute(region).reshape(target.shape)
    return result if keepdims else result.squeeze(axes)


def fold_blocks(
    view: View,
    cost: int,
    partial: Callable[[NDArray[Any], Region, Scratch], Partial],
    combine: Callable[[Partial, Partial], Partial],
    axes: Shape,
) -> Partial:
    """Combine ``partial(values, region, scratch)`` over blocks that each span all the axes that are kept.

    The grouping does not depend on the number of threads, so neither does a float result.
    """
    require_host("this reduction", view)
    order = sorted(range(view.ndim), key=lambda axis: (axis in axes, abs(view.strides[axis]), -axis))
    kept = view.size // math.prod(view.shape[k] for k in axes)
    grid = Grid(view.shape, max(blocks.BLOCK_BYTES // (cost + blocks.read_cost(view)), 2 * kept + 4096), order)

    def one(region: Region, scratch: Scratch) -> Partial:
        return partial(blocks.read(_layout.crop(view, region), scratch), region, scratch)

    def run(indices: range) -> Partial:
        return functools.reduce(combine, (blocks.with_scratch(one, grid[k]) for k in indices))

    length = -(-len(grid) // blocks.MAX_WORKERS)
    runs = [range(start, min(start + length, len(grid))) for start in range(0, len(grid), length)]
    return functools.reduce(combine, threads.parallel_map(run, runs))


def result_limit(view: View, axes: Shape) -> int:
    """How many results to make at once, such that blocks keep long runs of the fastest axis."""
    fastest = _layout.fastest_axis(view.shape, view.strides)
    return RESULT_BLOCK if fastest not in axes else max(1, RESULT_BLOCK * 8 // min(view.shape[fastest], 1 << 18))


def _suits_kernel(view: View, axes: Shape) -> bool:
    """Kernels fold rows. Where the fastest axis is kept, NumPy's loops over blocks do better."""
    return not on_host(view) or _layout.fastest_axis(view.shape, view.strides) in (*axes, None)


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


def _compiled(ufunc: np.ufunc, view: View, axes: Shape, dtype: np.dtype[Any], keepdims: bool) -> Any:
    """The reduction by a kernel, or None if there is none for it."""
    own, length = numpy_dtype(view.element), math.prod(view.shape[k] for k in axes)
    if dtype.kind == "b":
        if ufunc in (np.logical_or, np.bitwise_or, np.maximum, np.add):
            return _decide(view, axes, keepdims, lambda count, length: count > 0, True)
        if ufunc in (np.logical_and, np.bitwise_and, np.minimum, np.multiply):
            return _decide(view, axes, keepdims, lambda count, length: count == length, False)
        if ufunc in (np.logical_xor, np.bitwise_xor):
            return fold("count_nonzero", view, axes, dtype, keepdims, lambda count: count & 1)
    elif ufunc is np.add and (dtype.kind in "iu" or (dtype == np.float64 and length << view.element.bits < 1 << 63)):
        return fold("sum", view, axes, dtype, keepdims)
    elif ufunc in (np.minimum, np.maximum) and dtype == own:
        return fold("min" if ufunc is np.minimum else "max", view, axes, dtype, keepdims)
    return None


def _decide(view: View, axes: Shape, keepdims: bool, test: Callable[[Any, int], Any], decisive: bool) -> Any:
    """``any`` or ``all``. Over the whole array it stops at the first part that settles the answer."""
    length = math.prod(view.shape[k] for k in axes)
    if length < view.size or not on_host(view):
        return fold("count_nonzero", view, axes, np.bool_, keepdims, lambda count: test(count, length))
    shape = (1,) * view.ndim if keepdims else ()
    (view,) = transfer.in_storage_order(view)
    for region in (Grid(view.shape, 4096)[0], *Grid(view.shape, (1 << 28) // view.element.bits)):
        part = _layout.crop(view, region)
        if test(backend(part).fold("count_nonzero", part.ndim, part), part.size) == decisive:
            return np.full(shape, decisive)
    return np.full(shape, not decisive)


def reduce(
    ufunc: np.ufunc,
    view: View,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = NOTHING,
    where: Any = True,
) -> Any:
    """``ufunc.reduce``."""
    own, dtype = numpy_dtype(view.element), _as_numpy_dtype(dtype)
    mask = elementwise.as_mask(where)
    start = {} if initial is NOTHING or initial is np._NoValue else {"initial": initial}
    # One element shows NumPy's type and errors. If there are none at all, it is the result too.
    sample = np.zeros(view.shape if view.size == 0 else (1,) * view.ndim, own)
    masked = {} if mask is None else {"where": np.ones((), np.bool_)}
    if dtype is None and isinstance(out, np.ndarray):
        dtype = np.asarray(ufunc.reduce(sample, axis, keepdims=True, **start, **masked)).dtype
        dtype = np.promote_types(dtype, out.dtype) if dtype.kind != "b" and out.dtype.kind in "fc" else dtype
    with np.errstate(all="ignore"):
        sampled = np.asarray(ufunc.reduce(sample, axis, dtype, keepdims=keepdims, **start, **masked))
    if view.size == 0:
        return deliver(sampled, out)
    axes, dtype = checked_axes(axis, view.ndim), sampled.dtype
    result = _compiled(ufunc, view, axes, dtype, keepdims) if mask is None and _suits_kernel(view, axes) else None
    if result is None:
        mask = None if mask is None else transfer.broadcast(mask, view.shape)
        method = _reduce_blocks if ufunc in _REORDERABLE else _reduce_in_order

        def compute(region: Region) -> NDArray[Any]:
            part_of_mask = None if mask is None else blocks.part(mask, region)
            return np.asarray(method(ufunc, _layout.crop(view, region), axes, dtype, start, part_of_mask))

        result = by_results(view, axes, dtype, keepdims, compute, result_limit(view, axes))
    elif start.get("initial") is not None:
        ufunc(result, np.array(initial, dtype), out=result)
    return deliver(result, out)


def _reduce_blocks(ufunc: np.ufunc, view: View, axes: Shape, dtype: Any, start: dict[str, Any], mask: Any) -> Any:
    def partial(values: NDArray[Any], region: Region, scratch: Scratch) -> Any:
        # ``initial`` counts once. Without an identity, as for min and max, counting it again changes nothing.
        first = ufunc.identity is None or not any(part.start for part in region)
        options = (start if first else {}) | (
            {} if mask is None else {"where": blocks.read(blocks.part(mask, region), scratch)}
        )
        narrow = ufunc is np.add and dtype.kind in "iu" and view.element.bits <= 8 and not options
        # A block of bytes cannot overflow 32 bits, which NumPy adds faster.
        partial = ufunc.reduce(values, axes, np.int32 if narrow else dtype, keepdims=True, **options)
        return np.asarray(partial).astype(dtype, copy=False)

    return np.asarray(fold_blocks(view, 1, partial, ufunc, axes))


def _reduce_in_order(ufunc: np.ufunc, view: View, axes: Shape, dtype: Any, start: dict[str, Any], mask: Any) -> Any:
    """For operations such as subtract, which NumPy reduces along one axis at most."""
    require_host("this reduction", view)
    axis, carried = axes[0] if axes else 0, None
    order = [*(k for k in range(view.ndim)[::-1] if k not in axes), *axes]
    kept = view.size // (view.shape[axis] if axes else 1)
    for region in Grid(view.shape, max(1 << 17, 2 * kept + 4096), order):
        values = transfer.unpack(_layout.crop(view, region), dtype)
        chosen = (
            True
            if mask is None
            else np.asarray(blocks.with_scratch(lambda *a: blocks.read(*a).copy(), blocks.part(mask, region)))
        )
        if carried is None:
            carried = ufunc.reduce(values, axes, dtype, keepdims=True, where=chosen, **start)
        elif mask is None:
            carried = ufunc.reduce(np.concatenate([carried, values], axis), axes, dtype, keepdims=True)
        else:
            for k in range(values.shape[axis]):
                ufunc(carried, values.take([k], axis), out=carried, where=np.take(chosen, [k], axis))
    return np.asarray(carried)


def count_nonzero(view: View, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = checked_axes(axis, view.ndim)
    if view.size and _suits_kernel(view, axes):
        return deliver(fold("count_nonzero", view, axes, np.intp, keepdims), None)
    if view.size == 0 or view.element.boolean:
        return reduce(np.add, view, axes, np.intp, keepdims=keepdims) + np.intp(0)

    def partial(values: NDArray[Any], region: Region, scratch: Scratch) -> Any:
        return np.add.reduce(values != 0, axes, np.int32, keepdims=True).astype(np.intp)

    def compute(region: Region) -> NDArray[Any]:
        return np.asarray(fold_blocks(_layout.crop(view, region), 1, partial, np.add, axes))

    return deliver(by_results(view, axes, np.intp, keepdims, compute, RESULT_BLOCK), None)


def arg_extreme(view: View, greatest: bool, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """``argmax`` or ``argmin``."""
    find = np.argmax if greatest else np.argmin
    sample = np.zeros(view.shape if view.size == 0 else (1,) * view.ndim, np.int8)
    sampled = find(sample, axis, keepdims=keepdims)
    if view.size == 0:
        return deliver(np.asarray(sampled), out)
    axes = checked_axes(axis, view.ndim)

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
        return np.asarray(fold_blocks(_layout.crop(view, region), 1, partial, combine, axes)[1])

    steps = _layout.dense_strides(view.shape, 1)
    if out is not None and elementwise.probe(out).dtype.kind not in "iu":
        raise TypeError(f"out must hold integers, not {elementwise.probe(out).dtype}")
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
    axis: Any,
    dtype: Any,
    out: Any,
    keepdims: bool,
    where: Any,
    ddof: float = 0,
    mean: Any = None,
) -> Any:
    """``order`` is "mean", "var" or "std". The sum is exact, and the rest is done in float64."""
    axes, mask = checked_axes(axis, view.ndim), elementwise.as_mask(where)
    mask = None if mask is None else transfer.broadcast(mask, view.shape)
    dtype = np.dtype(np.float64 if dtype is None else _as_numpy_dtype(dtype))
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

    return deliver(by_results(view, axes, dtype, keepdims, compute, RESULT_BLOCK), out)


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

        return np.asarray(fold_blocks(_layout.crop(view, outer), 9, partial, np.add, axes))

    return by_results(view, axes, np.float64, True, compute, result_limit(view, axes))


def accumulate(ufunc: np.ufunc, view: View, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    """``ufunc.accumulate``. With no axis it runs through the elements in C order, as ``cumsum`` does."""
    require_host("a running total", view)
    flat = axis is None or view.ndim == 0
    axis = 0 if axis is None else normalize_axis_index(axis, max(view.ndim, 1))
    dtype = ufunc.accumulate(elementwise.probe(view), 0, _as_numpy_dtype(dtype)).dtype
    result = np.empty(view.size if flat else view.shape, dtype)
    done = 0
    for region in Grid(view.shape, blocks.BLOCK_BYTES // 2 // dtype.itemsize) if view.size else ():
        values = transfer.unpack(_layout.crop(view, region), dtype)
        if flat:
            values, region, done = values.reshape(-1), (slice(done, done + values.size),), done + values.size
        if start := region[axis].start:
            head = values[(slice(None),) * axis + (slice(0, 1),)]
            ufunc(result[(*region[:axis], slice(start - 1, start), *region[axis + 1 :])], head, out=head)
        ufunc.accumulate(values, axis, dtype, out=result[region])
    return deliver(result, out)
