"""Proves that a pinned tile size cannot matter, apart from rounding, as in a matmul with `size=64`."""

from __future__ import annotations

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import LoopAxis, Op, Value, use_counts
from tkdsl.ir.ops import OPS, Effect, reads_memory, written_memory
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.sizes import Size, symbols


def is_separable(loop: Op, axis: LoopAxis) -> bool:
    """Whether the loop treats each position along the axis alike, and only reduces across them into its states."""
    if not axis.tile_size:
        return False
    written = written_memory(loop)
    varying = {x for block in loop.body.blocks() for x in block.defined() if constant_of(x) is None}
    partials: dict[Value, str] = {}  # the reductions over one tile, with their kinds
    for op in loop.body.walk():
        if not _moves_with(op, axis) or (reads_memory(op) and op.operands[0] in written):
            return False
        kinds = [partials.get(operand) for operand in op.operands]
        if op.name in ("reduce", "dot") and _has(op.operands[0], axis) and not _has(op.result, axis) and not any(kinds):
            partials[op.result] = op.attributes.get("kind", "sum")
        elif any(kinds):
            others = [x for x, kind in zip(op.operands, kinds) if not kind]
            is_scaled = op.name == "mul" and len(others) == 1 and others[0] not in varying
            if op.name == "arrange" and not _has(op.result, axis):
                partials[op.result] = partials[op.operands[0]]
            elif set(kinds) <= {"sum", None} and (is_scaled or (op.name == "add" and not others)):
                partials[op.result] = "sum"
            elif not (loop.name == "for" and op.results and op.results[0] in loop.body.yielded):
                return False
    return loop.name == "grid" or _only_accumulates(loop, partials)


def _only_accumulates(loop: Op, partials: dict[Value, str]) -> bool:
    uses = use_counts(loop.body)
    for carried, total in zip(loop.carried, loop.body.yielded):
        op = total.producer
        if not op or carried not in op.operands or (uses[carried], uses[total]) != (1, 1):
            return False
        if not any(x in partials and op.name == REDUCTIONS[partials[x]].combine for x in op.operands):
            return False
    return True


def _has(value: Value, axis: LoopAxis) -> bool:
    return axis.tile_size is not None and axis.tile_size.size in value.shape


def _moves_with(op: Op, axis: LoopAxis) -> bool:
    """Whether `op` knows the tile only as a window of positions, and keeps its elements apart or reduces them."""
    assert axis.tile_size
    position, size = axis.position.size, axis.tile_size.size

    def is_free(*sizes: Size | None) -> bool:
        return not any(x in (axis.position, axis.tile_size) for item in sizes for x in symbols(item or 0))

    if axis.position in op.operands or axis.tile_size in op.operands:
        return False
    if any(value.shape.count(size) > 1 or not is_free(*(n for n in value.shape if n != size)) for value in op.results):
        return False
    if OPS[op.name].effect is Effect.WRITE and not _has(op.operands[1], axis):
        return False
    if op.name in ("load", "store", "iota") or (op.name == "slice" and not _has(op.operands[0], axis)):
        windows = [(op["start"], op.result.shape[0])] if op.name == "iota" else zip(op["origin"], op["extent"])
        return all(is_free(start - position) if length == size else is_free(start, length) for start, length in windows)
    if op.name == "index":
        return is_free(op["size"])
    if op.regions:
        return all(is_free(inner.range.start, inner.range.stop) for inner in op.axes)
    if op.name == "scan":
        return bool(op.operands[0].shape[op["axis"]] != size)
    is_pointwise = OPS[op.name].elementwise or op.name in ("arrange", "reduce", "dot", "gather", "scatter", "yield")
    return is_pointwise or not any(_has(value, axis) for value in (*op.operands, *op.results))
