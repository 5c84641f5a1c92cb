"""Runs a grid's tile scheduler for every block, and checks its assignment of tiles to blocks."""

from __future__ import annotations

import itertools
from collections import defaultdict
from fractions import Fraction
from typing import Any

import numpy as np

from tkdsl.backends.interpreter.evaluator import Evaluator, Steps
from tkdsl.errors import InternalError
from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops.counters import is_flagged
from tkdsl.ir.ops.tile_scheduler import STREAM_STEPS, scheduler_of, tile_axes


def check_tile_scheduler(grid: Op, values: dict[Value, Any]) -> list[tuple[int, ...]]:
    """Each tile must be written once, and the blocks of a cluster must keep in step, or they would deadlock.

    Returns the indices, along all the grid's axes, of the iterations that write.
    """
    scheduler, order, runner = scheduler_of(grid), grid["rasterization"], _Runner(values)
    runner.cluster, runner.blocks = order.cluster, runner.measure(scheduler["blocks"])
    dealt = [runner.tiles_of(scheduler, block) for block in range(runner.blocks)]
    rank, writers = len(tile_axes(grid)), [tile for tiles in dealt for tile, writes in tiles if writes]
    expected = set(itertools.product(*(range(runner.measure(axis.range.trips)) for axis in tile_axes(grid))))
    written = defaultdict[tuple[int, ...], Fraction](Fraction)
    for tile in writers:
        start, stop, *_ = tile[rank:] or (0, STREAM_STEPS)
        written[tile[:rank]] += Fraction(stop - start, STREAM_STEPS)
    dealt = [[(tile[: rank + 2], writes) for tile, writes in tiles] for tiles in dealt]  # with their steps
    faults = [f"writes the tile {tile} {written[tile]} times" for tile in expected if written[tile] != 1]
    faults += [f"runs {tile}, outside the grid" for tiles in dealt for tile, _ in tiles if tile[:rank] not in expected]
    common = [[tile[: order.cluster_axis] + tile[order.cluster_axis + 1 :] for tile, _ in tiles] for tiles in dealt]
    if len(dealt) % order.cluster or any(own != common[i - i % order.cluster] for i, own in enumerate(common)):
        faults.append("lets the blocks of a cluster fall out of step")
    if any(map(is_flagged, grid.walk())) and (not order.queue or order.backwards or order.cluster > 1):
        faults.append("lets a block wait for a tile that may not have started")
    if "adds_backwards" in grid.attributes and not _keeps_turns(grid):
        faults.append("lets a block wait for its turn after a tile that may not have started")
    if faults:
        hint = "this is a fault in tkdsl; please report it"
        raise InternalError(f"the tile scheduler {faults[0]}", grid.location, hint)
    return writers


def _keeps_turns(grid: Op) -> bool:
    order = grid["rasterization"]
    is_backwards = grid["adds_along"] in order.backwards
    return bool(order.queue and order.cluster == 1 and is_backwards == grid["adds_backwards"])


class _Runner(Evaluator):
    cluster: int
    blocks: int

    def tiles_of(self, scheduler: Op, block: int) -> list[tuple[tuple[int, ...], bool]]:
        """The tiles that a block runs, each with whether that block writes it."""
        self.tiles: list[tuple[tuple[int, ...], bool]] = []
        self.indices: dict[int, int] = {}
        self.values[scheduler.body.arguments[0]] = np.uint32(block)
        clusters = self.blocks // self.cluster
        self.tickets = itertools.count(clusters - 1 - block // self.cluster, clusters)  # in turn, from the last block
        self.run(scheduler.body)
        return self.tiles

    def do_work_loop(self, op: Op) -> Steps:
        (work,), (first, stop) = op.body.arguments, op.operands
        self.values[work] = self.values[first]
        while self.values[work] < self.values[stop]:
            yield from self.steps(op.body)
            self.values[work] = self.values[op.body.yielded[0]]

    def do_take_ticket(self, op: Op) -> None:
        self.values[op.result] = np.uint32(next(self.tickets))

    def do_select_tile(self, op: Op) -> None:
        self.indices[op["axis"]] = int(self.values[op.operands[0]])

    def do_run_tile(self, op: Op) -> None:
        tile = tuple(index for _, index in sorted(self.indices.items()))
        self.tiles.append((tile, all(self.values[condition] for condition in op.operands)))
