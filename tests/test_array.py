"""Creation, attributes and views."""

import weakref

import numpy as np
import pytest

import packedarray as pk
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
