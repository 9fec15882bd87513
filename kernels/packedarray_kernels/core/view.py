"""The records that describe packed memory to every back end.

Bit ``p`` of some storage is bit ``p % 32`` of its little-endian word ``p // 32``. Bits that belong to no
element of a view may hold anything, and may belong to another thread: nothing changes or counts them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .element import Element

WORD_BITS = 32

Shape: TypeAlias = tuple[int, ...]
Store: TypeAlias = Literal["clear_set", "cas", "plain"]

# "whole": each element is an aligned 8-, 16- or 32-bit unit, which a machine can store by itself.
# "contained": each lies inside one word. "straddling": some may lie in two.
Placement: TypeAlias = Literal["whole", "contained", "straddling"]


@dataclass(slots=True, eq=False)
class View:
    """Elements at ``offset + sum(index * strides)`` bits from the first byte of ``data``.

    ``data`` is a NumPy array on the CPU and a device array on CUDA. For a packed array it is the words.
    An ordinary array is a view too, of elements 8 to 64 bits wide. Views are never modified.
    """

    data: Any
    element: Element
    shape: Shape
    strides: Shape
    offset: int = 0
    writeable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def with_layout(self, shape: Shape, strides: Shape, offset: int) -> View:
        return View(self.data, self.element, shape, strides, offset, self.writeable)

    @property
    def placement(self) -> Placement:
        bits = self.element.bits
        # Within their words, elements start only at ``offset`` plus multiples of this period.
        period = math.gcd(WORD_BITS, *(s for n, s in zip(self.shape, self.strides, strict=True) if n > 1))
        if self.offset % period + bits > period:
            return "straddling"
        return "whole" if bits in (8, 16, 32) and self.offset % bits == 0 else "contained"


def merge_axes(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """The fewest axes that visit the same positions in the same order. One element gives no axes."""
    lengths: list[int] = []
    steps: list[int] = []
    for length, stride in zip(shape, strides, strict=True):
        if length == 1:
            continue
        if steps and steps[-1] == length * stride:
            lengths[-1] *= length
            steps[-1] = stride
        else:
            lengths.append(length)
            steps.append(stride)
    return tuple(lengths), tuple(steps)


def may_repeat(view: View) -> bool:
    """False if no two elements of the view share a bit. True if some may."""
    reach = view.element.bits
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def always_fits(source: Element, target: Element) -> bool:
    """Whether storing needs no range check."""
    return target.kind in "bf" or (source.kind != "f" and target.min <= source.min and source.max <= target.max)
