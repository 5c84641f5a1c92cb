"""Checks that a function is well formed for its stage. A failure is a fault of the compiler, not of the program."""

from __future__ import annotations

from tkdsl.errors import InternalError
from tkdsl.ir.core import Block, Function, Memory, Op, Stage, Tensor, Value
from tkdsl.ir.ops import (  # noqa: F401  (for their ops)
    OPS,
    WINDOWED,
    Effect,
    complex_numbers,
    concatenate,
    counters,
    gather_scatter,
    merges,
    packed,
    scans,
    scheduled,
    sorting,
    tile_scheduler,
    window_axes,
)
from tkdsl.ir.sizes import at_most


def verify(function: Function, after: str = "") -> None:
    for block in (function.checks, function.body):
        _verify_block(function, block, {*function.parameters, *function.sizes}, False, after)
    if not function.body.ops or function.body.ops[-1].name != "return":
        raise InternalError(f"invalid IR: {function.name} does not end with `return`")


def _verify_block(function: Function, block: Block, scope: set[Value], in_grid: bool, after: str) -> None:
    scope.update(block.arguments)
    for op in block.ops:
        if fault := _fault(op, function.stage, scope, in_grid):
            raise InternalError(
                f"invalid {function.stage.value} IR{after and f' after {after}'}: `{op.name}` {fault}\n  {op}",
                op.location,
                "this is a fault in tkdsl, not in your kernel; please report it",
            )
        for region in op.regions:
            _verify_block(function, region, scope, in_grid or op.name == "grid", after)
        scope.update(op.results)
    scope.difference_update(block.arguments, (result for op in block.ops for result in op.results))


def _fault(op: Op, stage: Stage, scope: set[Value], in_grid: bool) -> str | None:
    if op.name not in OPS or stage not in OPS[op.name].stages:
        return "is no op of this stage"
    if missing := [value for value in op.inputs() if value not in scope]:
        return f"uses {missing[0]} where it is not defined"
    try:
        if not OPS[op.name].well_typed(op):
            return "breaks its type rule"
    except (KeyError, IndexError, ValueError, TypeError, StopIteration):
        return "has the wrong operands or attributes"
    if stage is Stage.ARRAY:
        value = op.operands[1] if op.name == "store" else op.results[0] if op.name in WINDOWED else None
        fits = value is None or value.shape == tuple(op["extent"][axis] for axis in window_axes(op))
        return None if fits else "has a value whose shape is not its window's"
    return _tile_fault(op, in_grid) or (scheduled.fault(op) if stage is Stage.SCHEDULED else None)


def _tile_fault(op: Op, in_grid: bool) -> str | None:
    tiles = [value for value in op.results if not isinstance(value.type, Memory) and value.rank]
    if not all(isinstance(size, int) for value in tiles for size in value.shape):
        return "has a result without a static shape"
    if any(axis.range.tiled or axis.range.step is None for axis in op.axes):
        return "has a tile size that is still open"
    if not in_grid and (tiles or OPS[op.name].effect in (Effect.READ, Effect.WRITE)):
        return "works on arrays outside any grid"
    if op.name == "alloc" and (in_grid or op["fill"] is not None):
        return "must be uninitialised and outside any grid"
    if op.name in ("load", "store"):
        value = op.result if op.name == "load" else op.operands[1]
        extents = [op["extent"][axis] for axis in window_axes(op)]
        if isinstance(value.type, Tensor) and not all(map(at_most, extents, value.shape)):
            return "has an extent that may exceed its tile"
    return None
