"""``ufunc.at``: applying an operation in place once for each index, duplicates included."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.device import View
from packedarray_kernels.core.layout import Shape
from packedarray_kernels.core.operations import OPERATIONS

from .. import _layout
from .._planning import blocks, transfer
from .._planning.blocks import Grid
from .._planning.operands import Array, as_typed, broadcast, dtype_of, part, probe, require_writeable
from .._planning.values import extremes
from . import elementwise, scatter, selection
from .selection import Selection, is_array, on_one_axis, parse, select

# NumPy mixes uint64 with signed integers in floats, which agree with the kernel only on values below this.
_EXACT_IN_FLOATS = 1 << 20


def at(ufunc: np.ufunc, view: View, key: object, *operands: object) -> None:
    require_writeable(view)
    blocks.require_host("ufunc.at", view, *operands)
    others = [as_typed(x) for x in operands]
    ufunc.at(probe(view), [], *map(probe, others))
    items = parse(key)
    if not any(map(is_array, items)):
        target = _layout.basic_index(view, items)
        elementwise.call(ufunc, target, *(broadcast(x, target.shape) for x in others), out=target, casting="unsafe")
        return
    chosen = select(view, items, writing=True)
    chosen.check()
    shape = chosen.shape()
    others = [transfer.apart_from(view, x if not x.shape else broadcast(x, shape)) for x in others]
    if 0 in shape:
        return
    if _is_compiled(ufunc, others):
        for flat, steps, (operand,) in _pieces(chosen, shape, others):
            values = operand if operand.shape else int(blocks.values_of(operand))
            scatter.store_checked(flat, steps, values, "wrap", "cas", ufunc.__name__)
        return
    # An error may come at any step. If one is possible, they are all tried on a copy first.
    if ufunc is np.power or any(dtype_of(x).kind not in "iub" for x in others) or elementwise.warnings_raise():
        _apply_unpacked(ufunc, select(transfer.copy(view), items), shape, others)
    _apply_unpacked(ufunc, chosen, shape, others)


def _is_compiled(ufunc: np.ufunc, operands: list[Array]) -> bool:
    row = OPERATIONS.get(ufunc.__name__) if getattr(np, ufunc.__name__, None) is ufunc else None
    if len(operands) != 1 or row is None:
        return False
    dtype = dtype_of(operands[0])
    return dtype.kind in "ib" or (
        dtype.kind == "u" and (dtype.itemsize < 8 or extremes(operands[0])[1] < _EXACT_IN_FLOATS)
    )


def _pieces(chosen: Selection, shape: Shape, operands: list[Array]) -> Iterator[tuple[View, Array, list[Array]]]:
    """A 1-D view, the index in it of each element of a block of the selection, and those parts of the operands."""
    if len(chosen.view.shape) == 1 and chosen.mask is None:
        yield chosen.view, chosen.indices[0], operands
        return
    for outer, view, indices in chosen.pieces(shape):
        lengths, first, last = [s.stop - s.start for s in outer], chosen.axis, chosen.axis + len(indices.shape)
        for region in Grid(tuple(lengths), selection.INDEX_BLOCK):
            ranges = list(np.ogrid[region]) if region else []
            picked = part(indices, region[first:last])[(..., *[None] * (len(region) - last))]
            flat, steps = on_one_axis(view, 0, [*ranges[:first], picked, *ranges[last:]])
            yield flat, steps, [part(part(x, outer), region) if x.shape else x for x in operands]


def _apply_unpacked(ufunc: np.ufunc, chosen: Selection, shape: Shape, operands: list[Array]) -> None:
    for flat, steps, parts in _pieces(chosen, shape, operands):
        for region in Grid(steps.shape, selection.INDEX_BLOCK):
            places, *values = (
                blocks.values_of(part(broadcast(x, steps.shape), region)).ravel() for x in (steps, *parts)
            )
            _apply_in_rounds(ufunc, flat, places.astype(np.int64) % flat.size, values)


def _apply_in_rounds(ufunc: np.ufunc, flat: View, steps: NDArray[np.int64], operands: list[NDArray[Any]]) -> None:
    """Round ``k`` applies each element's ``k``-th occurrence, so that every step wraps before the next."""
    order = np.argsort(steps, kind="stable")
    ordered = steps[order]
    rounds = np.arange(steps.size) - np.searchsorted(ordered, ordered)
    by_round = order[np.argsort(rounds, kind="stable")]
    for chosen in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        values = scatter.gather(flat, steps[chosen], mode="drop")
        values = elementwise.fitted(ufunc(values, *(operand[chosen] for operand in operands)), flat.element)
        scatter.store_checked(flat, steps[chosen], values, "wrap", "cas")
