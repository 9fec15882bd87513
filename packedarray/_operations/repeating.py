"""New packed arrays whose elements are copied from one array: pad, roll, tile and repeat."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from packedarray_kernels.core.device import View
from packedarray_kernels.core.shapes import MAX_BITS, WORD_BITS, Shape, dense_strides
from packedarray_kernels.core.views import along, crop, is_dense

from .. import _layout
from .._devices import allocate
from .._layout import ShapeLike
from .._planning import blocks, dispatch, transfer
from .._planning.blocks import Grid
from .._planning.operands import Array, broadcast, joint_shape, part, probe
from .._planning.values import extremes
from .indexing import get_and_set, key_planning
from .joining import interleave, join_alike
from .reductions import by_ufunc
from .shaping import ravel, reshape

CONSTANT_MODES = "constant", "empty"
_PLACE = (transfer.placing, "raise")
_COPIED_BLOCK = 1 << 20  # The elements in a temporary packed copy: at most 4 MiB.


def _padded_from(mode: str, length: int, first: int, places: Any) -> Any:
    """The index that each element of some padding is copied from. Place 0 of the padding lies at index ``first``."""
    indices = places + first
    if mode == "edge" or length == 1:
        return indices.clip(0, length - 1)
    if mode == "wrap":
        return indices % length
    period = 2 * length - 2 if mode == "reflect" else 2 * length
    indices = indices % period
    return np.minimum(indices, period - indices - (mode == "symmetric"))


def pads_by_copying(mode: Any, options: dict[str, Any]) -> bool:
    """Whether `numpy.pad`, given these arguments, only repeats elements or constants."""
    if mode in ("reflect", "symmetric"):
        return all(name == "reflect_type" and value == "even" for name, value in options.items())
    if mode == "constant":
        return options.keys() <= {"constant_values"}
    return mode in ("edge", "wrap", "empty") and not options


def pad_widths(shape: Shape, widths: Any, mode: str) -> list[list[int]]:
    """The number of elements to add before and after each axis."""
    if isinstance(widths, dict):
        given = {normalize_axis_index(axis, len(shape)): np.broadcast_to(width, 2) for axis, width in widths.items()}
        widths = [given.get(axis, (0, 0)) for axis in range(len(shape))]
    widths = np.asarray(widths)
    if widths.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    pairs: list[list[int]] = np.broadcast_to(widths, (len(shape), 2)).tolist()
    if widths.min(initial=0) < 0:
        raise ValueError("index can't contain negative values")
    for axis, length in enumerate(shape):
        if not length and any(pairs[axis]) and mode not in CONSTANT_MODES:
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
    return pairs


def pad(view: View, widths: Any, mode: str, constant_values: Any = 0) -> View:
    pairs = pad_widths(view.shape, widths, mode)
    fills = np.broadcast_to(constant_values, (view.ndim, 2))
    result = allocate(tuple(n + sum(pair) for n, pair in zip(view.shape, pairs, strict=True)), view.form)
    filled = [slice(before, before + n) for n, (before, _) in zip(view.shape, pairs, strict=True)]
    transfer.assign(crop(result, tuple(filled)), view, "wrap")
    for axis, ((before, after), length) in enumerate(zip(pairs, view.shape, strict=True)):
        filled[axis] = slice(0, result.shape[axis])
        band = crop(result, tuple(filled))
        middle = along(band, axis, before, before + length)
        for side, (start, stop) in enumerate([(0, before), (before + length, before + length + after)]):
            if mode in CONSTANT_MODES:
                transfer.assign(along(band, axis, start, stop), fills[axis, side])
                continue
            source_index = functools.partial(_padded_from, mode, length, start - before)
            _take_by_blocks(along(band, axis, start, stop), middle, axis, source_index)
    return result


def _take_by_blocks(target: View, source: View, axis: int, source_index: Callable[..., Any]) -> None:
    """``target[..., k, ...] = source[..., source_index(k), ...]``, without holding every index at once."""
    for region in Grid(target.shape, _COPIED_BLOCK, (), [axis], key_planning.INDEX_BLOCK) if target.size else ():
        piece = crop(source, (*region[:axis], slice(0, source.shape[axis]), *region[axis + 1 :]))
        indices = source_index(np.arange(region[axis].start, region[axis].stop))
        transfer.assign(crop(target, region), get_and_set.take_along(piece, indices, axis), "wrap")


def roll(view: View, shift: Any, axis: Any = None) -> View:
    size = math.prod(view.shape)
    if axis is None and type(shift) is int and size and is_dense(view):
        flat, cut = ravel(view), -shift % size
        joined = join_alike((along(flat, 0, cut, size), along(flat, 0, 0, cut)), 0)
        return joined if len(view.shape) == 1 else reshape(joined, view.shape)
    result = allocate(view.shape, view.form)
    if axis is None:
        flat = ravel(result)
        start = sum(map(int, np.ravel(shift)))
        for piece in (ravel(crop(view, region)) for region in Grid(view.shape, _COPIED_BLOCK)):
            start = start % size
            length = piece.shape[0]
            head = min(length, size - start)
            dispatch.call(_PLACE, along(piece, 0, 0, head), along(flat, 0, start, start + head))
            dispatch.call(_PLACE, along(piece, 0, head, length), along(flat, 0, 0, length - head))
            start += length
        return result
    shifts = [0] * len(view.shape)
    if type(shift) is type(axis) is int:
        shifts[normalize_axis_index(axis, len(shifts))] = shift
    elif (pairs := np.broadcast(shift, normalize_axis_tuple(axis, view.ndim, allow_duplicate=True))).ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    else:
        for amount, k in pairs:
            shifts[k] += int(amount)
    moves = [(result, view)]
    for k, length in enumerate(view.shape):
        if cut := shifts[k] % max(length, 1):
            halves = ((cut, length), (0, length - cut)), ((0, cut), (length - cut, length))
            moves = [
                (along(target, k, *to), along(source, k, *origin)) for target, source in moves for to, origin in halves
            ]
    for target, source in moves:
        dispatch.call(_PLACE, source, target)
    return result


def tile(view: View, reps: ShapeLike) -> View:
    counts = _layout.as_integers(reps)
    spread = _layout.basic_index(view, (None,) * (len(counts) - len(view.shape)))
    shape: Shape = ()
    for axis, count in reversed(list(enumerate((1,) * (len(view.shape) - len(counts)) + counts))):
        shape = (count * spread.shape[axis], *shape)
        spread = spread if count == 1 else _layout.with_axis(spread, axis, *_layout.checked_shape(count, 1))
    return _dense_as(spread, shape)


def _dense_as(view: View, shape: Shape) -> View:
    """A copy, with another shape of the same size."""
    bits = view.form.element.bits
    if not 0 < math.prod(shape) * bits < MAX_BITS:
        _layout.checked_shape(shape, bits)
    return transfer.copy(view).with_layout(shape, dense_strides(shape, bits), 0)


def repeat(view: View, repeats: Any, axis: Any = None) -> View:
    view = view if view.shape else _layout.with_axis(view, 0)
    if type(repeats) is not int or repeats < 0:
        counts = repeats if isinstance(repeats, View | np.ndarray) else np.asarray(repeats, np.intp)
        probe(counts).astype(np.intp, casting="safe")
        if counts.ndim > 1:
            raise ValueError("object too deep for desired array")
        if counts.size and extremes(counts)[0] < 0:
            raise ValueError("repeats may not contain negative values.")
        if counts.size != 1:
            view = ravel(view) if axis is None else view
            return _repeat_each(view, counts, 0 if axis is None else normalize_axis_index(axis, view.ndim))
        repeats = blocks.as_numbers(counts).item()
    shape = view.shape
    k = len(shape) - 1 if axis is None else normalize_axis_index(axis, len(shape))
    longer = (math.prod(shape) * repeats,) if axis is None else (*shape[:k], shape[k] * repeats, *shape[k + 1 :])
    bits = view.form.element.bits
    if k == len(shape) - 1 and 1 < repeats <= WORD_BITS // bits and math.prod(longer) * bits < MAX_BITS:
        return interleave((view,), view.form, repeats, longer)
    return _dense_as(_layout.with_axis(view, k + 1, repeats), longer)


def _repeat_each(view: View, counts: Array, axis: int) -> View:
    counts = broadcast(counts, (view.shape[axis],))
    total = by_ufunc.reduce(np.add, counts) if isinstance(counts, View) else counts.sum()
    result = allocate((*view.shape[:axis], int(total), *view.shape[axis + 1 :]), view.form)
    start = 0
    for (span,) in Grid(counts.shape, key_planning.INDEX_BLOCK):
        ends = np.cumsum(blocks.as_numbers(part(counts, (span,))))
        target, source = along(result, axis, start, start + int(ends[-1])), along(view, axis, span.start, span.stop)
        _take_by_blocks(target, source, axis, functools.partial(ends.searchsorted, side="right"))
        start += int(ends[-1])
    return result


def shift_to_centre(direction: int, view: View, axes: Any = None) -> View:
    """`numpy.fft.fftshift`, or with a direction of -1 its inverse."""
    chosen = normalize_axis_tuple(range(view.ndim) if axes is None else axes, view.ndim, allow_duplicate=True)
    return roll(view, [direction * (view.shape[k] // 2) for k in chosen], chosen)


def meshgrid(*vectors: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    if not all(isinstance(vector, View) for vector in vectors):
        return NotImplemented
    flat = list(map(ravel, vectors))
    dummies = np.meshgrid(*map(_layout.dummy, flat), copy=False, sparse=True, indexing=indexing)
    grids = list(map(_layout.from_dummy, flat, dummies))
    if not sparse:
        grids = [_layout.rearranged(grid, np.broadcast_to, joint_shape(grids)) for grid in grids]
    return tuple(map(transfer.copy, grids) if copy else grids)
