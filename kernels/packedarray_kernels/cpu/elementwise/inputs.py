"""Evaluates an expression on a loop's streams, a group of elements or a vector of words at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...core import lanewise
from ...core.builder import Value
from ...core.element import Element
from ...core.expression import Expression, nodes, operands
from ...core.shapes import WORD_BITS
from ...emit.evaluation import Result, evaluate, needs_only_low_bits, widths
from ...emit.planes import evaluate_planes, fits_planes
from ...emit.words import evaluate_words, fits_runs, fits_words
from ..simd import codec, tables
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder

VECTOR_WORDS = CACHE_LINE // 4
VECTOR_BITS = 8 * CACHE_LINE
VECTOR_RUNS = CACHE_LINE // 8
GROUP_PAIRS = codec.LARGEST_GROUP // 2


def fetch(stream: Pointer, index: Value, byte_count: int, ahead: Value | None = None) -> Pointer:
    """The address of the group with this index, where each has so many bytes.

    Later groups are prefetched, or else what lies so many bytes ``ahead``.
    """
    at = stream + index * byte_count
    if ahead is None:
        at.fetch_ahead(byte_count)
    else:
        (at + ahead).prefetch(byte_count)
    return at


def group_size(root: Expression) -> int:
    """How many unpacked elements are evaluated at a time."""
    return codec.group_size(max(root.element.bits, *widths(root).values()))


def lane_bits(root: Expression) -> int | None:
    """The width that all the arrays share, if the expression can be evaluated on whole words of them."""
    array_bits = {node.element.bits for node in operands(root) if node.name == "array"} or {root.element.bits}
    bits = array_bits.pop()
    return bits if not array_bits and (fits_words(root, bits) or (bits == 1 and fits_planes(root))) else None


def run_length(b: VectorBuilder, root: Expression) -> int | None:
    """How many elements `Inputs.runs` takes in each lane, if that is the fastest way to the results."""
    bits = root.element.bits
    array_bits = {node.element.bits for node in operands(root) if node.name == "array"}
    # With VBMI, unpacking costs less than arithmetic on whole words does.
    if bits not in (3, 5, 6, 7) or array_bits != {bits} or b.picks_bytes or not fits_runs(root, bits):
        return None
    return 8 * (8 // bits)


def fits_pairs(b: VectorBuilder, root: Expression) -> bool:
    """Whether `Inputs.pairs` is the fastest way to the results: they are exact sums, one bit wider than each array."""

    def fits(node: Expression) -> bool:
        if node.element.kind not in "iu":
            return False
        if node.name == "array":
            return node.element.bits in (3, 4, 5, 6) and node.element.bits + 1 == root.element.bits and not node.is_big
        if node.name == "wrap":
            return node.element.min <= node.arguments[0].low and node.arguments[0].high <= node.element.max
        return node.name in ("scalar", "constant", "add", "subtract")

    return b.has_only_avx2 and any(node.name == "array" for node in operands(root)) and all(map(fits, nodes(root)))


def field_bits(b: VectorBuilder, root: Expression) -> int | None:
    """The width that all the arrays share, if it is 2 or 4 and `Inputs.fields` is the fastest way to the results."""
    array_bits = {node.element.bits for node in operands(root) if node.name == "array"}
    bits = min(array_bits, default=0)
    # Wider results than these are joined faster from unpacked groups.
    widest = {2: 4, 4: 4 if b.picks_bytes else 7}.get(bits, 0)
    narrow = bits <= root.element.bits <= widest and max(widths(root).values()) <= 16
    return bits if narrow and len(array_bits) == 1 else None


@dataclass(frozen=True, slots=True)
class _Differences(codec.Roomy):
    """Two streams, read as one whose bits are set where they differ."""

    other: Pointer

    def __add__(self, byte_count: Value | int) -> _Differences:
        return _Differences(self.builder, (self.raw + byte_count).handle, self.other + byte_count)

    def load(self, bits: int, lanes: int = 1) -> Value:
        return self.raw.load(bits, lanes) ^ self.other.load(bits, lanes)


def _compares_streams(root: Expression) -> bool:
    """Whether it asks if two arrays of one type are equal, at a width that takes long to unpack."""
    if root.name not in ("equal", "not_equal"):
        return False
    first, second = root.arguments
    are_plain = all(node.name == "array" and not node.is_big for node in root.arguments)
    return are_plain and first != second and first.element is second.element and first.element.bits.bit_count() > 1


class Inputs:
    """The operands of an expression. ``slot_value(slot)`` gives an address or a scalar, and is called once, here.

    If the streams are ``roomy``, a `codec.MARGIN` before each may be read. With the ``distances`` of `neighbours`, only
    `values` can be used, for each group in turn. It then reads one group ahead. For a loop that does not simply go up
    through its streams, ``ahead(slot)`` gives the distance in bytes to prefetch at.
    """

    def __init__(
        self,
        b: VectorBuilder,
        root: Expression,
        slot_value: Callable[[int], Value],
        *,
        roomy: bool = False,
        distances: Sequence[int] = (),
        ahead: Callable[[int], Value] | None = None,
    ) -> None:
        self._roomy, self._ahead = roomy, ahead
        self.b = b
        self.root = root
        self.group = group_size(root)
        self._given = {node.slot: slot_value(node.slot) for node in operands(root)}
        self._arrays = [node for node in operands(root) if node.name == "array"]
        self.distances = distances
        if distances:
            self._unpacked = b.variable(self._decoded(self._arrays[0], b.integer(0)))

    @property
    def addresses(self) -> list[Value]:
        return [self._given[node.slot] for node in self._arrays]

    def evaluate(self, arrays: Mapping[int, Value], lanes: int, *, least_bits: int = 8, stored: bool = True) -> Result:
        """The result for a vector of unpacked elements from each array, which are given by slot."""

        def load(node: Expression, codes: Value | None = None) -> Value:
            given = self._given[node.slot]
            element = node.element
            if codes is not None:
                return tables.entries(self.b.pointer(given), element.bits, node.arguments[0].high + 1, codes)
            if node.name == "scalar":
                return self.b.splat(given.resize(element.unpacked.bits), lanes)
            return arrays[node.slot].ne(0) if element.boolean else arrays[node.slot]

        return evaluate(self.root, self.b, load, lanes=lanes, least_bits=least_bits, stored=stored)

    def _group_at(self, node: Expression, index: Value, byte_count: int) -> Pointer:
        ahead = self._ahead(node.slot) if self._ahead else None
        at = fetch(self.b.pointer(self._given[node.slot]), index, byte_count, ahead)
        if node.is_big:
            return codec.BigStream.at(at, node.element.bits)
        return codec.Roomy(self.b, at.handle) if self._roomy else at

    def _start(self, array: Expression, index: Value) -> Pointer:
        return self._group_at(array, index, array.element.bits * self.group // 8)

    def _decoded(self, array: Expression, index: Value) -> Value:
        """A group of an array, perhaps already in the narrowest lanes in which any node computes with it."""
        users = [bits for node, bits in widths(self.root).items() if array in node.arguments]
        return codec.decode(self._start(array, index), array.element, self.group, min(users, default=8))

    def values(self, index: Value, *, stored: bool = False) -> Result:
        """The result for the group of elements with this index."""
        if self.distances:
            following = self._decoded(self._arrays[0], index + 1)
            both, self._unpacked.value = self.b.join([self._unpacked.value, following]), following
            firsts = {node.slot: self.distances[node.slot] for node in self._arrays}
            arrays = {slot: self.b.shuffle(both, range(first, first + self.group)) for slot, first in firsts.items()}
        elif self._roomy and _compares_streams(self.root):  # Only their differences need to be unpacked.
            first, second = self._arrays
            differences = _Differences(self.b, self._start(first, index).handle, self._start(second, index))
            found = codec.decode(differences, Element("u", first.element.bits), self.group)
            arrays = {first.slot: found, second.slot: found.like(0)}
        else:
            arrays = {node.slot: self._decoded(node, index) for node in self._arrays}
        return self.evaluate(arrays, self.group, stored=stored)

    def fields(self, index: Value, bits: int) -> Iterator[Result]:
        """For the vector of bytes with this index: the results for the lowest field of each byte, and so on up.

        Elements stay in the bytes that they came in, so that nothing is shuffled.
        """
        words = {node: self._group_at(node, index, CACHE_LINE).load(WORD_BITS, VECTOR_WORDS) for node in self._arrays}
        for shift in range(0, 8, bits):
            fields = {node: self.b.recast(word >> shift, 8) & node.element.mask for node, word in words.items()}
            if not needs_only_low_bits(self.root, bits):
                fields = {node: codec.extended(self.b, field, node.element) for node, field in fields.items()}
            yield self.evaluate({node.slot: field for node, field in fields.items()}, CACHE_LINE)

    def words(self, index: Value, bits: int, word_bits: int = WORD_BITS) -> Result:
        """The result for the vector of words with this index."""

        def load(node: Expression) -> Value:
            return self._group_at(node, index, CACHE_LINE).load(word_bits, VECTOR_BITS // word_bits)

        return self.on_words(load, bits, word_bits)

    def runs(self, index: Value, length: int, mirrored: bool) -> Result:
        """The result for the vector with this index, each of whose 64-bit lanes starts with ``length`` elements.

        They fill whole bytes, so one shuffle of bytes gets them there, and they are never unpacked. That leaves a big
        array's elements in the order of `codec.mirror_elements`, which is also that of a ``mirrored`` result.
        """
        bits = self.root.element.bits
        like = self.b.constant(0, 64, VECTOR_RUNS)
        # Elements need only be in the same order in every array, so the order that takes the fewest changes is used.
        orders = [mirrored, *(node.is_big for node in self._arrays)]
        working = 2 * sum(orders) > len(orders)

        def in_order(runs: Value, other: bool) -> Value:
            return runs if other == working else codec.mirror_elements(runs, bits)

        def load(node: Expression) -> Value:
            if node.name != "array":
                return self._in_every_lane(self._given[node.slot], bits, like)
            at = self._group_at(node, index, VECTOR_RUNS * length * bits // 8)
            runs = codec.load_runs(at.raw if node.is_big else at, length * bits, VECTOR_RUNS)
            return in_order(codec.mirror_bytes(self.b, runs, bits) if node.is_big else runs, node.is_big)

        # The padding after the last element may fault. In the mirrored order, it lies below real elements.
        value, faults = evaluate_words(self.root, bits, like, load, faults_spread=not working)
        return Result(
            in_order(value, mirrored), [in_order(fault, False) & (1 << length * bits) - 1 for fault in faults]
        )

    def pairs(self, index: Value) -> Value:
        """The results for the group with this index, packed two to a lane.

        A lane holds the number ``first + second * 2**bits``. Adding such numbers adds both elements at once.
        """
        bits = self.root.element.bits
        both = 1 + (1 << bits)
        like = self.b.constant(0, Element("u", 2 * bits).unpacked.bits, GROUP_PAIRS)
        sums: dict[Expression, Value] = {}
        for node in nodes(self.root):
            element = node.element
            terms = [sums[argument] for argument in node.arguments]
            if node.name == "array":
                pair = Element("u", 2 * element.bits)
                stored = codec.decode(self._group_at(node, index, pair.bits * GROUP_PAIRS // 8), pair, GROUP_PAIRS)
                if stored.bits < like.bits:  # Widening is free only straight from memory, so it must come first.
                    stored = self.b.opaque(stored.resize(like.bits))
                unsigned = stored ^ lanewise.repeated(-element.min, element.bits, pair.bits)
                second = self.b.opaque(unsigned & element.mask << element.bits)  # Adding it again moves it up a bit.
                sums[node] = unsigned + second + element.min * both
            elif node.name == "scalar":
                sums[node] = self.b.splat(self._given[node.slot].resize(like.bits) * both, GROUP_PAIRS)
            elif node.name == "constant":
                sums[node] = like.like(node.low * both)
            else:
                sums[node] = terms[0] - terms[1] if node.name == "subtract" else sum(terms[1:], terms[0])
        # A negative first element has borrowed from the second. Making both unsigned pays that back.
        bias = -self.root.element.min * both
        return (sums[self.root] + bias) ^ bias

    def _in_every_lane(self, scalar: Value, bits: int, like: Value) -> Value:
        field = scalar.resize(like.bits) & (1 << bits) - 1
        return self.b.splat(field * lanewise.repeated(1, bits, like.bits), like.lanes)

    def on_words(self, words: Callable[[Expression], Value], bits: int, word_bits: int = WORD_BITS) -> Result:
        """The result where ``words(node)`` gives a vector of words from each array."""
        like = self.b.constant(0, word_bits, VECTOR_BITS // word_bits)

        def load(node: Expression, plane: int = 0) -> Value:
            if node.name == "array":
                return words(node)
            return self._in_every_lane(self._given[node.slot] >> plane, bits, like)

        if fits_words(self.root, bits):
            return evaluate_words(self.root, bits, like, load)
        return Result(evaluate_planes(self.root, like, load), [])
