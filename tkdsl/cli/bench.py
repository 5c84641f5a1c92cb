"""Time a kernel, on .npy files or random inputs: its first call, and then its best and median."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable

from tkdsl.cli.calls import CommandCall
from tkdsl.cli.options import add_call_arguments, seconds
from tkdsl.cli.target import load_target
from tkdsl.runtime.backends import default_name
from tkdsl.runtime.durations import spell_seconds

LEAST_SAMPLES = 3
SHORTEST_SAMPLE = 1e-3  # seconds; quicker calls are timed in batches


def configure(parser: argparse.ArgumentParser) -> None:
    add_call_arguments(parser)
    parser.add_argument("--seconds", type=seconds, default=1.0, help="how long to go on timing (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the figures, in seconds, as JSON")


def run(options: argparse.Namespace) -> None:
    call = CommandCall(load_target(options), options, options.backend or default_name(on_device=False))
    kernel, arguments, constants = call.kernel, call.arguments, call.constants

    def time_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            kernel(*arguments, **constants)
        if call.backend == "cuda":
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
        return (time.perf_counter() - start) / calls

    first = time_of(1)
    samples = _sample(time_of, options.seconds)
    best, median = min(samples), statistics.median(samples)
    if options.json:
        figures = {"first": first, "best": best, "median": median}
        print(json.dumps({"kernel": kernel.__name__, "backend": call.backend, "inputs": call.spelt_inputs, **figures}))
        return
    print(call)
    print(f"first call {spell_seconds(first)}, with compiling or loading from the cache")
    print(f"best {spell_seconds(best)}, median {spell_seconds(median)}, of {len(samples)} samples")


def _sample(time_of: Callable[[int], float], budget: float) -> list[float]:
    batch, end = math.ceil(SHORTEST_SAMPLE / max(time_of(1), 1e-7)), time.perf_counter() + budget
    samples: list[float] = []
    while len(samples) < LEAST_SAMPLES or time.perf_counter() < end:
        samples.append(time_of(batch))
    return samples
