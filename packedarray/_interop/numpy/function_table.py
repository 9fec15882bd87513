"""``__array_function__``: the table of NumPy functions that work on the packed form.

Each handler takes NumPy's own arguments. It gives NotImplemented for a case that it leaves to the fallback, since
None is the result of a function that writes.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.element import Element, Overflow
from packedarray_kernels.core.programs import Plan
from packedarray_kernels.core.shapes import broadcast_shapes

from ... import _devices, _layout
from ..._array import PackedArray
from ..._dtypes import as_result_type
from ..._operations import byte_streams, diagonals, joining, picking, quick_views, repeating, shaping, sorting, splicing
from ..._operations.elementwise import conversion, differences, ufunc_calls
from ..._operations.indexing import get_and_set, taking
from ..._operations.reductions import (
    by_ufunc,
    counting,
    distinct_rows,
    order_statistics,
    running_totals,
    searching,
    sets,
    statistics,
)
from ..._planning import blocks, dispatch, errstate, transfer
from ..._planning.cache import Kind, plan
from ..._planning.operands import (
    Holder,
    as_array,
    as_mask,
    as_operand,
    as_typed,
    is_beside,
    probe,
    unwrap,
    with_device_outs,
    wrap,
)
from ..._planning.values import check_values
from . import facts, products
from .arguments import Handler, calling, substitute, unpacked_if_few, with_unpacked_settings, wrap_each
from .fallback import call_unpacked, calling_unpacked
from .ufuncs import is_special_class


def _with_plain_options(operation: Handler) -> Handler:
    """A handler whose arguments after the first are settings, to be unpacked if they are packed."""

    def handler(view: View, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not _layout.PLAIN_SETTINGS.issuperset(map(type, args)):
            args, kwargs = substitute((args, kwargs), (View, Holder), lambda x: blocks.values_of(unwrap(x)))
        return operation(view, *args, **kwargs)

    return handler


def _as_views(function: Callable[..., Any]) -> Handler:
    """A handler for a function that only rearranges its first argument into views."""
    splits = function in _SPLITS

    def handler(view: View, *args: Any, **kwargs: Any) -> Any:
        if view.shape and not splits:
            return _layout.rearranged(view, function, *args, **kwargs)
        result = function(_layout.dummy(view), *args, **kwargs)
        if isinstance(result, np.void):
            return NotImplemented  # A scalar does not say where it came from.
        return substitute(result, np.ndarray, partial(_layout.from_dummy, view))

    return _with_plain_options(handler)


def _unstack(view: View, *, axis: Any = 0) -> Any:
    if not view.shape:
        return NotImplemented
    rows = wrap(_layout.rearranged(view, np.moveaxis, axis, 0))
    return tuple(map(partial(dispatch.call, (get_and_set.getting,), rows), range(rows.shape[0])))


def _at_least(function: Callable[..., Any]) -> Handler:
    def handler(*arrays: Any) -> Any:
        results = tuple(shaping.with_axes(array, function) for array in arrays)
        return results[0] if len(results) == 1 else results

    return handler


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> Any:
    shape = broadcast_shapes(*(x.shape if isinstance(x, View) else np.shape(x) for x in arrays))
    return tuple(
        x if isinstance(x, View) and x.shape == shape else shaping.with_axes(x, np.broadcast_to, shape) for x in arrays
    )


def _stacking(at_least: Callable[..., Any], *, ndim: int, axis: int) -> Handler:
    """A handler that gives each array ``ndim`` axes, by ``at_least``, and joins them."""

    def handler(tup: Any, **options: Any) -> Any:
        arrays = [x if len(x.shape) >= ndim else shaping.with_axes(x, at_least) for x in joining.as_sequence(tup)]
        return joining.concatenate(arrays, axis if arrays[0].ndim > 1 else 0, **options)

    return handler


def _as_column(array: Any) -> Any:
    return np.atleast_2d(array).T if np.ndim(array) < 2 else array


def _reshape(view: View, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None) -> Any:
    return wrap(view).reshape(newshape if shape is None else shape, order=order, copy=copy)


def _zeros_like(view: View, dtype: object = None, *args: Any, **kwargs: Any) -> Any:
    wanted = None if dtype is None else as_result_type(dtype)
    # The zero of text is empty, not "0".
    return _full_like(view, np.zeros((), wanted) if isinstance(wanted, np.dtype) else 0, dtype, *args, **kwargs)


def _full_like(
    view: View,
    fill_value: object,
    dtype: object = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: object = None,
) -> Any:
    form = view.form
    if dtype is not None or device is not None:
        wanted = form.element if dtype is None else as_result_type(dtype)
        if not isinstance(wanted, Element):
            blocks.require_host("making an ordinary array", view)
            lengths = view.shape if shape is None else shape
            return np.full(lengths, blocks.values_of(fill_value), wanted, "F" if order == "F" else "C")
        form = (form.device if device is None else _devices.named(device)).form(wanted)
    made = transfer.full(
        view.shape if shape is None else _layout.checked_shape(shape, form.element.bits), fill_value, form
    )
    return conversion.copy(made, "F") if order == "F" else made


def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) == 1:
        raise ValueError("either both or neither of x and y should be given")
    return ufunc_calls.where(condition, *choices) if choices else searching.nonzero(condition)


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
    return ufunc_calls.clip(a, min if a_min is None else a_min, max if a_max is None else a_max, out, **options)


def _pad(view: View, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if repeating.pads_by_copying(mode, options):
        return repeating.pad(view, pad_width, mode, options.get("constant_values", 0))
    errstate.report_unpacking(f"np.pad with mode={mode!r}")
    values = blocks.values_of(view)
    may_leave_range = callable(mode) or mode == "linear_ramp" or options.get("reflect_type") == "odd"
    if may_leave_range and not view.element.boolean:
        # In the unpacked dtype NumPy would wrap a new value, after which it can look as if it fits.
        values = values.astype(np.int64)
    if mode == "linear_ramp":
        check_values(as_array(options.get("end_values", 0)), view.element, "raise")
    return transfer.pack(np.pad(values, pad_width, mode, **options), view.element)


def _sort(view: View, axis: Any = -1, kind: Any = None, order: Any = None, **options: Any) -> Any:
    if kind or order is not None or options:
        np.sort(probe(view), -1, kind, order, **options)
    result = sorting.sort(view, axis)
    return transfer.copy(_layout.rearranged(result, np.flip, axis)) if options.get("descending") else result


def _unique(
    view: View,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    **options: Any,
) -> Any:
    if axis is not None:
        axis = normalize_axis_index(axis, view.ndim)
    if axis is not None and view.ndim > 1:
        if not view.size or view.shape[axis] > distinct_rows.MOST_ROWS:
            return NotImplemented
        values, *extras = distinct_rows.unique(view, axis, return_inverse)
        wanted = tuple(itertools.compress(extras, (return_index, return_inverse, return_counts)))
        return (values, *wanted) if wanted else values
    if return_index or return_inverse or not counting.is_countable(view.element):
        return NotImplemented
    values, counts = counting.unique(view)
    return (values, counts) if return_counts else values


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if weights is not None:
        return counting.weighted_bincount(as_typed(x), as_typed(weights), blocks.values_of(minlength))
    return counting.bincount(x, blocks.values_of(minlength)) if isinstance(x, View) else NotImplemented


def _argwhere(view: View) -> Any:
    return searching.argwhere(view) if view.ndim else NotImplemented


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    source = as_operand(src)
    mask = as_mask(where)
    if not isinstance(dst, View) and not (isinstance(dst, np.ndarray) and isinstance(source, View)):
        return NotImplemented
    np.copyto(probe(dst), probe(source), casting)
    target = dst if isinstance(dst, View) else np.asarray(dst)
    overflow: Overflow = "raise" if isinstance(dst, View) and dst.form.packed else transfer.overflow_into(target)
    if mask is None:
        transfer.assign(target, source, overflow)
    else:
        transfer.assign_where(target, source, mask, overflow)
    return None


def _astype(view: View, dtype: Any, *, copy: bool = True, device: Any = None) -> Any:
    return conversion.astype(
        view if device is None else transfer.to_device(view, _devices.named(device)), dtype, None, copy
    )


_VIEW_FUNCTIONS: list[Callable[..., Any]] = [
    np.broadcast_to, np.diagonal, np.expand_dims, np.flip, np.fliplr, np.flipud,
    np.lib.stride_tricks.sliding_window_view, np.linalg.diagonal, np.linalg.matrix_transpose, np.matrix_transpose,
    np.moveaxis, np.rollaxis, np.rot90, np.squeeze,
]  # fmt: skip
_SPLITS: list[Callable[..., Any]] = [np.array_split, np.dsplit, np.hsplit, np.split, np.vsplit]
_AT_LEAST: list[Callable[..., Any]] = [np.atleast_1d, np.atleast_2d, np.atleast_3d]

TABLE: dict[Callable[..., Any], Callable[..., Any]] = {
    # Views.
    **{function: _as_views(function) for function in _VIEW_FUNCTIONS + _SPLITS},
    **{function: _at_least(function) for function in _AT_LEAST},
    np.broadcast_arrays: _broadcast_arrays,
    np.ravel: lambda view, order="C": quick_views.ravel(view, -1) if order == "C" else shaping.ravel(view, order),
    np.real: lambda view: view,
    np.reshape: _reshape,
    np.swapaxes: lambda view, axis1, axis2: quick_views.swap(view, (axis1, axis2)),
    np.transpose: lambda view, axes=None: wrap(view).T if axes is None else wrap(view).transpose(axes),
    np.unstack: _unstack,
    np.trim_zeros: picking.trim_zeros,
    # New packed arrays.
    np.append: lambda arr, values, axis=None: joining.concatenate([arr, values], axis),
    np.astype: _astype,
    np.block: splicing.block,
    np.clip: _clip,
    np.column_stack: _stacking(_as_column, ndim=2, axis=1),
    np.concatenate: joining.concatenate,
    np.copy: conversion.copy,
    np.delete: splicing.delete,
    np.diag: _with_plain_options(diagonals.diag),
    np.diagflat: _with_plain_options(diagonals.diagflat),
    np.dstack: _stacking(np.atleast_3d, ndim=3, axis=2),
    np.empty_like: _zeros_like,
    np.fft.fftshift: _with_plain_options(partial(repeating.shift_to_centre, 1)),
    np.fft.ifftshift: _with_plain_options(partial(repeating.shift_to_centre, -1)),
    np.full_like: _full_like,
    np.hstack: _stacking(np.atleast_1d, ndim=1, axis=1),
    np.insert: splicing.insert,
    np.meshgrid: repeating.meshgrid,
    np.ones_like: lambda view, *args, **kwargs: _full_like(view, 1, *args, **kwargs),
    np.pad: _with_plain_options(_pad),
    np.repeat: repeating.repeat,
    np.resize: _with_plain_options(splicing.resize),
    np.roll: _with_plain_options(repeating.roll),
    np.sort: _sort,
    np.stack: joining.stack,
    np.take: taking.take,
    np.take_along_axis: picking.take_along_axis,
    np.tile: _with_plain_options(repeating.tile),
    np.tril: _with_plain_options(partial(diagonals.triangle, False)),
    np.triu: _with_plain_options(partial(diagonals.triangle, True)),
    np.vstack: _stacking(np.atleast_2d, ndim=2, axis=0),
    np.where: _where,
    np.zeros_like: _zeros_like,
    # Writes.
    np.copyto: _copyto,
    np.fill_diagonal: diagonals.fill_diagonal,
    np.place: lambda arr, mask, vals: picking.put_under_mask(arr, mask, vals),
    np.put: taking.put,
    np.put_along_axis: picking.put_along_axis,
    np.putmask: picking.put_under_mask,
    # Ordinary results, from the packed form.
    np.all: by_ufunc.all_of,
    np.amax: partial(by_ufunc.extreme, np.maximum),
    np.amin: partial(by_ufunc.extreme, np.minimum),
    np.any: by_ufunc.any_of,
    np.argmax: partial(searching.arg_extreme, "argmax"),
    np.argmin: partial(searching.arg_extreme, "argmin"),
    np.argwhere: _argwhere,
    np.array_equal: counting.array_equal,
    np.bincount: _bincount,
    np.compress: taking.compress,
    np.diff: differences.diff,
    np.extract: lambda condition, arr: taking.compress(condition, arr, flatten=True),
    np.histogram: sets.histogram,
    np.isin: sets.isin,
    np.linalg.trace: lambda view, *, offset=0, dtype=None: diagonals.trace(view, offset, -2, -1, dtype),
    np.median: order_statistics.median,
    np.percentile: partial(order_statistics.quantile, np.percentile),
    np.ptp: order_statistics.peak_to_peak,
    np.quantile: partial(order_statistics.quantile, np.quantile),
    np.count_nonzero: by_ufunc.count_nonzero,
    np.cumprod: partial(running_totals.accumulate, np.multiply),
    np.cumsum: partial(running_totals.accumulate, np.add),
    np.flatnonzero: searching.flat_nonzero,
    np.max: partial(by_ufunc.extreme, np.maximum),
    np.mean: statistics.mean,
    np.min: partial(by_ufunc.extreme, np.minimum),
    np.nonzero: searching.nonzero,
    np.packbits: byte_streams.packbits,
    np.prod: partial(by_ufunc.reduce, np.multiply),
    np.searchsorted: picking.searchsorted,
    np.std: partial(statistics.spread, "std"),
    np.sum: partial(by_ufunc.reduce, np.add),
    np.trace: diagonals.trace,
    np.unique: _unique,
    np.var: partial(statistics.spread, "var"),
    **products.PACKED,
    **facts.FACTS,
}
# There is no NaN to skip.
TABLE |= {
    getattr(np, f"nan{name}"): TABLE[getattr(np, name)]
    for name in ("argmax", "argmin", "cumprod", "cumsum", "max", "mean", "min", "prod", "std", "sum", "var")
} | {np.nanmedian: TABLE[np.median], np.nanpercentile: TABLE[np.percentile], np.nanquantile: TABLE[np.quantile]}


# The other handlers need their first argument to be a packed one.
_ANY_ARGUMENT = frozenset({
    np.append, np.array_equal, *_AT_LEAST, np.bincount, np.block,
    np.broadcast_arrays, np.can_cast, np.clip, np.column_stack, np.compress, np.concatenate, np.copyto, np.dstack,
    np.extract, np.hstack, np.isin, np.may_share_memory, np.result_type, np.shares_memory, np.stack, np.vstack,
    np.where, *products.PACKED,
})  # fmt: skip
# On a few elements, unpacking them for NumPy takes less time than these functions' handlers take to start.
_SLOW_TO_START = frozenset({np.bincount, np.compress, np.extract, np.median, np.searchsorted})


def _calling(function: Handler, names: tuple[str, ...], first: Kind, *others: Kind) -> Plan:
    """The plan gives NotImplemented for what is left to the fallback."""
    if not (isinstance(first, Form) or function in _ANY_ARGUMENT):
        return lambda operands: NotImplemented
    if not others and (request := (by_ufunc.OF_ALL | searching.OF_ALL).get(function)):
        return plan(*request, first)
    if not others and isinstance(first, Form) and TABLE[function] is _zeros_like:
        return lambda operands: _devices.allocate(operands[0].shape, first, True)
    kinds = first, *others
    parameters = _parameter_names(function, names, len(kinds))
    run = with_unpacked_settings(calling(TABLE[function], names), kinds, parameters)
    is_view = function in _VIEW_FUNCTIONS or (function in _AT_LEAST and not others)
    if is_view and isinstance(first, Form) and {*_layout.PLAIN_SETTINGS, tuple}.issuperset(others):
        return _remembering(function, names, run, has_tuples=tuple in others)
    if function in _SLOW_TO_START and "out" not in parameters:
        return unpacked_if_few(run, function, names, kinds)
    outs = [0] if function is np.copyto else [slot for slot, name in enumerate(parameters) if name == "out"]
    return with_device_outs(run, kinds, outs)


def _remembering(function: Handler, names: tuple[str, ...], otherwise: Plan, *, has_tuples: bool) -> Plan:
    """Plans a view function by the layouts that it has made before."""
    by_position = calling(function, names)
    run = dispatch.rearranger(lambda view, *args: _layout.by_numpy(view, lambda *given: by_position(given), *args))
    if not has_tuples and function is not np.flip:  # Flipping an array that has no axes gives a scalar.
        return run
    return lambda operands: (run if operands[0].shape and _layout.are_plain(operands[1:]) else otherwise)(operands)


def _parameter_names(function: Handler, keywords: tuple[str, ...], count: int) -> list[str]:
    """The name of each of ``count`` operands, of which the last were given by keyword."""
    by_position = count - len(keywords)
    parameters = inspect.signature(TABLE[function]).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY][:by_position]
    return [*named, *[""] * (by_position - len(named)), *keywords]


_REQUESTS: dict[Handler, dispatch.Request] = {function: (_calling, function, ()) for function in TABLE}
_UNFINISHED = frozenset({View, tuple, list, type(NotImplemented)})  # The types of result that need more work.


def array_function(
    array: PackedArray, function: Handler, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    request = _REQUESTS.get(function) or ((calling_unpacked, function, ()) if args else None)
    arguments = args
    if len(types) > 1:
        if not all(issubclass(kind, (PackedArray, np.ndarray)) or is_beside(array._view, kind) for kind in types):
            return NotImplemented
        request = None if any(map(is_special_class, types)) else request
    if kwargs and request:
        given = {name: value for name, value in kwargs.items() if value is not np._NoValue}
        # Even the array may be given by name. NumPy's name for it varies.
        first = args or (given.pop(next(iter(inspect.signature(function).parameters))),)
        request = request[0], function, tuple(given)
        arguments = (*first, *given.values())
    result = dispatch.call(request, *arguments) if request else NotImplemented
    return _finished(result, function, args, kwargs, arguments) if type(result) in _UNFINISHED else result


def _finished(
    result: Any, function: Handler, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: tuple[Any, ...]
) -> Any:
    if result is NotImplemented:
        return call_unpacked(function, args, kwargs)
    # The dispatcher wraps a view only if an argument was a packed array, and not if those came in a list.
    return wrap(result) if type(result) is View else wrap_each(result, arguments)


def twin() -> Any:
    return dispatch.protocols.array_function(array_function, _REQUESTS, dispatch, _UNFINISHED, _finished)
