"""An operand's layout as compiled code holds it: read from a view or an array, broadcast, merged and walked.

Positions are addresses in bits. Axes are numbered from the innermost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.builder import Value
from ...core.shapes import MAX_AXES
from ..python_objects.objects import Object
from ..python_objects.operand_objects import ViewObject
from ..simd.codec import OVERREAD
from ..simd.records import IntegerField, Record
from ..simd.vectors import Pointer, round_up

PAGE_BITS = 8 * 4096  # No machine has smaller pages, so reading on to the end of one cannot fault.
_INDEX_LANES = 8


class Axis(Record):
    """Neighbours along it are ``stride`` bits apart, and their indices, if any, ``list_stride`` bytes apart."""

    length = IntegerField()
    stride = IntegerField()
    list_stride = IntegerField()

    def set(self, length: Value | int, stride: Value | int, list_stride: Value | int = 0) -> None:
        self.length, self.stride, self.list_stride = length, stride, list_stride

    @property
    def rank(self) -> Value:
        """As an unsigned number, this sorts axes by the size of their strides, but with a broadcast axis last."""
        return self.stride.absolute() - 1

    def copy(self, other: Axis) -> None:
        self.set(other.length, other.stride, other.list_stride)


class Spot(NamedTuple):
    """An element's position before any index is added, and how many remain on the first two axes, counting its own."""

    bit: Value
    index_address: Value
    left_in_row: Value
    rows_left: Value


class Walk(Record):
    """One operand of a call. For a scalar or a table only ``start`` is used, and holds the value or the address.

    The elements lie from ``low`` to ``high``. ``indices`` is 0, or the address of a list of indices into an axis of
    ``index_limit`` elements, and each element is then further on by its index times ``index_stride``. ``mover``,
    ``tiler``, ``copy_bits`` (for the view's order) and ``append_bits`` (for the usual one) are addresses of functions,
    which `movers` sets, and ``kept`` is that of the marks of `selecting`.

    If the elements are ``private``, only this call's threads write to their words. If the call is
    ``alone``, only one thread does, and ``lone_mover`` takes the place of ``mover``. A ``uniform`` target
    gets one value in every element.

    If the view ``is_big``, its mover is a pattern, or one of `big_order`, which call ``copy_runs``. Then ``reorder`` is
    0 if the loop takes that order as it is. Otherwise `big_order` makes it the address of the function that changes it.
    """

    start = IntegerField()
    bits = IntegerField()
    low = IntegerField()
    high = IntegerField()
    writeable = IntegerField()
    ndim = IntegerField()
    indices = IntegerField()
    index_limit = IntegerField()
    index_stride = IntegerField()
    mover = IntegerField()
    lone_mover = IntegerField()
    tiler = IntegerField()
    copy_bits = IntegerField()
    append_bits = IntegerField()
    kept = IntegerField()
    private = IntegerField()
    alone = IntegerField()
    uniform = IntegerField()
    is_big = IntegerField()
    copy_runs = IntegerField()
    reorder = IntegerField()

    # The given axes are a view's, with those of any indices among them. Merging may add two axes of length 1.
    _GIVEN_AXES, _MERGED_AXES = 2 * MAX_AXES, MAX_AXES + 2
    _FIELD_BYTES = 192  # Room for the fields above. The axes follow.
    BYTES = _FIELD_BYTES + 8 * len(Axis.fields) * (_GIVEN_AXES + _MERGED_AXES)

    def axis(self, k: Value | int) -> Axis:
        """A merged axis. There are at least two."""
        return Axis.in_list(self.at + self._FIELD_BYTES, k)

    def given_axis(self, k: Value | int) -> Axis:
        return self.axis(k + self._MERGED_AXES)

    def describe(self, operand: Object, view_type: Object) -> None:
        """Read a `View` or a NumPy array of elements that are ``bits`` wide."""
        b = self.b
        with b.either(operand.has_type(view_type)) as (is_view, is_array):
            with is_view:
                view = ViewObject(operand)
                data, self.is_big = view.storage
                self.start = data.address * 8 + view.offset
                self.ndim = view.ndim
                self.writeable = view.writeable
                with b.loop(0, view.ndim) as k:
                    self.given_axis(view.ndim - 1 - k).set(view.length(k), view.stride(k))
            with is_array:
                self.start = operand.data.address * 8
                self.is_big = 0
                self.ndim = operand.ndim
                self.writeable = operand.writeable
                with b.loop(0, operand.ndim) as k:
                    self.given_axis(operand.ndim - 1 - k).set(operand.shape[k], operand.byte_strides[k] * 8)
        self.reorder = self.is_big
        self.low = self.start
        self.high = self.start + self.bits
        self.indices = 0
        with b.loop(0, self.ndim) as k:
            reach = (self.given_axis(k).length - 1) * self.given_axis(k).stride
            self.low, self.high = self.low + reach.minimum(0), self.high + reach.maximum(0)

    def index_by(self, indices: Walk, axis: Value) -> Value:
        """Put the axes of int64 indices in place of one. Gives whether the indices are dense and in range."""
        b = self.b
        count = self.b.variable(1)
        dense = self.b.variable(self.b.constant(1, 1))
        self.indices = indices.start >> 3
        self.index_limit, self.index_stride = self.given_axis(axis).length, self.given_axis(axis).stride
        outer = self.ndim - axis - 1
        with b.loop(0, outer) as k:
            self.axis(k).copy(self.given_axis(axis + 1 + k))
        with b.loop(0, outer) as k:
            self.given_axis(axis + indices.ndim + k).copy(self.axis(k))
        with b.loop(0, indices.ndim) as k:
            own = indices.given_axis(k)
            self.given_axis(axis + k).set(own.length, 0, count.value * 8)
            dense.value &= own.length.eq(1) | own.stride.eq(count.value * 64)
            count.value *= own.length
        self.ndim = self.ndim + indices.ndim - 1
        signs = b.variable(0)
        limit = self.index_limit
        values = b.pointer(self.indices)
        checked = dense.value.select(count.value, 0)
        in_vectors = checked & -_INDEX_LANES
        for lanes, first, stop in [(_INDEX_LANES, limit.like(0), in_vectors), (1, in_vectors, checked)]:
            found = b.variable(b.constant(0, 64, lanes))
            limits = b.splat(limit, lanes)
            with b.loop(first, stop, lanes) as k:
                # For an index in range, neither distance from the ends is negative.
                index = (values + k * 8).load(64, lanes)
                found.value |= (limits - 1 - index) | (index + limits)
            signs.value |= b.reduce("or", found.value) if lanes > 1 else found.value
        return count.value.eq(0) | dense.value & (signs.value >= 0)

    def fastest_axis(self) -> Value:
        """The given axis with the shortest stride, of those along which the elements differ. With none it is -1."""
        found, least = self.b.variable(-1), self.b.variable(-1)
        with self.b.loop(0, self.ndim) as k:
            axis = self.given_axis(k)
            rank = axis.rank
            with self.b.when(axis.length.ne(1) & rank.less(least.value, signed=False)):
                found.value, least.value = k, rank
        return found.value

    def merge(self, order: Pointer, joint: Walk, boundary: Value) -> None:
        """Follow the axes of ``joint`` in ``order``, backwards where its stride is negative, in the fewest axes.

        The first ``boundary`` are not merged with the others.
        """
        b = self.b
        count = self.b.variable(1)
        self.axis(0).set(1, self.bits)
        sealed = b.variable(b.constant(0, 1))
        with b.loop(0, joint.ndim) as place:
            k = order[place]
            last = self.axis(count.value - 1)
            length = joint.given_axis(k).length
            own = self.given_axis(k)
            moves = (k < self.ndim) & own.length.ne(1)
            stride, list_stride = (moves.select(each, 0) for each in (own.stride, own.list_stride))
            backwards = joint.given_axis(k).stride < 0
            self.start = self.start + backwards.select((length - 1) * stride, 0)
            stride = backwards.select(0 - stride, stride)
            sealed.value |= place.eq(boundary)
            follows = stride.eq(last.length * last.stride) & list_stride.eq(last.length * last.list_stride)
            with b.when(length.ne(1)), b.either(~sealed.value & follows) as (longer, separate):
                with longer:
                    last.length = last.length * length
                with separate:
                    count.value += (sealed.value | last.length.ne(1)).resize(64)
                    self.axis(count.value - 1).set(length, stride, list_stride)
                    sealed.value = b.constant(0, 1)
        self.axis(count.value).set(1, 0)
        self.ndim = count.value

    @property
    def has_dense_rows(self) -> Value:
        """Whether a row is a stream as the loop takes it: with no gaps, and in its bit order."""
        return self.axis(0).stride.eq(self.bits) & self.axis(0).list_stride.eq(0) & self.reorder.eq(0)

    @property
    def readable_end(self) -> Value:
        return round_up(self.high, PAGE_BITS)

    def on_a_byte(self, bit: Value, count: Value, group_bits: int, spare: Pointer) -> Pointer:
        """Some bits where `codec.decode` can take them by such groups: in place, or else copied to a spare buffer."""
        address = self.b.variable(bit >> 3)
        with self.b.when((bit & 7).ne(0) | (bit + count + (group_bits + 8 * OVERREAD) > self.readable_end)):
            address.value = spare.address
            self.b.call_address(self.copy_bits, spare.address * 8, bit, count)
        return self.b.pointer(address.value)

    def may_repeat(self) -> Value:
        """As `views.may_repeat`, for merged axes that are in storage order."""
        reach = self.b.variable(self.bits)
        found = self.b.variable(self.indices.ne(0))
        with self.b.loop(0, self.ndim) as k:
            found.value |= self.axis(k).stride < reach.value
            reach.value += (self.axis(k).length - 1) * self.axis(k).stride
        return found.value

    def parallel_to(self, other: Walk) -> Value:
        """Whether every element is the same distance from the other's."""
        same = self.b.variable(self.bits.eq(other.bits) & self.ndim.eq(other.ndim) & self.is_big.eq(other.is_big))
        with self.b.loop(0, self.ndim.minimum(other.ndim)) as k:
            own, theirs = self.axis(k), other.axis(k)
            same.value &= own.length.eq(theirs.length) & own.stride.eq(theirs.stride)
        return same.value

    def locate(self, index: Value) -> Spot:
        """The element at a flat index."""
        b = self.b
        places = self.b.scratch(8 * self._MERGED_AXES)
        rest = b.variable(index)
        k = b.variable(0)
        bit = b.variable(self.start)
        index_address = b.variable(self.indices)
        places[0] = places[1] = 0
        with b.repeat_while(lambda: rest.value.ne(0)):
            axis = self.axis(k.value)
            outer = b.variable(0)
            with b.when(rest.value >= axis.length):
                outer.value = rest.value // axis.length
            places[k.value] = along = rest.value - outer.value * axis.length
            bit.value += along * axis.stride
            index_address.value += along * axis.list_stride
            rest.value = outer.value
            k.value = k.value + 1
        return Spot(bit.value, index_address.value, self.axis(0).length - places[0], self.axis(1).length - places[1])

    def index_reader(self, stride: int | None = None) -> Callable[[Value], Value]:
        """A function from the address of an index to that index times ``stride``, by default the indexed axis's."""
        b = self.b
        limit = self.index_limit
        distance = stride or self.index_stride

        def moved_by(index_address: Value) -> Value:
            index = b.variable(b.pointer(index_address)[0])
            # A negative index counts from the end. The limit holds even if another thread has changed the index.
            with b.ir.if_then((~index.value.less(limit, signed=False)).handle, likely=False):
                index.value = (index.value + limit).minimum(limit - 1, signed=False)
            return index.value * distance

        return moved_by

    @contextmanager
    def rows(self, start: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the parts of rows in a range of flat indices: the first bit, its index's address and the length.

        If one index serves the whole row, it has been added to the bit already.
        """
        b = self.b
        done = self.b.variable(0)
        first, second = self.axis(0), self.axis(1)
        row_length, stride, list_stride = first.length, second.stride, second.list_stride
        by_rows = self.indices.ne(0) & first.list_stride.eq(0)
        with b.repeat_while(lambda: done.value < count):
            here = self.locate(start + done.value)
            k = b.variable(0)
            # After a part of a row, the next starts somewhere else.
            row_count = here.left_in_row.eq(row_length).select(here.rows_left, 1)
            with b.repeat_while(lambda: (k.value < row_count) & (done.value < count)):
                bit = b.variable(here.bit + k.value * stride)
                index_address = here.index_address + k.value * list_stride
                with b.when(by_rows):
                    bit.value += self.index_reader()(index_address)
                length = here.left_in_row.minimum(count - done.value)
                yield bit.value, index_address, length
                k.value, done.value = k.value + 1, done.value + length
