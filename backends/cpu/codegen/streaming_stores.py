"""Non-temporal stores, for arrays that would not stay in cache. They save reading each line before it is replaced."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from tkdsl.backends.cpu.codegen.scope import Scope
from tkdsl.backends.cpu.codegen.windows import STREAM_ALIGNMENT, Window, is_one
from tkdsl.ir.core import Op, Shape
from tkdsl.ir.sizes import at_most
from tkdsl.lowering.cpu.queries import ACCESSES, accessed_tile
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.cpu.vectorize.loop_fusion import Nest

SHORTEST_STREAM = 1024  # bytes; a line that is only partly written costs far more than a whole one


def streamable_stores(grid: Op, machine: Machine) -> dict[Op, int]:
    """The stores to arrays that nothing else touches, and for each the bytes that the grid moves with an element.

    AArch64 cores detect such streams by themselves, and a matmul's stores are too small a part of its time.
    """
    if machine.is_arm or any(op.name == "dot" for op in grid.walk()):
        return {}
    accesses = [op for op in grid.walk() if op.name in ACCESSES]
    counts, moved = Counter(op.operands[0] for op in accesses), Counter[Shape]()
    for memory, shape in {(op.operands[0], accessed_tile(op).shape) for op in accesses}:
        moved[shape] += memory.dtype.itemsize
    return {op: moved[op.operands[1].shape] for op in accesses if op.name == "store" and counts[op.operands[0]] == 1}


def may_stream(store: Op, nest: Nest, lanes: int) -> bool:
    """Whether the nest writes a large tile row by row, with vectors that are wide enough."""
    itemsize = store.operands[0].dtype.itemsize
    is_long = not at_most(math.prod(nest.capacity) * itemsize, SHORTEST_STREAM - 1)
    return is_long and nest.reduced in ((), (nest.axis,)) and nest.unroll * lanes * itemsize % STREAM_ALIGNMENT == 0


def with_streaming(window: Window, store: Op, moved: int, nest: Nest, scope: Scope) -> Window:
    """The store's window, set to bypass the caches if the array is large and its rows are aligned and whole vectors."""
    code, memory, itemsize = scope.code, store.operands[0], window.dtype.itemsize
    if not is_one(window.strides[nest.axis]):
        return window
    extents = scope.extents(nest.extents, nest.capacity)
    run = length = code.index(extents[nest.axis])
    offsets = window.pointer.convert("ptrtoint", "i64")
    others = [axis for axis in range(len(extents)) if axis != nest.axis]
    for axis in others:
        offsets |= window.strides[axis] * itemsize
    if others:  # Adjacent rows make one stream.
        run = code.select(length.compare("eq", window.strides[others[-1]]), length * extents[others[-1]], length)
    misfit = offsets & STREAM_ALIGNMENT - 1 | length & nest.unroll * code.machine.lanes - 1
    is_large = code.index(math.prod(map(scope.size, memory.shape))) >= code.machine.largest_cached // moved
    return replace(window, streams=is_large & (run >= SHORTEST_STREAM // itemsize) & misfit.compare("eq", 0))
