"""Acting when another library's module is imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """An import hook that leaves the finding to the others."""

    def __init__(self, name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._name, self._context, self._searching = name, context, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._searching:  # Python holds its import lock while it asks a finder.
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        if loader:
            load = loader.exec_module

            def load_in_context(module: ModuleType) -> None:
                with self._context() if module.__name__ == name else nullcontext():  # A loader may serve others.
                    load(module)

            loader.exec_module = load_in_context
        return spec


def around_import(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    """If the module of this name is ever loaded, run its body inside ``context()``."""
    sys.meta_path.insert(0, _Watcher(name, context))
