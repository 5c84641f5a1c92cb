"""Hunts for performance cliffs in seeded random programs. The exit status is 1 if it finds any.

No plan may be slower than one kernel for each op; appending a cheap op may add only that op's cost; equivalent
spellings must take the same time; and ten times the size may cost no more than the math does. Each has a tolerance of
15%. Times are those predicted for an H100 at real sizes, or with `--cpu` those measured here, at smaller sizes.
"""

import argparse
import gc
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "examples"))

import tkdsl as tk
from benchmarks.cliff_hunter.pricing import Predicted, Timed
from benchmarks.cliff_hunter.programs import CPU_LIMITS, GPU_LIMITS, draw
from benchmarks.cliff_hunter.properties import PROPERTIES, Finding, hunt
from benchmarks.time_limit import OutOfTime, time_limit
from tkdsl.lowering.pass_manager import room_for_passes

MOST_SECONDS = 60  # of CPU time, for a program and its relatives


def seeds_in(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "seeds", nargs="*", type=seeds_in, default=[range(100)], help="such as 7 or 0-1999 (default: 0-99)"
    )
    parser.add_argument("--cpu", action="store_true", help="time the CPU back end, which needs a quiet machine")
    parser.add_argument("--seconds", type=float, default=0.1, help="of timing for each program (default: %(default)s)")
    parser.add_argument("--only", action="append", choices=list(PROPERTIES), help="check only this property")
    parser.add_argument("--brief", action="store_true", help="print a line for each finding, without its programs")
    return parser.parse_args(arguments)


def findings_of(seed, options):
    program, names = draw(seed, CPU_LIMITS if options.cpu else GPU_LIMITS), options.only or list(PROPERTIES)
    price = Timed(options.seconds) if options.cpu else Predicted()
    try:
        with time_limit(MOST_SECONDS), room_for_passes():
            found = list(hunt(program, seed, price, names))
        if found and options.cpu:  # A finding that does not repeat was noise.
            found = list(hunt(program, seed, price, [finding.property for finding in found]))
    except (tk.Error, OutOfTime) as error:
        return [Finding("refused", float("inf"), f"{program}# {error}")]
    return found


def main(arguments=None):
    options, counts, start = parse_options(arguments), Counter(), time.process_time()
    seeds = [seed for each in options.seeds for seed in each]
    with warnings.catch_warnings(action="ignore", category=tk.PerformanceWarning):
        for seed in seeds:
            for finding in findings_of(seed, options):
                counts[finding.property] += 1
                print(f"seed {seed}: {finding.property}, {finding.ratio:.2f} times its bound", flush=True)
                if not options.brief:
                    print(finding.account, end="\n\n", flush=True)
    found = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"
    print(f"{len(seeds):,} programs in {time.process_time() - start:.0f} s of CPU time: found {found}")
    return int(bool(counts))


if __name__ == "__main__":
    gc.freeze()  # Collections need not visit the modules.
    sys.exit(main())
