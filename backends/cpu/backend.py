"""The `cpu` back end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tkdsl.backends import cache
from tkdsl.backends.cpu.executable import CpuExecutable
from tkdsl.backends.cpu.graphs import Table, TableRow
from tkdsl.backends.cpu.llvm import native
from tkdsl.backends.cpu.program import Program
from tkdsl.backends.graphs import Places, Player
from tkdsl.backends.interface import Call, Executable, View
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function
from tkdsl.ir.text import to_text
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.performance_warnings import collect_performance_warnings, note_performance_warning
from tkdsl.lowering.schedule import Pins


@dataclass(frozen=True)
class Cpu:
    machine: Machine
    pins: Pins = ()
    on_device = False
    target = "cpu"

    def layout_facts(self, view: View) -> tuple[int | None, bool]:
        return view.contiguous_axis(), False

    def build(self, function: Function, assumptions: Assumptions) -> Executable:
        program = self._program(function, assumptions)
        assumptions.guards += program.guards
        return CpuExecutable(function, program)

    def build_for_batches(self, function: Function, assumptions: Assumptions) -> Executable:
        return self.build(function, assumptions)

    def graph_step(self, executable: CpuExecutable, call: Call) -> TableRow:
        return TableRow(executable, call)

    def graph_player(self, steps: Sequence[TableRow], places: Places, buffers: int, gpu: None) -> Player:
        return Table(steps, places, buffers).run

    def shortlist(self, function: Function, assumptions: Assumptions, count: int) -> list[Pins]:
        """Schedules that are worth timing, with the one that `build` chooses first."""
        from tkdsl.lowering.cpu.scheduler.shortlist import shortlist

        return shortlist(function, assumptions, self.machine, self.pins, count)

    def _program(self, function: Function, assumptions: Assumptions) -> Program:
        """The cache numbers the variants of a function, which differ in what they assume about its sizes."""
        versions = native.VERSION, *map(cache.compiler_version, ("ir", "lowering", "backends/cpu"))
        family = cache.key_of(to_text(function), self, versions, assumptions.for_call)
        for number in itertools.count():
            if (content := cache.load("cpu", key := cache.key_of(family, number))) is None:
                break
            program = Program.from_bytes(content, function)
            if all(guard.holds(assumptions.known) for guard in program.guards):
                return program
        from tkdsl.backends.cpu.compiler import compile_program

        with collect_performance_warnings(strict=False) as cliffs:
            program = compile_program(function, assumptions, self.machine, self.pins)
        for cliff in cliffs:
            note_performance_warning(cliff.message, cliff.location, cliff.hint or "")
        if not cliffs:  # A cache hit would hide the warnings from the next process.
            cache.save("cpu", key, program.to_bytes(function))
        return program
