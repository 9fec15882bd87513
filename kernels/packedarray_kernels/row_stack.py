"""Let numba-cuda 0.30 compile under NumPy 2.5, which has removed a name that it overloads: `np.row_stack`.

numba-cuda reads that name when it compiles its first kernel, which may be a user's, before any packed call. So the
name is lent to NumPy for just as long as the module that reads it takes to load. Nothing is imported until then.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

_READER = "numba.cuda.np.arrayobj"


class _Lender:
    """An import hook that leaves the finding to the others."""

    _searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _READER or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        if loader:
            load = loader.exec_module

            def load_with_the_name(module: ModuleType) -> None:
                vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
                try:
                    load(module)
                finally:
                    del vars(np)["row_stack"]

            loader.exec_module = load_with_the_name
        return spec


if "row_stack" not in vars(np):
    sys.meta_path.insert(0, _Lender())
