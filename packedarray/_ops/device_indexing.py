"""Integer arrays and masks as indices of a device array. Their positions are worked out on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from packedarray_kernels.backend import Constant
from packedarray_kernels.core.element import Element
from packedarray_kernels.core.view import Shape, View

from .. import _layout
from .._device import cuda, ordinary_view
from . import transfer
from .blocks import Array
from .scatter import device_vector, is_mask
from .selection import Selection

_INDEX = Element("i", 64)


def flat_indices(selection: Selection) -> tuple[View, View]:
    """A 1-D view that holds every element, and the index in it of each one that is selected."""
    view, shape, (flat, first) = selection.view, selection.shape, selection.flat()
    steps = [stride // flat.strides[0] for stride in view.strides]
    after_picked = len(selection.trailing)
    # Each term of the sum varies along a few of the result's axes, and is followed by this many others.
    terms = [(_of_indices(view, *term, steps), after_picked) for term in selection.terms]
    others = [*enumerate(selection.leading), *enumerate(selection.trailing, len(shape) - after_picked)]
    for place, axis in others:
        terms.append((device_vector(np.arange(view.shape[axis]) * steps[axis]), len(shape) - place - 1))
    total: View | Constant = Constant(first, _INDEX)
    indices = _new(shape)
    for term, following in terms:
        spread = _layout.broadcast(_layout.basic_index(term, (..., *[None] * following)), shape)
        cuda().apply("add", indices, total, spread)
        total = indices
    return flat, indices


def _of_indices(view: View, axis: int, indices: Array, steps: list[int]) -> View:
    """What indices along one axis, or a mask over several, add to a flat index."""
    if is_mask(indices):
        mask = indices if isinstance(indices, View) else transfer.pack(indices, Element("b", 1))
        weights = tuple(steps[axis : axis + mask.ndim])
        return ordinary_view(cuda().find_true(transfer.to_device(mask, "cuda"), weights))
    given, term = device_vector(indices), _new((indices.size,))
    # A negative index counts from the end:  (index >> 63 & length) + index
    operations: list[tuple[str, Any, Any]] = [
        ("right_shift", given, Constant(63, _INDEX)),
        ("bitwise_and", term, Constant(view.shape[axis], _INDEX)),
        ("add", term, given),
        ("multiply", term, Constant(steps[axis], _INDEX)),
    ]
    for name, *operands in operations:
        cuda().apply(name, term, *operands)
    return term.with_layout(indices.shape, _layout.dense_strides(indices.shape, _INDEX.bits), 0)


def _new(shape: Shape) -> View:
    return ordinary_view(cuda().empty(shape, np.int64))
