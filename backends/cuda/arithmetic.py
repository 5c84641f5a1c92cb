"""Prints reductions and products."""

from __future__ import annotations

import math

from tkdsl.backends.cuda import prelude, scalars
from tkdsl.backends.cuda.accesses import held_coordinates, shared_address
from tkdsl.backends.cuda.digits import FIRST, Number, shared_offset, spread, times, total
from tkdsl.backends.cuda.emitter import Emitter, register_count
from tkdsl.backends.cuda.scalars import C_TYPES, grouped, literal
from tkdsl.ir.core import Op, Shared, Value
from tkdsl.ir.elementwise import REDUCTIONS
from tkdsl.ir.layouts import WARPGROUP
from tkdsl.ir.scheduled import layout_of
from tkdsl.lowering.gpu.products import COLUMNS, ROWS, instruction_columns, instruction_depth
from tkdsl.lowering.gpu.views import View


def reduce(out: Emitter, op: Op) -> None:
    """Over a thread's own registers."""
    source, dtype = op.operands[0], op.result.dtype
    axis, layout = op["axis"] if op.name == "partial" else op["axes"][0], layout_of(source)
    along = [digit.axis == axis for digit in layout.registers]
    variable, count = out.declare(op.result), register_count(op.result)
    length = layout.register_count // count
    with out.repeated(count) as i:
        folded = f"{variable}[{i}]" if op.result.rank else variable
        first = spread(i, layout.registers, [not a for a in along])
        out.line(f"{folded} = {out.element(source, first)};")
        if length > 1:
            other = out.element(source, first + spread(Number.counter("j", length), layout.registers, along))
            combined = scalars.elementwise(REDUCTIONS[op["kind"]].combine, [folded, other], dtype)
            out.line(f"UNROLLED for (int j = 1; j < {length}; ++j) {folded} = {combined};")


def across_lanes(out: Emitter, op: Op) -> None:
    source, combine = op.operands[0], REDUCTIONS[op["kind"]].combine
    variable = out.variables[op.result] = out.materialise(source, op.result.name or source.name)
    with out.repeated(register_count(source)) as i:
        own = f"{variable}[{i}]" if source.rank else variable
        for lanes in op["lanes"]:
            out.line(f"{own} = {scalars.elementwise(combine, [own, f'shuffle({own}, {lanes})'], source.dtype)};")


def rescale(out: Emitter, op: Op) -> None:
    tile, factor = op.operands
    variable, rows = out.materialise(tile, op.result.name or tile.name), View.of(factor).source
    out.variables[op.result] = variable
    moved = " || ".join(f"{out.element(rows, FIRST + i)} != 1.0f" for i in range(register_count(rows)))
    with out.braces(f"if (__any_sync(~0u, {moved}))"):
        out.each(register_count(tile), lambda i: f"{variable}[{i}] *= {out.element(factor, i)};")


def accumulator_for(out: Emitter, op: Op) -> str:
    if op.operands[2:]:
        out.variables[op.result] = out.materialise(op.operands[2], op.result.name or op.operands[2].name or "product")
        return out.variables[op.result]
    return out.declare(op.result, op.result.name or "product")


def dot(out: Emitter, op: Op) -> None:
    """Without tensor cores: each thread works out its own elements, from operands in shared memory."""
    a, b, *addend = op.operands
    layout, dtype, rank = layout_of(op.result), op.result.dtype, op.result.rank
    variable = accumulator_for(out, op)
    if not addend:
        out.assign(variable, op.result, lambda i: literal(0, dtype))

    def factor(tile: Value, summed: int, i: Number) -> str:
        assert isinstance(tile.type, Shared)
        parts = held_coordinates(out, tile.type, layout, i)
        for part, position in zip(parts, ("step", "0")):
            part[summed] = position
        return scalars.cast(f"*({C_TYPES[tile.dtype]}*)({shared_address(out, tile, *parts)})", tile.dtype, dtype)

    def statement(i: Number) -> str:
        product = scalars.elementwise("mul", [factor(a, rank - 1, i), factor(b, rank - 2, i)], dtype)
        return f"{variable}[{i}] = {scalars.elementwise('add', [f'{variable}[{i}]', product], dtype)};"

    with out.braces(f"ROLLED for (int step = 0; step < {a.shape[-1]}; ++step)"):
        out.each(layout.register_count, statement)


class _SharedOperand:
    """An operand of wgmma in shared memory. `outer` is its axis that is not summed over."""

    def __init__(self, out: Emitter, value: Value, outer: int, first: str) -> None:
        assert isinstance(value.type, Shared)
        self.tile, self.outer = value.type, outer
        layout = self.tile.layout
        self.transposed = layout.inner == outer
        self.name = out.names.fresh(f"{out.variables[value]}_desc")
        panel = layout.rows(self.tile.static_shape) * layout.swizzle if self.transposed else 16
        start = total([out.variables[value], self._offset(first, "0")])
        out.line(f"const uint64 {self.name} = descriptor<{layout.swizzle}, {panel}>({start});")

    def _offset(self, position: str, depth: str) -> str:
        return shared_offset(self.tile, (position, depth) if self.outer == 0 else (depth, position))

    def at(self, position: int, depth: str) -> str:
        offset = self._offset(str(position), depth)
        return self.name if offset == "0" else f"{self.name} + {grouped(offset)} / 16"


def mma(out: Emitter, op: Op) -> None:
    swapped, split = int(op["swapped"]), op["split"]
    a, b = op.operands[swapped], op.operands[1 - swapped]
    warpgroups = layout_of(op.result).thread_count // WARPGROUP
    shape, depth = op.result.type.static_shape, op.operands[0].type.static_shape[1]
    row_step = ROWS * (warpgroups if split == "rows" else 1)
    columns = shape[1 - swapped] // (warpgroups if split == "columns" else 1)
    group = "warpgroup" if warpgroups > 1 else "0"

    packed = None if isinstance(a.type, Shared) else out.in_words(a)
    accumulator = accumulator_for(out, op)
    left = None if packed else _SharedOperand(out, a, swapped, times(group, ROWS) if split == "rows" else "0")
    right = _SharedOperand(out, b, 1 - swapped, times(group, columns) if split == "columns" else "0")
    width = instruction_columns(
        columns, math.gcd(columns, right.tile.layout.swizzle // 2) if right.transposed else COLUMNS
    )
    wgmma = out.use(prelude.wgmma(width, a.dtype, b.dtype, left.transposed if left else None, right.transposed))
    per_register = 4 // a.dtype.itemsize
    pins = [accumulator] * bool(op.operands[2:]) + [packed] * bool(packed)
    out.line(" ".join([*(f"pin({name});" for name in pins), "wgmma_fence();"]))
    with out.braces(out.unrolled(depth, instruction_depth(a.dtype), "step")):
        for block, row in enumerate(range(0, shape[swapped], row_step)):
            first = (
                left.at(row, "step")
                if left
                else total([str(packed), str(block * depth // (2 * per_register)), f"step / {2 * per_register}"])
            )
            for column in range(0, columns, width):
                target = total([accumulator, str((block * columns + column) // 2)])
                accumulate = "true" if op.operands[2:] else "step > 0"
                out.call(wgmma, [target, first, right.at(column, "step"), accumulate])
    out.line("wgmma_commit();")


def mma_wait(out: Emitter, op: Op) -> None:
    finished = [value for value in op.operands if value.made_by("mma", "for") and value.dtype.itemsize == 4]
    out.line(" ".join([f"wgmma_wait<{op['pending']}>();", *(f"pin({out.variables[value]});" for value in finished)]))
