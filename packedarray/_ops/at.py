"""``ufunc.at``: applying an operation in place once for each index, duplicates included."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.backend import Constant
from packedarray_kernels.formulas import FORMULAS
from packedarray_kernels.view import View

from .. import _layout
from .._device import cpu, require_host
from . import blocks, elementwise, scatter, transfer
from .selection import is_array, parse, select
from .values import extremes, require_writeable


def at(ufunc: np.ufunc, view: View, key: Any, *operands: Any) -> None:
    require_writeable(view)
    require_host("ufunc.at", view, *operands)
    others = [x if isinstance(x, View) else np.asarray(x) for x in operands]
    ufunc.at(elementwise.probe(view), [], *map(elementwise.probe, others))
    items = parse(key)
    if not any(map(is_array, items)):
        target = _layout.basic_index(view, items)
        spread = [transfer.broadcast(x, target.shape) for x in others]
        elementwise.call(ufunc, target, *spread, out=target, casting="unsafe")
        return
    selection = select(view, items, writing=True)
    others = [transfer.apart_from(view, transfer.broadcast(x, selection.shape)) for x in others]
    if 0 in selection.shape:
        return
    if ufunc is np.power:  # A negative exponent is an error, which must come before any write.
        ufunc(np.ones(1, np.int8), np.array([extremes(others[0])[0]]))
    compiled = len(others) == 1 and ufunc.__name__ in FORMULAS and not view.element.boolean
    compiled = compiled and np.can_cast(elementwise.probe(others[0]).dtype, np.int64)
    flat, first = selection.flat()
    for region, steps in selection.pieces(flat.strides[0], whole_rows=False):
        steps += first
        parts = [blocks.part(x, region) for x in others]
        if compiled:
            _apply_in_kernel(ufunc.__name__, flat, steps, parts[0])
        else:
            values = [transfer.unpack(x) if isinstance(x, View) else x for x in parts]
            _apply_in_rounds(ufunc, flat, steps.ravel(), [x.ravel() for x in values])


def _apply_in_kernel(formula: str, flat: View, steps: NDArray[np.int64], operand: blocks.Array) -> None:
    def kernel(indices: View, values: View | Constant) -> None:
        cpu.scatter_in_order(flat, indices, values, formula)

    scatter.feed(steps, operand, flat.element, "wrap", kernel)


def _apply_in_rounds(ufunc: np.ufunc, flat: View, steps: NDArray[np.int64], operands: list[NDArray[Any]]) -> None:
    """Round ``k`` applies each element's ``k``-th occurrence, so that every step wraps before the next."""
    order = np.argsort(steps, kind="stable")
    ordered = steps[order]
    rounds = np.arange(steps.size) - np.searchsorted(ordered, ordered)
    by_round = order[np.argsort(rounds, kind="stable")]
    for chosen in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        values = scatter.gather(flat, steps[chosen], mode="drop")
        ufunc(values, *(operand[chosen] for operand in operands), out=values, casting="unsafe")
        scatter.store_checked(flat, steps[chosen], values, "wrap")
