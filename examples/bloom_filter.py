"""A counting Bloom filter of 4-bit counters, filled from a parallel Numba kernel.

Eight counters share a word, and threads hit the same words and the same counters. No update is lost:

    python examples/bloom_filter.py --keys 1000000
"""

import argparse
import math

import numba
import numpy as np
from numpy.typing import NDArray

import packedarray as pk

HASHES = 7
COUNTERS_PER_KEY = 10
STUCK = pk.uint4.max  # A counter that gets here has lost count, so it never goes down again.

Keys = NDArray[np.uint64]


@numba.njit
def slot(key: np.uint64, k: int, size: int) -> np.int64:
    """Output ``k`` of the SplitMix64 generator seeded with the key, as an index."""
    x = key + np.uint64(k + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64((x ^ x >> np.uint64(31)) % np.uint64(size))


@numba.njit(parallel=True)
def insert(counters: pk.PackedArray, keys: Keys) -> None:
    for i in numba.prange(len(keys)):
        for k in range(HASHES):
            pk.atomic.add_saturate(counters, slot(keys[i], k, counters.size), 1)


@numba.njit(parallel=True)
def remove(counters: pk.PackedArray, keys: Keys) -> None:
    """Take out keys that were inserted."""
    for i in numba.prange(len(keys)):
        for k in range(HASHES):
            index = slot(keys[i], k, counters.size)
            if counters[index] != STUCK:
                pk.atomic.sub(counters, index, 1)


@numba.njit(parallel=True)
def contains(counters: pk.PackedArray, keys: Keys) -> NDArray[np.bool_]:
    """True for every key that is in, and for a few that are not."""
    found = np.ones(len(keys), np.bool_)
    for i in numba.prange(len(keys)):
        for k in range(HASHES):
            found[i] &= counters[slot(keys[i], k, counters.size)] != 0
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, default=1_000_000)
    count = parser.parse_args(arguments).keys
    members, strangers = np.random.default_rng(0).integers(1 << 64, size=(2, count), dtype=np.uint64)
    counters = pk.zeros(COUNTERS_PER_KEY * count, pk.uint4)

    insert(counters, members)
    expected = (1 - math.exp(-HASHES / COUNTERS_PER_KEY)) ** HASHES
    print(f"{counters.size:,} counters take {counters.nbytes:,} bytes, and the highest is {counters.max()}")
    print(f"found {contains(counters, members).mean():.2%} of the members")
    print(f"found {contains(counters, strangers).mean():.2%} of other keys, where theory says {expected:.2%}")

    removed, kept = np.array_split(members, 2)
    remove(counters, removed)
    print(f"after removing half, found {contains(counters, kept).mean():.2%} of the rest")
    print(f"and {contains(counters, removed).mean():.2%} of those removed")


if __name__ == "__main__":
    main()
