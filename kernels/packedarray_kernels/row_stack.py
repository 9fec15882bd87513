"""Let numba-cuda 0.30 compile under NumPy 2.5, which has removed a name that it overloads: `np.row_stack`.

numba-cuda reads that name when it compiles its first kernel, which may be a user's, before any packed call. So the
name is lent to NumPy for just as long as the module that reads it takes to load. Nothing is imported until then.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .core.importing import around_import


@contextmanager
def _lending() -> Iterator[None]:
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        del vars(np)["row_stack"]


if "row_stack" not in vars(np):
    around_import("numba.cuda.np.arrayobj", _lending)
