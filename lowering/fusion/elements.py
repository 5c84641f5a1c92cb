"""Works out one element of an array as a scalar expression. Shaping ops only change the indices that are asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import OPS, axis_map
from tkdsl.ir.sizes import Size, as_symbol
from tkdsl.lowering.fusion.arrays import Arrays
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.fusion.indices import flatten, reshape_groups, unflatten
from tkdsl.lowering.fusion.nodes import Access, Axis, Graph, Loop, Node, axes_in

DEEPEST_NEST = 3
Lengths = tuple[Size, ...]


class MustStore(Exception):
    """These arrays have to be in memory first, each for the reason given."""

    def __init__(self, reasons: dict[Value, str]) -> None:
        self.reasons = reasons


class Elements:
    """`holds(lengths, loop)` says whether a reduction within `loop` holds its axes whole. Values in `inlined` are
    computed here even though they are stored.

    Reductions over equal lengths in one scope get the same axes, so their bodies share nodes and can share a sweep.
    """

    def __init__(self, arrays: Arrays, inlined: Collection[Value], holds: Callable[[Lengths, Loop], bool]) -> None:
        self.arrays = arrays
        self.inlined = inlined
        self.holds = holds
        self.graph = Graph()
        self.found: dict[tuple[Value, Lengths], Node] = {}
        self._loops: dict[tuple[Loop, Lengths], Loop] = {}
        self._whole: list[Axis] = []

    def loop(self, parent: Loop, lengths: Lengths) -> Loop:
        if (parent, lengths) not in self._loops:
            self._loops[parent, lengths] = Loop(parent, lengths)
        return self._loops[parent, lengths]

    def whole_axes(self, lengths: Lengths, taken: Collection[Axis]) -> list[Axis]:
        chosen: list[Axis] = []
        for length in lengths:
            free = [axis for axis in self._whole if axis.length == length and axis not in (*taken, *chosen)]
            if not free:
                self._whole.append(Axis(length, self.graph.root, whole=True))
            chosen.append(free[0] if free else self._whole[-1])
        return chosen

    def at(self, value: Value, indices: Sequence[Size]) -> Node:
        indices = tuple(i if dimension.varies else 0 for i, dimension in zip(indices, self.arrays.dimensions(value)))
        if (value, indices) not in self.found:
            node = self.found[value, indices] = self._element(value, indices)
            node.name = node.name or value.name
        return self.found[value, indices]

    def _element(self, value: Value, indices: Lengths) -> Node:
        arrays, graph = self.arrays, self.graph
        op = arrays.definitions.get(value)
        if not arrays.is_deferred(value):
            if constant := value.made_by("const"):
                return graph.const(constant["value"], value.dtype)
            if not value.rank:
                return graph.node("scalar", (), value, value.dtype)
            seen_through = op is not None and op.name in ("arrange", "iota")  # masks are found by their indices
            if not seen_through and all(map(_is_all_of, indices, value.shape)):
                return graph.access("held", value, indices)
        if value in arrays.stored and value not in self.inlined:
            return graph.access("read", arrays.stored[value].memory, arrays.stored[value].locate(indices))
        if op is None:
            raise MustStore({value: "a part of this tile is taken, or its elements are moved"})
        return self._computed(op, indices)

    def _computed(self, op: Op, indices: Lengths) -> Node:
        graph, value = self.graph, op.result
        if op.name == "slice":
            return self.at(op.operands[0], Window.of(op).locate(indices))
        if op.name == "arrange":
            return self.at(op.operands[0], [0 if axis is None else indices[axis] for axis in axis_map(op)[0]])
        if op.name == "reshape":
            source, moved = op.operands[0], []
            for before, after in reshape_groups(source.shape, value.shape):
                flat = flatten([indices[axis] for axis in after], [value.shape[axis] for axis in after])
                moved += unflatten(flat, [source.shape[axis] for axis in before])
            return self.at(source, moved)
        if op.name == "concatenate":
            return self._joined(op, indices)
        if op.name in ("reduce", "dot"):
            return self._folded(op, indices)
        operands = [self.at(operand, indices) for operand in op.operands] if OPS[op.name].elementwise else []
        graph.location = op.location
        if op.name == "load":
            return graph.access("read", op.operands[0], Window.of(op).locate(indices))
        if op.name == "iota":
            return graph.index(op["start"] + indices[0]).cast(value.dtype)
        return operands[0].cast(value.dtype) if op.name == "cast" else graph.apply(op.name, *operands)

    def _joined(self, op: Op, indices: Lengths) -> Node:
        """Every part is read at every position, and all but one are discarded: reads outside memory give 0."""
        axis, joined = op["axis"], None
        start: Size = 0
        for part in op.operands:
            node = self.at(part, (*indices[:axis], indices[axis] - start, *indices[axis + 1 :]))
            self.graph.location = op.location
            before = self.graph.index(indices[axis]).apply("lt", self.graph.index(start))
            joined, start = before.select(joined, node) if joined else node, start + part.shape[axis]
        assert joined is not None
        return joined

    def _folded(self, op: Op, indices: Lengths) -> Node:
        graph, maps = self.graph, axis_map(op)
        folded = [
            [dimension.digits for dimension, target in zip(self.arrays.dimensions(x), targets) if target is None]
            for x, targets in zip(op.operands, maps)
        ]
        digits = [max(choices, key=len) for choices in zip(*folded)]
        looped, whole = self._fold_axes(op, tuple(n for axis in digits for n in axis if n != 1), axes_in(*indices))
        axes = iter([*looped, *whole])
        inner = [flatten([0 if n == 1 else next(axes).size for n in axis], axis) for axis in digits]
        operands = []
        for operand, targets in zip(op.operands, maps):
            along = iter(inner)
            operands.append(self.at(operand, [next(along) if axis is None else indices[axis] for axis in targets]))
        graph.location = op.location
        kind, array = op.attributes.get("kind", "sum"), Access(op.result, indices)
        body = graph.product(operands[0], operands[1], op.result.dtype) if op.name == "dot" else operands[0]
        return graph.fold(kind, graph.fold(kind, body, whole, array), looped, array)

    def _fold_axes(self, op: Op, lengths: Lengths, outer: frozenset[Axis]) -> tuple[Sequence[Axis], Sequence[Axis]]:
        """Those that a loop runs over, and those held whole."""
        parent = self.graph.innermost(axis.loop for axis in outer)
        if not lengths or self.holds(lengths, parent):
            return (), self.whole_axes(lengths, outer)
        if parent.depth >= DEEPEST_NEST and op.result not in self.inlined and self.arrays.is_pending(op.result):
            raise MustStore({op.result: "it would be computed in too deep a nest of loops"})
        if len(lengths) > 1 and op.name == "reduce" and self.holds(lengths[-1:], self.graph.root):
            return self.loop(parent, lengths[:-1]).axes, self.whole_axes(lengths[-1:], outer)
        return self.loop(parent, lengths).axes, ()


def _is_all_of(index: Size, length: Size) -> bool:
    axis = as_symbol(index)
    return (isinstance(axis, Axis) and axis.whole and axis.length == length) or (length == 1 and index == 0)
