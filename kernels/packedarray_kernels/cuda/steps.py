"""An expression in a kernel: on one value of each operand, or on whole words where it can be."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core import expression
from ..core.builder import Value
from ..core.element import Element
from ..core.evaluation import Result, evaluate
from ..core.expression import Expression
from ..core.layout import WORD_BITS
from ..core.programs import Operands
from ..core.words import evaluate_words, fits_words
from . import fields
from .launch import remembered
from .layout import KernelOperand, first_bit
from .memory import address, download, zeros
from .operands import load, load_group, load_values
from .thread import Thread


class Formula(NamedTuple):
    """An expression, and what each call needs to know of it."""

    root: Expression
    # The arrays, then the scalars. A kernel walks over them in this order.
    leaves: tuple[Expression, ...]
    # The slots of the lookup tables.
    tables: tuple[int, ...]
    can_fault: bool
    # The only leaf, if the expression does no more than wrap it.
    copied: Expression | None
    on_single_bits: Expression | None


@remembered
def formula_of(root: Expression) -> Formula:
    read = expression.operands(root)
    leaves = tuple(node for name in ("array", "scalar") for node in read if node.name == name)
    tables = tuple({node.slot: None for node in read if node.name == "lookup"})
    can_fault = any(node.can_fault for node in expression.nodes(root))
    source = root.arguments[0] if root.name == "wrap" and not can_fault else root
    return Formula(
        root, leaves, tables, can_fault, source if source in leaves else None, expression.on_single_bits(root)
    )


def lane_widths(root: Expression, group: int) -> list[int]:
    """The lanes in which a group fills whole words and can be computed, narrowest first. A word has two or more."""
    return [bits for bits in (1, 2, 4, 8, 16) if bits * group >= WORD_BITS and fits_words(root, bits)]


def cast(thread: Thread, value: Value, source: Element, target: Element) -> Value:
    """A value whose low bits are what the target stores."""
    root = expression.convert(expression.array(0, source), target)
    result = evaluate(root, thread, lambda node: value, least_bits=WORD_BITS, stored=True)
    return result.value.resize(fields.value_bits(target))


class Extras:
    """The origins that a `Step` reads in one call: its tables' and, if it ``checks``, a word's to set on a fault."""

    def __init__(self, formula: Formula, operands: Operands, checks: bool) -> None:
        self._flags = [zeros((1,), np.uint32)] if checks else []
        self.origins = [*(first_bit(operands[slot]) for slot in formula.tables), *map(address, self._flags)]

    def faulted(self) -> bool:
        return any(download(flag)[0] for flag in self._flags)


class Step:
    """Loads a group of each leaf, and computes an expression on them."""

    def __init__(
        self, thread: Thread, root: Expression, operands: Sequence[KernelOperand], group: int, checks: bool
    ) -> None:
        self._thread, self._root, self._operands, self._group = thread, root, operands, group
        formula = formula_of(root)
        self._slots = [leaf.slot for leaf in formula.leaves]
        self._tables = {slot: thread.origin() for slot in formula.tables}
        self._flag = thread.origin() if checks else None
        self._faults = thread.variable(thread.constant(0, WORD_BITS))

    def values(self, positions: Sequence[Value], *, stored: bool) -> list[Value]:
        """The value of each element, or if it is to be ``stored``, its bits with anything above them."""
        sources = zip(self._slots, self._operands, positions, strict=True)
        loaded = {slot: load_values(self._thread, operand, at, self._group) for slot, operand, at in sources}
        reads = [partial(self._read, loaded, k) for k in range(self._group)]
        results = (evaluate(self._root, self._thread, read, least_bits=WORD_BITS, stored=stored) for read in reads)
        return [self._noted(result).resize(fields.value_bits(self._root.element)) for result in results]

    def words(self, positions: Sequence[Value], bits: int) -> list[Value]:
        """The values in lanes of one of the `lane_widths`. Bools are flags."""
        sources = zip(self._slots, self._operands, positions, strict=True)
        loaded = {slot: self._in_lanes(operand, at, bits) for slot, operand, at in sources}
        reads = [partial(self._read, loaded, k) for k in range(self._group * bits // WORD_BITS)]
        like = self._thread.constant(0, WORD_BITS)
        return [self._noted(evaluate_words(self._root, bits, like, read)) for read in reads]

    def finish(self) -> None:
        """Emit what a thread does after its last element."""
        if self._flag is not None:
            with self._thread.when(self._faults.value.ne(0)):
                self._thread.memory().store(self._flag // 4, self._thread.constant(1, WORD_BITS))

    def _in_lanes(self, operand: KernelOperand, position: Value, bits: int) -> list[Value]:
        if operand.uniform:
            return fields.repeat(load(self._thread, operand, position), bits, self._group)
        words = load_group(self._thread, operand, position, self._group)
        return fields.convert(words, operand.element, Element("u", bits), self._group)

    def _read(self, loaded: dict[int, list[Value]], k: int, node: Expression, codes: Value | None = None) -> Value:
        if codes is None:
            return loaded[node.slot][k]
        entry = node.element.unpacked
        index = self._tables[node.slot] // entry.bits + codes.resize(64)
        return fields.interpret(self._thread.memory(entry.bits).load(index), entry)

    def _noted(self, result: Result) -> Value:
        for fault in result.faults:
            self._faults.value |= (fault.ne(0) if fault.bits > WORD_BITS else fault).resize(WORD_BITS)
        return result.value
