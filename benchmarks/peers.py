"""Jobs whose native side is another library or another layout. The rest are shared with `packedarray bench`."""

import math
from collections.abc import Callable
from typing import Any

import bitarray
import bitarray.util
import imagecodecs
import numkong
import numpy as np
import onnx
import onnxruntime
import tibs

import packedarray as pk
from packedarray._bench.jobs import Job, Workload, giving, same_values


def packbits(w: Workload) -> Job:
    out, _ = w.outputs()
    return Job(
        "np.packbits",
        giving(out, pk.copyto, out, w.x),
        lambda: np.packbits(w.x, bitorder="little"),
        lambda ours, theirs: ours.tobytes() == theirs.tobytes(),
    )


def packints(w: Workload) -> Job:
    """imagecodecs reads the highest bit first, so it is given the same values in that order. Both sides allocate."""
    data = w.a.tobytes(bitorder="big")
    return Job("imagecodecs", w.a.unpack, lambda: imagecodecs.packints_decode(data, w.x.dtype, w.dtype.bits))


def _shifted(w: Workload) -> pk.PackedArray:
    return pk.zeros(w.size + 1, w.dtype)[1:]


def unpack_mid_byte(w: Workload) -> Job:
    shifted, ours, theirs = _shifted(w), np.zeros_like(w.x), np.zeros_like(w.x)
    shifted[:] = w.a
    return Job("aligned", lambda: shifted.unpack(out=ours), lambda: w.a.unpack(out=theirs))


def pack_mid_byte(w: Workload) -> Job:
    ours, theirs = (giving(out, pk.copyto, out, w.x, overflow="wrap") for out in (_shifted(w), w.outputs()[0]))
    return Job("aligned", ours, theirs, np.array_equal)


def from_big(w: Workload) -> Job:
    big, little = w.a.tobytes(bitorder="big"), w.a.tobytes()
    return Job(
        "little",
        lambda: pk.frombytes(big, w.dtype, w.size, bitorder="big"),
        lambda: pk.frombytes(little, w.dtype, w.size),
        np.array_equal,
    )


def to_big(w: Workload) -> Job:
    def agree(big: bytes, little: bytes) -> bool:
        return pk.frombytes(big, w.dtype, w.size, bitorder="big").tobytes() == little

    return Job("little", lambda: w.a.tobytes(bitorder="big"), w.a.tobytes, agree)


def _repeated(statement: str, *arrays: Any) -> Job:
    """A statement on ``a``, 1000 times over so that the timer's own call does not count."""
    code = compile(f"def run(a):\n for i in range(100):\n{f'  {statement}{chr(10)}' * 10} return a", "<job>", "exec")
    namespace: dict[str, Any] = {}
    exec(code, namespace)
    return Job("NumPy", lambda: namespace["run"](arrays[0]), lambda: namespace["run"](arrays[1]))


def statement(text: str) -> Callable[[Workload], Job]:
    return lambda w: _repeated(text, w.a[:100].copy(), w.x[:100].copy())


def numkong_sum(w: Workload) -> Job:
    tensor = numkong.from_pointer(w.a.words.ctypes.data, (w.size,), "uint4", owner=w.a)
    return Job("numkong", w.a.sum, lambda: np.uint64(numkong.sum(tensor)))


def bincount_by_rows(w: Workload) -> Job:
    packed, native = w.a.reshape(math.isqrt(w.size), -1), w.x.reshape(math.isqrt(w.size), -1)
    return Job(
        "np.bincount",
        lambda: pk.bincount(packed, axis=1),
        lambda: np.array([np.bincount(row, minlength=4) for row in native]),
    )


def and_in_place(w: Workload) -> Job:
    ours, theirs = w.a.copy(), w.x.copy()
    return Job("NumPy", lambda: ours.__iand__(w.b), lambda: theirs.__iand__(w.y))


def _bitarray(a: pk.PackedArray) -> Any:
    return bitarray.bitarray(a.tobytes(), endian="little")


def and_bitarray(w: Workload) -> Job:
    ours, theirs, other = w.a.copy(), _bitarray(w.a), _bitarray(w.b)
    return Job(
        "bitarray", lambda: ours.__iand__(w.b), lambda: theirs.__iand__(other), lambda a, b: a.tobytes() == b.tobytes()
    )


def count_bitarray(w: Workload) -> Job:
    return Job("bitarray", w.a.sum, _bitarray(w.a).count)


def count_tibs(w: Workload) -> Job:
    return Job("tibs", w.a.sum, tibs.Tibs.from_bytes(w.a.tobytes()).count)


def hamming_bitarray(w: Workload) -> Job:
    first, second = _bitarray(w.a), _bitarray(w.b)
    return Job("bitarray", lambda: pk.hamming(w.a, w.b), lambda: bitarray.util.count_xor(first, second))


def hamming_tibs(w: Workload) -> Job:
    first, second = (tibs.Tibs.from_bytes(a.tobytes()) for a in (w.a, w.b))
    return Job("tibs", lambda: pk.hamming(w.a, w.b), lambda: first.count_xor(second))


def sparse_nonzero(w: Workload) -> Job:
    native = np.random.default_rng(3).integers(0, 100, w.size, np.uint8) == 0
    packed = pk.asarray(native)
    return Job("np.flatnonzero", lambda: np.flatnonzero(packed), lambda: np.flatnonzero(native))


def on_both(function: Callable[..., Any], name: str) -> Callable[[Workload], Job]:
    """``function(x, y)`` with new outputs, on the packed arrays and on the native ones."""

    def agree(ours: Any, theirs: Any) -> bool:
        is_float = np.asarray(theirs).dtype.kind == "f"
        return bool(np.allclose(ours, theirs, equal_nan=True)) if is_float else same_values(ours, theirs)

    return lambda w: Job(name, lambda: function(w.a, w.b), lambda: function(w.x, w.y), agree)


def matmul_n_bits(w: Workload) -> Job:
    """onnxruntime's fastest mode, which rounds x as ours does: uint4 weights about 8, in groups of 32."""
    weights, _ = w.square()
    side, rng = len(weights), np.random.default_rng(4)
    scales, x = rng.random((side, side // 32), np.float32), rng.standard_normal(side, np.float32)
    offset = (weights ^ -8).view(pk.uint4)
    tensors = {"weights": np.frombuffer(offset.tobytes(), np.uint8).reshape(side, -1, 16), "scales": scales.ravel()}
    settings = {"K": side, "N": side, "bits": 4, "block_size": 32, "accuracy_level": 4}
    node = onnx.helper.make_node("MatMulNBits", ["x", *tensors], ["y"], domain="com.microsoft", **settings)
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, side])] for name in "xy"]
    graph = onnx.helper.make_graph([node], "g", *ends, [onnx.numpy_helper.from_array(t, n) for n, t in tensors.items()])
    imports = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return Job(
        "onnxruntime",
        lambda: pk.matmul(weights, x, scales=scales, activations="int8"),
        lambda: session.run(None, {"x": x[None]})[0][0],
        lambda ours, theirs: bool(np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)),
    )
