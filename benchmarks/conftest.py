"""Turns pytest-benchmark's timings into ratios: all in a CSV file, and those for 2^28 elements on the terminal."""

from benchmarks.tables import write_csv

HEADER = ["job", "dtype", "peer", "elements", "threads", "our seconds", "peer's seconds", "speedup"]


def pytest_terminal_summary(terminalreporter, config):
    times = {}
    for run in config._benchmarksession.benchmarks:
        if "peer" in (info := run.extra_info):
            key = info["job"], info["dtype"], info["peer"], 1 << info["power"]
            times.setdefault(key, {})[info["side"]] = run.stats.min
    rows = [
        (*key, side, seconds, sides["peer"], round(sides["peer"] / seconds, 2))
        for key, sides in times.items()
        for side, seconds in sides.items()
        if side != "peer" and "peer" in sides
    ]
    for job, dtype, peer, size, side, _, _, speedup in rows:
        if size == 1 << 28:
            terminalreporter.write_line(f"{speedup:7.2f}  {job}, {dtype}, {side}, beside {peer}")
    if rows:
        terminalreporter.write_line(
            f"Each is the peer's best time over ours. All are in {write_csv('jobs', HEADER, rows)}"
        )
