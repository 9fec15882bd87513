"""Which mover takes a view's elements to or from a dense buffer.

The choice is made on each call, from the merged axes. A mover is compiled when it is first chosen.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

import numpy as np

from ...core.builder import Value
from ...core.shapes import WORD_BITS
from ..python_objects.late_code import LateCode
from ..python_objects.objects import Object
from ..runtime.jit import Emitter, function_address
from ..simd.vectors import Pointer, VectorBuilder
from . import big_order, reading, selecting, single_elements, writing
from .patterns import Pattern, pattern_code, read_pattern
from .transposing import WIDEST_BITS, read_tile
from .walks import Walk

LEAST_FOR_PATTERNS = 8192  # Fewer elements do not repay the compiling.
_LEAST_FOR_SELECTING = 2048
_LEAST_SINGLE_ROW = 8  # Shorter rows would leave `single_elements` no vectors to work on.
_MOST_UNPACKED_PER_INDEX = 4  # Unpacking this many takes as long as picking one from its word.
_LEAST_TILE_ROWS, _LEAST_TILE_COLUMNS = 8, 32
_FURTHEST_BY_WORDS = 64  # Elements up to this many bits apart are written a word at a time.
_STEPS = (2, 3, 4)  # Those that `writing.write_stepped` takes.
_WIDTHS = 65


def _suits_singly(walk: Walk, size: Value) -> Value:
    return (size >= _LEAST_FOR_SELECTING) & (walk.axis(0).length >= _LEAST_SINGLE_ROW) & single_elements.suits(walk)


def _return_if_big(movers: Movers, walk: Walk, mover: int, reorder: int) -> None:
    """Give a view with the highest bit first these functions."""
    b = walk.b
    with b.when(walk.is_big.ne(0)):
        walk.mover = movers.address(mover)
        dense = walk.axis(0).stride.eq(walk.bits) & walk.axis(0).list_stride.eq(0)
        walk.copy_runs = movers.address(dense.resize(64) + (mover + 1))  # Its two copiers follow each mover.
        with b.when(walk.reorder.ne(0)):
            walk.reorder = movers.address(walk.bits + reorder)
        b.ir.ret(walk.mover.handle)


def _choose_reader(
    b: VectorBuilder, operand: Pointer, size: Value, by_rows: Value, marks: Pointer, table: Pointer, compile: Pointer
) -> Value:
    """Set the mover of a walk whose rows are many, or not dense. Many programs never need this."""
    walk = Walk(operand)
    movers = Movers(table, Object(compile))
    bits = walk.bits
    stride = walk.axis(0).stride
    code = b.variable(0)
    with b.when((size >= LEAST_FOR_PATTERNS) & walk.reorder.eq(walk.is_big)):
        code.value = pattern_code(walk, by_rows.ne(0))
    with b.when(code.value.ne(0)):
        walk.mover = movers.compile.ask(code.value)
        walk.copy_bits = movers.address(walk.is_big.eq(0).select(bits.like(_COPY_BITS), _COPY_BIG_BITS))
        walk.append_bits = movers.address(_COPY_BITS)
    b.return_if(code.value.ne(0), code.value)
    _return_if_big(movers, walk, _READ_BIG, _FROM_BIG)
    close = (stride > bits) & (stride + bits <= reading.WINDOW_BITS) & int(b.moves_bits)
    indexed = walk.axis(0).list_stride.ne(0)
    number = b.variable(_STRIDED)
    for suits, kind in [(close, _WINDOWS), (stride.eq(0), _REPEATED), (stride.eq(bits), _ROWS), (indexed, _INDEXED)]:
        number.value = suits.select(bits.like(kind), number.value)
    count = walk.axis(0).length
    far_apart = (number.value.eq(_STRIDED) | indexed) & by_rows.eq(0)
    number.value = (far_apart & _suits_singly(walk, size)).select(bits + _READ_SINGLY, number.value)
    with b.when(indexed & (size >= _LEAST_FOR_SELECTING) & walk.index_stride.eq(bits)):
        limit = walk.index_limit
        fits = (bits <= WIDEST_BITS) & (limit * bits.maximum(8) <= selecting.LONGEST_UNPACKED_BITS)
        many = (limit <= count * _MOST_UNPACKED_PER_INDEX) & (count >= _LEAST_TILE_COLUMNS)
        number.value = (fits & many).select(bits + _UNPACKING, number.value)
        if b.moves_bits:
            number.value = selecting.mark_kept(walk, size, marks).select(bits.like(_KEPT), number.value)
        walk.copy_bits = movers.address(_COPY_BITS)
    walk.mover = movers.address(number.value)
    return walk.mover


def _by_words(walk: Walk, masked: Value) -> Value:
    """The number of the `writing.write_words` that suits a walk."""
    return masked.resize(64) * 2 + (walk.axis(0).stride >= walk.bits * 2).resize(64) + _WRITE_WORDS


def _choose_writer(b: VectorBuilder, operand: Pointer, masked: Value, table: Pointer, compile: Pointer) -> Value:
    """As `_choose_reader`, for a target whose rows are not dense, or that is ``masked``."""
    walk = Walk(operand)
    movers = Movers(table, Object(compile))
    _return_if_big(movers, walk, _WRITE_BIG, _TO_BIG)
    bits, stride = walk.bits, walk.axis(0).stride
    is_machine_width = (bits & bits - 1).eq(0) & (bits & 7).eq(0)
    whole_bytes = is_machine_width & ((stride | walk.start) & 7).eq(0)
    width = (is_machine_width | bits.eq(1)).select(bits, 0)
    close = (stride >= bits) & (stride <= _FURTHEST_BY_WORDS) & (~whole_bytes | stride.eq(bits))
    spaced = close.select(_by_words(walk, masked), width + _WRITE_STRIDED)
    walk.mover = movers.address(walk.axis(0).list_stride.ne(0).select(width + _WRITE_INDEXED, spaced))
    return walk.mover


# The movers are numbered: first those in `_GENERAL`, and then each of `_BY_WIDTH` once for every width.
_GENERAL: list[tuple[Emitter, *tuple[Hashable, ...]]] = [
    (_choose_reader,),
    (reading.read_dense,),
    (reading.read_rows,),
    (reading.read_repeated,),
    (reading.read_windows,),
    (reading.read_each, False),
    (reading.read_each, True),
    (selecting.read_kept,),
    (reading.copy_bits,),
    (big_order.copy_bits,),
    (big_order.read_big,),
    *((big_order.copy_runs, False, dense) for dense in (False, True)),
    (big_order.write_big,),
    *((big_order.copy_runs, True, dense) for dense in (False, True)),
    (writing.write_dense,),
    *((writing.write_words, masked, sparse) for masked in (False, True) for sparse in (False, True)),
    (_choose_writer,),
]
_CHOOSE_READER, _DENSE, _ROWS, _REPEATED, _WINDOWS, _STRIDED, _INDEXED, _KEPT, _COPY_BITS = range(9)
_COPY_BIG_BITS, _READ_BIG, _, _, _WRITE_BIG, _, _, _WRITE_DENSE, _WRITE_WORDS = range(9, 18)
_CHOOSE_WRITER = len(_GENERAL) - 1
_BY_WIDTH: list[tuple[Emitter, *tuple[Hashable, ...]]] = [
    (writing.write_each, False),
    (writing.write_each, True),
    (read_tile, False),
    (read_tile, True),
    (single_elements.read_singly,),
    (single_elements.write_singly,),
    (selecting.read_unpacking,),
    (big_order.reorder_loop, False),
    (big_order.reorder_loop, True),
    *((writing.write_stepped, step) for step in _STEPS),
]
_COUNT = len(_GENERAL) + len(_BY_WIDTH) * _WIDTHS
_FIRSTS = range(len(_GENERAL), _COUNT, _WIDTHS)
_WRITE_STRIDED, _WRITE_INDEXED, _TILE, _BIG_TILE, _READ_SINGLY, _WRITE_SINGLY = _FIRSTS[:6]
_UNPACKING, _FROM_BIG, _TO_BIG, *_WRITE_STEPPED = _FIRSTS[6:]

ADDRESSES = np.zeros(_COUNT, np.int64)


@functools.cache
def address_of(number: int) -> int:
    """Compile the mover with this number. A number beyond `ADDRESSES` is a pattern's code."""
    kind, bits = divmod(number - len(_GENERAL), _WIDTHS)
    address: int
    if number >= _COUNT:
        address = function_address(read_pattern, Pattern.from_code(number))
    else:
        address = function_address(*(_GENERAL[number] if kind < 0 else (*_BY_WIDTH[kind], bits)))
    return address


class Movers(LateCode):
    """Emits the choice. ``table`` is `ADDRESSES`, and ``compile`` is `address_of`."""

    def choose_reader(self, walk: Walk, size: Value, by_rows: bool) -> None:
        """Set ``mover``. With ``by_rows``, the one chosen must accept a pitch."""
        b = self.b
        first = walk.axis(0)
        many_rows = (first.length < size) & (size >= LEAST_FOR_PATTERNS)
        with b.either(walk.has_dense_rows & walk.is_big.eq(0) & ~many_rows) as (plain, other):
            with plain:
                walk.mover = self.address(_DENSE)
            with other:
                marks = b.scratch(first.list_stride.eq(0).select(size.like(0), selecting.MARK_BYTES))
                self.call(_CHOOSE_READER, walk.at, size, by_rows, marks, self.table, self.compile.at)

    def choose_writer(self, walk: Walk, masked: Value) -> None:
        with self.b.either(walk.has_dense_rows & walk.is_big.eq(0) & ~masked) as (plain, other):
            with plain:
                walk.mover = self.address(_WRITE_DENSE)
            with other:
                self.call(_CHOOSE_WRITER, walk.at, masked, self.table, self.compile.at)
        walk.lone_mover = walk.mover

    def choose_lone_writer(self, walk: Walk, size: Value, masked: Value) -> None:
        """Set ``lone_mover``, if a call that is alone has a faster one than `choose_writer` gave."""
        b, bits, stride = self.b, walk.bits, walk.axis(0).stride
        far_apart = walk.axis(0).list_stride.ne(0) | (stride > _FURTHEST_BY_WORDS)
        varied = ~masked & walk.uniform.eq(0)
        singly = (far_apart & ~masked | single_elements.has_one_shift(walk) & varied) & _suits_singly(walk, size)
        one_row = varied & walk.ndim.eq(1) & walk.indices.eq(0) & (size >= LEAST_FOR_PATTERNS) & (stride <= WORD_BITS)
        number = b.variable(0)
        for suits, kind in [
            (~far_apart & (stride > bits), _by_words(walk, masked)),  # With no atomics, even whole bytes go faster so.
            (singly, bits + _WRITE_SINGLY),
            *((one_row & stride.eq(bits * k), bits + first) for k, first in zip(_STEPS, _WRITE_STEPPED, strict=True)),
        ]:
            number.value = suits.select(kind, number.value)
        with b.when(walk.is_big.eq(0) & number.value.ne(0)):
            walk.lone_mover = self.address(number.value)

    def choose_tiler(self, walk: Walk) -> None:
        """Set ``tiler`` if the view's columns have no gaps, and its rows have wide ones."""
        along = walk.axis(0)
        down = walk.axis(1)
        bits = walk.bits
        crosses = down.stride.absolute().eq(bits) & (along.stride.absolute() > bits)
        large = (down.length >= _LEAST_TILE_ROWS) & (along.length >= _LEAST_TILE_COLUMNS)
        with self.b.when(crosses & large & walk.indices.eq(0) & walk.reorder.eq(0) & (bits <= WIDEST_BITS)):
            walk.tiler = self.address(walk.is_big.eq(0).select(bits + _TILE, bits + _BIG_TILE))
            walk.copy_bits = self.address(walk.is_big.eq(0).select(bits.like(_COPY_BITS), _COPY_BIG_BITS))
