"""Gives each op a level, so that the values which pass between levels are those that any good plan would store.

Torch's ops divide a graph into as few stages as its dependences allow. Within a stage, a level ends where a matmul,
or another op that reads each element many times, takes a computed operand. Each op starts at the earliest level, as an
epilogue, and sinks to its users' level, as a prologue, if less is then stored.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tkdsl.torch.backend.chains import find_chains
from tkdsl.torch.backend.formulas import Kind
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.sizes import Node, nbytes, symbols_in

IN_TORCH = -1  # the depth of the ops that run before a stage's call
MOST_HOISTED = 256 << 20  # bytes that torch may compute ahead of their time, to save splitting a call
REREADING = (Kind.MATMUL, Kind.WINDOW, Kind.ATTENTION, Kind.CALL)


class Level(NamedTuple):
    stage: int
    depth: int


def assign_levels(flow: Dataflow) -> dict[Node, Level]:
    levels = _Earliest(flow).levels
    _sink(flow, levels)
    return levels


class _Earliest:
    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.levels = flow, dict[Node, Level]()
        self.matmul_behind: dict[Node, Node] = {}  # the largest at the same level
        self.interleaved: set[Node] = set()  # with their elementwise epilogues
        self.chained = {chain[-1]: chain[0] for chain in find_chains(flow.formulas)}
        earliest = latest = hoisted = 0
        for node in flow.ops:
            if node in flow.formulas:
                self.levels[node] = level = self._in_kernel(node, earliest)
                latest = max(latest, level.stage + 1)
                continue
            before = [self.levels[x] for x in (*flow.sources[node], *flow.after[node]) if x in self.levels]
            stage = max([earliest, *(level.stage + (level.depth != IN_TORCH) for level in before)])
            hoisted += nbytes(node) if stage < latest else 0
            if node.op == "output" or hoisted > MOST_HOISTED:
                earliest, stage, hoisted = latest, max(stage, latest), 0
            self.levels[node] = Level(stage, IN_TORCH)

    def _in_kernel(self, node: Node, stage: int) -> Level:
        flow, formula = self.flow, self.flow.formulas[node]
        reread = formula.operands[:2] if formula.kind is Kind.MATMUL else formula.operands
        stored = {flow.root(x) for x in reread if formula.kind in REREADING and not self._feeds(flow.root(x), node)}
        stored |= {flow.root(x) for x in formula.operands if not flow.can_spell(x)}
        if formula.kind not in (Kind.ITEM, Kind.MATMUL):
            stored.update(x for x in flow.sources[node] if x in self.matmul_behind and _joins_longer(x, node))
        if formula.kind is not Kind.ITEM:
            stored.update(filter(flow.is_call, (*flow.sources[node], *flow.after[node])))
        if formula.kind is Kind.CALL:
            stored.update(flow.after[node])
        level = Level(stage, int(formula.kind in REREADING))
        for source in (x for x in (*flow.sources[node], *flow.after[node]) if x in self.levels):
            theirs = self.levels[source]
            level = max(level, Level(theirs.stage, max(theirs.depth + (source in stored or source in flow.writes), 0)))
        if node in flow.writes:  # A kernel could not tell that a view which it takes as an argument is this memory.
            readers = (x for x in flow.after[node] if self.levels[x] == level), [node]
            operands = (x for group in readers for reader in group for x in flow.formulas[reader].operands)
            if not all(map(flow.can_spell, operands)):
                level = Level(level.stage, level.depth + 1)
        behind = [self.matmul_behind[x] for x in flow.sources[node] if x in self.matmul_behind]
        behind = [node] if formula.kind is Kind.MATMUL else [x for x in behind if self.levels[x] == level]
        if behind:
            self.matmul_behind[node] = max(behind, key=nbytes)
        is_epilogue = any(x in self.interleaved and self.levels[x] == level for x in flow.sources[node])
        if formula.interleaves or (is_epilogue and formula.kind is Kind.POINTWISE):
            self.interleaved.add(node)
        return level

    def _feeds(self, operand: Node, second: Node) -> bool:
        """Whether fusion might keep one matmul's result on chip for another: as in attention, or since it is huge.

        A pooling can likewise read the phases of a transposed convolution, which then need no interleaving.
        """
        formulas, first = self.flow.formulas, self.matmul_behind.get(operand)
        if formulas[second].reads_once:
            return operand in self.interleaved and len(self.flow.users[operand]) == 1
        if first is None or formulas[second].kind is not Kind.MATMUL:
            return False
        if second in self.chained:
            return first is self.chained[second]
        around = second, *formulas[first].operands[:2], min(formulas[second].operands[:2], key=nbytes)
        return min(nbytes(first), nbytes(operand)) > sum(map(nbytes, around))


def _joins_longer(source: Node, node: Node) -> bool:
    """As a new key joins a cache. Storing it costs little, and its matmul is then not compiled again as that grows."""
    return nbytes(source) < nbytes(node) and not symbols_in(node) <= symbols_in(source)


def _sink(flow: Dataflow, levels: dict[Node, Level]) -> None:
    followers = {node: list(flow.users[node]) for node in flow.ops}
    for node, earlier in flow.after.items():
        for first in earlier:
            followers[first].append(node)
    if_sunk: dict[Node, float] = {}  # the bytes that must be stored instead, to compute it at a later level
    for node in (node for node in flow.ops if _may_sink(flow, node)):
        inner = [x for x in flow.sources[node] if x in levels and levels[x] == levels[node]]
        unstored = (x for x in inner if all(levels[user] == levels[x] for user in flow.users[x]))
        if_sunk[node] = sum(min(nbytes(x), if_sunk.get(x, math.inf)) for x in unstored)
    for node in reversed(if_sunk):
        wanted = {levels[user] for user in followers[node]}
        if wanted and if_sunk[node] < nbytes(node) and not any(user.op == "output" for user in followers[node]):
            first = min(wanted)
            is_stored = len(wanted) > 1 or first.depth == IN_TORCH or not _can_join_users(flow, node)
            target = Level(first.stage - (first.depth <= 0), 0) if is_stored else first
            levels[node] = max(levels[node], target)


def _may_sink(flow: Dataflow, node: Node) -> bool:
    kept = (*REREADING, Kind.ITEM, Kind.CHECK)
    if node not in flow.formulas or flow.formulas[node].kind in kept or node in flow.writes:
        return False
    return all(map(flow.can_spell, flow.formulas[node].operands))


def _can_join_users(flow: Dataflow, node: Node) -> bool:
    if any(map(flow.is_call, flow.users[node])):
        return False
    operands = (x for user in flow.users[node] for x in flow.formulas[user].operands)
    return all(flow.can_spell(x) for x in operands if flow.root(x) is node)
