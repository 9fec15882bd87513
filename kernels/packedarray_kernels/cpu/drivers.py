"""The two loops that feed *steps* with any layout.

A step is a small vector loop for one operation at one width, on dense streams that start on a byte. The
drivers hand it the arrays themselves where they are already so, and staged copies of a few kilobytes
elsewhere. They are compiled once, and call steps by address.

A step may work on up to ``GROUP - 1`` elements past its count, and read ``OVERREAD`` bytes past those.
"""

from __future__ import annotations

from ..core.builder import Value
from .codec import OVERREAD
from .jit import call_address
from .staging import STREAM, Operand, copies
from .vectors import Pointer, VectorBuilder

GROUP = 512
CHUNK_BYTES = 8192
_BUFFER_BYTES = CHUNK_BYTES + GROUP * 4 + 64


def chunk_length(bits: int) -> int:
    """How many elements a buffer takes."""
    return CHUNK_BYTES * 8 // (bits * GROUP) * GROUP


def _round_up(count: Value, multiple: int) -> Value:
    return (count + (multiple - 1)) & -multiple


def _as_table(b: VectorBuilder, *operands: tuple[Pointer | Value, ...]) -> Pointer:
    """Arguments laid out in rows of four, so that one copy of the staging code serves them all in a loop."""
    table = b.stack(32 * len(operands))
    for k, operand in enumerate(operands):
        for j, field in enumerate(operand):
            table[4 * k + j] = field.address if isinstance(field, Pointer) else field
    return table


def map_driver(
    b: VectorBuilder,
    start: Value,
    stop: Value,
    state: Pointer,
    step: Value,
    chunk: Value,
    mode: Value,
    source_count: Value,
    rows: Pointer,
    rows_of: Value,
    target: Pointer,
    target_layout: Pointer,
    target_offset: Value,
    first: Pointer,
    first_layout: Pointer,
    first_offset: Value,
    second: Pointer,
    second_layout: Pointer,
    second_offset: Value,
    third: Pointer,
    third_layout: Pointer,
    third_offset: Value,
) -> None:
    """Call ``step(target, first, second, third, count, state, streaming)`` over a range of flat indices.

    Sources are padded with zeros. A target of no bits is absent. ``rows`` is the offset table of the target if
    ``rows_of`` is 0, and of the first source if it is 1.
    """
    null = b.constant(0, 64)
    out = Operand(target, target_layout, target_offset, b.pointer(rows_of.eq(0).select(rows.address, 0)))
    sources = _as_table(
        b,
        (first, first_layout, first_offset, rows_of.eq(1).select(rows.address, 0)),
        (second, second_layout, second_offset, null),
        (third, third_layout, third_offset, null),
    )
    buffers, streams = b.stack(4 * _BUFFER_BYTES), b.stack(3 * 8)
    out_buffer = buffers + 3 * _BUFFER_BYTES
    with b.loop(start, stop, chunk) as index:
        count = chunk.minimum(stop - index)
        padded = _round_up(count, GROUP)
        whole = padded.eq(count)
        with b.loop(0, source_count) as k:
            row = sources + k * 32
            source = Operand(b.pointer(row[0]), b.pointer(row[1]), row[2], b.pointer(row[3]))
            here = source.locate(index)
            readable = (here.left_in_run - count) * source.bits >= OVERREAD * 8
            with b.either(whole & readable & (here.bit & 7).eq(0)) as (direct, staged):
                with direct:
                    streams[k] = (source.words + (here.bit >> 3)).address
                with staged:
                    buffer = buffers + k * _BUFFER_BYTES
                    with b.loop(source.read(buffer, index, count), padded * source.bits >> 5) as word:
                        buffer.words().store(word, b.constant(0, 32))
                    streams[k] = buffer.address
        here = out.locate(index)
        address = (out.words + (here.bit >> 3)).address
        owned = whole & (here.left_in_run >= count) & (here.bit & 7).eq(0) & copies(mode)
        call_address(
            b,
            step,
            b.pointer(owned.select(address, out_buffer.address)),
            *(b.pointer(streams[k]) for k in range(3)),
            count,
            state,
            (owned & (address & 15).eq(0) & mode.eq(STREAM)).resize(64),
        )
        with b.when(~owned & out.bits.ne(0)):
            out.write(out_buffer, index, count, mode)
    with b.when(mode.eq(STREAM)):
        b.ir.fence("seq_cst")  # Streaming stores are not otherwise ordered with what follows.


def fold_driver(
    b: VectorBuilder,
    start: Value,
    stop: Value,
    results: Pointer,
    piece: Value,
    piece_bytes: Value,
    result_bytes: Value,
    state: Pointer,
    step: Value,
    chunk: Value,
    length: Value,
    source_count: Value,
    first: Pointer,
    first_layout: Pointer,
    first_offset: Value,
    second: Pointer,
    second_layout: Pointer,
    second_offset: Value,
) -> None:
    """Fold rows of ``length`` elements, over a range of flat indices.

    Calls ``step(results, first, first_pitch, second, second_pitch, rows, count, row, column, state)`` on several
    short rows, or on a part of a long one. Pitches are in bytes, and what follows a row is arbitrary. Threads
    that share rows get results of their own: those of each ``piece`` of the indices are ``piece_bytes`` further on.
    """
    sources = _as_table(b, (first, first_layout, first_offset), (second, second_layout, second_offset))
    buffers, streams = b.stack(2 * _BUFFER_BYTES), b.stack(4 * 8)
    position = b.variable(start)
    with b.repeat_while(lambda: position.value < stop):
        index = position.value
        row, column = index // length, index % length
        count = chunk.minimum(length - column).minimum(stop - index)
        pitch = _round_up(count * first_layout[0], 256) >> 3
        rows = count.eq(length).select(((stop - index) // length).minimum(pitch.like(CHUNK_BYTES) // pitch), 1)
        with b.loop(0, source_count) as k:
            entry = sources + k * 32
            source = Operand(b.pointer(entry[0]), b.pointer(entry[1]), entry[2])
            here = source.locate(index)
            stride = rows.eq(1).select(rows.like(0), source.stride)
            regular = (here.left_in_run >= count) & (here.runs_left_on_axis >= rows)
            reach = here.bit + (stride * (rows - 1)).maximum(0) + _round_up(count, GROUP) * source.bits
            in_place = regular & ((here.bit | stride) & 7).eq(0) & (reach + OVERREAD * 8 <= source.end)
            with b.either(in_place) as (direct, staged):
                with direct:
                    streams[k * 2] = (source.words + (here.bit >> 3)).address
                    streams[k * 2 + 1] = stride.ashr(3)
                with staged:
                    buffer, repeated = buffers + k * _BUFFER_BYTES, regular & stride.eq(0)
                    with b.loop(0, repeated.select(rows.like(1), rows)) as r:
                        source.read(buffer + r * pitch, index + r * length, count)
                    streams[k * 2] = buffer.address
                    streams[k * 2 + 1] = repeated.select(pitch.like(0), pitch)
        out = results + (start // piece * piece_bytes + row * result_bytes)
        inputs = b.pointer(streams[0]), streams[1], b.pointer(streams[2]), streams[3]
        call_address(b, step, out, *inputs, rows, count, row, column, state)
        position.value = index + rows * count
