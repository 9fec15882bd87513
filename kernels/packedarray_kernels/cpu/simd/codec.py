"""Vector code that unpacks and packs a group of elements that starts on a byte.

A group is 32 or 64 elements. `decode` may read up to ``OVERREAD`` bytes past it, and `encode` writes exactly its
bytes. Nothing is read past a group whose width is a power of two. Either takes a `BigStream` in place of a pointer,
and either is quicker when it is given a `Roomy` one, which loosens these limits.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...core.builder import Value
from ...core.element import Element, round_up_to_power_of_two
from ...core.lanewise import repeated
from ...core.shapes import period
from ...emit.llvm import swap_bytes
from .vectors import Pointer, VectorBuilder

OVERREAD = 32
MARGIN = 16
OVERWRITE = 32
LARGEST_GROUP = 64
SHUFFLE_BYTES = 16  # Without VBMI, byte shuffles are cheap only within this many bytes.


class Roomy(Pointer):
    """A group's address, where `decode` may read ``MARGIN`` bytes before, or `encode` spoil ``OVERWRITE`` after."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class BigStream(Pointer):
    """The address of elements of this many ``bits``, with the highest bit first.

    If the width is a power of two, loads and stores change the order, so that any code can use them. At other widths
    only `decode` and `encode` can.
    """

    bits: int

    @classmethod
    def at(cls, pointer: Pointer, bits: int) -> BigStream:
        return cls(pointer.builder, pointer.handle, bits)

    def __add__(self, byte_count: Value | int) -> BigStream:
        return self.at(self.raw + byte_count, self.bits)

    def load(self, bits: int, lanes: int = 1) -> Value:
        return self._reordered(self.raw.load(bits, lanes))

    def store(self, value: Value, *, streaming: bool = False) -> None:
        self.raw.store(self._reordered(value), streaming=streaming)

    def _reordered(self, data: Value) -> Value:
        assert not needs_codec(self), "elements of this width cannot be reordered in a register"
        b = self.builder
        if self.bits == 1:
            return b.recast(b.reverse_bits(b.recast(data, 8)), data.bits)
        if self.bits >= 8:
            return b.recast(swap_bytes(b.recast(data, self.bits)), data.bits)
        return b.recast(mirror_elements(b.recast(data, 32), self.bits), data.bits)


class _Layer(NamedTuple):
    """Bytes in equal pieces, and for each byte that a piece stores, which of its own that takes, or -1 for none."""

    data: Value
    picks: list[int]


def mirror_elements(words: Value, bits: int) -> Value:
    """Reverse the elements within each period, which is the fewest that fill whole bytes:  dcba -> cdab -> abcd

    With `mirror_bytes` that changes the bit order, as a big stream is a little one read backwards. Where a word has
    spare bits, a swap takes one shift and not two: the low half jumps over the high one, so the whole drifts up.
    """
    period_bits = period(bits, 8) * bits
    spare = words.bits % period_bits
    drift = 0
    half = bits
    while half < period_bits:
        low = repeated((1 << half) - 1, 2 * half, words.bits - spare) << drift
        is_last = 2 * half == period_bits
        moved = -drift if is_last or drift + half > spare else half
        words = (words & low) << half + moved | (words & low << half) >> half - moved
        drift += moved
        half *= 2
    return words


def mirror_bytes(b: VectorBuilder, runs: Value, bits: int) -> Value:
    """Reverse the bytes within each period of some 64-bit lanes."""
    size = period(bits, 8) * bits // 8
    order = [start + k for start in range(0, 8 // size * size, size) for k in reversed(range(size))]
    order += range(len(order), 8)
    return b.recast(b.shuffle(b.recast(runs, 8), (8 * lane + k for lane in range(runs.lanes) for k in order)), 64)


def needs_codec(at: Pointer) -> bool:
    """Whether only `decode` and `encode` can use a pointer."""
    return isinstance(at, BigStream) and at.bits.bit_count() > 1


def _unwrapped(at: Pointer, bits: int) -> tuple[Pointer, bool]:
    """A pointer that can load and store, and whether what it moves has the highest bit first."""
    if isinstance(at, BigStream) and needs_codec(at):
        assert at.bits == bits
        return at.raw, True
    return at, False


def group_size(widest_bits: int) -> int:
    """Enough elements to fill registers with the narrowest lanes, without spilling the widest."""
    return LARGEST_GROUP if widest_bits <= 16 else LARGEST_GROUP // 2


def decode(at: Pointer, element: Element, count: int, wanted_bits: int = 8) -> Value:
    """``count`` elements, each extended to the lane of its unpacked type. A wide bool keeps its raw bits.

    If the caller will widen them to ``wanted_bits``, they may come in wider lanes already.
    """
    b = at.builder
    bits = element.bits
    lane = Element("u", bits).unpacked.bits
    at, big = _unwrapped(at, bits)
    if bits == 1:
        return _single_bits(at, count).resize(8, signed=element.signed)
    if bits == lane:
        return at.load(bits, count)
    # A run is the elements that 64 bits of lanes hold. Only at 31 bits can it lie in more than eight bytes.
    if b.picks_bytes and not big and _fits_window(64 // lane * bits, 64):
        return _picked(at, element, count)
    if bits in (2, 4):
        fields = _spread(b, at.raw.load(8, count * bits // 8), bits, isinstance(at, BigStream))
        return extended(b, fields, element) if b.has_only_avx2 else (fields ^ -element.min) + element.min
    if b.has_only_avx2 and wanted_bits > lane:  # Widening lanes afterwards would take longer.
        lane = min(wanted_bits, 32)
    elif b.has_only_avx2 and bits < 8:
        return _by_pairs(at, element, count, big)
    return _through_windows(at, element, count, big, lane)


def _fits_window(run_bits: int, window: int) -> bool:
    """Whether each of a stream of runs lies within the ``window`` bits that start with its first byte."""
    return all(k * run_bits % 8 + run_bits <= window for k in range(8))


def extended(b: VectorBuilder, fields: Value, element: Element) -> Value:
    """The values of elements, from bytes that hold their bits below zeros."""
    # Without `opaque`, LLVM would turn this into shifts of bytes, which x86 lacks.
    return b.opaque(fields ^ -element.min) + element.min if element.signed else fields


def _picked(at: Pointer, element: Element, count: int) -> Value:
    """Shuffle each run's bytes into 64 bits of a register, where each byte can take eight bits from any place."""
    b = at.builder
    bits = element.bits
    lane = element.unpacked.bits
    per_register, per_run = min(count, 512 // lane), 64 // lane
    size = per_register * bits // 8
    loaded = round_up_to_power_of_two(size)
    runs = range(0, per_register * bits, per_run * bits)
    picks = [min(run // 8 + k, loaded - 1) for run in runs for k in range(8)]
    below = lane - bits if element.signed else 0  # A signed element goes to the top of its lane, to be shifted down.
    places = [run % 8 + k * bits - below + byte for run in runs for k in range(per_run) for byte in range(0, lane, 8)]
    registers = (b.shuffle((at + start).load(8, loaded), picks) for start in range(0, count * bits // 8, size))
    fields = b.recast(b.join([b.pick_bytes(register, places) for register in registers]), lane)
    return fields.ashr(below) if element.signed else fields & element.mask


def _single_bits(at: Pointer, count: int) -> Value:
    """A condition for each bit."""
    b = at.builder
    big = isinstance(at, BigStream)
    lacks_mask_registers = "+neon" in b.features or b.has_only_avx2
    if not big and (not lacks_mask_registers or count % 16):
        return b.recast(at.load(count), 1)
    # Without mask registers, or in the other order, LLVM would extract the bits one by one. Instead each byte goes to
    # eight lanes, and each tests its own.
    repeated_bytes = b.shuffle(at.raw.load(8, count // 8), (k // 8 for k in range(count)))
    return (repeated_bytes & b.vector((128 >> k % 8 if big else 1 << k % 8 for k in range(count)), 8)).ne(0)


def _spread(b: VectorBuilder, data: Value, bits: int, big: bool) -> Value:
    """Give each field its own byte, by halving:  ....dcba -> ..dc..ba -> .d.c.b.a"""
    value = data.resize(64 // bits)
    period, filled = value.bits, 8
    while filled > bits:
        period, filled = period // 2, filled // 2
        halves = value >> filled | value << period if big else value | value << period - filled
        value = halves & repeated((1 << filled) - 1, period, value.bits)
    return b.recast(value, 8)


def _to_top(b: VectorBuilder, windows: Value, places: Iterable[int], bits: int, big: bool) -> Value:
    """Shift each lane up, so that it ends with the ``bits`` bits that lie at its place in the stream's order."""
    shifts = [place if big else windows.bits - bits - place for place in places]
    if windows.bits == 16 and b.has_only_avx2:  # Left to itself, LLVM may use a shift and a blend.
        return windows * b.opaque(b.vector((1 << shift for shift in shifts), 16))
    return windows << b.vector(shifts, windows.bits)


def _by_pairs(at: Pointer, element: Element, count: int, big: bool) -> Value:
    """Give each pair of elements 16 bits. Each goes to the top and then down to its own byte, which extends it."""
    b = at.builder
    bits = element.bits
    pairs = range(0, count * bits, 2 * bits)
    shares_window = _fits_window(2 * bits, 16)
    placed = []
    for k in (0, 1):
        skipped = 0 if shares_window else k * bits
        windows = b.recast(_window_bytes(at, pairs, 16, big, skipped), 16)
        places = ((pair + skipped) % 8 + k * bits - skipped for pair in pairs)
        top = _to_top(b, windows, places, bits, big)
        down = 16 - bits - 8 * k
        placed.append(b.recast(top.ashr(down) if element.signed else top >> down, 8))
    return b.shuffle(b.join(placed), (k + k % 2 * count for k in range(count)))


def _through_windows(at: Pointer, element: Element, count: int, big: bool, lane: int) -> Value:
    """Shuffle the bytes of a few elements into a wider lane, shift them to its top, and halve it to part them."""
    b = at.builder
    bits = element.bits
    # Halving down to bytes is quicker than narrowing lanes only with AVX2, or for int3 with AVX-512.
    halves = lane > 8 or ("+avx512bw" if element is Element("i", 3) else "+avx2") in b.features
    shared = [(window, window // lane * bits) for window in (16, 32, 64) if halves and window >= lane]
    alone = [(window, bits) for window in (16, 32, 64)]
    window, filled = next(choice for choice in shared + alone if _fits_window(choice[1], choice[0]))
    starts = range(0, count * bits, filled)
    windows = b.recast(_window_bytes(at, starts, window, big), window)
    top = _to_top(b, windows, (start % 8 for start in starts), filled, big)
    while filled > bits:
        half, filled = top.bits // 2, filled // 2
        if half == 8:  # Machines do not shift bytes, so these go straight to the bottom.
            first, second = (top >> 16 - bits, top << bits) if big else (top >> 16 - 2 * bits & element.mask, top)
            return extended(b, b.recast(first | second >> 8 - bits & element.mask << 8, 8), element)
        first, second = (top >> half, top << filled) if big else (top >> half - filled & (1 << half) - 1, top)
        top = b.recast(first | second & -1 << half, half)
    return (top.ashr(top.bits - bits) if element.signed else top >> top.bits - bits).resize(lane)


def _window_bytes(at: Pointer, starts: range, window: int, big: bool, skipped: int = 0) -> Value:
    """The ``window`` bits from the byte that is ``skipped`` bits after each start. One load gives 16 bytes of them."""
    b = at.builder
    per_load = 8 * SHUFFLE_BYTES // window
    order = range(window // 8)[:: -1 if big else 1]
    loads: list[Value] = []
    picks: list[int] = []
    base, least = 0, -MARGIN if isinstance(at, Roomy) else 0
    for first in range(0, len(starts), per_load):
        served = starts[first : first + per_load]
        is_first = len(loads) % 2 == 0
        if b.has_only_avx2 and served.start % 8 == served.stop % 8 == 0:  # Two loads that touch become one.
            base = max(served.stop // 8 - SHUFFLE_BYTES, least) if is_first else served.start // 8
        elif is_first or served.stop > 8 * (base + SHUFFLE_BYTES):  # A repeated load is a broadcast.
            base = served.start // 8
        firsts = [(start + skipped) // 8 - base for start in served]
        picks += [len(picks) + min(byte + k, SHUFFLE_BYTES - 1) for byte in firsts for k in order]
        loads.append((at + base).load(8, SHUFFLE_BYTES))
    # Left to itself, LLVM would make that broadcast a slow shuffle of a register, and not a part of the load.
    return b.shuffle(b.opaque(b.join(loads)) if b.has_only_avx2 and len(loads) > 1 else b.join(loads), picks)


def stores_whole_vectors(bits: int, count: int) -> bool:
    """Whether `encode` makes one store of a multiple of 16 bytes, which can therefore stream."""
    return bits & bits - 1 == 0 and bits * count % 128 == 0


def encode(at: Pointer, values: Value, bits: int, *, streaming: bool = False, masked: bool = False) -> None:
    """Store the low ``bits`` bits of each lane. If the lanes are ``masked``, their other bits are zero."""
    b = at.builder
    count = values.lanes
    at, big = _unwrapped(at, bits)
    if bits == 1:
        # A `BigStream` must not reverse these bits: LLVM would reverse all the conditions, and not each eight.
        values = b.shuffle(values, (k ^ 7 for k in range(count))) if isinstance(at, BigStream) else values
        at.raw.store(b.recast(values.resize(1), count))
        return
    values = values.resize(Element("u", bits).unpacked.bits)
    if bits == values.bits:
        at.store(values, streaming=streaming)
        return
    per_shuffle = max(period(bits, 8), 8 * SHUFFLE_BYTES // values.bits)  # They must fill whole bytes.
    per_store = min(count, 512 // values.bits) if b.picks_bytes else per_shuffle
    if big:  # The big stream of some elements is the little stream of them in reverse, read backwards.
        values = b.shuffle(values, (k ^ per_store - 1 for k in range(count)))
    values = values if masked else values & (1 << bits) - 1
    if values.bits == 16 and bits % 2 and "+avx2" in b.features:
        _store_layers(at, _heads_and_tails(b, values, bits, per_store), count // per_store, big)
        return
    in_own_lanes = b.has_only_avx2 and values.bits == 32 and bits % 4 and _fits_window(bits, 32)
    merged, filled = (values, bits) if in_own_lanes else _merge(b, values, bits)
    if filled == 8:
        at.store(merged.resize(8), streaming=streaming)
        return
    store_runs(at, merged, filled, count // per_store, big=big)


def load_runs(at: Pointer, run_bits: int, count: int) -> Value:
    """A lane of 64 bits for each run of whole bytes. Above its run, a lane may hold anything."""
    return at.builder.recast(_window_bytes(at, range(0, count * run_bits, run_bits), 64, big=False), 64)


def store_runs(at: Pointer, runs: Value, run_bits: int, piece_count: int, *, big: bool = False) -> None:
    """Store the low bits of each lane end to end, in so many pieces. Unless they are whole bytes, the rest is zero."""
    b = at.builder
    lane_bytes, per_piece = runs.bits // 8, runs.lanes // piece_count
    data = b.recast(runs << b.vector((k * run_bits % 8 for k in range(runs.lanes)), runs.bits), 8)
    # A byte may take bits from two lanes, so the even and the odd lanes are placed apart.
    layers = [_Layer(data, [-1] * (per_piece * run_bits // 8)) for _ in range(2 if run_bits % 8 else 1)]
    for k in range(per_piece):
        first, last = k * run_bits // 8, ((k + 1) * run_bits - 1) // 8
        layers[k % len(layers)].picks[first : last + 1] = range(k * lane_bytes, k * lane_bytes + last + 1 - first)
    _store_layers(at, layers, piece_count, big)


def _heads_and_tails(b: VectorBuilder, values: Value, bits: int, per_piece: int) -> list[_Layer]:
    """For 16-bit lanes. An element's tail lies in its last byte, and its head in the one or two bytes before."""
    starts = range(0, values.lanes * bits, bits)
    head_bits = [(start + bits - 1 & -8) - start for start in starts]
    heads = values * b.opaque(b.vector((1 << start % 8 for start in starts), 16))
    tails = b.multiply_high(values, b.vector((1 << 16 - length for length in head_bits), 16))
    layers = [_Layer(b.recast(part, 8), [-1] * (per_piece * bits // 8)) for part in (heads, tails)]
    for k, start in enumerate(starts[:per_piece]):
        first, last = start // 8, (start + bits - 1) // 8
        layers[0].picks[first:last] = range(2 * k, 2 * k + last - first)
        layers[1].picks[last] = 2 * k
    return layers


def _store_layers(at: Pointer, layers: list[_Layer], piece_count: int, big: bool) -> None:
    """Join the layers by OR, and store the pieces end to end."""
    b = at.builder
    size, width = len(layers[0].picks), layers[0].data.lanes // piece_count
    # A store of a power-of-two size is one instruction, and the next piece overwrites the excess. On x86 a last piece
    # with no room is two halves that overlap, because a masked store would stall the next load from the same array.
    is_roomy = isinstance(at, Roomy)
    in_halves = (b.picks_bytes or b.has_only_avx2) and not is_roomy
    half = round_up_to_power_of_two(size) // 2
    order = [*range(size)][:: -1 if big else 1]
    orders = [order] * (piece_count - 1) + [order[:half] + order[-half:] if in_halves else order]
    joined = layers[0].data.like(0)
    for data, picks in layers:
        by_piece = ([picks[k] for k in order] + [-1] * (width - len(order)) for order in orders)
        places = [p if p < 0 else p + k * width for k, piece in enumerate(by_piece) for p in piece]
        joined |= b.permute(data, places, zeros=len(layers) > 1)
    *pieces, last = b.cut(joined, width)
    parts = [(k * size, b.shuffle(piece, range(2 * half))) for k, piece in enumerate(pieces)]
    if in_halves:
        parts += zip((len(pieces) * size, piece_count * size - half), b.cut(last, half), strict=False)
    else:
        parts.append((len(pieces) * size, b.shuffle(last, range(2 * half if is_roomy else size))))
    for start, part in parts:
        (at + start).store(part)


def _merge(b: VectorBuilder, value: Value, filled: int) -> tuple[Value, int]:
    """Join neighbouring lanes until they hold whole bytes, or are 64 bits wide:  ..b ..a -> ....ba"""
    if filled == 31:  # Two of these, shifted to their place in a byte, would not fit in 64 bits.
        return value.resize(64), filled
    while filled % 8 and value.bits < 64:
        lane = value.bits
        if lane == 8 or (lane == 16 and filled < 15):
            value = b.multiply_pairs(b.vector([1, 1 << filled] * (value.lanes // 2), lane), value)
        elif b.has_only_avx2:  # Lanes can each be shifted by their own amount.
            touching = value << b.vector([lane - filled, 0] * (value.lanes // 2), lane)
            value = b.recast(touching, 2 * lane) >> lane - filled
        else:
            wide = b.recast(value, 2 * lane)
            second = wide >> lane - filled
            # With AVX-512 this choice is one instruction, unless LLVM can see the mask.
            value = second ^ (second ^ wide) & b.opaque(wide.like((1 << filled) - 1))
        filled *= 2
    return value, filled
