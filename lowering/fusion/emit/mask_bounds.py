"""Interval analysis of a mask: expressions for the least and the greatest value that a node has within a block.

A node with few distinct elements in a block, such as a vector or a table of blocks, is reduced exactly. Others get
their bounds from those of their operands. For a boolean, the least is whether all are true, and the greatest whether
any may be. A bound that is NaN decides nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir import sizes
from tkdsl.ir.dtypes import DType, Kind, bool_, int32, int64, uint64, widened
from tkdsl.ir.ops.elementwise import ELEMENTWISE, REDUCTIONS
from tkdsl.ir.sizes import Compound, Size, Symbol, substitute
from tkdsl.lowering.fusion.loop_nests.indices import as_index
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Graph, Node, axes_in, in_order, lookups_in, walk

FEW_SAMPLES = 1024  # in a block; reducing them costs little beside the block's own work
_PLAIN = {*ELEMENTWISE, "const", "scalar", "index", "read", "cast", "bitcast", "where"}
_AT_CORNERS = {"add": 1 << 62, "sub": 1 << 62, "neg": 1 << 62, "mul": 1 << 31}  # with the operands that int64 takes


class Span(NamedTuple):
    """The positions that a block covers along one axis, which may run past its end."""

    start: Size
    length: Size


class Bounds(NamedTuple):
    low: Node
    high: Node


def is_plain(node: Node) -> bool:
    """Whether another launch can compute `node` cheaply, with no reduction."""
    return all(x.op in _PLAIN for x in walk([node]))


def run_length(node: Node, axis: Axis) -> int:
    """Returns a length whose multiples are the only positions along `axis` at which `node` changes. 0 if it cannot."""

    def of_size(size: Size) -> Iterator[int]:
        for atom, _ in sizes.terms(size):
            if atom is axis:
                yield 1
            elif isinstance(atom, Compound):
                top, by = atom.arguments[0], atom.arguments[-1]
                if atom.operator == "div" and top == axis.size and isinstance(by, int):
                    yield by
                else:
                    yield from (run for part in atom.arguments for run in of_size(part))

    runs: list[int] = []
    for part in walk([node], lambda x: axis in x.axes and _as_position(x) is None):
        indices = part.detail.indices if part.op == "read" else [_as_position(part) or 0]
        runs += (run for index in indices for run in of_size(index))
    return math.gcd(*runs)


def _as_position(node: Node) -> Size | None:
    if node.op == "index" or (node.op == "floordiv" and node.dtype is int64):
        return None if lookups_in(size := as_index(node)) else size
    return None


def _all(tests: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: a.apply("and", b), tests)


def _hull(nodes: Sequence[Node]) -> Bounds:
    names = ("and", "or") if nodes[0].dtype is bool_ else ("minimum", "maximum")
    return Bounds(*(functools.reduce(functools.partial(nodes[0].graph.apply, name), nodes) for name in names))


class BlockBounds:
    """Builds the bounds in `graph`. The nodes in `dense` may be computed at every one of their elements."""

    def __init__(self, graph: Graph, spans: Mapping[Axis, Span], dense: Container[Node]) -> None:
        self.graph, self.spans, self.dense = graph, spans, dense
        self.of = functools.cache(self._bounds)
        self._whole_axis = functools.cache(lambda axis, length: Axis(length, graph.root, whole=True))

    def samples(self, node: Node) -> dict[Axis, Size]:
        """Returns how many distinct elements a block may have, along each axis that has several."""
        lengths = {axis: self.spans[axis].length for axis in in_order(node.axes)}
        counts = {a: n // math.gcd(n, run_length(node, a)) if isinstance(n, int) else n for a, n in lengths.items()}
        return {axis: count for axis, count in counts.items() if count != 1}

    def _bounds(self, node: Node) -> Bounds:
        samples = self.samples(node)
        if samples and node.op == "index" and (ends := self._at_ends(node.detail)):
            return ends
        can_hold = all(axis.whole or isinstance(count, int) for axis, count in samples.items())
        if can_hold and (len(samples) < 2 or sizes.at_most(math.prod(samples.values()), FEW_SAMPLES)):
            return self._reduced(node, samples)
        if found := self._by_rule(node):
            return found
        if can_hold and len(samples) == 2 and node in self.dense:
            return self._reduced(node, samples)
        return self._where_few(node) or self._anything(node.dtype)

    def _anything(self, dtype: DType) -> Bounds:
        ends = (math.nan, math.nan) if dtype.is_float else (False, True) if dtype is bool_ else dtype.limits
        return Bounds(*(self.graph.const(end, dtype) for end in ends))

    def _at_ends(self, index: Size) -> Bounds | None:
        slopes = {atom: k for atom, k in sizes.terms(index) if isinstance(atom, Axis)}
        if axes_in(index - sum(axis.size * k for axis, k in slopes.items())):
            return None

        def end(axis: Axis, is_last: bool) -> Size:
            start, length = self.spans[axis]
            return sizes.minimum(start + length, axis.length) - 1 if is_last else start

        ends = ({axis: end(axis, (k > 0) == is_high) for axis, k in slopes.items()} for is_high in (False, True))
        return Bounds(*(self.graph.index(substitute(index, dict(at.items()))) for at in ends))

    def _reduced(self, node: Node, samples: Mapping[Axis, Size]) -> Bounds:
        graph, own = self.graph, {axis: self._whole_axis(axis, count) for axis, count in samples.items()}
        at: dict[Symbol, Size] = {axis: self.spans[axis].start for axis in node.axes}
        for axis, sample in own.items():
            at[axis] += sample.size * (1 if axis.whole else self.spans[axis].length // sample.length)
        value = self._copy(node, at)
        if not own:
            return Bounds(value, value)
        wide = value.cast(int32 if value.dtype.itemsize < 4 and not value.dtype.is_float else widened(value.dtype))
        ends = []
        for kind in ("min", "max"):
            total = wide
            for axis, sample in reversed(own.items()):
                if not sizes.at_most(at[axis], axis.length - 1):
                    inside = graph.index(at[axis]).apply("lt", graph.index(axis.length))
                    total = inside.select(total, REDUCTIONS[kind].identity(wide.dtype))
                total = graph.reduction(kind, total, [sample])
            ends.append(total.cast(node.dtype))
        return Bounds(*ends)

    def _copy(self, root: Node, at: dict[Symbol, Size]) -> Node:
        """Returns `root` at other positions. What it reads outside an array is 0."""
        graph, new = self.graph, dict[Node, Node]()
        for node in walk([root]):
            graph.location, operands = node.location, tuple(new[operand] for operand in node.operands)
            if node.op == "index":
                new[node] = graph.index(substitute(node.detail, at))
            elif node.op == "read":
                looked_up = {x: as_index(new[x.node]) for x in lookups_in(*node.detail.indices)}
                new[node] = self._read(node, [substitute(index, at | looked_up) for index in node.detail.indices])
            else:
                new[node] = graph.node(node.op, operands, node.detail, node.dtype)
        return new[root]

    def _read(self, like: Node, indices: Sequence[Size]) -> Node:
        return self.graph.access("read", like.detail._replace(indices=tuple(indices), padded=True), like.dtype)

    def _by_rule(self, node: Node) -> Bounds | None:
        name, dtype = node.op, node.dtype
        if name == "index":
            parts = node.graph.as_arithmetic(node.detail)
            return None if parts is node else self.of(parts)
        if (name not in ELEMENTWISE and name not in ("where", "cast")) or any(x.dtype.is_float8 for x in node.operands):
            return None
        operands = [self.of(operand) for operand in node.operands]
        a, b = operands[0], operands[-1]
        if name in ("lt", "le", "eq", "ne") or (name == "xor" and dtype is bool_):
            return self._compared(name, a, b)
        if dtype is bool_ and name == "not":
            return _negated(a)
        if name in ("minimum", "maximum") or (dtype is bool_ and name in ("and", "or")):
            return Bounds(a.low.apply(name, b.low), a.high.apply(name, b.high))
        if name == "where":
            either, choices = _hull([*operands[1], *b]), zip(operands[1], b)
            return Bounds(*(a.low.select(x, a.high.select(both, y)) for both, (x, y) in zip(either, choices)))
        if name == "cast":
            return self._cast(a, dtype)
        if name == "abs" and (dtype.is_float or dtype.signed):
            negated = self._at_corners("neg", [a], dtype)
            least = a.low.apply("maximum", negated.low).apply("maximum", 0)
            found = Bounds(least, a.high.apply("maximum", negated.high))
            return found if dtype.is_float else self._only_if(a.low.apply("ne", dtype.limits[0]), found)
        scales = name == ("div" if dtype.is_float else "floordiv") and _is_positive(node.operands[1])
        if scales or name in ("floor", "ceil", "round"):
            return Bounds(*(end.apply(name, *(x.low for x in operands[1:])) for end in a))
        if name == "sqrt":
            return self._only_if(a.low.apply("lt", 0).apply("not"), Bounds(a.low.apply(name), a.high.apply(name)))
        if name == "mul" and node.operands[0] is node.operands[1] and dtype.is_float:
            size = self.of(node.operands[0].apply("abs"))
            return Bounds(size.low * size.low, size.high * size.high)
        return self._at_corners(name, operands, dtype) if name in _AT_CORNERS and dtype is not uint64 else None

    def _compared(self, name: str, a: Bounds, b: Bounds) -> Bounds:
        """Each comparison of bounds proves something when it is true, so NaN proves nothing."""
        if a.low.dtype is bool_:
            a, b = (Bounds(x.low.cast(int32), x.high.cast(int32)) for x in (a, b))
        if name in ("lt", "le"):
            never = b.high.apply("le" if name == "lt" else "lt", a.low)
            return Bounds(a.high.apply(name, b.low), never.apply("not"))
        always = a.high.apply("le", b.low).apply("and", b.high.apply("le", a.low))
        equal = Bounds(always, a.high.apply("lt", b.low).apply("or", b.high.apply("lt", a.low)).apply("not"))
        return equal if name == "eq" else _negated(equal)

    def _cast(self, bounds: Bounds, dtype: DType) -> Bounds | None:
        source = bounds.low.dtype
        if dtype is bool_:
            zero = self.graph.const(0, source)
            return self._compared("ne", bounds, Bounds(zero, zero))
        cast = Bounds(*(end.cast(dtype) for end in bounds))
        if source is bool_ or (dtype.is_float and not dtype.is_float8):
            return cast
        if source.kind is Kind.INTEGER and dtype.kind is Kind.INTEGER:
            low, high = max(source.limits[0], dtype.limits[0]), min(source.limits[1], dtype.limits[1])
            return self._only_if(self._between([bounds], low, high), cast)
        return None

    def _at_corners(self, name: str, operands: Sequence[Bounds], dtype: DType) -> Bounds:
        """Integers that may wrap round could be anything, and so could floats where an infinity may make a NaN."""
        wide = operands if dtype.is_float else [Bounds(*(end.cast(int64) for end in x)) for x in operands]
        found = _hull([self.graph.apply(name, *corner) for corner in itertools.product(*wide)])
        if dtype.is_float:
            return self._only_if(_all(end.apply("abs").apply("lt", math.inf) for end in found), found)
        fits = self._between(wide, 1 - _AT_CORNERS[name], _AT_CORNERS[name] - 1)
        return self._only_if(fits, self._cast(found, dtype) or self._anything(dtype))

    def _between(self, operands: Iterable[Bounds], low: float, high: float) -> Node:
        return _all(x.low.apply("lt", low).apply("not").apply("and", x.high.apply("le", high)) for x in operands)

    def _only_if(self, test: Node, bounds: Bounds) -> Bounds:
        return Bounds(*map(test.select, bounds, self._anything(bounds.low.dtype)))

    def _where_few(self, node: Node) -> Bounds | None:
        """Any function of integers is known in a block where each is constant, and a read where each index has two."""
        if node.op == "read":
            indices = [self.of(node.graph.index(index)) for index in node.detail.indices]
            corners = itertools.product(*(dict.fromkeys(map(as_index, ends)) for ends in indices))
            are_few = _all(x.high.apply("le", x.low + 1) for x in indices)
            return self._only_if(are_few, _hull([self._read(node, corner) for corner in corners]))
        if node.op not in ELEMENTWISE or any(operand.dtype.is_float for operand in node.operands):
            return None
        operands = [self.of(operand) for operand in node.operands]
        value = self.graph.apply(node.op, *(x.low for x in operands))
        return self._only_if(_all(x.low.apply("eq", x.high) for x in operands), Bounds(value, value))


def _negated(bounds: Bounds) -> Bounds:
    return Bounds(bounds.high.apply("not"), bounds.low.apply("not"))


def _is_positive(node: Node) -> bool:
    return node.number is not None and 0 < node.number < math.inf
