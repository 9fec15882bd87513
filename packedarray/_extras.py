"""Optional dependencies, imported on use."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, *, extra: str) -> ModuleType:
    """Import a module, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs packedarray's '{extra}' extra ({error}): "
            f'run `pip install ".[{extra}]"` in a clone of packedarray'
        ) from error
