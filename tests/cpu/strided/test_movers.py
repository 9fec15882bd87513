"""Each way of reading and writing a layout, on arrays large enough for patterns and tiles, among random bits."""

import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import packedarray as pk
from tests.guarded import guarded
from tests.support import Embedded, assert_packed, random_values, slow_unless

DTYPES = [pk.bool_, pk.int3, pk.int4, pk.uint8, pk.uint12, pk.int21]
ORDERED_DTYPES = [
    *(pytest.param(dtype, "little", marks=() if dtype in DTYPES[::2] else pytest.mark.slow) for dtype in DTYPES),
    *(pytest.param(dtype, "big", marks=() if dtype is pk.int3 else pytest.mark.slow) for dtype in DTYPES),
]
SIZE = 36 * 1152

VIEWS = {
    "step": lambda a: a[1::3],
    "long step": lambda a: a[5::37],
    "reversed": lambda a: a[-2::-1],
    "reversed step": lambda a: a[::-2],
    "Bayer plane": lambda a: a.reshape(36, -1)[1::2, 1::2],
    "inner rows": lambda a: a.reshape(-1, 288)[::-1, 1:-2],
    "mirrored rows": lambda a: a.reshape(-1, 72)[:, :2:-1],
    "order within a word": lambda a: a.reshape(-1, 2, 4).transpose(0, 2, 1),
    "blocks after a header": lambda a: a.reshape(-1, 36)[:, 4:].reshape(-1, 16, 2).transpose(0, 2, 1),
    "two of three channels": lambda a: a.reshape(-1, 3)[:, :0:-1],
    "transposed": lambda a: a.reshape(576, 72).T,
    "transposed part": lambda a: a.reshape(576, 72)[3:-2, 1:-4].T,
    "rotated": lambda a: np.rot90(a.reshape(72, 576)),
    "stack transposed": lambda a: a.reshape(4, 96, 108).transpose(0, 2, 1)[:, :, ::-1],
}
READ_ONLY_VIEWS = {
    "repeated": lambda a: np.broadcast_to(a[:9001, None], (9001, 3)),
    "column along rows": lambda a: np.broadcast_to(a[:31, None], (31, 1001)),
    "column along short rows": lambda a: np.broadcast_to(a[:301, None], (301, 45)),
    "columns by a mask": lambda a: a.reshape(-1, 1152)[1:, np.arange(1152) % 7 % 3 > 0],
    "columns out of order": lambda a: a.reshape(-1, 1152)[:, np.r_[:900, 5, -1]],
    "few columns of short rows": lambda a: a.reshape(-1, 108)[:, np.arange(37) * 29 % 108],
    "rows by indices": lambda a: a.reshape(-1, 216)[np.r_[-1, 0, np.arange(90) * 37 % 192 - 96, 191, -192], 1:],
    "most of a vector": lambda a: a[np.arange(-9000, 9000) * 7 % 30_011 - 15_000],
    "a reversed step by indices": lambda a: a[::-3][np.arange(-4500, 4501) * 7 % 13_001 - 6_000],
    "few of each row": lambda a: np.broadcast_to(a, (64, SIZE))[:, np.arange(131) * 317 % SIZE],
    "interleaved": lambda a: np.stack([a[1:], a[:-1], a[:0:-1]], -1),
    "windows": lambda a: sliding_window_view(a[:9001], 3),
}


@pytest.mark.parametrize("layout", ["dense", "odd_bit"])
@pytest.mark.parametrize(("dtype", "bitorder"), ORDERED_DTYPES, ids=str)
def test_reading(dtype, layout, bitorder, rng):
    held = Embedded(random_values(rng, dtype, SIZE), dtype, layout, rng, bitorder)
    for name, view in (VIEWS | READ_ONLY_VIEWS).items():
        ours, theirs = view(held.array), view(held.values)
        assert np.array_equal(ours.copy(), theirs), name
        assert np.array_equal(ours.sum(-1), theirs.sum(-1)), name


@pytest.mark.parametrize("layout", ["dense", "odd_bit"])
@pytest.mark.parametrize(("dtype", "bitorder"), ORDERED_DTYPES, ids=str)
def test_writing(dtype, layout, bitorder, rng):
    held = Embedded(random_values(rng, dtype, SIZE), dtype, layout, rng, bitorder)
    for view in VIEWS.values():
        ours, theirs = view(held.array), view(held.values)
        values, mask = random_values(rng, dtype, (2, *theirs.shape)), rng.random(theirs.shape) < 0.3
        ours[...] = theirs[...] = values[0]
        np.copyto(ours, values[1], where=mask)
        np.copyto(theirs, values[1], where=mask)
        assert np.array_equal(held.array.unpack(), held.values)
    held.check()


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int3, pk.uint12], ids=str)
def test_threads_share_tiles_and_a_private_target(dtype, rng, small_blocks):
    x, y = random_values(rng, dtype, (2, 701, 1103))
    a, b = pk.asarray(x, dtype), pk.asarray(y, dtype)
    assert_packed(a.T ^ b.T, x.T ^ y.T, dtype)
    assert_packed(np.stack([a, b, a], -1), np.stack([x, y, x], -1), dtype)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_indices_read_nothing_past_a_guard_page(rng):
    data = guarded(3000, at_end=True)
    data[:] = rng.integers(0, 256, 3000)
    a, indices = pk.frombuffer(data, pk.int3)[::-2], np.arange(9000) % 50
    assert_packed(a[indices], a.unpack()[indices], pk.int3)


@pytest.mark.parametrize("dtype", slow_unless([pk.uint5], [pk.bool_, pk.uint5, pk.int13, pk.int23, pk.uint32]), ids=str)
def test_broadcast_rows_and_columns(dtype, rng, any_blocks):
    for length in (3, 60, 1001, 2048, 20_001):
        x = random_values(rng, dtype, (300_000 // length + 1, length + 1))
        a = pk.asarray(x, dtype)
        for key in (np.s_[1, 1:], np.s_[0, :0:-1], np.s_[:, 1:2]):
            assert_packed(np.maximum(a[:, :-1], a[key]), np.maximum(x[:, :-1], x[key]), dtype)


@pytest.mark.parametrize("dtype", [pk.bool_, pk.uint5, pk.int16], ids=str)
def test_a_dense_copy_between_any_two_offsets(dtype, rng, any_blocks):
    x, y = random_values(rng, dtype, (2, 30_000))
    a, b = pk.asarray(x, dtype), pk.asarray(y, dtype)
    for length in (1, 50, 103, 520, 29_000):
        for start, source in rng.integers(0, 70, (6, 2)):
            for target, values in [(a, b), (x, y)]:
                target[start : start + length] = values[source : source + length]
                target[: 30 * 999].reshape(30, 999)[1:3, 2:] = values[source : source + 1994].reshape(2, 997)
            assert_packed(a, x, dtype)


@pytest.mark.parametrize("distance", slow_unless([48], [0, 24, 48, 300, 344]))
def test_a_target_just_ahead_of_its_source_in_the_page(distance, rng):
    """On AMD's processors, these loops then run from the end."""
    data, x = np.zeros(3 << 15, np.uint8), random_values(rng, pk.uint4, 40_001)
    a, out = (pk.frombuffer(data[start:], pk.uint4, len(x)) for start in (0, (1 << 15) + distance))
    a[...] = x
    out[:-1] = a[1:]
    assert_packed(out, np.r_[x[1:], 0], pk.uint4)
    assert_packed(np.subtract(15, a, out=out), 15 - x, pk.uint4)
    with pytest.raises(OverflowError):
        np.add(a, 1, out=out)
    assert_packed(out, 15 - x, pk.uint4)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", slow_unless([pk.uint5], [pk.bool_, pk.uint5, pk.uint8, pk.int15]), ids=str)
def test_rows_and_steps_stay_off_the_pages_on_either_side(dtype, rng):
    x = random_values(rng, dtype, (120, 331))
    for at_end in (False, True):
        a = pk.frombuffer(guarded(x.size * dtype.bits // 8, at_end), dtype, x.shape)
        a[...] = x
        for key in (
            np.s_[:, 1:],
            np.s_[::-1],
            np.s_[:, ::2],
            np.s_[np.arange(-60, 60)],
            np.s_[:, np.arange(1, 331)[::-3]],
        ):
            assert_packed(a[key].copy(), x[key], dtype)
        assert_packed(a.ravel()[1::2].copy(), x.ravel()[1::2], dtype)


def test_a_copy_of_wide_bools_stores_zeros_and_ones():
    target = pk.zeros(2001, "bool4")
    target[1:] = pk.asarray(np.arange(2000) % 16, pk.uint4).view("bool4")
    assert_packed(target[1:].view(pk.uint4), np.arange(2000) % 16 > 0, pk.uint4)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("size", [512, 40_960])
def test_a_loop_stays_off_the_pages_on_either_side(size, rng):
    x = random_values(rng, pk.uint5, size)
    for at_end in (False, True):
        a, out = (pk.frombuffer(guarded(size * bits // 8, at_end), f"uint{bits}") for bits in (5, 6))
        a[...] = x
        assert_packed(np.add(a, a, out=out), x + x, pk.uint6)
        assert_packed(np.minimum(a, 9, out=a), np.minimum(x, 9), pk.uint5)


def test_ordinary_arrays_of_any_width_and_alignment(rng):
    values = random_values(rng, pk.int4, (150, 130))
    for dtype in (np.int8, np.int16, np.int32, np.int64):
        for lead in (0, 1):
            plain = np.zeros(values.size * np.dtype(dtype).itemsize + lead, np.uint8)[lead:].view(dtype)
            plain = plain.reshape(values.shape)
            for view in (lambda x: x.T, lambda x: x[::-1, ::-1], lambda x: x[:, ::2]):
                pk.asarray(view(values), pk.int4).unpack(out=view(plain))
                assert_packed(pk.asarray(view(plain), pk.int4), view(values), pk.int4)


@pytest.mark.parametrize("dtype", [pk.int3, pk.uint12], ids=str)
@pytest.mark.parametrize("shift", [1, 8, 30_000])
def test_shifts_in_place_over_many_chunks(dtype, shift, rng, small_blocks):
    values = random_values(rng, dtype, 100_003)
    a = pk.asarray(values, dtype)
    for x in (a, values):
        x[shift:] ^= x[:-shift]
        x[:-shift] ^= x[shift:]
        x[::-2][shift:] = x[::-2][:-shift]
        np.bitwise_xor(x[: -2 * shift], x[2 * shift :], out=x[shift:-shift])
    assert_packed(a, values, dtype)
