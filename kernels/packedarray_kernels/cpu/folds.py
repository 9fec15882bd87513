"""Entry points that fold the rows of views, on as many cores as pay."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.element import Element
from ..core.view import WORD_BITS, View
from . import fold_steps
from .drivers import GROUP, chunk_length, fold_driver
from .jit import function_address
from .maps import ABSENT, NOTHING, least_per_thread, operand
from .team import piece_length, shared_kernel

_PARTIAL_BYTES = 4 << 20


class Fold(NamedTuple):
    """A step, with how much of a row it takes at once and its time over that of just reading."""

    step: int
    chunk: int
    effort: int = 1
    combine: np.ufunc = np.add
    identity: int = 0


def fold_step(*step: Hashable) -> int:
    return function_address(fold_steps.fold_step, *step)


def fold_rows(how: Fold, results: NDArray[Any], sources: Sequence[View], axes: int, state: Any = NOTHING) -> None:
    """Fold the last ``axes`` axes. ``results`` has a row for each row, which holds the identity."""
    view, rows = sources[0], len(results)
    outer_axes, size = view.ndim - axes, view.size
    operands = *operand(view, outer_axes), *(operand(sources[1], outer_axes) if sources[1:] else ABSENT)
    rest = results.strides[0], state, how.step, how.chunk, size // rows, len(sources), *operands
    least = size if size < 4096 else least_per_thread(*sources) // how.effort
    length = piece_length(size, max(least, size * results.nbytes // _PARTIAL_BYTES), 16 * GROUP)
    # Whole rows keep a float result independent of the number of threads.
    if length >= size or length >= size // rows or results.dtype.kind == "f":
        shared_kernel(fold_driver)(size, piece_length(size, least, size // rows), (results, size, 0, *rest))
        return
    partials = results[None].repeat(-(-size // length), axis=0)
    shared_kernel(fold_driver)(size, length, (partials, length, results.nbytes, *rest))
    how.combine.reduce(partials, out=results)


@functools.cache
def _named_fold(name: str, element: Element) -> Fold:
    chunk = chunk_length(element.bits)
    short_chunk = min(chunk, fold_steps.BYTE_COUNTER_CHUNK)
    if name == "min":
        return Fold(fold_step(fold_steps.extreme, element, False), chunk, 1, np.minimum, element.max)
    if name == "max":
        return Fold(fold_step(fold_steps.extreme, element, True), chunk, 1, np.maximum, element.min)
    if name == "bincount":
        step = fold_step(fold_steps.histogram, element)
        return Fold(step, chunk) if fold_steps.has_bit_planes(element) else Fold(step, short_chunk, 4)
    if name == "sum" and not element.boolean:
        return Fold(fold_step(fold_steps.total, element), chunk)
    compared = element if element.boolean else Element("u", element.bits)
    step = fold_step(fold_steps.differences, compared, name != "hamming")
    return Fold(step, short_chunk if WORD_BITS % element.bits else chunk)


def fold(name: str, axes: int, *sources: View) -> NDArray[np.int64]:
    element, shape = sources[0].element, sources[0].shape[: sources[0].ndim - axes]
    how, bins = _named_fold(name, element), (element.max - element.min + 1,) if name == "bincount" else ()
    results = np.zeros(shape + bins, np.int64)
    if how.identity:
        results.fill(how.identity)
    fold_rows(how, results.reshape(math.prod(shape), -1), sources, axes)
    return results
