"""The compiled twins do what their Python definitions do, and keep nothing."""

import contextlib
import functools
import gc
import inspect
import sys
import tracemalloc

import numpy as np
import pytest

import packedarray as pk
from packedarray import _layout
from packedarray._interop.numpy import function_table, ufuncs
from packedarray._operations import joining, shaping
from packedarray._operations.indexing import get_and_set
from packedarray._planning import dispatch
from packedarray._planning.cache import plan
from packedarray._planning.operands import unwrap, wrap
from packedarray_kernels.core.device import View
from tests.planning import sequences
from tests.planning.sequences import CALLS, Case
from tests.support import LAYOUTS, Embedded, random_values

SHAPES = [(), (0,), (1,), (24,), (4, 6), (3, 0, 2), (2, 1, 3, 4)]
ODD_ITEMS = [1.0, "a", True, np.True_, 2**63, -(2**70), np.uint64(2**64 - 1), slice(0.5, 2), slice(0, 1, 0)]
MISTAKES = [
    "a + b[1:]", "a + 999", "a + 2**80", "a + None", "a[10**6]", "a[0, 0]", "a[::0]", "a['x':]", "a[i + 10**6]",
    "a[m[1:]]", "a.reshape(7, -1)", "a.reshape(2**70)", "a[:0].max()", "a.sum(axis=1)", "a[...] = b[1:]",
    "a[...] = 99", "a[i] = i + 99", "a[i + 10**6] = s", "frozen += s", "frozen[m] = s", "a ** -b",
    "(a | 4).astype('int2', overflow='raise')", "a += 99", "a.squeeze(0)", "a.diagonal()", "a.view(pk.int7)",
    "np.add(a, b[1:])", "np.add(a, b, out=frozen)", "np.roll(a, 1, 2)", "a.__array_ufunc__()",
    "a.__array_function__(1)", "np.concatenate([a, b[None]])",
]  # fmt: skip
# A kernel refuses these, and its plan then finds another way.
DETOURS = [
    "a < 99",
    "a < 2**80",
    "long[1:] += long[:-1]",
    "long[::-1] = long",
    "a[:0].sum()",
    "a.T[::2].reshape(2, -1)",
    "a[None, ::2].swapaxes(0, 1).ravel()",
]
VIEWS = [
    "a[None].squeeze()",
    "a[None].diagonal(3)",
    "a[None].squeeze((0,))",
    "a[None].diagonal(a[0, ...])",
    "frozen.view(pk.int3)",
    "np.flip(a, axis=0)",
    "np.atleast_2d(a)",
]
# Each leaves a protocol's twin by another way.
PROTOCOLS = [
    "np.add.reduce(a)", "np.divmod(a, 3)", "np.add(a, [1])", "np.add(a, b, dtype=int)", "np.positive(b, out=a)",
    "np.add(a, np.ma.ones(300))", "np.vstack([a, b])", "np.sum(a, axis=0)", "np.flip(a[0, ...])", "np.argsort(a[:1])",
    "np.nonzero(a)", "np.where(m, a, np.ones(300))", "a.__array_function__(np.sum, {type(a)}, (a,), {})",
    "np.where(m, a, np.ma.masked_less(np.arange(300), 5))", "np.append(a, np.ma.masked_less(np.arange(9), 5))",
]  # fmt: skip
VIEWS += [
    "np.broadcast_to(a, (2, 300))",
    "np.flip(a, (a[0, ...] & 0,))",
    "np.broadcast_arrays(a, b[:1])[1]",
    "a.view()",
]
ROUNDS = 100
# The interpreter keeps up to a few thousand of the names that C code has looked up.
clear_attribute_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


@pytest.fixture(autouse=True)
def twins():
    sequences.use_twins()


def outcome(function, *arguments):
    """A result or an error, in a form that can be compared."""
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error), str(error)
    if not isinstance(view := unwrap(result), View):
        return type(result), getattr(result, "dtype", None), np.asarray(result).tolist()
    # The stride of an axis that has one element, and the place of an empty view, mean nothing.
    strides = [stride for length, stride in zip(view.shape, view.strides, strict=True) if length > 1]
    elements = (view.offset, strides, wrap(view).tolist()) if view.size else None
    return type(result), view.form, view.shape, view.writeable, elements


def random_views(rng, dtype):
    for shape in SHAPES:
        for layout in LAYOUTS:
            array = Embedded(random_values(rng, dtype, shape), dtype, layout, rng).array
            array.flags.writeable = bool(rng.integers(2))
            yield unwrap(array)


def pick(rng, items):
    return items[rng.integers(len(items))]


def random_key(rng):
    def integer():
        return pick(rng, [int, int, np.int8, np.int64])(rng.integers(-5, 5))

    def bound():
        return pick(rng, [None, None, integer(), integer(), 2**62, -(2**70)])

    def item():
        span = slice(bound(), bound(), bound() or None)
        return pick(rng, [integer(), integer(), span, span, span, None, ...])

    items = [item() for _ in range(rng.integers(5))]
    if items and rng.random() < 0.1:  # Only one: of several mistakes, either may be reported.
        items[rng.integers(len(items))] = pick(rng, ODD_ITEMS)
    return pick(rng, items) if items and rng.random() < 0.3 else tuple(items)


def random_shape(rng):
    def length():
        usual = [-1, -1, 1, 1, 2, 3, np.int8(4), 6, 12, np.uint64(24)]
        return pick(rng, [0, -2, 2**32, *ODD_ITEMS] if rng.random() < 0.1 else usual)

    return pick(rng, [-1, 24, 5]) if rng.random() < 0.1 else tuple(length() for _ in range(rng.integers(4)))


def compare_twin(make_twin, definition, random_argument, dtype, rng):
    """Gives how many arguments the twin took by itself, and how many it passed on."""
    passed_on, count = [], 0

    def otherwise(*operands):
        passed_on.append(operands)
        return definition(*operands)

    for view in random_views(rng, dtype):
        twin = make_twin(otherwise)
        for argument in (random_argument(rng) for _ in range(60)):
            assert outcome(twin, view, argument) == outcome(definition, view, argument), (view, argument)
            count += 1
    return count - len(passed_on), len(passed_on)


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int21, pk.uint32], ids=str)
def test_slicing_agrees(dtype, rng):
    reader = functools.partial(dispatch.slicer, reading=True)
    assert min(compare_twin(reader, get_and_set.get, random_key, dtype, rng)) > 500


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int3], ids=str)
def test_reshaping_agrees(dtype, rng):
    assert min(compare_twin(dispatch.reshaper, shaping.reshape, random_shape, dtype, rng)) > 50


@pytest.mark.parametrize("swaps", [False, True])
def test_transposing_agrees(swaps, rng):
    def random_axes(rng):
        axes = [pick(rng, [int(k), np.int8(k), int(k) - 2]) for k in rng.permutation(2 if swaps else rng.integers(5))]
        return (*axes[1:], pick(rng, [0, 3, -5, *ODD_ITEMS])) if rng.random() < 0.2 else tuple(axes)

    definition = (lambda view, axes: shaping.swapaxes(view, *axes)) if swaps else shaping.transpose
    made = compare_twin(functools.partial(dispatch.transposer, swaps=swaps), definition, random_axes, pk.int3, rng)
    assert min(made) > 500


@pytest.mark.parametrize("function", [np.squeeze, np.diagonal, np.flipud, np.expand_dims, np.broadcast_to, np.rot90])
def test_rearranging_agrees(function, rng):
    def definition(view, *settings):
        return _layout.by_numpy(view, function, *settings)

    twin = dispatch.rearranger(definition)
    for view in random_views(rng, pk.int5):
        for settings in [(), (0,), (-1,), (None,), (24,), (1, 1, 0)]:
            assert outcome(twin, (view, *settings)) == outcome(definition, view, *settings), (view, settings)


def test_joining_agrees(rng):
    """The twin takes a tuple of pieces. A list goes to Python."""
    join = plan(joining._joining_packed, unwrap(pk.zeros(1, pk.int5)).form, True, "raise")
    assert not inspect.isfunction(join)
    views = [view for view in random_views(rng, pk.int5) if view.shape]
    for first in views:
        alike = [view for view in views if view.ndim == first.ndim]
        for axis in range(first.ndim):
            pieces = first, *(pick(rng, alike if rng.random() < 0.9 else views) for _ in range(rng.integers(3)))
            assert outcome(join, pieces, axis) == outcome(join, list(pieces), axis), (pieces, axis)


def test_the_most_axes():
    view = unwrap(pk.zeros(1))
    for count in (63, 64, 65):
        for twin, definition, argument in [
            (dispatch.slicer(get_and_set.get), get_and_set.get, (None,) * count),
            (dispatch.reshaper(shaping.reshape), shaping.reshape, (1,) * count),
        ]:
            assert outcome(twin, view, argument) == outcome(definition, view, argument)


def names_for_calls():
    storage = pk.asarray(random_values(np.random.default_rng(1), pk.int4, 3000), pk.int4)
    others = {"pk": pk, "frozen": pk.frombuffer(bytes(150), pk.int4), "long": pk.ones(40_000)}
    return sequences.operands(storage, Case(), pk.asarray) | others


@pytest.mark.parametrize("call", CALLS + VIEWS + PROTOCOLS + MISTAKES + DETOURS)
def test_calls_agree(call, monkeypatch):
    def observe():
        names = names_for_calls()
        return outcome(sequences.evaluate, call, names), names["a"].tobytes(), names["long"].tobytes()

    compiled = observe()
    assert issubclass(compiled[0][0], Exception) == (call in MISTAKES)
    monkeypatch.setattr(dispatch, "call", functools.partial(dispatch.in_python, None))
    monkeypatch.setattr(dispatch, "compute", functools.partial(dispatch.in_python, dispatch.as_scalar))
    monkeypatch.setattr(pk.PackedArray, "__array_function__", function_table.array_function)
    monkeypatch.setattr(pk.PackedArray, "__array_ufunc__", ufuncs.array_ufunc)
    monkeypatch.setattr(ufuncs, "_known_hooks", [*ufuncs._known_hooks, ufuncs.array_ufunc])
    assert observe() == compiled


def _giving(place, *kinds):
    """Plans a call that gives an operand, a new view or array of no axes or one, its operands' kinds, or an error."""
    view = unwrap(pk.ones(3))
    made = {"view": view, "element": view.with_layout((), (), 0), "array": np.ones(2), "0-d": np.array(5)}
    made["kinds"] = repr(kinds)
    return lambda operands: operands[place] if isinstance(place, int) else made[place]


@pytest.mark.parametrize(("name", "finish"), [("call", None), ("compute", dispatch.as_scalar)])
def test_unwrapping_and_wrapping_agree(name, finish, rng):
    a = pk.ones(2, pk.uint3)
    pool = [a, unwrap(a), a[0, ...], np.ones(2), np.array(1), np.ma.ones(2), np.int8(1), 1, True, None, [1]]
    twin = getattr(dispatch, name)
    assert not isinstance(twin, functools.partial)
    for _ in range(1000):
        request = _giving, pick(rng, [0, 1, 2, "view", "element", "array", "0-d", "kinds", "missing", []])
        arguments = [pick(rng, pool) for _ in range(rng.integers(4))]
        expected = outcome(dispatch.in_python, finish, request, *arguments)
        assert outcome(twin, request, *arguments) == expected, (request, arguments)


def growth(call, **more):
    """The greatest change in a reference count, and the bytes that stay allocated, over many calls."""
    names, code = names_for_calls() | more, compile(call, call, "exec")
    views = [unwrap(names[name]) for name in ("a", "b", "m", "frozen", "long")]
    watched = [*names.values(), *views, *(view.data for view in views), *(view.form for view in views)]
    watched += [pk.PackedArray, View, np.empty, *map(np.dtype, ("i1", "u4", "i8")), None, True, ..., NotImplemented]

    def after_rounds(count):
        for _ in range(count):
            with contextlib.suppress(IndexError, OverflowError, TypeError, ValueError):
                exec(code, names)
        clear_attribute_cache()
        gc.collect()  # This also empties the free lists.
        return np.array(list(map(sys.getrefcount, watched))), tracemalloc.get_traced_memory()[0]

    gc.freeze()  # So that a collection looks only at what is made from here on.
    after_rounds(2)
    tracemalloc.start()
    try:
        before, after = after_rounds(10), after_rounds(ROUNDS)
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    return abs(after[0] - before[0]).max(), after[1] - before[1]


# A leak costs at least one reference or 28 bytes in each round. NumPy's free lists hold a little.
MOST_REFERENCES, MOST_BYTES = ROUNDS // 4, ROUNDS * 14


@pytest.mark.parametrize("call", CALLS + VIEWS + PROTOCOLS + MISTAKES + DETOURS)
def test_calls_keep_nothing(call):
    references, size = growth(call)
    assert references < MOST_REFERENCES
    assert size < MOST_BYTES


def test_the_measure_sees_a_leak():
    assert growth("kept.append(a)", kept=[])[0] >= MOST_REFERENCES
    assert growth("kept[next(places)] = len(a) * s", kept=[0] * 999, places=iter(range(999)))[1] >= MOST_BYTES
