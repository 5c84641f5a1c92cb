"""Asks the target's own scheduler for the time of a planned launch, which is far slower than estimating it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tkdsl.errors import CompileError
from tkdsl.ir.assumptions import TYPICAL_TILE
from tkdsl.ir.core import Block, Function, Memory, Op, Type, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, as_symbol, symbols
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.whole_axes import axes_of
from tkdsl.lowering.performance_warnings import collect_performance_warnings

STEEP = 1.5  # A held axis that is this much dearer for each element at its longest is worth a variant for that case.


class Timer(NamedTuple):
    seconds: Callable[[Function], float]  # of a fused function whose sizes are all constants
    is_complete: bool  # whether it counts memory and idle workers too, and so can settle a close call


def scheduled_seconds(grid: Op, sizing: Sizing, timer: Timer, is_exact: bool = False) -> float:
    """Times a copy of `grid` at its typical sizes, so that the target's passes specialise nothing in the original.

    With `is_exact`, the axes that it holds beside a matmul are specialised on, as they are in every rival plan.
    """
    free = grid.free_values()
    lengths = [symbol for value in free for size in value.shape for symbol in symbols(size)]
    used = [symbol for op in grid.walk() for symbol in op.symbols() if symbol in free]
    sizes = {symbol: sizing.assumptions.typical(symbol.size) for symbol in (*lengths, *used)}
    # Whether an axis that is held beside a matmul fits the registers hangs on its length, so its longest is timed too.
    held = {as_symbol(size) for size in axes_of(grid)} if any(op.name == "dot" for op in grid.walk()) else ()
    longest = {x: sizing.assumptions.class_of(x).high for x in sizes if x in held and x in sizing.assumptions.known}
    if is_exact:
        sizes, longest = sizes | {x: sizing.assumptions.fix(x.size) or sizes[x] for x in longest}, {}
    excess = max((length / sizes[x] for x, length in longest.items()), default=1)  # Its rivals may not hold that axis.
    operands = {value for op in grid.walk() for value in op.operands}
    parameters = [value for value in free if value in operands]
    function = Function("launch", parameters, [], Block(), Block(ops=[grid, Op("return", [], {}, [])]))
    seconds = _seconds(function, sizes, timer)
    if excess == 1 or max(longest.values()) <= TYPICAL_TILE or seconds == math.inf:  # Any shorter axis fits.
        return seconds
    at_longest = _seconds(function, sizes | longest, timer) / excess
    if at_longest > STEEP * seconds and all(sizing.assumptions.is_at_most(x.size, sizes[x]) for x in longest):
        return seconds
    return max(seconds, at_longest)


def _seconds(function: Function, sizes: Mapping[Symbol, Size], timer: Timer) -> float:
    try:
        with collect_performance_warnings(strict=False):
            return timer.seconds(_Outliner(sizes=sizes).run(function))
    except CompileError:  # No schedule fits the machine.
        return math.inf


class _Outliner(Rewriter):
    def type_of(self, old: Value) -> Type:
        """An allocation that becomes a parameter keeps the layout that it would be given."""
        type = super().type_of(old)
        if isinstance(type, Memory) and old.rank and old.made_by("alloc"):
            return replace(type, contiguous=old.rank - 1, aligned=True)
        return type
