"""Software pipelining in the issuer: the MMAs that need nothing from the consumers run one iteration ahead.

In attention, the next tile's scores are then computed during this tile's softmax:

    first(0);    for i in 1, 2, ...: first(i); late(i - 1);    late(last)

The consumers' loop stays as it is. They free the scores' slot as soon as they have read it, so one slot is enough.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.builder import Builder, constant_of, loop_body, new_axis
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import is_guarded
from tkdsl.ir.ops.scheduled import ISSUER, PRODUCER, Channel
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.passes.dce import remove_dead_code


def leading_accumulators(loop: Op, channels: Mapping[str, Channel]) -> set[str]:
    """The channels whose MMAs can run ahead. `loop` still has the ops of both roles, in their sequential order."""
    ops, inner = loop.body.ops, list(loop.body.walk())
    if is_guarded(loop) or any(op.name == "for" and "slices" not in op.attributes for op in inner):
        return set()
    received = [channels[op["channel"]] for op in inner if op.name == "receive"]
    if any(channel.source == PRODUCER and channel.depth < 2 for channel in received):
        return set()  # The producer could not reach the next iteration's loads.

    def is_ready(operand: Value) -> bool:
        receive = Arranged.of(operand).source.producer
        return receive is not None and (receive not in ops or channels[receive["channel"]].source == PRODUCER)

    acquired = Counter(op["channel"] for op in inner if op.name == "acquire")
    mmas = [op for op in inner if op.name == "tensor_mma"]
    fresh = {op["channel"] for op in mmas if constant_of(op.operands[2]) is False and acquired[op["channel"]] == 1}
    nested = {op.attributes.get("channel") for op in inner if op not in ops and op.name != "read_slot"}
    leading = fresh - nested - {op["channel"] for op in mmas if not all(is_ready(x) for x in op.operands if x.rank)}
    while stuck := _held_too_long(ops, leading, channels):
        leading -= stuck
    return leading if any(op["channel"] not in leading for op in mmas) else set()


def _held_too_long(ops: Sequence[Op], leading: set[str], channels: Mapping[str, Channel]) -> set[str]:
    """Those that the consumers release only after a wait for this iteration's late MMAs, which would deadlock."""
    # A warpgroup that held a shared slot would keep the issuer from every later op, even in the prologue.
    late = channels.keys() - leading if any(channels[name].shares_slot for name in leading) else set()
    for i, outer in enumerate(ops):
        for op in outer.walk():
            if op.name == "publish" and op["channel"] not in leading:
                late.add(op["channel"])
            elif op.name == "receive" and op["channel"] in late and channels[op["channel"]].source == ISSUER:
                return leading & {later["channel"] for later in ops[i:] if later.name == "release"}
    return set()


def issue_ahead(program: Block, leading: Mapping[Op, Collection[str]], channels: Mapping[str, Channel]) -> None:
    for block in program.blocks():
        for loop in [op for op in block.ops if op in leading]:
            at = block.ops.index(loop)
            start, rest = _Pipeliner(loop, leading[loop]).emit()
            delayed = _empty_handovers(block.ops[:at], loop, channels)
            block.ops[: at + 1] = [*(op for op in block.ops[:at] if op not in delayed), *start, *delayed, *rest]
    remove_dead_code(program)


def _empty_handovers(before: Sequence[Op], loop: Op, channels: Mapping[str, Channel]) -> list[Op]:
    """The ops that hand the loop its accumulators. They wait for the last tile's epilogue, which `first` need not."""
    found = []
    for name in dict.fromkeys(op["channel"] for op in loop.body.ops if op.name == "acquire"):
        own = [op for op in before if any(x.attributes.get("channel") == name for x in op.walk())][-2:]
        within = [op.name for op in loop.walk() if op.attributes.get("channel") == name]
        if [op.name for op in own] == [within[0], within[-1]] == ["acquire", "publish"]:
            lending = [op for op in before if op.attributes.get("channel") == channels[name].lender]
            found += [*lending[-1:], *own]
    return found


class _Pipeliner(Builder):
    def __init__(self, loop: Op, leading: Collection[str]) -> None:
        super().__init__()
        self.old, self.location = loop, loop.location
        *ops, _ = loop.body.ops
        own = [op for op in ops if op.attributes.get("channel") in leading]
        sources = (Arranged.of(x).source.producer for op in own for x in op.multiplicands)
        self.early = {op["channel"] for op in sources if op and op in ops}  # the operands' channels
        others = (op for outer in ops if outer not in own for op in outer.walk() if op.name == "tensor_mma")
        sources = (Arranged.of(x).source.producer for op in others for x in op.multiplicands)
        self.kept = self.early & {op["channel"] for op in sources if op}  # for the late MMAs too
        needed = backward_slice((x for op in own for x in op.operands), ops)
        on_channels = {op for op in ops if op.attributes.get("channel") in self.early}
        held_on = {op for op in on_channels if op.name == "release" and op["channel"] in self.kept}
        self.first = [op for op in ops if op in {*own, *on_channels} - held_on or not needed.isdisjoint(op.results)]
        self.late = [op for op in ops if op not in own and (op not in on_channels or op["channel"] in self.kept)]

    def _at(self, position: Size) -> Rewriter:
        stage = Rewriter(self.block)
        stage.bind(self.old.axes[0].position, self.index(position))
        return stage

    def _first(self, position: Size) -> None:
        self._at(position).visit_all(self.first)

    def _late(self, position: Size, state: Sequence[Value], previous: bool) -> list[Value]:
        stage = self._at(position)
        for old, new in zip(self.old.carried, state):
            stage.bind(old, new)
        for op in self.late:
            if op.attributes.get("channel") not in self.kept:
                stage.visit(op)
            elif op.name == "release":
                stage.copy(op, previous=previous)
            else:
                recalled = self.value(
                    "recall", [], op.result.type, channel=op["channel"], part=op["part"], previous=previous
                )
                stage.bind(op.result, recalled)
        return [stage[value] for value in self.old.body.yielded]

    def emit(self) -> tuple[list[Op], list[Op]]:
        """The prologue, and the ops that follow it."""
        old, span = self.old, self.old.axes[0].range
        step = span.step or 1
        runs = self.elementwise("lt", self.index(span.start), self.index(span.stop))
        with self.inside(Block()) as prologue:
            self._first(span.start)
        self.when(runs, prologue.ops)
        start, self.block = self.block.ops, Block()
        axis = new_axis(replace(span, start=span.start + step), old.axes[0].position.name)
        carried = [Value(value.type, value.name) for value in old.carried]
        with self.inside(loop_body([axis], carried)) as body:
            self._first(axis.position.size)
            self.add("yield", self._late(axis.position.size - step, carried, previous=True))
        state = self.loop(axis, old.operands, body).results
        with self.inside(Block()) as epilogue:
            self.add("yield", self._late(span.start + (span.trips - 1) * step, state, previous=False))
        skipping = Block(ops=[Op("yield", old.operands, {}, [])])
        self.append(Op("if", [runs], {}, old.results, [epilogue, skipping], old.location))
        return start, self.block.ops
