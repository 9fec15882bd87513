"""What a SPIR-V kernel and its caller agree on: the bindings, and a note in the module for the runner."""

from __future__ import annotations

import json
from dataclasses import astuple
from typing import NamedTuple

from packedarray._dtypes import BY_ELEMENT
from packedarray_kernels.emit.spirv_module import Op, read_instructions

from ._layout import Layout
from ._request import Request

WORKGROUP_SIZE = 64
WORDS, INDICES, VALUES, DYNAMIC_NUMBERS = range(4)

_PREFIX = "packedarray kernel "


class KernelInterface(NamedTuple):
    op: str
    dtype: str
    name: str
    index_bits: int
    layout: Layout | None


def describe(request: Request) -> str:
    layout = request.layout and astuple(request.layout)
    dtype = BY_ELEMENT[request.element].name
    return _PREFIX + json.dumps([request.op, dtype, request.name, request.index_bits, layout])


def read_interface(module: bytes) -> KernelInterface:
    instructions = list(read_instructions(module))
    for op, operands in instructions:
        if op == Op.ModuleProcessed and operands.startswith(_PREFIX.encode()):
            if instructions[-1][0] != Op.FunctionEnd:
                raise ValueError(f"module is cut short at byte {len(module)}: emit it again")
            kernel, dtype, name, index_bits, layout = json.loads(operands[len(_PREFIX) :].rstrip(b"\0"))
            return KernelInterface(kernel, dtype, name, index_bits, layout and Layout(*layout))
    raise ValueError(
        "module does not describe itself as a kernel: pass a scatter, gather, pack or unpack from "
        "emit_spirv, with its debug instructions"
    )
