"""List the true elements of a mask, in C order: one pass counts them, and a second writes them out.

A warp takes a stretch of the mask. The host waits only for the total, which it needs to allocate the result.
"""

from __future__ import annotations

import math

import numpy as np

from ..core.builder import Value
from ..core.device import View
from ..core.element import BOOL, INDEX, Element
from ..core.expression import array, convert
from ..core.layout import WORD_BITS
from . import folds
from .arrays import DeviceArray, empty
from .gpu import Gpu
from .launch import Launch, Section, remembered
from .layout import Footprint, Traversal, describe, footprints
from .memory import download
from .operands import Cursor, load
from .steps import Step, formula_of
from .streams import Turn
from .thread import WARP_SIZE, Thread

_INT64 = np.dtype(np.int64)
# In one round, each lane of a warp makes a word of flags.
_ROUND = WARP_SIZE * WORD_BITS


def find(gpu: Gpu, mask: View) -> DeviceArray:
    if not mask.size:
        return empty(gpu, (0,), _INT64)
    (footprint,), origin = footprints([mask])
    warps, counting, listing = _planned(gpu, mask.element, footprint)
    counts = empty(gpu, (warps,), _INT64)
    with Turn(gpu, (mask,)):
        counting.start([counts.pointer, 0, *origin])
    listed = View(counts, mask.device.form(INDEX, False), (warps,), (INDEX.bits,))
    total = int(download(folds.run(gpu, "add", formula_of(array(0, INDEX)), (listed,), (warps,), 1, _INT64)))
    found = empty(gpu, (total,), _INT64)
    if total:
        with Turn(gpu, (mask,)):
            listing.start([counts.pointer, found.pointer, *origin])
    return found


@remembered
def _planned(gpu: Gpu, element: Element, footprint: Footprint) -> tuple[int, Launch, Launch]:
    assert footprint
    geometry = describe(footprint[0], [element], [footprint]).merged(len(footprint[0]))
    size = math.prod(geometry.shape)
    stretch = -(-size // (gpu.resident_threads // 2 // WARP_SIZE * _ROUND)) * _ROUND
    warps, (words, least_tail) = -(-size // stretch), geometry.in_groups_from_start(WORD_BITS)
    arguments = [size, stretch, size - least_tail, *geometry.arguments]
    counting, listing = (
        Launch(gpu, Section(_scan, (geometry.walk, words, writes), warps * WARP_SIZE, arguments))
        for writes in (False, True)
    )
    return warps, counting, listing


def _scan(thread: Thread, walk: Traversal, words: Traversal | None, writes: bool) -> None:
    """A warp stores its count, or fills its part of the results. A dense mask is read in ``words`` where they fit."""
    size, stretch, end_of_words, warp = *(thread.argument() for _ in range(3)), thread.index // WARP_SIZE
    counts, results, memory = thread.origin() // 8, thread.origin() // 8, thread.memory(64)
    cursor, lane = Cursor(thread, walk), thread.lane.resize(64)

    def flags_from(first: Value) -> Value:
        flags, rest = thread.variable(thread.constant(0, WORD_BITS)), thread.variable(first)
        if words:
            truth = formula_of(convert(array(0, walk.operands[0].element), BOOL))
            with thread.when(first + WORD_BITS <= end_of_words):
                step = Step(thread, truth, words.operands, WORD_BITS, False)
                (flags.value,), rest.value = step.packed(truth.root, cursor.locate(first)), size
        with thread.loop(rest.value, (first + WORD_BITS).minimum(size)) as index:
            is_true = load(thread, walk.operands[0], cursor.locate(index)[0]).ne(0)
            flags.value |= is_true.resize(WORD_BITS) << index - first
        return flags.value

    with thread.when(warp * stretch < size):
        total = thread.variable(0)
        if writes:
            with thread.loop(lane, warp, WARP_SIZE) as earlier:
                total.value += memory.load(counts + earlier)
            total.value = _sum_over_warp(thread, total.value)
            # This bound holds even if another stream has set more elements since they were counted.
            bound = total.value + memory.load(counts + warp)
        with thread.loop(warp * stretch, (warp * stretch + stretch).minimum(size), _ROUND) as first:
            flags = flags_from(first + lane * WORD_BITS)
            if not writes:
                total.value += thread.count_ones(flags).resize(64)
            else:
                # The warp takes each word that has a flag set, a lane to a bit, so that its stores are neighbours.
                holders = thread.variable(thread.lanes_where(flags.ne(0)))
                with thread.repeat_while(lambda: holders.value.ne(0)):
                    holder = thread.count_trailing_zeros(holders.value)
                    word = thread.value_in_lane(flags, holder)
                    place = total.value + thread.count_ones(word & thread.earlier_lanes).resize(64)
                    with thread.when((word >> thread.lane & 1).ne(0) & (place < bound)):
                        memory.store(results + place, first + holder.resize(64) * WORD_BITS + lane)
                    total.value += thread.count_ones(word).resize(64)
                    holders.value &= holders.value - 1
        if not writes:
            count = _sum_over_warp(thread, total.value)
            with thread.when(thread.lane.eq(0)):
                memory.store(counts + warp, count)


def _sum_over_warp(thread: Thread, value: Value) -> Value:
    for distance in (16, 8, 4, 2, 1):
        value += thread.value_in_lane(value, thread.lane ^ distance)
    return value
