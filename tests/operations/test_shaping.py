"""Changing shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packedarray as pk
from tests import strategies
from tests.support import assert_packed


@strategies.seeded
@given(strategies.embedded(), st.sampled_from("CF"), st.data())
def test_reshape_and_ravel(held, order, data):
    a, values = held.array, held.values
    shape = data.draw(st.sampled_from([values.shape[::-1], (values.size,), (1, values.size, 1), (*values.shape, 1)]))
    assert_packed(a.reshape(shape, order=order), values.reshape(shape, order=order), held.dtype)
    for flat in (a.ravel(order), a.flatten(order)):
        assert_packed(flat, values.ravel(order), held.dtype)
    assert_packed(a.copy(order), values, held.dtype)
    assert a.tolist() == values.tolist()
    assert not np.shares_memory(a.flatten(), a)


def test_shape_changes_are_views_where_they_can_be():
    a = pk.zeros((4, 6), pk.uint3)
    for view in (a.reshape(2, -1), a[:, ::2].reshape(-1), a.T, a.transpose(1, 0), a.ravel(), a[1:].mT):
        assert np.shares_memory(view, a)
    assert not np.shares_memory(a.T.reshape(-1), a)
    assert not np.shares_memory(a[:, ::2], a[:, 1::2])
    assert np.may_share_memory(a[:, ::2], a[:, 1::2])
    with pytest.raises(ValueError, match="copy"):
        a.T.reshape(-1, copy=False)
    with pytest.raises(ValueError, match="cannot reshape array of size 24"):
        a.reshape(5, -1)


def test_a_remembered_layout_is_not_given_for_an_equal_setting_of_another_type():
    a = pk.zeros(3, pk.uint4)
    pk.ones(8).sum()  # The twins take over.
    assert np.broadcast_to(a, (2, 3)).shape == (2, 3)
    with pytest.raises(TypeError):
        np.broadcast_to(a, (2.0, 3))


@pytest.mark.parametrize(
    ("name", "args"),
    [("transpose", ()), ("swapaxes", (0, 1)), ("diagonal", ()), ("squeeze", (0,)), ("view", (pk.int4,))],
)
def test_a_method_from_the_class_refuses_an_ordinary_array(name, args):
    pk.ones(8).sum()  # The twins take over.
    with pytest.raises(TypeError, match="must be a PackedArray"):
        getattr(pk.PackedArray, name)(np.ones((1, 2)), *args)
