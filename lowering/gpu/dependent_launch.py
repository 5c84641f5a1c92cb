"""Programmatic dependent launch: a grid starts while earlier launches of its call still run, and waits when it must.

Each grid lets its successor start at once, so any earlier launch may still be running. But each also waits before it
ends, so the end of one launch implies the end of all those before it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.ops import is_guarded, is_pure, written_memory
from tkdsl.ir.ops.scheduled import ISSUER, programs_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import minimum
from tkdsl.lowering.passes.dce import remove_dead_code


@dataclass(frozen=True)
class Neighbours:
    """The other launches of a call that one grid's may overlap."""

    has_earlier: bool = False
    has_later: bool = False
    written: frozenset[Value] = frozenset()  # by the earlier ones


def neighbours_of(function: Function) -> dict[Op, Neighbours]:
    """In a loop of launches, each grid comes both before and after all the loop's grids, and so itself."""
    found: dict[Op, Neighbours] = {}
    written, grids = frozenset[Value](), function.grids()
    outermost = {op: loops[0] for op, loops in function.body.walk_with_loops() if op.name == "grid" and loops}
    for grid in grids:
        if loop := outermost.get(grid):
            written |= written_memory(loop)
        found[grid] = Neighbours(bool(found or loop), bool(grid is not grids[-1] or loop), written)
        written |= written_memory(grid)
    return found


def overlap_launches(grid: Op, neighbours: Neighbours) -> None:
    """Each role waits just before it first touches anything but an argument that nothing has written."""
    if neighbours.has_earlier:
        written = neighbours.written | written_memory(grid)
        memories = (value for value in grid.free_values() if isinstance(value.type, Memory))
        changing = dict.fromkeys(memory for memory in memories if memory in written or memory.producer)
        depth = min((channel.depth for channel in grid["channels"] if channel.source != ISSUER), default=0)
        for role, program in programs_of(grid):
            position = next((i for i, op in enumerate(program.ops) if _depends(op, changing)), len(program.ops))
            if role.computes or position < len(program.ops):
                prefetches = _prefetches([] if role.computes else program.ops[position:], changing, depth)
                program.ops.insert(position, Op("grid_wait", list(changing), {}, [], [prefetches]))
    if neighbours.has_later:
        grid.body.ops.insert(0, Op("launch_dependents", [], {}, []))


def _depends(outer: Op, changing: Collection[Value]) -> bool:
    return any(op.name == "print" or any(value in changing for value in op.operands) for op in outer.walk())


def _prefetches(ops: list[Op], changing: Collection[Value], depth: int) -> Block:
    prefetcher = _Prefetcher(changing, depth)
    prefetcher.visit_all(ops)
    remove_dead_code(prefetcher.block)
    return prefetcher.block


class _Prefetcher(Rewriter):
    """Makes L2 prefetches of the TMA loads that would fill the ring buffers, where they do not depend on the wait."""

    def __init__(self, changing: Collection[Value], depth: int) -> None:
        super().__init__()
        self.unknown, self.depth = set(changing), depth
        self.has_reached_loop = False

    def visit(self, op: Op) -> None:
        if op.name == "for" and not self.has_reached_loop:
            self.has_reached_loop = True
            if self.unknown.isdisjoint(op.symbols()) and not is_guarded(op):
                self._first_iterations(op)
        elif self.unknown.isdisjoint(op.inputs()):
            if is_pure(op):
                return super().visit(op)
            if op.name == "send" and op.attributes.get("tma"):
                window = {name: self.mapped(op[name]) for name in ("origin", "extent", "peers")}
                self.add("prefetch", op.operands, ring=op["channel"], part=op["part"], **window)
        return self.unknown.update(op.results)

    def _first_iterations(self, loop: Op) -> None:
        (old,) = loop.axes
        span = self.mapped(old.range)
        axis = new_axis(replace(span, stop=minimum(span.stop, span.start + self.depth * (span.step or 1))))
        self.bind(old.position, axis.position)
        self.unknown.update(loop.carried)
        with self.inside(loop_body([axis], [])) as body:
            self.visit_all(loop.body.ops[:-1])
            self.add("yield", [])
        self.add("for", [], [], [body], ranges=(axis.range,))
