"""Counting and finding values without unpacking them: histograms, distances, tables, indices and sorting."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from packedarray_kernels.core import threads
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import View

from .. import _device, _layout
from .._device import allocate, backend, cpu, device_of, on_host, ordinary_view, require_host
from .._dtypes import numpy_dtype
from .._layout import Region
from . import blocks, elementwise, folding, reductions, transfer
from .blocks import Grid, Scratch
from .values import extremes

MAX_COUNTED_BITS = 16


def is_countable(element: Element) -> bool:
    return element.boolean or element.bits <= MAX_COUNTED_BITS


def histogram(view: View, axis: Any = None) -> NDArray[np.int64]:
    """The count of each value from the least to the greatest, along a new last axis."""
    element = view.element
    if not is_countable(element):
        raise ValueError(
            f"bincount has a bin for every value, so it takes at most {MAX_COUNTED_BITS} bits, not {element.bits}: "
            "use np.unique(a, return_counts=True)"
        )
    axes = folding.checked_axes(axis, view.ndim)
    kept = [k for k in range(view.ndim) if k not in axes]
    if view.size == 0:
        return np.zeros((*(view.shape[k] for k in kept), element.max - element.min + 1), np.int64)
    rows = _layout.permute(view, kept + [k for k in _layout.storage_order(view.strides) if k in axes])
    if not (on_host(view) and blocks.crossing_axis(rows) is not None and rows.size > 4096):
        return backend(view).fold("bincount", len(axes), rows)
    counts = np.zeros((*rows.shape[: len(kept)], element.max - element.min + 1), np.int64)
    # Counting down columns: transpose tiles, so that the kernel has rows.
    limit = max(1, (1 << 18) // counts.shape[-1])
    for region in Grid(rows.shape, 1 << 22, range(rows.ndim), range(len(kept)), min(limit, 2048)):
        counts[region[: len(kept)]] += cpu.fold("bincount", len(axes), transfer.copy(_layout.crop(rows, region)))
    return counts


def hamming(a: Any, b: Any) -> Any:
    """The number of unequal elements along the last axis."""
    a, b = _beside(a, b), _beside(b, a)
    shape = elementwise.joint_shape([a, b])
    if not shape:
        raise ValueError("hamming counts along the last axis, so its operands need at least one")
    if 0 in shape:
        return np.zeros(shape[:-1], np.int64)[()]
    a, b = transfer.broadcast(a, shape), transfer.broadcast(b, shape)
    if isinstance(a, View) and isinstance(b, View) and a.element == b.element:
        return backend(a, b).fold("hamming", 1, a, b)[()]
    counts = np.zeros(shape[:-1], np.int64)
    for region in Grid(shape, 1 << 25, (), range(len(shape) - 1), 1 << 18):
        unequal = elementwise.call(np.not_equal, blocks.part(a, region), blocks.part(b, region))
        counts[region[:-1]] += reductions.count_nonzero(unequal, -1)
    return counts[()]


def _beside(x: Any, other: Any) -> Any:
    """A small ordinary array in the other operand's packed type, if that holds it, so one kernel takes both."""
    array = elementwise.as_typed(x)
    if (
        isinstance(other, View)
        and isinstance(array, np.ndarray)
        and array.dtype.kind in "iub"
        and 0 < array.size <= 1 << 20
    ):
        low, high = extremes(array)
        if other.element.min <= low and high <= other.element.max:
            return transfer.pack(array, other.element, device=device_of(other))
    return array


def array_equal(a: Any, b: Any) -> bool:
    try:
        a, b = (elementwise.as_typed(x) for x in (a, b))
    except ValueError:  # A ragged list.
        return False
    if a.shape != b.shape or any(elementwise.probe(x).dtype.kind in "SUTM" for x in (a, b)):
        return False
    if not a.size or not a.ndim:
        return bool(not a.size or elementwise.call(np.equal, a, b))
    a, b = transfer.in_storage_order(a, b)
    alike = isinstance(a, View) and isinstance(b, View) and a.element == b.element
    for region in Grid(a.shape, 1 << 25):
        x, y = blocks.part(a, region), blocks.part(b, region)
        if (
            backend(x, y).fold("hamming", x.ndim, x, y)
            if alike
            else reductions.count_nonzero(elementwise.call(np.not_equal, x, y))
        ):
            return False
    return True


def lookup(table: Any, view: View, out: Any = None) -> Any:
    """``table[view]``. Negative values count from the end, and bools are 0 and 1."""
    if isinstance(table, View) or _device.is_device_array(table):
        source = table if isinstance(table, View) else ordinary_view(table)
        dtype = numpy_dtype(table.element) if isinstance(table, View) else transfer.ordinary_dtype(table)
        raw = _layout.retyped(source, Element("u", source.element.bits)) if dtype.kind == "f" else source
        table = transfer.unpack(transfer.to_device(raw, "cpu")).view(dtype)
    table, element = np.asarray(table), view.element
    if table.ndim == 0:
        raise ValueError("the table needs an axis to look values up along")
    if view.size and (element.max >= len(table) or element.min < -len(table)):
        for value in extremes(view):
            if not -len(table) <= value < len(table):
                raise IndexError(f"value {value} is out of bounds for a table of {len(table)} entries")
    shape = view.shape + table.shape[1:]
    if out is None:
        out = _device.allocate_ordinary(shape, table.dtype, device_of(view))
    else:
        transfer.check_out(view, out, shape)
        table[:0].astype(transfer.ordinary_dtype(out), casting="same_kind")
        view = transfer.apart_from(out if on_host(view) else ordinary_view(out), view)
    if 0 in shape:
        return out
    dtype = transfer.ordinary_dtype(out)
    plain = table.ndim == 1 and dtype.itemsize in (1, 2, 4, 8) and not dtype.hasobject
    if plain and element.bits <= MAX_COUNTED_BITS and (not on_host(view) or out.flags.c_contiguous):
        codes = np.arange(1 << element.bits)
        values = codes != 0 if element.boolean else (codes ^ -element.min) + element.min
        backend(view).lookup(ordinary_view(out), table[values.astype(np.intp) % len(table)].astype(dtype), view)
        return out
    require_host("a lookup with this table", view)

    def work(region: Region, scratch: Scratch) -> None:
        out[region] = table[blocks.read(_layout.crop(view, region), scratch).astype(np.intp)]

    blocks.for_each(Grid(view.shape, blocks.budget() // (12 + table[:1].nbytes)), work)
    return out


def flat_nonzero(view: View) -> NDArray[np.intp]:
    require_host("nonzero", view)
    if view.size == 0:
        return np.empty(0, np.intp)
    pieces = threads.available() * 2 if view.size >= 1 << 22 else 1
    parts = [_layout.crop(view, region) for region in Grid(view.shape, -(-view.size // pieces) + 4096)]
    counts = threads.parallel_map(lambda part: int(cpu.fold("count_nonzero", part.ndim, part)), parts)
    found = np.empty(sum(counts), np.intp)
    starts, ends = np.cumsum([0, *(part.size for part in parts)]).tolist(), np.cumsum([0, *counts])

    def find(k: int) -> None:
        cpu.find_nonzero(parts[k], starts[k], found[ends[k] : ends[k + 1]])

    threads.parallel_map(find, range(len(parts)))
    return found


def nonzero(view: View) -> tuple[NDArray[np.intp], ...]:
    if view.ndim == 0:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use np.atleast_1d(a).nonzero() instead.")
    rest, indices = flat_nonzero(view), []
    for length in view.shape[:0:-1]:
        indices.append(np.divmod(rest, max(length, 1), out=(rest, np.empty_like(rest)))[1])
    return (rest, *indices[::-1])


def unique(view: View) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The sorted distinct values of a countable view, and their counts."""
    counts = histogram(view)
    present = np.flatnonzero(counts)
    return (present + view.element.min).astype(numpy_dtype(view.element)), counts[present]


def bincount(view: View, minlength: int) -> NDArray[np.intp]:
    """As `numpy.bincount`."""
    np.bincount(np.zeros((1,) * view.ndim, np.intp), minlength=minlength)
    low, high = extremes(view) if view.size else (0, -1)
    if low < 0:
        raise ValueError("'list' argument must have no negative elements")
    counts = np.zeros(max(high + 1, minlength), np.intp)
    if is_countable(view.element):
        counts[: high + 1] = histogram(view)[-view.element.min :][: high + 1]
    else:
        for region in Grid(view.shape, 1 << 19):
            np.add.at(counts, transfer.unpack(_layout.crop(view, region), np.intp), 1)
    return counts


def sort(view: View, axis: Any = -1, out: View | None = None) -> View:
    """Sort along an axis into ``out``, which may be the view itself."""
    require_host("sort", view)
    element = view.element
    whole = axis is None
    out = out or allocate((view.size,) if whole else view.shape, element)
    if not whole:
        axis = normalize_axis_index(axis, view.ndim)
        order = [*(k for k in range(view.ndim) if k != axis), axis]
        view, rows = _layout.permute(view, order), _layout.permute(out, order)
    length = view.size if whole else view.shape[-1]
    if view.size == 0:
        return out
    if is_countable(element) and length >= min(1 << 18, 8192 * (element.max - element.min + 1)):
        for index in [()] if whole else np.ndindex(view.shape[:-1]):
            _write_runs(
                out if whole else _layout.basic_index(rows, index),
                histogram(_layout.basic_index(view, index)),
            )
    elif whole:
        transfer.assign(out, np.sort(transfer.unpack(view), None, "stable"), "wrap")
    else:

        def work(place: Region, scratch: Scratch) -> None:
            region = (*place, slice(0, length))
            values = transfer.unpack(_layout.crop(view, region))
            values.sort(kind="stable" if values.itemsize == 1 and length > 64 else None)  # Radix sort.
            transfer.assign(_layout.crop(rows, region), values, "wrap")

        transfer.write_blocks(rows, Grid(view.shape[:-1], (1 << 17) // length), work)
    return out


def _write_runs(row: View, counts: NDArray[np.int64]) -> None:
    ends = np.cumsum(counts)
    values = np.arange(row.element.min, row.element.max + 1).astype(numpy_dtype(row.element))
    if len(counts) * 4096 <= row.size:
        for value, end, count in zip(values, ends.tolist(), counts.tolist(), strict=True):
            transfer.fill(_layout.crop(row, (slice(end - count, end),)), value)
        return
    for (part,) in Grid(row.shape, 1 << 20):
        inside = np.diff(ends.clip(part.start, part.stop), prepend=part.start)
        transfer.assign(_layout.crop(row, (part,)), values.repeat(inside), "wrap")
