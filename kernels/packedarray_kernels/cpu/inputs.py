"""An expression on a step's streams, a group of elements or a vector of words at a time."""

from __future__ import annotations

from collections.abc import Callable

from ..core import lanewise
from ..core.builder import Value
from ..core.evaluation import Result, evaluate, widths
from ..core.expression import Expression, operands
from ..core.layout import WORD_BITS
from ..core.words import evaluate_words, fits_words
from . import codec
from .vectors import CACHE_LINE, PREFETCH_BYTES, Pointer, VectorBuilder

VECTOR_WORDS = CACHE_LINE // 4
VECTOR_BITS = 8 * CACHE_LINE


def fetch(stream: Pointer, index: Value, byte_count: int) -> Pointer:
    """The address of a group of this many bytes. It asks for those further on too."""
    (stream + index * byte_count + PREFETCH_BYTES).prefetch(byte_count)
    return stream + index * byte_count


def group_size(root: Expression) -> int:
    return codec.group_size(max(root.element.bits, *widths(root).values()))


def lane_bits(root: Expression) -> int | None:
    """The width of the lanes in which whole words give an expression, if its arrays all have one such."""
    array_bits = {node.element.bits for node in operands(root) if node.name == "array"} or {root.element.bits}
    bits = array_bits.pop()
    return bits if not array_bits and fits_words(root, bits) else None


class Inputs:
    """``slot_value(slot)`` is a stream's address, or a scalar. Each is read here, outside the step's loop."""

    def __init__(self, b: VectorBuilder, root: Expression, slot_value: Callable[[int], Value]) -> None:
        self.b, self.root, self.group = b, root, group_size(root)
        self._given = {node.slot: slot_value(node.slot) for node in operands(root)}

    def values(self, index: Value, *, stored: bool = False) -> Result:
        """The group of elements with this number."""
        b = self.b

        def load(node: Expression) -> Value:
            given, element = self._given[node.slot], node.element
            if node.name == "scalar":
                return b.splat(given.resize(element.unpacked.bits), self.group)
            at = fetch(b.pointer(given), index, element.bits * self.group // 8)
            values = codec.decode(at, element, self.group)
            return values.ne(0) if element.boolean else values

        return evaluate(self.root, b, load, lanes=self.group, stored=stored)

    def words(self, index: Value, bits: int) -> Result:
        """The vector of words with this number."""

        def load(node: Expression) -> Value:
            given = self._given[node.slot]
            if node.name == "array":
                return fetch(self.b.pointer(given), index, CACHE_LINE).load(WORD_BITS, VECTOR_WORDS)
            in_every_lane = (given.resize(WORD_BITS) & (1 << bits) - 1) * lanewise.repeated(1, bits, WORD_BITS)
            return self.b.splat(in_every_lane, VECTOR_WORDS)

        return evaluate_words(self.root, bits, self.b.constant(0, WORD_BITS, VECTOR_WORDS), load)
