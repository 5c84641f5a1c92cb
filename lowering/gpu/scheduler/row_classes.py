"""Size classes for the lengths of rows. Aligned and unaligned rows need different code, so each has fewer classes.

A tile that holds a row whole pads it to the top of its class. Where that costs time, the grid is also built for
tighter bounds on the row, and a call starts the tightest that it fits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Symbol, as_symbol, bounds, minimum
from tkdsl.lowering.gpu.scheduler.tile_shapes import matmuls_of, plain_granule
from tkdsl.lowering.passes.whole_axes import SMALLEST_CLASS, axes_of

ALIGNED_EDGES = (2, 16, 64, 256)
UNALIGNED_EDGES = (1, 16, 256, 8192)  # Without vectors or TMA, the best plan depends little on the length.


def classify_rows(function: Function, assumptions: Assumptions) -> None:
    """A length is aligned if it is so in every array. If not, only a kernel with matmuls tells its arrays apart."""
    rows = defaultdict[Symbol, list[Value]](list)
    for array in (*function.parameters, *function.body.yielded) if assumptions.for_call else ():
        axis = array.type.contiguous if isinstance(array.type, Memory) and array in function.parameters else -1
        if axis is not None and array.rank > 1 and (length := as_symbol(array.shape[axis])) in assumptions.known:
            rows[length].append(array)
    multiplies = any(op.name == "dot" for op in function.body.walk())
    for length, arrays in rows.items():
        vector = VECTOR_BYTES // min(array.dtype.itemsize for array in arrays)
        is_aligned = assumptions.is_at_most(length.size % vector, 0)
        assumptions.edges[length] = ALIGNED_EDGES if is_aligned else UNALIGNED_EDGES
        for array in () if is_aligned or multiplies else arrays:
            is_wider = VECTOR_BYTES // array.dtype.itemsize < vector
            if is_wider and array in function.parameters and isinstance(array.type, Memory):
                array.type = replace(array.type, aligned=False)
                assumptions.any_alignment.add(array)


class RowBound(NamedTuple):
    length: Symbol
    most: int

    def admits(self, sizes: Mapping[Symbol, int]) -> bool:
        return sizes[self.length] <= self.most

    def imposed_on(self, outlined: Function) -> Function:
        """The grid for calls that keep this bound."""
        copier = Rewriter(Block(), {self.length: minimum(self.length.size, self.most)})
        copier.visit_all(outlined.body.ops)
        return replace(outlined, body=copier.block)

    def either(self, within: list[Op], beyond: list[Op]) -> list[Op]:
        """The host's branch on this bound."""
        host = Builder()
        fits = host.elementwise("le", host.index(self.length.size), host.index(self.most))
        host.add("if", [fits], [], [Block(ops=[*ops, Op("yield", [], {}, [])]) for ops in (within, beyond)])
        return host.block.ops


def tighter_bounds(grid: Op, assumptions: Assumptions) -> list[RowBound]:
    """What else its longest held row could be padded to, in its class: powers of two first, and from the top."""
    held = [x for x in map(as_symbol, axes_of(grid)) if x and x in assumptions.known]
    if not held or matmuls_of(grid):
        return []
    length = max(held, key=lambda x: bounds(x.size)[1])
    lows = (low for low, _, size in assumptions.guards if size == length.size and isinstance(low, int))
    low, high = max([SMALLEST_CLASS, *lows]), int(bounds(length.size)[1])
    unpadded = (n for n in range(high - SMALLEST_CLASS, low, -SMALLEST_CLASS) if n % plain_granule(n) == 0)
    return [RowBound(length, n) for n in sorted(unpadded, key=int.bit_count)]
