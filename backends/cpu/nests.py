"""Writes a loop nest: wide vectors along its axis, then single masked ones for the end of each row."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tkdsl.backends.cpu.arithmetic import apply
from tkdsl.backends.cpu.conversions import constant
from tkdsl.backends.cpu.elements import Elements, Place
from tkdsl.backends.cpu.llvm_ir import Index, Register, Variable
from tkdsl.backends.cpu.scope import Scope
from tkdsl.backends.cpu.windows import SCALAR, Lanes, Window
from tkdsl.ir.core import Op, Value
from tkdsl.ir.elementwise import REDUCTIONS
from tkdsl.ir.sizes import at_most, divisor
from tkdsl.lowering.cpu.nests import Nest

Totals = Mapping[Op, Variable]


class NestWriter:
    """`targets` holds the window that each op writes, unless its result is a scalar or stays in registers."""

    def __init__(self, scope: Scope, nest: Nest, targets: Mapping[Op, Window], fusible: Collection[Value]) -> None:
        self.scope = scope
        self.code = scope.code
        self.nest = nest
        self.targets = targets
        self.fusible = fusible
        self.extents = scope.extents(nest.extents, nest.capacity)
        self.position: list[Index] = [0] * len(nest.extents)
        self.reductions = [op for op in nest.ops if op.name == "reduce"]
        self.may_overrun = nest.may_overrun and all(window.in_scratch for window in targets.values())
        self.narrow = self.code.machine.lanes
        self.wide = self.narrow * nest.unroll

    def write(self) -> None:
        nest = self.nest
        outer = [axis for axis in range(len(self.extents)) if axis != nest.axis and axis not in nest.reduced]
        inner = [axis for axis in nest.reduced if axis != nest.axis]
        with self._loops(outer):
            if nest.axis in nest.reduced:
                self._reduce_along_vectors(inner)
            else:
                self._reduce_across_vectors(inner)

    def _reduce_across_vectors(self, inner: Sequence[int]) -> None:
        """Also serves a nest with no reductions."""
        for part in self._parts():
            with self._vectors(part) as lanes:
                totals = self._identities(lanes.width)
                with self._loops(inner):
                    self._body(lanes, totals)
                for op in self.reductions:
                    self._finish(op, totals[op].get(), lanes)

    def _reduce_along_vectors(self, inner: Sequence[int]) -> None:
        totals = {(width, is_end): self._identities(width) for width, is_end in self._parts()}
        with self._loops(inner):
            for part in totals:
                with self._vectors(part) as lanes:
                    self._body(lanes, totals[part])
        for op in self.reductions:
            first, *others = (self._fold(op, total[op].get(), self.narrow) for total in totals.values())
            self._finish(op, self._fold(op, self._combine(op, first, *others) if others else first, 1).lane(0), SCALAR)

    @contextmanager
    def _loops(self, axes: Sequence[int]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                self.position[axis] = loops.enter_context(self.code.count(0, self.extents[axis]))
            yield

    def _parts(self) -> list[tuple[int, bool]]:
        """The loops along a row: the width of each, and whether it is the masked end."""
        extent, capacity = self.nest.extents[self.nest.axis], self.nest.capacity[self.nest.axis]
        if self.may_overrun:
            return [(self.wide, False)]
        if at_most(capacity, self.wide - 1):
            return [(self.narrow, divisor(extent) % self.narrow != 0)]
        return [(self.wide, False), *[(self.narrow, True)] * (divisor(extent) % self.wide != 0)]

    @contextmanager
    def _vectors(self, part: tuple[int, bool]) -> Iterator[Lanes]:
        (width, is_end), axis = part, self.nest.axis
        extent = self.extents[axis]
        start, stop = (extent & -self.wide, extent) if is_end else (0, extent if self.may_overrun else extent & -width)
        with self.code.count(start, stop, width) as at:
            self.position[axis] = at
            yield Lanes(width, self.code.index(extent - at) if is_end else None)

    def _identities(self, width: int) -> Totals:
        return {op: Variable(self._identity(op).splat(width)) for op in self.reductions}

    def _identity(self, op: Op) -> Register:
        return constant(self.code, REDUCTIONS[op["kind"]].identity(op.result.dtype), op.result.dtype)

    def _body(self, lanes: Lanes, totals: Totals) -> None:
        """Everything is read before anything is written, so that a result may take the place of an operand."""
        elements, place = Elements(self.scope, lanes, self.fusible), Place(tuple(self.position), self.nest.axis)
        results = {}
        for op in self.nest.ops:
            if op.name == "reduce":
                term = elements(op.operands[0], place)
                if lanes.left is not None and self.nest.axis in self.nest.reduced:
                    term = self.code.select(lanes.mask(self.code), term, self._identity(op))
                totals[op].set(self._combine(op, term, totals[op].get()))
            else:
                results[op] = elements(op.operands[1], place) if op.name == "store" else elements.compute(op, place)
        for op, result in results.items():
            if op in self.targets:
                self.targets[op].write(result, *place, lanes)

    def _combine(self, op: Op, a: Register, b: Register) -> Register:
        return apply(REDUCTIONS[op["kind"]].combine, op.result.dtype, a, b)

    def _fold(self, op: Op, vector: Register, width: int) -> Register:
        while (half := vector.lanes // 2) >= width:
            vector = self._combine(op, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector

    def _finish(self, op: Op, total: Register, lanes: Lanes) -> None:
        kept = [axis for axis in range(len(self.position)) if axis not in self.nest.reduced]
        if kept:
            axis = kept.index(self.nest.axis) if lanes.width else None
            self.targets[op].write(total, [self.position[axis] for axis in kept], axis, lanes)
        else:
            self.scope.scalars[op.result] = total
