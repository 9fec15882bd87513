"""SPIR-V and LLVM IR that read and write the words of a PackedArray, and a Vulkan runner for the SPIR-V."""

from ._layout import Layout
from ._llvm import emit_llvm
from ._runner import run_vulkan
from ._spirv import emit_spirv

__all__ = ["Layout", "emit_llvm", "emit_spirv", "run_vulkan"]
