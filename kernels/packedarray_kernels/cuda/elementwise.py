"""Conversions, formulas and table lookups.

A thread owns the words that it writes. Only a word that also holds bits outside the target needs atomics.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import formulas
from ..backend import Constant
from ..core import lanewise
from ..core.builder import Value
from ..core.element import Element, Overflow
from ..core.view import WORD_BITS, View, always_fits
from . import fields
from .launch import Launch, remembered, threads_sharing
from .layout import VECTOR_BITS, Axis, Layout, Walk, describe, period, phase_factor, round_up_to_power_of_two
from .memory import address, to_host, upload, zeros
from .operands import Cursor, load, load_group, load_values, store, store_group, write_word
from .runtime import Gpu
from .steps import CheckedConvert, Convert, Lookup, Step
from .streams import in_turn
from .thread import Thread


def convert(target: View, source: View | Constant, overflow: Overflow) -> bool:
    """As `Backend.convert`. It can also wrap or saturate floats that the caller has checked."""
    element = target.element
    if isinstance(source, Constant) and element.kind in "iub":
        value = int(source.value != 0) if element.boolean else int(source.value)
        nearest = min(max(value, element.min), element.max)
        _run(Convert, "wrap", target, Constant(nearest if overflow == "saturate" else value, element))
        return overflow != "raise" or value == nearest
    if overflow == "wrap" or always_fits(source.element, element):
        _run(Convert, "wrap", target, source)
    elif overflow == "saturate":
        _run(Convert, "saturate", target, source)
    else:
        overflowed = zeros((1,), np.uint32)
        _run(CheckedConvert, "wrap", target, source, extra=overflowed)
        return not to_host(overflowed)[0]
    return True


def apply(name: str, target: View, *sources: View | Constant) -> None:
    # Constants of one element type share a compilation.
    common = formulas.common_element(*(source.element for source in sources))
    widened = [Constant(s.value, common) if isinstance(s, Constant) else s for s in sources]
    _run(Step, name, target, *widened)


def lookup(target: View, table: NDArray[Any], source: View) -> None:
    _run(Lookup, "lookup", target, replace(source, element=Element("u", source.element.bits)), extra=upload(table))


def _run(step: type[Step], name: str, target: View, *sources: View | Constant, extra: Any = None) -> None:
    """``extra`` is a device array whose address the step reads."""
    layout, origins = describe(target, *sources)
    if extra is not None:
        origins.append(address(extra))
    with in_turn(target, *sources) as gpu:
        for launch in _plan(gpu, step, name, layout):
            launch(*origins)


@remembered
def _plan(gpu: Gpu, step: type[Step], name: str, layout: Layout) -> list[Launch]:
    layout = layout.simplified()
    if name in lanewise.BITWISE or (step is Convert and name == "wrap"):
        layout = _as_single_bits(layout)
    launches = []
    for part in layout.split(_group_size(layout), writes=True):
        walk, (*rows, length) = part.walk, part.shape
        if part.group > 1 or walk.operands[0].placement == "whole":
            emit, per_row = _map_groups, length
        else:
            emit, per_row = _map_runs, -(-(length - 1) // period(part.elements[0].bits)) + 1
        count = math.prod(rows) * per_row
        launches.append(Launch(gpu, emit, (walk, step, name), threads_sharing(gpu, count), [count, *part.arguments]))
    return launches


def _as_single_bits(layout: Layout) -> Layout:
    """Dense rows of one awkward width as rows of bits, which fill 16 bytes evenly."""
    (*outer, inner), bits = layout.axes, layout.elements[0].bits
    if VECTOR_BITS % bits == 0 or {*inner.strides, *(element.bits for element in layout.elements)} != {bits}:
        return layout
    count = len(layout.elements)
    return layout._replace(elements=(Element("u", 1),) * count, axes=(*outer, Axis(inner.length * bits, (1,) * count)))


def _group_size(layout: Layout) -> int:
    """16 bytes of the widest operand, so that a warp reads or writes it in one piece. Whole target words."""
    target_bits = layout.elements[0].bits
    widest = max(target_bits, *layout.axes[-1].strides)
    return max(VECTOR_BITS // round_up_to_power_of_two(widest), period(widest), period(target_bits))


def _begin(thread: Thread, walk: Walk, kind: type[Step], name: str) -> tuple[Value, Cursor, Step]:
    count, cursor = thread.argument(), Cursor(thread, walk)
    target, *sources = (operand.element for operand in walk.operands)
    return count, cursor, kind(thread, name, target, sources)


def _map_groups(thread: Thread, walk: Walk, kind: type[Step], name: str) -> None:
    """A thread takes a group at a time, or one element that the machine can store by itself."""
    count, cursor, step = _begin(thread, walk, kind, name)
    target = walk.operands[0]
    with thread.share_of(count) as index:
        positions = cursor.locate(index)
        sources = list(zip(walk.operands, positions, strict=True))[1:]
        if walk.group == 1:
            store(thread, target, positions[0], step.on_values(*(load(thread, *source) for source in sources)))
        elif step.takes_words:
            groups = [load_group(thread, *source, walk.group) for source in sources]
            store_group(thread, target, positions[0], step.on_words(walk.group, *groups))
        else:
            columns = zip(*(load_values(thread, *source, walk.group) for source in sources), strict=True)
            results = [step.on_values(*column) for column in columns]
            store_group(thread, target, positions[0], fields.join(results, target.element.bits))
    step.finish()


def _map_runs(thread: Thread, walk: Walk, kind: type[Step], name: str) -> None:
    """A thread takes a run of elements at a time, which in a dense row starts and ends on word boundaries.

    Any strides work. No element has two owners, so a source may be the target itself.
    """
    count, cursor, step = _begin(thread, walk, kind, name)
    bits, length = step.target.bits, cursor.shape[-1]
    run_length = period(bits)
    runs_per_row = (length + (run_length - 2)) // run_length + 1
    with thread.share_of(count) as index:
        row = index // runs_per_row if walk.ndim > 1 else index.like(0)
        starts = cursor.locate(row, slice(-1))
        phase = starts[0] // math.gcd(bits, WORD_BITS) * phase_factor(bits) % run_length
        first = (index - row * runs_per_row) * run_length - phase
        stop = (first + run_length).minimum(length)
        writer = _WordWriter(thread, bits, walk.operands[0].placement == "straddling")
        with thread.loop(first.maximum(0), stop) as column:
            positions = cursor.locate(column, slice(-1, None), starts)
            sources = list(zip(walk.operands, positions, strict=True))[1:]
            value = step.on_values(*(load(thread, *source) for source in sources))
            following = (column + 1 < stop).select(positions[0] + cursor.strides[-1][0], 0)
            writer.put(positions[0], value, following)
    step.finish()


class _WordWriter:
    """Collects elements at rising positions, and writes each word once."""

    def __init__(self, thread: Thread, bits: int, straddles: bool) -> None:
        self._thread, self._element_mask, self._straddles = thread, (1 << bits) - 1, straddles
        self._mask, self._bits = (thread.variable(thread.constant(0, WORD_BITS)) for _ in range(2))

    def put(self, position: Value, value: Value, following: Value) -> None:
        """``following`` is the position of the next element, or 0 after the last."""
        index, shift, next_index = position // WORD_BITS, position % WORD_BITS, following // WORD_BITS
        mask = position.like(self._element_mask) << shift
        bits = value.resize(64) << shift & mask
        self._add(index, mask, bits, next_index)
        if self._straddles:
            with self._thread.when((mask >> WORD_BITS).ne(0)):
                self._add(index + 1, mask >> WORD_BITS, bits >> WORD_BITS, next_index)

    def _add(self, index: Value, mask: Value, bits: Value, next_index: Value) -> None:
        self._mask.value |= mask.resize(WORD_BITS)
        self._bits.value |= bits.resize(WORD_BITS)
        with self._thread.when(index.ne(next_index)):
            write_word(self._thread, index, self._mask.value, self._bits.value)
            self._mask.value = self._bits.value = self._thread.constant(0, WORD_BITS)
