"""Cache blocking: chooses each tile's size, by a search of the cost model for matmuls and greedily otherwise."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, LoopAxis, Op, Shape, Value
from tkdsl.ir.ops import written_memory
from tkdsl.ir.ops.tile_lists import block_lengths
from tkdsl.ir.sizes import Size, Symbol, as_symbol, bounds, round_up, symbols
from tkdsl.lowering.cpu.queries import ACCESSES, accessed_tile, contiguous_tile_axis, is_tile
from tkdsl.lowering.cpu.scheduler.cost_model import LARGEST_ACCESS, TYPICAL_LENGTH, Scenario, cost_models
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.cpu.vectorize.vector_axes import FEWEST_SCANS, is_long, scans_across
from tkdsl.lowering.fusion.loop_nests.collapsing import FEWEST_TAPS
from tkdsl.lowering.passes.tiling import Tiling
from tkdsl.lowering.schedule import Schedule, named_tiles, tile_symbol

SIZE_CLASSES = (1, 32, 256)  # a matmul's axis is specialized for the first of these that bounds it, if any does
MATMUL_TILES = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048)
ITERATIONS_PER_THREAD = 8  # beyond this, load imbalance hardly shows
ROWS_REDUCED = 64  # enough to split into several long memory streams
ROWS_REDUCED_APART = 256  # where each has its own result, so that more of them cost no accuracy
STENCIL_ROWS = 128
LONGEST_RUN = 2048  # of contiguous elements; longer ones stream no faster
SHORTEST_RUN = 512  # for the hardware to prefetch, where rows lie far apart

TileSizes = dict[Symbol, int]


def classify_sizes(function: Function, assumptions: Assumptions) -> TileSizes:
    """The size class of each matmul axis and row length: an upper bound, if a small one would change the plan."""
    known: TileSizes = {}

    def classify(grid: Op, tile_sizes: Collection[Symbol], limits: Sequence[int]) -> None:
        for axis in named_tiles(grid).values():
            for size in symbols(axis.range.stop) if axis.tile_size in tile_sizes else ():
                if size in function.sizes and size not in known:
                    fitting = (limit for limit in limits if assumptions.is_at_most(size.size, limit))
                    known[size] = next(fitting, TYPICAL_LENGTH)

    for grid in function.grids():
        operands = [value for op in grid.walk() if op.name == "dot" for value in op.operands]
        classify(grid, {s for value in operands for size in value.shape for s in symbols(size)}, SIZE_CLASSES)
    for grid in (grid for grid in function.grids() if len(named_tiles(grid)) > 1):
        classify(grid, _contiguous_tiles(grid), SIZE_CLASSES[-1:])
        classify(grid, _tiles_across_scans(grid), [FEWEST_SCANS // 2])
    return known


def _contiguous_tiles(grid: Op) -> set[Symbol]:
    """The tile sizes along which the largest accesses are contiguous. Smaller accesses matter little."""
    ranks = {op: _long_axes(accessed_tile(op)) for op in grid.walk() if op.name in ACCESSES}
    return {
        symbol
        for op, rank in ranks.items()
        if rank == max(ranks.values()) and (axis := contiguous_tile_axis(op)) is not None
        for symbol in symbols(accessed_tile(op).shape[axis])
    }


def _tiles_across_scans(grid: Op) -> set[Symbol]:
    """The tile sizes that should fill vectors with rows, for a scan that is cheaper with a row in each lane."""
    scans = (op for op in grid.walk() if scans_across(op))
    return {s for op in scans for i, size in enumerate(op.results[0].shape) if i != op["axis"] for s in symbols(size)}


def free_axes(grid: Op, pin: Schedule) -> list[LoopAxis]:
    return [axis for name, axis in named_tiles(grid).items() if not axis.range.step and name not in pin.tiles]


def dynamic_axes(grid: Op, pin: Schedule, steps: TileSizes, machine: Machine) -> dict[LoopAxis, int]:
    """The axes whose tiles a launch may shrink, to balance the load among its threads, and the granule of each.

    Where vectors may run along an axis, its tiles keep whole ones.
    """
    free = (axis for axis in free_axes(grid, pin) if axis in grid.axes and axis.range.multiple_of == 1)
    blocks, contiguous, found = block_lengths(grid), _contiguous_tiles(grid), {}
    is_by_rows = not any(op.name == "dot" or scans_across(op) for op in grid.walk())
    for axis in (axis for axis in free if axis.tile_size not in blocks):
        granule = 1 if is_by_rows and axis.tile_size not in contiguous else machine.granule
        if (step := steps[tile_symbol(axis)]) > 1 and step % granule == 0:
            found[axis] = granule
    return found


def choose_tiles(grid: Op, pin: Schedule, known: TileSizes, machine: Machine) -> TileSizes:
    named = named_tiles(grid)
    steps: TileSizes = {
        tile_symbol(axis): axis.range.step or pin.tiles.get(name) or axis.range.multiple_of
        for name, axis in named.items()
    }
    if any(op.name == "dot" for op in grid.walk()):
        return _for_matmuls(grid, free_axes(grid, pin), steps, known, machine)
    return _for_streaming(grid, free_axes(grid, pin), steps, known, machine)


def longest_tile(axis: LoopAxis, known: TileSizes) -> float:
    length: Size = axis.range.stop - axis.range.start
    bound = known.get(as_symbol(length), TYPICAL_LENGTH)  # type: ignore[arg-type]
    return max(min(bounds(length)[1], bound if bound < TYPICAL_LENGTH else math.inf), 1)


def _for_matmuls(grid: Op, free: list[LoopAxis], steps: TileSizes, known: TileSizes, machine: Machine) -> TileSizes:
    """Coordinate descent over the tile sizes for each choice of layouts, then a local search over aspect ratios."""
    options: dict[Symbol, list[int]] = {}
    blocks = block_lengths(grid)
    for axis in free:
        multiple, longest = axis.range.multiple_of, longest_tile(axis, known)
        sizes = sorted({int(min(size, longest)) for size in (1, *MATMUL_TILES)})
        options[tile_symbol(axis)] = [
            round_up(size, multiple) for size in sizes if blocks.get(axis.tile_size, size) % size == 0
        ]
    scenarios: dict[tuple[int, ...], Scenario] = {}

    def scenario(choice: TileSizes) -> Scenario:
        key = tuple(choice.values())
        return scenarios.get(key) or scenarios.setdefault(key, Scenario(grid, known, choice))

    found = []
    for cost in cost_models(grid, machine):
        best = steps | {symbol: min(sizes, key=lambda size: abs(size - 256)) for symbol, sizes in options.items()}
        for symbol in [*reversed(options)] * 2:
            best = min((best | {symbol: size} for size in options[symbol]), key=lambda choice: cost(scenario(choice)))
        found.append((cost, best))
    cost, best = min(found, key=lambda pair: pair[0](scenario(pair[1])))
    while True:
        better = min((best, *_aspect_changes(best, options)), key=lambda choice: cost(scenario(choice)))
        if better is best:
            return best
        best = better


def _aspect_changes(steps: TileSizes, options: Mapping[Symbol, list[int]]) -> Iterator[TileSizes]:
    """Doubles one tile size and halves another. The footprint is unchanged, so coordinate descent misses these."""
    for longer, shorter in itertools.permutations(options, 2):
        if 2 * steps[longer] in options[longer] and steps[shorter] // 2 in options[shorter]:
            yield steps | {longer: 2 * steps[longer], shorter: steps[shorter] // 2}


def _long_axes(value: Value) -> int:
    return sum(is_long(value, axis) for axis in range(value.rank))


def _for_streaming(grid: Op, free: list[LoopAxis], steps: TileSizes, known: TileSizes, machine: Machine) -> TileSizes:
    """Doubles the contiguous tile sizes, then the others, while the largest value fits L1."""
    contiguous = _contiguous_tiles(grid)
    tiles = [value for op in grid.walk() for value in op.results if is_tile(value)]
    shapes, budget = {value.shape for value in tiles}, machine.l1_bytes // 4
    least, longest, rows, stored = machine.lanes, LONGEST_RUN, 1, set[Shape]()
    if len(contiguous) <= 1 and _only_reduces(grid):  # with two, one tile is stored to be transposed
        least, longest, rows, rank = budget, budget, ROWS_REDUCED, max(map(_long_axes, tiles))
        stored = {value.shape for value in tiles if _long_axes(value) < rank}
        if all(axis in grid.axes for axis in free if axis.tile_size not in contiguous):
            rows = ROWS_REDUCED_APART
    elif contiguous.isdisjoint(axis.tile_size for axis in grid.axes):
        longest = budget  # Loops sweep the rows, and a second sweep finds them in cache only if they are few.

    gathered = Counter(op.operands[0] for op in grid.walk() if op.name == "gather" and op.result.rank > 1)
    if max(gathered.values(), default=0) >= FEWEST_TAPS:  # A stencil has many vectors to prepare for each tile.
        rows, stored = STENCIL_ROWS, shapes

    # A load gets a buffer after all if its array is written, or if it may go out of bounds.
    written, accesses = written_memory(grid), [op for op in grid.walk() if op.name in ACCESSES]
    stored |= {op.result.shape for op in accesses if op.results and op.operands[0] in written}
    most_streamed = LARGEST_ACCESS // 4 // max(len(accesses) // 4, 1)

    def largest_if_doubled(symbol: Symbol, among: Collection[Shape]) -> int:
        doubled = Tiling(steps | {symbol: 2 * steps[symbol]})
        affected = (shape for shape in among if any(symbol in symbols(size) for size in shape))
        return max((math.prod(map(doubled.longest, shape)) for shape in affected), default=0)

    def grow(axes: list[LoopAxis], least: int, most: int, budget: int = budget) -> None:
        while axes:
            axis = axes.pop(0)
            symbol = tile_symbol(axis)
            has_scratch = largest_if_doubled(symbol, stored) <= machine.scratch_target // 4
            is_short = steps[symbol] < least and has_scratch and largest_if_doubled(symbol, shapes) <= most_streamed
            fits = largest_if_doubled(symbol, shapes) <= budget
            if steps[symbol] < min(most, longest_tile(axis, known)) and (fits or is_short):
                steps[symbol] *= 2
                axes.append(axis)

    across = _tiles_across_scans(grid) - contiguous
    grow([axis for axis in reversed(free) if axis.tile_size in across], machine.granule, machine.granule)
    along = [axis for axis in reversed(free) if axis.tile_size in contiguous]
    grow([*along], least, longest)
    if max(map(_long_axes, tiles), default=0) <= max((_long_axes(accessed_tile(op)) for op in accesses), default=0):
        grow([*along], least, SHORTEST_RUN, machine.l2_bytes // 16)  # Memory is dearer than missing L1.
    grow([axis for axis in reversed(free) if axis.tile_size not in contiguous], rows, budget)
    return steps


def _only_reduces(grid: Op) -> bool:
    """Whether the largest tiles stream from their arrays into a single reduction, and so need no buffer."""
    made = [value for op in grid.walk() for value in op.results]
    rank = max(map(_long_axes, made), default=0)
    ends = [
        op.name
        for op in grid.walk()
        if any(is_tile(value) and _long_axes(value) == rank for value in op.operands)
        and not (op.results and op.name != "scan" and _long_axes(op.results[0]) == rank)
    ]
    return rank > 1 and ends == ["reduce"]
