"""The hooks of Arrow, Numba and Dask. Each loads what it needs when that library first meets a packed array."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from packedarray_kernels.core.element import BOOL

from .._array import PackedArray
from .._dtypes import DType
from .._planning import blocks, transfer


def arrow_array(array: PackedArray, type: Any = None) -> Any:
    """A copy for `pyarrow.array`. Arrow's bools are bits in our order, so they are not unpacked."""
    import pyarrow

    view = array._view
    blocks.require_host("conversion to Arrow", view)
    if view.ndim != 1:
        raise ValueError(f"an Arrow array has one dimension, and this one has shape {view.shape}: use ravel()")
    if view.element.boolean:
        words = pyarrow.py_buffer(transfer.pack(view, BOOL).data)
        converted = pyarrow.Array.from_buffers(pyarrow.bool_(), view.size, [None, words])
    else:
        converted = pyarrow.array(transfer.unpack(view))
    return converted if type is None else converted.cast(type)


def numba_type(array: PackedArray) -> Any:
    """How Numba finds an argument's type. It asks on every call of a kernel, so the answer is kept."""
    view = array._view
    if getattr(array, "_typed", (None,))[0] is not view:
        from .numba import type_of

        array._typed = view, type_of(view)
    return array._typed[1]


def _patch_dask() -> None:
    if "dask.array" in sys.modules:
        from . import dask  # noqa: F401


def dask_meta(array: PackedArray) -> NoReturn:
    """Dask asks for this of everything that it makes an array of, which is our cue to load its patches."""
    _patch_dask()
    raise AttributeError("_meta")


def dask_token(dtype: DType) -> tuple[str, str]:
    _patch_dask()
    return "packedarray", dtype.name
