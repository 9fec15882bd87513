"""Running a NumPy function that has no packed form: unpack, call it, and write back what it changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.device import View
from packedarray_kernels.core.element import BOOL
from packedarray_kernels.core.programs import Plan

from ..._devices import allocate
from ..._dtypes import DType
from ..._operations import counting, elementwise
from ..._planning import blocks, transfer
from ..._planning.operands import Holder, wrap

_LEAVES = frozenset({int, bool, float, str, type(None), np.ndarray})


def substitute(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """``value``, with each instance of ``kind`` replaced, through lists, tuples and dicts."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in _LEAVES:
        return value
    if type(value) in (list, tuple):
        return type(value)([substitute(item, kind, replace) for item in value])
    if type(value) is dict:
        return {key: substitute(item, kind, replace) for key, item in value.items()} if value else value
    if isinstance(value, list | tuple | deque):
        items = [substitute(item, kind, replace) for item in value]
        return value._make(items) if hasattr(value, "_make") else items
    return value


def calling(operation: Callable[..., Any], names: tuple[str, ...]) -> Plan:
    """A plan whose last operands are the keyword arguments of these names."""
    if not names:
        return lambda operands: operation(*operands)
    return lambda operands: operation(
        *operands[: -len(names)], **dict(zip(names, operands[-len(names) :], strict=True))
    )


def wrap_each(results: tuple[Any, ...] | list[Any], arguments: tuple[Any, ...]) -> Any:
    """Several results as users see them. One that is an argument's view is that argument."""
    holders = {x._view: x for x in arguments if isinstance(x, Holder)}
    return type(results)([holders[x] if type(x) is View and x in holders else wrap(x) for x in results])


def call_unpacked(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """No list says which functions write: every writeable argument is compared with a packed snapshot."""
    unpacked: dict[View, tuple[Holder, View | None, NDArray[Any]]] = {}

    def unpack(array: Holder | DType) -> Any:
        if isinstance(array, DType):
            return array.dtype
        if (view := array._view) not in unpacked:
            if not view.form.device.is_host:
                blocks.require_host(f"numpy's {function.__name__}", view)
            snapshot = transfer.copy(view) if view.writeable else None
            unpacked[view] = array, snapshot, blocks.values_of(snapshot or view)
            if snapshot is None:
                unpacked[view][2].flags.writeable = False
        return unpacked[view][2]

    result = function(*substitute(args, (Holder, DType), unpack), **substitute(kwargs, (Holder, DType), unpack))
    written: list[Holder] = []
    for view, (array, snapshot, values) in unpacked.items():
        if snapshot and not counting.array_equal(snapshot, values):
            changed = elementwise.call(np.not_equal, snapshot, values, out=allocate(view.shape, view.device.form(BOOL)))
            transfer.assign_where(view, values, changed)
            written.append(array)
    if kwargs:
        substitute(kwargs.get("out"), Holder, written.append)

    def restore(made: NDArray[Any]) -> Any:
        for array, _, values in unpacked.values():
            if values is made and any(array is x for x in written):
                return array
            # NumPy's result would write through, and this one cannot.
            if (values is made or made.base is not None) and np.may_share_memory(values, made):
                made.flags.writeable = False
        return made

    return substitute(result, np.ndarray, restore)
