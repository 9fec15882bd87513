"""Emitted functions as Python calls them, each bound to settings that it keeps alive."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from ...core.builder import Value
from ...core.device import View
from ...core.shapes import MAX_AXES, WORD_BITS
from ..runtime.jit import Emitter, function_address, run_time_pointers
from ..simd.records import Field, IntegerField, Record
from ..simd.vectors import Pointer
from . import offsets
from .objects import Object, data_address, immortal, owned
from .operand_objects import new_view

# By an emitter's number of arguments: METH_O, METH_FASTCALL, and that with METH_KEYWORDS.
_CONVENTIONS = {2: 0x8, 3: 0x80, 4: 0x82}
_NUMPY_FUNCTIONS = {
    "empty_function": offsets.numpy_function("PyArray_Empty"),
    "scalar_function": offsets.numpy_function("PyArray_Scalar"),
}


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
# A function that is passed the instance first when it is found on a class, as Python's own functions are.
as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))
_NAME = immortal(b"packedarray_kernel")


@functools.cache
def _definition(code: int, flags: int) -> int:
    """The address of a definition. CPython reads it until the last of its functions is freed, however late."""
    return ctypes.addressof(immortal(_MethodDefinition(_NAME, code, flags)))


def python_function(
    bound: object, emit: Emitter, *specialisation: Hashable, lightly: bool = False
) -> Callable[..., Any]:
    """An emitter as a Python function. The emitter returns a new reference.

    It takes ``bound``, and then either one argument, or the address of several and their number. After those it
    may take the names of keywords, which are a tuple or null.
    """
    flags = _CONVENTIONS[len(run_time_pointers(emit))]
    definition = _definition(function_address(emit, *specialisation, lightly=lightly), flags)
    function: Callable[..., Any] = _new_function(definition, bound, None)
    return function


class ObjectField(Field[Object]):
    """A Python object."""

    def __get__(self, record: Record, owner: type[Record]) -> Object:
        return Object.at_address(record.at[self.index])

    def encode(self, value: object) -> int:
        return id(value)


class ConstantField(ObjectField):
    """A Python object that is the same for every function, and so is never passed to `Bound.function`."""

    def __init__(self, value: object) -> None:
        self.value = value


class ArrayField(Field[Pointer]):
    """The data of a NumPy array."""

    def __get__(self, record: Record, owner: type[Record]) -> Pointer:
        return record.b.pointer(record.at[self.index])

    def encode(self, value: Any) -> int:
        return data_address(value)


class Bound(Record):
    """The settings that a function is bound to."""

    int_type = ConstantField(int)
    numpy_int_type = ConstantField(np.integer)
    tuple_type = ConstantField(tuple)
    view_type = ConstantField(View)
    array_type = ConstantField(np.ndarray)
    word_dtype = ConstantField(np.dtype(np.uint32))
    zero = ConstantField(0)
    true = ConstantField(True)
    empty_function = IntegerField()
    scalar_function = IntegerField()

    def new_array(self, ndim: Value, length: Callable[[Value], Value], dtype: Object) -> Object:
        """As `numpy.empty`, where the axis of ``length(k)`` has ``k`` others after it."""
        b = self.b
        shape = b.scratch(8 * MAX_AXES)
        with b.loop(0, (ndim <= MAX_AXES).select(ndim, 0)) as k:  # NumPy raises for more axes, and reads none.
            shape[ndim - 1 - k] = length(k)
        # It takes over a reference to the dtype, even if it raises.
        return owned(b, b.call_address(self.empty_function, ndim, shape, dtype.kept(), 0))

    def new_scalar(self, at: Pointer, dtype: Object) -> Object:
        """A NumPy scalar of the bytes at an address."""
        return owned(self.b, self.b.call_address(self.scalar_function, at, dtype.address, 0))

    def new_packed(self, form: Object, bit_count: Value, shape: Object, strides: Object) -> Object:
        """A view of new words, whose padding is zero."""
        word_count = (bit_count + WORD_BITS - 1) // WORD_BITS
        words = self.new_array(word_count.like(1), lambda _: word_count, self.word_dtype)
        with self.b.when(word_count.ne(0)):
            words.data.words().store(word_count - 1, self.b.constant(0, WORD_BITS))
        layout = {"shape": shape, "strides": strides, "offset": self.zero}
        return new_view(self.view_type, data=words, form=form, writeable=self.true, **layout)

    def is_integer(self, item: Object) -> Value:
        """Whether an object is an int, but not a bool, or one of NumPy's integers."""
        found = self.b.variable(item.has_type(self.int_type))
        with self.b.when(~found.value):
            # NumPy counts timedelta64 among its integers, but it is no index.
            found.value = item.is_instance(self.numpy_int_type) & item.has_index()
        return found.value

    @classmethod
    def function(cls, emit: Emitter, specialisation: tuple[Hashable, ...], **values: object) -> Callable[..., Any]:
        """A field that is given no value is zero, or null."""
        values |= {name: field.value for name, field in cls.fields.items() if isinstance(field, ConstantField)}
        values |= _NUMPY_FUNCTIONS
        numbers = np.zeros(len(cls.fields), np.int64)
        for name, value in values.items():
            numbers[cls.fields[name].index] = cls.fields[name].encode(value)
        # The values are in a tuple because the garbage collector never empties one that is still referred to.
        return python_function((numbers, *values.values()), emit, *specialisation, lightly=True)

    @classmethod
    def of(cls, bound: Pointer) -> Self:
        return cls(Object(bound)[0].data)
