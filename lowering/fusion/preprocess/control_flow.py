"""Rewrites loops and branches so that whole-array work can be fused within each of their bodies.

The host launches grids but cannot read their data, and no tile can hold a whole array. So loop-carried values and
branch results go through memory where they must, and a loop with a data-dependent bound runs inside a launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.dependence import forward_slice
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, LoopAxis, Note, Op, Tensor, Value
from tkdsl.ir.ops import ENDLESS, OPS, Effect, is_guarded, reads_memory
from tkdsl.ir.ops.gather_scatter import fetches
from tkdsl.ir.sizes import Size, minimum
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.fusion.loop_nests.nests import UserGrid
from tkdsl.lowering.fusion.loop_nests.reshapes import in_two_steps
from tkdsl.lowering.fusion.notes import SortNote, StoredNote, quote
from tkdsl.lowering.fusion.preprocess.atomics import as_tile, tile_atomic
from tkdsl.lowering.fusion.preprocess.grid_collapsing import as_loops, collapse_grids, with_few_iterations
from tkdsl.lowering.fusion.sizing import Sizing, byte_count, longest_in
from tkdsl.lowering.fusion.sorting.radix import sort_in_memory
from tkdsl.lowering.fusion.sorting.streaming import stream_in_grid, stream_rows
from tkdsl.lowering.performance_warnings import note_performance_warning
from tkdsl.lowering.rewriting import expand_ops

HEAVY = 1 << 20  # An array with more elements than this is too large for one block.
HOST_TILE = 4096  # the tile size of a `tk.tiles` loop that runs on the host


def data_dependent(block: Block) -> set[Value]:
    """Returns the values that depend on the contents of arrays."""
    readers = (op for op in block.walk() if reads_memory(op) or (not op.regions and any(x.rank for x in op.operands)))
    atomics = filter(fetches, block.walk())
    return forward_slice((result for op in (*readers, *atomics) for result in op.results), block.ops)


class ControlFlowLowering:
    """Also lowers streaming `topk`s and long sorts. Afterwards `grids` has every outermost grid."""

    def __init__(self, scratch: Scratch, sizing: Sizing, grids: Mapping[Op, UserGrid]) -> None:
        self.scratch = scratch
        self.sizing = sizing
        self.grids = dict(grids)
        self.notes: list[Note] = []

    def outside_grids(self, block: Block, data: set[Value]) -> None:
        ops: list[Op] = []
        for op in block.ops:
            if op in self.grids:
                ops.append(op)
            elif op.name == "for" and (_has_loaded_bound(op, data) or _has_only_scalar_work(op)):
                data.update(op.results)
                ops += self._in_one_block(op)
            elif op.name == "grid":
                ops.append(self._user_grid(collapse_grids(op, self.sizing)))
            elif fetches(op):
                grid, load = tile_atomic(op, [size != 1 for size in op.result.shape], self.scratch)
                ops += [self._user_grid(grid), load]
            elif op.name == "topk":
                launches, streaming = stream_rows(op, self.scratch)
                ops += launches
                self.grids |= streaming
            elif op.name == "sort" and not self.sizing.can_sort(op["length"], op.result.dtype):
                self.outside_grids(passes := self._sorted_in_memory(op), data)
                ops += passes.ops
            elif op.regions:
                if op.name == "for" and op.axes[0].tile_size:
                    _fix_tile_size(op)
                guard = _guard(op)
                ops += self._through_memory(op, lambda value: value.rank > 0 or value in data, ())
                if not data.isdisjoint(guard):
                    _predicate_body(op, *guard)
                for region in op.regions:
                    self.outside_grids(region, data)
            else:
                ops += in_two_steps(op, self.sizing) if op.name == "reshape" else [op]
        block.ops = ops

    def _in_one_block(self, loop: Op) -> list[Op]:
        """Wraps a loop in a grid of one iteration, so that it runs on the device."""
        allocations = [op for op in loop.walk() if op.name == "alloc"]
        for region in (region for op in list(loop.walk()) for region in op.regions):
            region.ops = [op for op in region.ops if op.name != "alloc"]
        if any(op.name == "grid" and op.axes for op in loop.walk()) or self._is_heavy(loop):
            hint = "loop over a `range` whose bound is a scalar argument, and `break`; or put the loop inside the grid"
            message = "only an array's contents tell when this loop ends, so one block runs it"
            note_performance_warning(message, loop.location, hint)
        outer = loop.results
        inner = [Value(value.type, value.name) for value in outer]
        windows = [self.scratch.allocate(value.name, value.dtype, value.shape, loop.location) for value in outer]
        stores = [window.store(value, loop.location) for window, value in zip(windows, inner)]
        grid = Op("grid", [], {"ranges": ()}, [], [Block(ops=[replace(loop, results=inner), *stores])], loop.location)
        loads = [window.load(value, loop.location) for window, value in zip(windows, outer)]
        return [*allocations, self._user_grid(collapse_grids(grid, self.sizing)), *loads]

    def _is_heavy(self, loop: Op) -> bool:
        shapes = {value.shape for op in loop.walk() for value in op.results}
        return any(self.sizing.figure(math.prod(shape)) > HEAVY for shape in shapes)

    def _user_grid(self, grid: Op) -> Op:
        long = self.sizing.long_axes(grid)
        if any(
            op.name == "sort" and op["length"] in long and not self.scratch.knows(op["length"]) for op in grid.walk()
        ):
            grid = with_few_iterations(grid, self.sizing)  # Each has room for the longest that a loaded row could be.
        while self._lower_long_sorts(grid, long):
            long = self.sizing.long_axes(grid)
        expand_ops(grid.body, lambda op: stream_in_grid(op) if op.name == "topk" else [op])
        expand_ops(grid.body, lambda op: self._atomic_in_grid(op, long, grid) if fetches(op) else [op])
        carried = {size: op for op in grid.walk() if op.name == "for" for value in op.results for size in value.shape}
        for size in carried.keys() & long:
            if not self.sizing.is_known(size) and not self.sizing.assumptions.for_call and grid.axes:
                long.remove(size)  # The signature leaves it open, so `bound_whole_axes` will ask for a number.
        values = (value for op in grid.walk() for value in (*op.operands, *op.results))
        sizes = {size for value in values if isinstance(value.type, Tensor) for size in value.shape}
        within = self.grids[grid] = UserGrid(grid.axes, sizes - long)

        def is_too_long(value: Value) -> bool:
            return any(size not in within.held for size in value.shape)

        expand_ops(grid.body, lambda op: self._through_memory(op, is_too_long, grid.axes) if op.regions else [op])
        return grid

    def _sorted_in_memory(self, sort: Op, grid: Sequence[LoopAxis] | None = None) -> Block:
        self.notes.append(SortNote(sort.location, "sorts in memory, because a tile may not hold a whole row"))
        return sort_in_memory(sort, self.scratch, self.sizing, grid)

    def _lower_long_sorts(self, grid: Op, long: set[Size]) -> bool:
        """Returns whether there were any."""

        def is_held(sort: Op) -> bool:
            length = sort["length"]
            return length not in long and self.sizing.can_sort(longest_in(grid, length), sort.result.dtype)

        if sorts := [op for op in grid.walk() if op.name == "sort" and not is_held(op)]:
            lowered = {op: self._sorted_in_memory(op, grid.axes).ops for op in sorts}
            expand_ops(grid.body, lambda op: lowered.get(op, [op]))
        return bool(sorts)

    def _atomic_in_grid(self, atomic: Op, long: set[Size], grid: Op) -> list[Op]:
        if not any(tiled := [size in long for size in atomic.result.shape]):
            return [atomic] if tiled else as_tile(atomic)
        inner, load = tile_atomic(atomic, tiled, self.scratch, grid.axes)
        return [*as_loops(inner.axes, inner.body.ops, inner), load]

    def _through_memory(self, op: Op, moves: Callable[[Value], bool], grid: Sequence[LoopAxis]) -> list[Op]:
        """Rewrites a loop or branch to keep in memory each result for which `moves` is true."""
        before, after, place = [], [], op.location
        for i in reversed([i for i, result in enumerate(op.results) if moves(result)]):
            if op.name == "for":
                carried = op.carried[i]
                op.body.arguments.remove(carried)
            result = op.results.pop(i)
            window = self.scratch.allocate(result.name or "carried", result.dtype, result.shape, place, grid)
            reason = ("a loop carries it" if op.name == "for" else "a branch gives it") + ", and no tile can hold it"
            nbytes = self.sizing.figure(byte_count(window.memory))
            self.notes.append(StoredNote(quote(result.name, place), place, reason, nbytes))
            if op.name == "for":
                before.append(window.store(op.operands.pop(i), place))
                op.body.ops.insert(0, window.load(carried, place))
            for region in op.regions:
                region.ops.insert(-1, window.store(region.yielded.pop(i), place))
            after.append(window.load(result, place))
        return [*before, op, *after]


def _guard(op: Op) -> list[Value]:
    return op.carried[:1] if is_guarded(op) else []


def _has_loaded_bound(loop: Op, data: set[Value]) -> bool:
    """Whether the host cannot bound the number of iterations, because that depends on the contents of an array."""
    bounds = Op("for", [], loop.attributes, []).symbols()
    return not data.isdisjoint([*bounds, *(_guard(loop) if loop.axes[0].range.stop == ENDLESS else ())])


def _predicate_body(loop: Op, guard: Value) -> None:
    """Predicates a loop that carries everything in memory. Iterations after its exit are launched but do nothing."""
    del loop.attributes["guarded"]
    *ops, end = loop.body.ops
    builder = Builder(loop.body)
    builder.location, loop.body.ops = loop.location, [op for op in ops if guard in op.results]
    builder.when(guard, [op for op in ops if guard not in op.results])
    loop.body.ops.append(end)


def _has_only_scalar_work(loop: Op) -> bool:
    ops = list(loop.walk())
    arrays = any(op.name in ("grid", "alloc") or any(value.rank for value in op.results) for op in ops)
    return not arrays and any(OPS[op.name].effect in (Effect.READ, Effect.WRITE) or op.name == "expect" for op in ops)


def _fix_tile_size(loop: Op) -> None:
    span, position, size = loop.axes[0]
    assert size is not None
    step = span.step or math.lcm(HOST_TILE, span.multiple_of)
    loop.attributes["ranges"] = (replace(span, step=step, tiled=False, multiple_of=1),)
    loop.body.arguments.remove(size)
    length = minimum(step, span.stop - position.size)
    loop.body.ops.insert(0, Op("index", [], {"size": length}, [size], location=loop.location))
