"""A thread's part of a reduction: it feeds a loop with rows, in place where it can and otherwise from buffers."""

from __future__ import annotations

from ...core.builder import Value
from ..python_objects.bound import ObjectField
from ..simd.codec import OVERREAD
from ..simd.records import IntegerField
from ..simd.vectors import Pointer, VectorBuilder, round_up
from ..strided.call_operands import BUFFER_BYTES, CHUNK_BYTES, GROUP, Settings, Work, each_array
from .column_loops import PARTIAL_ROWS

_PITCH_BITS = 256  # Staged rows start on a vector.
_WIDEST_STRIP = 8192  # Its partial results stay in the first-level cache.
_BAND_BYTES = 8 * CHUNK_BYTES  # The buffers for a strip hold a whole tile of its rows.


class ReduceSettings(Settings):
    """``loop(results, streams, rows, count, column)`` reduces several short rows, or a part of a long one.

    Each operand has two slots in ``streams``: its address or value, and the bytes between its rows. Anything may follow
    a row. A row has ``bins`` 64-bit results, or if that is 0, one result and no axis for it. Unless ``settled`` is the
    ``identity``, a row stops early when its result reaches that value. With ``position_bits``, a result has that many
    low bits for the complement of a position, and only the position is returned.

    ``big_loop`` and ``column_loop`` are Python functions that take the bits of `Call.keep_big`. The first gives the
    address of the loop for those orders, and the second that of a `column_loop`, whose results are of ``column_dtype``.
    Without one, strided rows are refused from ``most_across`` elements up. A call is also refused if it has more than
    ``most_results``, or down columns ``most_column_results``.

    A single result is cut to ``scalar_dtype``, if that is set. Otherwise a Python function finishes the work.
    ``as_array`` takes the results, or one as an int64. ``from_copies`` takes each thread's copy, along a first axis.
    """

    axes = IntegerField()
    leader = IntegerField()
    widest_bits = IntegerField()
    bins = IntegerField()
    identity = IntegerField()
    settled = IntegerField()
    most_results = IntegerField()
    most_across = IntegerField()
    position_bits = IntegerField()
    big_loop = ObjectField()
    column_loop = ObjectField()
    column_dtype = ObjectField()
    column_bytes = IntegerField()
    most_column_results = IntegerField()
    int64 = ObjectField()
    scalar_dtype = ObjectField()
    as_array = ObjectField()
    from_copies = ObjectField()

    def settles(self, result: Value) -> Value:
        return (result >> self.position_bits).eq(self.settled)


class ReduceWork(Work):
    """``depth`` elements go into each result. If threads share them, there are ``copies``, one for each ``piece``."""

    results = IntegerField()
    result_count = IntegerField()
    depth = IntegerField()
    piece = IntegerField()
    copies = IntegerField()
    loop = IntegerField()
    column_loop = IntegerField()


class _Feeder:
    """Points ``streams`` at rows of ``length`` elements. Each operand has a buffer for ``capacity`` bytes of them."""

    def __init__(self, settings: ReduceSettings, work: ReduceWork, length: Value, capacity: Value) -> None:
        b = settings.b
        self.settings = settings
        self.work = work
        self.length = length
        self.capacity = capacity
        self.spacing = capacity + (BUFFER_BYTES - CHUNK_BYTES)
        self.buffers, self.streams = (b.scratch(settings.operand_count * size) for size in (self.spacing, 16))
        with b.loop(0, settings.operand_count) as k:
            self.streams[k * 2], self.streams[k * 2 + 1] = work.walk(k).start, 0

    def most_rows(self, count: Value) -> Value:
        return self.capacity * 8 // round_up(count * self.settings.widest_bits, _PITCH_BITS)

    def feed(self, index: Value, count: Value, rows: Value) -> None:
        """Point the streams at ``count`` elements of each of some rows, from a flat index."""
        b = self.settings.b
        streams = self.streams
        length = self.length
        zero = index.like(0)
        with each_array(self.settings, self.work, self.settings.operand_count) as (k, source):
            here = source.locate(index)
            stride = rows.eq(1).select(zero, source.axis(1).stride)
            evenly_spaced = rows.eq(1) | source.axis(0).length.eq(length) & (here.rows_left >= rows)
            regular = (here.left_in_row >= count) & evenly_spaced
            reach = here.bit + (stride * (rows - 1)).maximum(0) + round_up(count, GROUP) * source.bits
            aligned = regular & source.has_dense_rows & ((here.bit | stride) & 7).eq(0)
            with b.either(aligned & (reach + 8 * OVERREAD <= source.readable_end)) as (direct, staged):
                with direct:
                    streams[k * 2], streams[k * 2 + 1] = here.bit >> 3, stride.ashr(3)
                with staged:
                    buffer = self.buffers + k * self.spacing
                    repeated = regular & stride.eq(0)
                    pitch = round_up(count * source.bits, _PITCH_BITS) >> 3
                    # If each row of the walk is one of ours, one call reads them all.
                    together = regular & ~repeated & count.eq(length)
                    with b.loop(0, (together | repeated).select(index.like(1), rows)) as r:
                        rest = index + r * length, together.select(rows * count, count), together.select(pitch, 0)
                        b.call_address(source.mover, source.at, buffer + r * pitch, *rest)
                    streams[k * 2], streams[k * 2 + 1] = buffer.address, repeated.select(zero, pitch)


def along_rows(b: VectorBuilder, start: Value, stop: Value, at: Pointer) -> None:
    """Reduce a range of flat indices, where each row gives one result."""
    work = ReduceWork(at)
    settings = ReduceSettings(b.pointer(work.settings))
    length = work.depth
    feeder = _Feeder(settings, work, length, start.like(CHUNK_BYTES))
    position = b.variable(start)
    own = start // work.piece * work.result_count * 8
    with b.repeat_while(lambda: position.value < stop):
        index = position.value
        row, column = index // length, index % length
        count = settings.chunk.minimum(length - column).minimum(stop - index)
        rows = b.variable(1)
        with b.when(count.eq(length) & (stop - index > length)):
            rows.value = ((stop - index) // length).minimum(feeder.most_rows(count))
        feeder.feed(index, count, rows.value)
        first_copy = b.pointer(work.results + row * settings.bins.maximum(1) * 8)
        b.call_address(work.loop, first_copy + own, feeder.streams, rows.value, count, column)
        position.value = index + rows.value * count
        settled = settings.settles(first_copy[0]) | settings.settles((first_copy + own)[0])
        with b.when(settled & settings.settled.ne(settings.identity) & (count < length)):
            position.value = index - column + length
            # Writing to the first copy lets the other threads stop too. It is harmless if its owner overwrites this.
            # A search for a position must not do it, as an earlier piece may still find the same value.
            with b.when(settings.position_bits.eq(0)):
                first_copy[0] = settings.settled


def strip_width(settings: ReduceSettings) -> Value:
    return round_up(settings.chunk >> 1, GROUP).minimum(_WIDEST_STRIP)


def down_columns(b: VectorBuilder, start: Value, stop: Value, at: Pointer) -> None:
    """Reduce a range of pieces, where each row has an element for every result."""
    work = ReduceWork(at)
    settings = ReduceSettings(b.pointer(work.settings))
    length = work.result_count
    capacity = round_up(start.like(_BAND_BYTES) // settings.operand_count, CHUNK_BYTES)
    feeder = _Feeder(settings, work, length, capacity)
    partials = b.scratch(8 * _WIDEST_STRIP)
    width = strip_width(settings)
    with b.loop(start, stop) as piece:
        column, copy = piece // work.copies * width, piece % work.copies
        count = width.minimum(length - column)
        top = copy * work.piece
        results = work.results + (copy * length + column) * settings.column_bytes
        bottom = work.depth.minimum(top + work.piece)
        band = feeder.most_rows(count)
        with b.loop(top, bottom, PARTIAL_ROWS) as first:
            last = bottom.minimum(first + PARTIAL_ROWS)
            with b.loop(first, last, band) as row:
                rows = band.minimum(last - row)
                feeder.feed(row * length + column, count, rows)
                ending = (row + rows).eq(last).select(results, 0), first - top, first
                b.call_address(work.column_loop, partials, feeder.streams, rows, count, row - first, *ending)
