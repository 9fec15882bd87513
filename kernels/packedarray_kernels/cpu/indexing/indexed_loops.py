"""Loops that reach single elements through the emulation. `indexed_entries.py` checks a call, and picks one."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ...core import emulation
from ...core.builder import Value
from ...core.element import INDEX, Element
from ...core.programs import Atomic, Scatter
from ...core.shapes import StoreMode
from ...emit.access import Access
from ...emit.changes import Change, is_outside
from ...emit.llvm import LlvmMemory
from ..simd.records import IntegerField, Record
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder

# How many indices ahead to prefetch: enough to keep the memory system's queues full.
_AHEAD = 64
_SCAN_BYTES = 2 * CACHE_LINE  # Two lines at a time hide the latency of a minimum and a maximum.
_LOCK_COUNT = 64
_BATCH = 2048  # The indices from which an owner picks its own at a time.
_OWNED_AHEAD = 32
DRAFT_BYTES = 16  # For each 64-bit word: a copy of it, and a mask of the bits that were written.
_SAFE_IN_A_TALLY = Element("i", 62)  # A sum that starts and ends in this range has not wrapped round 64 bits.

# Two words cannot be swapped at once, so an atomic on an element that lies in two holds one of these meanwhile.
LOCKS = np.zeros(_LOCK_COUNT * CACHE_LINE, np.uint8)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: LOCKS.fill(0))


class Kinds(NamedTuple):
    """What a loop is compiled for: the elements, and the types of the two lists. A ``flat`` view has one axis."""

    access: Access
    indices: Element
    value: Element
    flat: bool


class ListJob(Record):
    """A view and two lists. ``axes`` has lengths and strides in turn, innermost first. The lists' strides are bytes.

    ``private`` is memory for tallies or drafts. A piece is ``piece_length`` indices, or for `owned_loop` that many
    64-bit words, counted from the address ``first_word``. A program with a check sets ``overflowed``, and if it is
    run again with a ``sign`` of -1 it is its own inverse.
    """

    words = IntegerField()
    offset = IntegerField()
    size = IntegerField()
    axis_count = IntegerField()
    axes = IntegerField()
    indices = IntegerField()
    index_stride = IntegerField()
    values = IntegerField()
    value_stride = IntegerField()
    locks = IntegerField()
    private = IntegerField()
    piece_length = IntegerField()
    count = IntegerField()
    first_word = IntegerField()
    end_word = IntegerField()
    sign = IntegerField()
    overflowed = IntegerField()


class _LazyWords(LlvmMemory):
    """Words that skip a compare-and-swap that would change nothing, as is usual for a minimum or a full counter."""

    def update(self, index: Value, change: Callable[[Value], Value]) -> Value:
        b = self.builder
        address = self.address(index)
        seen = b.variable(b.wrap(self._first_guess(address)))
        again = b.variable(b.constant(1, 1))
        with b.repeat_while(lambda: again.value):
            new = change(seen.value)
            again.value = new.ne(seen.value)
            with b.when(again.value):
                outcome = b.ir.cmpxchg(address, seen.value.handle, new.handle, self.ordering, "monotonic")
                seen.value, swapped = (b.wrap(b.ir.extract_value(outcome, k)) for k in (0, 1))
                again.value = ~swapped
        return seen.value


class _AlternateWords(LlvmMemory):
    """Every second word, so that a draft's copy and its mask can share a cache line."""

    def address(self, index: Value) -> Any:
        return super().address(index * 2)


class _Items:
    """A `ListJob` in registers."""

    def __init__(self, job: ListJob, kinds: Kinds) -> None:
        self.b = b = job.b
        _, self.index, self.value, self.flat = kinds
        self.words, self.locks, self.axes = b.pointer(job.words), b.pointer(job.locks), b.pointer(job.axes)
        self.offset = job.offset
        self.size = job.size
        self.axis_count = job.axis_count
        self.stride = self.axes[1]
        self._indices, self._values = b.pointer(job.indices), b.pointer(job.values)
        self._index_stride, self._value_stride = job.index_stride, job.value_stride

    def flat_index(self, k: Value, lanes: int = 1) -> Value:
        """As an unsigned number it is below the size if it is in range. Several ``lanes`` need a list with no gaps."""
        at = (self._indices + k * self._index_stride).load(self.index.bits, lanes).resize(64, signed=self.index.signed)
        return at + (at.ashr(63) & self.b.splat(self.size, lanes)) if self.index.signed else at

    def value_at(self, k: Value) -> Pointer:
        return self._values + k * self._value_stride

    def position(self, at: Value) -> Value:
        """Several lanes need a flat view, or fewer than 2**32 elements."""
        b = self.b

        def each(number: Value) -> Value:
            return b.splat(number, at.lanes)

        if self.flat:
            return each(self.offset) + at * each(self.stride)
        bit, rest = b.variable(each(self.offset)), b.variable(at if at.lanes == 1 else at.resize(32))
        outermost = (self.axis_count - 1) * 2
        with b.loop(0, outermost, 2) as axis:
            length = each(self.axes[axis].resize(rest.value.bits))
            outer = rest.value // length
            bit.value += (rest.value - outer * length).resize(64) * each(self.axes[axis + 1])
            rest.value = outer
        return bit.value + rest.value.resize(64) * each(self.axes[outermost + 1])

    @contextmanager
    def each_position(self, start: Value, stop: Value, *, write: bool) -> Iterator[tuple[Value, Value]]:
        """Loop over ``k`` and the bit position of ``indices[k]``, which is -1 if that is out of range."""
        b = self.b
        ring = b.scratch(8 * _AHEAD)

        def look_ahead(k: Value) -> None:
            at = self.flat_index(k)
            bit = self.position(at)
            (self.words + (bit >> 3)).prefetch(write=write)
            ring[k & _AHEAD - 1] = at.less(self.size, signed=False).select(bit, -1)

        with b.loop(start, stop.minimum(start + _AHEAD)) as k:
            look_ahead(k)
        with b.loop(start, stop) as k:
            position = ring[k & _AHEAD - 1]
            with b.when(k + _AHEAD < stop):
                look_ahead(k + _AHEAD)
            yield k, position

    @contextmanager
    def each_owned(
        self, count: Value, low: Value, length: Value, fetch: Callable[[Value], Pointer]
    ) -> Iterator[tuple[Value, Value]]:
        """Loop over each ``k`` whose element starts within ``length`` bits from position ``low``, and how far from it.

        They are picked in batches with no branch, as the processor could not predict which are in the range.
        """
        b = self.b
        picked = b.scratch(8 * _BATCH)
        found = b.variable(0)

        def pick(first: Value, k: Value, lanes: int) -> None:
            """Each item has the distance from ``low`` in its high bits, and its place in the batch in its low bits."""
            (self._indices + (k + _BATCH) * self._index_stride).prefetch()
            at = self.flat_index(k, lanes)
            distance = self.position(at) - b.splat(low, lanes)
            is_own = at.less(b.splat(self.size, lanes), signed=False)
            is_own &= distance.less(b.splat(length, lanes), signed=False)
            entries = distance * _BATCH + b.splat(k - first, lanes)
            if lanes > 1:
                entries = _compressed(b, entries + b.vector(range(lanes), 64), is_own)
                is_own = b.count_ones(b.recast(is_own, lanes))
            (picked + found.value * 8).store(entries)
            found.value += is_own.resize(64)

        with b.loop(0, count, _BATCH) as first:
            rest, stop = first, count.minimum(first + _BATCH)
            found.value = b.integer(0)
            if "+avx2" in b.features:
                lanes = 8 if "+avx512f" in b.features else 4
                suits = self._index_stride.eq(self.index.bits // 8) & ((self.size < 1 << 32) | int(self.flat))
                rest = suits.select(stop & -lanes, first)
                with b.loop(first, rest, lanes) as k:
                    pick(first, k, lanes)
            with b.loop(rest, stop) as k:
                pick(first, k, 1)
            with b.loop(0, found.value.minimum(_OWNED_AHEAD)) as j:
                fetch(picked[j] // _BATCH).prefetch(write=True)
            with b.loop(0, found.value) as j:
                entry = picked[j]
                fetch(picked[(j + _OWNED_AHEAD).minimum(found.value - 1)] // _BATCH).prefetch(write=True)
                yield first + entry % _BATCH, entry // _BATCH


def _compressed(b: VectorBuilder, values: Value, kept: Value) -> Value:
    """The 64-bit lanes that are kept, moved to the front. AVX-512 has an instruction for it, and AVX2 takes a table."""
    if "+avx512f" in b.features:
        name = f"llvm.x86.avx512.mask.compress.v{values.lanes}i{values.bits}"
        return b.wrap(b.call(name, values.handle.type, values.handle, values.handle, kept.handle))
    orders = [sorted(range(8), key=lambda half: not mask >> half // 2 & 1) for mask in range(16)]
    order = (b.table(itertools.chain(*orders), 32) + b.recast(kept, 4).resize(64) * 32).load(32, 8)
    return b.recast(b.intrinsic("x86.avx2.permd", 32, 8, b.recast(values, 32), order), 64)


class _Writes(_Items):
    """The items of a scatter, and the ways to change their elements."""

    def __init__(self, job: ListJob, kinds: Kinds, program: Scatter) -> None:
        super().__init__(job, kinds)
        self.job = job
        self.access = kinds.access
        self.change = Change(program, kinds.access.element, kinds.value)
        self._sign = job.sign if program.check and program.inverse else None

    def operand(self, k: Value) -> Value:
        operand = self.change.operand(self.value_at(k).load(self.value.bits))
        return operand if self._sign is None else operand * self._sign

    def check(self, old: Value, operand: Value) -> None:
        if self.change.program.check:
            with self.b.when(self.change.may_overflow(old, operand)):
                self.job.overflowed = 1

    def result(self, old: Value, operand: Value) -> Value:
        self.check(old, operand)
        return self.change.result(old, operand)

    def update(self, position: Value, name: str, operand: Value) -> Value:
        """One of `ATOMICS`, at any placement. Gives the old value."""
        b, element = self.b, self.access.element
        if self.access.placement != "straddling":
            return self.access.atomic(_LazyWords(b, self.words.handle), position, name, operand)
        bit = self.words.address * 8 + position  # Only half as many elements cross a 64-bit word as a 32-bit one.
        word, shift = b.pointer(bit >> 6 << 3), bit & 63
        found = b.variable(0)
        with b.either(shift <= 64 - element.bits) as (inside, across):
            with inside:
                found.value = self.access.atomic(_LazyWords(b, word.handle, 64), shift, name, operand)
            with across, self.holding((bit >> 6) % _LOCK_COUNT, 1):
                found.value = self.update_in_turn(position, name, operand, "cas")
        return found.value

    def update_in_turn(self, position: Value, name: str, operand: Value, how: StoreMode) -> Value:
        """The same, when no other thread changes this element."""
        old = self.access.load(self.words.words(), position)
        new = emulation.ATOMICS[name](self.access.element, old, operand)
        self.access.store(self.words.words(), position, new, how)
        return old

    @contextmanager
    def holding(self, first: Value, count: int) -> Iterator[None]:
        """Hold some of `LOCKS`. They are taken in rising order, so no two threads can wait for each other."""
        b = self.b
        with b.loop(first, first + count) as number:
            lock, one = (self.locks + number * CACHE_LINE).handle, b.constant(1, 8).handle
            with b.repeat_while(lambda: b.wrap(b.ir.atomic_rmw("xchg", lock, one, "acquire")).ne(0)):
                pass
        yield
        with b.loop(first, first + count) as number:
            b.ir.store_atomic(b.constant(0, 8).handle, (self.locks + number * CACHE_LINE).handle, "release", 1)


def gather_loop(b: VectorBuilder, start: Value, stop: Value, job: Pointer, kinds: Kinds) -> None:
    items = _Items(ListJob(job), kinds)
    value = kinds.value
    with items.each_position(start, stop, write=False) as (k, position):
        loaded = b.variable(0)
        with b.when(position >= 0):
            loaded.value = kinds.access.load(items.words.words(), position)
        items.value_at(k).store((loaded.value.ne(0) if value.boolean else loaded.value).resize(value.bits))


def scatter_loop(b: VectorBuilder, start: Value, stop: Value, job: Pointer, kinds: Kinds, program: Scatter) -> None:
    """For a part of the lists, where threads may take the indices in any order, or there is only one thread."""
    items = _Writes(ListJob(job), kinds, program)
    with items.each_position(start, stop, write=True) as (k, position), b.when(position >= 0):
        operand = items.operand(k)
        if not program.atomic:
            kinds.access.store(items.words.words(), position, operand, program.mode)
        elif program.mode == "plain":
            items.check(items.update_in_turn(position, program.atomic, operand, "plain"), operand)
        else:
            items.check(items.update(position, program.atomic, operand), operand)


def owned_loop(b: VectorBuilder, start: Value, stop: Value, job: Pointer, kinds: Kinds, program: Scatter) -> None:
    """For some ranges of the words. One thread takes all of an element's indices, and so takes them in order."""
    given = ListJob(job)
    access = kinds.access
    items = _Writes(given, kinds, program)
    words = items.words.words()
    low = (given.first_word - given.words) * 8 + start * given.piece_length * 64
    length = (stop - start) * given.piece_length * 64
    with items.each_owned(given.count, low, length, lambda bit: items.words + (low + bit >> 3)) as (k, bit):
        position = low + bit
        new = items.result(access.load(words, position), items.operand(k))
        if access.placement == "whole":
            access.store(words, position, new)
        else:
            items.update(position, "exchange", new)


def drafted_loop(b: VectorBuilder, start: Value, stop: Value, job: Pointer, kinds: Kinds, program: Scatter) -> None:
    """As `owned_loop`, for many indices to a word. It changes a private draft, and then each real word once.

    That one change is atomic, and replaces only the elements that were indexed, so other threads keep theirs.
    """
    given = ListJob(job)
    items = _Writes(given, kinds, program)
    element, straddles = kinds.access.element, kinds.access.placement == "straddling"
    first = b.pointer(given.first_word + start * given.piece_length * 8)
    owned = (stop - start) * given.piece_length
    # The last element may end in the next range, so each draft has one more word.
    word_count = (owned + 1).minimum((given.end_word - first.address).ashr(3))
    draft = b.pointer(given.private) + start * (given.piece_length + 1) * DRAFT_BYTES
    copies, masks = (_AlternateWords(b, (draft + skip).handle, 64) for skip in (0, 8))
    with b.loop(0, word_count) as word:
        copies.store(word, first[word])
        masks.store(word, word.like(0))
    low = (first.address - given.words) * 8
    with items.each_owned(given.count, low, owned * 64, lambda bit: draft + (bit >> 6) * DRAFT_BYTES) as (k, bit):
        in_copies, in_masks = (kinds.access.in_words(words, bit, straddles) for words in (copies, masks))
        new = items.result(emulation.load(*in_copies, element).resize(64), items.operand(k))
        emulation.store(*in_copies, element, new.ne(0) if element.boolean else new, "plain")
        emulation.store(*in_masks, Element("u", element.bits), new.like(-1), "plain")
    with items.holding(start.like(0), _LOCK_COUNT) if straddles else nullcontext(), b.loop(0, word_count) as word:
        mask = masks.load(word)
        emulation.write_bits(_LazyWords(b, first.handle, 64), word, mask, copies.load(word) & mask, "cas")


def tally_element(program: Scatter, element: Element) -> Element:
    """The type that holds many operands for one element once they are combined. Amounts that saturate have one sign."""
    return INDEX if program.check else Element("i", element.bits + 1) if program.atomic == "add_saturate" else element


def tally_loop(b: VectorBuilder, start: Value, stop: Value, job: Pointer, kinds: Kinds, program: Scatter) -> None:
    """For many more indices than elements: combine the operands in private, then update each element once."""
    given = ListJob(job)
    items = _Writes(given, kinds, program)
    element, name = kinds.access.element, program.name
    total = tally_element(program, element)
    lane = total.unpacked
    size, byte_count = items.size, lane.bits // 8
    totals = b.pointer(given.private) + start // given.piece_length * size * byte_count
    identity = {"min": element.max, "max": element.min, "and_": 1 if element.boolean else -1}.get(name, 0)
    nothing = b.constant(identity, lane.bits)
    with b.loop(0, size) as at:
        (totals + at * byte_count).store(nothing)
    with b.loop(start, stop) as k:
        at = items.flat_index(k)
        with b.when(at.less(size, signed=False)):
            old = (totals + at * byte_count).load(lane.bits).resize(64, signed=lane.signed)
            new = emulation.ATOMICS[name](total, old, items.operand(k))
            (totals + at * byte_count).store((new.ne(0) if total.boolean else new).resize(lane.bits))
            if program.check:
                with b.when(is_outside(new, _SAFE_IN_A_TALLY)):
                    given.overflowed = 1
    with b.loop(0, size) as at:
        combined = (totals + at * byte_count).load(lane.bits)
        with b.when(combined.ne(nothing)):
            operand = combined.resize(64, signed=lane.signed)
            items.check(items.update(items.position(at), name, operand), operand)


class Scan(Record):
    """A list and a range. `scan_loop` sets ``below`` and ``above`` if it finds such values."""

    first = IntegerField()
    stride = IntegerField()
    low = IntegerField()
    high = IntegerField()
    below = IntegerField()
    above = IntegerField()


def scan_loop(b: VectorBuilder, start: Value, stop: Value, job: Pointer, element: Element) -> None:
    scan = Scan(job)
    bits, signed = element.bits, element.signed
    first, stride = b.pointer(scan.first), scan.stride
    lanes = 8 * _SCAN_BYTES // bits
    rest = stride.eq(bits // 8).select(start + ((stop - start) & -lanes), start)
    zeros = b.constant(0, bits, lanes)  # Every range includes 0.
    least, greatest = b.variable(zeros), b.variable(zeros)

    def include(values: Value) -> None:
        least.value = least.value.minimum(values, signed=signed)
        greatest.value = greatest.value.maximum(values, signed=signed)

    with b.loop(start, rest, lanes) as k:
        (first + k * stride).fetch_ahead(_SCAN_BYTES)
        include((first + k * stride).load(bits, lanes))
    sign = "s" if signed else "u"
    least = b.variable(b.reduce(f"{sign}min", least.value))
    greatest = b.variable(b.reduce(f"{sign}max", greatest.value))
    with b.loop(rest, stop) as k:
        include((first + k * stride).load(bits))
    with b.when(least.value.resize(64, signed=signed) < scan.low):
        scan.below = 1
    with b.when(scan.high.less(greatest.value.resize(64, signed=signed), signed=False)):
        scan.above = 1


def single_loop(
    b: VectorBuilder, words: Pointer, position: Value, first: Value, second: Value, program: Atomic, access: Access
) -> Value | None:
    if program.name == "store":
        access.store(words.words(), position, first, program.mode)
        return None
    operands = [first, second] if program.name == "cas" else [first]
    return access.atomic(words.words(), position, program.name, *operands)
