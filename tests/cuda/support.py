"""Moving test data to and from the device. NumPy on unpacked values is the oracle."""

import numpy as np
from numba import cuda

import packedarray as pk

# Long enough for the wide kernels, with elements left over at the end.
LONG = 1237


def random_values(dtype, shape, seed=0):
    dtype = pk.dtype(dtype)
    return np.random.default_rng(seed).integers(dtype.min, dtype.max + 1, shape).astype(dtype.dtype)


def wrapped(values, dtype):
    dtype = pk.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(values) != 0
    return ((np.asarray(values).astype(np.int64) - dtype.min) % 2**dtype.bits + dtype.min).astype(dtype.dtype)


def on_device(values, dtype):
    """Packed on the host, so that no kernel under test prepares its own input."""
    return pk.asarray(values, dtype).to_device("cuda")


def on_host(array):
    if isinstance(array, pk.PackedArray):
        assert array.device == "cuda"
        return array.to_device("cpu").unpack()
    values = cuda.as_cuda_array(array).copy_to_host()
    cuda.synchronize()  # Numba only queues the copy of an array that names a stream.
    return values


def assert_holds(array, expected):
    """``array`` is on the device, and has these values."""
    values = on_host(array)
    assert values.shape == np.shape(expected)
    np.testing.assert_array_equal(values, expected)


class Pair:
    """The same random values packed on the device and unpacked on the host, to be changed in step."""

    def __init__(self, dtype, shape, seed=0):
        self.expected = random_values(dtype, shape, seed)
        self.packed = on_device(self.expected, dtype)

    def check(self):
        assert_holds(self.packed, self.expected)


class Foreign:
    """Another library's array: a Numba array's interface, with some entries changed."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes
