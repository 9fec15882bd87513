"""Store an expression.

A thread owns the words that it writes. Only a word that also holds bits outside the target needs atomics.
"""

from __future__ import annotations

import math

from ..core.builder import Value
from ..core.device import View
from ..core.element import Element, round_up_to_power_of_two
from ..core.expression import Expression
from ..core.layout import WORD_BITS
from ..core.programs import Operands
from . import fields
from .launch import launch, threads_sharing
from .layout import VECTOR_BITS, JointAxis, Traversal, describe, period, phase_factor
from .operands import Cursor, load_group, store, store_group, write_word
from .steps import Extras, Formula, Step, formula_of, lane_widths
from .streams import in_turn
from .thread import Thread


def run(formula: Formula, operands: Operands, target: View, *, checks: bool = False, stores: bool = True) -> bool:
    """Give False if it ``checks``, and a node refused a value. Only checking waits for the device."""
    if 0 in target.shape:
        return True
    root, bits = formula.root, target.element.bits
    elements = [node.element for node in (root, *formula.leaves)]
    geometry, origins = describe(target.shape, elements, [target, *(operands[leaf.slot] for leaf in formula.leaves)])
    geometry, extras = geometry.simplified(), Extras(formula, operands, checks)
    *outer, inner = geometry.axes
    if formula.on_single_bits and VECTOR_BITS % bits and {*inner.strides} == {bits}:
        # Dense rows of an awkward width are rows of bits, which fill 16 bytes evenly.
        root, bits, inner = formula.on_single_bits, 1, JointAxis(inner.length * bits, (1,) * len(elements))
        geometry = geometry._replace(elements=(root.element,) * len(elements), axes=(*outer, inner))
    # A group is 16 bytes of the widest operand, so that a warp moves it in one piece, and is whole target words.
    widest = max(bits, *inner.strides)
    group = max(VECTOR_BITS // round_up_to_power_of_two(widest), period(widest), period(bits))
    with in_turn(target, *operands) as gpu:
        for walk, part in geometry.split(group, writes=stores):
            *rows, length = part.shape
            in_runs = stores and walk.group == 1 and walk.operands[0].placement != "whole"
            count = math.prod(rows) * (-(-(length - 1) // period(bits)) + 1 if in_runs else length)
            emit = _map_runs if in_runs else _map_groups if stores else _check_groups
            arguments = [count, *part.arguments]
            launch(gpu, emit, (walk, root, checks), threads_sharing(gpu, count), arguments, origins + extras.origins)
    return not extras.faulted()


def _begin(thread: Thread, walk: Traversal, root: Expression, checks: bool) -> tuple[Value, Cursor, Step]:
    return thread.argument(), Cursor(thread, walk), Step(thread, root, walk.operands[1:], walk.group, checks)


def _map_groups(thread: Thread, walk: Traversal, root: Expression, checks: bool, stores: bool = True) -> None:
    """A thread takes a group at a time, or one element that the machine can store by itself."""
    (count, cursor, step), element, copied = _begin(thread, walk, root, checks), root.element, formula_of(root).copied
    lanes = [Element(root.exact.kind, bits) for bits in lane_widths(root, walk.group)]
    lanes = [lane for lane in lanes if fields.convertible(lane, element)]
    with thread.share_of(count) as index:
        position, *positions = cursor.locate(index)
        if walk.group == 1:
            words = step.values(positions, stored=True)
        elif copied and fields.convertible(copied.element, element):
            words = load_group(thread, walk.operands[1], positions[0], walk.group)
            words = fields.convert(words, copied.element, element, walk.group)
        elif lanes:
            # A flag becomes 0 or 1, which converts like any unsigned value.
            bits = lanes[0].bits
            words = [word >> bits - 1 if element.boolean else word for word in step.words(positions, bits)]
            words = fields.convert(words, lanes[0], Element("u", element.bits), walk.group)
        else:
            words = fields.join(step.values(positions, stored=True), element.bits)
        if stores and walk.group == 1:
            store(thread, walk.operands[0], position, words[0])
        elif stores:
            store_group(thread, walk.operands[0], position, words)
    step.finish()


def _check_groups(thread: Thread, walk: Traversal, root: Expression, checks: bool) -> None:
    _map_groups(thread, walk, root, checks, stores=False)


def _map_runs(thread: Thread, walk: Traversal, root: Expression, checks: bool) -> None:
    """A thread takes a run of elements at a time, which in a dense row starts and ends on word boundaries.

    Any strides work. No element has two owners, so a source may be the target itself.
    """
    count, cursor, step = _begin(thread, walk, root, checks)
    bits, length = root.element.bits, cursor.shape[-1]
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
            (value,) = step.values(positions[1:], stored=True)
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
