"""Compiled twins of the Python functions that make views. Each leaves whatever is unusual to its Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...core.builder import Value
from ...core.device import View
from ...core.shapes import MAX_AXES
from ...emit.llvm import swap_bytes
from ..runtime.jit import Emitter
from ..simd.records import IntegerField
from ..simd.vectors import Pointer, VectorBuilder
from .bound import ConstantField, ObjectField
from .objects import Object, new_instance, new_integer, new_object, new_tuple, owned, python
from .operand_objects import KeyObject, ViewObject
from .twins import Function, Wrapping


class _Viewer(Wrapping):
    """A twin that makes views. It takes ``(view or holder, key)`` as two arguments, or in one tuple as a plan does.

    With ``scalar_makers``, an index of one element gives ``scalar_makers[form](its bits)`` instead of a view. If that
    function is None, the call is declined.
    """

    scalar_makers = ObjectField()
    swaps = IntegerField()
    layout = ObjectField()
    how = ObjectField()
    slice_type = ConstantField(slice)
    none = ConstantField(None)
    ellipsis = ConstantField(...)

    @classmethod
    def make(cls, emit: Emitter, otherwise: Function | None, holder: type, wrapper: type, **own: object) -> Function:
        return cls.function(emit, (holder,), otherwise=otherwise, holder_type=holder, wrapper_type=wrapper, **own)


def slicer(otherwise: Function, holder: type, wrapper: type, scalar_makers: Mapping[Any, Any] | None) -> Function:
    """Gives the view under integers, slices, ``None`` and ``...``."""
    return _Viewer.make(_slice, otherwise, holder, wrapper, scalar_makers=scalar_makers)


def reshaper(otherwise: Function, holder: type, wrapper: type) -> Function:
    """Gives a dense view that is not empty another shape, which may have a -1."""
    return _Viewer.make(_reshape, otherwise, holder, wrapper)


def transposer(otherwise: Function, holder: type, wrapper: type, swaps: bool) -> Function:
    """Puts the axes in the key's order, or reverses them if it is empty. With ``swaps`` it swaps two."""
    return _Viewer.make(_transpose, otherwise, holder, wrapper, swaps=swaps)


def rearranger(
    otherwise: Function | None, holder: type, wrapper: type, layout: Callable[..., View], how: object
) -> Function:
    """Gives ``layout(form, shape, strides, how, *settings)``, placed in the view's storage. Settings replace the key.

    If there is an ``otherwise``, it gets any call with a setting that is not an int or None.
    """
    return _Viewer.make(_rearrange, otherwise, holder, wrapper, layout=layout, how=how)


class _NewView:
    """What the twins of views share: reading the view and the ``rest`` of the operands, and building a new view."""

    def __init__(self, b: VectorBuilder, bound: Pointer, vector: Pointer, count: Value, holder: type) -> None:
        self.b, self._holder = b, holder
        self.settings = settings = _Viewer.of(bound)
        self.shape, self.strides = b.scratch(8 * MAX_AXES), b.scratch(8 * MAX_AXES)
        self.ndim = b.variable(0)
        self._declining = b.ir.append_basic_block("declining")
        with b.ir.goto_block(self._declining):
            settings.pass_on(vector, count)
        operands, operand_count = b.variable(vector.address), b.variable(count)
        with b.when(count.eq(1)):
            together = Object.at_address(vector[0])
            operands.value, operand_count.value = together.items.address, together.length
        self.rest, self.rest_count = b.pointer(operands.value + 8), operand_count.value - 1
        given = Object.at_address(self.rest[-1])
        view = b.variable(given.address)
        self._wraps = ~given.has_type(settings.view_type)
        with b.when(self._wraps):
            view.value = settings.held_view(given, holder)
            self.decline_if(view.value.eq(0))
            owned(b, view.value)
        self.old = ViewObject(Object.at_address(view.value))

    def decline_if(self, condition: Value) -> None:
        with self.b.when(condition):
            self.b.ir.branch(self._declining)

    def integer(self, item: Object) -> Value:
        value, overflowed = item.bounded_integer()
        self.decline_if(overflowed)
        return value

    def add_axis(self, length: Value | int, stride: Value | int) -> None:
        self.decline_if(self.ndim.value.eq(MAX_AXES))
        self.shape[self.ndim.value], self.strides[self.ndim.value] = length, stride
        self.ndim.value += 1

    def finish(self, offset: Object | None = None) -> Value:
        last = self.ndim.value - 1
        shape, strides = (new_tuple(last + 1, lambda k, at=at: at[last - k]) for at in (self.shape, self.strides))  # type: ignore[misc]
        return self.give(self.old.with_layout(shape, strides, offset))

    def give(self, view: Object) -> Value:
        with self.b.when(~self._wraps):
            view.return_it()
        return new_instance(self.settings.wrapper_type, self._holder, _view=view).kept()


def _rearrange(b: VectorBuilder, bound: Pointer, vector: Pointer, given_count: Value, holder: type) -> Value:
    new = _NewView(b, bound, vector, given_count, holder)
    settings = new.settings
    first = *new.old.layout, settings.how
    count = new.rest_count + len(first)
    arguments = b.scratch(count * 8)
    for place, argument in enumerate(first):
        arguments[place] = argument.address
    with b.loop(0, new.rest_count) as k:
        setting = Object.at_address(new.rest[k])
        is_plain = setting.has_type(settings.int_type) | setting.same_as(settings.none)
        new.decline_if(~is_plain & ~settings.otherwise.same_as(settings.none))
        arguments[k + len(first)] = setting.address
    made = new_object(b, "PyObject_Vectorcall", settings.layout, arguments, count, 0)
    return new.give(new.old.holding(ViewObject(made)))


def _slice_range(item: Object, length: Value) -> tuple[Value, Value, Value]:
    """A slice's start and step on an axis of this length, and how many elements it takes."""
    b = item.b
    numbers = b.scratch(3 * 8)
    start, stop, step = numbers, numbers + 8, numbers + 16
    b.return_if(python(b, "PySlice_Unpack", item, start, stop, step).resize(32) < 0, length.like(0))
    count = python(b, "PySlice_AdjustIndices", length, start, stop, step.load(64))
    return start.load(64), step.load(64), count


def _slice(b: VectorBuilder, bound: Pointer, vector: Pointer, given_count: Value, holder: type) -> Value:
    new = _NewView(b, bound, vector, given_count, holder)
    key = KeyObject(new.rest, new.settings.tuple_type)
    settings = new.settings
    old = new.old
    ndim = old.ndim
    taken, ellipses = b.variable(0), b.variable(0)
    with b.loop(0, key.count) as k:
        item = key[k]
        ellipses.value += item.same_as(settings.ellipsis).resize(64)
        with b.when(~item.same_as(settings.ellipsis) & ~item.same_as(settings.none)):
            with b.when(~item.has_type(settings.slice_type)):
                new.decline_if(~settings.is_integer(item))
            taken.value += 1
    new.decline_if((taken.value > ndim) | (ellipses.value > 1))
    axis = b.variable(0)
    offset = b.variable(old.offset)

    def keep_axes(stop: Value) -> None:
        with b.loop(axis.value, stop) as k:
            new.add_axis(old.length(k), old.stride(k))
        axis.value = stop

    with b.loop(0, key.count) as k:
        item = key[k]
        with b.when(item.same_as(settings.ellipsis)):
            keep_axes(axis.value + ndim - taken.value)
        with b.when(item.same_as(settings.none)):
            new.add_axis(1, 0)
        with b.when(~item.same_as(settings.ellipsis) & ~item.same_as(settings.none)):
            length, stride = old.length(axis.value), old.stride(axis.value)
            axis.value += 1
            with b.either(item.has_type(settings.slice_type)) as (sliced, picked):
                with sliced:
                    start, step, count = _slice_range(item, length)
                    offset.value += (count > 0).select(start * stride, 0)
                    new.add_axis(count, (count > 0).select(step * stride, stride))
                with picked:
                    index = new.integer(item)
                    index += index.ashr(63) & length
                    new.decline_if(~index.less(length, signed=False))
                    offset.value += index * stride
    keep_axes(ndim)
    with b.when(new.ndim.value.eq(0) & ellipses.value.eq(0) & ~settings.scalar_makers.same_as(settings.none)):
        as_scalar = new_object(b, "PyObject_GetItem", settings.scalar_makers, old.form)
        new.decline_if(as_scalar.same_as(settings.none))
        bits = old.bits
        data, is_big = old.storage
        position = offset.value
        first, last = (data.words().load(at >> 5).resize(64) for at in (position, position + bits - 1))
        pair, skipped = last << 32 | first, position & 31
        lowest = is_big.select(swap_bytes(pair) >> 64 - bits - skipped, pair >> skipped)
        field = lowest & (position.like(1) << bits) - 1
        as_scalar.call(new_integer(field)).return_it()
    return new.finish(new_integer(offset.value))


def _reshape(b: VectorBuilder, bound: Pointer, vector: Pointer, given_count: Value, holder: type) -> Value:
    new = _NewView(b, bound, vector, given_count, holder)
    key = KeyObject(new.rest, new.settings.tuple_type)
    old = new.old
    bits = old.bits
    size, given = b.variable(1), b.variable(1)  # The products of the old lengths, and of the new.
    unknown = b.variable(-1)  # The axis whose length is given as -1.
    with b.loop(0, old.ndim) as k:
        length, stride = old.length(old.ndim - 1 - k), old.stride(old.ndim - 1 - k)
        new.decline_if(length.eq(0) | length.ne(1) & stride.ne(size.value * bits))
        size.value *= length
    with b.loop(0, key.count) as k:
        new.decline_if(~new.settings.is_integer(key[k]))
        length = new.integer(key[k])
        first_unknown = length.eq(-1) & (unknown.value < 0)
        unknown.value = first_unknown.select(k, unknown.value)
        length = first_unknown.select(length.like(1), length)
        new.decline_if((length < 1) | (length > size.value // given.value))
        new.add_axis(length, 0)
        given.value *= length
    with b.when(unknown.value >= 0):
        new.shape[unknown.value] = size.value // given.value
        given.value *= new.shape[unknown.value]
    new.decline_if(given.value.ne(size.value))
    dense_stride = b.variable(bits)
    with b.loop(0, new.ndim.value) as k:
        new.strides[new.ndim.value - 1 - k] = dense_stride.value
        dense_stride.value *= new.shape[new.ndim.value - 1 - k]
    return new.finish()


def _transpose(b: VectorBuilder, bound: Pointer, vector: Pointer, given_count: Value, holder: type) -> Value:
    new = _NewView(b, bound, vector, given_count, holder)
    key = KeyObject(new.rest, new.settings.tuple_type)
    old = new.old
    ndim, count = old.ndim, key.count
    swaps = new.settings.swaps.ne(0)
    new.decline_if(swaps.select(count.ne(2), count.ne(0) & count.ne(ndim)))
    axes = b.scratch(8 * MAX_AXES)
    seen = b.variable(0)  # A bit for each axis.
    with b.loop(0, count) as k:
        new.decline_if(~new.settings.is_integer(key[k]))
        axis = new.integer(key[k])
        axis += axis.ashr(63) & ndim
        new.decline_if(~axis.less(ndim, signed=False))
        new.decline_if((seen.value >> axis & 1).ne(0))
        seen.value |= axis.like(1) << axis
        axes[k] = axis
    with b.loop(0, ndim) as k:
        source = b.variable(ndim - 1 - k)
        with b.when(swaps):
            source.value = k.eq(axes[0]).select(axes[1], k.eq(axes[1]).select(axes[0], k))
        with b.when(~swaps & count.ne(0)):
            source.value = axes[k]
        new.add_axis(old.length(source.value), old.stride(source.value))
    return new.finish()
