"""A loop for `store_entry` that reads its arrays where they lie, a row at a time. It is compiled for their layouts.

Each part of a row is computed from the start of a cycle. It goes straight to the target if it fills whole vectors
there. Otherwise it goes to a buffer, from which it is shifted to its place.
"""

from __future__ import annotations

from typing import NamedTuple

from ...core.builder import Value
from ...core.expression import Expression, operands
from ...core.shapes import WORD_BITS
from ..simd import codec, spaced
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder, round_up
from ..strided.call_operands import CHUNK_BYTES
from ..strided.walks import PAGE_BITS
from .inputs import VECTOR_BITS, VECTOR_WORDS, Inputs
from .store_loops import Faults
from .store_work import CHECKING


class Spacing(NamedTuple):
    """Element ``k`` of a row is ``phase + k // period * advance + k % period * stride`` bits after a byte."""

    phase: int
    stride: int
    advance: int

    def places(self, period: int, first: int, count: int) -> list[int]:
        return [self.phase + k // period * self.advance + k % period * self.stride for k in range(first, first + count)]


class RowLayout(NamedTuple):
    """What a `row_loop` is compiled for. There is a `Spacing` for each array, by slot.

    A ``cycle`` is a number of elements that makes whole groups, whole periods, and whole bytes of each array. With
    ``word_bits``, rows are dense and may start on any bit, and a cycle is one vector of words.

    The loop gets the address of each array's storage, and after the operands a table. The table starts with the length
    of a row, and those of the ``outer_count`` other axes from the innermost. Then for each array it has the first
    element's bit, the bits from there to the end of the last element, and the strides of those axes.
    """

    outer_count: int
    spacings: tuple[tuple[int, Spacing], ...]
    cycle: int
    period: int = 1
    word_bits: int = 0

    def cycle_bytes(self, spacing: Spacing) -> int:
        return self.cycle // self.period * spacing.advance // 8

    def reach(self, spacing: Spacing) -> int:
        """How many bytes are read for one cycle."""
        return max(spacing.places(self.period, 0, self.cycle)) // 8 + 8 + codec.OVERREAD


class _Appender:
    """Writes a stream in whole vectors. The one that is not yet full stays in a register."""

    def __init__(self, target: Pointer) -> None:
        self.b = b = target.builder
        self.target = target
        self.length = b.variable(0)
        self.last = b.variable(b.constant(0, WORD_BITS, VECTOR_WORDS))

    def append(self, source: Pointer, bit: Value, bit_count: Value) -> None:
        """Append ``bit_count`` bits from ``bit`` of the source, which must be readable for a vector on each side.

        The caller adds the count to ``length``.
        """
        b = self.b
        filled = self.length.value % VECTOR_BITS
        first = self.length.value // VECTOR_BITS
        start = bit - filled
        source, shift = source + start.ashr(3), start & 7
        old_bits = b.splat(filled.resize(32), VECTOR_WORDS) - b.vector(range(0, VECTOR_BITS, WORD_BITS), 32)
        fresh = (old_bits < WORD_BITS).select(old_bits.like(-1) << old_bits.maximum(0), 0)
        self.last.value = self.last.value & ~fresh | shifted_words(source, shift) & fresh
        with b.loop(0, (filled + bit_count) // VECTOR_BITS) as k:
            (self.target + (first + k) * CACHE_LINE).store(self.last.value)
            self.last.value = shifted_words(source + (k + 1) * CACHE_LINE, shift)

    def finish(self) -> None:
        with self.b.when((self.length.value % VECTOR_BITS).ne(0)):
            (self.target + self.length.value // VECTOR_BITS * CACHE_LINE).store(self.last.value)


def shifted_words(at: Pointer, shift: Value) -> Value:
    """A vector of words that starts up to 7 bits into a byte. The second load, a byte on, has each lane's top bits."""
    b, lanes = at.builder, VECTOR_BITS // 64
    low, high = at.load(64, lanes) >> b.splat(shift, lanes), (at + 1).load(64, lanes) << b.splat(8 - shift, lanes)
    return b.recast(low | high, WORD_BITS)


def _readable(b: VectorBuilder, address: Value, byte_count: Value, limit: Value, most_bytes: int) -> Pointer:
    """Where to read some bytes: in place, or from a copy if they pass ``limit``, the end of the last safe page."""
    spare = b.scratch(most_bytes + 2 * CACHE_LINE)
    chosen = b.variable(address)
    with b.when(address + byte_count > limit):
        line = address & -CACHE_LINE
        with b.loop(0, limit - line, CACHE_LINE) as offset:
            (spare + offset).store(b.pointer(line + offset).load(8, CACHE_LINE))
        chosen.value = spare.address + (address - line)
    return b.pointer(chosen.value)


class _RowSource:
    """An array in the part of a row that is being computed."""

    def __init__(self, storage: Value, numbers: Pointer, layout: RowLayout, spacing: Spacing) -> None:
        self.b = numbers.builder
        self.numbers = numbers
        self.cycle_bytes = layout.cycle_bytes(spacing)
        self.reach = layout.reach(spacing)
        self.origin = storage * 8 + numbers[0]
        self.limit = round_up(self.origin + numbers[1], PAGE_BITS) >> 3

    def locate(self, indices: list[Value], first_cycle: Value, cycle_count: Value, most_cycles: int) -> None:
        """Move to some cycles of the row that has these indices."""
        bit = sum((index * self.numbers[2 + axis] for axis, index in enumerate(indices)), self.origin)
        address, self.shift = (bit >> 3) + first_cycle * self.cycle_bytes, bit & 7
        byte_count, most_bytes = (
            (cycle_count - 1) * self.cycle_bytes + self.reach,
            most_cycles * self.cycle_bytes + self.reach,
        )
        self.start = _readable(self.b, address, byte_count, self.limit, most_bytes)

    def cycle(self, k: Value) -> Pointer:
        return self.start + k * self.cycle_bytes


def _indices(row: Value, lengths: Pointer, count: int) -> list[Value]:
    """A row's place on each outer axis."""
    indices = []
    for axis in range(count - 1):
        indices.append(row % lengths[axis])
        row //= lengths[axis]
    return [*indices, row][:count]


def _emit_cycle(
    inputs: Inputs,
    layout: RowLayout,
    sources: dict[int, _RowSource],
    k: Value,
    out: Pointer,
    faults: Faults,
    left: Value,
) -> None:
    """Compute cycle ``k`` into ``out``. Only its first ``left`` elements can fault."""
    root = inputs.root
    group = inputs.group
    spacings = dict(layout.spacings)
    if layout.word_bits:
        words = {slot: shifted_words(source.cycle(k), source.shift) for slot, source in sources.items()}
        word = inputs.on_words(lambda node: words[node.slot], layout.word_bits).value
        out.store(word >> layout.word_bits - 1 if root.element.boolean else word)
        return
    elements = {node.slot: node.element for node in operands(root)}
    for source in sources.values():
        source.cycle(k).fetch_ahead(source.cycle_bytes)
    for first in range(0, layout.cycle, group):
        places = {slot: spacing.places(layout.period, first, group) for slot, spacing in spacings.items()}
        loaded = {
            slot: spaced.decode(source.cycle(k), elements[slot], places[slot]) for slot, source in sources.items()
        }
        # Elements that are picked from their bytes arrive in lanes of 16 bits or more, and may as well stay there.
        values, found = inputs.evaluate(loaded, group, least_bits=min(16, *(value.bits for value in loaded.values())))
        faults.note(found, (left - first).maximum(0), always_trim=True)
        codec.encode(out + first * root.element.bits // 8, values, root.element.bits)


def row_loop(
    b: VectorBuilder,
    target: Pointer,
    streams: Pointer,
    count: Value,
    first: Value,
    root: Expression,
    layout: RowLayout,
    variant: int,
) -> Value:
    """Store ``count`` elements from the flat index ``first``, and give whether any faulted."""
    inputs = Inputs(b, root, streams.__getitem__)
    bits = root.element.bits
    cycle = layout.cycle
    table = b.pointer(streams[operands(root)[-1].slot + 1])
    outer_count = layout.outer_count
    sources = {
        slot: _RowSource(streams[slot], table + 8 * (1 + outer_count + k * (2 + outer_count)), layout, spacing)
        for k, (slot, spacing) in enumerate(layout.spacings)
    }
    faults = Faults(b, root, inputs.group)
    writer = _Appender(target)
    cycle_bytes = cycle * bits // 8
    most_cycles = max(CHUNK_BYTES // max(cycle_bytes, *(source.cycle_bytes for source in sources.values())), 1)
    buffer = b.scratch(most_cycles * cycle_bytes + 3 * CACHE_LINE) + CACHE_LINE
    length = table[0]
    row, column, done = b.variable(first // length), b.variable(first % length), b.variable(0)
    with b.repeat_while(lambda: done.value < count):
        skipped = column.value % cycle
        indices = _indices(row.value, table + 8, outer_count)
        taken = (count - done.value).minimum(length - column.value).minimum(skipped.like(most_cycles * cycle) - skipped)
        cycles = (skipped + taken + (cycle - 1)) // cycle
        place = target + (writer.length.value >> 3)
        for source in sources.values():
            source.locate(indices, column.value // cycle, cycles, most_cycles)
        direct = (skipped | taken % cycle | (writer.length.value | taken * bits) % VECTOR_BITS).eq(0)
        out = buffer if variant == CHECKING else b.pointer(direct.select(place.address, buffer.address))
        with b.loop(0, cycles) as k:
            (place + k * cycle_bytes).fetch_ahead(cycle_bytes, write=True)
            _emit_cycle(inputs, layout, sources, k, out + k * cycle_bytes, faults, skipped + taken - k * cycle)
        if variant != CHECKING:
            with b.when(~direct):
                writer.append(buffer, skipped * bits, taken * bits)
            writer.length.value += taken * bits
        ended = (column.value + taken).eq(length)
        row.value, column.value = row.value + ended.resize(64), ended.select(taken.like(0), column.value + taken)
        done.value += taken
    if variant != CHECKING:
        writer.finish()
    return faults.any()
