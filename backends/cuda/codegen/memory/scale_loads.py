"""Prints the loads of vectors, such as scales, that move along their array's rows in a loop of MMAs.

Each of a thread's rows gets a pointer and a length before the loop, so that an iteration only compares and indexes.
"""

from __future__ import annotations

from dataclasses import replace

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import coordinate
from tkdsl.backends.cuda.codegen.memory.loads_stores import Window, load_or_store
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, fits_int
from tkdsl.ir.core import Memory, Op
from tkdsl.ir.ops import replaced, window_axes
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.ir.sizes import symbols
from tkdsl.lowering.gpu.memory.accesses import is_held
from tkdsl.lowering.gpu.scheduler.footprint import SPARE_REGISTERS

ROW_REGISTERS = 3  # a pointer and a length


def _spare_registers(out: Emitter, loop: Op) -> int:
    mmas = [op for op in loop.body.ops if op.name == "mma"]
    if not (out.role and mmas):
        return 0
    tiles = [
        *loop.carried,
        *(x for op in mmas for x in op.multiplicands),
        *(x.result for x in mmas if not x.accumulator),
    ]
    return out.role.registers - SPARE_REGISTERS - sum(register_count(x) * x.dtype.itemsize // 4 for x in tiles)


def _moving_axis(load: Op, loop: Op) -> int | None:
    """The contiguous axis of the array, if the loop changes nothing of the load but its one position along that."""
    memory, varying = load.operands[0].type, set(loop.body.defined())
    if not isinstance(memory, Memory) or (inner := memory.contiguous) is None or inner in window_axes(load):
        return None
    others = [*replaced(load["origin"], inner, 0), *(size or 0 for size in load["extent"])]
    is_steady = all(varying.isdisjoint(symbols(size)) for size in others) and not is_held(load.operands[0])
    return inner if is_steady and fits_int(load["origin"][inner]) and fits_int(memory.shape[inner]) else None


def hoist_before(out: Emitter, loop: Op) -> None:
    spare = _spare_registers(out, loop)
    for op in (op for op in loop.body.ops if op.name == "load" and op.result.rank):
        memory, layout, count = op.operands[0], layout_of(op.result), register_count(op.result)
        if count * ROW_REGISTERS > spare or (inner := _moving_axis(op, loop)) is None:
            continue
        spare -= count * ROW_REGISTERS
        origin, axes = replaced(op["origin"], inner, 0), range(op.result.rank)
        from_start = replace(op, attributes=op.attributes | {"origin": origin}, results=[])
        window = Window(out, from_start, op.result.type.static_shape)
        rows = out.row_pointers[op] = out.names.fresh(f"{memory.name or 'source'}_rows")
        out.line(f"HoistedRow<{C_TYPES[memory.dtype]}> {rows}[{count}];")
        with out.braces():
            check = window.start_at([out.thread_offset(layout, axis) for axis in axes])
            with out.repeated(count) as i:
                offsets = [str(coordinate(i, layout.registers, axis)) for axis in axes]
                length = f"{check(offsets, 1)[0] or 'true'} ? {out.size(memory.shape[inner])} : 0"
                out.call(f"{rows}[{i}].set", [f"tile_ptr + {window.distance(offsets)}", length])


def load(out: Emitter, op: Op) -> None:
    if not (rows := out.row_pointers.get(op)):
        return load_or_store(out, op)
    position = out.size(op["origin"][getattr(op.operands[0].type, "contiguous", 0)])
    return out.assign(out.declare(op.result), op.result, lambda i: f"{rows}[{i}].at({position})")
