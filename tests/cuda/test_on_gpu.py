"""What only a real GPU can run: billions of elements, CuPy and PyTorch."""

import functools

import numpy as np
import pytest

import packedarray as pk
from tests.cuda.support import LONG, assert_holds, random_values

pytestmark = pytest.mark.gpu
# Enough to keep a stream busy for a tenth of a second, so that work which does not wait for it runs first.
SLEEP_CYCLES = 200_000_000


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return module


@pytest.mark.parametrize(("dtype", "size"), [(pk.bool_, 2**33 + 5), (pk.int4, 2**32 + 3), (pk.uint3, 2**32 + 3)])
def test_bulk_kernels_reach_every_one_of_billions_of_elements(dtype, size):
    a = pk.ones(size, dtype, device="cuda")
    assert a.sum() == size
    a[-1] = 0
    assert np.count_nonzero(a == 0) == 1
    assert pk.hamming(a[1:], a[:-1]) == 1
    a[1::2] = 0
    assert a.sum() == size // 2


def test_billions_of_elements_unpack_and_pack():
    a = pk.full(2**32 + 3, -3, pk.int4, device="cuda")
    a[-1] = 5
    again = pk.asarray(a.unpack(), pk.int4)
    assert (again.sum(), again[-1]) == (-3 * (a.size - 1) + 5, 5)


@pytest.mark.parametrize("store", ["clear_set", "cas"])
@pytest.mark.parametrize("name", ["bool", "int4", "uint3"])
def test_millions_of_stores_lose_nothing(name, store):
    size = 1 << 22
    values = random_values(name, size)
    for indices in (np.random.default_rng(1).permutation(size), np.arange(size)):
        a = pk.ones(size, name, device="cuda")
        pk.scatter(a, indices, values[indices], store=store)
        assert_holds(a, values)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_go_in_and_out(library, request):
    module = request.getfixturevalue(library)
    adopt = module.asarray if library == "cupy" else functools.partial(module.as_tensor, device="cuda")
    values = random_values(pk.int4, (3, LONG))
    theirs = adopt(values)
    a = pk.asarray(theirs.T[1::2], pk.int4)
    assert_holds(a, values.T[1::2])
    assert adopt(a.unpack()).tolist() == values.T[1::2].tolist()
    (~a).unpack(out=theirs.T[1::2])
    values.T[1::2] ^= -1
    assert theirs.tolist() == values.tolist()
    adopt(a.words).view(module.int32)[:] = 0
    assert not a.any()


def test_a_cupy_stream_is_respected(cupy):
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin(long long n) { n += clock64(); while (clock64() < n); }', "spin"
    )
    for _ in range(2):  # The first round compiles, which gives the stream time to finish.
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros(LONG, np.int8)
            spin((1,), (1,), (np.int64(SLEEP_CYCLES),))
            x += 5
            pk.asarray(x, pk.int4, overflow="wrap")[::-1].unpack(out=x[::-1])
            x += 1
            assert x.tolist() == [6] * LONG


def test_a_pytorch_stream_is_respected(torch):
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(LONG, dtype=torch.int8, device="cuda")
            torch.cuda._sleep(SLEEP_CYCLES)
            x += 5
            result = torch.as_tensor((pk.asarray(x, pk.int4, overflow="wrap") + 1).unpack(), device="cuda")
            assert (result + 1).tolist() == [7] * LONG
