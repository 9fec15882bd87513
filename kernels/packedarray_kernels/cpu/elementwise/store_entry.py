"""The entry that stores an expression: it allocates or checks the target, and shares the work out."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from ...core.builder import Value
from ...core.programs import Refusal
from ...core.shapes import MAX_BITS
from ..python_objects.objects import Object, new_space, new_tuple
from ..python_objects.operand_objects import ViewObject
from ..runtime import alone, team
from ..runtime.jit import Emitter, define_function, function_address
from ..simd.vectors import Pointer, VectorBuilder
from ..strided import single_elements
from ..strided.call_operands import (
    BUFFER_BYTES,
    FEW_ELEMENTS,
    PIECE_MULTIPLE,
    Call,
    each_array,
)
from ..strided.movers import LEAST_FOR_PATTERNS
from ..strided.transposing import TILE_BYTES, TILE_ROWS
from ..strided.walks import Axis, Walk
from . import neighbours, store_pieces
from .store_work import (
    CACHED,
    CHECKING,
    GIVEN,
    NONE,
    ORDINARY,
    PACKED,
    STREAMING,
    VARIANT_COUNT,
    StoreSettings,
    StoreWork,
)

_MOST_SINGLE_STORES = 1 << 16  # Beyond this many indices, a scatter repays the time that Python takes to start it.
_MOST_CACHED_BITS = 1 << 27  # But into 16 MiB or less, one thread that is alone is faster than a scatter on several.
_MOST_TILED_SOURCES = 8  # Each takes a tile of scratch space.
_MOST_HELD_BITS = 1 << 26  # 8 MiB of checked results.
_MOST_SCRATCH_BYTES = 14 << 20  # For all threads and any held results together. A call may use 16 MiB.
_LONG_ROW_BITS = 1 << 13  # Beside a dense row of this length, the atomics at its ends cost little.


def store_entry(b: VectorBuilder, bound: Pointer, operands: Pointer) -> Value:
    """Check the operands, make the target if it is new, store into it, and give it."""
    settings, work = StoreSettings.of(bound), StoreWork.on_stack(b)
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
        in_range = b.call_address(settings.parts.address(_INDEX), picked.at, indices.at, settings.axis)
        call.refuse_if(in_range.eq(0), Refusal.INDEX)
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
    work.ahead = 0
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


def _run(call: Call, settings: StoreSettings, work: StoreWork, size: Value) -> None:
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
    piece = define_function(b, store_pieces.piece, False)
    target.private = target.alone = 0
    target.uniform = settings.uniform
    code = b.variable(call.keep_big(sources + 1, size, settings.takes_big.ne(0)))
    with b.when((size >= LEAST_FOR_PATTERNS) & code.value.eq(0) & ~in_place.value & neighbours.may_be(work)):
        code.value = 0 - b.call_address(settings.parts.address(_JOIN_NEIGHBOURS), work.at)
    first_variant = code.value * VARIANT_COUNT  # Of the loops for these bit orders, or for these neighbours.
    work.loop = settings.loop
    with b.when(first_variant.ne(0)):
        work.loop = settings.variant.ask(first_variant + CACHED)
    work.cached_loop = work.loop
    with each_array(settings, work, sources) as (_, source):
        settings.movers.choose_reader(source, size, by_rows=False)
    with b.when(settings.target.ne(NONE)):
        settings.movers.choose_writer(target, settings.mask_loop.ne(0))
    # Python ends ``a[key] += x`` by assigning the part to itself, which changes nothing.
    needed = ~(in_place.value & ~overlaps & settings.only_copies.ne(0))
    with b.when(needed), b.either(one_chunk & (size < FEW_ELEMENTS)) as (few, many):
        with few:
            with b.when(given):
                target.alone = alone.is_alone(settings, call.operands[sources])
            b.call_address(piece, 0, size, work.at)
        with many:
            at_once = in_order.value | overlaps | one_chunk & work.buffered.ne(0)
            work.scratch_bytes = (sources + 2) * BUFFER_BYTES
            chosen, most_axes = b.variable(piece), b.variable(0)
            with each_array(settings, work, sources) as (_, source):
                most_axes.value = most_axes.value.maximum(source.ndim)
            with b.when(most_axes.value > 1):
                chosen.value = settings.parts.call(_CHOOSE_PIECE, work.at, piece, size, at_once)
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
                    work.loop = settings.variant.ask(first_variant + work.variant)
                _run_pieces(call, settings, work, chosen.value, size, most_pieces, multiple)


def _run_pieces(
    call: Call,
    settings: StoreSettings,
    work: StoreWork,
    piece: Value,
    size: Value,
    most_pieces: Value,
    multiple: Value,
) -> None:
    """Store alone, if that is possible and spares many atomics. Otherwise share the pieces between threads."""
    b = call.b
    target = work.walk(settings.source_count)
    room = work.held.eq(0).select(size.like(_MOST_SCRATCH_BYTES), _MOST_SCRATCH_BYTES - _MOST_HELD_BITS // 8)
    helpers = settings.recruit(most_pieces.minimum(room // work.scratch_bytes))
    has_long_rows = target.ndim.eq(1) | (target.axis(0).length * target.bits >= _LONG_ROW_BITS)
    has_atomics = ~(target.has_dense_rows & has_long_rows) | settings.mask_loop.ne(0)
    writes = settings.target.eq(GIVEN) & work.variant.ne(CHECKING) & work.backwards.eq(0)
    is_alone = b.variable(writes & has_atomics & (helpers <= alone.MOST_HELPERS))
    with b.when(is_alone.value):
        is_alone.value = alone.is_alone(settings, call.operands[settings.source_count])
    with b.either(is_alone.value) as (in_batches, shared):
        with in_batches:
            settings.parts.call(_STORE_ALONE, work.at, call.operands[settings.source_count].at, piece, size, multiple)
        with shared:
            length = team.piece_length(size, most_pieces, helpers, multiple)
            team.share(settings.board, helpers, length, size, piece, work.at)


def _is_worth_holding(settings: StoreSettings, work: StoreWork, size: Value) -> Value:
    """Whether to copy checked results, and not compute them again. At a power of two, computing is as quick."""
    target = work.walk(settings.source_count)
    is_plain = target.has_dense_rows & target.indices.eq(0) & target.is_big.eq(0) & settings.mask_loop.eq(0)
    is_odd = (target.bits & target.bits - 1).ne(0)
    return is_plain & is_odd & work.row_length.eq(0) & (size * target.bits <= _MOST_HELD_BITS)


def _index(b: VectorBuilder, picked: Pointer, indices: Pointer, axis: Value) -> Value:
    """`Walk.index_by`, for an axis that is counted from the outermost."""
    return Walk(picked).index_by(Walk(indices), Walk(picked).ndim - 1 - axis)


def _choose_piece(b: VectorBuilder, at: Pointer, usual: Value, size: Value, at_once: Value) -> Value:
    """Choose the sources' tilers, and give the address of a `store_pieces.piece` that suits them."""
    work = StoreWork(at)
    settings = work.plan
    repeats = b.variable(0)
    with each_array(settings, work, settings.source_count) as (_, source):
        source.tiler = 0
        with b.when(at_once.eq(0) & (settings.source_count <= _MOST_TILED_SOURCES)):
            settings.movers.choose_tiler(source)
        work.row_length = source.tiler.ne(0).select(source.axis(0).length, work.row_length)
        repeats.value += (store_pieces.repeats_a_row(source) & (size > settings.chunk * 2)).resize(64)
    tiled = work.row_length.ne(0)
    b.return_if(~tiled & repeats.value.eq(0), usual)
    work.scratch_bytes += tiled.select(settings.source_count * TILE_BYTES, repeats.value * store_pieces.REPEAT_BYTES)
    return settings.parts.address(_COPYING_PIECE)


def _store_alone(b: VectorBuilder, at: Pointer, given: Pointer, piece: Value, size: Value, multiple: Value) -> Value:
    work = StoreWork(at)
    settings = work.plan
    target = work.walk(settings.source_count)

    def run(start: Value, stop: Value, is_alone: bool) -> None:
        target.alone = is_alone
        b.call_address(piece, start, stop, at)

    settings.movers.choose_lone_writer(target, size, settings.mask_loop.ne(0))
    alone.in_batches(settings, Object(given), size, multiple, run)
    return size


_PARTS: list[tuple[Emitter, *tuple[Hashable, ...]]] = [
    (_index,),
    (_choose_piece,),
    (store_pieces.piece, True),
    (_store_alone,),
    (neighbours.join,),
]
_INDEX, _CHOOSE_PIECE, _COPYING_PIECE, _STORE_ALONE, _JOIN_NEIGHBOURS = range(len(_PARTS))
PARTS = np.zeros(len(_PARTS), np.int64)


def part_address(number: int) -> int:
    return function_address(*_PARTS[number], lightly=True)
