"""One element of a view in LLVM, by its bit position: the emulation, given the right kind of word."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..core import emulation
from ..core.builder import Value
from ..core.element import Element
from ..core.layout import Placement, StoreMode
from .llvm import LlvmMemory, integer_type

WINDOW_BYTES = 8
# Where a vector's lanes have different windows, LLVM would gather 64-bit ones, which on many x86 processors takes three
# times as long as scalar code. It gathers no 63-bit ones. It then assumes that the 64th bit is zero, which is not so
# here: fields stay below the 63rd, so that LLVM always has to mask off what lies above them.
_WINDOW, _USABLE_BITS = integer_type(8 * WINDOW_BYTES - 1), 8 * WINDOW_BYTES - 2


class Access(NamedTuple):
    """What single-element code is specialised on. Values go in and out as integers, bools too."""

    element: Element
    placement: Placement

    def _locate(self, words: LlvmMemory, position: Value) -> tuple[LlvmMemory, emulation.Place]:
        if self.placement == "whole":  # The machine stores this width itself, so no atomics are needed.
            words = replace(words, word_bits=self.element.bits)
        return words, emulation.locate_bit(position, self.placement == "straddling", words.word_bits)

    def _widened(self, loaded: Value) -> Value:
        return loaded.resize(64, signed=self.element.signed)

    def load(self, words: LlvmMemory, position: Value) -> Value:
        return self._widened(emulation.load(*self._locate(words, position), self.element))

    def load_in_row(self, words: LlvmMemory, start: Value, index: Value) -> Value:
        """Element ``index`` of a row with no gaps, in a form that LLVM vectorises. It reads `WINDOW_BYTES` at once.

        A few neighbours share a window, whose address depends only on ``index // few``. In a loop that counts from 0,
        LLVM sees that the lanes of a vector agree on it, loads it once, and shifts each lane by its own amount.
        """
        b, bits = words.builder, self.element.bits
        few = next((n for n in (8, 4, 2) if n * bits % 4 == 0 and n * bits + n * bits % 8 + 7 <= _USABLE_BITS), None)
        if few is None:
            byte, shift = start + index * bits >> 3, start + index * bits & 7
        else:  # If the neighbours fill an odd number of half bytes, every other window starts half a byte early.
            group, half_bytes = index // few, few * bits // 4
            byte = (start >> 3) + (group * half_bytes >> 1 if half_bytes % 2 else group * (half_bytes // 2))
            shift = (start & 7) + index % few * bits + (group & half_bytes % 2) * 4
        address = b.ir.bitcast(replace(words, word_bits=8).address(byte), _WINDOW.as_pointer())
        window = b.wrap(b.ir.load(address, align=1)).resize(64)
        if self.element.signed:
            return (window << (64 - bits) - shift).ashr(64 - bits)
        field = window >> shift & self.element.mask
        return field.ne(0).resize(64) if self.element.boolean else field

    def store(self, words: LlvmMemory, position: Value, value: Value, how: StoreMode = "clear_set") -> None:
        """``value`` is at least as wide as the element."""
        stored = value.ne(0) if self.element.boolean else value
        emulation.store(*self._locate(words, position), self.element, stored, how)

    def atomic(self, words: LlvmMemory, position: Value, name: str, *operands: Value) -> Value:
        place = emulation.locate_bit(position, False)
        return self._widened(emulation.atomic(words, place, self.element, name, *operands))
