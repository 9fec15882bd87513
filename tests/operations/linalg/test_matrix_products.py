import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import SOME_DTYPES, Embedded, assert_same, random_values

FUSED = [pk.bool_, pk.int1, pk.uint2, pk.int3, pk.int4, pk.uint4, pk.uint7, pk.int8, pk.uint8, pk.int12]


def _expected(x, y):
    dtype = np.result_type(x, y)
    wide = {"i": np.int64, "u": np.uint64}.get(dtype.kind, dtype)
    return x.astype(wide) @ y.astype(wide)


@strategies.seeded
@given(st.sampled_from([0, 1, 5, 70, 1500]), st.data())
@pytest.mark.slow
def test_vectors_matrices_and_stacks_on_either_side(any_blocks, depth, data):
    left = data.draw(st.sampled_from([(depth,), (9, depth), (0, depth), (2, 1, 3, depth)]))
    right = data.draw(st.sampled_from([(depth,), (depth, 2), (depth, 11), (2, depth, 3)]))
    a, b = (data.draw(strategies.embedded(st.sampled_from(SOME_DTYPES), st.just(shape))) for shape in (left, right))
    for x, y in [(a.array, b.array), (a.array, b.values), (a.values, b.array)]:
        assert_same(x @ y, _expected(a.values, b.values))
    if a.dtype.bits + b.dtype.bits < 40:  # Then float64 is exact in any order.
        assert_same(a.array @ (b.values / 4), a.values @ (b.values / 4))


@pytest.mark.parametrize("dtype", FUSED, ids=str)
def test_fused_products(dtype, rng):
    for shape, layout in [((37, 1001), "mid_byte"), ((3, 70_016), "dense"), ((300, 64), "padded")]:
        held = Embedded(random_values(rng, dtype, shape), dtype, layout, rng)
        for kind in (pk.int8, pk.uint8, pk.int15):
            x = random_values(rng, kind, shape[1])
            assert_same(held.array @ x, _expected(held.values, x))
        assert_same(x @ held.array.T, _expected(held.values, x))
        x = rng.standard_normal(shape[1], np.float32)
        product, scale = held.array @ x, np.abs(held.values.astype(float)) @ np.abs(x)
        assert product.dtype == np.float32
        assert (np.abs(product - held.values @ x.astype(float)) <= 1e-6 * scale).all()


@pytest.mark.parametrize("dtype", [pk.int4, pk.uint4, pk.uint7, pk.uint8, pk.int1], ids=str)
def test_extreme_values_do_not_overflow_an_accumulator(dtype):
    for depth in (1 << 19, 1 << 22):
        for weight in (dtype.min, dtype.max):
            for factor in (-128, 127):
                product = pk.full((2, depth), weight, dtype) @ np.full(depth, factor, np.int8)
                assert product.tolist() == [depth * weight * factor] * 2


@pytest.mark.parametrize(
    ("columns", "groups"), [(256, 8), (96, 3), (48, 3), (384, 3), (40, 8), (100, 1), (20_480, 160)]
)
@pytest.mark.parametrize("dtype", [pk.int4, pk.uint2, pk.uint3], ids=str)
def test_group_scales_and_zero_points(dtype, columns, groups, rng):
    values = random_values(rng, dtype, (130, columns))
    a, scales = pk.asarray(values, dtype), rng.random((130, groups), np.float32)
    zeros = random_values(rng, dtype, (130, groups))
    for x in (rng.standard_normal(columns, np.float32), rng.standard_normal((columns, 12))):
        for options in ({"scales": scales}, {"scales": scales, "zero_points": pk.asarray(zeros, dtype)}):
            shift = zeros.repeat(columns // groups, 1) if "zero_points" in options else 0
            weights = (values.astype(float) - shift) * scales.repeat(columns // groups, 1)
            product = pk.matmul(a, x, **options)
            assert product.dtype == x.dtype
            assert (np.abs(product - weights @ x) <= 1e-6 * (np.abs(weights) @ np.abs(x))).all()


def test_forms_of_scales():
    a, x = pk.asarray([[1, 2, 3, 4], [0, 0, 0, 15]], pk.uint4), np.ones(4, np.float32)
    assert_same(pk.matmul(a, x, scales=0.5, zero_points=8), np.array([-11, -8.5], np.float32))
    assert_same(pk.matmul(a, x.astype(np.uint8), zero_points=np.array([8, 1], np.uint8)), np.array([-22, 11]))
    assert pk.matmul(a, x, scales=[1, 2]).tolist() == [10, 30]
    assert pk.matmul(a[0], x, scales=[1, 2]) == 17
    for scales in (np.ones((2, 3)), np.ones((3, 1)), np.ones((2, 0)), np.ones((1, 2, 2))):
        with pytest.raises(ValueError, match=r"\(rows, groups\)"):
            pk.matmul(a, x, scales=scales)


def test_infinities_and_nan_are_numpys():
    values = np.tile(np.array([0, 1, -1], np.int8), (64, 43))[:, :128]
    x, scales = np.ones(128, np.float32), np.ones((64, 4), np.float32)
    x[1], scales[0] = np.inf, 0
    with np.errstate(invalid="ignore"):
        assert_same(pk.asarray(values, pk.int4) @ x, values @ x)
        assert_same(pk.matmul(pk.asarray(values, pk.int4), x, scales=scales), values * scales.repeat(32, 1) @ x)


def test_errors_and_out():
    a = pk.ones((2, 3))
    for other in (np.ones(2), 3, np.ones((2, 2))):
        with pytest.raises(ValueError):
            a @ other
    assert np.matmul(a, a.T, out=np.zeros((2, 2))).tolist() == np.dot(a, a.T).tolist() == [[3, 3], [3, 3]]
    with pytest.raises(TypeError):
        np.matmul(a, np.ones(3), out=pk.zeros(2))


def test_every_spelling_of_a_product_widens():
    a = pk.full(9, 7, pk.int4)
    masked = np.ma.array(np.full(9, 7, np.int8))
    products = [
        np.matmul(a, a, casting="same_kind"),
        np.dot(a[None, None], a),
        a @ masked,
        np.dot(a, a, np.zeros((), int)),
    ]
    assert [int(product.sum()) for product in products] == [441] * 4
