"""Writes under a mask, and finding the elements that are not zero."""

import numpy as np
import pytest
from numba import cuda

import packedarray as pk
from tests.cuda.support import LONG, Pair, assert_holds, on_device, random_values, wrapped

LAYOUTS = {"dense": (LONG, np.s_[3:]), "ragged rows": ((5, 301), np.s_[:, 1:]), "stepped": (200, np.s_[::-3])}


def stretchy_mask(shape):
    """Long stretches of true and of false, among random elements."""
    mask = random_values(pk.bool_, shape, seed=2)
    mask.flat[100:400], mask.flat[500:800] = True, False
    return mask


@pytest.mark.parametrize(
    ("name", "layout"),
    [*(("int4", layout) for layout in LAYOUTS), ("uint3", "dense"), ("bool", "dense"), ("int16", "dense")],
)
def test_copyto_where(name, layout):
    shape, view = LAYOUTS[layout]
    pair = Pair(name, shape)
    source, mask = Pair(name, pair.expected[view].shape, seed=1), stretchy_mask(pair.expected[view].shape)
    np.copyto(pair.packed[view], source.packed, where=on_device(mask, pk.bool_))
    np.copyto(pair.expected[view], source.expected, where=mask)
    pair.check()


def test_a_masked_store_does_not_write_back_what_it_leaves(driver):
    a, mask = pk.zeros(2048, pk.int4, device="cuda"), on_device(np.arange(2048) == 9, pk.bool_)
    activity, _ = driver.measure(lambda: a.__setitem__(mask, 1))
    writes = {opcode: n for opcode, n in activity.executed.items() if not opcode.startswith("ld")}
    assert writes == {"red.global.and.b32": 1, "red.global.or.b32": 1}


@pytest.mark.parametrize("place", [np.asarray, cuda.to_device], ids=["host", "device"])
@pytest.mark.parametrize(("bad", "error"), [(100, OverflowError), (np.nan, ValueError)])
def test_only_the_chosen_values_are_checked(place, bad, error):
    pair, mask = Pair(pk.int4, 40), np.arange(40) % 3 == 0
    for values in (place(np.where(mask, 5, bad)), bad):
        with pytest.raises(error):
            np.copyto(pair.packed, values, "unsafe", where=place(~mask))
        np.copyto(pair.packed, values, "unsafe", where=place(mask & False))
        pair.check()
    np.copyto(pair.packed, place(np.where(mask, 5, bad)), "unsafe", where=place(mask))
    pair.expected[mask] = 5
    pair.check()


def test_a_list_that_does_not_suit_its_mask_writes_nothing():
    pair, mask = Pair(pk.int4, 9), on_device(np.arange(9) < 3, pk.bool_)
    for values, error in [
        ([1, 2], ValueError),
        ([1, 2, 3, 4], ValueError),
        ([1, 2, 8], OverflowError),
        ([8], OverflowError),
    ]:
        with pytest.raises(error):
            pair.packed[mask] = cuda.to_device(np.array(values))
        pair.check()


def test_values_under_a_mask_may_be_one_or_overlap_the_target():
    pair, mask = Pair(pk.uint3, 40), np.arange(40) % 4 > 0
    for array in (pair.packed, pair.expected):
        array[mask] = array[:30].copy() if array is pair.expected else array[:30]
        array[~mask] = array[1:2]
        array[:8][mask[:8]] = np.True_
    pair.check()


@pytest.mark.usefixtures("wrapping")
def test_a_ufunc_under_a_mask_that_it_overwrites():
    pair = Pair(pk.uint3, (4, 9))
    np.add(pair.packed, 1, out=pair.packed, where=pair.packed[0] > 3)
    pair.expected = wrapped(pair.expected + (pair.expected[0] > 3), pk.uint3)
    pair.check()
    flags = Pair(pk.bool_, 100)
    flags.packed[flags.packed[::-1]] = False
    assert_holds(flags.packed, flags.expected & ~flags.expected[::-1])


@pytest.mark.parametrize(("name", "view"), [("bool", np.s_[5:]), ("uint3", np.s_[:]), ("bool", np.s_[::-2])])
def test_flatnonzero(name, view):
    values = random_values(name, 5000) * stretchy_mask(5000)
    assert_holds(np.flatnonzero(on_device(values, name)[view]), np.flatnonzero(values[view]))


def test_a_warp_takes_several_rounds_of_a_long_mask():
    mask = np.random.default_rng(0).random(70_001) < 0.002
    assert_holds(np.flatnonzero(on_device(mask, pk.bool_)), np.flatnonzero(mask))


@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 0)], ids=str)
def test_nonzero_along_several_axes(shape):
    pair = Pair(pk.bool_, shape)
    for found, expected in zip(pair.packed.nonzero(), pair.expected.nonzero(), strict=True):
        assert_holds(found, expected)
    assert_holds(np.argwhere(pair.packed), np.argwhere(pair.expected))


@pytest.mark.parametrize(("columns", "length", "axis"), [(3, 6000, 0), (0, 6000, 0), (3, 0, 0), (3, 7, None)])
def test_a_mask_on_a_gpu_does_not_compress_an_array_on_the_host(columns, length, axis):
    a, mask = pk.zeros((6000, columns), pk.int4), np.ones(length, bool)
    for condition in (on_device(mask, pk.bool_), on_device(mask, pk.uint4), cuda.to_device(mask)):
        for out in (None, np.compress(mask, np.asarray(a), axis)):
            with pytest.raises(TypeError, match="different devices"):
                np.compress(condition, a, axis, out)
