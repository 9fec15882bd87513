"""Scatter and gather: a thread for each index, running the emulation's store or load."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

from ..core import emulation
from ..core.builder import Value
from ..core.device import View
from ..core.element import INDEX
from ..core.layout import WORD_BITS, Shape, StoreMode
from .launch import launch, threads_sharing
from .layout import KernelOperand, Traversal, describe
from .operands import Cursor, load, store, write_word
from .steps import cast
from .streams import in_turn
from .thread import WARP_SIZE, Thread


def taken_shape(array: View, indices: View, axis: int) -> Shape:
    return array.shape[:axis] + indices.shape + array.shape[axis + 1 :]


def transfer(array: View, indices: View, values: View | int, how: StoreMode | None, axis: int | None = None) -> None:
    """Scatter, or gather if there is no store. The indices are flat, or stand for an ``axis`` as in `numpy.take`."""
    shape = indices.shape if axis is None else taken_shape(array, indices, axis)
    if 0 in shape:
        return
    indexed, origins = describe(array.shape, [array.element], [array])
    operands, size = indexed.merged(array.ndim).walk.operands, array.size
    listed = [indices, values if isinstance(values, View) or not array.element.boolean else bool(values)]
    if axis is not None:
        # A third list is the array with that axis held at 0. Each index counts from there.
        before, after = array.strides[:axis], array.strides[axis + 1 :]
        listed[0] = indices.with_layout(shape, (0,) * axis + indices.strides + (0,) * len(after), indices.offset)
        listed.append(array.with_layout(shape, before + (0,) * indices.ndim + after, array.offset))
        indexed, size = indexed._replace(axes=indexed.axes[axis : axis + 1]), array.shape[axis]
    lists, more = describe(shape, [item.element if isinstance(item, View) else INDEX for item in listed], listed)
    indexed, lists, count = indexed.merged(array.ndim), lists.merged(len(shape)), math.prod(shape)
    walks = Traversal(len(indexed.axes), 1, operands), lists.walk
    numbers = [size, count, *indexed.arguments, *lists.arguments], origins + more
    with in_turn(array, indices, values) as gpu:
        threads = 1 if how == "plain" else threads_sharing(gpu, count)
        launch(gpu, _scatter if how else _gather, (*walks, how) if how else walks, threads, *numbers)
        if how == "cas" and operands[0].placement == "straddling" and isinstance(values, View):
            launch(gpu, _mend_straddlers, walks, threads, *numbers)


class _Items:
    """An indexed array, and the lists of indices and values."""

    def __init__(self, thread: Thread, indexed: Traversal, lists: Traversal) -> None:
        self._thread, self._size, self.count = thread, thread.argument(), thread.argument()
        self._indexed, self._lists = Cursor(thread, indexed), Cursor(thread, lists)
        (self.array,), (self._indices, self.values, *_) = indexed.operands, lists.operands

    def locate(self, item: Value) -> tuple[Value, Value, Value]:
        """Whether an item's index is in range, the position that it selects, and that of its value."""
        index_position, value_position, *start = self._lists.locate(item)
        signed = self._indices.element.signed
        index = load(self._thread, self._indices, index_position).resize(64, signed=signed)
        if signed:
            index += index.ashr(63) & self._size
        return index.less(self._size, signed=False), self._indexed.locate(index, starts=start)[0], value_position

    def value_to_store(self, position: Value) -> Value:
        return cast(self._thread, load(self._thread, self.values, position), self.values.element, self.array.element)


def _gather(thread: Thread, indexed: Traversal, lists: Traversal) -> None:
    items = _Items(thread, indexed, lists)
    with thread.share_of(items.count) as item:
        in_range, position, value_position = items.locate(item)
        value = thread.variable(thread.constant(0, max(WORD_BITS, items.array.element.bits)))
        with thread.when(in_range):
            value.value = load(thread, items.array, position)
        store(
            thread, items.values, value_position, cast(thread, value.value, items.array.element, items.values.element)
        )


def _scatter(thread: Thread, indexed: Traversal, lists: Traversal, how: StoreMode) -> None:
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
    thread: Thread,
    array: KernelOperand,
    active: Value,
    word_index: Value,
    position: Value,
    value: Value,
    how: StoreMode,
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


def _mend_straddlers(thread: Thread, indexed: Traversal, lists: Traversal) -> None:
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
