"""Run many random programs, and shrink one of each kind of fault.

python -m tests.random.sweep 0 5000 tile scheduled
"""

import argparse
import copy
import gc
import os
import re
import signal
import time
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import replace
from itertools import takewhile

import tkdsl as tk
from tests.random.cases import BACK_ENDS, STAGES, kind_of
from tests.random.generator import Program
from tkdsl.errors import InternalError

LOST = "crashed or too slow"
PATIENCE = 120  # CPU seconds for one program on one target


def check(case, target, expected=None):
    """Raise any fault, or else say how it went. A schedule drawn blind may be refused, and so may a huge tile."""
    try:
        case.check(target, expected)
    except (tk.CompileError, tk.ArgumentError) as error:
        if target == "cpu" or isinstance(error, InternalError):
            raise
        if case.schedule:
            return check(replace(case, schedule=None), target, expected).replace("agrees", "agrees, unscheduled")
        if "bytes of shared memory" not in error.message:
            raise
        return "refused for its size"
    return "agrees"


def attempt(case, targets):
    """By target, the outcome, and the message of a fault."""
    outcomes, expected = {}, None
    for target in ("interpreter", *targets):
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)  # which kills the process, even within a C library
        try:
            if expected:
                outcomes[target] = check(case, target, expected), None
            else:
                expected = case.run(target)
        except Exception as error:
            outcomes[target] = kind_of(error), str(error).strip()
            if not expected:
                break
    return outcomes


class Worker:
    """A process of its own, so that a crash or an endless compile loses only one program."""

    def __init__(self):
        self.start()

    def start(self):
        self.pool = ProcessPoolExecutor(1, initializer=gc.set_threshold, initargs=(100_000, 50, 50))

    def attempt(self, case, targets):
        try:
            return self.pool.submit(attempt, case, targets).result()
        except BrokenProcessPool:
            self.start()
            return {" or ".join(targets): (LOST, "")}


def simplifications(program):
    """Programs with one thing less. Those that are no longer valid will not show the fault."""

    def changed(**changes):
        other = copy.copy(program)
        vars(other).update(changes)
        return other

    lines, results = program.lines, program.results
    if program.schedule or program.seed is not None:
        yield changed(schedule={}, seed=None)
    for i in range(len(results)):
        yield changed(results=results[:i] + results[i + 1 :])
    for i, line in reversed(list(enumerate(lines))):
        end = next((j for j in range(i + 1, len(lines)) if lines[j].depth <= line.depth), len(lines))
        if not re.fullmatch(r"i\d+ \+= 1", line.text):  # lest a loop never end
            yield changed(lines=lines[:i] + lines[end:])
        if line.simpler:
            yield changed(lines=[*lines[:i], replace(line, text=line.simpler, simpler=None), *lines[i + 1 :]])
    if any(spec.layout not in ("aligned", "permutation", "sorted") for spec in program.inputs.values()):
        plain = {name: spec._replace(layout="aligned") for name, spec in program.inputs.items()}
        special = {name: spec for name, spec in program.inputs.items() if spec.layout in ("permutation", "sorted")}
        yield changed(inputs=plain | special)


def shrink(worker, program, target, outcome):
    """The smallest program found with this kind of fault, and its outcome."""
    position, has_shrunk = 0, False
    while True:
        candidates = list(simplifications(program))
        if position >= len(candidates):
            if not has_shrunk:
                return program, outcome
            position, has_shrunk = 0, False
            continue
        other = worker.attempt(candidates[position].case(), [target][: target != "interpreter"]).get(target, (None,))
        if other[0] == outcome[0]:
            program, outcome, has_shrunk = candidates[position], other, True
        else:
            position += 1


def sweep(seeds, targets, shrinks, seconds):
    counts, worker, deadline = Counter(), Worker(), time.monotonic() + seconds
    for seed in takewhile(lambda _: time.monotonic() < deadline, seeds):
        program = Program(seed)
        if seed % 100 == 0:
            print(f"# at seed {seed}: {dict(counts)}", flush=True)
        counts["loop-free" if program.is_loop_free else "with grids"] += 1
        outcomes = worker.attempt(program.case(), targets)
        counts.update(f"{target}: {kind}" for target, (kind, _) in outcomes.items())
        for target, (kind, message) in [item for item in outcomes.items() if item[1][1] is not None][:1]:
            print(f"# seed {seed}, {target}: {kind}: {message.partition(chr(10))[0][:150]}", flush=True)
            if kind != LOST and counts[f"{target}: {kind}"] <= shrinks:
                smallest, (_, message) = shrink(worker, program, target, (kind, message))
                print(f"{smallest.case()}\n{message[:600]}\n", flush=True)
    worker.pool.shutdown()
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("targets", nargs="*", default=STAGES + BACK_ENDS, help="those to compare with the interpreter")
    parser.add_argument("--shrink", type=int, default=1, help="how many faults of each kind to shrink")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    options = parser.parse_args()
    counts = sweep(range(options.first, options.stop), options.targets, options.shrink, options.seconds)
    for outcome, count in sorted(counts.items()):
        print(f"{count:6} {outcome}")
    print(f"{sum(os.times()[:4]):.0f} CPU seconds")
