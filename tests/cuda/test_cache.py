"""The device is part of a plan's key."""

import pytest

from tests.planning import sequences
from tests.planning.sequences import Case, run

KERNELS = ["a + b", "s - a", "a > s", "a.sum()", "a.copy()", "a += b", "np.subtract(b, s, out=a)", "a[...] = b"]
CALLS = [*KERNELS, "np.where(m, a, s)", "a[s]", "a[5:90:2]", "a[i]", "a[m]", "a[7] = s", "a[m] = s"]
DEVICES = [Case(device=device) for device in ("cuda", "cpu", "cuda", "cpu")]
ON_THE_DEVICE = {
    "offset": (33, 64),
    "stride": (2, -1),
    "scalar": (-8, 7),
    "gap": (0, -7),
    "writeable": (False, True),
}


@pytest.mark.parametrize("call", CALLS)
def test_calls_that_differ_in_device(call):
    run(call, DEVICES)


@pytest.mark.parametrize("call", KERNELS)
def test_a_cache_that_forgets_the_device_fails(call, driver):
    """A real GPU is not given the host's addresses, as it would not recover."""
    with sequences.keyed_by("element"):
        run(call, DEVICES[:1] * 2)
        with pytest.raises((AssertionError, AttributeError)):
            run(call, DEVICES)


@pytest.mark.parametrize("name", ON_THE_DEVICE)
@pytest.mark.parametrize("call", ["s - a", "a.sum()", "a += b", "a[...] = b"])
def test_calls_on_the_device_that_differ_in_one_respect(call, name):
    run(call, [DEVICES[0], *(Case(device="cuda", **{name: value}) for value in ON_THE_DEVICE[name])])
