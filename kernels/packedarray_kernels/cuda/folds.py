"""Reductions. Teams of threads leave partial results for the host to combine, so they need no atomics.

The exception is a bincount of too many bins to keep in registers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import floats, lanewise
from ..core.builder import Value
from ..core.element import INDEX, Element, round_up_to_power_of_two
from ..core.expression import Expression, apply
from ..core.layout import WORD_BITS, Shape
from ..core.operations import OPERATIONS, REDUCTIONS
from ..core.programs import Operands
from . import fields
from .launch import launch, threads_sharing
from .layout import VECTOR_BITS, Geometry, Traversal, describe, period
from .memory import address, download, empty, zeros
from .operands import Cursor
from .runtime import Gpu
from .steps import Extras, Formula, Step, lane_widths
from .streams import in_turn
from .thread import WARP_SIZE, Thread

# Each takes two registers, and a comparison with every word.
_MOST_BINS_IN_REGISTERS = 16
# Work on an output is shared out only until there are about this many partial results for the host to fetch.
_MOST_PARTIALS = 1 << 17
# These give the same results on flags, in fewer instructions.
_ON_FLAGS = {"minimum": "bitwise_and", "maximum": "bitwise_or"}


def run(name: str, formula: Formula, operands: Operands, shape: Shape, axes: int) -> NDArray[Any] | None:
    """Reduce over the last ``axes`` axes to 64-bit integers, or to floats, on the host. None means a fault."""
    root, kept_ndim, extras = formula.root, len(shape) - axes, Extras(formula, operands, formula.can_fault)
    # A geometry needs an operand, even if the expression reads none.
    elements = [leaf.element for leaf in formula.leaves] or [INDEX]
    geometry, origins = describe(shape, elements, [operands[leaf.slot] for leaf in formula.leaves] or [0])
    geometry = geometry.simplified(kept_ndim)
    inner_ndim, geometry = len(geometry.axes) - kept_ndim, geometry.merged(kept_ndim)
    # Two 16-byte loads at a time keep more of them in flight, unless rows are shorter than that.
    bits = max((leaf.element.bits for leaf in formula.leaves if leaf.name == "array"), default=WORD_BITS)
    group = min(2 * VECTOR_BITS // round_up_to_power_of_two(bits), 1 << geometry.shape[-1].bit_length() - 1)
    bins, partials = _bin_count(name, root.element), []
    emit, allocate = (_count_bins, zeros) if bins > _MOST_BINS_IN_REGISTERS else (_reduce, empty)
    with in_turn(*operands) as gpu:
        for walk, part in geometry.split(max(period(bits), group), writes=False):
            outputs, _, log_size, teams, copies = sharing = _share_out(gpu, part, inner_ndim, bins)
            partials.append(allocate((copies, outputs, bins), f"{_total_type(root).kind}8"))
            numbers = [*sharing, *part.arguments], [address(partials[-1]), *origins, *extras.origins]
            launch(gpu, emit, (walk, inner_ndim, name, formula), outputs * teams << log_size, *numbers)
    if extras.faulted():
        return None
    combine = getattr(np, "add" if name == "bincount" else name)
    totals: NDArray[Any] = functools.reduce(combine, (combine.reduce(download(partial)) for partial in partials))
    if root.element.kind == "f":
        bits = root.element.bits
        totals = np.where(totals < 0, ~totals | -1 << bits - 1, totals).astype(f"i{bits // 8}").view(f"f{bits // 8}")
    return totals.reshape(shape[:kept_ndim] + ((bins,) if name == "bincount" else ()))


def _share_out(gpu: Gpu, part: Geometry, inner_ndim: int, bins: int) -> tuple[int, int, int, int, int]:
    """The outputs, the items of each, the log of a team's size, and each output's teams and partial results."""
    outputs, items = math.prod(part.shape[:-inner_ndim]), math.prod(part.shape[-inner_ndim:])
    # The lanes of a warp share an output, unless neighbouring outputs are the closer in memory.
    output_stride, item_stride = abs(part.axes[-inner_ndim - 1].strides[0]), part.axes[-1].strides[0]
    across = outputs >= WARP_SIZE and 0 < output_stride < item_stride
    team_size = 1 if across else min(WARP_SIZE, round_up_to_power_of_two(items))
    teams = max(1, threads_sharing(gpu, outputs * items) // (outputs * team_size))
    copies = min(teams, -(-_MOST_PARTIALS // (outputs * bins)))
    return outputs, items, team_size.bit_length() - 1, teams if bins > _MOST_BINS_IN_REGISTERS else copies, copies


def _bin_count(name: str, element: Element) -> int:
    return element.max - element.min + 1 if name == "bincount" else 1


def _total_type(root: Expression) -> Element:
    return INDEX if root.low < 0 or root.element.kind == "f" else Element("u", 64)


class _LaneTeam:
    """Neighbouring lanes that reduce part of one output. Its first arguments are those of `_share_out`."""

    def __init__(self, thread: Thread, walk: Traversal, inner_ndim: int) -> None:
        outputs, items, log_size, per_output, copies = (thread.argument() for _ in range(5))
        results = thread.origin()
        self._thread, self._cursor, self._inner = thread, Cursor(thread, walk), slice(-inner_ndim, None)
        self.size = items.like(1) << log_size
        number, member = thread.index >> log_size, thread.index & self.size - 1
        output, turn = number % outputs, number // outputs
        # The threads that only fill the last block have no items.
        self._items = turn * self.size + member, (turn < per_output).select(items, 0), per_output * self.size
        self._starts = self._cursor.locate(output, slice(-inner_ndim))
        self._results, self._row = results, turn % copies * outputs + output
        self.leads = (turn < per_output) & member.eq(0)

    def items(self) -> AbstractContextManager[Value]:
        """A loop over this thread's items."""
        return self._thread.loop(*self._items)

    def locate(self, item: Value) -> list[Value]:
        return self._cursor.locate(item, self._inner, self._starts)

    def result_index(self, bin_count: int, bin_index: Value | int) -> Value:
        """Where a partial result is, in 64-bit words."""
        return self._results // 8 + self._row * bin_count + bin_index


def _count_bins(thread: Thread, walk: Traversal, inner_ndim: int, name: str, formula: Formula) -> None:
    team, element, leaves = _LaneTeam(thread, walk, inner_ndim), formula.root.element, slice(len(formula.leaves))
    step = Step(thread, formula.root, walk.operands[leaves], walk.group, formula.can_fault)
    with team.items() as item:
        for value in step.values(team.locate(item)[leaves], stored=False):
            # A refused value can be out of range, and must still be counted inside the bins.
            bin_index = (value - element.min & element.mask).resize(64)
            thread.memory(64).send("add.u64", team.result_index(_bin_count(name, element), bin_index), item.like(1))
    step.finish()


def _reduce(thread: Thread, walk: Traversal, inner_ndim: int, name: str, formula: Formula) -> None:
    team, root, leaves = _LaneTeam(thread, walk, inner_ndim), formula.root, slice(len(formula.leaves))
    row, total_type = "add" if name == "bincount" else name, _total_type(root)
    combine = functools.partial(OPERATIONS[row].on_values, total_type.signed)
    # Only an integer root may leave spare bits in its lanes, so under `positive` its value fills them exactly.
    exact = root if root.element.boolean else apply("positive", root)
    widths = lane_widths(exact, walk.group) if OPERATIONS[row].on_words else []
    step = Step(thread, exact if widths else root, walk.operands[leaves], walk.group, formula.can_fault)
    totals = [thread.variable(REDUCTIONS[row].identity(total_type)) for _ in range(_bin_count(name, root.element))]
    with team.items() as item:
        positions = team.locate(item)[leaves]
        if widths:
            terms = [_terms_of_words(thread, name, root, step.words(positions, widths[0]), widths[0])]
        else:
            terms = [_terms_of_value(name, root, value) for value in step.values(positions, stored=False)]
        for k, total in enumerate(totals):
            total.value = functools.reduce(combine, (term[k] for term in terms), total.value)
    distance = thread.variable(team.size.resize(WORD_BITS))
    with thread.repeat_while(lambda: distance.value > 1):
        distance.value >>= 1
        for total in totals:
            total.value = combine(total.value, thread.value_in_lane(total.value, thread.lane ^ distance.value))
    with thread.when(team.leads):
        for k, total in enumerate(totals):
            thread.memory(64).store(team.result_index(len(totals), k), total.value)
    step.finish()


def _terms_of_value(name: str, root: Expression, value: Value) -> list[Value]:
    """What one element contributes to each total."""
    element = root.element
    if name == "bincount":
        return [value.eq(wanted).resize(64) for wanted in range(element.min, element.max + 1)]
    if element.kind == "f":
        # The magnitude, inverted if the sign is set, is an integer that orders floats and has NaNs at its ends.
        size = floats.magnitude(value, element.bits).resize(64)
        return [floats.is_negative(value, element.bits).select(~size, size)]
    return [value.resize(64, signed=root.low < 0)]


def _terms_of_words(thread: Thread, name: str, root: Expression, words: list[Value], bits: int) -> list[Value]:
    """What a group, in lanes of this width, contributes to each total."""
    lanes, count = Element(root.exact.kind, bits), len(words) * WORD_BITS // bits
    shift = bits - 1 if root.element.boolean else 0  # A bool is a flag, at the top of its lane.

    def count_ones(words: Iterable[Value]) -> Value:
        return _total(map(thread.count_ones, words)).resize(64)

    def count_equal(wanted: int) -> Value:
        if not root.low <= wanted <= root.high:
            return thread.constant(0, 64)
        pattern = lanewise.repeated(wanted << shift & lanes.mask, bits, WORD_BITS)
        return count - count_ones(lanewise.nonzero_flags(lanes, word ^ pattern) for word in words)

    if name == "bincount":
        return [count_equal(wanted) for wanted in range(root.element.min, root.element.max + 1)]
    if name == "add":
        # Flipping its sign bit adds a bias that makes a lane unsigned.
        biased = [word ^ lanewise.repeated(-lanes.min, bits, WORD_BITS) for word in words]
        return [(count_ones(biased) if bits == 1 or shift else _sum_lanes(biased, lanes)) + count * lanes.min]
    on_words = OPERATIONS[_ON_FLAGS.get(name, name) if root.element.boolean else name].on_words
    assert on_words
    best, half_bits = functools.reduce(functools.partial(on_words, lanes), words), WORD_BITS // 2
    while half_bits >= bits:
        best, half_bits = on_words(lanes, best, best >> half_bits), half_bits // 2
    return [(fields.interpret(best, lanes) >> shift).resize(64, signed=lanes.signed)]


def _total(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def _sum_lanes(words: list[Value], lanes: Element) -> Value:
    # Widen the lanes just until adding the words together cannot carry out of one.
    bits = lanes.bits
    while len(words) * lanes.mask * bits // lanes.bits >= 1 << bits:
        bits *= 2
    total = _total(lanewise.add_neighbours(word, lanes.bits, bits) for word in words)
    return lanewise.add_neighbours(total, bits, WORD_BITS).resize(64)
