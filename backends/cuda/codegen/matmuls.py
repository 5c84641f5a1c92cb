"""Prints matmuls: as scalar FMAs, as `wgmma`, or as `ldmatrix` and `mma.sync`."""

from __future__ import annotations

import math
from collections.abc import Callable

from tkdsl.backends.cuda.codegen import prelude, scalars
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import (
    Number,
    shared_offset,
    squeeze,
    times,
    total,
)
from tkdsl.backends.cuda.codegen.memory.loads_stores import move_shared, shared_address
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, grouped, literal
from tkdsl.ir.core import Op, Shared, Value
from tkdsl.ir.layouts import WARPGROUP, Digit, Layout
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.gpu.layouts.bank_conflicts import scalar_fragment
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.instructions import MMA_SYNC, WGMMA, instruction_of
from tkdsl.lowering.gpu.mma.partition import MmaPartition

MOST_HOISTED = 8  # steps along K, each of which takes four of the 63 uniform registers


def accumulator_of(out: Emitter, op: Op) -> str:
    if op.accumulator:
        out.variables[op.result] = out.materialise(op.accumulator, op.result.name or op.accumulator.name or "acc")
        return out.variables[op.result]
    return out.declare(op.result, op.result.name or "acc")


def dot(out: Emitter, op: Op) -> None:
    """Without tensor cores: each thread works out its own elements, from operands in shared memory.

    It takes several steps along the summed axis at once, so that an operand in either order is read in vectors.
    """
    layout, dtype, rank = layout_of(op.result), op.result.dtype, op.result.rank
    variable = accumulator_of(out, op)
    if not op.accumulator:
        out.assign(variable, op.result, lambda i: literal(0, dtype))

    depth, steps = op.operands[0].type.static_shape[-1], scalar_fragment(op, 0)[1]

    def fragment(side: int, stem: str) -> Callable[[Number, Number], str]:
        """Loads what the thread needs of an operand for these steps. Gives its factor for a register and a step."""
        tile, summed = op.operands[side], rank - 1 - side
        held, name = scalar_fragment(op, side)[0], out.names.fresh(stem)
        out.line(f"{C_TYPES[tile.dtype]} {name}[{held.register_count}];")
        move_shared(out, tile, held, name, stores=False, origin=replaced(["0"] * rank, summed, "step"))
        kept = [digit.axis != summed for digit in layout.registers]
        return lambda i, j: scalars.cast(f"{name}[{squeeze(i, layout.registers, kept) * steps + j}]", tile.dtype, dtype)

    with out.braces(f"ROLLED for (int step = 0; step < {depth}; step += {steps})"):
        left, right = fragment(0, "left"), fragment(1, "right")
        with out.repeated(layout.register_count) as i, out.repeated(steps, name="j") as j:
            out.line(f"{variable}[{i}] = {scalars.multiply_add(left(i, j), right(i, j), f'{variable}[{i}]', dtype)};")


class _SharedOperand:
    """The matrix descriptor of a `wgmma` operand in shared memory. `outer` is its M or N axis."""

    def __init__(self, out: Emitter, value: Value, outer: int, first: str, is_hoisted: bool, zero: str) -> None:
        assert isinstance(value.type, Shared)
        self.tile, self.outer = value.type, outer
        layout = self.tile.layout
        self.transposed = layout.inner == outer
        self.name = out.names.fresh(f"{out.variables[value]}_desc")
        panel = layout.rows(self.tile.static_shape) * layout.swizzle if self.transposed else 16
        tile, own = out.variables[value], self._offset(first, "0")
        start = total([tile, own])
        if zero and Arranged.of(value).source not in out.first_slots:
            start = f"{start}, {zero}"
        elif not is_hoisted:
            fixed = out.first_slots.get(Arranged.of(value).source, 0)
            start = f"{total([str(fixed), own])}, opaque(unsigned({tile}) - {fixed})"
        out.line(f"const uint64 {self.name} = descriptor<{layout.swizzle}, {panel}>({start});")

    def _offset(self, position: str, depth: str) -> str:
        return shared_offset(self.tile, (position, depth) if self.outer == 0 else (depth, position))

    def at(self, position: int, depth: str) -> str:
        offset = self._offset(str(position), depth)
        return self.name if offset == "0" else f"{self.name} + {grouped(offset)} / 16"


class Partition:
    """A matmul as the instruction sees it. `row` and `column` are the axes of the result that are its M and its N."""

    def __init__(self, op: Op) -> None:
        mma, plan, shape = instruction_of(op), MmaPartition(op["split"], op["swapped"]), op.result.type.static_shape
        self.row, self.column = int(plan.swapped), int(not plan.swapped)
        self.a, self.b = op.multiplicands[self.row], op.multiplicands[self.column]
        self.warpgroups = layout_of(op.result).thread_count // WARPGROUP
        self.rows, self.row_step = shape[self.row], plan.row_step(mma, self.warpgroups)
        self.columns = plan.columns_each(shape, self.warpgroups)  # of one warpgroup
        self.depth = op.multiplicands[0].type.static_shape[1]
        # How the warps of a warpgroup, and then the warpgroups, lie along the rows of A and the columns of B.
        rows, copies = Digit(self.row, self.warpgroups, mma.warpgroup_rows), Digit(None, self.warpgroups, 0)
        columns = Digit(self.column, self.warpgroups, self.columns)
        self.warps_of_a = [Digit(self.row, 4, MMA_SYNC.rows), rows if plan.split == "rows" else copies]
        self.warps_of_b = [Digit(None, 4, 0), columns if plan.split == "columns" else copies]


def mma(out: Emitter, op: Op) -> None:
    part = Partition(op)
    packed = None if isinstance(part.a.type, Shared) else out.in_words(part.a)  # A's fragment, if it is in registers
    _MMA_PRINTERS[instruction_of(op)](out, op, part, packed, accumulator_of(out, op))


def _changing_zero(out: Emitter, op: Op) -> str:
    """The high bits of a slot's address, if the loop has one. ptxas cannot hoist what depends on them.

    A loop that adds a product to memory reads its fixed operands along both axes: too many descriptors to keep.
    """
    moving = (tile for tile in out.first_slots if out.home[tile] is out.home[op.result])
    return next((f"opaque(unsigned({out.variables[tile]})) >> 24" for tile in moving), "")


def descriptors(out: Emitter, op: Op, part: Partition) -> tuple[_SharedOperand | None, _SharedOperand, int]:
    """Those of a `wgmma`'s A, unless it is in registers, and of its B; and the columns of one instruction."""
    a, b, split, warpgroups, columns, depth = part.a, part.b, op["split"], part.warpgroups, part.columns, part.depth
    group = "warpgroup" if warpgroups > 1 else "0"

    # The descriptors of an operand that stays put leave its loop, if the uniform registers can hold them all.
    sources = [Arranged.of(x).source for x in op.multiplicands if isinstance(x.type, Shared)]
    has_room = depth <= MOST_HOISTED * WGMMA.depth(a.dtype)
    hoists = has_room and any(x not in out.first_slots for x in sources)
    zero = _changing_zero(out, op) if "adds_along" in out.grid.attributes else ""
    first_row = times(group, WGMMA.rows) if split == "rows" else "0"
    left = _SharedOperand(out, a, part.row, first_row, hoists, zero) if isinstance(a.type, Shared) else None
    right = _SharedOperand(out, b, part.column, times(group, columns) if split == "columns" else "0", hoists, zero)
    unit = math.gcd(columns, right.tile.layout.swizzle // 2) if right.transposed else WGMMA.column_step
    return left, right, WGMMA.columns(columns, warpgroups, unit)


def _wgmma(out: Emitter, op: Op, part: Partition, packed: str | None, accumulator: str) -> None:
    a, b, columns, depth = part.a, part.b, part.columns, part.depth
    left, right, width = descriptors(out, op, part)
    wgmma = out.use(prelude.wgmma(width, a.dtype, b.dtype, left.transposed if left else None, right.transposed))
    per_register = 4 // a.dtype.itemsize
    fenced = [name for name in (op.accumulator and accumulator, packed) if name]
    out.line(" ".join([*(f"fence_operands({name});" for name in fenced), "wgmma_fence();"]))
    with out.braces(out.unrolled(depth, WGMMA.depth(a.dtype), "step")):
        for block, row in enumerate(range(0, part.rows, part.row_step)):
            fragment = total([str(packed), str(block * depth // (2 * per_register)), f"step / {2 * per_register}"])
            first = left.at(row, "step") if left else fragment
            for column in range(0, columns, width):
                target = total([accumulator, str((block * columns + column) // 2)])
                accumulate = "true" if op.accumulator else "step > 0"
                out.call(wgmma, [target, first, right.at(column, "step"), accumulate])
    out.line("wgmma_commit();")


def mma_wait(out: Emitter, op: Op) -> None:
    finished = [value for value in op.operands if value.made_by("mma", "for") and value.dtype.itemsize == 4]
    fences = (f"fence_operands({out.variables[value]});" for value in finished)
    out.line(" ".join([f"wgmma_wait<{op['pending']}>();", *fences]))


def fragment_loader(out: Emitter, tile: Value, outer: int, blocks: list[int], warps: list[Digit]) -> Callable[..., str]:
    """`ldmatrix.x4` of 16 rows of 32 bytes. `blocks` gives the axes along which the second and third matrices lie."""
    assert isinstance(tile.type, Shared)
    inner = tile.type.layout.inner
    sizes = [8 if axis == outer else MMA_SYNC.depth(tile.dtype) // 2 for axis in blocks]
    halves = Digit(blocks[0], 2, sizes[0]), Digit(blocks[1], 2, sizes[1] * blocks.count(blocks[1]))
    rows = Layout.of([], [Digit(int(not inner), 8, 1), *halves, *warps])
    # Each lane supplies the address of one matrix row.
    own = [out.thread_offset(rows, axis) for axis in (0, 1)]

    def load(registers: str, position: str, step: str = "step") -> str:
        address = shared_address(out, tile, own, (position, step) if outer == 0 else (step, position))
        return f"{'ldmatrix_trans' if inner == outer else 'ldmatrix'}({registers}, {address});"

    return load


def _mma_sync(out: Emitter, op: Op, part: Partition, packed: str | None, accumulator: str) -> None:
    a, b, columns, depth = part.a, part.b, part.columns, part.depth
    row, column, blocks = part.row, part.column, part.rows // part.row_step

    if not op.accumulator:
        out.assign(accumulator, op.result, lambda i: "0")
    load_b = fragment_loader(out, b, column, [row, column], part.warps_of_b)
    multiply = out.use(prelude.mma(a.dtype, b.dtype))
    with out.braces(out.unrolled(depth, MMA_SYNC.depth(a.dtype), "step")):
        left, right = out.names.fresh("left"), out.names.fresh("right")
        fragment = f"{left}[i]"
        if packed:
            fragment = f"{packed} + i * {depth * a.dtype.itemsize // 8} + step / {8 // a.dtype.itemsize}"
        else:
            load_a = fragment_loader(out, a, row, [row, column], part.warps_of_a)
            out.line(f"unsigned {left}[{blocks}][4];")
            out.line(f"{out.unrolled(blocks)} {load_a(fragment, f'i * {part.row_step}')}")
        with out.braces(out.unrolled(columns, MMA_SYNC.column_step, "j")):
            out.line(f"unsigned {right}[4];")
            out.line(load_b(right, "j"))
            with out.braces(out.unrolled(blocks)):
                for half in (0, 1):
                    target = total([accumulator, f"i * {columns // 2}", "j / 2", str(4 * half)])
                    out.line(f"{multiply}({target}, {fragment}, {total([right, str(2 * half)])});")


_MMA_PRINTERS = {WGMMA: _wgmma, MMA_SYNC: _mma_sync}
