"""The median, quantiles and range. In a long row the value of a given rank is found by counting, with no sort."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core import expression
from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.element import INDEX, Element
from packedarray_kernels.core.programs import Plan, Reduce
from packedarray_kernels.core.shapes import Shape
from packedarray_kernels.core.views import crop, permute

from ... import _layout
from ..._dtypes import numpy_dtype
from ..._planning import blocks
from ..._planning.blocks import Grid
from ..._planning.cache import plan, required
from ..._planning.operands import Array
from ..._planning.partial_results import checked_axes, deliver, kept_shape
from ..._planning.values import as_numpy_would, narrow_integer
from .by_ufunc import extreme
from .counting import MAX_COUNTED_BITS, histogram, is_countable

Finder: TypeAlias = Callable[[NDArray[np.intp]], NDArray[Any]]  # From ranks to each row's values there.

_BLOCK = 1 << 18  # Counts, or values and NumPy's copies of them: a few megabytes.
_FEW = 1500  # NumPy partitions this many elements in less time than it takes to start counting.
_LEAST_COUNTED = 64  # A shorter row, or one with fewer elements than there are values, is left to NumPy.

# Hyndman and Fan's continuous estimators, by their alpha and beta.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS: dict[str, np.ufunc] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
METHODS = frozenset({"linear", "midpoint", *_ROUNDINGS, *_PLOTTING_POSITIONS})


def _counting_digits(form: Form, shift: int) -> Plan:
    """``(view, base)`` counts the values of ``(view - base) >> shift``. Those out of range count as the nearest."""
    above = expression.apply("subtract", expression.array(0, form.element), expression.scalar(1, form.element))
    digits = expression.apply("right_shift", above, expression.constant(shift))
    value = expression.convert(digits, Element("u", MAX_COUNTED_BITS), "saturate")
    return required("a quantile", form.device, Reduce("bincount", value, numpy_dtype(INDEX)))


def _ranked(rows: View, axes: Shape, ranks: NDArray[np.intp]) -> NDArray[Any]:
    """The value that each row would have at each rank if it were sorted. The ranks become the first axis."""
    element = rows.element
    kept = rows.shape[: rows.ndim - len(axes)]
    if is_countable(element):
        below = histogram(rows, axes)
        np.cumsum(below, -1, out=below)
        counted = np.array([np.count_nonzero(below <= rank, -1) + element.min for rank in ranks])
        return counted.astype(numpy_dtype(element))
    # Wide values take two counts: of their high bits, and then of the low bits that follow the right ones.
    found = np.empty((len(ranks), *kept), numpy_dtype(element))
    shift = element.bits - MAX_COUNTED_BITS
    for index in np.ndindex(kept):
        row = _layout.basic_index(rows, index)
        below = plan(_counting_digits, row.form, shift)((row, element.min)).cumsum()
        bases = (below.searchsorted(ranks, "right") << shift) + element.min
        for base in np.unique(bases).tolist():
            below = plan(_counting_digits, row.form, 0)((row, base)).cumsum()
            found[(bases == base, *index)] = base + below.searchsorted(ranks[bases == base], "right")
    return found


def _by_rows(
    view: View,
    axis: Any,
    out: Array | None,
    keepdims: bool,
    by_numpy: Callable[[NDArray[Any], Any], Any],
    by_ranks: Callable[[int, Finder], Any],
) -> Any:
    """A statistic of each row: ``by_ranks(length, finder)`` for long rows, and ``by_numpy(values, axes)`` for short."""
    blocks.require_host("a quantile", view)
    axes = checked_axes(axis, view.ndim)
    length = math.prod(view.shape[k] for k in axes)
    kept = [k for k in range(view.ndim) if k not in axes]
    rows = permute(view, [*kept, *axes])
    last = tuple(range(len(kept), view.ndim))
    bins = 1 << min(view.element.bits, MAX_COUNTED_BITS) if not view.element.boolean else 2
    counted = length >= max(bins, _LEAST_COUNTED) and view.size > _FEW
    result = None
    for region in Grid(rows.shape[: len(kept)], max(1, _BLOCK // (bins if counted else length))):
        piece = crop(rows, (*region, *(slice(0, rows.shape[k]) for k in last)))
        found = np.asarray(
            by_ranks(length, functools.partial(_ranked, piece, last))
            if counted
            else by_numpy(blocks.values_of(piece), last)
        )
        leading = found.shape[: found.ndim - len(kept)]
        result = np.empty(leading + rows.shape[: len(kept)], found.dtype) if result is None else result
        result[(*[slice(None)] * len(leading), *region)] = found
    assert result is not None
    return deliver(view.device, result.reshape(leading + kept_shape(view.shape, axes)) if keepdims else result, out)


def median(
    view: View, axis: Any = None, out: Array | None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    def by_ranks(length: int, find: Finder) -> Any:
        return find(np.array([(length - 1) // 2, length // 2])).mean(0)

    return _by_rows(view, axis, out, keepdims, np.median, by_ranks) if view.size and view.shape else NotImplemented


def _place(method: str, q: NDArray[Any], length: int) -> NDArray[Any]:
    """Where each quantile lies among the ranks, which may be between two."""
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        return np.asarray(length * q + (alpha + q * (1 - alpha - beta)) - 1).clip(0, length - 1)
    place = (length - 1) * q
    if method == "midpoint":
        return np.asarray(0.5 * (np.floor(place) + np.ceil(place)))
    return np.asarray(_ROUNDINGS[method](place) if method in _ROUNDINGS else place)


def quantile(
    function: Callable[..., Any],
    view: View,
    q: Any,
    axis: Any = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    **others: Any,
) -> Any:
    """``function`` is `numpy.quantile` or `numpy.percentile`."""
    q = blocks.values_of(q)
    shares = np.asarray(np.true_divide(q, 100) if function is np.percentile else q)
    usual = method in METHODS and all(value is None for value in others.values())
    if not (usual and shares.dtype in (np.float64, np.int64) and view.size and view.shape and shares.size):
        return NotImplemented

    # A sample gives the result's type, or NumPy's own error for a bad ``q``.
    dtype = np.asarray(function(np.zeros(2, numpy_dtype(view.element)), q, method=method)).dtype

    # NumPy subtracts neighbours in their own type, where int8 could overflow.
    def by_numpy(values: NDArray[Any], axes: Shape) -> Any:
        return function(values.astype(np.int64), q, axes, overwrite_input=True, method=method).astype(dtype)

    def by_ranks(length: int, find: Finder) -> Any:
        places = _place(method, shares.ravel(), length)
        lows = places.astype(np.intp)
        pairs = find(np.concatenate([lows, np.minimum(lows + 1, length - 1)])).astype(np.int64)
        # A quantile of two neighbours interpolates between them exactly as NumPy would in the whole row.
        found = [
            np.quantile(pairs[k :: len(lows)], fraction, 0) if fraction else pairs[k]
            for k, fraction in enumerate(places - lows)
        ]
        return np.array(found, dtype).reshape(shares.shape + pairs.shape[1:])

    return _by_rows(view, axis, out, keepdims, by_numpy, by_ranks)


def peak_to_peak(view: View, axis: Any = None, out: Array | None = None, keepdims: bool = False) -> Any:
    blocks.require_host("ptp", view)
    high, low = (extreme(ufunc, view, axis, None, keepdims) for ufunc in (np.maximum, np.minimum))
    if (unpacked := narrow_integer(high.dtype)) is None:
        return np.subtract(high, low)  # NumPy refuses bools.
    if out is None and view.element.max - view.element.min <= unpacked.max:
        return high - low
    spread = np.subtract(np.asarray(high)[None], low).view(f"u{high.itemsize}")[0, ...]  # Unsigned, it cannot wrap.
    return deliver(view.device, as_numpy_would("np.ptp", spread, unpacked), out)
