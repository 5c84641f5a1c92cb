"""The tile shapes that a GPU schedule implies."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from tkdsl.ir.core import Op
from tkdsl.ir.layouts import TENSOR_LANES
from tkdsl.ir.sizes import Size, Symbol
from tkdsl.lowering.gpu.encodings.costs import depth_granule, encodings_of
from tkdsl.lowering.gpu.mma.partition import MmaPartition, warpgroups_in
from tkdsl.lowering.passes.tiling import Tiling
from tkdsl.lowering.passes.whole_axes import axes_of
from tkdsl.lowering.schedule import Schedule, named_tiles, tile_symbol


def matmuls_of(grid: Op) -> list[Op]:
    return [op for op in grid.walk() if op.name == "dot"]


def mma_granules(matmuls: Iterable[Op], plans: Sequence[MmaPartition], warps: int) -> dict[Size, int]:
    """What each size must be padded to a multiple of, to suit the tensor cores."""
    granules: dict[Size, int] = {}
    for dot, plan in zip(matmuls, plans):
        if plan.uses_tensor_cores:
            (*batch, m, n), mma, (a, _) = dot.result.shape, plan.instruction(dot), dot.multiplicands
            wanted = [*zip((m, n), plan.granules(mma, warpgroups_in(warps))), *((size, 1) for size in batch)]
            wanted.append((a.shape[-1], depth_granule(dot, mma.depth_bytes)))
            if plan.in_tensor_memory:
                wanted += [(size, TENSOR_LANES) for size, encoding in zip((m, n), encodings_of(dot)) if encoding]
            for size, granule in wanted:
                granules[size] = math.lcm(granules.get(size, 1), granule)
    return granules


def plain_granule(longest: int) -> int:
    """Threads tile powers of two, so a long axis pads to a quarter of the next one, and a short axis to all of it.

    An eighth will do once it gives a vector to every thread of a small block.
    """
    power = 1 << (longest - 1).bit_length()
    return power if power <= 16 else power // 4 if power <= 4096 else power // 8


def sorted_sizes(grid: Op) -> set[Size]:
    return {op["length"] for op in grid.walk() if op.name == "sort"}


def padded_tiling(
    steps: Mapping[Symbol, int], sizes: Iterable[Size], granules: dict[Size, int], in_networks: Iterable[Size]
) -> Tiling:
    """The sizes `in_networks` are sorted, and so pad to powers of two, unless a matmul has other needs."""
    unpadded = Tiling(steps)
    granules = {size: 1 << (unpadded.longest(size) - 1).bit_length() for size in in_networks} | granules
    return Tiling(steps, {size: granules.get(size) or plain_granule(unpadded.longest(size)) for size in sizes})


def tiling_for(grid: Op, schedule: Schedule) -> Tiling:
    assert schedule.warps is not None
    steps: dict[Symbol, int] = {tile_symbol(axis): schedule.tiles[name] for name, axis in named_tiles(grid).items()}
    granules = mma_granules(matmuls_of(grid), list(map(MmaPartition.named, schedule.products or ())), schedule.warps)
    return padded_tiling(steps, axes_of(grid), granules, sorted_sizes(grid))
