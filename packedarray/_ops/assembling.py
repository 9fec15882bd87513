"""New packed arrays put together from pieces of others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import NDArray

from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import Shape, View

from .. import _layout
from .._device import allocate, device_of, require_host
from .._dtypes import packed_or_none
from .._layout import Region
from . import blocks, elementwise, indexing, reductions, scatter, transfer
from .blocks import Array, Grid
from .values import as_array, checked_choice, extremes, require_writeable, unwrap

PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric", "empty")


def _like(view: View, shape: Shape) -> View:
    return allocate(_layout.checked_shape(shape, view.element.bits), view.element, device_of(view))


def _along(array: Array, axis: int, part: Any) -> Any:
    key = (slice(None),) * axis + (part, ...)
    return _layout.basic_index(array, key) if isinstance(array, View) else array[key]


def _reshaped(dense: Array, shape: Shape) -> Any:
    return transfer.reshape(dense, shape) if isinstance(dense, View) else dense.reshape(shape)


def _put(target: Array, source: Array) -> None:
    if isinstance(target, View):
        transfer.assign(target, source)
    elif isinstance(source, View):
        transfer.unpack(source, out=target)
    else:
        np.copyto(target, source, "unsafe")


def as_sequence(arrays: Any) -> list[Any]:
    """The arrays to join. One packed array stands for its rows."""
    if isinstance(arrays, View):
        return [_layout.basic_index(arrays, (k,)) for k in range(len(_layout.stand_in(arrays)))]
    return [elementwise.as_operand(unwrap(array)) for array in arrays]


def concatenate(
    arrays: Sequence[Any], axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = [elementwise.as_typed(x) for x in as_sequence(arrays)]
    packed = packed_or_none(dtype)
    elementwise.check_outs([out])
    probes = [elementwise.probe(part) for part in parts]
    numpy_type = np.concatenate(
        probes, 0, elementwise.probe(out), dtype=packed.dtype if packed else dtype, casting=casting
    ).dtype
    shape = np.concatenate([np.empty(part.shape, []) for part in parts], axis).shape
    wanted = packed._element if packed else numpy_type if dtype else elementwise.packed_type(parts, numpy_type)
    views = [part for part in parts if isinstance(part, View)]
    for view in views if packed else ():
        transfer.check_casting(view.element, packed, casting)
    if out is not None and out.shape != shape:
        raise ValueError(f"Output array is the wrong shape: {out.shape}, for a result of shape {shape}")
    if isinstance(out, View):
        wanted = out.element
    if isinstance(wanted, Element) and not isinstance(out, np.ndarray):
        result: Array = allocate(shape, wanted, device_of(views[0] if views else out))
    else:
        require_host("concatenation into an ordinary array", *views)
        result = np.empty(shape, numpy_type)
    start, place = 0, 0 if axis is None else normalize_axis_index(axis, len(shape))
    for part in parts:
        length = part.size if axis is None else part.shape[place]
        _put(_reshaped(_along(result, place, slice(start, start + length)), part.shape), part)
        start += length
    if out is not None:
        _put(out, result)
    return result if out is None else out


def with_axes(x: Any, function: Any, *args: Any) -> Any:
    """Apply a NumPy function that only adds axes."""
    return _layout.rearranged(x, function, *args) if isinstance(x, View) else function(x, *args)


def stack(arrays: Sequence[Any], axis: int = 0, out: Any = None, **options: Any) -> Any:
    arrays = as_sequence(arrays)
    if len({x.shape if isinstance(x, View) else np.shape(x) for x in arrays}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return concatenate([with_axes(x, np.expand_dims, axis) for x in arrays], axis, out, **options)


def _reflected(indices: Any, length: int, mode: str) -> Any:
    if mode == "edge" or length == 1:
        return indices.clip(0, length - 1)
    if mode == "wrap":
        return indices % length
    period = 2 * length - 2 if mode == "reflect" else 2 * length
    indices = indices % period
    return np.minimum(indices, period - indices - (mode == "symmetric"))


def pad(view: View, widths: Any, mode: str, constant_values: Any = 0) -> View:
    if isinstance(widths, dict):
        given = {normalize_axis_index(axis, view.ndim): np.broadcast_to(width, 2) for axis, width in widths.items()}
        widths = [given.get(axis, (0, 0)) for axis in range(view.ndim)]
    if np.asarray(widths).dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    pairs = np.broadcast_to(widths, (view.ndim, 2)).tolist()
    fills = np.broadcast_to(constant_values, (view.ndim, 2))
    if np.min(widths, initial=0) < 0:
        raise ValueError("index can't contain negative values")
    result = _like(view, tuple(n + before + after for n, (before, after) in zip(view.shape, pairs, strict=True)))
    filled = [slice(before, before + n) for n, (before, _) in zip(view.shape, pairs, strict=True)]
    transfer.assign(_layout.crop(result, tuple(filled)), view, "wrap")
    for axis, ((before, after), length) in enumerate(zip(pairs, view.shape, strict=True)):
        filled[axis] = slice(0, result.shape[axis])
        band = _layout.crop(result, tuple(filled))
        middle = _along(band, axis, slice(before, before + length))
        for side, (start, stop) in enumerate([(0, before), (before + length, before + length + after)]):
            if mode in ("constant", "empty"):
                transfer.fill(_along(band, axis, slice(start, stop)), fills[axis, side])
                continue
            if not length and start < stop:
                raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
            _take_by_blocks(
                _along(band, axis, slice(start, stop)),
                middle,
                axis,
                lambda k, start=start, before=before, length=length: _reflected(k + start - before, length, mode),
            )
    return result


def _take_by_blocks(target: View, source: View, axis: int, source_index: Any) -> None:
    """``target[..., k, ...] = source[..., source_index(k), ...]``, without holding every index at once."""
    for region in Grid(target.shape, 1 << 22, (), [axis], 1 << 17) if target.size else ():
        part = _layout.crop(source, (*region[:axis], slice(0, source.shape[axis]), *region[axis + 1 :]))
        indices = source_index(np.arange(region[axis].start, region[axis].stop))
        transfer.assign(_layout.crop(target, region), indexing.get(part, (slice(None),) * axis + (indices,)), "wrap")


def _roll_flat(view: View, shift: int) -> View:
    result = _like(view, view.shape)
    flat, start = transfer.reshape(result, -1), shift
    for region in Grid(view.shape, view.size if _layout.is_dense(view) else 1 << 20):
        run, start = transfer.reshape(_layout.crop(view, region), -1), start % view.size
        head = min(run.size, view.size - start)
        _put(_along(flat, 0, slice(start, start + head)), _along(run, 0, slice(head)))
        _put(_along(flat, 0, slice(run.size - head)), _along(run, 0, slice(head, None)))
        start += run.size
    return result


def roll(view: View, shift: Any, axis: Any = None) -> View:
    if axis is None:
        return _roll_flat(view, sum(map(int, np.ravel(shift))))
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, view.ndim, allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    shifts = [0] * view.ndim
    for amount, k in pairs:
        shifts[k] += int(amount)
    result = _like(view, view.shape)
    moves = [(result, view)]
    for k, length in enumerate(view.shape):
        if cut := shifts[k] % max(length, 1):
            halves = (slice(cut, None), slice(None, -cut)), (slice(None, cut), slice(-cut, None))
            moves = [(_along(t, k, to), _along(s, k, start)) for t, s in moves for to, start in halves]
    for target, source in moves:
        transfer.assign(target, source, "wrap")
    return result


def tile(view: View, reps: Any) -> View:
    counts = _layout.as_integers(reps)
    view = _layout.basic_index(view, (None,) * (len(counts) - view.ndim))
    counts = (1,) * (view.ndim - len(counts)) + counts
    result = _like(view, tuple(count * length for count, length in zip(counts, view.shape, strict=True)))
    shape = tuple(n for pair in zip(counts, view.shape, strict=True) for n in pair)
    source = view.with_layout(shape, tuple(s for stride in view.strides for s in (0, stride)), view.offset)
    transfer.assign(result.with_layout(shape, _layout.dense_strides(shape, view.element.bits), 0), source, "wrap")
    return result


def _numbers(array: Array) -> NDArray[np.intp]:
    return np.asarray(transfer.unpack(array) if isinstance(array, View) else array, np.intp)


def repeat(view: View, repeats: Any, axis: Any = None) -> View:
    counts = repeats if isinstance(repeats, View | np.ndarray) else np.asarray(repeats, np.intp)
    elementwise.probe(counts).astype(np.intp, casting="safe")
    if counts.ndim > 1:
        raise ValueError("object too deep for desired array")
    if counts.size and extremes(counts)[0] < 0:
        raise ValueError("repeats may not contain negative values.")
    view, flat = with_axes(view, np.atleast_1d), axis is None
    if counts.size == 1:
        k = view.ndim if flat else normalize_axis_index(axis, view.ndim) + 1
        shape = _layout.checked_shape((*view.shape[:k], _numbers(counts).item(), *view.shape[k:]), view.element.bits)
        spread = transfer.copy(view.with_layout(shape, (*view.strides[:k], 0, *view.strides[k:]), view.offset))
        return transfer.reshape(
            spread, spread.size if flat else (*shape[: k - 1], shape[k - 1] * shape[k], *shape[k + 1 :])
        )
    view, axis = (transfer.reshape(view, -1), 0) if flat else (view, normalize_axis_index(axis, view.ndim))
    counts = transfer.broadcast(counts, (view.shape[axis],))
    total = reductions.reduce(np.add, counts) if isinstance(counts, View) else counts.sum()
    result, start = _like(view, (*view.shape[:axis], int(total), *view.shape[axis + 1 :])), 0
    for (part,) in Grid(counts.shape, 1 << 17):
        ends = np.cumsum(_numbers(blocks.part(counts, (part,))))
        target = _along(result, axis, slice(start, start + ends[-1]))
        _take_by_blocks(target, _along(view, axis, part), axis, lambda k, ends=ends: ends.searchsorted(k, "right"))
        start += ends[-1]
    return result


def _index_blocks(indices: Array, length: int, mode: str, limit: int) -> Iterator[tuple[Region, Array]]:
    """Indices as `numpy.take` and `numpy.put` read them: all at once if they need no change."""
    if (mode == "raise" or not length) and not scatter.is_mask(indices) and limit >= indices.size:
        yield tuple(slice(0, n) for n in indices.shape), indices
        return
    for region in Grid(indices.shape, min(limit, 1 << 18)):
        numbers = _numbers(blocks.part(indices, region))
        if length and mode != "raise":
            numbers = np.asarray(numbers % length if mode == "wrap" else numbers.clip(0, length - 1))
        yield region, numbers


def _checked_mode(mode: Any) -> str:
    return str(checked_choice("mode", mode or "raise", ("raise", "wrap", "clip")))


def take(view: View, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    index, mode = scatter.as_indices(indices), _checked_mode(mode)
    view = with_axes(view, np.atleast_1d)
    k = 0 if axis is None else normalize_axis_index(axis, view.ndim)
    before, length, after = (
        ((), view.size, ()) if axis is None else (view.shape[:k], view.shape[k], view.shape[k + 1 :])
    )

    def taken(numbers: Array) -> View:
        return (
            indexing.take_flat(view, numbers)
            if axis is None
            else indexing.get(view, (*[slice(None)] * k, numbers, ...))
        )

    if 0 in before:
        result = _like(view, before + index.shape + after)
    elif mode == "raise" and not scatter.is_mask(index):
        result = taken(index)
    else:
        result = _like(view, before + index.shape + after)
        for region, numbers in _index_blocks(index, length, mode, (1 << 20) // max(math.prod(before + after), 1)):
            _put(_layout.basic_index(result, (*[slice(None)] * k, *region)), taken(numbers))
    if out is None:
        return elementwise.given_or_scalar(result, None)
    elementwise.check_outs([out])
    if out.shape != result.shape:
        raise ValueError("output array does not match result of ndarray.take")
    _put(out, result)
    return out


def put(view: View, indices: Any, values: Any, mode: str = "raise") -> None:
    require_writeable(view)
    index, mode, source = transfer.apart_from(view, scatter.as_indices(indices)), _checked_mode(mode), as_array(values)
    if mode == "raise" or not view.size:
        scatter.check_indices(index, view.size)
    if not source.size or not index.size:
        return
    cyclic = source.size != 1 and tuple(source.shape) != index.shape
    if cyclic:  # The values repeat, or are cut, to the number of indices.
        source = _along(_reshaped(source, (source.size,)), 0, slice(index.size))
    shape = tuple(source.shape) if cyclic else index.shape
    checked, done = (
        scatter.checked_values(view, source if source.size > 1 else _reshaped(source, ()), shape, "raise"),
        0,
    )
    cyclic = cyclic and source.size > 1
    for region, numbers in _index_blocks(index, view.size, mode, 1 << 18 if cyclic else index.size):
        if cyclic:
            turns = np.arange(done, done + numbers.size).reshape(numbers.shape) % source.size
            part = indexing.take_flat(checked, turns) if isinstance(checked, View) else checked[turns, ...]
        else:
            part = scatter.value_part(checked, region)
        scatter.store_checked(view, numbers, part, "wrap")
        done += numbers.size
