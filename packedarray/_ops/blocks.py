"""Working a cache-sized block at a time: unpack it, let NumPy at it, pack it.

This gives any operation, at any width and stride, in bounded memory: the threads' blocks together take about
``BLOCK_BYTES`` of scratch, and at most as much again in NumPy's own temporaries.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core import threads
from packedarray_kernels.core.view import Shape, View

from .._device import cpu, ordinary_view
from .._dtypes import numpy_dtype
from .._layout import Region, crop, fastest_axis, is_dense, storage_order

Array: TypeAlias = View | NDArray[Any]
Result = TypeVar("Result")

BLOCK_BYTES = 6 << 20
MAX_WORKERS = 8
# The side of a tile whose operands disagree on the fastest axis. An odd number of cache lines spreads a
# tile's columns over all the sets of a cache.
_TILE = 320
AWKWARD_SIZE = 4096  # Below this, no layout is worth the overhead of blocks.
_MAX_STEP = 8  # Up to this step, unpacking the elements in between beats reaching each one singly.


def budget(workers: int = 0) -> int:
    """The bytes for one block. Larger blocks spend less of their time in Python, waiting for the GIL."""
    return BLOCK_BYTES // min(max(workers or threads.get_num_threads(), 2), MAX_WORKERS)


class Scratch:
    """A block's temporary arrays. They are cut from one reused buffer, which spares the page faults."""

    def __init__(self) -> None:
        self.size, self.used = budget(), 0
        self._buffer = np.empty(self.size + 1024, np.uint8)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        if start + size > self._buffer.size or dtype.hasobject:
            return np.empty(shape, dtype)
        self.used += size + -size % 64
        return np.ndarray(shape, dtype, self._buffer, start)

    def dense(self, block: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """``block`` as a C-contiguous array of ``dtype``."""
        if block.dtype == dtype and block.flags.c_contiguous:
            return block
        copy = self.empty(block.shape, dtype)
        np.copyto(copy, block, "unsafe")
        return copy


_spare: list[Scratch] = []


def with_scratch(work: Callable[..., Result], *args: Any) -> Result:
    """Call ``work(*args, scratch)``."""
    try:
        scratch = _spare.pop()
    except IndexError:
        scratch = Scratch()
    try:
        return work(*args, scratch)
    finally:
        scratch.used = 0
        if len(_spare) < MAX_WORKERS and scratch.size == budget():
            _spare.append(scratch)


class Grid(Sequence[Region]):
    """The regions of at most ``limit`` elements that tile a shape, in C order.

    Axes take their share of a block in ``order``, by default from the last, so that each region is a run of
    flat indices. The ``capped`` axes take at most ``cap`` elements between them.
    """

    def __init__(
        self, shape: Shape, limit: int, order: Sequence[int] = (), capped: Collection[int] = (), cap: int = 0
    ) -> None:
        self.shape, self.extents = shape, [1] * len(shape)
        limit = max(limit - limit % 4096 or limit, 1)
        for axis in order or range(len(shape))[::-1]:
            extent = max(1, min(shape[axis], limit, cap if axis in capped else limit))
            self.extents[axis], limit = extent, limit // extent
            cap //= extent if axis in capped else 1
        self.counts = [-(-length // extent) for length, extent in zip(shape, self.extents, strict=True)]

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: int) -> Region:  # type: ignore[override]
        if not 0 <= index < len(self):
            raise IndexError(index)
        region = []
        for length, extent, count in zip(self.shape[::-1], self.extents[::-1], self.counts[::-1], strict=True):
            index, k = divmod(index, count)
            region.append(slice(k * extent, min((k + 1) * extent, length)))
        return tuple(region[::-1])


def crossing_axis(*arrays: Array) -> int | None:
    """An axis that is fastest in some array's storage, though a later axis moves too."""
    for array in arrays:
        if array.ndim > 1:
            axis = fastest_axis(array.shape, array.strides)
            later = zip(array.shape[::-1], array.strides[::-1], strict=True)
            last = next((array.ndim - 1 - k for k, (n, s) in enumerate(later) if n > 1 and s), None)
            if axis != last:
                return axis
    return None


def grid_for(arrays: Sequence[Array], bytes_per_element: int) -> Grid:
    """Regions that suit the storage order of all these arrays of one shape."""
    shape, limit = arrays[0].shape, budget() // bytes_per_element
    crossing, last = crossing_axis(*arrays), len(shape) - 1
    if crossing is None:
        return Grid(shape, limit)
    others = [axis for axis in range(last)[::-1] if axis != crossing]
    cap = max(_TILE, limit // math.prod(shape[:last]))
    return Grid(shape, min(limit, 1 << 18), [last, crossing, *others], [last], cap)


def for_each(grid: Sequence[Region], work: Callable[[Region, Scratch], Result]) -> list[Result]:
    return threads.parallel_map(lambda region: with_scratch(work, region), grid, MAX_WORKERS)


def part(array: Array, region: Region) -> Any:
    key: Any = (*region, ...)
    return crop(array, region) if isinstance(array, View) else array[key]


def distinct(array: Array) -> Any:
    """The array with each broadcast axis cut to one element."""
    if 0 not in array.strides:
        return array
    lengths = (n if stride else min(n, 1) for n, stride in zip(array.shape, array.strides, strict=True))
    return part(array, tuple(slice(0, length) for length in lengths))


def is_awkward(view: View) -> bool:
    """Whether `read` gets at a large view faster than kernels do, by unpacking it in storage order."""
    if view.size < AWKWARD_SIZE or is_dense(view):
        return False
    axis, bits = fastest_axis(view.shape, view.strides), view.element.bits
    if axis is None:
        return False
    step, rest = divmod(view.strides[axis], bits)
    return crossing_axis(view) is not None or (rest == 0 and step != 1 and abs(step) <= _MAX_STEP)


def read(array: Array, scratch: Scratch) -> NDArray[Any]:
    """A block's values, not to be written to. The result has whatever strides are quickest to get."""
    if not isinstance(array, View):
        return array
    dtype, view = numpy_dtype(array.element), distinct(array)
    if is_awkward(view):
        values = _read_in_storage_order(view, dtype, scratch)
    else:
        values = scratch.empty(view.shape, dtype)
        if values.size:
            cpu.convert(ordinary_view(values), view, "wrap")
    return values if view is array else np.broadcast_to(values, array.shape)


def _read_in_storage_order(view: View, dtype: np.dtype[Any], scratch: Scratch) -> NDArray[Any]:
    order = sorted(storage_order(view.strides), key=lambda axis: view.shape[axis] > 1)
    shape, strides = [view.shape[k] for k in order], [abs(view.strides[k]) for k in order]
    steps = [-1 if view.strides[k] < 0 else 1 for k in order]
    offset = view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True) if s < 0)
    step, rest = divmod(strides[-1], view.element.bits)
    if rest == 0 and step <= _MAX_STEP and view.size * step * dtype.itemsize <= budget():
        shape[-1], strides[-1] = (shape[-1] - 1) * step + 1, view.element.bits
        steps[-1] *= step
    values = scratch.empty(tuple(shape), dtype)
    cpu.convert(ordinary_view(values), view.with_layout(tuple(shape), tuple(strides), offset), "wrap")
    return values[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))


def read_cost(array: Array) -> int:
    """The bytes of scratch that `read` wants for each element."""
    if not isinstance(array, View):
        return 0
    axis = fastest_axis(array.shape, array.strides)
    step = 1 if axis is None else abs(array.strides[axis]) // array.element.bits
    return array.element.unpacked.bits // 8 * (step if 1 < step <= _MAX_STEP else 1)


def is_machine_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub" and dtype.isnative


def write(target: View, values: NDArray[Any], scratch: Scratch, where: NDArray[np.bool_] | None = None) -> None:
    """Pack a block of integers, wrapping. Elements outside ``where`` are not touched at all."""
    dtype = numpy_dtype(target.element)
    if where is None:
        direct = is_machine_integer(values.dtype) and values.flags.c_contiguous
        cpu.convert(target, ordinary_view(values if direct else scratch.dense(values, dtype)), "wrap")
        return
    raw = np.dtype(f"u{max(1, 1 << (target.element.bits - 1).bit_length() >> 3)}")
    selected, to_set = scratch.empty(target.shape, raw), scratch.empty(target.shape, raw)
    np.negative(where, out=selected, dtype=raw, casting="unsafe")
    np.bitwise_and(scratch.dense(values, dtype), selected, out=to_set, dtype=raw, casting="unsafe")
    selected ^= to_set
    cpu.clear_then_set(target, ordinary_view(selected), ordinary_view(to_set))
