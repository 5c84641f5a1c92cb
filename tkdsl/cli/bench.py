"""Time a kernel, on .npy files or random inputs: its first call, and then its best and median."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable

from tkdsl.cli.inputs import add_call_arguments, bind_backend, describe, for_backend, make_inputs, seconds
from tkdsl.cli.target import load_target
from tkdsl.runtime.durations import spell_seconds

LEAST_SAMPLES = 3
SHORTEST_SAMPLE = 1e-3  # seconds; quicker calls are timed in batches


def configure(parser: argparse.ArgumentParser) -> None:
    add_call_arguments(parser)
    parser.add_argument("--seconds", type=seconds, default=1.0, help="how long to go on timing (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the figures, in seconds, as JSON")


def run(options: argparse.Namespace) -> None:
    target = load_target(options)
    backend, kernel = bind_backend(target, options)
    inputs = make_inputs(target, options.inputs, options.seed)
    arguments = for_backend(inputs, backend)

    def time_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            kernel(*arguments, **target.constants)
        if backend == "cuda":
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
        return (time.perf_counter() - start) / calls

    first = time_of(1)
    samples = _sample(time_of, options.seconds)
    figures = {"first": first, "best": min(samples), "median": statistics.median(samples)}
    listed = {name: describe(item) for name, item in inputs.items()}
    if options.json:
        print(json.dumps({"kernel": target.kernel.__name__, "backend": backend, "inputs": listed, **figures}))
        return
    print(f"{target.kernel.__name__}({', '.join(f'{name}: {text}' for name, text in listed.items())}) on {backend}")
    print(f"first call {spell_seconds(first)}, with compiling or loading from the cache")
    print(
        f"best {spell_seconds(figures['best'])}, median {spell_seconds(figures['median'])}, of {len(samples)} samples"
    )


def _sample(time_of: Callable[[int], float], budget: float) -> list[float]:
    batch, end = math.ceil(SHORTEST_SAMPLE / max(time_of(1), 1e-7)), time.perf_counter() + budget
    samples: list[float] = []
    while len(samples) < LEAST_SAMPLES or time.perf_counter() < end:
        samples.append(time_of(batch))
    return samples
