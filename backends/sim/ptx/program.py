"""Decode a kernel, and the functions that it calls, into one list of steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import accumulate

from tkdsl.errors import ArgumentError, BackendError

from ..counters.units import STEPS, unit_of
from ..execution.lanes import Lanes
from ..execution.machine import Step, Warpgroup
from ..instructions import guard_loaded_registers, guard_wgmma_registers, guarded, meeting_point
from .opcodes import look_up
from .operands import Instruction
from .reconvergence_order import loops, statement_ranks
from .sources import SourceMap
from .symbols import Symbols
from .syntax import LABEL, Function, Statement, malformed, parse

_NEVER_FALL_THROUGH = ("bra", "brx", "ret", "exit", "trap")


class Program:
    """Functions do not recurse, so each has fixed registers and a fixed frame, and a call is only a branch."""

    def __init__(self, ptx: str, entry: str) -> None:
        self.ptx = ptx
        self.module = parse(ptx)
        entries = {name: function for name, function in self.module.functions.items() if function.is_entry}
        if entry not in entries:
            raise ArgumentError(f"the PTX has no entry named {entry!r}; it has: {', '.join(entries) or 'none'}")
        self.entry = entries[entry]
        self.symbols = Symbols(self.entry)
        self.steps: list[Step] = []
        self.lines: list[int] = []  # by pc
        self.units: list[str] = []  # by pc; a label has none
        self.ranks: list[float] = []  # by pc: of diverged threads, those at the lowest rank run first

        # What decoders learn about the program as a whole.
        self.copied_from: defaultdict[int, list[int]] = defaultdict(list)  # the sources of plain moves into a slot
        self.wgmma_slots: set[int] = set()  # accumulators and A operands of wgmma
        self.wgmma_sources: list[int] = []  # those, and whatever is moved into them
        self.tensor_load_slots: set[int] = set()  # what tcgen05.ld fills
        self.cta_group = 0  # of the tcgen05 instructions, if there are any
        self.largest_register_request = 0
        self.result_copiers: dict[int, Callable[[Warpgroup, Lanes], None]] = {}  # by the pc of a call

        self._functions = [self.entry]
        self._starts = {self.entry: 0}
        self._callees: defaultdict[Function, set[Function]] = defaultdict(set)
        self._branches: dict[Function, dict[int, list[int]]] = {}
        self._decode()
        # By pc, the steps before it: a rough measure of the time that simulating takes.
        self.costs = [0, *accumulate(STEPS.get(unit, 1) for unit in self.units)]
        # An initialiser may name another table, which then joins the list being walked.
        self.table_contents = [self.symbols.contents(table, self.module.scope) for table in self.symbols.tables]

    @cached_property
    def sources(self) -> SourceMap:
        return SourceMap(self._text)

    @cached_property
    def main_loops(self) -> set[int]:
        """The pcs of the innermost loop round each tensor-core instruction."""
        bodies = [
            {self._starts[function] + index for index in body}
            for function, branches in self._branches.items()
            for body in loops(branches)
        ]
        mmas = {pc for pc, unit in enumerate(self.units) if unit == "tensor"}
        innermost = [
            body for body in bodies if body & mmas and not any(inner & mmas for inner in bodies if inner < body)
        ]
        return set().union(*innermost)

    @cached_property
    def _text(self) -> list[str]:
        return self.ptx.split("\n")

    def start_of(self, function: Function) -> int:
        return self._starts[function]

    def link(self, caller: Function, callee: Function) -> int:
        """Bring a called function into the program, and say where it starts."""
        if self._reaches(callee, caller):
            raise BackendError(f"{callee.name} is recursive, which the simulator does not support")
        self._callees[caller].add(callee)
        if callee not in self._starts:
            self._starts[callee] = sum(len(function.body) for function in self._functions)
            self._functions.append(callee)
        return self._starts[callee]

    def text_at(self, pc: int) -> str:
        text = " ".join(self._text[self.lines[pc] - 1].split())
        return text if len(text) <= 160 else f"{text[:90]} ... {text[-65:]}"

    def _reaches(self, start: Function, goal: Function) -> bool:
        return start is goal or any(self._reaches(callee, goal) for callee in self._callees[start])

    def _decode(self) -> None:
        instructions = []
        for depth, function in enumerate(self._functions):  # decoding a call adds to the list
            start = len(self.steps)
            branches = self._branches[function] = {}
            for index, statement in enumerate(function.body):
                self.lines.append(statement.line)
                if statement.opcode == LABEL:
                    self.steps.append(meeting_point(start + index))
                    branches[index] = [index + 1]
                    self.units.append("")
                    continue
                instruction = self._decode_statement(function, statement)
                instructions.append(instruction)
                self.units.append(unit_of(instruction.opcode))
                if instruction.opcode.name in _NEVER_FALL_THROUGH:
                    branches[index] = [pc - start for pc in instruction.targets]
                    if statement.guard:
                        branches[index].append(index + 1)
            # Threads inside a call finish it before those that skipped it go on.
            self.ranks += [rank - depth * 2**32 for rank in statement_ranks(len(function.body), branches)]
        guard_wgmma_registers(self, instructions)
        guard_loaded_registers(self, instructions)

    def _decode_statement(self, function: Function, statement: Statement) -> Instruction:
        try:
            opcode, decoder = look_up(statement.opcode)
            instruction = Instruction(self, function, statement, opcode, len(self.steps))
            step = decoder(instruction)
            if not instruction.is_counted:
                instruction.expect(0)
            self.steps.append(guarded(instruction, statement.guard, step) if statement.guard else step)
        except BackendError as error:
            raise malformed(self.ptx, statement.line, error.message) from None
        return instruction


@lru_cache(maxsize=32)
def load_program(ptx: str, entry: str) -> Program:
    return Program(ptx, entry)
