"""Finds the row and the column in a flat index such as `rows[:, None] * n + arange(n)`, so that it reads windows."""

from __future__ import annotations

from tkdsl.ir.dtypes import int64
from tkdsl.ir.sizes import Size, at_most, substitute
from tkdsl.lowering.fusion.loop_nests.indices import NODE_SIZES, as_index
from tkdsl.lowering.fusion.loop_nests.nodes import Node, axes_in, lookups_in
from tkdsl.lowering.fusion.loop_nests.reshapes import unflatten


def index_of(node: Node) -> Size:
    """Like `as_index`, but it sees through the wrapping of a negative flat index, and its division into rows."""
    found = None
    if node.dtype is int64 and node.op in ("floordiv", "mod"):
        found = _divided(node)
    elif node.dtype is int64 and node.op == "where":
        found = _wrapped(node)
    return as_index(node) if found is None else found


def _is_fixed(size: Size) -> bool:
    return not (axes_in(size) or lookups_in(size))


def _linear(node: Node, depth: int = 4) -> Size:
    """A loaded row may be scaled by a length."""
    if depth and node.op in ("add", "sub", "mul"):
        a, b = (_linear(operand, depth - 1) for operand in node.operands)
        if node.op != "mul" or _is_fixed(a) or _is_fixed(b):
            return NODE_SIZES[node.op](a, b)
    return index_of(node) if depth else as_index(node)


def _is_column(index: Size, length: Size) -> bool:
    return bool(axes_in(index)) and not lookups_in(index) and at_most(0, index) and at_most(index, length - 1)


def _divided(node: Node) -> Size | None:
    if not _is_fixed(length := as_index(node.operands[1])) or not at_most(0, length):
        return None
    row, column = unflatten(_linear(node.operands[0]), [0, length])
    if not (_is_column(column, length) and axes_in(row).isdisjoint(axes_in(column))):
        return None
    return row if node.op == "floordiv" else column


def _wrapped(node: Node) -> Size | None:
    """`row * length + column` is negative just where `row` is, so a whole row moves alike."""
    test, moved, plain = node.operands
    if not (test.op == "lt" and test.operands[0] is plain and test.operands[1].number == 0):
        return None
    if not (moved.op == "add" and moved.operands[0] is plain and len(rows := lookups_in(flat := _linear(plain))) == 1):
        return None
    (row,), shift = rows, as_index(moved.operands[1])
    column = substitute(flat, {row: 0})
    length = substitute(flat, {row: 1}) - column
    if not (_is_fixed(length) and _is_fixed(shift) and _is_column(column, length)):
        return None
    return flat + shift * node.graph.lookup(row.node.apply("lt", 0).cast(int64))
