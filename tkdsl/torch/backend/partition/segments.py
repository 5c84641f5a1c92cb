"""Cuts a graph into segments, each of which becomes a kernel: the connected ops of one level.

Where a cut falls depends only on the ops around it, so repeated layers give equal segments, which compile once.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

from tkdsl.lowering.union_find import UnionFind
from tkdsl.torch.backend.formulas import Kind
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.partition.levels import IN_TORCH, REREADING, assign_levels
from tkdsl.torch.backend.sizes import Node, is_tensor, nbytes

MOST_OPS = 160  # in a segment, which bounds the time to plan it
WORTH_SHARING = 1 << 15  # bytes, which take about as long to read again as a launch takes to start
_READ_APART = (*REREADING, Kind.GATHER, Kind.ITEM)  # which gain nothing from sweeping an array with another op
Segment = tuple[Node, ...]


@dataclass
class Stage:
    """Torch runs its ops, and then one call runs the segments."""

    in_torch: list[Node]
    segments: list[Segment]


def partition(flow: Dataflow) -> list[Stage]:
    by_level, levels = defaultdict(list), assign_levels(flow)
    for node in flow.ops:
        by_level[levels[node]].append(node)
    stages = [Stage([], []) for _ in range(max(by_level).stage + 1)]
    for (number, depth), nodes in by_level.items():
        if depth == IN_TORCH:
            stages[number].in_torch = nodes
        else:
            pieces = _components(flow, nodes, shares_reads=True)
            stages[number].segments += [segment for piece in pieces for segment in _bounded(flow, piece)]
    for stage in stages:
        stage.segments = list(_in_order(flow, stage.segments))
    return stages


def _components(flow: Dataflow, nodes: Sequence[Node], shares_reads: bool) -> list[Segment]:
    """With `shares_reads`, ops that sweep the same large array stay together too, for horizontal fusion."""
    members, joined, first_reader = set(nodes), UnionFind[Node](), dict[Node, Node]()
    for node in nodes:
        for other in members.intersection((*flow.sources[node], *flow.after[node])):
            joined.union(other, node)
        if shares_reads and flow.sources[node] and flow.formulas[node].kind not in _READ_APART:
            largest = max(flow.sources[node], key=nbytes)
            if nbytes(largest) >= WORTH_SHARING:
                joined.union(first_reader.setdefault(largest, node), node)
    groups = defaultdict(list)
    for node in nodes:
        groups[joined.find(node)].append(node)
    return list(map(tuple, groups.values()))


def _bounded(flow: Dataflow, piece: Segment) -> Iterator[Segment]:
    pending = [piece]
    for nodes in pending:
        if len(nodes) <= MOST_OPS:
            yield nodes
        elif len(parts := _components(flow, nodes, shares_reads=False)) > 1:
            pending += parts
        else:
            cut = _narrowest(flow, nodes)
            pending += [part for half in (nodes[:cut], nodes[cut:]) for part in _components(flow, half, False)]


def _narrowest(flow: Dataflow, nodes: Segment) -> int:
    """The position where the fewest bytes are live, for each op that a cut there would part from the rest."""
    position, changes = {node: i for i, node in enumerate(nodes)}, [0] * (len(nodes) + 1)
    for i, node in enumerate(nodes):
        width = nbytes(node) if is_tensor(node) else 1 << 80  # An op's several results stay with it.
        changes[i + 1] += width
        changes[max((position.get(user, i) for user in flow.users[node]), default=i) + 1] -= width
    live = list(itertools.accumulate(changes))
    return min(range(1, len(nodes)), key=lambda cut: (live[cut] + 1) / math.prod((cut, len(nodes) - cut)))


def _in_order(flow: Dataflow, segments: Sequence[Segment]) -> Iterator[Segment]:
    """The topological order that is closest to the model's own, which keeps few values alive."""
    number = {node: i for i, segment in enumerate(segments) for node in segment}
    order = TopologicalSorter[int]()
    for i, segment in enumerate(segments):
        earlier = (x for node in segment for x in (*flow.sources[node], *flow.after[node]))
        order.add(i, *({number[x] for x in earlier if x in number} - {i}))
    order.prepare()
    ready: list[tuple[int, int]] = []
    while order.is_active():
        for i in order.get_ready():
            heapq.heappush(ready, (flow.position[segments[i][-1]], i))
        order.done(i := heapq.heappop(ready)[1])
        yield segments[i]
