"""Masked-tile skipping: narrows a loop's bounds to the tiles that its masks keep, as causal attention does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tkdsl.ir import sizes
from tkdsl.ir.dtypes import Kind, convert, int32, int64
from tkdsl.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.loop_nests.indices import NODE_SIZES, known_bound
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Node, axes_in, evaluate, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Chunk, ReductionLoop, Store
from tkdsl.lowering.fusion.online_reduction.normal_form import is_not_negative

START_MULTIPLE = 64  # A loop's start is rounded down to a multiple of this, to keep tiles aligned.


def skipping_masks(loop: ReductionLoop) -> Iterator[tuple[Node, bool]]:
    """Yields each integer comparison, with the outcome that an element needs to affect any result or check."""

    def is_comparison(node: Node) -> bool:
        return node.op in ("lt", "le") and node.operands[0].dtype.kind is Kind.INTEGER and node.domain is loop.domain

    hiding = hiding_values(loop, lambda node: (False, True) if is_comparison(node) else ())
    return ((test, not outcome) for test, outcome in hiding)


def hiding_values(loop: ReductionLoop, tried: Callable[[Node], Iterable[Any]]) -> Iterator[tuple[Node, Any]]:
    """Yields each node with each of the values `tried` for it at which an element affects no result or check."""
    addends = [addend for store in loop.body.stores if (addend := _added_by(store))]
    checked = [store.node.operands[0] for store in loop.body.stores if store.check]
    if len(addends) + len(checked) < len(loop.body.stores) or loop.scans or loop.domain is not loop.recurrence.domain:
        return
    nodes = list(walk([*loop.step.new.values(), *addends, *checked], lambda x: x.domain.depth >= loop.domain.depth))
    totals = [(x.operands[0], REDUCTIONS[x.detail.kind].identity(x.dtype)) for x in nodes if x.op == "partial"]
    totals += [(addend, 0) for addend in addends] + [(holds, True) for holds in checked]
    for test in nodes:
        for number in tried(test):
            known = _propagate(nodes, test, number)
            if all(known.get(node) == identity for node, identity in totals):
                yield test, number


def _added_by(store: Store) -> Node | None:
    if store.sharing:
        return store.node.operands[0]
    old, addend = store.node.operands if store.node.op == "add" else (None, None)
    return addend if old and old.op == "read" and old.detail == store.place else None


def _propagate(nodes: list[Node], test: Node, outcome: Any) -> dict[Node, Any]:
    """Constant propagation, given the outcome of `test`. Unknown values are assumed to be finite."""
    known: dict[Node, Any] = {test: outcome}
    for node in nodes:
        if node is not test and (number := _constant(node, [known.get(x) for x in node.operands])) is not None:
            known[node] = number
    return known


def _constant(node: Node, numbers: list[Any]) -> Any:
    match node.op, numbers:
        case "const", _:
            return node.number
        case "where", [test, a, b]:
            return (a if a == b else None) if test is None else a if test else b
        case "cast", [a] if a is not None:
            return convert(a, node.dtype).item()
        case name, _ if name in ELEMENTWISE and None not in numbers:
            return evaluate(name, numbers, node.operands[0].dtype).item()
        case "mul" | "product" | "and", [a, b] if 0 in (a, b):
            return 0
        case "div", [0, _]:
            return 0
        case "mul" | "div", [a, None] if a and math.isinf(a) and is_not_negative(node.operands[1]):
            return a
        case "or", [a, b] if node.dtype.kind is Kind.BOOL and (a or b):
            return True
        case "add" | "sub", [a, b]:
            b = -b if b and node.op == "sub" else b
            return next((number for number in (a, b) if number and math.isinf(number)), None)
        case "reduce", [0]:
            return 0 if node.detail.kind == "sum" else None
    return None


def shrink(
    chunk: Chunk,
    test: Node,
    outcome: bool,
    scalar: Callable[[Node], Size | None],
    ends: dict[Axis, tuple[Size, Size]],
    multiple: int,
) -> Chunk:
    """Returns the part of `chunk` where `test` can have `outcome`, with the other axes anywhere between their `ends`.

    `scalar` returns a size for a node that is uniform over the tile, and None for any other node. The start
    is rounded down to a `multiple`.
    """
    axis, start, stop, _ = chunk
    small, large = test.operands if outcome else test.operands[::-1]
    strict = (test.op == "lt") == outcome
    signs, small = ((1, -1), small.operands[0]) if small.op == "abs" else ((1,), small)
    low, high = _as_size(small, scalar), _as_size(large, scalar)
    if low is None or high is None:
        return chunk
    for margin in (high - low * sign - strict for sign in signs):  # Each is >= 0 where the test has that outcome.
        slope = dict(sizes.terms(margin)).get(axis, 0)
        rest = _greatest(margin - axis.size * slope, ends)
        if rest is not None and slope < 0:
            stop = sizes.minimum(stop, rest // -slope + 1)
        elif rest is not None and slope > 0:
            start = sizes.maximum(start, sizes.ceil_divide(-rest, slope) // multiple * multiple)
    return Chunk(axis, start, stop)


def _greatest(size: Size, ends: dict[Axis, tuple[Size, Size]]) -> Size | None:
    if not axes_in(size) <= ends.keys():
        return None
    stand_ins = {axis: sizes.Symbol("", *ends[axis]) for axis in axes_in(size)}
    moved = sizes.substitute(size, {axis: symbol.size for axis, symbol in stand_ins.items()})
    return known_bound(moved, True, lambda symbol: symbol not in stand_ins.values())


def _as_size(node: Node, scalar: Callable[[Node], Size | None]) -> Size | None:
    if node.op in ("const", "index"):
        size: Size = node.detail
        return size
    is_wide = all(x.dtype in (int32, int64) for x in (node, *node.operands))
    parts = [_as_size(x, scalar) for x in node.operands] if is_wide and node.op in NODE_SIZES else [None]
    if None in parts or (node.op in ("mul", "floordiv", "mod") and not any(isinstance(part, int) for part in parts)):
        return scalar(node)
    return NODE_SIZES[node.op](*parts)
