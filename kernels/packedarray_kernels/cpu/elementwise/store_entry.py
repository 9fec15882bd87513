"""The entry that stores an expression: it allocates or checks the target, and feeds a loop chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable

from ...core.builder import Value
from ...core.programs import Refusal
from ...core.shapes import MAX_BITS
from ..python_objects.bound import ObjectField
from ..python_objects.objects import Object, new_space, new_tuple
from ..python_objects.operand_objects import ViewObject
from ..runtime import alone, team
from ..runtime.jit import define_function
from ..simd.codec import LARGEST_GROUP, MARGIN, OVERREAD
from ..simd.vectors import CACHE_LINE, IntegerField, Pointer, VectorBuilder
from ..strided import single_elements
from ..strided.call_operands import (
    BUFFER_BYTES,
    CHUNK_BYTES,
    FEW_ELEMENTS,
    GROUP,
    PIECE_MULTIPLE,
    Call,
    Settings,
    Work,
    each_array,
)
from ..strided.transposing import TILE_BYTES, TILE_COLUMNS, TILE_ROWS, tile_pitch
from ..strided.walks import PAGE_BITS, Axis, Walk

# The target is given, a new packed array, or a new ordinary one. With NONE, the loop writes to a table instead.
GIVEN, PACKED, ORDINARY, NONE = range(4)
# The variants of a loop: one that stores as usual, one whose stores go round the caches, and one that only checks.
CACHED, STREAMING, CHECKING, VARIANT_COUNT = range(4)

_MOST_SINGLE_STORES = 1 << 16  # Beyond this many indices, a scatter repays the time that Python takes to start it.
_MOST_CACHED_BITS = 1 << 27  # But into 16 MiB or less, one thread that is alone is faster than a scatter on several.
_MOST_TILED_SOURCES = 8  # Each takes a tile of scratch space.
_MOST_HELD_BITS = 1 << 26  # 8 MiB of checked results.
_LONG_ROW_BITS = 1 << 13  # Beside a dense row of this length, the atomics at its ends cost little.
_MOST_CHUNKS_IN_A_PERIOD = 3  # The copy of a repeated row is then large enough to come from the heap.
_SMALL_PART = 4  # A call of at most a quarter of a chunk gets smaller buffers, on the stack.


class StoreSettings(Settings):
    """The sources come first among the operands, then the target, then any indices. A new target is not passed.

    ``loop(target, streams, count, first index)`` gives whether it met a fault, and ``mask_loop`` writes ones where
    elements are to be stored. ``variant(number)`` is a Python function that gives the address of a variant of the loop.
    The loop's count is ``scale`` times the elements, so a loop on single bits can serve any width. Indices apply along
    ``axis``, which is -1 if there are none. No other thread can see a ``private`` target. A ``uniform`` store
    has no array among its sources.

    If the plan ``takes_big`` arrays as they are, the variant's number also has ``VARIANT_COUNT`` times the bits of
    `Call.keep_big`.
    """

    target = IntegerField()
    source_count = IntegerField()
    axis = IntegerField()
    can_fault = IntegerField()
    scale = IntegerField()
    streaming_bits = IntegerField()
    only_copies = IntegerField()
    private = IntegerField()
    uniform = IntegerField()
    mask_loop = IntegerField()
    takes_big = IntegerField()
    variant = ObjectField()
    form = ObjectField()
    dtype = ObjectField()


class _StoreWork(Work):
    """With a ``row_length``, pieces are whole rows of that length, and are taken in strips as wide as a tile.

    ``held`` is null, or the address where the turn that checks leaves all its results, for the next turn to copy.
    """

    loop = IntegerField()
    cached_loop = IntegerField()
    variant = IntegerField()
    buffered = IntegerField()
    backwards = IntegerField()
    row_length = IntegerField()
    faulted = IntegerField()
    held = IntegerField()


def store_entry(b: VectorBuilder, bound: Pointer, operands: Pointer) -> Value:
    """Check the operands, make the target if it is new, store into it, and give it."""
    settings, work = StoreSettings.of(bound), _StoreWork.on_stack(b)
    call = Call(settings, work, operands)
    sources = settings.source_count
    mode = settings.target
    target = work.walk(sources)
    given = mode.eq(GIVEN)
    indexed = settings.axis >= 0
    array_count = sources + mode.ne(NONE).resize(64)
    call.read_operands(given.select(settings.operand_count, sources))
    call.refuse_if(given & target.writeable.eq(0), Refusal.READ_ONLY)
    with b.when(indexed):
        picked, indices = work.walk(given.select(sources, 0)), work.walk(sources + 1)
        call.refuse_if(settings.axis >= picked.ndim, Refusal.SHAPE)
        call.refuse_if(given & _meet(indices, target), Refusal.OVERLAP)
        many = indices.high - indices.low > _MOST_SINGLE_STORES * 64
        with b.when(given & picked.ndim.eq(1) & many):
            in_cache = single_elements.suits(target) & (target.high - target.low <= _MOST_CACHED_BITS)
            call.refuse_if(~(in_cache & alone.is_alone(settings, call.operands[sources])), Refusal.MANY)
        call.refuse_if(~picked.index_by(indices, picked.ndim - 1 - settings.axis), Refusal.INDEX)
    size = call.broadcast(sources + given.resize(64))
    is_new = mode.eq(PACKED) | mode.eq(ORDINARY)
    result = b.variable(call.operands[sources * given.resize(64)].address)
    with b.either(is_new) as (new, existing):
        with new:
            result.value = _allocate(call, settings, target, size).address
        with existing, b.when(given):
            call.refuse_if(target.ndim.ne(call.joint.ndim), Refusal.SHAPE)
            with b.loop(0, target.ndim) as k:
                call.refuse_if(target.given_axis(k).length.ne(call.joint.given_axis(k).length), Refusal.SHAPE)
            call.follow(target, indexed.select(size.like(0), target.ndim))
    work.variant = CACHED
    work.buffered = 0
    work.row_length = 0
    work.faulted = 0
    work.held = 0
    with b.when(size.ne(0)):
        call.merge(array_count, size.like(-1))
        _run(call, settings, work, size)
    call.refuse_if(work.faulted.ne(0), Refusal.FAULT)
    return Object.at_address(result.value).kept()


def _meet(a: Walk, b: Walk) -> Value:
    """Whether two arrays' ranges of addresses overlap, as `views.may_overlap` counts that."""
    unit = a.is_big.eq(b.is_big).select(a.low.like(-1), -8)
    return (a.low & unit < b.high) & (b.low & unit < a.high)


def _allocate(call: Call, settings: StoreSettings, target: Walk, size: Value) -> Object:
    """Make a dense array of the joint shape, and describe it as ``target``."""
    b = call.b
    joint = call.joint
    bits = settings.rule(settings.source_count).bits
    call.refuse_if(size.resize(128) * bits.resize(128) >= MAX_BITS, Refusal.SHAPE)
    packed = settings.target.eq(PACKED)
    stride = b.variable(bits)
    with b.loop(0, joint.ndim) as k:
        target.given_axis(k).set(joint.given_axis(k).length, stride.value)
        stride.value *= joint.given_axis(k).length.maximum(1)
    result, data = b.variable(0), b.variable(0)
    with b.either(packed) as (view, ordinary):
        with view:
            made = settings.new_packed(settings.form, size * bits, *_layout_objects(call, settings, target))
            result.value, data.value = made.address, ViewObject(made).storage[0].address
        with ordinary:
            made = settings.new_array(joint.ndim, lambda k: joint.given_axis(k).length, settings.dtype)
            result.value, data.value = made.address, made.data.address
    target.start = target.low = data.value * 8
    target.high = target.start + size * bits
    target.bits = bits
    target.ndim = joint.ndim
    target.indices = 0
    target.is_big = target.reorder = 0
    return Object.at_address(result.value)


def _layout_objects(call: Call, settings: StoreSettings, target: Walk) -> tuple[Object, Object]:
    """The shape and the strides of a new target, as tuples. Each is the first operand's own if that is equal."""
    b = call.b
    ndim, first = call.joint.ndim, call.work.walk(0)
    given = call.operands[0].unless(settings.source_count.eq(0), settings.zero)
    is_view = given.has_type(settings.view_type) & (settings.axis < 0)

    def as_tuple(number: Callable[[Axis], Value], own: Callable[[ViewObject], Object]) -> Object:
        same, found = b.variable(is_view & first.ndim.eq(ndim)), b.variable(0)
        with b.loop(0, same.value.select(ndim, 0)) as k:
            same.value &= number(target.given_axis(k)).eq(number(first.given_axis(k)))
        with b.either(same.value) as (shared, new):
            with shared:
                found.value = own(ViewObject(given)).address
            with new:
                found.value = new_tuple(ndim, lambda k: number(target.given_axis(k))).address
        return Object.at_address(found.value)

    shape = as_tuple(lambda axis: axis.length, lambda view: view.shape)
    return shape, as_tuple(lambda axis: axis.stride, lambda view: view.strides)


def _run(call: Call, settings: StoreSettings, work: _StoreWork, size: Value) -> None:
    """Check for overlap, choose the movers and the variant of the loop, and share the work between threads."""
    b = call.b
    sources = settings.source_count
    target = work.walk(sources)
    given = settings.target.eq(GIVEN)
    one_chunk = size <= settings.chunk
    # A source that meets the target is the same elements, or is shifted ahead of it or behind it, or is tangled.
    in_order, in_place, ahead, behind, tangled = (b.variable(b.constant(0, 1)) for _ in range(5))
    in_order.value = settings.target.eq(NONE)
    with b.when(given):
        in_order.value = target.may_repeat()
        with each_array(settings, work, sources) as (_, source), b.when(_meet(source, target)):
            in_place.value = b.constant(1, 1)
            ahead.value, behind.value = (
                ahead.value | (source.start > target.start),
                behind.value | (source.start < target.start),
            )
            tangled.value |= in_order.value | ~source.parallel_to(target) | source.indices.ne(0)
    # A chunk is read whole before any of it is written. So a call of one chunk may overlap in any way, and a shifted
    # source is safe if the chunks advance in its direction.
    call.refuse_if((tangled.value | ahead.value & behind.value) & ~one_chunk, Refusal.OVERLAP)
    overlaps = tangled.value | ahead.value | behind.value
    work.backwards = behind.value
    checks = given & settings.can_fault.ne(0)
    work.buffered = overlaps | checks & one_chunk | settings.mask_loop.ne(0)
    piece = define_function(b, _piece)
    target.private = target.alone = 0
    target.uniform = settings.uniform
    orders = call.keep_big(sources + 1, size, settings.takes_big.ne(0)) * VARIANT_COUNT
    work.loop = settings.loop
    with b.when(orders.ne(0)):
        work.loop = settings.variant.ask(orders + CACHED)
    work.cached_loop = work.loop
    with each_array(settings, work, sources) as (_, source):
        call.movers.choose_reader(source, size, by_rows=False)
    with b.when(settings.target.ne(NONE)):
        call.movers.choose_writer(target, settings.mask_loop.ne(0))
    # Python ends ``a[key] += x`` by assigning the part to itself, which changes nothing.
    needed = ~(in_place.value & ~overlaps & settings.only_copies.ne(0))
    with b.when(needed), b.either(one_chunk & (size < FEW_ELEMENTS)) as (few, many):
        with few:
            with b.when(given):
                target.alone = alone.is_alone(settings, call.operands[sources])
            b.call_address(piece, 0, size, work.at)
        with many:
            at_once = in_order.value | overlaps | one_chunk & work.buffered.ne(0)
            with each_array(settings, work, sources) as (_, source):
                source.tiler = 0
                with b.when(~at_once & (sources <= _MOST_TILED_SOURCES)):
                    call.movers.choose_tiler(source)
                work.row_length = source.tiler.ne(0).select(source.axis(0).length, work.row_length)
            target.private = work.row_length.eq(0).select(settings.private, 0)
            count = sources + settings.target.ne(NONE).resize(64)
            most_pieces = at_once.select(size.like(1), call.most_pieces(count, size))
            multiple = work.row_length.eq(0).select(size.like(PIECE_MULTIPLE), work.row_length * TILE_ROWS)
            # Streaming is wasted on a target that is in the cache: one that is a source too, or newly zeroed pages.
            streaming = (size * target.bits >= settings.streaming_bits) & ~in_place.value & ~one_chunk
            streaming &= settings.private.eq(0)
            storing = (streaming & work.buffered.eq(0) & settings.target.ne(NONE)).select(size.like(STREAMING), CACHED)
            with b.when(checks & ~one_chunk & _is_worth_holding(settings, work, size)):
                work.held = new_space(b, (size * target.bits >> 3) + BUFFER_BYTES).address
            # If a fault could leave a given target half written, turn 0 only checks. Turn 1 stores.
            with (
                b.loop((checks & ~one_chunk).select(size.like(0), 1), size.like(2)) as turn,
                b.when(work.faulted.eq(0)),
            ):
                work.variant = turn.eq(0).select(size.like(CHECKING), storing)
                work.loop = work.cached_loop
                with b.when(work.variant.ne(CACHED) & work.held.eq(0)):
                    work.loop = settings.variant.ask(orders + work.variant)
                _run_pieces(call, settings, work, piece, size, most_pieces, multiple)


def _run_pieces(
    call: Call,
    settings: StoreSettings,
    work: _StoreWork,
    piece: Value,
    size: Value,
    most_pieces: Value,
    multiple: Value,
) -> None:
    """Store alone, if that is possible and spares many atomics. Otherwise share the pieces between threads."""
    b = call.b
    target = work.walk(settings.source_count)
    helpers = settings.recruit(most_pieces)
    has_long_rows = target.ndim.eq(1) | (target.axis(0).length * target.bits >= _LONG_ROW_BITS)
    has_atomics = ~(target.has_dense_rows & has_long_rows) | settings.mask_loop.ne(0)
    writes = settings.target.eq(GIVEN) & work.variant.ne(CHECKING) & work.backwards.eq(0)
    is_alone = b.variable(writes & has_atomics & (helpers <= alone.MOST_HELPERS))
    with b.when(is_alone.value):
        is_alone.value = alone.is_alone(settings, call.operands[settings.source_count])

    def run(start: Value, stop: Value, is_still_alone: bool) -> None:
        target.alone = is_still_alone
        b.call_address(piece, start, stop, work.at)

    with b.either(is_alone.value) as (in_batches, shared):
        with in_batches:
            call.movers.choose_lone_writer(target, size, settings.mask_loop.ne(0))
            words = target.indices.eq(0).select(size.minimum(target.high - target.low >> 6), size)
            length = team.rounded_share(size, words // alone.BATCH_WORDS + 1, multiple)
            alone.in_batches(settings, call.operands[settings.source_count], size, length, run)
        with shared:
            length = team.piece_length(size, most_pieces, helpers, multiple)
            team.share(settings.board, helpers, length, size, piece, work.at)


def _is_worth_holding(settings: StoreSettings, work: _StoreWork, size: Value) -> Value:
    """Whether to copy checked results, and not compute them again. At a power of two, computing is as quick."""
    target = work.walk(settings.source_count)
    is_plain = target.has_dense_rows & target.indices.eq(0) & target.is_big.eq(0) & settings.mask_loop.eq(0)
    is_odd = (target.bits & target.bits - 1).ne(0)
    return is_plain & is_odd & work.row_length.eq(0) & (size * target.bits <= _MOST_HELD_BITS)


def _piece(b: VectorBuilder, start: Value, stop: Value, at: Pointer) -> None:
    """One thread's range of flat indices."""
    work = _StoreWork(at)
    settings = StoreSettings(b.pointer(work.settings))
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
    in_strips = work.row_length.ne(0)
    tiles = _Tiles(settings, work)
    row_length = in_strips.select(work.row_length, stop - start)
    width = in_strips.select(start.like(TILE_COLUMNS), _loop_length(settings, work, stop - start))
    repeats = _Repeats(settings, work, stop - start)
    last = b.variable(0)
    read_count = _only_copies_held(work).select(sources.like(0), sources)
    with b.when(work.backwards.ne(0)):
        last.value = (row_length - 1) // width * width
    with b.loop(0, row_length, width) as done, b.loop(start, stop, row_length) as row:
        column = work.backwards.eq(0).select(done, last.value - done)
        index = row + column
        count = width.minimum(row_length - column)
        with each_array(settings, work, read_count) as (k, source), b.either(tiles.serve(source)) as (tiled, plain):
            with tiled:
                streams[k] = tiles.row(k, index, count, stop)
            with plain:
                streams[k] = repeats.stream(k, index, count)
                with b.when(streams[k].eq(0)):
                    streams[k] = _stream(source, buffers + k * buffer_bytes, index, count)
        _store_chunk(settings, work, [buffers + (sources + k) * buffer_bytes for k in (0, 1)], streams, index, count)
    with b.when(work.variant.eq(STREAMING)):
        b.ir.fence("seq_cst")  # Streaming stores are not otherwise ordered with what follows.


def _copy_if_dense(settings: StoreSettings, work: _StoreWork, start: Value, stop: Value) -> None:
    """A copy from one stream into dense rows needs no loop and no buffer. If that is the call, do it and return."""
    b = settings.b
    with b.when(settings.only_copies.ne(0) & work.buffered.eq(0) & work.variant.eq(CACHED)):
        source, target = work.walk(settings.source_count - 1), work.walk(settings.source_count)
        is_stream = source.ndim.eq(1) & source.has_dense_rows & source.indices.eq(0)
        with b.when(is_stream & target.has_dense_rows & (source.is_big | target.is_big).eq(0)):
            bit = source.start + start * source.bits
            b.ir.ret(b.call_address(target.mover, target.at, bit >> 3, bit & 7, start, stop - start).handle)


def _only_copies_held(work: _StoreWork) -> Value:
    return work.held.ne(0) & work.variant.ne(CHECKING)


def _loop_length(settings: StoreSettings, work: _StoreWork, size: Value) -> Value:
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

    def __init__(self, settings: StoreSettings, work: _StoreWork) -> None:
        self.b, self.work = settings.b, work
        count = work.row_length.eq(0).select(work.row_length, settings.source_count)
        self.tiles = self.b.scratch(count * (TILE_BYTES + 24))
        self.notes = self.tiles + count * TILE_BYTES
        with self.b.loop(0, count) as k:
            self.notes[k * 3] = -1

    def serve(self, source: Walk) -> Value:
        return self.work.row_length.ne(0) & source.tiler.ne(0) & source.axis(0).length.eq(self.work.row_length)

    def row(self, k: Value, index: Value, count: Value, stop: Value) -> Value:
        """The address of ``count`` elements from a flat index."""
        b = self.b
        source = self.work.walk(k)
        length = self.work.row_length
        tile = self.tiles + k * TILE_BYTES
        note = self.notes + k * 24  # The next index, its row in the tile, and the number of rows there.
        with b.when(note[0].ne(index) | note[1].eq(note[2])):
            here = source.locate(index)
            note[1], note[2] = 0, here.rows_left.minimum((stop - index - 1) // length + 1).minimum(TILE_ROWS)
            b.call_address(source.tiler, source.at, tile, here.bit, note[2], count)
        address = tile + note[1] * tile_pitch(source.bits)
        note[0], note[1] = index + length, note[1] + 1
        return address.address


class _Repeats:
    """For each source that is one row again and again, a copy of enough rows to hold any chunk. It is made once."""

    def __init__(self, settings: StoreSettings, work: _StoreWork, size: Value) -> None:
        self.b = b = settings.b
        self.work = work
        self.notes = b.scratch(settings.source_count * 16)  # The copy's address, or 0, and the elements in a period.
        with each_array(settings, work, settings.source_count) as (k, source):
            row = source.axis(0).length
            period = row << 3 - b.trailing_zeros(row | 8)  # The fewest rows that hold a multiple of eight elements.
            length = period + settings.chunk
            repeats = source.ndim.eq(2) & source.axis(1).stride.eq(0) & source.indices.eq(0) & work.row_length.eq(0)
            self.notes[k * 2], self.notes[k * 2 + 1] = 0, period
            with b.when(repeats & (length * 2 <= size) & (period <= settings.chunk * _MOST_CHUNKS_IN_A_PERIOD)):
                copy = b.scratch(b.integer((_MOST_CHUNKS_IN_A_PERIOD + 1) * BUFFER_BYTES))
                b.call_address(source.mover, source.at, copy, 0, length, 0)
                self.notes[k * 2] = copy.address

    def stream(self, k: Value, index: Value, count: Value) -> Value:
        """The address of some elements, or 0. It serves only whole groups, as no zeros would follow any others."""
        address = self.b.variable(0)
        with self.b.when(self.notes[k * 2].ne(0) & (count % GROUP).eq(0)):
            address.value = self.notes[k * 2] + (index % self.notes[k * 2 + 1] >> 3) * self.work.walk(k).bits
        return address.value


def _in_place(walk: Walk, index: Value, count: Value) -> tuple[Value, Value]:
    """The bit at a flat index, and whether the loop can take ``count`` elements from there without a buffer."""
    here = walk.locate(index)
    whole = (count % GROUP).eq(0) & (here.left_in_row >= count) & (here.bit & 7).eq(0)
    return here.bit, whole & walk.has_dense_rows & walk.indices.eq(0)


def _lacks_margin(walk: Walk, bit: Value) -> Value:
    """Whether a loop that reads before this bit would reach a page that holds none of the elements."""
    return bit - 8 * MARGIN < (walk.low & -PAGE_BITS)


def _stream(source: Walk, buffer: Pointer, index: Value, count: Value) -> Value:
    """The address of some elements as a dense stream. If it is a copy, zeros follow to the end of a loop's group."""
    b = buffer.builder
    bit, in_place = _in_place(source, index, count)
    address = b.variable(bit >> 3)
    reaches_out = (bit + count * source.bits + 8 * OVERREAD > source.readable_end) | _lacks_margin(source, bit)
    with b.when(~in_place | reaches_out):
        address.value = buffer.address
        end = b.call_address(source.mover, source.at, buffer, index, count, 0)
        with b.loop(end, end + (source.bits * (LARGEST_GROUP // 8)).maximum(CACHE_LINE), CACHE_LINE) as line:
            b.pointer(line).store(b.constant(0, 8, CACHE_LINE))
    return address.value


def _store_chunk(
    settings: StoreSettings, work: _StoreWork, buffers: list[Pointer], streams: Pointer, index: Value, count: Value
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
