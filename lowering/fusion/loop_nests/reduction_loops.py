"""Loop fusion: assigns reductions and stores to as few reduction loops as their dependences allow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tkdsl.errors import Location
from tkdsl.ir.core import Op, Value
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.loop_nests.nodes import Access, Axis, Domain, Graph, Node, axes_in, walk
from tkdsl.lowering.fusion.online_reduction.normal_form import Blocked
from tkdsl.lowering.fusion.online_reduction.recurrence import Recurrence, Step
from tkdsl.lowering.fusion.online_reduction.states import Values


class Sharing(NamedTuple):
    """How the tiles along one axis of the grid add their terms to one array, which starts as zeros.

    They take turns, or else the array's first axis numbers its `parts`: one for each chunk of the axis, or with a
    `step`, for each tile that long.
    """

    axis: Axis
    parts: Size = 1
    step: int | None = None
    is_in_turn: bool = False  # whether the tiles all add to one part, each after the one before


@dataclass(frozen=True)
class Store:
    """Writes `node` to `place`, within `domain`. If `tile` is given, `node` defines that tile instead."""

    node: Node
    place: Access
    domain: Domain
    location: Location | None
    tile: Value | None = None
    overwrites: bool = False  # whether the launch also reads this memory
    combine: str | None = None  # of a scatter that accumulates
    check: Op | None = None  # For an `expect`, nothing is written, and `node` holds the check's operands.
    sharing: Sharing | None = None  # set if `node` is one tile's part of a sum

    @property
    def axes(self) -> frozenset[Axis]:
        return self.node.axes | axes_in(*self.place.indices)


class Chunk(NamedTuple):
    """A contiguous part of one axis's range. An axis that is not tiled advances by `stride`."""

    axis: Axis
    start: Size
    stop: Size
    stride: int = 1

    @staticmethod
    def whole(axis: Axis) -> Chunk:
        return Chunk(axis, 0, axis.length)


@dataclass
class Scope:
    """The body of one loop, or of a whole launch: inner loops in order, then stores."""

    loops: list[ReductionLoop] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    def walk(self) -> Iterator[ReductionLoop]:
        for loop in self.loops:
            yield loop
            yield from loop.body.walk()

    def without_stores(self, dropped: Callable[[Store], bool]) -> Scope:
        loops = [replace(loop, body=loop.body.without_stores(dropped)) for loop in self.loops]
        kept = [loop for loop in loops if loop.results or loop.body.stores]
        return Scope(kept, [store for store in self.stores if not dropped(store)])

    def roots(self) -> list[Node]:
        """Returns the expressions that this scope computes."""
        nodes = [store.node for store in self.stores]
        for loop in self.loops:
            nodes += [*loop.finished.values(), *loop.roots()]
        return nodes


@dataclass(eq=False)
class ReductionLoop:
    """One loop over the tiles of `domain`, with its loop-carried states. A loop that only stores carries none."""

    domain: Domain
    recurrence: Recurrence
    step: Step = field(default_factory=lambda: Step({}, {}))
    results: Values = field(default_factory=dict)  # the nodes for the states' final values
    finished: dict[Node, Node] = field(default_factory=dict)  # each of the user's reductions, in terms of `results`
    body: Scope = field(default_factory=Scope)
    chunk: Chunk | None = None  # set if the loop may cover only a part of one axis
    is_splittable: bool = False  # whether blocks may share out that part
    blocked: Blocked | None = None  # why this loop could not be fused with the previous one
    scans: Sequence[Node] = ()  # These run along the last axis, which must then be iterated in order from 0.

    def roots(self) -> list[Node]:
        return [*self.step.new.values(), *self.body.roots()]

    def merging(self, chunk: Chunk, parts: Values, body: Scope) -> ReductionLoop:
        """Returns a loop over `chunk` that merges `parts`, the partial states that `body` computes for each stride."""
        domain = chunk.axis.domain
        return replace(self, domain=domain, step=self.recurrence.step(domain, parts), body=body, chunk=chunk)


def assign_loops(graph: Graph, domain: Domain, roots: Sequence[Node], stores: Sequence[Store]) -> Scope:
    """Returns the body of a loop over `domain` that computes `roots` and performs `stores`."""
    scope = Scope(stores=[store for store in stores if store.domain is domain])
    latest: dict[Node, int] = {}  # for each node, the last loop whose results it needs
    for node in walk([*roots, *(store.node for store in stores)], lambda node: node.domain.depth >= domain.depth):
        outside = node.domain.depth < domain.depth
        latest[node] = -1 if outside else max((latest[operand] for operand in node.operands), default=-1)
        if node.reduces_over and node.domain is domain:
            latest[node] = max(latest[node], _join(scope.loops, node, node.reduces_over, latest))

    writes: dict[ReductionLoop, list[Store]] = {}
    for store in (store for store in stores if store.domain is not domain):
        free = latest[store.node] + 1
        others = [*roots, *(other.node for other in stores if other is not store)]
        if store.overwrites and (free or _is_read(store.place.source, others)):
            free = len(latest)  # The store must follow every loop that reduces.
        later = [loop for i, loop in enumerate(scope.loops) if i >= free or not loop.recurrence.reductions]
        own = store.domain
        while own.parent and own.parent is not domain:
            own = own.parent
        if not (loop := next((loop for loop in later if loop.domain is own), None)):
            scope.loops.append(loop := ReductionLoop(own, Recurrence(graph, own)))
        writes.setdefault(loop, []).append(store)

    for loop in scope.loops:
        loop.recurrence.close()
        loop.step = loop.recurrence.step(loop.domain)
        loop.results, loop.finished = loop.recurrence.states, loop.recurrence.finished
        loop.body = assign_loops(graph, loop.domain, list(loop.step.new.values()), writes.get(loop, ()))
        inside = walk(loop.roots(), lambda node: node.domain.depth > domain.depth)
        loop.scans = [node for node in inside if node.op == "scan" and node.detail.axis in loop.domain.axes]
    return scope


def _is_read(memory: Value, roots: Sequence[Node]) -> bool:
    return any(node.op == "read" and node.detail.source is memory for node in walk(roots))


def _join(loops: list[ReductionLoop], reduction: Node, domain: Domain, latest: dict[Node, int]) -> int:
    """Adds `reduction` to the loop of its latest dependence if an online form exists, or else to a later loop.

    Failing those, the last loop over its domain will do, since only the epilogue reads the loops that follow it.
    """
    needed, blocked = latest[reduction], None
    own = [i for i, loop in enumerate(loops) if loop.domain is domain]

    def waits_for(node: Node) -> int:
        if node not in latest:  # The derivation of the recurrence has created this node.
            latest[node] = max(map(waits_for, node.operands), default=-1)
        return latest[node]

    def from_loop(first: int) -> Callable[[Node], bool]:
        return lambda node: waits_for(node) >= first

    for i in [i for i in own if i >= needed] or own[-1:]:
        known = len(latest)
        try:
            loops[i].recurrence.admit(reduction, from_loop(i) if i <= needed else lambda _: False)
            return i
        except Blocked as refusal:
            blocked = refusal
        finally:
            while len(latest) > known:
                latest.popitem()
    loops.append(ReductionLoop(domain, Recurrence(reduction.graph, domain), blocked=blocked))
    loops[-1].recurrence.admit(reduction, lambda _: False)
    return len(loops) - 1
