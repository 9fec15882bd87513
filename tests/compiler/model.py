"""What emitted code must do, in Python integers, and random cases to do it on."""

from typing import NamedTuple

import numpy as np

import packedarray as pk

INTEGERS = [f"{family}{bits}" for bits in range(1, 33) for family in ("int", "uint")]
DTYPES = [*INTEGERS, "bool", "bool2", "bool4", "bool8", "bool16", "bool32"]


def read(words, dtype, positions):
    dtype, stream = pk.dtype(dtype), int.from_bytes(words.tobytes(), "little")
    fields = [stream >> int(position) & (1 << dtype.bits) - 1 for position in positions]
    if dtype.kind == "b":
        return [int(field != 0) for field in fields]
    return [field - (1 << dtype.bits) if field > dtype.max else field for field in fields]


def write(words, dtype, positions, values):
    dtype, stream = pk.dtype(dtype), int.from_bytes(words.tobytes(), "little")
    mask = (1 << dtype.bits) - 1
    for position, value in zip(map(int, positions), map(int, values), strict=True):
        field = int(value != 0) if dtype.kind == "b" else value & mask
        stream = stream & ~(mask << position) | field << position
    return np.frombuffer(stream.to_bytes(words.nbytes, "little"), words.dtype)


def as_int32(values):
    return np.array(values, np.int64).astype(np.int32)


def random_words(rng, count):
    return rng.integers(0, 2**32, count, np.uint32)


def random_values(rng, count):
    """Any 32 bits, with enough zeros for bools, and enough multiples of 256 to catch a truncated one."""
    return (random_words(rng, count) * rng.choice(np.uint32([0, 1, 1, 256]), count)).view(np.int32)


class Case(NamedTuple):
    """Random words, and random values for distinct elements, with the right results of both directions."""

    words: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    written: np.ndarray
    read: np.ndarray


def case(dtype, positions=None, *, in_order=False, word_count=64):
    """``positions`` has the first bit of each element in C order. By default the elements fill the words."""
    bits = pk.dtype(dtype).bits
    rng = np.random.default_rng(bits)
    positions = np.arange(word_count * 32 // bits) * bits if positions is None else np.ravel(positions)
    count = min(60, -(-len(positions) * 3 // 4))
    indices = np.arange(count) if in_order else rng.permutation(len(positions))[:count]
    words, values = random_words(rng, word_count) & random_words(rng, word_count), random_values(rng, count)
    words[::5] = ~words[::5]
    chosen = positions[indices]
    return Case(words, indices, values, write(words, dtype, chosen, values), as_int32(read(words, dtype, chosen)))


def positions_of(shape, bit_strides, bit_offset):
    grids = np.indices(shape, sparse=True)
    return sum((grid * stride for grid, stride in zip(grids, bit_strides, strict=True)), np.int64(bit_offset))


def bitfield(op, bits, base, insert, offset, count):
    """The SPIR-V specification's result, built one bit at a time."""

    def bit(k):
        if op == "bitfield_insert":
            return insert >> k - offset & 1 if offset <= k < offset + count else base >> k & 1
        if k < count:
            return base >> offset + k & 1
        return base >> offset + count - 1 & 1 if op == "bitfield_sextract" and count else 0

    return sum(bit(k) << k for k in range(bits))
