"""The compiled twin of concatenation. In Python, making the result and each piece's place takes longer than copying."""

from __future__ import annotations

from ...core.builder import Value
from ...core.device import Form
from ...core.programs import Plan
from ...core.shapes import MAX_AXES, MAX_BITS
from ..simd.vectors import Pointer, VectorBuilder
from .bound import Bound, ObjectField
from .objects import Object, new_integer, new_object, new_tuple
from .operand_objects import ViewObject
from .twins import Function


class _Joiner(Bound):
    form = ObjectField()
    otherwise = ObjectField()
    place = ObjectField()


def joiner(otherwise: Function, place: Plan, form: Form) -> Function:
    """``(pieces, axis)`` joins a tuple of views that all have this form. ``place((piece, part))`` copies each.

    The axis is not negative. Any other call goes to ``otherwise``, as does one that would interleave single elements.
    """
    return _Joiner.function(_join, (), otherwise=otherwise, place=place, form=form)


def _join(b: VectorBuilder, bound: Pointer, vector: Pointer, count: Value) -> Value:
    settings = _Joiner.of(bound)
    pieces, given_axis = (Object.at_address(vector[k]) for k in (0, 1))
    declining = b.ir.append_basic_block("declining")
    with b.ir.goto_block(declining):
        settings.otherwise.call(pieces, given_axis).return_it()

    def decline_if(condition: Value) -> None:
        with b.when(condition):
            b.ir.branch(declining)

    decline_if(~pieces.has_type(settings.tuple_type) | ~given_axis.has_type(settings.int_type))
    first, axis = ViewObject(pieces[0]), given_axis.integer()
    ndim = first.ndim
    decline_if((axis >= ndim) | (ndim > MAX_AXES))
    decline_if(axis.ne(0) & axis.eq(ndim - 1) & first.length(axis).eq(1))
    total = b.variable(0)
    with b.loop(0, pieces.length) as number:
        piece = ViewObject(pieces[number])
        decline_if(piece.ndim.ne(ndim))
        with b.loop(0, ndim) as k:
            decline_if(k.ne(axis) & piece.length(k).ne(first.length(k)))
        total.value += piece.length(axis)
        decline_if(total.value >= MAX_BITS)
    lengths, strides = b.scratch(8 * MAX_AXES), b.scratch(8 * MAX_AXES)  # From the innermost.
    bit_count = b.variable(first.bits)
    with b.loop(0, ndim) as k:
        lengths[k] = axis.eq(ndim - 1 - k).select(total.value, first.length(ndim - 1 - k))
        strides[k] = bit_count.value
        decline_if(lengths[k].eq(0) | (bit_count.value.resize(128) * lengths[k].resize(128) >= MAX_BITS))
        bit_count.value *= lengths[k]
    layout = (new_tuple(ndim, at.__getitem__) for at in (lengths, strides))
    made = settings.new_packed(settings.form, bit_count.value, *layout)
    result = ViewObject(made)
    offset = b.variable(0)
    with b.loop(0, pieces.length) as number:
        piece = ViewObject(pieces[number])
        part = result.with_layout(piece.shape, result.strides, new_integer(offset.value))
        operands = new_object(b, "PyTuple_New", 2)
        operands.items[0], operands.items[1] = pieces[number].kept(), part.kept()
        settings.place.call(operands)
        offset.value += piece.length(axis) * strides[ndim - 1 - axis]
    return made.kept()
