"""Conway's Game of Life on a torus, at one bit a cell and one pass a generation.

python examples/life.py --size 4096 --generations 1000
"""

import argparse
import time

import numpy as np

import packedarray as pk

SHOWN_ROWS, SHOWN_COLUMNS = 16, 64


@pk.fuse
def step(grid):
    """The next generation. Bools count as 0 and 1, and the count of neighbours is never stored."""
    neighbours = sum(
        np.roll(grid, (down, right), (0, 1)) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right
    )
    return (neighbours == 3) | ((neighbours == 2) & grid)


def random_grid(size):
    return pk.frombytes(np.random.default_rng(0).bytes(-(-size * size // 8)), pk.bool_, (size, size))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--generations", type=int, default=1000)
    options = parser.parse_args(arguments)
    if min(options.size, options.generations) < 1:
        parser.error("--size and --generations must be at least 1")

    grid = random_grid(options.size).to_device(options.device)
    step(grid)  # This compiles it.
    start = time.perf_counter()
    for _ in range(options.generations):
        grid = step(grid)
    alive, seconds = grid.sum(), time.perf_counter() - start

    for row in grid[:SHOWN_ROWS, :SHOWN_COLUMNS].to_device("cpu").tolist():
        print("".join(".#"[cell] for cell in row))
    print(f"{alive:,} of {grid.size:,} cells are alive, in {grid.nbytes:,} bytes")
    print(f"{grid.size * options.generations / seconds / 1e9:.2f} billion cells a second")


if __name__ == "__main__":
    main()
