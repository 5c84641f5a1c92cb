"""Splits a loop's body into the phases that `timeline` simulates: each MMA, and the work between the MMAs."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tkdsl.ir.core import Op, Value
from tkdsl.lowering.gpu.layouts.views import Arranged


@dataclass
class Phase:
    is_mma: bool
    after: tuple[int, ...]
    ops: list[Op] = field(default_factory=list)
    reads: list[tuple[int, int]] = field(default_factory=list)

    @cached_property
    def label(self) -> str:
        names = ["mma"] if self.is_mma else dict.fromkeys(op.attributes.get("kind", op.name) for op in self.ops)
        where = next((op.location.innermost for op in self.ops if op.location), None)
        return " ".join(names) + (f" ({os.path.basename(where.file)}:{where.line})" if where else "")


def cut_into_phases(
    ops: Sequence[Op], numbers: Mapping[Value, int], mmas: Collection[Op], late: Collection[Op]
) -> list[Phase]:
    """`numbers` gives each received tile's load. Software pipelining delays the `late` ops by one iteration."""
    phases: list[Phase] = []
    in_flight: dict[Value, int] = {}
    for op in ops:
        is_received = not numbers.keys().isdisjoint(op.results)
        if op.regions or is_received or op.name in ("yield", "arrange", "const", "index", "print", "expect"):
            continue
        sources = [Arranged.of(value).source for value in op.operands]
        chained = sources[2:] if op in mmas else []  # An accumulator passes between MMAs without a wait.
        after = tuple(in_flight.pop(value) for value in sources if value in in_flight and value not in chained)
        if not phases or after or phases[-1].is_mma:
            phases.append(Phase(False, after))
        if op in mmas:  # The phase before an MMA moves its operands into place.
            phases.append(Phase(True, ()))
            in_flight[op.result] = len(phases) - 1
        phases[-1].ops.append(op)
        phases[-1].reads += [(numbers[value], int(op in late)) for value in sources if value in numbers]
    return phases
