"""Describes a planned launch and its recurrences for the report that `explain` prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.emit.data_masks import DataMask, find_data_mask
from tkdsl.lowering.fusion.emit.masked_tile_skipping import skipping_masks
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.nodes import Node, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import ReductionLoop
from tkdsl.lowering.fusion.notes import FusedNote, SweepNote, place_of, quote
from tkdsl.lowering.fusion.partition.arrays import INDEX_MAPS, Arrays

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "product": "@", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"and": "&", "or": "|"}


def describe_launch(nest: Nest, launches: int, arrays: Arrays) -> FusedNote:
    ops = [arrays.definitions[value] for value in nest.fused]
    places = {(at.file, at.line): at for op in ops if op.location for at in op.location.chain()}
    kept = {output.value for output in nest.outputs}
    traffic: dict[Size, int] = {}  # for each volume, the bytes per element that its intermediates would move
    for value in (op.result for op in ops if op.name not in (*INDEX_MAPS, "load", "placed") and op.result not in kept):
        volume = arrays.volume(value)
        traffic[volume] = traffic.get(volume, 0) + 2 * value.dtype.itemsize
    return FusedNote(
        [quote(out.value.name, arrays.definitions.get(out.value, out.op).location) for out in nest.outputs],
        {place_of(places[key]): places[key].text.strip() for key in sorted(places)},
        launches,
        _passes(nest),
        sorted({str(axis.length) for axis in nest.tiled if axis.whole}),
        [
            _describe_loop(loop, find_data_mask(loop, nest, arrays.sizing) if launches else None)
            for loop in nest.scope.walk()
        ],
        sum(arrays.sizing.figure(volume) * nbytes for volume, nbytes in traffic.items()),
    )


def _passes(nest: Nest) -> int:
    reducing = [loop for loop in nest.scope.walk() if loop.results]
    last = [s for s in reducing if all(inner.domain.lengths != s.domain.lengths for inner in s.body.walk())]
    counts = Counter(loop.domain.lengths for loop in last)
    return max(counts.values(), default=int(any(node.op == "reduce" for node in nest.nodes)))


def _describe_loop(loop: ReductionLoop, mask: DataMask | None) -> SweepNote:
    names = loop.recurrence.names()
    known = {node: names[state] for state, node in loop.step.old.items()}
    stateful: set[Node] = set()
    for node in walk(loop.step.new.values(), lambda node: node.op != "reduce"):
        if node.op in ("carried", "partial") or (node.op != "reduce" and not stateful.isdisjoint(node.operands)):
            stateful.add(node)
    steps = []
    for state, node in loop.step.new.items():
        steps.append(f"{names[state]}' = {_format(node, known, stateful, False)}")
        known[node] = f"{names[state]}'"
    blocked, listed = loop.blocked, mask.irregular if mask else []
    return SweepNote(
        " x ".join(map(str, loop.domain.lengths)),
        loop.domain.depth,
        steps,
        bool(loop.body.stores),
        bool(loop.scans),
        [quote(test.name, test.location) for test, _ in skipping_masks(loop) if test not in listed],
        [quote(test.name, test.location) for test in listed],
        f"{blocked.reason}: {quote('', at := blocked.node.location)} ({place_of(at)})" if blocked else None,
    )


def _format(node: Node, known: Mapping[Node, str], stateful: set[Node], bracket: bool = True) -> str:
    """Formats a recurrence's update with the user's names, and without the guards against infinities."""
    if node in known:
        return known[node]
    if node.op == "const":
        return f"{node.number:g}"
    if node not in stateful and node.op != "product":
        source = node.unwidened()
        if source.op == "read":
            return str(source.detail.source.name)
        return quote(node.name or source.name, node.location, ticks=False)
    if node.op == "cast" and node.unwidened() is not node:
        return _format(node.operands[0], known, stateful, bracket)
    if node.op == "where" and (guarded := _without_guard(node)):
        return _format(guarded, known, stateful, bracket)
    parts = [_format(operand, known, stateful, node.op in _INFIX) for operand in node.operands]
    if node.op in _INFIX:
        text = f" {_INFIX[node.op]} ".join(parts)
        return f"({text})" if bracket and node.op not in ("mul", "product") else text
    if node.is_dot:
        return parts[0]
    name = node.detail.kind if node.op == "partial" else node.dtype.name if node.op == "cast" else node.op
    return f"{name}({', '.join(parts)})"


def _without_guard(node: Node) -> Node | None:
    test, chosen, otherwise = node.operands
    if test.op not in ("eq", "lt") or test.operands[1].number not in (0, float("inf"), float("-inf")):
        return None
    return otherwise if test.op == "eq" else chosen
