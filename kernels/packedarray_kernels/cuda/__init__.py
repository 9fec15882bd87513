"""The CUDA back end.

Importing it raises ImportError if numba-cuda is missing, and does not need a GPU.
"""

from .device import DEVICE
from .runtime import accept_argument, require
from .thread import DeviceMemory, StoreMemory

__all__ = ["DEVICE", "DeviceMemory", "StoreMemory", "accept_argument", "require"]
