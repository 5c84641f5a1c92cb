"""Checks the examples on a GPU, then times them beside cuBLAS, cuDNN, FlashAttention and Triton.

The exit status is 1 if any of tkdsl's kernels is wrong, fails, hangs or is not reached.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import tkdsl as tk
from benchmarks.gpu_suite import measuring
from benchmarks.gpu_suite.baselines import BASELINES
from benchmarks.gpu_suite.isolation import TASK_SECONDS, Worker
from benchmarks.gpu_suite.measuring import OURS
from benchmarks.gpu_suite.workloads import WORKLOADS
from tkdsl.backends.cuda.launcher import require_gpu
from tkdsl.cli.output import write_output


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="PREFIX", help=f"of some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rehearse", action="store_true", help="on the simulator, at small sizes, with no timings")
    parser.add_argument("--seconds", type=float, default=280, help="the time allowed in all (default: %(default)s)")
    parser.add_argument("-o", "--output", default="gpu.json", help="default: %(default)s")
    options = parser.parse_args(arguments)
    options.names = [name for name in WORKLOADS if name.startswith(tuple(options.only or [""]))]
    if not options.names:
        parser.error(f"no workload starts with {' or '.join(options.only)}; see --help")
    return options


def measure_all(worker, backend, names):
    """All of ours come first, so that it is the baselines that go without if time runs out."""
    baselines = [(name, other) for name in names for other in BASELINES.get(WORKLOADS[name].family, ())]
    for name, implementation in [(name, OURS) for name in names] + baselines:
        outcome = worker.run(TASK_SECONDS[backend], measuring.measure, backend, name, implementation)
        record = outcome.value or {"status": outcome.status, "problem": outcome.problem}
        yield {"workload": name, "implementation": implementation} | record


def as_line(record):
    figures = {"error": "error {:.1e}", "microseconds": "{:9.1f} us", "teraflops": "{:6.1f} TFLOP/s"}
    details = [form.format(record[key]) for key, form in figures.items() if record.get(key) is not None]
    details += record.get("problem", "").strip().splitlines()[-1:]
    return f"{record['workload']:30}{record['implementation']:12}{record['status']:13}{'  '.join(details)}"


def main(arguments=None):
    options = parse_options(arguments)
    backend = "sim" if options.rehearse else "cuda"
    if not options.rehearse:
        require_gpu()
    with Worker(options.seconds) as worker:
        machine = worker.run(TASK_SECONDS[backend], measuring.describe, backend)
        report = {"rehearsal": options.rehearse, **(machine.value or {"problem": machine.problem}), "results": []}
        for record in measure_all(worker, backend, options.names):
            print(as_line(record), flush=True)
            report["results"].append(record)
            # Written each time, so that an interruption loses little.
            write_output(options.output, json.dumps(report, indent=1))
    print(f"wrote {options.output}")
    return int(any(r["status"] != "ok" for r in report["results"] if r["implementation"] == OURS))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tk.Error as error:
        sys.exit(f"error: {error}\n(`--rehearse` runs this benchmark without a GPU)")
