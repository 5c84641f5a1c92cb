"""Cuts an axis that tiles hold whole into pieces, so that several blocks can each work on one of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tkdsl.ir.core import Block, Op, Tensor, Type, Value
from tkdsl.ir.ops import OPS, reads_memory, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size

_BY_POSITION = ("load", "store", "iota", "arrange", "reduce", "for", "if", "yield")


def can_cut(ops: Sequence[Op], length: Size) -> bool:
    """Whether elements at different positions along an axis of this length meet only in reductions."""
    inner = [op for outer in ops for op in outer.walk()]
    if not written_memory(Block(ops=list(ops))).isdisjoint(op.operands[0] for op in inner if reads_memory(op)):
        return False
    for op in inner:
        counts = [x.shape.count(length) for x in (*op.operands, *op.results) if isinstance(x.type, Tensor)]
        is_by_position = (OPS[op.name].elementwise or op.name in _BY_POSITION) and "bits" not in op.attributes
        if max(counts, default=0) > is_by_position or op.name in ("print", "scatter"):
            return False
    return True


def reductions_along(ops: Iterable[Op], length: Size) -> list[Op]:
    reductions = (op for outer in ops for op in outer.walk() if op.name == "reduce")
    return [op for op in reductions if any(op.operands[0].shape[axis] == length for axis in op["axes"])]


class AxisCutter(Rewriter):
    """Copies ops, with each tile's axis of this `length` cut down to `size` elements from `start` on."""

    def __init__(self, length: Size, start: Size, size: Size) -> None:
        super().__init__()
        self.length, self.start, self.size = length, start, size

    def type_of(self, old: Value) -> Type:
        type = super().type_of(old)
        if not isinstance(type, Tensor):
            return type
        return replace(type, shape=tuple(self.size if n == self.length else n for n in type.shape))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "iota" and op.result.shape == (self.length,):
            return self.copy(op, start=self.mapped(op["start"]) + self.start)
        if op.name in ("load", "store") and self.length in op["extent"]:
            windows = list(zip(self.mapped(op["origin"]), self.mapped(op["extent"])))
            origin = tuple(at + self.start if n == self.length else at for at, n in windows)
            return self.copy(op, origin=origin, extent=tuple(self.size if n == self.length else n for _, n in windows))
        if op.name != "store":
            return self.copy(op)
        with self.inside(Block()) as once:  # Every piece has this value, and the first stores it.
            self.copy(op)
        self.when(self.elementwise("eq", self.index(self.start), self.index(0)), once.ops)
        return []
