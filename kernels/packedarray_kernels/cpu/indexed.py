"""Kernels that reach single elements through the emulation: scatter, gather, and one at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from ..backend import Constant
from ..core.builder import Value
from ..core.element import Element
from ..core.view import Placement, Store, View, merge_axes
from ..emit.access import Access
from ..formulas import FORMULAS
from .jit import Kernel, kernel
from .team import piece_length, shared_kernel
from .vectors import Pointer, VectorBuilder

# How many indices ahead to prefetch: enough to keep the memory system's queues full.
_AHEAD = 64
_LEAST_PER_THREAD = 8192
# Two words cannot be swapped at once, so "cas" scatters that may straddle take turns.
_straddling_cas = threading.Lock()


@contextmanager
def _each_position(
    start: Value,
    stop: Value,
    words: Pointer,
    layout: Pointer,
    indices: Pointer,
    index_stride: Value,
    index: Element,
    flat: bool,
) -> Iterator[tuple[Value, Value]]:
    """Loop over ``k`` and the bit position of ``indices[k]``, which is -1 if that is out of range.

    ``layout`` has the offset, size and number of axes, then lengths and strides, innermost first.
    """
    b, offset, size, stride = words.builder, layout[0], layout[1], layout[4]
    ring = b.stack(8 * _AHEAD)
    with b.loop(start, stop + _AHEAD) as ahead:
        slot = ahead & _AHEAD - 1
        position = ring[slot]
        with b.when(ahead < stop):
            at = (indices + ahead * index_stride).load(index.bits).resize(64, signed=index.signed)
            if index.signed:
                at += at.ashr(63) & size
            bit = b.variable(offset + at * stride if flat else offset)
            if not flat:
                rest = b.variable(at)
                with b.loop(3, layout[2] * 2 + 3, 2) as axis:
                    bit.value += rest.value % layout[axis] * layout[axis + 1]
                    rest.value //= layout[axis]
            (words + (bit.value >> 3)).prefetch()
            ring[slot] = at.less(size, signed=False).select(bit.value, -1)
        with b.when(ahead - _AHEAD >= start):
            yield ahead - _AHEAD, position


def _gather(
    b: VectorBuilder,
    start: Value,
    stop: Value,
    words: Pointer,
    layout: Pointer,
    indices: Pointer,
    index_stride: Value,
    values: Pointer,
    value_stride: Value,
    access: Access,
    index: Element,
    flat: bool,
    value: Element,
) -> None:
    with _each_position(start, stop, words, layout, indices, index_stride, index, flat) as (k, position):
        loaded = b.variable(0)
        with b.when(position >= 0):
            loaded.value = access.load(words.words(), position)
        result = loaded.value.ne(0) if value.boolean else loaded.value
        (values + k * value_stride).store(result.resize(value.bits))


def _scatter(
    b: VectorBuilder,
    start: Value,
    stop: Value,
    words: Pointer,
    layout: Pointer,
    indices: Pointer,
    index_stride: Value,
    values: Pointer,
    value_stride: Value,
    access: Access,
    index: Element,
    flat: bool,
    value: Element,
    how: Store,
    formula: str | None,
) -> None:
    with (
        _each_position(start, stop, words, layout, indices, index_stride, index, flat) as (k, position),
        b.when(position >= 0),
    ):
        raw = (values + k * value_stride).load(value.bits)
        stored = (raw.ne(0) if value.boolean else raw).resize(64, signed=value.signed)
        if formula:
            stored = FORMULAS[formula](True, access.load(words.words(), position), stored)
        access.store(words.words(), position, stored, how)


def _run(
    emit: Callable[..., None],
    packed: View,
    indices: View,
    values: View | Constant,
    least: int,
    *how: str | None,
) -> None:
    if isinstance(values, Constant):
        values = View(np.array([values.value], np.int64), Element("i", 64), indices.shape, (0,))
    lengths, strides = merge_axes(packed.shape, packed.strides)
    axes = list(zip(lengths, strides, strict=True))[::-1] or [(1, 0)]
    layout = np.array([packed.offset, packed.size, len(axes), *(number for axis in axes for number in axis)])
    access = Access(packed.element, packed.placement)
    compiled = shared_kernel(emit, access, indices.element, len(axes) == 1, values.element, *how)
    arguments = packed.data, layout, indices.data, indices.strides[0] // 8, values.data, values.strides[0] // 8
    compiled(indices.size, piece_length(indices.size, least, 64), arguments)


def gather(values: View, source: View, indices: View) -> None:
    _run(_gather, source, indices, values, _LEAST_PER_THREAD)


def scatter(target: View, indices: View, values: View | Constant, store: Store) -> None:
    exclusive = store == "cas" and target.placement == "straddling"
    least = indices.size if exclusive or store == "plain" else _LEAST_PER_THREAD
    with _straddling_cas if exclusive else nullcontext():
        _run(_scatter, target, indices, values, least, store, None)


def scatter_in_order(target: View, indices: View, values: View | Constant, formula: str | None = None) -> None:
    """Store each value in turn, or else what one of `FORMULAS` makes of the element and the value."""
    _run(_scatter, target, indices, values, indices.size, "cas", formula)


def _store(b: VectorBuilder, words: Pointer, position: Value, value: Value, access: Access) -> None:
    access.store(words.words(), position, value)


def store_kernel(view: View) -> Kernel:
    """A function of ``(words, bit position, value)``."""
    return kernel(_store, Access(view.element, view.placement))


def _atomic(
    b: VectorBuilder, words: Pointer, position: Value, first: Value, second: Value, access: Access, name: str
) -> Value:
    return access.atomic(words.words(), position, name, *([first, second] if name == "cas" else [first]))


def atomic_kernel(element: Element, placement: Placement, name: str) -> Kernel:
    """A function of ``(words, bit position, operand, second operand)`` that gives the old value."""
    access = Access(element, placement).require_atomic(name)
    return kernel(_atomic, access, name)
