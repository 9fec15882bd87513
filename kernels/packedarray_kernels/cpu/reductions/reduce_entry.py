"""The entry that reduces an expression: it makes the results, and chooses between walking rows and columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.builder import Value
from ...core.programs import Plan, Refusal, Refused
from ...core.shapes import MAX_BITS
from ..python_objects.objects import Object
from ..runtime import team
from ..runtime.jit import define_function
from ..simd.vectors import Pointer, VectorBuilder
from ..strided.call_operands import ARRAY, FEW_ELEMENTS, PIECE_MULTIPLE, Call, Rule, each_array
from ..strided.movers import LEAST_FOR_PATTERNS
from .reduce_pieces import ReduceSettings, ReduceWork, along_rows, down_columns, strip_width

SCRATCH_RESULTS = 1 << 19  # The most 64-bit results that a call may make only to combine or to narrow them.
_INT64 = np.dtype(np.int64)
_ROWS_FOR_ALL = 64  # With this many rows, threads can keep busy without sharing any.
_SHORT_ROW = 16  # Many rows shorter than this are quicker to take as a few strided columns.
_FEW_COLUMNS = 4  # Up to this many long columns are quicker to take as strided rows.
_PIECES_PER_THREAD = 4  # Few, because down columns each piece may need its own copy of the results.


def bind_reduce(
    loop: Callable[[int], int],
    rules: Sequence[Rule],
    refused: Refused,
    axes: int | None,
    dtype: np.dtype[Any],
    combine: np.ufunc = np.add,
    **settings: Any,
) -> Plan:
    """``loop`` gives the address of a `reduce_loop` for some bit orders. ``combine`` joins threads' results."""
    arrays = [slot for slot, rule in enumerate(rules) if rule.kind == ARRAY]
    position_mask = (1 << settings.get("position_bits", 0)) - 1

    def cast(results: NDArray[Any] | np.int64) -> Any:
        return results.view(dtype) if dtype == np.uint64 else results.astype(dtype, copy=False)

    def from_copies(copies: NDArray[Any]) -> Any:
        combined = np.asarray(combine.reduce(copies, 0, copies.dtype))
        return cast(np.asarray(~combined & position_mask) if position_mask else combined)[()]

    defaults: dict[str, Any] = {
        "loop": loop(0),
        "big_loop": loop,
        "axes": -1 if axes is None else axes,
        "leader": arrays[0],
        "widest_bits": max(rules[slot].bits for slot in arrays),
        **dict.fromkeys(("most_results", "most_column_results", "most_across"), MAX_BITS),
        **dict.fromkeys(("int64", "column_dtype"), _INT64),
        "column_bytes": _INT64.itemsize,
        "as_array": cast,
        "from_copies": from_copies,
    }
    if dtype.kind in "iu" or (dtype.kind == "b" and combine is not np.add):  # A sum of 256, cut to a byte, is False.
        defaults["scalar_dtype"] = np.dtype(dtype.type)
    return ReduceSettings.bind(reduce_entry, rules, refused, **defaults | settings)


def reduce_entry(b: VectorBuilder, bound: Pointer, operands: Pointer) -> Value:
    """Check the operands, make the results, reduce into them, and give them."""
    settings, work = ReduceSettings.of(bound), ReduceWork.on_stack(b)
    call = Call(settings, work, operands)
    count = settings.operand_count
    call.read_operands(count)
    size = call.broadcast(count)
    joint = call.joint
    leader = work.walk(settings.leader)
    axes = (settings.axes < 0).select(joint.ndim, settings.axes)
    finds = settings.position_bits.ne(0)
    call.refuse_if(axes > joint.ndim, Refusal.SHAPE)
    call.refuse_if(size.eq(0), Refusal.EMPTY)
    kept = b.variable(1)
    with b.loop(axes, joint.ndim) as k:
        kept.value *= joint.given_axis(k).length
    work.result_count, work.depth = kept.value * settings.bins.maximum(1), size // kept.value

    short = (work.depth < _SHORT_ROW) & (kept.value >= _ROWS_FOR_ALL)
    few_columns = kept.value.eq(1) | (kept.value <= _FEW_COLUMNS) & (size >= LEAST_FOR_PATTERNS)
    down = ((leader.fastest_axis() >= axes) & ~few_columns | short) & ~settings.column_loop.is_null
    call.follow(leader, finds.select(size.like(0), axes))  # A position counts in C order.
    with b.when(down):
        call.rotate(axes)
    call.merge(count, down.select(joint.ndim - axes, axes))
    big_slots = call.keep_big(count, size, b.constant(1, 1))
    across = ~down & ~few_columns & ~leader.has_dense_rows & (size >= settings.most_across)
    too_many = work.result_count > down.select(settings.most_column_results, settings.most_results)
    call.refuse_if(across | too_many | finds & (work.depth >> settings.position_bits).ne(0), Refusal.LARGE)

    with each_array(settings, work, count) as (_, source):
        settings.movers.choose_reader(source, size, by_rows=True)
    work.loop = settings.loop
    with b.when(big_slots.ne(0) & ~down):
        work.loop = settings.big_loop.ask(big_slots)
    piece = b.variable(define_function(b, along_rows))
    shares = _Shares(call, settings, work, size)
    with b.either(down) as (columns, rows):
        with columns:
            work.column_loop = settings.column_loop.ask(big_slots)
            piece.value = shares.columns()
        with rows, b.when(size >= FEW_ELEMENTS):
            shares.rows(piece.value, kept.value)

    # The results' axes, from the last: the bins, those that are kept, and the copies.
    has_bins, has_copies = settings.bins.ne(0).resize(64), (work.copies > 1).resize(64)
    ndim = has_bins + joint.ndim - axes + has_copies
    array = b.variable(0)
    with b.when(ndim.ne(0)):

        def extent(k: Value) -> Value:
            length = joint.given_axis(k + axes - has_bins).length
            return (k < has_bins).select(settings.bins, (k < ndim - has_copies).select(length, work.copies))

        dtype = settings.column_dtype.unless(~down, settings.int64)
        made = settings.new_array(ndim, extent, dtype)
        array.value = made.address
        work.results = made.data.address
    results = b.pointer(work.results)
    with b.loop(0, down.select(size.like(0), work.result_count * work.copies)) as k:
        results[k] = settings.identity

    with b.either(size < FEW_ELEMENTS) as (few, many):
        with few:
            b.call_address(piece.value, 0, shares.extent.value, work.at)
        with many:
            cuts = shares.helpers.value, shares.length.value, shares.extent.value
            team.share(settings.board, *cuts, piece.value, work.at)
    with b.loop(0, (finds & has_copies.eq(0)).select(work.result_count, 0)) as k:
        results[k] = ~results[k] & (size.like(1) << settings.position_bits) - 1
    with b.when(ndim.eq(0)):
        with b.when(~settings.scalar_dtype.is_null):
            settings.new_scalar(results, settings.scalar_dtype).return_it()
        array.value = settings.new_scalar(results, settings.int64).address
    finish = settings.as_array.unless(has_copies.ne(0), settings.from_copies)
    return finish.call(Object.at_address(array.value)).kept()


class _Shares:
    """Cuts a call into pieces of ``length`` out of ``extent``, and recruits helpers for them."""

    def __init__(self, call: Call, settings: ReduceSettings, work: ReduceWork, size: Value) -> None:
        self.b = call.b
        self.call = call
        self.settings = settings
        self.work = work
        self.size = size
        self.helpers, self.length, self.extent = (call.b.variable(start) for start in (0, size, size))
        work.piece = size
        work.copies = 1
        work.results = call.b.scratch(8).address

    def _most(self) -> tuple[Value, Value]:
        """The most pieces, and the most copies of the results."""
        pieces = self.call.most_pieces(self.settings.operand_count, self.size)
        return pieces, pieces.minimum(self.size.like(SCRATCH_RESULTS) // self.work.result_count)

    def rows(self, piece: Value, count: Value) -> None:
        """Cut ``count`` rows into pieces. If they are few, threads share them, each with a copy of the results."""
        b, settings, work, size = self.b, self.settings, self.work, self.size
        most_pieces, most_copies = self._most()
        alone = b.variable(b.constant(0, 1))
        with b.when(count.eq(1) & (most_pieces > 1) & settings.settled.ne(settings.identity)):
            # If the first chunk settles it, waking a thread would take most of the time.
            b.pointer(work.results)[0] = settings.identity
            b.call_address(piece, 0, settings.chunk.minimum(size), work.at)
            alone.value = settings.settles(b.pointer(work.results)[0])
        shares_rows = (most_copies > count) & (count < _ROWS_FOR_ALL)
        most_pieces = alone.value.select(size.like(1), shares_rows.select(most_copies, most_pieces.minimum(count)))
        self.helpers.value = self.call.settings.recruit(most_pieces)
        multiple = shares_rows.select(size.like(PIECE_MULTIPLE), work.depth)
        self.length.value = team.piece_length(size, most_pieces, self.helpers.value, multiple)
        with b.when(shares_rows):
            work.piece, work.copies = self.length.value, (size - 1) // self.length.value + 1

    def columns(self) -> Value:
        """Cut columns into strips, and those into bands of rows if strips are few. Give the function for a piece."""
        work = self.work
        most_pieces, most_copies = self._most()
        strips = (work.result_count - 1) // strip_width(self.settings) + 1
        self.helpers.value = self.call.settings.recruit(most_pieces.minimum(strips * most_copies.maximum(1)))
        helpers = self.helpers.value
        wanted = helpers.eq(0).select(strips.like(1), (helpers + 1) * _PIECES_PER_THREAD // strips)
        work.piece = (work.depth - 1) // wanted.minimum(most_copies).maximum(1) + 1
        work.copies = (work.depth - 1) // work.piece + 1
        self.length.value, self.extent.value = strips.like(1), strips * work.copies
        return define_function(self.b, down_columns)
