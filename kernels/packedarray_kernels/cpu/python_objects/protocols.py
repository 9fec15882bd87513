"""Compiled twins of NumPy's two protocols. Each hands a plain call to the dispatcher, and any other to its Python."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

from ...core.builder import Value
from ..simd.vectors import Pointer, VectorBuilder
from .bound import Bound, ConstantField, ObjectField, as_method
from .objects import Object, new_object, python

Function: TypeAlias = Callable[..., Any]


class _Protocol(Bound):
    """``requests`` is a dict that never changes, from NumPy's functions or ufuncs to their requests.

    The dispatcher is ``dispatch[name]``, in the dict of its module.
    """

    otherwise = ObjectField()
    requests = ObjectField()
    dispatch = ObjectField()
    name = ObjectField()
    finish = ObjectField()
    unfinished = ObjectField()
    dict_type = ConstantField(dict)
    call_name = ConstantField("__call__")
    only_out = ConstantField(("out",))
    not_implemented = ConstantField(NotImplemented)

    def dispatched(self, function: Object, *parts: tuple[Pointer, Value]) -> Object:
        """Run a function's request on the objects of some parts, each an address and a count. Null if it has none."""
        b = self.b
        request = python(b, "PyDict_GetItem", self.requests, function)
        result = b.variable(0)
        with b.when(request.ne(0)):
            vector = b.scratch(sum((count for _, count in parts), request.like(1)) * 8)
            vector[0] = request
            length = request.like(1)
            for items, count in parts:
                with b.loop(0, count) as k:
                    vector[length + k] = items[k]
                length += count
            dispatcher = new_object(b, "PyObject_GetItem", self.dispatch, self.name)
            result.value = new_object(b, "PyObject_Vectorcall", dispatcher, vector, length, 0).address
        return Object.at_address(result.value)


def array_function(
    otherwise: Function, requests: dict[Any, Any], dispatch: ModuleType, unfinished: frozenset[type], finish: Function
) -> Any:
    """A result of one of the ``unfinished`` types goes through ``finish(result, function, args, kwargs, args)``."""
    common = {"otherwise": otherwise, "requests": requests, "dispatch": vars(dispatch)}
    return as_method(
        _Protocol.function(_array_function, (), **common, name="call", unfinished=unfinished, finish=finish)
    )


def array_ufunc(otherwise: Function, requests: dict[Any, Any], dispatch: ModuleType) -> Any:
    """A call whose result is NotImplemented goes to ``otherwise`` too."""
    common = {"otherwise": otherwise, "requests": requests, "dispatch": vars(dispatch)}
    return as_method(_Protocol.function(_array_ufunc, (), **common, name="compute"))


def _array_function(b: VectorBuilder, bound: Pointer, vector: Pointer, count: Value, names: Value) -> Value:
    settings = _Protocol.of(bound)
    with b.when(count.eq(5) & names.eq(0)):
        function, types, args, kwargs = (Object.at_address(vector[k]) for k in range(1, 5))
        as_numpy_gives = types.has_type(settings.tuple_type) & args.has_type(settings.tuple_type)
        overriding = b.variable(0)  # How many of the types are not exactly ndarray. A plain call has only ours.
        with b.when(as_numpy_gives), b.loop(0, types.length) as k:
            overriding.value += (~types[k].same_as(settings.array_type)).resize(64)
        with b.when(overriding.value.eq(1) & kwargs.has_type(settings.dict_type)), b.when(~kwargs.truth()):
            result = settings.dispatched(function, (args.items, args.length))
            with b.when(~result.is_null):
                with b.when(python(b, "PySet_Contains", settings.unfinished, result.type).resize(32).eq(0)):
                    result.return_it()
                settings.finish.call(result, function, args, kwargs, args).return_it()
    return new_object(b, "PyObject_Vectorcall", settings.otherwise, vector, count, names).kept()


def _array_ufunc(b: VectorBuilder, bound: Pointer, vector: Pointer, count: Value, names: Value) -> Value:
    """The vector holds the array, the ufunc, the method's name, the inputs, and then the values of any keywords."""
    settings = _Protocol.of(bound)
    outs = b.variable(0)  # The address of their items.
    out_count = b.variable(0)
    with b.when(names.ne(0)), b.when(Object.at_address(names).equals(settings.only_out)):
        given = Object.at_address(vector[count])
        with b.when(given.has_type(settings.tuple_type)):
            outs.value, out_count.value = given.items.address, given.length
    is_plain = (count > 3) & (names.eq(0) | out_count.value.eq(1))
    with b.when(is_plain), b.when(Object.at_address(vector[2]).equals(settings.call_name)):
        parts = (vector + 3 * 8, count - 3), (b.pointer(outs.value), out_count.value)
        result = settings.dispatched(Object.at_address(vector[1]), *parts)
        with b.when(~result.is_null & ~result.same_as(settings.not_implemented)):
            result.return_it()
    return new_object(b, "PyObject_Vectorcall", settings.otherwise, vector, count, names).kept()
