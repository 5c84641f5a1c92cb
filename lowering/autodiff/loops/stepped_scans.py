"""Turns a scan whose states are too large to store into a loop, so that its gradient recomputes them from checkpoints.

The loop takes one position at a time. It computes the elements from the small arrays that they come from, and goes on
from the states to the small arrays that they are reduced to, which are its *exits*.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Function, Memory, Op, Range, Tensor, Value
from tkdsl.ir.ops import OPS, axis_map, is_pure, replaced
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size
from tkdsl.lowering.autodiff.data_movement import LinearIndex, as_linear
from tkdsl.lowering.autodiff.loops.costs import BACKWARD_WORK, LoopCosts
from tkdsl.lowering.autodiff.primal import Primal
from tkdsl.lowering.passes.accesses.slice_pushdown import Extent, Origin, SlicePusher
from tkdsl.lowering.passes.simplify import simplify


class _CannotStep(Exception):
    """The states are used in a way that one position at a time cannot serve."""


class _Placed(NamedTuple):
    axes: tuple[int | None, ...]  # for each axis of the scan, that of a value which runs along it
    is_flipped: bool = False  # along the scanned axis


def step_scans(function: Function, wanted: Collection[Value], costs: LoopCosts) -> Function:
    """Returns `function` itself if no scan gains."""
    for number in range(sum(op.name == "scan" for op in function.body.ops))[::-1]:
        primal = Primal(function, wanted)
        scan = [op for op in primal.ops if op.name == "scan"][number]
        if primal.active.isdisjoint(scan.results) or primal.is_small(scan.results[0]) or not _gains(scan, costs):
            continue
        try:
            function = simplify(_stepped(function, scan, primal, costs))
        except _CannotStep:
            continue
    return function


def _gains(scan: Op, costs: LoopCosts) -> bool:
    """Otherwise the states and their cotangents are stored, and each is read about twice."""
    states = scan.results[0]
    waiting = BACKWARD_WORK * costs.count(states.shape[scan["axis"]]) * costs.rates.iteration_seconds
    nbytes = 2 * costs.nbytes(states)
    return nbytes > costs.chip.cache_bytes and not costs.assumptions.is_tiny() and waiting < costs.keeping(nbytes, 0)


def _flipped_axis(op: Op) -> int | None:
    """The axis that `op` reverses, if it is a `take` or a `gather` that does nothing else."""
    if op.name not in ("take", "gather") or op.result.shape != op.operands[0].shape:
        return None
    lines = list(map(as_linear, indices_of(op)))
    odd = [axis for axis, line in enumerate(lines) if line != LinearIndex(0, 1, axis)]
    return odd[0] if len(odd) == 1 and lines[odd[0]] == LinearIndex(op.result.shape[odd[0]] - 1, -1, odd[0]) else None


def _follow(scan: Op, primal: Primal) -> tuple[dict[Value, _Placed], list[Op]]:
    """Returns all that is computed from the states while it is large, and the ops that make the exits."""
    along, rank = scan["axis"], scan.results[0].rank
    placed, exits = dict.fromkeys(scan.results, _Placed(tuple(range(rank)))), list[Op]()
    for op in primal.ops[primal.position[scan] + 1 :]:
        large = [
            x for x in (op.free_values() if op.regions else op.operands) if x in placed and x.producer not in exits
        ]
        if not large:
            continue
        axes, is_flipped = placed[large[0]]
        if op.name == "slice" and large[0] in scan.results and _is_last_state(op, along):
            axes = tuple(None if axis == along else axis - (axis > along) for axis in range(rank))
        elif _flipped_axis(op) == axes[along]:
            is_flipped = not is_flipped
        elif OPS[op.name].elementwise or op.name in ("arrange", "reduce", "dot"):
            targets = axis_map(op)[op.operands.index(large[0])]
            axes = tuple(None if axis is None else targets[axis] for axis in axes)
            if axes[along] is None:
                raise _CannotStep
        else:
            raise _CannotStep
        placed[op.result] = _Placed(axes, is_flipped)
        if op.name == "slice" or primal.is_small(op.result):
            exits.append(op)
    return placed, exits


def _is_last_state(op: Op, along: int) -> bool:
    shape = op.operands[0].shape
    origin = replaced([0] * len(shape), along, shape[along] - 1)
    return (op["origin"], op["extent"]) == (origin, replaced(shape, along, None))


def _stepped(function: Function, scan: Op, primal: Primal, costs: LoopCosts) -> Function:
    placed, exits = _follow(scan, primal)
    shape, along = scan.results[0].shape, scan["axis"]
    kept = [i for i in range(len(shape)) if i != along and all(placed[x.result].axes[i] is not None for x in exits)]
    held = math.prod(size for i, size in enumerate(shape) if i != along and i not in kept)
    if not exits or not costs.fits(held, costs.chip.longest_row):
        raise _CannotStep
    stepper, end = _Stepper(function), primal.position[exits[-1]] + 1
    late, postponed = {op.result for op in exits}, []
    for op in function.body.ops[:end]:
        if any(result in placed for result in op.results):
            if any(x in late and x not in placed for x in op.inputs()):
                raise _CannotStep
        elif not late.isdisjoint(op.free_values()):
            if not is_pure(op):
                raise _CannotStep
            late.update(op.results)
            postponed.append(op)
            continue
        stepper.visit(op)
    stepper.emit(scan, placed, exits, kept)
    stepper.visit_all([*postponed, *function.body.ops[end:]])
    return replace(function, body=stepper.block)


class _Stepper(SlicePusher):
    """Copies a function. In the loop, it computes windows of the copies of the arrays before and after the scan."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.states: dict[tuple[Value, Origin, Extent], Value] = {}
        self.large: set[Value] = set()

    def emit(self, scan: Op, placed: Mapping[Value, _Placed], exits: Sequence[Op], kept: Sequence[int]) -> None:
        self.location, self.large = scan.location, {self[value] for value in placed}
        shape, along = self.mapped(scan.results[0].shape), scan["axis"]
        grid = {
            i: new_axis(Range(0, shape[i], *((None, True) if i == kept[-1] else ())), "d" if i == kept[-1] else "b")
            for i in kept
        }
        step = new_axis(Range(0, shape[along]), "t")

        def window_of(old: Value, place: _Placed) -> tuple[Origin, Extent]:
            origin: list[Size] = [0] * old.rank
            extent: list[Size | None] = list(self.mapped(old.shape))
            for i, (_, position, size) in (grid | {along: step}).items():
                if (axis := place.axes[i]) is not None:
                    origin[axis] = shape[i] - 1 - position.size if i == along and place.is_flipped else position.size
                    extent[axis] = size.size if size else None
            return tuple(origin), tuple(extent)

        arrays = {
            op: self.value("alloc", [], Memory(op.result.dtype, self[op.result].shape), fill=None) for op in exits
        }
        own = window_of(scan.results[0], placed[scan.results[0]])
        tile = tuple(size for size in own[1] if size is not None)
        carried = [Value(Tensor(result.dtype, tile), result.name or "state") for result in scan.results]
        with self.inside(loop_body(list(grid.values()))) as body:
            initial = [self.full(tile, self.const(0, state.dtype)) for state in carried]
            with self.inside(loop_body([step], carried)) as iteration:
                elements = [self.window(self[x], *own) for x in scan.operands]
                is_first = self.elementwise("eq", self.index(step.position.size), self.index(0))
                pairs = zip(elements, scan["combine"].build(self, carried, elements))
                states = [self.elementwise("where", is_first, *pair) for pair in pairs]
                self.states = {(self[result], *own): state for result, state in zip(scan.results, states)}
                for op in (op for op in exits if op.name != "slice"):
                    window = window_of(op.result, placed[op.result])
                    self.store(arrays[op], self.window(self[op.result], *window), *window)
                self.add("yield", states)
            self.location = scan.location
            last = self.loop(step, initial, iteration).results
            for op in (op for op in exits if op.name == "slice"):
                self.store(
                    arrays[op], last[scan.results.index(op.operands[0])], *window_of(op.result, placed[op.result])
                )
        self.grid(list(grid.values()), body)
        for op, array in arrays.items():
            self.written.add(array)
            array.name = op.result.name
            self.bind(op.result, self.load(array, [0] * array.rank, array.shape))

    def pushed(self, value: Value, origin: Origin, extent: Extent) -> Value | None:
        op = value.producer
        if state := self.states.get((value, origin, extent)):
            return state
        if (
            op
            and (axis := _flipped_axis(op)) is not None
            and extent[axis] is None
            and op.operands[0] not in self.written
        ):
            source, origin = op.operands[0], replaced(origin, axis, value.shape[axis] - 1 - origin[axis])
            return self.window(source, origin, extent) if op.name == "take" else self.load(source, origin, extent)
        if op and value in self.large and op.name in ("reduce", "dot"):
            return self._reduced(op, origin, extent)
        if not (found := super().pushed(value, origin, extent)) and value in self.large:
            raise _CannotStep
        return found

    def _reduced(self, op: Op, origin: Origin, extent: Extent) -> Value:
        """At one position a matmul is a matrix-vector product, so it is written as products and a sum."""
        kept = [axis for axis, size in enumerate(extent) if size is not None]
        terms = []
        for operand, targets in zip(op.operands, axis_map(op)):
            starts = tuple(0 if axis is None else origin[axis] for axis in targets)
            sizes = tuple(size if axis is None else extent[axis] for axis, size in zip(targets, operand.shape))
            part, left = self.window(operand, starts, sizes), [x for x, size in zip(targets, sizes) if size is not None]
            if op.name == "reduce":
                return self.reduce(op["kind"], part, [i for i, axis in enumerate(left) if axis is None])
            shape = (*(size for size in extent if size is not None), part.shape[left.index(None)])
            axes = [left.index(axis) if axis in left else None for axis in (*kept, None)]
            terms.append(self.arrange(self.cast(part, op.result.dtype), axes, shape))
        return self.reduce("sum", self.elementwise("mul", *terms), [len(kept)])
