"""The SPIR-V builder and memory, through which the emulation and expressions reach Vulkan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from ..core.builder import AtomicOp, BinaryOp, Comparison, Value
from ..core.emulation import sign_extend
from .folding import SIGNED, Folding
from .spirv_module import (
    ARITHMETIC,
    BUFFER_ACCESS,
    Capability,
    Decoration,
    Instruction,
    Module,
    Op,
    Operand,
    StorageClass,
)

_OPCODES = {
    "add": Op.IAdd,
    "sub": Op.ISub,
    "mul": Op.IMul,
    "udiv": Op.UDiv,
    "urem": Op.UMod,
    "and": Op.BitwiseAnd,
    "or": Op.BitwiseOr,
    "xor": Op.BitwiseXor,
    "shl": Op.ShiftLeftLogical,
    "lshr": Op.ShiftRightLogical,
    "ashr": Op.ShiftRightArithmetic,
    "eq": Op.IEqual,
    "ne": Op.INotEqual,
    "ult": Op.ULessThan,
    "ule": Op.ULessThanEqual,
    "slt": Op.SLessThan,
    "sle": Op.SLessThanEqual,
}
_LOGICAL = {"and": Op.LogicalAnd, "or": Op.LogicalOr, "xor": Op.LogicalNotEqual}
_ATOMICS = {"and": Op.AtomicAnd, "or": Op.AtomicOr, "xor": Op.AtomicXor}

_NO_CONTROL = 0
_RELAXED, _ACQUIRE, _RELEASE, _ACQUIRE_RELEASE = 0x0, 0x2, 0x4, 0x8
# For each storage class: who shares it (Device, Workgroup), and the semantics bit that orders it.
_SCOPE = {StorageClass.StorageBuffer: 1, StorageClass.Workgroup: 2}
_ORDERED_MEMORY = {StorageClass.StorageBuffer: 0x40, StorageClass.Workgroup: 0x100}


def arithmetic_needs(*widths: int) -> tuple[Capability, ...]:
    """The capabilities needed to compute with integers of these widths, or to pass them to a function."""
    return tuple(ARITHMETIC[bits] for bits in widths if bits in ARITHMETIC)


class _Emitter:
    """Emits every instruction that it is asked for. All integer types are unsigned, as MLIR's are."""

    def __init__(self) -> None:
        self.module = Module()
        self._block = Instruction(Op.Label)

    def type(self, bits: int, lanes: int = 1) -> Instruction:
        if lanes > 1:
            return self.module.declare(Op.TypeVector, self.type(bits), lanes)
        if bits == 1:
            return self.module.declare(Op.TypeBool)
        return self.module.declare(Op.TypeInt, bits, 0)

    def _float_type(self, bits: int, lanes: int) -> Instruction:
        scalar = self.module.declare(Op.TypeFloat, bits, needs={32: (), 64: (Capability.Float64,)}[bits])
        return scalar if lanes == 1 else self.module.declare(Op.TypeVector, scalar, lanes)

    def pointer_type(self, storage_class: StorageClass, pointee: Instruction) -> Instruction:
        return self.module.declare(Op.TypePointer, storage_class, pointee)

    def variable(self, name: str, storage_class: StorageClass, pointee: Instruction) -> Instruction:
        pointer_type = self.pointer_type(storage_class, pointee)
        variable = self.module.declare(Op.Variable, storage_class, type=pointer_type)
        self.module.name(variable, name)
        return variable

    def emit(self, op: int, *operands: Operand, type: Instruction | None = None) -> Instruction:
        """An instruction that stays even if nothing uses its result."""
        instruction = Instruction(op, list(operands), type)
        self.module.code.append(instruction)
        return instruction

    def expression(self, op: int, bits: int, lanes: int, *operands: Operand) -> Value:
        """An instruction with no effect but its result."""
        instruction = self.emit(op, *operands, type=self.type(bits, lanes))
        instruction.removable = True
        return Value(self, instruction, bits, lanes)

    def _arithmetic(self, op: Op, bits: int, lanes: int, *operands: Value) -> Value:
        result = self.expression(op, bits, lanes, *(operand.handle for operand in operands))
        result.handle.needs = arithmetic_needs(*(operand.bits for operand in operands))
        return result

    def begin_function(
        self, result: Instruction | None, parameters: Sequence[Instruction]
    ) -> tuple[Instruction, list[Instruction]]:
        """Start a function with parameters of these types. Gives the function and the parameters."""
        result = result or self.module.declare(Op.TypeVoid)
        signature = self.module.declare(Op.TypeFunction, result, *parameters)
        function = self.emit(Op.Function, _NO_CONTROL, signature, type=result)
        arguments = [self.emit(Op.FunctionParameter, type=parameter) for parameter in parameters]
        self._begin_block(Instruction(Op.Label))
        return function, arguments

    def end_function(self, result: Value | None = None) -> None:
        if result is None:
            self.emit(Op.Return)
        else:
            self.emit(Op.ReturnValue, result.handle)
        self.emit(Op.FunctionEnd)

    def _begin_block(self, label: Instruction) -> None:
        self.module.code.append(label)
        self._block = label

    def _continue_in(self, label: Instruction) -> None:
        self.emit(Op.Branch, label)
        self._begin_block(label)

    def constant(self, value: int, bits: int, lanes: int = 1) -> Value:
        value &= (1 << bits) - 1
        operands: Sequence[Operand]
        if lanes > 1:
            op, operands = Op.ConstantComposite, [self.constant(value, bits).handle] * lanes
        elif bits == 1:
            op, operands = Op.ConstantTrue if value else Op.ConstantFalse, []
        else:
            op, operands = Op.Constant, [value >> start & 0xFFFF_FFFF for start in range(0, bits, 32)]
        made = self.module.declare(op, *operands, type=self.type(bits, lanes), needs=arithmetic_needs(bits))
        return Value(self, made, bits, lanes)

    def binary(self, op: BinaryOp, left: Value, right: Value) -> Value:
        if left.bits > 1:
            right = right.resize(left.bits) if right.bits == 1 else right
            return self._arithmetic(_OPCODES[op], left.bits, left.lanes, left, right)
        # A condition is a bool in SPIR-V, which has logic of its own and must be widened for anything else.
        if op in _LOGICAL:
            return self._arithmetic(_LOGICAL[op], 1, left.lanes, left, right)
        return self.binary(op, left.resize(32), right.resize(32)).resize(1)

    def invert(self, value: Value) -> Value:
        return self._arithmetic(Op.LogicalNot if value.bits == 1 else Op.Not, value.bits, value.lanes, value)

    def compare(self, op: Comparison, left: Value, right: Value) -> Value:
        if left.bits == 1:
            left, right = (side.resize(32, signed=op in SIGNED) for side in (left, right))
        return self._arithmetic(_OPCODES[op], 1, left.lanes, left, right)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if condition.lanes < if_true.lanes:
            condition = self.broadcast(condition, if_true.lanes)
        return self._arithmetic(Op.Select, if_true.bits, if_true.lanes, condition, if_true, if_false)

    def resize(self, value: Value, bits: int, signed: bool) -> Value:
        if value.bits == 1:
            return value.select(self.constant(-1 if signed else 1, bits, value.lanes), 0)
        if bits == 1:
            return (value & 1).ne(0)
        if signed and (value.bits, bits) == (32, 64):
            # Lavapipe 22 gets the wrong answer when it compares the result of this SConvert with a constant.
            return sign_extend(value.resize(64), 32)
        return self.expression(Op.SConvert if signed else Op.UConvert, bits, value.lanes, value.handle)

    def to_float(self, value: Value, signed: bool, bits: int) -> Value:
        value = value.resize(max(value.bits, 32), signed=signed)
        op = Op.ConvertSToF if signed else Op.ConvertUToF
        number = self.emit(op, value.handle, type=self._float_type(bits, value.lanes))
        return self.expression(Op.Bitcast, bits, value.lanes, number)

    def from_float(self, pattern: Value, float_bits: int, bits: int) -> Value:
        float_type = self._float_type(float_bits, pattern.lanes)
        number = self.emit(Op.Bitcast, pattern.resize(float_bits).handle, type=float_type)
        return self.expression(Op.ConvertFToS, max(bits, 32), pattern.lanes, number).resize(bits)

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        return self._arithmetic(Op.CompositeConstruct, scalar.bits, lanes, *[scalar] * lanes)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        return self._selection(condition)

    @contextmanager
    def _selection(self, condition: Value) -> Iterator[None]:
        body, merge = Instruction(Op.Label), Instruction(Op.Label)
        self.emit(Op.SelectionMerge, merge, _NO_CONTROL)
        self.emit(Op.BranchConditional, condition.handle, body, merge)
        self._begin_block(body)
        yield
        self._continue_in(merge)

    def until_stable(self, first: Value, step: Callable[[Value], Value]) -> Value:
        """Loop on ``value = step(value)`` until a step gives back what it was given."""
        before = self._block
        header, body, again, done = (Instruction(Op.Label) for _ in range(4))
        self._continue_in(header)
        current = self.expression(Op.Phi, first.bits, first.lanes, first.handle, before)
        self.emit(Op.LoopMerge, done, again, _NO_CONTROL)
        self._continue_in(body)
        following = step(current)
        current.handle.operands += [following.handle, again]
        self.emit(Op.BranchConditional, following.eq(current).handle, done, again)
        self._begin_block(again)
        self.emit(Op.Branch, header)
        self._begin_block(done)
        return current


class SpirvBuilder(Folding, _Emitter):
    def known(self, value: Value) -> int | None:
        if value.handle.op == Op.Constant:
            return sum(word << 32 * k for k, word in enumerate(value.handle.operands))
        return {Op.ConstantTrue: 1, Op.ConstantFalse: 0}.get(value.handle.op)

    def buffer(self, name: str, bits: int, descriptor: tuple[int, int], *, writable: bool) -> Instruction:
        """The storage buffer at a descriptor set and binding: a block that holds one array of any length."""
        module = self.module
        needs = (BUFFER_ACCESS[bits],) if bits in BUFFER_ACCESS else ()
        array = module.declare(Op.TypeRuntimeArray, self.type(bits), needs=needs)
        block = module.declare(Op.TypeStruct, array)
        variable = self.variable(name, StorageClass.StorageBuffer, block)
        module.decorate(array, Decoration.ArrayStride, bits // 8)
        module.decorate(block, Decoration.Block)
        module.decorate_member(block, Decoration.Offset, 0)
        if not writable:
            module.decorate_member(block, Decoration.NonWritable)
        module.decorate(variable, Decoration.DescriptorSet, descriptor[0])
        module.decorate(variable, Decoration.Binding, descriptor[1])
        return variable


@dataclass(frozen=True, slots=True)
class SpirvMemory:
    """The integers in a storage buffer, or in the workgroup array that ``pointer`` points to.

    A target may be able to store 8 or 16 bits but not compute with them. ``word_bits`` is then 32, and each
    word is converted, as ``signed`` says, on its way to and from ``stored_bits``.
    """

    builder: SpirvBuilder
    pointer: Instruction
    word_bits: int
    stored_bits: int
    signed: bool = False
    storage_class: StorageClass = StorageClass.StorageBuffer
    ordered: bool = True

    def length(self) -> Value:
        return self.builder.expression(Op.ArrayLength, 32, 1, self.pointer, 0)

    def load(self, index: Value) -> Value:
        stored = self.builder.expression(Op.Load, self.stored_bits, 1, self._address(index))
        return stored.resize(self.word_bits, signed=self.signed)

    def store(self, index: Value, word: Value) -> None:
        self.builder.emit(Op.Store, self._address(index), word.resize(self.stored_bits).handle)

    def atomic(self, op: AtomicOp, index: Value, operand: Value) -> Value:
        return self._atomic(_ATOMICS[op], self._address(index), self._semantics(_ACQUIRE_RELEASE), operand)

    def update(self, index: Value, change: Callable[[Value], Value]) -> Value:
        # Barriers around a relaxed loop order as much as an ordered swap does, and are paid for once.
        # Lavapipe 22 also loses stores when ordered atomics sit in a loop that its lanes leave unevenly.
        address, relaxed = self._address(index), self.builder.constant(_RELAXED, 32)
        self._barrier(_RELEASE)
        old = self.builder.until_stable(
            self._atomic(Op.AtomicLoad, address, relaxed),
            lambda word: self._atomic(Op.AtomicCompareExchange, address, relaxed, relaxed, change(word), word),
        )
        self._barrier(_ACQUIRE)
        return old

    def _address(self, index: Value) -> Instruction:
        builder = self.builder
        in_block = self.storage_class == StorageClass.StorageBuffer
        member = [builder.constant(0, 32).handle] if in_block else []
        pointer_type = builder.pointer_type(self.storage_class, builder.type(self.stored_bits))
        return builder.emit(Op.AccessChain, self.pointer, *member, index.handle, type=pointer_type)

    def _scope(self) -> Value:
        return self.builder.constant(_SCOPE[self.storage_class], 32)

    def _semantics(self, order: int) -> Value:
        semantics = order | _ORDERED_MEMORY[self.storage_class] if self.ordered else _RELAXED
        return self.builder.constant(semantics, 32)

    def _barrier(self, order: int) -> None:
        if self.ordered:
            self.builder.emit(Op.MemoryBarrier, self._scope().handle, self._semantics(order).handle)

    def _atomic(self, op: Op, address: Instruction, *operands: Value) -> Value:
        handles = (operand.handle for operand in (self._scope(), *operands))
        old = self.builder.emit(op, address, *handles, type=self.builder.type(self.word_bits))
        return Value(self.builder, old, self.word_bits)
