"""The plan of one launch, and the user's grid that it may lie in."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from tkdsl.errors import Location
from tkdsl.ir.core import LoopAxis, Value
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.loop_nests.nodes import (
    Access,
    Axis,
    Graph,
    Node,
)
from tkdsl.lowering.fusion.loop_nests.reduction_loops import Scope, Store
from tkdsl.lowering.fusion.loop_nests.tile_axes import is_matmul
from tkdsl.lowering.fusion.partition.arrays import Output


@dataclass(frozen=True)
class UserGrid:
    """A grid in the user's program, and the sizes that its tiles can hold whole.

    The grid reads each element of the array `streams` only once, so that array's producer is fused into the grid.
    """

    axes: Sequence[LoopAxis]
    held: Collection[Size]
    streams: Value | None = None


@dataclass(frozen=True, eq=False)
class Nest:
    """The plan of one launch or, inside a user's grid, of some loops."""

    graph: Graph
    grid: Sequence[Axis]
    scope: Scope
    tiled: frozenset[Axis]
    outputs: Sequence[Output]
    stores: Sequence[Store]
    fused: Sequence[Value]  # the arrays that it computes
    nodes: Sequence[Node]  # before online reductions rewrite them

    @property
    def location(self) -> Location | None:
        return self.outputs[-1].op.location

    @cached_property
    def has_matmul(self) -> bool:
        return any(map(is_matmul, self.nodes))

    @cached_property
    def reads(self) -> list[Access]:
        return [node.detail for node in self.nodes if node.op in ("read", "held")]

    @cached_property
    def sources(self) -> set[Value]:
        return {access.source for access in self.reads}

    @cached_property
    def written(self) -> set[Value]:
        return {store.place.source for store in self.stores if not store.tile}

    def clashes_with(self, other: Nest) -> bool:
        """Whether one reads what the other writes."""
        return bool(self.sources & other.written or other.sources & self.written)
