"""Inlines array ops into a scalar expression for one element. Views, such as slices, only change the indices."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from tkdsl.ir.core import Op, Shape, Value
from tkdsl.ir.dtypes import bool_, int8, widened
from tkdsl.ir.ops import OPS, axis_map, replaced
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size, at_most
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.fusion.loop_nests.exchanges import TOO_FAR_APART, Place
from tkdsl.lowering.fusion.loop_nests.flat_indices import index_of
from tkdsl.lowering.fusion.loop_nests.indices import TINY, gathered_axis, is_all_of, is_window
from tkdsl.lowering.fusion.loop_nests.nodes import (
    Access,
    Axis,
    Domain,
    Exchange,
    Graph,
    Node,
    Scan,
    Sort,
    axes_in,
    in_order,
    lookups_in,
)
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten, unflatten
from tkdsl.lowering.fusion.loop_nests.tile_axes import is_matmul
from tkdsl.lowering.fusion.partition.arrays import EXCHANGES, INDEX_MAPS, REDUCING_OPS, Arrays, counted_axis
from tkdsl.lowering.passes.numerics.ordered_sums import rounds_by_order

MAX_DEPTH = 3
LONGEST_TABLE = 256
MOST_COPIES = 128
Indices = tuple[Size, ...]


class MustStore(Exception):
    """These arrays must be materialized before the launch, each for the reason given."""

    def __init__(self, reasons: dict[Value, str]) -> None:
        self.reasons = reasons


class InOrder(MustStore):
    """A scan must be materialized, unless the innermost loop is made to run along `axis` (backwards if `flipped`)."""

    def __init__(self, value: Value, axis: Axis | None = None, flipped: bool = False) -> None:
        super().__init__({value: "it is a scan, and is not used in the order that it is computed"})
        self.axis = axis
        self.flipped = flipped


class _TooDeep(Exception):
    """Abandons the reduction that is being built."""


class Elements:
    """Builds the expressions of one launch. Values in `inlined` are computed here even though they are stored.

    `holds(lengths, domain)` says whether a reduction inside `domain` holds its axes whole. Reductions over equal
    lengths in one scope get the same axes, so that their bodies share nodes and can share a loop.
    """

    def __init__(self, arrays: Arrays, inlined: Collection[Value], holds: Callable[[Shape, Domain], bool]) -> None:
        self.arrays = arrays
        self.inlined = inlined
        self.holds = holds
        self.graph = Graph()
        self.has_matmuls = True  # Without them, a matrix-vector product is an ordinary sum.
        self.runs: Mapping[Shape, Sequence[range]] = {}  # the axes to collapse, in reductions over these lengths
        self.too_deep: dict[Value, str] = {}  # the reductions that must be stored, for which the graph is of no use
        self.found: dict[tuple[Value, Indices], Node] = {}
        self._copies = defaultdict[Value, int](int)
        self._domains: dict[tuple[Domain, Shape], Domain] = {}
        self._ordered_domains: dict[tuple[Domain, Op, int | None], Domain] = {}
        self._whole: list[Axis] = []
        self._tables: dict[Value, Indices] = {}  # the origin of the block that each exchange holds

    def domain(self, parent: Domain, lengths: Shape) -> Domain:
        if (parent, lengths) not in self._domains:
            self._domains[parent, lengths] = Domain(parent, lengths)
        return self._domains[parent, lengths]

    def whole_axes(self, lengths: Shape, taken: Collection[Axis]) -> list[Axis]:
        chosen: list[Axis] = []
        for length in lengths:
            free = [axis for axis in self._whole if axis.length == length and axis not in (*taken, *chosen)]
            if not free:
                self._whole.append(Axis(length, self.graph.root, whole=True))
            chosen.append(free[0] if free else self._whole[-1])
        return chosen

    def at(self, value: Value, indices: Sequence[Size]) -> Node:
        indices = tuple([i if dimension.varies else 0 for i, dimension in zip(indices, self.arrays.dimensions(value))])
        if (node := self.found.get((value, indices))) is None:
            self._count_copy(value)
            node = self.found[value, indices] = self._element(value, indices)
            node.name = node.name or value.name
        return node

    def _count_copy(self, value: Value) -> None:
        """Bounds the inlining of any chain of stages that `insert_exchanges` has not foreseen."""
        self._copies[value] += 1
        arrays = self.arrays
        if self._copies[value] <= MOST_COPIES or not arrays.is_pending(value) or value in arrays.positional:
            return
        if arrays.definitions[value].name not in (*INDEX_MAPS, "load", "gather", "take"):
            raise MustStore({value: "it is read at too many index patterns to compute it again for each"})

    def _element(self, value: Value, indices: Indices) -> Node:
        arrays, graph = self.arrays, self.graph
        op = arrays.definitions.get(value)
        if not arrays.is_deferred(value):
            if constant := value.made_by("const"):
                return graph.const(constant["value"], value.dtype)
            if not value.rank:
                return graph.node("scalar", (), value, value.dtype)
            if not (op and self._is_better_recomputed(op, indices)):
                return graph.access("held", Access(value, indices))
        if value in arrays.stored and value not in self.inlined:
            return graph.access("read", Access(arrays.stored[value].memory, arrays.stored[value].locate(indices)))
        assert op is not None
        if value not in self.too_deep:
            try:
                return self._computed(op, indices)
            except _TooDeep:
                pass
        return graph.access("held", Access(value, indices))  # It stands in, so that one attempt finds all of these.

    def _is_better_recomputed(self, op: Op, indices: Indices) -> bool:
        """Whether to recompute an element, because gathering it from its tile is slow and hides the indices."""
        value = op.result
        if op.name == "arrange" and not (value in self.arrays.volatile and self.arrays.is_deferred(op.operands[0])):
            return True
        if value in self.arrays.positional and not value.dtype.is_float:
            return True
        if value in self.arrays.volatile or is_all_of(indices, value.shape) or op.name in ("scan", *EXCHANGES):
            return False
        if self.arrays.is_hoisted_matmul(value):  # Each iteration would wait for a small matmul of its own.
            return False
        if op.name not in REDUCING_OPS:
            return True
        # A recomputed sum must round as before, and only a matmul that keeps its rows and columns is sure to.
        adds_alike = op.name == "dot" and all(map(axes_in, indices[-2:]))
        return is_window(indices, axes_in(*indices)) and (adds_alike or not rounds_by_order(op))

    def _computed(self, op: Op, indices: Indices) -> Node:
        graph, value = self.graph, op.result
        if op.name == "slice":
            return self.at(op.operands[0], Window.of(op).locate(indices))
        if op.name == "arrange":
            return self.at(op.operands[0], [0 if axis is None else indices[axis] for axis in axis_map(op)[0]])
        if op.name == "reshape":
            source, moved = op.operands[0], []
            for before, after in self.arrays.groups(op):
                flat = flatten([indices[axis] for axis in after], [value.shape[axis] for axis in after])
                moved += unflatten(flat, [self._matching_length(source.shape[i], flat, len(before)) for i in before])
            return self.at(source, moved)
        if op.name == "concatenate":
            return self._concatenated(op, indices)
        if op.name == "exchange":
            return self.at(op.operands[0], indices) if value in self.inlined else self._exchanged(op, indices)
        if op.name in ("reduce", "dot"):
            axis = gathered_axis(value, indices) if "gather_by_reduction" in op.attributes else None
            return self._reduced(op, indices) if axis is None else self._select_along(op, indices, axis, self._reduced)
        if op.name == "sort":
            return self._sorted(op, indices)
        if op.name == "scan":
            return self._scanned(op, indices)
        if op.name in ("gather", "take"):
            return self._gathered(op, indices)
        operands = [self.at(operand, indices) for operand in op.operands] if OPS[op.name].elementwise else []
        graph.location = op.location
        if op.name == "load":
            padded, bits = op.attributes.get("padded", False), op.attributes.get("bits")
            place = Access(
                op.operands[0], Window.of(op).locate(indices), padded, bits, op.attributes.get("packed_axis", 0)
            )
            return graph.access("read", place, value.dtype)
        if op.name == "iota":
            return graph.index(op["start"] + indices[0]).cast(value.dtype)
        if op.name == "bitcast":
            return graph.node("bitcast", (*operands,), None, value.dtype)
        return operands[0].cast(value.dtype) if op.name == "cast" else graph.apply(op.name, *operands)

    def _matching_length(self, length: Size, flat: Size, parts: int) -> Size:
        """Returns `length` as an axis in `flat` spells it, because only that spelling divides `flat` symbolically."""
        iterated = [axis.length for axis in in_order(axes_in(flat))]
        if length in iterated or min(parts, len(iterated)) < 2:
            return length
        return next((other for other in reversed(iterated) if self.arrays.sizing.equal(other, length)), length)

    def looked_up(self, arrays: Sequence[Value], indices: Sequence[Size]) -> Indices:
        """Returns the element at `indices` of each index array, as an index expression."""
        return tuple(index_of(self.at(array, indices)) for array in arrays)

    def _gathered(self, op: Op, indices: Indices) -> Node:
        graph, source, positions = self.graph, op.operands[0], self.looked_up(indices_of(op), indices)
        if op.name == "gather":
            graph.location = op.location
            return graph.access("read", Access(source, positions, op["padded"]))
        if self._is_table(source) and lookups_in(*positions) and axes_in(*positions):
            (axis,) = self.whole_axes(source.shape, ())
            if axis in (table := self.at(source, [axis.size])).axes:  # or else its entries are all one value
                return graph.entry(table, axis, graph.index(positions[0]))
        node = self.at(source, positions)
        graph.location = op.location
        for array, position, limit in zip(indices_of(op), positions, op["limits"]):
            if counted_axis(array, limit, self.arrays.sizing) is not None or _is_zero_outside(node, position, limit):
                continue
            for low, high in ((0, position), (position, limit - 1)):
                if not at_most(low, high):
                    node = graph.index(low).apply("le", graph.index(high)).select(node, 0)
        return node

    def _exchanged(self, op: Op, indices: Indices) -> Node:
        """Reads an element from a table, which holds the whole block that the element lies in."""
        graph, value = self.graph, op.result
        place = Place.of(indices, value.shape, op["block"])
        outer = axes_in(*place.origin)
        is_another = self._tables.setdefault(value, place.origin) != place.origin
        if is_another or not outer.isdisjoint(axes_in(*place.positions)):
            raise MustStore({value: TOO_FAR_APART})
        axes = self.whole_axes(place.lengths, outer)
        table = self.at(op.operands[0], place.table_indices(axes, op["block"]))
        if place.positions == tuple(axis.size for axis in axes):
            return table
        graph.location = op.location
        positions = [graph.as_arithmetic(at) if len(axes_in(at)) > 1 else graph.index(at) for at in place.positions]
        return graph.exchange(table, Exchange(tuple(axes), value), positions)

    def _sorted(self, op: Op, indices: Indices) -> Node:
        """Like an exchange whose table is the sorted row."""
        graph, value, along = self.graph, op.result, op["axis"]
        row = replaced(indices, along, 0)
        if self._tables.setdefault(value, row) != row:
            raise MustStore({value: TOO_FAR_APART})
        (axis,) = self.whole_axes((op["length"],), axes_in(*row))
        words = self.at(op.operands[0], replaced(indices, along, axis.size))
        graph.location = op.location
        table = graph.node("sort", (words,), Sort(axis, op), value.dtype, words.axes | {axis})
        if (index := indices[along]) == axis.size:
            return table
        position = graph.as_arithmetic(index) if len(axes_in(index)) > 1 else graph.index(index)
        return graph.exchange(table, Exchange((axis,), value), [position])

    def _is_table(self, value: Value) -> bool:
        """Whether `value` is a small constant lookup table, which is better computed once than for each gather."""
        length = value.shape[0] if value.rank == 1 else None
        return value in self.arrays.positional and isinstance(length, int) and 1 < length <= LONGEST_TABLE

    def _scanned(self, op: Op, indices: Indices) -> Node:
        graph, value, along = self.graph, op.result, op["axis"]
        index, others = indices[along], replaced(indices, along, 0)
        if index == 0:
            return self.at(op.operands[op["which"]], indices)
        if not axes_in(index):
            return self._select_along(op, indices, along, self._scanned)
        axis = in_order(axes_in(index))[0]
        if axis in axes_in(*others) or index not in (axis.size, axis.length - 1 - axis.size):
            raise InOrder(value)
        if index != axis.size or not (axis.whole or axis in axis.domain.axes[-1:]):
            raise InOrder(value, axis, index != axis.size)
        operands = tuple(self.at(operand, indices) for operand in op.operands)
        graph.location = op.location
        axes = frozenset({axis}).union(*(operand.axes for operand in operands))
        scan = graph.node("scan", operands, Scan(op["combine"], axis), value.dtype, axes)
        if not axis.whole and scan.domain is not axis.domain:
            raise InOrder(value)
        return graph.node("scanned", (scan,), (op["which"], Access(value, indices)), value.dtype)

    def _select_along(self, op: Op, indices: Indices, along: int, element: Callable[[Op, Indices], Node]) -> Node:
        """Gathers one position, such as a label or a scan's last element, by a masked maximum over its whole axis."""
        graph, value = self.graph, op.result
        (axis,) = itertools.chain(*self._reduction_axes(op, (value.shape[along],), indices))
        node = element(op, replaced(indices, along, axis.size))
        node = node.cast(int8 if node.dtype is bool_ else widened(node.dtype))
        selected = graph.index(axis.size).apply("eq", graph.index(indices[along])).select(node, node.dtype.limits[0])
        return graph.reduction("max", selected, [axis], Access(value, indices)).cast(value.dtype)

    def _concatenated(self, op: Op, indices: Indices) -> Node:
        """Reads every part that the index may fall in, and selects one. An out-of-bounds read gives 0."""
        axis, joined = op["axis"], None
        starts = list(itertools.accumulate((part.shape[axis] for part in op.operands), initial=0))
        parts = list(zip(op.operands, starts, starts[1:]))
        possible = [x for x in parts if not (at_most(indices[axis] + 1, x[1]) or at_most(x[2], indices[axis]))]
        lengths = {part.shape[axis] for part in op.operands}
        # Equal parts on chip are read at the same position, so that they share their loads and their common terms.
        wraps = "block" in op.attributes and len(possible) > 1 and len(lengths) == 1 and isinstance(starts[1], int)
        for part, start, _ in possible or parts:
            node = self.at(part, replaced(indices, axis, indices[axis] % starts[1] if wraps else indices[axis] - start))
            self.graph.location = op.location
            before = self.graph.index(indices[axis]).apply("lt", self.graph.index(start))
            joined = before.select(joined, node) if joined else node
        assert joined is not None
        return joined

    def _reduced(self, op: Op, indices: Indices) -> Node:
        graph, maps = self.graph, axis_map(op)
        reduced = [
            [dimension.sub_axes for dimension, target in zip(self.arrays.dimensions(x), targets) if target is None]
            for x, targets in zip(op.operands, maps)
        ]
        sub_axes = [max(choices, key=len) for choices in zip(*reduced)]
        lengths, kind = tuple(n for axis in sub_axes for n in axis if n != 1), op.attributes.get("kind", "sum")
        ordered = "ordered" in op.attributes

        def body(positions: Sequence[Size]) -> Node:
            remaining = iter(positions)
            inner = [flatten([0 if n == 1 else next(remaining) for n in axis], axis) for axis in sub_axes]
            operands = []
            for operand, targets in zip(op.operands, maps):
                along = iter(inner)
                operands.append(self.at(operand, [next(along) if axis is None else indices[axis] for axis in targets]))
            graph.location = op.location
            if op.name == "reduce":
                return operands[0]
            if not self.has_matmuls:
                return operands[0].cast(op.result.dtype) * operands[1].cast(op.result.dtype)
            return graph.product(operands[0], operands[1], op.result.dtype, op.attributes.get("precision"), ordered)

        if op.name == "reduce" and (counts := self._unrolled(op, lengths)):
            combine = functools.partial(graph.apply, REDUCTIONS[kind].combine)
            return functools.reduce(combine, map(body, itertools.product(*map(range, counts))))
        runs = () if ordered else self.runs.get(lengths, ())
        groups = _in_groups(len(lengths), runs)
        parts = [lengths[group.start : group.stop] for group in groups]
        looped, whole = self._reduction_axes(op, tuple(map(math.prod, parts)), indices)
        for axis, group in zip((*looped, *whole), groups):
            axis.is_gathered |= group in runs
        node = body([digit for axis, part in zip((*looped, *whole), parts) for digit in unflatten(axis.size, part)])
        array = Access(op.result, indices)
        if ordered and lengths and (looped or not is_matmul(node)):
            looped, whole = self._ordered_domain(op, lengths, indices, is_matmul(node)).axes, ()
            node = body([axis.size for axis in looped])
        if kind == "sum" and len(lengths) == 1 and (chosen := _only_term(node, *looped, *whole)):
            return chosen
        return graph.reduction(kind, graph.reduction(kind, node, whole, array), looped, array)

    def _ordered_domain(self, op: Op, lengths: Shape, indices: Indices, of_matmul: bool) -> Domain:
        """Returns a domain with a fixed summation order: one term at a time, or K tiles of fixed size for a matmul."""
        chip, parent = self.arrays.sizing.chip, self._innermost(indices)
        step = 1 if not of_matmul else chip.longest_matmul_axis if chip.blocks_matmul_sums else None
        if (parent, op, step) not in self._ordered_domains:
            self._ordered_domains[parent, op, step] = Domain(parent, lengths, ordered=True, step=step)
        return self._ordered_domains[parent, op, step]

    def _innermost(self, indices: Indices) -> Domain:
        domains = [*(axis.domain for axis in axes_in(*indices)), *(x.node.domain for x in lookups_in(*indices))]
        return self.graph.innermost(domains)

    def _unrolled(self, op: Op, lengths: Shape) -> list[int]:
        """Returns the lengths of a reduction that is small enough to unroll fully, as in pooling, or else []."""
        source, counts = op.operands[0], [length for length in lengths if isinstance(length, int)]
        is_packed = op["axes"] == (source.rank - 1,) and self.arrays.dimensions(source)[-1].is_packed
        if is_packed and not self.arrays.has_op(source, "dot", "scan"):
            return counts  # Then the tile runs along the axis that they were split off.
        is_tiny = len(counts) == len(lengths) and 0 < math.prod(counts) <= TINY
        return counts if is_tiny and self.arrays.is_pending(source) and not self.arrays.has_reduction(source) else []

    def _reduction_axes(self, op: Op, lengths: Shape, indices: Indices) -> tuple[Sequence[Axis], Sequence[Axis]]:
        """Returns the reduced axes that are looped over, and those that are held whole."""
        outer, parent = axes_in(*indices), self._innermost(indices)
        if not lengths or self.holds(lengths, parent):
            return (), self.whole_axes(lengths, outer)
        if parent.depth >= MAX_DEPTH and op.result not in self.inlined and self.arrays.is_pending(op.result):
            self.too_deep[op.result] = "it would be computed in too deep a nest of loops"
            raise _TooDeep
        if len(lengths) > 1 and op.name == "reduce" and self.holds(lengths[-1:], self.graph.root):
            return self.domain(parent, lengths[:-1]).axes, self.whole_axes(lengths[-1:], outer)
        return self.domain(parent, lengths).axes, ()


def _in_groups(count: int, runs: Sequence[range]) -> list[range]:
    """Divides `range(count)` into `runs`, which do not overlap, and single numbers."""
    return list(dict.fromkeys(next((run for run in runs if i in run), range(i, i + 1)) for i in range(count)))


def _only_term(body: Node, axis: Axis) -> Node | None:
    """Simplifies `sum(where(axis == index, term, 0))` to a bounds-checked `term`, if that is constant along `axis`."""
    if body.op != "where" or body.operands[2].number != 0:
        return None
    (test, term, _), position = body.operands, body.graph.index(axis.size)
    if axis not in test.axes:
        inner = _only_term(term, axis)
        return inner and test.select(inner, 0)
    others = [operand for operand in test.operands if operand is not position]
    if test.op != "eq" or len(others) != 1 or axis in others[0].axes | term.axes:
        return None
    inside = others[0].apply("lt", 0).apply("not").apply("and", others[0].apply("lt", body.graph.index(axis.length)))
    return inside.select(term, 0)


def _is_zero_outside(node: Node, index: Size, limit: Size) -> bool:
    """Whether `node` is a read that already gives 0 where `index` is outside `0..limit`."""
    node = node.operands[0] if node.op == "cast" else node
    if node.op == "exchange":
        return (node.graph.index(index), limit) in zip(node.operands[1:], (axis.length for axis in node.detail.axes))
    if node.op not in ("read", "held") or node.detail.bits:
        return False
    return (index, limit) in zip(node.detail.indices, node.detail.source.shape)
