"""The entries for scatter and gather, and for one element. Each is compiled once.

An entry reads a call's Python objects, checks them, and runs the loop of `indexed_loops.py` that suits the layout.
If anything is unusual it writes nothing, and gives None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ...core.builder import Value
from ...core.device import View
from ...core.element import INDEX, Element
from ...core.programs import Atomic, Checked, Gather, Operands, Plan, Scatter
from ...core.shapes import MAX_AXES, WORD_BITS, Placement
from ...emit.access import Access
from ...runtime import checked_sums
from ...runtime.threads import HAS_GIL
from ..python_objects.bound import ArrayField, ConstantField, ObjectField
from ..python_objects.late_code import LateCode
from ..python_objects.objects import Object, new_integer, thread_id
from ..python_objects.operand_objects import KeyObject, ViewObject
from ..runtime import team
from ..runtime.jit import function_address
from ..simd.records import IntegerField
from ..simd.vectors import Pointer, VectorBuilder
from . import indexed_loops
from .indexed_loops import DRAFT_BYTES, Kinds, ListJob, Scan, drafted_loop, owned_loop, scatter_loop, tally_loop

_LEAST_PER_THREAD = 8192  # Fewer indices take less time than waking a thread.
_LEAST_SCANNED_PER_THREAD = 1 << 16
_FEW_INDICES = 512  # With fewer the call keeps the GIL, as it ends too soon for another thread to gain.
_INDICES_PER_TALLY = 4  # From this many indices an element, each thread sums in private: a *tally*.
_INDICES_PER_DRAFTED_WORD = 2  # From this many a 64-bit word, each thread edits a copy of its words: a *draft*.
_MOST_PRIVATE_BYTES = 8 << 20
_MOST_OWNERS = 16  # Each reads all the indices, so more would gain little.
_LEAST_OWNED_WORDS = 512

# A loop's number is its placement's index, plus _FLAT for one axis, plus _IN_PRIVATE for a tally or a draft, plus _BIG
# if the highest bit is first.
_PLACEMENTS: tuple[Placement, ...] = get_args(Placement)
_FLAT, _IN_PRIVATE, _BIG, _VARIANT_COUNT = 4, 8, 16, 32


def _access(element: Element, number: int) -> Access:
    return Access(element, _PLACEMENTS[number % _FLAT], bool(number & _BIG))


class _Entry(team.Sharing):
    """``variant(number)`` compiles a loop, whose address ``known`` keeps. Values must be ``low`` to ``high``."""

    variant = ObjectField()
    known = ArrayField()
    bits = IntegerField()
    low = IntegerField()
    high = IntegerField()
    declined = ObjectField()

    @classmethod
    def bind(cls, entry: Callable[..., Value], variant: Callable[[int], int], element: Element, **own: object) -> Plan:
        known = np.zeros(_VARIANT_COUNT, np.int64)
        return cls.function(entry, (), variant=variant, known=known, bits=element.bits, declined=None, **own)

    def decline_if(self, condition: Value) -> None:
        with self.b.when(condition):
            self.declined.return_it()

    def kernel(self, number: Value) -> Value:
        return LateCode(self.known, self.variant).address(number)

    def checked_number(self, given: Object) -> Value:
        value, overflowed = given.bounded_integer()
        self.decline_if(overflowed | (value < self.low) | (value > self.high))
        return value

    def placement(self, offset: Value, strides: Value) -> Value:
        """The number of `shapes.placement`, from the OR of the strides of all axes that are longer than 1."""
        strides |= WORD_BITS
        bits = self.bits
        period = strides & 0 - strides
        whole = (bits.eq(8) | bits.eq(16) | bits.eq(32)) & (offset & bits - 1).eq(0)
        number = {name: bits.like(k) for k, name in enumerate(_PLACEMENTS)}
        inside = whole.select(number["whole"], number["contained"])
        return ((offset & period - 1) + bits > period).select(number["straddling"], inside)


class _SingleEntry(_Entry):
    straddles = IntegerField()
    bool_type = ConstantField(bool)
    numpy_bool_type = ConstantField(np.bool_)


def _single_entry(b: VectorBuilder, bound: Pointer, operands: Pointer) -> Value:
    entry, given = _SingleEntry.of(bound), Object(operands)
    view = ViewObject(given[0])
    key = KeyObject(given.items + 8, entry.tuple_type)
    offset = view.offset
    numbers = b.scratch(2 * 8)
    entry.decline_if(key.count.ne(view.ndim) | ~view.writeable)
    position, all_strides = b.variable(offset), b.variable(0)
    with b.loop(0, key.count) as axis:
        length, stride = view.length(axis), view.stride(axis)
        entry.decline_if(~entry.is_integer(key[axis]))
        index, overflowed = key[axis].bounded_integer()
        index += index.ashr(63) & length
        entry.decline_if(overflowed | ~index.less(length, signed=False))
        position.value += index * stride
        all_strides.value |= (length > 1).select(stride, 0)
    numbers[1] = 0
    with b.loop(2, given.length) as k:
        is_bool = given[k].has_type(entry.bool_type) | given[k].has_type(entry.numpy_bool_type)
        with b.either(is_bool) as (truth, number):
            with truth:
                numbers[k - 2] = given[k].truth()
                entry.decline_if(numbers[k - 2] > entry.high)
            with number:
                entry.decline_if(~entry.is_integer(given[k]))
                numbers[k - 2] = entry.checked_number(given[k])
    variant = entry.placement(offset, all_strides.value)
    entry.decline_if(variant.eq(_PLACEMENTS.index("straddling")) & entry.straddles.eq(0))
    data, is_big = view.storage
    kernel = entry.kernel(variant + is_big.resize(64) * _BIG)
    return new_integer(b.call_address(kernel, data, position.value, numbers[0], numbers[1])).kept()


def _compile_single(program: Atomic, any_value: bool) -> Plan:
    element = program.element
    limits = INDEX if any_value else element

    def variant(number: int) -> int:
        return function_address(indexed_loops.single_loop, program, _access(element, number))

    own = {"straddles": int(program.name == "store"), "low": limits.min, "high": limits.max}
    return _SingleEntry.bind(_single_entry, variant, element, **own)


class _ListEntry(_Entry):
    """A scan is the address of the loop that checks a list's range, or 0 if it needs none.

    With ``by_sign``, the values' scan only finds their signs. ``trusted`` operands have been checked by the caller.
    """

    index_scan = IntegerField()
    value_scan = IntegerField()
    by_sign = IntegerField()
    trusted = IntegerField()
    gathers = IntegerField()
    in_parallel = IntegerField()
    by_owners = IntegerField()
    reversible = IntegerField()
    takes_turns = IntegerField()
    holder = ArrayField()
    tally_bytes = IntegerField()
    locks = ArrayField()
    dtype = ObjectField()
    byte_dtype = ObjectField()
    item_bytes = IntegerField()

    def run(self, kernel: Value, count: Value, size: Value, helpers: Value, length: Value, job: Pointer) -> None:
        """Run a loop over ``range(size)`` in pieces of a ``length``, for lists of ``count`` items."""
        with self.b.either(count < _FEW_INDICES) as (few, many):
            with few:
                self.b.call_address(kernel, 0, size, job)
            with many:
                team.share(self.board, helpers, length, size, kernel, job)

    def require_turn(self, count: Value) -> None:
        with self.b.when(self.takes_turns.ne(0)):
            is_undisturbed = self.holder[0].eq(0) & (count < _FEW_INDICES) & int(HAS_GIL)
            with self.b.when(~is_undisturbed):
                self.decline_if(self.holder[0].ne(thread_id(self.b)))

    def scan(self, kernel: Value, listed: _Run, low: Value, high: Value) -> tuple[Value, Value]:
        """Whether any of a list is below a range, and whether any is above."""
        scan = Scan.on_stack(self.b)
        scan.first, scan.stride = listed.first, listed.stride
        scan.low, scan.high = low, high
        scan.below = scan.above = 0
        with self.b.when(kernel.ne(0)):
            count = listed.stride.ne(0).select(listed.count, 1)  # A broadcast list has one value, however long it is.
            helpers = self.recruit(most_pieces := count // _LEAST_SCANNED_PER_THREAD)
            length = team.piece_length(count, most_pieces, helpers, low.like(1))
            self.run(kernel, count, count, helpers, length, scan.at)
        return scan.below.ne(0), scan.above.ne(0)


class _Run:
    """A NumPy array as ``count`` items ``stride`` bytes apart. The entry declines one that is not so in C order."""

    def __init__(self, entry: _ListEntry, array: Object) -> None:
        b = entry.b
        count, inner = b.variable(1), b.variable(0)
        with b.loop(0, array.ndim) as k:
            length, stride = array.shape[array.ndim - 1 - k], array.byte_strides[array.ndim - 1 - k]
            inner.value = (count.value.eq(1) & (length > 1)).select(stride, inner.value)
            entry.decline_if((length > 1) & stride.ne(inner.value * count.value))
            count.value *= length
        self.first = array.data.address
        self.stride, self.count = inner.value, count.value
        reach = self.stride * (self.count - 1)
        self.span = self.first + reach.minimum(0), self.first + reach.maximum(0) + INDEX.bits // 8


def _meet(first: tuple[Value, Value], second: tuple[Value, Value]) -> Value:
    return (first[0] < second[1]) & (second[0] < first[1])


def _describe(entry: _ListEntry, view: ViewObject, job: ListJob) -> tuple[Value, tuple[Value, Value]]:
    """Put a view in a job, with its axes merged. Gives its loop's number, and the bytes that it spans."""
    b = entry.b
    data, is_big = view.storage
    job.words, job.offset = data.address, view.offset
    axes = b.scratch(2 * 8 * MAX_AXES)
    last, size, all_strides = b.variable(0), b.variable(1), b.variable(0)
    low, high = b.variable(job.offset), b.variable(job.offset + entry.bits)
    axes[0], axes[1] = 1, 0
    with b.loop(0, view.ndim) as k:
        length, stride = view.length(view.ndim - 1 - k), view.stride(view.ndim - 1 - k)
        size.value *= length
        with b.when(length > 1):
            inner = axes + last.value * 16
            with b.either(inner[0].ne(1) & stride.eq(inner[0] * inner[1])) as (merges, apart):
                with merges:
                    inner[0] *= length
                with apart:
                    last.value += inner[0].ne(1).resize(64)
                    axes[last.value * 2], axes[last.value * 2 + 1] = length, stride
            all_strides.value |= stride
            low.value += (stride * (length - 1)).minimum(0)
            high.value += (stride * (length - 1)).maximum(0)
    job.size = size.value
    job.axis_count, job.axes = last.value + 1, axes.address
    number = entry.placement(job.offset, all_strides.value) + last.value.eq(0).resize(64) * _FLAT
    number += is_big.resize(64) * _BIG
    return number, (job.words + (low.value >> 3), job.words + (high.value + 7 >> 3))


def _read_values(entry: _ListEntry, given: Object, job: ListJob, indices: _Run, span: tuple[Value, Value]) -> Value:
    """Put the array of values, or the one for a gather's results, in a job. Gives whether the values' order matters."""
    array = given[2]
    values = _Run(entry, given[2])
    entry.decline_if(array.ndim.ne(given[1].ndim))
    with entry.b.loop(0, array.ndim) as k:
        entry.decline_if(array.shape[k].ne(given[1].shape[k]))
    unfit_for_results = ~array.writeable | _meet(values.span, indices.span)
    entry.decline_if(entry.trusted.eq(0) & (_meet(values.span, span) | entry.gathers.ne(0) & unfit_for_results))
    job.values, job.value_stride = values.first, values.stride
    by_sign = entry.by_sign.ne(0)
    below, above = entry.scan(entry.value_scan, values, *((~by_sign).select(x, 0) for x in (entry.low, entry.high)))
    entry.decline_if((below | above) & ~by_sign)
    return below & above


class _Division(NamedTuple):
    """How threads divide a call: ``range(size)`` in pieces of a ``length``, with this much private memory in all."""

    size: Value
    length: Value
    private_bytes: Value


def _by_indices(entry: _ListEntry, job: ListJob, may_tally: Value, most_pieces: Value, helpers: Value) -> _Division:
    """Each thread keeps a tally, unless that would save few atomics or leave most threads idle."""
    count, size = job.count, job.size.maximum(1)
    tallies = entry.b.variable(0)
    job.piece_length = team.piece_length(count, most_pieces, helpers, count.like(1))
    with entry.b.when(may_tally & entry.tally_bytes.ne(0) & (count >= _FEW_INDICES)):
        room = size.like(_MOST_PRIVATE_BYTES) // entry.tally_bytes // size
        wanted = (count // _INDICES_PER_TALLY // size).minimum(room).minimum(helpers + 1)
        with entry.b.when(wanted * _INDICES_PER_TALLY > helpers):
            tallies.value = wanted
            job.piece_length = (count - 1) // wanted + 1
    return _Division(count, job.piece_length, tallies.value * size * entry.tally_bytes)


def _by_owners(job: ListJob, span: tuple[Value, Value], needs_atomics: Value, helpers: Value) -> _Division:
    """Each thread owns a range of the 64-bit words, and keeps a draft of it if that saves enough atomics."""
    job.first_word = span[0] & -8
    job.end_word = span[1] + 7 & -8
    words = job.end_word - job.first_word >> 3
    owners = (words // _LEAST_OWNED_WORDS).minimum(helpers + 1).minimum(_MOST_OWNERS).maximum(1)
    job.piece_length = (words + owners - 1) // owners
    drafts = needs_atomics & (job.count >= (words * _INDICES_PER_DRAFTED_WORD).maximum(_FEW_INDICES))
    drafts &= words <= _MOST_PRIVATE_BYTES // DRAFT_BYTES + 1
    return _Division(owners, owners.like(1), drafts.select(owners * (job.piece_length + 1) * DRAFT_BYTES, 0))


def _list_entry(b: VectorBuilder, bound: Pointer, operands: Pointer) -> Value:
    entry, given = _ListEntry.of(bound), Object(operands)
    job = ListJob.on_stack(b)
    view = ViewObject(given[0])
    indices = _Run(entry, given[1])
    count = indices.count
    variant, span = _describe(entry, view, job)
    job.indices, job.index_stride = indices.first, indices.stride
    job.locks = entry.locks.address
    entry.decline_if(count.eq(0) | entry.trusted.eq(0) & job.size.eq(0))
    with b.when(entry.trusted.eq(0) & entry.gathers.eq(0)):
        entry.decline_if(~view.writeable | _meet(span, indices.span))
    entry.require_turn(count)
    below, above = entry.scan(entry.index_scan, indices, 0 - job.size, job.size - 1)
    entry.decline_if(below | above)
    in_order = b.variable(entry.in_parallel.eq(0))
    with b.when(given.length > 2), b.either(given[2].has_type(entry.array_type)) as (array, number):
        with array:
            in_order.value |= _read_values(entry, given, job, indices, span)
        with number:
            job.values, job.value_stride = b.scratch(8).address, 0
            b.pointer(job.values)[0] = entry.checked_number(given[2])
    most_pieces = (~in_order.value).select(count // _LEAST_PER_THREAD, 1)
    helpers = entry.recruit(most_pieces)
    job.count = count
    job.overflowed = 0
    needs_atomics = (variant % _FLAT).ne(_PLACEMENTS.index("whole"))
    size, length, private_bytes, result = (b.variable(0) for _ in range(4))
    with b.either(entry.by_owners.ne(0)) as (owners, indexed):
        with owners:
            size.value, length.value, private_bytes.value = _by_owners(job, span, needs_atomics, helpers)
        with indexed:
            shares = _by_indices(entry, job, ~in_order.value, most_pieces, helpers)
            size.value, length.value, private_bytes.value = shares
    kernel = entry.kernel(variant + private_bytes.value.ne(0).resize(64) * _IN_PRIVATE)
    with b.when(private_bytes.value.ne(0)):
        job.private = entry.new_array(count.like(1), lambda _: private_bytes.value, entry.byte_dtype).data.address
    with b.either(given.length > 2) as (old, new):
        with old:
            result.value = given[2].address
        with new:
            made = entry.new_array(given[1].ndim, lambda k: given[1].shape[given[1].ndim - 1 - k], entry.dtype)
            result.value = made.address
            job.values, job.value_stride = made.data.address, entry.item_bytes
    entry.require_turn(count)  # Again, as other threads run while a loop is compiled.
    # A sum that overflows is taken back here, where no interrupt can come between.
    with b.loop(0, count.like(2)) as turn, b.when(turn.eq(0) | job.overflowed.ne(0) & entry.reversible.ne(0)):
        job.sign = 1 - turn * 2
        entry.run(kernel, count, size.value, helpers, length.value, job.at)
    entry.decline_if(job.overflowed.ne(0))
    return Object.at_address(result.value).kept()


def _compile_lists(checked: Checked, trusted: bool = False) -> Plan:
    program = checked.program
    element, index, listed = checked.elements
    assert element and index
    value = listed or INDEX
    limits = INDEX if checked.any_value else element
    # A gather is divided between threads as a clear_set scatter is: by ranges of the indices.
    writes = program if isinstance(program, Scatter) else Scatter("clear_set")
    by_owners = writes.mode == "cas" and not writes.atomic

    def variant(number: int) -> int:
        kinds = Kinds(_access(element, number), index, value, bool(number & _FLAT))
        if isinstance(program, Gather):
            return function_address(indexed_loops.gather_loop, kinds)
        direct, in_private = (owned_loop, drafted_loop) if by_owners else (scatter_loop, tally_loop)
        return function_address(in_private if number & _IN_PRIVATE else direct, kinds, program)

    in_order = writes.mode == "plain"
    # Amounts of both signs give a result that depends on their order, so one thread takes them in turn.
    by_sign = writes.atomic == "add_saturate" and value.signed and not in_order
    may_not_fit = not checked.any_value and not element.min <= value.min <= value.max <= element.max
    unpacked = np.dtype(f"{element.kind}{element.unpacked.bits // 8}")
    own = {
        "low": limits.min,
        "high": limits.max,
        "index_scan": 0 if checked.any_index else function_address(indexed_loops.scan_loop, index),
        "value_scan": function_address(indexed_loops.scan_loop, value) if listed and (by_sign or may_not_fit) else 0,
        "by_sign": int(by_sign),
        "trusted": int(trusted),
        "gathers": int(isinstance(program, Gather)),
        "in_parallel": int(not in_order),
        "by_owners": int(by_owners),
        "takes_turns": int(writes.check is not None and not trusted),
        "holder": checked_sums.HOLDER,
        "reversible": int(writes.inverse is not None),
        "tally_bytes": indexed_loops.tally_element(writes, element).unpacked.bits // 8 if writes.atomic else 0,
        "locks": indexed_loops.LOCKS,
        "dtype": unpacked,
        "byte_dtype": np.dtype(np.uint8),
        "item_bytes": unpacked.itemsize,
    }
    return _ListEntry.bind(_list_entry, variant, element, **own)


def _as_array(listed: View) -> NDArray[Any]:
    data: NDArray[Any] = listed.data
    strides = (listed.strides[0] // 8,)
    is_all = type(data) is np.ndarray and (data.shape, data.strides) == (listed.shape, strides)
    return data if is_all else as_strided(data, listed.shape, strides)


def compile_indexed(program: Gather | Scatter | Atomic | Checked) -> Plan:
    if isinstance(program, Checked):
        if isinstance(program.program, Atomic):
            return _compile_single(program.program, program.any_value)
        return _compile_lists(program)
    if isinstance(program, Atomic):
        return _compile_single(program, any_value=True)

    @functools.cache
    def entry(*elements: Element | None) -> Plan:
        return _compile_lists(Checked(program, elements, any_index=True, any_value=True), trusted=True)

    def on_lists(operands: Operands) -> Any:
        view, indices, values = operands
        element, listed = (values.element, _as_array(values)) if isinstance(values, View) else (None, values)
        return entry(view.element, indices.element, element)((view, _as_array(indices), listed))

    return on_lists
