"""The dependences between a graph's ops, looking through views, and the stores into its inputs."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.torch.backend.formulas import Formula, Kind, made_from_nothing
from tkdsl.torch.backend.sizes import Node, is_dense, is_tensor, offset_of, strides_of, symbols_in, value_of
from tkdsl.torch.backend.translation import is_supported

aten = torch.ops.aten


def _viewed(node: Node) -> Node | None:
    """The tensor whose memory torch's result shares."""
    if node.target is operator.getitem:
        return _viewed(node.args[0])
    is_view = getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default
    return node.args[0] if is_view else None


class Dataflow:
    """A view is only another way to address the memory of its *root*: an input, or an op that computes.

    `ops` has the live ops that compute, in order. Those with a formula go into kernels. An op that is made from
    nothing, such as a causal mask, is repeated in each kernel that needs it, and is live only if it has to be stored.
    """

    def __init__(
        self, graph: Any, formulas: dict[Node, Formula], reasons: dict[Node, str], symbols: Collection[Any]
    ) -> None:
        self.formulas, self.reasons = dict(formulas), reasons
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.views: dict[Node, Node] = {}  # each with the tensor that it is a view of
        for node in graph.nodes:
            self._classify(node, symbols)
        self.made_up = made_from_nothing(self.formulas)
        self.sources: dict[Node, list[Node]] = {}  # the roots and numbers that each op reads
        effects = [node for node in graph.nodes if node.op != "placeholder" and self._has_effect(node)]
        live = reachable(effects, self._find_sources)
        self.ops = [node for node in graph.nodes if node in live and node.op != "placeholder"]
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in self.ops:
            for source in self.sources[node]:
                self.users[source].append(node)
        self.writes: dict[Node, Node] = {}  # the kernels' ops that write an input, each with that input
        self.after: defaultdict[Node, list[Node]] = defaultdict(list)  # the other ops that each one has to follow
        for node in effects:
            if node.target is aten.copy_.default and node in self.formulas:
                self._write(node)
            elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
                for memory in self.sources[node]:
                    self._order_around(node, memory)
        for first, second in itertools.pairwise(node for node in effects if node not in self.formulas):
            self.after[second].append(first)

    def _classify(self, node: Node, symbols: Collection[Any]) -> None:
        if (viewed := _viewed(node)) is not None:
            if _is_window(node, viewed, symbols):
                self.views[node] = viewed
            if node not in self.views or node.target is operator.getitem:
                self._leave(node, "it is a view")
        elif node in self.formulas and node.target is not aten.copy_.default:
            results = node.users if isinstance(value_of(node), tuple | list) else [node]
            if not all(is_dense(result) for result in results if is_tensor(result)):
                self._leave(node, "eager's result has gaps in memory")
            elif self.formulas[node].kind is Kind.ITEM and node.args[0] not in self.formulas:
                self._leave(node, "torch runs the op whose result this is")

    def _leave(self, node: Node, reason: str) -> None:
        if self.formulas.pop(node, None):
            self.reasons[node] = reason

    def _has_effect(self, node: Node) -> bool:
        if formula := self.formulas.get(node):
            return formula.kind is Kind.CHECK or node.target is aten.copy_.default
        is_collective = getattr(node.target, "namespace", "").startswith("_c10d")  # Every rank must keep their order.
        return is_collective or bool(node.is_impure())

    def root(self, node: Node) -> Node:
        while node in self.views:
            node = self.views[node]
        return node

    def memory(self, node: Node) -> tuple[Node, Any]:
        """The root, or the input that holds it, and how many elements into that the tensor starts."""
        root = self.root(node)
        return self.writes.get(root, root), 0 if root is node else offset_of(node) - offset_of(root)

    def can_spell(self, node: Node) -> bool:
        """Whether a kernel that computes the root can also give this view of it."""
        while node in self.views and node in self.formulas:
            node = self.views[node]
        return node not in self.views

    def is_call(self, node: Node) -> bool:
        """Whether it is a call of one of the user's kernels, or one of its results."""
        kind = self.formulas[node].kind if node in self.formulas else None
        return kind is Kind.CALL or (kind is Kind.ITEM and self.is_call(node.args[0]))

    def _find_sources(self, node: Node) -> list[Node]:
        found = self._operands(node) if node in self.formulas else map(self.root, node.all_input_nodes)
        self.sources[node] = list(dict.fromkeys(found))
        return self.sources[node]

    def _operands(self, node: Node) -> Iterator[Node]:
        if self.formulas[node].kind is Kind.CALL:
            yield from map(self.root, self.formulas[node].operands)
            return
        inlined = reachable([node], lambda x: filter(self.made_up.__contains__, self.formulas[x].operands))
        for member in sorted(inlined, key=self.position.__getitem__):
            yield from (self.root(x) for x in self.formulas[member].operands if x not in self.made_up)

    def _write(self, copy: Node) -> None:
        """Reinplacing: where the new value is the input with a few elements updated, only those are stored."""
        memory, value = self.formulas[copy].operands
        updates = [value]
        while self._can_update(updates[-1], memory, copy) and self._updated(updates[-1]) is not memory:
            updates.append(self._updated(updates[-1]))
        if not self._can_update(updates[-1], memory, copy):
            updates = [copy]
        else:
            self.ops.remove(copy)
            for source in self.sources[copy]:
                self.users[source].remove(copy)
        for update in updates:
            self.writes[update] = memory
            self._order_around(update, self._updated(update))

    def _updated(self, node: Node) -> Node:
        return self.formulas[node].operands[0]

    def _can_update(self, node: Node, memory: Node, copy: Node) -> bool:
        """Nothing may need the old value afterwards, and the new one may not leave the graph under another name."""
        if node not in self.formulas or not self.formulas[node].in_place or node in self.writes:
            return False
        readers = [user for user in self._readers(self._updated(node)) if user is not copy]
        return (
            strides_of(node) == strides_of(memory)
            and all(self.position[reader] <= self.position[node] for reader in readers)
            and all(user in self.formulas for user in self.users[node])
            and all(user is copy or user.target is not aten.copy_.default for user in self.users[node])
        )

    def _readers(self, memory: Node) -> list[Node]:
        """Also through the views that only torch can make, such as `as_strided`, which count as roots."""
        aliases = (x for x in self.users[memory] if _viewed(x) is not None)
        return [*self.users[memory], *(reader for alias in aliases for reader in self._readers(alias))]

    def _order_around(self, write: Node, memory: Node) -> None:
        for reader in (reader for reader in self._readers(memory) if reader is not write):
            first, second = sorted((reader, write), key=self.position.__getitem__)
            self.after[second].append(first)


def _is_window(view: Node, viewed: Node, symbols: Collection[Any]) -> bool:
    """Whether its address and strides follow from the root's address and the graph's sizes."""
    if not (is_tensor(view) and is_tensor(viewed)) or view.target is aten.as_strided.default:
        return False
    new, old = value_of(view), value_of(viewed)
    if new.dtype is not old.dtype or not (is_supported(new) and is_supported(old)):
        return False
    needed = symbols_in(view) | symbols_in(viewed) | (offset_of(view) - offset_of(viewed)).free_symbols
    return all(symbol in symbols for symbol in needed)
