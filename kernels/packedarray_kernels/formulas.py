"""What each compiled elementwise operation and conversion does to unpacked values, on every back end.

Values are scalars or vectors at least as wide as their element. Results are truncated when they are packed.
"""

from __future__ import annotations

from collections.abc import Callable

from .core.builder import Value
from .core.element import Element, shared_range


def _shift_left(signed: bool, a: Value, count: Value) -> Value:
    return count.less(a.bits, signed=False).select(a << count, 0)


def _shift_right(signed: bool, a: Value, count: Value) -> Value:
    if signed:
        return a.ashr(count.minimum(a.bits - 1, signed=False))
    return count.less(a.bits, signed=False).select(a >> count, 0)


# By NumPy's names. Each takes whether the values are signed, then the values. Comparisons give conditions.
FORMULAS: dict[str, Callable[..., Value]] = {
    "positive": lambda signed, a: a,
    "negative": lambda signed, a: 0 - a,
    "absolute": lambda signed, a: a.maximum(0 - a) if signed else a,
    "sign": lambda signed, a: a.minimum(1, signed=signed).maximum(-1 if signed else 0, signed=signed),
    "invert": lambda signed, a: ~a,
    "square": lambda signed, a: a * a,
    "add": lambda signed, a, b: a + b,
    "subtract": lambda signed, a, b: a - b,
    "multiply": lambda signed, a, b: a * b,
    "minimum": lambda signed, a, b: a.minimum(b, signed=signed),
    "maximum": lambda signed, a, b: a.maximum(b, signed=signed),
    "bitwise_and": lambda signed, a, b: a & b,
    "bitwise_or": lambda signed, a, b: a | b,
    "bitwise_xor": lambda signed, a, b: a ^ b,
    "left_shift": _shift_left,
    "right_shift": _shift_right,
    "equal": lambda signed, a, b: a.eq(b),
    "not_equal": lambda signed, a, b: a.ne(b),
    "less": lambda signed, a, b: a.less(b, signed=signed),
    "less_equal": lambda signed, a, b: ~b.less(a, signed=signed),
    "greater": lambda signed, a, b: b.less(a, signed=signed),
    "greater_equal": lambda signed, a, b: ~a.less(b, signed=signed),
    "logical_not": lambda signed, a: a.eq(0),
    "logical_and": lambda signed, a, b: a.ne(0) & b.ne(0),
    "logical_or": lambda signed, a, b: a.ne(0) | b.ne(0),
    "logical_xor": lambda signed, a, b: a.ne(0) ^ b.ne(0),
    "where": lambda signed, condition, a, b: condition.ne(0).select(a, b),
    "clip": lambda signed, a, low, high: a.maximum(low, signed=signed).minimum(high, signed=signed),
}


def narrowest(low: int, high: int) -> Element:
    """The narrowest integer element that holds ``low`` to ``high``."""
    if low < 0:
        return Element("i", max(~low, high).bit_length() + 1)
    return Element("u", max(high, 1).bit_length())


def common_element(*elements: Element) -> Element:
    """The narrowest integer element that holds every value of all of these."""
    return narrowest(min(e.min for e in elements), max(e.max for e in elements))


def excess(value: Value, source: Element, target: Element) -> Value:
    """Bits that are all zero exactly when ``target`` holds the value, so that OR gathers a range check."""
    low, high = shared_range(source, target)
    return (value - low) & ~(high - low)


def saturate(value: Value, source: Element, target: Element) -> Value:
    low, high = shared_range(source, target)
    return value.maximum(low, signed=source.signed).minimum(high, signed=source.signed)
