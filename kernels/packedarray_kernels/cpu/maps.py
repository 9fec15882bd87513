"""Entry points that run a step of `map_steps` over views, on as many cores as pay."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import lanewise, threads
from ..backend import Constant
from ..view import WORD_BITS, Element, Overflow, View, may_repeat, shared_range
from . import map_steps
from .drivers import GROUP, chunk_length, map_driver
from .jit import function_address, kernel
from .staging import CLEAR, COPY, SET, STREAM, describe

# Handing work to another thread takes about as long as moving this many bytes.
THREAD_BYTES = 2 << 20
# A target this large would push everything else out of the caches, so its stores go round them.
STREAMING_BYTES = 16 << 20

NOTHING = np.zeros(4, np.int64)
ABSENT = (NOTHING, describe(0, (), ()), 0)

_step = functools.partial(function_address, map_steps.map_step)


def operand(view: View, outer_axes: int = 0) -> tuple[Any, NDArray[np.int64], int]:
    """A view as the three arguments that a kernel takes for it."""
    return view.data, describe(view.element.bits, view.shape, view.strides, outer_axes), view.offset


def cost_in_bits(view: View) -> int:
    """Roughly how long one element takes to reach, as the bits that a plain copy moves in that time."""
    bits = view.element.bits
    return bits + 512 // int(describe(bits, view.shape, view.strides)[1])


def _arguments(step: int, target: View | None, sources: Sequence[View], mode: int = COPY) -> tuple[Any, ...]:
    views = sources if target is None else [target, *sources]
    large = target is not None and target.size * target.element.bits >= 8 * STREAMING_BYTES
    # A target that is also a source is in the cache by the time it is written.
    if large and mode == COPY and all(source.data is not views[0].data for source in sources):
        mode = STREAM
    chunk = chunk_length(max(view.element.bits for view in views))
    arguments = [step, chunk, mode, len(sources), NOTHING, -1]
    for view in (target, *sources, None, None, None)[:4]:
        arguments += ABSENT if view is None else operand(view)
    return tuple(arguments)


def _run(step: int, target: View | None, sources: Sequence[View], state: NDArray[Any] = NOTHING) -> None:
    views = sources if target is None else [target, *sources]
    driver, arguments, size = kernel(map_driver), _arguments(step, target, sources), views[0].size
    if size < 4096 or (target is not None and may_repeat(target)):
        driver((0, size, state, *arguments))
        return
    least = 8 * THREAD_BYTES // sum(map(cost_in_bits, views))
    ranges = threads.split(size, least, 16 * GROUP)
    threads.parallel_map(lambda bounds: driver((*bounds, state, *arguments)), ranges)


def _run_check(step: int, target: View | None, source: View, length: int = 0) -> bool:
    driver, arguments = kernel(map_driver), _arguments(step, target, [source])

    def check(bounds: tuple[int, int]) -> bool:
        state = np.array([0, length])
        driver((*bounds, state, *arguments))
        return not state[map_steps.VERDICT]

    least = 8 * THREAD_BYTES // cost_in_bits(source)
    return all(threads.parallel_map(check, threads.split(source.size, least, 16 * GROUP)))


def _always_fits(source: Element, target: Element) -> bool:
    return target.kind in "bf" or shared_range(source, target) == (source.min, source.max)


def fits(source: View, element: Element) -> bool:
    if _always_fits(source.element, element):
        return True
    return _run_check(_step(map_steps.check_range, source.element, element), None, source)


def indices_fit(indices: View, length: int) -> bool:
    """Whether every index is from ``-length`` to ``length - 1``. The length is not zero."""
    return _run_check(_step(map_steps.check_indices, indices.element), None, indices, length)


def convert(target: View, source: View | Constant, overflow: Overflow) -> bool:
    have, want = source.element, target.element
    if isinstance(source, Constant):
        value = source.value
        inside = want.kind in "bf" or want.min <= value <= want.max
        if overflow == "saturate" and not inside:
            value = min(max(value, want.min), want.max)
        if want.kind == "f":
            _run(_step(map_steps.convert, have, True, want, "wrap"), target, [], np.array([value]))
        else:
            apply("positive", target, Constant(int(value != 0) if want.boolean else value & want.mask, want))
        return inside or overflow != "raise"
    if _always_fits(have, want):
        overflow = "wrap"
    if overflow == "wrap" and have.bits == want.bits and (have.bits == 1 or {have.kind, want.kind} <= {"i", "u"}):
        _run(_word_step("positive", (False,), want), target, [source], np.array([0, 0, 0, want.bits]))
        return True
    if overflow == "wrap" and want.kind in "iu":  # Where a sign changes no bits, one compilation serves both.
        want = Element("u", want.bits)
        have = Element("u", have.bits) if have.signed and have.bits >= want.bits else have
    step = _step(map_steps.convert, have, False, want, overflow)
    if overflow == "raise":
        return _run_check(step, target, source)
    _run(step, target, [source])
    return True


def _word_step(name: str, constants: tuple[bool, ...], element: Element) -> int:
    return _step(map_steps.whole_words, name, constants, Element("u", 1) if name in lanewise.BITWISE else element)


def _plan(name: str, target: Element, sources: Sequence[View | Constant]) -> tuple[int, NDArray[np.int64]]:
    """The step for an operation, and its state."""
    constants = tuple(isinstance(source, Constant) for source in sources)
    values = [source.value if isinstance(source, Constant) else 0 for source in sources]
    bits, fills_words = target.bits, WORD_BITS % target.bits == 0
    # From 8 bits up, the machine's own lanes do arithmetic better than whole words.
    on_words = (name in lanewise.BITWISE and (fills_words or not any(constants))) or (
        name in lanewise.ARITHMETIC and fills_words and bits < 8 and not target.boolean
    )
    if on_words and all(source.element == target for source in sources) and (bits == 1 or not target.boolean):
        step = _word_step(name, constants, target)
        values = [lanewise.repeated(value & target.mask, bits, WORD_BITS) for value in values]
    else:
        described = tuple(zip((source.element for source in sources), constants, strict=True))
        step = _step(map_steps.formula, name, described, target)
    return step, np.array([*values, *[0] * (map_steps.WIDTH - len(values)), bits], np.int64)


def apply(name: str, target: View, *sources: View | Constant) -> None:
    step, state = _plan(name, target.element, sources)
    _run(step, target, [source for source in sources if isinstance(source, View)], state)


def prepare(name: str, target: View, first: View, second: View | Constant) -> Callable[[Any, Any, Any], object]:
    """`apply` on one thread, as a function of the three operands' data, for the same layouts again."""
    step, state = _plan(name, target.element, (first, second))
    arguments = _arguments(step, target, [first, second] if isinstance(second, View) else [first])
    driver, head, tail = kernel(map_driver), (0, target.size, state, *arguments[:6]), arguments[15:]
    _, out_layout, out_offset, _, a_layout, a_offset, _, b_layout, b_offset = arguments[6:15]
    return lambda out, a, b: driver(
        (*head, out, out_layout, out_offset, a, a_layout, a_offset, b, b_layout, b_offset, *tail)
    )


def copy_rows(dense: View, row: View, offsets: NDArray[np.int64], *, to_rows: bool) -> None:
    """Copy between ``dense[k]`` and ``row`` moved by ``offsets[k]`` bits. Rows are written in order."""
    step = _word_step("positive", (False,), row.element)
    target, source = (row, dense) if to_rows else (dense, row)
    arguments = _arguments(step, target, [source])
    arguments = (*arguments[:4], offsets, int(not to_rows), *arguments[6:])
    driver, state = kernel(map_driver), np.array([0, 0, 0, row.element.bits])
    least = dense.size if to_rows else 8 * THREAD_BYTES // (2 * cost_in_bits(row))
    threads.parallel_map(lambda bounds: driver((*bounds, state, *arguments)), threads.split(dense.size, least))


def clear_then_set(target: View, to_clear: View, to_set: View) -> None:
    """Atomically clear some bits of each element, then set some: a store that can skip elements."""
    raw = Element("u", target.element.bits)
    step = _step(map_steps.convert, raw.unpacked, False, raw, "wrap")
    for mode, bits in ((CLEAR, to_clear), (SET, to_set)):
        kernel(map_driver)((0, target.size, NOTHING, *_arguments(step, target, [bits], mode)))


def change_bit_order(target: View, source: View, *, to_big: bool) -> None:
    """Both are dense, start on a byte and have a multiple of 8 elements."""
    bits = source.element.bits
    _run(_step(map_steps.change_bit_order, bits, to_big and 8 % bits != 0), target, [source])


def lookup(target: View, table: NDArray[Any], source: View) -> None:
    bits, per_entry = source.element.bits, 1
    if 8 % bits == 0 and source.size >= 4096:
        # A table of every byte's elements makes one copy serve several.
        per_entry = 8 // bits
        table = table[np.arange(256)[:, None] >> np.arange(0, 8, bits) & source.element.mask]
    step = _step(map_steps.look_up, bits, per_entry, per_entry * table.itemsize)
    _run(step, target, [source], np.ascontiguousarray(table))


def find_nonzero(source: View, start: int, stop: int, out: NDArray[np.int64]) -> None:
    """Fill ``out`` with the flat indices of the non-zero elements from ``start`` to ``stop``."""
    address = out.ctypes.data
    state = np.array([start, address, address + out.nbytes])
    step = _step(map_steps.find_nonzero, source.element)
    kernel(map_driver)((start, stop, state, *_arguments(step, None, [source])))
    out[(state[1] - address) // 8 :] = start  # Only if another thread cleared some since they were counted.
