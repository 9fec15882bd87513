"""``ufunc.at``: applying an operation in place once for each index, duplicates included."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.backend import Constant
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import View
from packedarray_kernels.formulas import FORMULAS

from .. import _layout
from .._device import cpu, require_host
from . import blocks, elementwise, scatter, transfer
from .selection import Selection, is_array, parse, select
from .values import extremes, require_writeable


def at(ufunc: np.ufunc, view: View, key: Any, *operands: Any) -> None:
    require_writeable(view)
    require_host("ufunc.at", view, *operands)
    others = [elementwise.as_typed(x) for x in operands]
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
    if _is_compiled(ufunc, others):
        for flat, steps, (operand,) in _pieces(selection, others):
            _apply_in_kernel(ufunc.__name__, flat, steps, operand)
        return
    # An error may come at any step. If one is possible, they are all tried on a copy first.
    integers = all(elementwise.probe(x).dtype.kind in "iub" for x in others)
    if ufunc is np.power or not integers or elementwise.warnings_raise():
        _apply_unpacked(ufunc, select(transfer.copy(view), items), others)
    _apply_unpacked(ufunc, selection, others)


def _is_compiled(ufunc: np.ufunc, operands: list[Any]) -> bool:
    if len(operands) != 1 or ufunc.__name__ not in FORMULAS:
        return False
    dtype = elementwise.probe(operands[0]).dtype
    # NumPy mixes uint64 with signed integers in floats, which agree with the kernel only on small values.
    return np.can_cast(dtype, np.int64) or (dtype.kind == "u" and extremes(operands[0])[1] < 1 << 20)


def _pieces(selection: Selection, operands: list[Any]) -> Iterator[tuple[View, NDArray[np.int64], list[Any]]]:
    for region, flat, steps in selection.flat_pieces():
        yield flat, steps, [blocks.part(x, region) for x in operands]


def _apply_unpacked(ufunc: np.ufunc, selection: Selection, operands: list[Any]) -> None:
    for flat, steps, parts in _pieces(selection, operands):
        values = [transfer.unpack(x) if isinstance(x, View) else x for x in parts]
        _apply_in_rounds(ufunc, flat, steps.ravel(), [x.ravel() for x in values])


def _apply_in_kernel(formula: str, flat: View, steps: NDArray[np.int64], operand: blocks.Array) -> None:
    def kernel(indices: View, values: View | Constant) -> None:
        cpu.scatter_in_order(flat, indices, values, formula)

    scatter.feed(steps, operand, Element("i", 64), "wrap", kernel)


def _apply_in_rounds(ufunc: np.ufunc, flat: View, steps: NDArray[np.int64], operands: list[NDArray[Any]]) -> None:
    """Round ``k`` applies each element's ``k``-th occurrence, so that every step wraps before the next."""
    order = np.argsort(steps, kind="stable")
    ordered = steps[order]
    rounds = np.arange(steps.size) - np.searchsorted(ordered, ordered)
    by_round = order[np.argsort(rounds, kind="stable")]
    for chosen in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        values = scatter.gather(flat, steps[chosen], mode="drop")
        values = elementwise.fitted(ufunc(values, *(operand[chosen] for operand in operands)), flat.element)
        scatter.store_checked(flat, steps[chosen], values, "wrap")
