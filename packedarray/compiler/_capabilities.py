"""The SPIR-V capabilities that the emitter can use, and the names that a target may list."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

from ._checks import keyword


class Capability(IntEnum):
    Shader = 1
    Linkage = 5
    Int64 = 11
    Int16 = 22
    Int8 = 39
    StorageBuffer16BitAccess = 4433
    StorageBuffer8BitAccess = 4448


ARITHMETIC = {8: Capability.Int8, 16: Capability.Int16, 64: Capability.Int64}
BUFFER_ACCESS = {8: Capability.StorageBuffer8BitAccess, 16: Capability.StorageBuffer16BitAccess}

# Modules are SPIR-V 1.3, which has absorbed the extensions for storage buffers and for 16-bit storage.
EXTENSIONS = {Capability.StorageBuffer8BitAccess: "SPV_KHR_8bit_storage"}

# What each name grants. Those that change nothing are here so that a compute target's list can be pasted in.
_GRANTS = {
    **Capability.__members__,
    "Int64Atomics": Capability.Int64,
    "UniformAndStorageBuffer8BitAccess": Capability.StorageBuffer8BitAccess,
    **dict.fromkeys(
        ("UniformAndStorageBuffer16BitAccess", "StorageUniform16", "StorageUniformBufferBlock16"),
        Capability.StorageBuffer16BitAccess,
    ),
    **dict.fromkeys(
        (
            *("Matrix", "Float16", "Float64", "StoragePushConstant8", "StoragePushConstant16"),
            *("VariablePointers", "VariablePointersStorageBuffer", "GroupNonUniform"),
        ),
        Capability.Shader,
    ),
}


def parse_capabilities(names: str | Iterable[str]) -> frozenset[Capability]:
    """What a target with these capabilities allows. Shader and Linkage go without saying."""
    allowed = {Capability.Shader, Capability.Linkage}
    if not isinstance(names, Iterable):
        raise TypeError(f"capabilities takes names, not {names!r}: pass a list such as ['Int8']")
    for name in names.replace(",", " ").split() if isinstance(names, str) else names:
        if str(name).strip().lower() == "kernel":
            raise ValueError(
                "capabilities has 'Kernel': an OpenCL module reaches memory through raw pointers, and the "
                "emulation needs a Shader module's arrays of words; leave it out, or use emit_llvm"
            )
        allowed.add(_GRANTS[keyword("capabilities", name, _GRANTS)])
    return frozenset(allowed)
