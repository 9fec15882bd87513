"""Compile kernels on first use, and launch them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from . import runtime
from .gpu import Gpu
from .thread import BLOCK_SIZE, Thread

# isort: split
from cuda.core import LEGACY_DEFAULT_STREAM, LaunchConfig, launch

_Answer = TypeVar("_Answer")
# Planning costs more host time than a large kernel runs for, so the recent answers are kept.
_ANSWERS_KEPT = 1024


def remembered(function: Callable[..., _Answer]) -> Callable[..., _Answer]:
    return functools.lru_cache(_ANSWERS_KEPT)(function)


class Section(NamedTuple):
    """At least this many threads, which run the code that ``emit(thread, *options)`` writes."""

    emit: Callable[..., None]
    options: tuple[Hashable, ...]
    threads: int
    arguments: list[int]


class Launch:
    """Sections side by side in one kernel, each in blocks of its own. It holds no address, so it serves many calls."""

    def __init__(self, gpu: Gpu, *sections: Section) -> None:
        blocks = [-(-section.threads // BLOCK_SIZE) for section in sections]
        self._gpu, self._config = gpu, LaunchConfig(grid=sum(blocks), block=BLOCK_SIZE)
        self._source = _one_source(tuple((s.emit, s.options, len(s.arguments)) for s in sections))
        self._arguments = [int(n) for count, s in zip(blocks, sections, strict=True) for n in (count, *s.arguments)]

    def start(self, origins: list[int]) -> None:
        """Queue it, inside a `Turn`. Every section reads the same origins, which are signed 64-bit numbers."""
        kernel = _compiled(self._gpu, self._source, len(origins))
        launch(LEGACY_DEFAULT_STREAM, self._config, kernel, *self._arguments, *origins)


def threads_sharing(gpu: Gpu, count: int) -> int:
    """How many threads should loop over ``count`` items between them."""
    # This makes 24 blocks a multiprocessor: whole waves, whether their registers let 8, 6, 4 or 3 run at once.
    return min(count, 3 * gpu.resident_threads)


@dataclass(frozen=True, eq=False)
class _KernelSource:
    """Each section's emitter, options and number of arguments. Equal ones are one object, which is quick to hash."""

    sections: tuple[tuple[Callable[..., None], tuple[Hashable, ...], int], ...]


_one_source = functools.cache(_KernelSource)


@functools.cache
def _compiled(gpu: Gpu, source: _KernelSource, origin_count: int) -> Any:
    argument_count = sum(1 + count for _, _, count in source.sections)

    def body(ir_builder: Any, numbers: list[Any]) -> None:
        at, thread = 0, None
        for emit, options, count in source.sections:
            thread = Thread(ir_builder, numbers[at : at + 1 + count], numbers[argument_count:], after=thread)
            with thread.when(thread.is_in_section):
                emit(thread, *options)
            at += 1 + count

    # Profilers show this name.
    name = "packedarray_" + source.sections[-1][0].__name__.lstrip("_")
    return runtime.compile_kernel(name, body, argument_count + origin_count)
