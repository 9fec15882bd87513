"""The movers that copy a view's elements into a dense buffer. Each is the same code at every width.

``read(walk, buffer, start, count, pitch)`` puts them end to end, or with a ``pitch`` each row that many bytes after
the last. It gives the address after the last word written, which ends with zeros. Words here are 64 bits, and none is
touched outside those that hold the view's elements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...core.builder import Value
from ..simd.vectors import CACHE_LINE, PREFETCH_BYTES, Pointer, VectorBuilder
from .walks import Walk

WINDOW_BITS = 57  # An 8-byte load gives at least this many usable bits, as up to 7 are shifted out.
_LINE_WORDS = CACHE_LINE // 8
_LEAST_COPIED_WORDS = 4  # Fewer are appended one at a time.
_LEAST_LINED_BITS = 128  # A shorter row is quicker to append by words than by lines.
_LONGEST_FETCHED_BITS = 1 << 15  # A longer row is prefetched along itself.


def ones(count: Value) -> Value:
    """A mask of the lowest 1 to 64 bits."""
    return count.like(-1) >> 64 - count


def word_at(b: VectorBuilder, bit: Value) -> Pointer:
    return b.pointer(bit >> 6 << 3)


def spilled(bits: Value, shift: Value) -> Value:
    """What ``bits << shift`` loses. Two shifts, because one by 64 is not defined."""
    return bits >> 1 >> 63 - shift


def shifted_in(low: Value, high: Value, shift: Value) -> Value:
    """The 64 bits of two neighbouring words that start ``shift`` bits into the first."""
    return low >> shift | high << 1 << 63 - shift


def read_bits(b: VectorBuilder, bit: Value, count: Value) -> Value:
    """The 1 to 64 bits from a position."""
    return shifted_in(word_at(b, bit)[0], word_at(b, bit + count - 1)[0], bit & 63) & ones(count)


def spaced_mask(b: VectorBuilder, bits: Value, stride: Value, last_start: Value) -> tuple[Value, Value]:
    """The bits of elements that start at 0, ``stride`` and so on up to ``last_start``, and their number."""
    mask, count = b.variable(0), b.variable(0)
    with b.loop(0, last_start + 1, stride) as shift:
        mask.value = mask.value | ones(bits) << shift
        count.value = count.value + 1
    return mask.value, count.value


def stream_words(b: VectorBuilder, bit: Value) -> Callable[[Value, int], Value]:
    """A function ``load(first word, lanes)``, for the whole words of a stream that starts at any bit."""
    shift = bit & 63
    low = word_at(b, bit)
    # With no shift, the "next" word is the same word, so that nothing past the stream is read.
    high = low + shift.ne(0).resize(64) * 8

    def load(word: Value, lanes: int) -> Value:
        right, left = (b.splat(s, lanes) for s in (shift, (64 - shift) & 63))
        return (low + word * 8).load(64, lanes) >> right | (high + word * 8).load(64, lanes) << left

    return load


def _each_alignment(b: VectorBuilder, bit: Value) -> Iterator[Callable[[Value, int], Value]]:
    """Branch on whether a stream starts on a byte. Each branch gets a function as from `stream_words`."""
    with b.either((bit & 7).eq(0)) as (on_a_byte, within_a_byte):
        with on_a_byte:
            yield lambda word, lanes: b.pointer((bit >> 3) + word * 8).load(64, lanes)
        with within_a_byte:
            yield stream_words(b, bit)


def copy_words(target: Pointer, bit: Value, word_count: Value) -> None:
    """Fill whole words from a stream elsewhere, at any bit. AMD's memcpy is ten times slower at some distances."""
    b = target.builder
    shifted = stream_words(b, bit)
    last = word_count - _LINE_WORDS
    with b.either(word_count >= _LINE_WORDS) as (many, few):
        with many:
            # All but the first and last stores start on a line, where they are quicker.
            before = (target.address >> 3) % _LINE_WORDS
            for load in _each_alignment(b, bit):
                with b.either_way((before + word_count - 1) // _LINE_WORDS + 1, target.address, [bit >> 3]) as line:
                    word = (line * _LINE_WORDS - before).minimum(last).maximum(0)
                    (word_at(b, bit) + word * 8).fetch_ahead()
                    (target + word * 8).fetch_ahead(write=True)
                    (target + word * 8).store(load(word, _LINE_WORDS))
        with few, b.loop(0, word_count) as word:
            (target + word * 8).store(shifted(word, 1))


class Appender:
    """Builds a dense stream in a private buffer, with its unfinished word in a register."""

    def __init__(self, buffer: Pointer, pitch: Value) -> None:
        self.b = b = buffer.builder
        self.pitch = pitch
        self.row = b.variable(buffer.address)
        self.end, self.partial, self.filled = b.variable(buffer.address), b.variable(0), b.variable(0)

    def move_to(self, bit: Value) -> None:
        """Go on from a bit, after what the buffer holds before it."""
        self.end.value = bit >> 6 << 3
        self.filled.value = bit & 63
        self.partial.value = word_at(self.b, bit)[0] & (bit.like(1) << (bit & 63)) - 1

    def append(self, bits: Value, count: Value) -> None:
        partial, filled = self.partial.value | bits << self.filled.value, self.filled.value + count
        self.b.pointer(self.end.value)[0] = partial
        self.end.value += filled >> 6 << 3
        self.partial.value = (filled >= 64).select(spilled(bits, self.filled.value), partial)
        self.filled.value = filled & 63

    def append_stream(self, bit: Value, count: Value) -> None:
        b = self.b
        done = self.b.variable(0)
        with b.repeat_while(lambda: done.value < count):
            left = count - done.value
            long = left >= 64 * _LEAST_COPIED_WORDS
            with b.either(long & self.filled.value.eq(0)) as (words, part):
                with words:
                    copy_words(b.pointer(self.end.value), bit + done.value, left >> 6)
                    self.end.value += left >> 6 << 3
                    done.value += left & -64
                with part:
                    length = long.select(64 - self.filled.value, left.minimum(64))
                    self.append(read_bits(b, bit + done.value, length), length)
                    done.value += length

    def append_lines(self, bit: Value, count: Value, ahead: Value) -> None:
        """As `append_stream`, but it reads a word before, and reads and writes a line after.

        It prefetches what lies so many bytes ``ahead``.
        """
        b = self.b
        target, filled = b.pointer(self.end.value), self.filled.value
        for load in _each_alignment(b, bit - filled):
            with b.loop(0, (filled + count >> 6) + 1, _LINE_WORDS) as word:
                (word_at(b, bit) + word * 8 + ahead).prefetch()
                (target + word * 8).store(load(word, _LINE_WORDS))
            target[0] = self.partial.value | load(bit.like(0), 1) & bit.like(-1) << filled
        self.move_to(target.address * 8 + filled + count)

    def end_row(self) -> None:
        with self.b.when(self.pitch.ne(0)):
            self.finish()
            self.end.value = self.row.value = self.row.value + self.pitch
            self.partial.value = self.filled.value = self.pitch.like(0)

    def finish(self) -> Value:
        self.b.pointer(self.end.value)[0] = self.partial.value
        return self.end.value + 8


def copy_bits(b: VectorBuilder, target: Value, source: Value, count: Value) -> Value:
    """Append bits to a private stream that ends at ``target``. Gives the address after the last word written."""
    writer = Appender(b.pointer(target), count.like(0))
    writer.move_to(target)
    writer.append_stream(source, count)
    return writer.finish()


def each_row(walk: Walk, buffer: Pointer, start: Value, count: Value, pitch: Value, emit: Callable[..., None]) -> Value:
    """A mover's body, in which ``emit(appender, first bit, address of its index, length)`` copies each row."""
    writer = Appender(buffer, pitch)
    with walk.rows(start, count) as (bit, index_address, length):
        emit(writer, bit, index_address, length)
        writer.end_row()
    return writer.finish()


def _windows(walk: Walk) -> Callable[[Value], Value]:
    """A function that loads the bits from a position: at least `WINDOW_BITS`, or all up to the view's end."""
    last_byte = (walk.high - 1 >> 6) * 8

    def load(bit: Value) -> Value:
        byte = (bit >> 3).minimum(last_byte)
        return walk.b.pointer(byte)[0] >> bit - byte * 8

    return load


def _per_word(bits: Value) -> Value:
    return (bits.builder.constant(64, 32) // bits.resize(32)).resize(64)


def read_dense(b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value) -> Value:
    """For rows with no gaps."""
    bits = Walk(operand).bits
    return each_row(Walk(operand), buffer, start, count, pitch, lambda out, bit, _, n: out.append_stream(bit, n * bits))


def read_rows(b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value) -> Value:
    """As `read_dense`, for many rows. While one is copied, the next is fetched."""
    walk = Walk(operand)
    down = walk.axis(1)
    low, high = walk.low + 64, walk.high - 8 * CACHE_LINE - 64
    last_index = walk.indices + (down.length - 1) * down.list_stride
    is_short = walk.axis(0).length * walk.bits <= _LONGEST_FETCHED_BITS

    def emit(out: Appender, bit: Value, index_address: Value, length: Value) -> None:
        bit_count = length * walk.bits
        with b.either((bit_count > _LEAST_LINED_BITS) & (bit >= low) & (bit + bit_count <= high)) as (inner, outer):
            with inner:
                apart = b.variable(down.stride)
                with b.when(index_address < last_index):
                    indices = b.pointer(index_address)
                    apart.value += ((indices + down.list_stride)[0] - indices[0]) * walk.index_stride
                out.append_lines(bit, bit_count, is_short.select(apart.value.ashr(3), PREFETCH_BYTES))
            with outer:
                out.append_stream(bit, bit_count)

    return each_row(walk, buffer, start, count, pitch, emit)


def read_repeated(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value
) -> Value:
    """For rows of one element, broadcast."""
    walk = Walk(operand)
    bits = walk.bits
    load = _windows(walk)
    word_bits = _per_word(bits) * bits
    copies = spaced_mask(b, bits.like(1), bits, word_bits - 1)[0]  # Multiplying by ..0001 0001 copies along a word.

    # In a line that starts with an element, each word starts this far into one.
    drift = (b.constant(64, 32) % bits.resize(32)).resize(64)
    phases, phase = b.scratch(CACHE_LINE), bits.like(0)
    for k in range(_LINE_WORDS):
        phases[k] = phase
        phase = (phase + drift).minimum(phase + drift - bits, signed=False)
    down = phases.load(64, _LINE_WORDS)
    up = b.splat(word_bits - 1, _LINE_WORDS) - down

    def emit(out: Appender, bit: Value, index_address: Value, length: Value) -> None:
        word = (load(bit) & ones(bits)) * copies
        left = b.variable(length * bits)
        long = left.value > _LEAST_COPIED_WORDS * 64
        # A long row goes on by lines once it reaches a byte.
        with b.repeat_while(lambda: (left.value > 0) & ~(long & (out.filled.value & 7).eq(0))):
            wanted = long.select(bits, word_bits.minimum(left.value))
            out.append(word & ones(wanted), wanted)
            left.value -= wanted
        with b.when(left.value > 0):
            first = out.end.value * 8 + out.filled.value
            words = b.splat(word, _LINE_WORDS)
            line = words >> down | words << 1 << up
            out.finish()
            # Eight elements fill ``bits`` bytes. So the bytes repeat at any multiple of that, such as ``word_bits``.
            with b.loop(first >> 3, first + left.value + 7 >> 3, word_bits) as at:
                b.pointer(at).store(line)
            out.move_to(first + left.value)

    return each_row(walk, buffer, start, count, pitch, emit)


def read_windows(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value
) -> Value:
    """For rows with gaps so small that one instruction picks several elements from a window."""
    walk = Walk(operand)
    bits = walk.bits
    stride = walk.axis(0).stride
    load = _windows(walk)
    mask, per_window = spaced_mask(b, bits, stride, WINDOW_BITS - bits)
    picked_bits, advance = per_window * bits, per_window * stride

    def emit(out: Appender, first_bit: Value, index_address: Value, length: Value) -> None:
        bit, left = b.variable(first_bit), b.variable(length * bits)
        with b.repeat_while(lambda: left.value > picked_bits):
            out.append(b.extract_bits(load(bit.value), mask), picked_bits)
            bit.value, left.value = bit.value + advance, left.value - picked_bits
        out.append(b.extract_bits(load(bit.value), mask) & ones(left.value), left.value)

    return each_row(walk, buffer, start, count, pitch, emit)


def read_each(
    b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value, indexed: bool
) -> Value:
    """For rows with any stride, or with an index for each element."""
    walk = Walk(operand)
    bits = walk.bits
    load = _windows(walk)
    moved_by = walk.index_reader()
    per_word = _per_word(bits)
    stride = walk.axis(0).list_stride if indexed else walk.axis(0).stride

    def emit(out: Appender, first_bit: Value, first_index: Value, length: Value) -> None:
        cursor = b.variable(first_index if indexed else first_bit)
        with b.loop(0, length, per_word) as done:
            wanted = per_word.minimum(length - done)
            word = b.variable(0)
            end = cursor.value + wanted * stride
            # Each element enters at the top of the word, which also drops the bits that follow it.
            with b.repeat_while(lambda: cursor.value.ne(end)):
                found = load(first_bit + moved_by(cursor.value) if indexed else cursor.value)
                word.value = word.value >> (bits & 63) | found << 64 - bits
                cursor.value = cursor.value + stride
            out.append(word.value >> 64 - wanted * bits, wanted * bits)

    return each_row(walk, buffer, start, count, pitch, emit)
