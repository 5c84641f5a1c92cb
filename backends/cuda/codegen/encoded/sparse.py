"""Prints 2:4 sparse MMAs. A register of metadata serves 64 elements along K, and so one or two instructions."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen import checks, prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.encoded.extras import Extra
from tkdsl.backends.cuda.codegen.index_expressions import times, total
from tkdsl.backends.cuda.codegen.matmuls import Partition, descriptors, fragment_loader
from tkdsl.ir.core import Op
from tkdsl.ir.layouts import Digit
from tkdsl.lowering.gpu.encodings.costs import METADATA_DEPTH
from tkdsl.lowering.gpu.mma.instructions import MMA_SYNC, WGMMA


def _metadata(out: Emitter, op: Op, part: Partition) -> str:
    """Declares the registers, by step and block of rows. The hardware gets only legal ones, whatever the check finds.

    With 16-bit values, a thread has 16 columns of two rows. With 8-bit values, it has 32 columns of one.
    """
    extra, row, column = Extra(out, op, part.row), part.row, part.column
    is_halved = part.a.dtype.itemsize == 2
    quad = [Digit(column, 4, 2)] if is_halved else [Digit(row, 2, 8), Digit(column, 2, 4)]
    own_row, own_byte = extra.thread_place([*quad, Digit(row, 8, 1), *part.warps_of_a])
    depth, blocks = part.b.type.static_shape[row], part.rows // part.row_step
    name, ascends, word = map(out.names.fresh, ("metadata", "ascends", "positions"))
    out.line(f"unsigned {name}[{depth // METADATA_DEPTH * blocks}];")
    out.line(f"bool {ascends} = true;")
    with out.braces(out.unrolled(depth, METADATA_DEPTH, "step")), out.braces(out.unrolled(blocks)):
        at, byte = total([own_row, times("i", part.row_step)]), total([own_byte, "step / 8"])
        out.line(f"unsigned {word} = {extra.word(at, byte, 2 if is_halved else 4)};")
        if is_halved:
            out.line(f"{word} |= unsigned({extra.word(f'{at} + 8', byte, 2)}) << 16;")
        out.line(f"{name}[step / {METADATA_DEPTH} * {blocks} + i] = {extra.legal(word, at, byte, ascends)};")
    checks.test(out, op, ascends)
    return name


def _instructions(part: Partition) -> list[tuple[int, str, str]]:
    """For each that a register of metadata serves: its selector, and where it starts along K in A's values and in B."""
    depth = 2 * MMA_SYNC.depth(part.a.dtype)
    starts = enumerate(range(0, METADATA_DEPTH, depth))
    return [(selector, total(["step / 2", str(k // 2)]), total(["step", str(k)])) for selector, k in starts]


def wgmma(out: Emitter, op: Op, part: Partition, accumulator: str) -> None:
    metadata, blocks = _metadata(out, op, part), part.rows // part.row_step
    left, right, width = descriptors(out, op, part)
    assert left and (right.transposed or right.tile.layout.swizzle >= 2 * WGMMA.depth_bytes)
    fenced = [name for name in (op.accumulator and accumulator, metadata) if name]
    out.line(" ".join([*(f"fence_operands({name});" for name in fenced), "wgmma_fence();"]))
    with out.braces(out.unrolled(part.b.type.static_shape[part.row], METADATA_DEPTH, "step")):
        for selector, in_a, in_b in _instructions(part):
            multiply = out.use(prelude.wgmma(width, part.a.dtype, part.b.dtype, False, right.transposed, selector))
            accumulate = "true" if op.accumulator or selector else "step > 0"
            for block in range(blocks):
                positions = f"{metadata}[step / {METADATA_DEPTH} * {blocks} + {block}]"
                for column in range(0, part.columns, width):
                    target = total([accumulator, str((block * part.columns + column) // 2)])
                    operands = left.at(block * part.row_step, in_a), right.at(column, in_b)
                    out.call(multiply, [target, *operands, accumulate, positions])
    out.line("wgmma_commit();")


def mma_sync(out: Emitter, op: Op, part: Partition, accumulator: str) -> None:
    metadata, blocks = _metadata(out, op, part), part.rows // part.row_step
    row, column = part.row, part.column
    load_a = fragment_loader(out, part.a, row, [row, column], part.warps_of_a)
    load_b = fragment_loader(out, part.b, column, [row, row], part.warps_of_b)
    with out.braces(out.unrolled(part.b.type.static_shape[row], METADATA_DEPTH, "step")):
        for selector, in_a, in_b in _instructions(part):
            multiply = out.use(prelude.sparse_mma(part.a.dtype, part.b.dtype, selector))
            left, right = out.names.fresh("left"), out.names.fresh("right")
            out.line(f"unsigned {left}[{blocks}][4];")
            out.line(f"{out.unrolled(blocks)} {load_a(f'{left}[i]', f'i * {part.row_step}', in_a)}")
            with out.braces(out.unrolled(part.columns, 8, "j")):
                out.line(f"unsigned {right}[4];")
                out.line(load_b(right, "j", in_b))
                with out.braces(out.unrolled(blocks)):
                    target = f"{accumulator} + i * {part.columns // 2} + j / 2"
                    positions = f"{metadata}[step / {METADATA_DEPTH} * {blocks} + i]"
                    out.call(multiply, [target, f"{left}[i]", right, positions])
