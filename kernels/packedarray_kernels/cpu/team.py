"""Shares one kernel call between threads, without going back to Python for each piece.

Waking a thread, or handing it the GIL, can take longer than a whole matrix-vector product. So the caller
posts its job on a *board* and starts on it at once, helpers claim pieces as they arrive, and a helper watches
the board for a fraction of a millisecond before it goes back to sleep. There is one board: a caller that finds
it taken works alone.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from llvmlite import ir

from ..core import threads
from ..core.builder import Value
from .jit import Emitter, Kernel, call_address, define_function, kernel, run_time_pointers
from .vectors import Pointer, VectorBuilder

# The board's slots. The two counters have cache lines of their own.
_FUNCTION, _ARGUMENTS, _SIZE, _LENGTH, _HELPERS, _UNCLAIMED, _UNFINISHED = 0, 1, 2, 3, 4, 16, 32
_PIECES_PER_THREAD = 32


def _watch(board: Pointer, slot: int) -> Value:
    return board.builder.wrap(board.builder.ir.load_atomic(_address(board, slot), "acquire", 8))


def _address(board: Pointer, slot: int) -> Any:
    return board.words(64).address(board.builder.constant(slot, 64))


def _pause(b: VectorBuilder) -> int:
    """Spin politely. Gives roughly how many such spins make 200 microseconds."""
    if "+sse2" not in b.features:
        return 200_000
    b.call("llvm.x86.sse2.pause", ir.VoidType())
    return 8_000


def _try_a_piece(b: VectorBuilder, board: Pointer, unclaimed: Value) -> None:
    # The job is read only after a claim, and cannot end or change before that piece is finished.
    claim = b.ir.cmpxchg(_address(board, _UNCLAIMED), unclaimed.handle, (unclaimed - 1).handle, "acq_rel", "acquire")
    with b.when(b.wrap(b.ir.extract_value(claim, 1))):
        size, length = board[_SIZE], board[_LENGTH]
        start = ((size + length - 1) // length - unclaimed) * length
        call_address(b, board[_FUNCTION], start, (start + length).minimum(size), b.pointer(board[_ARGUMENTS]))
        b.ir.atomic_rmw("sub", _address(board, _UNFINISHED), size.like(1).handle, "acq_rel")


def _help(b: VectorBuilder, board: Pointer, number: Value) -> None:
    idle = b.variable(0)
    with b.repeat_while(lambda: idle.value < _pause(b)):
        unclaimed = _watch(board, _UNCLAIMED)
        idle.value += 1
        with b.when((unclaimed > 0) & (number < _watch(board, _HELPERS))):
            _try_a_piece(b, board, unclaimed)
            idle.value = number.like(0)


def _piece(b: VectorBuilder, start: Value, stop: Value, slots: Pointer, emit: Emitter, *fixed: Hashable) -> None:
    pointers = run_time_pointers(emit)[2:]
    emit(b, start, stop, *(b.pointer(slots[k]) if pointer else slots[k] for k, pointer in enumerate(pointers)), *fixed)


def _lead(b: VectorBuilder, board: Pointer, helpers: Value, length: Value, size: Value, *rest: Any) -> None:
    """``rest`` is the emitter's run-time arguments after its range, the emitter, and its specialisation."""
    count = next(k for k, argument in enumerate(rest) if callable(argument))
    slots, function = b.stack(8 * count), define_function(b, _piece, *rest[count:])
    for k, argument in enumerate(rest[:count]):
        slots[k] = argument.address if isinstance(argument, Pointer) else argument
    with b.either(helpers.eq(0)) as (alone, together):
        with alone:
            call_address(b, function, size.like(0), size, slots)
        with together:
            pieces = (size + length - 1) // length
            job = {_FUNCTION: function, _ARGUMENTS: slots.address, _SIZE: size, _LENGTH: length, _HELPERS: helpers}
            for slot, value in (job | {_UNFINISHED: pieces}).items():
                board[slot] = value
            b.ir.store_atomic(pieces.handle, _address(board, _UNCLAIMED), "release", 8)
            with b.repeat_while(lambda: _watch(board, _UNFINISHED).ne(0)):
                unclaimed = _watch(board, _UNCLAIMED)
                with b.either(unclaimed > 0) as (work, wait):
                    with work:
                        _try_a_piece(b, board, unclaimed)
                    with wait:
                        _pause(b)


class _Team:
    def __init__(self) -> None:
        self.board, self.in_use = np.zeros(48, np.int64), threading.Lock()
        self._alarms: list[threading.Lock] = []

    def wake(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, and starts no more threads.
            while len(self._alarms) < count:
                alarm, arguments = threading.Lock(), (self.board, len(self._alarms))
                threading.Thread(None, _serve, "packedarray", (alarm, kernel(_help), arguments), daemon=True).start()
                self._alarms.append(alarm)
        for alarm in self._alarms[:count]:
            if alarm.locked():
                alarm.release()


def _serve(alarm: threading.Lock, help_kernel: Callable[[Any], int], arguments: tuple[Any, ...]) -> None:
    while alarm.acquire():
        help_kernel(arguments)


_team = _Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Team.__init__(_team))


def piece_length(size: int, least: int, multiple: int = 1) -> int:
    """How much of ``size`` to claim at a time: all of it, unless there are two pieces of ``least``."""
    if size < 2 * least or (thread_count := threads.available()) == 1:
        return size
    pieces = min(size // max(least, 1), _PIECES_PER_THREAD * thread_count)
    return -(-size // (pieces * multiple)) * multiple


def leader(emit: Emitter, *specialisation: Hashable) -> Kernel:
    """A function of ``(board, helpers, piece length, size, *the rest)``. With no helpers it ignores the board."""
    return kernel(_lead, emit, *specialisation, more_pointers=tuple(run_time_pointers(emit)[2:]))


@functools.cache
def shared_kernel(emit: Emitter, *specialisation: Hashable) -> Callable[[int, int, tuple[Any, ...]], None]:
    """For an emitter whose first two arguments are a range: a function of ``(size, piece length, the rest)``."""
    lead, team = leader(emit, *specialisation), _team

    def run(size: int, length: int, arguments: tuple[Any, ...]) -> None:
        if length >= size or not team.in_use.acquire(blocking=False):
            lead((team.board, 0, size, size, *arguments))
            return
        try:
            helpers = min(threads.available(), -(-size // length)) - 1
            team.wake(helpers)
            lead((team.board, helpers, length, size, *arguments))
        finally:
            team.in_use.release()

    return run
