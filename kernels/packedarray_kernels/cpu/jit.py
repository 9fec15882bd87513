"""Turns functions that emit LLVM into cached Numba kernels.

An emitter takes a `VectorBuilder`, then its run-time arguments, annotated `Value` or `Pointer`, then what it
is specialised on. An array is passed as its bare address, so being read-only, strided or of another dtype
never causes another compilation.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from ..core.builder import Value
from ..fingerprint import FINGERPRINT
from .vectors import BYTE_POINTER, Pointer, VectorBuilder

Emitter: TypeAlias = Callable[..., Value | None]
Kernel: TypeAlias = Callable[[tuple[Any, ...]], int]

_INT64 = ir.IntType(64)
_pending: dict[str, tuple[Emitter, tuple[Hashable, ...]]] = {}


class _ArrayAddress(types.Type):  # type: ignore[misc]
    """The Numba type of an argument that must be a NumPy array."""

    def __init__(self) -> None:
        super().__init__("ArrayAddress")


register_model(_ArrayAddress)(models.OpaqueModel)


@unbox(_ArrayAddress)  # type: ignore[untyped-decorator]
def _unbox_address(numba_type: Any, array: Any, c: Any) -> Any:
    # PyArray_DATA: in NumPy's ABI the data pointer directly follows the object's header.
    field = c.builder.gep(c.builder.bitcast(array, BYTE_POINTER), [_INT64(object.__basicsize__)])
    return NativeValue(c.builder.load(c.builder.bitcast(field, BYTE_POINTER.as_pointer())))


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first load all that it can compile, which these kernels never use: 40% of a warm start."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def target() -> tuple[str, frozenset[str]]:
    """The processor that Numba compiles for, and its features as LLVM writes them, such as "+avx2"."""
    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    return name, frozenset(features.split(","))


def run_time_pointers(emit: Emitter) -> list[bool]:
    """For each run-time argument of an emitter, whether it is a pointer."""
    kinds = [kind for name, kind in emit.__annotations__.items() if name != "return"]
    return [kind == "Pointer" for kind in kinds if kind in ("Pointer", "Value")]


def _wrap(builder: VectorBuilder, handles: Any) -> list[Pointer | Value]:
    return [builder.wrap(h) if h.type == _INT64 else Pointer(builder, h) for h in handles]


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _body(typing_context: Any, name: Any, arguments: Any) -> Any:
    def generate(context: Any, ir_builder: Any, signature: Any, values: Any) -> Any:
        emit, specialisation = _pending[name.literal_value]
        builder = VectorBuilder(ir_builder, target()[1])
        handles = [ir_builder.extract_value(values[1], k) for k in range(len(arguments))]
        result = emit(builder, *_wrap(builder, handles), *specialisation)
        return _INT64(0) if result is None else result.resize(64).handle

    return types.int64(name, arguments), generate


@functools.cache
def kernel(emit: Emitter, *specialisation: Hashable, more_pointers: tuple[bool, ...] = ()) -> Kernel:
    """A compiled function of one tuple of arrays and integers. It runs without the GIL.

    ``more_pointers`` describes run-time arguments after those that the emitter annotates.
    """
    described = [f"{s.__module__}.{s.__name__}" if isinstance(s, FunctionType) else s for s in (emit, *specialisation)]
    name = f"{emit.__name__}_{hashlib.sha256(repr((FINGERPRINT, described)).encode()).hexdigest()[:16]}"
    _pending[name] = emit, specialisation

    def entry(arguments: tuple[Any, ...]) -> Any:
        return _body(name, arguments)

    # Each name gets its own cache files, so processes that compile at once cannot mix up their kernels.
    entry.__qualname__ = name
    dispatcher = CPUDispatcher(entry, targetoptions={"nopython": True, "nogil": True, "no_cfunc_wrapper": True})
    with contextlib.suppress(RuntimeError):  # No cache folder is writable.
        dispatcher._cache = _Cache(entry)
    pointers = [*run_time_pointers(emit), *more_pointers]
    signature = (types.Tuple([_ArrayAddress() if pointer else types.int64 for pointer in pointers]),)
    with contextlib.suppress(OSError):  # The kernel compiled, but the disk had no room to cache it.
        dispatcher.compile(signature)
    compiled: Kernel = dispatcher.overloads[signature].entry_point
    return compiled


def define_function(builder: VectorBuilder, emit: Emitter, *specialisation: Hashable) -> Value:
    """Emit a function with no result beside the current one. Gives its address."""
    module = builder.ir.module
    parameters = [BYTE_POINTER if pointer else _INT64 for pointer in run_time_pointers(emit)]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), emit.__name__)
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner = VectorBuilder(ir.IRBuilder(function.append_basic_block()), builder.features)
    emit(inner, *_wrap(inner, function.args), *specialisation)
    inner.ir.ret_void()
    return builder.wrap(builder.ir.ptrtoint(function, _INT64))


@functools.cache
def function_address(emit: Emitter, *specialisation: Hashable) -> int:
    """The address of a compiled function with no result, for a kernel to pass to `call_address`."""
    return kernel(define_function, emit, *specialisation)(())


def call_address(builder: VectorBuilder, address: Value, *arguments: Pointer | Value) -> None:
    handles = [argument.handle for argument in arguments]
    signature = ir.FunctionType(ir.VoidType(), [handle.type for handle in handles])
    builder.ir.call(builder.ir.inttoptr(address.handle, signature.as_pointer()), handles)
