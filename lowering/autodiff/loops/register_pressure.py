"""List scheduling of a reversed body, to lower its register pressure.

As it is derived, a body first replays everything, and adds up each cotangent only when all its parts exist. So most of
its tiles are live at once. Here an op runs as early as it can if it frees as much as it takes, and otherwise on demand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Block, Function, Op, Value
from tkdsl.ir.ops import has_side_effects, written_memory
from tkdsl.lowering.autodiff.loops.costs import LoopCosts
from tkdsl.lowering.rewriting import source_of


def reorder_for_registers(function: Function, costs: LoopCosts) -> None:
    for grid in function.grids():
        for block in (block for block in grid.body.blocks() if any(op.name == "dot" for op in block.ops)):
            scheduler = _Scheduler(block, written_memory(grid), costs)
            before, after = scheduler.peaks(block.ops), scheduler.peaks(ops := scheduler.run())
            # Operands now wait longer. They must leave room for pipeline stages and layout conversions.
            if after.registers < before.registers and after.shared <= max(before.shared, costs.chip.shared_bytes * 0.9):
                block.ops = ops


class _Peaks(NamedTuple):
    """The most bytes that are live at once."""

    registers: int
    shared: int  # in the operands of matmuls


class _Scheduler:
    def __init__(self, block: Block, written: Collection[Value], costs: LoopCosts) -> None:
        self.costs, self.position = costs, {op: i for i, op in enumerate(block.ops)}
        self.needs: dict[Op, list[Op]] = {}
        self.tiles: dict[Op, set[Value]] = {}  # that each op reads. A view counts as its source.
        self.readers: dict[Value, set[Op]] = defaultdict(set)  # that have yet to run
        self.fixed: list[Op] = []  # the ops that keep their order
        self.done: dict[Op, None] = {}
        for op in block.ops:
            inputs = op.free_values()
            self.needs[op] = [x.producer for x in inputs if x.producer and x.producer in self.position]
            if op.name == "yield" or op.regions or has_side_effects(op) or any(x in written for x in inputs):
                self.needs[op] += self.fixed[-1:]
                self.fixed.append(op)
            sources = (source_of(value, "arrange") for value in inputs if op.name != "arrange")
            self.tiles[op] = {x for x in sources if x.rank and x.producer in self.position}
            for tile in self.tiles[op]:
                self.readers[tile].add(op)

    def run(self) -> list[Op]:
        for goal in self.fixed:
            for op in self._postorder(goal):
                self._emit(op)
        return list(self.done)

    def peaks(self, ops: Sequence[Op]) -> _Peaks:
        operands = {tile for op in ops if op.name == "dot" for tile in self.tiles[op]}
        live, most = set[Value](), [0, 0]
        for op in reversed(ops):
            live = live - set(op.results) | self.tiles[op]
            most = [max(n, sum(map(self.costs.nbytes, x))) for n, x in zip(most, (live - operands, live & operands))]
        return _Peaks(*most)

    def _postorder(self, goal: Op) -> list[Op]:
        """What `goal` still needs, and then itself. Later operands go first, since they tend to need the most."""
        order: dict[Op, None] = {}
        stack = [goal]
        while stack:
            missing = [op for op in self.needs[stack[-1]] if op not in self.done and op not in order]
            if missing:
                stack.append(max(missing, key=self.position.__getitem__))
            else:
                order[stack.pop()] = None
        return list(order)

    def _emit(self, first: Op) -> None:
        pending = [first]
        while pending:
            if (op := pending.pop()) in self.done:
                continue
            for new in self._postorder(op):
                self.done[new] = None
                for tile in self.tiles[new]:
                    self.readers[tile].discard(new)
            near = {reader for tile in (*self.tiles[op], *op.results) for reader in self.readers.get(tile, ())}
            pending += sorted(filter(self._is_free, near), key=self.position.__getitem__, reverse=True)

    def _is_free(self, op: Op) -> bool:
        """Whether it needs nothing but views and scalars any more, and frees as many bytes as it takes."""
        missing = reachable(self.needs[op], lambda x: () if x in self.done else self.needs[x]) - self.done.keys()
        if op in self.fixed or any(x in self.fixed or (x.name != "arrange" and x.results[0].rank) for x in missing):
            return False
        freed = sum(self.costs.nbytes(tile) for tile in self.tiles[op] if self.readers[tile] == {op})
        return freed >= sum(map(self.costs.nbytes, op.results))
