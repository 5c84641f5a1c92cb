"""The record of what a launch ran."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tkdsl.errors import Location

from ..ptx.types import Array

if TYPE_CHECKING:
    from ..ptx.program import Program

Key = TypeVar("Key")


@dataclass
class Tally:
    """What a running launch adds to, mostly by PTX line."""

    runs: Counter[tuple[int, int]] = field(default_factory=Counter)  # warps, by the first and last pc of a run
    flops: Counter[int] = field(default_factory=Counter)
    wavefronts: Counter[int] = field(default_factory=Counter)
    conflicts: Counter[int] = field(default_factory=Counter)
    bytes_moved: Counter[tuple[int, int, bool]] = field(default_factory=Counter)  # by line, region and whether written
    assumed_orders: set[tuple[int, int]] = field(default_factory=set)


@dataclass(frozen=True)
class Line:
    """One line of PTX, summed over a launch."""

    number: int
    text: str
    source: Location | None  # the line that it was compiled from, if the PTX says
    instructions: dict[str, int]  # executions by warps, for each unit
    executions: int  # of the line, by warps
    flops: int
    wavefronts: int
    conflicts: int
    bytes_read: int
    bytes_written: int


@dataclass(frozen=True, repr=False)
class Record:
    """What one launch ran. See docs/simulator.md."""

    _program: Program
    _tally: Tally
    _arguments: dict[int, tuple[Array, int]]  # by position: each array and its region
    _only_main_loops: bool = False

    @property
    def entry(self) -> str:
        return self._program.entry.name

    @property
    def main_loops(self) -> Record:
        """The part of this record that lies in the innermost loops around tensor-core instructions."""
        return replace(self, _only_main_loops=True)

    @cached_property
    def lines(self) -> list[Line]:
        """The lines that ran, in order."""
        program, tally = self._program, self._tally
        executions = np.zeros(len(program.steps), np.int64)
        for (first, last), warps in tally.runs.items():
            executions[first : last + 1] += warps
        statements = defaultdict(list)
        for pc in np.flatnonzero(executions).tolist():
            if program.units[pc] and (pc in program.main_loops or not self._only_main_loops):
                statements[program.lines[pc]].append(pc)
        moved = _sum(((line, is_write), count) for (line, _, is_write), count in tally.bytes_moved.items())
        return [
            Line(
                number,
                program.text_at(pcs[0]),
                program.sources.find(number),
                _sum((program.units[pc], int(executions[pc])) for pc in pcs),
                int(executions[pcs].max()),
                tally.flops[number],
                tally.wavefronts[number],
                tally.conflicts[number],
                moved[number, False],
                moved[number, True],
            )
            for number, pcs in sorted(statements.items())
        ]

    @property
    def instructions(self) -> Counter[str]:
        """Executions by warps, for each unit."""
        return _sum(item for line in self.lines for item in line.instructions.items())

    @property
    def flops(self) -> int:
        """Of the tensor cores, at two for each multiply-add."""
        return sum(line.flops for line in self.lines)

    @property
    def wavefronts(self) -> int:
        return sum(line.wavefronts for line in self.lines)

    @property
    def conflicts(self) -> int:
        """The wavefronts that bank conflicts cause."""
        return sum(line.conflicts for line in self.lines)

    @property
    def assumed_orders(self) -> list[tuple[int, int]]:
        """Pairs of PTX lines, whose tcgen05 work must run as issued although the manual does not promise it."""
        return sorted(self._tally.assumed_orders)

    def bytes_read(self, argument: Array | int | None = None) -> int:
        """Of global memory: all of it, the argument at a position, or the arguments that an array overlaps."""
        return self._bytes_moved(argument, False)

    def bytes_written(self, argument: Array | int | None = None) -> int:
        return self._bytes_moved(argument, True)

    def __repr__(self) -> str:
        return (
            f"<Record of {self.entry}: {self.instructions.total()} instructions, {self.flops} FLOPs, "
            f"{self.bytes_read()} bytes read, {self.bytes_written()} written, {self.conflicts} bank conflicts>"
        )

    def _bytes_moved(self, argument: Array | int | None, written: bool) -> int:
        numbers = {line.number for line in self.lines}
        regions = {
            region
            for position, (array, region) in self._arguments.items()
            if (np.may_share_memory(argument, array) if isinstance(argument, np.ndarray) else argument == position)
        }
        return sum(
            count
            for (line, region, is_write), count in self._tally.bytes_moved.items()
            if is_write == written and line in numbers and (argument is None or region in regions)
        )


def _sum(items: Iterable[tuple[Key, int]]) -> Counter[Key]:
    totals: Counter[Key] = Counter()
    for key, count in items:
        totals[key] += count
    return totals
