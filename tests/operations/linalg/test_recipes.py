"""The recipes of docs/quantised.md, beside each format's own library."""

import importlib.util
import runpy
from pathlib import Path

import numpy as np
import pytest

import packedarray as pk
from tests.support import ROOT
from tests.test_docs import BLOCK


@pytest.fixture(scope="module")
def recipes():
    namespace = {"np": np, "pk": pk}
    for _, source in BLOCK.findall((ROOT / "docs/quantised.md").read_text()):
        if "def " in source:
            exec(source, namespace)
    return namespace


def check(q, expected, rng):
    assert np.unique(q.codes).tolist() == list(range(16))
    np.testing.assert_array_equal(pk.dequantize(q), expected, strict=True)
    x = rng.standard_normal(expected.shape[1], np.float32)
    assert (abs(q @ x - expected @ x) <= 2e-6 * abs(expected) @ abs(x)).all()


def every_zero_point(rng):
    """Two rows of 32, packed in words."""
    zeros = rng.permutation(np.arange(64) % 16).reshape(2, 4, 8)
    return (zeros << np.arange(0, 32, 4)).sum(axis=2).astype(np.uint32).view(np.int32)


def test_gptq_and_awq(recipes, rng):
    torch = pytest.importorskip("torch")
    if not (package := importlib.util.find_spec("awq")):
        pytest.skip("needs `pip install --no-deps autoawq`")
    # Importing the package would load transformers.
    library = runpy.run_path(Path(package.origin).parent / "utils/packing_utils.py")
    qweight, scales = rng.integers(-(2**31), 2**31, (256, 4), np.int32), rng.random((2, 32)).astype(np.float16)
    qzeros = every_zero_point(rng)
    tensors = torch.from_numpy(qweight), torch.from_numpy(qzeros)
    expected = library["dequantize_gemm"](*tensors, torch.from_numpy(scales).float(), 4, 128).numpy().T
    check(recipes["awq"](qweight, qzeros, scales, 128), expected, rng)
    # Its conversion to GPTQ takes no zero point of 0, so the next test covers that.
    tensors = tensors[0], torch.from_numpy(qzeros | 0x11111111)
    expected = library["dequantize_gemm"](*tensors, torch.from_numpy(scales).float(), 4, 128).numpy().T
    as_gptq = [tensor.numpy() for tensor in library["unpack_reorder_pack"](*tensors, 4)]
    check(recipes["gptq"](*as_gptq, scales, 128), expected, rng)


def test_gptq_with_every_zero_point_where_15_stands_for_0(recipes, rng):
    qweight, scales = rng.integers(-(2**31), 2**31, (32, 32), np.int32), rng.random((2, 32)).astype(np.float16)
    qzeros, shifts = every_zero_point(rng), np.arange(0, 32, 4)
    codes = (qweight[:, None] >> shifts[:, None] & 15).reshape(256, 32)
    zeros = ((qzeros[..., None] >> shifts & 15).reshape(2, 32) + 1) % 16
    expected = (codes - zeros.repeat(128, 0)).astype(np.float32) * scales.repeat(128, 0)
    check(recipes["gptq"](qweight, qzeros, scales, 128), expected.T, rng)


@pytest.mark.slow
def test_nf4(recipes, rng):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes.functional")
    w = rng.standard_normal((32, 256), np.float32)
    data, state = library.quantize_4bit(torch.from_numpy(w), blocksize=64, quant_type="nf4")
    q = recipes["nf4"](data.numpy(), state.absmax.numpy(), state.code.numpy(), w.shape, state.blocksize)
    theirs = library.dequantize_4bit(data, state).numpy()
    check(q, theirs, rng)
    ours = pk.dequantize(pk.quantize(w, pk.uint4, group_size=64, table=q.table))
    assert np.linalg.norm(ours - w) < 0.95 * np.linalg.norm(theirs - w)


def test_gguf_formats(recipes, rng):
    gguf = pytest.importorskip("gguf")
    kinds = gguf.GGMLQuantizationType
    data = gguf.quantize(rng.standard_normal((16, 256), np.float32), kinds.Q4_0)
    check(recipes["q4_0"](data), gguf.dequantize(data, kinds.Q4_0), rng)
    data = rng.integers(0, 256, (16, 8 * 17), np.uint8)
    data[:, ::17] = rng.integers(120, 135, (16, 8))
    check(recipes["mxfp4"](data), gguf.dequantize(data, kinds.MXFP4), rng)
    blocks = rng.integers(0, 256, (16, 2, 144), np.uint8)
    blocks.view("<f2")[..., :2] = rng.random((16, 2, 2))
    blocks.view("<f2")[0, 0, 0] = 0
    data = blocks.reshape(16, -1)
    check(recipes["q4_k"](data), gguf.dequantize(data, kinds.Q4_K), rng)
