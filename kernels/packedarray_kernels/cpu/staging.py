"""Moves the elements of any view to and from a dense buffer.

This is the only CPU code that deals with strides, indices, odd offsets and partial words, and it is the same code at
every width. Its words are 64 bits. It touches none outside those that hold the view's elements.
"""

from __future__ import annotations

from ..core.builder import Value
from .vectors import PREFETCH_BYTES, Pointer, VectorBuilder
from .walks import Walk

_WINDOW_BITS = 57  # What is left of eight bytes, when the first may start at its last bit.
_COPY_LANES = 4
_INDICES_AHEAD = 32  # How far ahead to fetch indexed elements: enough to keep the memory system's queues full.


def _ones(count: Value) -> Value:
    """From 1 to 64."""
    return count.like(-1) >> 64 - count


def _word_at(b: VectorBuilder, bit: Value) -> Pointer:
    return b.pointer(bit >> 6 << 3)


def _spilled(bits: Value, shift: Value) -> Value:
    """What ``bits << shift`` loses. Two shifts, because one by 64 is not defined."""
    return bits >> 1 >> 63 - shift


def _read_bits(b: VectorBuilder, bit: Value, count: Value) -> Value:
    """From 1 to 64 bits."""
    low, high, shift = _word_at(b, bit)[0], _word_at(b, bit + count - 1)[0], bit & 63
    return (low >> shift | high << 1 << 63 - shift) & _ones(count)


def _copy_words(target: Pointer, bit: Value, word_count: Value) -> None:
    """Fill whole words from a stream at any bit."""
    b, shift = target.builder, bit & 63
    low = _word_at(b, bit)
    # With no shift, the "next" word is the same word, so that nothing past the stream is read.
    high = low + shift.ne(0).resize(64) * 8

    def copy(word: Value, lanes: int) -> None:
        right, left = (b.splat(s, lanes) for s in (shift, (64 - shift) & 63))
        at = word * 8
        (target + at).store((low + at).load(64, lanes) >> right | (high + at).load(64, lanes) << left)

    with b.either(word_count >= _COPY_LANES) as (many, few):
        with many, b.loop(0, word_count, _COPY_LANES) as word:
            (low + word * 8 + PREFETCH_BYTES).prefetch()
            copy(word.minimum(word_count - _COPY_LANES), _COPY_LANES)
        with few, b.loop(0, word_count) as word:
            copy(word, 1)


def _neighbours(walk: Walk, window_bits: int) -> tuple[Value, Value]:
    """How many elements of a row one instruction can pick from a window of bits, and the mask that picks them."""
    b, bits, stride = walk.b, walk.bits, walk.axis(0).stride
    count, mask = b.variable(1), b.variable(_ones(bits))
    if b.moves_bits:
        spaced = (stride > bits) & walk.axis(0).index_step.eq(0)
        with b.loop(stride, spaced.select(window_bits + 1 - bits, stride), stride) as shift:
            count.value, mask.value = count.value + 1, mask.value | _ones(bits) << shift
    return count.value, mask.value


def _fetch_ahead(walk: Walk, bit: Value, index_address: Value, left: Value) -> None:
    ahead = index_address + (left - 1).minimum(_INDICES_AHEAD) * walk.axis(0).index_step
    walk.b.pointer(bit + walk.moved_by(ahead) >> 3).prefetch()


class _Appender:
    """Builds a dense stream in a private buffer, with its unfinished word in a register."""

    def __init__(self, buffer: Pointer, pitch: Value) -> None:
        self.b = b = buffer.builder
        self.pitch, self.row = pitch, b.variable(buffer.address)
        self.end, self.partial, self.filled = b.variable(buffer.address), b.variable(0), b.variable(0)

    def append(self, bits: Value, count: Value) -> None:
        partial, filled = self.partial.value | bits << self.filled.value, self.filled.value + count
        self.b.pointer(self.end.value)[0] = partial
        self.end.value += filled >> 6 << 3
        self.partial.value = (filled >= 64).select(_spilled(bits, self.filled.value), partial)
        self.filled.value = filled & 63

    def append_stream(self, bit: Value, count: Value) -> None:
        b, done = self.b, self.b.variable(0)
        with b.repeat_while(lambda: done.value < count):
            left = count - done.value
            long = left >= 64 * _COPY_LANES
            with b.either(long & self.filled.value.eq(0)) as (words, part):
                with words:
                    _copy_words(b.pointer(self.end.value), bit + done.value, left >> 6)
                    self.end.value += left >> 6 << 3
                    done.value += left & -64
                with part:
                    length = long.select(64 - self.filled.value, left.minimum(64))
                    self.append(_read_bits(b, bit + done.value, length), length)
                    done.value += length

    def end_row(self) -> None:
        with self.b.when(self.pitch.ne(0)):
            self.finish()
            self.end.value = self.row.value = self.row.value + self.pitch
            self.partial.value = self.filled.value = self.pitch.like(0)

    def finish(self) -> Value:
        self.b.pointer(self.end.value)[0] = self.partial.value
        return self.end.value + 8


def read(b: VectorBuilder, operand: Pointer, buffer: Pointer, start: Value, count: Value, pitch: Value) -> Value:
    """Copy elements into ``buffer``: end to end, or with a ``pitch`` each row that many bytes after the last.

    Gives the address after the last word written, which ends with zeros.
    """
    walk, writer = Walk(operand), _Appender(buffer, pitch)
    with b.either(walk.has_dense_rows) as (dense, spaced):
        with dense, walk.rows(start, count) as (bit, _, length):
            writer.append_stream(bit, length * walk.bits)
            writer.end_row()
        with spaced:
            _read_spaced(walk, writer, start, count)
    return writer.finish()


def _read_spaced(walk: Walk, writer: _Appender, start: Value, count: Value) -> None:
    """Collect a word's worth of elements at a time, from windows that each hold one or more."""
    b, bits, stride, index_step = walk.b, walk.bits, walk.axis(0).stride, walk.axis(0).index_step
    per_window, mask = _neighbours(walk, _WINDOW_BITS)
    window_step, picked_bits = per_window * stride, per_window * bits
    per_word = (b.constant(64, 32) // picked_bits.resize(32)).resize(64) * per_window
    # A broadcast element is read once. Multiplying by ...0001 0001 copies it along the word.
    repeated, copies = stride.eq(0) & index_step.eq(0), b.variable(1)
    with b.when(repeated):
        copies.value = _ones(per_word * bits) // mask
    last_byte = (walk.high - 1 >> 6) * 8

    def picked(bit: Value) -> Value:
        byte = (bit >> 3).minimum(last_byte)
        return b.extract_bits(b.pointer(byte)[0] >> bit - byte * 8, mask)

    with walk.rows(start, count) as (first_bit, first_index, length):
        with b.loop(0, length, per_word) as done:
            wanted_bits, word = per_word.minimum(length - done) * bits, b.variable(0)
            bit, index = b.variable(first_bit + done * stride), b.variable(first_index + done * index_step)
            with b.either(index_step.eq(0)) as (stepped, indexed):
                with stepped, b.loop(0, repeated.select(bits, wanted_bits), picked_bits) as shift:
                    word.value |= picked(bit.value) << shift
                    bit.value += window_step
                with indexed, b.loop(0, wanted_bits, bits) as shift:
                    _fetch_ahead(
                        walk, bit.value, index.value, length - done - (per_word - 1).minimum(length - done - 1)
                    )
                    word.value |= picked(bit.value + walk.moved_by(index.value)) << shift
                    index.value += index_step
            writer.append(word.value * copies.value & _ones(wanted_bits), wanted_bits)
        writer.end_row()


class _Merger:
    """Writes to shared storage: a word that it replaces whole plainly, and any other in one compare-and-swap."""

    def __init__(self, b: VectorBuilder) -> None:
        self.b = b
        self.index, self.mask, self.bits = (b.variable(0) for _ in range(3))

    def put(self, bit: Value, mask: Value, bits: Value) -> None:
        """Replace the bits under ``mask``, moved to ``bit``. ``bits`` are zero outside it."""
        shift = bit & 63
        self._add(bit >> 6, mask << shift, bits << shift)
        with self.b.when(_spilled(mask, shift).ne(0)):
            self._add((bit >> 6) + 1, _spilled(mask, shift), _spilled(bits, shift))

    def _add(self, index: Value, mask: Value, bits: Value) -> None:
        with self.b.when(index.ne(self.index.value)):
            self.flush()
        self.index.value, self.mask.value = index, self.mask.value | mask
        self.bits.value = self.bits.value & ~mask | bits

    def flush(self) -> None:
        b, mask, bits = self.b, self.mask.value, self.bits.value
        word = b.pointer(self.index.value * 8)
        with b.when(mask.ne(0)), b.either(mask.eq(-1)) as (owned, shared):
            with owned:
                word[0] = bits
            with shared:
                word.words(64).update(mask.like(0), lambda old: old & ~mask | bits)
        self.mask.value = self.bits.value = mask.like(0)


def write(b: VectorBuilder, operand: Pointer, buffer: Pointer, chosen: Pointer, start: Value, count: Value) -> None:
    """Copy elements out of ``buffer``. If ``chosen`` is not null, only the bits that are 1 there."""
    walk, writer = Walk(operand), _Merger(b)
    source, masked = b.variable(buffer.address * 8), chosen.address.ne(0)
    bits, stride, index_step = walk.bits, walk.axis(0).stride, walk.axis(0).index_step

    def take(bit_count: Value) -> tuple[Value, Value]:
        """The mask and the values of the next bits."""
        mask = b.variable(_ones(bit_count))
        with b.when(masked):
            mask.value = _read_bits(b, source.value + (chosen.address - buffer.address) * 8, bit_count)
        values = _read_bits(b, source.value, bit_count) & mask.value
        source.value += bit_count
        return mask.value, values

    with b.either(walk.has_dense_rows) as (dense, spaced):
        with dense, walk.rows(start, count) as (first_bit, _, length):
            bit, end = b.variable(first_bit), first_bit + length * bits
            with b.repeat_while(lambda: bit.value < end):
                left = end - bit.value
                with b.either((bit.value & 63).eq(0) & (left >= 64) & ~masked) as (words, part):
                    with words:
                        writer.flush()
                        _copy_words(_word_at(b, bit.value), source.value, left >> 6)
                        bit.value, source.value = bit.value + (left & -64), source.value + (left & -64)
                    with part:
                        bit_count = left.minimum(64 - (bit.value & 63))
                        writer.put(bit.value, *take(bit_count))
                        bit.value += bit_count
        with spaced:
            per_window, places = _neighbours(walk, 64)
            with walk.rows(start, count) as (first_bit, first_index, length), b.loop(0, length, per_window) as done:
                bit, index_address = b.variable(first_bit + done * stride), first_index + done * index_step
                with b.when(index_step.ne(0)):
                    _fetch_ahead(walk, bit.value, index_address, length - done)
                    bit.value += walk.moved_by(index_address)
                taken = take(per_window.minimum(length - done) * bits)
                writer.put(bit.value, *(b.deposit_bits(part, places) for part in taken))
    writer.flush()
