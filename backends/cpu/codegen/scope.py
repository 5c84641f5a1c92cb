"""The symbol table of one LLVM function: the register or window that holds each IR value."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import reduce

from tkdsl.backends.cpu.codegen.arithmetic import floor_divide, is_power_of_two
from tkdsl.backends.cpu.codegen.atomics import Owners
from tkdsl.backends.cpu.codegen.checks import FailureRecord
from tkdsl.backends.cpu.codegen.windows import Window
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register
from tkdsl.ir import sizes
from tkdsl.ir.core import Op, Value
from tkdsl.ir.sizes import Atom, Size, Symbol


class Scope:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.scalars: dict[Symbol, Register] = {}
        self.windows: dict[Value, Window] = {}  # of arrays, loads and buffered tiles
        self.is_shared: dict[Value, Register] = {}  # false at run time for an array that has been privatized
        self.whole_rows: Container[Op] = ()  # the gathers of `rows` whose columns are proved to be in bounds
        self.owners: Owners | None = None  # in a grid whose threads divide the rows of a scatter
        self.failures: FailureRecord | None = None  # in a grid that makes checks

    def window(self, value: Value) -> Window:
        op = None if value in self.windows else value.made_by("arrange")
        return self.window(op.operands[0]).arranged(op["axes"]) if op else self.windows[value]

    def size(self, size: Size) -> Index:
        total: Index = sizes.constant(size)
        for atom, coefficient in sizes.terms(size):
            total += self._atom(atom) * coefficient
        return total

    def extents(self, extents: Sequence[Size], capacity: Sequence[Size]) -> list[Index]:
        """The extents, clamped to the capacity, because arithmetic on a loaded index can overflow."""
        pairs = zip(map(self.size, extents), map(self.size, capacity), strict=True)
        return [self.code.greatest(self.code.least(extent, most), 0) for extent, most in pairs]

    def symbol(self, symbol: Symbol) -> Index:
        assert isinstance(symbol, Value)
        if op := symbol.made_by("const", "index"):
            return self.size(op["value" if op.name == "const" else "size"])
        return self.scalars[symbol]

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Symbol):
            return self.symbol(atom)
        parts = [self.size(part) for part in atom.arguments]
        if atom.operator == "min":
            return reduce(self.code.least, parts)
        if atom.operator == "div" and isinstance(parts[1], int) and is_power_of_two(parts[1]):
            return parts[0] >> parts[1].bit_length() - 1
        return parts[0] * parts[1] if atom.operator == "mul" else floor_divide(True, *self.code.match(*parts))
