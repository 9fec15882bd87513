"""Vector code for views that pick their elements in a short, repeating pattern.

Slices with a step, reversals, repeats and reorderings within a *cell* of a few elements are all one kind. A
stretch of the storage is unpacked, shuffled by constants and packed again.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.builder import Value
from ...core.element import Element
from ...core.shapes import WORD_BITS
from ..simd import codec
from ..simd.vectors import Pointer, VectorBuilder
from .walks import Walk

_BATCH_BYTES, _ROUND_BYTES, _SEGMENT_BYTES = 4096, 64, 16  # Of unpacked elements.
_FIELD_BITS = 9
_LONGEST_CELL = 32
_LONGEST_DENSE_ROW = 4
_LONGEST_STRIDE = 64  # In elements, within a cell.
# Unpacking more than this many bits for each element that is picked takes longer than loading it by itself.
_MOST_BITS_UNPACKED = 64
# The shortest runs that repay setting up. One with only a step gains less, as other movers are quick for those too.
_LEAST_RUN, _LEAST_STEPPED_BITS = 32, 1024
_MOST_VECTORS = 7  # The code has one part for each vector of a period.


class Pattern(NamedTuple):
    """Up to two short axes make a cell, and a third goes from cell to cell. Strides are in elements."""

    bits: int
    inner_length: int
    inner_stride: int
    outer_length: int
    outer_stride: int
    advance: int
    is_big: int

    @classmethod
    def from_code(cls, code: int) -> Pattern:
        half = 1 << _FIELD_BITS - 1
        return cls(*((code >> _FIELD_BITS * k) % (2 * half) - half for k in range(len(cls._fields))))

    @property
    def offsets(self) -> list[int]:
        inner, outer = range(self.inner_length), range(self.outer_length)
        return [j * self.outer_stride + k * self.inner_stride for j in outer for k in inner]

    @property
    def cell_axes(self) -> int:
        return (self.inner_length > 1) + (self.outer_length > 1)


def pattern_code(walk: Walk, by_rows: Value) -> Value:
    """A walk's `Pattern` as a positive number, or 0 if it has none that pays. ``by_rows`` allows no cells."""
    b = walk.b
    bits = walk.bits
    first = walk.axis(0)
    second = walk.axis(1)
    in_cells = ~by_rows & (walk.ndim > 1) & (first.length <= _LONGEST_CELL)
    short = second.length.minimum(_LONGEST_CELL + 1) * first.length.minimum(_LONGEST_CELL) <= _LONGEST_CELL
    two_axes = in_cells & (walk.ndim > 2) & short
    across = walk.axis(in_cells.resize(64) + two_axes.resize(64))
    lengths = [used.select(axis.length, 1) for used, axis in ((in_cells, first), (two_axes, second))]
    strides = [in_cells.select(first.stride, 0), two_axes.select(second.stride, 0), across.stride]
    sizes = [stride.absolute() for stride in strides]
    period = lengths[0] * lengths[1]
    inner, outer, advance = distances = [size // bits for size in sizes]
    suits = walk.indices.eq(0) & (bits <= 32) & (advance < 1 << _FIELD_BITS - 1)
    for size, distance in zip(sizes, distances, strict=True):
        suits &= size.eq(distance * bits)
    suits &= (inner < _LONGEST_STRIDE) & (outer < _LONGEST_STRIDE)
    suits &= (lengths[0] - 1) * inner + (lengths[1] - 1) * outer < _LONGEST_STRIDE
    lane_bits = (bits <= 8).select(bits.like(8), (bits <= 16).select(bits.like(16), 32))
    suits &= advance * lane_bits <= period * _MOST_BITS_UNPACKED
    suits &= period >> b.trailing_zeros(period) <= _MOST_VECTORS
    not_dense = first.stride.ne(bits)
    suits &= in_cells.select(not_dense | (first.length <= _LONGEST_DENSE_ROW), not_dense & first.stride.ne(0))
    suits &= across.length * period >= _LEAST_RUN
    suits &= in_cells | (first.stride < 0) | (across.length * sizes[2] >= _LEAST_STEPPED_BITS)
    signed = [(stride < 0).select(0 - each, each) for stride, each in zip(strides, distances, strict=True)]
    code = bits.like(0)
    for k, field in enumerate([bits, lengths[0], signed[0], lengths[1], signed[1], signed[2], walk.is_big]):
        code |= field + (1 << _FIELD_BITS - 1) << _FIELD_BITS * k
    return suits.select(code, 0)


def _shuffle_cells(source: Pointer, target: Pointer, pattern: Pattern, cell_count: int, lane_bytes: int) -> None:
    """Pick the elements of some unpacked cells. ``source`` is the lowest element that is picked.

    Each shuffle has one source of `_SEGMENT_BYTES`, which is one instruction on any machine. LLVM takes long over
    larger ones, and for some never finishes.
    """
    b = source.builder
    lanes = _SEGMENT_BYTES // lane_bytes
    picks = [cell * pattern.advance + offset for cell in range(cell_count) for offset in pattern.offsets]
    lowest = min(picks)
    for first in range(0, len(picks), lanes):
        wanted = [pick - lowest for pick in picks[first : first + lanes]]
        result = b.constant(0, 8 * lane_bytes, lanes)
        while (start := min((pick for pick in wanted if pick >= 0), default=None)) is not None:
            here = [pick - start if 0 <= pick < start + lanes else -1 for pick in wanted]
            result |= b.shuffle((source + start * lane_bytes).load(8 * lane_bytes, lanes), here)
            wanted = [pick if pick >= start + lanes else -1 for pick in wanted]
        (target + first * lane_bytes).store(result)


def read_pattern(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value, pattern: Pattern
) -> Value:
    """A mover, as in `reading`. It gives the lowest bit first, whatever the view's order."""
    walk = Walk(operand)
    bits = pattern.bits
    offsets = pattern.offsets
    apart = abs(pattern.advance)
    period = len(offsets)
    span = max(offsets) - min(offsets) + 1
    group = codec.group_size(bits)
    lane_bytes = Element("u", bits).unpacked.bits // 8
    round_lanes = _ROUND_BYTES // lane_bytes if period & period - 1 == 0 else _SEGMENT_BYTES // lane_bytes
    together = round_lanes // math.gcd(round_lanes, period)  # These many cells fill whole segments.
    batch = max(1, _BATCH_BYTES // (max(apart, period) * lane_bytes * together)) * together
    # With a small step, an element and the gap after it are unpacked as one wider element, and nothing is shuffled.
    widening = apart if period == 1 and 0 < pattern.advance * bits <= WORD_BITS else 1
    size = (batch * max(apart, period) + span + 2 * group * widening) * lane_bytes + 2 * codec.OVERREAD
    packed, unpacked, shuffled = (b.scratch(size) for _ in range(3))

    def rearrange(lowest: Value, cells: Value, rounds: Value) -> None:
        """Leave the cells in ``packed``, in order and with no gaps."""
        covered = (cells - 1) * apart + span
        source = walk.on_a_byte(lowest, covered * bits, group * widening * bits, packed)

        def decoded(k: Value, width: int, count: int) -> Value:
            at = source + (k >> 3) * width
            # If the source is read in place, this fetches the next batch. Even AMD's processors gain by that.
            (at + batch * pattern.advance * bits // 8).prefetch(count * width // 8)
            if not pattern.is_big:
                return codec.decode(at, Element("u", width), count)
            return codec.decode(codec.BigStream.at(at, width), Element("u", width), count) >> width - bits

        if widening > 1:
            wide_group = codec.group_size(widening * bits)
            with b.loop(0, cells, wide_group) as k:
                codec.encode(packed + (k >> 3) * bits, decoded(k, widening * bits, wide_group), bits)
            return
        with b.loop(0, covered, group) as k:
            (unpacked + k * lane_bytes).store(decoded(k, bits, group))
        with b.loop(0, rounds) as k:
            origin = unpacked + (rounds - 1 - k if pattern.advance < 0 else k) * (together * apart * lane_bytes)
            _shuffle_cells(origin, shuffled + k * (together * period * lane_bytes), pattern, together, lane_bytes)
        with b.loop(0, rounds * (together * period), group) as k:
            codec.encode(packed + (k >> 3) * bits, (shuffled + k * lane_bytes).load(8 * lane_bytes, group), bits)

    length = walk.axis(pattern.cell_axes).length
    done = b.variable(0)
    row = b.variable(buffer.address)
    bit = b.variable(buffer.address * 8)
    end = b.variable(0)
    left = b.variable(length * period - start % (length * period))
    with b.repeat_while(lambda: done.value < count):
        index = start + done.value
        skipped = index % period
        taken = (count - done.value).minimum(left.value).minimum(batch * period - skipped)
        cells = (skipped + taken + (period - 1)) // period
        lowest = ((cells - 1) * min(pattern.advance, 0) + min(offsets)) * bits + walk.locate(index - skipped).bit
        rounds = (cells + (together - 1)) // together
        rearrange(lowest, cells, rounds)
        if pattern.advance < 0:  # The cells that fill up the last round have come out first.
            skipped += (rounds * together - cells) * period
        end.value = b.call_address(walk.append_bits, bit.value, packed.address * 8 + skipped * bits, taken * bits)
        done.value, left.value, bit.value = done.value + taken, left.value - taken, bit.value + taken * bits
        with b.when(left.value.eq(0)):
            left.value = length * period
            row.value = row.value + pitch
            bit.value = pitch.eq(0).select(bit.value, row.value * 8)
    return end.value
