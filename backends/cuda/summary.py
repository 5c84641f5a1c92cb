"""Says in words what a module takes, assumes and does: for the head of the `.cu` file, and for the report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tkdsl.backends.cuda.launch import plan
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Memory, Op, Shared, Value
from tkdsl.ir.layouts import WARP, XorSharedLayout
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.counters import counters_in
from tkdsl.ir.ops.scheduled import SHARED_MEMORY, TENSOR_MEMORY, layout_of
from tkdsl.ir.ops.tile_scheduler import tile_axes
from tkdsl.ir.sizes import Size, as_symbol, bounds, spell
from tkdsl.lowering.gpu.memory.tma_store import STAGE_BYTES
from tkdsl.lowering.schedule import Schedule


def _typed(value: Value) -> str:
    return value.dtype.short + (f"[{', '.join(map(_size, value.shape))}]" if isinstance(value.type, Memory) else "")


def _size(size: Size) -> str:
    return spell(size, lambda symbol: symbol.name)


def signature(function: Function) -> str:
    results = ", ".join(map(_typed, function.body.yielded))
    parameters = ", ".join(f"{value.name}: {_typed(value)}" for value in function.parameters)
    return f"{function.name}({parameters})" + (f" -> {results}" if results else "")


def assumed(function: Function, assumptions: Assumptions) -> Iterator[str]:
    allocated = [op.result for op in function.body.walk() if op.name == "alloc"]
    alike: dict[str, list[str]] = {}
    for value in (*function.parameters, *allocated):
        if isinstance(type := value.type, Memory) and type.contiguous is not None:
            facts = f"axis {type.contiguous - type.rank} is contiguous"
            if type.aligned:
                facts += "; not empty; the base and other strides are multiples of 16 bytes"
            alike.setdefault(facts, []).append(value.name or "the result")
    yield from (f"{', '.join(dict.fromkeys(names))}: {facts}" for facts, names in alike.items())
    written = written_memory(function.body)
    yield from (f"{value.name} overlaps no other argument" for value in function.parameters if value in written)
    by_limit: dict[float, list[str]] = {}
    for size in function.sizes:
        by_limit.setdefault(bounds(size.size)[1], []).append(size.name)
    yield from (f"{', '.join(names)} <= {limit:.0f}" for limit, names in by_limit.items())
    if not assumptions.for_call:  # a call's guards hold the sizes of that one call, and the runtime checks them
        yield from map(str, assumptions.guards)
    messages = dict.fromkeys(op["message"] for op in function.checks.ops if op.name == "assert")
    yield from (message.removeprefix("assertion failed: ") for message in messages)


def _tile(tile: Shared) -> str:
    text, layout = f"{tile.dtype.short}{list(tile.shape)}", tile.layout
    if isinstance(layout, XorSharedLayout):
        return f"{text} (fitted swizzle)" if layout.flips else text
    return f"{text} ({layout.swizzle}-byte swizzle)" if layout.swizzle else text


def memory_map(grid: Op) -> list[dict[str, Any]]:
    rings = (c for c in grid["channels"] if c.space == SHARED_MEMORY)
    regions: list[tuple[int, int, str, Iterable[Any]]] = [
        (c.offset, c.depth * c.slot_size, f"{c.name}: {c.depth} x", map(c.stored, range(len(c.tiles)))) for c in rings
    ]
    staged = ((op["offset"], op.result) for op in grid.walk() if op.name == "store_shared")
    regions += [(offset, tile.type.nbytes, f"{tile.name or 'staged'}:", [tile.type]) for offset, tile in staged]
    held = ((op["offset"], op.result) for op in grid.walk() if op.name == "alloc_shared")
    regions += [(offset, x.type.nbytes, f"{x.name}:", [Shared(x.dtype, x.shape)]) for offset, x in held]
    described = {(offset, size, f"{label} {' + '.join(map(_tile, tiles))}") for offset, size, label, tiles in regions}
    for op in (op for op in grid.walk() if op.name == "tma_store"):
        size = layout_of(op.operands[1]).thread_count // WARP * op["buffers"] * STAGE_BYTES
        described.add((op["offset"], size, f"TMA store buffers: {op['buffers']} for each warp"))
    if (channels := grid["channels"]) and channels[0].barriers is not None:
        described.add((channels[0].barriers, grid["shared_bytes"] - channels[0].barriers, "barriers"))
    return [{"offset": offset, "bytes": size, "holds": holds} for offset, size, holds in sorted(described)]


def roles(grid: Op) -> list[str]:
    listed = [role for op in grid.body.ops if op.name == "roles" for role in op["roles"]]
    return [
        f"{r.name}: threads {r.first_thread} to {r.first_thread + r.threads - 1}, {r.registers} registers each"
        for r in listed
    ]


def describe_launch(grid: Op, launch: plan.Launch, schedule: Schedule) -> Iterator[str]:
    yield f"{launch.entry}: {launch.threads} threads and {launch.shared_bytes} bytes of dynamic shared memory per block"
    persistent = grid["rasterization"].blocks
    yield f"  blocks    {_count(grid)}" + (f", but at most {persistent}" if persistent else "")
    if launch.dependent:
        yield "  launch    waits for the call's earlier launches itself, so it may be a programmatic dependent launch"
    for counters in counters_in(grid):
        yield f"  counters  {counters.name}: {_size(counters.shape[0])} words, which must be zero at each start"
    yield f"  schedule  {schedule}"
    yield from (f"  role      {role}" for role in roles(grid))
    for parameter in (p for p in launch.parameters if isinstance(p, plan.TensorMap)):
        box = f"axes {list(parameter.order)}, box {list(parameter.box)}, {parameter.swizzle}-byte swizzle"
        yield f"  TMA map   {parameter.memory.name or 'the result'}: {box}"
    for region in memory_map(grid):
        yield f"  shared    {region['offset']:>6} + {region['bytes']:<6} {region['holds']}"
    for c in (c for c in grid["channels"] if c.space == TENSOR_MEMORY):
        holds = f"{c.name}: {c.depth} x {_tile(c.tiles[0])}"
        yield f"  tensor    {c.offset:>6} + {c.depth * c.slot_size:<6} columns for {holds}"


def _count(grid: Op) -> str:
    def count(length: Size, step: int | None) -> str:
        text = _size(length) if isinstance(length, int) or as_symbol(length) else f"({_size(length)})"
        return text if step == 1 else f"ceil({text} / {step})"

    order, spans = grid["rasterization"], [axis.range for axis in tile_axes(grid)]
    steps = [(span.step or 1) * (order.cluster if i == order.cluster_axis else 1) for i, span in enumerate(spans)]
    factors = [count(span.stop - span.start, step) for span, step in zip(spans, steps)]
    if order.cluster > 1:
        factors.append(str(order.cluster))
    if order.streamed:
        factors.append(str(order.split))
    return " * ".join(factors) or "1"
