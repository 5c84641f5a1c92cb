"""Finds the sums that planned launches would add up in more than one order.

Floating-point addition is not associative, so the copies could differ in their last bits, and `y > y[labels]` or
`y - y.max()` would show it. Elementwise ops and extremes round alike wherever they are computed, and need no care.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tkdsl.ir.core import Value
from tkdsl.ir.sizes import Size, Symbol, at_most, substitute
from tkdsl.lowering.fusion.loop_nests.elements import Indices
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Axis, Domain, Node, axes_in, volume, walk
from tkdsl.lowering.fusion.loop_nests.tile_axes import is_matmul
from tkdsl.lowering.fusion.sizing import Sizing

SUMMED_TWICE = "it is needed in two places, which might round its sum differently"


class _Copy(NamedTuple):
    """One computation of some elements of a sum. `place` is its reduction loop, or else the enclosing body."""

    node: Node
    nest: Nest
    place: Hashable


def summed_in_two_orders(nests: Sequence[Nest], sizing: Sizing) -> dict[Value, list[Indices]]:
    """Returns each such sum, with the elements that its copies compute."""
    copies: dict[Value, dict[Hashable, _Copy]] = defaultdict(dict)
    for copy in (copy for nest in nests for copy in _copies(nest)):
        # A sum over several axes is two nodes, of which the outer comes last.
        copies[copy.node.array.source][copy.place, copy.node.array.indices] = copy
    return {
        value: [copy.node.array.indices for copy in found.values()]
        for value, found in copies.items()
        if any(
            _may_overlap(a.node.array, b.node.array) and _order(a, sizing) != _order(b, sizing)
            for a, b in itertools.combinations(found.values(), 2)
        )
    }


def _copies(nest: Nest) -> Iterator[_Copy]:
    def within(roots: Sequence[Node], domain: Domain, place: Hashable) -> Iterator[_Copy]:
        for node in walk(roots, lambda node: not node.reduces_over and node.domain.depth >= domain.depth):
            if node.domain is domain and _rounds(node) and not node.reduces_over:
                yield _Copy(node, nest, place)

    yield from within(nest.scope.roots(), nest.graph.root, nest.graph)
    for loop in nest.scope.walk():
        yield from within(loop.roots(), loop.domain, loop)
        yield from (_Copy(reduction, nest, loop) for reduction in loop.finished if _rounds(reduction))


def _rounds(node: Node) -> bool:
    if node.op == "scanned":
        steps = node.operands[0].detail.combine.steps
        return node.dtype.is_float and any(step.name in ("add", "sub", "mul", "div") for step in steps)
    return node.op == "reduce" and node.dtype.is_float and node.detail.kind in ("sum", "prod")


def _order(copy: _Copy, sizing: Sizing) -> Hashable:
    """Returns a key that is equal for two copies only if they add their terms in the same order."""
    node = copy.node
    if node.op == "scanned":
        return copy.place, node.axes
    (body,) = node.operands
    if node.reduces_over and node.reduces_over.ordered:
        return "ordered", is_matmul(body)
    if is_matmul(body) and not node.reduces_over and len(node.detail.axes) == 1:
        left, right = (operand.axes & copy.nest.tiled for operand in body.operands)
        if body.detail.ordered or not any(sizing.likely_at_most(volume(x), 1) for x in (left - right, right - left)):
            return "ordered", True  # A matmul with a single K tile adds in K order, whatever its other sizes.
    return copy.place, node.axes


def _may_overlap(a: Access, b: Access) -> bool:
    apart: dict[Symbol, Size] = {axis: Axis(axis.length, axis.domain).size for axis in axes_in(*b.indices)}
    pairs = zip(a.indices, (substitute(index, apart) for index in b.indices))
    return not any(at_most(i + 1, j) or at_most(j + 1, i) for i, j in pairs)
