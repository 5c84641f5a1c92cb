"""An op of a graph, as a line of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from tkdsl.torch.backend.sizes import Node, is_tensor

AxisMap = Sequence[int | None]  # for each axis of an operand, the result's axis that it becomes; None if it is reduced
F = TypeVar("F", bound=Callable[..., Any])

HELPERS: dict[str, Callable[..., Any]] = {}  # the globals that formulas need, besides `tk`, `math`, `inf` and `nan`
NO_FORM = "the back end has no formula for this form of the op"
EAGER_REFUSES = "eager refuses these arguments, or has to check them"


def helper(function: F) -> F:
    """Lets formulas call a function by its name. It is written in the language, and inlined into kernels."""
    assert function.__name__ not in HELPERS
    HELPERS[function.__name__] = function
    return function


class Kind(Enum):
    POINTWISE = auto()
    REDUCTION = auto()  # and scans
    MATMUL = auto()  # whose first two operands are A and B
    WINDOW = auto()  # reads each element several times
    GATHER = auto()  # reads its first operand where indices say
    SCATTER = auto()  # a copy of its first operand, with some elements updated
    SORT = auto()
    ATTENTION = auto()  # or its gradient: matmuls whose scores must not be stored
    CHECK = auto()  # raises, or gives nothing
    CALL = auto()  # of one of the user's kernels, which stays as it was written and has no text
    ITEM = auto()  # one result of an op that has several, which is its only operand
    VIEW = auto()
    RESHAPE = auto()
    BROADCAST = auto()


@dataclass(frozen=True)
class Formula:
    """`text` has `{0}`, `{1}`, ... for the operands, which are tensors and run-time numbers, and `{shape}`.

    `axes` has a map for each operand, unless the op treats every axis in its own way. An op with several results
    gives a tuple. `in_place` is like `text`, but writes the result into the first operand, which must be memory.
    """

    kind: Kind
    text: str
    operands: Sequence[Node]
    axes: Sequence[AxisMap] | None = None
    names_sizes: bool = False
    in_place: str | None = None
    reads_once: bool = False  # whether its windows do not overlap
    interleaves: bool = False  # whether it ends in a copy, as a transposed convolution with a stride does

    @property
    def is_view(self) -> bool:
        return self.kind in (Kind.VIEW, Kind.RESHAPE, Kind.BROADCAST)


def made_from_nothing(formulas: Mapping[Node, Formula]) -> set[Node]:
    """The ops that depend on no input tensor, such as those of a causal mask."""
    found: set[Node] = set()
    for node, formula in formulas.items():
        is_cheap = formula.is_view or formula.kind is Kind.POINTWISE
        if is_cheap and all(operand in found or not is_tensor(operand) for operand in formula.operands):
            found.add(node)
    return found


class Untranslatable(Exception):
    """Its argument says why, for the report."""
