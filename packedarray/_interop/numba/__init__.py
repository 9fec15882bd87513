"""PackedArray as an argument of users' kernels. Importing this registers it with Numba."""

from . import operations  # noqa: F401
from .model import type_of

__all__ = ["type_of"]
