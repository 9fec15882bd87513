import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import packedarray as pk
from tests import strategies
from tests.support import ALL_DTYPES, LAYOUTS, SOME_DTYPES, Embedded, assert_same, random_values, slow_unless

NAMES = ["sum", "prod", "min", "max", "argmin", "argmax", "any", "all", "count_nonzero", "mean", "var", "std", "cumsum"]


def compare(function, held, **options):
    """The same result as NumPy's, or the same error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            expected = function(held.values, **options)
        except (ValueError, TypeError) as error:
            with pytest.raises(type(error)):
                function(held.array, **options)
        else:
            assert_same(function(held.array, **options), expected)


def axes(ndim):
    return st.none() | st.integers(-ndim - 1, ndim) | npst.valid_tuple_axes(ndim)


@settings(strategies.seeded, max_examples=3 * strategies.seeded.max_examples)
@given(st.sampled_from(NAMES), strategies.embedded(st.sampled_from(SOME_DTYPES)), st.booleans(), st.data())
@pytest.mark.slow
def test_any_axes(any_blocks, name, held, keepdims, data):
    options = {"axis": data.draw(axes(held.values.ndim))} | ({} if name == "cumsum" else {"keepdims": keepdims})
    compare(getattr(np, name), held, **options)


@strategies.seeded
@given(strategies.embedded(st.sampled_from(SOME_DTYPES[:6])), st.data())
@pytest.mark.usefixtures("wrapping")
def test_where_initial_and_dtype(any_blocks, held, data):
    name = data.draw(st.sampled_from(["sum", "prod", "min", "max", "any", "all", "mean", "var"]))
    options = {"axis": data.draw(axes(held.values.ndim))}
    if data.draw(st.booleans()):
        options["where"] = (
            data.draw(strategies.generators).random(held.values.shape[data.draw(st.integers(0, 1)) :]) < 0.7
        )
    if name in ("sum", "prod", "min", "max") and data.draw(st.booleans()):
        options["initial"] = data.draw(st.integers(0, 3))
    if name == "sum":
        options["dtype"] = data.draw(st.sampled_from([None, np.int8, np.uint64, np.float32, np.float64, bool]))
    compare(getattr(np, name), held, **options)


@strategies.seeded
@given(strategies.embedded(st.sampled_from(SOME_DTYPES[:6])), st.data())
@pytest.mark.usefixtures("wrapping")
def test_ufunc_methods(any_blocks, held, data):
    ufunc = data.draw(
        st.sampled_from([np.add, np.subtract, np.bitwise_xor, np.logical_xor, np.bitwise_and, np.gcd, np.maximum])
    )
    compare(ufunc.reduce, held, axis=data.draw(axes(held.values.ndim)))
    compare(ufunc.accumulate, held, axis=data.draw(st.integers(-1, 2)))


@pytest.mark.parametrize("dtype", slow_unless(SOME_DTYPES, ALL_DTYPES), ids=str)
def test_long_rows_of_extreme_values(dtype):
    size = 1 << 22
    for value in (dtype.min, dtype.max):
        a = pk.full(size + 1, value, dtype)[1:]
        assert (a.sum(), a.min(), a.max(), np.count_nonzero(a)) == (size * value, value, value, size * bool(value))
        assert pk.hamming(a, pk.full(size, dtype.min + dtype.max - value, dtype)) == size
        if dtype.bits <= 16:
            assert pk.bincount(a)[value - dtype.min] == size
        a[-1] = dtype.min + dtype.max - value
        assert (a.min(), a.max()) == (dtype.min, dtype.max)
        assert (a.argmin(), a.argmax()) == ((0, size - 1) if value == dtype.min else (size - 1, 0))


def test_sums_past_32_bits():
    endless = np.broadcast_to(pk.full(1 << 16, 255, pk.uint8), (1 << 9, 1 << 16))
    assert endless.sum() == 255 << 25
    assert (endless.T.sum(axis=1) == 255 << 9).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [pk.bool_, pk.uint2, pk.int4, pk.int3], ids=str)
def test_rows_of_many_lengths(dtype, layout, rng, any_blocks):
    for shape, along in [((3, 70_001), (None, 1)), ((60, 384), (0, 1)), ((400, 13), (None, 0, 1))]:
        held = Embedded(random_values(rng, dtype, shape), dtype, layout, rng)
        for axis in along:
            for function in (np.sum, np.max, np.argmin, np.count_nonzero):
                compare(function, held, axis=axis)


@pytest.mark.usefixtures("wrapping")
def test_out():
    a = pk.asarray([[7, 7], [7, 1]], pk.int4)
    for out, expected in [(np.zeros(2), [14, 8]), (pk.zeros(2, pk.int4), [-2, -8])]:
        assert a.sum(axis=0, out=out) is out
        assert out.tolist() == expected
    assert a.argmin(axis=1, out=np.zeros(2, np.intp)).tolist() == [0, 1]
    assert np.sum(a=a) == a.sum(where=a > 1) + 1 == np.nansum(a)
    assert a.var(ddof=1) == np.var(a, correction=1, mean=np.array(5.5)) == 9
    with pytest.raises(ValueError, match="shape"):
        a.sum(axis=0, out=np.zeros(3))


def test_any_and_all_see_the_last_element():
    a = pk.zeros(2**28 + 77, pk.bool_)
    assert not a.any()
    a[-1] = True
    assert a.any()
    assert not (~a).all()


def test_kept_axes_of_length_one_stay():
    for function in (np.any, np.all, np.max, np.sum, np.argmax):
        assert_same(function(pk.ones((1, 5), pk.bool_), axis=1), function(np.ones((1, 5), bool), axis=1))


@pytest.mark.usefixtures("wrapping")
def test_dtype_and_out_choose_the_arithmetic():
    a = pk.full(30, 7, pk.int4)
    assert np.cumprod(a, out=np.zeros(30))[-1] == a.prod(out=np.zeros(())) == pytest.approx(7.0**30)
    assert (a[:3].sum(dtype=pk.int4), a[:3].cumsum(dtype=pk.int4).tolist()) == (5, [7, -2, 5])
    assert np.cumsum(a, out=a)[:3].tolist() == [7, -2, 5]


@pytest.mark.parametrize("dtype", slow_unless([pk.bool_, pk.int3], [pk.bool_, pk.int3, pk.int4, pk.uint12, pk.int32]))
@pytest.mark.parametrize("shape", [(70_001, 19), (37, 40_003), (2, 300_000), (1100, 2048), (90_000, 3), (5, 700, 333)])
@pytest.mark.usefixtures("wrapping")
def test_columns_past_every_tile_strip_and_band(dtype, shape, rng):
    values = random_values(rng, dtype, shape)
    values[..., 1] = dtype.max  # The greatest sum, which narrow lanes must not wrap.
    a = pk.asarray(values, dtype)
    for axis in range(len(shape)):
        for reduce in (np.sum, np.min, np.argmax, np.bitwise_xor.reduce, np.bitwise_and.reduce, np.all):
            assert_same(reduce(a, axis), reduce(values, axis))
    assert_same(a[::-1].argmin(0), values[::-1].argmin(0))
    assert_same(a.T.sum(-1, np.int8), values.T.sum(-1, np.int8))


@pytest.mark.parametrize("shape", [(300_000,), (2, 150_000), (30_000, 10)])
@pytest.mark.usefixtures("wrapping")
def test_an_ordered_reduction_under_a_mask(shape, rng):
    values, mask = random_values(rng, pk.int4, shape), rng.random(shape) < 0.5
    for axis in range(len(shape)):
        assert_same(
            *(np.subtract.reduce(x, axis, where=mask, initial=3) for x in (pk.asarray(values, pk.int4), values))
        )


def test_a_mask_that_leaves_nothing_gives_numpys_identity():
    a, nothing = pk.ones(3, pk.uint4), np.zeros(3, bool)
    assert (a.min(where=nothing, initial=99), np.bitwise_and.reduce(a, where=nothing)) == (99, 255)
    assert pk.ones(3, pk.int4).max(where=nothing, initial=-99) == -99


@pytest.mark.parametrize("where", [True, np.array([True])])
@pytest.mark.parametrize(
    ("ufunc", "initial", "dtype", "wrapped", "saturated"),
    [
        (np.maximum, np.int64(-1), None, 255, 9),
        (np.minimum, np.array(256), None, 0, 9),
        (np.bitwise_or, np.uint16(258), None, 11, 255),
        (np.maximum, 99, pk.uint4, 3, 15),
    ],
)
def test_an_initial_value_that_the_result_cannot_hold(ufunc, initial, dtype, wrapped, saturated, where):
    a = pk.asarray([9], pk.uint4)
    with pytest.raises(OverflowError, match=f"^{initial} is out of range"):
        ufunc.reduce(a, dtype=dtype, initial=initial, where=where)
    for overflow, expected in [("wrap", wrapped), ("saturate", saturated)]:
        with pk.errstate(overflow=overflow):
            assert ufunc.reduce(a, dtype=dtype, initial=initial, where=where) == expected


@pytest.mark.parametrize("dtype", [np.int64, np.int8, np.uint16, np.float32, ">i4"])
@pytest.mark.parametrize("ufunc", [np.subtract, np.left_shift, np.power, np.lcm, np.maximum, np.floor_divide])
def test_out_chooses_the_type_for_every_ufunc(ufunc, dtype):
    values = np.uint8([[1, 15, 14], [2, 3, 3]])
    for call, shape in [
        (lambda x, out: ufunc.reduce(x, out=out), 3),
        (lambda x, out: ufunc.accumulate(x, out=out), (2, 3)),
        (lambda x, out: ufunc.reduceat(x, [0], out=out), (1, 3)),
    ]:
        out, exact = np.zeros(shape, dtype), call(values.astype(np.int64), None)
        try:
            expected = call(values, out.copy())
        except TypeError:
            continue
        if np.array_equal(expected, exact):
            assert_same(call(pk.asarray(values, pk.uint4), out), expected)
        else:
            with pytest.raises(OverflowError):
                call(pk.asarray(values, pk.uint4), out)


def test_out_makes_room_for_a_result_and_for_initial():
    a = pk.asarray([1, 2], pk.uint4)
    assert np.subtract.reduce(a, out=pk.zeros((), pk.int4)) == -1
    assert a.min(initial=-5, out=np.zeros((), np.int64)) == -5
    assert a.max(initial=2.5, out=np.zeros(())) == 2.5
