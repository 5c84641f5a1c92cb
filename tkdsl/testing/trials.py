"""Tries one case: on the interpreter, which checks every access, and then on a compiled back end."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from tkdsl.backends.interface import Backend, Scheduling
from tkdsl.errors import ArgumentError, CompileError, Error, InternalError, RaceError
from tkdsl.ir.core import Op
from tkdsl.lowering.performance_warnings import collect_performance_warnings
from tkdsl.lowering.schedule import Pins
from tkdsl.runtime.arguments import describe
from tkdsl.runtime.backends import find_backend, is_gpu_arch
from tkdsl.runtime.dispatch import Compiling
from tkdsl.runtime.variants import Variant
from tkdsl.testing.cases import Case
from tkdsl.testing.error_bounds import IntervalRun, Undecided
from tkdsl.testing.interval_arithmetic import Array, Interval, distance
from tkdsl.testing.judging import Expectation, Fault, Judge
from tkdsl.testing.mistakes import Example
from tkdsl.testing.references import Reference, with_wide_integers
from tkdsl.testing.sizing import WHOLE, Tiler
from tkdsl.testing.subject import INDEX_SHARES, Subject
from tkdsl.testing.survey import updates_in_place
from tkdsl.testing.values import LARGE_INTEGERS, TAME, lay_out, stray_bytes

INTERPRETER = "interpreter"
_OURS = "the interpreter gets this example right, so this is a fault in tkdsl; please report it with the last line"
_REPEATS = "indices may repeat: accumulate with `tk.atomic_add`, `atomic_max` or `atomic_min`, or give `strategies=`"
Outputs = dict[str, Array]


class Refused(Exception):
    """A case that says nothing of the kernel: its arguments are not valid, or a target cannot hold it."""

    def __init__(self, error: Error) -> None:
        self.error = error


class Trials:
    def __init__(self, subject: Subject, reference: Reference | None = None, arch: str | None = None) -> None:
        self.subject, self.reference, self.arch = subject, reference, arch
        self.parses: list[tuple[Variant, Tiler]] = []
        self.arguments: dict[str, Any] = {}  # of the latest case
        self.backend = INTERPRETER  # how far that case got
        self.schedule: Pins = ()  # and with what, if not the scheduler's own choice
        self.elements = self.judged = 0

    def run(self, case: Case, backend: str) -> None:
        """Raises an `Error` if the kernel is wrong, and `Refused` if the case cannot tell."""
        self.backend, self.schedule = INTERPRETER, ()
        arguments, outputs = self.admit(case)
        if judge := self._judge_for(arguments, case):
            self._rule_out_mistakes(arguments, case, judge, outputs)
        self._compare(judge, outputs)
        self._rule_out_lost_updates(arguments, case)
        if backend == INTERPRETER:
            return
        self.backend = backend
        outputs = self._run_compiled(arguments, case, backend)
        if self.subject.survey.has_narrow_sums:
            judge = self._judge_for(arguments, case, finest=True)
        try:
            self._compare(judge, outputs)
        except Fault as fault:
            raise Fault(fault.message, fault.location, fault.hint or _OURS) from None
        if not self.subject.survey.depends_on_order:
            for name, again in self._run_compiled(arguments, case, backend).items():
                _require_same(outputs[name], again, f"a second run gives another {name}", name)

    def admit(self, case: Case) -> tuple[dict[str, Any], Outputs]:
        """Arguments that the interpreter accepts, and what it makes of them."""
        excuses: list[Error] = []
        for attempt in range(len(INDEX_SHARES) if self.subject.guessed(case) else 1):
            self.arguments = self.subject.arguments(case, attempt)
            try:
                return self.arguments, self._interpret(self.arguments, case)
            except Error as error:
                if not self.subject.is_excused(error, case):
                    raise
                excuses.append(error)
        raise Refused(excuses[0])

    def laid_out(self, arguments: Mapping[str, Any], case: Case) -> list[Any]:
        arrays = self.subject.arrays
        return [
            lay_out(x, case.layouts.get(name, "contiguous")) if name in arrays else x for name, x in arguments.items()
        ]

    def _parsed(self, args: list[Any]) -> tuple[Variant, Tiler, list[Any]]:
        """Parsing takes longer than a small example does, so a parse is kept for as long as its guards hold."""
        kernel = self.subject.kernel
        positional, constants = kernel._bind(args, self.subject.constants)
        given, backend = list(map(describe, positional, kernel._names)), find_backend(INTERPRETER)
        for variant, tiler in self.parses:
            if variant.suits(variant.formals.bind(given)):
                return variant, tiler, given
        with Compiling.lock:
            variant, _ = kernel._parsed(given, constants, backend)
        variant.executable = backend.build(variant.function, variant.formals.assumptions)
        self.parses.append((variant, Tiler(variant.function)))
        return *self.parses[-1], given

    def _interpret(self, arguments: Mapping[str, Any], case: Case) -> Outputs:
        variant, tiler, given = self._parsed(args := self.laid_out(arguments, case))
        tiler.set(case.tiles)
        variant.check(sizes := variant.formals.bind(given))
        with contextlib.redirect_stdout(None):
            return self._outputs(variant.run(given, sizes), args, variant)

    def _outputs(self, returned: Any, args: Any, variant: Variant) -> dict[str, Any]:
        results = list(returned) if isinstance(returned, tuple) else [] if returned is None else [returned]
        named = {f"result{i if results[1:] else ''}": result for i, result in enumerate(results)}
        return named | {self.subject.kernel._names[i]: args[i] for i in variant.written}

    def _judge_for(self, arguments: Mapping[str, Any], case: Case, finest: bool = False) -> Judge | None:
        """None if rounding may change which way the program goes.

        `finest` allows for a sum being rounded after every term, as it may be under a scheduler's small tiles.
        """
        example, tiler = self._example(arguments, case)
        is_large = not set(case.values.values()).isdisjoint(LARGE_INTEGERS)
        if is_large and example.overflows_int64():
            return None

        def precisely(tiles: list[int], literal: bool = False) -> tuple[IntervalRun, dict[str, Interval]]:
            grid_tile = 4 if self.subject.survey.has_racing_sums else WHOLE
            tiler.set(tiles, in_grids=[grid_tile] if finest else ())
            run = IntervalRun(example.function, example.given, literal)
            return run, example.outputs_of(run)

        @functools.cache
        def literally() -> dict[str, Interval]:
            with contextlib.suppress(Undecided):
                return precisely(case.tiles, literal=True)[1]
            return tiled

        try:
            first, tiled = precisely([1] if finest else case.tiles)
            second, whole = precisely([WHOLE]) if tiler.is_open else (first, tiled)
        except Undecided:
            return None
        referred = _referred(self.reference, arguments, tiled)
        if is_large and self.reference:  # it is not the kernel's fault if the reference's own integers overflow
            wide = _referred(self.reference.copy(), with_wide_integers(arguments), tiled)
            referred = {name: _nearer(x, wide.get(name, x), tiled[name].middle) for name, x in referred.items()}
        return Judge(
            expectations=[Expectation(name, tiled[name], whole[name], referred.get(name)) for name in tiled],
            hazards=list(first.hazards.values()),
            literally=literally,
            is_tame=not (set(case.values.values()) - set(TAME) or first.has_doubts or second.has_doubts),
            has_infinities=any(np.isinf(x).any() for x in arguments.values() if x is not None),
        )

    def _example(self, arguments: Mapping[str, Any], case: Case) -> tuple[Example, Tiler]:
        variant, tiler, given = self._parsed(list(arguments.values()))
        tiler.set(case.tiles)

        def outputs_of(run: IntervalRun) -> dict[str, Interval]:
            parameters = dict(zip(variant.sources, variant.function.parameters))
            return self._outputs(tuple(run.results), {i: run.final(parameters[i]) for i in variant.written}, variant)

        values = variant.call(given, variant.formals.bind(given)).values(variant.function)
        return Example(variant.function, values, outputs_of), tiler

    def _rule_out_mistakes(self, arguments: Mapping[str, Any], case: Case, judge: Judge, outputs: Outputs) -> None:
        example, _ = self._example(arguments, case)
        referred = {x.name: x.reference for x in judge.expectations if x.reference is not None}
        if all(x.shape == outputs[name].shape for name, x in referred.items()):
            with np.errstate(all="ignore"):
                example.rule_out_overflow(outputs, referred)
                example.rule_out_narrowing(outputs, referred)
                example.rule_out_ties({x.name: x.tiled for x in judge.expectations}, referred)

    def _rule_out_lost_updates(self, arguments: Mapping[str, Any], case: Case) -> None:
        """Tries repeated indices, where a race is the kernel's fault only if its updates are meant to accumulate."""
        names = self.subject.scattering(case)
        stores = {store for name in names for store in self.subject.roles[name].stores}
        if not (stores and (self.reference or any(map(updates_in_place, stores)))):
            return
        self.arguments = {**arguments, **{name: _with_repeats(arguments[name]) for name in names}}
        try:
            self._interpret(self.arguments, case)
        except RaceError as error:
            if self._is_meant_to_accumulate(case, stores):
                error.hint = _REPEATS
                raise
        except Error:  # the repeats are only a guess
            pass
        self.arguments = dict(arguments)

    def _is_meant_to_accumulate(self, case: Case, stores: Collection[Op]) -> bool:
        if not self.reference:
            return True
        example, _ = self._example(self.arguments, case)
        with np.errstate(all="ignore"), contextlib.suppress(Undecided):
            names = example.outputs_of(IntervalRun(example.function, example.given))
            referred = _referred(self.reference.copy(), self.arguments, names)
            return example.accumulates({store.location for store in stores}, referred)
        return False

    def _compare(self, judge: Judge | None, outputs: Outputs) -> None:
        self.elements += sum(array.size for array in outputs.values())
        self.judged += judge(outputs) if judge else 0

    def _run_compiled(self, arguments: Mapping[str, Any], case: Case, backend: str) -> Outputs:
        args = self.laid_out(arguments, case)
        with _reachable_by(backend, args) as reachable:
            returned = self._call(reachable, case, backend)
        outputs = self._outputs(returned, args, self._parsed(args)[0])
        outputs = {name: np.array(x) if isinstance(x, np.ndarray) else x.get() for name, x in outputs.items()}
        for (name, original), view in zip(arguments.items(), args):
            if name in self.subject.arrays:
                if name not in outputs:
                    _require_same(original, view, f"`{name}` was changed, though the kernel only reads it", name)
                if count := stray_bytes(view):
                    raise Fault(f"{count:,} bytes outside `{name}` were overwritten", hint=_OURS)
        return outputs

    def _call(self, args: list[Any], case: Case, backend: str) -> Any:
        arch = self.arch if self.arch and is_gpu_arch(self.arch) == (backend != "cpu") else None
        for place in dict.fromkeys([case.schedule, 0]):  # a runner-up need not fit, so the first choice follows it
            try:
                if not place:
                    self.schedule = ()
                elif not self.schedule:  # a second run keeps that of the first
                    self.schedule = self._runner_up(args, find_backend(backend, arch), place)
                bound = self.subject.kernel.on(backend, arch=arch, schedule=self.schedule)
                with contextlib.redirect_stdout(None):
                    return bound(*args, **self.subject.constants)
            except InternalError:
                raise
            except (ArgumentError, CompileError) as error:
                refusal = Refused(error)
        raise refusal

    def _runner_up(self, args: list[Any], backend: Backend, place: int) -> Pins:
        with Compiling.lock, collect_performance_warnings(strict=False):
            variant, _, backend = self.subject.kernel._prepare(args, self.subject.constants, backend)
            assert isinstance(backend, Scheduling)
            return backend.shortlist(variant.function, variant.formals.assumptions, 4 * place)[-1]


def _referred(reference: Reference | None, arguments: Mapping[str, Any], names: Collection[str]) -> Outputs:
    written = [name for name in names if name in arguments]
    return reference.outputs(arguments, [name for name in names if name not in written], written) if reference else {}


def _nearer(first: Array, second: Array, target: Array) -> Array:
    if not first.shape == second.shape == target.shape:
        return first
    with np.errstate(all="ignore"):
        is_nearer = distance(second, target) < distance(first, target)
    return np.where(is_nearer, second, first) if is_nearer.any() else first


def _with_repeats(indices: Array) -> Array:
    """Its first half twice over, so that repeats fall both in one tile and in different ones."""
    return np.resize(indices.flat[: (indices.size + 1) // 2], indices.shape)


@contextlib.contextmanager
def _reachable_by(backend: str, args: list[Any]) -> Iterator[list[Any]]:
    """For a GPU, twins of the views there, with the memory round them; it is all copied back afterwards."""
    if backend != "cuda":
        yield args
        return
    cupy = sys.modules["cupy"]
    twins, copies = list(args), []
    for i, view in enumerate(args):
        if isinstance(view, np.ndarray) and view.base is not None:
            memory = view.base[-view.base.ctypes.data % 256 :]
            copies.append((memory, copy := cupy.asarray(memory)))
            try:
                twins[i] = cupy.ndarray(
                    view.shape, view.dtype, copy.data + (view.ctypes.data - memory.ctypes.data), view.strides
                )
            except ValueError as fault:
                raise Refused(ArgumentError(f"CuPy cannot hold {view.dtype}: {fault}")) from None
    yield twins
    for memory, copy in copies:
        memory[...] = copy.get()


def _require_same(first: Array, second: Array, problem: str, name: str) -> None:
    differs = first.view(bits := f"u{first.itemsize}") != second.view(bits)
    if differs.any():
        at = tuple(map(int, np.argwhere(differs)[0]))
        element = f"{name}[{', '.join(map(str, at))}] was {first[at]}, and then {second[at]}"
        raise Fault(f"{problem}\n  worst element: {element}", hint=_OURS)
