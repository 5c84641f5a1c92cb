"""What the estimates need to know of a grid, whatever its schedule. It is worked out once, at the array stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tkdsl.ir.assumptions import TYPICAL_SIZE, Assumptions
from tkdsl.ir.core import Block, LoopAxis, Op, Tensor, Value
from tkdsl.ir.sizes import Size, symbols
from tkdsl.lowering.gpu.inference import index_functions
from tkdsl.lowering.gpu.roles import producer_loads
from tkdsl.lowering.gpu.views import View
from tkdsl.lowering.schedule.orientation import Orientations
from tkdsl.lowering.schedule.shapes import products_of
from tkdsl.lowering.whole_axes import axes_of

Loops = tuple[LoopAxis, ...]


class Profile:
    def __init__(self, grid: Op, on_tensor_cores: Sequence[Op], assumptions: Assumptions) -> None:
        self.grid = grid
        self.products = products_of(grid)
        self.uses_tensor_cores = bool(on_tensor_cores)
        self.orientations = Orientations(grid, on_tensor_cores)
        self.sizes = list(axes_of(grid))
        self.ops = list(_with_loops(grid.body, ()))
        self.received = {load.result: loops for load, loops in producer_loads(grid.body, on_tensor_cores).items()}
        self.holders = {x: self.orientations.holder(x) for op, _ in self.ops for x in (*op.operands, *op.results)}
        self.homes = {value: block for op in grid.walk() for block in op.regions for value in block.defined()}

        axes = [axis for op in grid.walk() for axis in op.axes]
        # Two bounds that are both unknown get the same typical value, and so seem to enclose nothing.
        self.lengths = {axis: max(assumptions.typical(_length(axis)), 0) or TYPICAL_SIZE for axis in axes}
        self.followed = {axis: _followed_tiles(axis, axes) for axis in axes}
        tuned = assumptions.known if not assumptions.for_call else {}
        self.has_known_extent = all(symbol in tuned for axis in grid.axes for symbol in symbols(_length(axis)))

        self._weightless = index_functions(grid.body) | set(self.received)
        live_sets = list(self._live_sets(grid.body, frozenset()))
        self.live_sets = {live for live, _ in live_sets}
        self.live_in_loops = {live for live, block in live_sets if block is not grid.body}

    def _held(self, op: Op) -> set[Value]:
        """The tiles that must be in registers until `op`. Operands of products from outside a loop are stashed."""
        held: set[Value] = set()
        for inner in (inner for inner in op.walk() if inner.name != "arrange"):
            operands = inner.operands[2:] if inner.name == "dot" and inner is not op else inner.operands
            held.update(View.of(value).source for value in operands)
        held -= {value for inner in op.walk() for region in inner.regions for value in region.defined()}
        return {value for value in held - self._weightless if value.rank and isinstance(value.type, Tensor)}

    def _made_for(self, op: Op) -> set[Value]:
        """The operands that take no registers until `op`, which needs them spelt out in full."""
        views = (View.of(value) for value in op.operands[:2] if isinstance(value.type, Tensor) and value.rank)
        read_in_place = self.received if op.name == "dot" else ()
        return {
            v.value for v in views if v.broadcasts or (v.source in self._weightless and v.source not in read_in_place)
        }

    def _live_sets(self, block: Block, live: frozenset[Value]) -> Iterator[tuple[frozenset[Value], Block]]:
        """The tiles in registers at each point. An elementwise op works in place; a product keeps its operands."""
        for op in reversed(block.ops):
            yield live, block
            held, after = self._held(op), live.difference(op.results)
            if op.name == "dot":
                yield live | (held - set(op.operands[2:])), block
            if op.name in ("store", "reduce", "dot"):
                yield live | self._made_for(op), block
            for region in op.regions:
                yield from self._live_sets(region, after | (held - set(op.operands)))
            live = after | held


def _with_loops(block: Block, loops: Loops) -> Iterator[tuple[Op, Loops]]:
    for op in block.ops:
        yield op, loops
        for region in op.regions:
            yield from _with_loops(region, (*loops, *op.axes))


def _length(axis: LoopAxis) -> Size:
    return axis.range.stop - axis.range.start


def _followed_tiles(axis: LoopAxis, axes: Sequence[LoopAxis]) -> list[Value]:
    """The sizes of the tiles that this axis's length depends on, as a causal loop's does."""
    mentioned = set(symbols(_length(axis)))
    return [other.tile_size for other in axes if other.tile_size and mentioned & {other.position, other.tile_size}]
