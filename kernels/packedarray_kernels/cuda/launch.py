"""Compile kernels on first use, and remember how to launch them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from . import runtime
from .runtime import Gpu
from .thread import BLOCK_SIZE, Thread

_Plan = TypeVar("_Plan")
# A plan costs more host time than a large kernel runs for, so the recent ones are kept.
_PLANS_KEPT = 1024


def remembered(plan: Callable[..., _Plan]) -> Callable[..., _Plan]:
    return functools.lru_cache(_PLANS_KEPT)(plan)


class Launch:
    """At least ``thread_count`` threads of the kernel that ``emit(thread, *options)`` writes.

    The kernel reads ``fixed`` with `Thread.argument`, and the numbers of each call with `Thread.origin`.
    """

    def __init__(
        self, gpu: Gpu, emit: Callable[..., None], options: tuple[Any, ...], thread_count: int, fixed: list[int]
    ) -> None:
        self._kernel = functools.partial(_compiled, gpu, emit, options, len(fixed))
        self._grid = runtime.grid(-(-thread_count // BLOCK_SIZE), BLOCK_SIZE)
        self._fixed = fixed

    def __call__(self, *origins: int) -> None:
        runtime.start(self._kernel(len(origins)), self._grid, *self._fixed, *origins)


def threads_sharing(gpu: Gpu, count: int) -> int:
    """How many threads should loop over ``count`` items between them."""
    # This makes 24 blocks a multiprocessor: whole waves, whether their registers let 8, 6, 4 or 3 run at once.
    return min(count, 3 * gpu.resident_threads)


@functools.cache
def _compiled(
    gpu: Gpu, emit: Callable[..., None], options: tuple[Any, ...], fixed_count: int, origin_count: int
) -> Any:
    def body(ir_builder: Any, arguments: list[Any]) -> None:
        emit(Thread(ir_builder, arguments[:fixed_count], arguments[fixed_count:]), *options)

    body.__name__ = "packedarray" + emit.__name__
    return runtime.compile_kernel(body, fixed_count + origin_count)
