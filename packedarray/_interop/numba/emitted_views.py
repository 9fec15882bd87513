"""A packed array's layout in the code being emitted: indexing it, and reaching one element."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.cpython import slicing

from packedarray_kernels.core.builder import Value
from packedarray_kernels.core.shapes import StoreMode
from packedarray_kernels.emit.llvm import LlvmMemory

from .defining import Code, Typed
from .model import ANY_CUDA_MEMORY, PackedType, enable_launches

_SMALLEST_PAGE = min(mmap.PAGESIZE, 4096)


def index_items(index: Any) -> list[Any]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def items_of(code: Code, given: Typed) -> list[Typed]:
    """The items of a tuple, or any other value alone."""
    if not isinstance(given.type, types.BaseTuple):
        return [given]
    return list(map(Typed, cgutils.unpack_tuple(code.ir, given.value), given.type))


def indexed_type(array: PackedType, index: Any) -> Any:
    """The type of ``array[index]``: a scalar, or a view."""
    items = index_items(index)
    if not all(isinstance(x, types.Integer | types.SliceType | types.NoneType | types.EllipsisType) for x in items):
        raise TypingError(
            f"in a kernel, a packed array takes only integers, slices, None and ... as indices, not {index}: "
            "loop over an array of indices or a mask"
        )
    taken = sum(isinstance(item, types.Integer | types.SliceType) for item in items)
    if taken > array.ndim:
        raise TypingError(f"too many indices: the packed array has {array.ndim} axes, not {taken}")
    if items.count(types.ellipsis) > 1:
        raise TypingError("an index can only have a single ellipsis ('...')")
    ndim = array.ndim - sum(isinstance(item, types.Integer) for item in items) + items.count(types.none)
    return array.with_ndim(ndim) if ndim or types.ellipsis in items else array.scalar


def _may_count_up(index: Any) -> bool:
    """Whether an index may be a loop's counter: not if it was loaded, hashed or masked. Only speed depends on it."""
    if not isinstance(index, ir.Instruction):
        return True
    if isinstance(index, ir.LoadInstr):
        (slot,) = index.operands
        before = index.parent.instructions[: index.parent.instructions.index(index)]
        stored = [x.operands[0] for x in before if isinstance(x, ir.StoreInstr) and x.operands[1] is slot]
        return not isinstance(slot, ir.GEPInstr) and all(map(_may_count_up, stored[-1:]))
    if index.opname in ("sext", "zext", "trunc", "select"):
        return _may_count_up(index.operands[-1])
    return index.opname not in ("and", "or", "xor", "mul", "shl", "lshr", "ashr")


class _SingleWords(LlvmMemory):
    """Words whose loads LLVM leaves scalar. It would use x86's gathers, which on many processors are slower."""

    def load(self, index: Value) -> Value:
        return self.builder.wrap(self.builder.ir.load_atomic(self.address(index), "unordered", self.word_bits // 8))


@dataclass(frozen=True)
class EmittedView:
    """A view in the code being emitted. ``last`` is the last integer index: its row's start, itself, and its stride."""

    code: Code
    type: PackedType
    words: Any
    shape: list[Value]
    strides: list[Value]
    offset: Value
    last: tuple[Value, Value, Value] | None = None

    @classmethod
    def of(cls, code: Code, array: Typed) -> EmittedView:
        fields = code.fields(array)
        shape, strides = code.integers(fields.shape), code.integers(fields.bit_strides)
        return cls(code, array.type, fields.words, shape, strides, code.b.wrap(fields.bit_offset))

    def as_array(self) -> Typed:
        """It borrows the reference to the words."""
        array_type = self.type.with_ndim(len(self.shape))
        fields = self.code.fields(Typed(None, array_type))
        fields.words = self.words
        fields.shape = self.code.tuple_of(self.shape).value
        fields.bit_strides = self.code.tuple_of(self.strides).value
        fields.bit_offset = self.offset.handle
        return Typed(fields._getvalue(), array_type)

    def __getitem__(self, index: Typed) -> EmittedView:
        items = items_of(self.code, index)
        skipped = len(self.shape) - sum(isinstance(item.type, types.Integer | types.SliceType) for item in items)
        axes = list(enumerate(zip(self.shape, self.strides, strict=True)))
        kept = []
        offset = self.offset
        last = None
        for item in items:
            if item.type == types.none:
                kept.append((offset.like(1), offset.like(0)))
            elif item.type == types.ellipsis:
                kept += [axes.pop(0)[1] for _ in range(skipped)]
            else:
                axis, (length, stride) = axes.pop(0)
                if isinstance(item.type, types.SliceType):
                    start, count, step = self._resolved_slice(item, length)
                    kept.append((count, (count > 1).select(step * stride, stride)))
                else:
                    start = self._resolved_integer(item, length, axis)
                    last = offset, start, stride
                offset += start * stride
        kept += [axis for _, axis in axes]
        return replace(self, shape=[n for n, _ in kept], strides=[s for _, s in kept], offset=offset, last=last)

    def _resolved_integer(self, item: Typed, length: Value, axis: int) -> Value:
        index = self.code.b.wrap(item.value).resize(64, signed=item.type.signed)
        if item.type.signed:
            index = (index < 0).select(index + length, index)
        if self.code.context.enable_boundscheck:
            cgutils.do_boundscheck(self.code.context, self.code.ir, index.handle, length.handle, axis)
        return index

    def _resolved_slice(self, item: Typed, length: Value) -> tuple[Value, Value, Value]:
        """The start, the number of elements and the step."""
        code = self.code
        fields = code.fields(item)
        step = code.b.wrap(fields.step) if item.type.has_step else length.like(1)
        code.raise_if(step.eq(0), ValueError, "slice step cannot be zero")
        slicing.fix_slice(code.ir, fields, length.handle)
        count = code.b.wrap(slicing.get_slice_length(code.ir, fields))
        return (count > 0).select(code.b.wrap(fields.start), 0), count, step

    @property
    def storage(self) -> Any:
        return self.code.context.make_array(self.type.words)(self.code.context, self.code.ir, self.words)

    def memory(self, *, to_store: bool = False) -> LlvmMemory:
        if not self.code.on_gpu:
            return LlvmMemory(self.code.b, self.storage.data)
        if self.type.device == "cpu":
            enable_launches()  # So that the launch is refused with the reason.
        from packedarray_kernels import cuda

        in_global = cuda.StoreMemory if to_store else cuda.DeviceMemory
        if self.type.device == ANY_CUDA_MEMORY:
            return cuda.AnyMemory(self.code.b, self.storage.data, in_global=in_global)
        return in_global(self.code.b, self.storage.data)

    def scalar(self, value: Value) -> Any:
        return self.code.cast(Typed(value.handle, types.int64), self.type.scalar)

    def _whole_element(self) -> Any:
        """The address of an 8-, 16- or 32-bit element, written so that LLVM sees the stride between elements."""
        start, index, stride = self.last or (self.offset, self.offset.like(0), self.offset.like(0))
        shift = self.type.access.element.bits.bit_length() - 1
        units = replace(self.memory(), word_bits=self.type.access.element.bits)
        return units.address((start >> shift) + index * stride.ashr(shift))

    def load(self, rounds: Value | None = None) -> Any:
        """The element of a view that has no axes. ``rounds`` is for `counted_loads`."""
        b = self.code.b
        access = self.type.access
        words = self.memory()
        if self.code.on_gpu or access.is_big or self.last is None:
            return self.scalar(access.load(words, self.offset))
        if access.placement == "whole":
            unit = b.wrap(b.ir.load(self._whole_element()))
            return self.scalar((unit.ne(0) if access.element.boolean else unit).resize(64))
        if access.placement == "contained" and rounds is None and not _may_count_up(self.last[1].handle):
            return self.scalar(access.load(_SingleWords(b, words.pointer), self.offset))  # One word beats a window.
        # The test is the same for the whole of a loop, so LLVM makes it once and keeps two copies of the loop.
        start, index, stride = self.last
        storage = self.storage
        loaded = b.variable(0)
        first_byte = b.wrap(b.ir.ptrtoint(storage.data, start.handle.type))
        last_byte = first_byte + b.wrap(storage.nitems) * 4 - 1
        before, after = access.margins
        has_margins = last_byte % _SMALLEST_PAGE <= _SMALLEST_PAGE - after
        if rounds is not None:  # A window may start before the row does, if the index lags behind the rounds.
            has_margins &= (first_byte % _SMALLEST_PAGE >= before) | (index >= rounds)
        with b.either(stride.eq(access.element.bits) & has_margins) as (dense, spaced):
            with dense:
                loaded.value = access.load_in_row(words, start, index, rounds, b.features)
            with spaced:
                loaded.value = access.load(_SingleWords(b, words.pointer), self.offset)
        return self.scalar(loaded.value)

    def store(self, value: Value, mode: StoreMode) -> None:
        element = self.type.access.element
        if self.type.access.placement == "whole" and not (self.code.on_gpu or self.type.access.is_big):
            stored = value.ne(0) if element.boolean else value
            self.code.ir.store(stored.resize(element.bits).handle, self._whole_element())
        else:
            self.type.access.store(self.memory(to_store=True), self.offset, value, mode)
