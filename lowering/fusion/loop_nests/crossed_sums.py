"""Finds the launches that reduce one array along both of its axes, as the gradient of a norm does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tkdsl.ir.core import Value
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Node, walk
from tkdsl.lowering.fusion.loop_nests.tile_axes import contiguous_axes


def crossed_row(reductions: Sequence[Node]) -> Axis | None:
    """Returns the axis along an array's rows, if some `reductions` run down its columns and others along those rows.

    With that axis held whole, one loop over the rows serves them all.
    """
    if len(reductions) < 2 or any(_needs_matmul(node.operands[0]) for node in reductions):
        return None
    rows = [(node, source, axis) for node in reductions for source, axis in _rows_read(node)]
    reduced = {(source, axis.length) for node, source, axis in rows if axis is node.detail.axes[-1]}
    kept = ((source, axis) for node, source, axis in rows if node.reduces_over and axis in node.axes)
    return next((axis for source, axis in kept if (source, axis.length) in reduced), None)


def _needs_matmul(term: Node) -> bool:
    return term.op == "product" and (term.detail.ordered or all(x.axes != term.axes for x in term.operands))


def _rows_read(reduction: Node) -> Iterator[tuple[Value, Axis]]:
    """Yields each array of which every term reads another element, with the axis along which it is contiguous."""
    (term,) = reduction.operands
    for node in walk([term], lambda node: node.op != "reduce" and node.axes == term.axes):
        if node.op == "read" and node.axes == term.axes and len(along := contiguous_axes([node.detail])) == 1:
            yield node.detail.source, along.pop()
