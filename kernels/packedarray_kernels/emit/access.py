"""One element of a view in LLVM, by its bit position: the emulation, given the right kind of word."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..core import emulation
from ..core.builder import AtomicOp, Memory, Value
from ..core.element import Element
from ..core.lanewise import repeated
from ..core.shapes import MAX_BITS, Placement, StoreMode
from .llvm import LlvmBuilder, LlvmMemory, integer_type, swap_bytes

_WINDOW_BITS = 64
# For an index that may not be a loop's counter. Not 32 or 64: where a vector's lanes have different windows, LLVM would
# load those with x86's gathers, which on many processors take three times as long as single loads.
_UNGATHERED_WIDTHS = (16, 40, 48, 56)


def _reach(span: int) -> int:
    """The bits that a load from a byte must have to cover any of a row's runs of ``span`` bits, wherever it starts."""
    return 7 + (8 - math.gcd(span, 8)) + span


def _rotated(b: LlvmBuilder, direction: str, word: Value, count: Value) -> Value:
    """64 bits rotated to the left ("l") or right ("r"), by a count modulo 64."""
    return b.wrap(b.call(f"llvm.fsh{direction}.i64", integer_type(64), word.handle, word.handle, count.handle))


class _Mirrored:
    """Words as if all their bytes lay in reverse order, ending at bit `MAX_BITS`.

    A stream with the highest bit first is then an ordinary one that runs backwards, so the emulation serves it too.
    """

    def __init__(self, words: LlvmMemory) -> None:
        self._words = words
        self.word_bits = words.word_bits

    def _index(self, index: Value) -> Value:
        return MAX_BITS // self.word_bits - 1 - index

    def load(self, index: Value) -> Value:
        return swap_bytes(self._words.load(self._index(index)))

    def store(self, index: Value, word: Value) -> None:
        self._words.store(self._index(index), swap_bytes(word))

    def atomic(self, op: AtomicOp, index: Value, operand: Value) -> Value:
        return swap_bytes(self._words.atomic(op, self._index(index), swap_bytes(operand)))

    def update(self, index: Value, change: Callable[[Value], Value]) -> Value:
        return swap_bytes(self._words.update(self._index(index), lambda word: swap_bytes(change(swap_bytes(word)))))


class Access(NamedTuple):
    """What single-element code is specialised on. Values go in and out as integers, bools too."""

    element: Element
    placement: Placement
    is_big: bool = False

    def in_words(self, words: LlvmMemory, position: Value, straddles: bool) -> tuple[Memory, emulation.Place]:
        """What the emulation needs to reach the element at a position, in either bit order."""
        if self.is_big:
            position = MAX_BITS - self.element.bits - position
        return _Mirrored(words) if self.is_big else words, emulation.locate_bit(position, straddles, words.word_bits)

    def _locate(self, words: LlvmMemory, position: Value) -> tuple[Memory, emulation.Place]:
        if self.placement == "whole":  # The machine stores this width itself, so no atomics are needed.
            words = replace(words, word_bits=self.element.bits)
        return self.in_words(words, position, self.placement == "straddling")

    def _widened(self, loaded: Value) -> Value:
        return loaded.resize(64, signed=self.element.signed)

    def load(self, words: LlvmMemory, position: Value) -> Value:
        return self._widened(emulation.load(*self._locate(words, position), self.element))

    @property
    def margins(self) -> tuple[int, int]:
        """The bytes that `load_in_row` may read around an element: eight elements each way, and then one window."""
        return self.element.bits, self.element.bits + _WINDOW_BITS // 8

    def load_in_row(
        self,
        words: LlvmMemory,
        start: Value,
        index: Value,
        rounds: Value | None = None,
        features: frozenset[str] = frozenset(),
    ) -> Value:
        """Element ``index`` of a row with no gaps, in a form that LLVM vectorises for a processor's ``features``.

        A few neighbours share a window, whose address depends only on ``index // few``. In a loop that counts from 0,
        LLVM sees that the lanes of a vector agree on it, loads it once, and shifts each lane by its own amount.
        If a vector needs several, LLVM would use AVX-512's slow gathers. So every lane loads them all, and chooses.
        If the loop has made ``rounds`` rounds, the row is taken to start that many elements before ``index``.
        """
        assert not self.is_big, "a window is read with its lowest bit first"
        b = words.builder
        bits = self.element.bits
        has_avx512 = "+avx512vl" in features
        is_amd = "+sse4a" in features  # No other maker has this one.
        lanes = 8 if has_avx512 and is_amd else 4  # For Intel's processors, LLVM keeps to 256 bits.
        widths = _UNGATHERED_WIDTHS if rounds is None else (_WINDOW_BITS,)
        if rounds is not None:
            start += (index - rounds) * bits
            index = rounds
        most = 8 if bits % 2 else lanes  # The fewest that fill both a vector and whole bytes.
        few = next(n for n in (most, 4, 2, 1) if _reach(n * bits) <= widths[-1])
        span = few * bits
        window_type = integer_type(next(width for width in widths if width >= _reach(span)))

        def window_at(byte: Value) -> Value:
            address = b.ir.bitcast(replace(words, word_bits=8).address(start.ashr(3) + byte), window_type.as_pointer())
            return b.wrap(b.ir.load(address, align=1)).resize(64)

        group = index // few
        if rounds is not None and has_avx512 and 1 < few < lanes:
            windows = [window_at(index // 8 * bits + first * bits // 8) for first in range(0, 8, few)]
            while len(windows) > 1:  # Each bit of the index halves the choice.
                is_first = (index & 8 // len(windows)).eq(0)
                windows = [is_first.select(*windows[k : k + 2]) for k in range(0, len(windows), 2)]
            window = windows[0]
        else:
            window = window_at(group * span >> 3 if span % 8 else group * (span // 8))
        if has_avx512:
            # The rotation that takes an element to the top repeats every eight, so one word has a byte for each.
            rotations = sum(64 - bits - k // few * span % 8 - k % few * bits << 8 * k for k in range(8))
            rotation = _rotated(b, "r", index.like(rotations) - (start & 7) * repeated(1, 8, 64), index * 8)
            top = _rotated(b, "l", window, rotation)
            field = top.ashr(64 - bits) if self.element.signed else top >> 64 - bits
        else:
            shift = (start & 7) + (group % (8 // math.gcd(span, 8)) * (span % 8) & 7) + index % few * bits
            if self.element.signed:  # AVX2 has no signed shift of 64-bit lanes, so the highest bit is subtracted.
                return (window >> shift & self.element.max) - (window >> shift & -self.element.min)
            field = window << (64 - bits) - shift >> 64 - bits  # After a mask, LLVM would pack lanes to compare them.
        return field.ne(0).resize(64) if self.element.boolean else field

    def store(self, words: LlvmMemory, position: Value, value: Value, how: StoreMode = "clear_set") -> None:
        """``value`` is at least as wide as the element."""
        stored = value.ne(0) if self.element.boolean else value
        emulation.store(*self._locate(words, position), self.element, stored, how)

    def atomic(self, words: LlvmMemory, position: Value, name: str, *operands: Value) -> Value:
        return self._widened(emulation.atomic(*self.in_words(words, position, False), self.element, name, *operands))
