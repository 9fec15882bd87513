"""Turns functions that emit LLVM into machine code, for the target and the cache that Numba's settings name.

An *emitter* takes a `VectorBuilder`, then its run-time arguments, annotated `Value` or `Pointer`, then what it is
specialised on. Its code is optimised once and skips Numba's typing, which would take most of a first call.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import sysconfig
import uuid
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias, TypeVar

import llvmlite
from llvmlite import binding, ir
from numba import config, njit
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from ...core.builder import Value
from ...core.device import Form, View
from ...core.element import Element
from ...core.programs import ByScalar
from ...runtime import interrupts
from ...runtime.fingerprint import FINGERPRINT
from ...runtime.importing import allow_imports_at_exit
from ..python_objects import offsets
from ..python_objects.objects import immortal
from ..simd.vectors import VectorBuilder

Emitter: TypeAlias = Callable[..., Value | None]

_INT64 = ir.IntType(64)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PYTHON_BUILD = sysconfig.get_config_var("EXT_SUFFIX")
_Result = TypeVar("_Result")

interrupts.hold_across_forks(global_compiler_lock)


def _with_compiler(work: Callable[[], _Result]) -> _Result:
    """``work()``, under Numba's lock and out of the reach of interrupts."""
    if global_compiler_lock.is_locked():  # This thread holds it, so a sheltering thread would never get it.
        return work()
    result: _Result = interrupts.sheltered(global_compiler_lock(work))
    return result


@functools.cache
def _host() -> tuple[str, str, str]:
    """The triple, processor and features that Numba compiles for."""
    features = binding.get_host_cpu_features()
    if not config.ENABLE_AVX:
        features.update({name: False for name in features if name.startswith("avx")})
    return (
        binding.get_process_triple(),
        binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME,
        features.flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES,
    )


def target() -> tuple[str, frozenset[str]]:
    """The name and features of the processor that kernels are compiled for."""
    triple, name, features = _host()
    implied = ["+neon"] if triple.startswith(("aarch64", "arm64")) else []  # On macOS, LLVM may list no features.
    return name, frozenset([*features.split(","), *implied])


@functools.cache
def _machine() -> tuple[binding.TargetMachine, binding.ExecutionEngine]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, name, features = _host()
    options = {"cpu": name, "features": features, "opt": 3, "codemodel": "jitdefault", "jit": True}
    machine = binding.Target.from_triple(triple).create_target_machine(**options)
    return machine, immortal(binding.create_mcjit_compiler(binding.parse_assembly(""), machine))


def run_time_pointers(emit: Emitter) -> list[bool]:
    """For each run-time argument of an emitter, whether it is a pointer."""
    kinds = [kind for name, kind in emit.__annotations__.items() if name != "return"]
    return [kind == "Pointer" for kind in kinds if kind in ("Pointer", "Value")]


def _define(module: ir.Module, name: str, emit: Emitter, specialisation: tuple[Hashable, ...]) -> ir.Function:
    pointers = run_time_pointers(emit)
    function = ir.Function(module, ir.FunctionType(_INT64, [_INT64] * len(pointers)), name)
    function.attributes.add("nounwind")
    b = VectorBuilder(ir.IRBuilder(function.append_basic_block()), target()[1])
    arguments = [
        b.pointer(x) if pointer else x for x, pointer in zip(map(b.wrap, function.args), pointers, strict=True)
    ]
    result = emit(b, *arguments, *specialisation)
    b.ir.ret(b.integer(0 if result is None else result).handle)
    b.finish()
    return function


def define_function(b: VectorBuilder, emit: Emitter, *specialisation: Hashable) -> Value:
    """Emit a function beside the current one, and give its address."""
    function = _define(b.ir.module, b.ir.module.get_unique_name(emit.__name__), emit, specialisation)
    function.linkage = "internal"
    function.attributes.add("noinline")
    return b.wrap(b.ir.ptrtoint(function, _INT64))


def _compiling(emit: Emitter) -> Any:
    """A context that reports a compilation as Numba's event, for the tools that time or forbid those."""
    if sys.is_finalizing():  # Numba can no longer make a dispatcher.
        allow_imports_at_exit()
        return contextlib.nullcontext()
    data = {"dispatcher": njit(emit), "args": (), "return_type": None, "built_in": True}
    return event.trigger_event("numba:compile", data)


def _optimise(module: binding.ModuleRef, machine: binding.TargetMachine, lightly: bool) -> None:
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    if lightly:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    else:
        passes = builder.getModulePassManager()
    passes.run(module, builder)


def _object_code(name: str, emit: Emitter, specialisation: tuple[Hashable, ...], lightly: bool) -> bytes:
    machine, _ = _machine()
    with _compiling(emit):
        module = ir.Module(name)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        _define(module, name, emit, specialisation)
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        _optimise(parsed, machine, lightly)
        return bytes(machine.emit_object(parsed))


@functools.cache
def _cache_folder() -> Path:
    """The one that the user chose, or else the package's own, or for a read-only package the user's cache."""
    if config.CACHE_DIR:
        return Path(config.CACHE_DIR, "packedarray")
    package = Path(__file__).parent
    if os.access(package, os.W_OK):
        return package / "__pycache__"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "packedarray")


def _cached(name: str, make: Callable[[], bytes]) -> bytes:
    """The code in the file of this name. If that is missing or fails its checksum, it is made and perhaps saved."""
    folder = _cache_folder()
    path = folder / f"{name}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(name.encode() + code).digest():
            return code
    code = make()
    unfinished = folder / f"{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(hashlib.sha256(name.encode() + code).digest() + code)
        os.replace(unfinished, path)
    with contextlib.suppress(OSError):  # It is still there if the disk was full.
        unfinished.unlink()
    return code


@functools.cache
def function_address(emit: Emitter, *specialisation: Hashable, lightly: bool = False) -> int:
    """The address of a compiled function, which takes and gives 64-bit integers or addresses.

    Code with no hot loop of its own can be optimised ``lightly``. It then runs as fast, and compiles in half the time.
    """
    return _with_compiler(lambda: _load(emit, specialisation, lightly))


def _described(part: object) -> object:
    """What a kernel is specialised on, in a form whose ``repr`` is the same in every process."""
    if isinstance(part, FunctionType):
        return f"{part.__module__}.{part.__name__}"
    return (part, offsets.described(part)) if isinstance(part, type) else part


def _load(emit: Emitter, specialisation: tuple[Hashable, ...], lightly: bool) -> int:
    host = _host(), _PYTHON_BUILD, *map(offsets.described, (View, Form, Element, ByScalar))
    identity = repr((FINGERPRINT, llvmlite.__version__, host, list(map(_described, (emit, *specialisation)))))
    name = f"{emit.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    _, engine = _machine()
    if not engine.get_function_address(name):  # Another thread may have been first.
        code = _cached(name, lambda: _object_code(name, emit, specialisation, lightly))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
    return int(engine.get_function_address(name))
