"""The way into every plan: unwrap the arguments, look their kinds up, run the plan, and wrap its result.

The Python functions here need no compiler, so views and single elements work without loading one. Once something else
has loaded it, `call` and `compute` are replaced by their compiled twins. So always write ``dispatch.call``, and never
import those two by name.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from packedarray_kernels import cpu
from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.programs import Plan
from packedarray_kernels.core.shapes import WORD_BITS
from packedarray_kernels.runtime.importing import LateModule

from .._dtypes import numpy_dtype
from .._layout import layout_after
from .cache import RECENT, forget_plans, kind_of, plan
from .errstate import ARITHMETIC, DEFAULT_ARITHMETIC, Arithmetic
from .operands import Array, Holder, unwrap, wrap

if TYPE_CHECKING:
    from packedarray_kernels.cpu.python_objects import join_twin, twins, view_twins
    from packedarray_kernels.cpu.python_objects import protocols as protocols
else:
    join_twin = LateModule("packedarray_kernels.cpu.python_objects.join_twin")
    view_twins = LateModule("packedarray_kernels.cpu.python_objects.view_twins")
    protocols = LateModule("packedarray_kernels.cpu.python_objects.protocols")
    twins = LateModule("packedarray_kernels.cpu.python_objects.twins")

# A planner, and its arguments before the operands' kinds.
Request: TypeAlias = tuple[Callable[..., Plan], *tuple[Hashable, ...]]
_Planner = TypeVar("_Planner", bound=Callable[..., Plan])

# This many calls through Python take about as long as loading the compiler does, so after them it is loaded anyway.
_CALLS_BEFORE_COMPILING = 50_000
_MOST_TABULATED_BITS = 16  # Taking a scalar from an array is quicker than calling its type.
_MOST_LISTED_BITS = 8  # Up to here every scalar is made in advance, as looking one up is quicker than making it.

_calls = itertools.count()
_compiled = False
_arithmetic_planners: set[Callable[..., Plan]] = set()


def arithmetic(planner: _Planner) -> _Planner:
    """Mark a planner that is to be given `errstate`'s overflow mode, as the keyword ``arithmetic``."""
    _arithmetic_planners.add(planner)
    return planner


def _under(choice: Arithmetic, planner: Callable[..., Plan], *key: Hashable) -> Plan:
    """The planner for calls under an overflow mode other than the default.

    Such a call's key is ``(_under, mode, *its usual key)``. Under the default, the mode is left out of the key.
    """
    return planner(*key, arithmetic=choice) if planner in _arithmetic_planners else plan(planner, *key)


def in_python(finish: Callable[[Array], object] | None, request: Request, *arguments: object) -> Any:
    """`call` and `compute`, before their twins take over. ``finish`` converts a new result that has no axes.

    A result that is one of the operands is given back as the argument that it came from. A new view becomes a
    PackedArray if any argument was one.
    """
    operands = tuple(map(unwrap, arguments))
    if (choice := ARITHMETIC.get()) != DEFAULT_ARITHMETIC:
        request = (_under, choice, *request)
    result = plan(*request, *map(kind_of, operands))(operands)
    for argument, operand in zip(arguments[::-1], operands[::-1], strict=True):
        if operand is result:
            return argument
    if finish and type(result) in (View, np.ndarray) and not result.shape:
        return finish(result)
    return wrap(result) if any(isinstance(argument, Holder) for argument in arguments) else result


def uses_twins() -> bool:
    """Count a call that has no twin yet, and install the dispatcher's if it is time to."""
    global call, compute, _compiled
    if _compiled or (not cpu.is_compiler_loaded() and next(_calls) < _CALLS_BEFORE_COMPILING):
        return _compiled
    cpu.load_compiler()
    call, compute = (
        twins.dispatcher(partial(in_python, end), plan, end, *_classes(), ARITHMETIC, _under, RECENT)
        for end in (None, as_scalar)
    )
    _compiled = True
    forget_plans()
    return True


def _classes() -> tuple[type, type]:
    return Holder, Holder._public


def _before_compiling(finish: Callable[[Array], object] | None, request: Request, *arguments: object) -> Any:
    if not uses_twins():
        return in_python(finish, request, *arguments)
    return (compute if finish else call)(request, *arguments)


class _ScalarMakers(dict[Form, Any]):
    """`_from_bits` of each form, or None for one whose words only its device can read."""

    def __missing__(self, form: Form) -> Any:
        return self.setdefault(form, plan(_from_bits, form) if form.device.is_host else None)


def slicer(otherwise: Callable[..., Any], reading: bool = False) -> Callable[..., Any]:
    """The twin of ``otherwise`` for a view and a basic index. If ``reading``, one element is a scalar."""
    return view_twins.slicer(otherwise, *_classes(), _ScalarMakers() if reading else None) if _compiled else otherwise


def reshaper(otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """The twin of ``otherwise(view, shape)``."""
    return view_twins.reshaper(otherwise, *_classes())


def transposer(otherwise: Callable[..., Any], swaps: bool = False) -> Callable[..., Any]:
    """The twin of ``otherwise(view, axes)``, where the axes are a new order, or else two that it ``swaps``."""
    return view_twins.transposer(otherwise, *_classes(), swaps)


def rearranger(rearrange: Callable[..., View], otherwise: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The twin of ``rearrange(view, *settings)``, which may read only the view's form, shape and strides.

    It is a plan. It remembers layouts by their settings, so those must be `_layout.are_plain`, unless there is an
    ``otherwise`` to take the rest.
    """
    if not _compiled:
        return lambda operands: rearrange(*operands)
    return view_twins.rearranger(otherwise, *_classes(), layout_after, rearrange)


def joiner(otherwise: Callable[..., Any], place: Plan, form: Form) -> Callable[..., Any]:
    """The twin of ``otherwise(pieces, axis)``, for views of one form."""
    return join_twin.joiner(otherwise, place, form) if _compiled and form.device.is_host else otherwise


def _from_bits(form: Form) -> Callable[[int], np.generic]:
    """A function from the bits of one element to its value as a NumPy scalar."""
    element = form.element
    scalar_type = numpy_dtype(form.element).type

    def convert(field: Any) -> Any:
        return scalar_type((field ^ -element.min) + element.min)

    if element.bits > _MOST_TABULATED_BITS:
        return convert if element.signed else scalar_type
    table: Any = np.asarray(convert(np.arange(element.mask + 1)))
    return (list(table) if element.bits <= _MOST_LISTED_BITS else table).__getitem__


def as_scalar(array: Array) -> Any:
    """The element of an array with no axes."""
    if not isinstance(array, View):
        return array[()]
    words, position = array.device.read_words(array)
    covering = words[position // WORD_BITS : (position + array.element.bits - 1) // WORD_BITS + 1]
    if array.is_big:
        lowest = int.from_bytes(covering, "big") >> -(position + array.element.bits) % WORD_BITS
    else:
        lowest = int.from_bytes(covering, "little") >> position % WORD_BITS
    return plan(_from_bits, array.form)(lowest & array.element.mask)


# `call(request, *arguments)` runs a plan. `compute` does too, but as in NumPy a new result with no axes is a scalar.
call: Callable[..., Any] = partial(_before_compiling, None)
compute: Callable[..., Any] = partial(_before_compiling, as_scalar)
