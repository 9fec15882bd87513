"""Timing a job's two sides against each other."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .jobs import Job

_LEAST_SAMPLE = 1e-3


class Timing(NamedTuple):
    packed_seconds: float
    native_seconds: float

    @property
    def speedup(self) -> float:
        return self.native_seconds / self.packed_seconds


def _sample(call: Callable[[], Any], finish: Callable[[], None]) -> float:
    """Seconds a call, over enough calls to be measurable."""
    start, calls = time.perf_counter(), 0
    while True:
        call()
        finish()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= _LEAST_SAMPLE:
            return elapsed / calls


def measure(job: Job, finish: Callable[[], None] = lambda: None, seconds: float = 0.2) -> Timing:
    """Check the result, then give each side's best time in about ``seconds``.

    The packed side goes first, because BLAS leaves threads spinning that would slow it.
    """
    job.check()
    best = []
    for call in (job.packed, job.native):
        deadline = time.perf_counter() + seconds / 2
        samples: list[float] = []
        while len(samples) < 2 or time.perf_counter() < deadline:
            samples.append(_sample(call, finish))
        best.append(min(samples))
    return Timing(*best)
