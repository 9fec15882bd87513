"""The namespace that the array API standard asks an array for."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from ..._dtypes import BY_ELEMENT, DType, promote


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


def array_namespace(array: object, *, api_version: Any = None) -> ModuleType:
    np.empty(0).__array_namespace__(api_version=api_version)  # NumPy says which versions it has.
    return _NAMESPACE
