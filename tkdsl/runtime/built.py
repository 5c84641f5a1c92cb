"""What `kernel.compile` gives."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from tkdsl.backends.cuda.module import generate
from tkdsl.backends.cuda.sass import disassemble
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function
from tkdsl.ir.text import to_text
from tkdsl.lowering.gpu.machine import find_machine
from tkdsl.lowering.schedule.files import check_origin
from tkdsl.lowering.schedule.schedule import as_pins
from tkdsl.runtime.report import Report


class Built:
    """One variant of a kernel, for one GPU architecture. `source`, `ir` and `report` need no NVRTC."""

    def __init__(self, function: Function, assumptions: Assumptions, arch: str, schedule: Any) -> None:
        machine, pins = find_machine(arch), as_pins(schedule)
        check_origin(pins, function.name, machine.arch)
        self._module = generate(function, assumptions, machine, pins)

    def __repr__(self) -> str:
        return f"<{self._module.function.name}, built for {self._module.arch}>"

    @property
    def source(self) -> str:
        """The CUDA C."""
        return self._module.source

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
        return Report(self._module)
