"""Exchanges within a nest: how each is indexed, and when it has to go through memory after all."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tkdsl.ir.core import Shape, Value
from tkdsl.ir.ops.exchange import BlockShape
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Node
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten, unflatten
from tkdsl.lowering.fusion.partition.arrays import MOVES, Arrays, is_elementwise

SHORTEST_ROW = 16  # A block with shorter rows is held as one flat axis.
TOO_FAR_APART = "it is read at several index patterns, and no tile holds all the elements that they bring together"
BESIDE_A_MATMUL = "a matmul's tiles cannot hold the elements that the stages beside it exchange"
REPEATED = "every tile along an axis that it does not have would compute all its stages again"


class Place(NamedTuple):
    """An element of an exchanged array: at `positions` in a table of `lengths`, which holds the block at `origin`."""

    origin: tuple[Size, ...]
    lengths: Shape
    positions: tuple[Size, ...]

    @staticmethod
    def of(indices: Sequence[Size], shape: Shape, block: BlockShape) -> Place:
        origin, lengths, positions = list(indices), [], []
        for axis, (count, stride) in enumerate(block):
            if count != 1:
                position = indices[axis] // stride
                positions.append(position if count * stride == shape[axis] else position % count)
                lengths.append(count)
                origin[axis] -= positions[-1] * stride
        if _is_flat(lengths):
            return Place(tuple(origin), (math.prod(lengths),), (flatten(positions, lengths),))
        return Place(tuple(origin), tuple(lengths), tuple(positions))

    def table_indices(self, axes: Sequence[Axis], block: BlockShape) -> list[Size]:
        """Returns the indices of the element that the table holds at `axes`."""
        counts = [count for count, _ in block if count != 1]
        positions = iter(unflatten(axes[0].size, counts) if len(axes) == 1 else (axis.size for axis in axes))
        return [at if count == 1 else at + next(positions) * stride for at, (count, stride) in zip(self.origin, block)]


def _is_flat(lengths: Sequence[Size]) -> bool:
    """Whether one axis serves better than several: it keeps its layout as the shapes change, but needs divisions."""
    counts = [length for length in lengths if isinstance(length, int)]
    if len(counts) < max(len(lengths), 2):
        return False
    return counts[-1] < SHORTEST_ROW or all(count.bit_count() == 1 for count in counts)


def moved_axes(exchange: Node) -> set[Axis]:
    """Returns the axes that are not held whole, although they run through the table of `exchange`."""
    table, *positions = exchange.operands
    return {axis for position in positions for axis in position.axes - table.axes if not axis.whole}


def unfusible(fused: Sequence[Value], inlined: Collection[Value], arrays: Arrays) -> dict[Value, str]:
    """Returns the arrays to store, as far as the ops of a nest tell: exchanges with no block, and beside matmuls."""
    exchanged = [value for value in fused if arrays.definitions[value].name == "exchange" and value not in inlined]
    if too_large := [value for value in exchanged if arrays.definitions[value]["block"] is None]:
        return dict.fromkeys(too_large, TOO_FAR_APART)
    exchanged += (value for value in fused if arrays.definitions[value].name == "sort")
    matmuls = {value for value in fused if arrays.definitions[value].name == "dot"}
    if not (exchanged and matmuls):
        return {}
    before = [value for value in arrays.upstream(exchanged) if value in matmuls]
    return {before[-1] if before else _end_of_chain(exchanged, fused, inlined, arrays): BESIDE_A_MATMUL}


def repeated(
    nodes: Iterable[Node], grid: Iterable[Axis], fused: Sequence[Value], inlined: Collection[Value], arrays: Arrays
) -> dict[Value, str]:
    """Returns the array to store if several tiles would compute the same table."""
    exchanged = []
    for node in (node for node in nodes if node.op == "exchange"):
        table = node.operands[0]
        if any(axis.length != 1 for axis in {*grid, *table.domain.enclosing_axes()} - table.axes):
            exchanged.append(node.detail.array)
    return {_end_of_chain(exchanged, fused, inlined, arrays): REPEATED} if exchanged else {}


def _end_of_chain(
    exchanged: Sequence[Value], fused: Sequence[Value], inlined: Collection[Value], arrays: Arrays
) -> Value:
    """Returns the last array that comes from `exchanged` by moves and elementwise ops, and that other work reads."""
    chain, ends = set(exchanged), list(exchanged)
    for value in fused:
        op = arrays.definitions[value]
        if sources := [operand for operand in op.operands if operand in chain]:
            if is_elementwise(op) or op.name in MOVES or (op.name == "arrange" and _keeps_order(value, sources[0])):
                chain.add(value)
            else:
                ends += sources
    return max((value for value in ends if value not in inlined), key=arrays.position.__getitem__, default=ends[0])


def _keeps_order(view: Value, source: Value) -> bool:
    assert view.producer
    moved = [axis for axis, size in zip(view.producer["axes"], view.shape) if size != 1]
    return moved == [axis for axis, size in enumerate(source.shape) if size != 1]
