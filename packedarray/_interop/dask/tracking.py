"""Finding what a new Dask array's chunks will really be, and holding them to it."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np
from dask.array.core import Array, load_store_chunk
from dask.blockwise import Blockwise, blockwise_token
from dask.utils import typename

from ..._array import PackedArray
from ..._creation import asarray
from ..._dtypes import DType
from ..._planning.errstate import errstate
from ..numpy.functions import TABLE

construct = Array.__new__

_PACKED = typename(PackedArray)
# Their functions have no side effects, so they can be tried on a sample. Users' functions are never tried.
_PURE_MODULES = ("_operator", "dask.array.chunk", "dask.array.einsumfuncs", "dask.array.reductions", "dask.array.ufunc")
_PURE_NAMES = (("dask.array.routines", "_matmul"), ("dask.array.routines", "_tensordot"), ("numpy", "outer"))


def is_packed(x: Any) -> bool:
    """Whether ``x`` is a packed array, in Dask or not."""
    return isinstance(x._meta if isinstance(x, Array) else x, PackedArray)


def tracked(
    cls: type, dask: Any, name: str, chunks: Any, dtype: Any = None, meta: Any = None, shape: Any = None
) -> Any:
    """`Array.__new__`, for arrays that may be packed or be made from packed ones."""
    array = _truthful(cls, dask, name, chunks, dtype, meta, shape)
    if isinstance(array, Array) and is_packed(array):
        # xarray asks the namespace about dtypes that are not NumPy's. On the class, every array would seem to have one.
        array.__array_namespace__ = array._meta.__array_namespace__
    return array


def _truthful(cls: type, dask: Any, name: str, chunks: Any, dtype: Any, meta: Any, shape: Any) -> Any:
    rebuilt = getattr(getattr(dask, "layers", {}).get(name), "collection_annotations", None) is not None
    array = construct(cls, dask, name, chunks, dtype, meta, shape)
    layer = getattr(getattr(array, "dask", None), "layers", {}).get(name)  # A plugin can give back anything.
    if rebuilt or layer is None:
        return array
    inputs = _array_inputs(array.dask, name)
    from_packed = any(facts["chunk_type"] == _PACKED for facts in inputs.values())
    overruled = is_packed(meta) and dtype is not None and not isinstance(dtype, DType)
    only_named = meta is None and isinstance(dtype, DType)
    if not (from_packed or overruled or only_named or (inputs and is_packed(meta))):
        return array
    if _function_of(layer) in (_conformed, load_store_chunk):
        return array

    def as_dtype(found: Any) -> Any:
        empty = _zeros((0,) * array.ndim, found)
        return construct(cls, array.dask, name, array.chunks, meta=empty)

    if (found := _tried_dtype(layer, inputs)) is not None:
        return as_dtype(found)
    # The later steps of a reduction repeat the dtype of its input, though the first step has unpacked.
    if is_packed(array) and (overruled or (inputs and not from_packed and not isinstance(layer, Blockwise))):
        array = as_dtype(np.dtype(array.dtype))
    elif only_named:
        array = as_dtype(dtype)
    return array.map_blocks(_conformed, array.dtype if is_packed(array) else None, meta=array._meta)


def _function_of(layer: Any) -> Any:
    function = layer.task.func if isinstance(layer, Blockwise) else None
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _array_inputs(graph: Any, name: str) -> dict[str, dict[str, Any]]:
    """What Dask has noted of each array that a layer reads."""
    read = graph.dependencies.get(name, ())
    notes = {key: getattr(graph.layers.get(key), "collection_annotations", None) for key in read}
    return {key: facts for key, facts in notes.items() if facts and "chunk_type" in facts}


def _zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    return PackedArray(shape, dtype) if isinstance(dtype, DType) and shape else np.zeros(shape, dtype)


def _tried_dtype(layer: Any, inputs: dict[str, dict[str, Any]]) -> Any:
    """The dtype that a layer gives for chunks of one element, or None if that cannot be tried."""
    function = _function_of(layer)
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    pure = isinstance(function, np.ufunc) or module in _PURE_MODULES or (module, name) in _PURE_NAMES
    if not (pure or any(function is known for known in TABLE)):
        return None
    if any(facts["chunk_type"] not in ("numpy.ndarray", _PACKED) for facts in inputs.values()):
        return None
    try:
        samples = {
            blockwise_token(k): given if index is None else _zeros((1,) * len(index), inputs[given]["dtype"])
            for k, (given, index) in enumerate(layer.indices)
        }
        with (
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            errstate(overflow="wrap", unpack="allow"),
        ):
            result = layer.task(samples)
    except Exception:  # The sample did not suit. If the real chunks do not either, computing them will say so.
        return None
    return result.dtype if type(result) in (PackedArray, np.ndarray) and result.ndim else None


def _conformed(chunk: Any, dtype: DType | None) -> Any:
    """A chunk packed or unpacked to agree with its array. No value changes."""
    if dtype is None:
        return chunk.unpack() if isinstance(chunk, PackedArray) else chunk
    if not isinstance(chunk, PackedArray | np.ndarray):
        return chunk  # The partial results of a reduction can be anything.
    if chunk.dtype.kind not in ("b" if dtype.kind == "b" else "biu") or np.ma.isMaskedArray(chunk):
        raise TypeError(
            f"a Dask array of packed {dtype} got a chunk that is a {type(chunk).__name__} of {chunk.dtype}: "
            "give map_blocks the dtype that its function returns, or use packedarray.dask.unpack first"
        )
    return asarray(chunk, dtype)
