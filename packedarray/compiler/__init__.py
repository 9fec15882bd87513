"""SPIR-V, LLVM IR, GLSL and C that read and write the words of a PackedArray, and a Vulkan runner."""

from ._layout import Layout
from ._llvm import emit_llvm
from ._runner import VulkanDevice, run_vulkan
from ._source import emit_source
from ._spirv import emit_spirv

__all__ = ["Layout", "VulkanDevice", "emit_llvm", "emit_source", "emit_spirv", "run_vulkan"]
