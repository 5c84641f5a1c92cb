"""Decides what lies in tensor memory, and which accumulators share space there. The cost model asks it too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import forward_slice
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.layouts import TENSOR_COLUMNS, TENSOR_LANES, VECTOR_BYTES, tensor_columns
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.encodings.costs import encodings_of, is_widened
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.partition import MmaPartition
from tkdsl.lowering.gpu.scheduler.mma_orientation import Orientations
from tkdsl.lowering.gpu.tensor_memory.access_layouts import has_room_for_rows
from tkdsl.lowering.gpu.tensor_memory.accumulators import Accumulator, Accumulators, Use, squeezed
from tkdsl.lowering.gpu.tensor_memory.slices import find_slices


class Allocation(NamedTuple):
    rings: list[list[Accumulator]]  # The accumulators of one ring buffer take its slots in turn.
    operands: dict[Value, str]  # those in tensor memory, each with the axis that the warpgroups split to write it
    ring_columns: int  # for one slot of each ring
    operand_columns: int
    turns: int = 1  # With several, each warpgroup has signals of its own, and no ring has a second slot.


def operand_source(operand: Value) -> Value:
    """The tile that has to be on chip for a matmul to read `operand`. It can read a transpose, but no broadcast."""
    view = Arranged.of(operand)
    return operand if view.broadcasts or not view.source.rank else view.source


class Placement:
    def __init__(
        self, body: Block, plans: Mapping[Op, MmaPartition], orientations: Orientations, pingpong: bool
    ) -> None:
        self.plans, self.orientations = plans, orientations
        self.accumulators = Accumulators(body, plans)
        self.slices = find_slices(body, self.accumulators)
        # The lengths of the axes, along the lanes, on which it pays to give each row to one thread.
        self.reduced_rows = {rows for op in body.walk() if op.name == "reduce" for rows in self._rows_reduced_by(op)}
        self.operands: dict[Value, list[Use]] = defaultdict(list)  # by their sources
        for dot in plans:
            for side, operand in enumerate(dot.multiplicands):
                if not is_widened(dot, side):
                    self.operands[operand_source(operand)].append(Use(dot, side))
        computed = forward_slice((op.result for op in body.walk() if op.name == "dot"), body.ops)
        in_loops = {x for op in body.walk() if op.name == "for" for x in op.body.defined()}
        # The consumers can prepare these an iteration ahead, so they get two slots.
        self.prepared_ahead = in_loops.intersection(self.operands) - computed
        self.in_loops = in_loops.intersection(self.operands)
        dots = [op for op in body.walk() if op.name == "dot"]
        are_by_rows = all(dot in plans and plans[dot].split == "rows" and not any(encodings_of(dot)) for dot in dots)
        # Warpgroups that take turns share these slots. Without any, turns would gain nothing.
        self.transient = self._transient(body) if pingpong and are_by_rows else []

    def _transient(self, body: Block) -> list[Accumulator]:
        """Those that an iteration of a straight loop sums from zero, and that the consumers then read once."""
        accumulators = self.accumulators
        loops = (op for op in body.walk() if op.name == "for" and not any(x.regions for x in op.body.ops))
        straight = {op for loop in loops for op in loop.body.ops}

        def is_transient(value: Value) -> bool:
            if (dot := value.producer) is None or dot not in straight:
                return False
            addend = dot.accumulator
            return not addend or (accumulators.stays(Use(dot, 2)) and not accumulators.is_read(squeezed(addend)))

        lasting = {accumulator for value, accumulator in accumulators.of.items() if not is_transient(value)}
        return [accumulator for accumulator in dict.fromkeys(accumulators.of.values()) if accumulator not in lasting]

    def holder(self, matrix: Value) -> Op | None:
        """A matmul in whose accumulator's layout `matrix` is computed."""
        holder = self.orientations.holder(matrix)
        return holder if holder in self.plans else None

    def row_axis(self, matrix: Value, holder: Op) -> int:
        """The axis of `matrix` that lies along the lanes of tensor memory."""
        is_swapped = self.plans[holder].swapped == self.orientations.same_way_up(matrix, holder)
        return matrix.rank - 2 + is_swapped

    def _rows_reduced_by(self, reduce: Op) -> list[Size]:
        holder = self.holder(matrix := reduce.operands[0])
        return [matrix.shape[row]] if holder and (row := self.row_axis(matrix, holder)) not in reduce["axes"] else []

    def allocate(self, length: Callable[[Size], int], warpgroups: int, received: Collection[Value]) -> Allocation:
        """An operand goes through shared memory if the accumulators leave it no room."""

        def columns_of(ring: list[Accumulator]) -> int:
            return tensor_columns(length(ring[0].rows), length(ring[0].columns), 4)

        rings = [[accumulator] for accumulator in dict.fromkeys(self.accumulators.of.values())]
        if self.transient and warpgroups > 1 and all(length(x.rows) == warpgroups * TENSOR_LANES for (x,) in rings):
            columns = sum(length(x.columns) * (1 if x in self.transient else warpgroups) for (x,) in rings)
            found = self._with_operands(Allocation(rings, {}, columns, 0, warpgroups), length, warpgroups, received)
            are_apart = self.in_loops.difference(received) <= found.operands.keys()
            if columns <= TENSOR_COLUMNS and are_apart and set(found.operands.values()) <= {"rows"}:
                return found
        if sum(map(columns_of, rings)) > TENSOR_COLUMNS:
            rings = self._shared_rings()
        return self._with_operands(Allocation(rings, {}, sum(map(columns_of, rings)), 0), length, warpgroups, received)

    def _with_operands(
        self, allocation: Allocation, length: Callable[[Size], int], warpgroups: int, received: Collection[Value]
    ) -> Allocation:
        operands, taken, room = {}, 0, TENSOR_COLUMNS - allocation.ring_columns
        for source, uses in self.operands.items():
            if source not in received and (split := self._split_to_write(uses, length, warpgroups)):
                dot, side = uses[0]
                rows, depth = length(dot.result.shape[side - 2]), length(dot.operands[0].shape[-1])
                slots = 2 if source in self.prepared_ahead and allocation.turns == 1 else 1
                columns = slots * tensor_columns(rows, depth, source.dtype.itemsize)
                if taken + columns <= room:
                    operands[source], taken = split, taken + columns
        return allocation._replace(operands=operands, operand_columns=taken)

    def _split_to_write(self, uses: list[Use], length: Callable[[Size], int], warpgroups: int) -> str | None:
        """None unless every matmul takes this operand as A, and each warp computes the rows of its own lanes."""
        dot, side = uses[0]
        forms = {(side, self.plans[dot].swapped, Arranged.of(dot.operands[side]).axes) for dot, side in uses}
        if len(forms) > 1 or side != self.plans[dot].swapped or any(any(encodings_of(use.op)) for use in uses):
            return None
        if not self.orientations.holder(operand := dot.operands[side]):
            split, depth = self.plans[dot].split, length(operand.shape[-1 - side]) * operand.dtype.itemsize
            return split if split == "rows" or depth % (VECTOR_BYTES * warpgroups) == 0 else None
        if not (holder := self.holder(operand)) or self.row_axis(operand, holder) != operand.rank - 2 + side:
            return None
        split, rows = self.plans[holder].split, operand.shape[side - 2]
        has_rows = rows in self.reduced_rows and has_room_for_rows(length(rows), split, warpgroups)
        return split if has_rows or operand.dtype.itemsize > 1 else None  # A fragment's pairs of bytes fill no word.

    def _shared_rings(self) -> list[list[Accumulator]]:
        """Accumulators of one kind share a ring buffer where their live ranges do not overlap."""
        accumulators, points = self.accumulators, defaultdict[Accumulator, list[int]](list)
        for value, accumulator in accumulators.of.items():
            ops = [use.op for use in accumulators.uses_of(value)]
            points[accumulator] += (accumulators.order[op] for op in (*ops, value.producer) if op)
        for group in self.slices:
            for source in group.sources:
                points[accumulators.of[source]].append(accumulators.order[group.sinks[-1].op])
        rings: list[list[Accumulator]] = []
        for own in sorted(points, key=lambda accumulator: min(points[accumulator])):
            is_free = (ring for ring in rings if ring[0].kind == own.kind and max(points[ring[-1]]) < min(points[own]))
            if ring := next(is_free, None):
                ring.append(own)
            else:
                rings.append([own])
        return rings
