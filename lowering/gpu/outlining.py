"""Kernel outlining: gives a grid a function of its own, so that it can be lowered without the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from tkdsl.ir.core import Block, Function, Op, Value
from tkdsl.ir.sizes import symbols


def outline(function: Function, grid: Op) -> Function:
    """The values that the grid takes from the host program become parameters, but stay the same objects."""
    free = grid.free_values()
    lengths = [cast(Value, symbol) for value in free for size in value.shape for symbol in symbols(size)]
    parameters = [value for value in dict.fromkeys((*lengths, *free)) if value not in function.sizes]
    return replace(function, parameters=parameters, checks=Block(), body=Block(ops=[grid, Op("return", [], {}, [])]))


def inline(block: Block, lowered: Mapping[Op, Sequence[Op]]) -> Block:
    """A copy of the host program in which each grid is replaced by the ops that it was lowered to."""
    ops: list[Op] = []
    for op in block.ops:
        if op in lowered:
            ops += lowered[op]
        else:
            ops.append(replace(op, regions=[inline(region, lowered) for region in op.regions]) if op.regions else op)
    return Block(block.arguments, ops)
