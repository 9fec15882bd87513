"""What an elementwise kernel computes: from one value of each source, or from whole words where it can."""

from __future__ import annotations

from collections.abc import Callable

from .. import formulas
from ..core import lanewise
from ..core.builder import Value
from ..core.element import Element
from ..core.view import WORD_BITS
from . import fields, floats
from .layout import round_up_to_power_of_two
from .thread import Thread


def _negated(element: Element, flags: Value) -> Value:
    return flags ^ lanewise.repeated(1 << element.bits - 1, element.bits, WORD_BITS)


def _where(element: Element, condition: Value, a: Value, b: Value) -> Value:
    return lanewise.select(element, lanewise.nonzero_flags(element, condition), a, b)


_LANE_RESULTS: dict[str, Callable[..., Value]] = lanewise.BITWISE | lanewise.ARITHMETIC | {"where": _where}
_LANE_FLAGS: dict[str, Callable[..., Value]] = {
    "not_equal": lambda element, a, b: lanewise.nonzero_flags(element, a ^ b),
    "equal": lambda element, a, b: _negated(element, lanewise.nonzero_flags(element, a ^ b)),
    "less": lanewise.less_flags,
    "greater": lambda element, a, b: lanewise.less_flags(element, b, a),
    "greater_equal": lambda element, a, b: _negated(element, lanewise.less_flags(element, a, b)),
    "less_equal": lambda element, a, b: _negated(element, lanewise.less_flags(element, b, a)),
}


def cast(thread: Thread, value: Value, source: Element, target: Element) -> Value:
    """A value whose low bits are what the target stores."""
    if target.boolean:
        return value.ne(0).resize(WORD_BITS)
    if target.kind == "f":
        return floats.from_integer(thread, value, source.signed, target.bits)
    return value.resize(fields.value_bits(target), signed=source.signed)


class Step:
    """One of `formulas.FORMULAS`. The other steps derive from it."""

    def __init__(self, thread: Thread, name: str, target: Element, sources: list[Element]) -> None:
        self.thread, self.name, self.target, self.sources = thread, name, target, sources
        # The integer type that the formula works in. A wider target gets the carries.
        common = formulas.common_element(*sources)
        self._working = common if target.boolean else Element(common.kind, max(common.bits, target.bits))

    @property
    def takes_words(self) -> bool:
        """Whether `on_words` can be used."""
        if self.name not in _LANE_RESULTS and self.name not in _LANE_FLAGS:
            return False
        return fields.has_lanes(self._lanes) and fields.convertible(self._result, self.target)

    def on_values(self, *values: Value) -> Value:
        common = self._working
        operands = [cast(self.thread, v, source, common) for v, source in zip(values, self.sources, strict=True)]
        result = formulas.FORMULAS[self.name](common.signed, *operands)
        if result.bits == 1:
            return cast(self.thread, result.resize(WORD_BITS), Element("u", 1), self.target)
        return cast(self.thread, fields.interpret(result, common), common, self.target)

    def on_words(self, count: int, *groups: list[Value]) -> list[Value]:
        lanes = self._lanes
        operands = [fields.convert(g, source, lanes, count) for g, source in zip(groups, self.sources, strict=True)]
        columns = zip(*operands, strict=True)
        if self.name in _LANE_FLAGS:
            words = [_LANE_FLAGS[self.name](lanes, *column) >> lanes.bits - 1 for column in columns]
        else:
            words = [_LANE_RESULTS[self.name](lanes, *column) for column in columns]
        words = fields.convert(words, lanes, self._result, count)
        return fields.convert(words, self._result, self.target, count)

    def finish(self) -> None:
        """Emit what a thread does after its last element."""

    @property
    def _result(self) -> Element:
        return Element("u", 1) if self.name in _LANE_FLAGS else self._working

    @property
    def _lanes(self) -> Element:
        return lanes_for(self._working)


class Convert(Step):
    """Wrap or saturate, as the name says. A float source must hold no NaN, and cannot have a float target."""

    @property
    def takes_words(self) -> bool:
        return self.name != "saturate" and fields.convertible(self.sources[0], self.target)

    def on_values(self, *values: Value) -> Value:
        value, source = values[0], self.sources[0]
        if source.kind == "f" and self.target.boolean:
            value = floats.magnitude(value, source.bits)
        elif source.kind == "f":
            value, source = floats.truncate(value, source.bits, wraps=self.name == "wrap"), Element("i", 64)
        if self.name == "saturate":
            value = formulas.saturate(value, source, self.target)
        return cast(self.thread, value, source, self.target)

    def on_words(self, count: int, *groups: list[Value]) -> list[Value]:
        return fields.convert(groups[0], self.sources[0], self.target, count)


class CheckedConvert(Convert):
    """Wrap, and set the word at the kernel's next origin if a value did not fit."""

    def __init__(self, thread: Thread, name: str, target: Element, sources: list[Element]) -> None:
        super().__init__(thread, name, target, sources)
        self._flag_address = thread.origin()
        self._excess = thread.variable(thread.constant(0, fields.value_bits(sources[0])))

    @property
    def takes_words(self) -> bool:
        source = self.sources[0]
        return fields.has_lanes(source) and source.bits >= self.target.bits and not source.boolean

    def on_values(self, *values: Value) -> Value:
        self._excess.value |= formulas.excess(values[0], self.sources[0], self.target)
        return super().on_values(*values)

    def on_words(self, count: int, *groups: list[Value]) -> list[Value]:
        self._excess.value |= fields.union(fields.excess(word, self.sources[0], self.target) for word in groups[0])
        return super().on_words(count, *groups)

    def finish(self) -> None:
        with self.thread.when(self._excess.value.ne(0)):
            self.thread.memory().store(self._flag_address // 4, self.thread.constant(1, WORD_BITS))


class Lookup(Step):
    """Index the table at the kernel's next origin."""

    def __init__(self, thread: Thread, name: str, target: Element, sources: list[Element]) -> None:
        super().__init__(thread, name, target, sources)
        self._entry_bits = target.unpacked.bits
        self._first_entry = thread.origin() // (self._entry_bits // 8)

    def on_values(self, *values: Value) -> Value:
        entry = self.thread.memory(self._entry_bits).load(self._first_entry + values[0].resize(64))
        return entry.resize(fields.value_bits(self.target))


def lanes_for(element: Element) -> Element:
    """The narrowest integer element of a power-of-two width that holds this one."""
    return Element("i" if element.signed else "u", round_up_to_power_of_two(element.bits))
