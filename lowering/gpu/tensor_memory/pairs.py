"""Block pairs (`cta_group::2`): two blocks of a cluster make one MMA of twice the rows, and each holds half of B.

That halves what each block's shared memory holds of B, and how often it is read. Only the even block issues.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tkdsl.ir.core import Op, Shared
from tkdsl.ir.layouts import TENSOR_LANES
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.scheduled import ISSUER, PRODUCER, channels_of
from tkdsl.lowering.gpu.layouts.coalescing import swizzled
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.instructions import TCGEN05
from tkdsl.lowering.gpu.mma.partition import MmaPartition
from tkdsl.lowering.gpu.tensor_memory.placement import operand_source
from tkdsl.lowering.schedule import Schedule

PAIRED_COLUMN_STEP = 32


def suits_a_pair(rows: int, columns: int) -> bool:
    return rows % TENSOR_LANES == 0 and columns % PAIRED_COLUMN_STEP == 0 and columns <= TCGEN05.widest[0]


def halved_loads(plans: Mapping[Op, MmaPartition]) -> set[Op | None]:
    """The ops that make these matmuls' B. A pair must lie along an axis on which those do not depend."""
    return {operand_source(dot.operands[1 - plan.swapped]).producer for dot, plan in plans.items()}


def pair_blocks(grid: Op, schedule: Schedule) -> None:
    """Every B must be a load that both blocks make, and the threads may not read what TMA brings for the MMAs."""
    if not (schedule.pairs and "tensor_columns" in grid.attributes and grid["rasterization"].cluster == 2):
        return
    channels, halved = channels_of(grid), defaultdict[tuple[str, int], set[int | None]](set)
    for mma in (op for op in grid.walk() if op.name == "tensor_mma"):
        (result,) = channels[mma["channel"]].tiles
        row, column = result.layout.order
        if not suits_a_pair(result.static_shape[row], result.static_shape[column]):
            return
        for side, view in enumerate(map(Arranged.of, mma.multiplicands)):
            receive = view.source.producer
            assert receive is not None
            halved[receive["channel"], receive["part"]].add(view.axes[column] if side == column else None)
    fed = {name: channel for name, channel in channels.items() if channel.destination == ISSUER}
    sends = {(op["channel"], op["part"]): op for op in grid.walk() if op.name == "send" and op["channel"] in fed}
    if any(len(axes) > 1 for axes in halved.values()) or any(c.also_read_by or c.subtiles for c in fed.values()):
        return
    axes = {place: axis for place, (axis,) in halved.items() if axis is not None}
    is_plain = all(send.attributes.get("tma") and not send["overhang"] for send in sends.values())
    if not (is_plain and all(place in sends and sends[place]["peers"] == 2 for place in axes)):
        return
    tiles = {(name, part): _with_halves(channels[name].tiles[part], axis) for (name, part), axis in axes.items()}
    if not all(tile.layout.swizzle for tile in tiles.values()):
        return
    for send in sends.values():
        send.attributes["peers"] = 1
    for name, channel in fed.items():
        if channel.source == PRODUCER:
            own = tuple(tiles.get((name, part), tile) for part, tile in enumerate(channel.tiles))
            cuts = tuple((part, axis) for (other, part), axis in axes.items() if other == name)
            channels[name] = replace(channel, tiles=own, peers=1, halved=cuts)
    grid.attributes.update(channels=tuple(channels.values()), pairs=True)


def _with_halves(tile: Shared, axis: int) -> Shared:
    """The same tile, with a swizzle that suits each half."""
    half = replaced(tile.static_shape, axis, tile.static_shape[axis] // 2)
    return replace(tile, layout=swizzled(half, tile.layout.order[-1], tile.dtype.itemsize, {}))
