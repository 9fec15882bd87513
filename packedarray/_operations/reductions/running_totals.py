"""``ufunc.accumulate``, `numpy.cumsum` and `numpy.cumprod`, by NumPy on one block after another."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from packedarray_kernels.core.device import View
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.shapes import Region
from packedarray_kernels.core.views import crop

from ..._dtypes import BY_ELEMENT
from ..._planning import blocks, transfer
from ..._planning.blocks import ROUND_LENGTH, Grid
from ..._planning.operands import check_out, part
from ..._planning.partial_results import (
    deliver,
    kept_shape,
    result_limit,
)
from ..._planning.values import (
    wrap_in_place,
)
from .reduction_rules import ON_BOOLS, REORDERABLE, asked_type, checked_element, exact_form, fit_totals, result_dtype

_BLOCK_SHARE = 4  # Totals are made in this small a share of a block at a time. Smaller shares were slower.


def accumulate(ufunc: np.ufunc, view: View, axis: Any = None, dtype: object = None, out: Any = None) -> Any:
    """``ufunc.accumulate``. With no axis it runs through the elements in C order, as ``cumsum`` does."""
    flat = axis is None or not view.shape
    if dtype is None and out is None and ufunc in ON_BOOLS and blocks.is_small(view):
        values = blocks.values_of(view)
        return ufunc.accumulate(values.ravel() if flat else values, 0 if axis is None else operator.index(axis))
    blocks.require_host("a running total", view, out)
    axis = 0 if axis is None else normalize_axis_index(axis, max(view.ndim, 1))
    asked = asked_type(ufunc, view, dtype, out)
    working = result_dtype(ufunc, view, asked)
    own = checked_element(ufunc, view, asked)
    shape = (view.size,) if flat else view.shape
    if out is None:
        out = np.empty(shape, working)
    else:
        check_out(out, shape)
        may_raise = ufunc not in REORDERABLE or working.kind not in "iub"
        if may_raise or own or transfer.overflow_into(out) == "raise":  # A late error must find nothing written.
            wanted = BY_ELEMENT[asked] if isinstance(asked, Element) else working
            return deliver(view.device, accumulate(ufunc, view, None if flat else axis, wanted), out)
    if own:
        ufunc, working = exact_form(ufunc)
    quiet: dict[str, Any] = {"over": "ignore", "invalid": "ignore"} if own else {}
    view = transfer.apart_from(out, view, may_be_same=True)

    def accumulate_strip(lane: Region) -> None:
        """Blocks follow one another along the axis, so that only the end of the last one is carried."""
        strip = crop(view, tuple(slice(0, n) if flat or k == axis else lane[k] for k, n in enumerate(view.shape)))
        order = () if flat else [*(k for k in range(view.ndim)[::-1] if k != axis), axis]
        least = 0 if flat else 2 * strip.size // strip.shape[axis] + ROUND_LENGTH
        done = 0
        carried = None
        for region in Grid(strip.shape, max(blocks.BLOCK_BYTES // _BLOCK_SHARE // working.itemsize, least), order):
            values = transfer.unpack(crop(strip, region), working)
            values = values.reshape(-1) if flat else values
            along = slice(done, done + values.shape[axis])
            piece = part(out, (along,) if flat else (*lane[:axis], along, *lane[axis + 1 :]))
            direct = type(piece) is np.ndarray and piece.dtype == working
            with np.errstate(**quiet):
                if carried is not None:
                    head = values[(slice(None),) * axis + (slice(0, 1),)]
                    ufunc(carried, head, out=head)
                totals = ufunc.accumulate(values, axis, working, piece if direct else None)
            carried = totals.take([-1], axis)
            if own:
                totals = fit_totals(totals, own)
            elif isinstance(asked, Element):
                wrap_in_place(totals, asked)
            if not direct:
                deliver(view.device, totals, piece)
            done = along.stop

    if view.size:
        for lane in Grid(() if flat else kept_shape(shape, (axis,)), result_limit(view, (axis,))):
            accumulate_strip(lane)
    return out
