"""Which tiles of a grid are in registers together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tkdsl.ir.core import Block, Op, Tensor, Value
from tkdsl.ir.dtypes import int64
from tkdsl.ir.ops import OPS
from tkdsl.lowering.gpu.staggering import Stages
from tkdsl.lowering.gpu.views import View


class Liveness:
    def __init__(self, body: Block, positions: set[Value], received: set[Value], staggered: Collection[Stages]) -> None:
        self.received = received
        self.weightless = positions | received
        for op in body.walk():  # an address is worked out just before its access
            if OPS[op.name].elementwise and op.result.dtype is int64:
                views = (View.of(value) for value in op.operands if value.rank)
                self.weightless |= (
                    {op.result} if all(v.broadcasts or v.source in self.weightless for v in views) else set()
                )
        # The operands of a late product stay in flight while the next trip's are made.
        self.in_flight = {
            op: frozenset(Value(x.type) for x in stages.crossing if x not in received and x.rank)
            for stages in staggered
            for op in stages.between
        }
        alike = {
            frozenset(Counter(value.type for value in live).items()): live for live in self._sets(body.ops, frozenset())
        }
        self.sets = set(alike.values())

    def _held(self, op: Op) -> set[Value]:
        """The tiles that must be in registers until `op`. Operands of products from outside a loop are stashed."""
        held: set[Value] = set()
        for inner in (inner for inner in op.walk() if inner.name != "arrange"):
            in_shared = (2 if inner.name == "dot" else inner.name == "take") * (inner is not op)
            held.update(View.of(value).source for value in inner.operands[in_shared:])
        held -= {value for inner in op.walk() for region in inner.regions for value in region.defined()}
        return {value for value in held - self.weightless if value.rank and isinstance(value.type, Tensor)}

    def _made_for(self, op: Op) -> set[Value]:
        """The operands that take no registers until `op`, which needs them spelt out in full."""
        views = (View.of(value) for value in op.operands[:2] if isinstance(value.type, Tensor) and value.rank)
        read_in_place = self.received if op.name == "dot" else ()
        return {
            v.value for v in views if v.broadcasts or (v.source in self.weightless and v.source not in read_in_place)
        }

    def _sets(self, ops: Sequence[Op], live: frozenset[Value]) -> Iterator[frozenset[Value]]:
        """An elementwise op works in place; a product keeps its operands."""
        for op in reversed(ops):
            yield live | self.in_flight.get(op, frozenset())
            held, after = self._held(op), live.difference(op.results)
            if op.name == "dot":
                yield live | (held - set(op.operands[2:]))
            if op.name in ("store", "scatter", "reduce", "scan", "dot"):
                yield live | self._made_for(op)
            for region in op.regions:
                yield from self._sets(region.ops, after | (held - set(op.operands)))
            live = after | held
