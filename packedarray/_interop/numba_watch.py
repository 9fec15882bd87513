"""Loads `_interop.numba` when Numba first compiles anything, without importing Numba.

An array's ``_numba_type_`` loads it too, but a kernel that makes its own arrays with ``pk.zeros`` is passed none.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


def _listen() -> None:
    from numba.core import event

    class Loading(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            from . import numba  # noqa: F401

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Loading())


class _AfterNumba:
    """An import hook that finds Numba as usual, and calls `_listen` once it has run."""

    _searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "numba" or self._searching:  # Python holds its import lock while it asks a finder.
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _ListeningLoader(name, spec.loader.path)
        return spec


class _ListeningLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _listen()


def watch() -> None:
    if sys.modules.get("numba"):
        _listen()
    else:
        sys.meta_path.insert(0, _AfterNumba())
