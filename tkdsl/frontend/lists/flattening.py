"""Rewrites a function that sees its arrays only as collections of elements to take vectors, whatever their rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tkdsl.frontend.lists.predication import is_whole
from tkdsl.ir.core import Function, Memory, Op, Shape, Type, Value
from tkdsl.ir.ops import OPS
from tkdsl.ir.rewrite import Rewriter

_SHAPELESS = ("const", "index", "if", "yield", "return", "expect", "alloc", "reshape")


def flatten(function: Function, length: Value) -> tuple[Function, Shape] | None:
    """The function on vectors of `length`, and the shape of the arrays that those replace.

    It gives the same results if these arrays are all dense, with their elements in the same order.
    """
    accesses = [op for op in function.body.walk() if op.name in ("load", "store")]
    shapes = {op.operands[0].shape for op in accesses if any(size is not None for size in op["extent"])}
    if len(shapes) != 1:
        return None
    (shape,) = shapes
    if not all(_ignores_order(op, shape) for op in function.body.walk()):
        return None
    return _Flattener(shape, length).run(function), shape


def _ignores_order(op: Op, shape: Shape) -> bool:
    for value in op.results:
        is_ravelled = value.shape == (math.prod(shape),) and not isinstance(value.type, Memory)
        if value.shape not in ((), shape) and not is_ravelled:
            return False
    if op.name in ("load", "store"):
        return is_whole(op) or op.operands[0].shape != shape
    if op.name == "arrange":
        keeps_axes = op.operands[0].shape == op.result.shape and all(x in (i, None) for i, x in enumerate(op["axes"]))
        return keeps_axes or not op.operands[0].rank
    if op.name == "reduce":
        return not op.result.rank
    return op.name in _SHAPELESS or OPS[op.name].elementwise


class _Flattener(Rewriter):
    def __init__(self, shape: Shape, length: Value) -> None:
        super().__init__()
        self.shape, self.length = shape, length.size

    def type_of(self, old: Value) -> Type:
        is_kept = old.shape != self.shape if isinstance(old.type, Memory) else not old.rank
        return super().type_of(old) if is_kept else replace(old.type, shape=(self.length,))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name in ("load", "store") and op.operands[0].shape == self.shape:
            return self.copy(op, origin=(0,), extent=(self.length,))
        if op.name in ("reshape", "arrange") and op.result.rank and op.operands[0].rank:
            return [self[op.operands[0]]]
        if op.name == "index" and op["size"] == math.prod(self.shape):
            return self.copy(op, size=self.length)
        if op.name in ("arrange", "reduce") and (op.result.rank or op.operands[0].rank):
            return self.copy(op, axes=(None,) if op.name == "arrange" else (0,))
        return self.copy(op)
