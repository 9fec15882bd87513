"""The loops of `store_entry`. ``streams`` has a slot for each source: an address, or a scalar's value."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...core.builder import Value
from ...core.element import Element
from ...core.expression import Expression, nodes
from ...core.shapes import WORD_BITS
from ...emit.llvm import Variable
from ..simd import codec
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder
from ..strided.call_operands import CHUNK_BYTES, GROUP
from .inputs import (
    GROUP_PAIRS,
    VECTOR_BITS,
    VECTOR_RUNS,
    Inputs,
    fetch,
    field_bits,
    fits_pairs,
    lane_bits,
    run_length,
)
from .store_work import CACHED, CHECKING, STREAMING

_LINES_IN_FLIGHT = 8  # A line is copied out so many lines later, as loading a store in flight would stall.
_KEEPING_ZERO = ("array", "add", "subtract", "multiply", "negative", "raise", "wrap")  # Zeros give zero.
_LOOKUP_GROUP = 32
_EAGER_INDICES = 3  # This many are written for every word, even if it has fewer set bits, to save a branch.


class _Groups(NamedTuple):
    """A way to store an expression: ``store(address, compute(index), streaming)`` for each ``length`` elements.

    Only groups that are stored as ``whole`` vectors can stream. For the ``lead``, see `_lead`.
    Groups that list their ``sources`` may be taken in either order.
    """

    length: int
    compute: Callable[[Value], Value]
    store: Callable[[Pointer, Value, bool], None]
    whole: bool
    lead: int = 0
    sources: Sequence[Value] = ()


def _fill(target: Pointer, count: Value, size: int, groups: _Groups) -> None:
    """Store ``count`` groups of ``size`` bytes, each of which is computed ``lead`` turns before it is stored."""
    b, lead = target.builder, groups.lead
    # A group may spoil the start of the next, which is stored later. The last has no such room, so it goes to a spare
    # place and is copied from there. The first ``lead`` turns have nothing to store yet, and write there too.
    roomy = (b.has_only_avx2 or b.picks_bytes) and size.bit_count() > 1 and not isinstance(target, codec.BigStream)
    spare = b.scratch(size + codec.OVERWRITE)
    waiting: list[Variable] = []
    with b.either_way(count, target.address, groups.sources) if groups.sources else b.loop(-lead, count) as index:
        if lead:
            with b.when(index + lead < count):
                newest = groups.compute(index + lead)
                waiting = [Variable(b, b.allocate(newest.handle.type)) for _ in range(lead + 1)]
                waiting[-1].value = newest
            result = waiting[0].value
            for earlier, later in itertools.pairwise(waiting):
                earlier.value = later.value
        else:
            result = groups.compute(index)
        at = target + index * size
        at.fetch_ahead(size, write=True)
        if roomy:
            place = b.pointer(index.less(count - 1, signed=False).select(at.address, spare.address))
            groups.store(codec.Roomy(b, place.handle), result, False)
        else:
            with b.when(index >= 0):
                groups.store(at, result, False)
    if roomy:
        (target + (count - 1) * size).copy_from(spare, count.like(size))


def _stream_out(target: Pointer, count: Value, size: int, groups: _Groups) -> None:
    """As `_fill`, round the caches. Groups that are not whole vectors go to a buffer, and on from it line by line."""
    b = target.builder
    if groups.whole:
        with b.loop(0, count) as index:
            groups.store(target + index * size, groups.compute(index), True)
        return
    lines = b.scratch(CHUNK_BYTES)
    copied = b.variable(0)

    def copy_up_to(end: Value) -> None:
        with b.repeat_while(lambda: copied.value < end):
            (target + copied.value).store((lines + copied.value).load(8, CACHE_LINE), streaming=True)
            copied.value += CACHE_LINE

    with b.loop(0, count) as index:
        groups.store(lines + index * size, groups.compute(index), False)
        copy_up_to(index * size - _LINES_IN_FLIGHT * CACHE_LINE)
    copy_up_to(count * size)


class Faults:
    """Collects, lane by lane, whether any value faulted. With ``per_word``, a lane is a word of that many elements."""

    def __init__(
        self, b: VectorBuilder, root: Expression, lanes: int, per_word: int = 0, word_bits: int = WORD_BITS
    ) -> None:
        checked = [node.arguments[0] for node in nodes(root) if node.can_fault]
        bits = word_bits if per_word else max((node.element.unpacked.bits for node in checked), default=8)
        self.b = b
        self._zeros_fit = all(node.name in _KEEPING_ZERO for node in nodes(*checked))
        self._per_lane = per_word or 1
        self._element_bits = root.element.bits
        self._seen = b.variable(b.constant(0, bits, lanes))

    def note(self, found: list[Value], left: Value, *, always_trim: bool = False) -> None:
        """Add the faults of one group, of which only the first ``left`` elements are real."""
        if not found:
            return
        b, seen, per_lane = self.b, self._seen.value, self._per_lane
        alike = (fault if fault.bits == seen.bits else fault.ne(0).resize(seen.bits) for fault in found)
        fault = b.variable(functools.reduce(operator.or_, alike))
        # A staged array is padded with zeros. The padding needs trimming only if the expression could fault on it.
        if always_trim or not self._zeros_fit:
            with b.ir.if_then((left < seen.lanes * per_lane).handle, likely=False):
                firsts = b.vector(range(0, seen.lanes * per_lane, per_lane), seen.bits)
                inside = (b.splat(left.resize(seen.bits), seen.lanes) - firsts).maximum(0)
                partly = (seen.like(1) << inside * self._element_bits) - 1 if per_lane > 1 else seen.like(0)
                fault.value &= (inside < per_lane).select(partly, -1)
        self._seen.value = seen | fault.value

    def any(self) -> Value:
        return self.b.reduce("or", self._seen.value).ne(0)


def _side_by_side(b: VectorBuilder, parts: list[Value], bits: int) -> Value:
    """Join the parts lane by lane, ``bits`` bits from each and the first lowest, in the narrowest lanes that fit."""
    if len(parts) == 1:
        return parts[0]
    lane = max(parts[0].bits, 16 if 2 * bits > 8 else 8)
    if len(parts) == 2 and 4 < bits < 8:  # Interleaving takes fewer instructions than widening both.
        count = parts[0].lanes
        pairs = b.shuffle(b.join(parts), (k // 2 + k % 2 * count for k in range(2 * count)))
        return b.multiply_pairs(b.vector([1, 1 << bits] * count, 8), pairs)
    words = [b.recast(part.resize(lane), WORD_BITS) for part in parts]  # Machines shift words, but not bytes.
    joined = [b.recast(low | high << bits, lane) for low, high in zip(words[::2], words[1::2], strict=True)]
    return _side_by_side(b, joined, 2 * bits)


def _lead(b: VectorBuilder, root: Expression) -> int:
    """How many groups to compute before the first is stored.

    On x86 a load waits for an earlier store whose address has the same low bits. Arrays of one size and width that
    were allocated in turn lie just so, and then each group would wait for the one before.
    A `codec.Roomy` store spoils the start of the next group. So wherever `_fill` makes one, a target that could be a
    source must get a lead.
    """
    widths = {node.element.bits for node in nodes(root) if node.name == "array"}
    if root.element.boolean or not widths:
        return 0
    if b.picks_bytes:  # With registers to spare, it pays at any narrow width.
        return 2 if root.element.bits in widths or root.element.bits < 8 else 0
    return int("+avx2" in b.features and root.element.bits in widths)


def _repeat_lines(target: Pointer, period: int, times: Value) -> None:
    """Copy the first ``period`` lines until they appear so many times. They repeat every ``period`` bytes."""
    b = target.builder
    size = period * CACHE_LINE
    first = size - (target.address & CACHE_LINE - 1)  # Stores that do not cross a line are twice as quick.
    lines = [(target + (first + k * CACHE_LINE) % period).load(8, CACHE_LINE) for k in range(period)]
    with b.loop(first, first + (times - 1) * size, size) as start:
        for k, line in enumerate(lines):
            (target + start + k * CACHE_LINE).store(line)
    (target + (times * size - CACHE_LINE)).store((target + (size - CACHE_LINE)).load(8, CACHE_LINE))


def _by_runs(inputs: Inputs, count: Value, length: int, is_big: bool) -> tuple[_Groups, Faults]:
    bits = inputs.root.element.bits
    group = length * VECTOR_RUNS
    faults = Faults(inputs.b, inputs.root, VECTOR_RUNS, length, 64)

    def compute(index: Value) -> Value:
        runs, found = inputs.runs(index, length, is_big)
        faults.note(found, count - index * group)
        return runs

    def store(at: Pointer, runs: Value, streaming: bool) -> None:
        if is_big:
            at, runs = at.raw, codec.mirror_bytes(inputs.b, runs, bits)
        codec.store_runs(at, runs, length * bits, VECTOR_RUNS // 2)

    return _Groups(group, compute, store, False, 2 * _lead(inputs.b, inputs.root)), faults  # These groups are short.


def _by_pairs(inputs: Inputs) -> tuple[_Groups, None]:
    pair_bits = 2 * inputs.root.element.bits

    def store(at: Pointer, pairs: Value, streaming: bool) -> None:
        codec.encode(at, pairs, pair_bits, streaming=streaming, masked=True)

    return _Groups(2 * GROUP_PAIRS, inputs.pairs, store, codec.stores_whole_vectors(pair_bits, GROUP_PAIRS)), None


def _by_words(inputs: Inputs, count: Value) -> tuple[_Groups, Faults]:
    element = inputs.root.element
    group = VECTOR_BITS // element.bits
    word_bits = element.bits if element.bits >= 8 else WORD_BITS  # The machine's own lanes keep their carries apart.
    faults = Faults(inputs.b, inputs.root, VECTOR_BITS // word_bits, word_bits // element.bits, word_bits)

    def compute(index: Value) -> Value:
        word, found = inputs.words(index, element.bits, word_bits)
        faults.note(found, count - index * group)
        return word >> element.bits - 1 if element.boolean else word

    def store(at: Pointer, word: Value, streaming: bool) -> None:
        at.store(word, streaming=streaming)

    return _Groups(group, compute, store, True, sources=inputs.addresses), faults


def _by_fields(inputs: Inputs, count: Value, field_bits: int) -> tuple[_Groups, Faults]:
    element = inputs.root.element
    group, per_byte = VECTOR_BITS // field_bits, 8 // field_bits
    faults = Faults(inputs.b, inputs.root, CACHE_LINE)

    def compute(index: Value) -> Value:
        results = []
        for k, (values, found) in enumerate(inputs.fields(index, field_bits)):
            faults.note(found, (count - index * group + (per_byte - 1 - k)) // per_byte)
            results.append(values.resize(8) & element.mask)
        return _side_by_side(inputs.b, results, element.bits)

    def store(at: Pointer, joined: Value, streaming: bool) -> None:
        codec.encode(at, joined, element.bits * per_byte, streaming=streaming)

    return _Groups(group, compute, store, codec.stores_whole_vectors(element.bits, group)), faults


def _by_values(inputs: Inputs, count: Value) -> tuple[_Groups, Faults]:
    bits, group = inputs.root.element.bits, inputs.group
    faults = Faults(inputs.b, inputs.root, group)
    lane = Element("u", bits).unpacked.bits

    def compute(index: Value) -> Value:
        values, found = inputs.values(index, stored=True)
        faults.note(found, count - index * group, always_trim=bool(inputs.distances))
        return values.resize(lane) & (1 << bits) - 1  # Here, LLVM still knows whether any higher bit can be set.

    def store(at: Pointer, values: Value, streaming: bool) -> None:
        codec.encode(at, values, bits, streaming=streaming, masked=True)

    return _Groups(group, compute, store, codec.stores_whole_vectors(bits, group), _lead(inputs.b, inputs.root)), faults


def _fastest_way(inputs: Inputs, target: Pointer, count: Value) -> tuple[_Groups, Faults | None]:
    """Each way takes its groups from the method of `Inputs` that it is named after."""
    b, root = inputs.b, inputs.root
    bits = root.element.bits
    is_big = isinstance(target, codec.BigStream)
    if inputs.distances:
        return _by_values(inputs, count)
    if length := run_length(b, root):
        return _by_runs(inputs, count, length, is_big)
    if fits_pairs(b, root) and not is_big:
        return _by_pairs(inputs)
    # From 8 bits up, `_by_values` does arithmetic better, unless a check would make it widen its lanes.
    if lane_bits(root) == bits and (bits < 8 or (root.can_fault and root.arguments[0].exact.bits > bits)):
        return _by_words(inputs, count)
    if not codec.needs_codec(target) and (fields := field_bits(b, root)):
        return _by_fields(inputs, count, fields)
    return _by_values(inputs, count)


def store_loop(
    b: VectorBuilder,
    target: Pointer,
    streams: Pointer,
    count: Value,
    first: Value,
    root: Expression,
    variant: int,
    distances: tuple[int, ...] = (),
) -> Value:
    """Store ``count`` elements, and give whether any faulted. The ``distances`` are those of `neighbours`."""
    bits = root.element.bits
    groups, faults = _fastest_way(Inputs(b, root, streams.__getitem__, roomy=True, distances=distances), target, count)
    group_count, size = (count + (groups.length - 1)) // groups.length, bits * groups.length // 8
    is_one_value = all(node.name != "array" for node in nodes(root))
    if variant == CHECKING:
        with b.loop(0, group_count) as index:
            groups.compute(index)
    elif variant == STREAMING:
        _stream_out(target, group_count, size, groups)
    elif is_one_value and 8 % bits == 0:  # Every byte is the same, and the C library has the fastest way to set them.
        _fill(target, count.like(1), size, groups)
        target.raw.fill(target.raw.load(8), group_count * size)
    elif is_one_value and not groups.whole:
        # `GROUP` elements fill whole lines, and the rest are copies of those.
        _fill(target, count.like(GROUP // groups.length), size, groups)
        _repeat_lines(target.raw, bits, (count + (GROUP - 1)) // GROUP)
    else:
        _fill(target, group_count, size, groups)
    return faults.any() if faults else b.constant(0, 1)


def big_store_loop(
    b: VectorBuilder,
    target: Pointer,
    streams: Pointer,
    count: Value,
    first: Value,
    root: Expression,
    variant: int,
    is_target_big: bool,
    scale: int,
) -> Value:
    """A `store_loop` where some array has the highest bit first. The count is ``scale`` times the elements."""
    if is_target_big:
        target = codec.BigStream.at(target, root.element.bits)
        variant = CACHED if variant == STREAMING else variant  # The buffer for streaming has the lowest bit first.
    return store_loop(b, target, streams, count // scale, first, root, variant)


def lookup_loop(
    b: VectorBuilder, target: Pointer, streams: Pointer, count: Value, first: Value, root: Expression, per_entry: int
) -> None:
    """Copy an entry of the table for each ``per_entry`` elements of an array."""
    (codes,) = root.arguments
    key = Element("u", codes.element.bits * per_entry)
    entry_bytes = per_entry * root.element.bits // 8
    source = b.pointer(streams[codes.slot])
    table = b.pointer(streams[root.slot])
    group = _LOOKUP_GROUP * per_entry
    with b.loop(0, (count + (group - 1)) // group) as index:
        keys = b.scratch(_LOOKUP_GROUP * 4)
        keys.store(codec.decode(fetch(source, index, key.bits * _LOOKUP_GROUP // 8), key, _LOOKUP_GROUP).resize(32))
        out = target + index * (_LOOKUP_GROUP * entry_bytes)
        out.fetch_ahead(_LOOKUP_GROUP * entry_bytes, write=True)
        for k in range(_LOOKUP_GROUP):
            entry = table + (keys + 4 * k).load(32).resize(64) * entry_bytes
            (out + k * entry_bytes).store(entry.load(8, entry_bytes))


def find_loop(
    b: VectorBuilder, target: Pointer, streams: Pointer, count: Value, first: Value, element: Element
) -> None:
    """Append the flat indices of an array's non-zero elements to a table.

    The slots are the array, the table, its length, a number to add to each index, and the bytes written so far.
    """
    source = b.pointer(streams[0])
    limit = streams[1] + streams[2] * 8
    cursor = b.variable(streams[1] + streams[4])
    origin = first + streams[3]
    with b.loop(0, (count + 63) // 64) as index:
        group = fetch(source, index, element.bits * 8)
        flags = b.variable(
            group.load(64) if element.bits == 1 else b.recast(codec.decode(group, element, 64).ne(0), 64)
        )
        # The limit holds even if another thread sets more elements after they were counted.
        end = (cursor.value + b.count_ones(flags.value) * 8).minimum(limit)

        def emit(at: Value) -> None:
            b.pointer(at).store(origin + index * 64 + b.trailing_zeros(flags.value))
            flags.value &= flags.value - 1

        eager = (cursor.value + 8 * _EAGER_INDICES <= limit).select(limit.like(8 * _EAGER_INDICES), 0)
        with b.when(eager.ne(0)):
            for ahead in range(_EAGER_INDICES):
                emit(cursor.value + 8 * ahead)
        with b.loop(cursor.value + eager, end, 8) as at:
            emit(at)
        cursor.value = end
    streams[4] = cursor.value - streams[1]
