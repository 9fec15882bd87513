"""A packed matrix times a vector, with the matrix unpacked only in registers.

Shifting a vector of words gives *planes*: every word's first element, then every word's second, and so on.
That needs no shuffles. The other operand is put into the same order once, and padded with zeros, so whatever
follows a row counts for nothing.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import lanewise
from ..core.builder import Value
from ..core.element import INDEX, Element
from ..core.layout import WORD_BITS
from ..core.programs import Operands, Plan, Product, Refused
from . import codec
from .calls import ARRAY, GROUP, INTEGER, TABLE, Rule
from .fold_steps import Rows
from .folds import bind_fold
from .inputs import fetch

_MOST_INTEGER_BITS, _MOST_FLOAT_BITS = 8, 16
_FLOAT_EFFORT = 3  # Converting and multiplying takes about this many times as long as reading.


def _in_plane_order(x: NDArray[Any], lanes: int, planes: int) -> NDArray[Any]:
    padded = np.zeros(-(-x.size // GROUP) * GROUP, x.dtype)
    padded[: x.size] = x
    return np.ascontiguousarray(padded.reshape(-1, lanes, planes).transpose(0, 2, 1))


def _integer_step(r: Rows, element: Element) -> None:
    """Multiply the unsigned distance of each element from the least value by the int8 vector."""
    b, bits = r.b, element.bits
    on_planes = 8 % bits == 0
    group = 64 * (8 // bits if on_planes else 1)
    x = b.pointer(r.streams[2]) + r.column
    with r.each() as row:
        matrix = b.pointer(row.stream(0))
        sums = b.variable(b.constant(0, 32, 16))
        with b.loop(0, (r.count + (group - 1)) // group) as index:
            at = fetch(matrix, index, group * bits // 8)
            if on_planes:
                ranks = at.load(32, 16) ^ lanewise.repeated(-element.min, bits, WORD_BITS)
                planes = [b.recast(ranks >> shift, 8) & element.mask for shift in range(0, 8, bits)]
            else:
                planes = [codec.decode(at, Element("u", bits), 64) ^ -element.min]
            factors = [(x + index * group + 64 * k).load(8, 64) for k in range(len(planes))]
            if bits == 8:  # Two such products overflow 16 bits.
                halves = zip(b.cut(planes[0], 32), b.cut(factors[0], 32), strict=True)
                for weights, factor in halves:
                    sums.value += b.multiply_pairs(weights.resize(16), factor.resize(16, signed=True))
            else:
                pairs = [b.multiply_pairs(plane, factor) for plane, factor in zip(planes, factors, strict=True)]
                sums.value += b.multiply_pairs(sum(pairs[1:], pairs[0]), pairs[0].like(1))
        row.result[0] += b.reduce("add", sums.value).resize(64, signed=True)


def _per_lane(bits: int) -> int:
    """How many neighbouring elements each of the 8 lanes of a float step takes."""
    return WORD_BITS // bits if bits in (1, 2, 4, 8) else 1


def _float_group(bits: int) -> int:
    return max(32, 8 * _per_lane(bits))


def _float_step(r: Rows, element: Element, span: int, scaled: bool, shifted: bool) -> None:
    """The operands are the matrix, the vector, the scales, the zero points and the groups in a row.

    A scale and a zero point hold for ``span`` elements.
    """
    b, bits = r.b, element.bits
    per_lane, group = _per_lane(bits), _float_group(bits)
    x, first_group, row_groups = b.pointer(r.streams[2]) + r.column * 4, r.column // group, r.streams[8]
    tables = [b.pointer(r.streams[4]), b.pointer(r.streams[6])]

    def planes(words: Value) -> list[Value]:
        tops = [words << shift for shift in range(WORD_BITS - bits, -1, -bits)]
        return [top.ashr(WORD_BITS - bits) if element.signed else top >> WORD_BITS - bits for top in tops]

    with r.each() as row:
        matrix = b.pointer(row.stream(0))

        def by_lane(table: int, index: Value, left: Value | None) -> Value:
            at = tables[table] + (row.number * row_groups + (first_group + index) * group // span) * 4
            if span >= group:
                return b.splat(at.load(32), 8)
            if left is not None:  # The row ends inside this step: read no entry past its last.
                at, entries = b.stack(4 * group // span), at
                for k in range(group // span):
                    (at + 4 * k).store((entries + (left // span - 1).minimum(k) * 4).load(32))
            return b.shuffle(at.load(32, group // span), (lane * per_lane // span for lane in range(8)))

        def add(index: Value, left: Value | None) -> None:
            at = fetch(matrix, index, group * bits // 8)
            if per_lane > 1:
                weights = planes(at.load(32, 8))
            else:
                weights = b.cut(codec.decode(at, element, group).resize(32, signed=element.signed), 8)
            weights = [b.to_float(weight, True, 32) for weight in weights]
            if shifted:
                zero = by_lane(1, index, left)
                weights = [b.float_op("fsub", weight, zero) for weight in weights]
            factors = [(x + (index * group + 8 * k) * 4).load(32, 8) for k in range(len(weights))]
            products = [b.float_op("fmul", w, factor) for w, factor in zip(weights, factors, strict=True)]
            # Two short chains of fused multiply-adds overlap better than one long one.
            plus = functools.partial(b.float_op, "fadd")
            partial = plus(functools.reduce(plus, products[::2]), functools.reduce(plus, products[1::2]))
            if scaled:
                partial = b.float_op("fmul", partial, by_lane(0, index, left))
            sums.value = b.float_op("fadd", sums.value, partial)

        sums = b.variable(b.constant(0, 32, 8))
        whole, left = r.count // group, r.count % group
        with b.loop(0, whole) as index:
            add(index, None)
        with b.when(left.ne(0)):
            add(whole, left)
        total = sums.value
        for distance in (4, 2, 1):
            total = b.float_op("fadd", total, b.shuffle(total, (lane ^ distance for lane in range(8))))
        row.result.store(b.float_op("fadd", row.result.load(32), b.lane(total, 0)))


def supports(product: Product) -> bool:
    bits, span = product.element.bits, product.span
    if product.element.boolean and bits > 1:
        return False
    if product.dtype == np.int8:
        return bits <= _MOST_INTEGER_BITS and not (product.scaled or product.shifted)
    step, per_lane = _float_group(bits), _per_lane(bits)
    takes_span = span % step == 0 or (step % span == 0 and span % per_lane == 0 and per_lane > 1)
    return product.dtype == np.float32 and bits <= _MOST_FLOAT_BITS and takes_span


def compile_product(product: Product, refused: Refused) -> Plan:
    element, rules = product.element, [Rule(ARRAY, product.element.bits), Rule(TABLE)]
    if product.dtype == np.int8:
        fold, planes = (
            bind_fold((_integer_step, element), rules, refused, 1),
            8 // element.bits * (8 % element.bits == 0),
        )

        def exactly(operands: Operands) -> NDArray[np.int64]:
            matrix, x, *_ = operands
            products: NDArray[np.int64] = fold((matrix, _in_plane_order(x, 64, planes or 1)))
            return products + element.min * int(x.sum())

        return exactly
    # One group needs no division, so it shares a compilation whatever the row's length.
    step = _float_step, element, product.span or 1 << 62, product.scaled, product.shifted
    rules += [Rule(TABLE), Rule(TABLE), Rule(INTEGER, 0, 0, INDEX.max)]
    # Whole rows keep a float result independent of the number of threads.
    fold = bind_fold(step, rules, refused, 1, effort=_FLOAT_EFFORT, whole_rows=1)

    def in_floats(operands: Operands) -> NDArray[np.float32]:
        matrix, x, *tables = operands
        groups = matrix.shape[1] // product.span if product.span else 1
        ordered = _in_plane_order(x, 8, _per_lane(element.bits))
        results: NDArray[np.int64] = fold((matrix, ordered, *(x if t is None else t for t in tables), groups))
        return results.view(np.float32)[::2]

    return in_floats
