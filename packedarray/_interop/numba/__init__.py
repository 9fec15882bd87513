"""PackedArray in users' kernels. Importing this registers it with Numba."""

from . import attributes, creation, indexing, refusals, whole_arrays  # noqa: F401
from .model import type_of

__all__ = ["type_of"]
