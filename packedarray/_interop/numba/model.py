"""The Numba types of a packed array and of its dtype, and their passage between Python and compiled code."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NoReturn, get_args

from numba import from_dtype, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.core.target_extension import current_target
from numba.core.typeconv import Conversion
from numba.extending import (
    NativeValue,
    box,
    lower_cast,
    make_attribute_wrapper,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from packedarray_kernels.core.device import View
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.shapes import Placement
from packedarray_kernels.emit.access import Access
from packedarray_kernels.runtime.fingerprint import FINGERPRINT, digest_of
from packedarray_kernels.runtime.lending import lend

from ... import _devices
from ..._dtypes import BY_ELEMENT, DType, element_of, numpy_dtype
from ..._planning.operands import wrap

# Part of every type, so that a user's ``cache=True`` never gives back code from another release.
_RELEASE = FINGERPRINT + digest_of(Path(__file__).parent)
# The device of an array that a CUDA kernel has made over its own words. An argument's words are always global.
ANY_CUDA_MEMORY = "cuda, in any memory"


class PackedType(types.IterableType):  # type: ignore[misc]
    """In compiled code it is a struct: the words, then the shape, strides and offset as 64-bit integers."""

    def __init__(self, access: Access, ndim: int, mutable: bool, device: str) -> None:
        self.access = access
        self.ndim = ndim
        self.mutable = mutable
        self.device = device
        self.release = _RELEASE  # An attribute, so that Numba's cache pickles it.
        self.scalar = from_dtype(numpy_dtype(access.element))
        self.words = types.Array(types.uint32, 1, "C", readonly=not mutable)
        axes = types.UniTuple(types.int64, ndim)
        self.members = [("words", self.words), ("shape", axes), ("bit_strides", axes), ("bit_offset", types.int64)]
        self.fields = types.Tuple([member for _, member in self.members])
        access_mode = "" if mutable else "readonly "
        layout = f"{access.placement}, big" if access.is_big else access.placement
        super().__init__(f"{access_mode}packed({BY_ELEMENT[access.element]}, {ndim}d, {layout}, {device})")

    @property
    def key(self) -> tuple[Any, ...]:
        return self.name, self.release

    def with_ndim(self, ndim: int) -> PackedType:
        return PackedType(self.access, ndim, self.mutable, self.device)

    @property
    def iterator_type(self) -> RowIteratorType:
        if not self.ndim:
            raise TypingError("iteration over a 0-d array")
        return RowIteratorType(self)

    def unify(self, context: Any, other: Any) -> PackedType | None:
        """One variable may hold arrays of several layouts. It gets the code that is right for them all."""
        if not isinstance(other, PackedType) or other.access.element is not self.access.element:
            return None
        if (other.ndim, other.access.is_big) != (self.ndim, self.access.is_big):
            return None
        if other.device != self.device and "cpu" in (self.device, other.device):
            return None
        device = self.device if other.device == self.device else ANY_CUDA_MEMORY
        loosest = max(self.access, other.access, key=lambda access: get_args(Placement).index(access.placement))
        return PackedType(loosest, self.ndim, self.mutable and other.mutable, device)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if self.unify(context, other) == other else None


class RowIteratorType(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, array: PackedType) -> None:
        self.array = array
        super().__init__(f"iter({array})", array.with_ndim(array.ndim - 1) if array.ndim > 1 else array.scalar)


class PackedDTypeType(types.DTypeSpec, types.Opaque):  # type: ignore[misc]
    """It has no value at run time. ``scalar`` is the type of an unpacked element."""

    def __init__(self, element: Element) -> None:
        self.element = element
        self.scalar = from_dtype(numpy_dtype(element))
        super().__init__(f"packed dtype({BY_ELEMENT[element]})")

    @property
    def key(self) -> tuple[Any, ...]:
        return self.name, _RELEASE

    @property
    def dtype(self) -> Any:
        """The unpacked dtype, which NumPy's functions use. On a GPU that is refused, as it would save no memory."""
        if current_target() == "cuda":
            raise TypingError(
                f"this call makes an ordinary array, which cannot hold packed {BY_ELEMENT[self.element]}: make "
                f"it of np.uint32 and pass it to pk.frombuffer, or ask for np.{numpy_dtype(self.element).type.__name__}"
            )
        return self.scalar


def has_packed(typemap: dict[str, Any]) -> bool:
    """Whether any variable of a function is a packed array."""
    return any(isinstance(given, PackedType) for given in typemap.values())


_packed_type = functools.cache(PackedType)


def type_of(view: View) -> PackedType:
    if not view.device.is_host:
        enable_launches()
    access = Access(view.element, view.placement, view.is_big)
    return _packed_type(access, view.ndim, view.writeable, view.device.name)


@register_model(PackedType)
class _Model(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: PackedType) -> None:
        super().__init__(manager, numba_type, numba_type.members)


for _name in ("shape", "bit_strides", "bit_offset"):
    make_attribute_wrapper(PackedType, _name, _name)


@lower_cast(PackedType, PackedType)  # type: ignore[untyped-decorator]
def _loosen(context: Any, ir_builder: Any, source: PackedType, target: PackedType, array: Any) -> Any:
    return array


@lower_constant(PackedType)  # type: ignore[untyped-decorator]
def _refuse_constant(*_: Any) -> NoReturn:
    raise TypingError("a kernel cannot take a packed array from a global or a closure: pass it as an argument")


@register_model(RowIteratorType)
class _IteratorModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: RowIteratorType) -> None:
        members = [("index", types.EphemeralPointer(types.int64)), ("array", numba_type.array)]
        super().__init__(manager, numba_type, members)


register_model(PackedDTypeType)(models.OpaqueModel)


@lower_constant(PackedDTypeType)  # type: ignore[untyped-decorator]
def _constant_dtype(context: Any, *_: Any) -> Any:
    return context.get_dummy_value()


@unbox(PackedDTypeType)  # type: ignore[untyped-decorator]
def _unbox_dtype(numba_type: PackedDTypeType, dtype: Any, c: Any) -> Any:
    return NativeValue(c.context.get_dummy_value())


@box(PackedDTypeType)  # type: ignore[untyped-decorator]
def _box_dtype(numba_type: PackedDTypeType, value: Any, c: Any) -> Any:
    return c.pyapi.unserialize(c.pyapi.serialize_object(BY_ELEMENT[numba_type.element]))


@typeof_impl.register(DType)  # type: ignore[untyped-decorator]
def _dtype_type(dtype: DType, context: Any) -> PackedDTypeType:
    return PackedDTypeType(element_of(dtype))


def _host_fields(array: Any) -> tuple[Any, ...]:
    view = array._view
    if not view.device.is_host:
        raise TypeError("a CPU kernel cannot take an array on a CUDA device: move it with to_device('cpu')")
    words = view.data.view("=u4") if view.is_big else lend(view.data)  # Numba has no big-endian arrays.
    return words, view.shape, view.strides, view.offset


def _device_fields(numba_type: PackedType, array: Any) -> tuple[Any, tuple[Any, ...]]:
    view = array._view
    if view.device.is_host:
        raise TypeError("a CUDA kernel cannot take an array on the CPU: move it with to_device('cuda')")
    return numba_type.fields, (view.data, view.shape, view.strides, view.offset)


def enable_launches() -> None:
    """Teach numba-cuda to pass a packed array to a kernel, member by member."""
    _devices.cuda()  # This says what is missing, if anything is.
    from packedarray_kernels import cuda

    cuda.accept_argument(PackedType, _device_fields)


def _call_python(c: Any, function: Any, *arguments: Any) -> Any:
    callee = c.pyapi.unserialize(c.pyapi.serialize_object(function))
    result = c.pyapi.call_function_objargs(callee, arguments)
    c.pyapi.decref(callee)
    return result


@unbox(PackedType)  # type: ignore[untyped-decorator]
def _unbox(numba_type: PackedType, array: Any, c: Any) -> Any:
    value = cgutils.alloca_once_value(c.builder, c.context.get_constant_null(numba_type))
    fields = _call_python(c, _host_fields, array)
    failed = cgutils.alloca_once_value(c.builder, cgutils.is_null(c.builder, fields))
    with c.builder.if_then(cgutils.is_not_null(c.builder, fields)):
        native = c.unbox(numba_type.fields, fields)
        c.pyapi.decref(fields)
        c.builder.store(native.value, value)  # A tuple of the members has the struct's own layout.
        c.builder.store(native.is_error, failed)
    return NativeValue(c.builder.load(value), is_error=c.builder.load(failed))


def _from_fields(fields: tuple[Any, ...], numba_type: PackedType) -> Any:
    words, shape, strides, offset = fields
    words = words.view(">u4") if numba_type.access.is_big else words
    return wrap(View(words, _devices.CPU.form(numba_type.access.element), shape, strides, offset, numba_type.mutable))


@box(PackedType)  # type: ignore[untyped-decorator]
def _box(numba_type: PackedType, value: Any, c: Any) -> Any:
    fields = c.box(numba_type.fields, value)
    array = _call_python(c, functools.partial(_from_fields, numba_type=numba_type), fields)
    c.pyapi.decref(fields)
    return array
