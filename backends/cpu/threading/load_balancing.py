"""Load balancing at launch: whether a grid is worth waking threads for, and the sizes of its dynamic tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

from tkdsl.backends.cpu.codegen.scope import Scope
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.core import Block, Op
from tkdsl.ir.ops import is_guarded
from tkdsl.ir.sizes import Symbol
from tkdsl.lowering.cpu.plan import GridPlan
from tkdsl.lowering.cpu.scheduler.cost_model import PER_ELEMENT_SORTED, WHILE_ITERATIONS
from tkdsl.lowering.cpu.scheduler.dynamic_tiles import dynamic_steps
from tkdsl.lowering.cpu.scheduler.tile_sizes import ITERATIONS_PER_THREAD
from tkdsl.lowering.cpu.vectorize.loop_fusion import Nest

SMALLEST_SHARE = 10_000  # cycles of work for a thread; starting and joining one that is awake takes half that
THREADS_IN_TURN = 8  # beyond these, more threads hardly make a launch slower
UNKNOWN_INDEX = 256  # stands for one that is loaded from an array
CYCLES_PER_ELEMENT = 0.25  # to load and store it
CYCLES_PER_STEP = 4


class Axis(NamedTuple):
    start: Register
    step: Register
    iterations: Register


def _divide_up(a: Register, b: Index) -> Register:
    return (a + b - 1).binary("udiv", b)


def balance_tiles(scope: Scope, grid: Op, threads: Register) -> list[Axis]:
    """Makes dynamic tiles equal, and as large as they can be while their number divides evenly among the threads."""
    code, dynamic = scope.code, dynamic_steps(grid)
    starts = [code.index(scope.size(axis.range.start)) for axis in grid.axes]
    lengths = [code.index(code.greatest(scope.size(axis.range.stop) - at, 0)) for axis, at in zip(grid.axes, starts)]
    spans = {i: dynamic[axis.position] for i, axis in enumerate(grid.axes) if axis.position in dynamic}
    steps = [code.index(spans[i][1] if i in spans else axis.range.step or 1) for i, axis in enumerate(grid.axes)]
    iterations = list(map(_divide_up, lengths, steps))
    for i in sorted(spans, key=lambda i: -spans[i][1]):
        span = spans[i][0]
        granules = code.index(code.greatest(_divide_up(lengths[i], span.divisor), 1))
        others = math.prod(iterations[:i] + iterations[i + 1 :], start=code.index(1))
        count = _even_count(code.index(code.greatest(iterations[i], 1)), others, granules, threads)
        steps[i] = scope.scalars[span] = _divide_up(granules, count) * span.divisor
        iterations[i] = _divide_up(lengths[i], steps[i])
    return list(map(Axis, starts, steps, iterations))


def _even_count(least: Register, others: Register, granules: Register, threads: Register) -> Register:
    """The number of tiles along one axis, raised until the grid divides evenly among the threads, or nearly so."""
    count = Variable(least)

    def is_uneven() -> Register:
        total = _divide_up(granules, _divide_up(granules, count.get())) * others  # Tiles are whole granules.
        is_few = total < threads * ITERATIONS_PER_THREAD
        return total.binary("urem", threads).compare("ne", 0) & is_few & (count.get() * 2 <= granules)

    with least.code.repeat_while(is_uneven):
        count.set(count.get() + 1)
    return count.get()


def is_worth_threads(scope: Scope, grid: Op, plan: GridPlan) -> Register:
    """Estimates the grid's cycles at run time, as if every iteration of each loop were like its first."""
    return _Estimator(scope, grid, plan).loop(grid) > SMALLEST_SHARE * min(scope.code.machine.cores, THREADS_IN_TURN)


class _Estimator(Scope):
    def __init__(self, outer: Scope, grid: Op, plan: GridPlan) -> None:
        super().__init__(outer.code)
        self.plan = plan
        self.scalars = dict(outer.scalars)
        self.scalars.update((span, self.code.index(longest)) for span, longest in dynamic_steps(grid).values())
        self.steps = {position: longest for position, (_, longest) in dynamic_steps(grid).items()}

    def symbol(self, symbol: Symbol) -> Index:
        try:
            return super().symbol(symbol)
        except KeyError:
            return UNKNOWN_INDEX

    def loop(self, op: Op) -> Register:
        iterations = self.code.constant("double", 1)
        for span, position, _ in op.axes:
            start = self.scalars[position] = self.code.index(self.size(span.start))
            length = self.code.index(self.code.greatest(self.size(span.stop) - start, 0))
            count = _divide_up(length, self.steps.get(position) or span.step or 1)
            count = self.code.index(self.code.least(count, WHILE_ITERATIONS)) if is_guarded(op) else count
            iterations *= self._float(count if op.name == "grid" else self.code.greatest(count, 1))
        return sum(map(self._block, op.regions), start=self.code.constant("double", 0)) * iterations

    def _float(self, number: Index) -> Register:
        return self.code.index(number).convert("sitofp", "double")

    def _block(self, block: Block) -> Register:
        total = self.code.constant("double", CYCLES_PER_STEP * len(self.plan.steps[block]))
        for step in self.plan.steps[block]:
            if isinstance(step, Nest):
                extents, each = step.extents, CYCLES_PER_ELEMENT + 0.5 * step.instructions / self.code.machine.lanes
            elif step.name == "sort":
                extents, each = self.plan.extents[step.operands[0]], PER_ELEMENT_SORTED
            elif step.name == "dot":
                extents, each = (*self.plan.extents[step.result], *step["depth"]), 0.5 / self.code.machine.lanes
            else:
                total += self.loop(step) if step.regions else 0
                continue
            total += math.prod((self._float(self.size(size)) for size in extents), start=each)
        return total
