"""Floats, which kernels hold as their bit patterns like any other element."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ..core.builder import Value
from ..core.view import WORD_BITS
from ..formulas import FORMULAS
from .thread import Thread

_FRACTION_BITS = {16: 10, 32: 23, 64: 52}


def from_integer(thread: Thread, value: Value, signed: bool, bits: int) -> Value:
    """The nearest float."""
    convert = thread.ir.sitofp if signed else thread.ir.uitofp
    number = convert(value.handle, ir.DoubleType() if bits == 64 else ir.FloatType())
    if bits == 16:
        return thread.wrap(thread.call("llvm.convert.to.fp16.f32", ir.IntType(16), number)).resize(WORD_BITS)
    return thread.wrap(thread.ir.bitcast(number, ir.IntType(bits)))


def magnitude(pattern: Value, bits: int) -> Value:
    """All but the sign, 64 bits wide."""
    return pattern.resize(64) & (1 << bits - 1) - 1


def truncate(pattern: Value, bits: int, *, wraps: bool) -> Value:
    """The integer part, modulo 2**64 if it ``wraps``. Otherwise it stops just outside every packed range."""
    fraction_bits = _FRACTION_BITS[bits]
    exponent_bias = (1 << bits - fraction_bits - 2) - 1
    exponent = (magnitude(pattern, bits) >> fraction_bits) - exponent_bias
    significand = pattern.resize(64) & (1 << fraction_bits) - 1 | 1 << fraction_bits
    # These shifts give zero for a negative count, so only the one in the right direction contributes.
    whole = FORMULAS["left_shift"](False, significand, exponent - fraction_bits)
    whole |= FORMULAS["right_shift"](False, significand, fraction_bits - exponent)
    if not wraps:
        huge = exponent > min(WORD_BITS - 1, exponent_bias)
        whole = huge.select(whole.like(1 << WORD_BITS), whole)
    return _is_negative(pattern, bits).select(0 - whole, whole)


def sort_key(pattern: Value, bits: int) -> Value:
    """An integer that orders floats, with NaNs at the ends: the magnitude, inverted if the sign is set."""
    size = magnitude(pattern, bits)
    return _is_negative(pattern, bits).select(~size, size)


def from_sort_keys(keys: NDArray[np.int64], bits: int) -> NDArray[Any]:
    patterns = np.where(keys < 0, ~keys | -1 << bits - 1, keys)
    return patterns.astype(f"i{bits // 8}").view(f"f{bits // 8}")


def _is_negative(pattern: Value, bits: int) -> Value:
    return (pattern >> bits - 1).ne(0)
