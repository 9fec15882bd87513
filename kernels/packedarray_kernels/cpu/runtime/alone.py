"""Runs a kernel without atomics, where it can prove that no other thread reaches its target's words meanwhile.

The call is then *alone*. It keeps the GIL while it writes, so any other writer would have to be one of these:

- Another process, or code that was given the memory. But the library allocated the words, and has never lent them.
- One of our kernels that has already let go of the GIL. But `team.share` counts those, and there are none.

A Python with no GIL is never alone.
"""

from __future__ import annotations

from collections.abc import Callable

from ...core.builder import Value
from ...runtime.threads import HAS_GIL
from ..python_objects.objects import Object, without_gil
from ..python_objects.operand_objects import ViewObject
from . import team

BATCH_WORDS = 1 << 20  # Changing this many takes a few milliseconds, as long as Python lets a thread keep the GIL.
MOST_HELPERS = 1  # With more threads, sharing the work gains more than dropping the atomics does.


def is_alone(settings: team.Sharing, target: Object) -> Value:
    """Whether a call that writes this operand is alone, until it next lets go of the GIL or runs any Python."""
    b = settings.b
    found = b.variable(target.has_type(settings.view_type) & team.is_idle(settings.board) & int(HAS_GIL))
    with b.when(found.value):
        found.value = ViewObject(target).has_unlent_words
    return found.value


def in_batches(
    settings: team.Sharing, target: Object, size: Value, length: Value, run: Callable[[Value, Value, bool], None]
) -> None:
    """Emit ``run(start, stop, alone)`` over ``range(size)``. Other threads get a turn after each ``length``."""
    b = settings.b
    with b.loop(0, size, length) as start:
        with b.when(start.ne(0)), without_gil(b):
            pass
        stop = (start + length).minimum(size)
        with b.either(is_alone(settings, target)) as (alone, in_company):
            with alone:
                run(start, stop, True)
            with in_company, team.detached(settings.board):
                run(start, stop, False)
