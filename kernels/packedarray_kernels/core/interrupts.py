"""Shelter for work that must not be cut in half, by a signal or by a fork: importing the compiler, and compiling.

A half-done import of Numba cannot be retried, and an exception can leave LLVM's locks held. Python runs signal handlers
only in the main thread, so such work goes to another. The main thread waits where an interrupt does no harm, and the
work then finishes by itself. A fork, or the end of the program, waits for it.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import logging  # noqa: F401  # Numba's import needs logging's lock, so our fork handler must be registered after its.
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_importing = threading.RLock()
_locks: list[Any] = [_importing]


def start_thread(function: Callable[..., object], *arguments: object) -> bool:
    """Start a daemon thread, unless the system refuses. Unlike `threading.Thread.start`, this is a single step."""
    try:
        _thread.start_new_thread(function, arguments)
    except RuntimeError:  # The interpreter is exiting, or a limit on threads is reached.
        return False
    return True


def sheltered(work: Callable[[], Result]) -> Result:
    """``work()``, where no signal handler can interrupt it. The caller must hold no lock that it takes."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[Result] = []
    errors: list[BaseException] = []
    finished = threading.Lock()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finished.release()

    finished.acquire()
    if not start_thread(run):
        return work()
    finished.acquire()
    if errors:
        raise errors.pop()
    return results.pop()


def sheltered_import(load: Callable[[], Result]) -> Result:
    """Call a function that imports something heavy."""

    def locked() -> Result:
        with _importing:
            return load()

    return sheltered(locked)


def hold_across_forks(lock: Any) -> None:
    """Make a fork wait for a re-entrant lock. The child has none of the other threads, so it could never get it."""
    _locks.append(lock)


def _take_locks() -> None:
    for lock in _locks:  # The list can grow while the first is waited for.
        lock.acquire()


def _release_locks() -> None:
    for lock in reversed(_locks):
        with contextlib.suppress(RuntimeError):  # An interrupt came before this one was taken.
            lock.release()


@atexit.register
def _wait_for_work() -> None:
    try:
        _take_locks()
    finally:
        _release_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
