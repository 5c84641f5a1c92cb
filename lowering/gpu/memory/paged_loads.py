"""Turns a gather from pages into a plain load where no tile crosses a page, so that TMA can copy it.

Along such a tile, `tokens // page` is one number and `tokens % page` counts up in ones. So the page is looked up once,
as a scalar, and so is its run-time check.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.analysis.index import ON_SIZES
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import as_size, constant_of, size_of
from tkdsl.ir.core import Function, LoopAxis, Op, Value
from tkdsl.ir.dtypes import int64
from tkdsl.ir.ops import OPS
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, divisor
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.schedule import Schedule, named_tiles, tile_symbol


class Run(NamedTuple):
    """A vector that goes up by `slope` from each element to the next, in tiles whose size divides `page`."""

    slope: int
    page: int = 0  # Any size divides 0.


class Pages(NamedTuple):
    """A gather is a plain load if the tile size `tile` divides `length`."""

    tile: Symbol
    length: int

    def hold(self, steps: Mapping[Symbol, int]) -> bool:
        return self.length % steps[self.tile] == 0


def fix_page_sizes(function: Function, assumptions: Assumptions) -> Function:
    """Specialises a call on the size of the pages that a matmul's operand is gathered from."""
    pages: dict[Symbol, Size] = {}
    grids = (grid for grid in function.grids() if assumptions.for_call and any(x.name == "dot" for x in grid.walk()))
    for gather in (op for grid in grids for op in grid.walk() if op.name == "gather" and op.result.rank > 1):
        lookups = (x.made_by("gather") for x in backward_slice(indices_of(gather), inputs=operands_of))
        numbers = backward_slice((x for op in lookups if op for x in indices_of(op)), inputs=operands_of)
        for by in (size_of(op.operands[1]) for x in numbers if x.rank and (op := x.made_by("floordiv"))):
            if by is not None and by in gather.operands[0].shape and (symbol := as_symbol(by)) in function.sizes:
                assert symbol is not None
                pages[symbol] = assumptions.fix(by) or 0
    return Rewriter(sizes=pages).run(function) if pages else function


def paged_gathers(grid: Op) -> dict[Op, Pages]:
    """The gathers that some tile sizes make plain loads. Only a grid with a matmul has any."""
    gathers = [op for op in grid.walk() if op.name == "gather" and op.result.rank > 1]
    if not gathers or not any(op.name == "dot" for op in grid.walk()):
        return {}
    runs = _Runs(grid)
    return {op: pages for op in gathers if (pages := runs.pages_of(op))}


class _Runs:
    def __init__(self, grid: Op) -> None:
        self.axes: dict[Size, LoopAxis] = {x.tile_size.size: x for op in grid.walk() for x in op.axes if x.tile_size}
        self.known: dict[Value, Run | None] = {}

    def pages_of(self, gather: Op) -> Pages | None:
        views = [Arranged.of(index) for index in indices_of(gather)]
        runs = [self.of(view.source) for view in views]
        if gather["padded"] or any(run is None or run.slope not in (0, 1) for run in runs):
            return None
        walked = sorted(view.outer_axis(0) or 0 for view, run in zip(views, runs) if run and run.slope)
        paged = [(view.source.shape[0], run.page) for view, run in zip(views, runs) if run and run.page]
        if walked != list(range(gather.result.rank)) or len({size for size, _ in paged}) != 1:
            return None
        return Pages(tile_symbol(self.axes[paged[0][0]]), math.gcd(*(page for _, page in paged)))

    def of(self, value: Value) -> Run | None:
        if value not in self.known:
            op = value.producer
            self.known[value] = Run(0) if not value.rank else self._of_result(op) if op and value.rank == 1 else None
        return self.known[value]

    def _of_result(self, op: Op) -> Run | None:
        if op.name == "iota":
            return Run(1)
        if not (op.name in ("gather", "arrange") or OPS[op.name].elementwise):
            return None
        operands = indices_of(op) if op.name == "gather" else op.operands
        runs = [run for run in map(self.of, operands) if run]
        if len(runs) < len(operands):
            return None
        page, slopes = math.gcd(*(run.page for run in runs)), [run.slope for run in runs]
        if not any(slopes):
            return Run(0, page)
        if op.result.dtype is not int64:  # Narrower integers may wrap.
            return None
        if op.name in ("add", "sub"):
            return Run(ON_SIZES[op.name](*slopes), page)  # type: ignore[arg-type]
        return self._divided(op) if op.name in ("floordiv", "mod") else None

    def _divided(self, op: Op) -> Run | None:
        """A quotient or remainder of a tile's own positions, which may be shifted by whole tiles."""
        iota, by, axis = op.operands[0].made_by("iota"), constant_of(op.operands[1]), self.axes.get(op.result.shape[0])
        if not (iota and axis and isinstance(by, int) and by > 0):
            return None
        shift = iota["start"] - axis.position.size
        return Run(int(op.name == "mod"), math.gcd(by, divisor(shift), divisor(axis.range.start)))


def load_pages(function: Function, schedule: Schedule) -> Function:
    (grid,) = function.grids()
    if not (paged := paged_gathers(grid)):
        return function
    steps: dict[Symbol, int] = {tile_symbol(axis): schedule.tiles[name] for name, axis in named_tiles(grid).items()}
    whole = {op for op, pages in paged.items() if pages.hold(steps)}
    return rewrite_function(function, _PageLoader(_Runs(grid), whole, steps)) if whole else function


class _PageLoader(Rewriter):
    def __init__(self, runs: _Runs, gathers: set[Op], steps: Mapping[Symbol, int]) -> None:
        super().__init__()
        self.runs, self.gathers, self.steps = runs, gathers, steps

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.gathers:
            return [self._load(op)]
        if op.name == "expect" and op.operands[0].rank and all(map(self._is_one_number, op.operands)):
            return self.copy(op, list(map(self._first, op.operands)))
        return self.copy(op)

    def _is_one_number(self, value: Value) -> bool:
        run, tile = self.runs.of(value), as_symbol(value.shape[0]) if value.rank else None
        is_paged = run and tile and tile in self.steps and run.page and Pages(tile, run.page).hold(self.steps)
        return not value.rank or bool(run and not run.slope and is_paged)

    def _load(self, gather: Op) -> Value:
        views = [Arranged.of(index) for index in indices_of(gather)]
        axes = [view.outer_axis(0) if (run := self.runs.of(view.source)) and run.slope else None for view in views]
        origin = [as_size(self.cast(self._first(view.source), int64)) for view in views]
        extent = [None if axis is None else self.mapped(gather.result.shape[axis]) for axis in axes]
        window = self.load(self[gather.operands[0]], origin, extent)
        order = [axis for axis in axes if axis is not None]
        return self.arrange(window, [order.index(axis) for axis in range(len(order))])

    def _first(self, old: Value) -> Value:
        """A vector's first element. CSE later merges the copies."""
        op = old.producer
        if not (old.rank and op):
            return self[old]
        if op.name == "iota":
            return self.index(self.mapped(op["start"]))
        firsts = [self._first(x) for x in (indices_of(op) if op.name == "gather" else op.operands)]
        if op.name == "gather":
            origin = [as_size(self.cast(index, int64)) for index in firsts]
            return self.load(self[op.operands[0]], origin, [None] * len(origin))
        if op.name == "arrange":
            return firsts[0]
        sizes = [size for x in firsts if x.dtype is int64 and (size := size_of(x)) is not None]
        is_linear = op.name in ("add", "sub") or (op.name in ON_SIZES and constant_of(firsts[-1]))
        if is_linear and len(sizes) == len(firsts):
            return self.index(ON_SIZES[op.name](*sizes))
        return self.elementwise(op.name, *firsts, dtype=old.dtype, **op.attributes)
