"""The entry points that the `cpu` and `cuda` packages both provide.

Callers have checked the arguments. Views given together have the same shape (broadcasting is a stride of
zero), are not empty, and a target overlaps a source only if it is the same elements. A view of an ordinary
array has elements of 8 to 64 bits, and NumPy's bool is ``Element("b", 8)``. Storing to a bool tests for
non-zero and never overflows. Writes leave alone, even under other threads, all bits outside the target.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .core.element import Element, Overflow
from .core.view import Store, View


class Constant(NamedTuple):
    """A source that has the same value at every index."""

    value: int
    element: Element


class Backend(Protocol):
    def convert(self, target: View, source: View | Constant, overflow: Overflow) -> bool:
        """Pack, unpack, copy, fill or change width.

        "raise" writes as "wrap" does, and gives False if some value did not fit. A constant is of the target's type.
        """

    def fits(self, source: View, element: Element) -> bool:
        """Whether ``element`` holds every value of ``source``."""

    def apply(self, name: str, target: View, *sources: View | Constant) -> None:
        """``formulas.FORMULAS[name]``, computed in the sources' common element and wrapped to the target."""

    def fold(self, name: str, axes: int, *sources: View) -> NDArray[np.int64]:
        """Reduce over the last ``axes`` axes, giving a host array.

        ``name`` is "sum", "count_nonzero", "min", "max", "hamming" (two sources of one element type) or
        "bincount" (a new last axis, from the element's least value to its greatest).
        """

    def lookup(self, target: View, table: NDArray[Any], source: View) -> None:
        """``target[i] = table[bits of source[i], unsigned]``. The host table has ``2**bits`` entries."""

    def gather(self, values: View, source: View, indices: View) -> None:
        """``values[k] = source.flat[indices[k]]``, or 0 if that is out of range.

        ``values`` and ``indices`` are 1-D ordinary arrays, and negative indices count from the end.
        """

    def scatter(self, target: View, indices: View, values: View | Constant, store: Store) -> None:
        """``target.flat[indices[k]] = values[k]``, wrapping values and skipping indices out of range."""
