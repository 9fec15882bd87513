"""One atomic step on one element, asked for from Python."""

from __future__ import annotations

import numpy as np

from ..access import Access
from ..view import View
from .launch import Launch
from .memory import address, empty, to_host
from .streams import in_turn
from .thread import DeviceMemory, Thread


def atomic(view: View, position: int, name: str, *operands: int) -> int:
    """One of `emulation.ATOMIC_STEPS`, at a bit position in a view's data. Gives the old value."""
    old = empty((1,), np.int64)
    with in_turn(view) as gpu:
        launch = Launch(gpu, _atomic, (Access(view.element, view.placement), name, len(operands)), 1, [])
        launch(address(old), 8 * address(view.data) + position, *operands)
    return int(to_host(old)[0])


def _atomic(thread: Thread, access: Access, name: str, operand_count: int) -> None:
    result, position, *operands = (thread.origin() for _ in range(2 + operand_count))
    with thread.when(thread.index.eq(0)):
        thread.memory(64).store(result // 8, access.atomic(DeviceMemory(thread, None), position, name, *operands))
