"""``__array_ufunc__``: calls of ufuncs and of their methods."""

from __future__ import annotations

from typing import Any

import numpy as np

from packedarray_kernels.core.view import View

from .._ops import at, elementwise, folding, matmul, reductions, transfer
from .fallback import call_unpacked


def is_special_class(kind: type) -> bool:
    """Whether this is a class of array, such as a masked one, that adds a meaning to its values."""
    return issubclass(kind, np.ndarray) and kind not in (np.ndarray, np.memmap)


def dispatch(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    outs = options.get("out", ())
    special = any(is_special_class(type(x)) for x in (*inputs, *outs))
    if ufunc is np.matmul and method == "__call__":
        if not special and options.keys() <= {"out"}:
            return product(inputs[0], inputs[1], *outs)
        inputs = widened(*inputs)
    elif not special and ufunc.signature is None:
        if method in ("__call__", "outer"):
            return (elementwise.call if method == "__call__" else elementwise.outer)(ufunc, *inputs, **options)
        if method == "at" and isinstance(inputs[0], View):
            return at.at(ufunc, *inputs)
        one_axis = isinstance(options.get("axis", 0), int | np.integer)
        if (
            isinstance(inputs[0], View)
            and inputs[0].ndim
            and (method == "reduce" or (method == "accumulate" and one_axis))
        ):
            reduction = reductions.reduce if method == "reduce" else reductions.accumulate
            return reduction(ufunc, inputs[0], **options | {"out": outs[0] if outs else None})
    return call_unpacked(getattr(ufunc, method), inputs, options)


def widened(a: Any, b: Any) -> tuple[Any, Any]:
    """The operands of a product that NumPy is to compute, such that integers are summed in 64 bits."""
    dtype = np.result_type(*(elementwise.probe(elementwise.as_operand(x)) for x in (a, b)))
    wide = {"i": np.int64, "u": np.uint64}.get(dtype.kind)
    first, second = (transfer.unpack(x, wide) if isinstance(x, View) else x for x in (a, b))
    return first, second


def product(a: Any, b: Any, out: Any = None) -> Any:
    result = np.asarray(matmul.matmul(a, b))
    if out is not None:  # NumPy's casting rule, on empty operands.
        first, second, into = (elementwise.probe(elementwise.as_operand(x)).reshape(0, 0) for x in (a, b, out))
        np.matmul(first, second, out=into)
    return folding.deliver(result, out)
