"""Which mover takes a view's elements to or from a dense buffer. These are the only CPU code that deals with layouts.

The choice is made on each call, from the merged axes. A mover is compiled when it is first chosen.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

import numpy as np

from ..core.builder import Value
from . import reading, selecting, writing
from .jit import Emitter, function_address
from .objects import Object
from .patterns import Pattern, pattern_code, read_pattern
from .transposing import WIDEST_BITS, read_tile
from .vectors import Pointer
from .walks import Walk

LEAST_FOR_PATTERNS = 8192  # Fewer elements do not repay the compiling.
_LEAST_FOR_SELECTING = 2048
_MOST_UNPACKED_PER_INDEX = 16  # Unpacking this many takes as long as picking one from its word.
_LEAST_TILE_ROWS, _LEAST_TILE_COLUMNS = 8, 32
_WIDTHS = 65

# By number: first those for any width, and then a run of `_WIDTHS` for each that is compiled for one.
_GENERAL: list[tuple[Emitter, *tuple[Hashable, ...]]] = [
    (reading.read_dense,),
    (reading.read_repeated,),
    (reading.read_windows,),
    (reading.read_each, False),
    (reading.read_each, True),
    (reading.copy_bits,),
    (writing.write_dense,),
    (selecting.read_kept,),
    *((writing.write_words, masked, sparse) for masked in (False, True) for sparse in (False, True)),
]
_BY_WIDTH: list[tuple[Emitter, *tuple[Hashable, ...]]] = [
    (writing.write_each, False),
    (writing.write_each, True),
    (read_tile,),
    (selecting.read_unpacking,),
]
_DENSE, _REPEATED, _WINDOWS, _STEPPED, _INDEXED, _COPY_BITS, _WRITE_DENSE, _KEPT, _WRITE_WORDS, *_ = range(
    len(_GENERAL)
)
_WRITE_STEPPED, _WRITE_INDEXED, _TILE, _UNPACKING, _COUNT = range(len(_GENERAL), len(_GENERAL) + 5 * _WIDTHS, _WIDTHS)

ADDRESSES = np.zeros(_COUNT, np.int64)


@functools.cache
def address_of(number: int) -> int:
    """A number past the table's is a pattern's code."""
    kind, bits = divmod(number - len(_GENERAL), _WIDTHS)
    address: int
    if number >= _COUNT:
        address = function_address(read_pattern, Pattern.from_code(number))
    else:
        address = ADDRESSES[number] = function_address(*(_GENERAL[number] if kind < 0 else (*_BY_WIDTH[kind], bits)))
    return address


class Movers:
    """Emits the choice. ``table`` is `ADDRESSES`, and ``compile`` is `address_of`."""

    def __init__(self, table: Pointer, compile: Object) -> None:
        self.b, self.table, self.compile = table.builder, table, compile

    def _address(self, number: Value) -> Value:
        address = self.b.variable(self.table[number])
        with self.b.when(address.value.eq(0)):
            address.value = self.compile.ask(number)
        return address.value

    def choose_reader(self, walk: Walk, size: Value, by_rows: Value) -> None:
        """With ``by_rows`` it may be given a pitch."""
        b, bits, stride, code = self.b, walk.bits, walk.axis(0).stride, self.b.variable(0)
        with b.when((size >= LEAST_FOR_PATTERNS) & (walk.ndim.ne(1) | stride.ne(bits))):
            code.value = pattern_code(walk, by_rows)
        close = (stride > bits) & (stride + bits <= reading.WINDOW_BITS) & int(b.moves_bits)
        number = stride.eq(0).select(bits.like(_REPEATED), close.select(bits.like(_WINDOWS), _STEPPED))
        number = (
            walk.axis(0).index_step.ne(0).select(bits.like(_INDEXED), stride.eq(bits).select(bits.like(_DENSE), number))
        )
        chosen = b.variable(number)
        with b.when(number.eq(_INDEXED) & (size >= _LEAST_FOR_SELECTING) & walk.index_stride.eq(bits)):
            limit = walk.index_limit
            many = (limit <= walk.axis(0).length * _MOST_UNPACKED_PER_INDEX) & (
                walk.axis(0).length >= _LEAST_TILE_COLUMNS
            )
            with b.when(many & (bits <= WIDEST_BITS) & (limit * bits.maximum(8) <= selecting.LONGEST_UNPACKED_BITS)):
                chosen.value, walk.copy_bits = bits + _UNPACKING, self._address(bits.like(_COPY_BITS))
            if b.moves_bits:
                chosen.value = selecting.mark_kept(walk, size).select(bits.like(_KEPT), chosen.value)
        with b.either(code.value.eq(0)) as (general, patterned):
            with general:
                walk.mover = self._address(chosen.value)
            with patterned:
                walk.mover, walk.copy_bits = self.compile.ask(code.value), self._address(bits.like(_COPY_BITS))

    def choose_tiler(self, walk: Walk) -> None:
        """Set ``tiler`` if the view's columns have no gaps, and its rows have wide ones."""
        along, down, bits = walk.axis(0), walk.axis(1), walk.bits
        crosses = down.stride.maximum(0 - down.stride).eq(bits) & (along.stride.maximum(0 - along.stride) > bits)
        large = (down.length >= _LEAST_TILE_ROWS) & (along.length >= _LEAST_TILE_COLUMNS)
        with self.b.when(crosses & large & walk.indices.eq(0) & (bits <= WIDEST_BITS)):
            walk.tiler, walk.copy_bits = self._address(bits + _TILE), self._address(bits.like(_COPY_BITS))

    def choose_writer(self, walk: Walk, masked: Value) -> None:
        bits, stride = walk.bits, walk.axis(0).stride
        whole_bytes = (bits & bits - 1).eq(0) & ((bits | stride | walk.start) & 7).eq(0)
        close = (stride >= bits) & (stride <= 64) & (~whole_bytes | stride.eq(bits))
        by_words = masked.resize(64) * 2 + (stride >= bits * 2).resize(64) + _WRITE_WORDS
        number = (stride.eq(bits) & ~masked).select(
            bits.like(_WRITE_DENSE), close.select(by_words, bits + _WRITE_STEPPED)
        )
        walk.mover = self._address(walk.axis(0).index_step.ne(0).select(bits + _WRITE_INDEXED, number))
