"""NumPy's time over ours for dense elementwise calls at each width, on one thread, with every result checked.

``python benchmarks/widths.py [log2 of the size] [dtype ...]``. In brackets is the ratio of the bytes that each side
reads and writes, which is the limit for large arrays. A checked ``+=`` makes two passes.
"""

import sys
import timeit

import numpy as np

import packedarray as pk

# Each call, and how many times NumPy and we read an operand. The last two keep changing their target's values.
CALLS = {
    "a + b": (2, 2),
    "a - b": (2, 2),
    "a > b": (2, 2),
    "np.minimum(a, b)": (2, 2),
    "a + 1": (1, 1),
    "a.__isub__(b).__iadd__(b)": (2, 4),
    "a.fill(0) or a.fill(1) or a": (0, 0),
}
PASSES, ROUNDS = 4, 6  # A busy spell on the machine outlasts one cell's rounds, so the whole table is timed again.
TITLES = ["a + b", "a - b", "a > b", "minimum", "a + 1", "a += b", "fill"]


def cells(dtype, size):
    """For each call, a timer of NumPy's side and one of ours, and the ratio of the bytes that they move."""
    b = np.random.default_rng(0).integers(0, dtype.max // 3 + 1, size).astype(dtype.dtype)
    plain = {"np": np, "a": b + b[::-1], "b": b}
    packed = plain | {name: pk.asarray(plain[name], dtype) for name in "ab"}
    for call, (numpy_reads, our_reads) in CALLS.items():
        expected, result = eval(call, plain), eval(call, packed)
        assert np.array_equal(result, expected), (call, dtype)
        limit = (numpy_reads * b.nbytes + expected.nbytes) / (our_reads * packed["b"].nbytes + result.nbytes)
        yield [timeit.Timer(call, globals=names) for names in (plain, packed)], limit


def measure(dtype, size):
    """For each call, each side's best time and the ratio of bytes. The sides take turns."""
    number = max(2, (1 << 21) // size)
    for timers, limit in cells(dtype, size):
        yield *np.min([[timer.timeit(number) for timer in timers] for _ in range(ROUNDS)], axis=0), limit


if __name__ == "__main__":
    pk.set_num_threads(1)
    np.empty(30 << 20, np.uint8)  # Once glibc has freed this, neither side waits for new pages on each call.
    names = sys.argv[2:] or [f"{kind}{bits}" for bits in range(2, 16) for kind in ("uint", "int")]
    for power in map(int, sys.argv[1:2] or (18, 22)):
        passes = [[list(measure(pk.dtype(name), 1 << power)) for name in names] for _ in range(PASSES)]
        print(f"2^{power:<5}", *(f"{title:>12}" for title in TITLES))
        for name, row in zip(names, np.min(passes, axis=0), strict=True):
            print(f"{name:<7}", *(f"{numpy / ours:.2f} ({limit:.1f})".rjust(12) for numpy, ours, limit in row))
