"""A graph of kernel calls is one replay of a CUDA graph."""

import numpy as np
import pytest

import tkdsl as tk
from tkdsl.backends.graphs import Gpu
from tkdsl.runtime.backends import find_backend
from tkdsl.runtime.graphs.callees import Callee, Layout
from tkdsl.runtime.graphs.graph import Graph, Node, Place

STREAM, LAYERS = 0x70, 3


def centred(x):
    """Two launches, of which the second is a dependent one."""
    out = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        out[t] = x[t] * 2
    again = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        again[t] = out[t] - out[0] + 1
    return again


@pytest.fixture
def run(gpu):
    """Applies the kernel three times, through two temporaries."""
    arenas = {}

    def allocate(nbytes):
        if nbytes not in arenas:
            raw = np.zeros(nbytes + 256, np.uint8)
            arenas[nbytes] = gpu.hold(raw[-raw.ctypes.data % 256 :][:nbytes])
        return None, arenas[nbytes].ctypes.data

    def signature(n):
        return [Layout(tk.float32, (n,), (1,))], [((n,), tk.float32)]

    callee = Callee(tk.kernel(centred), {}, signature, find_backend("cuda").for_device(0))
    nodes = [Node(callee, (0,), [Place(a, 0), Place(b, 0)]) for a, b in ((0, 2), (2, 3), (3, 1))]
    graph = Graph(nodes, 2, [1, 1], lambda n: (0, 4 * n), [40], Gpu(0, lambda: STREAM, allocate))

    def call(x, out):
        gpu.history.clear()
        x[:] = np.random.default_rng(len(gpu.launches)).integers(0, 9, len(x))
        graph.run((len(x),), [gpu.hold(x).ctypes.data, gpu.hold(out).ctypes.data])
        np.testing.assert_array_equal(out, (x - x[0]) * 2**LAYERS + 1)
        return [event for event, _ in gpu.history if event != "load"]

    return call


def vectors(count, length=40):
    return [np.zeros(length, np.float32) for _ in range(count)]


def test_sizes_that_recur_are_replayed_and_only_the_nodes_of_moved_arrays_are_updated(gpu, run):
    x, out, other = vectors(3)
    assert run(x, out) == ["launch"] * 2 * LAYERS
    assert run(x, out) == ["instantiate", "replay"]
    assert run(x, out) == ["replay"]
    assert run(x, other) == ["update", "update", "replay"]
    assert [launch.dependent for launch in gpu.launches] == [False, True] * LAYERS * 4
    assert run(*vectors(2, 44)) == ["launch"] * 2 * LAYERS and not gpu.contexts


def test_a_stream_that_is_being_captured_gets_the_launches_themselves(gpu, run):
    gpu.capturing.add(STREAM)
    arrays = vectors(2)
    assert run(*arrays) == run(*arrays) == ["launch"] * 2 * LAYERS


def test_an_array_that_is_not_aligned_gets_its_own_plan(run):
    x, out = vectors(2)
    assert run(x, out) == run(np.zeros(41, np.float32)[1:], out) == ["launch"] * 2 * LAYERS
