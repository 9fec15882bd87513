"""Emitted LLVM beside one-line C loops and NumPy, and the cost of a Vulkan call. Needs cc and the vulkan extra."""

import ctypes
import math
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from llvmlite import binding

import packedarray as pk
from packedarray import compiler

SIZES = (1 << 16, 1 << 24)
DTYPES = ("bool", "uint2", "int4", "uint8", "uint3", "uint12")
ROUNDS = 9

# What a C programmer would write for each word. A width that does not divide 32 needs a running buffer.
C_PACK = """
    for (long w = 0; w < count / N; w++) { unsigned x = 0; for (int k = 0; k < N; k++) x |= FIELD(values[w * N + k]) << k * B; words[w] = x; }
"""  # noqa: E501
C_UNPACK = """
    for (long w = 0; w < count / N; w++) for (int k = 0; k < N; k++) values[w * N + k] = EXTEND(words[w] >> k * B);
"""
C_PACK_ACROSS_WORDS = """
    unsigned long x = 0; int held = 0;
    for (long i = 0; i < count; i++) { x |= (unsigned long)FIELD(values[i]) << held; if ((held += B) >= 32) *words++ = x, x >>= 32, held -= 32; }
"""  # noqa: E501
C_UNPACK_ACROSS_WORDS = """
    unsigned long x = 0; int held = 0;
    for (long i = 0; i < count; i++, x >>= B, held -= B) { if (held < B) x |= (unsigned long)*words++ << held, held += 32; values[i] = EXTEND(x); }
"""  # noqa: E501
KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def best_times(*calls, clock=time.thread_time):
    """The least seconds that each call takes, with the calls taking turns."""
    best = [math.inf] * len(calls)
    for _ in range(ROUNDS):
        for k, call in enumerate(calls):
            start, count = clock(), 0
            while (elapsed := clock() - start) < 0.005 or not count:
                call()
                count += 1
            best[k] = min(best[k], elapsed / count)
    return best


def compile_c(dtype, folder):
    pack, unpack = (C_PACK_ACROSS_WORDS, C_UNPACK_ACROSS_WORDS) if 32 % dtype.bits else (C_PACK, C_UNPACK)
    signature = "(unsigned *restrict words, long word_count, int *restrict values, long count)"
    source = f"""
        #define B {dtype.bits}
        #define N (32 / B)
        #define FIELD(v) {"(unsigned)((v) != 0)" if dtype.kind == "b" else "((v) & ((1u << B) - 1))"}
        #define EXTEND(x) (({"int" if dtype.min else "unsigned"})((x) << (32 - B)) >> (32 - B))
        void pack{signature} {{ {pack} }}
        void unpack{signature} {{ {unpack} }}"""
    path = Path(folder, f"{dtype}.so")
    command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(path)


def compile_llvm(text):
    """As ``clang -O3 -march=native`` would."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
    machine = binding.Target.from_default_triple().create_target_machine(opt=3, **host)
    module, tuning = binding.parse_assembly(text), binding.create_pipeline_tuning_options(3)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning.slp_vectorization = True
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def compare_with_c(op, dtype, library, rng):
    engine = compile_llvm(compiler.emit_llvm(op, dtype))
    sides = KERNEL(engine.get_function_address(op)), KERNEL((op, library))
    for size in SIZES:
        values = rng.integers(dtype.min, dtype.max + 1, size, np.int32)
        words = np.array(pk.asarray(values, dtype).words)
        written = words if op == "pack" else values
        expected, arguments = written.copy(), (words.ctypes.data, len(words), values.ctypes.data, size)
        calls = [partial(side, *arguments) for side in sides]
        for call in calls:
            written[:] = 0
            call()
            assert np.array_equal(written, expected)
        ours, theirs = best_times(*calls)
        print(f"LLVM {op} of {size} {dtype}: {ours / size * 1e12:.0f} ps an element, {theirs / ours:.2f}x the C loop")


@pk.fuse
def life(g):
    n = g[:-2, :-2] + g[:-2, 1:-1] + g[:-2, 2:] + g[1:-1, :-2] + g[1:-1, 2:] + g[2:, :-2] + g[2:, 1:-1] + g[2:, 2:]
    return (n == 3) | ((n == 2) & g[1:-1, 1:-1])


@pk.fuse
def dequantize(codes, scales):
    return (codes - 8) * scales


def compare_with_numpy(function, plain, arguments):
    expected, result = function.__wrapped__(*plain), function(*arguments)
    engine = compile_llvm(compiler.emit_llvm(function, arguments))
    buffers = [x.words if isinstance(x, pk.PackedArray) else x for x in (*arguments, result)]
    emitted = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * len(buffers))(
        engine.get_function_address(function.__name__)
    )
    addresses = [buffer.ctypes.data for buffer in buffers]
    result[...] = 0
    assert emitted(*addresses) == 0
    assert np.array_equal(result, expected)
    ours, theirs = best_times(lambda: emitted(*addresses), lambda: function.__wrapped__(*plain))
    print(f"LLVM {function.__name__}: {ours * 1e3:.2f} ms, {theirs / ours:.1f}x NumPy")


def time_vulkan(rng):
    """By the wall clock, since the driver has threads of its own."""
    grid = rng.integers(0, 2, (34, 34), np.uint8)
    values = rng.integers(-8, 8, 1 << 22, np.int8)
    small, large = pk.asarray(values[:1024], pk.int4), pk.zeros(len(values), pk.int4)
    calls = {
        "unpack of 1024 int4": (compiler.emit_spirv("unpack", pk.int4), small, values[:1024]),
        "Life on 1024 cells": (life, pk.asarray(grid, pk.bool_), life.__wrapped__(grid)),
    }
    with compiler.VulkanDevice() as gpu:
        for name, (module, array, expected) in calls.items():
            sides = [partial(run, module, array) for run in (gpu.run, compiler.run_vulkan)]
            assert all(np.array_equal(side(), expected) for side in sides)
            kept, fresh = best_times(*sides, clock=time.perf_counter)
            print(f"{gpu}, {name}: {kept * 1e3:.2f} ms, {fresh / kept:.0f}x run_vulkan")
        modules = [compiler.emit_spirv("pack", pk.int4, granularity=unit) for unit in ("word", "element")]
        sides = [partial(gpu.run, module, large, values=values) for module in modules]
        for side in sides:
            large[...] = 0
            assert np.array_equal(side(), values)
        words, elements = best_times(*sides, clock=time.perf_counter)
        print(f"{gpu}, pack of {len(values)} int4 by word: {words * 1e3:.0f} ms, {elements / words:.1f}x by element")


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for dtype in map(pk.dtype, DTYPES):
            library = compile_c(dtype, folder)
            for op in ("pack", "unpack"):
                compare_with_c(op, dtype, library, rng)
    grid = rng.integers(0, 2, (4096, 4096), np.uint8)
    compare_with_numpy(life, [grid], [pk.asarray(grid, pk.bool_)])
    codes, scales = rng.integers(0, 16, (4096, 4096), np.int8), rng.random((4096, 1), np.float32)
    compare_with_numpy(dequantize, [codes, scales], [pk.asarray(codes, pk.uint4), scales])
    time_vulkan(rng)


if __name__ == "__main__":
    main()
