"""Sources that are one stream, each from a few elements further on, as in ``a[1:] - a[:-1]``.

Most of them start within a byte, and so would be copied and then unpacked. Instead the loop unpacks the stream once,
and shifts the lanes for each source. It is compiled again for their distances, which a *code* lists by slot.
"""

from __future__ import annotations

from ...core.builder import Value
from ...core.expression import Expression, operands
from ..simd.vectors import Pointer, VectorBuilder
from ..strided.call_operands import each_array
from .inputs import lane_bits
from .store_work import StoreWork

_DISTANCE_BITS = 4
_MOST_SLOTS = 14  # Their distances and a variant of the loop fit one integer.
_FURTHEST = (1 << _DISTANCE_BITS) - 1


def second_slot(root: Expression) -> int:
    """The slot of the second array, if the expression could gain from this, and otherwise 0.

    It must have to unpack several arrays of one type. The first slot gives the stream.
    """
    leaves = operands(root)
    arrays = [node for node in leaves if node.name == "array"]
    if len(arrays) < 2 or arrays[0].slot or leaves[-1].slot >= _MOST_SLOTS:
        return 0
    element, result = arrays[0].element, root.element
    is_packed = element.bits > 1 and element.bits % 8 != 0
    is_unpacked = lane_bits(root) != result.bits and (element.bits > 3 or result.boolean or result.bits >= 8)
    return arrays[1].slot if is_packed and is_unpacked and all(node.element is element for node in arrays) else 0


def may_be(work: StoreWork) -> Value:
    """Whether a call's first two arrays start near each other. That spares most programs the compiling of `join`."""
    first, second = work.walk(0), work.walk(work.plan.second_slot)
    apart = (first.start - second.start).absolute()
    return work.plan.second_slot.ne(0) & apart.ne(0) & (apart <= first.bits * _FURTHEST)


def distances(code: int) -> tuple[int, ...]:
    """For each slot, how many elements after the stream's start its array starts."""
    return tuple(code >> slot * _DISTANCE_BITS & _FURTHEST for slot in range(_MOST_SLOTS))


def join(b: VectorBuilder, at: Pointer) -> Value:
    """If a call's arrays are neighbours, make each walk the whole stream and give their code. Otherwise give 0."""
    work = StoreWork(at)
    settings = work.plan
    first, last = b.variable((1 << 63) - 1), b.variable(0)
    with each_array(settings, work, settings.source_count) as (_, source):
        b.return_if(~(source.ndim.eq(1) & source.has_dense_rows) | source.is_big.ne(0), b.integer(0))
        first.value, last.value = first.value.minimum(source.start), last.value.maximum(source.start)
    code = b.variable(0)
    with each_array(settings, work, settings.source_count) as (slot, source):
        apart = source.start - first.value
        b.return_if((apart > source.bits * _FURTHEST) | (apart % source.bits).ne(0), b.integer(0))
        code.value |= apart // source.bits << slot * _DISTANCE_BITS
    with each_array(settings, work, settings.source_count) as (_, source):
        work.ahead = (last.value - first.value) // source.bits
        source.axis(0).length += work.ahead
        source.start = source.low = first.value
        source.high = first.value + source.axis(0).length * source.bits
    return code.value
