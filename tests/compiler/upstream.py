"""Upstream MLIR, run live as an oracle."""

import re

import numpy as np

from tests.compiler import on_llvm, tools

BUFFER = "#spirv.storage_class<StorageBuffer>"
_EXTENSIONS = "SPV_KHR_storage_buffer_storage_class, SPV_KHR_8bit_storage, SPV_KHR_16bit_storage"
_TO_LLVM = [
    "--expand-strided-metadata",
    "--lower-affine",
    "--finalize-memref-to-llvm",
    "--convert-arith-to-llvm",
    "--convert-func-to-llvm",
    "--reconcile-unrealized-casts",
]

# Upstream converts no memref argument, so its functions allocate, and this hands them the test's words.
_ALLOCATOR = """
@words = global ptr null
@requested = global i64 0
define void @use(ptr %words) {
  store ptr %words, ptr @words
  ret void
}
define ptr @lend(i64 %bytes) {
  store i64 %bytes, ptr @requested
  %words = load ptr, ptr @words
  ret ptr %words
}
define i32 @bytes_requested() {
  %bytes = load i32, ptr @requested
  ret i32 %bytes
}"""


def optimize(source, *arguments):
    return tools.run("mlir-opt-22", *arguments, stdin=source).decode()


def _translate(source):
    return tools.run("mlir-translate-22", "--mlir-to-llvmir", stdin=source).decode()


def _conversions(dtype):
    """MLIR's type for a dtype, and the operations from an i32 %given to %element and %loaded to %result."""
    if dtype.startswith("bool"):
        zero = "%zero = arith.constant 0 : i32\n%element = arith.cmpi ne, %given, %zero : i32"
        return "i1", zero, "%result = arith.extui %loaded : i1 to i32"
    type_ = "i" + re.sub(r"\D", "", dtype)
    narrow, widen = ("bitcast",) * 2 if type_ == "i32" else ("trunci", "extui" if dtype[0] == "u" else "extsi")
    return (
        type_,
        f"%element = arith.{narrow} %given : i32 to {type_}",
        f"%result = arith.{widen} %loaded : {type_} to i32",
    )


def target_environment(capabilities=()):
    allowed = ", ".join(["Shader", *capabilities])
    return f"#spirv.target_env<#spirv.vce<v1.3, [{allowed}], [{_EXTENSIONS}]>, #spirv.resource_limits<>>"


def spirv_source(op, dtype, capabilities=(), *, rank_0=False, index_bits=32):
    """A scatter or gather with our bindings. It has no bounds checks."""
    element, narrow, widen = _conversions(dtype)
    words = f"memref<{'' if rank_0 else '?x'}{element}, {BUFFER}>"
    indices, values = (f"memref<?xi{bits}, {BUFFER}>" for bits in (index_bits, 32))
    place = f"%words[{'' if rank_0 else '%index'}] : {words}"
    steps = {
        "scatter": [f"%given = memref.load %values[%id] : {values}", narrow, f"memref.store %element, {place}"],
        "gather": [f"%loaded = memref.load {place}", widen, f"memref.store %result, %values[%id] : {values}"],
    }
    target = target_environment(capabilities)
    abi = "#spirv.entry_point_abi<workgroup_size = [64, 1, 1]>"
    body = "\n".join(steps[op])
    return f"""
        module attributes {{gpu.container_module, spirv.target_env = {target}}} {{ gpu.module @kernels {{
          gpu.func @main(%words: {words}, %indices: {indices}, %values: {values})
              kernel attributes {{spirv.entry_point_abi = {abi}}} {{
            %id = gpu.global_id x
            %listed = memref.load %indices[%id] : {indices}
            %index = arith.index_cast %listed : i{index_bits} to index
            {body}
            gpu.return
          }}
        }} }}"""


def to_spirv(source, index_bits=32):
    convert = f"convert-gpu-to-spirv{{use-64bit-index={str(index_bits == 64).lower()}}}"
    finish = "spirv.module(spirv-lower-abi-attrs,canonicalize,spirv-update-vce)"
    lowered = optimize(source, f"--pass-pipeline=builtin.module({convert},{finish})")
    module = re.search(r"^  spirv\.module.*?^  }", lowered, re.DOTALL | re.MULTILINE)[0]
    return tools.run("mlir-translate-22", "--no-implicit-module", "--serialize-spirv", stdin=module)


def accessors(dtype, shape, view=None):
    """``store_DTYPE(indices..., value)`` and ``load_DTYPE(indices...)``.

    ``view`` is an operation on %whole, its result's type and its rank, with {whole} and {element} as types.
    """
    element, narrow, widen = _conversions(dtype)
    whole = f"memref<{''.join(f'{length}x' for length in shape)}{element}>"
    start, place, type_, rank = f"%whole = memref.alloc() : {whole}", "%whole", whole, len(shape)
    if view:
        operation, type_ = (text.format(whole=whole, element=element) for text in view[:2])
        start, place, rank = f"{start}\n%part = {operation} : {whole} to {type_}", "%part", view[2]
    indices = [f"%i{axis}" for axis in range(rank)]
    parameters = [f"{index}: index" for index in indices]
    place = f"{place}[{', '.join(indices)}] : {type_}"
    return f"""
        func.func @store_{dtype}({", ".join([*parameters, "%given: i32"])}) {{
          {start}
          {narrow}
          memref.store %element, {place}
          return
        }}
        func.func @load_{dtype}({", ".join(parameters)}) -> i32 {{
          {start}
          %loaded = memref.load {place}
          {widen}
          return %result : i32
        }}"""


class Emulated:
    """Functions from `accessors` after upstream's narrow-type emulation, compiled."""

    def __init__(self, source, word_bits=32, fold_views=False):
        emulate = f"--test-emulate-narrow-int=arith-compute-bitwidth=1 memref-load-bitwidth={word_bits}"
        emulated = optimize(source, *["--fold-memref-alias-ops"] * fold_views, emulate)
        # Upstream exits with success even when it has left an access unconverted.
        widths = re.findall(r"memref\.(?:load|store|atomic_rmw).*memref<(?:\w+x)?i(\d+)", emulated)
        if not widths or min(map(int, widths)) < word_bits:
            raise tools.ToolError("an access was left unconverted")
        ir = _translate(optimize(emulated, *_TO_LLVM))
        self._program = on_llvm.Program(ir.replace("@malloc", "@lend"), _ALLOCATOR)

    def store(self, dtype, words, rows, values):
        words = words.copy()
        self._program.call("use", words)
        for row, value in zip(rows, values, strict=True):
            self._program.call(f"store_{dtype}", *row, value)
        return words

    def load(self, dtype, words, rows):
        self._program.call("use", words)
        return np.array([self._program.call(f"load_{dtype}", *row) for row in rows], np.int32)

    def allocated_bytes(self):
        return self._program.call("bytes_requested")


def bitfield_ir(op, bits, lanes, offset_bits, count_bits):
    """LLVM IR for one of SPIR-V's bit-field instructions, as a function named after our op."""
    instruction = {"insert": "Insert", "sextract": "SExtract", "uextract": "UExtract"}[op.split("_")[1]]
    base = f"i{bits}" if lanes == 1 else f"vector<{lanes}xi{bits}>"
    types = dict.fromkeys(["%base", "%insert"] if instruction == "Insert" else ["%base"], base)
    types |= {"%offset": f"i{offset_bits}", "%count": f"i{count_bits}"}
    source = f"""
        spirv.func @{op}({", ".join(f"{name}: {type_}" for name, type_ in types.items())}) -> {base} "None" {{
          %result = spirv.BitField{instruction} {", ".join(types)} : {base}, i{offset_bits}, i{count_bits}
          spirv.ReturnValue %result : {base}
        }}"""
    return _translate(optimize(source, "--convert-spirv-to-llvm"))
