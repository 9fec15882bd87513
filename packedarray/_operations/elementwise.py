"""Ufuncs, `where` and `clip`: the type of a result, and the choice between a kernel and NumPy on blocks.

A plan's operands are the inputs, then any mask, then the outputs if any is given.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core import expression
from packedarray_kernels.core.device import Device, Form, View
from packedarray_kernels.core.element import BOOL, INDEX, Element, common_element
from packedarray_kernels.core.expression import Expression
from packedarray_kernels.core.layout import WORD_BITS, Region
from packedarray_kernels.core.operations import OPERATIONS
from packedarray_kernels.core.programs import Operands, Plan, Refusal, Store

from .. import _layout
from .._devices import CPU, allocate
from .._dtypes import ResultType, as_result_type, promote, unpacked_type
from .._planning import blocks, dispatch, transfer
from .._planning.blocks import Grid, Scratch
from .._planning.cache import Kind, common_device, compiled, kind_of, plan
from .._planning.operands import (
    WEAK_TYPES,
    Array,
    adopt_in_place,
    array_leaf,
    as_mask,
    as_operand,
    as_typed,
    broadcast,
    check_outs,
    joint_shape,
    part,
    probe_for,
    readable_element,
)
from .._planning.values import check_values, fit_block, fit_cost, fit_number

Function = Callable[..., Any]  # A ufunc, or one of the two below.
COMPARISONS = frozenset({np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal})
# Ufuncs that are one of `OPERATIONS` on integers, and those that are another on bools.
_SYNONYMS = {"fmin": "minimum", "fmax": "maximum"} | dict.fromkeys(("ceil", "conjugate", "floor", "trunc"), "positive")
_ON_BOOLS = {"add": "logical_or", "multiply": "logical_and"}
_COMPILED_OPTIONS = frozenset({"casting", "dtype", "order", "subok"})
_NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])


def _where(condition: Any, x: Any, y: Any, out: tuple[NDArray[Any]] | None = None) -> Any:
    if out is None:
        return np.where(condition, x, y)
    out[0][...] = np.where(condition, x, y)
    return out[0]


def _clip(a: Any, low: Any, high: Any, out: tuple[NDArray[Any] | None] = (None,), **options: Any) -> Any:
    return np.clip(a, low, high, out=out[0], **options)


def _operation_name(function: Function) -> str | None:
    name = function.__name__.lstrip("_")
    own = function in (_where, _clip) or getattr(np, name, None) is function
    name = _SYNONYMS.get(name, name)
    return name if own and name in OPERATIONS else None


def is_plain(kind: Kind) -> bool:
    """Whether a plan takes an operand of this kind as it is."""
    if isinstance(kind, type):
        return kind in WEAK_TYPES or kind in _NUMPY_SCALARS
    return isinstance(kind, Form) or kind.kind not in "SUT"


def packed_type(kinds: Sequence[Kind], numpy_type: np.dtype[Any]) -> ResultType:
    """The type of a result that NumPy, given the operands unpacked, would make a ``numpy_type``."""
    elements = [kind.element for kind in kinds if isinstance(kind, Form)]
    all_packed = all(isinstance(kind, Form) or (isinstance(kind, type) and kind in WEAK_TYPES) for kind in kinds)
    if numpy_type.kind not in "iub" or not elements or not all_packed:
        return numpy_type
    common = promote(*elements)
    if numpy_type.kind == "b":
        return common if common.boolean else BOOL
    if common.boolean:
        return Element(numpy_type.kind, 8) if numpy_type.itemsize == 1 else numpy_type
    return np.dtype(np.int64) if common.bits > WORD_BITS else common


def _result_type(function: Function, inputs: Sequence[Kind], numpy_type: np.dtype[Any]) -> ResultType:
    if function is np.frexp:
        return numpy_type
    if function in COMPARISONS and numpy_type.kind == "b":
        return BOOL
    # The type of `where` comes from its choices alone, so it is packed even under a NumPy mask.
    result = packed_type(inputs[1:] if function is _where else inputs, numpy_type)
    # A count of bits is never negative, and int1 cannot hold 1.
    return Element("u", result.bits) if function is np.bitwise_count and isinstance(result, Element) else result


@dataclass
class _Job:
    """An operation on operands of known kinds. Calling it runs NumPy on blocks."""

    function: Function
    options: dict[str, Any]
    types: list[ResultType]
    numpy_types: list[np.dtype[Any]]
    input_count: int
    masked: bool
    # The slots of the Python integers that a packed result's type must hold, as in NEP 50.
    checked_slots: list[int]
    limits: Element | None

    def split(self, operands: Operands) -> tuple[Operands, Array | None, Operands]:
        """The inputs, the mask and the outputs, which are None where they are to be made."""
        count = self.input_count
        outs = operands[count + self.masked :] or (None,) * len(self.types)
        for slot in self.checked_slots:
            assert self.limits
            if not self.limits.min <= operands[slot] <= self.limits.max:
                fit_number(operands[slot], self.limits, "raise")
        return operands[:count], operands[count] if self.masked else None, outs

    def __call__(self, operands: Operands) -> Any:
        inputs, mask, outs = self.split(operands)
        shape = joint_shape(operands[: self.input_count + self.masked], outs)
        check_outs(*outs)
        targets = [_new(shape, t, self.masked) if out is None else out for out, t in zip(outs, self.types, strict=True)]
        sources = [broadcast(x, shape) if isinstance(x, View | np.ndarray) else x for x in (*inputs, mask)]
        given = [out for out in outs if out is not None]
        for out in given:
            sources = [transfer.apart_from(out, source, may_be_same=True) for source in sources]
        packs_floats = any(
            isinstance(o, View) and t.kind not in "iub" for o, t in zip(outs, self.numpy_types, strict=True)
        )
        cost = sum(map(blocks.read_cost, sources)) + sum(t.itemsize for t in self.numpy_types)
        grid = Grid(shape, blocks.budget() // (cost + packs_floats * fit_cost(self.numpy_types[0])))
        # NumPy finds some errors only as it goes, so they are flushed out before the caller's array is written.
        for writing in (
            (False, True) if given and (self.function is np.power or packs_floats or warnings_raise()) else (True,)
        ):
            blocks.for_each(grid, functools.partial(self._block, sources, targets, writing), targets[0])
        return targets[0] if len(targets) == 1 else tuple(targets)

    def at_once(self, kinds: Sequence[Kind]) -> Plan:
        """A plan that takes small arrays as one block, for a job with one output and no mask."""
        function, wanted, count = functools.partial(self.function, **self.options), self.types[0], self.input_count
        arrays = [slot for slot, kind in enumerate(kinds) if not isinstance(kind, type)]
        packed = [
            (slot, plan(blocks.unpacking, kind, "ordinary"))
            for slot, kind in enumerate(kinds[:count])
            if isinstance(kind, Form)
        ]
        pack = plan(transfer.packing, wanted, "wrap", self.numpy_types[0]) if isinstance(wanted, Element) else None

        def run(operands: Operands) -> Any:
            shape = operands[arrays[0]].shape
            for slot in arrays:
                if operands[slot].shape != shape:
                    shape = joint_shape(operands, operands[count:])
            if math.prod(shape) > blocks.SMALL_SIZE:
                return self(operands)
            values = list(self.split(operands)[0] if self.checked_slots else operands[:count])
            for slot, unpack in packed:
                values[slot] = unpack((values[slot],))
            result = np.asarray(function(*values), order="C")
            if len(operands) > count:
                _deliver(operands[count], result, wanted, None)
                return operands[count]
            return pack((result,)) if pack else result

        return run

    def _block(self, sources: list[Any], targets: list[Array], writing: bool, region: Region, scratch: Scratch) -> None:
        *values, mask = (
            blocks.read(part(x, region), scratch) if isinstance(x, View | np.ndarray) else x for x in sources
        )
        parts = [part(target, region) for target in targets]
        outs = tuple(
            piece if writing and isinstance(piece, np.ndarray) and not isinstance(wanted, Element)
            else scratch.empty(piece.shape, numpy_type)
            for piece, wanted, numpy_type in zip(parts, self.types, self.numpy_types, strict=True)
        )  # fmt: skip
        self.function(*values, out=outs, **self.options, **({} if mask is None else {"where": mask}))
        for piece, wanted, computed in zip(parts, self.types, outs, strict=True):
            if computed is not piece:
                _deliver(piece, computed, wanted, mask, writing)


def warnings_raise() -> bool:
    """Whether a division by zero or an overflow would be an exception."""
    strict = any(action == "error" and issubclass(RuntimeWarning, kind) for action, _, kind, _, _ in warnings.filters)
    return strict or "raise" in np.geterr().values()


def _new(shape: tuple[int, ...], wanted: ResultType, zeroed: bool) -> Array:
    if isinstance(wanted, Element):
        return allocate(shape, CPU.form(wanted), zeroed)
    return np.zeros(shape, wanted) if zeroed else np.empty(shape, wanted)


def wrap_in_place(values: NDArray[Any], element: Element) -> None:
    spare = 8 * values.itemsize - element.bits
    if element.signed:
        signed = values.view(f"i{values.itemsize}")
        signed <<= spare
        signed >>= spare
    elif not element.boolean:
        values &= element.mask


def fitted(values: NDArray[Any], element: Element) -> NDArray[Any]:
    """Results of any type as integers for a packed array. NaN is refused."""
    values = values.real if values.dtype.kind == "c" else values
    check_values(values, element, "wrap")
    return fit_block(values, element, "wrap")


def _deliver(target: Array, values: NDArray[Any], wanted: ResultType, mask: Any, writing: bool = True) -> None:
    """Store a block of results, which wrap at their own width first."""
    if isinstance(target, View) and values.dtype.kind not in "iub":
        values = fitted(values if mask is None else np.where(mask, values, 0), target.element)
    if not writing:
        return
    if isinstance(wanted, Element) and not (isinstance(target, View) and target.element is wanted):
        wrap_in_place(values, wanted)
    if not isinstance(target, View):
        np.copyto(target, values, "unsafe", True if mask is None else mask)
    elif mask is None:
        transfer.assign(target, values, "wrap")
    else:
        transfer.assign_where(target, values, mask, "wrap")


def _leaves(
    function: Function, kinds: Sequence[Kind], device: Device, asked: Element | None
) -> list[Expression] | None:
    """The inputs as nodes, if they are all integers or bools that the device can read."""
    arrays = {slot: array_leaf(slot, kind, device) for slot, kind in enumerate(kinds) if not isinstance(kind, type)}
    if not arrays or any(leaf is None or leaf.element.kind == "f" for leaf in arrays.values()):
        return None
    typed = [leaf.element for slot, leaf in arrays.items() if leaf and not (function is _where and slot == 0)]
    if asked:  # NumPy would convert the inputs first, which changes nothing only if they all fit.
        if asked.boolean or function in COMPARISONS or common_element(asked, *typed) is not asked:
            return None
        typed = [asked]
    leaves = []
    for slot, kind in enumerate(kinds):
        if leaf := arrays.get(slot):
            leaves.append(leaf)
        elif kind is bool or kind is np.bool_:
            leaves.append(expression.scalar(slot, BOOL))
        elif not isinstance(kind, type) or not issubclass(kind, int | np.integer):
            return None
        elif kind is int or function in COMPARISONS or asked:
            # Taking it in the arrays' own type keeps the lanes narrow. One that this cannot hold is refused.
            wide = not typed or (all(e.boolean for e in typed) and function not in COMPARISONS)
            leaves.append(expression.scalar(slot, Element("i", 64) if wide else common_element(*typed)))
        elif element := readable_element(np.dtype(kind), device):
            leaves.append(expression.scalar(slot, element))
        else:
            return None
    return [expression.convert(leaf, asked) if asked and leaf.element.boolean else leaf for leaf in leaves]


def _program(job: _Job, kinds: Sequence[Kind], device: Device) -> Store | None:
    name, wanted = _operation_name(job.function), job.types[0]
    inputs, outs = kinds[: job.input_count], kinds[job.input_count + job.masked :]
    result = wanted if isinstance(wanted, Element) else readable_element(wanted, device)
    if name is None or result is None or result.kind == "f" or job.options.keys() - _COMPILED_OPTIONS:
        return None
    if not (leaves := _leaves(job.function, inputs, device, None if job.options.get("dtype") is None else result)):
        return None
    if result.boolean and all(leaf.element.boolean for leaf in leaves):
        name = _ON_BOOLS.get(name, name)
    value = expression.convert(expression.apply(name, *leaves), result)
    if not outs:
        return None if job.masked else Store(value, "packed" if isinstance(wanted, Element) else "ordinary")
    target, mask = array_leaf(0, outs[0], device), array_leaf(len(inputs), kinds[len(inputs)], device)
    if target is None or (job.masked and mask is None):
        return None
    return Store(expression.convert(value, target.element), "given", mask if job.masked else None)


def _plan(function: Function, settings: tuple[tuple[str, Any], ...], masked: bool, *kinds: Kind) -> Plan:
    input_count, options = getattr(function, "nin", 3), dict(settings)
    inputs, outs, device = kinds[:input_count], kinds[input_count + masked :], common_device(*kinds)
    asked = options.get("dtype")
    if asked is not None:
        options["dtype"] = unpacked_type(asked)
    probes = [probe_for(kind) for kind in inputs]
    with np.errstate(all="ignore"):
        made = function(*probes, **options)
        if outs:
            function(*probes, out=tuple(map(probe_for, outs)), **options)
    numpy_types = [np.asarray(result).dtype for result in (made if isinstance(made, tuple) else [made])]
    if asked is None and options.get("signature") is None:
        types = [_result_type(function, inputs, numpy_type) for numpy_type in numpy_types]
    else:
        types = [asked if isinstance(asked, Element) else numpy_type for numpy_type in numpy_types]
    limits = types[0] if isinstance(types[0], Element) and asked is None and not types[0].boolean else None
    checked = [
        slot for slot, kind in enumerate(inputs) if kind is int and limits and not (function is _where and slot == 0)
    ]
    job = _Job(function, options, types, numpy_types, input_count, masked, checked, limits)

    def refused(reason: Refusal, operands: Operands) -> Any:
        assert program and run
        values, _, (out,) = job.split(operands)
        check_outs(out)
        _layout.checked_shape(joint_shape(operands, [out]), 1 if out is not None else program.value.element.bits)
        if reason is Refusal.OVERLAP:
            return run((*(transfer.apart_from(out, x, may_be_same=True) for x in operands[:-1]), out))
        if function in COMPARISONS and any(isinstance(x, View) for x in values):
            return _compare_with_outsider(function, settings, masked, operands)
        return job(operands)

    program = _program(job, kinds, device)
    run: Plan | None = compiled(device, program, refused)
    if run:
        return run
    blocks.require_host("this operation, on these types,", device)
    return job if masked or len(types) > 1 or numpy_types[0].hasobject else job.at_once(kinds)


def _compare_with_outsider(ufunc: Function, settings: Hashable, masked: bool, operands: Operands) -> Any:
    """An integer outside an array's range gives one answer everywhere, as comparing with its least value can."""
    view = next(x for x in operands if isinstance(x, View))
    always = ufunc(*(0 if x is view else 1 if x > 0 else -1 for x in operands[:2]))
    operands = view, view.element.min, *operands[2:]
    return plan(_plan, np.greater_equal if always else np.less, settings, masked, *map(kind_of, operands))(operands)


def calling(function: Function, *kinds: Kind) -> Plan:
    """Plans a call with no options. It gives NotImplemented for an operand that is not `is_plain`."""
    usable = all(map(is_plain, kinds)) and not any(
        isinstance(out, type) for out in kinds[getattr(function, "nin", 3) :]
    )
    return _plan(function, (), False, *kinds) if usable else lambda operands: NotImplemented


def finished(result: Array) -> Any:
    """As in NumPy, a new result with no axes is a scalar."""
    if result.shape:
        return result
    return dispatch.as_scalar(result)


def call(function: Function, *inputs: object, out: Any = None, where: object = True, **options: Any) -> Any:
    """``function(*inputs, out=out, where=where, **options)``, where any of the arrays may be packed."""
    operands = [x if is_plain(kind_of(x)) else as_operand(x) for x in inputs]
    if function in COMPARISONS:  # Any integer compares as a Python one does.
        operands = [x[()] if type(x) is np.ndarray and x.ndim == 0 and x.dtype.kind in "iub" else x for x in operands]
    outs, mask = out if isinstance(out, tuple) else () if out is None else (out,), as_mask(where)
    check_outs(*outs)
    if options.get("dtype") is not None:
        options["dtype"] = as_result_type(options["dtype"])
    given = (
        [x if x is None or isinstance(x, View) else np.asarray(x) for x in outs]
        if any(x is not None for x in outs)
        else []
    )
    arguments = (*operands, *([] if mask is None else [mask]), *given)
    results = plan(_plan, function, tuple(options.items()), mask is not None, *map(kind_of, arguments))(arguments)
    if not isinstance(results, tuple):
        return outs[0] if given else finished(results)
    return tuple(
        finished(x) if to is None else to for x, to in zip(results, outs or (None,) * len(results), strict=True)
    )


def outer(ufunc: np.ufunc, a: object, b: object, **options: Any) -> Any:
    first, second = as_typed(a), as_typed(b)
    key = (..., *[None] * second.ndim)
    return call(ufunc, _layout.basic_index(first, key) if isinstance(first, View) else first[key], second, **options)


def where(condition: object, x: object, y: object) -> Any:
    if (result := dispatch.call((calling, _where), condition, x, y)) is NotImplemented:
        if isinstance(condition := adopt_in_place(condition), View) and not condition.form.packed:
            condition = transfer.pack(condition, BOOL)
        result = dispatch.call((_plan, _where, (), False), *map(as_operand, (condition, x, y)))
    return result


def clip(a: object, low: object, high: object, out: Any = None, **options: Any) -> Any:
    if isinstance(a, View) and not (element := a.form.element).boolean:
        # As in NumPy, a bound that excludes nothing is no bound.
        low = None if type(low) is int and low <= element.min else low
        high = None if type(high) is int and high >= element.max else high
    elif type(a) is int and a.bit_length() > INDEX.bits:
        a = np.asarray(a)
    operands: tuple[Any, ...] = (_clip, a, low, high)
    if low is None or high is None:
        operands = (np.maximum, a, a if low is None else low) if high is None else (np.minimum, a, high)
    result = NotImplemented if out is not None or options else dispatch.compute((calling, operands[0]), *operands[1:])
    return call(*operands, out=out, **options) if result is NotImplemented else result
