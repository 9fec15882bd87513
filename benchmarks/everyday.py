"""Ordinary NumPy code, run unchanged on packed arrays and on unpacked ones, on one thread.

Each figure is NumPy's time over ours, so above 1 is a win. Every result is checked before it is timed.
"""

import argparse
import ast
import itertools
import math
import statistics
import time

import numpy as np

import packedarray as pk

# The names that a line may use:
#   x, y, out     packed vectors of the dtype          grid, other   packed matrices of the dtype
#   keep, rare    packed masks: 50% and 2% true        low, high     Python scalars that the dtype holds
#   weights       an ndarray of float32                plain         an ndarray with the values of y
#   picks, lines  indices into x, and of grid's rows   n             the length of x
# A line that ends in an expression is checked by its value, and every line by what it leaves in the arrays.
TOPICS = {
    "operators": [
        "x + y",
        "x * y",
        "x ^ y",
        "x != y",
        "x <= y",
        "(x | y) & ~x",
        "keep & ~rare",
        "x * keep",
        "x < plain",
        "weights - x",
        "out |= x",
        "grid * other[-1]",
    ],
    "scalars": [
        "x + high",
        "high + x",
        "high & x",
        "x == low",
        "low < x",
        "(x >= low) & (x < high)",
        "x * 0.5",
        "out ^= high",
    ],
    "integers only": ["-x", "x - y", "high - x", "abs(x)", "x >> 1", "x // 2", "x % high"],
    "ufuncs": [
        "np.add(x, y, out=out)",
        "np.minimum(x, high, out=out)",
        "np.greater(x, y, out=keep)",
        "np.logical_or(x, rare)",
        "np.bitwise_xor.reduce(x)",
    ],
    "methods": [
        "x.sum()",
        "x.min()",
        "x.argmin()",
        "x.std()",
        "keep.all()",
        "rare.any()",
        "keep.mean()",
        "x.clip(low, high)",
        "x.astype(np.int32)",
        "out.fill(high)",
        "grid.sum(axis=-1)",
        "grid.min(axis=0, keepdims=True)",
        "x.reshape(-1, 4).max(axis=1)",
        "grid.T.flatten()",
    ],
    "functions": [
        "np.where(x > y, x, high)",
        "np.count_nonzero(x == y)",
        "np.nonzero(rare)[0]",
        "np.any(grid != other, axis=0)",
        "np.take(x, picks)",
        "np.full_like(x, high)",
        "np.copyto(out, x, where=keep)",
        "np.flip(grid, axis=0).copy()",
        "np.asarray(x)",
    ],
    "slices": [
        "x[n // 4 :]",
        "grid[2]",
        "grid[:, None, 1:]",
        "x[1::2].sum()",
        "out[: n // 2] = y[n // 2 :]",
        "out[5:21] = low",
        "out[...] = plain",
        "grid[:, 0] = high",
        "grid[1:3, 2:] = other[:2, :-2]",
    ],
    "masks and indices": [
        "x[keep]",
        "weights[rare]",
        "x[x == high].size",
        "out[rare] = low",
        "out[keep] = y[keep]",
        "x[picks]",
        "grid[lines, lines]",
        "out[picks] = high",
        "grid[lines] = other[0]",
    ],
    "elements and rows": [
        "x[7]",
        "grid[3, -2]",
        "out[-1] = high",
        "out[2] ^= y[3]",
        "x[:16].tolist()",
        "[row.sum() for row in grid]",
        "for row in grid: row &= other[0]",
    ],
    "joining": [
        "np.concatenate([x[:5], y])",
        "np.stack([x, y])",
        "np.hstack([grid, other])",
        "np.tile(x[:24], 3)",
        "np.pad(x, 2)",
    ],
    "overlapping shifts": [
        "out[1:] = out[:-1]",
        "out[:-3] ^= out[3:]",
        "x[1:] != x[:-1]",
        "grid[:-1] = grid[1:]",
        "np.roll(grid, -1, axis=1)",
    ],
    # Each call draws new bounds and a new scalar, so nothing is gained by remembering earlier arguments.
    "changing arguments": [
        "i, j, k = draw(); x[i:j] | k",
        "i, j, k = draw(); (x[i:j] > k).sum()",
        "i, j, k = draw(); out[i:j] = k",
        "i, j, k = draw(); out[: j - i] = np.maximum(x[i:j], y[n - j : n - i])",
    ],
    "a model": ["epidemic_step(x, keep, rare, np.roll(weights, draw()[0]), low, high)"],
}

ROUNDS = 5
SAMPLE_SECONDS = 2e-3
CHECKED_CALLS = 3
LEAST_SIZE = 64


def epidemic_step(immunity, susceptible, sick, luck, low, high):
    """Agents on a ring catch a disease from their neighbours, and recover with an immunity that later wanes."""
    exposed = np.roll(sick, 1) | np.roll(sick, -1)
    caught = susceptible & exposed & (immunity < high) & (luck < 0.6)
    recovered = sick & (luck > 0.9)
    immunity[recovered] = high
    immunity[luck < 0.1] = low
    susceptible &= ~caught
    susceptible |= recovered
    sick[:] = (sick | caught | (luck < 0.01)) & ~recovered
    return np.count_nonzero(sick), susceptible.sum(), immunity.mean()


def drawing(size, dtype):
    """A function that gives a slice's bounds and a scalar. No bounds come twice until all have come once."""
    half, scalar = size // 2, bool if dtype.kind == "b" else int
    step = next(k for k in itertools.count(int(0.618 * half**2)) if math.gcd(k, half) == 1)
    calls = itertools.count(1)

    def draw():
        call = next(calls)
        start, beyond_half = divmod(call * step % half**2, half)
        return start, half + 1 + beyond_half, scalar(dtype.min + call % (dtype.max - dtype.min + 1))

    return draw


def namespaces(size, dtype):
    """The names for the packed side and for NumPy's, with equal values."""
    rng = np.random.default_rng(size)
    rows = 1 << (size.bit_length() - 1) // 2
    shapes = dict.fromkeys(("x", "y", "out"), size) | dict.fromkeys(("grid", "other"), (rows, size // rows))
    native = {name: rng.integers(dtype.min, dtype.max, shape, dtype.dtype, True) for name, shape in shapes.items()}
    masks = {"keep": rng.random(size) < 0.5, "rare": rng.random(size) < 0.02}
    packed = {name: pk.asarray(values, dtype) for name, values in native.items()}
    packed |= {name: pk.asarray(values, pk.bool_) for name, values in masks.items()}
    low, high = (False, True) if dtype.kind == "b" else (dtype.min // 2, dtype.max - dtype.max // 4)
    shared = {"np": np, "epidemic_step": epidemic_step, "n": size, "low": low, "high": high}
    shared |= {"weights": rng.random(size, np.float32), "plain": native["y"].copy()}
    shared |= {"picks": rng.integers(0, size, size // 8), "lines": rng.permutation(rows)[: rows // 4]}
    return [arrays | shared | {"draw": drawing(size, dtype)} for arrays in (packed, native | masks)]


def compiled(line, names):
    """A function that runs the line on these names, and returns the value of its last expression."""
    *first, last = ast.parse(line).body
    body = [*map(ast.unparse, first), "return " * isinstance(last, ast.Expr) + ast.unparse(last)]
    source = "\n".join(["def call():", "global out", *body]).replace("\n", "\n    ")
    exec(source, names)
    return names["call"]


def wrapped(values, dtype):
    """NumPy's values as a packed dtype would hold them."""
    if dtype.kind == "b":
        return values
    return ((values.astype(np.int64) - dtype.min) % 2**dtype.bits + dtype.min).astype(values.dtype)


def agree(ours, theirs):
    theirs = np.asarray(theirs)
    if isinstance(ours, pk.PackedArray):
        theirs = wrapped(theirs, ours.dtype)
    equal = np.allclose if theirs.dtype.kind == "f" else np.array_equal
    return np.shape(ours) == theirs.shape and equal(np.asarray(ours), theirs)


def seconds_per_call(call, count):
    start = time.process_time()
    for _ in range(count):
        call()
    return (time.process_time() - start) / count


def speedup(line, size, dtype):
    packed, native = namespaces(size, dtype)
    calls = [compiled(line, names) for names in (packed, native)]
    arrays = [name for name, value in packed.items() if isinstance(value, pk.PackedArray)]
    for _ in range(CHECKED_CALLS):
        if not (agree(*(call() for call in calls)) and all(agree(packed[name], native[name]) for name in arrays)):
            raise SystemExit(f"`{line}` differs from NumPy's result, for {size} elements of {dtype}")
    counts = [math.ceil(SAMPLE_SECONDS / max(seconds_per_call(call, 3), 1e-7)) for call in calls]
    samples = [list(map(seconds_per_call, calls, counts)) for _ in range(ROUNDS)]
    ours, theirs = np.min(samples, axis=0)
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1024, 65536], help="numbers of elements")
    parser.add_argument("--dtypes", nargs="+", type=pk.dtype, default=[pk.bool_, pk.int4, pk.uint12, pk.int3])
    parser.add_argument("--only", default="", metavar="TEXT", help="the lines or topics that contain this text")
    arguments = parser.parse_args()
    if any(size < LEAST_SIZE or size % 4 for size in arguments.sizes):
        parser.error(f"each size must be a multiple of 4, and at least {LEAST_SIZE}")
    chosen = {t: [s for s in lines if arguments.only in s or arguments.only in t] for t, lines in TOPICS.items()}
    if not any(chosen.values()):
        parser.error(f"no line or topic contains {arguments.only!r}")
    pk.set_num_threads(1)
    columns = {column: [] for column in itertools.product(arguments.sizes, arguments.dtypes)}
    width = max(len("geometric mean"), *(len(line) for lines in chosen.values() for line in lines)) + 2

    def show(label, cells):
        texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        print(f"{label:{width}}" + "".join(text.rjust(9) for text in texts), flush=True)

    show("elements", (size for size, _ in columns))
    show("dtype", (dtype for _, dtype in columns))
    for topic, lines in chosen.items():
        if lines:
            print(topic)
        for line in lines:
            for (size, dtype), figures in columns.items():
                applies = topic != "integers only" or dtype.max >= 2  # Those lines use 2 as a scalar.
                figures.append(speedup(line, size, dtype) if applies else "-")
            show(f"  {line}", (figures[-1] for figures in columns.values()))
    measured = [[figure for figure in figures if figure != "-"] for figures in columns.values()]
    for label, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        show(label, (summary(figures) if figures else "-" for figures in measured))


if __name__ == "__main__":
    main()
