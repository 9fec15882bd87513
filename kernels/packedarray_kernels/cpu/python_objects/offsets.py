"""Where CPython and NumPy keep the fields that compiled code reads, and a check that they still do."""

from __future__ import annotations

import ctypes
import functools
import platform
import weakref

import numpy as np
from numpy._core import multiarray

from ...core.views import address_of

_HEADER_BYTES = object.__basicsize__
POINTER_BYTES = 8

# Byte offsets in any object, in a tuple, and in NumPy's PyArrayObject and PyArray_Descr.
OBJECT_TYPE = _HEADER_BYTES - POINTER_BYTES
TUPLE_LENGTH = _HEADER_BYTES
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = _HEADER_BYTES
ARRAY_NDIM = _HEADER_BYTES + 8
ARRAY_SHAPE = _HEADER_BYTES + 16
ARRAY_STRIDES = _HEADER_BYTES + 24
ARRAY_DTYPE = _HEADER_BYTES + 40
ARRAY_FLAGS = _HEADER_BYTES + 48
ARRAY_WEAK_REFERENCES = np.ndarray.__weakrefoffset__
DTYPE_BYTE_ORDER = _HEADER_BYTES + 10
WRITEABLE_FLAG = 0x400  # NPY_ARRAY_WRITEABLE
OWN_DATA_FLAG = 0x4  # NPY_ARRAY_OWNDATA
_API_PLACES = {"PyArray_Empty": 184, "PyArray_Scalar": 60}  # NumPy never moves a function in its table.


def _word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def numpy_function(name: str) -> int:
    """The address of a function of NumPy's C API, which spares the parsing of arguments."""
    opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = opener(("PyCapsule_GetPointer", ctypes.pythonapi))(multiarray._ARRAY_API, None)
    return _word_at(table + POINTER_BYTES * _API_PLACES[name])


@functools.cache
def slot_offset(cls: type, name: str) -> int:
    """Found by looking at an instance, so that it holds however CPython orders slots."""
    probe: object = object.__new__(cls)
    marker = object()
    object.__setattr__(probe, name, marker)  # The class may be frozen.
    for offset in range(_HEADER_BYTES, cls.__basicsize__, POINTER_BYTES):
        if _word_at(id(probe) + offset) == id(marker):
            return offset
    raise _unknown_layout(f"the slot {cls.__name__}.{name}")


def described(cls: type) -> tuple[object, ...]:
    """Every offset that compiled code for this class could hold. The names of cached kernels depend on it."""
    fixed = [value for name, value in globals().items() if name.isupper()]
    return *fixed, *[slot_offset(cls, name) for name in vars(cls)["__slots__"]]


def _unknown_layout(field: str) -> RuntimeError:
    return RuntimeError(
        f"packedarray cannot run on {platform.python_implementation()} {platform.python_version()} with NumPy "
        f"{np.__version__}, as {field} is not where it expects: upgrade packedarray, or use a 64-bit CPython and "
        "a NumPy that this release supports"
    )


def quick_address(array: object) -> int:
    """Where a NumPy array's first element is. NumPy's own ways to tell take five times as long."""
    return ctypes.c_size_t.from_address(id(array) + ARRAY_DATA).value


def check() -> None:
    """Read objects whose contents are known as compiled code would, and raise if any field is elsewhere."""
    if platform.python_implementation() != "CPython" or ctypes.sizeof(ctypes.c_void_p) != POINTER_BYTES:
        raise _unknown_layout("every field of an object")
    array = np.empty((3, 5), np.int16)[:, ::2]
    read_only = np.broadcast_to(array, (3, 3))
    pair = array, read_only

    def require(field: str, found: object, expected: object) -> None:
        if found != expected:
            raise _unknown_layout(field)

    def words(owner: object, offset: int, count: int) -> list[int]:
        return [_word_at(id(owner) + offset + POINTER_BYTES * k) for k in range(count)]

    def integer(owner: object, offset: int) -> int:
        return ctypes.c_int32.from_address(id(owner) + offset).value

    require("an object's type", words(pair, OBJECT_TYPE, 1), [id(tuple)])
    require("a tuple's length", words(pair, TUPLE_LENGTH, 1), [2])
    require("a tuple's first item", words(pair, TUPLE_ITEMS, 2), [id(array), id(read_only)])
    require("an array's data", words(array, ARRAY_DATA, 1), [address_of(array)])
    require("an array's number of axes", integer(array, ARRAY_NDIM), 2)
    require("an array's dtype", words(array, ARRAY_DTYPE, 1), [id(array.dtype)])
    orders = [ctypes.string_at(id(dtype) + DTYPE_BYTE_ORDER, 1) for dtype in (array.dtype, np.dtype(">u4"))]
    require("a dtype's byte order", orders, [b"=", b">"])
    writeable = [bool(integer(x, ARRAY_FLAGS) & WRITEABLE_FLAG) for x in pair]
    require("an array's writeable flag", writeable, [True, False])
    owning = [bool(integer(x, ARRAY_FLAGS) & OWN_DATA_FLAG) for x in (array.base, array)]
    require("an array's flag for owning its data", owning, [True, False])
    mark = weakref.ref(array)
    require("an array's weak references", [words(x, ARRAY_WEAK_REFERENCES, 1) for x in pair], [[id(mark)], [0]])
    # NumPy keeps the strides just after the shape. Checking that first spares us following a wild pointer.
    (shape,), (strides,) = words(array, ARRAY_SHAPE, 1), words(array, ARRAY_STRIDES, 1)
    require("an array's shape", strides - shape, 2 * POINTER_BYTES)
    require("an array's shape", [_word_at(shape + POINTER_BYTES * k) for k in range(4)], [3, 3, 10, 4])


check()
