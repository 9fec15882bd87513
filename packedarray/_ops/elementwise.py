"""Ufuncs: the type of a result, and the choice between a compiled loop and NumPy on blocks."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.backend import Constant
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import WORD_BITS, Shape, View
from packedarray_kernels.formulas import FORMULAS, common_element

from .. import _device, _layout
from .._device import allocate, backend, device_of, on_host
from .._dtypes import numpy_dtype, packed_or_none, promote
from .._layout import Region
from . import blocks, foreign, transfer
from .blocks import Array, Scratch
from .values import check_values, fit_block, fit_number, require_writeable

# A packed result has an Element, and an ordinary one a NumPy dtype.
ResultType: TypeAlias = Element | np.dtype[Any]

BOOL = Element("b", 1)
COMPARISONS = frozenset({np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal})
_FORMULAS = {getattr(np, name): name for name in FORMULAS} | {np.fmin: "minimum", np.fmax: "maximum"}
_FORMULAS |= dict.fromkeys([np.ceil, np.conjugate, np.floor, np.trunc], "positive")
_ON_BOOLS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "logical_or": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
    "logical_and": "bitwise_and",
    "not_equal": "bitwise_xor",
    "logical_xor": "bitwise_xor",
    "logical_not": "invert",
}


def is_weak(x: Any) -> bool:
    """Whether ``x`` is a Python scalar, which takes its type from the other operands."""
    return type(x) in (int, bool, float, complex)


def as_operand(x: Any) -> Any:
    if isinstance(x, View) or is_weak(x):
        return x
    if _device.is_device_array(x):
        raise TypeError("no kernel mixes packed and ordinary device arrays: pack it with pk.asarray, or use to_device")
    x = foreign.adopt(x)
    return x if isinstance(x, View) else np.asarray(x)


def as_typed(x: Any) -> Array:
    """An operand as an array, even if it is a Python scalar."""
    operand = as_operand(x)
    return operand if isinstance(operand, View) else np.asarray(operand)


def probe(x: Any) -> Any:
    """An operand with no elements. NumPy gives the same types and errors for it as for the real one."""
    if is_weak(x) or x is None:
        return x
    return np.empty(0, numpy_dtype(x.element) if isinstance(x, View) else x.dtype)


def packed_type(operands: Sequence[Any], numpy_type: np.dtype[Any]) -> ResultType:
    """The type of a result that NumPy, given the operands unpacked, would make a ``numpy_type``."""
    elements = [x.element for x in operands if isinstance(x, View)]
    if numpy_type.kind not in "iub" or not elements or any(isinstance(x, np.ndarray) for x in operands):
        return numpy_type
    common = promote(*elements)
    if numpy_type.kind == "b":
        return common if common.boolean else BOOL
    if common.boolean:
        return Element(numpy_type.kind, 8) if numpy_type.itemsize == 1 else numpy_type
    if common.bits > WORD_BITS:
        return np.dtype(np.int64)
    for x in operands:
        if type(x) is int:
            fit_number(x, common, "raise")
    return common


def _result_type(ufunc: np.ufunc, inputs: Sequence[Any], numpy_type: np.dtype[Any], asked: Any) -> ResultType:
    if packed := packed_or_none(asked):
        return packed._element
    if asked is not None or ufunc is np.frexp:
        return numpy_type
    if ufunc in COMPARISONS and numpy_type.kind == "b":
        return BOOL
    result = packed_type(inputs, numpy_type)
    # A count of bits is never negative, and int1 cannot hold 1.
    return Element("u", result.bits) if ufunc is np.bitwise_count and isinstance(result, Element) else result


def joint_shape(arrays: Sequence[Any], outs: Sequence[Any] = ()) -> Shape:
    shapes = [x.shape for x in (*arrays, *outs) if isinstance(x, View | np.ndarray)]
    shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    for out in outs:
        if out is not None and out.shape != shape:
            raise ValueError(
                f"non-broadcastable output operand with shape {out.shape} doesn't match the broadcast shape {shape}"
            )
    return shape


def as_mask(where: Any) -> Array | None:
    if where is True:
        return None
    mask: Array = where if isinstance(where, View | np.ndarray) else np.asarray(where, np.bool_)
    if probe(mask).dtype.kind != "b":
        raise TypeError(
            f"Cannot cast array data from {probe(mask).dtype!r} to dtype('bool') according to the rule 'safe'"
        )
    return mask


def ufunc_job(ufunc: np.ufunc, operands: list[Any], options: dict[str, Any]) -> Job:
    asked = options.get("dtype", options.get("signature"))
    options = options | {"dtype": packed.dtype} if (packed := packed_or_none(asked)) else options
    function = functools.partial(ufunc, **options)
    made = function(*map(probe, operands))
    numpy_types = [result.dtype for result in (made if ufunc.nout > 1 else [made])]
    types = [_result_type(ufunc, operands, numpy_type, asked) for numpy_type in numpy_types]
    formula = _FORMULAS.get(ufunc) if options.keys() <= {"casting", "order", "subok"} else None
    return Job(function, formula, types, numpy_types, ufunc is np.power)


def call(ufunc: np.ufunc, *inputs: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    """``ufunc(*inputs, out=out, where=where, **options)``, where any of the arrays may be packed."""
    operands = [as_operand(x) for x in inputs]
    outs = out if isinstance(out, tuple) else (out,) * ufunc.nout
    job = ufunc_job(ufunc, operands, options)
    if out is not None:
        check_outs(outs)
        job.function(*map(probe, operands), out=tuple(map(probe, outs)))
    if ufunc in COMPARISONS and job.formula:
        job, operands = _simplify_comparison(ufunc, job, operands)
    results = run(job, operands, outs, as_mask(where))
    results = [given_or_scalar(result, given) for result, given in zip(results, outs, strict=True)]
    return results[0] if ufunc.nout == 1 else tuple(results)


def check_outs(outs: Sequence[Any]) -> None:
    for out in outs:
        if out is not None:
            if not isinstance(out, View | np.ndarray):
                raise TypeError(f"out must be a PackedArray or a NumPy array, not {type(out).__name__}")
            require_writeable(out)


def given_or_scalar(result: Array, given: Any) -> Any:
    """As in NumPy, a new result with no axes is a scalar."""
    if given is not None or result.ndim:
        return result
    return transfer.scalar(result) if isinstance(result, View) else result[()]


class Job(NamedTuple):
    """An elementwise operation. ``function(*blocks, out=blocks)`` is its NumPy form."""

    function: Callable[..., Any]
    formula: str | None
    types: list[ResultType]
    numpy_types: list[np.dtype[Any]]
    may_raise: bool = False


def _simplify_comparison(ufunc: np.ufunc, job: Job, operands: list[Any]) -> tuple[Job, list[Any]]:
    """Any integer scalar compares as a Python one does, and one outside the range has a single answer."""
    view = next((x for x in operands if isinstance(x, View)), None)
    scalars = [x.item() if isinstance(x, np.ndarray) and x.ndim == 0 and x.dtype.kind in "iub" else x for x in operands]
    number = next((x for x in scalars if type(x) in (int, bool)), None)
    if view is None or number is None:
        return job, operands
    if view.element.min <= number <= view.element.max:
        return job, scalars
    always = ufunc(*(0 if x is view else max(-1, min(number, 1)) for x in scalars))
    bound = np.greater_equal if always else np.less
    return job._replace(function=bound, formula=bound.__name__), [view, view.element.min]


def run(job: Job, operands: list[Any], outs: Sequence[Any], where: Array | None = None) -> list[Array]:
    """Give each output that is None a new array, and fill them all."""
    shape = joint_shape([*operands, where], outs)
    views = [x for x in (*operands, *outs, where) if isinstance(x, View)]
    backend(*views)
    formula = compiled_form(job, operands, outs[0]) if where is None else None
    if formula is None:
        _device.require_host("this operation, on these types,", *views)
    given = [out for out in outs if out is not None]
    targets = [
        _new(shape, wanted, device_of(views[0]), where is not None) if out is None else out
        for out, wanted in zip(outs, job.types, strict=True)
    ]
    if 0 in shape:
        return targets
    arrays = [transfer.broadcast(x, shape) for x in (*operands, where) if isinstance(x, View | np.ndarray)]
    for out in given:
        arrays = [transfer.apart_from(out, array, may_be_same=True) for array in arrays]
    ordered = transfer.in_storage_order(*targets, *arrays)
    ordered_targets, arrays = ordered[: len(targets)], ordered[len(targets) :]
    sources = [x if is_weak(x) else arrays.pop(0) for x in operands]
    if formula and not (on_host(views[0]) and any(blocks.is_awkward(x) for x in sources if isinstance(x, View))):
        backend(*views).apply(formula, ordered_targets[0], *with_constants(sources))
        return targets
    packs_floats = any(
        isinstance(out, View) and t.kind not in "iub" for out, t in zip(outs, job.numpy_types, strict=True)
    )
    # NumPy finds some errors only as it goes, so they are flushed out before the caller's array is written.
    for writing in (False, True) if given and (job.may_raise or packs_floats or warnings_raise()) else (True,):
        _run_blocks(job, sources, ordered_targets, arrays[0] if arrays else None, writing)
    return targets


def warnings_raise() -> bool:
    """Whether a division by zero or an overflow would be an exception."""
    strict = any(action == "error" and issubclass(RuntimeWarning, kind) for action, _, kind, _, _ in warnings.filters)
    return strict or "raise" in np.geterr().values()


def _new(shape: Shape, wanted: ResultType, device: str, zeroed: bool) -> Array:
    if isinstance(wanted, Element):
        return allocate(_layout.checked_shape(shape, wanted.bits), wanted, device, zeroed=zeroed)
    return np.zeros(shape, wanted) if zeroed else np.empty(shape, wanted)


def _wraps_alike(result: Element, target: Element) -> bool:
    """Whether wrapping to ``result`` and then to ``target`` is the same as wrapping to ``target``."""
    return result.boolean or (target.bits <= result.bits and not target.boolean)


def compiled_form(job: Job, operands: list[Any], out: Any) -> str | None:
    result, name = job.types[0], job.formula
    views = [x for x in operands if isinstance(x, View)]
    if name is None or not views or not isinstance(result, Element) or isinstance(out, np.ndarray):
        return None
    target = result if out is None else out.element
    common = common_element(*(view.element for view in views))
    if not _wraps_alike(result, target) or not all(
        isinstance(x, View) or (type(x) in (int, bool) and common.min <= x <= common.max) for x in operands
    ):
        return None
    if result.boolean and all(view.element.boolean for view in views):
        name = _ON_BOOLS.get(name, name)
        if name == "invert" and {views[0].element, target} != {BOOL}:
            return "logical_not"
    return name


def with_constants(sources: list[Any]) -> list[View | Constant]:
    common = promote(*(x.element for x in sources if isinstance(x, View)))
    return [x if isinstance(x, View) else Constant(int(x), common) for x in sources]


def wrap_in_place(values: NDArray[Any], element: Element) -> None:
    spare = 8 * values.itemsize - element.bits
    if element.boolean:
        return
    if element.signed:
        signed = values.view(f"i{values.itemsize}")
        signed <<= spare
        signed >>= spare
    else:
        values &= element.mask


def _run_blocks(job: Job, sources: list[Any], targets: list[Array], where: Array | None, writing: bool) -> None:
    arrays = [*targets, *(x for x in (*sources, where) if isinstance(x, View | np.ndarray))]
    cost = sum(map(blocks.read_cost, arrays)) + sum(t.itemsize for t in job.numpy_types) + (where is not None) * 12
    cost += sum(
        16 for out, t in zip(targets, job.numpy_types, strict=True) if isinstance(out, View) and t.kind not in "iub"
    )

    def work(region: Region, scratch: Scratch) -> None:
        values = [x if is_weak(x) else blocks.read(blocks.part(x, region), scratch) for x in sources]
        mask = None if where is None else blocks.read(blocks.part(where, region), scratch)
        parts = [blocks.part(target, region) for target in targets]
        outs = tuple(
            part if writing and isinstance(part, np.ndarray) and not isinstance(wanted, Element)
            else scratch.empty(part.shape, numpy_type)
            for part, wanted, numpy_type in zip(parts, job.types, job.numpy_types, strict=True)
        )  # fmt: skip
        job.function(*values, out=outs, **({} if mask is None else {"where": mask}))
        for part, wanted, computed in zip(parts, job.types, outs, strict=True):
            if isinstance(part, View) and computed.dtype.kind not in "iub":
                computed = fitted(computed if mask is None else np.where(mask, computed, 0), part.element)
            if writing and computed is not part:
                _deliver(part, computed, wanted, mask, scratch)

    grid = blocks.grid_for(arrays, cost)
    transfer.write_blocks(targets[0], grid, work)


def fitted(values: NDArray[Any], element: Element) -> NDArray[Any]:
    """Results of any type as integers for a packed array. NaN is refused."""
    values = values.real if values.dtype.kind == "c" else values
    check_values(values, element, "wrap")
    return fit_block(values, element, "wrap")


def _deliver(target: Array, values: NDArray[Any], wanted: ResultType, mask: Any, scratch: Scratch) -> None:
    stored = target.element if isinstance(target, View) else Element("i", 64)
    if isinstance(wanted, Element) and not _wraps_alike(wanted, stored):
        wrap_in_place(values, wanted)
    if isinstance(target, View):
        blocks.write(target, values, scratch, mask)
    else:
        np.copyto(target, values, "unsafe", True if mask is None else mask)


def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    first, second = as_typed(a), as_typed(b)
    key = (..., *[None] * second.ndim)
    return call(ufunc, _layout.basic_index(first, key) if isinstance(first, View) else first[key], second, **options)
