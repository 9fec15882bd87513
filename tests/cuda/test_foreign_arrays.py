"""Other libraries' arrays and streams. CuPy and PyTorch themselves are in `test_on_gpu`."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings.driver import CUstream_flags, cuStreamCreate
from numba import cuda

import packedarray as pk
from tests.cuda.support import LONG, Foreign, Pair, assert_holds, random_values


@cuda.jit
def fill(array, value):
    array[cuda.grid(1)] = value


@pytest.fixture
def side_stream():
    """A stream that does not take turns with the default one."""
    cuda.current_context()
    _, stream = cuStreamCreate(CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    return cuda.external_stream(int(stream))


@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("size", [1025, 1026, 1040])
def test_bytes_at_any_address_and_of_any_length(start, size):
    values = random_values(pk.int4, size + start)
    array = cuda.to_device(values)
    a = pk.asarray(array[start:], pk.int4)
    assert_holds(a, values[start:])
    (~a).unpack(out=array[start:])
    assert_holds(array, np.concatenate([values[:start], ~values[start:]]))


def test_any_strides():
    values = random_values(pk.int4, (20, 30)).astype(np.int16)
    array = cuda.to_device(values)
    corner = array[19:, 29:].__cuda_array_interface__["data"]
    flipped = Foreign(array, data=corner, shape=(15, 20), strides=(-4, -60))
    assert_holds(pk.asarray(flipped, pk.int4), values[::-1, ::-2].T)
    assert_holds(pk.asarray(Foreign(array, strides=(0, 2)), pk.int4), np.broadcast_to(values[0], (20, 30)))


def test_the_words_are_shared_and_outlive_the_array():
    a = pk.zeros(64, pk.uint4, device="cuda")
    words = cuda.as_cuda_array(a.words)
    fill[1, 8](words, 0x76543210)
    assert_holds(a, np.arange(64) % 8)
    del a
    gc.collect()
    pk.ones(64, pk.uint4, device="cuda")
    assert_holds(words, [0x76543210] * 8)


def test_no_call_keeps_its_operands_alive():
    array = Foreign(cuda.to_device(np.zeros(LONG, np.int8)))
    reference = weakref.ref(array)
    pk.asarray(array, pk.int4)
    del array
    assert reference() is None


def test_results_name_their_stream():
    a = pk.zeros(8, pk.int4, device="cuda")
    assert a.words.__cuda_array_interface__["stream"] == a.unpack().__cuda_array_interface__["stream"] == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"typestr": "<c8", "shape": (1,)}, TypeError, "c8"),
        ({"typestr": ">i2"}, TypeError, "native"),
        ({"typestr": "<V2"}, TypeError, "float32"),
        ({"typestr": "<f1"}, TypeError, "float32"),
        ({"typestr": "<f16", "shape": (0,)}, TypeError, "float32"),
        ({"mask": object()}, TypeError, "masked"),
        ({"strides": (3,)}, ValueError, "not aligned to 2 bytes"),
    ],
)
def test_arrays_that_kernels_cannot_read_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        pk.asarray(Foreign(cuda.device_array(4, np.int16), **changes), pk.int4)


def test_a_read_only_array_is_not_written():
    array = cuda.to_device(np.ones(4, np.int8))
    read_only = Foreign(array, data=(array.__cuda_array_interface__["data"][0], True))
    with pytest.raises(ValueError, match="read-only"):
        pk.zeros(4, pk.int4, device="cuda").unpack(out=read_only)
    assert_holds(array, [1] * 4)


def test_no_data_passes_through_the_host(driver):
    array, out = cuda.to_device(random_values(pk.int4, LONG)), cuda.device_array(LONG, np.int8)
    driver.activity.calls.clear()
    (pk.asarray(array, pk.int4, overflow="wrap") + 1).unpack(out=out)
    assert [name for name in driver.activity.calls if "Memcpy" in name or "Synchronize" in name] == []


def pack_while_filling(stream, /, **interface):
    array = cuda.to_device(np.zeros(64, np.int8))
    cuda.synchronize()
    fill[1, 64, stream](array, 5)
    return pk.asarray(Foreign(array, **interface), pk.int4, overflow="wrap")


def test_work_waits_for_the_stream_that_an_array_names(side_stream):
    assert_holds(pack_while_filling(side_stream, stream=int(side_stream)), [5] * 64)


def test_work_runs_too_soon_if_the_stream_is_not_named(driver, side_stream):
    assert_holds(pack_while_filling(side_stream), [0] * 64)


def test_the_stream_waits_for_the_work_in_turn(side_stream):
    pair, out = Pair(pk.int4, LONG), cuda.device_array(LONG, np.int8)
    pair.packed.unpack(out=Foreign(out, stream=int(side_stream)))
    result = out.copy_to_host(stream=side_stream)
    side_stream.synchronize()
    np.testing.assert_array_equal(result, pair.expected)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_work_waits_for_the_current_stream_of_a_library(library, side_stream, monkeypatch):
    stream = SimpleNamespace(cuda_stream=int(side_stream), ptr=int(side_stream))
    api = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda: stream, get_current_stream=lambda: stream)
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(cuda=api, Tensor=type("Tensor", (), {})))
    assert_holds(pack_while_filling(side_stream), [5] * 64)
