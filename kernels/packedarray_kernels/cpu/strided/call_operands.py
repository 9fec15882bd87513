"""What the compiled entries for stores and reductions share: reading a call's operands, and checking them.

Each entry is compiled once. A plan is an entry bound to its `Settings`, which name the loop that does the work on
dense streams that start on a byte. The entry hands it an array in place if that is such a stream, and otherwise
copies of a few kilobytes at a time.

A loop may work on up to ``GROUP - 1`` elements past its count, and read `codec.OVERREAD` bytes past those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...core.builder import Value
from ...core.element import INDEX
from ...core.expression import Expression
from ...core.programs import Operands, Plan, Refusal, Refused
from ...core.shapes import MAX_AXES, MAX_BITS
from ..python_objects.bound import ArrayField, ObjectField
from ..python_objects.objects import Object, new_integer
from ..runtime import team
from ..runtime.jit import Emitter
from ..simd.records import IntegerField, Record
from ..simd.vectors import CACHE_LINE, Pointer
from . import movers
from .movers import Movers
from .walks import Walk

GROUP = 512
CHUNK_BYTES = 8192  # Three or four buffers of this size stay in the first-level cache.
BUFFER_BYTES = CHUNK_BYTES + GROUP * 4 + CACHE_LINE
PIECE_MULTIPLE = 16 * GROUP  # Pieces of this many elements start on a cache line at any width.
THREAD_BYTES = 1 << 18  # Less work than moving this many bytes is not worth another thread.
FEW_ELEMENTS = 4096  # With fewer the GIL is kept, as the call ends before another thread could take it.
# In bits moved, what it costs to start a row, and to reach an element by itself.
_ROW_COST, _ELEMENT_COST = 512, 128
_MOST_BIG_SLOTS = 60  # Their bits and a variant of the loop fit one integer. Later operands are reordered.
_FURTHEST_IN_PATTERNS = 64  # Big elements with gaps, and up to this many bits apart, are reordered as they are read.

ARRAY, INDICES, TABLE, INTEGER, TRUTH = range(5)


class Rule(NamedTuple):
    """What a plan expects of one operand: for an array its width, and for an integer its range."""

    kind: int
    bits: int = 0
    low: int = 0
    high: int = 0


class RuleRecord(Record):
    """A `Rule` as an entry reads it."""

    kind = IntegerField()
    bits = IntegerField()
    low = IntegerField()
    high = IntegerField()


def rule_for(node: Expression) -> Rule:
    if node.name == "scalar":
        return Rule(TRUTH) if node.element.boolean else Rule(INTEGER, 0, node.low, min(node.high, INDEX.max))
    return Rule(ARRAY, node.element.bits) if node.name == "array" else Rule(TABLE)


def chunk_length(bits: int) -> int:
    """How many elements a buffer takes."""
    return CHUNK_BYTES * 8 // (bits * GROUP) * GROUP


class Settings(team.Sharing):
    """The fixed part of a call."""

    loop = IntegerField()
    chunk = IntegerField()
    thread_bits = IntegerField()
    operand_count = IntegerField()
    rules = ArrayField()
    mover_table = ArrayField()
    compile_mover = ObjectField()
    refused = ObjectField()

    @property
    def movers(self) -> Movers:
        return Movers(self.mover_table, self.compile_mover)

    def rule(self, k: Value) -> RuleRecord:
        return RuleRecord.in_list(self.rules, k)

    @classmethod
    def bind(cls, entry: Emitter, rules: Sequence[Rule], refused: Refused, effort: int = 1, **own: object) -> Plan:
        """``effort`` is the loop's time, divided by the time that it takes just to move its operands."""

        def refuse(reason: int, operands: Operands) -> object:
            return refused(Refusal(reason), operands)

        values = {
            "chunk": chunk_length(max(rule.bits for rule in rules if rule.kind == ARRAY)),
            "thread_bits": 8 * THREAD_BYTES // effort,
            "operand_count": len(rules),
            "rules": np.array(rules, np.int64),
            "mover_table": movers.ADDRESSES,
            "compile_mover": movers.address_of,
            "refused": refuse,
        } | own
        return cls.function(entry, (), **values)


class Work(Record):
    """What each piece of a call is given."""

    settings = IntegerField()
    walks = IntegerField()

    def walk(self, k: Value | int) -> Walk:
        return Walk(self.b.pointer(self.walks) + k * Walk.BYTES)


@contextmanager
def each_array(settings: Settings, work: Work, count: Value) -> Iterator[tuple[Value, Walk]]:
    """Loop over the arrays among the first ``count`` operands."""
    with settings.b.loop(0, count) as k, settings.b.when(settings.rule(k).kind.eq(ARRAY)):
        yield k, work.walk(k)


class Call:
    """Emits the start of an entry. ``joint`` gets the shape that the arrays broadcast to."""

    def __init__(self, settings: Settings, work: Work, operands: Pointer) -> None:
        self.b = b = settings.b
        self.settings = settings
        self.work = work
        self.operands = Object(operands)
        work.settings = settings.at.address
        work.walks = b.scratch((settings.operand_count + 1) * Walk.BYTES).address
        self.joint = work.walk(settings.operand_count)
        self._order = b.scratch(8 * MAX_AXES)
        self._reason = b.variable(0)
        self._refusing = b.ir.append_basic_block("refusing")
        with b.ir.goto_block(self._refusing):
            settings.refused.call(new_integer(self._reason.value), self.operands).return_it()

    def refuse_if(self, condition: Value, reason: Refusal) -> None:
        with self.b.when(condition):
            self._reason.value = self.b.integer(reason)
            self.b.ir.branch(self._refusing)

    def read_operands(self, absent: Value) -> None:
        """Fill the walks, and check the scalars. No operand is passed for the rule ``absent``, if there is one."""
        b = self.b
        with b.loop(0, self.operands.length) as place:
            k = place + (place >= absent).resize(64)
            operand = self.operands[place]
            walk = self.work.walk(k)
            rule = self.settings.rule(k)
            with b.either(rule.kind < INTEGER) as (array, number):
                with array:
                    walk.bits = rule.bits
                    walk.describe(operand, self.settings.view_type)
                    walk.start = rule.kind.eq(TABLE).select(walk.start >> 3, walk.start)
                with number, b.either(rule.kind.eq(TRUTH)) as (truth, integer):
                    with truth:
                        walk.start = operand.truth()
                    with integer:
                        value, overflowed = operand.bounded_integer()
                        walk.start = value
                        self.refuse_if(overflowed | (value < rule.low) | (value > rule.high), Refusal.SCALAR)

    def broadcast(self, count: Value) -> Value:
        """Find the joint shape of the first ``count`` operands, and give its size."""
        b = self.b
        joint = self.joint
        joint.ndim = 0
        with each_array(self.settings, self.work, count) as (_, walk):
            self.refuse_if(walk.ndim > MAX_AXES, Refusal.SHAPE)
            with b.loop(0, walk.ndim) as k:
                length = walk.given_axis(k).length
                known = (k < joint.ndim).select(joint.given_axis(k).length, 1)
                self.refuse_if(length.ne(known) & length.ne(1) & known.ne(1), Refusal.SHAPE)
                joint.given_axis(k).set(known.eq(1).select(length, known), 0)
            joint.ndim = joint.ndim.maximum(walk.ndim)
        size, reach = b.variable(1), b.variable(1)
        with b.loop(0, joint.ndim) as k:
            length = joint.given_axis(k).length
            product = reach.value.resize(128) * length.maximum(1).resize(128)
            self.refuse_if(product >= MAX_BITS, Refusal.SHAPE)
            size.value = size.value * length
            reach.value = product.resize(64)
            self._order[k] = k
        return size.value

    def follow(self, leader: Walk, count: Value) -> None:
        """Put the first ``count`` joint axes in the order that takes ``leader`` through its storage front to back."""
        b = self.b
        joint = self.joint
        order = self._order

        def is_faster(k: Value, other: Value) -> Value:
            return joint.given_axis(k).rank.less(joint.given_axis(other).rank, signed=False)

        with b.loop(0, count) as k:
            own = leader.given_axis(k)
            joint.given_axis(k).stride = ((k < leader.ndim) & own.length.ne(1)).select(own.stride, 0)
            place = b.variable(k)
            with b.repeat_while(lambda: is_faster(k, order[(place.value - 1).maximum(0)]) & place.value.ne(0)):
                order[place.value] = order[place.value - 1]
                place.value -= 1
            order[place.value] = k

    def rotate(self, count: Value) -> None:
        """Move the first ``count`` axes of the order to its end. The others must not have been moved."""
        b = self.b
        rest = self.joint.ndim - count
        with b.loop(0, count) as k:
            self._order[self.joint.ndim - 1 - k] = self._order[count - 1 - k]
        with b.loop(0, rest) as k:
            self._order[k] = count + k

    def merge(self, count: Value, boundary: Value) -> None:
        """`Walk.merge` the arrays among the first ``count`` operands, in the order that has been chosen."""
        with each_array(self.settings, self.work, count) as (_, walk):
            walk.merge(self._order, self.joint, boundary)

    def keep_big(self, count: Value, size: Value, has_loop: Value) -> Value:
        """Leave the first ``count`` operands in their own bit order, if the plan ``has_loop`` for that and it pays.

        Gives a bit for each slot that the loop will then get with its highest bit first.
        """
        b = self.b
        slots = b.variable(0)
        count = (has_loop & (size >= movers.LEAST_FOR_PATTERNS)).select(count.minimum(_MOST_BIG_SLOTS), 0)
        with each_array(self.settings, self.work, count) as (k, walk):
            stride = walk.axis(0).stride
            with b.when(stride.eq(walk.bits) | (stride.absolute() > _FURTHEST_IN_PATTERNS)):
                slots.value |= walk.is_big << k
                walk.reorder = 0
        return slots.value

    def most_pieces(self, count: Value, size: Value) -> Value:
        """Into how many pieces the work can be cut, each of which is worth a thread."""
        cost = self.b.variable(0)
        with each_array(self.settings, self.work, count) as (_, walk):
            rows = size.like(_ROW_COST) // walk.axis(0).length
            cost.value += walk.bits + rows + walk.has_dense_rows.select(size.like(0), _ELEMENT_COST)
        return size // (self.settings.thread_bits // cost.value + 1)
