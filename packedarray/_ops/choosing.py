"""Elementwise functions of three operands: where and clip."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.view import View

from .._device import is_device_array, on_host
from .._dtypes import packed_or_none
from . import elementwise, transfer
from .elementwise import Job, as_operand, packed_type, probe


def _where_block(condition: Any, x: Any, y: Any, out: tuple[NDArray[Any]]) -> None:
    out[0][...] = np.where(condition, x, y)


def where(condition: Any, x: Any, y: Any) -> Any:
    """The result's type comes from ``x`` and ``y`` alone, so it is packed even under a NumPy mask."""
    if is_device_array(condition) or (isinstance(condition, View) and not on_host(condition)):
        is_mask = isinstance(condition, View) and condition.element.boolean
        condition = condition if is_mask else transfer.pack(condition, elementwise.BOOL)
    condition, x, y = map(as_operand, (condition, x, y))
    numpy_type = np.where(np.empty(0, np.bool_), probe(x), probe(y)).dtype
    wanted = packed_type([x, y], numpy_type)
    # The compiled form works in a type that also holds the condition, which a bool never widens in effect.
    compiled = isinstance(condition, View) and condition.element.boolean
    job = Job(_where_block, "where" if compiled else None, [wanted], [numpy_type])
    return elementwise.run(job, [condition, x, y], [None])[0]


def clip(a: Any, low: Any, high: Any, out: Any = None, **options: Any) -> Any:
    a, low, high = (x if x is None else as_operand(x) for x in (a, low, high))
    if isinstance(a, View) and not a.element.boolean:  # As in NumPy, a bound that excludes nothing is no bound.
        low = None if type(low) is int and low <= a.element.min else low
        high = None if type(high) is int and high >= a.element.max else high
    if low is None and high is None:
        return elementwise.call(np.maximum, a, a, out=out, **options)
    if low is None or high is None:
        ufunc, bound = (np.minimum, high) if low is None else (np.maximum, low)
        return elementwise.call(ufunc, a, bound, out=out, **options)
    mask = elementwise.as_mask(options.pop("where", True))
    elementwise.check_outs([out])
    if packed := packed_or_none(options.get("dtype")):
        options["dtype"] = packed.dtype
    probes = [probe(x) for x in (a, low, high)]
    numpy_type = np.clip(*probes, **options).dtype
    np.clip(*probes, out=probe(out), **options)
    wanted = (
        packed._element if packed else numpy_type if options.get("dtype") else packed_type([a, low, high], numpy_type)
    )

    def clip_block(values: Any, least: Any, greatest: Any, out: tuple[NDArray[Any]], **mask: Any) -> None:
        np.clip(values, least, greatest, out=out[0], **mask, **options)

    job = Job(clip_block, "clip", [wanted], [numpy_type])
    return elementwise.given_or_scalar(elementwise.run(job, [a, low, high], [out], mask)[0], out)
