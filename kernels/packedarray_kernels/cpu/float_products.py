"""Quantised weights times float vectors, with the weights decoded only in registers or a small panel.

There are three loops, as the lanes of a register can run along a row of weights, down a column of transposed ones, or
across many vectors. In each, a result's terms are added in an order that does not depend on the number of threads.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import threads
from ..core.builder import Value
from ..core.products import MOST_VECTORS, WeightedProduct
from ..core.programs import Operands, Plan
from . import simd
from .jit import target
from .matrices import (
    OVERREAD,
    Matrix,
    Tile,
    aligned_empty,
    clear,
    describe,
    field_values,
    fields,
    scratch_tile,
    worthwhile_pieces,
)
from .simd import Processor, multiply_add
from .team import shared_kernel
from .vectors import CACHE_LINE, Pointer, VectorBuilder

MOST_BITS = 16
LEAST_LANES = 8  # Eight elements of any width fill whole bytes.
_MOST_PARTS = 4  # The registers of weights in a step, which share a scale.
_ROW_DEPTH = 4096  # The columns taken at a time, so that the vectors stay in the cache.
_FEW_VECTORS = 12  # Up to here, decoding again for every four vectors beats filling a panel.
_PANEL_DEPTH, _PANEL_ROWS = 512, 96
_STRIP, _STRIP_DEPTH = 1024, 32  # Of transposed weights: the rows whose sums are kept, and the columns added at a time.
_WEIGHTS_PER_BYTE_READ = 2  # Multiplying this many takes about as long as reading a byte.


class Decoder:
    """Makes floats of codes, ``lanes`` at a time. A job holds the codes, the result and the three group tables."""

    def __init__(self, job: Pointer, table: Pointer, product: WeightedProduct) -> None:
        b = self.b = job.builder
        self.product, self.bits, self.size = product, 8 * product.dtype.itemsize, product.dtype.itemsize
        self.codes, self.out = Matrix(job, 0), Matrix(job, 1)
        present = {"scale": product.scaled, "zero": product.shifted, "offset": product.offset}
        self.groups = {name: Matrix(job, 2 + k) for k, name in enumerate(present) if present[name]}
        processor, element = Processor(b.features), product.element
        self.lanes, entries = _lanes(processor, product), 1 << element.bits
        self.zero, self._memory = b.constant(0, self.bits, self.lanes), table
        fills = self.lanes * self.bits >= processor.register_bits
        self._interleaves = _interleaves(processor, product)
        # The table repeats to fill a register, so that the bits above a code do not matter.
        self._table, picks = None, [k % entries for k in range(max(entries, self.lanes) if entries <= 16 else 0)]
        if product.tabled and picks and fills and simd.holds_table(processor, entries, self.bits):
            self._table = b.shuffle(table.load(self.bits, entries), picks)
        elif fills and picks and simd.permutes(processor, entries, self.bits):
            self._table = simd.floats(b, [k - entries * (k > element.max) for k in picks], self.bits)

    def values(self, at: Pointer, part: int, table: Value | None = None) -> Value:
        """The codes of the register with this number, or their entries in the table, in the decoder's own order."""
        element, table = self.product.element, self._table if table is None else table
        at += part * self.lanes * element.bits // 8
        if self._interleaves:
            held = self.b.recast(fields(at, element.bits, self.lanes // 2, 64), 32)
        else:
            held = fields(at, element.bits, self.lanes, 32 if table is None else self.bits)
        if table is not None:
            return simd.look_up(self.b, table, held)
        if self.product.tabled:
            return simd.gather(self._memory, held & element.mask, self.bits)
        return field_values(held, element, self.bits)

    def in_own_order(self, value: Value) -> Value:
        return self.b.shuffle(value, (k // 2 + k % 2 * 8 for k in range(16))) if self._interleaves else value

    def in_order(self, value: Value) -> Value:
        return self.b.shuffle(value, (k % 8 * 2 + k // 8 for k in range(16))) if self._interleaves else value

    def weights(self, at: Pointer, parts: int, group: dict[str, Value]) -> list[Value]:
        """Registers of weights from one group. Where a table is looked up, it is the table that is scaled."""
        b = self.b

        def weighted(value: Value) -> Value:
            for name, op in (("zero", "fsub"), ("scale", "fmul"), ("offset", "fadd")):
                value = b.float_op(op, value, b.splat(group[name], value.lanes)) if name in group else value
            return value

        if self._table is not None and self._table.lanes <= parts * self.lanes:
            table = weighted(self._table)
            return [self.values(at, part, table) for part in range(parts)]
        return [weighted(self.values(at, part)) for part in range(parts)]


class RowReader:
    """Reads a few rows of dense codes at a time, with their groups' numbers, in steps that lie within a group."""

    def __init__(self, decoder: Decoder, rows: int, depth: int) -> None:
        self.decoder, self.rows, b, product = decoder, rows, decoder.b, decoder.product
        self.step = _step(decoder.lanes, product)
        self._scratch = scratch_tile(b, rows, depth * product.element.bits // 8)
        most_groups = depth // product.span + 2 if product.span else 1
        self._group_scratch = {name: scratch_tile(b, rows, most_groups * decoder.size) for name in decoder.groups}

    def _group(self, column: Value) -> Value:
        return column // span if (span := self.decoder.product.span) else column.like(0)

    def move_to(self, row: Value, column: Value, count: Value) -> None:
        decoder, rows = self.decoder, self.rows
        reach = (count + self.step) * decoder.product.element.bits // 8 + OVERREAD
        self._codes = decoder.codes.tile(row, rows, column, count, reach, self._scratch)
        self._column, self._first_group = column, self._group(column)
        groups = self._group(column + count - 1) + 1 - self._first_group
        self._groups = {
            name: matrix.tile(row, rows, self._first_group, groups, groups * decoder.size, self._group_scratch[name])
            for name, matrix in decoder.groups.items()
        }

    def read(self, row: Value | int, column: Value, ahead: Value) -> tuple[Pointer, dict[str, Value]]:
        """Where a step's codes are, and its group's numbers. The row and the column count from the tile's corner."""
        decoder, bits = self.decoder, self.decoder.product.element.bits
        at = self._codes.row(row) + (column >> 3) * bits
        (at + ahead).prefetch(self.step * bits // 8)
        offset = (self._group(self._column + column) - self._first_group) * decoder.size
        return at, {name: (tile.row(row) + offset).load(decoder.bits) for name, tile in self._groups.items()}


def _lanes(processor: Processor, product: WeightedProduct) -> int:
    most = max(LEAST_LANES, processor.register_bits // (8 * product.dtype.itemsize))
    return most if product.transposed or product.span % most == 0 else LEAST_LANES


def _interleaves(processor: Processor, product: WeightedProduct) -> bool:
    """Whether codes come in the order 0, 8, 1, 9 and so on, as shifts of 64 bits give them with no shuffle."""
    return product.element.bits == 4 and _lanes(processor, product) == 16


def _step(lanes: int, product: WeightedProduct) -> int:
    return min(_MOST_PARTS * lanes, product.span & -product.span or _MOST_PARTS * lanes)


def _sums_held(processor: Processor, product: WeightedProduct) -> int:
    """How many vectors of sums the registers hold."""
    each = _lanes(processor, product) * 8 * product.dtype.itemsize // processor.register_bits
    return processor.accumulators // max(1, each)


def _tile_rows(processor: Processor, product: WeightedProduct, vectors: int) -> int:
    return max(1, min(4, _sums_held(processor, product) // (vectors + 2)))


def _along_rows(
    b: VectorBuilder,
    start: Value,
    stop: Value,
    job: Pointer,
    x: Pointer,
    table: Pointer,
    product: WeightedProduct,
    vectors: int,
) -> None:
    """``x`` is (passes, steps, vectors, step), and the range is of tiles of rows."""
    decoder, rows = Decoder(job, table, product), _tile_rows(Processor(b.features), product, vectors)
    reader, lanes, size, depth = (
        RowReader(decoder, rows, _ROW_DEPTH),
        decoder.lanes,
        decoder.size,
        decoder.codes.columns,
    )
    step, ahead = reader.step, decoder.codes.ahead(rows)
    results, padded = Tile(b.stack(rows * vectors * size), b.integer(vectors * size)), (depth + (step - 1)) & -step
    # With one vector, it is cheaper to scale a step's sum than its weights.
    scales_sums = vectors == 1 and product.scaled and not product.offset
    with b.loop(0, depth, _ROW_DEPTH) as first, b.loop(start * rows, stop * rows, rows) as row:
        count = (depth - first).minimum(_ROW_DEPTH)
        reader.move_to(row, first, count)
        with b.loop(0, decoder.out.columns, vectors) as vector:
            sums = [[b.variable(decoder.zero) for _ in range(vectors)] for _ in range(rows)]
            with b.loop(0, count, step) as column:
                factors = x + (vector * padded + (first + column) * vectors) * size
                for r in range(rows):
                    at, group = reader.read(r, column, ahead)
                    scale = b.splat(group.pop("scale"), lanes) if scales_sums else None
                    weights = decoder.weights(at, step // lanes, group)
                    for v, total in enumerate(sums[r]):
                        terms = [
                            b.float_op("fmul", weight, (factors + (v * step + k * lanes) * size).load(8 * size, lanes))
                            for k, weight in enumerate(weights)
                        ]
                        add = functools.partial(b.float_op, "fadd")
                        if scale is None:
                            total.value = functools.reduce(add, terms, total.value)
                        else:
                            total.value = multiply_add(b, functools.reduce(add, terms), scale, total.value)
            for r, v in np.ndindex(rows, vectors):
                (results.row(r) + v * size).store(simd.sum_floats(b, sums[r][v].value))
            decoder.out.add(row, rows, vector, vectors, results, size, f"f{decoder.bits}")


def _through_panels(
    b: VectorBuilder,
    start: Value,
    stop: Value,
    job: Pointer,
    x: Pointer,
    table: Pointer,
    product: WeightedProduct,
    vectors: int,
) -> None:
    """``x`` is (passes, depth, vectors), and the range is of blocks of rows."""
    decoder = Decoder(job, table, product)
    lanes, size, bits, depth = decoder.lanes, decoder.size, decoder.bits, decoder.codes.columns
    parts = vectors // lanes
    rows = min(12, _sums_held(Processor(b.features), product) // parts)
    reader, panel = RowReader(decoder, rows, _PANEL_DEPTH), scratch_tile(b, rows, _PANEL_DEPTH * size)
    totals = Tile(b.stack(_PANEL_ROWS * MOST_VECTORS * size), b.integer(MOST_VECTORS * size))
    ahead = b.integer(_PANEL_DEPTH * product.element.bits // 8)
    with b.loop(start * _PANEL_ROWS, stop * _PANEL_ROWS, _PANEL_ROWS) as block:
        clear(totals.at, totals.pitch * _PANEL_ROWS)
        height = (decoder.codes.rows - block).minimum(_PANEL_ROWS)
        with b.loop(0, depth, _PANEL_DEPTH) as first, b.loop(0, height, rows) as row:
            count = (depth - first).minimum(_PANEL_DEPTH)
            reader.move_to(block + row, first, count)
            with b.loop(0, (height - row).minimum(rows)) as r, b.loop(0, count, reader.step) as column:
                at, group = reader.read(r, column, ahead)
                for k, weight in enumerate(decoder.weights(at, reader.step // lanes, group)):
                    (panel.row(r) + (column + k * lanes) * size).store(decoder.in_order(weight))
            with b.loop(0, decoder.out.columns, vectors) as vector:
                sums = {place: b.variable(decoder.zero) for place in np.ndindex(rows, parts)}
                with b.loop(0, count) as column:
                    line = x + (vector * depth + (first + column) * vectors) * size
                    (line + 8 * CACHE_LINE).prefetch(vectors * size)
                    factors = [(line + k * lanes * size).load(bits, lanes) for k in range(parts)]
                    for (i, k), total in sums.items():
                        weight = b.splat((panel.row(i) + column * size).load(bits), lanes)
                        total.value = multiply_add(b, weight, factors[k], total.value)
                for (i, k), total in sums.items():
                    kept = totals.row(row + i) + (vector + k * lanes) * size
                    kept.store(b.float_op("fadd", kept.load(bits, lanes), total.value))
        decoder.out.add(block, _PANEL_ROWS, b.integer(0), MOST_VECTORS, totals, size, f"f{bits}")


def _strip_parts(processor: Processor, product: WeightedProduct, vectors: int) -> int:
    most = min(8, _sums_held(processor, product) // (vectors + product.shifted))
    return 1 << max(most, 1).bit_length() - 1


def _down_columns(
    b: VectorBuilder,
    start: Value,
    stop: Value,
    job: Pointer,
    x: Pointer,
    table: Pointer,
    product: WeightedProduct,
    vectors: int,
) -> None:
    """The job's codes and groups are transposed. ``x`` is (passes, depth, vectors). The range is of steps of rows."""
    decoder, parts = Decoder(job, table, product), _strip_parts(Processor(b.features), product, vectors)
    codes, lanes, size, bits, code_bits = decoder.codes, decoder.lanes, decoder.size, decoder.bits, product.element.bits
    step, depth, span = parts * lanes, codes.rows, b.integer(product.span) if product.span else codes.rows
    totals, scratch = b.stack(vectors * _STRIP * size), scratch_tile(b, _STRIP_DEPTH, _STRIP * code_bits // 8)
    group_scratch = {name: scratch_tile(b, 1, _STRIP * size) for name in decoder.groups}
    ahead, last = codes.ahead(_STRIP_DEPTH), (stop * step).minimum(codes.columns)

    def add_columns(tile: Tile, height: Value, factors: Pointer, row: Value, group: dict[str, Pointer]) -> None:
        def numbers(name: str, k: int) -> Value:
            return (group[name] + (row + k * lanes) * size).load(bits, lanes)

        sums = {place: b.variable(decoder.zero) for place in np.ndindex(parts, vectors)}
        factor_sums = [b.variable(decoder.zero) for _ in range(vectors * product.offset)]
        zeros = [decoder.in_own_order(numbers("zero", k)) for k in range(parts * product.shifted)]
        with b.loop(0, height) as column:
            at = tile.row(column) + (row >> 3) * code_bits
            (at + ahead).prefetch(step * code_bits // 8)
            weights = [decoder.values(at, k) for k in range(parts)]
            if product.shifted:
                weights = [b.float_op("fsub", weight, zero) for weight, zero in zip(weights, zeros, strict=True)]
            for v in range(vectors):
                factor = b.splat((factors + (column * vectors + v) * size).load(bits), lanes)
                for k, weight in enumerate(weights):
                    sums[k, v].value = multiply_add(b, weight, factor, sums[k, v].value)
                if product.offset:
                    factor_sums[v].value = b.float_op("fadd", factor_sums[v].value, factor)
        for (k, v), total in sums.items():
            kept = totals + (row + (v * _STRIP + k * lanes)) * size
            more = decoder.in_order(total.value)
            more = b.float_op("fmul", more, numbers("scale", k)) if product.scaled else more
            more = multiply_add(b, numbers("offset", k), factor_sums[v].value, more) if product.offset else more
            kept.store(b.float_op("fadd", kept.load(bits, lanes), more))

    with b.loop(start * step, last, _STRIP) as strip, b.loop(0, decoder.out.columns, vectors) as vector:
        count = (last - strip).minimum(_STRIP)
        padded = count + (step - 1) & -step
        clear(totals, b.integer(vectors * _STRIP * size))
        with b.loop(0, depth, span) as group_start:
            group = {
                name: matrix.tile(group_start // span, 1, strip, count, padded * size, group_scratch[name]).at
                for name, matrix in decoder.groups.items()
            }
            group_end = (group_start + span).minimum(depth)
            with b.loop(group_start, group_end, _STRIP_DEPTH) as first:
                tile = codes.tile(first, _STRIP_DEPTH, strip, count, padded * code_bits // 8 + OVERREAD, scratch)
                factors = x + (vector * depth + first * vectors) * size
                with b.loop(0, count, step) as row:
                    add_columns(tile, (group_end - first).minimum(_STRIP_DEPTH), factors, row, group)
        decoder.out.add(strip, count, vector, vectors, Tile(totals, b.integer(size)), _STRIP * size, f"f{bits}")


def supports(product: WeightedProduct) -> bool:
    return product.element.bits <= MOST_BITS and (product.transposed or product.span % LEAST_LANES == 0)


def _in_passes(x: NDArray[Any], vectors: int, step: int, dtype: np.dtype[Any], interleaved: bool) -> NDArray[Any]:
    """``x`` as (passes, steps, vectors, step), padded with zeros."""
    depth, count = x.shape
    steps, passes = -(-depth // step), -(-count // vectors)
    if depth % step or count % vectors:
        given, x = x, np.zeros((steps * step, passes * vectors), dtype)
        x[:depth, :count] = given
    if not interleaved:
        arranged = aligned_empty((passes, steps, vectors, step), dtype)
        arranged[...] = x.reshape(steps, step, passes, vectors).transpose(2, 0, 3, 1)
        return arranged
    arranged = aligned_empty((passes, steps, vectors, step // 16, 8, 2), dtype)
    halves = x.reshape(steps, step // 16, 2, 8, passes, vectors).transpose(2, 4, 0, 5, 1, 3)
    arranged[..., 0], arranged[..., 1] = halves
    return arranged


def _fewest(count: int, least: int, most: int) -> int:
    """The narrowest power of two in a range that takes this many vectors in one pass, or else the widest."""
    return max(least, min(most, 1 << (count - 1).bit_length()))


def compile_product(product: WeightedProduct) -> Plan:
    processor, dtype = Processor(target()[1]), product.dtype
    lanes, held, bits = _lanes(processor, product), _sums_held(processor, product), 8 * dtype.itemsize
    interleaves = _interleaves(processor, product)

    @functools.cache
    def loop_for(count: int) -> tuple[Any, int, int, int]:
        """The kernel, the rows in each unit of its range, and how it wants the vectors."""
        if product.transposed:
            vectors = _fewest(count, 1, 8 if held >= 24 else 4)
            unit = _strip_parts(processor, product, vectors) * lanes
            return shared_kernel(_down_columns, product, vectors), unit, vectors, 1
        if count > _FEW_VECTORS:
            vectors = _fewest(count, lanes, lanes * max(1, held // 6))
            return shared_kernel(_through_panels, product, vectors), _PANEL_ROWS, vectors, 1
        vectors = _fewest(count, 1, 4)
        unit = _tile_rows(processor, product, vectors)
        return shared_kernel(_along_rows, product, vectors), unit, vectors, _step(lanes, product)

    def run(operands: Operands) -> None:
        codes, x, out, *groups, table = operands
        (rows, depth), count = codes.shape, x.shape[1]
        kernel, unit, vectors, step = loop_for(count)
        stored = [_as_stored(matrix, product.transposed) for matrix in (codes, *groups)]
        tables = [number for matrix in stored[1:] for number in describe(matrix, bits)]
        job = np.array([*describe(stored[0]), *describe(out), *tables], np.int64)
        pieces = worthwhile_pieces(rows * depth * -(-count // 4) // _WEIGHTS_PER_BYTE_READ)
        if product.transposed:  # Narrow strips would waste most of each line that they fetch.
            pieces = min(pieces, max(rows // _STRIP, threads.available()))
        out.fill(0)
        arranged = _in_passes(x, vectors, step, dtype, interleaves and step > 1)
        kernel(-(-rows // unit), pieces, (job, arranged, job if table is None else table))

    return run


def _as_stored(matrix: Any, transposed: bool) -> Any:
    if matrix is None or not transposed:
        return matrix
    if isinstance(matrix, np.ndarray):
        return matrix.T
    return matrix.with_layout(matrix.shape[::-1], matrix.strides[::-1], matrix.offset)
