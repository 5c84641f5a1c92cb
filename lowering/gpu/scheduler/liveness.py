"""Liveness analysis: which tiles of a grid are in registers at the same time, for estimating register pressure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Block, Op, Tensor, Value, use_counts
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.pipelining.software_pipelining import Stages


def _passing(body: Block) -> set[Value]:
    """The tiles that are never live as a whole, because their only user consumes each element as it is made."""
    uses, found = use_counts(body), set[Value]()
    for block in body.blocks():
        made = {op.result for op in block.ops if OPS[op.name].elementwise or op.name == "take"}
        for op in (op for op in block.ops if OPS[op.name].elementwise or op.name in ("reduce", "take", "gather")):
            operands = op.operands[1:] if op.name == "take" else op.operands
            found.update(value for value in operands if value in made and uses[value] == 1)
        found.update(x for op in block.ops if op.name == "scatter" for x in op.operands[2:] if x in made)
    return found


class Liveness:
    def __init__(
        self,
        body: Block,
        positions: set[Value],
        received: set[Value],
        pipelined: Collection[Stages],
        elsewhere: Collection[Value] = (),
    ) -> None:
        """The tiles `elsewhere` are never in registers as a whole."""
        self.received = received
        self.weightless, self.passing = positions | received, _passing(body)
        if not any(op.name == "dot" for op in body.walk()):  # Then ptxas works on whole tiles, to hide latency.
            self.passing = {value for value in self.passing if not value.dtype.is_float}
        # With an MMA to overlap, ptxas starts all of a tile's exponentials together.
        self.passing -= {op.result for stages in pipelined for op in stages.between if op.name in ("exp", "exp2")}
        # A delayed MMA's operands stay live while the next iteration's are computed.
        self.in_flight = {
            op: frozenset(Value(x.type) for x in stages.crossing if x not in received and x.rank)
            for stages in pipelined
            for op in stages.between
        }
        live_sets = (live.difference(elsewhere) for live in self._sets(body.ops, frozenset()))
        alike = {frozenset(Counter(value.type for value in live).items()): live for live in live_sets}
        self.sets = set(alike.values())

    def _inputs(self, value: Value) -> list[Value]:
        operands = value.producer.operands if value in self.passing and value.producer else []
        return [Arranged.of(operand).source for operand in operands]

    def _held(self, op: Op) -> set[Value]:
        """The tiles that are live in registers until `op`. A loop reads its matmuls' operands from shared memory."""
        held: set[Value] = set()
        for inner in (inner for inner in op.walk() if inner.name != "arrange"):
            in_shared = 0 if inner is op else {"dot": 2, "take": 1}.get(inner.name, 0)
            held.update(Arranged.of(value).source for value in inner.operands[in_shared:])
        held = reachable(held, self._inputs) - self.passing
        held -= {value for inner in op.walk() for region in inner.regions for value in region.defined()}
        return {value for value in held - self.weightless if value.rank and isinstance(value.type, Tensor)}

    def _made_for(self, op: Op) -> set[Value]:
        """The operands that take no registers before `op`, which needs them materialized in full."""
        views = (Arranged.of(value) for value in op.operands[:2] if isinstance(value.type, Tensor) and value.rank)
        read_in_place = self.received if op.name == "dot" else ()
        unmade = self.passing | self.weightless.difference(read_in_place)
        return {view.value for view in views if view.broadcasts or view.source in unmade}

    def _sets(self, ops: Sequence[Op], live: frozenset[Value]) -> Iterator[frozenset[Value]]:
        """The live sets, walking backwards. An elementwise op works in place, and a matmul keeps its operands live."""
        for op in (op for op in reversed(ops) if self.passing.isdisjoint(op.results)):
            yield live | self.in_flight.get(op, frozenset())
            held, after = self._held(op), live.difference(op.results)
            if op.name == "dot":
                yield live | (held - {op.accumulator})
            streams = op.name == "reduce" and any(value.shape == op.operands[0].shape for value in held)
            if op.name in ("store", "scatter", "scan", "sort", "dot", "reduce") and not streams:
                yield live | self._made_for(op)
            for region in op.regions:
                yield from self._sets(region.ops, after | (held - set(op.operands)))
            live = after | held
