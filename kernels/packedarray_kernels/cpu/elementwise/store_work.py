"""What a store's entry, its pieces and its loops share: the settings of a plan, and the state of a call."""

from __future__ import annotations

from ..python_objects.bound import ArrayField, ObjectField
from ..python_objects.late_code import LateCode
from ..simd.records import IntegerField
from ..strided.call_operands import (
    Settings,
    Work,
)

# The target is given, a new packed array, or a new ordinary one. With NONE, the loop writes to a table instead.
GIVEN, PACKED, ORDINARY, NONE = range(4)
# The variants of a loop: one that stores as usual, one whose stores go round the caches, and one that only checks.
CACHED, STREAMING, CHECKING, VARIANT_COUNT = range(4)


class StoreSettings(Settings):
    """The sources come first among the operands, then the target, then any indices. A new target is not passed.

    ``loop(target, streams, count, first index)`` gives whether it met a fault, and ``mask_loop`` writes ones where
    elements are to be stored. ``variant(number)`` is a Python function that gives the address of a variant of the loop.
    The loop's count is ``scale`` times the elements, so a loop on single bits can serve any width. Indices apply along
    ``axis``, which is -1 if there are none. No other thread can see a ``private`` target. A ``uniform`` store
    has no array among its sources.

    If the plan ``takes_big`` arrays as they are, the variant's number also has ``VARIANT_COUNT`` times the bits of
    `Call.keep_big`. With a ``second_slot``, the number is instead negative where `neighbours.join` gives a code: it
    has ``VARIANT_COUNT`` times that taken off.
    """

    target = IntegerField()
    source_count = IntegerField()
    axis = IntegerField()
    can_fault = IntegerField()
    scale = IntegerField()
    streaming_bits = IntegerField()
    only_copies = IntegerField()
    private = IntegerField()
    uniform = IntegerField()
    mask_loop = IntegerField()
    takes_big = IntegerField()
    second_slot = IntegerField()
    variant = ObjectField()
    form = ObjectField()
    dtype = ObjectField()
    part_table = ArrayField()
    compile_part = ObjectField()

    @property
    def parts(self) -> LateCode:
        """The parts of the entry that many programs never need."""
        return LateCode(self.part_table, self.compile_part)


class StoreWork(Work):
    """With a ``row_length``, pieces are whole rows of that length, and are taken in strips as wide as a tile.

    ``held`` is null, or the address where the turn that checks leaves all its results, for the next turn to copy.
    Each thread takes up to ``scratch_bytes`` for its buffers. A loop for `neighbours` needs its stream for ``ahead``
    elements past its count.
    """

    loop = IntegerField()
    cached_loop = IntegerField()
    variant = IntegerField()
    buffered = IntegerField()
    backwards = IntegerField()
    row_length = IntegerField()
    faulted = IntegerField()
    held = IntegerField()
    scratch_bytes = IntegerField()
    ahead = IntegerField()

    @property
    def plan(self) -> StoreSettings:
        return StoreSettings(self.b.pointer(self.settings))
