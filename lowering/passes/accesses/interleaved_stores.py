"""Joins stores such as `y[::2] = a` and `y[1::2] = b` into one contiguous store of the interleaved values.

Apart, each would write only a part of every sector, and in a launch of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.core import Block, Function, Op, Tensor, Value
from tkdsl.ir.ops.concatenate import concatenate
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, constant
from tkdsl.lowering.passes.dce import rewrite_function


class _Window(NamedTuple):
    """What `step` strided scatters cover together."""

    origin: tuple[Size, ...]
    extent: tuple[Size | None, ...]
    step: int


def interleave_stores(function: Function) -> Function | None:
    joins = [join for block in function.body.blocks() for join in _complete_windows(block)]
    return rewrite_function(function, _Joiner(joins)) if joins else None


def _strided(op: Op) -> tuple[_Window, int] | None:
    """If `op` stores every few elements of a window's rows, returns the window and which of those few it stores."""
    if op.name != "scatter" or op["combine"] or op.attributes.get("padded") or not op.operands[1].rank:
        return None
    shape, lines = op.operands[1].shape, [line for index in indices_of(op) if (line := affine_of(index))]
    if len(lines) < op.operands[0].rank:
        return None
    *outer, last = lines
    step = last.slopes.get(len(shape) - 1, 0)
    moving = [line.slopes for line in outer if line.slopes]
    if step < 2 or len(last.slopes) > 1 or moving != [{axis: 1} for axis in range(len(shape) - 1)]:
        return None
    phase, lengths = constant(last.base) % step, iter(shape)
    extent = (*(next(lengths) if line.slopes else None for line in outer), shape[-1] * step)
    return _Window((*(line.base for line in outer), last.base - phase), extent, step), phase


def _complete_windows(block: Block) -> list[tuple[_Window, dict[int, Op]]]:
    """Finds the scatters that fill a window, with no other use of their memory in between."""
    begun: dict[Value, tuple[_Window, dict[int, Op]]] = {}
    found = []
    for op in block.ops:
        if strided := _strided(op):
            (window, phase), memory = strided, op.operands[0]
            if memory not in begun or begun[memory][0] != window or phase in begun[memory][1]:
                begun[memory] = window, {}
            begun[memory][1][phase] = op
            if len(begun[memory][1]) == window.step:
                found.append(begun.pop(memory))
        elif begun:
            for value in op.free_values() if op.regions else op.operands:
                begun.pop(value, None)
    return found


class _Joiner(Rewriter):
    def __init__(self, joins: Sequence[tuple[_Window, dict[int, Op]]]) -> None:
        super().__init__()
        self.joins = {op: join for join in joins for op in join[1].values()}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.joins:
            return self.copy(op)
        window, scatters = self.joins[op]
        if op is [*scatters.values()][-1]:
            values = [self[scatters[phase].operands[1]] for phase in range(window.step)]
            *rows, length = values[0].shape
            stacked = concatenate(self, [self.arrange(x, [*range(x.rank), None]) for x in values], len(rows) + 1)
            joined = self.value("reshape", [stacked], Tensor(stacked.dtype, (*rows, length * window.step)))
            self.store(self[op.operands[0]], joined, self.mapped(window.origin), self.mapped(window.extent))
        return []
