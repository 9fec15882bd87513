"""The last stage of indexing: the kernels. Each declines an index or a value that is amiss, and writes nothing."""

from __future__ import annotations

import numpy as np

from packedarray_kernels.core import expression
from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.programs import Masked, Operands, Plan, Refusal, Refused, Store, declined

from ..._planning import transfer
from ..._planning.cache import Kind, compiled, plan, required
from ..._planning.operands import Array, element_of_kind
from ..._planning.values import surely_within
from . import element_lists

_LEAST_TO_MASK = 1 << 14  # Elements.
_MASKED_PER_INDEX = 16  # Storing one element by its index takes as long as storing this many under a mask.


def taking(axis: int, form: Form, refused: Refused = declined) -> Plan:
    """Plans ``(view, int64 indices)``, which gives a new view."""
    return required("indexing", form.device, Store(expression.array(0, form.element), "packed", axis=axis), refused)


def taking_unpacked(axis: int, form: Form, indices: Kind) -> Plan:
    """As `taking`, but it gives an ordinary array. The indices must be on the view's device."""
    value = expression.convert(expression.array(0, form.element), form.element.unpacked)
    return required("indexing", form.device, Store(value, "ordinary", axis=axis), declined)


def putting(axis: int, values: Kind, form: Form, refused: Refused = declined) -> Plan | None:
    """Plans ``(values, view, int64 indices)``, which gives the view."""
    if isinstance(values, Form) and values.device is not form.device:
        return None
    value = transfer.stored_value(values, form.element, "raise", form.device)

    def on_refusal(reason: Refusal, operands: Operands) -> object:
        """The CPU shares a long list of single stores out among its threads, as a scatter."""
        given, view, indices = operands
        if reason is not Refusal.MANY or not surely_within(indices, -view.size, view.size - 1):
            return refused(reason, operands)
        source = transfer.as_stored(given, view.element, "raise", view.device)
        source = transfer.checked_values(view, source, indices.shape, "raise")
        element_lists.store(view, transfer.apart_from(view, indices), source)
        return view

    return compiled(form.device, Store(value, "given", axis=axis), on_refusal) if value else None


def filling(value: Kind, form: Form, mask: Kind) -> Plan | None:
    """Plans ``(one value, mask, view)``, which gives the view. This needs no indices."""
    if not isinstance(value, type) or not (element := element_of_kind(mask)) or not element.boolean:
        return None
    return compiled(form.device, transfer.assignment_program(value, form, "raise", mask), declined)


def fill_columns(axis: int, value: object, view: View, indices: Array) -> View | None:
    """One value for many of a large array's columns is stored a word at a time, under a mask of them."""
    if axis != len(view.shape) - 1 or view.size < _LEAST_TO_MASK or not isinstance(indices, np.ndarray):
        return None
    length = view.shape[axis]
    if indices.size * _MASKED_PER_INDEX < length or not -length <= np.min(indices) <= np.max(indices) < length:
        return None
    mask = np.zeros(length, np.bool_)
    mask[indices] = True
    transfer.assign_where(view, value, mask)
    return view


def _masking(form: Form, values: Form | None) -> Plan | None:
    """The host has no such program, as it lists a mask's indices a block at a time."""
    value = transfer.stored_value(values, form.element, "raise", form.device) if values else None
    return compiled(form.device, Masked(value), declined)


def take_under_mask(view: View, mask: Array | None) -> View | None:
    """``view[mask]`` with no list of indices."""
    if mask is None or mask.shape != view.shape or 0 in view.shape or not (take := plan(_masking, view.form, None)):
        return None
    taken: View | None = take((view, transfer.mask_beside(view, mask)))
    return taken


def put_under_mask(view: View, mask: Array, values: Array | int) -> View | None:
    """``view[..., mask] = values`` with no list of indices."""
    if 0 in mask.shape or isinstance(values, np.ndarray):
        return None
    if isinstance(values, int) or values.shape in ((), (1,)):
        one = values if isinstance(values, int) else values.with_layout((), (), values.offset)
        transfer.assign_where(view, one, mask)
        return view
    suits = mask.shape == view.shape and values.ndim == 1 and values.device is view.device
    put = plan(_masking, view.form, values.form) if suits else None
    return put((values, transfer.mask_beside(view, mask), view)) if put else None
