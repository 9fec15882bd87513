"""``__array_function__``: the table of NumPy functions that work on the packed form.

Each entry takes NumPy's own arguments. It gives NotImplemented for a case that it leaves to the fallback.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from packedarray_kernels.core.view import View

from .. import _device, _layout
from .._dtypes import DType, packed_or_none
from .._ops import assembling, choosing, counting, elementwise, reductions, transfer
from .entries import arg_extreme, moment, on_packed, reduction, running, with_plain_options
from .fallback import call_unpacked, substitute
from .ufuncs import is_special_class, product, widened


def _as_views(function: Callable[..., Any]) -> Callable[..., Any]:
    """An entry for a function that only rearranges its first argument into views."""

    def entry(view: View, *args: Any, **kwargs: Any) -> Any:
        result = function(_layout.stand_in(view), *args, **kwargs)
        if isinstance(result[0] if isinstance(result, tuple) and result else result, np.void):
            return NotImplemented  # Scalars, which have lost their places.
        return substitute(result, np.ndarray, functools.partial(_layout.from_stand_in, view))

    return with_plain_options(entry)


def _at_least(function: Callable[..., Any]) -> Callable[..., Any]:
    def entry(*arrays: Any) -> Any:
        results = tuple(assembling.with_axes(array, function) for array in arrays)
        return results[0] if len(results) == 1 else results

    return entry


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*(x.shape if isinstance(x, View) else np.shape(x) for x in arrays))
    return tuple(assembling.with_axes(array, np.broadcast_to, shape) for array in arrays)


def _stacking(at_least: Callable[..., Any], axis: int) -> Callable[..., Any]:
    def entry(tup: Any, **options: Any) -> Any:
        arrays = [assembling.with_axes(array, at_least) for array in assembling.as_sequence(tup)]
        return assembling.concatenate(arrays, axis if arrays[0].ndim > 1 else 0, **options)

    return entry


def _as_column(array: Any) -> Any:
    return np.atleast_2d(array).T if np.ndim(array) < 2 else array


def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return assembling.concatenate([arr, values], axis)


def _reshape(view: View, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None) -> View:
    return transfer.reshape(view, newshape if shape is None else shape, order, copy)


def _copy(view: View, order: str = "K", subok: bool = False) -> View:
    return transfer.copy(view, order)


def _like(value: int) -> Callable[..., Any]:
    def entry(
        view: View,
        dtype: Any = None,
        order: Any = "K",
        subok: Any = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        return _full_like(view, value, dtype, order, shape=shape, device=device)

    return on_packed(entry)


def _full_like(
    view: View,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: Any = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    shape, packed = view.shape if shape is None else shape, packed_or_none(dtype)
    if dtype is not None and packed is None:
        _device.require_host("making an ordinary array", view)
        return np.full(shape, substitute(fill_value, View, transfer.unpack), dtype, "F" if order == "F" else "C")
    place = _device.device_of(view) if device is None else _device.checked_device(device)
    made = transfer.full(shape, fill_value, packed._element if packed else view.element, place)
    return transfer.copy(made, "F") if order == "F" else made


def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) == 1:
        raise ValueError("either both or neither of x and y should be given")
    return choosing.where(condition, *choices) if choices else counting.nonzero(condition)


def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    **options: Any,
) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("give the bounds as a_min and a_max, or as min and max, not both")
    return choosing.clip(a, min if a_min is None else a_min, max if a_max is None else a_max, out, **options)


def _pad(view: View, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if options.get("reflect_type") == "even" and mode in ("reflect", "symmetric"):
        del options["reflect_type"]
    if mode in assembling.PAD_MODES and options.keys() <= ({"constant_values"} if mode == "constant" else set()):
        return assembling.pad(view, pad_width, mode, **options)
    return transfer.pack(call_unpacked(np.pad, (view, pad_width, mode), options), view.element)


def _put(view: View, ind: Any, v: Any, mode: str = "raise") -> None:
    assembling.put(view, ind, v, mode)


def _sort(view: View, axis: Any = -1, kind: Any = None, order: Any = None, **options: Any) -> Any:
    np.sort(elementwise.probe(view), -1, kind, order, **options)
    result = counting.sort(view, axis)
    return transfer.copy(_layout.rearranged(result, np.flip, axis)) if options.get("descending") else result


def _unique(
    view: View,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    **options: Any,
) -> Any:
    if return_index or return_inverse or axis is not None or not counting.is_countable(view.element):
        return NotImplemented
    values, counts = counting.unique(view)
    return (values, counts) if return_counts else values


def _bincount(view: View, weights: Any = None, minlength: int = 0) -> Any:
    return counting.bincount(view, substitute(minlength, View, transfer.scalar)) if weights is None else NotImplemented


def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    return counting.array_equal(a1, a2)


def _argwhere(view: View) -> Any:
    return np.stack(counting.nonzero(view), axis=-1) if view.ndim else NotImplemented


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    source, mask = elementwise.as_operand(src), elementwise.as_mask(where)
    if not isinstance(dst, View) and not (isinstance(dst, np.ndarray) and isinstance(source, View)):
        return NotImplemented
    np.copyto(elementwise.probe(dst), elementwise.probe(source), casting)
    if not isinstance(dst, View) and mask is not None:
        elementwise.call(np.maximum, source, source, out=dst, where=mask, casting="unsafe")
    elif not isinstance(dst, View):
        transfer.unpack(transfer.broadcast(source, dst.shape), out=dst)
    elif mask is None:
        transfer.assign(dst, source)
    else:
        transfer.assign_where(dst, source, mask)
    return None


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    ranks = {x.ndim if isinstance(x, View) else np.ndim(x) for x in (a, b)}
    if ranks <= {1, 2}:
        return product(a, b, out)
    return NotImplemented if 0 in ranks else call_unpacked(np.dot, widened(a, b), {"out": out})


def _astype(view: View, dtype: Any, *, copy: bool = True, device: Any = None) -> Any:
    return transfer.astype(
        view if device is None else transfer.to_device(view, _device.checked_device(device)),
        dtype,
        "wrap",
        copy,
    )


def _on_types(function: Callable[..., Any]) -> Callable[..., Any]:
    """An entry for a function that looks only at the dtypes of arrays."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = substitute(substitute((args, kwargs), View, elementwise.probe), DType, lambda d: d.dtype)
        return function(*args, **kwargs)

    return entry


def _may_share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    first, second = transfer.as_view(a), transfer.as_view(b)
    return bool(first.size and second.size) and _device.may_overlap(first, second)


def _shares_memory(a: Any, b: Any, max_work: Any = -1) -> bool:
    if not _may_share_memory(a, b):
        return False
    first, second = (_device.bits_as_bytes(transfer.as_view(x)) for x in (a, b))
    return bool(np.shares_memory(first, second, max_work=max_work))


_VIEW_FUNCTIONS: list[Callable[..., Any]] = [
    np.array_split, np.broadcast_to, np.diagonal, np.dsplit, np.expand_dims, np.flip, np.fliplr, np.flipud,
    np.hsplit, np.lib.stride_tricks.sliding_window_view, np.linalg.matrix_transpose, np.matrix_transpose, np.moveaxis,
    np.rollaxis, np.rot90, np.split, np.squeeze, np.swapaxes, np.transpose, np.unstack, np.vsplit,
]  # fmt: skip

TABLE: dict[Callable[..., Any], Callable[..., Any]] = {
    # Views.
    **{function: _as_views(function) for function in _VIEW_FUNCTIONS},
    np.atleast_1d: _at_least(np.atleast_1d),
    np.atleast_2d: _at_least(np.atleast_2d),
    np.atleast_3d: _at_least(np.atleast_3d),
    np.broadcast_arrays: _broadcast_arrays,
    np.ravel: on_packed(transfer.ravel),
    np.real: lambda view: view,
    np.reshape: on_packed(_reshape),
    # New packed arrays.
    np.append: _append,
    np.astype: _astype,
    np.clip: _clip,
    np.column_stack: _stacking(_as_column, 1),
    np.concatenate: assembling.concatenate,
    np.copy: _copy,
    np.dstack: _stacking(np.atleast_3d, 2),
    np.empty_like: _like(0),
    np.full_like: on_packed(_full_like),
    np.hstack: _stacking(np.atleast_1d, 1),
    np.ones_like: _like(1),
    np.pad: with_plain_options(_pad),
    np.repeat: on_packed(assembling.repeat),
    np.roll: with_plain_options(assembling.roll),
    np.sort: _sort,
    np.stack: assembling.stack,
    np.take: on_packed(assembling.take),
    np.tile: with_plain_options(assembling.tile),
    np.vstack: _stacking(np.atleast_2d, 0),
    np.where: _where,
    np.zeros_like: _like(0),
    # Writes.
    np.copyto: _copyto,
    np.put: on_packed(_put),
    # Ordinary results, from the packed form.
    np.all: reduction(np.all, np.logical_and, dtype=np.bool_),
    np.amax: reduction(np.amax, np.maximum),
    np.amin: reduction(np.amin, np.minimum),
    np.any: reduction(np.any, np.logical_or, dtype=np.bool_),
    np.argmax: arg_extreme(np.argmax),
    np.argmin: arg_extreme(np.argmin),
    np.argwhere: _argwhere,
    np.array_equal: _array_equal,
    np.bincount: on_packed(_bincount),
    np.count_nonzero: reductions.count_nonzero,
    np.cumprod: running(np.cumprod, np.multiply),
    np.cumsum: running(np.cumsum, np.add),
    np.dot: _dot,
    np.flatnonzero: counting.flat_nonzero,
    np.max: reduction(np.max, np.maximum),
    np.mean: moment(np.mean),
    np.min: reduction(np.min, np.minimum),
    np.nonzero: counting.nonzero,
    np.prod: reduction(np.prod, np.multiply),
    np.std: moment(np.std),
    np.sum: reduction(np.sum, np.add),
    np.unique: _unique,
    np.var: moment(np.var),
    # Facts about an array.
    np.can_cast: _on_types(np.can_cast),
    np.iscomplexobj: _on_types(np.iscomplexobj),
    np.isrealobj: _on_types(np.isrealobj),
    np.may_share_memory: _may_share_memory,
    np.ndim: lambda view: view.ndim,
    np.result_type: _on_types(np.result_type),
    np.shape: lambda view: view.shape,
    np.shares_memory: _shares_memory,
    np.size: lambda view, axis=None: np.size(_layout.stand_in(view), axis),
}
# There is no NaN to skip.
TABLE |= {
    getattr(np, f"nan{name}"): TABLE[getattr(np, name)]
    for name in ("argmax", "argmin", "cumprod", "cumsum", "max", "mean", "min", "prod", "std", "sum", "var")
}


def dispatch(function: Callable[..., Any], types: Iterable[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    entry = TABLE.get(function)
    if entry is not None and not any(map(is_special_class, types)):
        given = {name: value for name, value in kwargs.items() if value is not np._NoValue}
        if not args:  # Even the array was given by name. NumPy's name for it varies.
            args, kwargs = (given.pop(next(iter(inspect.signature(function).parameters))),), given
        result = entry(*args, **given)
        if result is not NotImplemented:
            return result
    return call_unpacked(function, args, kwargs)
