"""Software pipelining for loops without matmuls: each load is issued `depth` iterations before its use, into registers.

The loop is unrolled `depth` times, so that every stage keeps its own registers: rotating them would wait for the loads.
The pipelined loop stops while all its loads are still of whole tiles, and the original loop runs the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.builder import loop_body, new_axis, size_of
from tkdsl.ir.core import Block, Op, Range, Value
from tkdsl.ir.ops import is_guarded, reads_memory, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, at_most, maximum, minimum
from tkdsl.lowering.gpu.memory.accesses import is_held
from tkdsl.lowering.passes.dce import rewrite_in_place
from tkdsl.lowering.passes.numerics.contraction import running_sum_updates
from tkdsl.lowering.schedule import Schedule

DEEPEST = 4  # A warp has six scoreboards, so it could not wait for many more stages one by one.


def prefetchable_loads(grid: Op) -> dict[Op, list[Op]]:
    """The loads of each innermost loop, if they can all run ahead. One that could not would stall it anyway."""
    if any(op.name in ("dot", "tensor_mma", "look_back", "await") for op in grid.walk()):
        return {}
    found, written = {}, written_memory(grid)
    for loop in (op for op in grid.walk() if op.name == "for" and not is_guarded(op)):
        loads = [op for op in loop.body.walk() if reads_memory(op) and not is_held(op.operands[0])]
        computed = {*loop.carried, *(value for op in loop.body.walk() for value in op.results)}
        if loads and not any(op.regions for op in loop.body.ops):
            windows = (op for op in loads if op.name == "load" and "bits" not in op.attributes)
            if loads == [op for op in windows if op.operands[0] not in written and computed.isdisjoint(op.inputs())]:
                found[loop] = loads
    return found


def pipelined_iterations(iterations: float, depth: int) -> float:
    return max(iterations // depth - 1, 0) * depth


def pipeline_loads(grid: Op, schedule: Schedule) -> None:
    if (depth := min(schedule.depth or 1, DEEPEST)) > 1 and (loops := prefetchable_loads(grid)):
        rewrite_in_place(grid.body, _Pipeliner(loops, depth))
        grid.attributes["prefetch_depth"] = depth


class _Pipeliner(Rewriter):
    def __init__(self, loops: dict[Op, list[Op]], depth: int) -> None:
        super().__init__()
        self.loops, self.depth = loops, depth
        self.updates = {op for loop in loops for op in running_sum_updates(loop)}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.updates:  # Once the loop is unrolled, `contract` would recognize only its last copy.
            return self.copy(op, running=True)
        if op not in self.loops:
            return self.copy(op)
        span = self.mapped(op.axes[0].range)
        assert span.step is not None
        stride, initial = self.depth * span.step, [self[value] for value in op.operands]
        start = span.start + (span.step if _tests_for_its_start(op) else 0)
        if at_most(span.stop - start, 2 * stride - 1):
            return self.copy(op)
        with self.inside(Block()) as long:
            peeled = initial if start == span.start else self._iteration(op, span.start, initial)
            self.add("yield", self._pipelined(op, Range(start, span.stop - 2 * stride + 1, stride), peeled))
        with self.inside(Block()) as short:
            self.add("yield", initial)
        is_long = self.elementwise("le", self.index(2 * stride), self.index(span.stop - start))
        states = self.add("if", [is_long], [value.type for value in initial], [long, short]).results
        rounds = maximum((span.stop - start) // stride - 1, 0)
        rest = span.start + rounds * stride + minimum(rounds, 1) * (start - span.start)
        return self._remainder(op, replace(span, start=rest), states)

    def _pipelined(self, loop: Op, span: Range, initial: list[Value]) -> list[Value]:
        loads, stride = self.loops[loop], span.step or 0
        offsets = range(0, stride, stride // self.depth)
        first = [self._loaded(loop, span.start + offset) for offset in offsets]
        stages = [[Value(load.result.type, f"{load.operands[0].name}_ahead") for load in loads] for _ in offsets]
        axis, states = new_axis(span, loop.axes[0].position.name), [Value(x.type, x.name) for x in loop.carried]
        with self.inside(loop_body([axis], [*states, *_flattened(stages)])) as body:
            later = []
            for offset, stage in zip(offsets, stages):
                self._bind_iteration(loop, axis.position.size + offset, states)
                for load, tile in zip(loads, stage):
                    self.bind(load.result, tile)
                self.visit_all([op for op in loop.body.ops[:-1] if op not in loads])
                states = [self[value] for value in loop.body.yielded]
                later.append(self._loaded(loop, axis.position.size + offset + stride))
            self.add("yield", [*states, *_flattened(later)])
        self.location = loop.location
        return self.loop(axis, [*initial, *_flattened(first)], body).results[: len(initial)]

    def _remainder(self, loop: Op, span: Range, initial: list[Value]) -> list[Value]:
        axis, states = new_axis(span, loop.axes[0].position.name), [Value(x.type, x.name) for x in loop.carried]
        with self.inside(loop_body([axis], states)) as body:
            self.add("yield", self._iteration(loop, axis.position.size, states))
        self.location = loop.location
        return self.loop(axis, initial, body).results

    def _iteration(self, loop: Op, position: Size, states: Sequence[Value]) -> list[Value]:
        self._bind_iteration(loop, position, states)
        return self.inline(loop.body)

    def _loaded(self, loop: Op, position: Size) -> list[Value]:
        self.sizes[loop.axes[0].position] = position
        return [self.copy(load)[0] for load in self.loops[loop]]

    def _bind_iteration(self, loop: Op, position: Size, states: Sequence[Value]) -> None:
        self.bind(loop.axes[0].position, self.index(position))
        for old, new in zip(loop.carried, states):
            self.bind(old, new)


def _tests_for_its_start(loop: Op) -> bool:
    """A scan does, and peeling its first iteration takes that test out of the others."""
    ((span, position, _),) = loop.axes
    tests = (op for op in loop.body.ops if op.name == "eq")
    return any(set(map(size_of, op.operands)) == {position.size, span.start} for op in tests)


def _flattened(stages: Sequence[Sequence[Value]]) -> list[Value]:
    return [tile for stage in stages for tile in stage]
