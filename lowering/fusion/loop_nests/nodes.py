"""Hash-consed scalar expressions over named axes. Each node stands for one element of an array."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tkdsl.errors import Location
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import DType, bool_, convert, int64, widened
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.ops.scans import Combiner
from tkdsl.ir.sizes import Compound, Size, Symbol, of_atom, symbols, terms
from tkdsl.lowering.rewriting import SIZE_OPERATORS

_domain_of, _depth_of = attrgetter("domain"), attrgetter("depth")


class Domain:
    """An iteration domain: the axes of one level of the nest. The root is the grid. Several loops may share a domain.

    An `ordered` domain has a fixed summation order: it is never split, and its tile size is `step` if that is given.
    """

    def __init__(
        self, parent: Domain | None = None, lengths: Sequence[Size] = (), ordered: bool = False, step: int | None = None
    ) -> None:
        self.parent = parent
        self.ordered, self.step = ordered, step
        self.depth: int = parent.depth + 1 if parent else 0
        self.lengths = tuple(lengths)
        self.axes = tuple(Axis(length, self) for length in lengths)

    def enclosing_axes(self) -> set[Axis]:
        return {*self.axes, *(self.parent.enclosing_axes() if self.parent else ())}


class Axis(Symbol):
    """An induction variable in `0..length`. A `whole` axis is not looped over: every tile holds all of it."""

    def __init__(self, length: Size, domain: Domain, whole: bool = False) -> None:
        super().__init__("i", 0, length - 1)
        self.length = length
        self.domain = domain
        self.whole = whole
        self.is_gathered = False  # whether to tile it first, even if that takes gathers


class Lookup(Symbol):
    """An opaque term of an index, such as one that is loaded from an array."""

    def __init__(self, node: Node) -> None:
        super().__init__("lookup")
        self.node = node


def lookups_in(*indices: Size) -> list[Lookup]:
    return list({symbol: None for index in indices for symbol in symbols(index) if isinstance(symbol, Lookup)})


def axes_in(*indices: Size) -> frozenset[Axis]:
    found: set[Axis] = set()
    for index in indices:
        for atom, _ in terms(index):
            if isinstance(atom, Axis):
                found.add(atom)
            elif isinstance(atom, Lookup):
                found |= atom.node.axes
            elif isinstance(atom, Compound):
                found |= axes_in(*atom.arguments)
    return frozenset(found)


def in_order(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis.order)


def volume(axes: Iterable[Axis]) -> Size:
    return math.prod(axis.length for axis in axes)


class Access(NamedTuple):
    """One element of a memory or a tile. `padded`, `bits` and `packed_axis` are as for a `load`."""

    source: Value
    indices: tuple[Size, ...]
    padded: bool = False
    bits: int | None = None
    packed_axis: int = 0


class Reduction(NamedTuple):
    kind: str
    axes: tuple[Axis, ...]
    array: Access | None  # the element of the user's array that this reduction computes


class Scan(NamedTuple):
    combine: Combiner
    axis: Axis


class Sort(NamedTuple):
    axis: Axis  # held whole
    op: Op


class Exchange(NamedTuple):
    axes: tuple[Axis, ...]  # of the table, all held whole
    array: Value


class MatmulTypes(NamedTuple):
    """The operand dtypes and the precision of a matmul."""

    dtypes: tuple[DType, DType]
    precision: str | None
    ordered: bool = False  # It stays a matmul even for one row, so that every copy has one summation order.


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """`op` is an elementwise op of the IR, or one of these, with its `detail`:

    const: a number. scalar: a `Value`. index: a `Size`. read, held: an `Access` to memory or to a tile.
    product: one term of a matmul, with its `MatmulTypes`. reduce: a `Reduction`. partial: the same, of one tile.
    scan: a `Scan` of the operands. scanned: the number of one of its results, and the `Access` to the user's array.
    sort: a `Sort` of the operand.
    entry: of the first operand, a table along a whole `Axis`, at the second; 0 outside it.
    exchange: the same of a table that has other axes too, at one operand for each axis of its `Exchange`.
    placed: the first operand, to be scattered once for each position of some axes, with the lookups that say where.
    carried, final: a state of a recurrence, before a step and after the last.
    """

    graph: Graph
    op: str
    operands: tuple[Node, ...]
    detail: Any
    dtype: DType
    axes: frozenset[Axis]  # the axes that it varies along
    domain: Domain  # the outermost domain in which it can be computed
    location: Location | None
    serial: int
    name: str = ""

    @property
    def number(self) -> Any:
        return self.detail if self.op == "const" else None

    @property
    def is_dot(self) -> bool:
        return self.op in ("reduce", "partial") and self.operands[0].op == "product"

    @property
    def reduces_over(self) -> Domain | None:
        """The domain that a reduction loops over. It is None if the axes are held whole, and for other nodes."""
        return None if self.op != "reduce" or self.detail.axes[0].whole else self.detail.axes[0].domain

    @property
    def array(self) -> Access:
        """The element of the user's array that a reduction or a scan's result computes."""
        access: Access = self.detail[-1]
        return access

    def __add__(self, other: Node | float) -> Node:
        return self.graph.apply("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return self.graph.apply("sub", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return self.graph.apply("div", self, other)

    def __neg__(self) -> Node:
        return self.graph.apply("neg", self)

    def apply(self, name: str, *others: Node | float) -> Node:
        return self.graph.apply(name, self, *others)

    def select(self, chosen: Node | float, otherwise: Node | float) -> Node:
        return self.graph.apply("where", self, chosen, otherwise)

    def cast(self, dtype: DType) -> Node:
        source = self.unwidened()
        if dtype in (self.dtype, source.dtype):
            return self if dtype is self.dtype else source
        if source.op == "const":
            return self.graph.const(np.asarray(source.detail, source.dtype), dtype)
        if source.op == "entry":
            return self.graph.entry(source.operands[0].cast(dtype), source.detail, source.operands[1])
        return self.graph.node("cast", (source,), None, dtype)

    def unwidened(self) -> Node:
        """Returns the operand of a widening float cast, or else this node."""
        source = self.operands[0] if self.op == "cast" else self
        exact = source.dtype.is_float and self.dtype.is_float and source.dtype.itemsize < self.dtype.itemsize
        return source if exact else self


@dataclass(eq=False)
class Graph:
    root: Domain = field(default_factory=Domain)
    location: Location | None = None  # given to new nodes
    nodes: dict[Hashable, Node] = field(default_factory=dict)
    lookups: dict[Node, Lookup] = field(default_factory=dict)

    def node(
        self,
        op: str,
        operands: tuple[Node, ...],
        detail: Any,
        dtype: DType,
        axes: frozenset[Axis] | None = None,
        domain: Domain | None = None,
    ) -> Node:
        key = op, operands, detail.hex() if isinstance(detail, float) else detail, dtype.name, domain
        if (found := self.nodes.get(key)) is None:
            if domain is None:
                domain = self.innermost(map(_domain_of, (*operands, *(axes or ()))))
            if axes is None:
                axes = _all_axes(operands)
            found = Node(self, op, operands, detail, dtype, axes, domain, self.location, len(self.nodes))
            self.nodes[key] = found
        return found

    def innermost(self, domains: Iterable[Domain]) -> Domain:
        return max(domains, key=_depth_of, default=self.root)

    def const(self, number: Any, dtype: DType) -> Node:
        rounded = convert(number, dtype)
        return self.node("const", (), float(rounded) if dtype.is_float else rounded.item(), dtype)

    def index(self, size: Size) -> Node:
        if isinstance(size, int):
            return self.const(size, int64)
        return self.as_arithmetic(size) if lookups_in(size) else self.node("index", (), size, int64, axes_in(size))

    def as_arithmetic(self, size: Size) -> Node:
        """Expands an index expression into arithmetic nodes on its terms."""
        parts = []
        for atom, k in terms(size):
            if not (axes_in(of_atom(atom)) or lookups_in(of_atom(atom))):
                continue
            size -= of_atom(atom) * k
            if isinstance(atom, Compound):
                operator = functools.partial(self.apply, SIZE_OPERATORS[atom.operator])
                parts.append(functools.reduce(operator, map(self.index, atom.arguments)) * k)
            else:
                parts.append((atom.node if isinstance(atom, Lookup) else self.index(atom.size)) * k)
        return functools.reduce(Node.__add__, parts if size == 0 else [self.index(size), *parts])

    def lookup(self, node: Node) -> Size:
        return self.lookups.setdefault(node, Lookup(node)).size

    def access(self, op: str, place: Access, dtype: DType | None = None) -> Node:
        operands = tuple(lookup.node for lookup in lookups_in(*place.indices))
        return self.node(op, operands, place, dtype or place.source.dtype, axes_in(*place.indices))

    def entry(self, table: Node, axis: Axis, index: Node) -> Node:
        if axis not in table.axes:  # Every entry is the same, and no tile has the axis.
            is_inside = index.apply("lt", self.index(axis.length)).apply("and", index.apply("lt", 0).apply("not"))
            return is_inside.select(table, 0)
        return self.node("entry", (table, index), axis, table.dtype, index.axes)

    def exchange(self, table: Node, detail: Exchange, positions: Sequence[Node]) -> Node:
        axes = table.axes.difference(detail.axes).union(*(position.axes for position in positions))
        return self.node("exchange", (table, *positions), detail, table.dtype, axes)

    def reduction(self, kind: str, body: Node, axes: Sequence[Axis], array: Access | None = None) -> Node:
        if not axes:
            return body
        domain = body.domain if axes[0].whole else axes[0].domain.parent
        detail = Reduction(kind, tuple(axes), array)
        return self.node("reduce", (body,), detail, body.dtype, body.axes - set(axes), domain)

    def partial(self, kind: str, body: Node, domain: Domain) -> Node:
        detail = Reduction(kind, domain.axes, None)
        return self.node("partial", (body,), detail, body.dtype, body.axes - set(domain.axes), domain)

    def product(
        self, left: Node, right: Node, dtype: DType, precision: str | None = None, ordered: bool = False
    ) -> Node:
        """Builds one term of a matmul. Operands that were both widened from one 16-bit dtype are used unwidened."""
        a, b = left.unwidened(), right.unwidened()
        if a.dtype is b.dtype and a.dtype.is_float and a.dtype.itemsize == 2 and dtype is widened(a.dtype):
            left, right, precision = a, b, None
        return self.node("product", (left, right), MatmulTypes((left.dtype, right.dtype), precision, ordered), dtype)

    def apply(self, name: str, *items: Node | float) -> Node:
        """Builds an elementwise node, with constant folding. Python numbers take the dtype of the last node."""
        dtype = next(item.dtype for item in reversed(items) if isinstance(item, Node))
        operands = tuple(item if isinstance(item, Node) else self.const(item, dtype) for item in items)
        numbers = [operand.number for operand in operands]
        if name == "where":
            if numbers[0] is not None:
                return operands[1 if numbers[0] else 2]
            repeated = operands[1].op == "where" and operands[1].operands[::2] == operands[::2]
            return operands[1] if repeated else self.node(name, operands, None, dtype)
        result = bool_ if ELEMENTWISE[name].compares else dtype
        if None not in numbers:
            return self.const(evaluate(name, numbers, dtype), result)
        if name in ("mul", "div") and numbers[1] == 1:
            return operands[0]
        return operands[1] if name == "mul" and numbers[0] == 1 else self.node(name, operands, None, result)


def _all_axes(nodes: Iterable[Node]) -> frozenset[Axis]:
    """Shares a node's own set where that has them all, as most do."""
    axes: frozenset[Axis] = frozenset()
    for node in nodes:
        if not axes >= node.axes:
            axes = node.axes if node.axes >= axes else axes | node.axes
    return axes


def evaluate(name: str, numbers: Sequence[Any], dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return ELEMENTWISE[name].numpy(*(np.asarray(number, widened(dtype)) for number in numbers))


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Post-order traversal, without repeats. It skips the operands of each node for which `enter` is false."""
    seen: set[Node] = set()
    path: list[Node] = []
    unvisited = [iter(list(roots))]  # the roots, and then the operands of each node on the path
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                if node.operands and enter(node):
                    path.append(node)
                    unvisited.append(iter(node.operands))
                    break
                yield node
        else:
            unvisited.pop()
            if path:
                yield path.pop()


def replaced(root: Node, changes: Mapping[Node, Node]) -> Node:
    """Returns `root` with the `changes` substituted, except inside the bodies of reductions."""
    new = dict(changes)
    for node in walk([root], lambda node: node not in changes and node.op != "reduce"):
        operands = tuple(new.get(operand, operand) for operand in node.operands)
        if node not in changes and node.op != "reduce" and operands != node.operands:
            new[node] = node.graph.node(
                node.op, operands, node.detail, node.dtype, node.axes if node.op in ("exchange", "sort") else None
            )
    return new.get(root, root)
