"""Lists of the tiles that a mask leaves visible, like FlexAttention's block mask.

An earlier launch cuts a loop's axis, and the other axes that its mask varies along, into *blocks*. It writes one row of
an int32 table for each block of those other axes. A `for` whose `tile_list` names such a row may leave out the blocks
that are not listed there. That does not change what it computes, so a pass is free to ignore the list, or to drop it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tkdsl.ir.core import Block, Op, use_counts
from tkdsl.ir.ops import OPS, is_pure, reads_memory
from tkdsl.ir.records import record
from tkdsl.ir.sizes import Size, Symbol, as_symbol, ceil_divide

# A row starts with the places in the list at which a run of blocks that hide nothing starts and stops.
FULL_START, FULL_STOP = 0, 1
RANKS = 2  # Then comes the number of visible blocks before each block, and before the end. The list itself is last.


def list_start(blocks: Size) -> Size:
    return RANKS + blocks + 1


def row_length(blocks: Size) -> Size:
    """Rows are aligned, whatever the number of blocks."""
    return 4 * ceil_divide(list_start(blocks) + blocks, 4)


@record
@dataclass(frozen=True)
class TileList:
    """It holds only for tiles that lie within one block along every axis."""

    row: Size  # the row's first element, as it is loaded
    block: int  # the length of the loop's own blocks
    blocks: Size
    others: tuple[tuple[Size, Size, int], ...]  # for each other tiled axis: the tile's start and size, and the block's


def listed_loops(scope: Block | Op) -> Iterator[Op]:
    return (op for op in scope.walk() if "tile_list" in op.attributes)


def block_lengths(grid: Op) -> dict[Symbol | None, int]:
    """For the size of each tile that should lie within a block, the length that it must divide."""
    found: dict[Symbol | None, int] = {}
    for loop in listed_loops(grid):
        others = ((as_symbol(size), block) for _, size, block in loop["tile_list"].others)
        for size, block in ((loop.axes[0].tile_size, loop["tile_list"].block), *others):
            found[size] = min(found.get(size, block), block)
    return found


def mask_ops(grid: Op, only_uniform: bool = False) -> set[Op]:
    """The ops that blocks which hide nothing have no use for."""
    found: set[Op] = set()
    for loop in listed_loops(grid):
        uses = use_counts(loop.body)
        for op in reversed(list(loop.body.walk())):
            is_mask = op.name == "listed_mask" and (op["uniform"] or not only_uniform)
            if is_mask or ((is_pure(op) or reads_memory(op)) and not uses[op.result]):
                found.add(op)
                uses.subtract(op.inputs())
    return found


# {outcome, uniform}: the operand, which is `outcome` throughout its loop's run of full blocks. If it is `uniform`, it
# is so in every listed block. Once the loop follows its list, {margins} are sizes that are all at least 0 in that run.
OPS["listed_mask"] = replace(OPS["stop_gradient"])
