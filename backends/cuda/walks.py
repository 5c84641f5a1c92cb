"""Prints how a block finds its iterations of the grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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


def _declared(out: Emitter, name: str, code: str) -> str:
    out.line(f"[[maybe_unused]] const unsigned {(name := out.names.fresh(name))} = {code};")
    return name


@contextmanager
def each_iteration(out: Emitter) -> Iterator[None]:
    """Declares the grid's positions, within a loop if the block is persistent."""
    grid, walk = out.grid, out.grid["walk"]
    out.point_at(grid.location)
    names = (f"{axis.position.name or 'at'}_count" for axis in grid.axes)
    counts = [_declared(out, name, out.size(count)) for name, count in zip(names, _counts(grid))]
    first = "blockIdx.x" + f" / {walk.cluster}" * (walk.cluster > 1)
    if not walk.blocks:
        _declare_positions(out, first, counts)
        yield
        return
    work, step = out.names.fresh("work"), walk.blocks // walk.cluster
    # Where iterations get shorter, every other round is dealt from the far end, which evens out the blocks.
    advance = f"= ({work} / {step} + 1) * {2 * step} - 1 - {work}" if walk.backwards else f"+= {step}"
    with out.braces(f"ROLLED for (unsigned {work} = {first}; {work} < {' * '.join(counts) or 1}; {work} {advance})"):
        _declare_positions(out, work, counts)
        yield


def _turns(out: Emitter, work: str, counts: Sequence[str], group: int) -> list[str]:
    """How far along each axis the iteration numbered `work` lies."""
    if not counts[1:]:
        return [work] * len(counts)
    *outer, inner = counts
    if group == 1:
        return [*_turns(out, f"{work} / {inner}", outer, 1), f"{work} % {inner}"]
    band = _declared(out, "band", f"{work} / {inner} / {group} * {group}")
    height = _declared(out, "height", f"least({' * '.join(outer)} - {band}, {group}u)")
    within = _declared(out, "in_band", f"{work} - {band} * {inner}")
    return [*_turns(out, f"({band} + {within} % {height})", outer, 1), f"{within} / {height}"]


def _declare_positions(out: Emitter, work: str, counts: Sequence[str]) -> None:
    walk: Walk = out.grid["walk"]
    for i, (axis, turn) in enumerate(zip(out.grid.axes, _turns(out, work, counts, walk.group))):
        if i in walk.backwards:
            turn = f"{counts[i]} - 1 - {grouped(turn)}"
        if walk.cluster > 1 and i == walk.cluster_axis:
            turn = _own_turn(out, turn, axis.range.trips, walk.cluster)
        type, name = out.position(axis)
        start = total([out.size(axis.range.start), times(f"{type}({turn})", axis.range.step or 1)])
        out.line(f"[[maybe_unused]] const {type} {name} = {start};")


def _own_turn(out: Emitter, shared: str, trips: Size, cluster: int) -> str:
    own = f"{grouped(shared)} * {cluster} + blockIdx.x % {cluster}"
    if divisor(trips) % cluster == 0:
        return own
    own, last = _declared(out, "turn", own), f"unsigned({out.size(trips - 1)})"
    out.guards = [out.names.fresh("real")]
    out.line("// A block with nothing left to do repeats its neighbour's iteration, and stores nothing.")
    out.line(f"[[maybe_unused]] const bool {out.guards[0]} = {own} <= {last};")
    return f"least({own}, {last})"
