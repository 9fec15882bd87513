"""The functions of Dask that need to know about packed chunks, and what each becomes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NoReturn

import dask.array as da
import numpy as np
from dask.array import chunk_types, core, creation, reductions, routines
from dask.array.dispatch import percentile_lookup

from ..._array import PackedArray
from ..._creation import asarray
from ..._dtypes import DType, packed_or_none
from .tracking import is_packed, tracked

_GROWING = (operator.abs, operator.add, operator.mul, operator.neg, operator.pow, operator.sub)
_TOTALS = (np.nanprod, np.nansum, np.prod, np.sum)
_OPERATOR_MODULES = frozenset({__name__, "dask.array.core"})


def converted(array: Any, convert: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """``convert`` on each chunk. Trying it on the meta checks the arguments, and gives the new meta."""
    meta = convert(np.zeros_like(array._meta), *args, **options)
    return array.map_blocks(functools.partial(_convert, convert, args, options), meta=meta)


def _convert(convert: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], chunk: Any) -> Any:
    return convert(chunk, *args, **options)


def unpacked(x: Any, dtype: Any = None) -> Any:
    """``x`` with ordinary chunks, if it is packed."""
    return x.astype(np.dtype(x.dtype if dtype is None else dtype)) if is_packed(x) else x


def _astype(original: Any, self: Any, /, dtype: Any, **options: Any) -> Any:
    if not is_packed(self):
        return original(self, dtype, **options)
    return self if packed_or_none(dtype) is self.dtype else converted(self, PackedArray.astype, dtype, **options)


def _view(original: Any, self: Any, /, *args: Any, **options: Any) -> Any:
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


def _guarded(args: Iterable[Any]) -> list[Any]:
    return [_Target(x) if isinstance(x, PackedArray) else x for x in args]


def _map_blocks(original: Any, self: Any, /, func: Any, *args: Any, **options: Any) -> Any:
    return original(self, func, *(_guarded(args) if func is core.load_store_chunk else args), **options)


def _insert_to_ooc(original: Any, *args: Any, **options: Any) -> Any:
    """How `store` reached its target before it used `map_blocks`."""
    return original(*_guarded(args), **dict(zip(options, _guarded(options.values()), strict=True)))


def _creating(overflow: str, original: Any, *args: Any, **options: Any) -> Any:
    made, dtype = original(*args, **options), options.get("dtype")
    return converted(made, asarray, dtype, overflow=overflow) if isinstance(dtype, DType) else made


def _padding(original: Any, array: Any, *args: Any, **options: Any) -> Any:
    padded = original(array, *args, **options)
    return converted(padded, asarray, array.dtype) if is_packed(array) and padded.dtype is not array.dtype else padded


def _formula_module() -> str | None:
    """The module whose arithmetic `elemwise` is doing, if that is one of Dask's and not its user's."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__", "")) in _OPERATOR_MODULES:
        frame = frame.f_back
    return module if frame and module.startswith("dask.array.") else None


def _elemwise(original: Any, op: Any, *args: Any, **options: Any) -> Any:
    if not any(map(is_packed, args)):
        return original(op, *args, **options)
    if isinstance(op, np.ufunc) and options.get("dtype") is not None:
        # Dask would apply the dtype to the result, which has wrapped at the packed width by then.
        op = functools.partial(op, dtype=options.pop("dtype"))
    elif op in _GROWING and (module := _formula_module()):
        # Dask builds diff, norm and others from operators. NumPy's own unpack first, and those of linalg use floats.
        args = tuple(unpacked(x, np.float64 if module == "dask.array.linalg" else None) for x in args)
    return original(op, *args, **options)


def _handle_out(original: Any, out: Any, result: Any) -> Any:
    """Dask gives ``out`` the dtype of the result, and so the width at which later arithmetic wraps."""
    target = out[0] if isinstance(out, tuple) and out else out
    if isinstance(target, core.Array) and (is_packed(target) or is_packed(result)):
        if not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TypeError(f"cannot store {result.dtype} results in an out of {target.dtype}: convert them first")
        packs = is_packed(target)
        result = converted(result, asarray, target.dtype, overflow="wrap") if packs else unpacked(result, target.dtype)
    return original(out, result)


def _accumulating(original: Any, *args: Any, **options: Any) -> Any:
    """With a packed ``dtype``, only the totals within a chunk would wrap at its width."""
    if not any(isinstance(x, DType) for x in (*args, options.get("dtype"))):
        return original(*args, **options)
    given = inspect.signature(original).bind(*args, **options).arguments
    if not is_packed(given["x"]) or given.get("chunk", np.sum) not in _TOTALS:
        return original(*args, **options)
    dtype, out = given["dtype"], given.pop("out", None)
    totals = original(**given | {"dtype": dtype.dtype})
    return core.handle_out(out, unpacked(converted(totals, asarray, dtype, overflow="wrap")))


def _product(original: Any, *args: Any, **options: Any) -> Any:
    """Dask adds up the products of chunks, which would count them where they are bools."""
    product, operands = original(*args, **options), [*args, *(x for k, x in options.items() if k != "axes")][:2]
    logical = any(map(is_packed, operands)) and all(da.asanyarray(x).dtype.kind == "b" for x in operands)
    return product.astype(bool) if logical else product


def _percentile(chunk: PackedArray, *args: Any, **options: Any) -> Any:
    return percentile_lookup(chunk.unpack(), *args, **options)


def install(undo: contextlib.ExitStack) -> None:
    """Wrap the methods and helpers that Dask's functions go through, as those may have been imported already.

    Each wrapper hands a call with nothing packed in it straight on.
    """
    modules = [module for name, module in list(sys.modules.items()) if f"{name}.".startswith("dask.array.")]

    def put(owner: Any, name: str, value: Any) -> None:
        undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    def wrap(owner: Any, name: str, replacement: Callable[..., Any], others: Sequence[Any] = ()) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(lambda *args, **options: replacement(original, *args, **options))
        for holder in [owner, *others]:
            if vars(holder).get(name) is original:
                put(holder, name, wrapper)

    da.register_chunk_type(PackedArray)
    undo.callback(chunk_types._HANDLED_CHUNK_TYPES.remove, PackedArray)
    percentile_lookup.register(PackedArray, _percentile)
    undo.callback(percentile_lookup._lookup.pop, PackedArray)
    put(core.Array, "__new__", staticmethod(tracked))
    wrap(core.Array, "astype", _astype)
    wrap(core.Array, "view", _view)
    wrap(core.Array, "__setitem__", _setitem)
    wrap(core.Array, "map_blocks", _map_blocks)
    wrap(core, "elemwise", _elemwise, modules)
    wrap(core, "handle_out", _handle_out, modules)
    if hasattr(core, "insert_to_ooc"):
        wrap(core, "insert_to_ooc", _insert_to_ooc)
    for name in ("reduction", "cumreduction"):
        wrap(reductions, name, _accumulating, modules)
    for name in ("matmul", "tensordot"):
        wrap(routines, name, _product, modules)
    # Dask makes ordinary chunks for zeros_like, pad and their kin. NumPy's own stay packed.
    for name in ("empty", "full", "ones", "zeros"):
        wrap(creation, name, functools.partial(_creating, "wrap" if name == "empty" else "raise"))
    for name in ("pad_edge", "pad_stats"):
        wrap(creation, name, _padding)
