"""Plan on the host how threads will walk over the operands of a kernel.

A *group* is a fixed number of neighbouring elements of a row. Where rows are dense, a thread takes a group at
a time with wide accesses. The ends of those rows, and all other layouts, are taken element by element.

A layout holds no addresses, so the launches planned for it serve every array that is laid out alike.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..backend import Constant
from ..core.element import Element
from ..core.view import WORD_BITS, Placement, Shape, View
from .memory import address

VECTOR_BITS = 128
# For fewer elements than this, one launch of the general kernel is quicker than three launches.
_FEWEST_FOR_GROUPS = 1024


class Operand(NamedTuple):
    """What a kernel knows about an operand when it is compiled."""

    element: Element
    placement: Placement
    constant: bool
    # For a group: whether it is one element, repeated.
    uniform: bool
    # For any other group: the words in each aligned access, or 0 if it can start in the middle of a word.
    vector_words: int = 0


class Walk(NamedTuple):
    """What a kernel knows about a layout when it is compiled."""

    ndim: int
    group: int
    operands: tuple[Operand, ...]


class Axis(NamedTuple):
    length: int
    # One for each operand, in bits.
    strides: Shape


class Layout(NamedTuple):
    """Operands of one shape. Each step of the last axis covers ``group`` elements.

    An operand starts at its offset from an *origin*: the address, in bits, of a 16-byte boundary.
    A constant has its value for an origin, as a signed 64-bit number.
    """

    elements: tuple[Element, ...]
    constants: tuple[bool, ...]
    offsets: Shape
    axes: tuple[Axis, ...]
    group: int = 1

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def walk(self) -> Walk:
        return Walk(len(self.axes), self.group, tuple(map(self._operand, range(len(self.elements)))))

    @property
    def arguments(self) -> list[int]:
        """What `operands.Cursor` reads."""
        return [*self.offsets, *(number for axis in self.axes for number in (axis.length, *axis.strides))]

    def simplified(self, kept: int = 0) -> Layout:
        """Reverse, sort and merge the axes after the first ``kept``, to follow the first operand."""
        offsets, axes = self.offsets, []
        for axis in sorted(self.axes[kept:], key=lambda axis: -(abs(axis.strides[0]) or math.inf)):
            if axis.strides[0] < 0:
                offsets = _moved(offsets, axis, axis.length - 1)
                axis = Axis(axis.length, _scaled(axis, -1))
            axes.append(axis)
        return self._replace(offsets=offsets, axes=self.axes[:kept] + self._merged(tuple(axes)))

    def merged(self, count: int) -> Layout:
        """Merge the first ``count`` axes where that keeps their order."""
        return self._replace(axes=self._merged(self.axes[:count]) + self.axes[count:])

    def split(self, group: int, *, writes: bool) -> list[Layout]:
        """The groups in the middle of each row, and the elements before and after them.

        If the kernel ``writes`` the first operand, its groups are whole words.
        """
        steps = zip(self.axes[-1].strides, self.elements, strict=True)
        dense = all(step in (0, element.bits) for step, element in steps)
        if not dense or group == 1 or math.prod(self.shape) < _FEWEST_FOR_GROUPS:
            return [self]
        head = self._elements_before_boundary(group)
        if head is None and writes:
            return [self]
        head = head or 0
        count, tail = divmod(self.shape[-1] - head, group)
        if self._columns(head, count, group)._overruns(tail):
            count, tail = count - 1, tail + group
        if count <= 0:
            return [self]
        parts = (self._columns(head, count, group), self._columns(0, head), self._columns(head + count * group, tail))
        return [part for part in parts if part.shape[-1]]

    def _elements_before_boundary(self, group: int) -> int | None:
        """How many to skip so that the first operand allows its widest access. None if not even a word's."""
        bits, offset = self.elements[0].bits, self.offsets[0]
        *outer, inner = (axis.strides[0] for axis in self.axes)
        boundary = math.gcd(VECTOR_BITS, group * bits, *outer)
        unit = math.gcd(bits, boundary)
        if boundary < WORD_BITS or offset % unit or not inner:
            return None
        return -(offset // unit) * phase_factor(bits, boundary) % period(bits, boundary)

    def _overruns(self, tail: int) -> bool:
        """Whether the last group could read past another library's array, which may end within a word."""
        unaligned = [o.element.bits for o in self.walk.operands if not o.uniform and not o.vector_words]
        return any(bits in (8, 16) and tail * bits < WORD_BITS - 8 for bits in unaligned)

    def _columns(self, start: int, count: int, group: int = 1) -> Layout:
        *outer, inner = self.axes
        axes = (*outer, Axis(count, _scaled(inner, group)))
        return self._replace(offsets=_moved(self.offsets, inner, start), axes=axes, group=group)

    def _operand(self, k: int) -> Operand:
        element, offset, strides = (self.elements[k], self.offsets[k], tuple(axis.strides[k] for axis in self.axes))
        if self.group > 1 and strides[-1]:
            return Operand(element, "straddling", False, False, math.gcd(VECTOR_BITS, offset, *strides) // WORD_BITS)
        placement = "whole" if element.bits == 64 else View(None, element, self.shape, strides, offset).placement
        return Operand(element, placement, self.constants[k], uniform=self.group > 1)

    def _merged(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """The fewest axes that visit the same positions in the same order, but at least one."""
        merged: list[Axis] = []
        for axis in axes:
            if merged and merged[-1].strides == _scaled(axis, axis.length):
                merged[-1] = Axis(merged[-1].length * axis.length, axis.strides)
            elif axis.length > 1:
                merged.append(axis)
        return tuple(merged) or (Axis(1, (0,) * len(self.elements)),)


def describe(first: View, *others: View | Constant) -> tuple[Layout, list[int]]:
    """The layout of some operands, and their origins."""
    rows, origins = [], []
    for source in (first, *others):
        if isinstance(source, Constant):
            origin, offset, strides = (int(source.value) + 2**63) % 2**64 - 2**63, 0, (0,) * first.ndim
        else:
            position = 8 * address(source.data) + source.offset
            origin, offset, strides = position & -VECTOR_BITS, position % VECTOR_BITS, source.strides
        rows.append((source.element, isinstance(source, Constant), offset, *strides))
        origins.append(origin)
    elements, constants, offsets, *by_axis = zip(*rows, strict=True)
    return Layout(elements, constants, offsets, tuple(map(Axis, first.shape, by_axis))), origins


def period(bits: int, boundary: int = WORD_BITS) -> int:
    """The fewest elements that fill a whole number of ``boundary`` bits."""
    return boundary // math.gcd(bits, boundary)


def phase_factor(bits: int, boundary: int = WORD_BITS) -> int:
    """An element at bit ``p`` is ``p // gcd(bits, boundary) * this`` elements after one on a boundary.

    That count is modulo the `period`, and holds if ``p`` is a multiple of the common divisor.
    """
    return pow(bits // math.gcd(bits, boundary), -1, period(bits, boundary))


def round_up_to_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _moved(offsets: Shape, axis: Axis, steps: int) -> Shape:
    return tuple(offset + steps * stride for offset, stride in zip(offsets, axis.strides, strict=True))


def _scaled(axis: Axis, factor: int) -> Shape:
    return tuple(factor * stride for stride in axis.strides)
