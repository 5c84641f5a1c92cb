"""Layout assignment: chooses each tile's vector axis, along which it is computed and its buffer is contiguous.

A matmul is vectorized along its columns or, if "swapped", along its rows. Layouts propagate from matmuls and loads to
their users. Where two layouts conflict, one tile is transposed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from enum import IntEnum
from typing import NamedTuple

from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import INDEXED, window_axes
from tkdsl.ir.sizes import bounds
from tkdsl.lowering.cpu.queries import (
    WRITES,
    contiguous_tile_axis,
    indexed_contiguous_axis,
    is_broadcast,
    is_pointwise,
    is_tile,
    operand_axes,
    repeats_along,
    source_of,
)

SHORT_ROW_BYTES = 1024  # a matmul can read down a column of rows this short without cache conflicts
SHORTER_ROW_BYTES = 256  # the same beside a loaded operand, whose wide tiles repay a transposition sooner
MOST_LANES = 16  # of float32, in the widest vectors
FEWEST_SCANS = 8  # that are worth a lane each
SCAN_ROUNDS = 4  # of combining, for a scan within one vector
PER_TRANSPOSE = 8  # instructions for each vector, with its trips through a buffer


class Priority(IntEnum):
    """The origin of a tile's vector axis. Where operands disagree, the highest priority wins."""

    NONE = 0  # it can be read along any axis
    BROADCAST = 1
    MEMORY = 2
    MATMUL = 3  # or a scan across rows


class Read(NamedTuple):
    """An operand, and the axis along which its reader wants it contiguous."""

    op: Op
    position: int
    axis: int

    @property
    def value(self) -> Value:
        return self.op.operands[self.position]


def is_long(value: Value, axis: int) -> bool:
    return bounds(value.shape[axis])[1] > 1


def scans_across(op: Op) -> bool:
    """Whether `op` is a scan whose combiner is so long that it repays transposes, to give each row a lane."""
    if op.name != "scan":
        return False
    steps, states = sum(step.name != "const" for step in op["combine"].steps), len(op.results)
    return SCAN_ROUNDS * (steps + 2 * states) > 2 * states * PER_TRANSPOSE


def _lanes_filled(value: Value, axis: int | None) -> float:
    return 0 if axis is None else min(bounds(value.shape[axis])[1], MOST_LANES)


def _aligned_reads(op: Op, axis: int) -> Iterator[Read]:
    first = 1 if op.name == "take" else 0  # The source of a `take` is read in whatever layout it has.
    return (Read(op, i, axis) for i in range(first, len(op.operands)) if is_tile(op.operands[i]))


class Layouts:
    def __init__(self, grid: Op, swapped: Collection[Op]) -> None:
        self.swapped = swapped
        self.axes: dict[Value, int] = {}
        self.priorities: dict[Value, Priority] = {}
        self.ops = list(grid.body.walk())
        for _ in range(2):  # the second round sees what loops carry
            for op in self.ops:
                self._propagate_forward(op)
        for op in reversed(self.ops):
            self._propagate_backward(op)

    def __getitem__(self, value: Value) -> int:
        if value in self.axes:
            return self.axes[value]
        return max((axis for axis in range(value.rank) if is_long(value, axis)), default=value.rank - 1)

    def priority(self, value: Value) -> Priority:
        return self.priorities.get(value, Priority.NONE)

    def vector_operand(self, dot: Op) -> int:
        """The operand that the microkernel loads as vectors. It broadcasts the elements of the other."""
        return 0 if dot in self.swapped else 1

    def reads(self, op: Op) -> Iterator[Read]:
        if op.name in WRITES and is_tile(op.operands[1]):
            yield from _aligned_reads(op, self.store_axis(op, op.operands[1]))
        elif op.name == "dot":
            along, vectors = self[op.result], self.vector_operand(op)
            yield from (Read(op, position, along) for position in range(len(op.operands)) if position != 1 - vectors)
            if self._wants_contiguous_k(op.operands[1 - vectors], op.operands[vectors]):
                yield Read(op, 1 - vectors, along)  # In that operand, the axis with this number is K.
        elif op.name == "for":
            yield from (Read(op, i, self[value]) for i, value in enumerate(op.carried) if is_tile(value))
        elif is_pointwise(op) or op.name in ("scan", "sort"):
            yield from _aligned_reads(op, self[op.results[0]])
        for region in op.regions:
            yield from (Read(region.ops[-1], i, self[value]) for i, value in enumerate(op.results) if is_tile(value))

    def store_axis(self, store: Op, value: Value) -> int:
        if store.results:  # An atomic that returns the old values goes element by element.
            return self[store.result]
        axis = contiguous_tile_axis(store)
        return axis if axis is not None and is_long(value, axis) else self[value]

    def needs_transpose(self, read: Read) -> bool:
        value = read.value
        return self.priority(value) >= Priority.MEMORY and self[value] != read.axis and is_long(value, read.axis)

    def _wants_contiguous_k(self, operand: Value, vectors: Value) -> bool:
        """Whether the broadcast operand should be contiguous along K, rather than read in its present layout."""
        source = source_of(operand)
        if self.priority(source) is not Priority.MEMORY:
            return self.priority(source) < Priority.MEMORY
        row = source.shape[self[source]]
        if load := source.made_by("load"):
            row = load.operands[0].shape[window_axes(load)[self[source]]]
        longest = SHORTER_ROW_BYTES if source_of(vectors).made_by("load") else SHORT_ROW_BYTES
        return bounds(row)[1] * source.dtype.itemsize > longest

    def _propose(self, value: Value, axis: int | None, priority: Priority) -> None:
        if axis is not None and priority > self.priority(value) and is_long(value, axis):
            self.axes[value], self.priorities[value] = axis, priority

    def _propagate(self, value: Value, source: Value) -> None:
        self._propose(value, self.axes.get(source), self.priority(source))

    def _propagate_forward(self, op: Op) -> None:
        if op.name in ("load", "outer_gather"):
            self._propose(op.result, contiguous_tile_axis(op), Priority.MEMORY)
        elif op.name == "dot":
            self.axes[op.result] = op.result.rank - (2 if op in self.swapped else 1)
            self.priorities[op.result] = Priority.MATMUL
        elif op.regions:
            for i, result in enumerate(op.results):
                initial = [op.operands[i]] if op.name == "for" else []
                for source in [region.yielded[i] for region in op.regions] + initial:
                    self._propagate(result, source)
                if op.name == "for" and result in self.axes:
                    self.axes[op.carried[i]] = self.axes[result]
                    self.priorities[op.carried[i]] = self.priorities[result]
        elif op.name == "sort":
            self.axes[op.result], self.priorities[op.result] = op["axis"], Priority.MEMORY
        elif op.name == "scan":
            leader = max(op.operands, key=self.priority)
            along, priority = self[leader], self.priority(leader)
            rows = [i for i in range(leader.rank) if i != along and _lanes_filled(leader, i) >= FEWEST_SCANS]
            if along == op["axis"] and rows and priority is not Priority.MATMUL and scans_across(op):
                along, priority = rows[-1], Priority.MATMUL
            for result in op.results:
                self.axes[result], self.priorities[result] = along, priority
        elif op.results and op.operands:
            ceiling = Priority.BROADCAST if self._repeats(op) else Priority.MATMUL
            if op.name == "gather":
                self._propose(op.result, contiguous_tile_axis(op), min(Priority.MEMORY, ceiling))
            elif op.name == "take":
                source = op.operands[0]
                self._propose(op.result, indexed_contiguous_axis(op, self[source]), min(self.priority(source), ceiling))
            offers = [
                (targets[self.axes[operand]], min(self.priority(operand), ceiling))
                for operand, targets in zip(op.operands, operand_axes(op))
                if targets and operand in self.axes
            ]
            # The first of equal priorities wins, so an axis that would leave lanes idle comes last.
            for axis, priority in sorted(offers, key=lambda offer: -_lanes_filled(op.results[0], offer[0])):
                self._propose(op.result, axis, priority)

    def _repeats(self, op: Op) -> bool:
        if op.name not in INDEXED:
            return is_broadcast(op.result)
        return any(is_long(op.result, axis) and repeats_along(op, axis) for axis in range(op.result.rank))

    def _propagate_backward(self, op: Op) -> None:
        """A tile that has no layout yet takes that of its last reader."""
        hints = [(read.value, read.axis) for read in self.reads(op)]
        if op.name == "arrange" and op.result.rank and (axis := op["axes"][self[op.result]]) is not None:
            hints.append((op.operands[0], axis))
        for value, axis in hints:
            if value not in self.axes and value.producer and not value.producer.regions and is_long(value, axis):
                self.axes[value] = axis
