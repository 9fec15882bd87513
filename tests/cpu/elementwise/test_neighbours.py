"""Sources that are one stream from a few elements apart, which a loop unpacks once."""

import sys

import numpy as np
import pytest

import packedarray as pk
from packedarray._planning.cache import forget_plans
from packedarray_kernels.cpu.elementwise import neighbours
from tests.guarded import guarded
from tests.support import Embedded, assert_packed, assert_same, random_values, slow_unless

NAMES = ["uint2", "int3", "int4", "uint5", "int7", "uint12", "int13", "uint21", "int31"]
SIZE = 40_003


@pytest.fixture
def compiled_for(monkeypatch):
    """The distances of the first three slots, for each loop that is made for neighbours."""
    found, distances = [], neighbours.distances
    monkeypatch.setattr(neighbours, "distances", lambda code: found.append(distances(code)[:3]) or distances(code))
    forget_plans()
    return found


@pytest.mark.parametrize("name", slow_unless(["uint5"], NAMES))
@pytest.mark.parametrize("layout", slow_unless(["odd_bit"], ["dense", "odd_bit"]))
def test_each_source_keeps_its_own_elements(name, layout, rng, any_blocks, compiled_for):
    dtype = pk.dtype(name)
    held = Embedded(random_values(rng, dtype, SIZE), dtype, layout, rng, "little")
    for first, second in [(1, 0), (3, 18), (16, 0), (4, 4)]:
        ours, theirs = ((x[first:][: SIZE - 18], x[second:][: SIZE - 18]) for x in (held.array, held.values))
        assert_packed(np.greater(*ours), np.greater(*theirs), pk.bool_)
    assert compiled_for == [(1, 0, 0), (0, 15, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", ["dense", "mid_byte", "reversed"])
def test_differences_and_stores(name, layout, rng, any_blocks):
    dtype = pk.dtype(name)
    for size in (8193, 16_385, SIZE):
        held = Embedded(random_values(rng, dtype, size), dtype, layout, rng)
        a, x = held.array, held.values
        with pk.errstate(overflow="widen"):
            for order in (1, 2, 8):
                assert np.array_equal(np.diff(a, order), np.diff(x.astype(np.int64), order))
        out = Embedded(x[2:], dtype, "odd_bit", rng)
        np.maximum(a[:-2], a[2:], out=out.array)
        out.check(np.maximum(x[:-2], x[2:]))
        np.minimum(a[1:], a[:-1], out=a[1:])
        held.check(np.r_[x[:1], np.minimum(x[1:], x[:-1])])


@pytest.mark.parametrize("size", slow_unless([8200], [8200, 8257, SIZE]))
def test_only_real_elements_fault(size):
    """The zeros after the last element are no part of a falling pair."""
    x = np.arange(size) * 32 // size
    a, out = pk.asarray(x, pk.uint5), pk.zeros(size - 1, pk.uint5)
    assert_same(np.diff(a), np.diff(x).astype(np.uint8))
    assert_packed(np.subtract(a[1:], a[:-1], out=out), np.diff(x), pk.uint5)
    a[-1] = 30
    with pytest.raises(OverflowError, match="-1"):
        np.subtract(a[1:], a[:-1], out=out)
    assert_packed(out, np.diff(x), pk.uint5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("name", ["uint2", "uint5", "uint12", "int31"])
@pytest.mark.parametrize("size", [8200, 8207, 8704, 8712, 66_048, 66_056])
def test_nothing_is_read_past_a_guard_page(name, size, rng):
    dtype = pk.dtype(name)
    x = random_values(rng, dtype, size)
    for at_end in (False, True):
        a = pk.frombuffer(guarded(-(-size * dtype.bits // 8), at_end), dtype, size)
        a[...] = x
        for apart in (1, 8, 15):
            assert_packed(a[apart:] < a[:-apart], x[apart:] < x[:-apart], pk.bool_)
