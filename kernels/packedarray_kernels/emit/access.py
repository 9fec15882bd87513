"""One element of a view in LLVM, by its bit position: the emulation, given the right kind of word."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..core import emulation
from ..core.builder import Value
from ..core.element import Element
from ..core.layout import Placement, StoreMode
from .llvm import LlvmMemory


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

    def store(self, words: LlvmMemory, position: Value, value: Value, how: StoreMode = "clear_set") -> None:
        """``value`` is at least as wide as the element."""
        stored = value.ne(0) if self.element.boolean else value
        emulation.store(*self._locate(words, position), self.element, stored, how)

    def atomic(self, words: LlvmMemory, position: Value, name: str, *operands: Value) -> Value:
        place = emulation.locate_bit(position, False)
        return self._widened(emulation.atomic(words, place, self.element, name, *operands))
