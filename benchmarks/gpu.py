"""Time the CUDA back end beside a plain int8 Numba kernel, and beside CuPy or PyTorch.

    python benchmarks/gpu.py

Each time is the median of several batches of calls between two CUDA events, so it includes the host's share
of a call whenever the device has to wait for it. Each packed result is compared with the int8 kernel's.
"""

import importlib.util
import operator
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import cuda

import packedarray as pk

BLOCK = 256
# A call that takes longer than this is timed just once.
LONG_ENOUGH_MS = 50
# cupy.packbits counts elements in 32 bits.
MOST_FOR_PACKBITS = 1 << 30


class Peer(NamedTuple):
    """Another library. ``adopt`` makes one of its arrays from a Numba device array."""

    name: str
    adopt: Callable[[Any], Any]
    packbits: Callable[[Any], Any] | None = None


class Job(NamedTuple):
    """``packed`` and its rivals do the same work. ``is_right`` is given what ``packed`` returns."""

    name: str
    packed: Callable[[], Any]
    is_right: Callable[[Any], bool]
    goal: str
    bytes_moved: float | None = None
    numba_int8: Callable[[], Any] | None = None
    peer: Callable[[], Any] | None = None


@cuda.jit
def fill_randomly(out, seed, low, count):
    i = cuda.grid(1)
    if i < out.size:
        mixed = (np.uint64(i) + np.uint64(seed << 40)) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
        out[i] = low + np.int64((mixed >> np.uint64(20)) % np.uint64(count))


@cuda.jit
def copy_kernel(out, a):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i]


@cuda.jit
def add_kernel(out, a, b):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] + b[i]


@cuda.jit
def and_kernel(out, a, b):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] & b[i]


@cuda.jit
def less_kernel(out, a, b):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] < b[i]


@cuda.jit
def gather_kernel(out, a, indices):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[indices[i]]


@cuda.jit
def scatter_kernel(indices, values, a):
    i = cuda.grid(1)
    if i < indices.size:
        a[indices[i]] = values[i]


def launcher(kernel, first, *others):
    """A call of a kernel with a thread for each element of its first argument."""
    configured = kernel[-(-first.size // BLOCK), BLOCK]
    return lambda: configured(first, *others)


def random_array(size, dtype, low, count, seed):
    out = cuda.device_array(size, dtype)
    launcher(fill_randomly, out, seed, low, count)()
    return out


def milliseconds(call, batches, calls_per_batch):
    def batch(calls):
        start, stop = cuda.event(), cuda.event()
        start.record()
        for _ in range(calls):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / calls

    call()
    if (once := batch(1)) > LONG_ENOUGH_MS:
        return once
    return statistics.median(batch(calls_per_batch) for _ in range(batches))


def agree(result, expected, dtype):
    """Whether two device arrays hold the same values, once wrapped to a dtype."""
    a, b = (pk.asarray(array, dtype, overflow="wrap") for array in (result, expected))
    return bool((a == b).all())


def bulk_jobs(size, peer):
    x, y = (random_array(size, np.int8, -8, 16, seed) for seed in (1, 2))
    p, q = (random_array(size, np.bool_, 0, 2, seed) for seed in (3, 4))
    a, b, m, n = (pk.asarray(x, pk.int4), pk.asarray(y, pk.int4), pk.asarray(p, pk.bool_), pk.asarray(q, pk.bool_))
    out = cuda.device_array(size, np.int8)
    goal = "80% of copy"

    def by_peer(function, *arrays):
        if peer is None:
            return None
        converted = [peer.adopt(array) for array in arrays]
        return lambda: function(*converted)

    def pack(values, dtype):
        return lambda: pk.asarray(values, dtype, overflow="wrap")

    yield Job("pack int4", pack(x, pk.int4), lambda r: agree(r, x, pk.int8), goal, 1.5 * size)
    yield Job("unpack int4", a.unpack, lambda r: agree(r, x, pk.int8), goal, 1.5 * size)
    few = p[:MOST_FOR_PACKBITS]
    packbits = by_peer(peer.packbits, few) if peer and peer.packbits else None
    yield Job(
        f"pack {few.size:,} bools",
        pack(few, pk.bool_),
        lambda r: agree(r, few, pk.int8),
        goal + "; 2x packbits",
        1.125 * few.size,
        peer=packbits,
    )
    yield Job("unpack bool", m.unpack, lambda r: agree(r, p, pk.int8), goal, 1.125 * size)

    def binary(name, function, kernel, packed, native, target, bytes_moved):
        return Job(
            name,
            lambda: function(*packed),
            lambda r: agree(r, out, r.dtype),
            target,
            bytes_moved,
            launcher(kernel, out, *native),
            by_peer(function, *native),
        )

    yield binary("int4 add", operator.add, add_kernel, (a, b), (x, y), goal + "; 1.7x", 1.5 * size)
    yield binary("int4 less", operator.lt, less_kernel, (a, b), (x, y), goal, 1.125 * size)
    yield binary("bool and", operator.and_, and_kernel, (m, n), (p, q), goal + "; 6x", 0.375 * size)
    total = operator.methodcaller("sum")
    ones, signed_sum = np.count_nonzero(p.copy_to_host()), x.copy_to_host().sum()
    yield Job("count bools", m.sum, lambda r: r == ones, goal, size / 8, peer=by_peer(total, p))
    yield Job("sum int4", a.sum, lambda r: r == signed_sum, goal, size / 2, peer=by_peer(total, x))


def indexed_jobs(size, count, goal, peer):
    native = random_array(size, np.int8, -8, 16, seed=5)
    packed = pk.asarray(native, pk.int4)
    # Duplicate indices get equal values, so that every order of stores has the same result.
    by_index = random_array(size, np.int8, -8, 16, seed=6)
    values, gathered = cuda.device_array(count, np.int8), cuda.device_array(count, np.int8)
    steps = np.arange(count) % size
    patterns = {
        "random": random_array(count, np.int64, 0, size, seed=7),
        "sorted": cuda.to_device(steps),
        "clustered": cuda.to_device((steps + np.random.default_rng(0).integers(0, 64, count)) % size),
    }

    def jobs(pattern, indices):
        launcher(gather_kernel, values, by_index, indices)()
        theirs = peer and [peer.adopt(array) for array in (native, indices, values)]
        for store in ("clear_set", "cas"):
            yield Job(
                f"{pattern} scatter, {store}",
                lambda store=store: pk.scatter(packed, indices, values, store=store, overflow="wrap", mode="drop"),
                lambda _: agree(packed, native, pk.int8),
                goal if pattern == "random" else "0.7x",
                numba_int8=launcher(scatter_kernel, indices, values, native),
                peer=peer and (lambda: operator.setitem(*theirs)),
            )
        if pattern == "random":
            yield Job(
                "random gather",
                lambda: pk.gather(packed, indices, mode="drop"),
                lambda r: agree(r, gathered, pk.int8),
                goal,
                numba_int8=launcher(gather_kernel, gathered, native, indices),
                peer=peer and (lambda: theirs[0][theirs[1]]),
            )

    for pattern, indices in patterns.items():
        yield from jobs(pattern, indices)


def copy_rate(byte_count, timer):
    """Bytes read and written in a millisecond by the faster of the driver and a plain kernel."""
    source = random_array(byte_count // 8, np.int64, 0, 1 << 40, seed=0)
    target = cuda.device_array_like(source)
    by_driver = timer(lambda: target.copy_to_device(source, stream=cuda.default_stream()))
    by_kernel = timer(launcher(copy_kernel, target, source))
    return 2 * byte_count / min(by_driver, by_kernel)


def report(title, jobs, timer, copy_bytes_per_ms, peer_name):
    """Print a table, and give the number of wrong results."""
    print(f"\n{title}\n\n| Job | ms | Of copy | Against Numba int8 | Against {peer_name} | Goal |")
    print("| --- " * 6 + "|")
    wrong = 0
    for job in jobs:
        time = timer(job.packed)
        share = f"{job.bytes_moved / time / copy_bytes_per_ms:.0%}" if job.bytes_moved else ""
        ratios = [f"{timer(rival) / time:.2f}x" if rival else "" for rival in (job.numba_int8, job.peer)]
        right = job.is_right(job.packed())
        wrong += not right
        name = job.name if right else f"{job.name}: WRONG RESULT"
        print(f"| {name} | {time:.3f} | {share} | {' | '.join(ratios)} | {job.goal} |", flush=True)
    return wrong


def run(cache_bytes, large, index_count, peer, batches=7, calls_per_batch=10):
    """Give the number of wrong results."""

    def timer(call):
        return milliseconds(call, batches, calls_per_batch)

    rate = copy_rate(large // 2, timer)
    print(f"A copy reads and writes {rate / 1e6:.0f} GB/s in all. The L2 cache has {cache_bytes:,} bytes.")
    small, between = cache_bytes // 4, cache_bytes * 5 // 4
    tables = {
        f"{large:,} elements, beyond the cache": bulk_jobs(large, peer),
        f"{small:,} elements, within the cache, where the goals do not apply": bulk_jobs(small, peer),
        f"{index_count:,} indices into {large:,} int4": indexed_jobs(large, index_count, "0.7x", peer),
        f"{index_count:,} indices into {between:,} int4, cached only if packed": indexed_jobs(
            between, index_count, "1.2x", peer
        ),
    }
    peer_name = peer.name if peer else "no peer"
    return sum(report(title, jobs, timer, rate, peer_name) for title, jobs in tables.items())


def find_peer():
    if importlib.util.find_spec("cupy"):
        import cupy

        return Peer(f"CuPy {cupy.__version__}", cupy.asarray, cupy.packbits)
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return Peer(f"PyTorch {torch.__version__}", lambda array: torch.as_tensor(array, device="cuda"))
    return None


def main():
    pk.zeros(1, pk.int4, device="cuda")  # This says what is missing, if anything is.
    device, peer = cuda.get_current_device(), find_peer()
    versions = [f"{module.__name__} {module.__version__}" for module in (pk, np, numba)]
    print(f"{device.name}; {', '.join(versions)}")
    # The arrays of the largest table, with their results and checks, take about 12 bytes an element.
    large = min(1 << 32, 1 << (cuda.current_context().get_memory_info().free // 16).bit_length() - 1)
    wrong = run(device.L2_CACHE_SIZE, large, min(1 << 26, large // 16), peer)
    sys.exit(f"{wrong} results were wrong" if wrong else 0)


if __name__ == "__main__":
    main()
