"""The operators, the conversions to scalars and the ndarray methods of PackedArray.

Each goes straight to its operation when its arguments are plain, and otherwise by NumPy's dispatch, which lets other
libraries' arrays have their say.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from packedarray_kernels.core.device import View
from packedarray_kernels.core.shapes import broadcast_shapes
from packedarray_kernels.runtime.importing import LateModule

from ._operations import diagonals, quick_views, repeating, sorting
from ._operations.elementwise.ufunc_calls import calling
from ._operations.reductions import by_ufunc, running_totals, searching, statistics
from ._planning import dispatch
from ._planning.operands import Holder, require_writeable, wrap

if TYPE_CHECKING:
    from ._operations.linalg import matrix_products
else:
    matrix_products = LateModule("._operations.linalg.matrix_products", __package__)

Operator: TypeAlias = Callable[[Any, Any], Any]

_SETTING_TYPES = frozenset({int, bool, float, str, tuple, type, type(None)})
_BY_NUMPY: dict[Callable[..., Any], Callable[..., Any]] = {}  # For each method, one that always takes NumPy's dispatch.


def _defers(other: object) -> bool:
    """Whether the other operand asks to do the operator itself. SciPy's sparse arrays ask by their priority."""
    if hasattr(other, "__array_ufunc__"):
        return other.__array_ufunc__ is None
    return bool(getattr(other, "__array_priority__", 0) > 0)


def _or_by_numpy(method: Callable[..., Any], by_numpy: Callable[..., Any]) -> Callable[..., Any]:
    """``method``, with ``by_numpy`` noted as what a user's subclass gets in its place."""
    _BY_NUMPY[method] = by_numpy
    return method


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    request = calling, ufunc
    return _or_by_numpy(lambda self: dispatch.compute(request, self), lambda self: ufunc(self))


def _forward(ufunc: np.ufunc) -> Operator:
    request = calling, ufunc

    def method(self: Any, other: Any) -> Any:
        return by_numpy(self, other) if (result := dispatch.compute(request, self, other)) is NotImplemented else result

    def by_numpy(self: Any, other: Any) -> Any:
        if _defers(other):
            return NotImplemented
        # As in NumPy, text is simply unequal to every number.
        is_text = isinstance(other, str | bytes | np.ndarray) and np.asarray(other).dtype.kind in "SUT"
        if is_text and ufunc in (np.equal, np.not_equal):
            shape = broadcast_shapes(self.shape, np.shape(other))
            return np.full_like(self, ufunc is np.not_equal, "bool1", shape=shape)
        return ufunc(self, other)

    return _or_by_numpy(method, by_numpy)


def _reflected(ufunc: np.ufunc) -> Operator:
    request = calling, ufunc

    def method(self: Any, other: Any) -> Any:
        return ufunc(other, self) if (result := dispatch.compute(request, other, self)) is NotImplemented else result

    return _or_by_numpy(method, lambda self, other: ufunc(other, self))


def _in_place(ufunc: np.ufunc) -> Operator:
    request = calling, ufunc

    def method(self: Any, other: Any) -> Any:
        return self if dispatch.call(request, self, other, self) is self else ufunc(self, other, out=(self,))

    return _or_by_numpy(method, lambda self, other: ufunc(self, other, out=(self,)))


def _operators(ufunc: np.ufunc) -> tuple[Operator, Operator, Operator]:
    return _forward(ufunc), _reflected(ufunc), _in_place(ufunc)


def _method(function: Callable[..., Any], operation: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The method for a NumPy function. ``operation`` takes a view, and then the function's other arguments."""
    of_all = (by_ufunc.OF_ALL | searching.OF_ALL).get(function)
    along_axis = partial(by_ufunc.along_axis, of_all or ())

    def method(self: Methods, *args: Any, **kwargs: Any) -> Any:
        if of_all and not (args or kwargs):
            return dispatch.call(of_all, self)
        if of_all and len(args) + len(kwargs) == 1 and type(axis := args[0] if args else kwargs.get("axis")) is int:
            return dispatch.call((along_axis, len(self._view.shape), axis), self)
        has_arrays = not _SETTING_TYPES.issuperset(map(type, (*args, *kwargs.values()) if kwargs else args))
        if has_arrays or operation is None:
            return function(self, *args, **kwargs)
        result = operation(self._view, *args, **kwargs)
        return wrap(result) if type(result) is View else result

    method.__name__ = function.__name__
    method.__doc__ = f"As `numpy.{function.__name__}`."
    return _or_by_numpy(method, lambda self, *args, **kwargs: function(self, *args, **kwargs))


class Methods(Holder):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __init_subclass__(cls, **options: Any) -> None:
        """A user's subclass may override NumPy's protocols, so its methods always go through NumPy's dispatch."""
        super().__init_subclass__(**options)
        for name, method in vars(Methods).items() if Methods not in cls.__bases__ else ():
            if callable(method) and method in _BY_NUMPY and getattr(cls, name) is method:
                setattr(cls, name, _BY_NUMPY[method])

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
    __eq__, __ne__ = _forward(np.equal), _forward(np.not_equal)
    __lt__, __le__ = _forward(np.less), _forward(np.less_equal)
    __gt__, __ge__ = _forward(np.greater), _forward(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __bool__(self: Any) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth value of an array of {self.size} elements is ambiguous. Use a.any() or a.all(), "
                "or in a test np.testing.assert_array_equal"
            )
        return bool(self.item())

    def _only_value(self: Any) -> Any:
        if self.ndim:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return self.item()

    def __int__(self: Any) -> int:
        return int(self._only_value())

    def __float__(self: Any) -> float:
        return float(self._only_value())

    def __index__(self: Any) -> int:
        if self._view.shape or self._view.element.boolean:
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self.item())

    def __divmod__(self: Any, other: Any) -> Any:
        return NotImplemented if _defers(other) else np.divmod(self, other)

    def __rdivmod__(self: Any, other: Any) -> Any:
        return np.divmod(other, self)

    def __matmul__(self: Any, other: Any) -> Any:
        if type(other) is np.ndarray:
            return matrix_products.matmul(self._view, other)
        return NotImplemented if _defers(other) else np.matmul(self, other)

    def __rmatmul__(self: Any, other: Any) -> Any:
        return np.matmul(other, self)

    def __imatmul__(self: Any, other: Any) -> Any:
        return np.matmul(self, other, out=(self,))

    all = _method(np.all, by_ufunc.all_of)
    any = _method(np.any, by_ufunc.any_of)
    argmax = _method(np.argmax, partial(searching.arg_extreme, "argmax"))
    argmin = _method(np.argmin, partial(searching.arg_extreme, "argmin"))
    argpartition = _method(np.argpartition)
    argsort = _method(np.argsort)
    cumprod = _method(np.cumprod, partial(running_totals.accumulate, np.multiply))
    cumsum = _method(np.cumsum, partial(running_totals.accumulate, np.add))
    dot = _method(np.dot)
    max = _method(np.max, partial(by_ufunc.extreme, np.maximum))
    mean = _method(np.mean, statistics.mean)
    min = _method(np.min, partial(by_ufunc.extreme, np.minimum))
    nonzero = _method(np.nonzero, searching.nonzero)
    prod = _method(np.prod, partial(by_ufunc.reduce, np.multiply))
    repeat = _method(np.repeat, repeating.repeat)
    round = _method(np.round)
    searchsorted = _method(np.searchsorted)
    std = _method(np.std, partial(statistics.spread, "std"))
    sum = _method(np.sum, partial(by_ufunc.reduce, np.add))
    take = _method(np.take)
    trace = _method(np.trace, diagonals.trace)
    var = _method(np.var, partial(statistics.spread, "var"))

    def ravel(self: Any, order: Any = "C") -> Any:
        """As `numpy.ravel`."""
        return quick_views.ravel(self, -1) if order == "C" else np.ravel(self, order)

    def swapaxes(self: Any, axis1: Any, axis2: Any) -> Any:
        """As `numpy.swapaxes`."""
        return quick_views.swap(self, (axis1, axis2))

    def squeeze(self: Any, axis: Any = None) -> Any:
        """As `numpy.squeeze`."""
        return self if axis is None and 1 not in self._view.shape else quick_views.squeeze(self, axis)

    def diagonal(self: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
        """As `numpy.diagonal`."""
        return quick_views.diagonal(self, offset, axis1, axis2)

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
        """As `numpy.clip`."""
        return np.clip(self, min, max, out, **options)

    def compress(self: Any, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """As `numpy.compress`, but the result stays packed."""
        if np.ndim(condition) != 1:
            raise ValueError("condition must be a 1-d array")
        return self.take(np.flatnonzero(condition), axis, out)

    def conjugate(self: Any, out: Any = None, /) -> Any:
        """As `numpy.ndarray.conjugate`, which gives a real array as it is. The ufunc would make integers of bools."""
        return self if out is None else np.conjugate(self, out)

    conj = conjugate

    def choose(self: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
        """As `numpy.choose`. To pick from a table of numbers, `packedarray.lookup` is quicker."""
        return np.choose(self, choices, out, mode)

    def partition(self: Any, kth: Any, axis: int = -1, kind: Any = "introselect", order: None = None) -> None:
        """As `numpy.ndarray.partition`. It sorts, which partitions at every place and is quicker on few bits."""
        length = self.shape[np.lib.array_utils.normalize_axis_index(axis, self.ndim)]
        places = np.asarray(kth)
        np.zeros(1).partition(np.zeros_like(places), kind=kind, order=order)  # NumPy checks the types.
        if self.size and (outside := places[(places < -length) | (places >= length)]).size:
            raise ValueError(f"kth(={outside[0]}) out of bounds ({length})")
        self.sort(axis)

    def put(self: Any, indices: Any, values: Any, mode: Any = "raise") -> None:
        """As `numpy.put`."""
        np.put(self, indices, values, mode)

    def sort(self, axis: int = -1, kind: Any = None, order: None = None, *, stable: bool | None = None) -> None:
        """Sort in place."""
        np.empty(0).sort(kind=kind, order=order, stable=stable)
        require_writeable(self._view)
        sorting.sort(self._view, np.lib.array_utils.normalize_axis_index(axis, self._view.ndim), self._view)
