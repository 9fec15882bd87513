"""The CUDA back end: the entry points of `backend.Backend`, and device memory.

Importing it raises ImportError if numba-cuda is missing, and does not need a GPU.
"""

from .elementwise import apply, convert, lookup
from .folds import fits, fold
from .indexing import gather, scatter
from .masks import find_true
from .memory import address, download, empty, upload, view_of, zeros
from .runtime import accept_argument, device_name, require, synchronize
from .single import atomic_kernel
from .thread import DeviceMemory, StoreMemory

__all__ = [
    "DeviceMemory",
    "StoreMemory",
    "accept_argument",
    "address",
    "apply",
    "atomic_kernel",
    "convert",
    "device_name",
    "download",
    "empty",
    "find_true",
    "fits",
    "fold",
    "gather",
    "lookup",
    "require",
    "scatter",
    "synchronize",
    "upload",
    "view_of",
    "zeros",
]
