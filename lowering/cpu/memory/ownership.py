"""Owner computes: finds a scatter whose rows can be divided among the threads, so that it needs no atomics.

Every thread then runs the whole grid, and skips the rows that it does not own. So the rest of the grid must be cheap.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.lowering.cpu.queries import ACCESSES, SHORTEST_VECTOR, WRITES, is_tile
from tkdsl.lowering.cpu.vectorize.contiguity import dense_axis, index_runs
from tkdsl.lowering.cpu.vectorize.loop_fusion import Nest, Step


class OwnedRows(NamedTuple):
    """`scatter` adds runs along its array's axis `along`, to rows that data selects along `axis`."""

    scatter: Op
    axis: int
    along: int

    @property
    def memory(self) -> Value:
        return self.scatter.operands[0]


def find_owned_rows(grid: Op, steps: Mapping[Block, Sequence[Step]]) -> OwnedRows | None:
    effects = [op for op in grid.walk() if op.name in (*WRITES, "print")]
    if len(effects) != 1 or not (scatter := effects[0]).attributes.get("combine") or scatter.results:
        return None
    memory, everything = scatter.operands[0], [step for block in steps.values() for step in block]
    nest = next((step for step in everything if isinstance(step, Nest) and step.ops == [scatter]), None)
    is_read = any(op.name in ACCESSES and op is not scatter and op.operands[0] is memory for op in grid.walk())
    if nest is None or is_read or not memory.made_by("alloc"):
        return None
    shape = scatter.operands[1].type.static_shape
    rows = math.prod(shape) // shape[nest.axis]
    along = dense_axis(index_runs(scatter, nest.axis, SHORTEST_VECTOR))
    if along is None or any(_elements(step) > rows for step in everything if step is not nest):
        return None
    for axis, index in enumerate(indices_of(scatter)):
        if axis != along and _is_loaded(index) and not _varies_along(index, nest.axis):
            return OwnedRows(scatter, axis, along)
    return None


def _elements(step: Step) -> float:
    if isinstance(step, Nest):
        return math.prod(size if isinstance(size, int) else math.inf for size in step.capacity)
    return math.inf if step.name in ("dot", "cast") and is_tile(step.result) else 1


def _is_loaded(index: Value) -> bool:
    return any(value.made_by("load", "gather") for value in backward_slice([index], inputs=operands_of))


def _varies_along(index: Value, axis: int) -> bool:
    while op := index.made_by("arrange"):
        if op["axes"][axis] is None:
            return False
        index, axis = op.operands[0], op["axes"][axis]
    return is_tile(index)
