"""Predication: moves loops over lists out of run-time branches, so that the host never waits for a condition."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.frontend.lists.values import Family, NeedsUnrolling, is_member_loop
from tkdsl.ir.core import Block, Memory, Op, Value
from tkdsl.ir.ops import INDEXED, OPS, Effect
from tkdsl.ir.rewrite import Rewriter


def has_effects(op: Op) -> bool:
    return any(OPS[inner.name].effect in (Effect.WRITE, Effect.ORDERED) for inner in op.walk())


def is_whole(op: Op) -> bool:
    """Whether a load or a store covers its array."""
    return op["extent"] == op.operands[0].shape and not any(op["origin"]) and "bits" not in op.attributes


def _can_speculate(op: Op) -> bool:
    doubtful = (*INDEXED, "slice", "for")
    return not any(x.name in doubtful or (x.name == "load" and not is_whole(x)) for x in op.walk())


class Predicator(Rewriter):
    """Of a branch that holds such a loop, what has no effects runs anyway, and the rest gets a branch of its own."""

    def __init__(self, body: Block, families: Sequence[Family]) -> None:
        super().__init__()
        self.families = families
        self.outliving = {value for op in body.walk() if is_member_loop(op) for value in op.free_values()}

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self._dissolve(op, None) if _holds_loop(op) else self.copy(op)

    def _dissolve(self, branch: Op, outer: Value | None) -> list[Value]:
        test, loop = self[branch.operands[0]], next(filter(is_member_loop, branch.walk()))
        refusal = NeedsUnrolling(self.families[loop["family"]], "a loop over lists cannot leave this run-time branch")
        refusal.location = branch.location
        for region, holds in zip(branch.regions, (test, self.elementwise("not", test))):
            holds = self.elementwise("and", outer, holds) if outer else holds
            for op in region.ops[:-1]:
                self.location = op.location
                if _holds_loop(op):
                    for old, new in zip(op.results, self._dissolve(op, holds)):
                        self.bind(old, new)
                elif not has_effects(op) and _can_speculate(op):
                    self.visit(op)
                elif op.results or any(self.outliving.intersection(inner.defined()) for inner in op.regions):
                    raise refusal
                elif is_member_loop(op):
                    self.add("grid", regions=[self._guarded(holds, x.ops) for x in op.regions], **op.attributes)
                else:
                    self.block.ops += self._guarded(holds, [op]).ops
        if any(isinstance(result.type, Memory) for result in branch.results):
            raise refusal
        sides = zip(*(region.yielded for region in branch.regions))
        return [self.elementwise("where", test, self[a], self[b]) for a, b in sides]

    def _guarded(self, holds: Value, ops: Sequence[Op]) -> Block:
        with self.inside(Block()) as copied:
            self.visit_all(ops)
        with self.inside(Block()) as guarded:
            self.when(holds, copied.ops)
        return guarded


def _holds_loop(op: Op) -> bool:
    return op.name == "if" and any(map(is_member_loop, op.walk()))
