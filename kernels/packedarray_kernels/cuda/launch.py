"""Compile kernels on first use, and launch them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from . import runtime
from .runtime import Gpu
from .thread import BLOCK_SIZE, Thread

_Answer = TypeVar("_Answer")
# Planning costs more host time than a large kernel runs for, so the recent answers are kept.
_ANSWERS_KEPT = 1024


def remembered(function: Callable[..., _Answer]) -> Callable[..., _Answer]:
    return functools.lru_cache(_ANSWERS_KEPT)(function)


def launch(
    gpu: Gpu, emit: Callable[..., None], options: Hashable, threads: int, arguments: list[int], origins: list[int]
) -> None:
    """Queue at least this many threads of the kernel that ``emit(thread, *options)`` writes."""
    kernel = _compiled(gpu, emit, options, len(arguments), len(origins))
    runtime.start(kernel, -(-threads // BLOCK_SIZE), BLOCK_SIZE, *arguments, *origins)


def threads_sharing(gpu: Gpu, count: int) -> int:
    """How many threads should loop over ``count`` items between them."""
    # This makes 24 blocks a multiprocessor: whole waves, whether their registers let 8, 6, 4 or 3 run at once.
    return min(count, 3 * gpu.resident_threads)


@functools.cache
def _compiled(
    gpu: Gpu, emit: Callable[..., None], options: tuple[Hashable, ...], argument_count: int, origin_count: int
) -> Any:
    def body(ir_builder: Any, numbers: list[Any]) -> None:
        emit(Thread(ir_builder, numbers[:argument_count], numbers[argument_count:]), *options)

    body.__name__ = "packedarray" + emit.__name__
    return runtime.compile_kernel(body, argument_count + origin_count)
