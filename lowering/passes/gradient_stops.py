"""Removes the ops that only steer differentiation."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.passes.dce import rewrite_function


def drop_stops(function: Function, is_user_stop_kept: bool = False) -> Function:
    """A backward function keeps each `tk.stop_gradient`, since that also holds for a second derivative."""
    stops = (op for op in function.body.walk() if op.name in ("stop_gradient", "with_gradient"))
    dropped = {op for op in stops if not is_user_stop_kept or op.name == "with_gradient" or "once" in op.attributes}
    return rewrite_function(function, _Dropper(dropped)) if dropped else function


class _Dropper(Rewriter):
    def __init__(self, dropped: set[Op]) -> None:
        super().__init__()
        self.dropped = dropped

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.dropped:
            return self.copy(op)
        value = self[op.operands[0]]
        return [value if value.rank == op.result.rank else self.full(self.type_of(op.result).shape, value)]
