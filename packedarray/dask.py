"""Dask arrays whose chunks are packed. This module needs the ``dask`` extra.

`dask.array.from_array` takes a PackedArray as it is. The functions here open packed files lazily, and convert
between packed and ordinary chunks.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from . import _creation, _files
from ._dtypes import DTypeLike
from ._extras import require
from ._interop.dask import require_patches
from ._layout import ShapeLike

_da = require("dask.array", extra="dask")

require_patches()

from ._interop.dask.patches import converted, unpacked  # noqa: E402

__all__ = ["load", "memmap", "pack", "unpack"]


def pack(x: Any, dtype: DTypeLike, *, overflow: str = "raise") -> Any:
    """A Dask array with each chunk packed, as by `packedarray.asarray`.

    Examples
    --------
    >>> import dask.array as da
    >>> import packedarray.dask as pkd
    >>> pkd.pack(da.arange(6, chunks=4), pk.uint2, overflow="wrap").compute()
    PackedArray([0, 1, 2, 3, 0, 1], dtype=uint2)
    """
    return converted(_da.asarray(x), _creation.asarray, dtype, overflow=overflow)


def unpack(x: Any, dtype: Any = None) -> Any:
    """A Dask array with ordinary chunks: by default of the narrowest NumPy dtype that holds every value.

    Examples
    --------
    >>> import dask.array as da
    >>> import packedarray.dask as pkd
    >>> (pkd.unpack(da.from_array(pk.asarray([7, -8], pk.int4))) * 10).compute()
    array([ 70, -80], dtype=int8)
    """
    array = unpacked(_da.asarray(x), dtype)
    return array if dtype is None else array.astype(dtype)


def load(path: str | os.PathLike[str], key: str | None = None, *, chunks: Any = "auto") -> Any:
    """Open lazily an array that `packedarray.save` saved. Checksums of the data are not checked.

    Parameters
    ----------
    path : str or path-like
        Every worker must find the file at this path, and it must not change until the work is done.
    key : str, optional
        The array's name, if a dict was saved.
    chunks
        As for `dask.array.from_array`.

    Examples
    --------
    >>> import packedarray.dask as pkd
    >>> pk.save("levels.npz", pk.full((100, 100), 7, pk.int4))
    >>> int(pkd.load("levels.npz", chunks=50).sum().compute())
    70000
    """
    return _FileArray(path, functools.partial(_saved_array, key=key)).in_chunks(chunks)


def memmap(
    path: str | os.PathLike[str],
    dtype: DTypeLike,
    shape: ShapeLike | None = None,
    *,
    chunks: Any = "auto",
    offset: int = 0,
    bit_offset: int = 0,
    bit_strides: ShapeLike | None = None,
    row_align: int | None = None,
) -> Any:
    """Open lazily a raw packed file. The parameters are those of `load` and of `packedarray.memmap`.

    Examples
    --------
    >>> import packedarray.dask as pkd
    >>> pk.memmap("codes.bin", pk.uint2, (4, 6), mode="w+")[:] = 3
    >>> pkd.memmap("codes.bin", pk.uint2, (-1, 6), chunks=2).sum(axis=1).compute()
    array([18, 18, 18, 18], dtype=uint64)
    """
    layout: Any = {"offset": offset, "bit_offset": bit_offset, "bit_strides": bit_strides, "row_align": row_align}
    return _FileArray(path, functools.partial(_creation.memmap, dtype=dtype, shape=shape, **layout)).in_chunks(chunks)


def _saved_array(path: str, key: str | None) -> Any:
    saved = _files.load(path, mmap_mode="r")
    if not isinstance(saved, dict):
        if key is not None:
            raise KeyError(f"{path!r} holds one array, which has no name: leave out the key {key!r}")
        return saved
    if key not in saved:
        raise KeyError(f"{path!r} holds a dict: the key must be one of {list(saved)}, not {key!r}")
    return saved[key]


class _FileArray:
    """An array in a file, as `dask.array.from_array` wants it. Only its path and layout travel to workers."""

    def __init__(self, path: str | os.PathLike[str], mapped: Callable[[str], Any]) -> None:
        self._path, self._mapped = os.path.abspath(path), mapped
        self._stamp = self._current_stamp()
        array = mapped(self._path)
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def _current_stamp(self) -> tuple[int, int]:
        status = os.stat(self._path)
        return status.st_size, status.st_mtime_ns

    def __getitem__(self, key: Any) -> Any:
        # A copy lets go of the mapping, which holds a file descriptor.
        chunk = self._mapped(self._path)[key].copy()
        if self._current_stamp() != self._stamp:
            raise ValueError(f"{self._path!r} has changed since Dask opened it: open it again")
        return chunk

    def in_chunks(self, chunks: Any) -> Any:
        meta = self[(slice(0),) * self.ndim]
        return _da.from_array(self, chunks, asarray=False, meta=meta)
