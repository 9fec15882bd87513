"""The steps of `map_driver`: conversions and elementwise operations.

A source that is a constant has no stream. Its value is in ``state``, at the source's own index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from .. import formulas
from ..core import lanewise
from ..core.builder import Value
from ..core.element import Element
from . import codec
from .drivers import CHUNK_BYTES
from .vectors import CACHE_LINE, PREFETCH_BYTES, Pointer, VectorBuilder

# For each source, its element and whether it is a constant.
Sources: TypeAlias = tuple[tuple[Element, bool], ...]
Reader: TypeAlias = Callable[[Value], Value]

VERDICT = 0  # The slot of ``state`` that a range check sets.
LENGTH = 1  # The slot that tells an index check the length of the array.
WIDTH = 3  # The slot that tells a bitwise operation the width of an element.


def map_step(
    b: VectorBuilder,
    target: Pointer,
    first: Pointer,
    second: Pointer,
    third: Pointer,
    count: Value,
    state: Pointer,
    streaming: Value,
    body: Callable[..., None],
    *specialisation: object,
) -> None:
    body(_Streams(b, target, [first, second, third], count, state, streaming), *specialisation)


class _Streams:
    def __init__(
        self,
        b: VectorBuilder,
        target: Pointer,
        sources: list[Pointer],
        count: Value,
        state: Pointer,
        streaming: Value,
    ) -> None:
        self.b, self.target, self.sources = b, target, sources
        self.count, self.state, self.streaming = count, state, streaming

    def next_source(self, bits: int, group: int) -> Callable[[Value], Pointer]:
        """Gives the address of each group in the next stream, and fetches ahead of it."""
        stream, size = self.sources.pop(0), bits * group // 8

        def at(index: Value) -> Pointer:
            (stream + index * size + PREFETCH_BYTES).prefetch(size)
            return stream + index * size

        return at

    def reader(self, slot: int, element: Element, constant: bool, group: int, *, big: bool = False) -> Reader:
        """Gives the unpacked values of each group."""
        if constant:
            value = self.b.splat(self.state[slot].resize(element.unpacked.bits), group)
            return lambda index: value
        at = self.next_source(element.bits, group)
        if element.boolean and element.bits > 1:
            return lambda index: codec.decode(at(index), element, group, big=big).ne(0).resize(8)
        return lambda index: codec.decode(at(index), element, group, big=big)

    def fail_if(self, condition: Value) -> None:
        with self.b.when(condition):
            self.state[VERDICT] = self.b.constant(1, 64)

    def groups(self, group: int) -> Value:
        return (self.count + (group - 1)) // group

    def fill(self, groups: Value, size: int, whole: bool, emit: Callable[[Value, Pointer, bool], None]) -> None:
        """Call ``emit(index, address, streaming)`` for each group of ``size`` bytes in the target.

        It can stream only if it stores ``whole`` vectors.
        """
        b = self.b
        with b.either(self.streaming.ne(0)) as (streamed, cached):
            with streamed:
                if whole:
                    with b.loop(0, groups) as index:
                        emit(index, self.target + index * size, True)
                else:
                    self._stream_through_stack(groups, size, emit)
            with cached, b.loop(0, groups) as index:
                at = self.target + index * size
                (at + PREFETCH_BYTES).prefetch(size, write=True)
                emit(index, at, False)

    def _stream_through_stack(self, groups: Value, size: int, emit: Callable[[Value, Pointer, bool], None]) -> None:
        """Each line is copied out well after it was written: a load of stores still in flight would stall."""
        b, lines = self.b, self.b.stack(CHUNK_BYTES)
        copied = b.variable(0)

        def copy_up_to(end: Value) -> None:
            with b.repeat_while(lambda: copied.value < end):
                (self.target + copied.value).store((lines + copied.value).load(8, CACHE_LINE), streaming=True)
                copied.value += CACHE_LINE

        with b.loop(0, groups) as index:
            emit(index, lines + index * size, False)
            copy_up_to(index * size - 8 * CACHE_LINE)
        copy_up_to(groups * size)

    def fill_with_values(self, element: Element, group: int, values: Reader, *, big: bool = False) -> None:
        def emit(index: Value, at: Pointer, streaming: bool) -> None:
            codec.encode(at, values(index), element.bits, big=big, streaming=streaming)

        whole = codec.stores_whole_vectors(element.bits, group) and not big
        self.fill(self.groups(group), element.bits * group // 8, whole, emit)

    def fill_with_words(self, bits: Value | int, words: Reader) -> None:
        vectors = (self.count * bits + 511) // 512
        self.fill(vectors, 64, True, lambda index, at, streaming: at.store(words(index), streaming=streaming))

    def word_reader(self, slot: int, constant: bool) -> Reader:
        if constant:
            pattern = self.b.splat(self.state[slot].resize(32), 16)
            return lambda index: pattern
        at = self.next_source(1, 512)
        return lambda index: at(index).load(32, 16)


def _as_element(b: VectorBuilder, values: Value, source: Element, target: Element) -> Value:
    if target.boolean:
        return values.ne(0).resize(target.bits if target.bits == 1 else 8)
    if target.kind == "f":
        return b.to_floats(values.resize(32 if source.bits < 32 else 64, signed=source.signed), target.bits)
    return values.resize(target.unpacked.bits, signed=source.signed)


def convert(s: _Streams, source: Element, target: Element, overflow: str) -> None:
    group = codec.group_size(source, target)
    read = s.reader(0, source, False, group)
    excess = s.b.variable(s.b.constant(0, source.unpacked.bits, group))

    def converted(index: Value) -> Value:
        values = read(index)
        if overflow == "raise":
            excess.value |= formulas.excess(values, source, target)
        elif overflow == "saturate":
            values = formulas.saturate(values, source, target)
        return _as_element(s.b, values, source, target)

    s.fill_with_values(target, group, converted)
    if overflow == "raise":
        s.fail_if(s.b.reduce("or", excess.value).ne(0))


def check_range(s: _Streams, source: Element, target: Element) -> None:
    group = codec.group_size(source)
    read = s.reader(0, source, False, group)
    excess = s.b.variable(s.b.constant(0, source.unpacked.bits, group))
    with s.b.loop(0, s.groups(group)) as index:
        excess.value |= formulas.excess(read(index), source, target)
    s.fail_if(s.b.reduce("or", excess.value).ne(0))


def check_indices(s: _Streams, index: Element) -> None:
    """Check that every index is in an array of ``state[LENGTH]`` elements."""
    read, length = s.reader(0, index, False, 32), s.b.splat(s.state[LENGTH], 4)
    signs = s.b.variable(length.like(0))
    with s.b.loop(0, s.groups(32)) as group:
        for part in s.b.cut(read(group), 4):
            at = part.resize(64, signed=index.signed)
            # For an index in range, neither distance from the ends is negative.
            signs.value |= (length - 1 - at) | (at + length if index.signed else at)
    s.fail_if(s.b.reduce("or", signs.value) < 0)


def formula(s: _Streams, name: str, sources: Sources, target: Element) -> None:
    """Any operation at any widths: unpack into registers, compute, and pack."""
    elements = [element for element, _ in sources]
    common = formulas.common_element(*elements)
    lane = max(common.unpacked.bits, 8 if target.boolean else target.unpacked.bits)
    group = codec.group_size(common, target)
    readers = [s.reader(slot, *source, group) for slot, source in enumerate(sources)]

    def computed(index: Value) -> Value:
        values = [read(index).resize(lane, signed=e.signed) for read, e in zip(readers, elements, strict=True)]
        result = formulas.FORMULAS[name](common.signed, *values)
        return _as_element(s.b, result, common if result.bits > 1 else Element("u", 1), target)

    s.fill_with_values(target, group, computed)


def whole_words(s: _Streams, name: str, constants: tuple[bool, ...], element: Element) -> None:
    """An operation on all the lanes of each word at once."""
    readers = [s.word_reader(slot, constant) for slot, constant in enumerate(constants)]
    operation = (lanewise.BITWISE | lanewise.LOGICAL | lanewise.ARITHMETIC)[name]
    bits = s.state[WIDTH] if name in lanewise.BITWISE else element.bits
    s.fill_with_words(bits, lambda index: operation(element, *(read(index) for read in readers)))


def change_bit_order(s: _Streams, bits: int, to_big: bool) -> None:
    if 8 % bits == 0:
        words = s.word_reader(0, False)
        s.fill_with_words(bits, lambda index: codec.reverse_fields(s.b, words(index), bits))
        return
    element = Element("u", bits)
    group = codec.group_size(element)
    s.fill_with_values(element, group, s.reader(0, element, False, group, big=not to_big), big=to_big)


def look_up(s: _Streams, bits: int, per_entry: int, entry_bytes: int) -> None:
    """Copy an entry of the table at ``state`` for each ``per_entry`` elements."""
    b, key = s.b, Element("u", bits * per_entry)
    at = s.next_source(key.bits, 32)
    with b.loop(0, s.groups(32 * per_entry)) as index:
        keys = b.stack(32 * 4)
        keys.store(codec.decode(at(index), key, 32).resize(32))
        out = s.target + index * (32 * entry_bytes)
        (out + PREFETCH_BYTES).prefetch(32 * entry_bytes, write=True)
        for k in range(32):
            entry = s.state + (keys + 4 * k).load(32).resize(64) * entry_bytes
            (out + k * entry_bytes).store(entry.load(8, entry_bytes))


def find_nonzero(s: _Streams, element: Element) -> None:
    """Append the flat indices of non-zero elements. ``state`` is the next index, the cursor and its limit."""
    b = s.b
    read = s.reader(0, element, False, 64)
    first, cursor, limit = s.state[0], b.variable(s.state[1]), s.state[2]
    with b.loop(0, s.groups(64)) as index:
        flags = b.variable(b.recast(read(index).ne(0), 64))
        # The limit holds even if another thread sets more elements after they were counted.
        end = (cursor.value + b.count_ones(flags.value) * 8).minimum(limit)

        def emit(at: Value) -> None:
            b.pointer(at).store(first + index * 64 + b.trailing_zeros(flags.value))
            flags.value &= flags.value - 1

        # Writing a few entries whether or not they exist spares sparse data a mispredicted branch.
        eager = (cursor.value + 24 <= limit).select(limit.like(24), 0)
        with b.when(eager.ne(0)):
            for ahead in range(0, 24, 8):
                emit(cursor.value + ahead)
        with b.loop(cursor.value + eager, end, 8) as at:
            emit(at)
        cursor.value = end
    s.state[0], s.state[1] = first + s.count, cursor.value
