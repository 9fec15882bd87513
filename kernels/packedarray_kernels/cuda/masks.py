"""List the true elements of a mask, in C order: one pass counts them, and a second writes them out."""

from __future__ import annotations

import numpy as np

from ..core.device import Ordinary, View
from .launch import launch
from .layout import Traversal, describe
from .memory import address, download, empty, upload
from .operands import Cursor, load
from .streams import in_turn
from .thread import WARP_SIZE, Thread


def find(mask: View) -> Ordinary:
    if not mask.size:
        return empty((0,), np.int64)
    geometry, origin = describe(mask.shape, [mask.element], [mask])
    geometry = geometry.merged(mask.ndim)
    with in_turn(mask) as gpu:
        rounds = -(-mask.size // gpu.resident_threads)
        warps = -(-mask.size // (rounds * WARP_SIZE))
        threads, arguments = warps * WARP_SIZE, [mask.size, rounds * WARP_SIZE, *geometry.arguments]
        counts = empty((warps,), np.int64)
        launch(gpu, _scan, (geometry.walk, False), threads, arguments, [address(counts), 0, *origin])
        bounds = np.append(0, download(counts).cumsum())
        found, uploaded = empty((int(bounds[-1]),), np.int64), upload(bounds)
        launch(gpu, _scan, (geometry.walk, True), threads, arguments, [address(uploaded), address(found), *origin])
    return found


def _scan(thread: Thread, walk: Traversal, writes: bool) -> None:
    """A warp takes a stretch of the mask. It stores its count, or fills its part of the results."""
    size, stretch, warp = thread.argument(), thread.argument(), thread.index // WARP_SIZE
    slot, results = thread.origin() // 8 + warp, thread.origin() // 8
    cursor, memory, start = Cursor(thread, walk), thread.memory(64), warp * stretch
    with thread.when(start < size):
        total = thread.variable(memory.load(slot) if writes else 0)
        with thread.loop(start, (start + stretch).minimum(size), WARP_SIZE) as first:
            index = first + thread.lane.resize(64)
            (position,) = cursor.locate(index.minimum(size - 1))
            true = load(thread, walk.operands[0], position).ne(0) & (index < size)
            true_lanes = thread.lanes_where(true)
            if writes:
                place = total.value + thread.count_ones(true_lanes & thread.earlier_lanes).resize(64)
                # The bound holds even if another stream has set more elements since they were counted.
                with thread.when(true & (place < memory.load(slot + 1))):
                    memory.store(results + place, index)
            total.value += thread.count_ones(true_lanes).resize(64)
        if not writes:
            with thread.when(thread.lane.eq(0)):
                memory.store(slot, total.value)
