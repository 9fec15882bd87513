"""A store's threads together stay within a call's memory, and a loop spoils nothing that it has yet to read."""

import tracemalloc

import numpy as np
import pytest

import packedarray as pk
from packedarray_kernels.cpu.runtime import team
from tests.support import Embedded, random_values


def extra_bytes(a, b):
    np.bitwise_or(a, b)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        result = np.bitwise_or(a, b)
        return tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", ["repeated row", "transposed"])
def test_no_more_threads_are_asked_for_than_have_room(layout, small_blocks, monkeypatch):
    asked = []
    monkeypatch.setattr(team, "recruit", lambda count: asked.append(count) or 0)  # So the call runs on one thread.
    a = pk.zeros((1001, 1001), pk.uint2)
    for_the_call = extra_bytes(a[0], a[0])
    for_a_thread = extra_bytes(a, a[0] if layout == "repeated row" else a.T) - for_the_call
    assert 8 << 20 < asked[-1] * for_a_thread <= 16 << 20


@pytest.mark.slow
@pytest.mark.parametrize("bits", [bits for bits in range(3, 32) if bits.bit_count() > 1])
def test_a_target_that_is_also_a_source(bits, rng):
    dtype = pk.dtype(f"int{bits}")
    for size in (512, 4096, 30_001):
        x, y = random_values(rng, dtype, (2, size))
        held = Embedded(x, dtype, "dense", rng, "little")
        np.maximum(held.array, pk.asarray(y, dtype), out=held.array)
        held.check(np.maximum(x, y))
