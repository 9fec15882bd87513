"""List the true elements of a mask, in C order: one pass counts them, and a second writes them out."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.view import Shape, View
from .launch import Launch
from .layout import Axis, Walk, describe
from .memory import address, empty, to_host, upload
from .operands import Cursor, load
from .streams import in_turn
from .thread import WARP_SIZE, Thread


def find_true(mask: View, weights: Shape) -> Any:
    """A device vector of ``sum(index * weights)`` for each true element."""
    if not mask.size:
        return empty((0,), np.int64)
    # The sum is the position of a second operand, which has the weights for strides and is never read.
    layout, (origin, _) = describe(mask, mask)
    axes = tuple(Axis(axis.length, (axis.strides[0], n)) for axis, n in zip(layout.axes, weights, strict=True))
    layout = layout._replace(offsets=(layout.offsets[0], 0), axes=axes).merged(mask.ndim)
    with in_turn(mask) as gpu:
        rounds = -(-mask.size // gpu.resident_threads)
        warps = -(-mask.size // (rounds * WARP_SIZE))
        fixed = [mask.size, rounds * WARP_SIZE, *layout.arguments]
        count, write = (Launch(gpu, _scan, (layout.walk, w), warps * WARP_SIZE, fixed) for w in (False, True))
        counts = empty((warps,), np.int64)
        count(address(counts), 0, origin, 0)
        bounds = np.append(0, to_host(counts).cumsum())
        found, uploaded = empty((int(bounds[-1]),), np.int64), upload(bounds)
        write(address(uploaded), address(found), origin, 0)
    return found


def _scan(thread: Thread, walk: Walk, writes: bool) -> None:
    """A warp takes a stretch of the mask. It stores its count, or fills its part of the results."""
    size, stretch, warp = thread.argument(), thread.argument(), thread.index // WARP_SIZE
    slot, results = thread.origin() // 8 + warp, thread.origin() // 8
    cursor, memory, start = Cursor(thread, walk), thread.memory(64), warp * stretch
    with thread.when(start < size):
        total = thread.variable(memory.load(slot) if writes else 0)
        with thread.loop(start, (start + stretch).minimum(size), WARP_SIZE) as first:
            index = first + thread.lane.resize(64)
            position, weighted_sum = cursor.locate(index.minimum(size - 1))
            true = load(thread, walk.operands[0], position).ne(0) & (index < size)
            true_lanes = thread.lanes_where(true)
            if writes:
                place = total.value + thread.count_ones(true_lanes & thread.earlier_lanes).resize(64)
                # The bound holds even if another stream has set more elements since they were counted.
                with thread.when(true & (place < memory.load(slot + 1))):
                    memory.store(results + place, weighted_sum)
            total.value += thread.count_ones(true_lanes).resize(64)
        if not writes:
            with thread.when(thread.lane.eq(0)):
                memory.store(slot, total.value)
