"""Movers, as in `reading`, for long lists of indices."""

from __future__ import annotations

from ...core.builder import Value
from ...core.element import Element
from ..simd import codec
from ..simd.vectors import Pointer, VectorBuilder
from .reading import Appender, each_row, ones, read_bits, spilled, stream_words
from .walks import Walk

_LONGEST_MARKED_BITS = 1 << 21  # The marks for a row stay in the second-level cache.
MARK_BYTES = _LONGEST_MARKED_BITS // 8 + 24
LONGEST_UNPACKED_BITS = 1 << 20  # An unpacked row this long stays in the second-level cache.
_GATHERED = 512  # The elements that are packed at a time.
_MOST_MARKED_BITS_PER_INDEX = 16  # Passing over this many takes as long as gathering one element.
_LEAST_MARKED_ROWS = 4  # Marking takes about as long as reading two rows by their indices.


def mark_kept(walk: Walk, size: Value, marks: Pointer) -> Value:
    """Mark the bits that the indices select, if they rise and are the same for several rows. Gives whether it did."""
    b = walk.b
    bits = walk.bits
    count = walk.axis(0).length
    indices = walk.b.pointer(walk.indices)
    row_bits = walk.index_limit * bits
    suits = b.variable(count * _LEAST_MARKED_ROWS <= size)
    suits.value &= (row_bits <= _LONGEST_MARKED_BITS) & (row_bits <= count * _MOST_MARKED_BITS_PER_INDEX)
    with b.loop(1, walk.ndim) as axis:
        suits.value &= walk.axis(axis).list_stride.eq(0)
    with b.when(suits.value):
        last = b.variable(-1)
        k = b.variable(0)
        with b.loop(0, (row_bits >> 6) + 2) as word:
            marks[word] = 0
        with b.repeat_while(lambda: suits.value & (k.value < count)):
            index = indices[k.value]
            suits.value = (index > last.value) & (index < walk.index_limit)
            bit = index * bits
            with b.when(suits.value):
                marks[bit >> 6] |= ones(bits) << (bit & 63)
                marks[(bit >> 6) + 1] |= spilled(ones(bits), bit & 63)
            last.value = index
            k.value = k.value + 1
        walk.kept = marks.address
    return suits.value


def read_kept(b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value) -> Value:
    """For rows with no gaps that `mark_kept` has marked. One instruction picks all the marked bits of a word."""
    walk = Walk(operand)
    bits = walk.bits
    marks = walk.kept * 8
    moved_by = walk.index_reader()
    row_bits = walk.index_limit * bits

    def emit(out: Appender, row: Value, first_index: Value, length: Value) -> None:
        bit, left = b.variable(moved_by(first_index)), b.variable(length * bits)
        marks_at, bits_at = (stream_words(b, first + bit.value) for first in (marks, row))
        word, word_count = b.variable(0), (row_bits - bit.value).ashr(6)
        with b.repeat_while(lambda: (left.value >= 64) & (word.value < word_count)):
            mask = marks_at(word.value, 1)
            out.append(b.extract_bits(bits_at(word.value, 1), mask), b.count_ones(mask))
            left.value -= b.count_ones(mask)
            word.value += 1
        bit.value += word.value * 64
        with b.repeat_while(lambda: (left.value > 0) & (bit.value < row_bits)):
            wanted = (row_bits - bit.value).minimum(64)
            mask = read_bits(b, marks + bit.value, wanted)
            picked = b.extract_bits(read_bits(b, row + bit.value, wanted), mask)
            found = b.count_ones(mask)
            with b.either(found > left.value) as (too_many, enough):
                with too_many:
                    out.append(picked & ones(left.value), left.value)
                with enough:
                    out.append(picked, found)
            bit.value, left.value = bit.value + 64, left.value - found

    return each_row(walk, buffer, start, count, pitch, emit)


def read_unpacking(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value, bits: int
) -> Value:
    """For indices that are many beside the length of their axis, which has no gaps and is unpacked first."""
    walk = Walk(operand)
    element = Element("u", bits)
    group = codec.group_size(bits)
    lane_bytes = element.unpacked.bits // 8
    limit = walk.index_limit
    row = b.scratch((limit + group) * lane_bytes)
    unpacked_from = b.variable(-1)
    gathered, packed = (b.scratch(_GATHERED * lane_bytes + 2 * codec.OVERREAD) for _ in range(2))
    index_at = walk.index_reader(stride=1)
    held, left = b.variable(0), b.variable(count)  # Short rows are gathered end to end, and packed together.

    def emit(out: Appender, first_bit: Value, first_index: Value, length: Value) -> None:
        with b.loop(0, first_bit.eq(unpacked_from.value).select(limit.like(0), limit), _GATHERED) as done:
            wanted = (limit - done).minimum(_GATHERED)
            source = walk.on_a_byte(first_bit + done * bits, wanted * bits, group * bits, packed)
            with b.loop(0, wanted, group) as k:
                (row + (done + k) * lane_bytes).store(codec.decode(source + (k >> 3) * bits, element, group))
        unpacked_from.value = first_bit
        taken = b.variable(0)
        with b.repeat_while(lambda: taken.value < length):
            wanted = (length - taken.value).minimum(held.value.like(_GATHERED) - held.value)
            indices, values = first_index + taken.value * 8, gathered + held.value * lane_bytes
            for start, together in b.in_steps(wanted, 4):
                for k in (start + more for more in range(together)):
                    place = row + index_at(indices + k * 8) * lane_bytes
                    (values + k * lane_bytes).store(place.load(8 * lane_bytes))
            taken.value, held.value, left.value = taken.value + wanted, held.value + wanted, left.value - wanted
            with b.when(held.value.eq(_GATHERED) | left.value.eq(0) | pitch.ne(0)):
                with b.loop(0, held.value, group) as k:
                    lanes = (gathered + k * lane_bytes).load(8 * lane_bytes, group)
                    codec.encode(packed + (k >> 3) * bits, lanes, bits)
                out.append_stream(packed.address * 8, held.value * bits)
                held.value = b.integer(0)

    return each_row(walk, buffer, start, count, pitch, emit)
