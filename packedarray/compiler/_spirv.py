"""The SPIR-V entry points and linkable functions around each op."""

from __future__ import annotations

from typing import Unpack

from packedarray._dtypes import BY_ELEMENT, DTypeLike
from packedarray_kernels.core.builder import Value
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.layout import WORD_BITS
from packedarray_kernels.emit.spirv import SpirvBuilder, SpirvMemory, arithmetic_needs
from packedarray_kernels.emit.spirv_module import (
    ARITHMETIC,
    BUFFER_ACCESS,
    Capability,
    Decoration,
    Instruction,
    Op,
    StorageClass,
)

from . import _kernel_interface as interface
from . import _operations as operations
from ._addressing import Addressing
from ._layout import dynamic_names, may_straddle
from ._operations import VALUE_BITS, Elements
from ._request import ACCESSORS, BITFIELDS, INDEXED, KERNELS, WRITERS, Options, Request, parse_request

_GL_COMPUTE = 5
_LOCAL_SIZE = 17
_NUM_WORKGROUPS, _GLOBAL_INVOCATION_ID = 24, 28
_EXPORT = 0


def emit_spirv(op: str, dtype: DTypeLike, **options: Unpack[Options]) -> bytes:
    """A binary SPIR-V 1.3 module: a Vulkan compute kernel, or one function to link into a shader.

    Parameters
    ----------
    op : str
        A kernel: "scatter", "gather", "pack" or "unpack". Or a function: "load", "store",
        "bitfield_insert", "bitfield_sextract" or "bitfield_uextract".
    dtype : dtype
        Any packed dtype. The bit-field ops take the integer ones, "int64" and "uint64".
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
    capabilities : iterable of str, optional
        All that the target has, by their SPIR-V names. 8- and 16-bit values and storage are used only if
        they are listed. The module declares those that it uses.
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
    request = parse_request("spirv", op, dtype, options)
    builder = SpirvBuilder()
    define = _kernel if request.op in KERNELS else _accessor if request.op in ACCESSORS else _bitfield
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


def _has(request: Request, by_width: dict[int, Capability]) -> bool:
    """Whether the target lists the capability for the element's width."""
    return by_width.get(request.element.bits) in (request.capabilities or ())


def _value_bits(request: Request) -> int:
    """The width of a function's values: the element's own where the target computes in it."""
    element = request.element
    if element.boolean:
        return 1
    return element.bits if _has(request, ARITHMETIC) else max(element.bits, VALUE_BITS)


def _stored_bits(request: Request) -> int:
    """The width of each access to the words: the element's own where the target can store it by itself."""
    bits = request.element.bits
    storable = _has(request, ARITHMETIC if request.storage_class == "Workgroup" else BUFFER_ACCESS)
    return bits if storable and not may_straddle(request.layout, bits, bits) else WORD_BITS


def _words(builder: SpirvBuilder, request: Request, pointer: Instruction) -> tuple[SpirvMemory, Elements]:
    element, stored_bits = request.element, _stored_bits(request)
    word_bits = stored_bits if _has(request, ARITHMETIC) else WORD_BITS
    storage_class, ordered = StorageClass[request.storage_class], request.order == "acq_rel"
    memory = SpirvMemory(builder, pointer, word_bits, stored_bits, element.signed, storage_class, ordered)
    if word_bits != stored_bits:
        element = Element(element.kind, word_bits)
    return memory, Elements(memory, element, request.store)


def _words_buffer(builder: SpirvBuilder, request: Request, descriptor: tuple[int, int]) -> Instruction:
    return builder.buffer("words", _stored_bits(request), descriptor, writable=request.op in WRITERS)


def _kernel(builder: SpirvBuilder, request: Request) -> None:
    def bind(name: str, bits: int, binding: int, writable: bool = False) -> SpirvMemory:
        return SpirvMemory(builder, builder.buffer(name, bits, (0, binding), writable=writable), bits, bits)

    index_bits = request.index_bits
    words, elements = _words(builder, request, _words_buffer(builder, request, (0, interface.WORDS)))
    indices = bind("indices", index_bits, interface.INDICES)
    values = bind("values", VALUE_BITS, interface.VALUES, request.op not in WRITERS)
    numbers = bind("dynamic_numbers", index_bits, interface.DYNAMIC_NUMBERS)
    builder.module.notes.append(interface.describe(request))

    position = begin_entry_point(builder, request.name)
    indexed = request.op in INDEXED
    count = values.length().minimum(indices.length(), signed=False) if indexed else values.length()
    with builder.when(position.less(count, signed=False)):
        dynamic = [numbers.load(position.like(k)) for k in range(len(dynamic_names(request.layout)))]
        operations.kernel_step(
            request.op,
            elements,
            Addressing(builder, request, words.stored_bits, dynamic),
            index=indices.load(position) if indexed else position.resize(index_bits),
            word_count=words.length().resize(index_bits),
            values=values,
            position=position,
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
        variable = builder.variable(label, StorageClass.Input, builder.type(32, 3))
        module.decorate(variable, Decoration.BuiltIn, number)
        entry_point.operands.append(variable)
        vector = builder.expression(Op.Load, 32, 3, variable)
        return [builder.expression(Op.CompositeExtract, 32, 1, vector.handle, axis) for axis in range(2)]

    x, y = built_in("invocation", _GLOBAL_INVOCATION_ID)
    columns, _ = built_in("workgroup_count", _NUM_WORKGROUPS)
    return y * columns * interface.WORKGROUP_SIZE + x


def _begin_export(
    builder: SpirvBuilder,
    name: str,
    result: tuple[int, int] | None,
    parameters: dict[str, tuple[int, int]],
    words_type: Instruction | None = None,
) -> tuple[list[Instruction], list[Value]]:
    """Start a linkable function of integers of these widths and lanes, after the words if they are passed."""
    pointers = {} if words_type is None else {"words": words_type}
    types = pointers | {parameter: builder.type(*shape) for parameter, shape in parameters.items()}
    function, arguments = builder.begin_function(result and builder.type(*result), list(types.values()))
    shapes = [*parameters.values(), *([result] if result else [])]
    function.needs = (Capability.Linkage, *arithmetic_needs(*(bits for bits, _ in shapes)))
    builder.module.decorate(function, Decoration.LinkageAttributes, name, _EXPORT)
    for instruction, label in zip((function, *arguments), (name, *types), strict=True):
        builder.module.name(instruction, label)
    integers = zip(arguments[len(pointers) :], parameters.values(), strict=True)
    return arguments[: len(pointers)], [Value(builder, argument, *shape) for argument, shape in integers]


def _workgroup_pointer_type(builder: SpirvBuilder, request: Request) -> Instruction:
    layout, bits = request.layout, _stored_bits(request)
    if layout is None or dynamic_names(layout):
        raise ValueError(
            "storage_class='Workgroup' needs a static layout, because a workgroup array's length is part of "
            "its type: pass layout=Layout(shape)"
        )
    if request.descriptor_set or request.binding:
        raise ValueError("storage_class='Workgroup' has no descriptor_set or binding: leave them out")
    length = layout.word_count(BY_ELEMENT[request.element], bits)
    if not 0 < length < 2**32:
        raise ValueError(f"storage_class='Workgroup' holds 1 to 2**32 - 1 words, but layout has {length}")
    count = builder.constant(length, 32).handle
    array = builder.module.declare(Op.TypeArray, builder.type(bits), count, needs=arithmetic_needs(bits))
    return builder.pointer_type(StorageClass.Workgroup, array)


def _accessor(builder: SpirvBuilder, request: Request) -> None:
    value_bits = _value_bits(request)
    parameters = {name: (bits, 1) for name, bits in operations.accessor_parameters(request, value_bits).items()}
    words_type = _workgroup_pointer_type(builder, request) if request.storage_class == "Workgroup" else None
    result_shape = (value_bits, 1) if request.op == "load" else None
    pointers, arguments = _begin_export(builder, request.name, result_shape, parameters, words_type)
    if pointers:
        (pointer,) = pointers
    else:
        # Passing a buffer would take variable pointers, so the function declares its own. The caller, and
        # other linked functions, may declare the same one.
        pointer = _words_buffer(builder, request, (request.descriptor_set, request.binding))
        builder.module.decorate(pointer, Decoration.Aliased)
    words, elements = _words(builder, request, pointer)
    builder.end_function(
        operations.access(request, builder, elements, arguments, word_bits=words.stored_bits, value_bits=value_bits)
    )


def _bitfield(builder: SpirvBuilder, request: Request) -> None:
    parameters = operations.bitfield_parameters(request, _value_bits(request))
    _, arguments = _begin_export(builder, request.name, parameters["base"], parameters)
    builder.end_function(operations.bitfield_result(request.op, builder, arguments))
