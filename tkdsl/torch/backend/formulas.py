"""An op of a graph, as a line of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tkdsl.torch.backend.sizes import Node

AxisMap = Sequence[int | None]  # for each axis of an operand, the result's axis that it becomes; None if it is reduced


class Kind(Enum):
    POINTWISE = auto()
    REDUCTION = auto()  # and scans
    PRODUCT = auto()  # whose first two operands are its factors
    VIEW = auto()
    RESHAPE = auto()
    BROADCAST = auto()


@dataclass(frozen=True)
class Formula:
    """`text` has `{0}`, `{1}`, ... for the operands, which are tensors and run-time numbers, and `{shape}`.

    `axes` has a map for each operand, unless the op treats every axis in its own way.
    """

    kind: Kind
    text: str
    operands: Sequence[Node]
    axes: Sequence[AxisMap] | None = None
    names_sizes: bool = False

    @property
    def is_view(self) -> bool:
        return self.kind in (Kind.VIEW, Kind.RESHAPE, Kind.BROADCAST)


class Untranslatable(Exception):
    """Its argument says why, for the report."""
