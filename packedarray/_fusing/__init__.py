"""Fused functions: NumPy-style code that is traced into one expression, and run in one pass."""

from .function import Fused, Lowered, fuse, lowered

__all__ = ["Fused", "Lowered", "fuse", "lowered"]
