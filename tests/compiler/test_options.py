"""Spellings that are accepted, and refusals that say why."""

import subprocess
import sys

import numpy as np
import pytest

import packedarray as pk
from packedarray.compiler import Layout, emit_llvm, emit_spirv

SHARED = {"storage_class": "Workgroup"}


def test_spellings():
    plain = emit_spirv("store", "int8", store="clear_set", index_bits=64, capabilities=["Int8", "Int64"])
    loose = {"store": "Clear-Set", "index_bits": np.int8(64), "capabilities": "shader, int8, INT64"}
    assert emit_spirv("STORE", np.int8, **loose) == plain
    assert emit_spirv("load", "int4", word_bits=32, layout=None) == emit_spirv("load", pk.dtype("int4"))
    assert emit_llvm("bitfield_insert", np.uint64) == emit_llvm("bitfield-insert", "Int64")
    assert "define i4 " in emit_llvm("bitfield_insert", pk.dtype("int4"))


@pytest.mark.parametrize(
    ("emit", "op", "dtype", "options", "error", "message"),
    [
        (emit_spirv, "sort", "int4", {}, ValueError, "op='sort'.*'scatter'"),
        (emit_spirv, "load", "i4", {}, TypeError, "ambiguous"),
        (emit_spirv, "bitfield_insert", "i4", {}, TypeError, "ambiguous"),
        (emit_spirv, "load", "int64", {}, TypeError, "not a packed dtype"),
        (emit_llvm, "bitfield_insert", "bool", {}, TypeError, "no bit fields"),
        (emit_llvm, "load", "int4", {"width": 8}, TypeError, "'width' is not an option"),
        (emit_spirv, "store", "int4", {"store": "plain"}, ValueError, "store='plain'.*'clear_set' or 'cas'"),
        (emit_spirv, "store", "int4", {"order": 1}, TypeError, "order takes names"),
        (emit_llvm, "load", "int4", {"index_bits": 16}, ValueError, "index_bits=16.*32 or 64"),
        (emit_llvm, "load", "int4", {"word_bits": 32.0}, TypeError, "word_bits takes integers"),
        (emit_spirv, "load", "int4", {"word_bits": 8}, ValueError, "word_bits=8.*32-bit words"),
        (emit_llvm, "load", "int4", {"capabilities": ["Int8"]}, ValueError, "capabilities.*SPIR-V target"),
        (emit_spirv, "store", "int4", {"capabilities": ["Kernel"]}, ValueError, "'Kernel'.*raw pointers"),
        (emit_spirv, "store", "int4", {"capabilities": ["Int9"]}, ValueError, "capabilities='Int9'.*'Int8'"),
        (emit_spirv, "store", "int4", {"capabilities": 8}, TypeError, "capabilities takes names"),
        (emit_spirv, "load", "int4", {"capabilities": [], "index_bits": 64}, ValueError, "Int64.*index_bits=64"),
        (emit_spirv, "bitfield_insert", "int8", {"capabilities": [], "count_bits": 8}, ValueError, "count_bits=8"),
        (emit_spirv, "bitfield_insert", "int64", {"capabilities": [], "index_bits": 64}, ValueError, "dtype of 64"),
        (emit_spirv, "load", "int4", {"storage_class": "Uniform"}, ValueError, "storage_class='Uniform'"),
        (emit_spirv, "scatter", "int4", SHARED, ValueError, "storage_class.*'scatter'.*only a buffer"),
        (emit_spirv, "load", "int4", SHARED, ValueError, "needs a static layout"),
        (emit_spirv, "load", "int4", SHARED | {"layout": Layout(0)}, ValueError, "layout has 0"),
        (emit_spirv, "load", "int4", SHARED | {"layout": Layout(8), "binding": 1}, ValueError, "no descriptor"),
        (emit_spirv, "bitfield_insert", "int32", {"lanes": 8}, ValueError, "lanes=8.*1 to 4"),
        (emit_llvm, "bitfield_insert", "int32", {"lanes": 10**9}, ValueError, "1 to 64"),
        (emit_llvm, "load", "int4", {"lanes": 2}, ValueError, "lanes.*'load'"),
        (emit_llvm, "bitfield_insert", "int4", {"layout": Layout(2)}, ValueError, "layout.*'bitfield_insert'"),
        (emit_llvm, "load", "int4", {"name": ""}, ValueError, "0 characters"),
        (emit_llvm, "load", "int4", {"name": "x" * 10**6}, ValueError, "1 to 255"),
        (emit_spirv, "load", "int4", {"name": "a\0b"}, ValueError, "not a symbol"),
        (emit_llvm, "load", "int4", {"name": "llvm.trap"}, ValueError, "not a symbol"),
        (emit_llvm, "load", "int4", {"name": 4}, TypeError, "takes a string"),
    ],
)
def test_refusals(emit, op, dtype, options, error, message):
    with pytest.raises(error, match=message):
        emit(op, dtype, **options)


def test_emitting_needs_no_program_and_no_heavy_import():
    code = """
import os, sys, packedarray
assert not {"llvmlite", "packedarray.compiler"} & set(sys.modules)
from packedarray import compiler
os.environ["PATH"] = ""
assert compiler.emit_spirv("scatter", "int4") and compiler.emit_llvm("scatter", "int4")
print(sorted({"numba", "vulkan"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
