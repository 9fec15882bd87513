"""The route of ``a[key]`` and ``a[key] = values``. It calls each stage in turn, and no stage calls back.

1. `key_parsing` makes each item of the key an integer, a slice or an array.
2. `key_checking` checks the items against the array's shape, and gives a `Selection`.
3. `key_planning` turns its arrays and masks into int64 indices along one axis.
4. `key_running` has the kernels that take or put by those. A long list of single stores ends in `element_lists`.

`get` and `put` go the whole way. The first two stages take longer than a small call's kernel, so the planners `getting`
and `setting` skip them for items that need no parsing, and leave the checks to the kernel. If that declines, it has
written nothing, and the call goes the whole way.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.programs import Operands, Plan, declined
from packedarray_kernels.core.views import crop

from ... import _layout
from ..._devices import allocate
from ..._planning import dispatch, transfer
from ..._planning.cache import Kind, kind_of, plan, unexpected
from ..._planning.operands import Array, dtype_of, part, require_writeable, unwrap
from . import element_lists, key_planning, key_running
from .key_checking import Selection, beside, select
from .key_parsing import is_array, parse


def getting(form: Form, key: Kind) -> Plan:
    """Plans ``(view, key)``: a view, a new array, or a NumPy scalar. If the key is an array, use `dispatch.compute`."""
    if not isinstance(key, type):
        return _getting_by(form, key)

    def by_items(operands: Operands) -> Any:
        view, key = operands
        if type(key) is not tuple or type(...) in map(type, key):
            return get(view, key)
        return unwrap(dispatch.compute((_getting_by,), view, *key))

    return dispatch.slicer(by_items, reading=True)


def _getting_by(form: Form, *items: Kind) -> Plan:
    """Plans ``(view, *items of a key)``."""

    def whole_way(operands: Operands) -> Any:
        return get(operands[0], operands[1:])

    if not (located := key_planning.locating(form, items)):
        return whole_way
    axis, locate = located
    if locate is None:
        return key_running.taking(axis, form, lambda reason, operands: whole_way(operands))
    take = key_running.taking(axis, form)
    return lambda operands: ((found := locate(*operands)) and take(found)) or whole_way(operands)


def get(view: View, key: object) -> Any:
    items = parse(key)
    result = take_selection(select(view, items)) if any(map(is_array, items)) else _layout.basic_index(view, items)
    return result if result.shape or any(item is ... for item in items) else dispatch.as_scalar(result)


def take_along(view: View, indices: Array, axis: int) -> View:
    """``view[:, ..., indices]``, for integers."""
    indices = beside(view, indices) if dtype_of(indices).isnative else indices
    result = plan(key_running.taking, axis, view.form)((view, indices)) if dtype_of(indices) == np.int64 else None
    return result or take_selection(Selection(view, axis, [indices], [axis]))


def take_selection(chosen: Selection) -> View:
    if taken := key_running.take_under_mask(chosen.view, chosen.mask):
        return taken
    take = plan(key_running.taking, chosen.axis, chosen.view.form)
    result: View | None = (found := key_planning.at_once(chosen)) and take(found)
    if result and 0 not in result.shape:
        return result
    chosen.check_range()
    result = allocate(chosen.shape(), chosen.view.form, zeroed=True)
    for region, view, indices in key_planning.pieces(chosen, result.shape):
        transfer.assign(crop(result, region), take((view, indices)))
    return result


def setting(values: Kind, form: Form, key: Kind) -> Plan:
    """Plans ``(values, view, key)``."""
    if not isinstance(key, type):
        return _setting_by(values, form, key)
    slice_view = dispatch.slicer(declined)
    assign = plan(transfer.assignment, "raise", values, form) if key is not list else None

    def run(operands: Operands) -> None:
        given, view, key = operands
        if assign and (target := slice_view((view, key))):
            assign((given, target))
        elif type(key) is tuple:
            dispatch.call((_setting_by,), given, view, *key)
        else:
            put(view, key, given)

    return run


def _setting_by(values: Kind, form: Form, *items: Kind) -> Plan:
    """Plans ``(values, view, *items of a key)``."""

    def whole_way(operands: Operands) -> None:
        put(operands[1], operands[2:], operands[0])

    located = key_planning.locating(form, items)
    if not located or not (store := key_running.putting(located[0], values, form)):
        return whole_way
    axis, locate = located
    if locate is None:
        return key_running.putting(axis, values, form, lambda reason, operands: whole_way(operands)) or whole_way
    fill = key_running.filling(values, form, items[0]) if len(items) == 1 else None
    may_mask = axis > 0 and isinstance(values, type)

    def run(operands: Operands) -> None:
        given, view, *key = operands
        done = None
        if fill and key[0].shape == view.shape:
            done = fill((given, key[0], view))
        elif found := locate(view, *key):
            done = (may_mask and key_running.fill_columns(axis, given, *found)) or store((given, *found))
        if not done:
            whole_way(operands)

    return run


def put(view: View, key: object, values: object) -> None:
    require_writeable(view)
    if any(map(is_array, items := parse(key))):
        put_selection(select(view, items, writing=True), values)
    else:
        transfer.assign(_layout.basic_index(view, items), values)


def put_selection(chosen: Selection, values: object) -> None:
    view, mask = chosen.view, chosen.mask
    source = transfer.as_stored(values, view.element, "raise", view.device)
    if mask is not None and not chosen.after and key_running.put_under_mask(view, mask, source):
        return
    store = plan(key_running.putting, chosen.axis, kind_of(source), view.form)
    if store and (found := key_planning.at_once(chosen)) and 0 not in found[1].shape and store((source, *found)):
        return
    chosen.check_range()
    shape = chosen.shape()
    source = transfer.checked_values(view, source, shape, "raise")
    if len(view.shape) == 1 and mask is None:  # Such indices need no planning, whatever their type or number.
        return element_lists.store(view, chosen.indices[0], source)
    store = plan(key_running.putting, chosen.axis, kind_of(source), view.form, unexpected)
    assert store
    for region, piece, indices in key_planning.pieces(chosen, shape):
        store((source if isinstance(source, int) else part(source, region), piece, indices))
