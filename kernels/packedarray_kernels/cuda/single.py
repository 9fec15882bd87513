"""One atomic step or store on one element, asked for from Python."""

from __future__ import annotations

import numpy as np

from ..core.layout import placement
from ..core.programs import Atomic, Operands
from ..emit.access import Access
from .launch import launch
from .memory import address, download, empty
from .streams import in_turn
from .thread import DeviceMemory, Thread


def step(program: Atomic, operands: Operands) -> int | None:
    view, position, *numbers = operands
    position += 8 * address(view.data)
    access = Access(program.element, placement(program.element.bits, (), (), position))
    old = None if program.name == "store" else empty((1,), np.int64)
    with in_turn(view) as gpu:
        launch(gpu, _atomic, (access, program.name), 1, [], [0 if old is None else address(old), position, *numbers])
    return None if old is None else int(download(old)[0])


def _atomic(thread: Thread, access: Access, name: str) -> None:
    result, position, *operands = (thread.origin() for _ in range(4 if name == "cas" else 3))
    with thread.when(thread.index.eq(0)):
        if name == "store":
            access.store(thread.memory(), position, operands[0])
        else:
            thread.memory(64).store(result // 8, access.atomic(DeviceMemory(thread, None), position, name, *operands))
