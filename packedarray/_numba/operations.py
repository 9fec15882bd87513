"""What users' kernels can do with a packed array. The same definitions serve ``@njit`` and ``@cuda.jit``."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, overload_attribute

from packedarray_kernels.builder import Value
from packedarray_kernels.llvm import LlvmBuilder, LlvmMemory

from .. import atomic
from .._device import cuda
from .model import PackedType, enable_launches


def _index_types(array: Any, index: Any) -> list[Any] | None:
    """The type of each integer in an index, or None if this is not a packed array with such an index."""
    items = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not isinstance(array, PackedType):
        return None
    if not all(isinstance(item, types.Integer) for item in items):
        raise TypingError(f"in a kernel, a packed array takes only integers as indices, not {index}")
    if len(items) > array.ndim:
        raise TypingError(f"too many indices: the packed array has {array.ndim} axes, not {len(items)}")
    return items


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
            self.words, self.words_to_store = cuda().DeviceMemory(self.b, data), cuda().StoreMemory(self.b, data)
        self.operands = list(zip(arguments[2:], signature.args[2:], strict=True))

    def integers(self, *, as_stored: bool = True) -> list[Value]:
        """The arguments after the index, in 64 bits. Floats truncate, unless a bool is to hold them."""
        wanted = types.boolean if as_stored and self.type.access.element.boolean else types.int64
        return [
            self.b.wrap(self.context.cast(self.b.ir, value, kind, wanted)).resize(64) for value, kind in self.operands
        ]

    def scalar(self, value: Value) -> Any:
        return self.context.cast(self.b.ir, value.handle, types.int64, self.type.scalar)


@intrinsic(target="generic")  # type: ignore[untyped-decorator]
def _load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(*emission: Any) -> Any:
        site = _Site(*emission)
        return site.scalar(array.access.load(site.words, site.position))

    return array.scalar(array, index), generate


@intrinsic(target="generic")  # type: ignore[untyped-decorator]
def _row(typing_context: Any, array: Any, index: Any) -> Any:
    taken = len(index) if isinstance(index, types.BaseTuple) else 1
    row_type = array.with_ndim(array.ndim - taken)

    def generate(context: Any, ir_builder: Any, signature: Any, arguments: Any) -> Any:
        site = _Site(context, ir_builder, signature, arguments)
        row = cgutils.create_struct_proxy(row_type)(context, ir_builder)
        row.words, row.bit_offset = site.array.words, site.position.handle
        row.shape, row.bit_strides = (cgutils.pack_array(ir_builder, v[taken:]) for v in (site.shape, site.strides))
        if context.enable_nrt:
            context.nrt.incref(ir_builder, row_type, row._getvalue())
        return row._getvalue()

    return row_type(array, index), generate


@intrinsic(target="generic")  # type: ignore[untyped-decorator]
def _store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(*emission: Any) -> Any:
        site = _Site(*emission)
        array.access.store(site.words_to_store, site.position, *site.integers())
        return site.context.get_dummy_value()

    return types.none(array, index, value), generate


def _check_write(array: PackedType, index: Any, *values: Any) -> None:
    if not array.mutable:
        raise TypingError("cannot store into a read-only packed array")
    if len(_index_types(array, index) or ()) != array.ndim:
        raise TypingError(f"a store needs an integer for each of the packed array's {array.ndim} axes")
    if not all(isinstance(value, types.Integer | types.Boolean | types.Float) for value in values):
        raise TypingError(f"a packed array holds integers and bools, not {', '.join(map(str, values))}")


def _overload(function: Any) -> Callable[[Callable[..., Any]], Any]:
    decorator: Callable[[Callable[..., Any]], Any] = overload(function, target="generic", strict=False)
    return decorator


@_overload(operator.getitem)
def _getitem(array: Any, index: Any) -> Any:
    items = _index_types(array, index)
    if items is None:
        return None
    pick = _load if len(items) == array.ndim else _row
    return lambda array, index: pick(array, index)


@_overload(operator.setitem)
def _setitem(array: Any, index: Any, value: Any) -> Any:
    if not isinstance(array, PackedType):
        return None
    _check_write(array, index, value)
    return lambda array, index, value: _store(array, index, value)


@_overload(len)
def _len(array: Any) -> Any:
    return (lambda array: array.shape[0]) if isinstance(array, PackedType) and array.ndim else None


@overload_attribute(PackedType, "ndim", target="generic", strict=False)  # type: ignore[untyped-decorator]
def _ndim(array: Any) -> Any:
    ndim = array.ndim
    return lambda array: ndim


@intrinsic(target="generic")  # type: ignore[untyped-decorator]
def _product(typing_context: Any, lengths: Any) -> Any:
    def generate(context: Any, ir_builder: Any, signature: Any, arguments: Any) -> Any:
        factors = cgutils.unpack_tuple(ir_builder, arguments[0], len(lengths))
        return functools.reduce(ir_builder.mul, factors, context.get_constant(types.int64, 1))

    return types.int64(lengths), generate


@overload_attribute(PackedType, "size", target="generic", strict=False)  # type: ignore[untyped-decorator]
def _size(array: Any) -> Any:
    return lambda array: _product(array.shape)


def _register_atomic(name: str) -> None:
    def generate(*emission: Any) -> Any:
        site = _Site(*emission)
        # Saturating needs the amount itself, where a bool would keep only whether it is zero.
        operands = site.integers(as_stored=name != "add_saturate")
        return site.scalar(site.type.access.atomic(site.words, site.position, name, *operands))

    @intrinsic(target="generic")  # type: ignore[untyped-decorator]
    def step(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
        return array.scalar(array, index, value), generate

    @intrinsic(target="generic")  # type: ignore[untyped-decorator]
    def swap(typing_context: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
        return array.scalar(array, index, expected, value), generate

    def check(array: Any, index: Any, *values: Any) -> None:
        if not isinstance(array, PackedType):
            raise TypingError(f"atomic.{name} takes a packed array, not {array}")
        _check_write(array, index, *values)
        if reason := array.access.refusal(name):
            raise TypingError(reason)

    def typed_step(a: Any, index: Any, value: Any) -> Any:
        check(a, index, value)
        return lambda a, index, value: step(a, index, value)

    def typed_swap(a: Any, index: Any, expected: Any, value: Any) -> Any:
        check(a, index, expected, value)
        return lambda a, index, expected, value: swap(a, index, expected, value)

    _overload(getattr(atomic, name))(typed_swap if name == "cas" else typed_step)


for _name in atomic.__all__:
    _register_atomic(_name)
