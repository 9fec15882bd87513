"""Movers for many elements that lie far apart, or at indices. Each is compiled for one width.

Vector code works out where a batch of elements lies, and packs or unpacks their values. That leaves the processor
only a few instructions for each element, so it has many of them on their way from memory at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...core.builder import Value
from ...core.element import Element
from ..simd import codec
from ..simd.vectors import Pointer, VectorBuilder
from .walks import Walk

_WINDOW_BITS = 32  # An element is reached by one load of this many bits, from a byte.
_MOST_SPANNED_BITS = 1 << 31  # Positions are counted in lanes of 32 bits.
_BATCH = 512
_LANES = 8
_GROUP = codec.group_size(_WINDOW_BITS)
_UNROLLED = 8
_AHEAD = _GROUP  # How many elements ahead a window is prefetched. The lists have room for that.
_LEAST_FETCHED_BITS = 1 << 23  # A smaller view stays in the second-level cache, where prefetching only costs.


def suits(walk: Walk) -> Value:
    """Whether these movers can take a view."""
    span = walk.high - walk.low
    return (walk.bits + 7 <= _WINDOW_BITS) & (span >= _WINDOW_BITS) & (span < _MOST_SPANNED_BITS)


def has_one_shift(walk: Walk) -> Value:
    """Whether a row's elements are whole bytes apart, and so far that their windows do not overlap."""
    stride = walk.axis(0).stride
    return (stride >= _WINDOW_BITS) & (stride & 7).eq(0) & walk.indices.eq(0)


class _Batch:
    """For each of some elements, the byte at which its window starts, and how far into that it lies.

    No window reaches outside the bytes of the view.
    """

    def __init__(self, walk: Walk) -> None:
        self.b, self.walk = walk.b, walk
        self.bytes, self.shifts = self.new_list(), self.new_list()
        self._origin = walk.low & -8
        self._last_byte = (walk.high + 7 - _WINDOW_BITS - self._origin >> 3).resize(32)

    def new_list(self) -> Pointer:
        return self.b.scratch(4 * (_BATCH + _GROUP))

    @contextmanager
    def each(self, start: Value, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the batches of a range of flat indices: how many elements came before, and how many it has."""
        with self.b.loop(0, count, _BATCH) as done:
            length = (count - done).minimum(_BATCH)
            self._place(start + done, length)
            yield done, length

    def _place(self, start: Value, count: Value) -> None:
        b, walk = self.b, self.walk
        limit, index_stride, stride = (x.resize(32) for x in (walk.index_limit, walk.index_stride, walk.axis(0).stride))
        filled = b.variable(0)

        def by_index(k: Value, lanes: int) -> Value:
            index = b.pointer(first_index + k * 8).load(64, lanes).resize(32)
            # A negative index counts from the end. As an unsigned number, it is the greater of the two.
            return index.minimum(index + b.splat(limit, lanes), signed=False) * b.splat(index_stride, lanes)

        def by_stride(k: Value, lanes: int) -> Value:
            steps = b.vector(range(lanes), 32) * b.splat(stride, lanes) if lanes > 1 else 0
            return b.splat(k.resize(32) * stride, lanes) + steps

        def place_row(distance: Callable[[Value, int], Value]) -> None:
            first = (first_bit - self._origin).resize(32)
            for k, lanes in b.in_steps(length, _LANES):
                bit = b.splat(first, lanes) + distance(k, lanes)
                # The limit also holds if another thread has changed an index since it was checked.
                byte = (bit >> 3).minimum(b.splat(self._last_byte, lanes), signed=False)
                (self.bytes + (filled.value + k) * 4).store(byte)
                (self.shifts + (filled.value + k) * 4).store(bit - byte * 8 & _WINDOW_BITS - 1)

        with walk.rows(start, count) as (first_bit, first_index, length):
            with b.either(walk.axis(0).list_stride.ne(0)) as (indexed, strided):
                with indexed:
                    place_row(by_index)
                with strided:
                    place_row(by_stride)
            filled.value += length

    def each_window(self, length: Value, emit: Callable[[Value, Pointer], None], *, fetch: bool = False) -> None:
        """Call ``emit(byte in a list, window)`` for each element, in order. Later ones may be fetched for writing."""
        origin = self.b.pointer(self._origin >> 3)

        def window(at: Value) -> Pointer:
            return origin + (self.bytes + at).load(32).resize(64)

        if fetch:
            (self.bytes + length * 4).store(self.b.constant(0, 32, _AHEAD))
            with self.b.loop(0, length.like(4 * _AHEAD), 4) as at:
                window(at).prefetch(write=True)
        for first, size in self.b.in_steps(length * 4, _UNROLLED * 4, 4):
            places = [first + k for k in range(0, size, 4)]
            for at, found in zip(places, [*map(window, places)], strict=True):
                if fetch:
                    window(at + 4 * _AHEAD).prefetch(write=True)
                emit(at, found)


def read_singly(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value, bits: int
) -> Value:
    """A mover as in `reading`, which takes no ``pitch``."""
    batch = _Batch(Walk(operand))
    windows = batch.new_list()
    with batch.each(start, count) as (done, length):
        batch.each_window(length, lambda at, window: (windows + at).store(window.load(_WINDOW_BITS)))
        for padding in (windows, batch.shifts):
            (padding + length * 4).store(b.constant(0, 32, _GROUP))
        with b.loop(0, length, _GROUP) as k:
            values = (windows + k * 4).load(32, _GROUP) >> (batch.shifts + k * 4).load(32, _GROUP)
            codec.encode(buffer + (done + k >> 3) * bits, values, bits)
    return buffer.address + (count + (_GROUP - 1)) // _GROUP * (_GROUP * bits // 8)


def write_singly(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, chosen: Pointer, start: Value, count: Value, bits: int
) -> None:
    """A mover as in `writing`, for a call that is alone and has no ``chosen``."""
    walk = Walk(operand)
    batch = _Batch(walk)
    kept, placed = batch.new_list(), batch.new_list()
    element = Element("u", bits)

    def values(first: Value) -> Value:
        return codec.decode(buffer + (first >> 3) * bits, element, _GROUP).resize(32)

    def store(at: Value, window: Pointer, others: Value) -> None:
        window.store(window.load(_WINDOW_BITS) & others | (placed + at).load(32))

    # In a row with `has_one_shift`, only the last window could reach outside the view. The others need no lists.
    here, apart = walk.locate(start), walk.axis(0).stride >> 3
    with b.when(has_one_shift(walk) & (count < here.left_in_row)):
        shift, byte = (here.bit & 7).resize(32), b.variable(here.bit >> 3)
        with b.loop(0, count, _BATCH) as done:
            length = (count - done).minimum(_BATCH)
            with b.loop(0, length, _GROUP) as k:
                (placed + k * 4).store(values(done + k) << b.splat(shift, _GROUP))
            for first, size in b.in_steps(length * 4, _UNROLLED * 4, 4):
                for at in range(0, size, 4):
                    store(first + at, b.pointer(byte.value), ~(shift.like(element.mask) << shift))
                    byte.value += apart
        b.ir.ret(count.handle)
    with batch.each(start, count) as (done, length):
        with b.loop(0, length, _GROUP) as k:
            shifts = (batch.shifts + k * 4).load(32, _GROUP)
            (kept + k * 4).store(~(shifts.like(element.mask) << shifts))
            (placed + k * 4).store(values(done + k) << shifts)
        with b.either(walk.high - walk.low > _LEAST_FETCHED_BITS) as (large, small):
            for branch in (large, small):
                with branch:
                    batch.each_window(length, lambda at, to: store(at, to, (kept + at).load(32)), fetch=branch is large)
