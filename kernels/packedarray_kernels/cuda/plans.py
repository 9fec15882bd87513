"""Plans that store or reduce an expression: they check each call's operands, then launch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..core import views
from ..core.device import Device, Ordinary, View
from ..core.element import INDEX, Element
from ..core.expression import apply, array, constant, convert
from ..core.layout import MAX_BITS, Shape, dense_strides
from ..core.programs import Operands, Plan, Reduce, Refusal, Refused, Store
from . import elementwise, folds, indexing
from .steps import Formula, formula_of

# An index, or its complement if it is negative. Either is below the length exactly if the index is in range.
_REACH = formula_of(apply("bitwise_xor", array(0, INDEX), apply("right_shift", array(0, INDEX), constant(63))))


class _Refusing(Exception):
    """Carries a `Refusal` out of a plan."""


def _require(condition: bool, refusal: Refusal) -> None:
    if not condition:
        raise _Refusing(refusal)


def checked(device: Device, program: Store | Reduce, refused: Refused) -> Plan:
    if isinstance(program, Reduce):
        run: Plan = functools.partial(_reduce, device, program, formula_of(program.value))
    elif program.axis is None:
        element = program.value.element.unpacked if program.target == "ordinary" else program.value.element
        run = functools.partial(_store, device, program.target, formula_of(convert(program.value, element)))
    else:
        run = functools.partial(_put if program.target == "given" else _take, device, program, program.axis)

    def plan(operands: Operands) -> object:
        try:
            return run(operands)
        except _Refusing as refusing:
            refusal: Refusal = refusing.args[0]
        return refused(refusal, operands)  # Outside the handler, so that its error is not chained to this one.

    return plan


def _joint_shape(formula: Formula, operands: Operands, *others: Shape) -> Shape:
    shapes = [*others, *(operands[leaf.slot].shape for leaf in formula.leaves if leaf.name == "array")]
    by_axis = [{*lengths} - {1} for lengths in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    _require(all(len(lengths) < 2 for lengths in by_axis), Refusal.SHAPE)
    return tuple(max(lengths, default=1) for lengths in by_axis[::-1])


def _check_scalars(formula: Formula, operands: Operands) -> None:
    scalars = (leaf for leaf in formula.leaves if leaf.name == "scalar")
    _require(all(leaf.low <= int(operands[leaf.slot]) <= leaf.high for leaf in scalars), Refusal.SCALAR)


def _check_target(formula: Formula, operands: Operands, target: View, shape: Shape, others: Sequence[object]) -> None:
    """``shape`` is that of the elements written, and ``others`` are the operands that must lie apart from them."""
    _require(_joint_shape(formula, operands, shape) == shape and math.prod(shape) < MAX_BITS, Refusal.SHAPE)
    _require(target.writeable, Refusal.READ_ONLY)
    _check_scalars(formula, operands)
    _require(not any(isinstance(other, View) and views.may_overlap(other, target) for other in others), Refusal.OVERLAP)


def _new(device: Device, shape: Shape, element: Element, packed: bool) -> View:
    _require((bit_count := math.prod(shape) * element.bits) < MAX_BITS, Refusal.SHAPE)
    if packed:
        words = device.allocate(bit_count, False)
    else:
        words = device.allocate_ordinary(shape, np.dtype(f"{element.kind}{element.bits // 8}"))
    return View(words, device.form(element, packed), shape, dense_strides(shape, element.bits))


def _store(device: Device, kind: str, formula: Formula, operands: Operands) -> View | Ordinary:
    if kind != "given":
        target = _new(device, _joint_shape(formula, operands), formula.root.element, kind == "packed")
        _check_scalars(formula, operands)
        _require(elementwise.run(formula, operands, target, checks=formula.can_fault), Refusal.FAULT)
        return target if kind == "packed" else target.data
    target = operands[-1]
    # A source may be the target itself, because the thread that writes an element is the one that reads it.
    arrays = (operands[leaf.slot] for leaf in formula.leaves if leaf.name == "array")
    others = [source for source in arrays if not views.same_elements(source, target)]
    _check_target(formula, operands, target, target.shape, [*others, *(operands[slot] for slot in formula.tables)])
    if formula.can_fault:
        _require(elementwise.run(formula, operands, target, checks=True, stores=False), Refusal.FAULT)
    elementwise.run(formula, operands, target)
    return target


def _check_indices(indices: View, length: int) -> None:
    if indices.size:
        reach = folds.run("maximum", _REACH, (indices,), indices.shape, indices.ndim)
        _require(reach is not None and int(reach) < length, Refusal.INDEX)


def _take(device: Device, program: Store, axis: int, operands: Operands) -> View | Ordinary:
    source, indices, element = operands[0], operands[-1], program.value.element
    taken = _new(device, indexing.taken_shape(source, indices, axis), element.unpacked, False)
    _check_indices(indices, source.shape[axis])
    indexing.transfer(source.with_element(element), indices, taken, None, axis)
    if program.target == "ordinary":
        return taken.data
    return _store(device, "packed", formula_of(convert(array(0, taken.element), element)), (taken,))


def _put(device: Device, program: Store, axis: int, operands: Operands) -> View:
    target: View = operands[-2]
    formula, indices = formula_of(program.value), operands[-1]
    shape = indexing.taken_shape(target, indices, axis)
    _check_target(formula, operands, target, shape, [*operands[:-2], indices])
    _check_indices(indices, target.shape[axis])
    if 0 in shape:
        return target
    if formula.copied:
        values = operands[formula.copied.slot]
        values = values.with_element(formula.copied.element) if isinstance(values, View) else values
    else:
        unpacked = formula_of(convert(formula.root, target.element.unpacked))
        values = device.view_of(_store(device, "ordinary", unpacked, operands))
    indexing.transfer(target, indices, values, "cas", axis)
    return target


def _reduce(device: Device, program: Reduce, formula: Formula, operands: Operands) -> Ordinary:
    shape = _joint_shape(formula, operands)
    _require(math.prod(shape) < MAX_BITS, Refusal.SHAPE)
    _check_scalars(formula, operands)
    _require(0 not in shape, Refusal.EMPTY)
    totals = folds.run(program.name, formula, operands, shape, len(shape) if program.axes is None else program.axes)
    if totals is None:
        raise _Refusing(Refusal.FAULT)
    return device.upload(totals.astype(program.dtype)) if totals.ndim else totals.astype(program.dtype)[()]
