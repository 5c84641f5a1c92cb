"""Finds the grids that are one loop over the tiles of a scan, which blocks or cores could share.

Fusion scans each tile, marks that `scan` as `continued`, and carries its last element to the next iteration as the
*prefix*. If a loop carries nothing else, its iterations depend on one another only through their tiles' totals.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tkdsl.errors import Location
from tkdsl.ir.analysis.dependence import forward_slice
from tkdsl.ir.builder import Builder, loop_body
from tkdsl.ir.core import Op, Shape, Tensor, Value
from tkdsl.ir.ops import OPS, Effect, has_side_effects, reads_memory, written_memory
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, minimum
from tkdsl.lowering.fusion.notes import place_of
from tkdsl.lowering.rewriting import positions_along

Totals = Mapping[Op, Sequence[Value]]  # for each scan, a value for each of its results


class ScanLoop(NamedTuple):
    loop: Op
    prefixes: dict[Op, dict[int, Value]]  # for each scan, in order, the carried value of each result that has one

    def stages(self) -> list[list[Op]]:
        """The scans in groups, each of which needs the prefixes of earlier groups only."""
        stages, left = [], list(self.prefixes)
        while left:
            late = forward_slice((x for scan in left for x in self.prefixes[scan].values()), self.loop.body.ops)
            stages.append([scan for scan in left if late.isdisjoint(scan.operands)])
            left = [scan for scan in left if scan not in stages[-1]]
        return stages

    def shape_of_total(self, scan: Op) -> Shape:
        return next(iter(self.prefixes[scan].values())).shape


@dataclass(frozen=True)
class ScanNote:
    location: Location | None
    method: str

    def __str__(self) -> str:
        return f"parallel scan: the scan at {place_of(self.location)} has few rows, so it is split {self.method}"

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "scan", "line": self.location.innermost.line if self.location else None, "method": self.method}


def scan_loop_of(grid: Op) -> ScanLoop | None:
    """The rest of the grid's body must be safe to repeat for each tile."""
    loops = [op for op in grid.body.ops if op.name == "for"]
    if len(loops) != 1:
        return None
    (loop,), written = loops, written_memory(grid)
    others = [inner for op in grid.body.ops if op is not loop for inner in op.walk()]
    if any(has_side_effects(op) or op.axes or (reads_memory(op) and op.operands[0] in written) for op in others):
        return None
    if loop.axes[0].range.start != 0 or any(value in loop.results for op in others for value in op.inputs()):
        return None
    prefixes: dict[Op, dict[int, Value]] = {op: {} for op in loop.body.ops if "continued" in op.attributes}
    for carried, last in zip(loop.carried, loop.body.yielded):
        joined = take.operands[0].made_by("where") if (take := last.made_by("take")) else None
        if not joined or (scan := joined.operands[1].producer) not in prefixes:
            return None
        prefixes[scan][scan.results.index(joined.operands[1])] = carried
    return ScanLoop(loop, {scan: found for scan, found in prefixes.items() if found}) if loop.carried else None


def last_along(builder: Builder, tiles: Sequence[Value], axis: int, index: Value | None = None) -> list[Value]:
    """The last element of each tile along `axis`, or the one at `index`."""
    whole = tiles[0].shape
    shape = (*whole[:axis], *whole[axis + 1 :])
    indices = [positions_along(builder, shape, i) for i in range(len(shape))]
    indices.insert(axis, index or builder.index(whole[axis] - 1))
    return [gather(builder, tile, indices, shape) for tile in tiles]


def reduction_of(scan: Op) -> str | None:
    """The kind of reduction that gives a scan's total, if one does."""
    steps = [(step.name, sorted(step.operands)) for step in scan["combine"].steps]
    is_plain = scan["combine"].results == (2,) and not scan.results[0].dtype.is_narrow_float
    return next((kind for kind, x in REDUCTIONS.items() if is_plain and steps == [(x.combine, [0, 1])]), None)


class ScanChunker(Rewriter):
    """Copies a scan's loop for one chunk of its range. `before` holds the totals of the chunks before, where known."""

    def __init__(self, found: ScanLoop) -> None:
        super().__init__()
        self.found = found
        self.before: dict[Op, Sequence[Value]] = {}
        self.has_effects = True

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self.copy(op) if self.has_effects or OPS[op.name].effect not in (Effect.WRITE, Effect.ORDERED) else []

    def like_totals(self, scan: Op) -> list[Value]:
        shape = self.mapped(self.found.shape_of_total(scan))
        return [Value(Tensor(result.dtype, shape), "total") for result in scan.results]

    def chunk(self, start: Size, length: Size, wanted: Collection[Op]) -> Totals:
        """Emits a loop that only finds the totals of the scans `wanted`, or if there are none, does all the work."""
        loop, self.has_effects = self.found.loop, not wanted
        (old,), initial = loop.axes, {carried: self[x] for carried, x in zip(loop.carried, loop.operands)}
        for scan, totals in self.before.items():
            initial |= {carried: totals[i] for i, carried in self.found.prefixes[scan].items()}
        span = replace(old.range, start=start, stop=minimum(start + length, old.range.stop))
        axis, sums = self.copy_axis(old._replace(range=span)), {scan: self.like_totals(scan) for scan in wanted}
        running = [total for totals in sums.values() for total in totals]
        zeros = [self.full(total.shape, self.const(0, total.dtype)) for total in running]
        for carried in loop.carried:
            self.bind(carried, Value(self.type_of(carried), carried.name))
        with self.inside(loop_body([axis], [*(self[carried] for carried in loop.carried), *running])) as body:
            prefixes = self.inline(loop.body)
            is_first = self.elementwise("eq", self.index(axis.position.size), self.index(start))
            self.add("yield", [*prefixes, *(x for scan in sums for x in self._added(scan, sums[scan], is_first))])
        self.location, self.has_effects = loop.location, True
        ends = iter(self.loop(axis, [*initial.values(), *zeros], body).results[len(initial) :])
        return {scan: [next(ends) for _ in scan.results] for scan in wanted}

    def _added(self, scan: Op, sums: Sequence[Value], is_first: Value) -> list[Value]:
        if kind := reduction_of(scan):
            own = [self.reduce(kind, self[scan.operands[0]], [scan["axis"]])]
        else:
            own = last_along(self, [self[result] for result in scan.results], scan["axis"])
        return [self.elementwise("where", is_first, *pair) for pair in zip(own, scan["combine"].build(self, sums, own))]
