"""Packing, unpacking and assignment."""

import numpy as np
import pytest

import packedarray as pk
from tests.support import ALL_DTYPES, LAYOUTS, SOME_DTYPES, Embedded, assert_packed, bits_of, random_values


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_storage_is_one_little_endian_stream(dtype, rng):
    for size in (0, 1, 31, 513, 70001):
        values = random_values(rng, dtype, size)
        a = pk.asarray(values, dtype)
        stream = np.zeros(-(-size * dtype.bits // 32) * 32, np.uint8)
        stream[: size * dtype.bits] = bits_of(values, dtype.bits).ravel()
        assert a.words.tobytes() == np.packbits(stream, bitorder="little").tobytes()
        assert (a.words.dtype, a.nbytes, a.bit_strides) == (np.uint32, -(-size * dtype.bits // 8), (dtype.bits,))
        np.testing.assert_array_equal(a.unpack(), values, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_every_layout_reads_and_writes_only_its_elements(dtype, layout, rng, any_blocks):
    for shape in [(40003,), (3, 9001), (700, 7), (5, 33, 65)]:
        held = Embedded(random_values(rng, dtype, shape), dtype, layout, rng)
        assert_packed(held.array, held.values, dtype)
        assert_packed(held.array.copy(), held.values, dtype)
        new = random_values(rng, dtype, shape)
        held.array[...] = new
        held.check(new)
        held.array[...] = pk.asarray(held.values[:1], dtype)
        held.check(np.broadcast_to(held.values[:1], shape))
        held.array[...] = pk.asarray(new[..., :1], dtype)
        held.check(np.broadcast_to(new[..., :1], shape))
        held.array.fill(dtype.max)
        held.check(np.full(shape, dtype.max))


@pytest.mark.parametrize("last", [np.int8(8), np.int64(-9), 8.0])
def test_a_failed_store_writes_nothing(last, any_blocks):
    a, values = pk.zeros(300_000, pk.int4), np.ones(300_000, type(last))
    values[-1] = last
    for write in (
        lambda: pk.copyto(a, values),
        lambda: pk.copyto(a, pk.asarray(values, pk.int6)),
        lambda: a.__setitem__(np.arange(a.size), values),
        lambda: a.__setitem__(np.ones(a.size, bool), values),
        lambda: pk.scatter(a, np.arange(a.size), values),
        lambda: np.copyto(a, values, "unsafe", where=values != 0),
    ):
        with pytest.raises(OverflowError):
            write()
    assert not a.words.any()


def test_awkward_inputs_give_the_same_result(rng):
    plain = random_values(rng, pk.int12, (70, 130))
    frozen, unaligned = plain.copy(), np.zeros(plain.nbytes + 1, np.uint8)[1:].view(np.int16).reshape(plain.shape)
    frozen.flags.writeable, unaligned[...] = False, plain
    forms = [plain.astype(">i2"), np.asfortranarray(plain), plain.repeat(2, 1)[:, ::2], plain[::-1].copy()[::-1]]
    for form in [*forms, frozen, unaligned, plain.tolist()]:
        assert pk.asarray(form, pk.int12).tobytes() == pk.asarray(plain, pk.int12).tobytes()
    assert pk.asarray(np.array([2, 0, 255], np.uint8).view(bool), pk.int4).tolist() == [1, 0, 1]
    assert_packed(pk.asarray(np.int8(-3), pk.int4), -3, pk.int4)
    assert pk.asarray(np.empty((0, 3)), pk.int4).shape == (0, 3)


def test_asarray_keeps_the_dtype_and_the_array():
    a = pk.asarray(np.array([1, 2], ">i2"))
    assert a.dtype is pk.int16
    assert pk.asarray(a) is pk.asarray(a, pk.int16, device="CPU") is a
    with pytest.raises(TypeError, match=r"int64.*pk.min_dtype"):
        pk.asarray([1, 2])


def test_unpacking_over_the_array_itself(rng):
    buffer = rng.integers(0, 256, 40000, np.uint8)
    a = pk.frombuffer(buffer, pk.uint4, 40000)
    expected = a.unpack()
    np.testing.assert_array_equal(a.unpack(out=buffer), expected)


@pytest.mark.parametrize("dtype", [pk.dtype("bool2"), pk.bool8, pk.dtype("bool32")], ids=str)
def test_any_nonzero_wide_bool_is_true(dtype):
    a = pk.asarray([2, 0, 3, 1] * 200, pk.dtype(f"uint{dtype.bits}")).view(dtype)
    plain = np.array([True, False, True, True] * 200)
    assert_packed(a, plain, dtype)
    assert_packed(~a, ~plain, dtype)
    assert (a[0], a.sum(), a.max(), pk.bincount(a).tolist()) == (True, 600, True, [200, 600])
    assert pk.hamming(a, pk.asarray(plain, dtype)) == 0
    assert (a & pk.ones(800, dtype)).tolist() == (a == True).tolist() == plain.tolist()  # noqa: E712
    assert pk.gather(a, [0], out=np.zeros(1, np.int8)).tolist() == [1]
