"""Concatenating and stacking."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from packedarray_kernels.core import expression
from packedarray_kernels.core.device import Form, View
from packedarray_kernels.core.element import Element, Overflow
from packedarray_kernels.core.programs import Plan, Store, declined
from packedarray_kernels.core.shapes import WORD_BITS, Shape, dense_strides

from .. import _layout
from .._devices import allocate
from .._dtypes import ResultType, as_result_type, unpacked_type
from .._planning import blocks, dispatch, transfer
from .._planning.cache import Kind, common_device, kind_of, plan, required
from .._planning.errstate import ARITHMETIC, DEFAULT_ARITHMETIC, Arithmetic, overflow_under
from .._planning.operands import Array, as_typed, check_out, check_outs, probe_for
from .elementwise.conversion import check_casting
from .elementwise.result_types import common_type, grown_type

Joiner: TypeAlias = Callable[[Sequence[Array], int | None], Array]  # Takes the pieces and the axis.

_FEW_PIECES = 8  # Up to here, each number of pieces has a plan of its own.


def as_sequence(arrays: Any) -> list[Array]:
    """The arrays to join. One packed array stands for its rows."""
    if isinstance(arrays, View):
        return [_layout.basic_index(arrays, (k,)) for k in range(len(_layout.dummy(arrays)))]
    return list(map(as_typed, arrays))


def joined_type(forms: Collection[Form]) -> ResultType:
    """The type of a result that is made of packed arrays."""
    own_type = grown_type if ARITHMETIC.get() == "grow" else common_type
    return own_type(list(forms), np.result_type(*map(probe_for, forms)))


def _joining(
    kinds: frozenset[Kind], out: Kind, asked: ResultType | None, casting: Any, arithmetic: Arithmetic
) -> Joiner:
    device = common_device(*kinds, out)
    probes = list(map(probe_for, kinds))
    numpy_type = np.concatenate(probes, 0, probe_for(out), dtype=unpacked_type(asked), casting=casting).dtype
    for kind in kinds:
        if isinstance(asked, Element) and isinstance(kind, Form):
            check_casting(kind.element, asked, casting)
    own_type = grown_type if arithmetic == "grow" else common_type
    wanted = own_type(list(kinds), numpy_type) if asked is None else asked
    overflow = overflow_under(arithmetic)
    if isinstance(out, Form):
        return _joining_packed(out, kinds == {out}, overflow)
    if isinstance(wanted, Element) and not isinstance(out, np.dtype):
        return _joining_packed(device.form(wanted), kinds == {device.form(wanted)}, overflow)
    blocks.require_host("concatenation into an ordinary array", device)
    return lambda pieces, axis: _into_ordinary(pieces, axis, np.empty(_joined_shape(pieces, axis), numpy_type))


def _joined_shape(pieces: Sequence[Array], axis: int | None) -> Shape:
    if axis is None:
        return (sum([piece.size for piece in pieces]),)
    first = pieces[0].shape
    joined = [*first]
    total = 0
    for piece in pieces:
        shape = piece.shape
        if len(shape) == len(first):
            joined[axis] = shape[axis]
        if shape != first and [*shape] != joined:
            np.concatenate([np.empty(piece.shape, []) for piece in pieces], axis)  # Raises NumPy's error.
        total += shape[axis]
    joined[axis] = total
    return tuple(joined)


def _interleaving(form: Form, arrays: int, count: int) -> Plan:
    """A plan that puts ``count`` elements side by side, from each of the arrays in turn, as one wide element."""
    bits = form.element.bits
    fields = [expression.array(k % arrays, Element("u", bits)) for k in range(count)]
    placed = (expression.apply("left_shift", field, expression.constant(k * bits)) for k, field in enumerate(fields))
    value = functools.reduce(functools.partial(expression.apply, "bitwise_or"), placed)
    return required("stack", form.device, Store(expression.convert(value, Element("u", count * bits)), "packed"))


def interleave(views: tuple[Array, ...], form: Form, count: int, shape: Shape) -> View:
    """A new array of groups of ``count`` elements, taken from each view in turn. A group must fit a word."""
    interleaved = plan(_interleaving, form, len(views), count)(views)
    return View(interleaved.data, form, shape, dense_strides(shape, form.element.bits))


def _joining_packed(form: Form, all_alike: bool, overflow: Overflow) -> Joiner:
    bits = form.element.bits
    request = transfer.placing, overflow
    place = plan(*request, form, form) if all_alike else lambda operands: dispatch.call(request, *operands)

    def join(pieces: Sequence[Array], axis: int | None) -> View:
        shape = _joined_shape(pieces, axis)
        in_one_word = 1 < shape[-1] == len(pieces) <= WORD_BITS // bits and all_alike and axis == len(shape) - 1
        if in_one_word and all(piece.shape[-1] == 1 for piece in pieces):
            return interleave(tuple(pieces), form, len(pieces), shape)
        result = allocate(shape, form)
        offset = 0
        for piece in pieces:
            shape = piece.shape
            strides = dense_strides(shape, bits) if axis is None else result.strides
            place((piece, result.with_layout(shape, strides, offset)))
            offset += piece.size * bits if axis is None else shape[axis] * strides[axis]
        return result

    return dispatch.joiner(join, place, form) if all_alike else join


def join_alike(pieces: tuple[View, ...], axis: int) -> View:
    """Concatenate packed views of one form, along an axis that is not negative."""
    return cast(View, plan(_joining_packed, pieces[0].form, True, "raise")(pieces, axis))


@dispatch.arithmetic
def _joining_few(axis: int, *kinds: Kind, arithmetic: Arithmetic = DEFAULT_ARITHMETIC) -> Plan:
    """Plans a call whose operands are the pieces. It declines unless they are packed and have axes."""
    if not all(isinstance(kind, Form) for kind in kinds):
        return declined
    join = _joining(frozenset(kinds), type(None), None, "same_kind", arithmetic)
    if axis == 0:
        return lambda pieces: join(pieces, 0) if pieces[0].shape else None
    return lambda pieces: join(pieces, normalize_axis_index(axis, ndim)) if (ndim := len(pieces[0].shape)) else None


def concatenate(
    arrays: Sequence[object], axis: Any = 0, out: Any = None, *, dtype: object = None, casting: str = "same_kind"
) -> Any:
    is_plain = type(axis) is int and out is None and dtype is None and casting == "same_kind"
    are_few = type(arrays) in (list, tuple) and 0 < len(arrays) <= _FEW_PIECES
    if is_plain and are_few and (joined := dispatch.call((_joining_few, axis), *arrays)) is not None:
        return joined
    pieces = as_sequence(arrays)
    asked = dtype if dtype is None else as_result_type(dtype)
    if axis is not None:
        if not pieces[0].shape:
            raise ValueError("zero-dimensional arrays cannot be concatenated")
        axis = normalize_axis_index(axis, len(pieces[0].shape))
    if out is not None:
        check_outs(out)
        out = out if isinstance(out, View) else np.asarray(out)
    join = plan(_joining, frozenset(map(kind_of, pieces)), kind_of(out), asked, casting, ARITHMETIC.get())
    result = join(tuple(pieces), axis)
    if out is None:
        return result
    check_out(out, result.shape)
    transfer.store_result(out, result)
    return out


def _into_ordinary(pieces: Sequence[Array], axis: Any, result: NDArray[Any]) -> NDArray[Any]:
    ends = np.cumsum([piece.size if axis is None else piece.shape[axis] for piece in pieces])
    for piece, place in zip(pieces, np.split(result, ends[:-1], axis or 0), strict=True):
        transfer.store_result(place.reshape(piece.shape), piece)
    return result


def stack(arrays: Sequence[object], axis: int = 0, out: Any = None, **options: Any) -> Any:
    pieces = as_sequence(arrays)
    if len({piece.shape for piece in pieces}) > 1:
        raise ValueError("all input arrays must have the same shape")
    k = normalize_axis_index(axis, len(pieces[0].shape) + 1)
    widened = [_layout.with_axis(x, k) if isinstance(x, View) else np.expand_dims(x, k) for x in pieces]
    return concatenate(widened, k, out, **options)
