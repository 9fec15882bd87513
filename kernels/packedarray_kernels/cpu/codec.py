"""Vector code that unpacks and packs a group of elements that starts on a byte.

A group is 32 or 64 elements. `decode` may read up to ``OVERREAD`` bytes past it, and `encode` writes
exactly its bytes. With ``big``, the stream and each element have their highest bit first.
"""

from __future__ import annotations

from ..core.builder import Value
from ..core.element import Element
from ..core.lanewise import repeated
from .vectors import Pointer, VectorBuilder

OVERREAD = 16
LARGEST_GROUP = 64


def group_size(widest_bits: int) -> int:
    """Enough elements to fill registers with the narrowest lanes, without spilling the widest."""
    return LARGEST_GROUP if widest_bits <= 16 else LARGEST_GROUP // 2


def decode(at: Pointer, element: Element, count: int, *, big: bool = False) -> Value:
    """``count`` elements, each extended to the lane of its unpacked type. A wide bool keeps its raw bits."""
    b, bits = at.builder, element.bits
    lane = Element("u", bits).unpacked.bits
    if bits == 1:
        return _single_bits(at, count).resize(8, signed=element.signed)
    if bits == lane and not big:
        return at.load(bits, count)
    if bits in (2, 4):
        fields = _spread(b, at.load(8, count * bits // 8), bits)
        sign = 1 << bits - 1
        return (fields ^ sign) - sign if element.signed else fields
    return _through_windows(at, element, count, big).resize(lane)


def _single_bits(at: Pointer, count: int) -> Value:
    """A condition for each bit."""
    b = at.builder
    if "+neon" not in b.features or count % 16:
        return b.recast(at.load(count), 1)
    # For NEON, LLVM would extract the bits one by one. Instead each byte goes to eight lanes, and each tests its own.
    repeated_bytes = b.shuffle(at.load(8, count // 8), (k // 8 for k in range(count)))
    return (repeated_bytes & b.vector((1 << k % 8 for k in range(count)), 8)).ne(0)


def _spread(b: VectorBuilder, data: Value, bits: int) -> Value:
    """Give each field its own byte, by halving:  ....dcba -> ..dc..ba -> .d.c.b.a"""
    value = data.resize(64 // bits)
    period, filled = value.bits, 8
    while filled > bits:
        period, filled = period // 2, filled // 2
        value = (value | value << period - filled) & repeated((1 << filled) - 1, period, value.bits)
    return b.recast(value, 8)


def _through_windows(at: Pointer, element: Element, count: int, big: bool) -> Value:
    """Shuffle the bytes that hold each element into a lane, shift it to the top, then back to the bottom."""
    b, bits = at.builder, element.bits
    window = next(w for w in (16, 32, 64) if all(k * bits % 8 + bits <= w for k in range(8)))
    # Byte shuffles are cheap only within 16 bytes, so each run of lanes gets a load of its own.
    per_load = next(n for n in (256 // window, 128 // window) if n * bits + (7 if n * bits % 8 else 0) <= 128)
    order = range(window // 8)[:: -1 if big else 1]
    parts = []
    for first in range(0, count, per_load):
        base = first * bits // 8
        picks = [min(k * bits // 8 - base + j, 15) for k in range(first, first + per_load) for j in order]
        parts.append(b.shuffle((at + base).load(8, 16), picks))
    starts = [k * bits % 8 for k in range(count)]
    top = b.recast(b.join(parts), window) << b.vector((s if big else window - bits - s for s in starts), window)
    return top.ashr(window - bits) if element.signed else top >> window - bits


def stores_whole_vectors(bits: int, count: int) -> bool:
    """Whether `encode` makes one store of a multiple of 16 bytes, which can therefore stream."""
    return bits & bits - 1 == 0 and bits * count % 128 == 0


def encode(at: Pointer, values: Value, bits: int, *, big: bool = False, streaming: bool = False) -> None:
    """Store the low ``bits`` bits of each lane."""
    b, count = at.builder, values.lanes
    if bits == 1:
        at.store(b.recast(values.resize(1), count))
        return
    values = values.resize(Element("u", bits).unpacked.bits)
    if bits == values.bits and not big:
        at.store(values, streaming=streaming)
        return
    per_store = max(8, 128 // values.bits)
    if big:  # The big stream of some elements is the little stream of them in reverse, read backwards.
        values = b.shuffle(values, (k ^ per_store - 1 for k in range(count)))
    merged, filled = _merge(b, values & (1 << bits) - 1, bits)
    if filled == 8:
        at.store(merged.resize(8), streaming=streaming)
        return
    size = per_store * bits // 8
    pieces = _close_gaps(b, merged, filled, size, big)
    # A store of a power-of-two size is one instruction. The next piece overwrites the excess.
    for k, piece in enumerate(pieces):
        length = size if k == len(pieces) - 1 else 1 << (size - 1).bit_length()
        (at + k * size).store(b.shuffle(piece, range(length)))


def _merge(b: VectorBuilder, value: Value, filled: int) -> tuple[Value, int]:
    """Join neighbouring lanes until they hold whole bytes, or are 64 bits wide:  ..b ..a -> ....ba"""
    if filled == 31:  # Two of these, shifted to their place in a byte, would not fit in 64 bits.
        return value.resize(64), filled
    while filled % 8 and value.bits < 64:
        lane = value.bits
        if lane == 8 or (lane == 16 and filled < 15):
            value = b.multiply_pairs(b.vector([1, 1 << filled] * (value.lanes // 2), lane), value)
        else:
            wide, ones = b.recast(value, 2 * lane), (1 << filled) - 1
            value = wide & ones | wide >> lane - filled & ones << filled
        filled *= 2
    return value, filled


def _close_gaps(b: VectorBuilder, value: Value, filled: int, size: int, backwards: bool) -> list[Value]:
    """Vectors whose first ``size`` bytes are the filled bits of successive lanes, end to end."""
    lane_bytes, per_piece = value.bits // 8, size * 8 // filled
    data = b.recast(value << b.vector((k * filled % 8 for k in range(value.lanes)), value.bits), 8)
    # A byte may take bits from two lanes, so the even and the odd lanes are placed apart, then joined by OR.
    layers = [[-1] * size for _ in range(2 if filled % 8 else 1)]
    for k in range(per_piece):
        first, last = k * filled // 8, ((k + 1) * filled - 1) // 8
        layers[k % len(layers)][first : last + 1] = range(k * lane_bytes, k * lane_bytes + last + 1 - first)
    width = per_piece * lane_bytes
    result = data.like(0)
    for layer in layers:
        picks = layer[:: -1 if backwards else 1] + [-1] * (width - size)
        result |= b.shuffle(data, (p if p < 0 else p + s for s in range(0, data.lanes, width) for p in picks))
    return b.cut(result, width)


def reverse_fields(b: VectorBuilder, word: Value, bits: int) -> Value:
    """Change the bit order of a stream whose 1-, 2-, 4- or 8-bit elements never cross a byte."""
    if bits == 1:
        return b.recast(b.reverse_bits(b.recast(word, 8)), word.bits)
    for half in (4, 2):
        if half >= bits:
            low = repeated((1 << half) - 1, 2 * half, word.bits)
            word = (word & low) << half | word >> half & low
    return word
