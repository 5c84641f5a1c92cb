"""Follows a module's host program without launching anything, to predict what one call starts, allocates and takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tkdsl.backends.cuda.launch.plan import Launch
from tkdsl.backends.interpreter.evaluator import Evaluator, Steps, iteration_at
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Memory, Op, Value
from tkdsl.ir.dtypes import Kind, convert
from tkdsl.ir.ops import is_guarded
from tkdsl.lowering.floor import Floor, Rates, floor_of
from tkdsl.lowering.gpu.encodings.views import view_encoded_operands
from tkdsl.lowering.gpu.scheduler.fallback import Lowering
from tkdsl.lowering.gpu.scheduler.search import Candidate
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import Pins

if TYPE_CHECKING:
    from tkdsl.backends.cuda.module import Module

MOST_FOLLOWED = 1024  # iterations of a nest of host loops; of a longer nest, as many stand for the rest


class LaunchPrediction(NamedTuple):
    grid: Op
    blocks: int  # in its largest start
    starts: int
    choice: Candidate  # priced for one start
    gaps: float  # seconds in all its starts: more for the memsets before them, and less for their overlap

    @property
    def seconds(self) -> float:
        return self.starts * self.choice.estimate.seconds + self.gaps


@dataclass(frozen=True)
class Prediction:
    """For one call, at its real sizes. A size that a signature leaves open is typical."""

    launches: list[LaunchPrediction]
    temporaries: dict[Value, int]  # the bytes of each allocation that is not a result

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    @property
    def temporary_bytes(self) -> int:
        return sum(self.temporaries.values())


def predict(module: Module) -> Prediction:
    host = _Host(module.function, module.assumptions, module.machine, module.launches)
    return host.prediction([chosen for chosen, *_ in module.candidates])


def predict_plan(parsed: Function, assumptions: Assumptions, machine: Machine, pins: Pins = ()) -> Prediction:
    """Quicker than generating a module, since no grid is lowered. Its `blocks` count the grids' iterations."""
    lowering = Lowering(parsed, assumptions, machine, pins)
    choices = [grid.ranked[0] for grid in lowering.chosen(assumptions.known)]
    return _Host(lowering.prepared, assumptions, machine, {}).prediction(choices)


def floor_on(machine: Machine, parsed: Function, assumptions: Assumptions) -> Floor:
    """It is lower where the tensor cores can decode an operand."""
    forms = [(parsed, rates := rates_of(machine))]
    exact = Assumptions(assumptions.known, for_call=False, scalars=assumptions.scalars)
    if encoded := view_encoded_operands(parsed, exact, machine):
        has_scales = any(op.name == "dense_view" and not op["encoding"].is_sparse for op in encoded.body.ops)
        forms.append((encoded, rates._replace(tensor=rates.tensor * (machine.scaled_rate if has_scales else 1))))
    return min((floor_of(form, assumptions, own, machine.chip) for form, own in forms), key=lambda floor: floor.seconds)


def rates_of(machine: Machine) -> Rates:
    hertz = machine.multiprocessors * machine.gigahertz * machine.boost * 1e9
    return Rates(
        tensor=machine.flops_per_second,
        alu=2 * machine.lanes * hertz,
        special=machine.special_lanes * hertz,
        dram=machine.dram_bytes_per_second * machine.best_reads,
    )


class _Host(Evaluator):
    def __init__(
        self, function: Function, assumptions: Assumptions, machine: Machine, launches: Mapping[Op, Launch]
    ) -> None:
        super().__init__(dict.fromkeys(function.parameters))
        self.machine = machine
        self.function, self.launches, self.exact = function, launches, Assumptions(assumptions.known, for_call=False)
        for x in (x for x in (*function.sizes, *function.parameters) if not isinstance(x.type, Memory)):
            number = self.exact.typical(x.size) if x.dtype.kind is Kind.INTEGER else assumptions.scalars.get(x, 1)
            self.values[x] = convert(number, x.dtype)
        self.weight, self.followed = 1.0, 1  # the iterations that this one stands for, and those that are followed
        self.blocks: dict[Op, int] = dict.fromkeys(launches, 0)
        self.starts: dict[Op, float] = defaultdict(float)
        self.allocated: dict[Value, float] = defaultdict(float)
        self.gaps: dict[Op, float] = defaultdict(float)
        self.next_gap, self.follows_launch = 0.0, False
        self.run(function.body)

    def prediction(self, choices: Sequence[Candidate]) -> Prediction:
        launches, results = [], self.function.body.yielded
        for grid, choice in zip(self.function.grids(), choices):
            priced = choice.at_actual_sizes(self.exact, self.machine)
            blocks = self.blocks.get(grid, round(priced.footprint.iterations))
            launches.append(LaunchPrediction(grid, blocks, round(self.starts[grid]), priced, self.gaps[grid]))
        return Prediction(launches, {memory: round(n) for memory, n in self.allocated.items() if memory not in results})

    def do_alloc(self, op: Op) -> None:
        memory = op.result
        nbytes = math.prod(max(self.measure(size), 0) for size in memory.shape) * memory.dtype.itemsize
        self.values[memory] = None
        self.allocated[memory] += self.weight * nbytes

    def do_grid(self, op: Op) -> None:
        if launch := self.launches.get(op):
            if self.measure(launch.iterations) <= 0:
                return
            self.blocks[op] = max(self.blocks[op], self.measure(launch.blocks))
        overlaps = self.follows_launch and (launch is None or launch.dependent)
        self.starts[op] += self.weight
        self.gaps[op] += self.next_gap - (self.weight * self.machine.launch_overlap_seconds if overlaps else 0)
        self.next_gap, self.follows_launch = 0.0, True

    def do_clear(self, op: Op) -> None:
        """A memset takes about as long to start as a kernel does."""
        if self.measure(op.operands[0].shape[0]):
            self.next_gap += self.weight * self.machine.launch_seconds
            self.follows_launch = False

    def do_for(self, op: Op) -> Steps:
        (axis,), outer = op.axes, (self.weight, self.followed)
        stop, step = self.measure(axis.range.stop), axis.range.step or axis.range.multiple_of
        positions = range(self.measure(axis.range.start), stop, step)
        count = min(len(positions), max(MOST_FOLLOWED // self.followed, 1))
        if is_guarded(op):  # It may end at any iteration, so none stands for others.
            positions = positions[:MOST_FOLLOWED]
            count = len(positions)
        self.weight, self.followed = self.weight * len(positions) / max(count, 1), self.followed * max(count, 1)
        carried = [self.values[value] for value in op.operands]
        for at in (positions[(2 * i + 1) * len(positions) // (2 * count)] for i in range(count)):
            if is_guarded(op) and not carried[0]:
                break
            self.values.update(iteration_at(axis, np.int64(at), min(step, stop - at)))
            self.values.update(zip(op.carried, carried))
            yield from self.steps(op.body)
            carried = [self.values[value] for value in op.body.yielded]
        self.values.update(zip(op.results, carried))
        self.weight, self.followed = outer

    def do_print(self, op: Op) -> None:
        """A prediction prints nothing, and checks nothing."""

    do_expect = do_assert = do_print
