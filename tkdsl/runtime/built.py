"""What `kernel.compile` and `kernel.compile_for` give."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property

from tkdsl.backends.cuda.c_launcher.interface import Interface
from tkdsl.backends.cuda.c_launcher.launcher import print_launcher
from tkdsl.backends.cuda.codegen.names import identifier
from tkdsl.backends.cuda.module import Module, generate
from tkdsl.backends.cuda.toolchain.sass import disassemble
from tkdsl.errors import ArgumentError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function
from tkdsl.ir.text import to_text
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import Pins
from tkdsl.runtime.report import Report


class Built:
    """One variant of a kernel, for one GPU architecture. `source`, `header`, `ir` and `report` need no NVRTC."""

    def __init__(self, function: Function, assumptions: Assumptions, machine: Machine, pins: Pins) -> None:
        self._hold(function, generate(function, assumptions, machine, pins))

    @staticmethod
    def of(function: Function, module: Module) -> Built:
        (built := object.__new__(Built))._hold(function, module)
        return built

    def _hold(self, function: Function, module: Module) -> None:
        self._parsed, self._name, self._module = function, identifier(function.name), module
        self._kernels = self._module.kernels
        self._linked = self._module.at(None)  # The C launcher has no cost model to choose among schedules.

    def __repr__(self) -> str:
        return f"<{self._module.function.name}, built for {self._module.arch}>"

    def named(self, name: str) -> Built:
        """The same under another name in C, so that several variants of a kernel can be linked into one program."""
        if not isinstance(name, str) or identifier(name) != name:
            hint = "use ASCII letters and digits, with single underscores between them, and start with a letter"
            raise ArgumentError(f"{name!r} cannot name functions in C", hint=hint)
        entries = {x.entry: name + x.entry.removeprefix(self._name) for x in self._kernels}
        source = re.sub(r"\w+", lambda word: entries.get(word[0], word[0]), self._module.source)

        def with_entries(module: Module) -> Module:
            launches = {grid: replace(x, entry=entries[x.entry]) for grid, x in module.launches.items()}
            return replace(module, source=source, launches=launches, versions=None)

        renamed = object.__new__(Built)  # not a copy, which would keep the cached texts
        renamed._parsed, renamed._name = self._parsed, name
        renamed._module, renamed._linked = with_entries(self._module), with_entries(self._linked)
        renamed._kernels = [replace(x, entry=entries[x.entry]) for x in self._kernels]
        return renamed

    @cached_property
    def source(self) -> str:
        """The CUDA C: the kernels, and then the launcher that a C or C++ program calls."""
        return f"{self._module.source}\n{print_launcher(self._linked, self._parsed, self._name)}"

    @cached_property
    def header(self) -> str:
        """The launcher's declarations, for C and C++."""
        return Interface(self._linked, self._name).header()

    @property
    def ptx(self) -> str:
        return self._module.binary.ptx

    @property
    def cubin(self) -> bytes:
        return self._module.binary.cubin

    @cached_property
    def sass(self) -> str:
        """The disassembled machine code."""
        return disassemble(self.cubin)

    @property
    def ir(self) -> str:
        """The scheduled IR, for debugging; its form may change in any release."""
        return to_text(self._module.function)

    @cached_property
    def report(self) -> Report:
        return Report(self._module, self._parsed)
