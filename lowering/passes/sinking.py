"""Op sinking: the base of passes that move an op later, past the ops and loops that it commutes with."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tkdsl.ir.builder import constant_of, loop_body
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.ops import is_guarded
from tkdsl.ir.rewrite import Rewriter

NEUTRAL = "neutral"  # marks a constant that every such op leaves unchanged
DeferredOp = Hashable  # identifies the op that has yet to be applied to a value, or is None


def join(deferred_ops: Sequence[DeferredOp]) -> DeferredOp:
    """The lattice join: returns the deferred op that all of these values share, or else None."""
    found = set(deferred_ops) - {NEUTRAL}
    return NEUTRAL if not found else found.pop() if len(found) == 1 else None


class Sinker(Rewriter):
    """A value with a deferred op gets a `raw` twin without that op. DCE removes the full value if it is unused."""

    neutral_constants: tuple[float, ...] = (0,)

    def __init__(self, body: Block) -> None:
        super().__init__()
        self.deferred_ops: dict[Value, DeferredOp] = {}
        self._raw: dict[Value, Value] = {}
        self._find_deferred_ops(body)

    def deferred_op(self, value: Value) -> DeferredOp:
        return NEUTRAL if constant_of(value) in self.neutral_constants else self.deferred_ops.get(value)

    def deferred_op_after(self, op: Op) -> DeferredOp:
        """The transfer function: returns the deferred op of the one result of `op`, given those of its operands."""
        raise NotImplementedError

    def without(self, op: Op) -> Value:
        """Emits the raw twin of the result of `op`."""
        raise NotImplementedError

    def pay(self, raw: Value, deferred_op: DeferredOp) -> Value:
        """Applies the deferred op to a raw value."""
        raise NotImplementedError

    def may_leave_regions(self, deferred_op: DeferredOp) -> bool:
        """It may not if applying it needs a value that the region computes."""
        return True

    def has_deferred_op(self, old: Value) -> bool:
        return self.deferred_op(old) not in (None, NEUTRAL)

    def raw(self, old: Value) -> Value:
        return self._raw[old] if self.has_deferred_op(old) else self[old]

    def _find_deferred_ops(self, block: Block) -> None:
        def joined(*sources: Sequence[Value]) -> list[DeferredOp]:
            shared = (join([self.deferred_op(value) for value in values]) for values in zip(*sources))
            return [deferred_op if self.may_leave_regions(deferred_op) else None for deferred_op in shared]

        for op in block.ops:
            if op.name == "for":
                found, assumed = joined(op.operands), None
                while found != assumed:
                    self.deferred_ops.update(zip(op.carried, assumed := found))
                    self._find_deferred_ops(op.body)
                    found = joined(op.carried, op.body.yielded)
                self.deferred_ops.update(zip(op.results, found))
            elif op.regions:
                for region in op.regions:
                    self._find_deferred_ops(region)
                self.deferred_ops.update(zip(op.results, joined(*(region.yielded for region in op.regions))))
            elif len(op.results) == 1:
                self.deferred_ops[op.result] = self.deferred_op_after(op)

    def _applied(self, old: Value, new: Value) -> Value:
        if not self.has_deferred_op(old):
            return new
        self._raw[old], new.name = new, new.name or old.name
        return self.pay(new, self.deferred_ops[old])

    def _passed_on(self, values: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        return [self.raw(x) if self.has_deferred_op(target) else self[x] for x, target in zip(values, targets)]

    def _region(self, old: Block, new: Block, owner: Op) -> Block:
        with self.inside(new):
            for before, after in zip(owner.carried, new.arguments[1:]) if owner.name == "for" else ():
                self.bind(before, self._applied(before, after))
            self.visit_all(old.ops[:-1])
            self.add("yield", self._passed_on(old.yielded, owner.results))
        self.location = owner.location
        return new

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not any(map(self.has_deferred_op, op.results)):
            return self.copy(op)
        if op.name == "for":
            axis, carried = self.copy_axis(op.axes[0]), [Value(self.type_of(x), x.name) for x in op.carried]
            body = self._region(op.body, loop_body([axis], carried), op)
            made = self.loop(axis, self._passed_on(op.operands, op.results), body, is_guarded(op)).results
        elif op.regions:
            regions = [self._region(region, Block(), op) for region in op.regions]
            made = self.add(op.name, [self[op.operands[0]]], list(map(self.type_of, op.results)), regions).results
        else:
            made = [self.without(op)]
        return [self._applied(old, new) for old, new in zip(op.results, made)]
