"""`kernel.tune`: times the scheduler's shortlist on the real device, and keeps the winner."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from tkdsl.backends.interface import View
from tkdsl.errors import ArgumentError, CompileError
from tkdsl.lowering.cliffs import collect_cliffs
from tkdsl.lowering.schedule.files import as_fields, check_origin, format_schedules
from tkdsl.lowering.schedule.schedule import Pins
from tkdsl.runtime.dispatch import Compiling
from tkdsl.runtime.tuning_bench import Bench, Outputs
from tkdsl.runtime.tuning_devices import device_of
from tkdsl.runtime.tuning_records import family_of, pinned, remember, target_of
from tkdsl.runtime.variants import Variant
from tkdsl.saving import save_file

if TYPE_CHECKING:
    from tkdsl.runtime.kernel import Kernel

SAMPLE_SECONDS = 2e-3  # quicker calls are timed in batches
FIRST_SAMPLES = 3  # so that one bad moment does not rule a quick candidate out
ROUNDS = 9  # of timing the leaders in turn, so that a drifting clock or a busy moment favours none
EXPLORING = 0.8  # of the budget goes on new candidates, and the rest on those rounds
CONTENDING = 1.5  # times the best time
WORTHWHILE = 0.98  # of the first choice's time; anything closer is noise


@dataclass(frozen=True)
class Options:
    seconds: float = 30
    candidates: int = 12
    progress: bool | None = None  # by default, on a terminal

    def __post_init__(self) -> None:
        if not isinstance(self.seconds, int | float) or not self.seconds >= 0:
            raise ArgumentError(f"the time budget is {self.seconds!r}", hint="give a number of seconds, 0 or more")
        if not isinstance(self.candidates, int) or self.candidates < 1:
            raise ArgumentError(f"the number of candidates is {self.candidates!r}", hint="give a positive integer")


@dataclass(eq=False)
class Trial:
    """One candidate: its measured seconds for each call, or why it was turned down."""

    schedule: Pins
    samples: list[float] = field(default_factory=list)
    problem: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.samples else math.inf


@dataclass(frozen=True)
class Tuning:
    """What `kernel.tune` found. `trials` are in the scheduler's order, so the first is what an untuned call runs."""

    kernel: str
    target: str
    trials: list[Trial]
    winner: Trial

    @property
    def schedule(self) -> Pins:
        return self.winner.schedule

    @property
    def seconds(self) -> float:
        return self.winner.seconds

    def to_json(self) -> str:
        """The winner, as the text of a schedule file."""
        return format_schedules(self.schedule, kernel=self.kernel, target=self.target)

    def save(self, path: str | os.PathLike[str]) -> None:
        save_file(path, self.to_json().encode())

    def to_dict(self) -> dict[str, Any]:
        trials = [
            {
                "launches": [*map(as_fields, t.schedule)],
                "seconds": t.seconds if t.samples else None,
                "problem": t.problem,
            }
            for t in self.trials
        ]
        return {
            "kernel": self.kernel,
            "target": self.target,
            "winner": self.trials.index(self.winner),
            "trials": trials,
        }

    def __str__(self) -> str:
        scale, unit = _unit_for(self.seconds)
        gain = self.trials[0].seconds / self.seconds
        verdict = f"the winner is {gain:.2f} times as fast as" if gain > 1 else "nothing clearly beats"
        if not any(trial.samples for trial in self.trials[1:]):
            verdict = "nothing else was timed, which leaves"
        lines = [f"{self.kernel} on {self.target}, measured: {verdict} the scheduler's first choice"]
        for trial in self.trials:
            outcome = f"{trial.seconds * scale:,.2f} {unit}" if trial.samples else "-"
            schedules = " | ".join(str(schedule) or "nothing to choose" for schedule in trial.schedule)
            problem = f" ({trial.problem})" if trial.problem else ""
            lines.append(f"{'*' if trial is self.winner else ' '} {outcome:>12}  {schedules}{problem}")
        return "\n".join(lines)


def _unit_for(seconds: float) -> tuple[float, str]:
    return (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")


def spell_seconds(seconds: float) -> str:
    scale, unit = _unit_for(seconds)
    return f"{seconds * scale:.4g} {unit}"


def tune(kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tuning:
    """Keywords that the kernel has no parameter for are `Options`."""
    names = {item.name for item in fields(Options)} - kernel._signature.parameters.keys()
    options = Options(**{name: value for name, value in kwargs.items() if name in names})
    return tune_with(options, kernel, args, {name: value for name, value in kwargs.items() if name not in names})


def tune_with(options: Options, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Tuning:
    deadline = time.monotonic() + options.seconds
    with Compiling.lock:
        parsed, given, backend = kernel._prepare(args, kwargs)
    if not (backend.on_device or target_of(backend) == "cpu"):
        hint = 'tune on "cpu" or "cuda": leave out `.on(...)`, and unset TKDSL_BACKEND'
        raise ArgumentError("the time of an interpreter or a simulator says nothing of a real device", hint=hint)
    check_origin(backend.pins, kernel.__name__, target := target_of(backend))  # type: ignore[attr-defined]

    def build(pins: Pins) -> Variant:
        with Compiling.lock, collect_cliffs(strict=False):
            variant = kernel._prepare(args, kwargs)[0]
            variant.executable = pinned(backend, pins).build(variant.function, variant.formals.assumptions)
        return variant

    with device_of([item for item in given if isinstance(item, View)], backend.on_device) as device:
        bench = Bench(device, parsed, given)
        with Compiling.lock, collect_cliffs(strict=False):
            family = family_of(backend, parsed.function)
            shortlist = backend.shortlist(parsed.function, parsed.formals.assumptions, options.candidates)  # type: ignore[attr-defined]
        trials, hidden = [Trial(pins) for pins in shortlist], None if options.progress is None else not options.progress
        with tqdm(total=len(trials) + ROUNDS, desc=f"tuning {kernel.__name__}", leave=False, disable=hidden) as bar:
            race = _Race(bench, bar.update)
            race.explore(trials, build, deadline - (1 - EXPLORING) * options.seconds)
            winner = race.finish(deadline)
    built = race.entrants[winner]
    with Compiling.lock:
        remember(family, built.function, built.formals.assumptions, winner.schedule)
        kernel._forget()
    return Tuning(kernel.__name__, target or "", trials, winner)


class _Race:
    def __init__(self, bench: Bench, advance: Callable[[], Any]) -> None:
        self.bench, self.advance = bench, advance
        self.entrants: dict[Trial, Variant] = {}

    def explore(self, trials: list[Trial], build: Callable[[Pins], Variant], deadline: float) -> None:
        """The first choice always runs: the others must agree with it."""
        trusted: Outputs = {}
        for trial in trials:
            if self.entrants and time.monotonic() >= deadline:
                trial.problem = "not tried: out of time"
                continue
            try:
                variant = build(trial.schedule)
            except (ArgumentError, CompileError) as error:
                if not self.entrants:
                    raise
                trial.problem = f"does not compile: {error.message}"
            else:
                outputs = self.bench.outputs_of(variant)
                if fault := self.bench.disagreement(outputs, trusted):
                    trial.problem = f"rejected: {fault}"
                else:
                    trusted, self.entrants[trial] = trusted or outputs, variant
                    once = self.bench.seconds_of(variant, 1)
                    for _ in range(FIRST_SAMPLES if once < 10 * SAMPLE_SECONDS else 1):
                        self._sample(trial, once)
            self.advance()

    def finish(self, deadline: float) -> Trial:
        first = next(iter(self.entrants))
        for _ in range(ROUNDS):
            fastest = min(min(trial.samples) for trial in self.entrants)
            for trial in self.entrants:
                if (trial is first or min(trial.samples) <= CONTENDING * fastest) and time.monotonic() < deadline:
                    self._sample(trial, trial.seconds)
            self.advance()
        best = min(self.entrants, key=lambda trial: trial.seconds)
        return best if best.seconds < WORTHWHILE * first.seconds else first

    def _sample(self, trial: Trial, about: float) -> None:
        calls = math.ceil(SAMPLE_SECONDS / max(about, 1e-6))
        trial.samples.append(self.bench.seconds_of(self.entrants[trial], calls))
