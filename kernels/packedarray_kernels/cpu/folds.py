"""Entry points that fold the rows of views, on as many cores as pay."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import threads
from ..view import Element, View
from . import fold_steps
from .drivers import GROUP, chunk_length, fold_driver
from .jit import function_address, kernel
from .maps import ABSENT, NOTHING, THREAD_BYTES, cost_in_bits, operand


def fold_rows(
    step: tuple[Hashable, ...],
    results: NDArray[Any],
    sources: Sequence[View],
    axes: int,
    *,
    chunk: int,
    state: NDArray[Any] = NOTHING,
    combine: np.ufunc = np.add,
    effort: int = 1,
) -> None:
    """Run a step over the last ``axes`` axes. ``results`` has a row for each row, holding the fold's identity.

    ``effort`` is the step's time over that of reading its sources.
    """
    view = sources[0]
    outer_axes = view.ndim - axes
    length, size = math.prod(view.shape[outer_axes:]), view.size
    operands = [*operand(view, outer_axes), *(operand(sources[1], outer_axes) if sources[1:] else ABSENT)]
    address = function_address(fold_steps.fold_step, *step)
    arguments = (results.strides[0], state, address, chunk, length, len(sources), *operands)
    driver = kernel(fold_driver)
    least = 8 * THREAD_BYTES // (effort * sum(map(cost_in_bits, sources)))
    # Whole rows keep a float result independent of the number of threads.
    if len(results) >= 4 * threads.available() or results.dtype.kind == "f" or size < 2 * least:
        ranges = threads.split(size, least, length)
        threads.parallel_map(lambda bounds: driver((*bounds, results, 0, *arguments)), ranges)
        return
    identity, lock = results[:1].copy(), threading.Lock()

    def fold_part(bounds: tuple[int, int]) -> None:
        shared = results[bounds[0] // length : (bounds[1] - 1) // length + 1]
        private = identity.repeat(len(shared), axis=0)
        driver((*bounds, private, bounds[0] // length, *arguments))
        with lock:
            combine(shared, private, out=shared)

    most = max(1, (4 << 20) // identity.nbytes)
    threads.parallel_map(fold_part, threads.split(size, least, 16 * GROUP), most)


def fold(name: str, axes: int, *sources: View) -> NDArray[np.int64]:
    element, shape = sources[0].element, sources[0].shape[: sources[0].ndim - axes]
    chunk, identity, combine, effort = chunk_length(element.bits), 0, np.add, 1
    step: tuple[Hashable, ...]
    rows = math.prod(shape)
    if name in ("min", "max"):
        step = fold_steps.extreme, element, name == "max"
        identity, combine = (element.min, np.maximum) if name == "max" else (element.max, np.minimum)  # type: ignore[assignment]
    elif name == "bincount":
        step, shape = (fold_steps.histogram, element), (*shape, element.max - element.min + 1)
        if element.bits > 2 or element == ("b", 2):
            chunk, effort = min(chunk, fold_steps.BYTE_COUNTER_CHUNK), 4
    elif name == "sum" and not element.boolean:
        step = fold_steps.total, element
    else:
        compared = element if element.boolean else Element("u", element.bits)
        step = fold_steps.differences, compared, len(sources) == 1
        if 32 % element.bits:
            chunk = min(chunk, fold_steps.BYTE_COUNTER_CHUNK)
    results = np.full(shape, identity, np.int64) if identity else np.zeros(shape, np.int64)
    fold_rows(step, results.reshape(rows, -1), sources, axes, chunk=chunk, combine=combine, effort=effort)
    return results
