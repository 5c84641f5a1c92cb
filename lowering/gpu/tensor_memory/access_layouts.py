"""The register layouts in which threads can read and write a matrix in tensor memory.

Warp `w` reaches only the quarter `w % 4` of the lanes. Within it, each thread either takes a whole row, so that
reducing rows needs no shuffle, or takes `wgmma`'s fragments, which suit loads and stores of global memory.
"""

from __future__ import annotations

from tkdsl.ir.core import TensorMemory
from tkdsl.ir.layouts import TENSOR_LANES, WARP, WARPGROUP, Digit, Layout

WARPS = WARPGROUP // WARP
FRAGMENT_ROWS = 16


def has_room_for_rows(rows: int, split: str, warpgroups: int) -> bool:
    """Whether each warpgroup has whole blocks of 128 rows, and so each of its threads could take whole rows."""
    return rows % (TENSOR_LANES * (warpgroups if split == "rows" else 1)) == 0


def access_layout(tile: TensorMemory, split: str, warpgroups: int, by_rows: bool, run: int = 2) -> Layout:
    """The warpgroups `split` the rows or the columns. In a fragment, a thread has `run` neighbours of each row."""
    (row, column), height = tile.layout.order, tile.block_rows
    rows, columns = tile.static_shape[row], tile.static_shape[column]
    sharing = warpgroups if split == "rows" else 1  # the rows
    own = columns * sharing // warpgroups
    halves = Digit(row, height // WARPS // FRAGMENT_ROWS, FRAGMENT_ROWS)
    if rows % (height * sharing):  # Two warpgroups share each block, and take 16 of each quarter's 32 lanes.
        groups, repeats = halves, [Digit(row, rows // height, height)]
    else:
        groups = Digit(row, warpgroups, height) if split == "rows" else Digit(column, warpgroups, own)
        repeats = [halves, Digit(row, rows // (height * sharing), height * sharing)]
    if by_rows and has_room_for_rows(rows, split, warpgroups):
        return Layout.of([Digit(column, own, 1), repeats[-1]], [Digit(row, TENSOR_LANES, 1), groups])
    registers = [Digit(column, run, 1), Digit(row, 2, 8), Digit(column, own // (4 * run), 4 * run), *repeats]
    return Layout.of(registers, [Digit(column, 4, run), Digit(row, 8, 1), Digit(row, WARPS, height // WARPS), groups])
