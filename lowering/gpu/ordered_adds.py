"""Ordered adds: the tiles along one axis of a grid add to the same elements, always in the same order.

Each tile has a counter, which tells how far through its loops it and all the tiles before it have added. A tile adds
only below its predecessor's count, so masks may give every tile other bounds. Blocks take their tiles from a queue, so
a predecessor has always started, and the earliest unfinished tile waits for nobody. A tile that skips ahead relays
its predecessor's count while it waits, so that it holds up no add before its own next one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.dtypes import uint32
from tkdsl.ir.sizes import Size, maximum, symbols
from tkdsl.lowering.rewriting import expand_ops
from tkdsl.lowering.schedule import Schedule

FINISHED = 0xFFFFFFFF


def adds_in(scope: Block | Op) -> Iterator[Op]:
    return (op for op in scope.walk() if op.name == "store" and "combine" in op.attributes)


def adds_backwards(grid: Op) -> bool:
    """Whether the last tile adds first. Where later tiles start further on, as under a causal mask, it is ahead.

    The same goes for documents, and for most other masks that need a list of tiles.
    """
    position = grid.axes[grid["adds_along"]].position
    starts = (op.axes[0].range.start for op in grid.walk() if op.name == "for")
    return _skips_tiles(grid) or any(position in symbols(start) for start in starts)


def _skips_tiles(grid: Op) -> bool:
    return any("tile_list" in op.attributes or "within" in op.attributes for op in grid.walk())


def order_adds(function: Function, schedule: Schedule) -> None:
    (grid,) = function.grids()
    if "adds_along" not in grid.attributes or schedule.deterministic is False:
        return
    along, counts = grid["adds_along"], [axis.range.trips for axis in grid.axes]
    indices = [(axis.position.size - axis.range.start) // (axis.range.step or 1) for axis in grid.axes]
    is_backwards = grid.attributes["adds_backwards"] = adds_backwards(grid)
    earlier = counts[along] - 1 - indices[along] if is_backwards else indices[along]
    own: Size = 0
    for i in (i for i in range(len(counts)) if i != along):
        own = own * counts[i] + indices[i]
    own = 1 + own * counts[along] + earlier  # The first counter is the queue's.
    counters = Value(Memory(uint32, (1 + math.prod(counts),), 0), "progress")
    function.body.ops.insert(0, Op("alloc", [], {"fill": None}, [counters], location=grid.location))

    def in_turn(ops: list[Op], done: Size, count: Size, source: Op) -> list[Op]:
        builder = Builder()
        builder.location = source.location
        is_first = builder.elementwise("eq", builder.index(earlier), builder.index(0))
        needed = builder.elementwise("where", is_first, builder.index(0), builder.index(count))
        relay: dict[str, Any] = {"relay": (own, done)} if _skips_tiles(grid) else {}
        builder.add("await_count", [counters, needed], at=own - 1, **relay)
        builder.block.ops += ops
        builder.add("signal", [counters, builder.index(count)], at=own)
        return builder.block.ops

    (add,) = adds_in(grid)
    *_, innermost = next(loops for op, loops in grid.body.walk_with_loops() if op is add)
    done = maximum(add["turn"] - (innermost.axes[0].range.step or 1), 0)
    loop = next(op for op in grid.body.ops if add in op.walk())
    expand_ops(grid.body, lambda op: in_turn([op], done, op["turn"], op) if op is add else [op])
    position = grid.body.ops.index(loop) + 1
    grid.body.ops[position:position] = in_turn([], FINISHED, FINISHED, add)
