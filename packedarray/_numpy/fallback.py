"""Running a NumPy function that has no packed form: unpack, call it, and write back what it changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.view import View

from .._device import allocate, cpu, ordinary_view, require_host
from .._dtypes import DType
from .._ops import counting, elementwise, transfer


def substitute(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """``value``, with each instance of ``kind`` replaced, through lists, tuples and dicts."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(item, kind, replace) for item in value])
    if type(value) is dict:
        return {key: substitute(item, kind, replace) for key, item in value.items()} if value else value
    if isinstance(value, list | tuple | deque):
        items = [substitute(item, kind, replace) for item in value]
        return value._make(items) if hasattr(value, "_make") else items
    return value


def _changes(snapshot: View, values: NDArray[Any]) -> View | None:
    """A mask of the elements that differ, if any does."""
    repacked = allocate(snapshot.shape, snapshot.element)
    if not snapshot.size or (
        cpu.convert(repacked, ordinary_view(values), "raise") and counting.array_equal(repacked, snapshot)
    ):
        return None
    changed = allocate(snapshot.shape, elementwise.BOOL)
    elementwise.call(np.not_equal, snapshot, values, out=changed)
    return changed


def call_unpacked(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """No list says which functions write: every writeable argument is compared with a packed snapshot."""
    unpacked: dict[View, NDArray[Any]] = {}
    snapshots: dict[View, View] = {}

    def unpack(view: View) -> NDArray[Any]:
        if view not in unpacked:
            require_host(f"numpy's {function.__name__}", view)
            if view.writeable:
                snapshots[view] = transfer.copy(view)
            unpacked[view] = transfer.unpack(snapshots.get(view, view))
            unpacked[view].flags.writeable = view.writeable
        return unpacked[view]

    plain_args, plain_kwargs = substitute(substitute((args, kwargs), View, unpack), DType, lambda d: d.dtype)
    result = function(*plain_args, **plain_kwargs)
    written = []
    for view, snapshot in snapshots.items():
        if changed := _changes(snapshot, unpacked[view]):
            transfer.assign_where(view, unpacked[view], changed)
            written.append(view)
    substitute(kwargs.get("out"), View, written.append)

    def restore(array: NDArray[Any]) -> Any:
        for view, values in unpacked.items():
            if values is array and view in written:
                return view
            if np.may_share_memory(values, array):  # NumPy's result would write through, and this one cannot.
                array.flags.writeable = False
        return array

    return substitute(result, np.ndarray, restore)
