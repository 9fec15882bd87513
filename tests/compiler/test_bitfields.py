"""Bit-field ops against the specification, upstream's LLVM IR and the Vulkan driver's own instructions."""

import random

import pytest

from packedarray.compiler import emit_llvm, emit_spirv
from tests.compiler import model, on_llvm, on_vulkan, upstream

OPCODES = {"bitfield_insert": 201, "bitfield_sextract": 202, "bitfield_uextract": 203}
ops = pytest.mark.parametrize("op", OPCODES)

# The base's bits and lanes, then the offset's and the count's bits: narrower, the same and wider.
SHAPES = [(32, 1, 32, 32), (64, 1, 8, 16), (16, 1, 32, 64), (8, 3, 64, 8), (32, 2, 8, 64), (64, 4, 32, 32)]
shapes = pytest.mark.parametrize(("bits", "lanes", "offset_bits", "count_bits"), SHAPES)


def every_field(bits):
    return [(offset, count) for offset in range(bits + 1) for count in range(bits + 1 - offset)]


def table(op, bits, lanes, offset_bits, count_bits, fields, clean=False):
    """The parameters, result, rows and right answers for these fields. A clean insert fits its field."""
    rng, rows, expected = random.Random(bits), [], []
    inserting = op == "bitfield_insert"
    for offset, count in fields:
        bases = [rng.getrandbits(bits) for _ in range(lanes)]
        inserts = [rng.getrandbits(count if clean else bits) for _ in range(lanes)]
        rows.append([*bases, *inserts * inserting, offset, count])
        expected.append([model.bitfield(op, bits, *pair, offset, count) for pair in zip(bases, inserts, strict=True)])
    parameters = [(bits, lanes)] * (1 + inserting) + [(offset_bits, 1), (count_bits, 1)]
    return (parameters, (bits, lanes), rows), expected


@ops
@pytest.mark.parametrize("bits", [*range(1, 33), 64])
def test_llvm_at_every_width_and_field(op, bits):
    call, expected = table(op, bits, 1, 32, 32, every_field(bits))
    assert on_llvm.call_rows(emit_llvm(op, f"uint{bits}"), op, *call).tolist() == expected


@ops
@shapes
def test_mixed_widths_and_vectors(op, bits, lanes, offset_bits, count_bits):
    options = {"lanes": lanes, "offset_bits": offset_bits, "count_bits": count_bits}
    call, expected = table(op, bits, lanes, offset_bits, count_bits, every_field(bits)[:: lanes * bits // 16 | 1])
    assert on_llvm.call_rows(emit_llvm(op, f"int{bits}", **options), op, *call).tolist() == expected
    module = emit_spirv(op, f"int{bits}", capabilities="Int8 Int16 Int64", **options)
    assert on_vulkan.call_rows(module, op, *call).tolist() == expected


@ops
@shapes
def test_upstream_agrees_where_it_is_defined(op, bits, lanes, offset_bits, count_bits):
    fields = [(offset, count) for offset, count in every_field(bits) if 0 < count < bits][::3]
    call, _ = table(op, bits, lanes, offset_bits, count_bits, fields, clean=True)
    ours = emit_llvm(op, f"int{bits}", lanes=lanes, offset_bits=offset_bits, count_bits=count_bits)
    theirs = upstream.bitfield_ir(op, bits, lanes, offset_bits, count_bits)
    assert on_llvm.call_rows(ours, op, *call).tolist() == on_llvm.call_rows(theirs, op, *call).tolist()


@ops
def test_the_drivers_instruction_agrees(op):
    call, expected = table(op, 32, 1, 32, 32, every_field(32))
    assert on_vulkan.call_rows(emit_spirv(op, "int32"), op, *call).tolist() == expected
    assert on_vulkan.native_rows(OPCODES[op], *call).tolist() == expected


@ops
@pytest.mark.parametrize("bits", [1, 8, 12])
def test_spirv_carries_a_width_that_it_lacks_in_32_bits(op, bits):
    (_, _, rows), expected = table(op, bits, 1, 32, 32, every_field(bits))
    results = on_vulkan.call_rows(emit_spirv(op, f"int{bits}"), op, [(32, 1)] * len(rows[0]), (32, 1), rows)
    assert (results % 2**bits).tolist() == expected
