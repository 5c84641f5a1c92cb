"""Prints products for tensor cores that work one warp at a time: `ldmatrix` and `mma.sync`."""

from __future__ import annotations

from collections.abc import Callable

from tkdsl.backends.cuda import prelude
from tkdsl.backends.cuda.accesses import shared_address
from tkdsl.backends.cuda.arithmetic import accumulator_for
from tkdsl.backends.cuda.digits import total
from tkdsl.backends.cuda.emitter import Emitter
from tkdsl.ir.core import Op, Shared, Value
from tkdsl.ir.layouts import WARPGROUP, Digit, Layout
from tkdsl.ir.scheduled import layout_of
from tkdsl.lowering.gpu.products import ROWS, instruction_depth


def _loader(out: Emitter, tile: Value, outer: int, blocks: list[int], warps: list[Digit]) -> Callable[[str, str], str]:
    """Loads 16 rows of 32 bytes as four matrices; `blocks` says along which axis the second lies, and then the third.

    Each lane gives the address of one matrix row.
    """
    assert isinstance(tile.type, Shared)
    inner = tile.type.layout.inner
    halves = (Digit(axis, 2, 8 if axis == outer else instruction_depth(tile.dtype) // 2) for axis in blocks)
    rows = Layout.of([], [Digit(int(not inner), 8, 1), *halves, *warps])
    own = [out.thread_part(rows, axis) for axis in (0, 1)]

    def load(registers: str, position: str) -> str:
        address = shared_address(out, tile, own, (position, "step") if outer == 0 else ("step", position))
        return f"load_matrices{'_transposed' * (inner == outer)}({registers}, {address});"

    return load


def warp_mma(out: Emitter, op: Op) -> None:
    row, split = int(op["swapped"]), op["split"]
    column = 1 - row
    a, b = op.operands[row], op.operands[column]
    warpgroups = layout_of(op.result).thread_count // WARPGROUP
    shape, depth = op.result.type.static_shape, op.operands[0].type.static_shape[1]
    row_step = ROWS * (warpgroups if split == "rows" else 1)
    blocks, columns = shape[row] // row_step, shape[column] // (warpgroups if split == "columns" else 1)
    copies = Digit(None, warpgroups, 0)

    packed = None if isinstance(a.type, Shared) else out.in_words(a)
    accumulator = accumulator_for(out, op)
    if not op.operands[2:]:
        out.assign(accumulator, op.result, lambda i: "0")
    b_warps = [Digit(None, 4, 0), Digit(column, warpgroups, columns) if split == "columns" else copies]
    load_b = _loader(out, b, column, [row, column], b_warps)
    multiply = out.use(prelude.mma(a.dtype, b.dtype))
    with out.braces(out.unrolled(depth, instruction_depth(a.dtype), "step")):
        left, right = out.names.fresh("left"), out.names.fresh("right")
        fragment = f"{left}[i]"
        if packed:
            fragment = f"{packed} + i * {depth * a.dtype.itemsize // 8} + step / {8 // a.dtype.itemsize}"
        else:
            a_warps = [Digit(row, 4, 16), Digit(row, warpgroups, ROWS) if split == "rows" else copies]
            load_a = _loader(out, a, row, [row, column], a_warps)
            out.line(f"unsigned {left}[{blocks}][4];")
            out.line(f"{out.unrolled(blocks)} {load_a(fragment, f'i * {row_step}')}")
        with out.braces(out.unrolled(columns, 16, "j")):
            out.line(f"unsigned {right}[4];")
            out.line(load_b(right, "j"))
            with out.braces(out.unrolled(blocks)):
                for half in (0, 1):
                    target = total([accumulator, f"i * {columns // 2}", "j / 2", str(4 * half)])
                    out.line(f"{multiply}({target}, {fragment}, {total([right, str(2 * half)])});")
