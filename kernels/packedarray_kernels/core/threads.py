"""How many threads a call may use, and a pool for work that has Python in it, such as NumPy on blocks.

Numba's own pool is not used, because it aborts the process under concurrent callers or after a fork.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 1024

_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_inside = threading.local()


@functools.cache
def _pool() -> Any:
    from concurrent.futures import ThreadPoolExecutor  # A fifth of packedarray's import time.

    return ThreadPoolExecutor(MAX_THREADS, "packedarray")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def get_num_threads() -> int:
    """The most threads that one call uses. It starts as the number of cores that the process may use.

    Examples
    --------
    >>> pk.get_num_threads() >= 1
    True
    """
    return _count


def set_num_threads(n: int) -> None:
    """Set the most threads that one call uses, for the whole process.

    Examples
    --------
    >>> before = pk.get_num_threads()
    >>> pk.set_num_threads(1)
    >>> pk.get_num_threads()
    1
    >>> pk.set_num_threads(before)
    """
    global _count
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _count = operator.index(n)


def available() -> int:
    """How many threads the caller may use: one, if it is itself a part of some parallel work."""
    return 1 if getattr(_inside, "busy", False) else _count


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item], most: int = MAX_THREADS) -> list[Result]:
    """``[work(item) for item in items]``, on at most ``most`` threads, of which the caller is one."""
    helpers = min(available(), most, len(items)) - 1
    if helpers < 1:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = iter(range(len(items)))

    def take_turns() -> None:
        _inside.busy = True
        try:
            for index in waiting:
                results[index] = work(items[index])
        finally:
            _inside.busy = False
            for _ in waiting:  # After an error or an interrupt, leave nothing for the others to start.
                pass

    futures = []
    try:
        for _ in range(helpers):
            # The context carries np.errstate.
            futures.append(_pool().submit(contextvars.copy_context().run, take_turns))
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        pass
    try:
        take_turns()
    finally:
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error
    return results
