"""Narrows a launch's grid where reductions would be recomputed, by looping over axes or holding them whole."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tkdsl.ir.core import Op, Shape, Value
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.loop_nests.crossed_sums import crossed_row
from tkdsl.lowering.fusion.loop_nests.indices import LONGEST_PACK
from tkdsl.lowering.fusion.loop_nests.nodes import (
    Axis,
    Node,
    walk,
)
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Store
from tkdsl.lowering.fusion.loop_nests.sub_axes import SubAxis, match_axes
from tkdsl.lowering.fusion.loop_nests.tile_axes import contiguous_axes, is_matmul
from tkdsl.lowering.fusion.partition.arrays import EXCHANGES, Arrays, Output


@dataclass
class Choice:
    inner: set[SubAxis]  # outside the grid
    whole: set[SubAxis] = field(default_factory=set)  # those of `inner` that are held whole
    whole_rows: set[Shape] = field(default_factory=set)  # the lengths that reductions hold whole
    crossed: Shape = ()  # the length of the rows that are held, if their columns are reduced too


class Style(NamedTuple):
    """The choices of a nest's shape that only its cost can decide."""

    flips_repeats: bool = False  # The axes that an outermost reduction lacks go to the grid, not a loop, or vice versa.
    holds_thin: bool = False  # A matmul's short K axis is held whole, so that a matmul inside it leaves that loop.
    holds_crossed: bool = False  # Rows are held whole, so that the loop which reduces their columns reduces them too.
    holds_heads: bool = False  # The wide outer axes of chained matmuls are held whole, so that the first runs once.


class Refiner:
    """The part of the planner that improves a `Choice`. It also notes which other styles would differ."""

    def __init__(self, outputs: Sequence[Output], arrays: Arrays, ops: Sequence[Op]) -> None:
        self.outputs = outputs
        self.sizing = arrays.sizing
        self.style = Style()
        self.has_repeats = False
        self.thin: set[Shape] = set()
        self.has_wide_head = False
        self.crossed: SubAxis | None = None  # along the rows of an array that is reduced along both its axes
        self.is_square = False
        self.never_whole: set[Size] = set()
        self.scanned: dict[SubAxis, bool] = {}  # the sub-axes that scans run along, each with whether it is reversed
        self.sub_axis_of: dict[Axis | None, SubAxis] = {}
        self.has_exchange = any(op.name in EXCHANGES for op in ops)
        # Holding a matmul's axis whole specialises on its exact length, which would recompile for each sequence length.
        rows = (op.operands[0] for op in ops if op.name == "dot" and not _is_transposed(op.operands[0]))
        self.sequences = {value.shape[-2] for value in rows if not isinstance(value.shape[-2], int)}
        self.sub_axes = match_axes(outputs, arrays)

    @property
    def leading(self) -> list[list[list[SubAxis]]]:
        """Checks do not influence the choice of grid. They run in whichever grid the other outputs get."""
        return [sub_axes for out, sub_axes in zip(self.outputs, self.sub_axes) if not out.is_check] or self.sub_axes

    def _may_hold(self, lengths: Shape, is_summed: bool = True) -> bool:
        if not (self.never_whole | self.sequences).isdisjoint(lengths):
            return False
        is_head = self.style.holds_heads and len(lengths) == 1
        return self.sizing.is_short(lengths) or (is_head and self.sizing.is_wide_head(lengths[0], is_summed))

    def _refined(self, widest: Choice, grid: dict[SubAxis, Axis], stores: Sequence[Store]) -> Choice:
        """Starts from the widest grid, and removes from it the axes along which reductions would be recomputed."""
        choice = Choice(set(widest.inner), set(widest.whole), set(widest.whole_rows))
        nodes = list(walk(store.node for store in stores))
        reductions = [node for node in nodes if node.op == "reduce"]
        self._find_thin_matmuls(reductions)
        if self.outputs[1:] and not self.scanned and not self.has_exchange:
            row = crossed_row(reductions)
            self.crossed = self.sub_axis_of.get(row)
            down = (node.reduces_over for node in reductions if node.reduces_over and row in node.axes)
            self.is_square = any(row and domain.lengths == (row.length,) for domain in down)
        self._hold_short_axes(choice, grid, stores, reductions)
        self._loop_over_repeats(choice, grid, reductions)
        self._hold_rows(choice, nodes, reductions)
        return choice

    def _find_thin_matmuls(self, reductions: Sequence[Node]) -> None:
        """Finds the short K axes whose loops hold another matmul, as the rank of a low-rank adapter does."""
        dots = [node for node in reductions if node.is_dot and node.reduces_over]
        outer = {node.reduces_over for node in dots if not node.domain.depth}
        for node in (node for node in dots if node.domain in outer and len(node.domain.lengths) == 1):
            if self.sizing.likely_short(node.domain.lengths[0]):
                self.thin.add(node.domain.lengths)

    def _hold_short_axes(
        self, choice: Choice, grid: dict[SubAxis, Axis], stores: Sequence[Store], reductions: Sequence[Node]
    ) -> None:
        """Holds a short axis whole if inner work is invariant along it, as attention's scores are along V's width."""
        last = {sub_axes[-1][-1] for sub_axes in self.leading if sub_axes and sub_axes[-1]}

        def worth_holding(axis: Axis) -> bool:
            inside = [x for x in reductions if x.domain.depth > axis.domain.depth and axis not in x.axes]
            repeats = any(not axis.domain.depth or axis in reduction.domain.enclosing_axes() for reduction in inside)
            if repeats and any(x.is_dot for x in inside) and axis.length not in self.sequences:
                self.has_wide_head |= self.sizing.is_wide_head(axis.length)
            return (repeats or is_group(axis)) and self._may_hold((axis.length,), is_summed=False)

        def is_group(axis: Axis) -> bool:
            """Whether its loop finds a statistic of each run along it, such as a quantization group's scale."""
            own = (x.detail.axes for x in reductions if x.domain is axis.domain and axis not in x.axes)
            return bool(axis.domain.axes[1:]) and any([x.length for x in axes] == [axis.length] for axes in own)

        domains = dict.fromkeys([*(node.reduces_over for node in reductions), *(store.domain for store in stores)])
        innermost = [domain.axes[-1] for domain in domains if domain and domain.axes]
        choice.whole_rows.update((axis.length,) for axis in innermost if worth_holding(axis))
        choice.whole.update(sub for sub in choice.inner & last if (sub.length,) in choice.whole_rows)
        choice.whole.update(sub for sub, axis in grid.items() if sub in last and worth_holding(axis))
        choice.inner |= choice.whole

    def _loop_over_repeats(self, choice: Choice, grid: dict[SubAxis, Axis], reductions: Sequence[Node]) -> None:
        """Moves the axes that an outermost reduction lacks from the grid into a loop, unless it is cheap to repeat."""
        outer = {axis: sub for sub, axis in grid.items() if sub not in choice.inner}
        wide = {axis for axis in outer if axis.length != 1}
        outermost = [node for node in reductions if not node.domain.depth and wide - node.axes]
        leaders = [node for node in outermost if not _shares_loop_with(node, wide, reductions)]
        self.has_repeats = bool(outermost)
        if self.style.flips_repeats:
            leaders = [] if leaders else outermost
        if not leaders:
            return
        kept = max((node.axes for node in leaders), key=lambda axes: (len(axes), [axis in axes for axis in outer]))
        choice.inner.update(sub for axis, sub in outer.items() if axis in wide - kept)

    def _hold_rows(self, choice: Choice, nodes: Sequence[Node], reductions: Sequence[Node]) -> None:
        """Holds whole the reduced rows that fit on chip, together with the outputs that are written along them."""
        looped = [[sub for axis in own for sub in axis if sub in choice.inner - choice.whole] for own in self.sub_axes]
        rewritten = [tuple(sub.length for sub in sub_axes) for sub_axes in looped]
        for lengths in dict.fromkeys(node.reduces_over.lengths for node in reductions if node.reduces_over):
            pairs = zip(looped, rewritten)
            along = [own for own, n in pairs if _is_written_along(n, lengths) and self.never_whole.isdisjoint(n)]
            if self._is_resident(lengths, nodes, bool(along)):
                choice.whole_rows.add(lengths)
                choice.whole.update(sub for sub_axes in along for sub in sub_axes)

    def _recomputes(self, lengths: Shape, nodes: Sequence[Node]) -> bool:
        """Whether each loop over `lengths` would compute a matmul with a long K axis."""
        inner = [x.reduces_over for x in nodes if x.is_dot and x.reduces_over and x.domain.lengths == lengths]
        return not all(self.sizing.is_short(domain.lengths) for domain in inner)

    def _is_resident(self, lengths: Shape, nodes: Sequence[Node], rewritten: bool) -> bool:
        """Persistent reduction: whether to hold the reduced rows on chip, so that they are read or computed once."""
        reductions = [node for node in nodes if node.reduces_over and node.reduces_over.lengths == lengths]
        fixed = all(isinstance(length, int) for length in lengths)
        if not reductions or not self.never_whole.isdisjoint(lengths):
            return False
        if any(map(is_matmul, nodes)):
            is_dear = fixed or (len(lengths) == 1 and self._recomputes(lengths, nodes))
            return rewritten and is_dear and self._may_hold(lengths)
        revisited = rewritten or any(node in reductions for outer in reductions for node in walk(outer.operands))
        if len(lengths) > 1 and not fixed and not (revisited and self.sizing.pads_little(lengths)):
            return False
        axis = reductions[0].detail.axes[-1]
        reads = [node for node in nodes if node.op == "read" and axis in node.axes]
        rank = max((len(read.axes) for read in reads), default=0)  # A vector beside a matrix does not make its rows.
        along_rows = axis in contiguous_axes(read.detail for read in reads if len(read.axes) == rank)
        return self.sizing.holds_row(math.prod(lengths)) if revisited and along_rows else self.sizing.is_short(lengths)


def _is_written_along(written: Shape, row: Shape) -> bool:
    """Whether an output's axes may run along a reduced row: one for one, or packing or pooling a few elements each."""
    return written == row or (len(written) == 1 and any((written[0] * k,) == row for k in range(2, LONGEST_PACK + 1)))


def _is_transposed(value: Value) -> bool:
    op = value.made_by("arrange")
    return op is not None and op["axes"][-2] == op.operands[0].rank - 1 and op["axes"][-1] is not None


def _shares_loop_with(reduction: Node, axes: Collection[Axis], others: Collection[Node]) -> bool:
    """Whether `reduction` is cheap, and shares a loop with one of `others` that runs for all of `axes` anyway."""
    hosts = (other for other in others if other.reduces_over is reduction.reduces_over and other.axes.issuperset(axes))
    return reduction.reduces_over is not None and not is_matmul(reduction.operands[0]) and any(hosts)
