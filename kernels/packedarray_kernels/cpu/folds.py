"""The entry that reduces an expression: it makes the results, and feeds a step with rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.builder import Value
from ..core.layout import MAX_BITS
from ..core.programs import Plan, Refusal, Refused
from . import team
from .calls import (
    ARRAY,
    BUFFER_BYTES,
    CHUNK_BYTES,
    FEW_ELEMENTS,
    GROUP,
    PIECE_MULTIPLE,
    Call,
    Rule,
    Settings,
    Work,
    each_array,
)
from .codec import OVERREAD
from .fold_steps import fold_step
from .jit import define_function, function_address
from .objects import new_integer, new_tuple
from .vectors import Pointer, Slot, VectorBuilder, round_up

SCRATCH_RESULTS = 1 << 19  # The most 64-bit results that a call may make only to combine or to narrow them.
_INT64 = np.dtype(np.int64)
_PITCH_BITS = 256  # Staged rows start on a vector.
_ROWS_FOR_ALL = 64  # With this many rows, threads can keep busy without sharing any.


class FoldSettings(Settings):
    """``step(results, streams, rows, count, row, column)`` adds several short rows, or a part of a long one.

    Each operand has two slots in ``streams``: its address or value, and the bytes between its rows. What follows a
    row is arbitrary. A row has ``bins`` 64-bit results, or with 0 one and no axis for it. It stops at ``settled``, if
    that is not ``identity``. With ``whole_rows`` it is never shared between threads.

    More than ``most_results``, or columns of ``most_across`` elements, are refused. Python functions finish the work:
    ``as_scalar`` of an integer, ``as_array`` of the results, or ``combine`` of each thread's along a first axis.
    """

    axes, leader, widest_bits, bins, identity, settled = Slot(), Slot(), Slot(), Slot(), Slot(), Slot()
    whole_rows, most_results, most_across = Slot(), Slot(), Slot()
    int64, as_scalar, as_array, combine = Slot(), Slot(), Slot(), Slot()


class _FoldWork(Work):
    """Threads that share rows get results of their own: those of each ``piece`` are ``piece_bytes`` further on."""

    results, row_length, piece, piece_bytes = Slot(), Slot(), Slot(), Slot()


def bind_fold(
    step: tuple[Hashable, ...],
    rules: Sequence[Rule],
    refused: Refused,
    axes: int | None,
    dtype: np.dtype[Any] = _INT64,
    combine: np.ufunc = np.add,
    **settings: Any,
) -> Plan:
    """A plan for one of `fold_steps` and its specialisation. By default it sums, and refuses no size."""
    arrays = [slot for slot, rule in enumerate(rules) if rule.kind == ARRAY]

    def cast(results: NDArray[np.int64]) -> Any:
        return results.view(dtype) if dtype == np.uint64 else results.astype(dtype, copy=False)

    def as_scalar(result: int) -> Any:
        try:
            return dtype.type(result)
        except OverflowError:
            return cast(np.array(result))[()]

    holds_all = combine is not np.add or dtype == _INT64
    defaults = {
        "step": function_address(fold_step, *step),
        "axes": -1 if axes is None else axes,
        "leader": arrays[0],
        "widest_bits": max(rules[slot].bits for slot in arrays),
        **dict.fromkeys(("bins", "identity", "settled", "whole_rows"), 0),
        **dict.fromkeys(("most_results", "most_across"), MAX_BITS),
        "int64": _INT64,
        "as_scalar": (np.False_, np.True_).__getitem__
        if dtype.kind == "b" and holds_all
        else dtype.type
        if holds_all
        else as_scalar,
        "as_array": cast,
        "combine": lambda copies: cast(np.asarray(combine.reduce(copies)))[()],
    }
    return FoldSettings.bind(fold_entry, rules, refused, **defaults | settings)


def fold_entry(b: VectorBuilder, bound: Pointer, operands: Pointer) -> Value:
    settings, work = FoldSettings.of(bound), _FoldWork.on_stack(b)
    call, count = Call(settings, work, operands), settings.operand_count
    call.read_operands(count)
    size, joint, leader = call.broadcast(count), call.joint, work.walk(settings.leader)
    axes = (settings.axes < 0).select(joint.ndim, settings.axes)
    call.refuse_if(axes > joint.ndim, Refusal.SHAPE)
    call.refuse_if(size.eq(0), Refusal.EMPTY)
    rows = b.variable(1)
    with b.loop(axes, joint.ndim) as k:
        rows.value *= joint.given_axis(k).length
    call.follow(leader, axes)
    call.merge(count, axes)
    result_count = rows.value * settings.bins.maximum(1)
    across = (rows.value > 1) & ~leader.has_dense_rows & (size >= settings.most_across)
    call.refuse_if(across | (result_count > settings.most_results), Refusal.LARGE)

    work.row_length, work.piece, work.piece_bytes = size // rows.value, size, 0
    helpers, length, copies = b.variable(0), b.variable(size), b.variable(1)
    with b.when(size >= FEW_ELEMENTS):
        most_pieces = call.most_pieces(count, size)
        most_copies = most_pieces.minimum(size.like(SCRATCH_RESULTS) // result_count)
        shares_rows = settings.whole_rows.eq(0) & (most_copies > rows.value) & (rows.value < _ROWS_FOR_ALL)
        most_pieces = shares_rows.select(most_copies, most_pieces.minimum(rows.value))
        helpers.value = call.recruit(most_pieces)
        multiple = shares_rows.select(size.like(PIECE_MULTIPLE), work.row_length)
        length.value = team.piece_length(size, most_pieces, helpers.value, multiple)
        with b.when(shares_rows):
            work.piece, work.piece_bytes, copies.value = length.value, result_count * 8, (size - 1) // length.value + 1

    # The results' axes, from the last: the bins, those that are kept, and the copies.
    has_bins, has_copies = settings.bins.ne(0).resize(64), (copies.value > 1).resize(64)
    ndim, array = has_bins + joint.ndim - axes + has_copies, b.variable(0)
    work.results = b.stack(8).address
    with b.when(ndim.ne(0)):

        def extent(k: Value) -> Value:
            kept = joint.given_axis(k + axes - has_bins).length
            return (k < has_bins).select(settings.bins, (k < ndim - has_copies).select(kept, copies.value))

        made = settings.object(settings.empty).call(new_tuple(ndim, extent), settings.object(settings.int64).kept())
        array.value, work.results = made.address, made.data.address
    with b.loop(0, result_count * copies.value) as k:
        b.pointer(work.results)[k] = settings.identity

    piece = define_function(b, _piece)
    with b.either(size < FEW_ELEMENTS) as (few, many):
        with few:
            b.call_address(piece, 0, size, work.at)
        with many:
            team.share(b.pointer(settings.board), helpers.value, length.value, size, piece, work.at)
    with b.when(ndim.eq(0)):
        array.value = new_integer(b.pointer(work.results)[0]).address
    finish = ndim.eq(0).select(settings.as_scalar, has_copies.eq(0).select(settings.as_array, settings.combine))
    return settings.object(finish).call(settings.object(array.value)).address


def _piece(b: VectorBuilder, start: Value, stop: Value, at: Pointer) -> None:
    work = _FoldWork(at)
    settings = FoldSettings(b.pointer(work.settings))
    operand_count, length, result_bytes = settings.operand_count, work.row_length, settings.bins.maximum(1) * 8
    buffers, streams = b.stack(operand_count * BUFFER_BYTES), b.stack(operand_count * 16)
    with b.loop(0, operand_count) as k:
        streams[k * 2], streams[k * 2 + 1] = work.walk(k).start, 0
    position, own = b.variable(start), start // work.piece * work.piece_bytes
    with b.repeat_while(lambda: position.value < stop):
        index = position.value
        row, column = index // length, index % length
        count, rows = settings.chunk.minimum(length - column).minimum(stop - index), b.variable(1)
        with b.when(count.eq(length) & (stop - index > length)):
            fitting = start.like(8 * CHUNK_BYTES) // round_up(count * settings.widest_bits, _PITCH_BITS)
            rows.value = ((stop - index) // length).minimum(fitting)
        with each_array(settings, work, operand_count) as (k, source):
            here = source.locate(index)
            stride = rows.value.eq(1).select(start.like(0), source.axis(1).stride)
            regular = (here.left_in_row >= count) & (here.rows_left >= rows.value)
            reach = here.bit + (stride * (rows.value - 1)).maximum(0) + round_up(count, GROUP) * source.bits
            aligned = regular & source.has_dense_rows & ((here.bit | stride) & 7).eq(0)
            with b.either(aligned & (reach + 8 * OVERREAD <= source.readable_end)) as (direct, staged):
                with direct:
                    streams[k * 2], streams[k * 2 + 1] = here.bit >> 3, stride.ashr(3)
                with staged:
                    buffer, repeated = buffers + k * BUFFER_BYTES, regular & stride.eq(0)
                    pitch = round_up(count * source.bits, _PITCH_BITS) >> 3
                    together = (
                        regular & ~repeated
                    )  # Each row of the walk is then one of ours, so one call reads them all.
                    with b.loop(0, regular.select(start.like(1), rows.value)) as r:
                        rest = index + r * length, together.select(rows.value * count, count), together.select(pitch, 0)
                        b.call_address(settings.read, source.at, buffer + r * pitch, *rest)
                    streams[k * 2], streams[k * 2 + 1] = buffer.address, repeated.select(start.like(0), pitch)
        first_copy = b.pointer(work.results + row * result_bytes)
        b.call_address(settings.step, first_copy + own, streams, rows.value, count, row, column)
        position.value = index + rows.value * count
        # A thread that settles a row says so in the first copy. If the owner of that overwrites it, nothing is lost.
        settled = first_copy[0].eq(settings.settled) | (first_copy + own)[0].eq(settings.settled)
        with b.when(settled & settings.settled.ne(settings.identity) & (count < length)):
            first_copy[0], position.value = settings.settled, index - column + length
