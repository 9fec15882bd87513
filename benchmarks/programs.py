"""Whole programs as people write them: a prime sieve beside bitarray, and an agent model beside NumPy."""

import math
import time

import numpy as np
from bitarray import bitarray

import packedarray as pk

SIEVE_LIMIT, AGENTS, STEPS, GROUPS = 10**8, 10**5, 10, 12


def sieve(flags):
    flags[:2] = False
    for p in range(2, math.isqrt(len(flags)) + 1):
        if flags[p]:
            flags[p * p :: p] = False
    return flags


def all_set():
    flags = bitarray(SIEVE_LIMIT)
    flags.setall(True)
    return flags


def agent_model(make, luck):
    """Agents of several groups fall ill, recover and lose their immunity: about 250 small operations a step."""
    group, age = make(np.arange(AGENTS) % GROUPS, "uint4"), make(np.arange(AGENTS) * 7 % 8, "uint3")
    state, days = make(luck[0] < 0.02, "uint2"), make(np.zeros(AGENTS), "uint4")
    draws, history = [make(row * 16, "uint4") for row in luck], []
    start = time.perf_counter()
    for step in range(STEPS):
        chance = draws[step % len(draws)]
        sick = state == 1
        exposed = np.roll(sick, 1) | np.roll(sick, -1)
        for k in range(GROUPS):
            members = group == k
            ill = sick & members
            count = np.count_nonzero(ill)
            at_risk = members & (state == 0) & (exposed | (chance == 0))
            caught = at_risk & (chance < 4 + int(count) % 8) & ~(age > 6)
            state[caught] = 1
            healed = ill & (days > 3)
            state[healed] = 2
            history.append((count, healed.any(), np.count_nonzero(members & (state == 2))))
        days = np.where(sick, np.minimum(days, 14) + 1, 0)
        state[(state == 2) & (chance == 15)] = 0
        history.append((state.sum(), days.max(), np.count_nonzero(state == 0)))
    return time.perf_counter() - start, history


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def compare(name, ours, theirs, rounds):
    """Each side gives its seconds and its result."""
    runs = [(ours(), theirs()) for _ in range(rounds)]
    if any(a[1] != b[1] for a, b in runs):
        raise SystemExit(f"the results differ for {name}")
    mine, peers = (min(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
    print(f"{name}: {mine * 1e3:.1f} ms beside {peers * 1e3:.1f} ms, {peers / mine:.2f}x")


def main():
    luck = np.random.default_rng(0).random((4, AGENTS))
    for threads in sorted({pk.get_num_threads(), 1}, reverse=True):
        pk.set_num_threads(threads)
        compare(
            f"sieve to 10^8 beside bitarray, threads: {threads}",
            lambda: timed(lambda: sieve(pk.ones(SIEVE_LIMIT, pk.bool_)).sum()),
            lambda: timed(lambda: sieve(all_set()).count()),
            3,
        )
    compare(
        "agent model beside NumPy, threads: 1",
        lambda: agent_model(lambda values, name: pk.asarray(values, name), luck),
        lambda: agent_model(lambda values, name: values.astype(np.uint8), luck),
        5,
    )


if __name__ == "__main__":
    main()
