"""`emit_spirv`, and its compute kernels."""

from __future__ import annotations

from typing import Unpack

from packedarray._dtypes import DTypeLike
from packedarray_kernels.core.builder import Value
from packedarray_kernels.emit.spirv import SpirvBuilder, SpirvMemory
from packedarray_kernels.emit.spirv_module import (
    ARITHMETIC,
    Capability,
    Decoration,
    Instruction,
    Module,
    Op,
    StorageClass,
)

from . import _bulk as bulk
from . import _kernel_interface as interface
from . import _operations as operations
from . import _spirv_words as words
from ._addressing import Addressing
from ._layout import dynamic_names
from ._operations import VALUE_BITS
from ._request import ACCESSORS, BITFIELDS, INDEXED, KERNELS, WRITERS, Options, Request, parse_request
from ._runs import period, store_unrolled
from ._spirv_functions import define_accessor, define_bitfield

_GL_COMPUTE = 5
_LOCAL_SIZE = 17
_NUM_WORKGROUPS, _GLOBAL_INVOCATION_ID = 24, 28


def emit_spirv(op: str, dtype: DTypeLike, **options: Unpack[Options]) -> bytes:
    """A binary SPIR-V module: a Vulkan compute kernel, or one function to link into a shader.

    Parameters
    ----------
    op : str
        A kernel: "scatter", "gather", "pack" or "unpack". Or a function: "load", "store",
        "bitfield_insert", "bitfield_sextract" or "bitfield_uextract".
    dtype : dtype
        Any packed dtype, or "float32". The bit-field ops take the integer ones, "int64" and "uint64".
    store : {"clear_set", "cas"}
        An atomic AND then an atomic OR, as in MLIR, or a compare-and-swap loop.
    order : {"acq_rel", "relaxed"}
        The memory order of the atomics.
    index_bits : {32, 64}
        The width of indices, which are unsigned.
    layout : Layout or PackedArray, optional
        Where the elements lie. By default they are one dense stream from the first bit of the words.
    name : str, optional
        The entry point ("main") or exported function (the op).
    granularity : {"element", "word"}
        What an invocation of "pack" or "unpack" handles: one element, or the fewest that fill whole words. Those
        need atomics only on a word that is shared, and their ``order`` is "relaxed" by default.
    spirv_version : {"1.3", "1.0", "1.1", "1.2"}
        The version of SPIR-V. Vulkan 1.0 takes "1.0".
    capabilities : iterable of str, optional
        All that the target has, by their SPIR-V names. 8- and 16-bit values and storage are used only if
        they are listed. The module declares those that it uses. With "Kernel" it is for OpenCL.
    storage_class : {"StorageBuffer", "Workgroup"}
        Where "load" and "store" find the words. "Workgroup" needs a static layout.
    descriptor_set, binding : int, default 0
        The storage buffer of "load" and "store".
    offset_bits, count_bits : {32, 8, 16, 64}
        The widths of a bit-field op's last two parameters.
    lanes : int, default 1
        The vector length of a bit-field op, up to 4.

    Returns
    -------
    bytes

    Examples
    --------
    >>> from packedarray.compiler import emit_spirv
    >>> emit_spirv("scatter", "int4", store="cas")[:4].hex()
    '03022307'
    """
    return assemble(parse_request("spirv", op, dtype, options))


def assemble(request: Request) -> bytes:
    if request.for_opencl:
        words.check_opencl(request)
    builder = SpirvBuilder(Module(request.spirv_version, request.index_bits if request.for_opencl else None))
    define = _kernel if request.op in KERNELS else define_accessor if request.op in ACCESSORS else define_bitfield
    define(builder, request)
    if request.capabilities is not None:
        for capability in builder.module.capabilities():
            if capability not in request.capabilities:
                raise ValueError(
                    f"capabilities lacks {capability.name}, which {_cause(request, capability)} needs: "
                    "add it, or use 32 bits"
                )
    return builder.module.assemble()


def _cause(request: Request, capability: Capability) -> str:
    for option in ("offset_bits", "count_bits") if request.op in BITFIELDS else ("index_bits",):
        if ARITHMETIC.get(getattr(request, option)) == capability:
            return f"{option}={getattr(request, option)}"
    return f"a dtype of {request.element.bits} bits"


def _kernel(builder: SpirvBuilder, request: Request) -> None:
    def bind(name: str, bits: int, binding: int, writable: bool = False, floating: bool = False) -> SpirvMemory:
        buffer = builder.buffer(name, bits, (0, binding), writable=writable, floating=floating)
        return SpirvMemory(builder, buffer, bits, bits, floating=floating)

    index_bits = request.index_bits
    memory, elements = words.elements_at(builder, request, words.buffer(builder, request, (0, interface.WORDS)))
    indices = bind("indices", index_bits, interface.INDICES)
    values = bind("values", VALUE_BITS, interface.VALUES, request.op not in WRITERS, request.floating)
    numbers = bind("dynamic_numbers", index_bits, interface.DYNAMIC_NUMBERS)
    builder.module.notes.append(interface.describe(request))

    position = begin_entry_point(builder, request.name)
    indexed = request.op in INDEXED
    count = values.length().minimum(indices.length(), signed=False) if indexed else values.length()
    with words.ordering(builder, request), builder.when(position.less(count, signed=False)):
        dynamic = [numbers.load(position.like(k)) for k in range(len(dynamic_names(request.layout)))]
        addressing = Addressing(builder, request, memory.stored_bits, dynamic)
        index = indices.load(position) if indexed else position.resize(index_bits)
        word_count = memory.length().resize(index_bits)
        if bulk.owns_words(request):
            bulk.move_runs(
                request,
                elements,
                addressing,
                word_count=word_count,
                values=values,
                count=count.resize(index_bits),
                run_length=period(request.element.bits, memory.word_bits),
                store_run=store_unrolled,
                invocation=index,
            )
        else:
            operations.kernel_step(
                request.op, elements, addressing, index=index, word_count=word_count, values=values, position=position
            )
    builder.end_function()


def begin_entry_point(builder: SpirvBuilder, name: str) -> Value:
    """Start a compute kernel. Gives the number of the invocation, counted along the rows of a 2-d grid."""
    module = builder.module
    function, _ = builder.begin_function(None, [])
    module.name(function, name)
    entry_point = Instruction(Op.EntryPoint, [_GL_COMPUTE, function, name])
    size = Instruction(Op.ExecutionMode, [function, _LOCAL_SIZE, interface.WORKGROUP_SIZE, 1, 1])
    module.entry_points += [entry_point, size]

    def built_in(label: str, number: int) -> list[Value]:
        variable = builder.global_variable(label, StorageClass.Input, builder.type(32, 3))
        module.decorate(variable, Decoration.BuiltIn, number)
        entry_point.operands.append(variable)
        vector = builder.expression(Op.Load, 32, 3, variable)
        return [builder.expression(Op.CompositeExtract, 32, 1, vector.handle, axis) for axis in range(2)]

    x, y = built_in("invocation", _GLOBAL_INVOCATION_ID)
    columns, _ = built_in("workgroup_count", _NUM_WORKGROUPS)
    return y * columns * interface.WORKGROUP_SIZE + x
