"""Turns pytest-benchmark's timings into a Markdown table of ratios."""

from packedarray._bench.survey import format_seconds

COLUMNS = [(28, "all cores"), (28, "one thread"), (20, "all cores"), (20, "one thread")]


def pytest_terminal_summary(terminalreporter, config):
    rows = {}
    for run in config._benchmarksession.benchmarks:
        info = run.extra_info
        if "peer" in info:
            key = info["job"], info["dtype"], info["peer"], info["goal"]
            rows.setdefault(key, {})[info["power"], info["side"]] = run.stats.min
    if not rows:
        return
    write = terminalreporter.write_line
    write("\nSpeed-up is the peer's best time over ours. Bold is below the goal, which is for 2^28 on all cores.\n")
    write("| Job | dtype | Peer | Goal | Our time | 2^28 | 2^28, one thread | 2^20 | 2^20, one thread |")
    write("| --- " * 3 + "| ---: " * 6 + "|")
    for (job, dtype, peer, goal), times in rows.items():
        ratios = [
            times[power, "peer"] / times[power, side] if {(power, "peer"), (power, side)} <= times.keys() else None
            for power, side in COLUMNS
        ]
        cells = ["" if ratio is None else f"{ratio:.2f}" for ratio in ratios]
        if ratios[0] is not None and ratios[0] < goal:
            cells[0] = f"**{cells[0]}**"
        ours = format_seconds(times[COLUMNS[0]]) if COLUMNS[0] in times else ""
        write("| " + " | ".join([f"`{job}`" if "[" in job else job, dtype, peer, f"{goal:g}", ours, *cells]) + " |")
