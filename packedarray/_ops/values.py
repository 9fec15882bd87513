"""What users hand us as values: turning it into operands, and applying the rules for overflow."""

from __future__ import annotations

import math
import numbers
from typing import Any, NoReturn, TypeAlias, cast, get_args

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.element import Element, Overflow
from packedarray_kernels.core.view import View

from .._device import backend, is_device_array, on_host
from .._dtypes import BY_ELEMENT, dtype, numpy_dtype
from . import blocks, foreign
from .blocks import Array, Scratch

Number: TypeAlias = int | float


class Holder:
    """The part of a PackedArray that operations may see."""

    __slots__ = ("_view",)
    _view: View


def unwrap(x: Any) -> Any:
    return x._view if isinstance(x, Holder) else x


def packed_view(name: str, array: Any) -> View:
    if not isinstance(array, Holder):
        raise TypeError(f"{name} must be a PackedArray, not {type(array).__name__}: pack it with pk.asarray")
    return array._view


def checked_choice(name: str, value: Any, choices: tuple[str, ...]) -> Any:
    choice = value.lower() if isinstance(value, str) else None
    if choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choice


def checked_overflow(overflow: str) -> Overflow:
    checked: Overflow = checked_choice("overflow", overflow, get_args(Overflow))
    return checked


def require_writeable(target: Array) -> None:
    if not (target.writeable if isinstance(target, View) else target.flags.writeable):
        raise ValueError("assignment destination is read-only")


def as_array(x: Any) -> Any:
    """A view, a device array or a NumPy array of real numbers."""
    x = foreign.adopt(unwrap(x))
    if isinstance(x, View) or is_device_array(x):
        return x
    array = np.asarray(x)
    # NumPy makes floats of a list of integers that neither int64 nor uint64 holds, and floats lose low bits.
    if isinstance(x, list | tuple) and array.dtype.kind == "f" and (abs(array) >= 2.0**53).any():
        array = np.array(x, object)
    if array.dtype.kind not in "biufO" and not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"cannot pack values of dtype {array.dtype}: they must be integers, bools or floats")
    return array


def _is_integer(numpy_type: np.dtype[Any]) -> bool:
    """This and the next also know the types of ml_dtypes, which have no kind."""
    return np.can_cast(numpy_type, np.int64) or numpy_type.kind == "u"


def _as_number(value: Any) -> Number:
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if not isinstance(value, numbers.Real | np.generic) or isinstance(value, np.flexible | np.complexfloating):
        raise TypeError(f"cannot pack {value!r}: values must be integers, bools or floats")
    number = float(value)
    return int(cast(Any, value)) if math.isfinite(number) and abs(number) >= 1 else number


def out_of_range(value: Any, element: Element) -> NoReturn:
    name = BY_ELEMENT[element].name if element in BY_ELEMENT else numpy_dtype(element).name
    shown = f"a {value.bit_length()}-bit integer" if isinstance(value, int) and value.bit_length() > 256 else value
    raise OverflowError(
        f"{shown} is out of range for {name}, which holds {element.min} to {element.max}; "
        "use a wider dtype, or overflow='wrap' or 'saturate' where the call takes it"
    )


def fit_number(value: Any, element: Element, overflow: Overflow) -> int:
    """The integer that an element holds once ``value`` is stored in it."""
    number = _as_number(value)
    if number != number:
        raise ValueError("cannot convert NaN to a packed dtype")
    if element.boolean:
        return int(number != 0)
    if overflow == "saturate":
        return int(min(max(number, element.min), element.max))
    if isinstance(number, float) and math.isinf(number):
        out_of_range(value, element)
    if overflow == "raise" and not element.min <= int(number) <= element.max:
        out_of_range(value, element)
    return (int(number) - element.min & element.mask) + element.min


def extremes(array: Array) -> tuple[Any, Any]:
    """The least and greatest value of an array that is not empty. NaN wins both."""
    if isinstance(array, View) and array.element.bits == 64 and on_host(array):
        array = array.data  # An ordinary array, whose values a fold's int64 may not hold.
    array = blocks.distinct(array)
    if isinstance(array, View):
        fold = backend(array).fold
        low, high = (fold(name, array.ndim, array).item() for name in ("min", "max"))
        return (low, high) if low == low and high == high else (math.nan, math.nan)
    if array.dtype.hasobject:
        values = [_as_number(value) for value in array.flat]
        return (math.nan, math.nan) if any(v != v for v in values) else (min(values), max(values))

    def scan(region: tuple[slice, ...], scratch: Scratch) -> tuple[Any, Any]:
        block = blocks.part(array, region)
        block = block if block.dtype.kind in "biuf" else scratch.dense(block, np.dtype(np.float64))
        return block.min(), block.max()

    lows, highs = zip(*blocks.for_each(blocks.grid_for([array], 3 * array.itemsize), scan), strict=True)
    return np.min(lows).item(), np.max(highs).item()


def check_values(array: Array, element: Element, overflow: Overflow) -> None:
    """Raise if storing these values would."""
    if array.size == 0:
        return
    if isinstance(array, View):
        if overflow != "raise" or backend(array).fits(blocks.distinct(array), element):
            return
    elif _is_integer(array.dtype) and (overflow != "raise" or element.boolean):
        return
    for value in extremes(array):
        fit_number(value, element, overflow)


def fit_block(block: NDArray[Any], element: Element, overflow: Overflow) -> NDArray[Any]:
    """Checked values as integers that give the right element when they wrap."""
    if block.dtype.hasobject:
        fitted = [fit_number(value, element, overflow) for value in block.flat]
        return np.array(fitted, np.int64).reshape(block.shape)
    if element.boolean:
        return np.asarray(block.astype(np.bool_, copy=False))
    if not _is_integer(block.dtype):
        block = block.astype(np.longdouble if block.itemsize > 8 else np.float64, copy=False)
        if overflow == "saturate":
            block = np.clip(block, element.min, element.max)
        elif overflow == "wrap" and not -(2.0**63) < block.min() <= block.max() < 2.0**63:
            block = np.fmod(block, 2.0**32)
        return np.asarray(block).astype(np.int64)
    if block.dtype.kind not in "biu":
        block = block.astype(dtype(block.dtype).dtype)
    if overflow == "saturate" and block.dtype.kind != "b":
        limits = np.iinfo(block.dtype)
        return np.asarray(np.clip(block, max(element.min, limits.min), min(element.max, limits.max)))
    return block.astype(np.uint8) if block.dtype.kind == "b" else block


def fit_cost(array: Array) -> int:
    """The bytes that reading, fitting and packing a block take for each element."""
    if isinstance(array, View):
        return blocks.read_cost(array) + 2 * array.element.unpacked.bits // 8
    return array.itemsize + 4 if _is_integer(array.dtype) else 64 if array.dtype.hasobject else 28
