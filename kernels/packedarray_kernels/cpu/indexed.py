"""Kernels that reach single elements through the emulation: scatter, gather, and one at a time."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from ..core.builder import Value
from ..core.device import View
from ..core.element import INDEX, Element
from ..core.layout import StoreMode, merge_axes
from ..core.operations import OPERATIONS
from ..core.programs import Atomic, Operands, Plan, Program, Refused, Scatter
from ..emit.access import Access
from .objects import Object, new_integer, python_function
from .team import shared_kernel
from .vectors import Pointer, VectorBuilder

# How many indices ahead to prefetch: enough to keep the memory system's queues full.
_AHEAD = 64
_LEAST_PER_THREAD = 8192  # Fewer take less time than waking a thread.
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
    how: StoreMode,
    operation: str | None,
) -> None:
    with (
        _each_position(start, stop, words, layout, indices, index_stride, index, flat) as (k, position),
        b.when(position >= 0),
    ):
        raw = (values + k * value_stride).load(value.bits)
        stored = (raw.ne(0) if value.boolean else raw).resize(64, signed=value.signed)
        if operation:
            stored = OPERATIONS[operation].on_values(True, access.load(words.words(), position), stored)
        access.store(words.words(), position, stored, how)


def _run(emit: Callable[..., None], operands: Operands, in_parallel: bool, *how: str | None) -> None:
    packed, indices, values = operands
    lengths, strides = merge_axes(packed.shape, packed.strides)
    axes = list(zip(lengths, strides, strict=True))[::-1] or [(1, 0)]
    layout = np.array([packed.offset, packed.size, len(axes), *[number for axis in axes for number in axis]])
    if isinstance(values, View):
        element, listed = values.element, (values.data, values.strides[0] // 8)
    else:
        element, listed = INDEX, (np.array([values], np.int64), 0)
    access, (count,) = Access(packed.element, packed.placement), indices.shape
    compiled = shared_kernel(emit, access, indices.element, len(axes) == 1, element, *how)
    most_pieces = count // _LEAST_PER_THREAD if in_parallel else 1
    compiled(count, most_pieces, (packed.data, layout, indices.data, indices.strides[0] // 8, *listed))


def gather(operands: Operands) -> None:
    _run(_gather, operands, True)


def scatter(program: Scatter, operands: Operands) -> None:
    exclusive = program.mode == "cas" and operands[0].placement == "straddling"
    in_parallel = not (exclusive or program.operation or program.mode == "plain")
    with _straddling_cas if exclusive else nullcontext():
        _run(_scatter, operands, in_parallel, program.mode, program.operation)


def _atomic(b: VectorBuilder, bound: Pointer, operands: Pointer, name: str, element: Element) -> Value:
    given = Object(operands)
    words, position, first = given[0].slot(View, "data").data.words(), given[1].integer(), given[2].integer()
    if name != "store":
        numbers = [first, given[3].integer()] if name == "cas" else [first]
        return new_integer(Access(element, "contained").atomic(words, position, name, *numbers)).at.address
    can_be_whole = element.bits in (8, 16, 32)
    with b.either((position % element.bits).eq(0) & int(can_be_whole)) as (whole, shared):
        with whole:
            Access(element, "whole" if can_be_whole else "straddling").store(words, position, first)
        with shared:
            Access(element, "straddling").store(words, position, first)
    return Object(bound).kept().at.address


def compile_atomic(program: Atomic) -> Plan:
    return python_function(None, _atomic, program.name, program.element)


def compile_indexed(program: Program, refused: Refused) -> Plan:
    if isinstance(program, Atomic):
        return compile_atomic(program)
    return functools.partial(scatter, program) if isinstance(program, Scatter) else gather
