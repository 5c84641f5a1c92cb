"""Reuse analysis: what a grid's tiles have in common, which decides rasterization and the loads to multicast."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

from tkdsl.ir.analysis.dependence import forward_slice, reachable
from tkdsl.ir.core import LoopAxis, Op, Value
from tkdsl.ir.ops import is_guarded, reads_memory, written_memory
from tkdsl.ir.ops.gather_scatter import fetches, indices_of
from tkdsl.ir.sizes import Size, Symbol, evaluate, substitute, symbols
from tkdsl.lowering.gpu.encodings.costs import may_be_rewritten

Axes = frozenset[int]
_LONG = 1 << 20


class TileReuse:
    """Which of the grid's axes each op depends on, through its operands or the loops and branches round it."""

    def __init__(self, grid: Op) -> None:
        self.grid = grid
        self.place_of = cache(self._place_of)

    def _varying_along(self, axis: LoopAxis) -> set[Op]:
        values = forward_slice(filter(None, (axis.position, axis.tile_size)), self.grid.body.ops, inputs=control_inputs)
        varying = (op for op in self.grid.body.walk() if not values.isdisjoint(control_inputs(op)))
        return {inner for op in varying for inner in op.walk()}

    def _place_of(self, access: Op) -> tuple[Axes, set[Value]]:
        """The grid's axes that an access's address depends on, and all the values that it depends on."""
        indices = indices_of(access) if access.name in ("gather", "scatter") else []
        found = reachable([*_values_in(*access.attributes.get("origin", ())), *indices], _place_inputs)
        return frozenset(i for i, axis in enumerate(self.grid.axes) if axis.position in found), found

    def common_along(self, loads: Collection[Op]) -> dict[int, list[Op]]:
        """For each axis, the loads that neighbouring blocks make identically and in lockstep, and so can multicast."""
        written = written_memory(self.grid)
        if any(
            fetches(op) or (reads_memory(op) and op.operands[0] in written and "merges" not in op.attributes)
            for op in self.grid.walk()
        ):
            return {}  # The last cluster's spare block repeats its neighbour's work, and would race with it.
        loads = [op for op in loads if not may_be_rewritten(op)]  # Nothing would order a peer's next copy after that.
        varying = map(self._varying_along, self.grid.axes if loads else ())
        common = {i: [op for op in loads if op not in ops] for i, ops in enumerate(varying)}
        return {i: ops for i, ops in common.items() if ops}


def _values_in(*sizes: Size) -> list[Value]:
    return [symbol for size in sizes for symbol in symbols(size) if isinstance(symbol, Value)]


def _place_inputs(value: Value) -> list[Value]:
    if (op := value.producer) is None:
        return _values_in(value.low or 0)
    starts = (*op.attributes.get("origin", ()), op.attributes.get("start", 0), op.attributes.get("size", 0))
    return [*op.operands, *_values_in(*starts)]


def control_inputs(op: Op) -> list[Value]:
    """The values that decide a loop's trip count. For any other op, these are all its inputs."""
    if op.name != "for":
        return op.inputs()
    span = op.axes[0].range
    row = op["tile_list"].row if "tile_list" in op.attributes else 0
    return _values_in(span.start, span.stop, row) + (op.carried[:1] if is_guarded(op) else [])


def growing_axes(grid: Op) -> tuple[int, ...]:
    """The axes along which iterations get longer, as a causal mask makes them."""
    starts: dict[Symbol, Size] = {}  # An inner loop counts as it is in the first iteration of those round it.
    lengths = []
    for span, position, _ in (op.axes[0] for op in grid.walk() if op.name == "for"):
        starts[position] = substitute(span.start, starts)
        loaded = (value for value in _values_in(span.start) if value.producer)
        lengths.append(substitute(substitute(span.stop - span.start, starts), dict.fromkeys(loaded, 0)))

    def work_at(position: Value, at: int) -> int:
        following = (length for length in lengths if position in symbols(length))
        return sum(max(evaluate(n, {x: _sample(x) for x in symbols(n)} | {position: at}), 0) for n in following)

    early, late = _LONG // 1024, _LONG // 2
    return tuple(i for i, a in enumerate(grid.axes) if work_at(a.position, late) > 2 * work_at(a.position, early) > 0)


def _sample(symbol: Symbol) -> int:
    return 64 if symbol.low == 1 else _LONG  # a tile's size, or an array's


def follows_data(grid: Op) -> bool:
    """Whether the time that a tile takes depends on the arrays' contents."""
    loads = (result for op in grid.walk() if reads_memory(op) for result in op.results)
    loaded = forward_slice(loads, [grid], lambda op: not op.regions)
    return any(is_guarded(op) or not loaded.isdisjoint(control_inputs(op)) for op in grid.walk() if op.regions)
