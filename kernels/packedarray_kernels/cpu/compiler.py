"""Which programs the CPU has, and the entry, loop and settings of each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..core import expression
from ..core.device import Device, View
from ..core.element import BOOL, INDEX, Element
from ..core.expression import Expression
from ..core.operations import POSITIONS, REDUCTIONS
from ..core.programs import (
    MOST_OPERANDS,
    Atomic,
    Checked,
    Find,
    Gather,
    Operands,
    Plan,
    Product,
    Program,
    RandomBits,
    Reduce,
    Refused,
    Scatter,
    Store,
)
from ..core.shapes import MAX_BITS, WORD_BITS
from ..core.views import along
from ..emit.evaluation import fits_machine
from ..runtime import threads
from ..runtime.importing import LateModule
from .elementwise import neighbours, random_bits, row_layouts, store_entry, store_loops, store_work
from .elementwise.row_loops import RowLayout, row_loop
from .indexing import indexed_entries
from .reductions import reduce_loops
from .reductions.column_loops import column_loop
from .reductions.reduce_entry import SCRATCH_RESULTS, bind_reduce
from .runtime.jit import Emitter, function_address
from .strided.call_operands import ARRAY, INDICES, INTEGER, TABLE, Rule, chunk_length, rule_for

if TYPE_CHECKING:
    from .linalg import kernel_choice
else:
    kernel_choice = LateModule(".linalg.kernel_choice", __package__)

# A target this large would push everything else out of the caches, so its stores go round them.
STREAMING_BYTES = 16 << 20
# From this size, values are counted down columns faster in transposed blocks than one column at a time.
LEAST_FOR_BLOCKS = 4096
_LEAST_TO_FIND_IN_PARALLEL = 1 << 22
_COUNTER_EFFORT = 4  # Counting values takes about this many times as long as reading them.

_INT64 = np.dtype(np.int64)
_TARGETS = {"given": store_work.GIVEN, "packed": store_work.PACKED, "ordinary": store_work.ORDINARY}


def _can_emit(value: Expression, where: Expression | None = None) -> bool:
    has_halves = any(node.element is Element("f", 16) for node in expression.nodes(value, *filter(None, [where])))
    return fits_machine(value) and len(expression.operands(value)) <= MOST_OPERANDS and not has_halves


def _can_reduce(name: str, value: Expression) -> bool:
    if not _can_emit(value) or any(node.can_fault for node in expression.nodes(value)):
        return False
    if name in POSITIONS and value.element.bits > WORD_BITS:
        return False
    return value.element.kind != "f" and value.element.max <= INDEX.max


def _is_plain_lookup(value: Expression) -> bool:
    """Whether it looks an array up in a table that has an entry for every pattern of its bits."""
    codes = value.arguments[0] if value.name == "lookup" else None
    return codes is not None and codes.name == "array" and codes.high == codes.element.mask


def compile_program(program: Program, refused: Refused, device: Device) -> Plan | None:
    match program:
        case Store(value, where=where) if not _can_emit(value, where):
            return None
        case Store(value, by_layout=True) if not _is_plain_lookup(value):
            staged = functools.partial(_compile_store, program, refused, device)
            return row_layouts.by_layout(program, staged, functools.partial(_bind_rows, program), refused, device)
        case Store():
            return _compile_store(program, refused, device)
        case Reduce(name, value) if _can_reduce(name, value):
            return _compile_reduce(program, refused)
        case Find():
            return _compile_find(program, refused)
        case Gather() | Scatter() | Atomic() | Checked():
            return indexed_entries.compile_indexed(program)
        case RandomBits():
            return random_bits.compile_random_bits()
        case Product() if kernel_choice.supports(program):
            return kernel_choice.compile_product(program)
    return None


def _variants(emit: Emitter, *specialisation: Hashable) -> Callable[[int], int]:
    """Gives the address of each variant of a loop, which is compiled when a call first needs it."""
    return functools.cache(functools.partial(function_address, emit, *specialisation))


def _by_order(emitters: Sequence[Any], value: Expression, *more: Hashable) -> Callable[[int], int]:
    """Gives the address of a reducing loop, from the bits of `Call.keep_big`."""
    return functools.cache(lambda slots: function_address(*emitters, expression.with_big_arrays(value, slots), *more))


def _bind_store(
    loop: Callable[[int], int], rules: Sequence[Rule], source_count: int, target: int, refused: Refused, **own: Any
) -> Plan:
    defaults: dict[str, Any] = {
        "loop": loop(store_work.CACHED),
        "variant": loop,
        "target": target,
        "source_count": source_count,
        "part_table": store_entry.PARTS,
        "compile_part": store_entry.part_address,
        "axis": -1,
        "scale": 1,
        "streaming_bits": 8 * STREAMING_BYTES,
    }
    return store_work.StoreSettings.bind(store_entry.store_entry, rules, refused, **defaults | own)


def _rules(*roots: Expression) -> list[Rule]:
    """One for each slot. An operand that no node reads gets the rule of a table, which checks nothing."""
    found = {node.slot: rule_for(node) for node in expression.operands(*roots)}
    return [found.get(slot, Rule(TABLE)) for slot in range(max(found, default=-1) + 1)]


def _compile_store(program: Store, refused: Refused, device: Device) -> Plan:
    value = program.value
    element = program.value.element
    rules = _rules(value, *filter(None, [program.where]))
    source_count = len(rules)
    rules.append(Rule(ARRAY, element.bits))
    own: dict[str, Any] = {"can_fault": int(any(node.can_fault for node in expression.nodes(value)))}
    rewrites_truth = element.boolean and element.bits > 1  # Any bits that are not zero become 1.
    own["only_copies"] = int(value.name == "array" and program.where is None and not rewrites_truth)
    own["private"] = int(program.private or program.target != "given")
    own["uniform"] = int(all(rule.kind != ARRAY for rule in rules[:source_count]) and program.where is None)
    if program.axis is not None:
        own["axis"] = program.axis
        rules.append(Rule(INDICES, INDEX.bits))
    if program.where:
        ones = expression.apply("where", program.where, expression.constant(element.mask), expression.constant(0))
        own["mask_loop"] = function_address(
            store_loops.store_loop, expression.convert(ones, Element("u", element.bits)), store_work.CACHED
        )
    if program.target == "packed":
        own["form"] = device.form(element)
    elif program.target == "ordinary":
        own["dtype"] = np.dtype(f"{element.kind}{element.bits // 8}")

    def bind(loop: Callable[[int], int], **more: int) -> Plan:
        return _bind_store(loop, rules, source_count, _TARGETS[program.target], refused, **own, **more)

    if _is_plain_lookup(value):
        return _compile_lookup(value, bind)
    on_bits = expression.on_single_bits(value)  # With that, one compilation serves every width.
    scale = element.bits if on_bits else 1
    all_slots = sum(1 << slot for slot, rule in enumerate(rules) if rule.kind == ARRAY)

    @functools.cache
    def loop(number: int) -> int:
        if number < 0:
            code, variant = divmod(number, store_work.VARIANT_COUNT)
            return function_address(store_loops.store_loop, value, variant, neighbours.distances(-code))
        big_slots, variant = divmod(number, store_work.VARIANT_COUNT)
        if not big_slots or (on_bits and big_slots == all_slots):  # Single bits need only be in one order throughout.
            return function_address(store_loops.store_loop, on_bits or value, variant)
        ordered = expression.with_big_arrays(value, big_slots)
        return function_address(store_loops.big_store_loop, ordered, variant, bool(big_slots >> source_count), scale)

    is_plain = program.where is None and program.axis is None
    second_slot = neighbours.second_slot(value) if is_plain and not on_bits else 0
    return bind(loop, scale=scale, takes_big=int(is_plain), second_slot=second_slot)


def _bind_rows(program: Store, layout: RowLayout, refused: Refused) -> Plan:
    value = program.value
    is_new = program.target != "given"
    read_bits = sum(node.element.bits for node in expression.operands(value) if node.name == "array")
    own = {
        "can_fault": int(not is_new and any(node.can_fault for node in expression.nodes(value))),
        "private": int(is_new or program.private),
        "effort": 1 + read_bits // value.element.bits,
        "streaming_bits": MAX_BITS,
    }
    sources = [*(Rule(TABLE) if rule.kind == ARRAY else rule for rule in _rules(value)), Rule(TABLE)]
    rules = [*sources, Rule(ARRAY, value.element.bits)]
    return _bind_store(_variants(row_loop, value, layout), rules, len(sources), store_work.GIVEN, refused, **own)


def _compile_lookup(value: Expression, bind: Callable[..., Plan]) -> Plan:
    bits = value.arguments[0].element.bits
    per_entry = 8 // bits if 8 % bits == 0 else 1
    plan = bind(lambda variant: function_address(store_loops.lookup_loop, value, per_entry), streaming_bits=MAX_BITS)
    # The table is expanded to hold the entries for all the codes in a byte, so that one lookup serves them all.
    codes = np.arange(1 << bits * per_entry)[:, None] >> np.arange(0, bits * per_entry, bits) & (1 << bits) - 1

    def run(operands: Operands) -> Any:
        table = operands[value.slot]
        expanded = (table.data if isinstance(table, View) else table).take(codes)
        return plan((*operands[: value.slot], expanded, *operands[value.slot + 1 :]))

    return run


def _compile_reduce(program: Reduce, refused: Refused) -> Plan:
    name, value, dtype = program.name, program.value, program.dtype
    element = value.element
    rules = _rules(value)
    own: dict[str, Any] = {"most_results": SCRATCH_RESULTS if dtype.itemsize < 8 or dtype.kind == "f" else MAX_BITS}
    counts_in_bytes = name == "add" and element.boolean and not reduce_loops.word_bits(value)
    loop: tuple[Any, ...]
    if name == "bincount":
        loop = reduce_loops.histogram, value
        counts_in_bytes = not reduce_loops.has_bit_planes(value)
        own |= {"bins": element.max - element.min + 1, "effort": _COUNTER_EFFORT if counts_in_bytes else 1}
        own["most_across"] = LEAST_FOR_BLOCKS
    elif name in POSITIONS:
        loop = reduce_loops.first_position, value, POSITIONS[name]
        own["position_bits"] = reduce_loops.position_bits(element)
        own |= {"combine": np.maximum, "settled": element.max - element.min}
    else:
        loop = (reduce_loops.total, value) if name == "add" else (reduce_loops.combine, value, name)
        identity, settled = REDUCTIONS[name].identity(element), REDUCTIONS[name].settled(element)
        own |= {"combine": getattr(np, name), "identity": identity, "settled": identity if settled is None else settled}
    if name != "bincount" and element.bits <= WORD_BITS:
        unpacked = np.dtype(f"{element.kind}{element.unpacked.bits // 8}")
        direct = dtype.kind in "iu" if name == "add" else dtype == unpacked and name not in POSITIONS
        own["column_dtype"] = made = dtype if direct else _INT64
        own |= {"column_bytes": made.itemsize, "most_column_results": MAX_BITS if direct else own["most_results"]}
        own["column_loop"] = _by_order([column_loop], value, name, 8 * made.itemsize)
    chunk = chunk_length(max(rule.bits for rule in rules))
    own["chunk"] = min(chunk, reduce_loops.BYTE_COUNTER_CHUNK) if counts_in_bytes else chunk
    body, *specialisation = loop
    return bind_reduce(
        _by_order([reduce_loops.reduce_loop, body], *specialisation), rules, refused, program.axes, dtype, **own
    )


def _compile_find(program: Find, refused: Refused) -> Plan:
    nonzero = expression.convert(expression.array(0, program.element), BOOL)
    count = _compile_reduce(Reduce("add", nonzero, _INT64), refused)
    number = Rule(INTEGER, 0, 0, INDEX.max)
    rules = [Rule(ARRAY, program.element.bits), Rule(TABLE), number, number]
    find = _bind_store(
        lambda variant: function_address(store_loops.find_loop, program.element), rules, 4, store_work.NONE, refused
    )

    # The results start as zeros, in case another thread clears elements after they are counted.
    def run(operands: Operands) -> NDArray[np.int64]:
        (view,) = operands
        size = math.prod(view.shape)
        if size >= _LEAST_TO_FIND_IN_PARALLEL and threads.available() > 1:
            return in_parallel(view, size)
        found = np.zeros(count(operands) if size else 0, _INT64)
        find((view, found, len(found), 0))
        return found

    def in_parallel(view: View, size: int) -> NDArray[np.int64]:
        axis = next(k for k, length in enumerate(view.shape) if length > 1)
        length = view.shape[axis]
        starts = range(0, length, -(-length // (2 * threads.available())))
        parts = [along(view, axis, start, min(start + starts.step, length)) for start in starts]
        ends = np.cumsum([0, *threads.parallel_map(lambda part: count((part,)), parts)])
        found = np.zeros(ends[-1], np.int64)
        jobs = [
            (part, found[ends[k] :], ends[k + 1] - ends[k], starts[k] * (size // length))
            for k, part in enumerate(parts)
        ]
        threads.parallel_map(find, jobs)
        return found

    return run
