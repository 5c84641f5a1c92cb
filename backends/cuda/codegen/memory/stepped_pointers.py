"""Strength reduction: an access that a loop moves by a run-time stride steps a pointer, and multiplies nothing.

The compiler does not do this for 64-bit strides. The copies of an access in an unrolled loop share one pointer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import times
from tkdsl.backends.cuda.codegen.memory.loads_stores import Window
from tkdsl.ir.core import MATMULS, Op
from tkdsl.ir.ops import replaced, window_axes
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.ir.sizes import constant, substitute, symbols, terms
from tkdsl.lowering.gpu.memory.accesses import is_held, moved_tile


def _walks(loop: Op) -> list[tuple[int, list[Op]]]:
    """The accesses that differ only by a constant along the one axis that the loop moves them on, with that axis."""
    position, varying = loop.axes[0].position, set(loop.body.defined())
    found = defaultdict[Hashable, list[Op]](list)
    axes: dict[Hashable, int] = {}
    for op in (op for op in loop.body.ops if op.name in ("load", "store") and not is_held(op.operands[0])):
        moving = [axis for axis, start in enumerate(op["origin"]) if not varying.isdisjoint(symbols(start))]
        if len(moving) != 1 or op.operands[0].shape[moving[0]] == 1:
            continue
        start = op["origin"][moving[0]]
        is_linear = varying.isdisjoint(symbols(start - position.size * dict(terms(start)).get(position, 0)))
        if is_linear and moving[0] != getattr(op.operands[0].type, "contiguous", None):
            origin = replaced(op["origin"], moving[0], start - constant(start))
            key = op.operands[0], origin, *window_axes(op), layout_of(moved_tile(op))
            found[key].append(op)
            axes[key] = moving[0]
    return [(axes[key], accesses) for key, accesses in found.items()]


def declare_pointers(out: Emitter, loop: Op) -> None:
    """Beside MMAs, no registers are spare for this."""
    has_mmas = any(op.name in (*MATMULS, "tensor_mma") for op in out.grid.walk())
    if has_mmas or any(op.name == "for" for op in loop.body.walk()):
        return
    ((span, position, _),) = loop.axes
    for axis, accesses in _walks(loop):
        first, memory, tile = accesses[0], accesses[0].operands[0], moved_tile(accesses[0])
        origin = [substitute(start, {position: span.start}) for start in first["origin"]]
        own = [out.thread_offset(layout_of(tile), i) for i in range(tile.rank)]
        name = out.names.fresh(f"{memory.name or 'result'}_ptr")
        at_start = Op(first.name, first.operands, first.attributes | {"origin": origin}, [])
        out.line(f"auto* {name} = {Window(out, at_start, tile.type.static_shape).address(origin, own)};")
        places = [constant(op["origin"][axis]) for op in accesses]
        places.append(places[0] + dict(terms(first["origin"][axis]))[position] * (span.step or 1))
        for op, here, following in zip(accesses, places, places[1:]):
            out.stepped[op] = f"post_increment({name}, {times(out.stride(memory, axis), following - here)})"
