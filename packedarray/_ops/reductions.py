"""Reducing and accumulating by a ufunc. Results are NumPy's for the unpacked array, and are made in bounded memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import Shape, View

from .. import _layout
from .._device import backend, on_host, require_host
from .._dtypes import numpy_dtype, packed_or_none
from .._layout import Region
from . import blocks, elementwise, transfer
from .blocks import Grid, Scratch
from .folding import (
    as_numpy_dtype,
    by_results,
    checked_axes,
    deliver,
    fold,
    fold_blocks,
    kept_shape,
    result_limit,
    suits_kernel,
)

NOTHING: Any = object()  # The default of ``initial``.
_WHOLE: dict[np.ufunc, str] = {np.add: "sum", np.minimum: "min", np.maximum: "max"}
_REORDERABLE = frozenset(
    {
        np.add,
        np.multiply,
        np.minimum,
        np.maximum,
        np.fmin,
        np.fmax,
        np.gcd,
        np.hypot,
        np.logaddexp,
        np.logaddexp2,
    }
    | {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_and, np.logical_or, np.logical_xor}
)


@functools.cache
def _whole_type(ufunc: np.ufunc, element: Element) -> Any:
    return type(ufunc.reduce(np.zeros(1, numpy_dtype(element))))


def _is_one_run(view: View) -> bool:
    """Whether a kernel can fold the whole view as it stands. That is the commonest call, and gets a short cut."""
    return view.size > 0 and _layout.is_dense(view)


def _compiled(ufunc: np.ufunc, view: View, axes: Shape, dtype: np.dtype[Any], keepdims: bool) -> Any:
    """The reduction by a kernel, or None if there is none for it."""
    own, length = numpy_dtype(view.element), math.prod(view.shape[k] for k in axes)
    if dtype.kind == "b":
        if ufunc in (np.logical_or, np.bitwise_or, np.maximum, np.add):
            return _decide(view, axes, keepdims, lambda count, length: count > 0, True)
        if ufunc in (np.logical_and, np.bitwise_and, np.minimum, np.multiply):
            return _decide(view, axes, keepdims, lambda count, length: count == length, False)
        if ufunc in (np.logical_xor, np.bitwise_xor):
            return fold("count_nonzero", view, axes, dtype, keepdims, lambda count: count & 1)
    elif ufunc is np.add and (dtype.kind in "iu" or (dtype == np.float64 and length << view.element.bits < 1 << 63)):
        return fold("sum", view, axes, dtype, keepdims)
    elif ufunc in (np.minimum, np.maximum) and dtype == own:
        return fold("min" if ufunc is np.minimum else "max", view, axes, dtype, keepdims)
    return None


def _decide(view: View, axes: Shape, keepdims: bool, test: Callable[[Any, int], Any], decisive: bool) -> Any:
    """``any`` or ``all``. Over the whole array it stops at the first part that settles the answer."""
    length = math.prod(view.shape[k] for k in axes)
    if len(axes) < view.ndim or not on_host(view):
        return fold("count_nonzero", view, axes, np.bool_, keepdims, lambda count: test(count, length))
    shape = (1,) * view.ndim if keepdims else ()
    (view,) = transfer.in_storage_order(view)
    for region in (Grid(view.shape, 4096)[0], *Grid(view.shape, (1 << 28) // view.element.bits)):
        part = _layout.crop(view, region)
        if test(backend(part).fold("count_nonzero", part.ndim, part), part.size) == decisive:
            return np.full(shape, decisive)
    return np.full(shape, not decisive)


def _working_dtype(ufunc: np.ufunc, dtype: Any, out: Any) -> Any:
    """As in NumPy, ``out`` chooses the type of a sum or a product when ``dtype`` does not."""
    elementwise.check_outs([out])
    if dtype is None and out is not None and ufunc in (np.add, np.multiply):
        wanted = elementwise.probe(out).dtype
        return None if wanted.kind == "b" else wanted.newbyteorder("=")
    return as_numpy_dtype(dtype)


def reduce(
    ufunc: np.ufunc,
    view: View,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = NOTHING,
    where: Any = True,
) -> Any:
    """``ufunc.reduce``."""
    plain = dtype is out is None and initial is NOTHING and where is True and not keepdims
    if plain and axis is None and ufunc in _WHOLE and _is_one_run(view):
        total = backend(view).fold(_WHOLE[ufunc], view.ndim, view)
        return _whole_type(ufunc, view.element)(total)
    own, asked, dtype = numpy_dtype(view.element), packed_or_none(dtype), _working_dtype(ufunc, dtype, out)
    mask = elementwise.as_mask(where)
    start = {} if initial is NOTHING or initial is np._NoValue else {"initial": initial}
    # One element shows NumPy's type and errors. If there are none at all, it is the result too.
    sample = np.zeros(view.shape if view.size == 0 else (1,) * view.ndim, own)
    masked = {} if mask is None else {"where": np.ones((), np.bool_)}
    with np.errstate(all="ignore"):
        sampled = np.asarray(ufunc.reduce(sample, axis, dtype, keepdims=keepdims, **start, **masked))
    if view.size == 0:
        return deliver(sampled, out)
    axes, dtype = checked_axes(axis, view.ndim), sampled.dtype
    result = _compiled(ufunc, view, axes, dtype, keepdims) if mask is None and suits_kernel(view, axes) else None
    if result is None:
        mask = None if mask is None else transfer.broadcast(mask, view.shape)
        method = _reduce_blocks if ufunc in _REORDERABLE else _reduce_in_order

        def compute(region: Region) -> NDArray[Any]:
            part_of_mask = None if mask is None else blocks.part(mask, region)
            return np.asarray(method(ufunc, _layout.crop(view, region), axes, dtype, start, part_of_mask))

        result = by_results(view, axes, dtype, keepdims, compute, result_limit(view, axes, rounds=dtype.kind in "fc"))
    elif start.get("initial") is not None:
        ufunc(result, np.array(initial, dtype), out=result)
    if asked:
        elementwise.wrap_in_place(result, asked._element)
    return deliver(result, out)


def _reduce_blocks(ufunc: np.ufunc, view: View, axes: Shape, dtype: Any, start: dict[str, Any], mask: Any) -> Any:
    def partial(values: NDArray[Any], region: Region, scratch: Scratch) -> Any:
        # ``initial`` counts once. Without an identity, as for min and max, counting it again changes nothing.
        first = ufunc.identity is None or not any(part.start for part in region)
        options = (start if first else {}) | (
            {} if mask is None else {"where": blocks.read(blocks.part(mask, region), scratch)}
        )
        narrow = ufunc is np.add and dtype.kind in "iu" and view.element.bits <= 8 and not options
        # A block of bytes cannot overflow 32 bits, which NumPy adds faster.
        partial = ufunc.reduce(values, axes, np.int32 if narrow else dtype, keepdims=True, **options)
        return np.asarray(partial).astype(dtype, copy=False)

    return np.asarray(fold_blocks(view, 0, partial, ufunc, axes, rounds=dtype.kind in "fc"))


def _reduce_in_order(ufunc: np.ufunc, view: View, axes: Shape, dtype: Any, start: dict[str, Any], mask: Any) -> Any:
    """For operations such as subtract, which NumPy reduces along one axis at most."""
    require_host("this reduction", view)
    axis, carried = axes[0] if axes else 0, None
    order = [*(k for k in range(view.ndim)[::-1] if k not in axes), *axes]
    kept = view.size // (view.shape[axis] if axes else 1)
    for region in Grid(view.shape, max(1 << 17, 2 * kept + 4096), order):
        values = transfer.unpack(_layout.crop(view, region), dtype)
        chosen = True if mask is None else blocks.part(mask, region)
        chosen = transfer.unpack(chosen) if isinstance(chosen, View) else chosen
        if carried is None:
            carried = ufunc.reduce(values, axes, dtype, keepdims=True, where=chosen, **start)
        elif mask is None:
            carried = ufunc.reduce(np.concatenate([carried, values], axis), axes, dtype, keepdims=True)
        else:
            for k in range(values.shape[axis]):
                ufunc(carried, values.take([k], axis), out=carried, where=np.take(chosen, [k], axis))
    return np.asarray(carried)


def count_nonzero(view: View, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is None and not keepdims and _is_one_run(view):
        return backend(view).fold("count_nonzero", view.ndim, view)[()]
    axes = checked_axes(axis, view.ndim)
    if view.size and suits_kernel(view, axes):
        return deliver(fold("count_nonzero", view, axes, np.intp, keepdims), None)
    if view.size == 0 or view.element.boolean:
        return reduce(np.add, view, axes, np.intp, keepdims=keepdims) + np.intp(0)

    def partial(values: NDArray[Any], region: Region, scratch: Scratch) -> Any:
        return np.add.reduce(values != 0, axes, np.int32, keepdims=True).astype(np.intp)

    def compute(region: Region) -> NDArray[Any]:
        return np.asarray(fold_blocks(_layout.crop(view, region), 1, partial, np.add, axes))

    return deliver(by_results(view, axes, np.intp, keepdims, compute), None)


def accumulate(ufunc: np.ufunc, view: View, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    """``ufunc.accumulate``. With no axis it runs through the elements in C order, as ``cumsum`` does."""
    require_host("a running total", view, out)
    flat, asked = axis is None or view.ndim == 0, packed_or_none(dtype)
    axis = 0 if axis is None else normalize_axis_index(axis, max(view.ndim, 1))
    dtype = ufunc.accumulate(elementwise.probe(view), 0, _working_dtype(ufunc, dtype, out)).dtype
    shape = (view.size,) if flat else view.shape
    if out is None:
        out = np.empty(shape, dtype)
    elif out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    view = transfer.apart_from(out, view, may_be_same=True)
    # Blocks follow one another along the axis, so that only the end of the last one is carried.
    lanes = Grid(() if flat else kept_shape(shape, (axis,)), result_limit(view, (axis,)) if view.ndim else 1)
    for lane in lanes if view.size else ():
        whole = tuple(slice(0, n) if flat or k == axis else lane[k] for k, n in enumerate(view.shape))
        part, done, carried = _layout.crop(view, whole), 0, None
        order = () if flat else [*(k for k in range(view.ndim)[::-1] if k != axis), axis]
        least = 0 if flat else 2 * part.size // part.shape[axis] + 4096
        for region in Grid(part.shape, max(blocks.BLOCK_BYTES // 8 // dtype.itemsize, least), order):
            values = transfer.unpack(_layout.crop(part, region), dtype)
            values = values.reshape(-1) if flat else values
            if carried is not None:
                head = values[(slice(None),) * axis + (slice(0, 1),)]
                ufunc(carried, head, out=head)
            totals = ufunc.accumulate(values, axis, dtype)
            carried, along = totals.take([-1], axis), slice(done, done + totals.shape[axis])
            if asked:
                elementwise.wrap_in_place(totals, asked._element)
            deliver(totals, blocks.part(out, (along,) if flat else (*lane[:axis], along, *lane[axis + 1 :])))
            done = along.stop
    return out
