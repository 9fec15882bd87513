"""Small inputs of the kinds that packed-array libraries have got wrong."""

import numba
import numpy as np
import pytest

import packedarray as pk


def test_a_byte_holds_two_values():
    assert pk.frombuffer(b"\x21", pk.int4).tolist() == [1, 2]


def test_order_within_a_word():
    assert pk.frombuffer(np.array([0x76543210], "<u4"), pk.uint4).tolist() == list(range(8))
    assert pk.asarray(range(8), pk.uint4).words.tolist() == [0x76543210]


def test_unsigned_is_not_read_as_signed():
    assert pk.frombuffer(b"\xf8", pk.uint4).tolist() == [8, 15]
    assert pk.frombuffer(b"\xf8", pk.int4).tolist() == [-8, -1]


def test_straddling():
    assert pk.frombuffer(bytes.fromhex("0108300001"), pk.uint10).tolist() == [1, 2, 3, 4]


def test_size_of_odd_widths():
    a = pk.zeros(32, pk.uint3)
    a[10] = 7
    assert a.words.tolist() == [3 << 30, 1, 0]
    assert a[10:].bit_offset == 30


def test_frames_that_start_mid_byte():
    frames = pk.zeros((2, 3, 3), pk.bool_)
    frames[1, 0, 0] = True
    assert (frames.nbytes, frames[1].bit_offset, frames.tobytes()) == (3, 9, b"\x00\x02\x00")


def test_a_slice_keeps_its_offset():
    tail = pk.asarray([0, 0, 0, 1, 1], pk.bool_)[3:]
    assert tail.all()
    assert tail.sum() == 2


def test_transposing_odd_rows():
    assert pk.asarray([[0, 1, 2], [3, 4, 5]], pk.int4).T.copy().tolist() == [[0, 3], [1, 4], [2, 5]]


def test_partial_bytes():
    a = pk.full(13, 3, pk.uint2)
    a[3:7] = [0, 1, 2, 0]
    assert a.tolist() == [3, 3, 3, 0, 1, 2, 0, 3, 3, 3, 3, 3, 3]


def test_overflow_is_not_silent():
    with pytest.raises(OverflowError, match=r"8 is out of range for int4, which holds -8 to 7"):
        pk.asarray([8, 0], pk.int4)
    assert pk.asarray([8, 0], pk.int4, overflow="wrap").tolist() == [-8, 0]
    assert pk.asarray([8, 0], pk.int4, overflow="saturate").tolist() == [7, 0]


def test_a_negative_value_does_not_flood_its_word():
    assert pk.asarray([-1, 7, 7, 7], pk.uint4, overflow="wrap").tolist() == [15, 7, 7, 7]


def test_a_load_after_a_store_is_truncated():
    @numba.njit
    def store_then_load(a):
        a[0] = 100
        return a[0]

    assert store_then_load(pk.zeros(2, pk.int4)) == 4


@pytest.fixture(params=["python", "njit"])
def build(request):
    return numba.njit if request.param == "njit" else lambda function: function


def test_a_borrow_does_not_reach_the_neighbour(build):
    a = pk.zeros(2, pk.int4)
    build(lambda a: pk.atomic.add(a, 0, -1))(a)
    assert a.tolist() == [-1, 0]


def test_a_carry_does_not_reach_the_neighbour(build):
    @build
    def count(wrapping, saturating):
        for _ in range(16):
            pk.atomic.add(wrapping, 0, 1)
            pk.atomic.add_saturate(saturating, 0, 1)

    a, b = pk.zeros(2, pk.uint4), pk.zeros(2, pk.uint4)
    count(a, b)
    assert (a.tolist(), b.tolist()) == ([0, 0], [15, 0])


def test_cas_keeps_the_neighbours(build):
    a = pk.asarray([1, 2, 3, 4], pk.uint8)
    assert build(lambda a: pk.atomic.cas(a, 0, 1, 9))(a) == 1
    assert a.tolist() == [9, 2, 3, 4]


def test_padding_is_not_counted():
    assert (~pk.asarray([True] * 3)).sum() == 0


def test_hamming_counts_bits():
    assert pk.hamming(pk.frombuffer(b"\xff", pk.bool_), pk.frombuffer(b"\x00", pk.bool_)) == 8


def test_a_sum_does_not_wrap():
    assert pk.asarray([7, 7, 7], pk.int4).sum() == 21


@pytest.mark.parametrize(
    ("size", "dtype", "value"), [(2**33 + 5, pk.bool_, 1), (2**30 + 1, pk.int4, -3), (2**32 + 9, pk.uint3, 5)]
)
def test_bit_addresses_past_32_bits(size, dtype, value):
    @numba.njit
    def copy_back(a, distance):
        a[a.size - 1 - distance] = a[-1]

    a = pk.zeros(size, dtype)  # Untouched pages cost no memory.
    a[-1] = value
    pk.scatter(a, [size - 2], value)
    a[[size - 3]] = value
    a[-4:-3] = [value]
    copy_back(a, 4)
    assert a[size - 1] == value
    assert a[-7:].tolist() == [0, 0, *[value] * 5]
    assert pk.gather(a, [size - 1, (size - 1) % 2**29]).tolist() == [value, 0]
    assert (np.count_nonzero(a), a.sum()) == (5, 5 * value)
    assert np.flatnonzero(a).tolist() == list(range(size - 5, size))
