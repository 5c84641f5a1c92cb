"""Software pipelining: issues a loop's last MMAs one iteration late, so that they overlap that iteration's other work.

A matmul can be delayed if only its own later iterations need its result. Two chained matmuls, as in attention, give:

    prologue:      S = first(0);                           P = between(S)
    steady state:  S = first(i);   second(P, i - 1);       P = between(S)
    epilogue:                      second(P, last)
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from tkdsl.ir.analysis.dependence import backward_slice, forward_slice
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import is_guarded, is_pure, reads_memory, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.instructions import instruction_of
from tkdsl.lowering.gpu.mma.partition import tensor_core_dots
from tkdsl.lowering.passes.dce import rewrite_in_place
from tkdsl.lowering.schedule import Schedule


@dataclass(frozen=True)
class Stages:
    """A loop's ops in their new order. Views are left out, and rematerialized wherever they are used."""

    first: list[Op]  # the matmuls that depend on no other, and their operands
    late: list[Op]
    between: list[Op]
    crossing: list[Value]  # made in one iteration, and read by the late ops in the next

    @property
    def order(self) -> list[Op]:
        return self.first + self.late + self.between


def _reads(op: Op) -> list[Value]:
    return [Arranged.of(value).source for value in op.free_values()]


def _users(ops: Sequence[Op], values: Iterable[Value]) -> list[Op]:
    """The ops that need any of `values`, however indirectly."""
    reached = forward_slice(values, ops, inputs=_reads)
    return [op for op in ops if not reached.isdisjoint(_reads(op))]


def _late_with(dot: Op, loop: Op, ops: Sequence[Op]) -> set[Op]:
    """The ops to delay with `dot`: its users in this iteration, and in the next through loop-carried values."""
    values = {dot.result}
    while True:
        late = {dot, *_users(ops, values)}
        made = values.union(*(op.results for op in late))
        carried = {x for x, new in zip(loop.carried, loop.body.yielded) if Arranged.of(new).source in made}
        if carried <= values:
            return late
        values |= carried


def _can_delay(waiting: set[Op], loop: Op, dots: Sequence[Op]) -> bool:
    varying = set(loop.body.defined())
    feeds_a_matmul = any(Arranged.of(x).source.producer in waiting for dot in dots for x in dot.multiplicands)
    return not feeds_a_matmul and all(is_pure(op) and varying.isdisjoint(_placed_by(op)) for op in waiting)


def _with_ancestors(ops: Sequence[Op], chosen: Iterable[Op]) -> list[Op]:
    needed = backward_slice((op.result for op in chosen), ops, inputs=_reads)
    return [op for op in ops if not needed.isdisjoint(op.results)]


def _can_lead(op: Op, loop: Op, received: Collection[Value]) -> bool:
    """Whether `op` may move to the start of the iteration."""
    return is_pure(op) or op.results[0] in received or (reads_memory(op) and op.operands[0] not in written_memory(loop))


def find_stages(loop: Op, matmuls: Collection[Op], received: Collection[Value]) -> Stages | None:
    if loop.name != "for" or is_guarded(loop) or any(op.name == "for" for op in loop.body.walk()):
        return None
    ops = [op for op in loop.body.ops[:-1] if op.name != "arrange"]
    dots = [op for op in ops if op in matmuls]
    chained = set(_users(ops, (dot.result for dot in dots)))
    leading = [dot for dot in dots if dot not in chained]
    fed = (dot for dot in dots if any(Arranged.of(x).source.producer in chained for x in dot.multiplicands))
    groups = (_late_with(dot, loop, ops) for dot in fed)
    late = set[Op]().union(*(group for group in groups if group.isdisjoint(leading) and _can_delay(group, loop, dots)))
    # A received tile waits in its slot, so one that is to be permuted does not cross the iteration in registers.
    permutes = (op for user in late for x in _reads(user) if (op := x.made_by("permute")))
    late |= {op for op in permutes if _reads(op)[0] in received}
    first = _with_ancestors(ops, leading)
    if not late or not all(_can_lead(op, loop, received) for op in first):
        return None
    own = {value for op in late for value in op.results}
    own |= {x for x, new in zip(loop.carried, loop.body.yielded) if Arranged.of(new).source in own}
    if any(Arranged.of(new).source in own for x, new in zip(loop.carried, loop.body.yielded) if x not in own):
        return None
    early = {*loop.carried, *(value for op in ops for value in op.results)} - own
    late_ops, between = [op for op in ops if op in late], [op for op in ops if op not in late and op not in first]
    return Stages(first, late_ops, between, list(dict.fromkeys(x for op in late_ops for x in _reads(op) if x in early)))


def _placed_by(op: Op) -> list[Value]:
    """The loop positions that an op's attributes mention, which would be stale if it ran one iteration late."""
    return Op(op.name, [], op.attributes, []).symbols()


def software_pipeline(consumer: Block, grid: Op, schedule: Schedule) -> None:
    if schedule.stagger and (dots := [x for x in tensor_core_dots(consumer) if instruction_of(x).is_asynchronous]):
        rewrite_in_place(consumer, _Pipeliner(grid, dots))


class _Pipeliner(Rewriter):
    def __init__(self, grid: Op, matmuls: Collection[Op]) -> None:
        super().__init__()
        self.outer, self.matmuls = grid, matmuls

    def rewrite(self, op: Op) -> Sequence[Value]:
        receives = {inner.result: inner for inner in op.walk() if inner.name == "receive"}
        if not (stages := find_stages(op, self.matmuls, receives)):
            return self.copy(op)
        self.outer.attributes["software_pipelined"] = True
        span = self.mapped(op.axes[0].range)
        initial = [self[value] for value in op.operands]
        with self.inside(Block()) as running:
            self.add("yield", _LoopEmitter(self, op, stages, receives).emit(initial))
        with self.inside(Block()) as empty:
            self.add("yield", initial)
        self.location = op.location
        runs = self.elementwise("lt", self.index(span.start), self.index(span.stop))
        return self.add("if", [runs], [value.type for value in initial], [running, empty]).results


class _LoopEmitter:
    def __init__(self, out: Rewriter, loop: Op, stages: Stages, receives: dict[Value, Op]) -> None:
        self.out, self.loop, self.stages = out, loop, stages
        self.recalled = [receives[x] for x in stages.crossing if x in receives]
        self.crossing = [x for x in stages.crossing if x not in receives]
        self.kept = {op["channel"] for op in self.recalled}
        # A channel's parts arrive together, so they all move to where the first is needed.
        ahead = {op["channel"] for op in stages.first if op.name == "receive"}
        arrivals = [op for op in receives.values() if op["channel"] in ahead and op in loop.body.ops]
        self.first = arrivals + [op for op in stages.first if op not in arrivals]
        between = [op for op in stages.between if op not in arrivals]
        read = {op.attributes.get("channel") for user in between for x in _reads(user) if (op := receives.get(x))}
        # ptxas would hoist the wait for the late MMAs above the work that should hide them. It moves nothing across a
        # branch, so the mbarrier waits for their next tiles come last.
        self.between = sorted(between, key=lambda op: op.name == "receive" and op["channel"] not in read)

    def _stage(self, values: dict[Value, Value]) -> Rewriter:
        stage = Rewriter(self.out.block, self.out.sizes)
        stage.values = dict(self.out.values)
        for old, new in values.items():
            stage.bind(old, new)
        return stage

    def _see(self, stage: Rewriter, values: Iterable[Value]) -> None:
        for value in values:
            if (view := value.made_by("arrange")) and view in self.loop.body.ops and value not in stage.values:
                stage.visit(view)

    def _run(self, stage: Rewriter, ops: Sequence[Op]) -> None:
        for op in ops:
            self._see(stage, op.free_values())
            stage.visit(op)
            if op.name == "receive" and op["channel"] in self.kept:
                stage.block.ops[-1].attributes["kept"] = True

    def _late(self, state: Sequence[Value]) -> Rewriter:
        carried = dict(zip(self.loop.carried, state))
        stage = self._stage(carried | dict(zip(self.crossing, state[len(carried) :])))
        for op in self.recalled:
            stage.location = op.location
            stage.bind(op.result, stage.value("recall", [], op.result.type, channel=op["channel"], part=op["part"]))
        self._run(stage, self.stages.late)
        return stage

    def _next(self, early: Rewriter | None, late: Rewriter | None, state: Sequence[Value]) -> list[Value]:
        """The carried values after whichever stages have run."""
        handed = []
        for new, value in zip(self.loop.body.yielded, state):
            if stage := late if Arranged.of(new).source.producer in self.stages.late else early:
                self._see(stage, [new])
            handed.append(stage[new] if stage else value)
        return handed + [early[value] for value in self.crossing if early]

    def _iteration(self, position: Value, state: Sequence[Value], is_first: bool) -> list[Value]:
        early = self._stage({self.loop.axes[0].position: position, **dict(zip(self.loop.carried, state))})
        self._run(early, self.first)
        late = None if is_first else self._late(state)
        self._run(early, self.between)
        return self._next(early, late, state)

    def emit(self, initial: Sequence[Value]) -> list[Value]:
        out, old = self.out, self.loop.axes[0]
        span = out.mapped(old.range)
        state = self._iteration(out.index(span.start), initial, is_first=True)
        axis = new_axis(replace(span, start=span.start + (span.step or 1)), old.position.name)
        carried = [Value(value.type, value.name) for value in (*self.loop.carried, *self.crossing)]
        with out.inside(loop_body([axis], carried)) as body:
            out.add("yield", self._iteration(axis.position, carried, is_first=False))
        out.location = self.loop.location
        state = out.loop(axis, state, body).results
        return self._next(None, self._late(state), state)
