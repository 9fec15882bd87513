"""Saving and loading. docs/files.md specifies the format, which every later release must read."""

from .reading import describe, load
from .writing import save

__all__ = ["describe", "load", "save"]
