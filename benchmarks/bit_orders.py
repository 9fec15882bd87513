"""Views with the highest bit first, beside the same with the lowest first, on one thread. A ratio of 1 is no loss.

    python benchmarks/bit_orders.py [--size POWER] [--dtypes DTYPE ...] [words that a line must have]

Every line is checked.
"""

import argparse
import time

import numpy as np

import packedarray as pk
from packedarray._bench.jobs import random_values

ROUNDS = 9

# a, b and c are dense. rows is padded to whole bytes, as an image is. Each line's last statement gives its result.
DENSE = ["a.unpack()", "a.copy()", "a.sum()", "a.max()", "a + b", "a ^ b", "a == b", "np.maximum(a, b)", "a.tobytes()"]
OTHERS = [
    "rows.unpack()",
    "rows.sum(0)",
    "a[1:].unpack()",
    "a[::2].unpack()",
    "a[::-1].unpack()",
    "rows.T.unpack()",
    "pk.gather(a, i)",
]
WRITES = ["pk.copyto(c, values)", "np.bitwise_xor(a, b, out=c)", "pk.copyto(c[::2], b[::2])", "pk.scatter(c, i, 1)"]


def names(dtype, size, bitorder):
    def laid_out(values, **layout):
        data = bytearray(pk.asarray(values, dtype).tobytes(bitorder=bitorder, **layout))
        return pk.frombuffer(data, dtype, values.shape, bitorder=bitorder, **layout)

    values = random_values(dtype, size)
    indices = np.random.default_rng(0).integers(0, size, size // 16)
    rows = laid_out(values[: size // 2001 * 2001].reshape(-1, 2001), row_align=8)
    arrays = {"a": laid_out(values), "b": laid_out(values[::-1]), "c": laid_out(values), "rows": rows}
    return arrays | {"np": np, "pk": pk, "i": indices, "values": values}


def seconds(code, namespace):
    start = time.thread_time()
    for _ in range(3):
        eval(code, namespace)
    return (time.thread_time() - start) / 3


def ratio(line, little, big):
    code = compile(line, "line", "eval")
    assert np.array_equal(eval(code, little), eval(code, big)), line
    assert np.array_equal(little["c"].unpack(), big["c"].unpack()), line
    best = np.min([[seconds(code, side) for side in (little, big)] for _ in range(ROUNDS)], 0)
    return best[0] / best[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--size", type=int, default=22, help="the power of two")
    parser.add_argument("--dtypes", nargs="+", default=["bool", "uint4", "uint5", "uint12", "int16"])
    options = parser.parse_args()
    pk.set_num_threads(1)
    sides = [[names(pk.dtype(d), 1 << options.size, order) for order in ("little", "big")] for d in options.dtypes]
    print(f"{'':30}", *(f"{dtype:>7}" for dtype in options.dtypes))
    for line in DENSE + OTHERS + WRITES:
        if all(word in line for word in options.words):
            with pk.errstate(overflow="wrap"):
                print(f"{line:30}", *(f"{ratio(line, *pair):7.2f}" for pair in sides), flush=True)


if __name__ == "__main__":
    main()
