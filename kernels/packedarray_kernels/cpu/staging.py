"""Moves the elements of any view to and from a dense buffer that starts on a word.

This is the only CPU code that deals with strides, odd offsets and partial words, and it is the same code at
every width. It touches no word outside those that hold the view's elements.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import emulation
from ..core.builder import Value
from ..core.view import Shape, merge_axes
from .vectors import PREFETCH_BYTES, Pointer, VectorBuilder

_HEADER = 4
COPY, CLEAR, SET, STREAM = range(4)  # Ways to write. STREAM is a copy that may bypass the caches.


@functools.lru_cache(maxsize=1024)
def describe(bits: int, shape: Shape, strides: Shape, outer_axes: int = 0) -> NDArray[np.int64]:
    """A layout as kernels read it: *runs* of adjacent elements, and the axes along which runs repeat.

    The slots are bits, elements in a run, the end of the highest element, the number of axes, then each axis's
    length and stride, innermost first. No run crosses the first ``outer_axes`` axes.
    """
    inner = list(zip(*merge_axes(shape[outer_axes:], strides[outer_axes:]), strict=True))
    outer = list(zip(*merge_axes(shape[:outer_axes], strides[:outer_axes]), strict=True))
    run = inner.pop()[0] if inner and inner[-1][1] == bits else 1
    axes = (outer + inner)[::-1] or [(1, 0)]
    end = run * bits + sum((length - 1) * max(stride, 0) for length, stride in axes)
    return np.array([bits, run, end, len(axes), *(number for axis in axes for number in axis)], np.int64)


def copies(mode: Value) -> Value:
    return mode.eq(COPY) | mode.eq(STREAM)


class Position(NamedTuple):
    """Where an element is, and what follows it."""

    bit: Value
    left_in_run: Value
    runs_left_on_axis: Value


class Operand:
    """A view at run time. If ``table`` is not null, it lists the offsets of further copies of the layout."""

    def __init__(self, data: Pointer, layout: Pointer, offset: Value, table: Pointer | None = None) -> None:
        self.b = data.builder
        misalignment = data.address & 3
        self.words, self.offset = data + (0 - misalignment), offset + misalignment * 8
        self.layout, self.table = layout, table
        self.bits, self.run, self.stride = layout[0], layout[1], layout[_HEADER + 1]
        self.end = self.offset + layout[2]

    def locate(self, index: Value) -> Position:
        """The element at a flat index."""
        b, layout = self.b, self.layout
        run_index, within = index // self.run, index % self.run
        rest, bit = b.variable(run_index), b.variable(self.offset + within * self.bits)
        with b.loop(_HEADER, layout[3] * 2 + _HEADER, 2) as slot:
            length = layout[slot]
            bit.value += rest.value % length * layout[slot + 1]
            rest.value //= length
        if self.table is not None:
            with b.when(self.table.address.ne(0)):
                bit.value += self.table[rest.value]
        return Position(bit.value, self.run - within, layout[_HEADER] - run_index % layout[_HEADER])

    def _next_runs(self, index: Value, left: Value) -> tuple[Value, Value, Value]:
        """Equal stretches of adjacent elements from ``index``: their first bit, their length and how many."""
        here = self.locate(index)
        length = here.left_in_run.minimum(left)
        runs = length.eq(self.run).select(here.runs_left_on_axis.minimum(left // length), 1)
        return here.bit, length, runs

    def read(self, buffer: Pointer, start: Value, count: Value) -> Value:
        """Copy elements into ``buffer``. Gives the number of words written, the last padded with zeros."""
        b = self.b
        writer, done = _Appender(buffer), b.variable(0)
        with b.repeat_while(lambda: done.value < count):
            first, length, runs = self._next_runs(start + done.value, count - done.value)
            span = length * self.bits
            # Any 32 equal runs fill ``span`` words exactly, so a broadcast soon repeats its own output.
            periods = (self.stride.eq(0) & (runs > 64)).select((runs - 64) // 32, 0)
            with b.either(span <= 32) as (short, long):
                with short:
                    with b.loop(0, runs - periods * 32) as k:
                        writer.append(_read_bits(self.words, first + k * self.stride, span), span)
                    writer.repeat(span, periods)
                with long, b.loop(0, runs) as k:
                    writer.append_many(self.words, first + k * self.stride, span)
            done.value += runs * length
        return writer.finish()

    def write(self, buffer: Pointer, start: Value, count: Value, mode: Value) -> None:
        """Copy elements out of ``buffer``, or with ``CLEAR`` or ``SET`` do that to the bits that are 1 there."""
        b = self.b
        writer, done = _Merger(self.words, mode), b.variable(0)
        with b.repeat_while(lambda: done.value < count):
            first, length, runs = self._next_runs(start + done.value, count - done.value)
            span = length * self.bits
            with b.loop(0, runs) as k:
                writer.copy(first + k * self.stride, buffer, done.value * self.bits + k * span, span)
            done.value += runs * length
        writer.flush()


def _read_bits(words: Pointer, bit: Value, count: Value) -> Value:
    """From 1 to 32 bits, at the bottom of 64."""
    low, high = (words.words().load(at >> 5).resize(64) for at in (bit, bit + count - 1))
    return (high << 32 | low) >> (bit & 31) & (count.like(1) << count) - 1


def _copy_words(target: Pointer, words: Pointer, bit: Value, word_count: Value) -> None:
    """Fill whole words from a stream at any bit."""
    b = target.builder
    shift = (bit & 31).resize(32)
    low = words + (bit >> 5) * 4
    # With no shift, the "next" word is the same word, so that nothing past the stream is read.
    high = low + shift.ne(0).resize(64) * 4

    def copy(word: Value, lanes: int) -> None:
        right, left = (b.splat(s, lanes) if lanes > 1 else s for s in (shift, (32 - shift) & 31))
        at = word * 4
        (target + at).store((low + at).load(32, lanes) >> right | (high + at).load(32, lanes) << left)

    with b.either(word_count >= 8) as (many, few):
        with many, b.loop(0, word_count, 8) as word:
            (low + word * 4 + PREFETCH_BYTES).prefetch()
            copy(word.minimum(word_count - 8), 8)
        with few, b.loop(0, word_count) as word:
            copy(word, 1)


class _Appender:
    """Builds a dense stream in a private buffer, with its unfinished word in a register."""

    def __init__(self, buffer: Pointer) -> None:
        self.b, self.buffer = buffer.builder, buffer
        self.word_count, self.partial, self.filled = (self.b.variable(0) for _ in range(3))

    def _end(self) -> Pointer:
        return self.buffer + self.word_count.value * 4

    def append(self, bits: Value, count: Value) -> None:
        partial, filled = self.partial.value | bits << self.filled.value, self.filled.value + count
        self._end().store(partial.resize(32))
        self.word_count.value += filled >> 5
        self.partial.value, self.filled.value = partial >> (filled & 32), filled & 31

    def append_many(self, words: Pointer, bit: Value, count: Value) -> None:
        """More than 32 bits."""
        head = 32 - self.filled.value
        self.append(_read_bits(words, bit, head), head)
        whole, tail = (count - head) >> 5, (count - head) & 31
        _copy_words(self._end(), words, bit + head, whole)
        self.word_count.value += whole
        with self.b.when(tail.ne(0)):
            self.append(_read_bits(words, bit + count - tail, tail), tail)

    def repeat(self, period: Value, times: Value) -> None:
        """Append the last ``period`` words again and again."""
        end = self._end().words()
        with self.b.loop(0, period * times) as k:
            end.store(k, end.load(k - period))
        self.word_count.value += period * times

    def finish(self) -> Value:
        self._end().store(self.partial.value.resize(32))
        return self.word_count.value + 1


class _Merger:
    """Writes to shared storage: whole words plainly, and parts of a word in one atomic clear and set."""

    def __init__(self, words: Pointer, mode: Value) -> None:
        self.b: VectorBuilder = words.builder
        self.words, self.mode, self.copying = words, mode, copies(mode)
        self.index, self.mask, self.bits = (self.b.variable(0) for _ in range(3))

    def copy(self, bit: Value, source: Pointer, source_bit: Value, count: Value) -> None:
        b = self.b
        done = b.variable(0)
        with b.repeat_while(lambda: done.value < count):
            at, left, source_at = bit + done.value, count - done.value, source_bit + done.value
            index, shift = at >> 5, at & 31
            whole = shift.eq(0) & (left >= 32) & self.copying
            with b.when(index.ne(self.index.value) | whole):
                self.flush()
            with b.either(whole) as (words, part):
                with words:
                    _copy_words(self.words + index * 4, source, source_at, left >> 5)
                    done.value += left & -32
                with part:
                    length = left.minimum(32 - shift)
                    mask = (length.like(1) << length) - 1 << shift
                    self.bits.value = self.bits.value & ~mask | _read_bits(source, source_at, length) << shift
                    self.index.value, self.mask.value = index, self.mask.value | mask
                    done.value += length

    def flush(self) -> None:
        b, memory = self.b, self.words.words()
        mask, bits = self.mask.value.resize(32), self.bits.value.resize(32)
        index = self.index.value
        with b.when(self.copying & mask.ne(0)), b.either(mask.eq(-1)) as (owned, shared):
            with owned:
                memory.store(index, bits)
            with shared:
                emulation.write_bits(memory, index, mask, bits)
        with b.when(~self.copying & bits.ne(0)), b.either(self.mode.eq(SET)) as (setting, clearing):
            with setting:
                memory.atomic("or", index, bits)
            with clearing:
                memory.atomic("and", index, ~bits)
        self.mask.value = self.bits.value = b.constant(0, 64)
