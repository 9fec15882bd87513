"""Inputs that broke other packed-array libraries, on the device."""

import numpy as np
import pytest
from numba import cuda

import packedarray as pk
from tests.cuda.support import assert_holds, on_device, on_host


def from_hex(text, dtype):
    return pk.frombytes(bytes.fromhex(text), dtype).to_device("cuda")


@pytest.mark.parametrize(
    ("text", "dtype", "values"),
    [
        ("21", pk.int4, [1, 2]),
        ("10 32 54 76", pk.uint4, range(8)),
        ("f8", pk.uint4, [8, 15]),
        ("f8", pk.int4, [-8, -1]),
        ("01 08 30 00 01", pk.uint10, [1, 2, 3, 4]),
    ],
)
def test_bytes_and_values_correspond(text, dtype, values):
    assert_holds(from_hex(text, dtype).unpack(), values)
    packed = pk.asarray(cuda.to_device(np.array(values)), dtype)
    assert packed.to_device("cpu").tobytes() == bytes.fromhex(text)


def test_the_size_of_odd_widths():
    a = pk.zeros(32, pk.uint3, device="cuda")
    a[10] = 7
    assert_holds(a.words, [3 << 30, 1, 0])


def test_frames_that_start_mid_byte():
    frames = pk.zeros((2, 3, 3), pk.bool_, device="cuda")
    frames[1] = True
    assert (frames.nbytes, frames[1].bit_offset) == (3, 9)
    assert_holds(frames.words, [0x1FF << 9])


def test_the_offset_of_a_slice_counts():
    tail = on_device([0, 0, 0, 1, 1], pk.bool_)[3:]
    assert tail.all()
    assert tail.sum() == 2


def test_transposing_odd_rows():
    assert_holds(on_device([[0, 1, 2], [3, 4, 5]], pk.int4).T.copy(), [[0, 3], [1, 4], [2, 5]])


def test_partial_bytes():
    a = on_device([3] * 13, pk.uint2)
    a[3:7] = on_device([0, 1, 2, 0], pk.uint2)
    assert_holds(a, [3, 3, 3, 0, 1, 2, 0, 3, 3, 3, 3, 3, 3])


def test_overflow_is_not_silent():
    values = cuda.to_device(np.array([8, 0]))
    with pytest.raises(OverflowError):
        pk.asarray(values, pk.int4)
    assert_holds(pk.asarray(values, pk.int4, overflow="wrap"), [-8, 0])
    assert_holds(pk.asarray(values, pk.int4, overflow="saturate"), [7, 0])


def test_a_negative_value_does_not_flood_its_word():
    assert_holds(pk.asarray(cuda.to_device(np.array([-1, 7, 7, 7])), pk.uint4, overflow="wrap"), [15, 7, 7, 7])


def test_a_load_after_a_store_sees_the_truncated_value():
    @cuda.jit
    def store_and_load(a, out):
        a[0] = 100
        out[0] = a[0]

    out = cuda.device_array(1, np.int64)
    store_and_load[1, 1](pk.zeros(2, pk.int4, device="cuda"), out)
    assert_holds(out, [4])


def test_no_borrow_or_carry_reaches_a_neighbour():
    @cuda.jit
    def add(signed, wrapping, saturating):
        if cuda.grid(1) == 0:
            pk.atomic.add(signed, 0, -1)
        pk.atomic.add(wrapping, 0, 1)
        pk.atomic.add_saturate(saturating, 0, 1)

    arrays = [pk.zeros(2, dtype, device="cuda") for dtype in (pk.int4, pk.uint4, pk.uint4)]
    add[1, 16](*arrays)
    assert [on_host(a).tolist() for a in arrays] == [[-1, 0], [0, 0], [15, 0]]


def test_cas_keeps_the_neighbours():
    @cuda.jit
    def swap(a):
        pk.atomic.cas(a, 0, 1, 9)

    a = on_device([1, 2, 3, 4], pk.uint8)
    swap[1, 1](a)
    assert_holds(a, [9, 2, 3, 4])


def test_padding_is_not_counted():
    assert (~on_device([True] * 3, pk.bool_)).sum() == 0


def test_hamming_counts_bits():
    assert pk.hamming(from_hex("ff", pk.bool_), from_hex("00", pk.bool_)) == 8


def test_a_sum_does_not_wrap():
    assert on_device([7, 7, 7], pk.int4).sum() == 21


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "size"), [(pk.bool_, 2**33 + 5), (pk.int4, 2**30 + 1)])
def test_bit_addresses_beyond_32_bits(dtype, size):
    @cuda.jit
    def copy_last(a):
        a[a.size - 2] = a[-1]

    a = pk.zeros(size, dtype, device="cuda")
    a[-1] = 1
    copy_last[1, 1](a)
    pk.scatter(a, [size - 3], 1)
    assert_holds(pk.gather(a, [4, 0, size - 4, size - 3, size - 2, size - 1]), [0, 0, 0, 1, 1, 1])
    assert (a[:2000].sum(), a[-2000:].sum(), a[:: size - 1].sum()) == (0, 3, 1)
