"""The steps of `fold_driver` that sum, count and compare. Each adds to the results that are there.

A step never gets more than a chunk of a row, which is what keeps its narrow accumulators from overflowing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..core import lanewise
from ..core.builder import Value
from ..core.element import Element
from ..core.view import WORD_BITS
from . import codec
from .vectors import PREFETCH_BYTES, Pointer, VectorBuilder

# Clears the part of a group that lies past the end of its row.
Trim: TypeAlias = Callable[[Value], Value]

VECTOR_BINS = 16  # Up to here, comparing with every value beats incrementing counters.
BYTE_COUNTER_CHUNK = 7680  # 240 groups of 32, so that a lane's count fits a byte.


class Row(NamedTuple):
    number: Value
    result: Pointer
    first: Pointer
    second: Pointer


@dataclass
class Rows:
    b: VectorBuilder
    results: Pointer
    first: Pointer
    first_pitch: Value
    second: Pointer
    second_pitch: Value
    rows: Value
    count: Value
    row: Value
    column: Value
    state: Pointer

    @contextmanager
    def each(self, result_bytes: int = 8) -> Iterator[Row]:
        with self.b.loop(0, self.rows) as k:
            first, second = self.first + k * self.first_pitch, self.second + k * self.second_pitch
            yield Row(self.row + k, self.results + k * result_bytes, first, second)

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
        """The same for each 16 words. ``trim`` takes those words."""
        b = self.b

        def trim(left: Value) -> Trim:
            spare = b.vector(range(32, 544, 32), 32) - b.splat((left * bits).resize(32), 16)
            mask = (spare < 32).select(spare.like(-1) >> spare.maximum(0), 0)
            return lambda value: value & mask

        self._visit(512 // bits, trim, emit)


def fold_step(
    b: VectorBuilder,
    results: Pointer,
    first: Pointer,
    first_pitch: Value,
    second: Pointer,
    second_pitch: Value,
    rows: Value,
    count: Value,
    row: Value,
    column: Value,
    state: Pointer,
    body: Callable[..., None],
    *specialisation: object,
) -> None:
    body(
        Rows(b, results, first, first_pitch, second, second_pitch, rows, count, row, column, state),
        *specialisation,
    )


def fetch(stream: Pointer, index: Value, size: int) -> Pointer:
    """The address of a group of ``size`` bytes."""
    (stream + index * size + PREFETCH_BYTES).prefetch(size)
    return stream + index * size


def _words(stream: Pointer, index: Value) -> Value:
    return fetch(stream, index, 64).load(32, 16)


def _ranks(stream: Pointer, index: Value, element: Element, group: int) -> Value:
    """Each value's distance from the element's least."""
    raw = codec.decode(fetch(stream, index, element.bits * group // 8), Element("u", element.bits), group)
    return raw.ne(0).resize(8) if element.boolean else raw ^ -element.min


def _word_ranks(stream: Pointer, index: Value, element: Element) -> Value:
    return _words(stream, index) ^ lanewise.repeated(-element.min, element.bits, WORD_BITS)


class _Total:
    """A sum kept in the lanes of a vector."""

    def __init__(self, b: VectorBuilder, bits: int = 64, lanes: int = 8) -> None:
        self.b, self.lanes = b, b.variable(b.constant(0, bits, lanes))

    def add(self, value: Value) -> None:
        self.lanes.value += value.resize(self.lanes.value.bits)

    def add_ones(self, words: Value) -> None:
        self.add(self.b.count_ones(self.b.recast(words, 64)))

    def result(self) -> Value:
        value = self.lanes.value
        return self.b.reduce("add", self.b.sum_bytes(value) if value.bits == 8 else value).resize(64)


def total(r: Rows, element: Element) -> None:
    b, bits, group = r.b, element.bits, codec.group_size(element)
    with r.each() as row:
        sums = _Total(b) if bits <= 8 else _Total(b, 32 if bits <= 16 else 64, 16)

        def add_words(index: Value, trim: Trim) -> None:
            ranks = trim(_word_ranks(row.first, index, element))
            if bits == 1:
                sums.add_ones(ranks)
            else:
                sums.add(b.sum_bytes(lanewise.add_neighbours(ranks, bits, 8)))

        def add_group(index: Value, trim: Trim) -> None:
            ranks = trim(_ranks(row.first, index, element, group))
            for part in [b.sum_bytes(ranks)] if bits <= 8 else b.cut(ranks, 16):
                sums.add(part)

        if 8 % bits == 0:
            r.words(bits, add_words)
        else:
            r.groups(group, add_group)
        row.result[0] += sums.result() + r.count * element.min


def differences(r: Rows, element: Element, from_zero: bool) -> None:
    """Count the elements that differ from those of the second source, or from zero."""
    b, bits, group = r.b, element.bits, codec.group_size(element)
    with r.each() as row:
        found = _Total(b) if WORD_BITS % bits == 0 else _Total(b, 8, group)
        streams = [row.first] if from_zero else [row.first, row.second]

        def count_words(index: Value, trim: Trim) -> None:
            words = [_words(stream, index) for stream in streams]
            if element.boolean:
                words = [lanewise.nonzero_flags(element, word) for word in words]
            found.add_ones(trim(lanewise.nonzero_flags(element, words[0] ^ (0 if from_zero else words[1]))))

        def count_group(index: Value, trim: Trim) -> None:
            values = [_ranks(stream, index, element, group) for stream in streams]
            found.add(trim(values[0].ne(0 if from_zero else values[1]).resize(8)))

        if WORD_BITS % bits == 0:
            r.words(bits, count_words)
        else:
            r.groups(group, count_group)
        row.result[0] += found.result()


def extreme(r: Rows, element: Element, greatest: bool) -> None:
    """Find the value farthest from one end of the range. Trimmed lanes are at that end, so they never win."""
    b, bits, group = r.b, element.bits, codec.group_size(element)
    on_words = 8 % bits == 0 and (bits == 1 or not element.boolean)
    with r.each() as row:
        best = b.variable(b.constant(0, element.unpacked.bits, group))

        def scan_words(index: Value, trim: Trim) -> None:
            ranks = _word_ranks(row.first, index, element)
            distances = trim(ranks if greatest else ~ranks)
            if bits == 1:
                best.value |= b.recast(distances, 8)
                return
            # The greatest byte has the greatest top lane, whatever lies below, so lanes take turns on top.
            for shift in range(0, 8, bits):
                best.value = best.value.maximum(b.recast(distances << shift, 8), signed=False)

        def scan_group(index: Value, trim: Trim) -> None:
            ranks = _ranks(row.first, index, element, group)
            distances = trim(ranks if greatest else ranks ^ element.max - element.min)
            best.value = best.value.maximum(distances, signed=False)

        if on_words:
            r.words(bits, scan_words)
        else:
            r.groups(group, scan_group)
        distance = b.reduce("umax", best.value).resize(64)
        if on_words:
            distance = distance.ne(0).resize(64) if bits == 1 else distance >> 8 - bits
        known = row.result[0]
        row.result[0] = known.maximum(distance + element.min) if greatest else known.minimum(element.max - distance)


def has_bit_planes(element: Element) -> bool:
    return element.bits <= (1 if element.boolean else 2)


def histogram(r: Rows, element: Element) -> None:
    bins = element.max - element.min + 1
    with r.each(8 * bins) as row:
        if bins > VECTOR_BINS:
            _increment_counters(r, row, element)
            return
        counts = (_count_bit_planes if has_bit_planes(element) else _count_matches)(r, row, element)
        for rank, count in enumerate(counts, 1):
            row.result[rank] += count
        row.result[0] += r.count - sum(counts[1:], counts[0])


def _count_bit_planes(r: Rows, row: Row, element: Element) -> list[Value]:
    """How many 1- or 2-bit elements have each rank above 0."""
    totals = [_Total(r.b) for _ in range(element.mask)]

    def count(index: Value, trim: Trim) -> None:
        ranks = trim(_word_ranks(row.first, index, element))
        low, high = ranks & 0x55555555, ranks >> 1 & 0x55555555
        planes = [ranks] if element.bits == 1 else [low & ~high, high & ~low, low & high]
        for found, plane in zip(totals, planes, strict=True):
            found.add_ones(plane)

    r.words(element.bits, count)
    return [found.result() for found in totals]


def _count_matches(r: Rows, row: Row, element: Element) -> list[Value]:
    totals = [_Total(r.b, 8, 32) for _ in range(element.max - element.min)]

    def count(index: Value, trim: Trim) -> None:
        ranks = trim(_ranks(row.first, index, element, 32))
        for rank, found in enumerate(totals, 1):
            found.add(ranks.eq(rank))

    r.groups(32, count)
    return [found.result() for found in totals]


def _increment_counters(r: Rows, row: Row, element: Element) -> None:
    ranks = r.b.stack(2 * 64)

    def count(index: Value, trim: Trim) -> None:
        ranks.store(trim(_ranks(row.first, index, element, 64)).resize(16))
        for k in range(64):
            row.result[(ranks + 2 * k).load(16).resize(64)] += 1

    r.groups(64, count)
    row.result[0] -= (0 - r.count) % 64  # The trimmed lanes.
