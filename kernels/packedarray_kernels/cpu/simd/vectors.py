"""The LLVM builder, with what CPU kernels need besides: pointers, shuffles and horizontal arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from ...core.builder import Value
from ...core.lanewise import add_neighbours
from ...emit.llvm import LlvmBuilder, LlvmMemory, Variable, integer_type

BYTE_POINTER = ir.IntType(8).as_pointer()
CACHE_LINE = 64
PREFETCH_BYTES = 1024  # How far ahead of a stream to fetch.
_ALIASING_PERIOD = 4096
_ALIASED = range(24, 344)  # Distances in bytes at which going up is slower. Elsewhere going down is, by a tenth.
_LEAST_STEPS_DOWN = 256  # A shorter loop is often one of several that go up, and would mislead the prefetcher.
_NEON_BYTES = 16
# Larger scratch space comes from the heap. A call nests three functions that have any, and must fit a 128 KiB stack.
# This much holds the three buffers of a store with one source, such as a small unpack.
_MOST_STACK_BYTES = 31 << 10


class VectorBuilder(LlvmBuilder):
    """Vectors may be any length: LLVM splits them into the machine's registers."""

    def __init__(self, ir_builder: Any, features: frozenset[str]) -> None:
        super().__init__(ir_builder)
        self.features = features
        self.loop_depth = 0
        self._stack_bytes = 0
        self._heap_chain: Variable | None = None
        self._cleanups: list[tuple[Variable, Callable[[], None]]] = []

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Loops here are vectorised by hand, so LLVM is spared the time to unroll or vectorise them."""
        self.loop_depth += 1
        with super().repeat_while(condition):
            yield
            last = self.ir.block
        self.loop_depth -= 1
        module = self.ir.module
        hint = module.add_metadata(["llvm.loop.disable_nonforced"])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, hint)
        last.terminator.set_metadata("llvm.loop", loop)

    @contextmanager
    def either_way(self, count: Value, target: Value, sources: Sequence[Value]) -> Iterator[Value]:
        """Loop over ``range(count)``, for steps of any order that advance through streams at these addresses alike.

        On AMD's processors a load waits for an earlier store whose address has the same low bits, and arrays that were
        allocated in turn lie just so. If the target is a little ahead of a source, a long loop therefore goes down.
        """
        goes_down = self.constant(0, 1)
        for source in sources if self.is_amd else ():
            goes_down |= (target - source - _ALIASED.start & _ALIASING_PERIOD - 1) < len(_ALIASED)
        goes_down &= count >= _LEAST_STEPS_DOWN
        first, step = goes_down.select(count - 1, 0), goes_down.select(count.like(-1), 1)
        with self.loop(0, count) as k:
            yield first + k * step

    def in_steps(self, count: Value, step: int, small_step: int = 1) -> Iterator[tuple[Value, int]]:
        """Loop up to ``count`` by a power of two, and through the rest by a smaller step.

        A ``for`` over this emits its body once for each of the two loops, and gets the index and the step.
        """
        whole = count & -step
        for size, low, high in [(step, count.like(0), whole), (small_step, whole, count)]:
            with self.loop(low, high, size) as index:
                yield index, size

    def zero_at_entry(self) -> Variable:
        """A 64-bit variable that is zero until it is set, on whichever path through the function."""
        variable = Variable(self, self.allocate(ir.IntType(64)))
        with self.ir.goto_entry_block():
            variable.value = self.integer(0)
        return variable

    def at_return(self, pending: Variable, clean_up: Callable[[], None]) -> None:
        """Emit ``clean_up()`` at every return where ``pending`` is not zero. The function must be `finish`-ed."""
        self._cleanups.append((pending, clean_up))

    def finish(self) -> None:
        """Lead all the function's returns through its clean-ups."""
        if not self._cleanups:
            return
        returning = [block for block in self.ir.function.blocks if isinstance(block.terminator, ir.Ret)]
        leaving = self.ir.append_basic_block("leaving")
        self.ir.position_at_end(leaving)
        result = self.ir.phi(ir.IntType(64))
        for block in returning:
            result.add_incoming(block.terminator.return_value, block)
            block.instructions.remove(block.terminator)
            block.terminator = None
            with self.ir.goto_block(block):
                self.ir.branch(leaving)
        for pending, clean_up in reversed(self._cleanups):
            with self.when(pending.value.ne(0)):
                clean_up()
        self.ir.ret(result)

    def scratch(self, byte_count: Value | int) -> Pointer:
        """Space that starts on a cache line, and lasts until the function returns.

        A fixed size is taken once for the whole function. A size that is known only at run time is taken each time
        that the code is passed.
        """
        if isinstance(byte_count, Value):
            head = self._heap_head()
            block = self.variable(0)
            with self.when(byte_count > _MOST_STACK_BYTES):
                block.value = self._from_heap(byte_count)
            return self._in_block(head, block.value, byte_count)
        if byte_count > CACHE_LINE and self._stack_bytes + byte_count > _MOST_STACK_BYTES:
            head = self._heap_head()
            size = self.integer(byte_count)
            with self.ir.goto_entry_block():
                return self._in_block(head, self._from_heap(size), size)
        self._stack_bytes += byte_count
        slot = self.allocate(ir.ArrayType(ir.IntType(8), byte_count))
        slot.align = CACHE_LINE
        return Pointer(self, self.ir.bitcast(slot, BYTE_POINTER))

    def _from_heap(self, byte_count: Value) -> Value:
        return self.wrap(self.call("PyMem_RawMalloc", ir.IntType(64), (byte_count + 2 * CACHE_LINE).handle))

    def _in_block(self, head: Variable, block: Value, byte_count: Value) -> Pointer:
        """The space in a heap block, whose first word links it to the one before.

        If the block is null, the space is on the stack. That also serves when the heap is exhausted, as a thread
        without the GIL could not raise an error.
        """
        on_stack = block.eq(0)
        slot = self.ir.alloca(ir.IntType(8), on_stack.select(byte_count + CACHE_LINE, CACHE_LINE).handle)
        slot.align = CACHE_LINE
        start = on_stack.select(Pointer(self, slot).address, block)
        self.pointer(start)[0] = head.value
        head.value = on_stack.select(head.value, block)
        return self.pointer(round_up(start + 8, CACHE_LINE))

    def _heap_head(self) -> Variable:
        """The last block that the function took from the heap."""
        if self._heap_chain is None:
            self._heap_chain = head = self.zero_at_entry()

            def free_all() -> None:
                with self.repeat_while(lambda: head.value.ne(0)):
                    block = head.value
                    head.value = self.pointer(block)[0]
                    self.call("PyMem_RawFree", ir.IntType(64), block.handle)

            self.at_return(head, free_all)
        return self._heap_chain

    def pointer(self, address: Value) -> Pointer:
        return Pointer(self, self.ir.inttoptr(address.handle, BYTE_POINTER))

    def either(self, condition: Value) -> Any:
        """A context that gives two more: one for when the condition holds, and one for otherwise."""
        return self.ir.if_else(condition.handle)

    def integer(self, value: Value | int) -> Value:
        """A 64-bit value from a number or a condition."""
        return value.resize(64) if isinstance(value, Value) else self.constant(value, 64)

    def call_address(self, function: Value, *arguments: Pointer | Value | int) -> Value:
        """Call a function that takes and gives 64-bit integers or addresses."""
        handles = [(x.address if isinstance(x, Pointer) else self.integer(x)).handle for x in arguments]
        signature = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(handles))
        return self.wrap(self.ir.call(self.ir.inttoptr(function.handle, signature.as_pointer()), handles))

    def return_if(self, condition: Value, result: Value) -> None:
        with self.when(condition):
            self.ir.ret(result.handle)

    def lane(self, value: Value, index: int) -> Value:
        return self.wrap(self.ir.extract_element(value.handle, ir.IntType(32)(index)))

    def vector(self, values: Iterable[int], bits: int) -> Value:
        lanes = [value & (1 << bits) - 1 for value in values]
        return self.wrap(ir.Constant(integer_type(bits, len(lanes)), lanes))

    def table(self, values: Iterable[int], bits: int) -> Pointer:
        """Constants in memory."""
        module, constants = self.ir.module, self.vector(values, bits).handle
        table = ir.GlobalVariable(module, constants.type, module.get_unique_name("table"))
        table.initializer = constants
        table.global_constant = True
        table.linkage = "private"
        return Pointer(self, table.bitcast(BYTE_POINTER))

    def splat(self, scalar: Value, lanes: int) -> Value:
        if lanes == 1:
            return scalar
        single = self.ir.bitcast(scalar.handle, ir.VectorType(scalar.handle.type, 1))
        return self.wrap(self.ir.shuffle_vector(single, single, self.vector([0] * lanes, 32).handle))

    def shuffle(self, value: Value, picks: Iterable[int]) -> Value:
        """The picked lanes. A pick of -1 gives zero."""
        chosen = self.vector((value.lanes if pick < 0 else pick for pick in picks), 32)
        return self.wrap(self.ir.shuffle_vector(value.handle, value.like(0).handle, chosen.handle))

    def opaque(self, value: Value) -> Value:
        """The same vector. On x86, LLVM is kept from merging what made it with what uses it."""
        if "+sse2" not in self.features:
            return value
        floats = self.as_float(self.recast(value, 32))
        fenced = self.call(f"llvm.arithmetic.fence.v{floats.type.count}f32", floats.type, floats)
        return self.bits_of(fenced, value.bits, value.lanes)

    def permute(self, data: Value, picks: Sequence[int], *, zeros: bool = True) -> Value:
        """As `shuffle`, for bytes. LLVM is kept from repeating it for each use of the result.

        Without ``zeros``, a pick of -1 gives any byte.
        """
        if not self.picks_bytes:
            return self.opaque(self.shuffle(data, picks))
        # With VBMI, a shuffle that can give zeros is slower than a plain one under a mask.
        taken = self.shuffle(data, (k if pick < 0 else pick for k, pick in enumerate(picks)))
        if zeros:
            taken = self.opaque(self.vector((pick >= 0 for pick in picks), 8)).ne(0).select(taken, 0)
        return self.opaque(taken)

    def join(self, parts: Sequence[Value]) -> Value:
        """Concatenate a power-of-two number of equal vectors."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        order = self.vector(range(2 * low.lanes), 32)
        return self.wrap(self.ir.shuffle_vector(low.handle, high.handle, order.handle))

    def cut(self, value: Value, lanes: int) -> list[Value]:
        return [self.shuffle(value, range(start, start + lanes)) for start in range(0, value.lanes, lanes)]

    def recast(self, value: Value, bits: int) -> Value:
        """The same bits as lanes of another width."""
        return self.wrap(self.ir.bitcast(value.handle, integer_type(bits, value.bits * value.lanes // bits)))

    def intrinsic(self, name: str, bits: int, lanes: int, *arguments: Value) -> Value:
        """Call one of LLVM's intrinsics whose result is integers of this width."""
        return self.wrap(self.call(f"llvm.{name}", integer_type(bits, lanes), *(value.handle for value in arguments)))

    def _overloaded(self, name: str, lanes: int, value: Value, *more: Value) -> Value:
        """An intrinsic whose name ends with the type of its first argument."""
        suffix = f"v{value.lanes}i{value.bits}" if value.lanes > 1 else f"i{value.bits}"
        return self.intrinsic(f"{name}.{suffix}", value.bits, lanes, value, *more)

    def reduce(self, op: str, value: Value) -> Value:
        """Combine the lanes by "add", "or", "umax" or another of LLVM's vector reductions."""
        return self._overloaded(f"vector.reduce.{op}", 1, value)

    def count_ones(self, value: Value) -> Value:
        return self._overloaded("ctpop", value.lanes, value)

    def trailing_zeros(self, value: Value) -> Value:
        return self._overloaded("cttz", value.lanes, value, self.constant(0, 1))

    def reverse_bits(self, value: Value) -> Value:
        return self._overloaded("bitreverse", value.lanes, value)

    @property
    def moves_bits(self) -> bool:
        """Whether `extract_bits` and `deposit_bits` take any mask. If not, it must be a run of the lowest bits."""
        return "+bmi2" in self.features

    def extract_bits(self, word: Value, mask: Value) -> Value:
        """The bits of ``word`` under ``mask``, side by side at the bottom."""
        return self._bmi2("pext", word, mask)

    def deposit_bits(self, word: Value, mask: Value) -> Value:
        """The lowest bits of ``word``, spread out under ``mask``."""
        return self._bmi2("pdep", word, mask)

    def _bmi2(self, name: str, word: Value, mask: Value) -> Value:
        return self.intrinsic(f"x86.bmi.{name}.64", 64, 1, word, mask) if self.moves_bits else word & mask

    def float_op(self, op: str, left: Value, right: Value) -> Value:
        """LLVM's "fadd", "fsub" or "fmul". A product and a sum may fuse."""
        result = getattr(self.ir, op)(self.as_float(left), self.as_float(right), flags=["contract"])
        return self.bits_of(result, left.bits, left.lanes)

    @property
    def is_amd(self) -> bool:
        return "+sse4a" in self.features

    @property
    def has_only_avx2(self) -> bool:
        return "+avx2" in self.features and "+avx512bw" not in self.features

    @property
    def picks_bytes(self) -> bool:
        """Whether a shuffle of the bytes of a whole register is one instruction, and `pick_bytes` exists."""
        return {"+avx512vbmi", "+avx512vl"} <= self.features

    def pick_bytes(self, data: Value, places: Iterable[int]) -> Value:
        """Byte ``k`` becomes the eight bits from bit ``places[k]`` of its 64-bit lane, wrapping round at the top."""
        name = f"x86.avx512.pmultishift.qb.{8 * data.lanes}"
        return self.intrinsic(name, 8, data.lanes, self.vector(places, 8), data)

    def _x86(self, names: tuple[str, str], bits: int, portable: Callable[[], Value], a: Value, b: Value) -> Value:
        """An instruction by its names in AVX2 and AVX-512, on the widest registers that the vectors fill."""
        if "+avx2" not in self.features or a.bits * a.lanes % 256:
            return portable()
        wide = "+avx512bw" in self.features and a.bits * a.lanes % 512 == 0
        size, name = (512, f"avx512.{names[1]}.512") if wide else (256, f"avx2.{names[0]}")
        pairs = zip(self.cut(a, size // a.bits), self.cut(b, size // b.bits), strict=True)
        return self.join([self.intrinsic(f"x86.{name}", bits, size // bits, *pair) for pair in pairs])

    def multiply_high(self, a: Value, b: Value) -> Value:
        """The high halves of the products of unsigned 16-bit lanes."""
        return self._x86(("pmulhu.w", "pmulhu.w"), 16, lambda: (a.resize(32) * b.resize(32) >> 16).resize(16), a, b)

    def sum_bytes(self, value: Value) -> Value:
        """The sum of each 8 unsigned bytes, in 64 bits."""
        data = self.recast(value, 8)
        if "+neon" in self.features and data.lanes % _NEON_BYTES == 0:
            return self.join([self.neon_add_pairs(part, 64) for part in self.cut(data, _NEON_BYTES)])
        names = ("psad.bw", "psad.bw")
        return self._x86(names, 64, lambda: add_neighbours(self.recast(data, 64), 8, 64), data, data.like(0))

    def neon_add_pairs(self, value: Value, until: int, *, signed: bool = False) -> Value:
        """Add a register's neighbouring lanes into lanes twice as wide, until they are this wide."""
        while value.bits < until:
            wide, lanes = 2 * value.bits, value.lanes // 2
            name = f"aarch64.neon.{'s' if signed else 'u'}addlp.v{lanes}i{wide}.v{value.lanes}i{value.bits}"
            value = self.intrinsic(name, wide, lanes, value)
        return value

    def multiply_pairs(self, a: Value, b: Value) -> Value:
        """``a[2k] * b[2k] + a[2k + 1] * b[2k + 1]`` in lanes twice as wide, where the result must fit.

        Lanes are 8 or 16 bits and signed, except that an 8-bit ``a`` is unsigned.
        """

        def halves(value: Value, signed: bool) -> tuple[Value, Value]:
            wide = self.recast(value, 2 * value.bits)
            half = value.bits
            if signed:
                return (wide << half).ashr(half), wide.ashr(half)
            return wide & (1 << half) - 1, wide >> half

        def portable() -> Value:
            (a_even, a_odd), (b_even, b_odd) = halves(a, signed=a.bits == 16), halves(b, signed=True)
            return a_even * b_even + a_odd * b_odd

        names = ("pmadd.ub.sw", "pmaddubs.w") if a.bits == 8 else ("pmadd.wd", "pmaddw.d")
        return self._x86(names, 2 * a.bits, portable, a, b)


@dataclass(frozen=True, slots=True)
class Pointer:
    """An address with no alignment. Adding moves it by bytes, and indexing reads and writes 64-bit slots."""

    builder: VectorBuilder
    handle: Any

    def __add__(self, byte_count: Value | int) -> Pointer:
        distance = byte_count if isinstance(byte_count, Value) else self.builder.constant(byte_count, 64)
        return Pointer(self.builder, self.builder.ir.gep(self.handle, [distance.handle]))

    def __getitem__(self, slot: Value | int) -> Value:
        return (self + slot * 8).load(64)

    def __setitem__(self, slot: Value | int, value: Value | int) -> None:
        (self + slot * 8).store(self.builder.integer(value))

    @property
    def address(self) -> Value:
        return self.builder.wrap(self.builder.ir.ptrtoint(self.handle, ir.IntType(64)))

    @property
    def raw(self) -> Pointer:
        """The same address, without what a subclass adds."""
        return Pointer(self.builder, self.handle)

    def words(self, word_bits: int = 32) -> LlvmMemory:
        return LlvmMemory(self.builder, self.handle, word_bits)

    def load(self, bits: int, lanes: int = 1) -> Value:
        emit = self.builder.ir
        typed = emit.bitcast(self.handle, integer_type(bits, lanes).as_pointer())
        return self.builder.wrap(emit.load(typed, align=1))

    def store(self, value: Value, *, streaming: bool = False) -> None:
        """A streaming store bypasses the caches, and needs an address that is a multiple of 16."""
        emit = self.builder.ir
        handle = value.handle
        stored = emit.store(handle, emit.bitcast(self.handle, handle.type.as_pointer()), 16 if streaming else 1)
        if streaming:
            stored.set_metadata("nontemporal", emit.module.add_metadata([ir.IntType(32)(1)]))

    def copy_from(self, source: Pointer, byte_count: Value) -> None:
        """The two ranges must not overlap."""
        arguments = self.handle, source.handle, byte_count.handle, ir.IntType(1)(0)
        self.builder.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *arguments)

    def fill(self, byte: Value, byte_count: Value) -> None:
        arguments = self.handle, byte.handle, byte_count.handle, ir.IntType(1)(0)
        self.builder.call("llvm.memset.p0.i64", ir.VoidType(), *arguments)

    def prefetch(self, byte_count: int = 1, *, write: bool = False) -> None:
        """Ask for the lines that start within ``byte_count`` bytes. This never faults, wherever it points."""
        options = [ir.IntType(32)(option) for option in (int(write), 3, 1)]
        for line in range(0, byte_count, CACHE_LINE):
            self.builder.call("llvm.prefetch.p0", ir.VoidType(), (self + line).handle, *options)

    def fetch_ahead(self, byte_count: int = 1, *, write: bool = False) -> None:
        """Prefetch for a loop that goes up through a stream. AMD's processors do that better by themselves."""
        if not self.builder.is_amd:
            (self + PREFETCH_BYTES).prefetch(byte_count, write=write)


def round_up(count: Value, multiple: int) -> Value:
    """To a multiple of a power of two."""
    return (count + (multiple - 1)) & -multiple
