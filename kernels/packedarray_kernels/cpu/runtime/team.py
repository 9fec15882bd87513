"""Shares one kernel call between threads, without going back to Python for each piece.

Waking a thread, or handing it the GIL, can take longer than a whole matrix-vector product. So the caller
posts its job on a *board* and starts on it at once, helpers claim pieces as they arrive, and a helper watches
the board for a fraction of a millisecond before it goes back to sleep. There is one board: a caller that finds
it taken works by itself. It is taken and given up in compiled code, where no interrupt can come between.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from ...core.builder import Value
from ...core.programs import Operands, Plan
from ...runtime import threads
from ...runtime.interrupts import start_thread
from ..python_objects.bound import ArrayField, Bound, ConstantField, ObjectField, python_function
from ..python_objects.objects import Object, new_integer, without_gil
from ..simd.vectors import Pointer, VectorBuilder
from .jit import Emitter, define_function, run_time_pointers

# The board's slots: the job, whether a caller has the board, and two counts of pieces on cache lines of their own.
_FUNCTION, _JOB, _SIZE, _LENGTH, _HELPERS, _TAKEN = range(6)
_UNCLAIMED, _UNFINISHED = 16, 32
_DETACHED = 48  # How many calls are running without the GIL. Only a thread that holds the GIL uses this slot.
_PIECES_PER_THREAD = 32  # Enough that a thread which is held up delays the call by little.
# About 200 microseconds of watching, with and without a pause instruction in each turn.
_PAUSED_SPINS, _BARE_SPINS = 8_000, 200_000

BOARD = np.zeros(_DETACHED + 1, np.int64)
_alarms: list[threading.Lock] = []
_starting = threading.Lock()


def _address(board: Pointer, slot: int) -> Any:
    return board.words(64).address(board.builder.constant(slot, 64))


def _watch(board: Pointer, slot: int) -> Value:
    return board.builder.wrap(board.builder.ir.load_atomic(_address(board, slot), "acquire", 8))


def _post(board: Pointer, slot: int, value: Value) -> None:
    board.builder.ir.store_atomic(value.handle, _address(board, slot), "release", 8)


def _swapped(board: Pointer, slot: int, old: Value, new: Value) -> Value:
    b = board.builder
    outcome = b.ir.cmpxchg(_address(board, slot), old.handle, new.handle, "acq_rel", "acquire")
    return b.wrap(b.ir.extract_value(outcome, 1))


def _pause(b: VectorBuilder) -> int:
    """Emit the processor's hint for a busy wait, if it has one. Gives the turns that a helper waits before sleeping."""
    if "+sse2" not in b.features:
        return _BARE_SPINS
    b.call("llvm.x86.sse2.pause", ir.VoidType())
    return _PAUSED_SPINS


def _try_a_piece(b: VectorBuilder, board: Pointer, unclaimed: Value) -> None:
    # The job is read only after a claim, and cannot end or change before that piece is finished.
    with b.when(_swapped(board, _UNCLAIMED, unclaimed, unclaimed - 1)):
        size, length = board[_SIZE], board[_LENGTH]
        start = ((size + length - 1) // length - unclaimed) * length
        b.call_address(board[_FUNCTION], start, (start + length).minimum(size), board[_JOB])
        b.ir.atomic_rmw("sub", _address(board, _UNFINISHED), size.like(1).handle, "acq_rel")


def _help(b: VectorBuilder, board_array: Pointer, arguments: Pointer) -> Value:
    """Take pieces until none has come for a while. The one argument is the helper's number."""
    board = Object(board_array).data
    number = Object(arguments)[0].integer()
    idle = b.variable(0)
    with without_gil(b), b.repeat_while(lambda: idle.value < _pause(b)):
        unclaimed = _watch(board, _UNCLAIMED)
        idle.value += 1
        with b.when((unclaimed > 0) & (number < _watch(board, _HELPERS))):
            _try_a_piece(b, board, unclaimed)
            idle.value = number.like(0)
    return Object(arguments).kept()


def piece_length(size: Value, most_pieces: Value, helpers: Value, multiple: Value) -> Value:
    """How much of ``size`` a thread claims at a time."""
    pieces = helpers.eq(0).select(size.like(1), most_pieces.minimum((helpers + 1) * _PIECES_PER_THREAD))
    return rounded_share(size, pieces, multiple)


def rounded_share(size: Value, pieces: Value, multiple: Value) -> Value:
    """The least length, of those that are such a multiple, at which so many pieces cover ``size``."""
    return ((size - 1) // (pieces * multiple) + 1) * multiple


@contextlib.contextmanager
def detached(board: Pointer) -> Iterator[None]:
    """Let go of the GIL to work on arrays. `alone` relies on every such kernel being counted here."""
    board[_DETACHED] += 1
    with without_gil(board.builder):
        yield
    board[_DETACHED] -= 1


def is_idle(board: Pointer) -> Value:
    """Whether no call is `detached`."""
    return board[_DETACHED].eq(0)


def share(board: Pointer, helpers: Value, length: Value, size: Value, function: Value, job: Pointer) -> None:
    """Call ``function(start, stop, job)`` over ``range(size)``, in pieces of ``length`` if any helpers come."""
    b = board.builder
    together = b.variable(helpers.ne(0))
    with b.when(together.value):
        together.value = _swapped(board, _TAKEN, size.like(0), size.like(1))
    with detached(board), b.either(together.value) as (shared, unshared):
        with unshared:
            b.call_address(function, 0, size, job)
        with shared:
            pieces = (size + length - 1) // length
            posted = {_FUNCTION: function, _JOB: job.address, _SIZE: size, _LENGTH: length, _HELPERS: helpers}
            for slot, value in (posted | {_UNFINISHED: pieces}).items():
                board[slot] = value
            _post(board, _UNCLAIMED, pieces)
            with b.repeat_while(lambda: _watch(board, _UNFINISHED).ne(0)):
                unclaimed = _watch(board, _UNCLAIMED)
                with b.either(unclaimed > 0) as (work, wait):
                    with work:
                        _try_a_piece(b, board, unclaimed)
                    with wait:
                        _pause(b)
            _post(board, _TAKEN, size.like(0))


def recruit(most_pieces: int) -> int:
    """Wake as many helpers as the caller may use on work of this many pieces, and give their number."""
    count = min(threads.available(), most_pieces) - 1
    if count < 1:
        return 0
    if len(_alarms) < count:
        watch = python_function(BOARD, _help)
        with _starting:
            while len(_alarms) < count and start_thread(_serve, alarm := threading.Lock(), watch, len(_alarms)):
                _alarms.append(alarm)
    for alarm in _alarms[:count]:
        if alarm.locked():
            with contextlib.suppress(RuntimeError):  # Another caller has just woken this helper.
                alarm.release()
    return count


class Sharing(Bound):
    """The settings of an entry that may share its work."""

    board = ArrayField()
    recruiter = ObjectField()
    clock = ConstantField(time.perf_counter)
    switch_interval = ConstantField(sys.getswitchinterval)

    @classmethod
    def function(cls, emit: Emitter, specialisation: tuple[Hashable, ...], **values: object) -> Callable[..., Any]:
        return super().function(emit, specialisation, board=BOARD, recruiter=recruit, **values)

    def recruit(self, most_pieces: Value) -> Value:
        helpers = self.b.variable(0)
        with self.b.when(most_pieces > 1):
            helpers.value = self.recruiter.ask(most_pieces)
        return helpers.value


def _serve(alarm: threading.Lock, watch: Plan, number: int) -> None:
    while alarm.acquire():
        watch((number,))


def _start_afresh() -> None:
    global _starting
    _starting = threading.Lock()
    BOARD[:] = 0
    _alarms.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def _piece(b: VectorBuilder, start: Value, stop: Value, slots: Pointer, emit: Emitter, *fixed: Hashable) -> None:
    pointers = run_time_pointers(emit)[2:]
    emit(b, start, stop, *(b.pointer(slots[k]) if pointer else slots[k] for k, pointer in enumerate(pointers)), *fixed)


def _lead(b: VectorBuilder, board: Pointer, arguments: Pointer, emit: Emitter, *fixed: Hashable) -> Value:
    """The arguments are the size, the most pieces, the number of helpers, and then the emitter's own."""
    given = Object(arguments)
    pointers = run_time_pointers(emit)[2:]
    size, most_pieces, helpers = (given[k].integer() for k in range(3))
    slots = b.scratch(8 * len(pointers))
    for k, pointer in enumerate(pointers):
        slots[k] = given[3 + k].data.address if pointer else given[3 + k].integer()
    length = piece_length(size, most_pieces, helpers, size.like(1))
    share(Object(board).data, helpers, length, size, define_function(b, _piece, emit, *fixed), slots)
    return new_integer(size.like(0)).kept()


@functools.cache
def shared_kernel(emit: Emitter, *specialisation: Hashable) -> Callable[[int, int, Operands], None]:
    """For an emitter whose first two arguments are a range: a function of ``(size, most pieces, the rest)``.

    The rest are integers, and NumPy arrays for its pointers.
    """
    lead = python_function(BOARD, _lead, emit, *specialisation)

    def run(size: int, most_pieces: int, arguments: Operands) -> None:
        lead((size, most_pieces, recruit(most_pieces) if most_pieces > 1 else 0, *arguments))

    return run
