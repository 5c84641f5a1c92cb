"""Prints how a block finds its iterations of the grid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tkdsl.backends.cuda.digits import times, total
from tkdsl.backends.cuda.emitter import Emitter
from tkdsl.backends.cuda.scalars import grouped
from tkdsl.ir.core import Op
from tkdsl.ir.scheduled import Walk
from tkdsl.ir.sizes import Size, ceil_divide, divisor, minimum


def _counts(grid: Op) -> list[Size]:
    """How many turns each axis takes. A cluster takes several of its iterations in one."""
    walk: Walk = grid["walk"]
    return [ceil_divide(a.range.trips, walk.cluster if i == walk.cluster_axis else 1) for i, a in enumerate(grid.axes)]


def iterations(grid: Op) -> Size:
    """With those that only fill up a cluster."""
    count: Size = math.prod(_counts(grid)) * grid["walk"].cluster
    return count


def blocks(grid: Op) -> Size:
    return minimum(iterations(grid), grid["walk"].blocks) if grid["walk"].blocks else iterations(grid)


@contextmanager
def each_iteration(out: Emitter) -> Iterator[None]:
    """Declares the grid's positions, within a loop if the block is persistent."""
    grid, walk = out.grid, out.grid["walk"]
    out.point_at(grid.location)
    work = "blockIdx.x" + f" / {walk.cluster}" * (walk.cluster > 1)

    def declared(name: str, code: str) -> str:
        out.line(f"const unsigned {(name := out.names.fresh(name))} = {code};")
        return name

    counts = [
        ""
        if i == 0 and not (walk.blocks or walk.group > 1 or 0 in walk.backwards)
        else declared(f"{axis.position.name or 'at'}_count", out.size(count))
        for i, (axis, count) in enumerate(zip(grid.axes, _counts(grid)))
    ]
    with ExitStack() as stack:
        if walk.blocks:
            first, work, step = work, out.names.fresh("work"), walk.blocks // walk.cluster
            # Where iterations get shorter, every other round is dealt from the far end, which evens out the blocks.
            advance = f"= ({work} / {step} + 1) * {2 * step} - 1 - {work}" if walk.backwards else f"+= {step}"
            heading = f"ROLLED for (unsigned {work} = {first}; {work} < {' * '.join(counts) or 1}; {work} {advance})"
            stack.enter_context(out.braces(heading))
        turns = [""] * len(counts)
        if walk.group > 1 and counts[1:]:
            *outer, inner = counts
            band = declared("band", f"{work} / {inner} / {walk.group} * {walk.group}")
            height = declared("height", f"least({' * '.join(outer)} - {band}, {walk.group}u)")
            within = declared("in_band", f"{work} - {band} * {inner}")
            turns[-1], work = f"{within} / {height}", f"({band} + {within} % {height})"
        for i in (i for i in reversed(range(len(counts))) if not turns[i]):
            turns[i], work = f"{work} % {counts[i]}" if i else work, f"{work} / {counts[i]}"
        for i, (axis, turn) in enumerate(zip(grid.axes, turns)):
            turn = f"{counts[i]} - 1 - {grouped(turn)}" if i in walk.backwards else turn
            if walk.cluster > 1 and i == walk.cluster_axis:
                turn = f"{grouped(turn)} * {walk.cluster} + blockIdx.x % {walk.cluster}"
                if divisor(axis.range.trips) % walk.cluster:
                    own, last = declared("turn", turn), f"unsigned({out.size(axis.range.trips - 1)})"
                    out.line(
                        "// A block with nothing left to do repeats its neighbour's iteration, and stores nothing."
                    )
                    out.guards = [out.names.fresh("real")]
                    out.line(f"[[maybe_unused]] const bool {out.guards[0]} = {own} <= {last};")
                    turn = f"least({own}, {last})"
            type, name = out.position(axis)
            start = total([out.size(axis.range.start), times(f"{type}({turn})", axis.range.step or 1)])
            out.line(f"[[maybe_unused]] const {type} {name} = {start};")
        yield
