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

_BATCH = 1 << 20  # Storing this many elements takes a few milliseconds at most.
MOST_HELPERS = 1  # With more threads, sharing the work gains more than dropping the atomics does.


def is_alone(settings: team.Sharing, target: Object) -> Value:
    """Whether a call that writes this operand is alone, until it next lets go of the GIL or runs any Python."""
    b = settings.b
    found = b.variable(target.has_type(settings.view_type) & team.is_idle(settings.board) & int(HAS_GIL))
    with b.when(found.value):
        found.value = ViewObject(target).has_unlent_words
    return found.value


def in_batches(
    settings: team.Sharing, target: Object, size: Value, multiple: Value, run: Callable[[Value, Value, bool], None]
) -> None:
    """Emit ``run(start, stop, alone)`` over ``range(size)``, cut at such multiples. Other threads get their turns.

    A thread asks for the GIL only after it has waited for a whole switch interval, and waits anew whenever the GIL is
    let go. So to let go more often than that would keep it waiting for ever.
    """
    b = settings.b
    length = team.rounded_share(size, size // _BATCH + 1, multiple)
    interval = settings.switch_interval.ask_float()

    def next_turn() -> Value:
        return b.float_binary("fadd", settings.clock.ask_float(), b.float_binary("fadd", interval, interval))

    start, turn = b.variable(0), b.variable(next_turn())
    with b.repeat_while(lambda: (start.value < size) & is_alone(settings, target)):
        stop = (start.value + length).minimum(size)
        run(start.value, stop, True)
        start.value = stop
        with b.when((stop < size) & b.float_compare("olt", turn.value, settings.clock.ask_float())):
            with without_gil(b):
                pass
            turn.value = next_turn()
    with b.when(start.value < size), team.detached(settings.board):
        run(start.value, size, False)
