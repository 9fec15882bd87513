"""Runs LLVM IR under llvmlite's JIT."""

import ctypes

import numpy as np
from llvmlite import binding

from packedarray.compiler import emit_llvm

binding.initialize_native_target()
binding.initialize_native_asmprinter()


class Program:
    """Modules linked together. An array is passed as a pointer, and an integer in a register."""

    def __init__(self, first, *others, optimize=False):
        self._context = binding.create_context()
        module = binding.parse_assembly(first, self._context)
        for text in others:
            module.link_in(binding.parse_assembly(text, self._context))
        module.verify()
        machine = binding.Target.from_default_triple().create_target_machine(opt=0)
        if optimize:
            passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
            passes.getModulePassManager().run(module, passes)
        self.ir = str(module)
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def __del__(self):
        if hasattr(self, "_engine"):
            self._engine.close()

    def call(self, name, *arguments):
        address = self._engine.get_function_address(name)
        assert address, f"no function {name}"
        function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * len(arguments))(address)
        return function(*(a.ctypes.data if isinstance(a, np.ndarray) else int(a) for a in arguments))


def kernel(op, dtype, words, indices, values, dynamic=(), **options):
    """The words or the values, whichever the kernel writes."""
    words, values = words.copy(), values.copy()
    index_type = f"int{options.get('index_bits', 64)}"
    listed = [np.asarray(indices).astype(index_type)] if op in ("scatter", "gather") else []
    word_count = words.nbytes * 8 // options.get("word_bits", 32)
    Program(emit_llvm(op, dtype, **options)).call(op, words, word_count, *listed, values, len(values), *dynamic)
    return words if op in ("scatter", "pack") else values


def call_rows(module, name, parameters, result, rows):
    """Link a function of integers to a caller, optimise both, and call it on each row.

    ``parameters`` and ``result`` are (bits, lanes). A row has a number for each lane of each parameter.
    """

    def type_of(bits, lanes):
        return f"i{bits}" if lanes == 1 else f"<{lanes} x i{bits}>"

    lines, arguments, column = [], [], 0
    for k, (bits, lanes) in enumerate(parameters):
        wide, narrow = type_of(64, lanes), type_of(bits, lanes)
        lines += [
            f"%at{k} = getelementptr i64, ptr %row, i64 {column}",
            f"%wide{k} = load {wide}, ptr %at{k}, align 8",
            f"%narrow{k} = {'trunc' if bits < 64 else 'bitcast'} {wide} %wide{k} to {narrow}",
        ]
        arguments.append(f"{narrow} %narrow{k}")
        column += lanes
    wide, narrow = type_of(64, result[1]), type_of(*result)
    body = "\n".join(lines)
    caller = f"""
        declare {narrow} @{name}({", ".join(type_of(*shape) for shape in parameters)})
        define void @caller(ptr %row, ptr %out) {{
          {body}
          %result = call {narrow} @{name}({", ".join(arguments)})
          %extended = {"zext" if result[0] < 64 else "bitcast"} {narrow} %result to {wide}
          store {wide} %extended, ptr %out, align 8
          ret void
        }}"""
    program, results = Program(caller, module, optimize=True), np.zeros((len(rows), result[1]), np.uint64)
    for row, out in zip(np.array(rows, np.uint64), results, strict=True):
        program.call("caller", row, out)
    return results
