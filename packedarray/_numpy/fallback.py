"""Running a NumPy function that has no packed form: unpack, call it, and write back what it changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.view import View

from .._device import allocate, require_host
from .._dtypes import DType
from .._ops import elementwise, reductions, transfer


def substitute(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """``value``, with each instance of ``kind`` replaced, through lists, tuples and dicts."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(item, kind, replace) for item in value])
    if type(value) is dict and value:
        return {key: substitute(item, kind, replace) for key, item in value.items()}
    return value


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
        changed = allocate(view.shape, elementwise.BOOL)
        elementwise.call(np.not_equal, snapshot, unpacked[view], out=changed)
        if reductions.count_nonzero(changed):
            transfer.assign_where(view, unpacked[view], changed)
            written.append(view)
    substitute(kwargs.get("out"), View, written.append)

    def restore(array: NDArray[Any]) -> Any:
        return next((view for view in written if unpacked[view] is array), array)

    return substitute(result, np.ndarray, restore) if written else result
