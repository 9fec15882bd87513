"""Other people's bytes."""

import array
import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import ALL_DTYPES, assert_packed, bits_of, random_values


def _stream(values, bits, row_align, bitorder):
    fields = bits_of(values, bits)[..., :: -1 if bitorder == "big" else 1]
    rows = fields.reshape(int(np.prod(values.shape[:-1])), int(np.prod(values.shape[-1:])) * bits)
    return np.packbits(np.pad(rows, [(0, 0), (0, -rows.shape[1] % (row_align or 1))]), bitorder=bitorder).tobytes()


@pytest.mark.parametrize("dtype", ALL_DTYPES[1::2], ids=str)
def test_big_bit_order_at_every_width(dtype, rng):
    for size in (3, 20_003):
        values = random_values(rng, dtype, size)
        data = _stream(values, dtype.bits, None, "big")
        assert pk.asarray(values, dtype).tobytes(bitorder="big") == data
        assert_packed(pk.frombytes(b"x" + data, dtype, size, offset=1, bitorder="big"), values, dtype)


@strategies.seeded
@given(
    strategies.embedded(),
    st.sampled_from([None, 1, 4, 7, 8, 32, 100]),
    st.sampled_from(["little", "big"]),
    st.integers(0, 5),
)
def test_bytes_round_trip(any_blocks, held, row_align, bitorder, offset):
    data = _stream(held.values, held.dtype.bits, row_align, bitorder)
    assert held.array.tobytes(row_align=row_align, bitorder=bitorder) == data
    padding = _stream(np.full(held.values.shape, -1), held.dtype.bits, row_align, bitorder)
    dirty = b"\xff" * offset + bytes(byte | ~used & 255 for byte, used in zip(data, padding, strict=True))
    copy = pk.frombytes(dirty, held.dtype, held.values.shape, offset=offset, row_align=row_align, bitorder=bitorder)
    assert copy.words.tolist() == pk.asarray(held.values, held.dtype).words.tolist()


@pytest.mark.parametrize("start", range(5))
@pytest.mark.parametrize("dtype", [pk.uint4, pk.uint8, pk.uint16, pk.uint32], ids=str)
def test_any_address_and_length_is_shared(dtype, start):
    storage = bytearray(b"\xaa" * 24)
    a = pk.frombuffer(memoryview(storage)[start : start + 12], dtype)
    a.fill(0)
    a[-1] = dtype.max
    pk.scatter(a, [0], 1)
    expected = (1 | dtype.max << 96 - dtype.bits).to_bytes(12, "little")
    assert storage == b"\xaa" * start + expected + b"\xaa" * (12 - start)


def test_shapes_are_inferred():
    data = bytes(7)
    assert pk.frombuffer(data, pk.uint12).shape == (4,)
    assert pk.frombuffer(data, pk.uint3, offset=1, bit_offset=2).shape == (15,)
    assert pk.frombuffer(data, pk.uint2, (-1, 5), row_align=8).shape == (3, 5)
    assert pk.frombuffer(b"", pk.uint2).shape == pk.frombuffer(data, pk.uint2, offset=7).shape == (0,)


def test_kinds_of_buffer():
    for buffer in (b"\x21\x43", array.array("H", [0x4321]), np.array([[0x21], [0x43]], np.uint8), np.uint16(0x4321)):
        assert pk.frombuffer(buffer, pk.uint4).tolist() == [1, 2, 3, 4]
    strided = np.array([0x21, 0, 0x43], np.uint8)[::2]
    assert pk.frombytes(strided, pk.uint4).tolist() == pk.frombytes(strided.data, pk.uint4).tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="contiguous"):
        pk.frombuffer(strided, pk.uint4)
    for buffer in ("text", [1, 2], np.array([None])):
        with pytest.raises(TypeError):
            pk.frombuffer(buffer, pk.uint4)


def test_the_buffer_is_pinned_while_a_view_lives():
    storage = bytearray(8)
    view = pk.frombuffer(storage, pk.int4)[2:]
    gc.collect()
    with pytest.raises(BufferError):
        storage.clear()
    del view
    storage.clear()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": 9}, "needs 5 bytes, but the buffer has 4"),
        ({"shape": 8, "bit_offset": 1}, "needs 5 bytes, but the buffer has 4"),
        ({"offset": 5}, "needs 5 bytes, but the buffer has 4"),
        ({"shape": (3, 3), "row_align": 8}, "needs 6 bytes"),
        ({"shape": 2, "bit_strides": (-4,)}, "1 bytes before the start"),
        ({"shape": 5, "bit_strides": (2**61,)}, "needs"),
        ({"shape": 1, "bit_strides": (2**64,)}, r"less than 2\*\*62"),
        ({"shape": (2**40, 2**40), "bit_strides": (0, 0)}, "too big"),
        ({"shape": 2, "bit_strides": (4, 4)}, "one entry for each axis"),
        ({"bit_strides": (4,)}, "needs a shape"),
        ({"offset": -1}, "offset must be"),
        ({"row_align": 0}, "row_align must be"),
    ],
)
def test_bad_layouts(options, message):
    with pytest.raises(ValueError, match=message):
        pk.frombuffer(bytes(4), pk.int4, **options)


def test_memmap_modes(tmp_path):
    path = tmp_path / "a file.bin"
    pk.memmap(path, pk.uint4, (2, 3), mode="w+", offset=1, row_align=8)[:] = [1, 2, 3]
    assert path.read_bytes() == bytes.fromhex("0021032103")
    pk.memmap(str(path), pk.uint4, mode="r+")[0] = 9
    pk.memmap(path, pk.uint4, mode="c")[1] = 9
    assert path.read_bytes() == bytes.fromhex("0921032103")
    assert not pk.memmap(path, pk.uint4).flags.writeable
    for options in ({"shape": 11, "mode": "r+"}, {"mode": "w+"}, {"shape": -2, "mode": "w+"}, {"mode": "a"}):
        with pytest.raises(ValueError):
            pk.memmap(path, pk.uint4, **options)
    assert path.read_bytes() == bytes.fromhex("0921032103")
    assert pk.memmap(path, pk.uint4, 0, mode="w+").shape == pk.memmap(path, pk.uint4).shape == (0,)
    with pytest.raises(FileNotFoundError):
        pk.memmap(tmp_path / "missing", pk.uint4)


def test_words_that_overhang_their_buffer_are_read_only():
    storage = np.zeros(2, np.uint32).view(np.uint8)
    assert [pk.frombuffer(part, pk.uint4).words.flags.writeable for part in (storage, storage[:5], storage[1:5])] == [
        True,
        False,
        False,
    ]
