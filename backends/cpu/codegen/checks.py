"""Writes the run-time checks. A failure ends its thread's work on the grid, and no later grid starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.backends.cpu.codegen.interrupts import Interrupts
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Register
from tkdsl.backends.cpu.python_api import MOST_SHOWN, REPORT
from tkdsl.errors import Location
from tkdsl.ir.core import Op


class FailureRecord(NamedTuple):
    """`checks` are those of the parsed function. The record lies at `address`, on the calling thread's stack."""

    checks: Sequence[Op]
    address: Register

    @staticmethod
    def empty(code: Code, checks: Sequence[Op]) -> FailureRecord:
        address = code.stack(f"[{2 + MOST_SHOWN} x i64]")  # a flag, then what `REPORT` takes
        code.store(0, address)
        return FailureRecord(checks, address)

    def test(self, location: Location | None, message: str, holds: Register, shown: Sequence[Register]) -> None:
        """Tests a condition inside a grid's function. The first thread to fail fills in the record."""
        code, identity = self.address.code, [(op.location, op["message"]) for op in self.checks]
        number = 1 + identity.index((location, message))
        with code.unless(holds):
            before = code.value("i64", 0, f"atomicrmw xchg {self.address}, i64 1 monotonic")
            with code.when(before.compare("eq", 0)):
                for slot, value in enumerate([code.index(number), *shown], 1):
                    code.store(value, self.address.offset(slot, "i64"))
            code.leave("void")

    def report(self, interrupts: Interrupts) -> None:
        """Reports a recorded failure to Python and stops the call. The entry point does this after each grid."""
        code = self.address.code
        with code.when(code.load(self.address, "i64").compare("ne", 0)):
            code.call(REPORT, self.address.offset(1, "i64"))
            interrupts.stop()
