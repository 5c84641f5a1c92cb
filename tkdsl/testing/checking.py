"""`tk.testing.check`: searches for an example that a kernel gets wrong, and shrinks it."""

from __future__ import annotations

import itertools
import math
import random
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky, NoSuchExample, Unsatisfiable

from tkdsl.errors import ArgumentError, BoundsError, Error, PerformanceWarning, RaceError
from tkdsl.runtime.backends import NAMES, find_backend, is_gpu_arch, obstacle
from tkdsl.runtime.durations import check_budget
from tkdsl.testing.cases import Case
from tkdsl.testing.failures import CheckFailure, Summary, spell
from tkdsl.testing.references import Reference
from tkdsl.testing.strategies import cases
from tkdsl.testing.subject import Subject
from tkdsl.testing.supplying import Supplier
from tkdsl.testing.trials import INTERPRETER, Refused, Trials
from tkdsl.testing.values import VALUES

INTERPRETER_SHARE = 0.4  # of the time
ORDINARY_ROUNDS = 4  # each hard kind of values gets one round, and normal values this many
EXAMPLES = 10  # in a round
LEAST_EXAMPLES = {INTERPRETER: 4}  # and 1 elsewhere, however slow the machine
WORTH_A_COMPILE = 64  # the first compiled example has a longer size than this, for it may be the only one
MOST_DRAWS = 40  # in a round, with those that no sizes suit
SHRINKING_SECONDS = 15


class _Stop(BaseException):
    """Ends a round at once. Hypothesis would try to shrink an `Exception`."""


def check(
    kernel: Any,
    reference: Callable[..., Any] | None = None,
    signature: str | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    backends: Sequence[str] | str | None = None,
    strategies: Mapping[str, Any] | None = None,
    empty: bool = False,
    arch: str | None = None,
    seconds: float = 16,
    seed: int = 0,
    case: str | None = None,
) -> Summary:
    """Raise an `AssertionError` if the kernel is wrong for some sizes, values, strides or tiling.

    reference: gets the arguments, floats as float64. By default it is the unfused program itself, in float64.
    signature: by default, the kernel's `example`.
    backends: by default, all that this machine has. The interpreter always runs, since it finds races.
    strategies: for parameters and sizes, by name: a Hypothesis strategy, or a function of the sizes that gives one.
    empty: whether sizes start from 0, and not 1.
    seconds: after about this long it stops drawing examples.
    case: from a failure's last line, to run only that example.
    """
    __tracebackhide__ = True
    check_budget(seconds)
    subject = Subject(kernel, signature, constants)
    if subject.has_complex:
        hint = "check a kernel that calls it on `complex(a, b)`, and returns `.real` and `.imag`"
        raise ArgumentError(f"`{subject.name}` takes or returns complex numbers, which `check` cannot judge", hint=hint)
    trials = Trials(subject, None if reference is None else Reference(reference, subject.constants), arch)
    search = _Search(trials, Supplier(subject, strategies), empty, random.Random(seed))
    compiled = _choose_backends(backends, arch, search.summary)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PerformanceWarning)
        if case is None:
            search.run(compiled, seconds)
        else:
            search.replay(Case.parse(case), compiled)
    if failure := search.failure:
        raise failure from (failure.error if isinstance(failure.error, RaceError | BoundsError) else None)
    search.conclude(compiled, insist=backends is not None)
    return search.summary


def _choose_backends(backends: Sequence[str] | str | None, arch: str | None, summary: Summary) -> list[str]:
    """The back ends to check, besides the interpreter."""
    if arch is not None:
        find_backend("sim" if is_gpu_arch(arch) else "cpu", arch)
    if backends is None:
        missing = {name: error for name in NAMES if (error := obstacle(name))}
        summary.notes += [f"{name} was left out: {error.message}" for name, error in missing.items() if name != "cuda"]
        return [name for name in NAMES if name not in (INTERPRETER, *missing)]
    names = [backends] if isinstance(backends, str) else list(dict.fromkeys(backends))
    for error in filter(None, map(obstacle, names)):
        raise error
    return [name for name in names if name != INTERPRETER]


def _settings(examples: int) -> hypothesis.settings:
    """Settings that ignore whatever Hypothesis profile the caller's own tests have loaded."""
    return hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        database=None,
        deadline=None,
        verbosity=hypothesis.Verbosity.quiet,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
    )


class _Search:
    def __init__(self, trials: Trials, supplier: Supplier, empty: bool, chance: random.Random) -> None:
        self.trials, self.subject, self.supplier = trials, trials.subject, supplier
        self.empty, self.chance = empty, chance
        self.summary = Summary(self.subject.name)
        self.failure: CheckFailure | None = None  # the latest, and so about the smallest
        self.refusals: dict[str, Error] = {}
        self.first_stray: CheckFailure | None = None  # that guessed indices might be to blame for
        self.outcomes: dict[tuple[str, str], CheckFailure | None] = {}

    def run(self, compiled: Sequence[str], seconds: float) -> None:
        """A kernel's own faults show on the interpreter, so that gets a round for each kind of values."""
        kinds = ["normal"] * (ORDINARY_ROUNDS - 1) + self.subject.kinds_of(VALUES)
        share = INTERPRETER_SHARE if compiled else 1
        rounds = [(INTERPRETER, [kind], share / len(kinds)) for kind in kinds]
        rounds += [(backend, kinds, (1 - share) / len(compiled)) for backend in compiled]
        deadline = time.monotonic()
        for backend, its_kinds, its_share in rounds:
            if not self.failure:
                self._round(backend, its_kinds, deadline := deadline + seconds * its_share)

    def _round(self, backend: str, kinds: Sequence[str], deadline: float) -> None:
        enough = self.summary.passed[backend] + LEAST_EXAMPLES.get(backend, 1)
        strategy = cases(self.subject, self.supplier, kinds, self.empty, backend)
        draws = itertools.count()

        @st.composite
        def fails(draw: st.DrawFn) -> bool:
            nonlocal deadline
            drawn, is_late = next(draws), time.monotonic() > deadline
            has_searched = drawn > MOST_DRAWS or (is_late and self.summary.passed[backend] >= enough)
            if is_late if self.failure else has_searched:  # once there is a failure, the deadline is for shrinking it
                raise _Stop
            try:
                case = draw(strategy)
                is_first = backend != INTERPRETER and not (self.summary.passed[backend] or self.failure)
                if is_first and drawn < EXAMPLES - 1 and max(case.sizes.values(), default=math.inf) <= WORTH_A_COMPILE:
                    return False
                failure = self._try(case, backend)
            except ArgumentError as error:
                raise _Stop from error
            if failure and not self.failure:
                deadline = time.monotonic() + SHRINKING_SECONDS
            self.failure = failure or self.failure
            return failure is not None

        try:
            hypothesis.find(
                fails(), bool, settings=_settings(EXAMPLES * (1 if backend == INTERPRETER else 2)), random=self.chance
            )
        except (NoSuchExample, Unsatisfiable, Flaky):  # a race on a GPU need not show again
            pass
        except _Stop as stop:
            if stop.__cause__:
                raise stop.__cause__ from None

    def replay(self, case: Case, compiled: Sequence[str]) -> None:
        if case.sizes.keys() != self.subject.sizer.symbols.keys():
            raise ArgumentError("the case was drawn for another signature", hint="copy the whole of the failure's line")
        for backend in (INTERPRETER, *compiled):
            self.failure = self.failure or self._try(case, backend)

    def _try(self, case: Case, backend: str) -> CheckFailure | None:
        if (key := (str(case), backend)) in self.outcomes:
            return self.outcomes[key]
        failure = None
        try:
            self.trials.run(case, backend)
        except Refused as refusal:
            self.summary.refused[backend] += 1
            self.refusals[backend] = refusal.error
            if isinstance(refusal.error, BoundsError | RaceError) and not self.first_stray:
                self.trials.arguments = self.subject.arguments(case, 0)
                self.first_stray = self._failure(refusal.error, case)
        except ArgumentError:
            raise
        except Error as error:
            failure = self._failure(error, case)
        else:
            self.summary.passed[backend] += 1
        return self.outcomes.setdefault(key, failure)

    def _failure(self, error: Error, case: Case) -> CheckFailure:
        trials, subject = self.trials, self.subject
        if trials.backend == INTERPRETER:
            tiles = " and ".join(map(str, dict.fromkeys(case.tiles)))
            tiling = f"tiles of {tiles}" if subject.sizer.tiler.is_open else ""
        else:
            tiling = " | ".join(map(str, trials.schedule))
        return CheckFailure(subject.name, trials.backend, error, case, trials.arguments, tiling, self._command(case))

    def _command(self, case: Case) -> str:
        """The call of `check` that runs just this case."""
        trials, subject = self.trials, self.subject
        name = getattr(trials.reference and trials.reference.function, "__name__", "")
        reference = "None" if not trials.reference else name if name.isidentifier() else "reference"
        parts = [subject.name, reference, repr(subject.signature)]
        if subject.constants:
            parts.append(f"constants={{{', '.join(f'{key!r}: {spell(x)}' for key, x in subject.constants.items())}}}")
        parts.append(f"backends=[{trials.backend!r}]")
        if trials.arch:
            parts.append(f"arch={trials.arch!r}")
        return f"tk.testing.check({', '.join(parts)}, case={str(case)!r})"

    def conclude(self, compiled: Sequence[str], insist: bool) -> None:
        """A check that could try next to nothing must not pass in silence."""
        summary, trials, reference = self.summary, self.trials, self.trials.reference
        if not summary.passed[INTERPRETER] and self.first_stray:
            self.first_stray.error.hint = "it fails for every guess at its indices; give valid ones with `strategies=`"
            raise self.first_stray
        if not summary.passed[INTERPRETER]:
            error = self.refusals.get(INTERPRETER) or Error("no sizes satisfy its assertions and the strategies")
            hint = "mend the kernel or its signature, or say what is valid with `strategies=`"
            raise ArgumentError(f"no example suits `{self.subject.name}`: {error.message}", error.location, hint)
        if reference and reference.failures and not reference.answers:
            raise reference.failures[0]
        doubts = []
        for backend in (name for name in compiled if name in self.refusals and not summary.passed[name]):
            if insist:
                raise self.refusals[backend]
            doubts.append(f"{backend} refused every example: {self.refusals[backend]}")
        if summary.refused[INTERPRETER] > 3 * summary.passed[INTERPRETER]:
            doubts.append(f"most examples were not valid, so give `strategies=`; one was: {self.refusals[INTERPRETER]}")
        if reference and reference.failures:
            fault, count = reference.failures[0], len(reference.failures)
            advice = "if it needs round sizes, draw those with `strategies=`"
            doubts.append(f"the reference raised on {count} examples, which went without it ({advice}): {fault!r}")
        summary.judged = trials.judged / trials.elements if trials.elements else 1
        if summary.judged < 0.01:
            doubts.append("the results were all NaN or out of range; say which values are valid with `strategies=`")
        summary.notes += doubts
        for doubt in doubts:
            warnings.warn(f"checking `{self.subject.name}`: {doubt}", stacklevel=3)
