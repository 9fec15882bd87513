"""The loops of `reduce_entry`. Each reduces some rows, and combines them with the results so far.

A loop never gets more than a chunk of a row, which is what keeps its narrow accumulators from overflowing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ...core import lanewise
from ...core.builder import Value
from ...core.element import Element
from ...core.expression import Expression
from ...core.operations import OPERATIONS, REDUCTIONS
from ...core.shapes import WORD_BITS
from ..elementwise.inputs import VECTOR_BITS, VECTOR_WORDS, Inputs, lane_bits
from ..simd.vectors import Pointer, VectorBuilder

# Clears the part of a group that lies past the end of its row.
Trim: TypeAlias = Callable[[Value], Value]

VECTOR_BINS = 16  # Up to here, comparing with every value beats incrementing counters.
BYTE_COUNTER_CHUNK = 7680  # 240 groups of 32, so that a lane's count fits a byte.
_COUNTED_BATCH, _COUNTED_TOGETHER = 1024, 8


class Row(NamedTuple):
    """``stream(slot)`` is the address of an array's part of this row, or a scalar."""

    result: Pointer
    stream: Callable[[int], Value]


@dataclass
class Rows:
    """What a loop is given: a ``number`` of rows, and ``count`` elements of each from ``column``."""

    b: VectorBuilder
    results: Pointer
    streams: Pointer
    number: Value
    count: Value
    column: Value

    @contextmanager
    def each(self, result_bytes: int = 8) -> Iterator[Row]:
        with self.b.loop(0, self.number) as k:

            def stream(slot: int) -> Value:
                return self.streams[2 * slot] + k * self.streams[2 * slot + 1]

            yield Row(self.results + k * result_bytes, stream)

    def _visit(self, group: int, trim: Callable[[Value], Trim], emit: Callable[[Value, Trim], None]) -> None:
        whole, left = self.count // group, self.count % group
        with self.b.loop(0, whole) as index:
            emit(index, lambda value: value)
        with self.b.when(left.ne(0)):
            emit(whole, trim(left))

    def groups(self, group: int, emit: Callable[[Value, Trim], None]) -> None:
        """Call ``emit(index, trim)`` for each group of a row. ``trim`` takes one lane an element."""
        b = self.b

        def trim(left: Value) -> Trim:
            inside = b.vector(range(group), 8) < b.splat(left.resize(8), group)
            return lambda value: inside.select(value, 0)

        self._visit(group, trim, emit)

    def words(self, bits: int, emit: Callable[[Value, Trim], None]) -> None:
        """The same for each vector of words. ``trim`` takes those words."""
        b = self.b

        def trim(left: Value) -> Trim:
            ends = b.vector(range(WORD_BITS, VECTOR_BITS + WORD_BITS, WORD_BITS), 32)
            spare = ends - b.splat((left * bits).resize(32), VECTOR_WORDS)
            mask = (spare < WORD_BITS).select(spare.like(-1) >> spare.maximum(0), 0)
            return lambda value: value & mask

        self._visit(VECTOR_BITS // bits, trim, emit)


def reduce_loop(
    b: VectorBuilder,
    results: Pointer,
    streams: Pointer,
    rows: Value,
    count: Value,
    column: Value,
    body: Callable[..., None],
    *specialisation: object,
) -> None:
    body(Rows(b, results, streams, rows, count, column), *specialisation)


def word_bits(root: Expression) -> int | None:
    """The arrays' width, if a loop can reduce whole words: the result is a bool, or as wide and divides a byte."""
    bits = lane_bits(root)
    return bits if bits and (root.element.boolean or (bits == root.element.bits and 8 % bits == 0)) else None


def _ranks(inputs: Inputs, index: Value) -> Value:
    """Each value's distance from its element's least."""
    values = inputs.values(index).value
    return values.resize(8) if inputs.root.element.boolean else values - inputs.root.element.min


def _word_ranks(inputs: Inputs, index: Value, bits: int) -> Value:
    """The ranks in the lanes of whole words. A bool is a flag in the top bit of its lane."""
    return inputs.words(index, bits).value ^ lanewise.repeated(-inputs.root.element.min, bits, WORD_BITS)


class _Total:
    """A sum kept in the lanes of a vector."""

    def __init__(self, b: VectorBuilder, bits: int = 64, lanes: int = 8) -> None:
        self.b = b
        self.lanes = b.variable(b.constant(0, bits, lanes))

    def add(self, value: Value) -> None:
        self.lanes.value += value.resize(self.lanes.value.bits)

    def add_ones(self, words: Value) -> None:
        self.add(self.b.count_ones(self.b.recast(words, 64)))

    def result(self) -> Value:
        value = self.lanes.value
        return self.b.reduce("add", self.b.sum_bytes(value) if value.bits == 8 else value).resize(64)


def total(rows: Rows, root: Expression) -> None:
    """Add up each row, as ranks, so that no lane needs a sign."""
    b = rows.b
    element = root.element
    bits = word_bits(root)
    with rows.each() as row:
        inputs = Inputs(b, root, row.stream)
        if bits or (element.bits <= 8 and not element.boolean):
            sums = _Total(b, 64, 8 if bits else inputs.group // 8)
        else:
            sums = _Total(b, 8, inputs.group) if element.boolean else _Total(b, 32 if element.bits <= 16 else 64, 16)

        def add_words(index: Value, trim: Trim) -> None:
            assert bits
            ranks = trim(_word_ranks(inputs, index, bits))
            if element.boolean or bits == 1:
                sums.add_ones(ranks)
            else:
                sums.add(b.sum_bytes(lanewise.add_neighbours(ranks, bits, 8)))

        def add_group(index: Value, trim: Trim) -> None:
            ranks = trim(_ranks(inputs, index))
            if ranks.bits == 8:
                sums.add(ranks if element.boolean else b.sum_bytes(ranks))
            else:
                for part in b.cut(ranks, 16):
                    sums.add(part)

        if bits:
            rows.words(bits, add_words)
        else:
            rows.groups(inputs.group, add_group)
        row.result[0] += sums.result() + rows.count * element.min


def _extreme_on_words(rows: Rows, inputs: Inputs, greatest: bool) -> Value:
    """Find the value farthest from one end of the range. Trimmed lanes are at that end, so they never win."""
    b = rows.b
    element = inputs.root.element
    bits = word_bits(inputs.root)
    assert bits
    two_values = element.boolean or bits == 1
    best = b.variable(b.constant(0, 8, VECTOR_BITS // 8))

    def scan(index: Value, trim: Trim) -> None:
        ranks = _word_ranks(inputs, index, bits)
        if not greatest:
            ranks = lanewise.negate_flags(Element("u", bits), ranks) if element.boolean else ~ranks
        if two_values:
            best.value |= b.recast(trim(ranks), 8)
            return
        # Comparing bytes compares their highest lanes first. So each lane is shifted to the top of its byte in
        # turn, and the greatest byte of all has the greatest lane at its top.
        for shift in range(0, 8, bits):
            best.value = best.value.maximum(b.recast(trim(ranks) << shift, 8), signed=False)

    rows.words(bits, scan)
    top = b.reduce("umax", best.value).resize(64)
    distance = top.ne(0).resize(64) if two_values else top >> 8 - bits
    return distance + element.min if greatest else element.max - distance


def _combined(rows: Rows, inputs: Inputs, name: str) -> Value:
    """A row's result for any of `REDUCTIONS` that stays in the range of its values."""
    b = rows.b
    element = inputs.root.element
    on_words = word_bits(inputs.root)
    if on_words and name in ("minimum", "maximum"):
        return _extreme_on_words(rows, inputs, name == "maximum")
    identity = REDUCTIONS[name].identity(element)
    operation = OPERATIONS[name].on_values
    if on_words and not element.boolean:  # No bit affects another, so words are combined whole, and then in halves.
        identities = -(identity != 0)
        words = b.variable(b.constant(identities, WORD_BITS, VECTOR_WORDS))

        def add_words(index: Value, trim: Trim) -> None:
            more = trim(inputs.words(index, on_words).value ^ identities) ^ identities
            words.value = operation(False, words.value, more)

        rows.words(on_words, add_words)
        word = b.reduce(name.removeprefix("bitwise_"), words.value)
        for shift in (16, 8, 4, 2, 1):
            word = operation(False, word, word >> shift) if shift >= on_words else word
        return ((word.resize(64) & element.mask) ^ -element.min) + element.min
    lanes = b.variable(b.constant(identity, element.unpacked.bits, inputs.group))

    def add(index: Value, trim: Trim) -> None:
        values = inputs.values(index).value.resize(element.unpacked.bits)
        lanes.value = operation(element.signed, lanes.value, trim(values ^ identity) ^ identity)

    rows.groups(inputs.group, add)
    how = "us"[element.signed] + name[:3] if name in ("minimum", "maximum") else name.removeprefix("bitwise_")
    return b.reduce(how, lanes.value).resize(64, signed=element.signed)


def combine(rows: Rows, root: Expression, name: str) -> None:
    with rows.each() as row:
        more = _combined(rows, Inputs(rows.b, root, row.stream), name)
        row.result[0] = OPERATIONS[name].on_values(True, row.result[0], more)


def position_bits(element: Element) -> int:
    """How many bits a positive 64-bit key has to spare for a position, below a value's rank."""
    return 63 - (element.max - element.min).bit_length()


def first_position(rows: Rows, root: Expression, name: str) -> None:
    """Find where each row first has its extreme value. The row is searched only if that beats the result so far.

    A result is a key, of which the greatest wins: the value's rank above the complement of its position.
    """
    b = rows.b
    element = root.element
    spare = position_bits(root.element)
    with rows.each() as row:
        inputs = Inputs(b, root, row.stream)
        value = _combined(rows, inputs, name)
        rank = value - element.min if name == "maximum" else element.max - value
        key = (rank << spare) + ((1 << spare) - 1) - rows.column
        with b.when(key > row.result[0]):
            index, matches = b.variable(0), b.variable(0)
            wanted = b.splat(value.resize(element.unpacked.bits), inputs.group)
            with b.repeat_while(lambda: matches.value.eq(0) & (index.value * inputs.group < rows.count)):
                found = inputs.values(index.value).value.resize(element.unpacked.bits).eq(wanted)
                index.value = index.value + 1
                matches.value = b.recast(found, inputs.group).resize(64)
            position = (index.value - 1) * inputs.group + b.trailing_zeros(matches.value)
            # If another thread has changed the element meanwhile, this still gives a position in the row.
            row.result[0] = key - position.minimum(rows.count - 1)


def has_bit_planes(root: Expression) -> bool:
    """Whether values can be counted on whole words, as they have one or two bits."""
    return word_bits(root) in ((1,) if root.element.boolean else (1, 2))


def histogram(rows: Rows, root: Expression) -> None:
    """Count how many elements of each row have each rank."""
    bins = root.element.max - root.element.min + 1
    with rows.each(8 * bins) as row:
        inputs = Inputs(rows.b, root, row.stream)
        if bins > VECTOR_BINS:
            _increment_counters(rows, row, inputs)
            return
        counts = (_count_bit_planes if has_bit_planes(root) else _count_matches)(rows, inputs)
        for rank, count in enumerate(counts, 1):
            row.result[rank] += count
        row.result[0] += rows.count - sum(counts[1:], counts[0])


def _count_bit_planes(rows: Rows, inputs: Inputs) -> list[Value]:
    """How many 1- or 2-bit elements have each rank above 0."""
    element = inputs.root.element
    bits = 1 if element.boolean else element.bits
    low_bits = lanewise.repeated(1, 2, WORD_BITS)
    totals = [_Total(rows.b) for _ in range(element.max - element.min)]

    def count(index: Value, trim: Trim) -> None:
        ranks = trim(_word_ranks(inputs, index, bits))
        low, high = ranks & low_bits, ranks >> 1 & low_bits
        planes = [ranks] if bits == 1 else [low & ~high, high & ~low, low & high]
        for found, plane in zip(totals, planes, strict=True):
            found.add_ones(plane)

    rows.words(bits, count)
    return [found.result() for found in totals]


def _count_matches(rows: Rows, inputs: Inputs) -> list[Value]:
    """How many elements have each rank above 0, by comparing with every one."""
    element = inputs.root.element
    inputs.group = 32  # Fifteen counters of 64 lanes would not stay in registers.
    totals = [_Total(rows.b, 8, inputs.group) for _ in range(element.max - element.min)]

    def count(index: Value, trim: Trim) -> None:
        ranks = trim(_ranks(inputs, index))
        for rank, found in enumerate(totals, 1):
            found.add(ranks.eq(rank))

    rows.groups(inputs.group, count)
    return [found.result() for found in totals]


def _increment_counters(rows: Rows, row: Row, inputs: Inputs) -> None:
    """Ranks are unpacked a batch ahead. If each came straight from a vector, its counter's address would be known so
    late that some processors would wait for every increment to end before starting the next.
    """
    b, group = rows.b, inputs.group
    ranks = b.scratch(2 * _COUNTED_BATCH)
    filled = b.variable(0)

    def increment() -> None:
        with b.loop(0, filled.value, _COUNTED_TOGETHER) as first:
            for rank in [(ranks + (first + k) * 2).load(16) for k in range(_COUNTED_TOGETHER)]:
                row.result[rank.resize(64)] += 1
        filled.value = b.integer(0)

    def unpack(index: Value, trim: Trim) -> None:
        with b.when(filled.value.eq(_COUNTED_BATCH)):
            increment()
        (ranks + filled.value * 2).store(trim(_ranks(inputs, index)).resize(16))
        filled.value += group

    rows.groups(group, unpack)
    increment()
    row.result[0] -= (0 - rows.count) % group  # Trimmed lanes were counted as rank 0.
