"""Parsing an index that has integer arrays or masks into the places that it selects."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packedarray_kernels.core.view import Shape, View

from .. import _layout
from .._device import backend, cuda, on_host, ordinary_view
from .._layout import Region
from . import blocks, transfer
from .blocks import Array, Grid, Scratch
from .scatter import as_indices, check_indices, is_mask

INDEX_BLOCK = 1 << 17


def parse(key: Any) -> tuple[Any, ...]:
    """Each item as an integer, a slice, ``...``, ``None``, or an array of indices or bools."""
    return tuple(map(_parse_item, key if isinstance(key, tuple) else (key,)))


def _parse_item(item: Any) -> Any:
    if item is None or item is ... or type(item) is int or isinstance(item, slice):
        return item
    if hasattr(item, "__index__") and not hasattr(item, "__len__") and not isinstance(item, bool | np.bool_):
        return operator.index(item)
    if isinstance(item, str | bytes | float | complex | np.floating):
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean "
            f"arrays are valid indices, not {item!r}"
        )
    return as_indices(item)


def is_array(item: Any) -> bool:
    return isinstance(item, View | np.ndarray)


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if is_array(item) and is_mask(item) else 1


def _nonzero(mask: Array) -> tuple[Any, ...]:
    if isinstance(mask, View) and not on_host(mask):
        units = np.eye(mask.ndim, dtype=int).tolist()
        return tuple(ordinary_view(cuda().find_true(mask, tuple(unit))) for unit in units)
    return np.nonzero(transfer.unpack(mask) if isinstance(mask, View) else mask)


def count_true(mask: Array) -> int:
    if isinstance(mask, View):
        return int(backend(mask).fold("count_nonzero", mask.ndim, mask)) if mask.size else 0
    return int(np.count_nonzero(mask))


class Term(NamedTuple):
    """Indices along one axis of a view, or a mask over several."""

    axis: int
    indices: Array


class Piece(NamedTuple):
    """A part of a selection: ``row`` moved by each of ``steps`` times ``unit`` bits."""

    region: Region
    steps: NDArray[np.int64]


@dataclass
class Selection:
    """The result's axes are the view's ``leading`` axes, those of the indices, then the view's ``trailing``."""

    view: View
    terms: list[Term]
    leading: list[int]
    picked: Shape
    trailing: list[int]

    @property
    def shape(self) -> Shape:
        lengths = self.view.shape
        return (*(lengths[k] for k in self.leading), *self.picked, *(lengths[k] for k in self.trailing))

    @property
    def row(self) -> View:
        """The trailing axes, at index 0 of all the others."""
        return _layout.permute(self.view, self.trailing)

    def flat(self) -> tuple[View, int]:
        """A 1-D view that holds every element, and the index in it of the view's first."""
        view = self.view
        unit = math.gcd(*(s for n, s in zip(view.shape, view.strides, strict=True) if n > 1)) or 32
        low, high = _layout.bit_span(view)
        length = (high - view.element.bits - low) // unit + 1
        return view.with_layout((length,), (unit,), low), (view.offset - low) // unit

    def flat_pieces(self) -> Iterator[tuple[Region, View, NDArray[np.int64]]]:
        """Each part of the result, with the `flat` view and the indices of its elements there."""
        flat, first = self.flat()
        for region, steps in self.pieces(flat.strides[0], whole_rows=False):
            steps += first
            yield region, flat, steps

    def pieces(self, unit: int, *, whole_rows: bool, most: int = INDEX_BLOCK) -> Iterator[Piece]:
        """The offsets from the view's first element, in C order and in ``unit`` bits, a block at a time.

        With ``whole_rows`` there is one for each row, and otherwise one for each element.
        """
        first, spelled = len(self.leading), [] if whole_rows else self.trailing
        rest = tuple(slice(0, self.view.shape[k]) for k in self.trailing if whole_rows)
        for start, view, terms in self._without_masks():
            picked = np.broadcast_shapes(*(term.indices.shape for term in terms))
            shape = (*(view.shape[k] for k in self.leading), *picked, *(view.shape[k] for k in spelled))
            sliced = [*enumerate(self.leading), *enumerate(spelled, first + len(picked))]
            for region in Grid(shape, min(most, INDEX_BLOCK)):
                steps = np.full([s.stop - s.start for s in region], (view.offset - self.view.offset) // unit, np.int64)
                for place, axis in sliced:
                    along = np.arange(region[place].start, region[place].stop) * (view.strides[axis] // unit)
                    steps += along.reshape(-1, *[1] * (len(shape) - place - 1))
                for axis, indices in terms:
                    part = blocks.part(transfer.broadcast(indices, picked), region[first : first + len(picked)])
                    along = blocks.with_scratch(
                        _scaled, blocks.distinct(part), view.shape[axis], view.strides[axis] // unit
                    )
                    steps += along.reshape(along.shape + (1,) * len(spelled))
                if start:
                    moved = slice(region[first].start + start, region[first].stop + start)
                    region = (*region[:first], moved, *region[first + 1 :])
                yield Piece((*region, *rest), steps)

    def _without_masks(self) -> Iterator[tuple[int, View, list[Term]]]:
        """A lone mask becomes indices a block at a time, as all its indices could dwarf the array."""
        axis, mask = self.terms[0]
        if not is_mask(mask):
            yield 0, self.view, self.terms
            return
        start = 0
        for region in Grid(mask.shape, 2 * INDEX_BLOCK // mask.ndim):
            # Another thread may have set more of the mask since it was counted, and the result has no room.
            indices = [found[: self.picked[0] - start] for found in _nonzero(blocks.part(mask, region))]
            whole = [slice(0, length) for length in self.view.shape]
            whole[axis : axis + mask.ndim] = region
            yield (
                start,
                _layout.crop(self.view, tuple(whole)),
                [Term(k, i) for k, i in enumerate(indices, axis)],
            )
            start += indices[0].size


def _scaled(indices: Array, length: int, step: int, scratch: Scratch) -> NDArray[np.int64]:
    along = blocks.read(indices, scratch).astype(np.int64)
    # The indices were checked, but another thread may have changed them since.
    if along.min() < 0 or along.max() >= length:
        along %= length
    along *= step
    return along


def select(view: View, items: tuple[Any, ...], *, writing: bool = False) -> Selection:
    """Check a parsed key that has at least one array in it."""
    taken = sum(map(_axes_taken, items))
    if taken > view.ndim:
        raise IndexError(f"too many indices for array: array is {view.ndim}-dimensional, but {taken} were indexed")
    basic: list[Any] = []
    terms: list[Term] = []
    places, original_axes, source_axis, axis = [], {}, 0, 0
    for place, item in enumerate(items):
        count = view.ndim - taken if item is ... else _axes_taken(item)
        if type(item) is int:
            places.append(place)
            basic.append(item)
        elif is_array(item):
            indices = as_indices(item)
            if isinstance(indices, View) and on_host(view):
                backend(view, indices)
            if is_mask(indices):
                _check_mask(indices, view.shape[source_axis:], source_axis)
            if count == 0:  # A single bool adds an axis, and picks its element or not.
                indices = np.zeros(count_true(indices), np.intp)
            places.append(place)
            original_axes[axis] = source_axis
            terms.append(Term(axis, transfer.apart_from(view, indices) if writing else indices))
            basic += [slice(None)] * count or [None]
            axis += max(count, 1)
        else:
            basic.append(item)
            axis += 1 if item is None else count
        source_axis += count
    view = _layout.basic_index(view, tuple(basic))
    used = [k for term in terms for k in range(term.axis, term.axis + _axes_taken(term.indices))]
    if len(terms) == 1 and is_mask(terms[0].indices):
        picked: Shape = (count_true(terms[0].indices),)
    else:
        given = [term for term in terms if not is_mask(term.indices)]
        masks = [term for term in terms if is_mask(term.indices)]
        terms = given + [Term(k, i) for term in masks for k, i in enumerate(_nonzero(term.indices), term.axis)]
        picked = _broadcast_terms(terms)
        for term in given:
            if 0 not in picked or term.indices.ndim == 0:
                check_indices(term.indices, view.shape[term.axis], original_axes[term.axis])
    # As in NumPy, the indices' axes go first unless all the indices, integers included, stand together.
    leading = list(range(used[0])) if places[-1] - places[0] == len(places) - 1 else []
    return Selection(view, terms, leading, picked, [k for k in range(len(leading), view.ndim) if k not in used])


def _check_mask(mask: Array, lengths: Shape, first_axis: int) -> None:
    for axis, (length, have) in enumerate(zip(lengths, mask.shape, strict=False), first_axis):
        if length != have and have:
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; "
                f"size of axis is {length} but size of corresponding boolean axis is {have}"
            )


def _broadcast_terms(terms: list[Term]) -> Shape:
    shapes = [term.indices.shape for term in terms]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {listed}"
        ) from None
