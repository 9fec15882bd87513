"""PackedArray: checks arguments, calls an operation and wraps the result."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike as NumpyDTypeLike
from numpy.typing import NDArray

from packedarray_kernels.core.view import Shape, View

from . import _device, _layout
from ._dtypes import BY_ELEMENT, DType, DTypeLike, element_of
from ._flags import Flags
from ._hooks import Hooks
from ._layout import ShapeLike
from ._methods import Methods
from ._named_dtypes import int4
from ._numpy import functions, ufuncs
from ._numpy.fallback import substitute
from ._ops import buffers, indexing, printing, repeats, single, transfer
from ._ops.values import Holder, checked_overflow, unwrap


class PackedArray(Methods, Hooks):
    """An n-dimensional array of 1- to 32-bit integers or bools, packed into 32-bit words.

    Parameters
    ----------
    shape : int or tuple of int
    dtype : DType, str or NumPy dtype
        The type of the elements, which all start as zero.
    device : {"cpu", "cuda"}

    Examples
    --------
    >>> a = pk.PackedArray((2, 4), dtype=pk.int4)
    >>> a[1, 1:] = [-8, 7, 1]
    >>> a
    PackedArray([[ 0,  0,  0,  0],
                 [ 0, -8,  7,  1]], dtype=int4)
    >>> a.nbytes
    4
    """

    # The last three are filled on first use, to make single elements and kernel calls quick.
    __slots__ = ("__weakref__", "_reader", "_typed", "_writer")
    __module__ = "packedarray"
    _reader: tuple[Callable[[int], int], int, int, Callable[[int], Any]] | None
    _writer: tuple[Callable[[tuple[Any, ...]], int], int, int] | None
    _typed: tuple[View, Any]

    def __init__(self, shape: ShapeLike, dtype: DTypeLike = int4, *, device: str = "cpu") -> None:
        self._view = transfer.full(shape, 0, element_of(dtype), _device.checked_device(device))
        self._reader = self._writer = None

    @staticmethod
    def _wrap(view: View) -> PackedArray:
        array = object.__new__(PackedArray)
        array._view, array._reader, array._writer = view, None, None
        return array

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def dtype(self) -> DType:
        return BY_ELEMENT[self._view.element]

    @property
    def device(self) -> str:
        """Where the words are: "cpu" or "cuda"."""
        return _device.device_of(self._view)

    @property
    def nbytes(self) -> int:
        """``ceil(size * bits / 8)``."""
        return -(-self.size * self._view.element.bits // 8)

    @property
    def words(self) -> Any:
        """The whole storage, shared with every view of it, as a 1-D uint32 array on the same device.

        It is read-only if it reaches past the ends of a shared buffer.
        """
        if not _device.on_host(self._view):
            return self._view.data
        words = self._view.data.view()
        words.flags.writeable = self._view.writeable and not buffers.overhangs(self._view.data)
        return words

    @property
    def bit_offset(self) -> int:
        """Where the first element starts, in bits from the start of `words`."""
        return self._view.offset

    @property
    def bit_strides(self) -> Shape:
        """The distance between neighbours along each axis, in bits."""
        return self._view.strides

    @property
    def flags(self) -> Flags:
        return Flags(self)

    @property
    def T(self) -> PackedArray:
        """A view with the axes reversed."""
        return self._wrap(transfer.transposed(self._view))

    @property
    def mT(self) -> PackedArray:
        """A view with the last two axes swapped."""
        return self._wrap(_layout.rearranged(self._view, np.matrix_transpose))

    @property
    def real(self) -> PackedArray:
        return self

    @property
    def imag(self) -> PackedArray:
        return self._wrap(_layout.read_only(transfer.full(self.shape, 0, self._view.element, self.device)))

    def __getitem__(self, key: Any) -> Any:
        view = self._view
        shape = view.shape
        if type(key) is int and len(shape) == 1 and 0 <= key < shape[0]:
            position = view.offset + key * view.strides[0]
        elif (found := single.position_of(view, key)) is not None:
            position = found
        else:
            return wrap(indexing.get(view, key))
        if self._reader is None:
            if not _device.on_host(view):
                return transfer.scalar(view.with_layout((), (), position))
            element = view.element
            self._reader = view.data.item, 32 - element.bits, element.mask, single.scalar_maker(element)
        word_at, last_shift, mask, make = self._reader
        word, shift = word_at(position >> 5), position & 31
        if shift > last_shift:
            word |= word_at((position >> 5) + 1) << 32
        return make(word >> shift & mask)

    def __setitem__(self, key: Any, value: Any) -> None:
        view = self._view
        shape = view.shape
        position: int | None
        if type(key) is int and len(shape) == 1 and 0 <= key < shape[0]:
            position = view.offset + key * view.strides[0]
        else:
            position = single.position_of(view, key)
        if type(value) is not int and isinstance(value, bool | np.integer | np.bool_):
            value = int(value)
        if position is not None and type(value) is int and view.writeable:
            if self._writer is None and _device.on_host(view):
                self._writer = _device.cpu.store_kernel(view), view.element.min, view.element.max
            if self._writer is not None:
                store, low, high = self._writer
                if low <= value <= high:
                    store((view.data, position, value))
                    return
        indexing.put(view, key, value)

    def __len__(self) -> int:
        if not self._view.shape:
            raise TypeError("len() of unsized object")
        return self._view.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self._view.shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def item(self, *index: Any) -> int | bool:
        """One element as a Python scalar: the only one, the one at a flat index, or the one at an index."""
        if not index:
            if self.size != 1:
                raise ValueError("can only convert an array of size 1 to a Python scalar")
            index = (0,)
        place = _layout.as_integers(index[0] if len(index) == 1 else index)
        if len(place) not in (1, self.ndim):
            raise ValueError("incorrect number of indices for array")
        value: int | bool = (self[place] if len(place) == self.ndim else self.take(place[0])).item()
        return value

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth value of an array of {self.size} elements is ambiguous. Use a.any() or a.all()"
            )
        return bool(self.item())

    def _only_value(self) -> int:
        if self.ndim:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return self.item()

    def __int__(self) -> int:
        return int(self._only_value())

    def __float__(self) -> float:
        return float(self._only_value())

    def __index__(self) -> int:
        if self._view.element.boolean or self.ndim:
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return self.item()

    def __repr__(self) -> str:
        return printing.as_repr(self._view)

    def __str__(self) -> str:
        return printing.as_str(self._view)

    def __format__(self, specification: str) -> str:
        return format(self[()] if self.ndim == 0 else str(self), specification)

    def unpack(self, dtype: NumpyDTypeLike | None = None, *, out: Any = None) -> Any:
        """The values as an ordinary array on the same device.

        Parameters
        ----------
        dtype : NumPy dtype, optional
            By default the narrowest that holds every value.
        out : array, optional
            An array of the same shape to fill.

        Examples
        --------
        >>> pk.asarray([-8, 7], pk.int4).unpack()
        array([-8,  7], dtype=int8)
        """
        return transfer.unpack(self._view, dtype, out)

    def tolist(self) -> Any:
        """The values as nested Python lists."""
        return np.asarray(self).tolist()

    def tobytes(self, *, row_align: int | None = None, bitorder: Literal["little", "big"] = "little") -> bytes:
        """The elements as a packed stream in C order. Padding is zero.

        Parameters
        ----------
        row_align : int, optional
            Pad the last axis to a multiple of this many bits.
        bitorder : {"little", "big"}
            "big" puts the highest bit first, as `numpy.packbits`, TIFF and PBM do.

        Examples
        --------
        >>> pk.asarray([1, 2, 3], pk.uint4).tobytes().hex()
        '2103'
        """
        return buffers.to_bytes(self._view, row_align, bitorder)

    def astype(
        self,
        dtype: Any,
        *,
        overflow: str = "wrap",
        copy: bool = True,
        casting: Any = "unsafe",
        order: Any = "K",
        subok: bool = True,
    ) -> Any:
        """Convert the values: to a PackedArray for a packed dtype, or to an ndarray for one of NumPy's.

        The result is in C order unless ``order`` is "F". ``subok`` is accepted, as NumPy's callers pass it.

        Examples
        --------
        >>> pk.asarray([7, -8], pk.int4).astype(pk.int3, overflow="saturate")
        PackedArray([ 3, -4], dtype=int3)
        """
        dtype = np.float64 if dtype is None else dtype
        if order in ("F", "f"):
            return self.T.astype(dtype, overflow=overflow, casting=casting).T
        transfer.check_casting(self._view.element, dtype, casting)
        result = transfer.astype(self._view, dtype, checked_overflow(overflow), copy)
        return self if result is self._view else wrap(result)

    def view(self, dtype: DTypeLike | None = None) -> PackedArray:
        """The same bits as another packed dtype. The last axis absorbs a change of width.

        Examples
        --------
        >>> pk.asarray([0xF8], pk.uint8).view(pk.int4)
        PackedArray([-8, -1], dtype=int4)
        """
        return self._wrap(_layout.retyped(self._view, element_of(self.dtype if dtype is None else dtype)))

    def copy(self, order: Any = "C") -> PackedArray:
        """A new array of the same values, with no gaps, in C order or with "F" in Fortran order."""
        return self._wrap(transfer.copy(self._view, order))

    def fill(self, value: Any) -> None:
        """Set every element to one value."""
        transfer.fill(self._view, value.item() if isinstance(value, PackedArray | np.ndarray) else value)

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> PackedArray:
        """As `numpy.reshape`: a view where that is possible, and otherwise a packed copy."""
        return self._wrap(transfer.reshape(self._view, shape[0] if len(shape) == 1 else shape, order, copy))

    def transpose(self, *axes: Any) -> PackedArray:
        """A view with the axes in another order."""
        return self._wrap(_layout.rearranged(self._view, np.ndarray.transpose, *axes))

    def flatten(self, order: Any = "C") -> PackedArray:
        """A 1-D packed copy."""
        return self._wrap(transfer.ravel(self._view, order, always_copy=True))

    def to_device(self, device: str) -> PackedArray:
        """The array on "cpu" or "cuda": itself if it is there already, and otherwise a packed copy."""
        moved = transfer.to_device(self._view, _device.checked_device(device))
        return self if moved is self._view else self._wrap(moved)

    def __copy__(self) -> PackedArray:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> PackedArray:
        return self.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # NumPy pickles the words, out of band too. Pickles name `_unpickle`, so its name and arguments stay.
        words = buffers.own_words(transfer.to_device(self._view, "cpu"))
        return _unpickle, (words, self.dtype.name, self.shape, self.device)

    def __array__(self, dtype: NumpyDTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if not _device.on_host(self._view):
            raise TypeError("this array is on a CUDA device: copy it with to_device('cpu') first")
        if copy is False:
            raise ValueError("a packed array cannot become a NumPy array without a copy")
        values: NDArray[Any] = transfer.unpack(self._view, dtype)
        return values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc.nin == 2 and ufunc.nout == 1 and not ufunc.signature and inputs[0] is self:
            other, (out,) = inputs[1], options.get("out", (None,))
            simple = type(other) in (PackedArray, int) and len(options) == (type(out) is PackedArray)
            if simple:
                result = repeats.binary(ufunc, self._view, unwrap(other), unwrap(out))
                return wrap(result) if out is None else out
        for x in (*inputs, *options.get("out", ())):
            if getattr(type(x), "__array_ufunc__", None) not in _KNOWN_UFUNC_HANDLERS:
                return NotImplemented
        return _on_views(functools.partial(ufuncs.dispatch, ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not all(issubclass(kind, PackedArray | np.ndarray) for kind in types):
            return NotImplemented
        return _on_views(functools.partial(functions.dispatch, function, types), args, kwargs)

    @property
    def _numba_type_(self) -> Any:
        """How Numba finds an argument's type. Asking for it is what first loads the Numba extension."""
        view = self._view
        if getattr(self, "_typed", (None,))[0] is not view:
            self._typed = view, importlib.import_module("packedarray._numba").type_of(view)
        return self._typed[1]


_KNOWN_UFUNC_HANDLERS = (None, np.ndarray.__array_ufunc__, PackedArray.__array_ufunc__)


def wrap(result: Any) -> Any:
    """An operation's result as users see it."""
    return PackedArray._wrap(result) if isinstance(result, View) else result


def _on_views(dispatch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Unwrap the arguments, and wrap the results. An argument that comes back is the same object."""
    holders: dict[View, Holder] = {}

    def note(array: Holder) -> View:
        holders[array._view] = array
        return array._view

    result = dispatch(*substitute((args, kwargs), Holder, note))
    if kwargs.get("out") is None and not any(result is given for given in args):
        result = _device.beside(holders, result)
    return substitute(result, View, lambda view: holders[view] if view in holders else wrap(view))


def _unpickle(words: NDArray[np.uint32], dtype: str, shape: Shape, device: str) -> PackedArray:
    view = buffers.over_buffer(words, element_of(dtype), shape)
    return PackedArray._wrap(transfer.to_device(view if view.writeable else transfer.copy(view), device))
