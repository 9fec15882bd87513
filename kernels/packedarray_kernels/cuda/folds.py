"""Reductions. Teams of threads leave partial results for the host to combine, so they need no atomics.

The exception is a bincount of too many bins to keep in registers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import formulas
from ..core import lanewise
from ..core.builder import Value
from ..core.element import Element
from ..core.view import WORD_BITS, Shape, View, always_fits
from . import fields, floats
from .launch import Launch, remembered, threads_sharing
from .layout import VECTOR_BITS, Layout, Walk, describe, period, round_up_to_power_of_two
from .memory import address, empty, to_host, zeros
from .operands import Cursor, load_group, load_values
from .runtime import Gpu
from .steps import lanes_for
from .streams import in_turn
from .thread import WARP_SIZE, Thread

_MOST_BINS_IN_REGISTERS = 16
# Work on an output is shared out only until there are about this many partial results for the host to fetch.
_MOST_PARTIALS = 1 << 17
_INT64, _UINT64 = Element("i", 64), Element("u", 64)


class _Monoid(NamedTuple):
    identity: int
    on_device: Callable[[Value, Value], Value]
    on_host: np.ufunc


_SUM = _Monoid(0, operator.add, np.add)
_EXTREMES = {
    "min": _Monoid(_INT64.max, Value.minimum, np.minimum),
    "max": _Monoid(_INT64.min, Value.maximum, np.maximum),
}


def fits(source: View, element: Element) -> bool:
    if always_fits(source.element, element):
        return True
    return not _fold("misfits", source.ndim, source, limits=element)


def fold(name: str, axes: int, *sources: View) -> NDArray[Any]:
    """As `Backend.fold`. "min" and "max" also take floats and uint64, and give those types back."""
    totals, element = _fold(name, axes, *sources), sources[0].element
    if element.kind == "f":
        return floats.from_sort_keys(totals, element.bits)
    if name in _EXTREMES and element == _UINT64:
        return np.asarray(totals ^ _INT64.min).view(np.uint64)
    return totals


def _fold(name: str, axes: int, *sources: View, limits: Element | None = None) -> NDArray[np.int64]:
    layout, origins = describe(*sources)
    partials = []
    with in_turn(*sources) as gpu:
        for launch, allocate, shape in _plan(gpu, name, axes, layout, limits):
            partials.append(allocate(shape, np.int64))
            launch(address(partials[-1]), *origins)
    combine = _EXTREMES.get(name, _SUM).on_host
    totals = functools.reduce(combine, (combine.reduce(to_host(partial)) for partial in partials))
    kept_shape = sources[0].shape[: sources[0].ndim - axes]
    result: NDArray[np.int64] = totals.reshape((*kept_shape, -1) if name == "bincount" else kept_shape)
    return result


class _Pass(NamedTuple):
    """A launch, and how to make the array for its partial results. The shape is (copies, outputs, bins)."""

    launch: Launch
    allocate: Callable[..., Any]
    shape: Shape


@remembered
def _plan(gpu: Gpu, name: str, axes: int, layout: Layout, limits: Element | None) -> list[_Pass]:
    kept_ndim, bits = len(layout.axes) - axes, layout.elements[0].bits
    layout = layout.simplified(kept_ndim)
    inner_ndim = len(layout.axes) - kept_ndim
    layout = layout.merged(kept_ndim)
    # Two 16-byte loads at a time keep more of them in flight, unless rows are shorter than that.
    group = 2 * VECTOR_BITS // round_up_to_power_of_two(bits)
    group = max(period(bits), min(group, 1 << layout.shape[-1].bit_length() - 1))
    return [_plan_part(gpu, name, inner_ndim, part, limits) for part in layout.split(group, writes=False)]


def _plan_part(gpu: Gpu, name: str, inner_ndim: int, part: Layout, limits: Element | None) -> _Pass:
    outputs, items = math.prod(part.shape[:-inner_ndim]), math.prod(part.shape[-inner_ndim:])
    # The lanes of a warp share an output, unless neighbouring outputs are the closer in memory.
    output_stride, item_stride = abs(part.axes[-inner_ndim - 1].strides[0]), part.axes[-1].strides[0]
    across = outputs >= WARP_SIZE and 0 < output_stride < item_stride
    team_size = 1 if across else min(WARP_SIZE, round_up_to_power_of_two(items))
    teams_per_output = max(1, threads_sharing(gpu, outputs * items) // (outputs * team_size))
    bins = _bin_count(name, part.elements[0])
    in_memory = bins > _MOST_BINS_IN_REGISTERS
    copies = min(teams_per_output, -(-_MOST_PARTIALS // (outputs * bins)))
    if not in_memory:
        teams_per_output = copies
    fixed = [outputs, items, team_size.bit_length() - 1, teams_per_output, copies, *part.arguments]
    threads, options = outputs * teams_per_output * team_size, (part.walk, inner_ndim)
    if in_memory:
        return _Pass(Launch(gpu, _count_bins, options, threads, fixed), zeros, (copies, outputs, bins))
    return _Pass(Launch(gpu, _reduce, (*options, name, limits), threads, fixed), empty, (copies, outputs, bins))


def _bin_count(name: str, element: Element) -> int:
    return element.max - element.min + 1 if name == "bincount" else 1


class _Team:
    """Neighbouring lanes that reduce part of one output. It reads the plan that `_plan_part` fixes."""

    def __init__(self, thread: Thread, walk: Walk, inner_ndim: int) -> None:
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


def _count_bins(thread: Thread, walk: Walk, inner_ndim: int) -> None:
    team, (operand,) = _Team(thread, walk, inner_ndim), walk.operands
    bins = _bin_count("bincount", operand.element)
    with team.items() as item:
        for value in load_values(thread, operand, team.locate(item)[0], walk.group):
            counter = team.result_index(bins, (value - operand.element.min).resize(64))
            thread.memory(64).send("add.u64", counter, counter.like(1))


def _reduce(thread: Thread, walk: Walk, inner_ndim: int, name: str, limits: Element | None) -> None:
    team, element = _Team(thread, walk, inner_ndim), walk.operands[0].element
    monoid = _EXTREMES.get(name, _SUM)
    totals = [thread.variable(monoid.identity) for _ in range(_bin_count(name, element))]
    with team.items() as item:
        sources = list(zip(walk.operands, team.locate(item), strict=True))
        if walk.group > 1 and element.bits <= WORD_BITS // 2 and element.kind != "f":
            lanes = lanes_for(element)
            groups = [load_group(thread, *source, walk.group) for source in sources]
            words = [fields.convert(group, element, lanes, walk.group) for group in groups]
            terms = [_terms_of_words(thread, name, element, limits, *words)]
        else:
            columns = zip(*(load_values(thread, *source, walk.group) for source in sources), strict=True)
            terms = [_terms_of_value(name, element, limits, *column) for column in columns]
        for k, total in enumerate(totals):
            total.value = functools.reduce(monoid.on_device, (term[k] for term in terms), total.value)
    distance = thread.variable(team.size.resize(WORD_BITS))
    with thread.repeat_while(lambda: distance.value > 1):
        distance.value >>= 1
        for total in totals:
            other = thread.value_in_lane(total.value, thread.lane ^ distance.value)
            total.value = monoid.on_device(total.value, other)
    with thread.when(team.leads):
        for k, total in enumerate(totals):
            thread.memory(64).store(team.result_index(len(totals), k), total.value)


def _terms_of_value(name: str, element: Element, limits: Element | None, *values: Value) -> list[Value]:
    """What one element contributes to each total."""
    value = values[0] ^ values[1] if name == "hamming" else values[0]
    if name == "bincount":
        return [value.eq(wanted).resize(64) for wanted in range(element.min, element.max + 1)]
    if limits is not None:
        value = formulas.excess(value, element, limits)
    if element.kind == "f":
        return [floats.sort_key(value, element.bits)]
    if name in _EXTREMES and element == _UINT64:
        return [value ^ _INT64.min]
    if name in _EXTREMES or name == "sum":
        return [value.resize(64, signed=element.signed)]
    return [value.ne(0).resize(64)]


def _terms_of_words(
    thread: Thread, name: str, element: Element, limits: Element | None, *groups: list[Value]
) -> list[Value]:
    """What a group, spread over lanes of a power-of-two width, contributes to each total."""
    lanes = lanes_for(element)
    words = [a ^ b for a, b in zip(*groups, strict=True)] if name == "hamming" else groups[0]
    count = len(words) * WORD_BITS // lanes.bits

    def count_nonzero(words: Iterable[Value]) -> Value:
        return _total(thread.count_ones(lanewise.nonzero_flags(lanes, word)) for word in words).resize(64)

    if name == "bincount":
        wanted = (lanewise.repeated(n & lanes.mask, lanes.bits, WORD_BITS) for n in range(element.min, element.max + 1))
        return [count - count_nonzero(word ^ pattern for word in words) for pattern in wanted]
    if limits is not None:
        words = [fields.excess(word, lanes, limits) for word in words]
    if name in _EXTREMES:
        return [_extreme(words, lanes, lanewise.minimum if name == "min" else lanewise.maximum)]
    if name == "sum":
        # Flipping its sign bit adds a bias that makes a lane unsigned.
        signs = lanewise.repeated(-lanes.min, lanes.bits, WORD_BITS)
        biased = [word ^ signs for word in words]
        return [(count_nonzero(biased) if lanes.bits == 1 else _sum_lanes(biased, lanes)) + count * lanes.min]
    return [count_nonzero(words)]


def _total(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def _sum_lanes(words: list[Value], lanes: Element) -> Value:
    # Widen the lanes just until adding the words together cannot carry out of one.
    bits = lanes.bits
    while len(words) * lanes.mask * bits // lanes.bits >= 1 << bits:
        bits *= 2
    total = _total(lanewise.add_neighbours(word, lanes.bits, bits) for word in words)
    return lanewise.add_neighbours(total, bits, WORD_BITS).resize(64)


def _extreme(words: list[Value], lanes: Element, choose: Callable[[Element, Value, Value], Value]) -> Value:
    best = functools.reduce(functools.partial(choose, lanes), words)
    half_bits = WORD_BITS // 2
    while half_bits >= lanes.bits:
        best = choose(lanes, best, best >> half_bits)
        half_bits //= 2
    return fields.interpret(best, lanes).resize(64, signed=lanes.signed)
