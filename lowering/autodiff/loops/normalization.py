"""Brings a function with loops into the form that is reversed.

It has no checks or prints, since the forward pass has made them. No grid lies in another, and all memory is allocated
outside the loops. Every tile size is pinned, because a tape and its replay have to agree on it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.core import Block, Function, LoopAxis, Op, Range, Tensor
from tkdsl.ir.ops import ENDLESS, INDEXED, OPS, Effect, is_guarded, source_shape, written_memory
from tkdsl.ir.sizes import Symbol, at_most, divide_up, maximum, minimum, round_up, symbols
from tkdsl.lowering.autodiff.data_movement import ArrayBuilder
from tkdsl.lowering.autodiff.loops.checkpointing import is_linear, needed_states
from tkdsl.lowering.autodiff.loops.costs import LoopCosts
from tkdsl.lowering.autodiff.loops.untiling import untile
from tkdsl.lowering.fusion.loop_nests.indices import known_bound
from tkdsl.lowering.fusion.preprocess.control_flow import HOST_TILE
from tkdsl.lowering.fusion.preprocess.grid_collapsing import collapse_grids
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.passes.accesses.slice_pushdown import push_slices
from tkdsl.lowering.passes.simplify import simplify
from tkdsl.lowering.rewriting import expand_ops

OPEN = "open"  # an attribute of a grid: for each axis, whether the program left its tile size open
MATMUL_TILE, SMALLEST_MMA, MATMULS_ON_CHIP = 64, 16, 4
TILES_ON_CHIP = 8  # of the widest kind, in the room that a forward pass would give to one


def without_tiling(function: Function, costs: LoopCosts) -> Function:
    """A copy in which the loops that only tile are whole-array math."""
    function = simplify(function)
    expand_ops(function.body, lambda op: [] if op.name in ("expect", "print") else [op])
    # With one worker a loaded range stays whole. Its parts would all seem to share what it reads.
    _collapse(function.body, Sizing(function, costs.assumptions, replace(costs.chip, workers=1)))
    function = untile(function, costs)
    _bound_loaded_ranges(function)
    return simplify(function)


def normalized(function: Function, costs: LoopCosts) -> Function:
    function = push_slices(function)
    _pin_tiles(function.body, costs)
    function = simplify(function)
    for grid in function.grids():
        hoist_loads(grid, costs)
    _predicate_breaks(function.body)
    function.body.ops = [new for op in function.body.ops for new in _with_allocations_hoisted(op)]
    return function


def _bound_loaded_ranges(function: Function) -> None:
    """A range stays inside the arrays that each of its iterations indexes. That bounds the size of its tapes."""
    known = {*function.sizes, *function.parameters}.__contains__

    def bounded(loop: Op, axis: LoopAxis) -> Range:
        span, position, size = axis
        if known_bound(span.stop - span.start, True, known) is not None:
            return span
        for op in (op for op in loop.body.ops if op.name in ("load", "store") and not op.attributes.get("padded")):
            for start, extent, length in zip(op["origin"], op["extent"], source_shape(op)):
                if isinstance(shift := start - position.size, int) and extent == (size and size.size):
                    return replace(span, start=maximum(span.start, -shift), stop=minimum(span.stop, length - shift))
        return span

    for op in (op for op in function.body.walk() if op.axes):
        op.attributes["ranges"] = tuple(bounded(op, axis) for axis in op.axes)


def _collapse(block: Block, sizing: Sizing) -> None:
    block.ops = [collapse_grids(op, sizing) if op.name == "grid" else op for op in block.ops]
    for region in (region for op in block.ops if op.name != "grid" for region in op.regions):
        _collapse(region, sizing)


def _pin_tiles(block: Block, costs: LoopCosts) -> None:
    for op in block.ops:
        if op.name == "grid":
            op.attributes[OPEN] = tuple(not axis.range.step for axis in op.axes)
            _pin(op, _tile_sizes(op, costs))
            continue
        _pin(op, {axis: HOST_TILE for axis in op.axes if not axis.range.step})
        for region in op.regions:
            _pin_tiles(region, costs)


def reopen_tiles(body: Block, costs: LoopCosts) -> None:
    """Leaves a tile size to the scheduler again, where no copy or tape has come to depend on it.

    A matmul that lacks the axis would be repeated for each of the smaller tiles, so it too keeps the size, unless
    those would run on workers that stand idle.
    """

    def is_free(grid: Op, axis: LoopAxis) -> bool:
        own = axis.position.size, axis.tile_size and axis.tile_size.size
        for op in (op for op in grid.walk() if OPS[op.name].effect in (Effect.READ, Effect.WRITE)):
            windows = zip(op.attributes.get("origin", ()), op.attributes.get("extent", ()))
            moving = [window for window in windows if axis.position in symbols(window[0])]
            if op.name in INDEXED or (moving != [own] and (moving or OPS[op.name].effect is Effect.WRITE)):
                return False
        repeats = any(all(own[1] not in x.shape for x in op.multiplicands) for op in grid.walk() if op.name == "dot")
        return not repeats or 2 * math.prod(map(costs.trips, grid.axes)) <= costs.chip.workers

    for grid in (op for op in body.walk() if OPEN in op.attributes):
        pairs = zip(grid.axes, grid.attributes.pop(OPEN))
        spans = (replace(x.range, step=None) if was_open and is_free(grid, x) else x.range for x, was_open in pairs)
        grid.attributes["ranges"] = tuple(spans)


def _pin(scope: Op, steps: dict[LoopAxis, int]) -> None:
    for op in (op for op in scope.walk() if op.axes):
        spans = ((axis.range, steps.get(axis)) for axis in op.axes)
        op.attributes["ranges"] = tuple(replace(x, step=round_up(n, x.multiple_of)) if n else x for x, n in spans)


def _matmul_tiles(grid: Op, axes: Sequence[LoopAxis], costs: LoopCosts) -> dict[LoopAxis, int]:
    """A short axis of the grid, such as a head, is one tile, so that no iterations share along it. The tiles then halve
    until the operands of several matmuls fit on chip together."""
    step, dots = min(MATMUL_TILE, costs.chip.longest_matmul_axis), [op for op in grid.walk() if op.name == "dot"]
    steps = {axis: 2 * step if axis in grid.axes and step < costs.trips(axis) <= 2 * step else step for axis in axes}

    def staged(dot: Op) -> int:
        given: dict[Symbol, int] = {axis.tile_size: step for axis, step in steps.items() if axis.tile_size}
        return sum(costs.count(math.prod(x.shape), given) * x.dtype.itemsize for x in dot.multiplicands)

    while (
        max(steps.values(), default=0) > SMALLEST_MMA
        and MATMULS_ON_CHIP * max(map(staged, dots)) > costs.chip.shared_bytes
    ):
        steps[max(steps, key=steps.__getitem__)] //= 2
    return steps


def _tile_sizes(grid: Op, costs: LoopCosts) -> dict[LoopAxis, int]:
    """Without matmuls, the tiles double in turn, while they fit on chip and the grid still fills the machine."""
    axes = [axis for op in grid.walk() for axis in op.axes if not axis.range.step]
    if any(op.name == "dot" for op in grid.walk()):
        return _matmul_tiles(grid, axes, costs)
    volumes = {math.prod(x.shape) for op in grid.walk() for x in op.results if isinstance(x.type, Tensor)}
    # The segments of such a loop can fill the machine.
    has_loop = any(op.name == "for" and needed_states(op) and is_linear(op) for op in grid.body.ops)
    room = max(costs.chip.longest_row // TILES_ON_CHIP, 1)

    def widest(steps: dict[LoopAxis, int]) -> int:
        given: dict[Symbol, int] = {axis.tile_size: step for axis, step in steps.items() if axis.tile_size}
        return max((costs.count(volume, given) for volume in volumes), default=1)

    def is_good(steps: dict[LoopAxis, int]) -> bool:
        blocks = math.prod(divide_up(costs.trips(axis), steps.get(axis, 1)) for axis in grid.axes)
        return widest(steps) <= (room if blocks >= costs.chip.workers or has_loop else room // TILES_ON_CHIP)

    steps, growing = dict.fromkeys(axes, 1), axes[::-1]
    while growing:
        axis = growing.pop(0)
        if steps[axis] < costs.trips(axis) and is_good(doubled := steps | {axis: 2 * steps[axis]}):
            steps, growing = doubled, [*growing, axis]
    return steps


def hoist_loads(grid: Op, costs: LoopCosts) -> None:
    """Moves invariant loads out of the grid's loops. Their cotangents are then summed on chip, and stored once."""
    written, longest = written_memory(grid), costs.chip.longest_row
    loads = (op for op in grid.walk() if op.name == "load" and "bits" not in op.attributes)
    tiles = {
        op for op in loads if op.operands[0] not in written and all(costs.fits(n, longest) for n in op.result.shape)
    }
    expand_ops(grid.body, lambda op: _with_loads_hoisted(op, tiles))


def _with_loads_hoisted(loop: Op, loads: set[Op]) -> list[Op]:
    if loop.name != "for":
        return [loop]
    inside = set(loop.body.defined())
    hoisted = [op for op in loop.body.ops if op in loads and inside.isdisjoint(op.inputs())]
    loop.body.ops = [op for op in loop.body.ops if op not in hoisted]
    span = loop.axes[0].range
    for op in hoisted if is_guarded(loop) or not at_most(span.start + 1, span.stop) else ():
        op.attributes["padded"] = True  # The program need not have made this load.
    return [*hoisted, loop]


def _predicate_breaks(block: Block) -> None:
    """Outside grids, a `range` that may `break` runs to its end and skips its body, so that the host can run it."""
    for op in (op for op in block.ops if op.name != "grid"):
        for region in op.regions:
            _predicate_breaks(region)
        if is_guarded(op) and op.axes[0].range.stop != ENDLESS:
            del op.attributes["guarded"]
            builder, skipped = ArrayBuilder(), Block(ops=[Op("yield", op.carried, {}, [])])
            builder.location = op.location
            branch = builder.add("if", op.carried[:1], [x.type for x in op.carried], [Block(ops=op.body.ops), skipped])
            builder.add("yield", branch.results)
            op.body.ops = builder.block.ops


def _with_allocations_hoisted(op: Op) -> list[Op]:
    allocations = [inner for region in op.regions for inner in region.walk() if inner.name == "alloc"]
    for region in op.regions:
        expand_ops(region, lambda inner: [] if inner.name == "alloc" else [inner])
    return [*allocations, op]
