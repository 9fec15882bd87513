"""Allele counts and missing rates from a memory-mapped PLINK .bed file.

The genotypes are counted where they lie, at two bits each. With no file, it simulates one:

    python examples/allele_counts.py cohort.bed
    python examples/allele_counts.py --variants 20000 --samples 5001
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import packedarray as pk

MAGIC = bytes([0x6C, 0x1B, 0x01])  # The last byte says that each row is a variant.
TWO_A1, MISSING, ONE_A1, NO_A1 = range(4)


def open_bed(path: Path) -> pk.PackedArray:
    """The codes, as (variants, samples). The .bim and .fam files beside it have a line for each of those."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"{path} is not a variant-major PLINK .bed file: it does not start with {MAGIC.hex(' ')}")
    variants, samples = (count_lines(path.with_suffix(suffix)) for suffix in (".bim", ".fam"))
    if (size := path.stat().st_size) != (expected := len(MAGIC) + variants * -(-samples // 4)):
        raise ValueError(f"{path} has {size} bytes, but {variants} variants of {samples} samples take {expected}")
    return pk.memmap(path, pk.uint2, (variants, samples), offset=len(MAGIC), row_align=8)


def count_lines(path: Path) -> int:
    with path.open(encoding="latin-1") as file:
        return sum(1 for line in file if line.strip())


def summarize(codes: pk.PackedArray) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """For each variant: the copies of its first allele, those of its second, and the share of missing calls."""
    counts = pk.bincount(codes, axis=1)
    first = 2 * counts[:, TWO_A1] + counts[:, ONE_A1]
    second = 2 * counts[:, NO_A1] + counts[:, ONE_A1]
    return first, second, counts[:, MISSING] / codes.shape[1]


def simulate(path: Path, variants: int, samples: int) -> Path:
    """Write random genotypes in Hardy-Weinberg proportions, with 2% of calls missing."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(MAGIC)
        for p in rng.beta(0.5, 2, variants):
            shares = 0.98 * np.array([p * p, 2 * p * (1 - p), (1 - p) ** 2])
            row = rng.choice([TWO_A1, ONE_A1, NO_A1, MISSING], samples, p=[*shares, 0.02])
            file.write(pk.asarray(row, pk.uint2).tobytes())
    path.with_suffix(".bim").write_text("".join(f"1\tvariant{k}\t0\t{k + 1}\tA\tG\n" for k in range(variants)))
    path.with_suffix(".fam").write_text("".join(f"family{k} sample{k} 0 0 0 -9\n" for k in range(samples)))
    return path


def report(codes: pk.PackedArray) -> None:
    first, second, missing = summarize(codes)
    print(f"{codes.shape[0]:,} variants of {codes.shape[1]:,} samples, in {codes.nbytes:,} bytes")
    print(f"{'variant':>8} {'A1':>8} {'A2':>8} {'missing':>8}")
    for k in range(min(5, len(codes))):
        print(f"{k:8} {first[k]:8} {second[k]:8} {missing[k]:8.2%}")
    rare = np.minimum(first, second) < 0.01 * (first + second)
    print(f"{missing.mean():.2%} of calls are missing, and {rare.sum():,} variants have a minor allele under 1%")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bed", nargs="?", type=Path)
    parser.add_argument("--variants", type=int, default=10_000, help="how many to simulate")
    parser.add_argument("--samples", type=int, default=2_503, help="how many to simulate")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        try:
            report(open_bed(options.bed or simulate(Path(folder, "simulated.bed"), options.variants, options.samples)))
        except (OSError, ValueError) as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
