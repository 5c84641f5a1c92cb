"""Queries about a load, store, gather or scatter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tkdsl.ir.core import Block, Memory, Op, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.ops import OPS, Effect, window_axes
from tkdsl.ir.sizes import Size, at_most, divisor

MOST_TMA_AXES = 5
LONGEST_TMA_AXIS = 1 << 30  # coordinates are 32-bit


def suits_tma(memory: Memory, origin: Sequence[Size], inner: int) -> bool:
    return (
        memory.aligned
        and memory.contiguous == inner
        and memory.rank <= MOST_TMA_AXES
        and all(at_most(size, LONGEST_TMA_AXIS) for size in memory.shape)
        and divisor(origin[inner]) * memory.dtype.itemsize % VECTOR_BYTES == 0
    )


def is_access(op: Op) -> bool:
    return OPS[op.name].effect in (Effect.READ, Effect.WRITE)


def is_held(memory: Value | None) -> bool:
    """Whether an array is in shared memory, not in global memory."""
    return bool(memory and memory.made_by("alloc_shared"))


def has_vector_atomics(access: Op) -> bool:
    """Whether one instruction can do this atomic update for a vector of neighbours, from sm_90 on."""
    dtype = access.operands[0].dtype
    return (
        not access.results and access.attributes.get("combine") == "add" and dtype.is_float and dtype.itemsize in (2, 4)
    )


def moved_tile(access: Op) -> Value:
    return access.result if access.results else access.operands[1]


def long_axes(tile: Value) -> list[int]:
    """The axes whose size is not 1. A vector has one and a matrix two, whatever their rank."""
    return [axis for axis, size in enumerate(tile.shape) if size != 1]


def contiguous_axis(access: Op) -> int | None:
    """The axis of a loaded or stored tile along which memory is contiguous."""
    if "along" in access.attributes:
        along: int | None = access["along"]
        return along
    memory, axes = access.operands[0].type, window_axes(access)
    assert isinstance(memory, Memory)
    return axes.index(memory.contiguous) if memory.contiguous in axes else None


def outside_loops(block: Block) -> Iterator[Op]:
    """The ops of a block and of its branches, without the bodies of its loops but for those over a tile's slices."""
    for op in block.ops:
        yield op
        for region in op.regions if not op.axes or "slices" in op.attributes else ():
            yield from outside_loops(region)
