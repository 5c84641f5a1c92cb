"""Cuts a program at its loops over lists, and outlines each part as a function that takes and gives memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from tkdsl.errors import CompileError
from tkdsl.frontend.lists.predication import has_effects, is_whole
from tkdsl.frontend.lists.values import is_member_loop
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.ops import OPS, Effect, is_pure, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import symbols

Finish = Callable[[Function, Rewriter], Function]  # the front end's last passes, given what copied the function


@dataclass(eq=False)
class Part:
    """`inputs` and `outputs` are the program's values that its parameters and results stand for."""

    function: Function
    inputs: list[Value]
    outputs: list[Value]


@dataclass(eq=False)
class Stage:
    """Runs once, or else for each member of a family. `parts` then has an entry for each kind.

    The last results of each part are scalars, which are gathered into `vectors`.
    """

    family: int | None
    parts: list[Part | None]
    vectors: list[Value]


@dataclass
class _Run:
    """Consecutive ops that become one stage."""

    family: int | None
    ops: list[Op]

    @property
    def reads(self) -> set[Value]:
        return {value for op in self.ops for value in op.free_values()}

    @property
    def writes(self) -> set[Value]:
        return written_memory(Block(ops=self.ops))

    @property
    def is_ordered(self) -> bool:
        return any(OPS[op.name].effect is Effect.ORDERED for op in Block(ops=self.ops).walk())

    def commutes(self, later: _Run) -> bool:
        changed = self.writes.union(*(op.results for op in Block(ops=self.ops).walk()))
        return changed.isdisjoint(later.reads) and later.writes.isdisjoint(self.reads) and not self.is_ordered

    def can_fuse(self, later: _Run, per_member: set[Value]) -> bool:
        """Whether each member can go through both loops without waiting for the others."""
        gathered = {value for op in self.ops for value in op.results}
        return per_member >= self.writes | later.writes and gathered.isdisjoint(later.reads)


class Cutter:
    def __init__(self, whole: Function, finish: Finish) -> None:
        self.whole, self.finish = whole, finish
        self.cheap: set[Value] = {x for x in (*whole.parameters, *whole.sizes) if not isinstance(x.type, Memory)}
        self.per_member: set[Value] = set()
        for op in whole.body.ops:
            for inner in [x for region in op.regions for x in region.ops] if is_member_loop(op) else [op]:
                if is_pure(inner) and self.cheap.issuperset(inner.inputs()):  # Each stage works these out for itself.
                    self.cheap.add(inner.result)
            if is_member_loop(op):
                self.per_member.update(x for region in op.regions for inner in region.walk() for x in inner.results)

    def cut(self, returned: Iterable[Value], of_members: Collection[Value], fuses: bool) -> list[Stage]:
        """`of_members` are the parameters that differ by member. If members overlap, loops must not be fused."""
        needed, stages = set(returned), list[Stage]()
        self.written_later: set[Value] = set()
        for run in reversed(self._runs(self.per_member.union(of_members), fuses)):
            if run.family is None:
                stage = Stage(None, [self._outline(run.ops, needed, [])], [])
            else:
                gathering = [op for op in run.ops if op.results and op.result in needed]
                stage = Stage(run.family, [], [op.result for op in gathering])
                for kind in range(len(run.ops[0].regions)):
                    ops = [op for loop in run.ops for op in loop.regions[kind].ops if op.name != "yield"]
                    stage.parts.append(self._outline(ops, needed, [x.regions[kind].yielded[0] for x in gathering]))
            if any(stage.parts):
                needed.update(value for part in stage.parts if part for value in part.inputs)
                self.written_later.update(*map(written_memory, run.ops))
                stages.insert(0, stage)
        return stages

    def _runs(self, per_member: set[Value], fuses: bool) -> list[_Run]:
        """Each loop, and the ops between two loops, join the nearest run of their sort that they can move up to."""
        runs: list[_Run] = []
        ops = (op for op in self.whole.body.ops if not (op.results and op.results[0] in self.cheap))
        for loop, group in itertools.groupby(ops, lambda op: op if is_member_loop(op) else None):
            new = _Run(loop["family"] if loop else None, list(group))
            for run in reversed(runs if fuses else ()):
                if run.family == new.family and (new.family is None or run.can_fuse(new, per_member)):
                    run.ops, new.ops = run.ops + new.ops, []
                if not new.ops or not run.commutes(new):
                    break
            if new.ops:
                runs.append(new)
        return runs

    def _outline(self, ops: Sequence[Op], needed: set[Value], terms: Sequence[Value]) -> Part | None:
        outputs = [value for op in ops for value in op.results if value in needed and value not in self.cheap]
        live, kept = {*outputs, *terms}, list[Op]()
        for op in reversed(ops):
            if has_effects(op) or any(value in live and value not in self.cheap for value in op.results):
                live.update(op.free_values())
                kept.insert(0, op)
        if not (kept or terms):
            return None
        outliner = _Outliner(self.cheap, self.written_later.difference(*map(_filled, kept)))
        for op in kept:
            outliner.provide(op.free_values())
            outliner.visit(op)
        outliner.provide(terms)
        outliner.add("return", [outliner.in_memory(value) for value in (*outputs, *terms)], single=False)
        parameters = list(outliner.parameters.values())
        function = Function(self.whole.name, parameters, [], Block(), outliner.block, location=self.whole.location)
        return Part(self.finish(function, outliner), list(outliner.parameters), outputs)


def _filled(op: Op) -> list[Value]:
    return op.operands[:1] if op.name == "store" and is_whole(op) else []


class _Outliner(Rewriter):
    """Scalar arguments and sizes stay the values that they are in the whole program."""

    def __init__(self, cheap: set[Value], unfinished: Collection[Value]) -> None:
        super().__init__()
        self.cheap = cheap
        self.unfinished = unfinished  # results that later stages write, and that cannot be returned unwritten
        self.parameters: dict[Value, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        is_unfinished = op.name == "alloc" and op["fill"] is None and op.result in self.unfinished
        return self.copy(op, fill=0) if is_unfinished else self.copy(op)

    def provide(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.values or value in self.parameters:
                continue
            if value not in self.cheap:
                self._take(value)
            elif value.producer:
                self.provide(value.producer.inputs())
                self.visit(value.producer)
            else:
                self.parameters[value] = value

    def _take(self, value: Value) -> None:
        memory = self.parameters[value] = Value(self._memory_for(value), value.name or "intermediate")
        self.location = value.producer.location if value.producer else None
        self.bind(value, memory if isinstance(value.type, Memory) else self.load(memory, [0] * value.rank, value.shape))

    def in_memory(self, value: Value) -> Value:
        if isinstance(value.type, Memory):
            self._memory_for(value)
            return self[value]
        memory = self.value("alloc", [], self._memory_for(value), fill=None)
        self.store(memory, self[value], [0] * value.rank, value.shape)
        return memory

    def _memory_for(self, value: Value) -> Memory:
        lengths: list[Value] = [symbol for size in value.shape for symbol in symbols(size)]  # type: ignore[misc]
        if any(symbol.producer for symbol in lengths):
            message = "an array that passes into or out of a loop over lists needs a shape made of the arguments' sizes"
            raise CompileError(message, value.producer.location if value.producer else None, "pad it")
        self.provide(lengths)
        return Memory(value.dtype, value.shape)
