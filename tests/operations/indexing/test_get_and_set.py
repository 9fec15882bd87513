import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import packedarray as pk
from packedarray._operations.indexing import key_checking, key_planning
from tests import strategies
from tests.support import ALL_DTYPES, SOME_DTYPES, assert_packed, assert_same, random_values, slow_unless


@st.composite
def mixed_keys(draw, shape):
    """Integers, slices, arrays, masks, None and ``...`` in any mix."""
    rng, items, axis = draw(strategies.generators), [], 0
    picked = draw(st.sampled_from([(3,), (2, 3), (1,), (0,), (), (11,)]))
    while axis < len(shape) and draw(st.integers(0, 7)):
        kind, length = (
            draw(st.sampled_from(["int", "slice", "array", "array", "mask", "new", "bool", "..."])),
            shape[axis],
        )
        if kind == "..." and not any(item is ... for item in items):
            items.append(...)
            rest = shape[draw(st.integers(axis, len(shape))) :]
            return (*items, *(rng.integers(0, n, picked) if n else slice(None) for n in rest))
        if kind in ("new", "bool"):
            items.append(None if kind == "new" else draw(st.booleans()))
        elif kind == "mask":
            count = draw(st.integers(1, len(shape) - axis))
            items.append(rng.random(shape[axis : axis + count]) < draw(st.sampled_from([0.05, 0.5, 1])))
            axis += count
        else:
            if kind == "slice" or not length:
                items.append(draw(st.slices(length)))
            else:
                indices = np.asarray(rng.integers(-length, length, picked[draw(st.integers(0, 1)) :]))
                items.append(int(rng.integers(-length, length)) if kind == "int" else indices)
            axis += 1
    return tuple(items)


def _packed_key(key):
    items = key if isinstance(key, tuple) else (key,)
    return tuple(pk.asarray(item, pk.min_dtype(item)) if isinstance(item, np.ndarray) else item for item in items)


def _compare_with_numpy(held, data):
    a, values = held.array, held.values
    key = data.draw(npst.basic_indices(a.shape, allow_newaxis=True) | mixed_keys(a.shape) | mixed_keys(a.shape))
    ours = _packed_key(key) if data.draw(st.booleans()) else key
    try:
        expected = values[key]
    except IndexError:
        with pytest.raises(IndexError):
            a[ours]
        return
    if isinstance(expected, np.ndarray):
        assert_packed(a[ours], expected, held.dtype)
        assert np.shares_memory(a[ours], a) == np.shares_memory(expected, values)
    else:
        assert_same(a[ours], expected)
    shape = expected.shape[data.draw(st.integers(0, expected.ndim)) :]
    new = random_values(data.draw(strategies.generators), held.dtype, shape)
    a[ours] = data.draw(st.sampled_from([new, pk.asarray(new, held.dtype), new.astype(np.float64)]))
    values[key] = np.ascontiguousarray(np.broadcast_to(new, expected.shape)).reshape(expected.shape)
    held.check(values)


@pytest.mark.parametrize("dtype", slow_unless(SOME_DTYPES, ALL_DTYPES), ids=str)
@settings(strategies.seeded, max_examples=strategies.seeded.max_examples // 10)
@given(data=st.data())
def test_indexing_at_every_width(dtype, data):
    _compare_with_numpy(data.draw(strategies.embedded(st.just(dtype))), data)


@settings(strategies.seeded, max_examples=3 * strategies.seeded.max_examples)
@given(strategies.embedded(st.sampled_from([pk.int4, pk.uint3, pk.bool_])), st.data())
@pytest.mark.slow
def test_indexing_in_many_blocks(small_blocks, held, data):
    _compare_with_numpy(held, data)


@pytest.mark.parametrize("size", [50, 100_001])
@pytest.mark.parametrize(
    ("target", "source"),
    [np.s_[1:, :-1], np.s_[:-3, 3:], np.s_[:, ::-1], np.s_[:20:2, 5:15], np.s_[:, 4:5], ([1, 2, 3], np.s_[:3])],
)
def test_overlapping_assignment_reads_first(target, source, size, rng):
    values = random_values(rng, pk.int3, size)
    a = pk.asarray(values, pk.int3)
    alias = pk.frombuffer(a.words, pk.int3, size)
    for origin in (a, alias):
        a[target], values[target] = origin[source], values[source].copy()
        assert_packed(a, values, pk.int3)


def test_an_array_may_index_itself(small_blocks, rng):
    values = rng.permutation(200).astype(np.uint8)
    a, flags = pk.asarray(values), pk.asarray(values < 100)
    a[a], flags[flags[::-1]] = np.arange(200), False
    assert a.tolist() == np.argsort(values).tolist()
    assert flags.tolist() == ((values < 100) & (values[::-1] >= 100)).tolist()


def test_the_last_duplicate_wins(rng):
    indices, values = rng.integers(0, 50, 200_000), random_values(rng, pk.int5, 200_000)
    a, expected = pk.zeros(50, pk.int5), np.zeros(50, np.int8)
    a[indices] = expected[indices] = values
    assert_packed(a, expected, pk.int5)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (100, 3_000)], ids=str)
@pytest.mark.parametrize("dtype", [pk.bool_, pk.int3, pk.uint16], ids=str)
def test_single_stores_take_values_in_any_form(dtype, shape, rng):
    indices, new = rng.integers(-40, 40, shape), random_values(rng, dtype, shape)
    one = dtype.dtype.type(dtype.max)
    forms = [new, new.astype(">f8"), new.astype(np.float32), np.array(new, order="F"), pk.asarray(new, dtype)]
    for values in [*forms, new[0]] if len(shape) == 2 else forms:
        _compare_stores(dtype, indices, values)
    for values in [one, one.item(), np.array(one), pk.asarray(np.array(one), dtype)]:
        _compare_stores(dtype, indices, values)


def _compare_stores(dtype, indices, values):
    a, expected = pk.zeros(40, dtype), np.zeros(40, dtype.dtype)
    a[indices] = values
    expected[indices] = np.broadcast_to(np.asarray(values), indices.shape).copy()
    assert_packed(a, expected, dtype)


def test_bad_single_stores_write_nothing():
    a = pk.zeros(4, pk.int3)
    for indices, values, error in [
        ([0, 4], np.array([1, 1]), IndexError),
        ([0, -5], pk.asarray([1, 1], pk.int3), IndexError),
        ([0, 1], np.array([1, 4]), OverflowError),
        ([0, 1], np.int8(4), OverflowError),
        ([0, 1], pk.asarray([1, 4], pk.int4), OverflowError),
        ([0, 1], np.array([1, 4.0]), OverflowError),
        ([0, 1], np.array([1, np.nan]), ValueError),
        ([0, 1], np.array([1, 1, 1]), ValueError),
    ]:
        with pytest.raises(error):
            a[np.array(indices)] = values
    assert not a.any()


def test_long_rows(rng):
    values = random_values(rng, pk.uint3, (3, 300_001))
    a = pk.asarray(values, pk.uint3)
    assert_packed(a[[2, 0, 2]], values[[2, 0, 2]], pk.uint3)
    a[[1, 0]] = values[[1, 0]] = values[1:].copy()
    a[[2]] = values[[2]] = 5
    assert_packed(a, values, pk.uint3)


@pytest.mark.parametrize(
    "key",
    [4, -5, (0, 6), (0, 0, 0), 1.0, "a", [4], [[0], [-5]], [0.5], (..., ...), ([0, 1], [0, 1, 2]), [True],
     2**70, [2**70], np.array([2**63], np.uint64), (slice(None), [6]), np.ones((4, 5), bool),
     np.ones((4, 6, 1), bool), {}],
    ids=repr,
)  # fmt: skip
def test_bad_indices(key):
    a = pk.zeros((4, 6))
    with pytest.raises(IndexError):
        a[key]
    with pytest.raises(IndexError):
        a[key] = 1
    assert not a.any()


def test_bad_values():
    a = pk.zeros((4, 6))
    for key, value, error in [
        ((0, 0), 8, OverflowError),
        ((0, 0), np.int64(-9), OverflowError),
        ((0, 0), [1, 2], ValueError),
        (0, [1, 2], ValueError),
        ([0, 1], np.ones((3, 6)), ValueError),
        (slice(0, 0), 99, OverflowError),
        (slice(None, None, 0), 1, ValueError),
    ]:
        with pytest.raises(error):
            a[key] = value
    assert not a.any()


def test_a_mask_that_grows_after_it_is_counted_stays_inside_the_result():
    mask = np.arange(100) < 3
    chosen = key_checking.select(pk.zeros(100)._view, (mask,))
    shape = chosen.shape()
    mask[:] = True
    assert sum(indices.size for _, _, indices in key_planning.pieces(chosen, shape)) == 3


@pytest.mark.parametrize("columns", [np.arange(-150, 150, 7), np.arange(301) % 3 == 0])
def test_one_value_for_many_columns(columns, rng):
    values = rng.integers(-4, 4, (70, 301), np.int8)
    a = pk.asarray(values, pk.int3)
    a[1:, columns] = values[1:, columns] = -3
    with pytest.raises(IndexError, match="301 is out of bounds for axis 1"):
        a[:, np.arange(302)] = 0
    with pytest.raises(OverflowError):
        a[:, columns] = 4
    assert a.tolist() == values.tolist()
