"""Finds the outer axes of chained matmuls, which are attention's heads, and specialises a call on the widest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, symbols
from tkdsl.lowering.chip import Chip


def heads_in(scope: Sequence[Op]) -> Iterator[tuple[Size, list[Size]]]:
    """For each matmul of other matmuls, the axis along which it would repeat them, and their summed axes."""
    dots = [op for outer in scope for op in outer.walk() if op.name == "dot"]
    for second, side in itertools.product(dots[1:], (0, 1)):
        sources = backward_slice([second.operands[side]], scope)
        if depths := [dot.operands[0].shape[-1] for dot in dots if dot is not second and dot.result in sources]:
            yield second.result.shape[-1 - side], depths


def fix_wide_heads(function: Function, assumptions: Assumptions, chip: Chip) -> Function:
    """A head of 576 would be priced as its class's 1,024, which does not fit. Holding it specialises on it anyway."""
    shortest = 1 << max(chip.widest_head.bit_length() - 1, 0)
    rows = (x for array in function.parameters if array.rank and assumptions.for_call for x in symbols(array.shape[-1]))
    misjudged = {x for x in rows if shortest < assumptions.known.get(x, 0) <= chip.widest_head}
    exact: dict[Symbol, Size] = {}
    for width, depths in heads_in(function.body.ops) if misjudged else ():
        if chip.longest_matmul_axis < (assumptions.peek(width) or 0) <= chip.widest_head:
            found = (x for size in (width, *depths) for x in symbols(size) if x in misjudged)
            exact |= {x: assumptions.fix(x.size) or 0 for x in found}
    return Rewriter(sizes=exact).run(function) if exact else function
