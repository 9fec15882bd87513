"""One thread's part of a store: it feeds the loop chunk by chunk, from the sources and into the target."""

from __future__ import annotations

from ...core.builder import Value
from ..simd.codec import LARGEST_GROUP, MARGIN, OVERREAD
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder
from ..strided.call_operands import (
    BUFFER_BYTES,
    CHUNK_BYTES,
    GROUP,
    each_array,
)
from ..strided.transposing import TILE_BYTES, TILE_COLUMNS, TILE_ROWS, tile_pitch
from ..strided.walks import PAGE_BITS, Walk
from .store_work import (
    CACHED,
    CHECKING,
    NONE,
    STREAMING,
    StoreSettings,
    StoreWork,
)

_MOST_CHUNKS_IN_A_PERIOD = 3
# For a period of a repeated row and one chunk more. It must be large enough that `scratch` keeps it off the stack.
REPEAT_BYTES = (_MOST_CHUNKS_IN_A_PERIOD + 1) * BUFFER_BYTES
_ROWS_AHEAD = 4  # How far down a strip is prefetched.
_SMALL_PART = 4  # A call of at most a quarter of a chunk gets smaller buffers, on the stack.


def piece(b: VectorBuilder, start: Value, stop: Value, at: Pointer, keeps_copies: bool) -> None:
    """Store a range of flat indices. If it ``keeps_copies``, a source may be read from tiles, or from repeated rows."""
    work = StoreWork(at)
    settings = work.plan
    sources = settings.source_count
    _copy_if_dense(settings, work, start, stop)
    # A small call needs only a part of each buffer, and then they lie on the stack.
    small = (stop - start + GROUP) * _SMALL_PART <= settings.chunk
    buffer_bytes = small.select(start.like(BUFFER_BYTES - CHUNK_BYTES + CHUNK_BYTES // _SMALL_PART), BUFFER_BYTES)
    buffers = b.scratch((sources + 2) * buffer_bytes + (sources + 1) * 8)
    # The loop may keep state in the slot after the last source. It starts as zero.
    streams = buffers + (sources + 2) * buffer_bytes
    streams[sources] = 0
    with b.loop(0, sources) as k:
        streams[k] = work.walk(k).start
    in_strips = work.row_length.ne(0) & int(keeps_copies)
    row_length = in_strips.select(work.row_length, stop - start)
    width = in_strips.select(start.like(TILE_COLUMNS), _loop_length(settings, work, stop - start))
    copies = (_Tiles(settings, work, stop), _Repeats(settings, work, stop - start)) if keeps_copies else ()
    last = b.variable(0)
    read_count = _only_copies_held(work).select(sources.like(0), work.ahead.eq(0).select(sources, 1))
    with b.when(work.backwards.ne(0)):
        last.value = (row_length - 1) // width * width
    with b.loop(0, row_length, width) as done, b.loop(start, stop, row_length) as row:
        column = work.backwards.eq(0).select(done, last.value - done)
        index = row + column
        count = width.minimum(row_length - column)
        with each_array(settings, work, read_count) as (k, source):
            streams[k] = 0
            for kept in copies:
                with b.when(kept.serve(k, count)):
                    streams[k] = kept.stream(k, index, count)
            with b.when(streams[k].eq(0)):
                streams[k] = _stream(source, buffers + k * buffer_bytes, index, count, work.ahead)
        if keeps_copies:
            with b.when(in_strips):
                _fetch_below(settings, work, index, count)
        _store_chunk(settings, work, [buffers + (sources + k) * buffer_bytes for k in (0, 1)], streams, index, count)
    with b.when(work.variant.eq(STREAMING)):
        b.ir.fence("seq_cst")  # Streaming stores are not otherwise ordered with what follows.


def _fetch_below(settings: StoreSettings, work: StoreWork, index: Value, count: Value) -> None:
    """Prefetch a strip's part of a later row, in each dense array, if that part is over two cache lines.

    A processor foresees no such jumps.
    """
    b = settings.b
    with each_array(settings, work, settings.source_count + settings.target.ne(NONE).resize(64)) as (_, walk):
        first = walk.start + (index + work.row_length * _ROWS_AHEAD) * walk.bits >> 3
        size = count * walk.bits >> 3
        is_worth_it = (size > 2 * CACHE_LINE) & walk.ndim.eq(1) & walk.has_dense_rows
        with b.when(is_worth_it), b.loop(first, first + size + CACHE_LINE, CACHE_LINE) as line:
            b.pointer(line).prefetch()


def _copy_if_dense(settings: StoreSettings, work: StoreWork, start: Value, stop: Value) -> None:
    """A copy from one stream into dense rows needs no loop and no buffer. If that is the call, do it and return."""
    b = settings.b
    with b.when(settings.only_copies.ne(0) & work.buffered.eq(0) & work.variant.eq(CACHED)):
        source, target = work.walk(settings.source_count - 1), work.walk(settings.source_count)
        is_stream = source.ndim.eq(1) & source.has_dense_rows & source.indices.eq(0)
        with b.when(is_stream & target.has_dense_rows & (source.is_big | target.is_big).eq(0)):
            bit = source.start + start * source.bits
            b.ir.ret(b.call_address(target.mover, target.at, bit >> 3, bit & 7, start, stop - start).handle)


def _only_copies_held(work: StoreWork) -> Value:
    return work.held.ne(0) & work.variant.ne(CHECKING)


def _loop_length(settings: StoreSettings, work: StoreWork, size: Value) -> Value:
    """How many elements the loop gets at a time: a chunk, or all but the last groups if no buffer is needed."""
    b = settings.b
    direct = b.variable((size > settings.chunk) & work.buffered.eq(0) & work.variant.ne(STREAMING))
    count = settings.source_count + settings.target.ne(NONE).resize(64)
    with b.when(direct.value), each_array(settings, work, count) as (_, walk):
        direct.value &= walk.ndim.eq(1) & walk.has_dense_rows & walk.indices.eq(0) & (walk.start & 7).eq(0)
        direct.value &= ~_lacks_margin(walk, walk.start)
    return direct.value.select(size - GROUP & -GROUP, 0).maximum(settings.chunk)


class _Tiles:
    """A transposed tile for each source that is read down its columns, with a note of which row comes next."""

    def __init__(self, settings: StoreSettings, work: StoreWork, stop: Value) -> None:
        self.b, self.work, self.stop = settings.b, work, stop
        count = work.row_length.eq(0).select(work.row_length, settings.source_count)
        self.tiles = self.b.scratch(count * (TILE_BYTES + 24))
        self.notes = self.tiles + count * TILE_BYTES
        with self.b.loop(0, count) as k:
            self.notes[k * 3] = -1

    def serve(self, k: Value, count: Value) -> Value:
        source = self.work.walk(k)
        return self.work.row_length.ne(0) & source.tiler.ne(0) & source.axis(0).length.eq(self.work.row_length)

    def stream(self, k: Value, index: Value, count: Value) -> Value:
        """The address of ``count`` elements from a flat index."""
        b = self.b
        source = self.work.walk(k)
        length = self.work.row_length
        tile = self.tiles + k * TILE_BYTES
        note = self.notes + k * 24  # The next index, its row in the tile, and the number of rows there.
        with b.when(note[0].ne(index) | note[1].eq(note[2])):
            here = source.locate(index)
            note[1], note[2] = 0, here.rows_left.minimum((self.stop - index - 1) // length + 1).minimum(TILE_ROWS)
            b.call_address(source.tiler, source.at, tile, here.bit, note[2], count)
        address = tile + note[1] * tile_pitch(source.bits)
        note[0], note[1] = index + length, note[1] + 1
        return address.address


class _Repeats:
    """For each source that is one row again and again, a copy that is made once, and in which any chunk can be found.

    A *period* is the fewest rows that hold a multiple of eight elements, so that each period starts on a byte.
    """

    def __init__(self, settings: StoreSettings, work: StoreWork, size: Value) -> None:
        self.b = b = settings.b
        self.work = work
        self.notes = b.scratch(settings.source_count * 16)  # The copy's address, or 0, and the elements in a period.
        with each_array(settings, work, settings.source_count) as (k, source):
            row = source.axis(0).length
            period = row << 3 - b.trailing_zeros(row | 8)
            length = period + settings.chunk
            repeats = repeats_a_row(source) & work.row_length.eq(0)
            self.notes[k * 2], self.notes[k * 2 + 1] = 0, period
            with b.when(repeats & (length * 2 <= size) & (period <= settings.chunk * _MOST_CHUNKS_IN_A_PERIOD)):
                copy = b.scratch(b.integer(REPEAT_BYTES))
                b.call_address(source.mover, source.at, copy, 0, length, 0)
                self.notes[k * 2] = copy.address

    def serve(self, k: Value, count: Value) -> Value:
        """Not for a part of a group, which the loop needs padded with zeros."""
        return self.notes[k * 2].ne(0) & (count % GROUP).eq(0)

    def stream(self, k: Value, index: Value, count: Value) -> Value:
        return self.notes[k * 2] + (index % self.notes[k * 2 + 1] >> 3) * self.work.walk(k).bits


def repeats_a_row(source: Walk) -> Value:
    return source.ndim.eq(2) & source.axis(1).stride.eq(0) & source.indices.eq(0)


def _in_place(walk: Walk, index: Value, count: Value) -> tuple[Value, Value]:
    """The bit at a flat index, and whether the loop can take ``count`` elements from there without a buffer."""
    here = walk.locate(index)
    whole = (count % GROUP).eq(0) & (here.left_in_row >= count) & (here.bit & 7).eq(0)
    return here.bit, whole & walk.has_dense_rows & walk.indices.eq(0)


def _lacks_margin(walk: Walk, bit: Value) -> Value:
    """Whether a loop that reads before this bit would reach a page that holds none of the elements."""
    return bit - 8 * MARGIN < (walk.low & -PAGE_BITS)


def _stream(source: Walk, buffer: Pointer, index: Value, count: Value, ahead: Value) -> Value:
    """The address of ``count + ahead`` elements as a dense stream. If it is a copy, zeros follow for a loop's group."""
    b = buffer.builder
    bit, in_place = _in_place(source, index, count)
    address = b.variable(bit >> 3)
    read = count + ahead.ne(0).resize(64) * LARGEST_GROUP
    reaches_out = (bit + read * source.bits + 8 * OVERREAD > source.readable_end) | _lacks_margin(source, bit)
    with b.when(~in_place | reaches_out):
        address.value = buffer.address
        end = b.call_address(source.mover, source.at, buffer, index, count + ahead, 0)
        with b.loop(end, end + (source.bits * (LARGEST_GROUP // 8)).maximum(CACHE_LINE), CACHE_LINE) as line:
            b.pointer(line).store(b.constant(0, 8, CACHE_LINE))
    return address.value


def _store_chunk(
    settings: StoreSettings, work: StoreWork, buffers: list[Pointer], streams: Pointer, index: Value, count: Value
) -> None:
    """Run the loop on ``count`` elements, straight into the target where it can and otherwise through a buffer."""
    b = settings.b
    target = work.walk(settings.source_count)
    buffer, mask = buffers
    buffer = b.pointer(work.held.eq(0).select(buffer.address, work.held + (index * target.bits >> 3)))
    writes = settings.target.ne(NONE) & work.variant.ne(CHECKING)
    place = b.variable(0)
    with b.when(writes & settings.mask_loop.eq(0)):
        bit, in_place = _in_place(target, index, count)
        place.value = in_place.select(bit >> 3, 0)
    staged = place.value.eq(0) | work.buffered.ne(0) | work.held.ne(0)
    address = staged.select(buffer.address, place.value)
    # A streaming store needs an address that is a multiple of 16, and is wasted on the buffer.
    cached = work.variant.eq(STREAMING) & (staged | (address & 15).ne(0))
    loop = cached.select(work.cached_loop, work.loop)
    # A copy would only put the source's stream in the buffer. Unless the arrays overlap, that is used as it is.
    forwards = staged & settings.only_copies.ne(0) & work.buffered.eq(0) & work.cached_loop.eq(settings.loop)
    buffer = b.pointer(forwards.select(streams[settings.source_count - 1], buffer.address))
    faulted = b.variable(0)
    with b.when(~_only_copies_held(work) & ~forwards):
        faulted.value = b.call_address(loop, address, streams, count * settings.scale, index)
    with b.either(faulted.value.ne(0)) as (fault, sound):
        with fault:
            work.faulted = 1
        with sound, b.when(writes & staged), b.either(place.value.ne(0)) as (whole_lines, by_mover):
            with whole_lines, b.loop(0, count * target.bits >> 3, CACHE_LINE) as line:
                (b.pointer(place.value) + line).store((buffer + line).load(8, CACHE_LINE))
            with by_mover:
                chosen = settings.mask_loop.eq(0).select(count.like(0), mask.address)
                with b.when(chosen.ne(0)):
                    b.call_address(settings.mask_loop, chosen, streams, count, index)
                mover = target.alone.eq(0).select(target.mover, target.lone_mover)
                b.call_address(mover, target.at, buffer, chosen, index, count)
