"""SPIR-V on lavapipe, LLVM under the JIT and the Numba kernels leave identical words."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import packedarray as pk
from tests.compiler import model, on_llvm, on_vulkan


def assert_emitted_code_agrees(dtype, case, written, read, **options):
    for target in (on_vulkan, on_llvm):
        arguments = dtype, case.words, case.indices, case.values
        assert_array_equal(target.kernel("scatter", *arguments, **options), written)
        assert_array_equal(target.kernel("gather", *arguments, **options), read.astype(np.int32))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", model.DTYPES)
def test_scatter_and_gather_at_every_width(dtype):
    case = model.case(dtype)
    words = case.words.copy()
    array = pk.frombuffer(words, dtype, 2048 // pk.dtype(dtype).bits)
    read = pk.gather(array, case.indices)
    pk.scatter(array, case.indices, case.values, overflow="wrap")
    assert_emitted_code_agrees(dtype, case, words, read)


@numba.njit
def exchange(array, indices, values):
    old = np.empty(len(indices), np.int64)
    for k, index in enumerate(indices):
        row, column = divmod(index, array.shape[1])
        old[k] = array[row, column]
        array[row, column] = values[k]
    return old


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint11"])
def test_a_users_kernel_on_a_view(dtype):
    def view(words):
        return pk.frombuffer(words, dtype, (9, 20))[1::2, :2:-3].T

    shaped = view(np.zeros(64, np.uint32))
    case = model.case(dtype, model.positions_of(shaped.shape, shaped.bit_strides, shaped.bit_offset))
    words = case.words.copy()
    read = exchange(view(words), case.indices, case.values)
    assert_emitted_code_agrees(dtype, case, words, read, layout=shaped)
