"""Arithmetic on all the elements of a word at once, for the CPU and CUDA alike.

A lane is one element's bits, and a bool must be 0 or 1. If the element's width does not divide the word's, the word has
*spare* bits above its last whole lane, which may hold anything.
A *flag* is a lane's highest bit, with the lane's other bits zero.
"""

from __future__ import annotations

from .builder import Value
from .element import Element


def repeated(field: int, period: int, width: int) -> int:
    """``field`` once every ``period`` bits, over ``width`` bits."""
    return sum(field << shift for shift in range(0, width, period))


def _tops(word: Value, element: Element) -> Value:
    return word.like(repeated(1 << element.bits - 1, element.bits, word.bits))


def _bias(word: Value, element: Element) -> Value:
    """XOR with this makes the lanes unsigned, and keeps their order."""
    return _tops(word, element) if element.signed else word.like(0)


def add(element: Element, a: Value, b: Value) -> Value:
    if element.bits == a.bits:
        return a + b
    # With the top bits cleared no carry can leave a lane. XOR then adds the top bits without a carry.
    tops = _tops(a, element)
    return ((a & ~tops) + (b & ~tops)) ^ ((a ^ b) & tops)


def subtract(element: Element, a: Value, b: Value) -> Value:
    if element.bits == a.bits:
        return a - b
    # A top bit set in ``a`` and cleared in ``b`` absorbs the lane's borrow.
    tops = _tops(a, element)
    return ((a | tops) - (b & ~tops)) ^ (~(a ^ b) & tops)


def overflow_flags(element: Element, a: Value, b: Value, total: Value) -> Value:
    """Where ``a + b`` wrapped to give ``total``, which is also where ``total - b`` wraps to give ``a``."""
    wrapped = (a ^ total) & (b ^ total) if element.signed else a & b | (a | b) & ~total
    return wrapped & _tops(a, element)


def checked_sum(element: Element, a: Value, b: Value, *, subtracts: bool) -> tuple[Value, Value]:
    """``a + b`` or ``a - b`` in a word with spare bits, and flags for overflow. Both are wrong above the first flag."""
    # The lanes are made unsigned. Then a carry leaves one only if it overflows, and flips the lowest bit of the next.
    bias = _bias(a, element)
    total = (a ^ bias) - (b ^ bias) + bias if subtracts else (a ^ bias) + (b ^ bias) - bias
    return total ^ bias, (a ^ b ^ total) >> 1 & _tops(a, element)


def negative(element: Element, a: Value) -> Value:
    return subtract(element, a.like(0), a)


def nonzero_flags(element: Element, a: Value) -> Value:
    # Adding 011..1 to the lower bits carries into the top bit unless they are all zero.
    tops = _tops(a, element)
    return (((a & ~tops) + ~tops) | a) & tops


def negate_flags(element: Element, flags: Value) -> Value:
    return flags ^ _tops(flags, element)


def less_flags(element: Element, a: Value, b: Value) -> Value:
    # Where the top bits differ they decide. Elsewhere the borrow out of the lower bits does.
    tops = _tops(a, element)
    borrow = ~((a | tops) - (b & ~tops))
    return (borrow ^ ((borrow ^ (a if element.signed else b)) & (a ^ b))) & tops


def _filled(element: Element, flags: Value) -> Value:
    # 1000 - 0001 = 0111 spreads a flag over its lane.
    return flags | (flags - (flags >> element.bits - 1))


def _blend(mask: Value, if_set: Value, if_clear: Value) -> Value:
    return if_clear ^ ((if_set ^ if_clear) & mask)


def select(element: Element, flags: Value, if_set: Value, if_clear: Value) -> Value:
    return _blend(_filled(element, flags), if_set, if_clear)


def _less_mask(element: Element, a: Value, b: Value) -> Value:
    """Ones in the lanes where ``a < b``, and zeros where ``a > b``. A tie may get either."""
    if a.bits % element.bits == 0:
        return _filled(element, less_flags(element, a, b))
    # With spare bits, each lane's borrow shows as a flip of the bit above it. It can only tip the next lane in a tie.
    bias = _bias(a, element)
    difference = (a ^ bias) - (b ^ bias)
    borrows = (a ^ b ^ difference) & (_tops(a, element) << 1)
    return borrows - (borrows >> element.bits)


def minimum(element: Element, a: Value, b: Value) -> Value:
    return _blend(_less_mask(element, a, b), a, b)


def maximum(element: Element, a: Value, b: Value) -> Value:
    return _blend(_less_mask(element, a, b), b, a)


def absolute(element: Element, a: Value) -> Value:
    return select(element, a & _tops(a, element), negative(element, a), a) if element.signed else a


def count_ones(element: Element, a: Value) -> Value:
    """Of each lane's absolute value, as in NumPy."""
    return add_neighbours(absolute(element, a), 1, element.bits)


def add_neighbours(word: Value, bits: int, until: int) -> Value:
    """Add unsigned lanes of ``bits`` bits in pairs, doubling their width, until they are ``until`` wide."""
    while bits < until:
        evens = repeated((1 << bits) - 1, 2 * bits, word.bits)
        word = (word & evens) + (word >> bits & evens)
        bits *= 2
    return word
