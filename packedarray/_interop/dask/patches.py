"""The functions of Dask that need to know about packed chunks, and what each becomes."""

from __future__ import annotations

import functools
import inspect
import types
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import dask.array as da
import numpy as np
from dask.array.core import Array, elemwise, handle_out, load_store_chunk

from ..._array import PackedArray
from ..._creation import asarray
from ..._dtypes import DType, packed_or_none
from ..numpy.fallback import substitute
from .tracking import is_packed, tracked


def converted(array: Any, convert: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """``convert`` on each chunk. Trying it on the meta checks the arguments, and gives the new meta."""
    meta = convert(np.zeros_like(array._meta), *args, **options)
    return array.map_blocks(functools.partial(_convert, convert, args, options), meta=meta, token=convert.__name__)


def _convert(convert: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], chunk: Any) -> Any:
    return convert(chunk, *args, **options)


def unpacked(x: Any, dtype: Any = None) -> Any:
    """``x`` with ordinary chunks, if it is packed."""
    return x.astype(np.dtype(x.dtype if dtype is None else dtype)) if is_packed(x) else x


def _astype(original: Any, self: Any, dtype: Any, **options: Any) -> Any:
    if not is_packed(self):
        return original(self, dtype, **options)
    return self if packed_or_none(dtype) is self.dtype else converted(self, PackedArray.astype, dtype, **options)


def _view(original: Any, self: Any, *args: Any, **options: Any) -> Any:
    if is_packed(self):
        raise TypeError(
            f"Dask would view packed {self.dtype} as if it were {self.dtype.dtype}: "
            "call PackedArray.view inside map_blocks, or use packedarray.dask.unpack first"
        )
    return original(self, *args, **options)


def _setitem(original: Any, self: Any, key: Any, value: Any) -> None:
    dtype = self.dtype
    if isinstance(dtype, DType) and not np.ma.isMaskedArray(value):
        value = converted(da.asarray(value), asarray, dtype)  # Dask's own cast to the unpacked dtype would wrap.
    original(self, key, value)
    # Assignment through a mask is `where`, whose result may be wider than its target.
    if isinstance(dtype, DType) and self.dtype is not dtype:
        packed = converted(self, asarray, dtype)
        self._meta, self.dask, self._name = packed._meta, packed.dask, packed.name


def _namespace_hook(self: Any) -> Any:
    """xarray asks the namespace about dtypes that are not NumPy's. Other Dask arrays still have none."""
    if not is_packed(self):
        raise AttributeError("'Array' object has no attribute '__array_namespace__'")
    return self._meta.__array_namespace__


class _Target:
    """A PackedArray that `dask.array.store` writes to. Writes to a copy in another process would be lost."""

    def __init__(self, array: PackedArray) -> None:
        self._array, self._token = array, uuid.uuid4().hex

    def __getitem__(self, key: Any) -> Any:
        return self._array[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._array[key] = value

    def __dask_tokenize__(self) -> str:
        return self._token  # Two targets are not the same for holding the same values.

    def __reduce__(self) -> NoReturn:
        raise TypeError("workers in other processes cannot store into this PackedArray: pass scheduler='threads'")


def _map_blocks(original: Any, self: Any, func: Any, *args: Any, **options: Any) -> Any:
    if func is load_store_chunk and isinstance(args[0], PackedArray):
        args = (_Target(args[0]), *args[1:])
    return original(self, func, *args, **options)


def _unpacking(original: Any, *args: Any, **options: Any) -> Any:
    args, options = substitute(substitute((args, options), Array, unpacked), PackedArray, unpacked)
    return original(*args, **options)


def _repacking(overflow: str, original: Any, *args: Any, **options: Any) -> Any:
    result, given = original(*args, **options), inspect.signature(original).bind(*args, **options).arguments
    dtype = given.get("dtype") or getattr(next(iter(given.values())), "dtype", None)
    if not isinstance(dtype, DType) or result.dtype is dtype:
        return result
    return converted(result, asarray, dtype, overflow=overflow)


def _norm(original: Any, x: Any, *args: Any, **options: Any) -> Any:
    return original(unpacked(x, np.float64), *args, **options)


def _elemwise(original: Any, op: Any, *args: Any, dtype: Any = None, **options: Any) -> Any:
    """Dask would apply a ufunc's ``dtype`` to its result, which has wrapped at the packed width by then."""
    if dtype is not None and isinstance(op, np.ufunc) and any(map(is_packed, args)):
        op, dtype = functools.partial(op, dtype=dtype), None
    return original(op, *args, dtype=dtype, **options)


def _handle_out(original: Any, out: Any, result: Any) -> Any:
    """Dask gives ``out`` the dtype of the result, and so the width at which later arithmetic wraps."""
    target = out[0] if isinstance(out, tuple) and out else out
    if isinstance(target, Array) and (is_packed(target) or is_packed(result)):
        if not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TypeError(f"cannot store {result.dtype} results in an out of {target.dtype}: convert them first")
        packs = is_packed(target)
        result = converted(result, asarray, target.dtype, overflow="wrap") if packs else unpacked(result, target.dtype)
    return original(out, result)


def _accumulating(original: Any, *args: Any, **options: Any) -> Any:
    """With a packed ``dtype``, only the totals within a chunk would wrap at its width."""
    call = inspect.signature(original).bind(*args, **options)
    dtype = call.arguments.get("dtype")
    if not (isinstance(dtype, DType) and is_packed(call.args[0])):
        return original(*args, **options)
    out, call.arguments["dtype"] = call.arguments.pop("out", None), dtype.dtype
    return handle_out(out, unpacked(converted(original(**call.arguments), asarray, dtype, overflow="wrap")))


def _matmul(original: Any, a: Any, b: Any) -> Any:
    """Dask adds up the products of chunks, which would count them where they are bools."""
    product = original(a, b)
    logical = (is_packed(a) or is_packed(b)) and all(da.asanyarray(x).dtype.kind == "b" for x in (a, b))
    return product.astype(bool) if logical else product


def _dot(original: Any, *args: Any, **options: Any) -> Any:
    """As for a PackedArray, products are those of `@`, which widens."""
    a, b = inspect.signature(original).bind(*args, **options).args
    if not (is_packed(a) or is_packed(b)) or 0 in (np.ndim(a), np.ndim(b)):
        return original(a, b)
    if np.ndim(b) <= 2:
        return da.matmul(a, b)
    # Each row of `a` meets each matrix of `b`.
    rows = da.asanyarray(a)[(..., *[None] * (np.ndim(b) - 1), slice(None))]
    return da.matmul(rows, b)[..., 0, :]


def _trampoline(*args: Any, _replacement: Any, **options: Any) -> Any:
    return _replacement(*args, **options)


def _patch(function: Any, replacement: Callable[..., Any]) -> None:
    """Make a function call ``replacement(original, ...)``.

    The function object itself changes, because rebinding its name would miss whoever has imported it already.
    """
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = inspect.signature(function)
    function.__code__, function.__defaults__ = _trampoline.__code__, None
    function.__kwdefaults__ = {"_replacement": functools.partial(replacement, original)}


def install() -> None:
    if da.Array is not Array:
        raise RuntimeError("Dask's array.query-planning would give wrong numbers for packed chunks: set it to False")
    da.register_chunk_type(PackedArray)
    Array.__new__ = staticmethod(tracked)
    Array.__array_namespace__ = property(_namespace_hook)
    _patch(Array.astype, _astype)
    _patch(Array.view, _view)
    _patch(Array.__setitem__, _setitem)
    _patch(Array.map_blocks, _map_blocks)
    _patch(elemwise, _elemwise)
    _patch(handle_out, _handle_out)
    _patch(da.matmul, _matmul)
    _patch(Array.dot, _dot)
    _patch(da.dot, _dot)
    _patch(da.linalg.norm, _norm)
    for name in ("sum", "prod", "cumsum", "cumprod"):
        _patch(getattr(da, name), _accumulating)
        _patch(getattr(da, f"nan{name}"), _accumulating)
    # Dask builds these from operators, which would wrap at the packed width. NumPy's own unpack first.
    for function in (da.average, da.diff, da.ediff1d, da.gradient, da.outer, da.percentile):
        _patch(function, _unpacking)
    # Dask makes ordinary chunks for these. NumPy's own stay packed.
    for function in (da.full_like, da.ones_like, da.pad, da.zeros_like):
        _patch(function, functools.partial(_repacking, "raise"))
    _patch(da.empty_like, functools.partial(_repacking, "wrap"))  # Its leftover bytes need not fit.
