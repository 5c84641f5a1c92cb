"""Finds the loads that are some columns of an earlier load, as latent attention's values are of its keys.

Such a load needs no copy or buffer of its own: it is received as a part of the other's tile.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from tkdsl.ir.core import Block, Op
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.layouts.coalescing import SWIZZLES
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis


class Subtile(NamedTuple):
    of: Op
    start: int  # its first column there


class _Columns(NamedTuple):
    rows: Hashable  # equal for loads of the same rows, in the same order
    first: Size
    width: int


def subtiles_among(loads: Collection[Op], body: Block) -> dict[Op, Subtile]:
    found: dict[Op, Subtile] = {}
    if len({load.operands[0] for load in loads}) == len(loads):
        return found
    for block in body.blocks():
        copied: dict[Op, _Columns] = {}
        for load, own in ((op, columns) for op in block.ops if op in loads and (columns := _columns_of(op))):
            for op, other in copied.items():
                if other.rows != own.rows or not isinstance(start := own.first - other.first, int):
                    continue
                is_aligned = start * load.result.dtype.itemsize % min(SWIZZLES) == 0
                if is_aligned and 0 <= start <= other.width - own.width:
                    found.setdefault(load, Subtile(op, start))
            if load not in found:
                copied[load] = own
    return found


def _columns_of(load: Op) -> _Columns | None:
    axis, shape = contiguous_axis(load), load.result.shape
    if axis is None or not load.attributes.keys().isdisjoint(("bits", "encoding", "scaled_by")):
        return None
    others = load.operands[0], axis, *shape[:axis], *shape[axis + 1 :]
    if load.name == "load":
        inner = window_axes(load)[axis]
        first, count = load["origin"][inner], load["extent"][inner]
        rows = [place for i, place in enumerate(zip(load["origin"], load["extent"])) if i != inner]
    else:
        views = [Arranged.of(index) for index in indices_of(load)]
        along = [view.source.made_by("iota") for view in views if view.value.rank and view.axes[axis] is not None]
        if len(along) != 1 or along[0] is None:
            return None
        first, count = along[0]["start"], shape[axis]
        rows = [(None if view.source is along[0].result else view.source, view.axes) for view in views]
    return _Columns((*others, *rows), first, count) if isinstance(count, int) else None
