"""Finds the loads that a stencil makes of one tile and its halo, so that one bounce buffer can serve them all."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir import sizes
from tkdsl.ir.core import Op, Shape, Tensor, Value
from tkdsl.ir.ops import window_axes, written_memory


class Halo(NamedTuple):
    load: Op  # of the least window that holds all of the stencil's. It is in no block.
    touched: Shape


def find_halos(grid: Op, extents: Mapping[Value, Shape]) -> dict[Op, Halo]:
    """Loads share one if they differ only by constant offsets, and it is no larger than they are together."""
    written, alike = written_memory(grid), defaultdict[Hashable, list[Op]](list)
    for block in grid.body.blocks():
        for op in (op for op in block.ops if op.name == "load" and op.result.rank and op.operands[0] not in written):
            lengths = tuple(op["extent"][axis] for axis in window_axes(op))
            if "merged" not in op.attributes and all(map(sizes.at_most, extents[op.result], lengths)):
                alike[block, op.operands[0], op["extent"], *map(sizes.terms, op["origin"])].append(op)
    return {op: halo for loads in alike.values() if (halo := _around(loads)) for op in loads}


def _around(loads: Sequence[Op]) -> Halo | None:
    first, capacities = loads[0], iter(loads[0].result.type.static_shape)
    origin, extent, shape = [], [], []
    for starts, length in zip(zip(*(op["origin"] for op in loads)), first["extent"]):
        span = max(map(sizes.constant, starts)) - min(map(sizes.constant, starts))
        origin.append(min(starts, key=sizes.constant))
        extent.append((1 if length is None else length) + span)
        shape.append((1 if length is None else next(capacities)) + span)
    if len(loads) < 2 or math.prod(shape) >= len(loads) * math.prod(first.result.type.static_shape):
        return None
    tile = Value(Tensor(first.result.dtype, tuple(shape)))
    return Halo(Op("load", first.operands, {"origin": tuple(origin), "extent": tuple(extent)}, [tile]), tuple(extent))
