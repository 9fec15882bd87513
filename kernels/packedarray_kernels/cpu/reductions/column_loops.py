"""The loop that reduces down columns, for results whose elements are neighbours in storage.

Rows are combined in registers, `TILE_ROWS` at a time, and then in a buffer of narrow *partial* results that stays in
the cache. Only at the end, or before those could overflow, are they widened into the results.

Each value is first made a *key*: an unsigned number that is 0 for the reduction's identity.
"""

from __future__ import annotations

from ...core.builder import Value
from ...core.element import Element
from ...core.expression import Expression
from ...core.operations import OPERATIONS, POSITIONS, REDUCTIONS
from ..elementwise.inputs import Inputs
from ..simd.vectors import Pointer, VectorBuilder
from .reduce_loops import position_bits

TILE_BITS, PARTIAL_BITS = 4, 15
TILE_ROWS, PARTIAL_ROWS = 1 << TILE_BITS, 1 << PARTIAL_BITS
_RESULT_LANES = 16
# Rows are prefetched a tile ahead. If they lie far apart, two tiles would crowd the cache, so each row is prefetched
# along itself. Both numbers are bytes.
_LONG_PITCH, _AHEAD_IN_ROW = 2048, 256


class _Keys:
    """The arithmetic of one reduction. Sums, and keys that carry a row's number, need spare bits."""

    def __init__(self, b: VectorBuilder, name: str, element: Element) -> None:
        self.b, self.name = b, name
        self.operation = "maximum" if name in POSITIONS or name == "minimum" else name
        self.identity = element.min if name == "add" else REDUCTIONS[POSITIONS.get(name, name)].identity(element)
        self.bits = 1 if element.boolean else element.bits
        self.grows = name == "add" or name in POSITIONS

    def lane_bits(self, row_bits: int) -> int:
        """The lanes that hold the combination of ``2**row_bits`` keys."""
        return Element("u", self.bits + self.grows * row_bits).unpacked.bits

    def of(self, values: Value) -> Value:
        # An identity is 00..0, 10..0, 01..1 or 11..1. So XOR with it gives the distance from that end of the range,
        # which turns a minimum into a maximum. It also turns AND into OR.
        return (values.resize(self.lane_bits(0)) ^ self.identity) & (1 << self.bits) - 1

    def combine(self, a: Value, b: Value) -> Value:
        return a | b if self.name == "bitwise_and" else OPERATIONS[self.operation].on_values(False, a, b)

    def renumbered(self, keys: Value, row_bits: int, new_row_bits: int, first_row: Value) -> Value:
        """Keys for positions, with their rows counted from ``first_row`` in a wider field. Other keys are unchanged.

        Such a key is the value's key above the complement of its row's number, so the first of equal values wins.
        """
        if self.name not in POSITIONS:
            return keys
        last = ((first_row.like(1) << new_row_bits) - (1 << row_bits) - first_row).resize(keys.bits)
        row = (keys & (1 << row_bits) - 1) + self.b.splat(last, keys.lanes)
        return keys >> row_bits << new_row_bits | row


def column_loop(
    b: VectorBuilder,
    partials: Pointer,
    streams: Pointer,
    rows: Value,
    count: Value,
    done: Value,
    results: Pointer,
    earlier: Value,
    first_row: Value,
    root: Expression,
    name: str,
    result_bits: int,
) -> None:
    """Combine ``rows`` more rows with ``partials``, which hold the ``done`` rows from ``first_row`` on.

    If ``results`` is not null, the partials are then written there. If there were ``earlier`` rows, they are combined
    with what it holds. Neither buffer needs to be initialised.
    """
    keys = _Keys(b, name, root.element)
    group = Inputs(b, root, streams.__getitem__).group
    tile_bits, partial_bits = keys.lane_bits(TILE_BITS), keys.lane_bits(PARTIAL_BITS)

    def pitch(slot: int) -> Value:
        return streams[2 * slot + 1]

    def ahead(slot: int) -> Value:
        return (pitch(slot).absolute() < _LONG_PITCH).select(pitch(slot) * TILE_ROWS, _AHEAD_IN_ROW)

    with b.loop(0, rows, TILE_ROWS) as top, b.loop(0, (count + (group - 1)) // group) as index:
        tile = b.variable(b.constant(0, tile_bits, group))
        with b.loop(top, rows.minimum(top + TILE_ROWS)) as row:
            inputs = Inputs(b, root, lambda slot: streams[2 * slot] + row * pitch(slot), ahead=ahead)
            found = keys.of(inputs.values(index).value).resize(tile_bits)
            tile.value = keys.combine(tile.value, keys.renumbered(found, 0, TILE_BITS, row - top))
        at = partials + index * (group * partial_bits // 8)
        partial = b.variable(tile.value.resize(partial_bits))
        partial.value = keys.renumbered(partial.value, TILE_BITS, PARTIAL_BITS, done + top)
        with b.when((done | top).ne(0)):
            partial.value = keys.combine(partial.value, at.load(partial_bits, group))
        at.store(partial.value)

    def finish(column: Value, lanes: int) -> None:
        found = (partials + column * (partial_bits // 8)).load(partial_bits, lanes).resize(result_bits)
        at = results + column * (result_bits // 8)
        signed = root.element.signed
        if name in POSITIONS:
            found = keys.renumbered(found, PARTIAL_BITS, position_bits(root.element), first_row)
        elif name == "add":
            least = ((done + rows) * root.element.min).resize(result_bits)
            found += b.splat(least, lanes)
        else:
            found ^= keys.identity & root.element.mask
            found = (found ^ -root.element.min) + root.element.min
        result = b.variable(found)
        with b.when(earlier.ne(0)):
            combine = OPERATIONS["maximum" if name in POSITIONS else name].on_values
            result.value = combine(signed and name not in POSITIONS, found, at.load(result_bits, lanes))
        at.store(result.value)

    with b.when(results.address.ne(0)):
        for column, lanes in b.in_steps(count, _RESULT_LANES):
            finish(column, lanes)
