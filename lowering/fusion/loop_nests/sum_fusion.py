"""Fuses one launch's sum into the loops of another, which visits the same terms with its grid and loops exchanged.

Each tile of the host then adds up its own terms, and the tiles along one axis of its grid share the sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.ops import OPS
from tkdsl.ir.sizes import Size, Symbol, substitute
from tkdsl.lowering.fusion.loop_nests.indices import is_window
from tkdsl.lowering.fusion.loop_nests.nests import Nest
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Axis, Node, Reduction, axes_in, in_order, lookups_in, walk
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Store, assign_loops
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten
from tkdsl.lowering.fusion.loop_nests.tile_axes import CannotHold, choose_tiled
from tkdsl.lowering.fusion.sizing import Sizing


class FusedSum(NamedTuple):
    node: Node  # one tile's part of the sum
    indices: tuple[Size, ...]  # of that part in the summed array
    axis: Axis  # of the host's grid, along which the parts are to be added


def fuse_sum(total: Node, host: Nest, sizing: Sizing) -> FusedSum | None:
    """`total` is a sum along one axis in another nest. The host must compute every reduction that its terms need."""
    (term,), (summed,) = total.operands, total.detail.axes
    for axes in _correspondences(term, host, sizing):
        looped = {axis for axis in axes.values() if not axis.whole}
        domain = max((axis.domain for axis in looped), key=lambda domain: domain.depth)
        if looped != {*host.grid, *domain.enclosing_axes()} or not domain.depth:
            continue
        if axes[summed] not in host.tiled.intersection(host.grid) or not (moved := _Mover(host, axes).moved(term)):
            continue
        indices = tuple(
            substitute(index, {old: new.size for old, new in axes.items()}) for index in total.array.indices
        )
        in_rows = host.tiled.isdisjoint(in_order(domain.enclosing_axes())[:-1])  # Then the iterations have one order.
        if in_rows and _is_one_to_one(indices, moved.axes - {axes[summed]}) and is_window(indices, host.tiled):
            detail = Reduction("sum", (axes[summed],), None)
            node = host.graph.node("partial", (moved,), detail, total.dtype, axes_in(*indices), domain)
            return FusedSum(node, indices, axes[summed])
    return None


def with_store(host: Nest, store: Store, sizing: Sizing) -> Nest | None:
    """Returns `host` with one more store, unless that changes its loops or its tiles."""
    stores = [*host.stores, store]
    scope = assign_loops(host.graph, host.graph.root, [], stores)
    try:
        tiled = choose_tiled(scope.roots(), stores, sizing, in_grid=False)
    except CannotHold:
        return None
    if len([*scope.walk()]) != len([*host.scope.walk()]) or any(not axis.whole for axis in tiled ^ host.tiled):
        return None
    return replace(host, scope=scope, tiled=tiled, stores=stores, nodes=list(walk(x.node for x in stores)))


def _is_one_to_one(indices: tuple[Size, ...], axes: frozenset[Axis]) -> bool:
    """Whether each position along `axes` has an element of its own, so that no term is added twice."""
    groups = [in_order(axes_in(index)) for index in indices]
    plain = tuple(flatten([axis.size for axis in group], [axis.length for axis in group]) for group in groups)
    return indices == plain and sum(map(len, groups)) == len(axes) and axes_in(*indices) == axes


def _access_of(node: Node) -> Access | None:
    access: Access | None = node.detail if node.op == "read" else node.array if node.op == "reduce" else None
    return access


def _correspondences(term: Node, host: Nest, sizing: Sizing) -> Iterator[dict[Axis, Axis]]:
    """Yields the host's axis for each axis of `term`, as an array that both read or compute in full suggests."""
    looped, whole = {axis for axis in term.axes if not axis.whole}, dict[Axis, Axis]()
    for axis in in_order(term.axes - looped):
        alike = (x for x in in_order(host.tiled) if x.whole and x.length == axis.length and x not in whole.values())
        whole[axis] = next(alike, None) or Axis(axis.length, host.graph.root, whole=True)
    accesses = [access for node in host.nodes if (access := _access_of(node))]
    for node in walk([term], lambda node: node.op != "reduce"):
        ours = _access_of(node) if node.axes >= looped else None
        for theirs in (access for access in accesses if ours and access.source is ours.source):
            pairs = zip(*((in_order(axes_in(index)) for index in x.indices) for x in (ours, theirs) if x))
            axes = {old: new for olds, news in pairs for old, new in zip(olds, news) if old in looped and not new.whole}
            if len(set(axes.values())) == len(looped) and all(
                sizing.equal(a.length, b.length) for a, b in axes.items()
            ):
                yield axes | whole


class _Mover:
    """Rebuilds expressions in the host's graph, where hash-consing shares what the host has already."""

    def __init__(self, host: Nest, axes: dict[Axis, Axis]) -> None:
        self.graph = host.graph
        self.reductions = {node.array[:2]: node for node in host.nodes if node.op == "reduce" and node.array}
        self.sizes: dict[Symbol, Size] = {old: new.size for old, new in axes.items()}
        self.nodes: dict[Node, Node] = {}

    def moved(self, root: Node) -> Node | None:
        for node in walk([root], lambda node: node.op != "reduce"):
            self.graph.location = node.location
            if not (new := self._moved(node)):
                return None
            self.nodes[node], new.name = new, new.name or node.name
        return self.nodes[root]

    def _moved(self, node: Node) -> Node | None:
        if node.op == "index":
            return self.graph.index(substitute(node.detail, self.sizes))
        if access := _access_of(node):
            lookups = {
                x: self.graph.lookup(self.nodes[x.node]) for x in lookups_in(*access.indices) if x.node in self.nodes
            }
            indices = tuple(substitute(index, self.sizes | lookups) for index in access.indices)
            if node.op == "reduce":
                return self.reductions.get((access.source, indices))
            return self.graph.access("read", access._replace(indices=indices), node.dtype)
        if node.op in ("const", "scalar", "product") or (node.op in OPS and OPS[node.op].elementwise):
            return self.graph.node(node.op, tuple(self.nodes[x] for x in node.operands), node.detail, node.dtype)
        return None
