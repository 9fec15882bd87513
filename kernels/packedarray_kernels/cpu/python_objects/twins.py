"""The compiled twin of the dispatcher, which every call passes through to find its plan.

It does in about 100 ns what takes Python over 1 µs, and leaves whatever is unusual to the Python that it is given.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...core.builder import Value
from ...core.programs import ByScalar, Plan
from ...runtime.threads import HAS_GIL
from ..simd.records import IntegerField
from ..simd.vectors import Pointer, VectorBuilder
from .bound import ArrayField, Bound, ConstantField, ObjectField
from .objects import Object, new_instance, new_object, owned, python
from .operand_objects import ViewObject

Function: TypeAlias = Callable[..., Any]

_SCRAMBLE = 0x61C8864680B583EB  # Multiplying by an odd number near 2**64 / phi**2 mixes every bit into the high ones.


class Wrapping(Bound):
    """An argument of the class ``holder`` stands for the view in its slot ``_view``. ``wrapper`` is a subclass."""

    otherwise = ObjectField()
    holder_type = ObjectField()
    wrapper_type = ObjectField()
    view_name = ConstantField("_view")

    def held_view(self, given: Object, holder: type) -> Value:
        """A new reference to the view that an argument holds, or null if it has none."""
        b = self.b
        is_holder = b.variable(given.has_type(self.wrapper_type))
        with b.when(~is_holder.value & ~given.has_type(self.int_type)):
            is_holder.value = given.is_instance(self.holder_type)
        view = b.variable(0)
        with b.when(is_holder.value):
            view.value = given.attribute(holder, "_view", self.view_name)
        return view.value

    def pass_on(self, vector: Pointer, count: Value) -> None:
        new_object(self.b, "PyObject_Vectorcall", self.otherwise, vector, count, 0).return_it()


class _Dispatcher(Wrapping):
    plan = ObjectField()
    recent = ArrayField()
    recent_count = IntegerField()
    finish = ObjectField()
    variable = ObjectField()
    default = ObjectField()
    under = ObjectField()
    by_scalar_type = ConstantField(ByScalar)
    text_type = ConstantField(np.dtypes.StringDType)


def dispatcher(
    otherwise: Callable[..., Any],
    plan: Callable[..., Plan],
    finish: Callable[[Any], Any] | None,
    holder: type,
    wrapper: type,
    variable: ContextVar[Any],
    under: Callable[..., Plan],
    recent: NDArray[Any] | None = None,
) -> Callable[..., Any]:
    """The twin of `dispatch.in_python`. A call with an array of `StringDType` is left to ``otherwise``.

    A resulting view is put in a new ``wrapper``. While the context ``variable`` is not the very object that is its
    default, each key starts with ``under`` and the variable's value.

    ``recent`` is an array of objects, whose length is a power of two. It remembers what ``plan`` gave for the very
    objects of a key, which spares hashing and comparing them. Each entry is a tuple: empty, or a key and then its plan.
    """
    # Without the GIL, another thread could free an entry while it is read.
    remembering = {"recent": recent, "recent_count": len(recent)} if recent is not None and HAS_GIL else {}
    context = {"variable": variable, "default": Context().run(variable.get), "under": under}
    types = {"holder_type": holder, "wrapper_type": wrapper}
    functions = {"otherwise": otherwise, "plan": plan} | ({"finish": finish} if finish else {})
    return _Dispatcher.function(_dispatch, (holder,), **functions, **remembering, **types, **context)


def _look_up(settings: _Dispatcher, key: Pointer, length: Value) -> Object:
    """``plan(*key)``, from among the recent ones if it is there."""
    b = settings.b
    mixed = b.variable(0)
    # A tuple in a key is often new on each call, and its address would spread one sort of call over every place.
    with b.loop(0, length) as k, b.when(~Object.at_address(key[k]).has_type(settings.tuple_type)):
        mixed.value = (mixed.value + key[k]) * _SCRAMBLE
    place = mixed.value >> 48 & settings.recent_count - 1
    remembers = settings.recent_count.ne(0)
    found = b.variable(0)
    with b.when(remembers):
        entry = Object.at_address(settings.recent[place])
        with b.when(entry.length.eq(length + 1)):
            found.value = entry[length].address
            with b.loop(0, length) as k:
                found.value = entry[k].address.eq(key[k]).select(found.value, 0)
    with b.when(found.value.eq(0)):
        made = new_object(b, "PyObject_Vectorcall", settings.plan, key, length, 0)
        found.value = made.address
        with b.when(remembers):
            entry = new_object(b, "PyTuple_New", length + 1)
            with b.loop(0, length) as k:
                entry.items[k] = Object.at_address(key[k]).kept()
            entry.items[length] = made.kept()
            owned(b, settings.recent[place])  # The array's reference to the old entry.
            settings.recent[place] = entry.kept()
    return owned(b, Object.at_address(found.value).kept())  # The entry may be replaced while the plan runs.


def _find_plan(settings: _Dispatcher, request: Object, operands: Object) -> Object:
    b = settings.b
    prefix = b.scratch((request.length + operands.length + 2) * 8)  # Two slots for ``under`` and the variable's value.
    key = prefix + 16
    with b.loop(0, request.length) as k:
        key[k] = request[k].address
    with b.loop(0, operands.length) as k:
        operand = operands[k]
        kind = b.variable(operand.type.address)
        with b.when(operand.has_type(settings.view_type)):
            kind.value = ViewObject(operand).form.address
        with b.when(operand.has_type(settings.array_type)):
            kind.value = operand.dtype.address
        key[request.length + k] = kind.value
    prefix[0] = settings.under.address
    python(b, "PyContextVar_Get", settings.variable, 0, prefix + 8)
    extra = (~owned(b, prefix[1]).same_as(settings.default)).resize(64) * 2
    key_length = extra + request.length + operands.length
    found = _look_up(settings, key + (0 - extra * 8), key_length)
    chosen = b.variable(found.address)
    with b.when(found.has_type(settings.by_scalar_type)):
        scalar = operands[found.slot(ByScalar, "slot").integer()]
        chosen.value = found.slot(ByScalar, "choose").call(scalar).address
    return Object.at_address(chosen.value)


def _dispatch(b: VectorBuilder, bound: Pointer, vector: Pointer, length: Value, holder: type) -> Value:
    """The vector holds the request, and then the arguments."""
    settings = _Dispatcher.of(bound)
    arguments, count = vector + 8, length - 1
    operands = new_object(b, "PyTuple_New", count)
    wraps = b.variable(b.constant(0, 1))
    with b.loop(0, count) as k:
        given = Object.at_address(arguments[k])
        with b.when(given.has_type(settings.array_type)), b.when(given.dtype.has_type(settings.text_type)):
            settings.pass_on(vector, length)
        operands.items[k] = settings.held_view(given, holder)
        wraps.value |= ~operands[k].is_null
        with b.when(operands[k].is_null):
            operands.items[k] = given.kept()
    result = _find_plan(settings, Object.at_address(vector[0]), operands).call(operands)
    same = b.variable(0)
    with b.loop(0, count) as k:
        same.value = operands[k].same_as(result).select(arguments[k], same.value)
    with b.when(same.value.ne(0)):
        Object.at_address(same.value).return_it()
    ndim = b.variable(1)
    with b.when(result.has_type(settings.view_type)):
        ndim.value = ViewObject(result).ndim
    with b.when(result.has_type(settings.array_type)):
        ndim.value = result.ndim
    with b.when(ndim.value.eq(0) & ~settings.finish.is_null):
        settings.finish.call(result).return_it()
    with b.when(~wraps.value | ~result.has_type(settings.view_type)):
        result.return_it()
    return new_instance(settings.wrapper_type, holder, _view=result).kept()
