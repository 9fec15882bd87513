"""Order this back end's work with other libraries' streams, without making the host wait."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cuda.bindings.driver import CUevent_flags

from ..core.device import View
from .runtime import STREAM, Gpu, current_gpu, driver


@contextmanager
def in_turn(*operands: object) -> Iterator[Gpu]:
    """Work queued inside follows what the operands' streams hold now, and precedes what they get later."""
    gpu = current_gpu()
    named = [view.data.__cuda_array_interface__.get("stream") for view in operands if isinstance(view, View)]
    streams = {stream for stream in (*named, *_current_streams()) if stream and stream != STREAM}
    for stream in streams:
        _follow(STREAM, stream)
    yield gpu
    for stream in streams:
        _follow(stream, STREAM)


def _current_streams() -> Iterator[int]:
    # A PyTorch tensor names no stream, and either library may be working on memory that it borrowed from us.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield torch.cuda.current_stream().cuda_stream
    if cupy := sys.modules.get("cupy"):
        yield cupy.cuda.get_current_stream().ptr


def _follow(follower: int, leader: int) -> None:
    event = driver.cuEventCreate(CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
    driver.cuEventRecord(event, leader)
    driver.cuStreamWaitEvent(follower, event, 0)
    driver.cuEventDestroy(event)
