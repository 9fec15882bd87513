"""One atomic step on one element, asked for from Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.element import Element
from ..core.view import Placement
from ..emit.access import Access
from .launch import Launch
from .memory import address, empty, to_host
from .streams import in_turn
from .thread import DeviceMemory, Thread


def atomic_kernel(element: Element, placement: Placement, name: str) -> Callable[[tuple[Any, int, int, int]], int]:
    """A function of ``(words, bit position, operand, second operand)`` that gives the old value."""
    access = Access(element, placement).require_atomic(name)

    def run(arguments: tuple[Any, int, int, int]) -> int:
        words, position, *operands = arguments
        old = empty((1,), np.int64)
        with in_turn() as gpu:
            Launch(gpu, _atomic, (access, name), 1, [])(address(old), 8 * address(words) + position, *operands)
        return int(to_host(old)[0])

    return run


def _atomic(thread: Thread, access: Access, name: str) -> None:
    result, position, *operands = (thread.origin() for _ in range(4 if name == "cas" else 3))
    with thread.when(thread.index.eq(0)):
        old = access.atomic(DeviceMemory(thread, None), position, name, *operands)
        thread.memory(64).store(result // 8, old)
