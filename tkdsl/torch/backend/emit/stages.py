"""Writes the Python function that allocates a stage's results and makes its one call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tkdsl.backends.cuda.launch.array_libraries import torch_stream
from tkdsl.backends.graphs import Gpu
from tkdsl.errors import Error
from tkdsl.runtime.graphs import graph
from tkdsl.runtime.interop.torch_tensors import HUGE_PAGES_FROM, ask_for_huge_pages
from tkdsl.torch.backend.emit.kernels import GLOBALS, KernelCall, define, device_of, example_of
from tkdsl.torch.backend.emit.recovery import Recovery, conformed
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.sizes import Node, is_float, nbytes, shape_of, spell, spell_all, strides_of, value_of

_empty_on_host = torch._C._dynamo.guards._empty_strided_cpu  # `torch.empty_strided` takes three times as long


def _large_on_host(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    tensor = _empty_on_host(shape, strides, dtype)
    ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _gpu(device: torch.device) -> Gpu | None:
    def allocate(count: int) -> tuple[Any, int]:
        return (arena := torch.empty(count, dtype=torch.uint8, device=device)), arena.data_ptr()

    return Gpu(device.index or 0, torch_stream(device.index or 0), allocate) if device.type == "cuda" else None


def _decline(numbers: Any, addresses: Any) -> None:
    raise graph.Declined("the back end that TKDSL_BACKEND names cannot reach these tensors")


class StageCall:
    """The kernels of one stage and device. The function takes `numbers` and then `inputs`, and gives `outputs`.

    Inputs and outputs are roots. The tensor for one is its `holder`: itself, or the one view of it that torch needs.
    """

    def __init__(
        self, flow: Dataflow, calls: Sequence[KernelCall], symbols: Mapping[Any, Node], holder: Callable[[Node], Node]
    ) -> None:
        self.flow, self.calls, self.holder, self.device = flow, calls, holder, device_of(calls[0].segment)
        members = {node for call in calls for node in call.segment}
        made = [node for call in calls for node in call.outputs]
        self.outputs = [node for node in made if not members.issuperset(flow.users[node])]
        self.temporaries: list[Node | None] = [node for node in made if members.issuperset(flow.users[node])]
        memories = [flow.memory(array) for call in calls for array in call.arrays if array]
        own = set(made)
        self.inputs = list(dict.fromkeys(root for root, _ in memories if root not in own))
        tensors = *self.inputs, *map(holder, self.outputs)
        layouts = (size for tensor in tensors for size in (*shape_of(tensor), *strides_of(tensor)))
        formulas = (*layouts, *(offset for _, offset in memories))
        needed = {symbol for formula in formulas for symbol in getattr(formula, "free_symbols", ())}
        numbers = [number for call in calls for number in call.numbers]
        self.numbers = list(dict.fromkeys([*numbers, *(symbols[symbol] for symbol in sorted(needed, key=str))]))
        self.names = {node: f"number_{i}" for i, node in enumerate(self.numbers)}
        self.names |= {node: spell(symbol) for symbol, node in symbols.items() if node in self.names}

    def _graph(self) -> graph.Graph:
        temporaries = [*self.temporaries, None]  # A kernel's array of sizes has no elements to keep.
        buffers = {node: i for i, node in enumerate([*self.inputs, *self.outputs, *temporaries])}
        positions, measures = {node: i for i, node in enumerate(self.numbers)}, dict[Any, int]()

        def measured(node: Node | None, elements: Any) -> int:
            return measures.setdefault(elements * value_of(node).itemsize if node else 0, len(measures))

        def place(node: Node | None) -> graph.Place:
            root, offset = self.flow.memory(node) if node else (None, 0)
            return graph.Place(buffers[root], measured(node, offset))

        nodes = []
        for call in self.calls:
            places = list(map(place, (*call.arrays, *call.outputs)))
            nodes.append(graph.Node(call.callee, tuple(positions[x] for x in call.numbers), places, call.is_users))
        lengths = [measured(node, math.prod(shape_of(node)) if node else 0) for node in temporaries]
        measure = eval(f"lambda {', '.join(self.names.values())}: {spell_all(measures)}", GLOBALS)
        example = list(map(example_of, self.numbers))
        return graph.Graph(nodes, len(self.inputs) + len(self.outputs), lengths, measure, example, _gpu(self.device))

    def function(self, unchecked: Collection[Node]) -> Callable[..., Any]:
        """The roots in `unchecked` may have other strides than were traced, since no guard or kernel fixes them."""
        inputs, outputs = [f"x{i}" for i in range(len(self.inputs))], [f"y{i}" for i in range(len(self.outputs))]
        numbers = [f"float({name}).hex()" if is_float(node) else name for node, name in self.names.items()]
        lines = [f"{x} = conformed({x}, {_layout(node)})" for x, node in zip(inputs, self.inputs) if node in unchecked]
        lines += [f"{y} = {self._allocator(x)}({_layout(self.holder(x))})" for y, x in zip(outputs, self.outputs)]
        lines += [
            "try:",
            f"    run({_tuple(numbers)}, {_tuple([f'{name}.data_ptr()' for name in (*inputs, *outputs)])})",
            "except (Declined, Error) as error:",
            f"    recover(error, {_tuple(list(self.names.values()))}, {_tuple(inputs)}, {_tuple(outputs)})",
            f"return {_tuple(outputs)}",
        ]
        heading = f"def stage({', '.join([*self.names.values(), *inputs])}):\n"
        is_reachable = self.calls[0].callee.backend.on_device == (self.device.type == "cuda")
        names = {
            "run": self._graph().run if is_reachable else _decline,
            "recover": Recovery(self.flow, self.calls, self.names, self.inputs, self.outputs),
            "conformed": conformed,
            "empty": _empty_on_host,
            "large": _large_on_host,
            "on_gpu": functools.partial(_empty_on, self.device),
            "Declined": graph.Declined,
            "Error": Error,
        }
        function: Callable[..., Any] = define(heading + "".join(f"    {line}\n" for line in lines), "stage", names)
        return function

    def _allocator(self, node: Node) -> str:
        return "on_gpu" if self.device.type == "cuda" else "large" if nbytes(node) >= HUGE_PAGES_FROM else "empty"


def _empty_on(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"


def _layout(node: Node) -> str:
    return f"{spell_all(shape_of(node))}, {spell_all(strides_of(node))}, {value_of(node).dtype}"
