"""Scatter and gather by flat index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np

from packedarray_kernels.core.device import Device, Form, Ordinary, View
from packedarray_kernels.core.element import INDEX, Element, Overflow
from packedarray_kernels.core.emulation import ATOMIC_STEPS, atomic_refusal
from packedarray_kernels.core.layout import WORD_BITS, Region, StoreMode
from packedarray_kernels.core.programs import Checked, Gather, Operands, Plan, Scatter

from .. import _layout
from .._devices import view_of
from .._dtypes import numpy_dtype
from .._planning import blocks, dispatch, transfer
from .._planning.blocks import Grid
from .._planning.cache import Kind, compiled, plan, required
from .._planning.operands import (
    Array,
    array_leaf,
    as_array,
    checked_choice,
    checked_overflow,
    distinct,
    dtype_of,
    element_of_kind,
    part,
    require_writeable,
)
from .._planning.values import check_values, fit_block, fit_number
from .elements import STORED_AS_GIVEN
from .selection import as_indices, beside, check_indices, is_mask

MODES = ("raise", "drop")
_STEPS = tuple(name for name in ATOMIC_STEPS if name != "cas")
_SEQUENCES = (list, tuple)
_AMOUNT = Element("i", WORD_BITS + 1)  # Its ends take any element from one end of its range to the other.
_BLOCK = 1 << 18  # Lists that a kernel cannot take as they are go this many at a time: 2 MiB of indices.


def _gathering(device: Device) -> Plan:
    return required("gather", device, Gather())


def _scattering(device: Device, program: Scatter) -> Plan:
    return required("ufunc.at" if program.operation else "scatter with op", device, program)


def _is_integer_type(kind: Kind) -> bool:
    return isinstance(kind, type) and issubclass(kind, int | np.integer) and not issubclass(kind, np.timedelta64)


def _short_cut(program: Gather | Scatter, form: Form, kinds: tuple[Kind, ...], general: Plan, **checks: bool) -> Plan:
    """``general``, which makes any operands fit, unless a device can take these as they are."""
    elements = [element_of_kind(kind) if isinstance(kind, np.dtype) else None for kind in kinds]
    index, value = elements if len(kinds) == 2 else (elements[0], form.element.unpacked)
    takes_values = value.kind != "f" if value else isinstance(program, Scatter) and _is_integer_type(kinds[-1])
    if not index or index.kind not in "iu" or not takes_values:
        return general
    kernel = compiled(form.device, Checked(program, (form.element, index, value), **checks))
    if kernel is None:
        return general

    def run(operands: Operands) -> Any:
        result = kernel(operands)
        return general(operands) if result is NotImplemented else result

    return run


def _from_sequences(request: dispatch.Request, general: Plan) -> Plan:
    """Lists and tuples of integers become arrays, so that they can take the short cut."""

    def run(operands: Operands) -> Any:
        arrays = [np.asarray(x) if type(x) in _SEQUENCES else x for x in operands]
        if all(array is x or array.dtype.kind in "ib" for array, x in zip(arrays, operands, strict=True)):
            return dispatch.call(request, *arrays)
        return general(operands)

    return run


def gathering(mode: str, form: Form, *kinds: Kind) -> Plan:
    """Plans ``(view, indices)``, which ``out`` may follow."""
    mode = checked_choice("mode", mode, MODES)

    def general(operands: Operands) -> Any:
        return gather(operands[0], operands[1], operands[2] if len(kinds) == 2 else None, mode)

    if len(kinds) == 2 and not (
        isinstance(kinds[1], np.dtype) and np.can_cast(numpy_dtype(form.element), kinds[1], "same_kind")
    ):
        return general
    if any(kinds[0] is sequence for sequence in _SEQUENCES):
        return _from_sequences((gathering, mode), general)
    return _short_cut(Gather(), form, kinds, general, any_index=mode == "drop", any_value=True)


def scattering(op: str | None, store: str, overflow: str, mode: str, form: Form, *kinds: Kind) -> Plan:
    """Plans ``(view, indices, values)``."""
    how: StoreMode = checked_choice("store", store, get_args(StoreMode))
    policy = checked_overflow(overflow)
    mode, op = checked_choice("mode", mode, MODES), None if op is None else checked_choice("op", op, _STEPS)
    if op and (reason := atomic_refusal(op, form.element, "contained")):
        raise TypeError(reason)
    if op in ("add", "sub") and policy == "saturate":
        raise ValueError(
            f"op={op!r} wraps whatever overflow is: for results that stop at the ends, use op='add_saturate'"
        )
    program = Scatter("cas" if op and how != "plain" else how, step=None if op == "exchange" else op)
    policy = policy if op is None or op in STORED_AS_GIVEN else "wrap"

    def general(operands: Operands) -> None:
        view, indices, values = operands
        require_writeable(view)
        index = transfer.apart_from(view, _flat_indices(view, indices, mode))
        if op == "add_saturate":
            source = _amounts(view, values)
        else:
            source = transfer.as_stored(values, view.element, policy, view.device)
        _hand_over(program, view, index, transfer.checked_values(view, source, index.shape, policy), policy)

    if any(kind is sequence for kind in kinds for sequence in _SEQUENCES):
        return _from_sequences((scattering, op, store, overflow, mode), general)
    any_value = policy == "wrap" or form.element.boolean
    return _short_cut(program, form, kinds, general, any_index=mode == "drop", any_value=any_value)


def _flat_indices(view: View, indices: object, mode: str) -> Array:
    array = as_indices(indices)
    if is_mask(array):
        raise TypeError("indices must be integers, not bools: to use a mask, write a[mask]")
    if mode == "raise":
        check_indices(array, view.size)
    return transfer.within_reach(array, view)


def _as_list(array: Array, device: Device) -> View | None:
    """An array as one strided run of machine integers on a device, if it is one."""
    if isinstance(array, np.ndarray) and not array_leaf(0, array.dtype, device):
        return None
    view = view_of(array)
    if view.form.packed or view.form.element.kind == "f":
        return None
    return view if len(view.shape) == 1 else _layout.reshape_in_place(view, (view.size,))


def _listed(array: Array, view: View) -> View:
    """The same, copied if need be."""
    if (found := _as_list(array, view.device)) is None:
        if isinstance(array, View):
            copied = transfer.unpack(transfer.within_reach(array, view))
        else:
            copied = beside(view, np.ascontiguousarray(array))
        found = view_of(copied)
    return found.with_layout((array.size,), (found.element.bits,), found.offset) if len(found.shape) != 1 else found


def _regions(view: View, index: Array) -> Iterator[Region]:
    return iter(Grid(index.shape, blocks.limit_on(view.device, _BLOCK)))


def gather(view: View, indices: object, out: Ordinary = None, mode: str = "raise") -> Ordinary:
    index, device, own = _flat_indices(view, indices, mode), view.form.device, numpy_dtype(view.form.element)
    if out is None:
        target = transfer.as_target(out := device.allocate_ordinary(index.shape, own))
    else:
        target = transfer.checked_out(view, out, index.shape)
        if not np.can_cast(own, dtype_of(target), "same_kind"):
            raise TypeError(f"cannot gather {own} values into {dtype_of(target)}")
        view, index = transfer.apart_from(target, view), transfer.apart_from(target, index)
    if 0 in index.shape:
        return out
    kernel, listed, results = plan(_gathering, device), _as_list(index, device), _as_list(target, device)
    if listed and results:
        kernel((view, listed, results))
        return out
    for region in _regions(view, index):
        piece = part(target, region)
        direct = _as_list(piece, device)
        values = direct or view_of(device.allocate_ordinary((piece.size,), own))
        kernel((view, _listed(part(index, region), view), values))
        if not direct:
            transfer.assign(piece, _layout.reshape_in_place(values, piece.shape), "wrap")
    return out


def _amounts(view: View, values: object) -> Array | int:
    """Operands of "add_saturate", which need not be in the view's range."""
    source = values if type(values) is int else as_array(values)
    if isinstance(source, int) or (isinstance(source, np.ndarray) and not source.shape):
        return fit_number(source if isinstance(source, int) else source.item(), INDEX, "saturate")
    if isinstance(source, View) and source.element.kind == "f":
        raise TypeError("op='add_saturate' takes no floats on a device: convert the amounts to integers")
    if isinstance(source, View) or (source.dtype.kind in "biu" and element_of_kind(source.dtype)):
        return source
    unique = distinct(source)
    check_values(unique, _AMOUNT, "saturate")
    return np.broadcast_to(fit_block(unique, _AMOUNT, "saturate"), source.shape)


def store_checked(
    view: View, index: Array, values: Array | int, overflow: Overflow, store: StoreMode, operation: str | None = None
) -> None:
    """Store checked values, or apply one of `OPERATIONS` to each element and value in turn."""
    _hand_over(Scatter(store, operation), view, index, values, overflow)


def _hand_over(program: Scatter, view: View, index: Array, values: Array | int, overflow: Overflow) -> None:
    """Hand indices and checked values to a kernel in order: at once if it can take them, or else in blocks."""
    if 0 in index.shape or 0 in view.shape:
        return
    device = view.form.device
    kernel, listed = plan(_scattering, device, program), _as_list(index, device)
    given: Any = values if isinstance(values, int) else None if overflow == "saturate" else _as_list(values, device)
    if listed and given is not None:
        kernel((view, listed, given))
        return
    for region in _regions(view, index):
        if not isinstance(values, int):
            given = part(values, region)
            fits = overflow == "saturate" or dtype_of(given).kind == "f"
            given = _listed(transfer.pack(given, view.element, overflow) if fits else given, view)
        kernel((view, _listed(part(index, region), view), given))
