"""Python's objects as emitted code reads and makes them, and emitted functions as Python calls them.

Taking a view apart in Python takes longer than adding a thousand elements, so kernels are handed the views themselves.
They use CPython's stable functions, and read the fields of tuples, slots and NumPy arrays, whose places are fixed.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from llvmlite import ir

from ..core.builder import Value
from .jit import Emitter, function_address, run_time_pointers
from .vectors import Pointer, Record, VectorBuilder

_HEADER_BYTES = object.__basicsize__
_ONE_ARGUMENT, _ARGUMENT_VECTOR = 0x8, 0x80  # METH_O and METH_FASTCALL
_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE


def python(b: VectorBuilder, name: str, *arguments: Pointer | Value | int) -> Value:
    """Call a function of CPython's."""
    handles = [(x.address if isinstance(x, Pointer) else b.integer(x)).handle for x in arguments]
    return b.wrap(b.call(name, ir.IntType(64), *handles))


def new_object(b: VectorBuilder, name: str, *arguments: Pointer | Value | int) -> Object:
    """Call a function of CPython's that gives a reference. If it raises, so does the emitted function."""
    made = python(b, name, *arguments)
    b.return_if(made.eq(0), made)
    return Object(b.pointer(made))


def new_integer(value: Value) -> Object:
    assert isinstance(value.builder, VectorBuilder)
    return new_object(value.builder, "PyLong_FromLongLong", value)


def new_tuple(length: Value, item: Callable[[Value], Value]) -> Object:
    """A tuple of integers. ``item`` is asked for the last first, and given how many come after."""
    b = length.builder
    assert isinstance(b, VectorBuilder)
    made = new_object(b, "PyTuple_New", length)
    with b.loop(0, length) as k:
        made[length - 1 - k] = new_integer(item(k))
    return made


@contextmanager
def without_gil(b: VectorBuilder) -> Iterator[None]:
    state = python(b, "PyEval_SaveThread")
    yield
    python(b, "PyEval_RestoreThread", state)


@functools.cache
def _slot_offset(cls: type, name: str) -> int:
    """Found by looking at an instance, so that it holds however CPython orders slots."""
    probe: object = object.__new__(cls)
    setattr(probe, name, marker := object())
    offsets = range(_HEADER_BYTES, cls.__basicsize__, 8)
    return next(at for at in offsets if ctypes.c_size_t.from_address(id(probe) + at).value == id(marker))


class Object:
    """A Python object at run time. The caller knows which kind, and holds the GIL."""

    def __init__(self, at: Pointer) -> None:
        self.at, self.address, self.b = at, at.address, at.builder

    @property
    def type(self) -> Value:
        return (self.at + (_HEADER_BYTES - 8))[0]

    def is_instance(self, cls: Value) -> Value:
        return python(self.b, "PyType_IsSubtype", self.type, cls).resize(32).ne(0)

    def kept(self) -> Object:
        python(self.b, "Py_IncRef", self.at)
        return self

    def release(self) -> None:
        python(self.b, "Py_DecRef", self.at)

    def call(self, *arguments: Object) -> Object:
        """Gives a reference, and takes over those of the arguments."""
        b, vector = self.b, self.b.stack(8 * len(arguments))
        for k, argument in enumerate(arguments):
            vector[k] = argument.address
        result = python(b, "PyObject_Vectorcall", self.at, vector, len(arguments), 0)
        for argument in arguments:
            argument.release()
        b.return_if(result.eq(0), result)
        return Object(b.pointer(result))

    def ask(self, number: Value) -> Value:
        """Call a function from one integer to another."""
        answer = self.call(new_integer(number))
        value = answer.integer()
        answer.release()
        return value

    def integer(self) -> Value:
        return python(self.b, "PyLong_AsLongLong", self.at)

    def bounded_integer(self) -> tuple[Value, Value]:
        """The value of anything with ``__index__``, and whether it is too large for that to be right."""
        b, overflowed = self.b, self.b.stack(8)
        value = python(b, "PyLong_AsLongLongAndOverflow", self.at, overflowed)
        with b.when(value.eq(-1)):
            b.return_if(python(b, "PyErr_Occurred").ne(0), value.like(0))
        return value, overflowed.load(32).ne(0)

    def truth(self) -> Value:
        return python(self.b, "PyObject_IsTrue", self.at).resize(32).ne(0)

    # A tuple.

    @property
    def length(self) -> Value:
        return (self.at + _HEADER_BYTES)[0]

    @property
    def items(self) -> Pointer:
        return self.at + tuple.__basicsize__

    def __getitem__(self, index: Value | int) -> Object:
        return Object(self.b.pointer(self.items[index]))

    def __setitem__(self, index: Value | int, item: Object) -> None:
        """Fill a new tuple, which takes over the reference."""
        self.items[index] = item.address

    # An instance of a class with slots.

    def slot(self, cls: Hashable, name: str) -> Object:
        return Object(self.b.pointer((self.at + _slot_offset(cls, name))[0]))

    def set_slots(self, cls: Hashable, **values: Object) -> None:
        """Fill a new instance, which takes over the references."""
        for name, value in values.items():
            (self.at + _slot_offset(cls, name))[0] = value.address

    # A NumPy array: the fields of PyArrayObject.

    @property
    def data(self) -> Pointer:
        return self.b.pointer((self.at + _HEADER_BYTES)[0])

    @property
    def ndim(self) -> Value:
        return (self.at + _HEADER_BYTES + 8).load(32).resize(64)

    @property
    def shape(self) -> Pointer:
        return self.b.pointer((self.at + _HEADER_BYTES)[2])

    @property
    def byte_strides(self) -> Pointer:
        return self.b.pointer((self.at + _HEADER_BYTES)[3])

    @property
    def dtype(self) -> Object:
        return Object(self.b.pointer((self.at + _HEADER_BYTES)[5]))

    @property
    def writeable(self) -> Value:
        return ((self.at + _HEADER_BYTES + 48).load(32) & _WRITEABLE).ne(0)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_definitions: dict[int, _MethodDefinition] = {}  # A function points to its definition, so none is ever freed.


def python_function(bound: object, emit: Emitter, *specialisation: Hashable) -> Callable[..., Any]:
    """An emitter as a Python function, which gives a reference.

    The emitter takes ``bound``, and then either one argument, or the address of several and their number.
    """
    address, flags = (
        function_address(emit, *specialisation),
        _ONE_ARGUMENT if len(run_time_pointers(emit)) == 2 else _ARGUMENT_VECTOR,
    )
    definition = _definitions.setdefault(address, _MethodDefinition(b"packedarray_kernel", address, flags))
    function: Callable[..., Any] = _new_function(ctypes.addressof(definition), bound, None)
    return function


class Bound(Record):
    """The settings that a function is bound to. A field that is not an integer holds the address of its object."""

    @classmethod
    def function(cls, emit: Emitter, specialisation: tuple[Hashable, ...], **values: object) -> Callable[..., Any]:
        numbers = [value if type(value) is int else id(value) for value in map(values.__getitem__, cls.fields)]
        return python_function((np.array(numbers, np.int64), values), emit, *specialisation)

    @classmethod
    def of(cls, bound: Pointer) -> Self:
        return cls(Object(bound)[0].data)

    def object(self, address: Value) -> Object:
        return Object(self.b.pointer(address))
