"""Entry points that run a step of `map_steps` over views, on as many cores as pay."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Constant
from ..core import lanewise
from ..core.element import Element, Overflow
from ..core.view import WORD_BITS, Shape, View, always_fits, may_repeat
from . import map_steps
from .drivers import GROUP, chunk_length, map_driver
from .jit import function_address
from .staging import CLEAR, COPY, SET, STREAM, describe
from .team import leader, piece_length, shared_kernel

# Less work than moving this many bytes is not worth another thread.
THREAD_BYTES = 1 << 18
# A target this large would push everything else out of the caches, so its stores go round them.
STREAMING_BYTES = 16 << 20

NOTHING = np.zeros(4, np.int64)
ABSENT = (NOTHING, describe(0, (), ()), 0)

_step = functools.partial(function_address, map_steps.map_step)


def operand(view: View, outer_axes: int = 0) -> tuple[Any, NDArray[np.int64], int]:
    """A view as the three arguments that a kernel takes for it."""
    return view.data, describe(view.element.bits, view.shape, view.strides, outer_axes), view.offset


@functools.lru_cache(maxsize=1024)
def _cost(bits: int, shape: Shape, strides: Shape) -> int:
    return bits + 512 // int(describe(bits, shape, strides)[1])


def least_per_thread(*views: View) -> int:
    """The fewest elements that are worth a thread. Starting a run costs about as much as moving 64 bytes."""
    return 8 * THREAD_BYTES // sum([_cost(view.element.bits, view.shape, view.strides) for view in views])


class _Call:
    """The driver's arguments for one step over some views."""

    def __init__(self, step: int, target: View | None, sources: Sequence[View], mode: int = COPY) -> None:
        views = sources if target is None else [target, *sources]
        self.size = size = views[0].size
        self.least = size if size < 4096 or (target and may_repeat(target)) else least_per_thread(*views)
        large = target is not None and size * target.element.bits >= 8 * STREAMING_BYTES
        # A target that is also a source is in the cache by the time it is written.
        if large and mode == COPY and all(source.data is not views[0].data for source in sources):
            mode = STREAM
        self.settings = step, chunk_length(max([view.element.bits for view in views])), mode, len(sources)
        self.operands: tuple[Any, ...] = ABSENT if target is None else operand(target)
        for source in sources:
            self.operands += operand(source)
        self.operands += ABSENT * (3 - len(sources))

    def run(self, state: NDArray[Any] = NOTHING, rows: NDArray[np.int64] = NOTHING, rows_of: int = -1) -> None:
        length = piece_length(self.size, self.least, 16 * GROUP)
        shared_kernel(map_driver)(self.size, length, (state, *self.settings, rows, rows_of, *self.operands))

    def passes(self, length: int = 0) -> bool:
        """Run a step that checks its source."""
        state = np.array([0, length])
        self.run(state)
        return not state[map_steps.VERDICT]


def fits(source: View, element: Element) -> bool:
    if always_fits(source.element, element):
        return True
    return _Call(_step(map_steps.check_range, source.element, element), None, [source]).passes()


def indices_fit(indices: View, length: int) -> bool:
    """Whether every index is from ``-length`` to ``length - 1``. The length is not zero."""
    return _Call(_step(map_steps.check_indices, indices.element), None, [indices]).passes(length)


@functools.cache
def _conversion(have: Element, want: Element, overflow: Overflow) -> tuple[int, NDArray[np.int64] | None]:
    """The step, and its state unless it is one that checks."""
    overflow = "wrap" if always_fits(have, want) else overflow
    if overflow == "wrap" and have.bits == want.bits and (have.bits == 1 or {have.kind, want.kind} <= {"i", "u"}):
        return _word_step("positive", (False,), want), np.array([0, 0, 0, want.bits])
    if overflow == "wrap" and want.kind in "iu":  # Where a sign changes no bits, one compilation serves both.
        want = Element("u", want.bits)
        have = Element("u", have.bits) if have.signed and have.bits >= want.bits else have
    return _step(map_steps.convert, have, want, overflow), None if overflow == "raise" else NOTHING


def convert(target: View, source: View | Constant, overflow: Overflow) -> bool:
    if isinstance(source, Constant):
        apply("positive", target, source)
        return True
    step, state = _conversion(source.element, target.element, overflow)
    if state is None:
        return _Call(step, target, [source]).passes()
    _Call(step, target, [source]).run(state)
    return True


def _word_step(name: str, constants: tuple[bool, ...], element: Element) -> int:
    return _step(map_steps.whole_words, name, constants, Element("u", 1) if name in lanewise.BITWISE else element)


def _works_on_words(name: str, target: Element, sources: set[Element], has_constant: bool) -> bool:
    if target.boolean:
        one_bit = target.bits == 1 and sources <= {target, Element("u", 1)}
        return one_bit and (name in lanewise.LOGICAL or name in lanewise.BITWISE)
    fills_words = WORD_BITS % target.bits == 0
    if name in lanewise.BITWISE:
        return sources == {target} and (fills_words or not has_constant)
    # From 8 bits up, the machine's own lanes do arithmetic better than whole words.
    return sources == {target} and name in lanewise.ARITHMETIC and fills_words and target.bits < 8


def _plan(name: str, target: View, sources: Sequence[View | Constant]) -> tuple[_Call, NDArray[np.int64]]:
    """The call for an operation, and its state."""
    element, constants = target.element, tuple(isinstance(source, Constant) for source in sources)
    values = [source.value if isinstance(source, Constant) else 0 for source in sources]
    bits = element.bits
    if _works_on_words(name, element, {source.element for source in sources}, any(constants)):
        step = _word_step(name, constants, element)
        values = [(value & element.mask) * (0xFFFFFFFF // element.mask) for value in values]  # In every lane.
    else:
        described = tuple(zip((source.element for source in sources), constants, strict=True))
        step = _step(map_steps.formula, name, described, element)
    state = np.array([*values, *[0] * (map_steps.WIDTH - len(values)), bits], np.int64)
    return _Call(step, target, [source for source in sources if isinstance(source, View)]), state


def apply(name: str, target: View, *sources: View | Constant) -> None:
    call, state = _plan(name, target, sources)
    call.run(state)


def prepare(name: str, target: View, first: View, second: View | Constant) -> Callable[[Any, Any, Any], None]:
    """`apply` as a function of the three operands' data, for arrays with the same layouts. It holds none."""
    call, state = _plan(name, target, (first, second))
    size, least, driver, alone = call.size, call.least, shared_kernel(map_driver), leader(map_driver)
    template = [NOTHING, 0, size, size, state, *call.settings, NOTHING, -1, *call.operands]
    data_slots = slice(-12, -3, 3)
    template[data_slots] = None, None, None

    def run(*data: Any) -> None:
        arguments = template.copy()
        arguments[data_slots] = data
        if size < 2 * least:
            alone(tuple(arguments))
        else:
            driver(size, piece_length(size, least, 16 * GROUP), tuple(arguments[4:]))

    return run


def copy_rows(dense: View, row: View, offsets: NDArray[np.int64], *, to_rows: bool) -> None:
    """Copy between ``dense[k]`` and ``row`` moved by ``offsets[k]`` bits. Rows are written in order."""
    step, state = _conversion(Element("u", row.element.bits), Element("u", row.element.bits), "wrap")
    call = _Call(step, row, [dense]) if to_rows else _Call(step, dense, [row])
    call.size, call.least = dense.size, dense.size if to_rows else least_per_thread(dense, row)
    call.run(NOTHING if state is None else state, offsets, int(not to_rows))


def clear_then_set(target: View, to_clear: View, to_set: View) -> None:
    """Atomically clear some bits of each element, then set some: a store that can skip elements."""
    raw = Element("u", target.element.bits)
    for mode, bits in ((CLEAR, to_clear), (SET, to_set)):
        _Call(_step(map_steps.convert, raw.unpacked, raw, "wrap"), target, [bits], mode).run()


def change_bit_order(target: View, source: View, *, to_big: bool) -> None:
    """Both are dense, start on a byte and have a multiple of 8 elements."""
    bits = source.element.bits
    _Call(_step(map_steps.change_bit_order, bits, to_big and 8 % bits != 0), target, [source]).run()


def lookup(target: View, table: NDArray[Any], source: View) -> None:
    bits, per_entry = source.element.bits, 1
    if 8 % bits == 0 and source.size >= 4096:
        # A table of every byte's elements makes one copy serve several.
        per_entry = 8 // bits
        table = table[np.arange(256)[:, None] >> np.arange(0, 8, bits) & source.element.mask]
    step = _step(map_steps.look_up, bits, per_entry, per_entry * table.itemsize)
    _Call(step, target, [source]).run(np.ascontiguousarray(table))


def find_nonzero(source: View, first_index: int, out: NDArray[np.int64]) -> None:
    """Fill ``out`` with the flat indices of the non-zero elements, counted from ``first_index``."""
    address = out.ctypes.data
    state = np.array([first_index, address, address + out.nbytes])
    call = _Call(_step(map_steps.find_nonzero, source.element), None, [source])
    call.least = call.size
    call.run(state)
    out[(state[1] - address) // 8 :] = first_index  # Only if another thread cleared some since they were counted.
