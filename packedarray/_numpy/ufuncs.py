"""``__array_ufunc__``: calls of ufuncs and of their methods."""

from __future__ import annotations

from typing import Any

import numpy as np

from packedarray_kernels.view import View

from .._ops import at, elementwise, folding, matmul, reductions
from .fallback import call_unpacked


def is_special_class(kind: type) -> bool:
    """Whether this is a class of array, such as a masked one, that adds a meaning to its values."""
    return issubclass(kind, np.ndarray) and kind not in (np.ndarray, np.memmap)


def dispatch(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    outs = options.get("out", ())
    if any(is_special_class(type(x)) for x in (*inputs, *outs)):
        return call_unpacked(getattr(ufunc, method), inputs, options)
    if ufunc is np.matmul and method == "__call__" and options.keys() <= {"out"}:
        return _matmul(inputs[0], inputs[1], *outs)
    if ufunc.signature is None and method in ("__call__", "outer"):
        return (elementwise.call if method == "__call__" else elementwise.outer)(ufunc, *inputs, **options)
    if isinstance(inputs[0], View):
        if method == "at":
            return at.at(ufunc, *inputs)
        if method in ("reduce", "accumulate") and inputs[0].ndim:
            reduction = reductions.reduce if method == "reduce" else reductions.accumulate
            return reduction(ufunc, inputs[0], **options | {"out": outs[0] if outs else None})
    return call_unpacked(getattr(ufunc, method), inputs, options)


def _matmul(a: Any, b: Any, out: Any = None) -> Any:
    product = np.asarray(matmul.matmul(a, b))
    if out is not None:  # NumPy's casting rule, on empty operands.
        first, second, result = (elementwise.probe(elementwise.as_operand(x)).reshape(0, 0) for x in (a, b, out))
        np.matmul(first, second, out=result)
    return folding.deliver(product, out)
