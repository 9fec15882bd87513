"""The movers that copy a dense buffer into a view.

``write(walk, buffer, chosen, start, count)`` stores only the bits that are 1 in ``chosen``, if that is not null. A word
that also holds other elements takes one compare-and-swap, and none if it would not change,
or if no other thread can reach it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir

from ...core.builder import Value
from ...core.element import Element
from ..simd import codec
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder
from .reading import copy_words, ones, read_bits, shifted_in, spaced_mask, spilled, word_at
from .walks import Walk

Committer: TypeAlias = Callable[[Value, Sequence[Value], Sequence[Value]], None]

_TABLE_WORDS = 128  # The masks of `write_words` repeat within this many words.
_LEAST_TABLE_USES = 3
_STEPPED_BATCH = 1024  # The elements that `write_stepped` packs in its buffer at a time.
_AHEAD = 24  # Atomics wait for memory one at a time, so elements are fetched this far ahead.


def _side_by_side(words: Sequence[Value]) -> Value:
    return words[0] if len(words) == 1 else words[0].resize(128) | words[1].resize(128) << 64


class _Owned:
    """The bits that no other thread writes while a mover stores a range of elements. There may be none."""

    def __init__(self, walk: Walk, start: Value, count: Value) -> None:
        b = walk.b
        low, high = b.variable(0), b.variable(0)
        with b.either(walk.alone.ne(0)) as (alone, in_company):
            with alone:
                low.value, high.value = walk.low, walk.high
            with in_company, b.when(walk.private.ne(0)):
                low.value, high.value = walk.locate(start).bit, walk.locate(start + count - 1).bit
        self._low, self._length = low.value, high.value - low.value

    def has(self, bit: Value, length: Value | int) -> Value:
        """Whether they include so many bits from this one."""
        return (bit - self._low).less((self._length - length + 1).maximum(0), signed=False)


def _committer(b: VectorBuilder, owned: _Owned, unit_bits: int = 64) -> Committer:
    """A function ``commit(bit, masks, values)``, which stores under a mask in each word of an aligned unit."""

    def commit(bit: Value, masks: Sequence[Value], values: Sequence[Value]) -> None:
        at = b.pointer(bit >> 3)
        typed = b.ir.bitcast(at.handle, ir.IntType(unit_bits).as_pointer())
        pending = b.variable(b.constant(1, 1))
        with b.repeat_while(lambda: pending.value):
            old = [at[k] for k in range(len(masks))]
            changes = [(word ^ value) & mask for word, value, mask in zip(old, values, masks, strict=True)]
            new = list(map(operator.xor, old, changes))
            pending.value = b.constant(0, 1)
            with b.either(owned.has(bit, unit_bits)) as (own, shared):
                with own:
                    for k, word in enumerate(new):
                        at[k] = word
                with shared, b.when(functools.reduce(operator.or_, changes).ne(0)):
                    swap = (_side_by_side(words).handle for words in (old, new))
                    outcome = b.ir.cmpxchg(typed, *swap, "monotonic", "monotonic")
                    pending.value = ~b.wrap(b.ir.extract_value(outcome, 1))

    return commit


def write_dense(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, skipped: Value, start: Value, count: Value
) -> None:
    """For rows with no gaps. In place of ``chosen``, it takes how many bits come before the buffer's first element.

    Short rows that share a word are merged first.
    """
    walk = Walk(operand)
    source = b.variable(buffer.address * 8 + skipped)
    commit = _committer(b, _Owned(walk, start, count))
    word, mask, bits = (b.variable(0) for _ in range(3))  # What is yet to be stored in one word.

    def flush() -> None:
        with b.when(mask.value.ne(0)), b.either(mask.value.eq(-1)) as (owned, shared):
            with owned:
                word_at(b, word.value)[0] = bits.value
            with shared:
                commit(word.value, [mask.value], [bits.value])
        mask.value = mask.value.like(0)

    with walk.rows(start, count) as (first_bit, _, length):
        bit = b.variable(first_bit)
        end = first_bit + length * walk.bits
        with b.repeat_while(lambda: bit.value < end):
            left = end - bit.value
            shift = bit.value & 63
            moved = b.variable(0)
            whole = shift.eq(0) & (left >= 64)
            with b.when(whole | word.value.ne(bit.value & -64)):
                flush()
            with b.either(whole) as (words, part):
                with words:
                    copy_words(word_at(b, bit.value), source.value, left >> 6)
                    moved.value = left & -64
                with part:
                    moved.value = left.minimum(64 - shift)
                    word.value = bit.value & -64
                    mask.value = mask.value | ones(moved.value) << shift
                    kept = bits.value & ~(ones(moved.value) << shift)
                    bits.value = kept | read_bits(b, source.value, moved.value) << shift
            bit.value, source.value = bit.value + moved.value, source.value + moved.value
    flush()


def _deposited(b: VectorBuilder, bits: Value, mask: Value) -> Value:
    """The lowest bits, spread out under any mask."""
    if b.moves_bits:
        return b.deposit_bits(bits, mask)
    left, places, result = b.variable(bits), b.variable(mask), b.variable(0)
    with b.repeat_while(lambda: places.value.ne(0)):
        # Adding its lowest one to the mask carries through its lowest run of ones, and clears that.
        rest = places.value & places.value + (places.value & 0 - places.value)
        run = places.value ^ rest
        result.value |= left.value << b.trailing_zeros(run) & run
        left.value = left.value >> (b.count_ones(run) & 63)
        places.value = rest
    return result.value


def write_words(
    b: VectorBuilder,
    operand: Pointer,
    buffer: Pointer,
    chosen: Pointer,
    start: Value,
    count: Value,
    masked: bool,
    sparse: bool,
) -> None:
    """For rows whose elements are in order and at most a word apart. Each word's mask is the last one's, shifted.

    The masks repeat, so a long row takes them from a table. If the walk is ``uniform``, so do the values.
    If the row is ``sparse``, gaps take half of it or more, and so one load gives all of a word's bits.
    """
    walk = Walk(operand)
    source = b.variable(0)
    unit_bits = 128 if "+cx16" in b.features else 64
    bits = walk.bits
    stride = walk.axis(0).stride
    owned = _Owned(walk, start, count)
    commit = _committer(b, owned, unit_bits)
    pattern, _ = spaced_mask(b, bits, stride, bits.like(63))
    drift = (b.constant(64, 32) % stride.resize(32)).resize(64)
    half_field = ones(bits) >> 1
    phase, unit = b.variable(0), b.variable(0)
    lanes = range(unit_bits // 64)
    period = (stride >> b.trailing_zeros(stride)) * len(lanes)
    table_words = period.like(_TABLE_WORDS) // period * period
    table, values = b.scratch(8 * _TABLE_WORDS), b.scratch(8 * _TABLE_WORDS)
    masks = b.scratch(8 * _TABLE_WORDS) if masked else table

    def taken(stream: Pointer, places: Value) -> Value:
        words = stream + (source.value >> 3)
        shift = source.value & 7
        return _deposited(b, words[0] >> shift if sparse else shifted_in(words[0], words[1], shift), places)

    def next_places() -> Value:
        # The element before the first that starts in this word may run on into it.
        places = pattern << phase.value | half_field >> stride - 1 - phase.value
        phase.value = phase.value - drift + (phase.value < drift).select(stride, 0)
        return places

    def take(places: Value) -> tuple[Value, Value]:
        """The mask and the values for one word."""
        found = taken(chosen, places) if masked else places, taken(buffer, places)
        source.value += b.count_ones(places)
        return found

    def write(places_of_words: Sequence[Value]) -> None:
        commit(unit.value, *zip(*map(take, places_of_words), strict=True))
        unit.value += unit_bits

    def deposit_table(word_count: Value) -> None:
        with b.either(stride.eq(bits) & int(masked and not sparse)) as (dense, spaced):
            with dense:
                for words, stream in [(masks, chosen), (values, buffer)]:
                    copy_words(words, stream.address * 8 + source.value, word_count)
                source.value += word_count * 64
            with spaced, b.loop(0, word_count, len(lanes)) as k:
                (word_at(b, unit.value) + k * 8).fetch_ahead(write=True)
                for lane in lanes:
                    mask, values[k + lane] = take(table[k + lane])
                    if masked:
                        masks[k + lane] = mask

    def write_table(word_count: Value) -> None:
        with b.either(owned.has(unit.value, word_count * 64)) as (own, shared):
            with own:
                for byte, size in b.in_steps(word_count * 8, CACHE_LINE, unit_bits // 8):
                    at = word_at(b, unit.value) + byte
                    old, mask, new = (x.load(64, size // 8) for x in (at, masks + byte, values + byte))
                    at.store(old ^ (old ^ new) & mask)
            with shared, b.loop(0, word_count, len(lanes)) as k:
                commit(unit.value + k * 64, *([x[k + lane] for lane in lanes] for x in (masks, values)))
        unit.value += word_count * 64

    def below(bit_count: Value) -> Value:
        return (bit_count > 0).select(ones(bit_count.maximum(1).minimum(64)), 0)

    with walk.rows(start, count) as (first, _, length):
        end = first + (length - 1) * stride + bits
        unit.value = first & -unit_bits
        phase.value = ((first & unit_bits - 1).resize(32) % stride.resize(32)).resize(64)
        with b.repeat_while(lambda: unit.value < end):
            words = (unit.value + 64 * lane for lane in lanes)
            write([next_places() & below(end - word) & ~below(first - word) for word in words])
            with b.when(end - unit.value > table_words * 64 * _LEAST_TABLE_USES):
                with b.loop(0, table_words) as k:
                    table[k] = next_places()
                first_unit, last_unit = unit.value, end - 1 & -unit_bits
                with b.repeat_while(lambda: unit.value < last_unit):
                    word_count = table_words.minimum(last_unit - unit.value >> 6)
                    with b.when(unit.value.eq(first_unit) | word_count.ne(table_words) | walk.uniform.eq(0)):
                        deposit_table(word_count)
                    write_table(word_count)
                phase.value = stride - 1 - (unit.value - first - 1) % stride
            with b.repeat_while(lambda: unit.value < end - unit_bits):
                write([next_places() for _ in lanes])


def write_stepped(
    b: VectorBuilder,
    operand: Pointer,
    buffer: Pointer,
    chosen: Pointer,
    start: Value,
    count: Value,
    step: int,
    bits: int,
) -> None:
    """For one row with a small step and no index, in a call that is alone and has no ``chosen``.

    An element and the gap around it are unpacked as one wider element, changed, and packed again. The walk's usual
    mover takes the end of the row, and all of it if those wider elements cannot start on a byte.
    """
    walk = Walk(operand)
    own, wide = Element("u", bits), Element("u", step * bits)
    group = codec.group_size(wide.bits)
    here = walk.locate(start)
    shift = here.bit & 7
    at_the_end = 2 + 8 * codec.OVERREAD // wide.bits  # So that no read passes the last element.
    done = (shift + bits <= wide.bits).select(count.minimum(here.left_in_row - at_the_end).maximum(0) & -group, 0)
    shifts = b.splat(shift.resize(wide.unpacked.bits), group)
    # Packing stores bytes that it then corrects, and another thread may be reading the gaps. So it goes to a buffer.
    draft = b.scratch(_STEPPED_BATCH * wide.bits // 8 + codec.OVERWRITE)
    with b.loop(0, done, _STEPPED_BATCH) as first:
        length = (done - first).minimum(_STEPPED_BATCH)
        place = b.pointer((here.bit >> 3) + (first >> 3) * wide.bits)
        with b.loop(0, length, group) as k:
            byte = (k >> 3) * wide.bits
            (place + byte).fetch_ahead(group * wide.bits // 8, write=True)
            values = codec.decode(buffer + (first + k >> 3) * bits, own, group, shifts.bits).resize(shifts.bits)
            others = codec.decode(place + byte, wide, group) & ~(shifts.like(own.mask) << shifts)
            codec.encode(codec.Roomy(b, (draft + byte).handle), others | values << shifts, wide.bits, masked=True)
        place.copy_from(draft, (length >> 3) * wide.bits)
    with b.when(done < count):
        b.call_address(walk.mover, operand, buffer + (done >> 3) * bits, chosen, start + done, count - done)


def write_each(
    b: VectorBuilder,
    operand: Pointer,
    buffer: Pointer,
    chosen: Pointer,
    start: Value,
    count: Value,
    indexed: bool,
    width: int,
) -> None:
    """For rows with any stride, or with an index for each element. A ``width`` of 0 serves any."""
    walk = Walk(operand)
    source = b.variable(0)
    bits = b.integer(width or walk.bits)
    commit = _committer(b, _Owned(walk, start, count))
    moved_by = walk.index_reader()
    stride = walk.axis(0).list_stride if indexed else walk.axis(0).stride
    mask = ones(bits)

    def taken(stream: Pointer) -> Value:
        return (stream + (source.value >> 3))[0] >> (source.value & 7)

    def shared(bit: Value, value: Value) -> None:
        shift = bit & 63
        commit(bit & -64, [mask << shift], [value << shift])
        if width != 1:
            with b.when(shift > 64 - bits):
                commit((bit & -64) + 64, [spilled(mask, shift)], [spilled(value, shift)])

    with walk.rows(start, count) as (first_bit, first_index, length):
        cursor = b.variable(first_index if indexed else first_bit)
        last = first_index + (length - 1) * stride
        end = source.value + length * bits
        with b.repeat_while(lambda: source.value.ne(end)):
            ahead = cursor.value + stride * _AHEAD
            b.pointer((first_bit + moved_by(ahead.minimum(last)) if indexed else ahead) >> 3).prefetch()
            bit = first_bit + moved_by(cursor.value) if indexed else cursor.value
            wanted = b.variable(mask.like(1))
            with b.when(chosen.address.ne(0)):
                wanted.value = taken(chosen) & 1
            with b.when(wanted.value.ne(0)):
                if width >= 8:  # An element that is whole bytes shares none of them.
                    with b.either((bit & 7).eq(0)) as (whole, shifted):
                        with whole:
                            b.pointer(bit >> 3).store(taken(buffer).resize(width))
                        with shifted:
                            shared(bit, taken(buffer))
                else:
                    shared(bit, taken(buffer))
            cursor.value, source.value = cursor.value + stride, source.value + bits
