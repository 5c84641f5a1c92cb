"""Brings any array-stage program to the form that tiling needs: all work on arrays inside one level of grids."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.errors import CompileError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Range, Tensor, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.verify import verify
from tkdsl.lowering.chip import Chip
from tkdsl.lowering.slices import push_slices


def prepare(function: Function, assumptions: Assumptions, chip: Chip) -> Function:
    function = _Flattener().run(push_slices(function))
    _refuse_loose_arrays(function.body)
    verify(function, "preparing")
    return function


class _Flattener(Rewriter):
    """An allocation's fill becomes a grid of its own, and a grid inside a grid becomes plain loops."""

    in_grid = False

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "alloc" and op["fill"] is not None:
            (memory,) = self.copy(op, fill=None)
            self._fill(memory, op["fill"])
            return [memory]
        if op.name == "grid" and self.in_grid:
            self._as_loops(op, op.axes)
            return []
        was_in_grid, self.in_grid = self.in_grid, self.in_grid or op.name == "grid"
        results = self.copy(op)
        self.in_grid = was_in_grid
        return results

    def _fill(self, memory: Value, number: float) -> None:
        axes = [new_axis(Range(0, size, None, tiled=True), f"i{i}") for i, size in enumerate(memory.shape)]
        shape = tuple(axis.tile_size.size for axis in axes if axis.tile_size)
        with self.inside(loop_body(axes)) as body:
            filled = self.full(shape, self.const(number, memory.dtype))
            self.store(memory, filled, [axis.position.size for axis in axes], shape)
        self.grid(axes, body)

    def _as_loops(self, grid: Op, axes: list[LoopAxis]) -> None:
        if not axes:
            self.visit_all(grid.body.ops)
            return
        axis = self.copy_axis(axes[0])
        with self.inside(loop_body([axis])) as body:
            self._as_loops(grid, axes[1:])
            self.add("yield")
        self.loop(axis, [], body)


def _refuse_loose_arrays(block: Block) -> None:
    for op in (op for op in block.ops if op.name != "grid"):
        if op.name in ("load", "store") or any(isinstance(v.type, Tensor) and v.rank for v in op.results):
            raise CompileError(
                "arrays can be computed with only inside a grid, except on the interpreter",
                op.location,
                "move this into a `for ... in tk.grid(...)`",
            )
        for region in op.regions:
            _refuse_loose_arrays(region)
