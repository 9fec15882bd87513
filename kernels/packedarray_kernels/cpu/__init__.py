"""The CPU back end. Importing it loads no compiler: that waits for the first program."""

from .device import DEVICE, is_compiler_loaded, target

__all__ = ["DEVICE", "is_compiler_loaded", "target"]
