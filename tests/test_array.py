"""Creation, attributes and views."""

import weakref

import numpy as np
import pytest

import packedarray as pk
from packedarray._planning.values import fit_block
from tests.support import assert_packed


def test_a_new_array():
    a = pk.PackedArray((3, 5))
    assert (a.shape, a.ndim, a.size, a.dtype, a.device, a.nbytes, len(a)) == ((3, 5), 2, 15, pk.int4, "cpu", 8, 3)
    assert (a.bit_offset, a.bit_strides, a.words.tolist()) == (0, (20, 4), [0, 0])
    assert (a.flags.writeable, a.flags.c_contiguous, a.T.flags["F_CONTIGUOUS"]) == (True, True, True)
    assert weakref.ref(a)() is a


def test_creation_functions():
    like = pk.zeros((2, 3), "uint3")
    for made, value in [
        (pk.ones_like(like), 1),
        (pk.full_like(like, 7), 7),
        (pk.zeros_like(like), 0),
        (pk.ones([2, 3], pk.uint3), 1),
    ]:
        assert_packed(made, np.full((2, 3), value), pk.uint3)
    assert pk.empty_like(np.zeros(2, np.int8), shape=np.int64(5)).shape == (5,)
    assert pk.full((2, 2), [1, 2]).tolist() == [[1, 2], [1, 2]]
    with pytest.raises(OverflowError, match="int1"):
        pk.ones(2, pk.int1)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        (-1, ValueError),
        ((2**40, 2**40), ValueError),
        ((0, 2**70), ValueError),
        ((1,) * 65, ValueError),
        (2.0, TypeError),
        ("3", TypeError),
        (None, TypeError),
        (2**58, MemoryError),
    ],
)
def test_bad_shapes(shape, error):
    with pytest.raises(error):
        pk.zeros(shape)


def test_an_unknown_device():
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        pk.zeros(1, device="tpu")


def test_view_as_another_dtype():
    a = pk.asarray([[1, 2, 15], [0, 0, 8]], pk.uint4)
    assert a.view(pk.int4).tolist() == [[1, 2, -1], [0, 0, -8]]
    assert a.view(pk.uint12).tolist() == [[0xF21], [0x800]]
    a.view(pk.bool_)[1, 0] = True
    assert a[1, 0] == 1
    for view, message in [(a, "multiple of 8"), (a.T, "contiguous"), (a[0, 0, ...], "must exist")]:
        with pytest.raises(ValueError, match=message):
            view.view(pk.uint8)


def test_read_only_arrays_refuse_every_write():
    frozen = pk.zeros(4)
    frozen[0] = 0
    frozen.flags.writeable = False
    for a in (frozen, frozen[:], pk.frombuffer(b"\0\0", pk.int4), np.broadcast_to(pk.zeros(1), 4)):
        assert not a.words.flags.writeable
        for write in (
            lambda a: a.__setitem__(0, 1),
            lambda a: a.__setitem__(slice(None), 1),
            lambda a: a.__setitem__([0], 1),
            lambda a: a.fill(1),
            lambda a: a.sort(),
            lambda a: a.put([0], 1),
            lambda a: a.__iadd__(1),
            lambda a: np.add.at(a, [0], 1),
            lambda a: np.putmask(a, [1, 1, 1, 1], 1),
            lambda a: pk.scatter(a, [0], 1),
            lambda a: pk.atomic.add(a, 0, 1),
        ):
            with pytest.raises(ValueError, match="read-only"):
                write(a)
        assert not a.any()
    with pytest.raises(ValueError, match="read-only"):
        pk.frombuffer(b"\0", pk.int4).flags.writeable = True


def test_changing_the_words_array_cannot_harm_the_packed_one():
    a = pk.ones(64)
    with pytest.raises(ValueError, match="does not own"):
        a.words.resize(0, refcheck=False)
    a.words[0] = 0
    assert a.sum() == 56


def test_iteration_and_scalars():
    a = pk.asarray([[1, -2], [3, 4]], pk.int4)
    assert [row.tolist() for row in a] == [[1, -2], [3, 4]]
    assert [type(value) for value in a[0]] == [np.int8, np.int8]
    assert (list(reversed(a[1])), 3 in a, 5 in a) == ([4, 3], True, False)
    assert (a.item(1), a.item(1, 0), a.item((1, 1)), a[:1, :1].item()) == (-2, 3, 4, 1)
    one = a[1, 0, ...]
    assert (int(one), float(one), bool(one), "abcd"[one], f"{one:02}") == (3, 3.0, True, "d", "03")
    for action, error in [
        (lambda: bool(a), ValueError),
        (lambda: int(a), TypeError),
        (lambda: len(one), TypeError),
        (lambda: iter(one), TypeError),
        (lambda: hash(a), TypeError),
    ]:
        with pytest.raises(error):
            action()


def test_itemsize_base_and_setflags():
    a, storage = pk.zeros((4, 6), pk.uint12), bytearray(4)
    assert (a.itemsize, a.base, a.copy().base) == (2, None, None)
    assert all(np.shares_memory(view.base, a.words) for view in (a[1:], a.T, a[:, ::2]))
    assert pk.frombuffer(storage, pk.int4)[1:].base is storage
    a.setflags(write=False)
    with pytest.raises(ValueError, match="read-only"):
        a[0] = 1
    a.setflags(write=True)
    a[0] = 1


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.T, lambda x: x[1, ::-2]], ids=["dense", "T", "vector"])
def test_flat(arrange):
    values = np.arange(120, dtype=np.uint8).reshape(10, 12) % 8
    a, values = arrange(pk.asarray(values, pk.uint3)), arrange(values)
    assert (list(a.flat), len(a.flat), a.flat[-2]) == (list(values.flat), values.size, values.flat[-2])
    assert (a.flat > 2).tolist() == (values.flat > 2).tolist()
    mask = np.arange(values.size) % 3 == 0
    for key in [slice(None), slice(1, 3), slice(None, None, -2), [[0, 1], [3, -1]], mask, ...]:
        assert a.flat[key].tolist() == values.flat[key].tolist()
        for new in (5, [1, 2, 3]):
            a.flat[key], values.flat[key] = new, new
            assert a.tolist() == values.tolist()
    a.flat, values.flat = [4, 6], [4, 6]
    a.flat[3], values.flat[3] = 7, 7
    for key, value, error in [(values.size, 1, IndexError), ((0, 0), 1, IndexError), (slice(4), [1, 8], OverflowError)]:
        with pytest.raises(error):
            a.flat[key] = value
    assert a.tolist() == values.tolist()


def test_compress_choose_and_partition():
    a = pk.asarray([[2, 0, 1], [1, 2, 0]], pk.uint2)
    assert a.compress([False, True], axis=1).tolist() == [[0], [2]]
    assert a.compress(a.ravel() > 0).dtype is pk.uint2
    assert a.choose([10, 20, [30, 40, 50]]).tolist() == [[30, 10, 20], [20, 40, 10]]
    for kth, error in [(3, ValueError), ([0, -4], ValueError), (1.0, TypeError)]:
        with pytest.raises(error):
            a.partition(kth)
    with pytest.raises(IndexError):
        a.compress([True] * 3, axis=0)
    a.partition(1)
    assert a.tolist() == [[0, 1, 2]] * 2


def test_true_saturates_to_int1_as_zero_in_any_layout():
    flags = np.ones((3, 5), bool)
    for source in (flags, flags.T, flags[:, ::2], flags.astype(object), pk.asarray(flags).T, True):
        assert not pk.asarray(source, pk.int1, overflow="saturate").any()
    assert not fit_block(flags, pk.int1._element, "saturate").any()


def test_advice_does_not_mislead():
    with pytest.raises(TypeError, match="'int24' or 'int3'"):
        pk.dtype("<i3")
    with pytest.raises(TypeError, match=r"as in 'uint16' or 'uint2'.*bitorder='big'"):
        pk.dtype(">u2")
    with pytest.raises(TypeError, match=r"as in 'int8'$"):
        pk.dtype("i8")
    with pytest.raises(TypeError, match=r"truncated.*view\(np.uint16\)"):
        pk.asarray(np.float16([0.5, 1.5]))
