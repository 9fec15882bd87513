"""Scatter and gather: a thread for each index, running the emulation's store or load."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

from ..backend import Constant
from ..core import emulation
from ..core.builder import Value
from ..core.view import WORD_BITS, Store, View
from .elementwise import convert
from .launch import Launch, remembered, threads_sharing
from .layout import Layout, Operand, Walk, describe
from .operands import Cursor, load, store, write_word
from .runtime import Gpu
from .steps import cast
from .streams import in_turn
from .thread import WARP_SIZE, Thread


def gather(values: View, source: View, indices: View) -> None:
    if source.size:
        _run(source, indices, values, None)
    else:
        convert(values, Constant(0, source.element), "wrap")


def scatter(target: View, indices: View, values: View | Constant, store: Store) -> None:
    _run(target, indices, values, store)


def _run(array: View, indices: View, values: View | Constant, how: Store | None) -> None:
    (indexed, origin), (lists, origins) = describe(array), describe(indices, values)
    with in_turn(array, indices, values) as gpu:
        for launch in _plan(gpu, indexed, lists, how):
            launch(*origin, *origins)


@remembered
def _plan(gpu: Gpu, indexed: Layout, lists: Layout, how: Store | None) -> list[Launch]:
    """The launches of a scatter, or of a gather if there is no store."""
    indexed = indexed.merged(len(indexed.axes))
    walks, fixed = ((indexed.walk, lists.walk), [math.prod(indexed.shape), *indexed.arguments, *lists.arguments])
    threads = 1 if how == "plain" else threads_sharing(gpu, lists.shape[0])
    if how is None:
        return [Launch(gpu, _gather, walks, threads, fixed)]
    launches = [Launch(gpu, _scatter, (*walks, how), threads, fixed)]
    if how == "cas" and indexed.walk.operands[0].placement == "straddling" and not lists.constants[1]:
        launches.append(Launch(gpu, _mend_straddlers, walks, threads, fixed))
    return launches


class _Items:
    """An indexed array, and the lists of indices and values."""

    def __init__(self, thread: Thread, indexed: Walk, lists: Walk) -> None:
        self._thread, self._size = thread, thread.argument()
        self._indexed, self._lists = Cursor(thread, indexed), Cursor(thread, lists)
        (self.array,), (self._indices, self.values) = indexed.operands, lists.operands
        self.count = self._lists.shape[0]

    def locate(self, item: Value) -> tuple[Value, Value, Value]:
        """Whether an item's index is in range, the position that it selects, and that of its value."""
        index_position, value_position = self._lists.locate(item)
        signed = self._indices.element.signed
        index = load(self._thread, self._indices, index_position).resize(64, signed=signed)
        if signed:
            index += index.ashr(63) & self._size
        return index.less(self._size, signed=False), self._indexed.locate(index)[0], value_position

    def value_to_store(self, position: Value) -> Value:
        return cast(self._thread, load(self._thread, self.values, position), self.values.element, self.array.element)


def _gather(thread: Thread, indexed: Walk, lists: Walk) -> None:
    items = _Items(thread, indexed, lists)
    with thread.share_of(items.count) as item:
        in_range, position, value_position = items.locate(item)
        value = thread.variable(thread.constant(0, max(WORD_BITS, items.array.element.bits)))
        with thread.when(in_range):
            value.value = load(thread, items.array, position)
        store(
            thread, items.values, value_position, cast(thread, value.value, items.array.element, items.values.element)
        )


def _scatter(thread: Thread, indexed: Walk, lists: Walk, how: Store) -> None:
    items = _Items(thread, indexed, lists)
    merges = how != "plain" and items.array.placement == "contained"
    loop: AbstractContextManager[Value]
    if how == "plain":
        loop = thread.loop(0, thread.index.eq(0).select(items.count, 0))
    else:
        # The lanes past the end stay in the loop, because the others exchange values with them.
        loop = thread.share_of((items.count + (WARP_SIZE - 1)) & -WARP_SIZE)
    with loop as item:
        in_range, position, value_position = items.locate(item.minimum(items.count - 1))
        active, value = in_range & (item < items.count), items.value_to_store(value_position)
        if merges:
            # Word 0 is never mapped, nor are the 31 after it, so an idle lane matches nobody.
            word_index = active.select(position // WORD_BITS, thread.lane.resize(64))
            hint = word_index.resize(WORD_BITS)
            crowded = thread.in_any_lane(hint.eq(thread.value_in_lane(hint, thread.lane ^ 1)))
            with thread.when(crowded):
                _store_together(thread, items.array, active, word_index, position, value, how)
            active &= ~crowded
        with thread.when(active):
            store(thread, items.array, position, value, how)


def _store_together(
    thread: Thread, array: Operand, active: Value, word_index: Value, position: Value, value: Value, how: Store
) -> None:
    """The lanes that store to one word pass their elements to the first of them, which writes once."""
    shift = (position % WORD_BITS).resize(WORD_BITS)
    mask = thread.variable(shift.like(array.element.mask) << shift)
    bits = thread.variable(value << shift & mask.value)
    peers = thread.lanes_matching(word_index)
    # Peers form a linked list, which 32 ends. In each round a lane absorbs its successor and takes over its
    # link, so the stretch of the list that it holds doubles. The later of two values for an element wins.
    link = thread.variable(thread.count_trailing_zeros(peers & peers.like(-2) << thread.lane))
    with thread.repeat_while(lambda: thread.in_any_lane(link.value < WARP_SIZE)):
        # A lane at the end of its list absorbs itself, which changes nothing.
        successor = (link.value < WARP_SIZE).select(link.value, thread.lane)
        their_mask, their_bits, link.value = (thread.value_in_lane(v.value, successor) for v in (mask, bits, link))
        bits.value = bits.value & ~their_mask | their_bits
        mask.value |= their_mask
    with thread.when(active & (peers & thread.earlier_lanes).eq(0)):
        write_word(thread, word_index, mask.value, bits.value, how)


def _mend_straddlers(thread: Thread, indexed: Walk, lists: Walk) -> None:
    """After a scatter, make both words of an element come from the same one of its duplicate writers.

    The low parts are settled. Only the writers whose low part survived write their high part again.
    """
    items = _Items(thread, indexed, lists)
    element, memory = items.array.element, thread.memory()
    with thread.share_of(items.count) as item:
        in_range, position, value_position = items.locate(item)
        index, shift = position // WORD_BITS, (position % WORD_BITS).resize(WORD_BITS)
        with thread.when(in_range & (shift > WORD_BITS - element.bits)):
            field, low_bits = items.value_to_store(value_position) & element.mask, WORD_BITS - shift
            with thread.when((memory.load(index) >> shift).eq(field << shift >> shift)):
                emulation.write_bits(memory, index + 1, field.like(element.mask) >> low_bits, field >> low_bits, "cas")
