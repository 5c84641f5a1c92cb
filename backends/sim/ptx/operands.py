"""One instruction as its decoder sees it: an opcode, and operands to bind to slots."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tkdsl.errors import BackendError

from ..execution.machine import Registers
from ..execution.special_registers import SPECIAL_REGISTERS
from .literals import integer, literal_bits
from .opcodes import Opcode
from .syntax import NAME, Function, Statement, Variable, split_operands
from .types import BITS, BOOL, DTYPES, S64, U32, UNITS, Array

if TYPE_CHECKING:
    from .program import Program

Reader = Callable[[Registers], Array]
_BASE_AND_OFFSET = re.compile(f"({NAME})?(.*)")


class Address(NamedTuple):
    space: str
    read: Reader  # gives int64


class Instruction:
    __slots__ = (
        "function",
        "is_counted",
        "line",
        "move",
        "opcode",
        "operands",
        "pc",
        "program",
        "reads",
        "scope",
        "symbols",
        "targets",
        "writes",
    )

    def __init__(self, program: Program, function: Function, statement: Statement, opcode: Opcode, pc: int) -> None:
        self.program = program
        self.symbols = program.symbols
        self.function = function
        self.opcode = opcode
        self.operands = statement.operands
        self.is_counted = False  # whether the decoder has asked for its operands
        self.scope = statement.scope
        self.line = statement.line
        self.pc = pc
        self.reads: list[int] = []  # the slots whose values it uses
        self.writes: list[int] = []  # the slots to which it gives new values
        self.move: tuple[int, int] | None = None  # the target and origin of a plain move
        self.targets: list[int] = []  # where it may branch

    def expect(self, count: int, optional: int = 0) -> list[str]:
        """The operands, with empty strings for optional ones that are absent."""
        self.is_counted = True
        missing = count + optional - len(self.operands)
        if not 0 <= missing <= optional:
            wanted = f"{count} to {count + optional}" if optional else count
            raise BackendError(f"{self.opcode.spelling} takes {wanted} operands, not {len(self.operands)}")
        return self.operands + [""] * missing

    def require_target(self, *targets: str) -> None:
        if (target := self.program.module.target) not in targets:
            raise BackendError(f"{self.opcode.spelling} needs the target {' or '.join(targets)}, not {target}")

    def vector(self, text: str, count: int | None = None) -> list[str]:
        elements = text[1:-1].split(",") if text.startswith("{") else [text]
        if count is not None and len(elements) != count:
            raise BackendError(f"expected {count} registers in a vector, but found {len(elements)}")
        return elements

    def source(self, text: str, type_name: str, wider: bool = False) -> int:
        slot = self.symbols.register(text, self.scope)
        if slot is None:
            slot = self._non_register(text, type_name)
        self.reads.append(slot)
        return self._sized(slot, text, type_name, wider)

    def destination(self, text: str, type_name: str, wider: bool = False) -> int:
        if text == "_":
            return self.symbols.slot(("sink", BITS[type_name]), BITS[type_name])
        slot = self.symbols.register(text, self.scope)
        if slot is None:
            raise BackendError(f"{text!r} is not a declared register")
        self.writes.append(slot)
        return self._sized(slot, text, type_name, wider)

    def reader(self, text: str, type_name: str, wider: bool = False) -> Reader:
        """Read an operand as this type. Predicates may be negated, and with `wider`, surplus high bits are dropped."""
        dtype = DTYPES[type_name]
        if type_name == "pred" and text.startswith("!"):
            negated = self.source(text[1:], "pred")
            return lambda registers: ~registers[negated].view(BOOL)
        slot = self.source(text, type_name, wider)
        if self.symbols.bits[slot] == BITS[type_name]:
            return lambda registers: registers[slot].view(dtype)
        whole, part = UNITS[self.symbols.bits[slot] // 8], UNITS[dtype.itemsize]
        return lambda registers: registers[slot].view(whole).astype(part).view(dtype)

    def widener(self, slot: int, type_name: str) -> Callable[[Array], Array] | None:
        """What extends a value to fill a wider destination: by its sign if it has one, else by zeros."""
        size = self.symbols.bits[slot] // 8
        if 8 * size == BITS[type_name]:
            return None
        narrow = DTYPES[type_name] if type_name[0] == "s" else UNITS[DTYPES[type_name].itemsize]
        return lambda values: values.view(narrow).astype(UNITS[size])

    def address(self, text: str, space: str | None = None) -> Address:
        space = space or self.opcode.space
        match = _BASE_AND_OFFSET.fullmatch(text[1:-1])
        if not match or text[:1] + text[-1:] != "[]":
            raise BackendError(f"expected an address in brackets, but found {text!r}")
        name, offset = match[1], (integer(match[2] or "0") + 2**63) % 2**64 - 2**63
        variable = self.scope.find(name) if name else None
        if variable and variable.space != "reg":
            if space not in ("generic", variable.space) and not space.startswith(variable.space):
                raise BackendError(f"{name} is in .{variable.space} memory, not .{space}")
            slot, space, offset = self.symbols.address(variable, offset, 64), self.symbols.space_of(variable), 0
        else:
            slot = self.source(name, "b32", wider=True) if name else self.symbols.constant(0, 64)
        if self.symbols.bits[slot] == 32:
            offset %= 1 << 32
            return Address(space, lambda registers: (registers[slot].view(U32) + offset).astype(S64))
        if space.startswith(("shared", "local")):
            return Address(space, lambda registers: (registers[slot].view(S64) + offset) & 0xFFFFFFFF)
        return Address(space, lambda registers: registers[slot].view(S64) + offset)

    def variables(self, text: str) -> list[Variable]:
        """The .param variables in a call's parenthesised list."""
        found = [self.scope.find(name) for name in split_operands(text[1:-1])]
        variables = [variable for variable in found if variable and variable.space == "param"]
        if len(variables) != len(found):
            raise BackendError("a call must pass its arguments and results in .param variables")
        return variables

    def label(self, name: str) -> int:
        for scope in self.scope.outwards():
            if name in scope.labels:
                self.targets.append(self.program.start_of(self.function) + scope.labels[name])
                return self.targets[-1]
        raise BackendError(f"the label {name} is not defined")

    def _non_register(self, text: str, type_name: str) -> int:
        if text in SPECIAL_REGISTERS:
            return self.symbols.special(text)
        if not text[:1].isdigit() and (match := _BASE_AND_OFFSET.fullmatch(text)) and match[1]:
            variable = self.scope.find(match[1])
            if variable and variable.space != "reg":
                return self.symbols.address(variable, integer(match[2] or "0"), BITS[type_name])
        return self.symbols.constant(literal_bits(text, type_name), BITS[type_name])

    def _sized(self, slot: int, text: str, type_name: str, wider: bool) -> int:
        bits = self.symbols.bits[slot]
        if bits != BITS[type_name] and not (wider and bits > BITS[type_name]):
            raise BackendError(f"{text} is a {bits}-bit register, which cannot hold a .{type_name} here")
        return slot
