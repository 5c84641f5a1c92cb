"""Times tkdsl's cpu back end beside NumPy, torch and Numba, and prints Markdown tables of the ratios.

Every library gets the same threads and its best settings, a row's timings are interleaved, and each result is checked.
A ratio above 1 means that tkdsl is the faster. With one thread, times are that thread's own, not the wall clock's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import conditions

HERE = Path(__file__).resolve().parent
GROUPS = (
    "matmul",
    "bfloat16",
    "int4",
    "attention",
    "masks",
    "rows",
    "fft",
    "sorting",
    "contractions",
    "lists",
    "threads",
    "latency",
    "fused",
)


def measure(group, threads, seconds, only):
    """In a new process, because the libraries read their settings once. The cache starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, HERE / "cpu_rows.py", group, str(seconds), only]
        output = subprocess.check_output(command, env=conditions.environment(threads) | {"TKDSL_CACHE_DIR": cache})
    return [json.loads(line) for line in output.splitlines()]


def spell(seconds):
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-4 else f"{seconds * 1e3:.1f} ms"


def compared(row):
    """A line of the table, and the ratio that the target is about."""
    ours, flops, targets = row["times"]["tkdsl"], row.get("flops"), row.get("targets", {})
    ratios = {peer: seconds / ours for peer, seconds in row["times"].items() if peer != "tkdsl"}
    against = ", ".join(f"{peer} {ratio:.2f}" for peer, ratio in ratios.items())
    wanted = ", ".join(f"{peer} {least:.2f}" for peer, least in targets.items())
    holds = all(ratios[peer] >= least for peer, least in targets.items())
    speed = spell(ours) + (f", {flops / ours / 1e9:.0f} GFLOP/s" if flops else "")
    return [row["name"], speed, against, wanted, "" if not targets else "yes" if holds else "**no**"], ratios


def scaling(seconds, only):
    one, two = (measure("threads", threads, seconds, only) for threads in (1, 2))
    for alone, paired in zip(one, two):
        gains = {name: alone["times"][name] / paired["times"][name] for name in alone["times"]}
        ours, theirs = gains.values()
        name, ratio = f"{alone['name']}, two threads against one", ours / theirs
        line = [name, f"gain {ours:.2f}", f"NumPy matmul's gain of {theirs:.2f}: {ratio:.2f}", "1.00"]
        yield [*line, "yes" if ratio >= 1 else "**no**"], {"NumPy matmul's gain": ratio}


def latency(threads, only):
    for row in measure("latency", threads, 0, only):
        limit = row["limit"]
        verdict = "" if limit is None else "yes" if row["seconds"] <= limit else "**no**"
        yield [row["name"], spell(row["seconds"]), "", spell(limit) if limit else "", verdict], {}


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer in dict.fromkeys(peer for ratios in rows.values() for peer in ratios):
        points = [(ratios[peer], y) for y, ratios in enumerate(rows.values()) if peer in ratios]
        axes.scatter(*zip(*points), label=peer, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlim=(0, None), xlabel="speed of tkdsl over that of the peer")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--only", default="", metavar="TEXT", help="just the rows whose name contains this")
    parser.add_argument("--threads", type=int, default=conditions.default_threads())
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each row, at least")
    parser.add_argument("--plot", default="cpu.png", metavar="FILE", help="where to draw (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    groups, plotted, start = options.groups or GROUPS, {}, time.perf_counter()
    ranges = defaultdict(list)
    print(conditions.describe(options.threads, "numpy", "torch"), "Ratios are tkdsl's speed over the peer's.\n")
    print("| Work | tkdsl | Ratio to | Target | Holds |\n|---|---|---|---|---|")
    for group in (group for group in groups if group != "fused"):
        if group == "threads":
            lines = scaling(options.seconds, options.only) if options.threads > 1 else ()
        elif group == "latency":
            lines = latency(options.threads, options.only)
        else:
            lines = map(compared, measure(group, options.threads, options.seconds, options.only))
        for line, ratios in lines:
            print(f"| {' | '.join(line)} |", flush=True)
            plotted |= {line[0]: ratios} if ratios else {}
            for peer, ratio in ratios.items():
                ranges[group, peer].append(ratio)
    if plotted:
        print("\n| Group | Peer | All of its ratios |\n|---|---|---|")
        for (group, peer), ratios in ranges.items():
            print(f"| {group} | {peer} | {conditions.spell_range(ratios)} |")
        draw(plotted, options.plot)
        print(f"drew {options.plot} after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if "fused" in groups and not options.only:
        print(flush=True)
        subprocess.run([sys.executable, HERE / "fused.py"], env=conditions.environment(options.threads), check=True)


if __name__ == "__main__":
    main()
