"""CUDA as a `Device`."""

from __future__ import annotations

import functools

import numpy as np

from ..core.device import Device, Ordinary, View
from ..core.evaluation import fits_machine
from ..core.layout import WORD_BITS
from ..core.operations import POSITIONS
from ..core.programs import Atomic, Find, Gather, Plan, Program, Reduce, Refused, Scatter, Store
from . import indexing, masks, memory, plans, runtime, single


class Cuda(Device):
    name, is_host = "cuda", False

    allocate_ordinary = staticmethod(memory.empty)
    address = staticmethod(memory.address)
    upload = staticmethod(memory.upload)
    download = staticmethod(memory.download)
    read_words = staticmethod(memory.read_words)
    synchronize = staticmethod(runtime.synchronize)
    describe = staticmethod(runtime.device_name)

    def allocate(self, bit_count: int, zeroed: bool) -> Ordinary:
        return memory.zeros((-(-bit_count // WORD_BITS),), np.uint32, skip=0 if zeroed else bit_count // WORD_BITS)

    def view_of(self, array: Ordinary) -> View:
        return memory.view_of(self, array)

    def supports(self, program: Program) -> bool:
        match program:
            case Store(value, target, None, axis):
                return fits_machine(value) and (axis is None or target == "given" or value.name == "array")
            case Reduce(name, value):
                suits = value.element.kind != "f" or name in ("minimum", "maximum")
                return fits_machine(value) and suits and name not in POSITIONS
            case Find(element):
                return element.kind != "f"
        return isinstance(program, Gather | Atomic) or (isinstance(program, Scatter) and program.operation is None)

    def compile(self, program: Program, refused: Refused) -> Plan:
        match program:
            case Store() | Reduce():
                return plans.checked(self, program, refused)
            case Find():
                return lambda operands: masks.find(*operands)
            case Gather() | Scatter():
                how = program.mode if isinstance(program, Scatter) else None
                return lambda operands: indexing.transfer(operands[0], operands[1], operands[2], how)
            case Atomic():
                return functools.partial(single.step, program)
        raise TypeError(f"device 'cuda' has no kernel for {program}")


DEVICE = Cuda()
