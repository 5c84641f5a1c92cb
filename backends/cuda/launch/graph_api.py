"""The driver's calls for building a CUDA graph that is one chain of nodes."""

from __future__ import annotations

import contextlib
import ctypes
from ctypes import byref, c_size_t, c_uint, c_uint8, c_uint64, c_void_p

from tkdsl.backends.cuda.launch import driver
from tkdsl.errors import BackendError

# The node waits only until the one before has called `griddepcontrol.launch_dependents`: its port, and the edge's type.
_PROGRAMMATIC_EDGE = (c_uint8 * 8)(1, 0, 1)


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("unused", c_void_p * 3),
    )


class _MemsetNode(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("element_bytes", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


def new_graph() -> int:
    return driver.query("cuGraphCreate", c_void_p, 0)


def _after(node: int | None) -> tuple[object, int]:
    return (byref(c_void_p(node)), 1) if node else (None, 0)


def add_kernel_node(graph: int, last: int | None, kernel: KernelNode, is_dependent_launch: bool) -> int:
    ordinary = _after(None if is_dependent_launch else last)
    node = driver.query("cuGraphAddKernelNode_v2", c_void_p, graph, *ordinary, byref(kernel))
    if is_dependent_launch:  # The drivers that make such launches all have this function, but older ones do not.
        ends, add = (byref(c_void_p(last)), byref(c_void_p(node))), driver.unchecked("cuGraphAddDependencies_v2")
        if status := add(c_void_p(graph), *ends, _PROGRAMMATIC_EDGE, c_size_t(1)):
            raise driver.failure("cuGraphAddDependencies_v2", status)
    return node


def add_memset_node(graph: int, last: int | None, address: int, counters: int, context: int) -> int:
    zeros = _MemsetNode(address, 0, 0, 4, counters, 1)
    return driver.query("cuGraphAddMemsetNode", c_void_p, graph, *_after(last), byref(zeros), context)


def instantiate(graph: int) -> int:
    return driver.query("cuGraphInstantiateWithFlags", c_void_p, graph, 0)


def update_kernel_node(instance: int, node: int, kernel: KernelNode) -> None:
    """For later launches only: those that are already queued keep their parameters."""
    driver.call("cuGraphExecKernelNodeSetParams_v2", instance, node, byref(kernel))


def destroy(graph: int, instance: int) -> None:
    """The driver lets a running instance finish first. Its context may be gone, and then so is the graph."""
    with contextlib.suppress(BackendError), driver.outside_capture():
        driver.call("cuGraphExecDestroy", instance)
        driver.call("cuGraphDestroy", graph)
