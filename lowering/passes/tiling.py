"""Tiling, from the array stage to the tile stage: gives every value a static shape, and masks observable padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tkdsl.ir.builder import new_axis
from tkdsl.ir.core import Function, LoopAxis, Op, Stage, Tensor, Type, Value
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.merges import forget_merge
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, at_most, bounds, minimum, round_up, substitute
from tkdsl.lowering.pass_manager import Pass
from tkdsl.lowering.passes.masks import absorb_masks
from tkdsl.lowering.passes.matmuls.accumulator_fusion import fuse_accumulators
from tkdsl.lowering.passes.simplify import hoist_loop_invariants, simplify
from tkdsl.lowering.passes.tile_skipping import skip_listed_tiles


@dataclass(frozen=True)
class Tiling:
    """One grid's tile sizes. `steps` is keyed by each tile's size symbol; `granules` pads sizes to a multiple."""

    steps: Mapping[Symbol, int]
    granules: Mapping[Size, int] = field(default_factory=dict)

    def longest(self, size: Size) -> int:
        if (symbol := as_symbol(size)) and symbol in self.steps:
            return self.steps[symbol]
        return max(int(bounds(substitute(size, self.steps))[1]), 1)

    def capacity(self, size: Size) -> int:
        granule = self.granules.get(size, 1)
        return 1 if size == 1 else round_up(self.longest(size), granule)


def tile(function: Function, tilings: Sequence[Tiling]) -> Function:
    """`function` is prepared, with its whole axes bounded. There is one tiling for each of its grids."""
    function = _Tiler(dict(zip(function.grids(), tilings, strict=True))).run(function)
    for op in function.body.walk():
        forget_merge(op)
    return replace(function, stage=Stage.TILE)


# Every target runs these directly after `tile`.
AFTER_TILING: list[Pass] = [
    absorb_masks,
    skip_listed_tiles,  # After `absorb_masks`, which matches the extents that it rewrites.
    simplify,  # Removes the unmasked loads that `absorb_masks` has replaced.
    fuse_accumulators,  # After `simplify`, because it takes only matmuls that have one use.
    hoist_loop_invariants,
]


class _Tiler(Rewriter):
    def __init__(self, tilings: Mapping[Op, Tiling]) -> None:
        super().__init__()
        self.tilings = tilings
        self.tiling = Tiling({})

    def type_of(self, old: Value) -> Type:
        if isinstance(old.type, Tensor):
            return Tensor(old.dtype, tuple(map(self.tiling.capacity, old.shape)))
        if old.made_by("alloc_shared"):
            return replace(old.type, shape=tuple(map(self.tiling.longest, old.shape)))
        return super().type_of(old)

    def copy_axis(self, old: LoopAxis) -> LoopAxis:
        if not old.tile_size:
            return super().copy_axis(old)
        step = old.range.step or self.tiling.steps[old.tile_size]
        new = new_axis(replace(self.mapped(old.range), step=step, tiled=False, multiple_of=1), old.position.name)
        self.bind(old.position, new.position)
        self.sizes[old.tile_size] = minimum(step, new.range.stop - new.position.size)
        return new

    def rewrite(self, op: Op) -> Sequence[Value]:
        self.tiling = self.tilings.get(op, self.tiling)
        if op.attributes.get("with_padding"):  # a load or store that moves whole tiles
            return self.copy(op, extent=tuple(None if n is None else self.tiling.capacity(n) for n in op["extent"]))
        if op.name == "reduce":
            source = op.operands[0]
            masked = self[source]
            for axis in op["axes"]:
                masked = self._masked(masked, source, axis, REDUCTIONS[op["kind"]].identity(source.dtype))
            return self.copy(op, [masked])
        if op.name == "sort":
            (words,) = op.operands
            return self.copy(op, [self._masked(self[words], words, op["axis"], words.dtype.limits[1])])
        if op.name == "dot":  # Both operands are masked, because 0 times NaN is NaN.
            a, b, *addend = op.operands
            masked_pair = self._masked(self[a], a, a.rank - 1, 0), self._masked(self[b], b, b.rank - 2, 0)
            return self.copy(op, [*masked_pair, *(self[value] for value in addend)])
        if op.name == "expect":
            holds, *shown = (self[value] for value in op.operands)
            for axis in range(holds.rank):
                holds = self._masked(holds, op.operands[0], axis, True)
            return self.copy(op, [holds, *shown])
        return self.copy(op)

    def _masked(self, value: Value, old: Value, axis: int, fill: float) -> Value:
        extent = self.mapped(old.shape[axis])
        if at_most(value.shape[axis], extent):
            return value
        return self.value("mask", [value], value.type, axis=axis, extent=extent, fill=fill)
