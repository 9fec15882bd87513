"""The operators and the ndarray methods of PackedArray. Each is a NumPy call, which dispatches back to us."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from packedarray_kernels.core.view import View

from ._ops import counting, matmul, repeats
from ._ops.values import Holder, require_writeable


def _defers(other: Any) -> bool:
    return getattr(other, "__array_ufunc__", True) is None


def _forward(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, Holder):
            result = repeats.binary(ufunc, self._view, other._view)
        elif type(other) is int:
            result = repeats.binary(ufunc, self._view, other)
        else:
            return NotImplemented if _defers(other) else ufunc(self, other)
        return self._wrap(result) if type(result) is View else result

    return method


def _equality(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    compare = _forward(ufunc)

    def method(self: Any, other: Any) -> Any:
        # As in NumPy, text is simply unequal to every number.
        if isinstance(other, str | bytes) or (isinstance(other, np.ndarray) and other.dtype.kind in "SUT"):
            shape = np.broadcast_shapes(self.shape, np.shape(other))
            return np.full_like(self, ufunc is np.not_equal, "bool1", shape=shape)
        return compare(self, other)

    return method


def _generic(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda self, other: NotImplemented if _defers(other) else ufunc(self, other)


def _product(self: Any, other: Any) -> Any:
    return matmul.matmul(self._view, other) if type(other) is np.ndarray else _generic(np.matmul)(self, other)


def _reflected(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda self, other: ufunc(other, self)


def _in_place(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda self, other: ufunc(self, other, out=(self,))


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Any], ...]:
    return _forward(ufunc), _reflected(ufunc), _in_place(ufunc)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__, method.__doc__ = function.__name__, f"As `numpy.{function.__name__}`."
    return method


class Methods(Holder):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.true_divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __matmul__, __rmatmul__, __imatmul__ = _product, _reflected(np.matmul), _in_place(np.matmul)
    __divmod__, __rdivmod__ = _generic(np.divmod), _reflected(np.divmod)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __lt__, __le__ = _forward(np.less), _forward(np.less_equal)
    __gt__, __ge__ = _forward(np.greater), _forward(np.greater_equal)
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    argpartition = _method(np.argpartition)
    argsort = _method(np.argsort)
    conj = conjugate = _method(np.conjugate)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    nonzero = _method(np.nonzero)
    prod = _method(np.prod)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    round = _method(np.round)
    searchsorted = _method(np.searchsorted)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    take = _method(np.take)
    trace = _method(np.trace)
    var = _method(np.var)

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
        """As `numpy.clip`."""
        return np.clip(self, min, max, out, **options)

    def put(self: Any, indices: Any, values: Any, mode: Any = "raise") -> None:
        """As `numpy.put`."""
        np.put(self, indices, values, mode)

    def sort(self, axis: int = -1, kind: Any = None, order: None = None, *, stable: bool | None = None) -> None:
        """Sort in place."""
        np.empty(0).sort(kind=kind, order=order, stable=stable)
        require_writeable(self._view)
        counting.sort(self._view, np.lib.array_utils.normalize_axis_index(axis, self._view.ndim), self._view)
