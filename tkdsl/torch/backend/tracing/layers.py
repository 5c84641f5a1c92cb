"""Has AOTAutograd trace each distinct layer of a model once, and splices the ATen graphs together.

A layer is a run of ops inside one numbered child of a module, such as `layers.3`. The copies of its ATen graph share
their fake tensors, so nothing is traced or propagated again.
"""

from __future__ import annotations

import itertools
import logging
import operator
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis

from tkdsl.torch.backend.sizes import Node, formula_of
from tkdsl.torch.backend.tracing.inference import Traced, trace
from tkdsl.torch.backend.tracing.shapes import example_of

OPS_PER_TRACE = 20  # which take as long to trace as AOTAutograd takes to start
_log = logging.getLogger("tkdsl.torch")
_NUMBERED = re.compile(r".*?\.\d+\b")
# Any other op that gives nothing may set some state, such as the grad mode, which a later layer would not see.
_STATELESS = (torch._C._log_api_usage_once, operator.setitem, torch._check, torch.amp._exit_autocast)


class _Layer:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, members = nodes, set(nodes)
        self.inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members))
        self.outputs = [node for node in nodes if not members.issuperset(node.users)]
        number = {node: _Name(f"%{i}") for i, node in enumerate((*self.inputs, *nodes))}
        ops = tuple((x.op, x.target, repr(torch.fx.map_arg((x.args, x.kwargs), number.__getitem__))) for x in nodes)
        self.code: Hashable = ops, tuple(number[node] for node in self.outputs)

    def module(self, root: Any) -> Any:
        graph = torch.fx.Graph()
        copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate(self.inputs)}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return torch.fx.GraphModule(root, graph)


class _Name(str):
    """Unlike any string among an op's arguments, it prints without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


def _layer_of(node: Node) -> str | None:
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return next((found[0] for path in paths if (found := _NUMBERED.match(path))), None)


def trace_by_layers(module: Any, decompositions: dict[Any, Any]) -> Traced | None:
    """None if that would save little, or if the layers do more to one another than pass values."""
    graph = module.graph
    _return_inputs_directly(graph)
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    layers = [_Layer(list(run)) for _, run in itertools.groupby(nodes, _layer_of)]
    distinct = {layer.code: layer for layer in layers}.values()
    if 2 * sum(len(layer.nodes) + OPS_PER_TRACE for layer in distinct) > len(nodes) or not _can_part(graph, layers):
        return None
    try:
        return _Splicer(module, decompositions).run(layers)
    except RestartAnalysis:
        raise
    except Exception:  # A layer may lack something that the whole graph has, such as a symbol.
        _log.debug("tracing the whole graph instead of its layers", exc_info=True)
        return None


def _return_inputs_directly(graph: Any) -> None:
    """Some ops give their argument itself, as `x.to(x.device)` does."""
    inputs, output = {id(example_of(node)): node for node in graph.find_nodes(op="placeholder")}, graph.output_node()
    tensors = [node for node in output.all_input_nodes if isinstance(example_of(node), torch.Tensor)]
    for node in tensors:
        output.replace_input_with(node, inputs.get(id(example_of(node)), node))


def _storage(x: Any) -> Any:
    return x.untyped_storage()._cdata if isinstance(x, torch.Tensor) else None


def _can_part(graph: Any, layers: Sequence[_Layer]) -> bool:
    inputs, outputs = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    for node in (node for layer in layers for node in layer.nodes if node.op != "get_attr"):
        gives_nothing = example_of(node) is None and not node.users
        is_guarded_later = isinstance(example_of(node), torch.SymFloat) or node.meta.get("unbacked_bindings")
        if is_guarded_later or (gives_nothing and node.target not in _STATELESS):
            return False
    passed = [example_of(node) for node in (*inputs, *outputs, *(x for layer in layers for x in layer.outputs))]
    if not all(isinstance(x, torch.SymInt) or _is_strided(x) for x in passed):
        return False
    given = {_storage(example_of(node)) for node in inputs} - {None}
    return given.isdisjoint(_storage(example_of(node)) for node in outputs if node.op != "placeholder")


def _is_strided(x: Any) -> bool:
    is_tensor = isinstance(x, torch._subclasses.FakeTensor) and x.layout is torch.strided
    return is_tensor and not (x.is_nested or x.is_neg() or x.is_conj())


def _facts(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return (formula_of(x),)
    return x.dtype, x.device, x.requires_grad, *map(formula_of, (*x.shape, *x.stride(), x.storage_offset()))


class _Splicer:
    def __init__(self, module: Any, decompositions: dict[Any, Any]) -> None:
        self.old, self.decompositions = module, decompositions
        self.root, self.graph = torch.nn.Module(), torch.fx.Graph()
        self.fake_mode: Any = torch._guards.TracingContext.get().fake_mode
        self.traced: dict[Hashable, Traced | None] = {}
        self.copies: dict[Node, Any] = {}
        self.names: dict[tuple[Any, str], str] = {}  # in `root`, of the layers' constants and subgraphs

    def _like(self, x: Any) -> Any:
        """A fake tensor with memory of its own. Dynamo's belong to another mode."""
        if not isinstance(x, torch.Tensor):
            return x
        with self.fake_mode:
            fresh = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            if formula_of(x.storage_offset()) != 0:
                length = x.storage_offset() + fresh.untyped_storage().nbytes() // x.itemsize
                fresh = fresh.new_empty(length).as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        return fresh.requires_grad_(x.requires_grad)

    def run(self, layers: Sequence[_Layer]) -> Traced | None:
        inputs, fakes = self.old.graph.find_nodes(op="placeholder"), dict[Hashable, Any]()
        for i, node in enumerate(inputs):
            if (facts := _facts(example_of(node))) not in fakes:
                fakes[facts] = self._like(example_of(node))
            self.copies[node] = self.graph.placeholder(f"x{i}")
            self.copies[node].meta["val"] = fakes[facts]
        storages, written = Counter(_storage(example_of(node)) for node in inputs), []
        uses = Counter(node for layer in layers for node in layer.inputs)
        for layer in layers:
            if (traced := self._trace(layer)) is None or (traced.written and traced.gives_aliases):
                return None
            for node in map(layer.inputs.__getitem__, traced.written):  # No other layer would see the new value.
                if node.op != "placeholder" or uses[node] > 1 or storages[_storage(example_of(node))] > 1:
                    return None
                written.append(inputs.index(node))
            self._splice(layer, traced.module)
        self.graph.output(tuple(self.copies[node] for node in self.old.graph.output_node().args[0]))
        return Traced(torch.fx._lazy_graph_module._LazyGraphModule(self.root, self.graph), written)

    def _trace(self, layer: _Layer) -> Traced | None:
        values = [x.meta["val"] if isinstance(x := self.copies[node], torch.fx.Node) else x for node in layer.inputs]
        if (key := (layer.code, *map(_facts, values))) not in self.traced:
            self.traced[key] = trace(layer.module(self.old), list(map(self._like, values)), self.decompositions)
        return self.traced[key]

    def _splice(self, layer: _Layer, aten_module: Any) -> None:
        copies = dict(zip(aten_module.graph.find_nodes(op="placeholder"), map(self.copies.__getitem__, layer.inputs)))
        results = self.graph.graph_copy(aten_module.graph, copies)
        self.copies.update(zip(layer.outputs, results, strict=True))
        for node in aten_module.graph.find_nodes(op="get_attr"):
            name = copies[node].target = self.names.setdefault((aten_module, node.target), f"held_{len(self.names)}")
            setattr(self.root, name, operator.attrgetter(node.target)(aten_module))
