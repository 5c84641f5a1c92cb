"""Finds the values that stay in tensor memory: the results of matmuls, and the loops and branches that pass them on.

This is like coalescing in a register allocator. A poor choice costs a copy through registers, and is never wrong.
It works at the array stage and at the tile stage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import OPS
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import long_axes
from tkdsl.lowering.gpu.mma.partition import MmaPartition


class Use(NamedTuple):
    op: Op
    position: int  # among its operands


@dataclass(frozen=True, eq=False)
class Accumulator:
    """A slot of tensor memory that several values hold in turn. Each is computed from the one before."""

    dot: Op  # one of its matmuls
    plan: MmaPartition

    @property
    def rows(self) -> Size:
        return self.dot.result.shape[self.plan.swapped - 2]

    @property
    def columns(self) -> Size:
        return self.dot.result.shape[-1 - self.plan.swapped]

    @property
    def kind(self) -> Hashable:
        """MMAs into one slot finish in order only if they have the same shape and kind."""
        dtype = self.dot.operands[0].dtype
        return self.plan, self.rows, self.columns, dtype.itemsize, dtype.is_float

    def column_axis(self, value: Value) -> int:
        return long_axes(value)[-1 - self.plan.swapped]


def squeezed(value: Value) -> Value:
    """Looks through a view that only adds or drops axes of size 1."""
    view = Arranged.of(value)
    kept = [axis for axis in view.axes if axis is not None]
    return view.source if kept == sorted(kept) and not view.broadcasts else value


class Accumulators:
    def __init__(self, body: Block, plans: Mapping[Op, MmaPartition]) -> None:
        """`plans` has the matmuls that use tensor memory."""
        self.plans = plans
        self.of: dict[Value, Accumulator] = {}
        self.entries: dict[Use, Accumulator] = {}  # the operands that must be in a slot when their op runs
        self.order = {op: i for i, op in enumerate(body.walk())}
        self.homes = {value: block for block in body.blocks() for value in block.defined()}
        self.uses: dict[Value, list[Use]] = defaultdict(list)
        for op in self.order:
            for i, operand in enumerate(op.operands):
                self.uses[operand].append(Use(op, i))
        self._assign(body, set())

    def stays(self, use: Use) -> bool:
        """Whether this operand is already in the slot in which its op wants it."""
        return use in self.entries and self.entries[use] is self.of.get(squeezed(use.op.operands[use.position]))

    def uses_of(self, value: Value) -> Iterator[Use]:
        """Its own, and those of the views that `squeezed` looks through."""
        for use in self.uses[value]:
            is_view = use.op.name == "arrange" and squeezed(use.op.result) is value
            yield from self.uses[use.op.result] if is_view else [use]

    def is_read(self, value: Value) -> bool:
        return not all(map(self.stays, self.uses_of(value)))

    def end_of(self, op: Op) -> int:
        return self.order[op] + sum(1 for _ in op.walk()) - 1

    def _assign(self, block: Block, available: set[Value]) -> None:
        """`available` has the values whose slots no later value has taken over yet."""
        for op in block.ops:
            if op in self.plans:
                self.of[op.result] = self._continued(op.accumulator, op, available)
                if op.accumulator:
                    self.entries[Use(op, 2)] = self.of[op.result]
            elif op.name == "for":
                self._assign_loop(op, available)
            elif op.name == "if":
                self._assign_branch(op, available)
            available.update(result for result in op.results if result in self.of)

    def _assign_loop(self, loop: Op, available: set[Value]) -> None:
        for i, (carried, result) in enumerate(zip(loop.carried, loop.results)):
            if dot := self._dot_between(carried, loop.body.yielded[i]):
                self.of[carried] = self.of[result] = found = self._continued(loop.operands[i], dot, available)
                self.entries[Use(loop, i)] = self.entries[Use(loop.body.ops[-1], i)] = found
        self._assign(loop.body, {carried for carried in loop.carried if carried in self.of})

    def _assign_branch(self, branch: Op, available: set[Value]) -> None:
        left = [set(available) for _ in branch.regions]
        for region, own in zip(branch.regions, left):
            self._assign(region, own)
        available.intersection_update(*left)
        for i, result in enumerate(branch.results):
            ends = ((squeezed(region.yielded[i]), region) for region in branch.regions)
            found = next((self.of[x] for x, region in ends if x in self.of and self.homes[x] is region), None)
            if found and found not in map(self.of.get, branch.results):
                self.of[result] = found
                self.entries.update({Use(region.ops[-1], i): found for region in branch.regions})

    def _continued(self, addend: Value | None, dot: Op, available: set[Value]) -> Accumulator:
        """The accumulator that `addend` is an elementwise function of, or else a new one."""
        new = Accumulator(dot, self.plans[dot])
        sources = reachable([addend] if addend else [], _elementwise_sources) & available
        for source in sorted(sources, key=lambda source: source.order):
            if self.of[source].kind == new.kind:
                available.remove(source)
                return self.of[source]
        return new

    def _dot_between(self, carried: Value, yielded: Value) -> Op | None:
        """A matmul through whose accumulator `carried` becomes `yielded`."""

        def earlier(step: tuple[Value, Op | None]) -> list[tuple[Value, Op | None]]:
            value, dot = step
            if (op := value.producer) is None:
                return []
            if op in self.plans:
                return [(op.accumulator, op)] if op.accumulator else []
            if op.name == "for":
                i = op.results.index(value)
                inner = self._dot_between(op.carried[i], op.body.yielded[i])
                return [(op.operands[i], inner)] if inner else []
            if op.name == "if":
                return [(region.yielded[op.results.index(value)], dot) for region in op.regions]
            return [(source, dot) for source in _elementwise_sources(value)]

        last: tuple[Value, Op | None] = yielded, None
        steps = reachable([last], earlier) if carried.rank > 1 else ()
        dots = [dot for value, dot in steps if value is carried and dot]
        return min(dots, key=self.order.__getitem__) if dots else None


def _elementwise_sources(value: Value) -> list[Value]:
    if value.producer and OPS[value.producer.name].elementwise:
        return [operand for operand in value.producer.operands if operand.rank]
    return [] if (source := squeezed(value)) is value else [source]
