"""Running jobs over dtypes and sizes, and reporting the outcome as text."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._creation import min_dtype
from .._dtypes import DType
from .jobs import JOBS, Workload
from .timing import measure


class Measurement(NamedTuple):
    dtype: str
    size: int
    packed_bytes: int
    native_dtype: str
    native_bytes: int
    operation: str
    peer: str
    packed_seconds: float
    native_seconds: float
    speedup: float


def read_values(path: str | os.PathLike[str]) -> tuple[NDArray[Any], DType]:
    """The flat values of an .npy file, and the narrowest dtype that holds them."""
    try:
        values: NDArray[Any] = np.lib.format.open_memmap(path, mode="r").ravel(order="K")
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)!r} is not an .npy file of numbers: {error}") from None
    if values.size == 0:
        raise ValueError(f"{os.fspath(path)!r} holds no values")
    dtype = min_dtype(values)
    if values.dtype.kind == "f" and (values != np.trunc(values)).any():
        raise ValueError(f"{os.fspath(path)!r} holds fractions, which packing would lose: quantise them first")
    return values, dtype


def survey(
    values: NDArray[Any], dtype: DType, names: Sequence[str], device: str, announce: Callable[[str], None]
) -> Iterator[Measurement]:
    """Check and time each named job on these values."""
    announce(f"{dtype}, {values.size:,} elements: preparing")
    workload = Workload(values, dtype, device)
    facts = dtype.name, values.size, workload.a.nbytes, dtype.dtype.name, workload.x.nbytes
    for number, name in enumerate(names, 1):
        announce(f"{dtype}, {values.size:,} elements: {name} ({number} of {len(names)})")
        job = JOBS[name](workload)
        packed, native = measure(job, workload.finish)
        yield Measurement(*facts, name, f"{workload.library}: {job.peer}", packed, native, native / packed)


def _scaled(amount: float, units: Sequence[str], base: int) -> str:
    for unit in units[:-1]:
        if round(amount) < 1000:
            return f"{amount:.3g} {unit}"
        amount /= base
    return f"{amount:.3g} {units[-1]}"


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, ["ns", "us", "ms", "s"], 1000)


def format_bytes(count: int) -> str:
    return _scaled(count, ["B", "KiB", "MiB", "GiB"], 1024)


def table(results: Sequence[Measurement]) -> str:
    """The results for one dtype and size."""
    first = results[0]
    ratio = first.native_bytes / first.packed_bytes
    rows = [
        (f"{first.size:,} elements", f"packed {first.dtype}", f"native {first.native_dtype}", "gain", "native call"),
        ("memory", format_bytes(first.packed_bytes), format_bytes(first.native_bytes), f"{ratio:.2f}x", ""),
    ]
    for r in results:
        seconds = format_seconds(r.packed_seconds), format_seconds(r.native_seconds)
        rows.append((r.operation, *seconds, f"{r.speedup:.2f}x", r.peer))
    return "\n".join("{:<24}{:>15}{:>15}{:>10}   {}".format(*row).rstrip() for row in rows)
