"""PackedArray: checks arguments, calls an operation and wraps the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike as NumpyDTypeLike
from numpy.typing import NDArray

from packedarray_kernels.core.device import View
from packedarray_kernels.core.shapes import Shape
from packedarray_kernels.runtime.lending import lend

from . import _devices, _layout
from ._dtypes import BY_ELEMENT, DType, DTypeLike, element_of, packed_or_none, viewed_element
from ._flags import Flags
from ._layout import ShapeLike
from ._methods import Methods
from ._named_dtypes import int4
from ._operations import buffers, byte_streams, printing, quick_views, raw_files, shaping
from ._operations.elementwise import conversion
from ._operations.indexing import get_and_set, one_element, shuffle_guard
from ._operations.indexing.empty_mask import EmptyMask
from ._operations.indexing.flat import FlatIterator
from ._planning import dispatch, transfer
from ._planning.cache import plan
from ._planning.errstate import UNPACKING, report_unpacking
from ._planning.operands import Holder, wrap
from ._planning.values import fit_number

_GET, _SET = (get_and_set.getting,), (get_and_set.setting,)
_ASSIGN = (transfer.assignment, "raise")
_COPY = (transfer.copying,)
_UNPACK = (transfer.unpacking, None, "wrap")
_TYPES_OF_DTYPES = frozenset({type, str, DType})  # Not NumPy's dtypes: unlike ones can be equal, and so share a plan.
_NOT_ON_HOST = "this array is on a CUDA device: copy it with to_device('cpu') first"


class PackedArray(Methods):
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

    __slots__ = ("__weakref__", "_last_read", "_length_asked_by", "_typed")
    __module__ = "packedarray"
    __array_priority__ = 0.5  # Just above an ndarray's, so that Dask lets a packed chunk choose how to concatenate.

    _last_read: int  # The last integer index that was read. `shuffle_guard` uses this and the next.
    _length_asked_by: object  # The instruction that last called `len`.
    _typed: tuple[View, Any]  # The type that Numba was last told, and for which view.

    def __init__(self, shape: ShapeLike, dtype: DTypeLike = int4, *, device: str = "cpu") -> None:
        element = element_of(dtype)
        form = _devices.named(device).form(element)
        self._view = _devices.allocate(_layout.checked_shape(shape, element.bits), form, True)

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        return math.prod(self._view.shape)

    @property
    def dtype(self) -> DType:
        return BY_ELEMENT[self._view.form.element]

    @property
    def device(self) -> str:
        """Where the words are: "cpu" or "cuda"."""
        return self._view.form.device.name

    @property
    def nbytes(self) -> int:
        """``ceil(size * bits / 8)``."""
        return -(-self.size * self._view.element.bits // 8)

    @property
    def itemsize(self) -> int:
        """The bytes in an unpacked element. Its packed width is ``dtype.bits``."""
        return self.dtype.itemsize

    @property
    def base(self) -> Any:
        """None if the array is all of its own storage, in C order, and otherwise the object that holds the memory."""
        view = self._view
        owner = buffers.last_owner(view.data) if view.device.is_host else view.data
        is_whole = view.offset == 0 and self.flags.c_contiguous and -(-self.nbytes // 4) == view.data.size
        if owner is not view.data:
            return owner
        return None if is_whole else lend(owner)

    @property
    def flat(self) -> FlatIterator:
        """The elements in C order, to iterate over, index or assign to."""
        return FlatIterator(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        FlatIterator(self)[:] = values

    @property
    def words(self) -> Any:
        """The whole storage, shared with every view of it, as a 1-D uint32 array on the same device.

        It is read-only if it reaches past the ends of a shared buffer, and big-endian if `bitorder` is "big".
        """
        if not self._view.device.is_host:
            return self._view.data
        words = lend(self._view.data).view()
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
    def bitorder(self) -> buffers.BitOrder:
        """Which bit comes first: "big" for the highest, which only a view of a buffer or file can have, or "little"."""
        return "big" if self._view.is_big else "little"

    @property
    def strides(self) -> NoReturn:
        raise AttributeError(
            "a packed array has no strides in bytes: use bit_strides, or give a.unpack() to code that needs them"
        )

    @property
    def flags(self) -> Flags:
        return Flags(self)

    def setflags(self, write: bool | None = None) -> None:
        """Set ``flags.writeable``."""
        if write is not None:
            self.flags.writeable = write

    @property
    def T(self) -> PackedArray:
        """A view with the axes reversed."""
        view: PackedArray = quick_views.transpose(self, ())
        return view

    @property
    def mT(self) -> PackedArray:
        """A view with the last two axes swapped."""
        view: PackedArray = quick_views.swap(self, (-2, -1))
        return view

    @property
    def real(self) -> PackedArray:
        return self

    @property
    def imag(self) -> PackedArray:
        return as_packed(_layout.read_only(transfer.full(self.shape, 0, self._view.form)))

    def __getitem__(self, key: Any) -> Any:
        if (kind := type(key)) is int:
            self._last_read = key
        elif kind is not slice and key is not None and key is not ...:
            return dispatch.call(_GET, self, key) if issubclass(kind, tuple) else dispatch.compute(_GET, self, key)
        return quick_views.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        view = self._view
        if type(key) is slice:
            dispatch.call(_ASSIGN, value, quick_views.index(view, key))
            return
        if type(key) in one_element.KEY_TYPES and type(value) is not PackedArray:
            if plan(one_element.storing, view.form)((view, key, value)) is not None:
                return
        elif type(key) is int and value._view.data is view.data:
            shuffle_guard.check(self, key, value._view, shuffle_guard.calling_instruction())
        dispatch.call(_SET, value, view, key)

    def __len__(self) -> int:
        if not (shape := self._view.shape):
            raise TypeError("len() of unsized object")
        if len(shape) > 1:
            self._length_asked_by = shuffle_guard.calling_instruction()
        return shape[0]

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
            By default the narrowest that holds every value. A value that it cannot hold is an `OverflowError`.
        out : array, optional
            An array of the same shape to fill.

        Examples
        --------
        >>> pk.asarray([-8, 7], pk.int4).unpack()
        array([-8,  7], dtype=int8)
        """
        if dtype is None and out is None:
            return dispatch.call(_UNPACK, self)
        return conversion.unpack(self._view, dtype, out)

    def to_numpy(self) -> NDArray[Any]:
        """`unpack` on the host, under the name that pandas and matplotlib look for."""
        values: NDArray[Any] = self._on_host().unpack()
        return values

    def tolist(self) -> Any:
        """The values as nested Python lists."""
        return PackedArray.unpack(self._on_host()).tolist()

    def tobytes(
        self,
        *,
        row_align: int | None = None,
        bitorder: Literal["little", "big"] = "little",
        byteswap: int | None = None,
    ) -> bytes:
        """The elements as a packed stream in C order. Padding is zero.

        Parameters
        ----------
        row_align : int, optional
            Pad the last axis to a multiple of this many bits.
        bitorder : {"little", "big"}
            "big" puts the highest bit first, as `numpy.packbits`, TIFF and PBM do.
        byteswap : int, optional
            Pad the stream to a multiple of this many bytes, and reverse each such word.

        Examples
        --------
        >>> pk.asarray([1, 2, 3], pk.uint4).tobytes().hex()
        '2103'
        """
        return byte_streams.to_bytes(self._view, row_align, bitorder, byteswap)

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def tofile(
        self,
        file: raw_files.PathOrFile,
        *,
        row_align: int | None = None,
        bitorder: Literal["little", "big"] = "little",
        byteswap: int | None = None,
    ) -> None:
        """Write the bytes of `tobytes`, a block at a time: to a binary file object, or in place of the file at a path.

        Examples
        --------
        >>> pk.asarray([1, 2, 3, 4], pk.uint4).tofile("codes.bin")
        >>> pk.memmap("codes.bin", pk.uint4)
        PackedArray([1, 2, 3, 4], dtype=uint4)
        """
        raw_files.to_file(self._view, file, row_align, bitorder, byteswap)

    def flush(self) -> None:
        """Write a mapped array's changes to the disk. For any other array, do nothing."""
        if isinstance(self._view.data, np.ndarray):
            raw_files.flush(self._view.data)

    def astype(
        self,
        dtype: Any,
        *,
        overflow: str | None = None,
        copy: bool = True,
        casting: Any = "unsafe",
        order: Any = "K",
        subok: bool = True,
    ) -> Any:
        """Convert the values: to a PackedArray for a packed dtype, or to an ndarray for one of NumPy's.

        A value that a packed dtype cannot hold is an `OverflowError`, unless ``overflow``, or else `errstate`, says
        "wrap" or "saturate". With no ``overflow``, a conversion to one of NumPy's dtypes is NumPy's cast.
        The result is in C order unless ``order`` is "F". ``subok`` is accepted, as NumPy's callers pass it.

        Examples
        --------
        >>> pk.asarray([7, -8], pk.int4).astype(pk.int3, overflow="saturate")
        PackedArray([ 3, -4], dtype=int3)
        """
        if type(dtype) in _TYPES_OF_DTYPES and overflow is None and copy and casting == "unsafe" and order == "K":
            return dispatch.call((conversion.converting, dtype, type(dtype)), self)
        if order in ("F", "f"):
            return self.T.astype(dtype, overflow=overflow, casting=casting).T
        result = conversion.astype(self._view, dtype, overflow, copy, casting)
        return self if result is self._view else as_packed(result)

    def view(self, dtype: DTypeLike | None = None) -> PackedArray:
        """The same bits as another packed dtype. The last axis absorbs a change of width.

        NumPy's dtypes are taken only from and to elements of 8, 16 or 32 bits, where they mean the same to NumPy.
        The view keeps the array's `bitorder`.

        Examples
        --------
        >>> pk.asarray([0xF8], pk.uint8).view(pk.int4)
        PackedArray([-8, -1], dtype=int4)
        """
        view: PackedArray
        if dtype is None:
            view = quick_views.index(self, ...)
        elif packed := packed_or_none(dtype):
            view = dispatch.call((shaping.retyping, packed._element), self)
        else:
            view = as_packed(_layout.retyped(self._view, viewed_element(self.dtype, dtype)))
        return view

    def copy(self, order: Any = "C") -> PackedArray:
        """A new array of the same values, with no gaps, in C order or with "F" in Fortran order."""
        copied: PackedArray = dispatch.call(_COPY, self) if order == "C" else wrap(conversion.copy(self._view, order))
        return copied

    def fill(self, value: Any) -> None:
        """Set every element to one value."""
        number = value.item() if isinstance(value, (PackedArray, np.ndarray)) else value
        number = number if isinstance(number, int) else fit_number(number, self._view.element, "raise")
        transfer.assign(self._view, number)

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> PackedArray:
        """As `numpy.reshape`: a view where that is possible, and otherwise a packed copy."""
        lengths = shape[0] if len(shape) == 1 else shape
        if order == "C" and copy is None and type(lengths) in (tuple, int):
            reshaped: PackedArray = quick_views.reshape(self, lengths)
            return reshaped
        return as_packed(shaping.reshape(self._view, lengths, order, copy))

    def transpose(self, *axes: Any) -> PackedArray:
        """A view with the axes in another order."""
        order = axes[0] if len(axes) == 1 and type(axes[0]) is tuple and axes[0] else axes
        if order is axes and len(axes) == 1:
            return as_packed(_layout.rearranged(self._view, np.ndarray.transpose, *axes))
        view: PackedArray = quick_views.transpose(self, order)
        return view

    def flatten(self, order: Any = "C") -> PackedArray:
        """A 1-D packed copy."""
        return as_packed(shaping.ravel(self._view, order, always_copy=True))

    def to_device(self, device: str) -> PackedArray:
        """The array on "cpu" or "cuda": itself if it is there already, and otherwise a packed copy."""
        moved = transfer.to_device(self._view, _devices.named(device))
        return self if moved is self._view else as_packed(moved)

    def __copy__(self) -> PackedArray:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> PackedArray:
        return self.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # NumPy pickles the words, out of band too. Pickles name `_unpickle`, so its name and arguments stay.
        words = buffers.own_words(transfer.to_host(self._view))
        return _unpickle, (words, self.dtype.name, self.shape, self.device)

    def _on_host(self) -> PackedArray:
        if not self._view.form.device.is_host:
            raise TypeError(_NOT_ON_HOST)
        return self

    def __array__(self, dtype: NumpyDTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """A copy. It is read-only wherever an ndarray would not have been copied, so that no write is lost."""
        view = self._view
        if not view.form.device.is_host:
            raise TypeError(_NOT_ON_HOST)
        if copy is False:
            raise ValueError("a packed array cannot become a NumPy array without a copy")
        if UNPACKING.get() != "allow":
            report_unpacking("conversion to a NumPy array")
        values: NDArray[Any] | None = None
        if len(shape := view.shape) > 1 and (dtype is None or dtype == self.dtype.dtype):
            if 0 in shape and dtype is None and view.element.boolean:
                values = EmptyMask(shape, np.bool_)
            elif view.strides[-1] != view.form.element.bits or shape[-1] == 1:
                # From C order, np.asfortranarray would make a writable copy, where for an ndarray it makes none.
                values = conversion.unpack_in_fortran_order(view)
        if values is None:
            values = dispatch.call(_UNPACK, self) if dtype is None else transfer.unpack(view, np.dtype(dtype))
        if not copy and (dtype is None or values.dtype == self.dtype.dtype):
            values.setflags(False)  # type: ignore[call-arg]  # The keyword, write, takes twice as long.
        return values

    def __sizeof__(self) -> int:
        """Dask's workers place and spill chunks by this."""
        return object.__sizeof__(self) + self.size * self._view.element.bits // 8


Holder._public = PackedArray
as_packed: Callable[[View], PackedArray] = wrap


def _unpickle(words: NDArray[np.uint32], dtype: str, shape: Shape, device: str) -> PackedArray:
    view = buffers.over_buffer(words, element_of(dtype), buffers.BufferLayout(shape))
    return as_packed(transfer.to_device(view if view.writeable else transfer.copy(view), _devices.named(device)))
