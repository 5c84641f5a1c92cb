"""Builds the graph that runs: one call for each stage, and torch's own ops between them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.torch.backend.emit.kernels import KernelCall, call_for, compile_calls, device_of, op_name
from tkdsl.torch.backend.emit.stages import StageCall
from tkdsl.torch.backend.formulas import Kind
from tkdsl.torch.backend.layouts import assign_layouts
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.partition.effects import translate_calls, translate_stores
from tkdsl.torch.backend.partition.placement import faster_in_torch
from tkdsl.torch.backend.partition.segments import partition
from tkdsl.torch.backend.sizes import Node, name_symbols, nbytes, value_of
from tkdsl.torch.backend.translation import prepare, translate_all
from tkdsl.torch.report import Report

MOST_HELD = 32 << 20  # bytes of saved tensors that a backward call may hold after their last use, for no gain


def rewrite(graph: Any, is_guarded: bool = True) -> tuple[Any, Report]:
    """`is_guarded` says that Dynamo's guards fix the inputs' strides, as they do not in a backward pass."""
    prepare(graph)
    symbols = name_symbols(graph)
    formulas, reasons = translate_all(graph, symbols)
    formulas |= translate_calls(graph, symbols, reasons)
    if is_guarded:
        formulas |= translate_stores(graph)
    report, left = Report(), faster_in_torch(formulas)
    while True:
        reasons |= left
        formulas = {node: formula for node, formula in formulas.items() if node not in left}
        assign_layouts(graph, formulas)
        flow = Dataflow(graph, formulas, reasons, symbols)
        stages = [(x.in_torch, [call_for(flow, segment, symbols) for segment in x.segments]) for x in partition(flow)]
        calls = [call for _, own in stages for call in own]
        compile_calls(calls)
        if not (failed := [call for call in calls if call.record.failure]):
            report.kernels += [call.record for call in calls]
            return _Assembly(graph, flow, symbols, report, is_guarded).run(stages), report
        report.kernels += [call.record for call in failed]
        left = {node: "its kernel did not compile" for call in failed for node in call.segment}


def _is_saved(node: Node) -> bool:
    """Whether only the backward pass keeps it alive, unlike a weight, which AOTAutograd calls a primal."""
    return node.op == "placeholder" and not node.name.startswith("primals")


class _Assembly:
    def __init__(self, graph: Any, flow: Dataflow, symbols: dict[Any, Node], report: Report, is_guarded: bool) -> None:
        self.flow, self.symbols, self.report = flow, symbols, report
        self.new, self.is_guarded = torch.fx.Graph(), is_guarded
        self.values = {node: self.new.node_copy(node) for node in graph.find_nodes(op="placeholder")}
        in_torch = [node for node in flow.ops if node not in flow.formulas]
        self.unchecked = {*in_torch, *(() if is_guarded else self.values)}
        self.read_by_torch = {x for node in in_torch for x in node.all_input_nodes}
        self.needed = reachable(self.read_by_torch, lambda node: node.all_input_nodes if node in flow.views else ())

    def run(self, stages: Sequence[tuple[Sequence[Node], Sequence[KernelCall]]]) -> Any:
        for in_torch, calls in stages:
            for node in in_torch:
                self._value(node)
            by_device = defaultdict(list)
            for call in calls:
                by_device[device_of(call.segment)].append(call)
            for own in by_device.values():
                for part in [own] if self.is_guarded else self._freeing_as_it_goes(own):
                    self._call(StageCall(self.flow, part, self.symbols, self._holder))
        return self.new

    def _freeing_as_it_goes(self, calls: Sequence[KernelCall]) -> Iterator[Sequence[KernelCall]]:
        """A backward call ends early where the gradients to come could take the memory of tensors that it has read."""
        users, members = self.flow.users, {node for call in calls for node in call.segment}
        results = [sum(nbytes(x) for x in call.outputs if not members.issuperset(users[x])) for call in calls]
        done, start, held, to_come = set[Node](), 0, 0, sum(results)
        for i, call in enumerate(calls):
            done.update(call.segment)
            saved = {x for node in call.segment for x in self.flow.sources[node] if _is_saved(x)}
            held += sum(nbytes(x) for x in saved if done.issuperset(users[x]))
            to_come -= results[i]
            if min(held, to_come) >= MOST_HELD:
                yield calls[start : i + 1]
                start, held = i + 1, 0
        yield calls[start:]

    def _holder(self, root: Node) -> Node:
        """If torch needs a kernel's result only in another shape, the result is allocated in that shape."""
        node, formulas = root, self.flow.formulas
        while root in formulas and node not in self.read_by_torch:
            views = [user for user in node.users if user in self.needed and user not in self.flow.sources]
            if len(views) != 1 or views[0] not in formulas or formulas[views[0]].kind is not Kind.RESHAPE:
                break
            node = views[0]
        return node

    def _value(self, node: Node) -> Node:
        """Views and sizes are computed only if torch needs them."""
        if node not in self.values:
            self.values[node] = self.new.node_copy(node, self._value)
            if self._costs_time(node):
                reason = self.flow.reasons.get(node, "the back end has no formula for this op")
                self.report.left[op_name(node), reason] += 1
        return self.values[node]

    def _costs_time(self, node: Node) -> bool:
        is_op = isinstance(node.target, torch._ops.OperatorBase) and value_of(node) is not None
        is_view = getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default
        return is_op and not is_view and node.target is not torch.ops.aten.sym_size.int

    def _call(self, stage: StageCall) -> None:
        arguments = tuple(map(self._value, (*stage.numbers, *map(self._holder, stage.inputs))))
        results = self.new.call_function(stage.function(self.unchecked), arguments)
        for i, root in enumerate(stage.outputs):
            self.values[self._holder(root)] = self.new.call_function(operator.getitem, (results, i))
        self.report.calls += 1
