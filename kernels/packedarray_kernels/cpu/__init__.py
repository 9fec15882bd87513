"""The CPU back end. Importing it loads no compiler: that waits for the first program."""

from .device import DEVICE, is_compiler_loaded, load_compiler, target

__all__ = ["DEVICE", "is_compiler_loaded", "load_compiler", "target"]
