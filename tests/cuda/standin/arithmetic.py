"""What PTX's less obvious instructions compute. Registers hold bit patterns, as non-negative integers."""

import math
import struct

from .memory import Fault

_FLOAT_FORMATS = {16: "<e", 32: "<f", 64: "<d"}


def signed(pattern, bits):
    sign = 1 << bits - 1
    return (pattern & sign - 1) - (pattern & sign)


def from_float(number, bits):
    try:
        return int.from_bytes(struct.pack(_FLOAT_FORMATS[bits], float(number)), "little")
    except OverflowError:
        return from_float(math.copysign(math.inf, number), bits)


def to_float(pattern, bits):
    return struct.unpack(_FLOAT_FORMATS[bits], pattern.to_bytes(bits // 8, "little"))[0]


def truncate(number, low, high):
    """Float to integer conversion saturates, and NaN gives zero."""
    return 0 if math.isnan(number) else int(min(max(number, low), high))


def divide_floats(a, b):
    return a / b if b else a * math.copysign(math.inf, b)


def round_float(function, number):
    return math.copysign(function(number), number) if math.isfinite(number) else number


def divide(a, b):
    if b == 0:
        raise Fault("division by zero")
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def extract_field(value, start, count, is_signed):
    field = value >> start & (1 << count) - 1
    return signed(field, count) if is_signed and count else field


def insert_field(field, base, start, count):
    mask = (1 << count) - 1 << start
    return base & ~mask | field << start & mask


def permute_bytes(low, high, selectors):
    result = 0
    for k in range(4):
        selector = selectors >> 4 * k
        byte = (high << 32 | low) >> 8 * (selector & 7) & 255
        result |= (255 * (byte >> 7) if selector & 8 else byte) << 8 * k
    return result


def reverse_bits(value, bits):
    return int(f"{value:0{bits}b}"[::-1], 2)


def lanes_holding(values, wanted):
    return sum(1 << lane for lane, value in values.items() if value == wanted)


def shuffle(values, source_lane, clamp):
    if clamp != 31:
        raise Fault(f"unknown instruction: a shuffle within part of a warp ({clamp:#x})")
    if source_lane & 31 not in values:
        raise Fault(f"a shuffle reads lane {source_lane}, which is not in its mask")
    return values[source_lane & 31]
