"""The threads that share a launch, and their scratch memory."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from typing import Any

import numpy as np

from tkdsl.backends import cache
from tkdsl.backends.cpu import native
from tkdsl.errors import ArgumentError

POOL_BYTES = 1024
MOST_THREADS = 1024
MOST_SCRATCH_KEPT = 16 << 20  # bytes for each thread; more than this is given back after the call
ALIGNMENT = 4096

# A thread inherits the affinity of the one that starts it, so each set of processors has a pool of its own.
_pools: dict[frozenset[int], int] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # the child has none of their threads


def _processors() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def thread_count() -> int:
    """`TKDSL_NUM_THREADS`, or the number of processors that the calling thread may run on."""
    if not (setting := os.environ.get("TKDSL_NUM_THREADS", "").strip()):
        return len(_processors())
    if not (setting.isdecimal() and 1 <= int(setting[:9]) <= MOST_THREADS):
        raise ArgumentError(f"TKDSL_NUM_THREADS is {setting!r}", hint=f"set it to a number from 1 to {MOST_THREADS}")
    return int(setting)


def pool() -> int:
    """The address of a pool. It starts threads when a launch first needs them, and lasts as long as the process."""
    processors = _processors()
    if processors not in _pools:
        calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
        if not (address := calloc(POOL_BYTES, 1)):
            raise MemoryError("no memory for a thread pool")
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_pool_library()["prepare"])(address)
        _pools.setdefault(processors, address)
    return _pools[processors]


@functools.cache
def _pool_library() -> native.Library:
    def build() -> bytes:
        from tkdsl.backends.cpu.pool_code import compile_pool

        return compile_pool(native.host())

    parts = native.host(), native.VERSION, cache.compiler_version("backends/cpu")
    library = native.Library(cache.cached("pool", parts, build), "prepare")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # threads sleep inside it until the process ends
    return library


class _Scratch(threading.local):
    """One block for each Python thread that calls kernels, cut into a part for each thread of a launch."""

    nbytes = 0
    block: tuple[int, Any] = 0, None

    def reserve(self, nbytes_each: int, threads: int) -> tuple[int, Any]:
        """An address, and the object that keeps it valid."""
        nbytes = nbytes_each * threads
        if nbytes <= self.nbytes:
            return self.block
        array = np.empty(nbytes + ALIGNMENT, np.uint8)
        block = -(-array.ctypes.data // ALIGNMENT) * ALIGNMENT, array
        if nbytes_each <= MOST_SCRATCH_KEPT:
            self.nbytes, self.block = nbytes, block
        return block


scratch = _Scratch()
