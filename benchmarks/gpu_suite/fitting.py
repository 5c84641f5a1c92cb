"""Fits the cost model's constants to measured times, by least squares on the logarithms of both."""

import math
import sys
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

import tkdsl as tk
from benchmarks.gpu_suite.building import priced_launches
from benchmarks.gpu_suite.entries import OURS, RUNNER_UP
from benchmarks.gpu_suite.microbenchmarks import constants_from
from benchmarks.gpu_suite.models import MODELS
from benchmarks.gpu_suite.workloads import WORKLOADS
from tkdsl.lowering.gpu.scheduler.cost_model import estimate
from tkdsl.lowering.gpu.targets import find_machine

_FROM_THE_DRIVER = ("card", "multiprocessors", "l2_bytes", "dram_bytes_per_second")
FITTED = (
    "gigahertz",
    "boost",
    "dram_bytes_per_second",
    "l2_rate",
    "load_latency",
    "launch_seconds",
    "barrier_cycles",
    "mma_latency",
    "iteration_instructions",
    "block_cycles",
    "pipeline_cycles",
    "cluster_cost",
    "imperfect_overlap",
    "crowded_mmas",
    "unordered_warpgroups",
    "skipped_rescalings",
)
# How much it costs to leave a starting value, against an error of the same ratio in one time.
_MEASURED_PULL, _ASSUMED_PULL = 0.3, 0.03
_OUTLIER = 0.15  # larger errors count only linearly: no constant mends a workload that the model misreads
_ITERATIONS, _PROBE, _LONGEST_STEP = 12, 0.02, 0.7


class Timing(NamedTuple):
    workload: str
    seconds: float
    launches: list

    def predicted(self, machine):
        """Of the whole call, as it was timed: a grid may start many times, after a memset, or overlap the last."""
        return sum(
            launch.starts * estimate(launch.choice.footprint, launch.choice.schedule, machine).cost + launch.gaps
            for launch in self.launches
        )


def machine_in(report):
    """The card that was measured, with the constants that the model has today."""
    card = report["machine"]
    return replace(find_machine(card["arch"]), **{name: card[name] for name in _FROM_THE_DRIVER})


def timings_in(report, machine):
    inputs = lru_cache(maxsize=1)(lambda name, sizes: WORKLOADS[name].make(*sizes))
    for record in report["results"]:
        if record["implementation"] not in (OURS, RUNNER_UP) or record.get("microseconds", 0) <= 0:
            continue
        if (name := record["workload"]) in MODELS:  # Its kernels' schedules are not recorded.
            continue
        if name not in WORKLOADS:
            print(f"left out, since it is no longer a workload: {name}", file=sys.stderr)
            continue
        if WORKLOADS[name].gradient or WORKLOADS[name].has_lists:  # Its schedule cannot be pinned.
            continue
        try:
            bound = WORKLOADS[name].kernel.on("sim", arch=machine.arch, schedule=record["schedule"])
            priced = priced_launches(bound, inputs(name, tuple(record["sizes"])), WORKLOADS[name].constants, machine)
        except tk.Error as error:
            print(f"left out, since its schedule no longer applies: {name}: {error.message}", file=sys.stderr)
            continue
        # The model can only guess the length of a loop that depends on data.
        if not any(launch.choice.footprint.analysis.follows_data for launch in priced):
            yield Timing(name, record["microseconds"] / 1e6, priced)


def _errors(timings, machine):
    return np.log([timing.predicted(machine) / timing.seconds for timing in timings])


def fit(timings, start, measured=()):
    """Gauss-Newton, with each constant held near its value in `start`, and more firmly if it was `measured`."""
    pulls = np.array([_MEASURED_PULL if name in measured else _ASSUMED_PULL for name in FITTED])

    def machine_at(shifts):
        return replace(start, **{name: getattr(start, name) * math.exp(s) for name, s in zip(FITTED, shifts)})

    def residuals(shifts):
        errors = _errors(timings, machine_at(shifts))
        return np.concatenate([errors / (1 + (errors / _OUTLIER) ** 2) ** 0.25, pulls * shifts])

    shifts = np.zeros(len(FITTED))
    for _ in range(_ITERATIONS):
        here = residuals(shifts)
        slopes = np.stack([(residuals(shifts + probe) - here) / _PROBE for probe in _PROBE * np.eye(len(FITTED))], 1)
        step = np.linalg.lstsq(slopes, -here)[0]
        step *= _LONGEST_STEP / max(np.abs(step).max(), _LONGEST_STEP)
        tries = (shifts + step / 2**halvings for halvings in range(5))
        better = next((t for t in tries if np.linalg.norm(residuals(t)) < 0.999 * np.linalg.norm(here)), None)
        if better is None:
            break
        shifts = better
    return machine_at(shifts)


def _held_out_errors(timings, start, measured):
    """Each half of the examples is predicted by a fit to the other half."""
    examples = list(dict.fromkeys(WORKLOADS[timing.workload].example for timing in timings))
    errors = np.empty(len(timings))
    for half in (examples[::2], examples[1::2]):
        held = np.array([WORKLOADS[timing.workload].example in half for timing in timings])
        fitted = fit([timing for timing, out in zip(timings, held) if not out], start, measured)
        errors[held] = _errors(timings, fitted)[held]
    return errors


def _regret(timings, errors):
    """At worst, how much slower the schedule that the model prefers is than the fastest that was timed."""
    by_workload = {}
    for timing, error in zip(timings, errors):
        by_workload.setdefault(timing.workload, []).append((timing.seconds * math.exp(error), timing.seconds))
    return max(min(pairs)[1] / min(seconds for _, seconds in pairs) - 1 for pairs in by_workload.values())


def describe_fit(timings, machine, microbenchmarks):
    measured = constants_from(microbenchmarks, machine)
    start = replace(machine, **measured)
    fitted = fit(timings, start, measured)
    rows = {"before": _errors(timings, machine), "microbenchmarks only": _errors(timings, start)}
    rows |= {
        "after": _errors(timings, fitted),
        "after, on held-out examples": _held_out_errors(timings, start, measured),
    }
    lines = [f"{machine.card}: {len(timings)} times", "", f"{'constant':24}{'before':>12}{'measured':>12}{'after':>12}"]
    for name in FITTED:
        between = f"{measured[name]:.4g}" if name in measured else "-"
        lines.append(f"{name:24}{getattr(machine, name):12.4g}{between:>12}{getattr(fitted, name):12.4g}")
    lines += ["", f"{'error of the predictions':28}{'median':>9}{'mean':>9}{'worst':>9}{'costliest choice':>18}"]
    for label, errors in rows.items():
        figures = (math.expm1(statistic(np.abs(errors))) for statistic in (np.median, np.mean, np.max))
        lines.append(f"{label:28}{''.join(f'{x:9.1%}' for x in figures)}{_regret(timings, errors):18.1%}")
    worst = sorted(zip(timings, rows["after"]), key=lambda pair: -abs(pair[1]))[:5]
    lines += ["", "furthest off after the fit, as predicted over measured:"]
    return "\n".join([*lines, *(f"  {timing.workload}: {math.exp(error):.2f}" for timing, error in worst)])
