"""Builds the graph that runs: a call for each region, and torch's own ops for the rest."""

from __future__ import annotations

import heapq
import operator
from collections import defaultdict
from graphlib import TopologicalSorter
from typing import Any

import torch

from tkdsl.torch.backend.formulas import Formula, Kind
from tkdsl.torch.backend.kernels import RegionCall, op_name
from tkdsl.torch.backend.regions import Region, Regions, ordered_pairs
from tkdsl.torch.backend.sizes import Node, name_symbols
from tkdsl.torch.backend.translation import prepare, translate_all
from tkdsl.torch.report import Report

Unit = Any  # a region, or a node that torch runs


def rewrite(graph: Any) -> tuple[Any, Report]:
    prepare(graph)
    symbols = name_symbols(graph)
    return _Rewriting(graph, Regions(graph, *translate_all(graph, symbols)), symbols).run()


class _Rewriting:
    def __init__(self, graph: Any, regions: Regions, symbols: dict[Any, Node]) -> None:
        self.old, self.regions, self.symbols = graph, regions, symbols
        self.bodies = {region: self._body(region) for region in set(regions.of.values())}
        self.outputs: defaultdict[Region, set[Node]] = defaultdict(set)
        self.new, self.report = torch.fx.Graph(), Report()
        self.values: dict[Node, Node] = {}

    def _in_order(self, nodes: Any) -> list[Node]:
        return sorted(nodes, key=self.regions.position.__getitem__)

    def _body(self, region: Region) -> tuple[dict[Node, Formula], list[Node]]:
        """Its ops, and its inputs. A view of an input is left to torch, where it is free, unless it broadcasts."""
        formulas = self.regions.formulas

        def is_inside(node: Node) -> bool:
            if node in region or node in self.regions.made_up:
                return True
            formula = formulas.get(node)
            return bool(formula and formula.is_view and (formula.kind is Kind.BROADCAST or is_inside(node.args[0])))

        nodes = self._in_order(region)
        for node in nodes:
            nodes += [item for item in formulas[node].operands if item not in nodes and is_inside(item)]
        body = {node: formulas[node] for node in self._in_order(nodes)}
        return body, list(dict.fromkeys(x for formula in body.values() for x in formula.operands if x not in body))

    def _needs(self) -> dict[Unit, set[Unit]]:
        """The dependence graph of the units that the graph's results and side effects need."""
        earlier = {later: [first] for first, later in ordered_pairs(self.old)}
        pending = [node for node in self.old.nodes if node.is_impure()] + list(self.symbols.values())
        needs: dict[Unit, set[Unit]] = {}
        for node in pending:
            if region := self.regions.of.get(node):
                self.outputs[region].add(node)
            if (unit := region or node) not in needs:
                inputs = [*self.bodies[region][1], *self.symbols.values()] if region else node.all_input_nodes
                needs[unit] = {self.regions.of.get(item, item) for item in (*inputs, *earlier.get(unit, ()))}
                pending += inputs
        return needs

    def run(self) -> tuple[Any, Report]:
        """Emit the units in the topological order that is closest to the original one."""
        position, ready = self.regions.position, list[tuple[int, Unit]]()
        order = TopologicalSorter(self._needs())
        order.prepare()
        while order.is_active():
            for unit in order.get_ready():
                place = max(map(position.__getitem__, unit)) if isinstance(unit, frozenset) else position[unit]
                heapq.heappush(ready, (place, unit))
            _, unit = heapq.heappop(ready)
            (self._call if isinstance(unit, frozenset) else self._keep)(unit)
            order.done(unit)
        return self.new, self.report

    def _keep(self, node: Node) -> None:
        self.values[node] = self.new.node_copy(node, self.values.__getitem__)
        is_view = getattr(node.target, "is_view", False)
        if isinstance(node.target, torch._ops.OperatorBase) and not is_view and node.meta.get("val") is not None:
            formula = self.regions.formulas.get(node)
            if not (formula and formula.is_view) and node.target is not torch.ops.aten.sym_size.int:
                self.report.left[op_name(node), self.regions.reasons.get(node, "no kernel uses it")] += 1

    def _call(self, region: Region) -> None:
        (body, inputs), outputs = self.bodies[region], self._in_order(self.outputs[region])
        call = RegionCall(body, inputs, outputs)
        self.report.kernels.append(call.record)

        def run_region(*args: Any) -> Any:
            return call(*args)

        arguments = [*(self.symbols[symbol] for symbol in call.symbols), *inputs]
        results = self.new.call_function(run_region, tuple(map(self.values.__getitem__, arguments)))
        for i, node in enumerate(outputs):
            self.values[node] = self.new.call_function(operator.getitem, (results, i))
