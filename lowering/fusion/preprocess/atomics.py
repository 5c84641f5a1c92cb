"""Tiles the atomics that return the old values. Fusion may compute a value several times, so it cannot be left one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.builder import Builder, loop_body, new_axis
from tkdsl.ir.core import LoopAxis, Op, Range, Tensor, Value
from tkdsl.ir.ops.gather_scatter import updates_of
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.buffers import Scratch


def tile_atomic(atomic: Op, tiled: Sequence[bool], scratch: Scratch, outer: Sequence[LoopAxis] = ()) -> tuple[Op, Op]:
    """Returns a grid over the `tiled` axes, which stores the old values, and the load that then defines them."""
    result, place = atomic.result, atomic.location
    window = scratch.allocate(result.name or "old", result.dtype, result.shape, place, outer)
    axes = {i: new_axis(Range(0, size, None, True), "element") for i, size in enumerate(result.shape) if tiled[i]}
    origin: list[Size] = [axes[i].position.size if i in axes else 0 for i in range(result.rank)]
    sizes = {i: axis.tile_size.size for i, axis in axes.items() if axis.tile_size}
    extent = tuple(sizes.get(i, size) for i, size in enumerate(result.shape))
    builder = Builder(loop_body(list(axes.values())))
    builder.location = place
    memory, *arrays = atomic.operands
    parts = [builder.load(x, origin, extent) if x.rank else x for x in arrays]
    found = builder.value(
        "scatter", [memory, *parts], Tensor(result.dtype, extent), **atomic.attributes | {"extent": extent}
    )
    builder.append(replace(window, origin=window.locate(origin)).store(found, place))
    grid = Op("grid", [], {"ranges": tuple(axis.range for axis in axes.values())}, [], [builder.block], place)
    return grid, window.load(result, place)


def as_tile(atomic: Op) -> list[Op]:
    """Turns an atomic of a scalar into one of a tile with one element, which is the only kind that back ends have."""
    builder, (memory, *scalars) = Builder(), atomic.operands
    builder.location, count = atomic.location, len(updates_of(atomic))
    operands: list[Value] = [memory, *(builder.full((1,), x) for x in scalars[:count]), *scalars[count:]]
    found = builder.value("scatter", operands, operands[1].type, **atomic.attributes | {"extent": (1,)})
    builder.append(Op("arrange", [found], {"axes": ()}, atomic.results, location=atomic.location))
    return builder.block.ops
