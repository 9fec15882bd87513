"""The movers for views with the highest bit first. Of the others, only patterns and tiles are given one.

They keep the contracts of `reading` and `writing`. The work has two parts: `copy_runs` moves bits between the view and
a dense stream in the view's own order, and `reorder_loop` converts that. So any loop can be given such a view. Only for
a loop that was compiled for this order is the second part left out.
"""

from __future__ import annotations

from ...core.builder import Value
from ...core.element import Element
from ...core.emulation import write_bits
from ...emit.llvm import Variable, swap_bytes
from ..simd import codec
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder, round_up
from .reading import ones, spaced_mask, word_at
from .walks import Walk

_LONGEST_GROUP = 8 * CACHE_LINE  # In elements. `reorder_loop` works on whole groups.
_VECTOR_WORDS = 4
_VECTOR_BITS = 64 * _VECTOR_WORDS


def reorder_loop(b: VectorBuilder, target: Pointer, source: Pointer, count: Value, to_big: bool, bits: int) -> None:
    """Copy a dense stream into the other order. The target may be the source."""
    if to_big:
        target = codec.BigStream.at(target, bits)
    else:
        source = codec.BigStream.at(source, bits)
    on_words = bits.bit_count() == 1
    group = 8 * CACHE_LINE // bits if on_words else codec.group_size(bits)
    size = bits * group // 8
    with b.loop(0, (count + (group - 1)) // group * size, size) as at:
        (source + at).fetch_ahead(size)
        if on_words:
            (target + at).store((source + at).load(8, CACHE_LINE))
        else:
            codec.encode(target + at, codec.decode(source + at, Element("u", bits), group), bits)


def _read_run(b: VectorBuilder, bit: Value, count: Value) -> Value:
    """The 1 to 64 bits from a position, as a number."""
    first, last = (swap_bytes(word_at(b, at)[0]) for at in (bit, bit + count - 1))
    shift = bit & 63
    return (first << shift | last >> 1 >> 63 - shift) >> 64 - count


def _copy_vectors(b: VectorBuilder, target: Value, source: Value, count: Value) -> None:
    """Copy a multiple of `_VECTOR_BITS`, from any position to the start of a word."""
    shift = source & 63
    first = word_at(b, source)
    second = first + shift.ne(0).resize(64) * 8  # With no shift it is the same word, so nothing is read past the end.
    left, right = (b.splat(distance, _VECTOR_WORDS) for distance in (shift, (64 - shift) & 63))
    with b.loop(0, count >> 3, _VECTOR_BITS // 8) as at:
        (first + at).fetch_ahead()
        high, low = (swap_bytes((words + at).load(64, _VECTOR_WORDS)) for words in (first, second))
        (word_at(b, target) + at).store(swap_bytes(high << left | low >> right))


def copy_bits(b: VectorBuilder, target: Value, source: Value, count: Value) -> None:
    """As `reading.copy_bits`, for a target that starts on a word."""
    with b.loop(0, count, 64) as done:
        length = (count - done).minimum(64)
        word_at(b, target + done)[0] = swap_bytes(_read_run(b, source + done, length) << 64 - length)


def _append(b: VectorBuilder, partial: Variable, bit: Value, count: Value, bits: Value) -> None:
    """Add a number of ``count`` bits to a private stream that ends at ``bit``, and whose last word is ``partial``."""
    shift = bit & 63
    top = bits << 64 - count
    word = partial.value | top >> shift
    rest = top << 1 << 63 - shift
    # If the bits end in the first word, the second store replaces the first.
    word_at(b, bit + count - 1)[0] = swap_bytes(rest)
    word_at(b, bit)[0] = swap_bytes(word)
    partial.value = (shift + count >= 64).select(rest, word)


class _SharedWords:
    """Collects runs of bits, and stores each word when they leave it: by a compare-and-swap, unless they fill it."""

    def __init__(self, b: VectorBuilder) -> None:
        self.b = b
        self.word, self.mask, self.bits = (b.variable(0) for _ in range(3))

    def put(self, bit: Value, count: Value, mask: Value, bits: Value) -> None:
        """Store a number of ``count`` bits where the mask has ones."""
        shift = bit & 63
        mask, bits = mask << 64 - count, (bits & mask) << 64 - count
        self._add(bit & -64, mask >> shift, bits >> shift)
        with self.b.when(shift + count > 64):
            self._add((bit & -64) + 64, mask << 64 - shift, bits << 64 - shift)

    def _add(self, word: Value, mask: Value, bits: Value) -> None:
        with self.b.when(word.ne(self.word.value)):
            self.flush()
        self.word.value = word
        self.mask.value |= mask
        self.bits.value = self.bits.value & ~mask | bits

    def flush(self) -> None:
        b = self.b
        at = word_at(b, self.word.value)
        mask, bits = swap_bytes(self.mask.value), swap_bytes(self.bits.value)
        with b.when(mask.ne(0)), b.either(mask.ne(-1)) as (partly, wholly):
            with partly:
                write_bits(at.words(64), mask.like(0), mask, bits, "cas")
            with wholly:
                at[0] = bits
        self.mask.value = self.bits.value = mask.like(0)


def copy_runs(
    b: VectorBuilder,
    operand: Pointer,
    stream: Pointer,
    chosen: Pointer,
    start: Value,
    count: Value,
    writes: bool,
    dense: bool,
) -> None:
    """Copy elements from a view to a dense stream in its order, or if it ``writes``, the ``chosen`` ones back.

    A *run* is as many elements of a row as lie within 64 bits. A ``dense`` row is taken as a row of single bits.
    """
    walk = Walk(operand)
    along = walk.axis(0)
    indexed = along.list_stride.ne(0) & int(not dense)
    bits, stride = (b.integer(1), b.integer(1)) if dense else (walk.bits, along.stride)
    places, per_run = b.variable(-1 if dense else ones(bits)), b.variable(64 if dense else 1)
    if b.moves_bits and not dense:
        with b.when((stride > bits) & ~indexed):
            places.value, per_run.value = spaced_mask(b, bits, stride, 64 - bits)
    moved_by = walk.index_reader()
    masked = chosen.address.ne(0) & int(writes)
    words, partial = _SharedWords(b), b.variable(0)
    done = b.variable(0)  # In bits of the stream.

    def copy_run(bit: Value, length: Value) -> None:
        taken, span = length * bits, (length - 1) * stride + bits
        mask = b.variable(places.value & ones(span))  # The places are the same from either end of a run.
        at = stream.address * 8 + done.value
        if not writes:
            _append(b, partial, at, taken, b.extract_bits(_read_run(b, bit, span), mask.value))
            return
        values = b.deposit_bits(_read_run(b, at, taken), mask.value)
        with b.when(masked):
            mask.value = b.deposit_bits(_read_run(b, chosen.address * 8 + done.value, taken), mask.value)
        words.put(bit, span, mask.value, values)

    with walk.rows(start, count) as (first_bit, first_index, row_length):
        k = b.variable(0)
        end = row_length * walk.bits if dense else row_length
        with b.repeat_while(lambda: k.value < end):
            bit = b.variable(first_bit + k.value * stride)
            with b.when(indexed):
                bit.value += moved_by(first_index + k.value * along.list_stride)
            ends = bit.value, stream.address * 8 + done.value
            target, source = ends if writes else ends[::-1]
            left = end - k.value
            is_long = (left >= _VECTOR_BITS) & ~masked & int(dense)  # One run then reaches a word, and vectors follow.
            length = b.variable(is_long.select(64 - (target & 63), per_run.value.minimum(left)))
            with b.either(is_long & (target & 63).eq(0)) as (vectors, run):
                with vectors:
                    words.flush()
                    length.value = left & -_VECTOR_BITS
                    _copy_vectors(b, target, source, length.value)
                with run:
                    copy_run(bit.value, length.value)
            k.value += length.value
            done.value += length.value * bits
    words.flush()


def read_big(b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value) -> Value:
    """A reader for any layout. What is dense and starts on a byte is reordered straight from the view."""
    walk = Walk(operand)
    reorders = walk.reorder.ne(0)
    dense = walk.axis(0).stride.eq(walk.bits) & walk.indices.eq(0)
    done, row, last_bit = b.variable(0), b.variable(buffer.address), b.variable(0)
    with b.repeat_while(lambda: done.value < count):
        here = walk.locate(start + done.value)
        length = pitch.eq(0).select(count, here.left_in_row.minimum(count - done.value))
        reach = here.bit + round_up(length, _LONGEST_GROUP) * walk.bits + 8 * codec.OVERREAD
        in_place = dense & (here.left_in_row >= length) & (here.bit & 7).eq(0) & (reach <= walk.readable_end)
        with b.when(~(reorders & in_place)):
            b.call_address(walk.copy_runs, operand, row.value, 0, start + done.value, length)
        with b.when(reorders):
            b.call_address(walk.reorder, row.value, in_place.select(here.bit >> 3, row.value), length)
        last_bit.value = row.value * 8 + length * walk.bits - 1
        done.value += length
        row.value += pitch
    last = word_at(b, last_bit.value)
    with b.when(reorders):
        last[0] &= ones((last_bit.value & 63) + 1)
    return last.address + 8


def write_big(b: VectorBuilder, operand: Pointer, buffer: Pointer, chosen: Pointer, start: Value, count: Value) -> None:
    """A writer for any layout. It reorders ``buffer`` and ``chosen`` into streams of its own."""
    walk = Walk(operand)
    with b.when(walk.reorder.eq(0)):
        b.ir.ret(b.call_address(walk.copy_runs, operand, buffer, chosen, start, count).handle)
    masked = chosen.address.ne(0)
    size = round_up(count, _LONGEST_GROUP) * walk.bits >> 3
    stream = b.scratch(masked.select(size * 2, size))
    b.call_address(walk.reorder, stream, buffer, count)
    with b.when(masked):
        b.call_address(walk.reorder, stream + size, chosen, count)
    b.call_address(walk.copy_runs, operand, stream, masked.select(stream.address + size, 0), start, count)
