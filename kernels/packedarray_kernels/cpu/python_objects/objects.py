"""Python's objects as emitted code reads and makes them. The package's docstring has the rules of ownership."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numpy.typing import NDArray

from ...core.builder import Value
from ...runtime.threads import HAS_GIL
from ..simd.vectors import CACHE_LINE, Pointer, VectorBuilder, round_up
from . import offsets

Class: TypeAlias = type  # Inside `Object`, ``type`` is a property.
_Kept = TypeVar("_Kept")
_EQUAL = 2  # Py_EQ


def immortal(value: _Kept) -> _Kept:
    """Never free an object, not even at exit, when its module goes: threads and finalizers may still run kernels."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)
    return value


def data_address(array: NDArray[Any]) -> int:
    """As `views.address_of`, in a fifth of the time."""
    return ctypes.c_size_t.from_address(id(array) + offsets.ARRAY_DATA).value


def _argument(b: VectorBuilder, given: Object | Pointer | Value | int) -> Value:
    return given.address if isinstance(given, Object | Pointer) else b.integer(given)


def python(b: VectorBuilder, name: str, *arguments: Object | Pointer | Value | int) -> Value:
    """Call a function of CPython's."""
    return b.wrap(b.call(name, ir.IntType(64), *[_argument(b, x).handle for x in arguments]))


def owned(b: VectorBuilder, reference: Value) -> Object:
    """Take over a reference. A null one means that Python has raised, and then the emitted function does too."""
    b.return_if(reference.eq(0), reference)
    held = b.zero_at_entry()

    def release() -> None:
        python(b, "Py_DecRef", held.value)

    if b.loop_depth:
        with b.when(held.value.ne(0)):
            release()
    held.value = reference
    b.at_return(held, release)
    return Object.at_address(reference)


def new_object(b: VectorBuilder, name: str, *arguments: Object | Pointer | Value | int) -> Object:
    """Call a function of CPython's that gives a new reference."""
    return owned(b, python(b, name, *arguments))


def new_integer(value: Value) -> Object:
    assert isinstance(value.builder, VectorBuilder)
    return new_object(value.builder, "PyLong_FromLongLong", value)


def new_tuple(length: Value, item: Callable[[Value], Value]) -> Object:
    """A tuple of integers, in which ``item(k)`` has ``k`` others after it."""
    b = length.builder
    assert isinstance(b, VectorBuilder)
    made = new_object(b, "PyTuple_New", length)
    with b.loop(0, length) as k:
        number = python(b, "PyLong_FromLongLong", item(k))
        b.return_if(number.eq(0), number)
        made.items[length - 1 - k] = number
    return made


def new_space(b: VectorBuilder, byte_count: Value) -> Pointer:
    """As `VectorBuilder.scratch`, but never on the stack. If there is no memory for it, the function raises."""
    owner = new_object(b, "PyBytes_FromStringAndSize", 0, byte_count + CACHE_LINE)
    return b.pointer(round_up(python(b, "PyBytes_AsString", owner), CACHE_LINE))


def new_instance(type_object: Object, cls: type, **slots: Object) -> Object:
    """An instance of ``cls``, or of a subclass, with these slots filled. Its ``__init__`` is not run."""
    made = new_object(type_object.b, "PyType_GenericAlloc", type_object, 0)
    for name, value in slots.items():
        (made.at + offsets.slot_offset(cls, name))[0] = value.kept()
    return made


def thread_id(b: VectorBuilder) -> Value:
    """As `threading.get_ident`."""
    return python(b, "PyThread_get_thread_ident").resize(8 * ctypes.sizeof(ctypes.c_ulong)).resize(64)


@contextmanager
def without_gil(b: VectorBuilder) -> Iterator[None]:
    state = python(b, "PyEval_SaveThread")
    yield
    python(b, "PyEval_RestoreThread", state)


class Object:
    """A Python object at run time. The caller knows which kind, and holds the GIL."""

    def __init__(self, at: Pointer) -> None:
        self.at = at
        self.address = at.address
        self.b = at.builder

    @staticmethod
    def at_address(address: Value) -> Object:
        assert isinstance(address.builder, VectorBuilder)
        return Object(address.builder.pointer(address))

    def _field(self, offset: int) -> Value:
        return (self.at + offset)[0]

    def same_as(self, other: Object) -> Value:
        return self.address.eq(other.address)

    def equals(self, other: Object) -> Value:
        """Python's ``==``."""
        answer = python(self.b, "PyObject_RichCompareBool", self, other, _EQUAL).resize(32)
        self.b.return_if(answer < 0, self.address.like(0))
        return answer.ne(0)

    def unless(self, condition: Value, other: Object) -> Object:
        """This object, or the other where a condition holds."""
        return Object.at_address(condition.select(other.address, self.address))

    @property
    def is_null(self) -> Value:
        return self.address.eq(0)

    @property
    def type(self) -> Object:
        return Object.at_address(self._field(offsets.OBJECT_TYPE))

    def has_type(self, cls: Object) -> Value:
        """Whether it is of exactly this class."""
        return self.type.same_as(cls)

    def is_instance(self, cls: Object) -> Value:
        return python(self.b, "PyType_IsSubtype", self.type, cls).resize(32).ne(0)

    def has_index(self) -> Value:
        return python(self.b, "PyIndex_Check", self).resize(32).ne(0)

    def kept(self) -> Value:
        """A new reference."""
        python(self.b, "Py_IncRef", self)
        return self.address

    def return_it(self) -> None:
        self.b.ir.ret(self.kept().handle)

    def call(self, *arguments: Object) -> Object:
        vector = self.b.scratch(offsets.POINTER_BYTES * len(arguments))
        for k, argument in enumerate(arguments):
            vector[k] = argument.address
        return new_object(self.b, "PyObject_Vectorcall", self, vector, len(arguments), 0)

    def ask(self, number: Value) -> Value:
        """Call a function from one integer to another."""
        return self.call(new_integer(number)).integer()

    def ask_float(self) -> Value:
        """Call a function that takes nothing and gives a float."""
        b = self.b
        answer = new_object(b, "PyObject_CallNoArgs", self)
        return b.bits_of(b.call("PyFloat_AsDouble", ir.DoubleType(), answer.address.handle), 64, 1)

    def integer(self) -> Value:
        """The value of an int that is known to fit 64 bits."""
        return python(self.b, "PyLong_AsLongLong", self)

    def bounded_integer(self) -> tuple[Value, Value]:
        """The value of anything with ``__index__``, and whether it is too large for that to be right."""
        b = self.b
        overflowed = b.scratch(8)
        value = python(b, "PyLong_AsLongLongAndOverflow", self, overflowed)
        with b.when(value.eq(-1)):
            b.return_if(python(b, "PyErr_Occurred").ne(0), value.like(0))
        return value, overflowed.load(32).ne(0)

    def truth(self) -> Value:
        """The value of a bool, Python's or NumPy's, or whether a dict has items."""
        return python(self.b, "PyObject_IsTrue", self).resize(32).ne(0)

    # A tuple.

    @property
    def length(self) -> Value:
        return self._field(offsets.TUPLE_LENGTH)

    @property
    def items(self) -> Pointer:
        return self.at + offsets.TUPLE_ITEMS

    def __getitem__(self, index: Value | int) -> Object:
        return Object.at_address(self.items[index])

    # An instance of a class with slots.

    def slot(self, cls: Class, name: str) -> Object:
        """A slot that never changes."""
        return Object.at_address(self._field(offsets.slot_offset(cls, name)))

    def attribute(self, cls: Class, name: str, interned_name: Object) -> Value:
        """A new reference to what is in a slot that another thread may set, or null if it is empty."""
        if HAS_GIL:  # No other thread runs between the read and the new reference.
            return self.slot(cls, name).kept()
        address = python(self.b, "PyObject_GenericGetAttr", self, interned_name)
        with self.b.when(address.eq(0)):
            python(self.b, "PyErr_Clear")
        return address

    # A NumPy array.

    @property
    def data(self) -> Pointer:
        return self.b.pointer(self._field(offsets.ARRAY_DATA))

    @property
    def ndim(self) -> Value:
        return (self.at + offsets.ARRAY_NDIM).load(32).resize(64)

    @property
    def shape(self) -> Pointer:
        return self.b.pointer(self._field(offsets.ARRAY_SHAPE))

    @property
    def byte_strides(self) -> Pointer:
        return self.b.pointer(self._field(offsets.ARRAY_STRIDES))

    @property
    def dtype(self) -> Object:
        return Object.at_address(self._field(offsets.ARRAY_DTYPE))

    @property
    def is_big_endian(self) -> Value:
        dtype = self.b.pointer(self._field(offsets.ARRAY_DTYPE))
        return (dtype + offsets.DTYPE_BYTE_ORDER).load(8).eq(ord(">"))

    def _has_flag(self, flag: int) -> Value:
        return ((self.at + offsets.ARRAY_FLAGS).load(32) & flag).ne(0)

    @property
    def writeable(self) -> Value:
        return self._has_flag(offsets.WRITEABLE_FLAG)

    @property
    def is_unlent(self) -> Value:
        """Whether it owns its memory, and lacks the mark of `lending.lend`."""
        return self._has_flag(offsets.OWN_DATA_FLAG) & self._field(offsets.ARRAY_WEAK_REFERENCES).eq(0)
