"""What users' kernels can do with a packed array. The same definitions serve ``@njit`` and ``@cuda.jit``.

Each is emitted straight into the user's function. An ``@overload`` would be compiled apart from it, without
its ``boundscheck``.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.extending import infer_getattr, lower_builtin, lower_getattr

from packedarray_kernels.core.builder import Value
from packedarray_kernels.core.emulation import atomic_refusal
from packedarray_kernels.emit.llvm import LlvmBuilder, LlvmMemory

from ... import atomic
from .model import PackedType, enable_launches


def _axes_taken(array: PackedType, index: Any) -> int:
    items = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not all(isinstance(item, types.Integer) for item in items):
        raise TypingError(f"in a kernel, a packed array takes only integers as indices, not {index}")
    if len(items) > array.ndim:
        raise TypingError(f"too many indices: the packed array has {array.ndim} axes, not {len(items)}")
    return len(items)


class _Site:
    """The element or row that one index picks, in the code being emitted."""

    def __init__(self, context: Any, ir_builder: Any, signature: Any, arguments: Any) -> None:
        self.context, self.b = context, LlvmBuilder(ir_builder)
        self.type, index_type = signature.args[:2]
        self.array = cgutils.create_struct_proxy(self.type)(context, ir_builder, value=arguments[0])
        many = isinstance(index_type, types.BaseTuple)
        indices = cgutils.unpack_tuple(ir_builder, arguments[1]) if many else [arguments[1]]
        self.shape = cgutils.unpack_tuple(ir_builder, self.array.shape, self.type.ndim)
        self.strides = cgutils.unpack_tuple(ir_builder, self.array.bit_strides, self.type.ndim)
        self.position = self.b.wrap(self.array.bit_offset)
        for axis, (given, kind) in enumerate(zip(indices, index_type if many else [index_type], strict=True)):
            index = self.b.wrap(given).resize(64, signed=kind.signed)
            if kind.signed:
                index += index.ashr(63) & self.b.wrap(self.shape[axis])
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, ir_builder, index.handle, self.shape[axis], axis)
            self.position += index * self.b.wrap(self.strides[axis])
        data = context.make_array(self.type.words)(context, ir_builder, self.array.words).data
        self.words = self.words_to_store = LlvmMemory(self.b, data)
        if ir_builder.module.triple.startswith("nvptx"):
            enable_launches()  # Even for an array on the CPU, so that its launch is refused with the reason.
            from packedarray_kernels import cuda

            self.words, self.words_to_store = cuda.DeviceMemory(self.b, data), cuda.StoreMemory(self.b, data)
        self.operands = list(zip(arguments[2:], signature.args[2:], strict=True))

    def integers(self, *, as_stored: bool = True) -> list[Value]:
        """The arguments after the index, in 64 bits. Floats truncate, unless a bool is to hold them."""
        wanted = types.boolean if as_stored and self.type.access.element.boolean else types.int64
        return [
            self.b.wrap(self.context.cast(self.b.ir, value, kind, wanted)).resize(64) for value, kind in self.operands
        ]

    def scalar(self, value: Value) -> Any:
        return self.context.cast(self.b.ir, value.handle, types.int64, self.type.scalar)


def _define(function: Any, arity: int, result_type: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Give ``function`` a meaning when the first of its ``arity`` arguments is a packed array."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            if keywords or len(arguments) != arity or not isinstance(arguments[0], PackedType):
                return None
            plain = [types.unliteral(argument) for argument in arguments]
            return result_type(*plain)(*plain)

    infer_global(function)(Template)
    lower_builtin(function, PackedType, *[types.Any] * (arity - 1))(emit)


def _picked_type(array: PackedType, index: Any) -> Any:
    left = array.ndim - _axes_taken(array, index)
    return array.with_ndim(left) if left else array.scalar


def _pick(context: Any, ir_builder: Any, signature: Any, arguments: Any) -> Any:
    site, row_type = _Site(context, ir_builder, signature, arguments), signature.return_type
    if not isinstance(row_type, PackedType):
        return site.scalar(site.type.access.load(site.words, site.position))
    row = cgutils.create_struct_proxy(row_type)(context, ir_builder)
    row.words, row.bit_offset = site.array.words, site.position.handle
    row.shape = cgutils.pack_array(ir_builder, site.shape[-row_type.ndim :])
    row.bit_strides = cgutils.pack_array(ir_builder, site.strides[-row_type.ndim :])
    if context.enable_nrt:
        context.nrt.incref(ir_builder, row_type, row._getvalue())
    return row._getvalue()


def _store_type(array: PackedType, index: Any, *values: Any) -> Any:
    if not array.mutable:
        raise TypingError("cannot store into a read-only packed array")
    if _axes_taken(array, index) != array.ndim:
        raise TypingError(f"a store needs an integer for each of the packed array's {array.ndim} axes")
    if not all(isinstance(value, types.Integer | types.Boolean | types.Float) for value in values):
        raise TypingError(f"a packed array holds integers and bools, not {', '.join(map(str, values))}")
    return types.none


def _store(*emission: Any) -> Any:
    site = _Site(*emission)
    site.type.access.store(site.words_to_store, site.position, *site.integers())
    return site.context.get_dummy_value()


def _length_type(array: PackedType) -> Any:
    if not array.ndim:
        raise TypingError("len() of unsized object")
    return types.int64


def _lengths(context: Any, ir_builder: Any, array_type: PackedType, array: Any) -> Any:
    shape = cgutils.create_struct_proxy(array_type)(context, ir_builder, value=array).shape
    return cgutils.unpack_tuple(ir_builder, shape, array_type.ndim)


def _length(context: Any, ir_builder: Any, signature: Any, arguments: Any) -> Any:
    return _lengths(context, ir_builder, signature.args[0], arguments[0])[0]


def _size(context: Any, ir_builder: Any, array_type: PackedType, array: Any) -> Any:
    lengths = _lengths(context, ir_builder, array_type, array)
    return functools.reduce(ir_builder.mul, lengths, context.get_constant(types.int64, 1))


def _ndim(context: Any, ir_builder: Any, array_type: PackedType, array: Any) -> Any:
    return context.get_constant(types.int64, array_type.ndim)


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = PackedType

    def generic_resolve(self, array: PackedType, name: str) -> Any:
        return types.int64 if name in ("ndim", "size") else None


def _atomic_type(name: str, array: PackedType, index: Any, *values: Any) -> Any:
    _store_type(array, index, *values)
    if reason := atomic_refusal(name, *array.access):
        raise TypingError(reason)
    return array.scalar


def _atomic(name: str) -> Callable[..., Any]:
    def emit(*emission: Any) -> Any:
        site = _Site(*emission)
        # Saturating needs the amount itself, where a bool would keep only whether it is zero.
        operands = site.integers(as_stored=name != "add_saturate")
        return site.scalar(site.type.access.atomic(site.words, site.position, name, *operands))

    return emit


_define(operator.getitem, 2, _picked_type, _pick)
_define(operator.setitem, 3, _store_type, _store)
_define(len, 1, _length_type, _length)
lower_getattr(PackedType, "size")(_size)
lower_getattr(PackedType, "ndim")(_ndim)
for _name in atomic.__all__:
    _define(getattr(atomic, _name), 3 + (_name == "cas"), functools.partial(_atomic_type, _name), _atomic(_name))
