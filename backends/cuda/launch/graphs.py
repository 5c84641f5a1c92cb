"""Runs a graph of kernel calls as one CUDA graph. A replay updates only the nodes whose arrays have moved."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from ctypes import addressof, c_void_p

import numpy as np

from tkdsl.backends.cuda.launch import driver, graph_api
from tkdsl.backends.cuda.launch.launcher import GpuExecutable, start
from tkdsl.backends.cuda.launch.replay import Memset, Recording, Step, stand_ins
from tkdsl.backends.graphs import Gpu, Integers, Places, end_to_end
from tkdsl.backends.interface import Call, View, word_of

MOST_INSTANCES = 4  # for the addresses that an allocator gives the arena in turn
_lock = threading.Lock()  # Graphs share recordings, whose parameters the driver reads with the GIL released.


class RecordedCall:
    def __init__(self, executable: GpuExecutable, call: Call) -> None:
        module = executable.module.at(call.sizes)
        recording = Recording(module.function, module.launches, stand_ins(call))
        self.executable, self.steps, self.results = executable, recording.steps, recording.results
        *self.temporaries, self.temporary_bytes = end_to_end(recording.temporaries)
        self.scalars = [None if isinstance(item, View) else word_of(item) for item in call.arguments]
        self.scalars += [None] * len(self.results)

    def slots(self, addresses: Sequence[int], arena: int) -> list[int]:
        remaining = iter(addresses)
        own = [next(remaining) if word is None else word for word in self.scalars]
        return own + [arena + offset for offset in self.temporaries]


class _Instance:
    """An executable CUDA graph, with the addresses that it was last given and the kernel nodes of each call."""

    def __init__(self, graph: int, addresses: Integers, nodes: list[list[int]]) -> None:
        self.addresses, self.nodes, self.handle = addresses, nodes, graph_api.instantiate(graph)
        weakref.finalize(self, graph_api.destroy, graph, self.handle).atexit = False


class Replayer:
    """The first run launches one by one, since sizes that change with every call would never repay a CUDA graph."""

    def __init__(self, distinct: Sequence[RecordedCall], places: Places, gpu: Gpu) -> None:
        calls = [distinct[i] for i in places.order]
        self.calls, self.places, self.gpu = calls, places, gpu
        counts = [call.scalars.count(None) for call in calls]
        self.spans = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        self.call_of_place = np.repeat(np.arange(len(calls)), counts)
        self.has_several_launches = sum(len(call.steps) for call in calls) > 1
        self.has_run = False
        self.instances: dict[tuple[int, int], _Instance] = {}  # by context and arena

    def run(self, given: Sequence[int]) -> None:
        _owner, arena = self.gpu.allocate(self.places.arena_bytes)
        addresses, stream = self.places.addresses(arena, given), self.gpu.stream()
        with driver.on_device(self.gpu.ordinal) as context, _lock:
            if self.has_run and self.has_several_launches and not driver.is_capturing(stream):
                driver.call("cuGraphLaunch", self._instance(context, arena, addresses).handle, stream)
                return
            self.has_run = True
            for number in range(len(self.calls)):
                for step, target in self._patched(number, context, arena, addresses):
                    start(step, target, c_void_p(stream))

    def _patched(
        self, number: int, context: int, arena: int, addresses: Integers
    ) -> Iterator[tuple[Step | Memset, c_void_p]]:
        """The steps of a call, each with its kernel or with the address that it clears."""
        call = self.calls[number]
        slots = call.slots(addresses[self.spans[number]].tolist(), arena)
        entries = call.executable.entries(context, self.gpu.ordinal)
        return ((step, step.aim(slots, entries)) for step in call.steps)

    def _instance(self, context: int, arena: int, addresses: Integers) -> _Instance:
        if (instance := self.instances.pop((context, arena), None)) is None:
            instance = self._build(context, arena, addresses)
            if len(self.instances) >= MOST_INSTANCES:
                del self.instances[next(iter(self.instances))]
        for number in set(self.call_of_place[addresses != instance.addresses].tolist()):
            for (step, target), node in zip(self._patched(number, context, arena, addresses), instance.nodes[number]):
                if isinstance(step, Step):  # Counters are temporaries, and move only with the arena.
                    graph_api.update_kernel_node(instance.handle, node, _parameters(step, target))
        instance.addresses = addresses
        self.instances[context, arena] = instance
        return instance

    def _build(self, context: int, arena: int, addresses: Integers) -> _Instance:
        nodes: list[list[int]] = [[] for _ in self.calls]
        with driver.outside_capture():
            graph, last = graph_api.new_graph(), None
            for number, own in enumerate(nodes):
                for step, target in self._patched(number, context, arena, addresses):
                    if isinstance(step, Step):
                        last = graph_api.add_kernel_node(graph, last, _parameters(step, target), bool(step.config))
                    else:
                        last = graph_api.add_memset_node(graph, last, target.value or 0, step.length, context)
                    own.append(last)
            return _Instance(graph, addresses, nodes)


def _parameters(step: Step, function: c_void_p) -> graph_api.KernelNode:
    grid, block = (step.blocks, 1, 1), (step.launch.threads, 1, 1)
    return graph_api.KernelNode(function, grid, block, step.launch.shared_bytes, addressof(step.addresses))
