"""The attributes that Arrow, xarray and Dask look for on an array."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from ._device import require_host
from ._dtypes import BY_ELEMENT, DType, promote
from ._extras import patch_dask
from ._ops import elementwise, transfer
from ._ops.values import Holder


class _Namespace(ModuleType):
    """NumPy, whose functions dispatch back to us, but for those that must know packed dtypes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def astype(x: Any, dtype: Any, /, **options: Any) -> Any:
        return x.astype(dtype, **options)  # `numpy.astype` would compute a Dask array.

    @staticmethod
    def isdtype(dtype: Any, kind: Any) -> bool:
        return np.isdtype(dtype.dtype if isinstance(dtype, DType) else dtype, kind)

    @staticmethod
    def result_type(*arrays_and_dtypes: Any) -> Any:
        dtypes = [x if isinstance(x, DType) else getattr(x, "dtype", None) for x in arrays_and_dtypes]
        elements = [dtype._element for dtype in dtypes if isinstance(dtype, DType)]
        unpacked = np.result_type(*arrays_and_dtypes)
        return BY_ELEMENT.get(promote(*elements), unpacked) if len(elements) == len(dtypes) else unpacked


_NAMESPACE = _Namespace("packedarray")


class Hooks(Holder):
    __slots__ = ()
    __array_priority__ = 0.0  # That of an ndarray. Dask's tensordot reads it.

    def __arrow_array__(self, type: Any = None) -> Any:
        """A copy for `pyarrow.array`. Arrow's bools are bits in our order, so they are not unpacked."""
        pyarrow, view = importlib.import_module("pyarrow"), self._view
        require_host("conversion to Arrow", view)
        if view.ndim != 1:
            raise ValueError(f"an Arrow array has one dimension, and this one has shape {view.shape}: use ravel()")
        if view.element.boolean:
            words = pyarrow.py_buffer(transfer.pack(view, elementwise.BOOL).data)
            array = pyarrow.Array.from_buffers(pyarrow.bool_(), view.size, [None, words])
        else:
            array = pyarrow.array(transfer.unpack(view))
        return array if type is None else array.cast(type)

    def __array_namespace__(self, *, api_version: Any = None) -> ModuleType:
        np.empty(0).__array_namespace__(api_version=api_version)  # NumPy says which versions it has.
        return _NAMESPACE

    def __sizeof__(self) -> int:
        """Dask's workers place and spill chunks by this."""
        return object.__sizeof__(self) + self._view.size * self._view.element.bits // 8

    @property
    def _meta(self) -> NoReturn:
        """Dask asks for this of everything that it makes an array of, which is our cue to load its patches."""
        patch_dask()
        raise AttributeError("_meta")
