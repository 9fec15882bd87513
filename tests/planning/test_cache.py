"""A plan serves every call that has its key, whatever else differs. Each check has a control that forgets."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba.core import event

import packedarray as pk
from packedarray._planning import dispatch
from packedarray._planning.cache import PLANS_KEPT, RECENT, forget_plans, plan, plan_counts
from tests.planning import sequences
from tests.planning.sequences import CALLS, ELEMENTWISE_WRITES, READS, WRITES, Case, run, use_twins
from tests.support import assert_packed

LONG = 40_000  # More than a kernel reads before it starts to write.
# The first case of each is the same, and comes again at the end.
SEQUENCES = {
    "offset": [Case(offset=offset) for offset in (32, 33, 64, 39, 10, 32)],
    "stride": [Case(stride=stride) for stride in (1, 2, 3, -1, -2, 1)],
    "length": [Case(length=length) for length in (300, 512, 44, LONG, 300)],
    "dtype": [Case(dtype) for dtype in (pk.int4, pk.uint4, pk.uint12, pk.int4)],
    "scalar": [Case(scalar=scalar) for scalar in (3, 1, -8, 7, 0, 3)],
    "overlap": [Case(gap=gap) for gap in (None, 0, -7, 7, -1, None)],
    "long overlap": [Case(length=LONG, gap=gap) for gap in (None, 0, -7, 7, -1, None)],
    "read-only": [Case(writeable=writeable) for writeable in (True, False, True)],
}

WITH_SCALARS = [
    "a + s",
    "a - s",
    "s - a",
    "a > s",
    "a.clip(s, 7)",
    "np.where(m, a, s)",
    "np.roll(a, s)",
    "a *= s",
]
# These look up one plan, and hand it `a` as it is.
DIRECT = ["a + b", "s - a", "np.maximum(a, b)", "a.sum()", "np.sum(a)", "a.copy()", "a[i]", "a[m]", *ELEMENTWISE_WRITES]
CONTROLS = {
    "offset": (lambda: sequences.keeping("offset"), [*DIRECT, "a[m] = s"]),
    "stride": (lambda: sequences.keeping("strides"), [*DIRECT, "a[m] = s"]),
    "length": (lambda: sequences.keeping("shape"), ["a + b", "a.sum()", "a.copy()", "a += b", "a[...] = b"]),
    "dtype": (lambda: sequences.keyed_by("device"), ["a + b", "a > s", "a.sum()", "np.sum(a)", "a[i]", "a[m]"]),
    "scalar": (sequences.keeping_scalars, [*WITH_SCALARS, "np.subtract(b, s, out=a)", "a[m] = s", "a.fill(s)"]),
    "overlap": (sequences.never_copying, ELEMENTWISE_WRITES),
    "long overlap": (sequences.never_copying, ELEMENTWISE_WRITES),
    "read-only": (lambda: sequences.keeping("writeable"), [call for call in WRITES if call != "a[7] = s"]),
}


@pytest.fixture(autouse=True)
def twins():
    sequences.use_twins()


@pytest.mark.parametrize("respect", SEQUENCES)
@pytest.mark.parametrize("call", CALLS)
def test_calls_that_differ_in_one_respect(call, respect):
    forget_plans()
    run(call, SEQUENCES[respect])


@pytest.mark.parametrize(("respect", "call"), [(name, call) for name in CONTROLS for call in CONTROLS[name][1]])
def test_a_cache_that_forgets_the_respect_fails(respect, call):
    cases = SEQUENCES[respect]
    with CONTROLS[respect][0]():
        run(call, cases[:1] * 3)  # It is right until something changes.
        with pytest.raises((AssertionError, pytest.fail.Exception)):
            run(call, cases)


def test_a_scalar_is_checked_on_every_call():
    a = pk.asarray([1, -2], pk.int4)
    for fits, too_big in [(7, 8), (-8, -9), (0, 2**64), (1, 2**32 + 1)]:
        for call in ("a[:1] = s", "a[[0]] = s", "a[a > -9] = s"):
            sequences.evaluate(call, {"a": a.copy(), "s": fits})
            with pytest.raises(OverflowError):
                sequences.evaluate(call, {"a": a, "s": too_big})
        assert (a < too_big).tolist() == [too_big > 1, too_big > -2]
        assert (a < fits).tolist() == [fits > 1, fits > -2]
    assert a.tolist() == [1, -2]


def test_numpy_operands_of_other_dtypes_get_other_plans():
    values = np.array([1, -2, 7], np.int8)
    a = pk.asarray(values, pk.int4)
    for dtype in ("i1", "u1", "i2", ">i2", "?", "f4", "i8", "i1"):
        other = np.array([2, 0, 5], dtype)
        assert (a < other).tolist() == (values < other).tolist()
        assert (a < other[0]).tolist() == (values < other[0]).tolist()
        assert_packed(pk.asarray(other, pk.int4), other, pk.int4)


@pytest.mark.parametrize("call", CALLS)
def test_new_lengths_offsets_and_scalars_add_no_plans(call):
    def cases(numbers):
        return [Case(pk.uint12, 200 + 4 * k, 32 + k, stride=1 + k % 3, scalar=k) for k in numbers]

    run(call, cases(range(1, 13)))
    before = plan_counts()
    RECENT.fill(())
    run(call, cases(range(13, 40)))
    assert plan_counts().misses == before.misses
    assert plan_counts().hits > before.hits


def test_the_cache_is_bounded_and_dropped_plans_come_back_without_compiling():
    def run_all():
        for call in CALLS:
            run(call, [Case()])

    use_twins()
    run_all()
    for number in range(PLANS_KEPT + 100):
        assert plan(str, number) == str(number)
    RECENT.fill(())
    before = plan_counts()
    with event.install_recorder("numba:compile") as compilations:
        run_all()
    assert plan_counts().misses > before.misses + len(READS)
    assert plan_counts().currsize == before.currsize == PLANS_KEPT
    assert not compilations.buffer


def test_a_plan_in_use_survives_a_flood_of_others():
    a = pk.ones(9)
    a + a
    misses = plan_counts().misses
    for number in range(2 * PLANS_KEPT):
        plan(repr, (number, misses))
        a + a
    assert plan_counts().misses == misses + 2 * PLANS_KEPT


def test_keys_that_share_a_recent_place_keep_their_own_plans():
    use_twins()
    requests = [(lambda *key: lambda operands: key, number) for number in range(2 * len(RECENT))]
    for request in requests * 2:
        assert dispatch.call(request) == request[1:]
        assert dispatch.call(request, 1.5) == (*request[1:], float)


def test_a_plan_may_be_dropped_while_it_runs():
    class Three:
        def __index__(self):
            forget_plans()
            self.litter = [np.full(size, -1) for size in range(64) for _ in range(8)]  # Reuse what that freed.
            return 3

    assert pk.asarray(range(6), pk.int4)[Three() :, None].tolist() == [[3], [4], [5]]


def test_threads_may_use_and_clear_the_cache_at_once():
    start, done, interval = threading.Barrier(5), threading.Event(), sys.getswitchinterval()

    def use(seed):
        rng = np.random.default_rng(seed)
        start.wait()
        for call in rng.permutation(CALLS)[:12]:
            run(str(call), [Case(pk.uint12, offset=32 + seed, scalar=seed), Case(length=LONG, scalar=seed)])

    def clear():
        start.wait()
        while not done.wait(1e-3):
            forget_plans()

    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(5) as pool:
        clearing = pool.submit(clear)
        try:
            list(pool.map(use, range(4)))
        finally:
            done.set()
            sys.setswitchinterval(interval)
        clearing.result()
