"""The self-check that decides whether the patches fit the installed Dask. There is a case for each."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.local import get_sync

from ..._creation import asarray
from ..._named_dtypes import int4


def _assigned(x: Any) -> Any:
    x = x.copy()
    x[x < 0] = np.int8(1)
    return x


# Each must give the same dtype and values in Dask as in memory.
_CASES: dict[str, Callable[[Any], Any]] = {
    "arithmetic": lambda x: x + x,
    "astype": lambda x: (x + x).astype("int8") * 10,
    "assignment": _assigned,
    "a ufunc's dtype": lambda x: np.add(x, x, dtype="int8"),
    "out": lambda x: np.add(x, x, out=x.astype("int8")),
    "sum": lambda x: np.sum(x, dtype=int4),
    "cumsum": lambda x: np.cumsum(x, 0, int4),
    "dot": lambda x: np.dot(x, x),
    "a product of bools": lambda x: (x < 7) @ (x < 7),
    "diff": np.diff,
    "zeros_like": np.zeros_like,
    "pad": lambda x: np.pad(x, 1),
}


def run() -> None:
    eager = asarray(np.array([7, -8, 6, 5], np.int8), int4)
    lazy, plain = da.from_array(eager, 2), da.ones(4, chunks=2)
    arrays = {name: case(lazy) for name, case in _CASES.items()}
    computed, total = dask.compute(arrays, plain.sum(), scheduler=get_sync, callbacks=[], optimize_graph=False)
    if total != plain.size:
        raise ValueError("an ordinary array was affected")
    for name, case in _CASES.items():
        expected, found = case(eager), computed[name]
        if {repr(arrays[name].dtype), repr(found.dtype)} != {
            repr(expected.dtype)
        } or found.tolist() != expected.tolist():
            raise ValueError(f"{name} gave {found!r}, declared as {arrays[name].dtype}, and not {expected!r}")
    try:
        pickle.dumps(dict(lazy.store(eager, lock=False, compute=False).dask))
    except TypeError:
        return
    raise ValueError("store would let other processes write to a copy")
