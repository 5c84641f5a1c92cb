"""The VJPs of `for`, `grid` and `if`. Each emits its own kind of op, whose body replays the original and reverses that.

Within a region, the cotangent of an array from outside lives in a *shadow*: memory of the same shape. A load adds to
its window of the shadow. A store reads its window, and clears it if it overwrote something.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.builder import loop_body
from tkdsl.ir.core import Block, Function, LoopAxis, Memory, Op, Tensor, Value
from tkdsl.ir.dtypes import widened
from tkdsl.ir.ops import INDEXED, OPS, WINDOWED, Effect, reads_memory, window_axes, written_memory
from tkdsl.ir.ops.gather_scatter import gather, indices_of, scatter
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.autodiff.derivatives import Formula
from tkdsl.lowering.autodiff.loops.checkpointing import Checkpointer, needed_states, part_of
from tkdsl.lowering.autodiff.loops.costs import BACKWARD_WORK, LoopCosts
from tkdsl.lowering.autodiff.loops.distribution import (
    RECURRENCE_WORK,
    REST_WORK,
    Distributed,
    distributable_loop,
    distribute,
    in_segments,
    independent_iterations,
    recurrence_seconds,
)
from tkdsl.lowering.autodiff.loops.normalization import OPEN
from tkdsl.lowering.autodiff.loops.overlap import Access, accesses_in, covers, may_follow, may_repeat
from tkdsl.lowering.autodiff.loops.partial_sums import GridPlan, Part, cut_into_parts, plan_grid
from tkdsl.lowering.autodiff.loops.tapes import OVERWRITES, STATES, Replayer, Tapes, placeholder
from tkdsl.lowering.autodiff.one_hot_sums import argmax_flags
from tkdsl.lowering.autodiff.primal import Primal, depending_on, differentiable_operands
from tkdsl.lowering.autodiff.reverse_mode import ReversePass
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole

Update = Literal["store", "add", "atomic"]  # "store" if each element gets at most one addend


class Shadow(NamedTuple):
    memory: Value
    update: Update = "add"
    copy: tuple[Size, ...] = ()  # which of its copies this part of a grid adds to
    is_borrowed: bool = False  # whether it is where the cotangent was anyway, and is only read


class _PlannedGrid(NamedTuple):
    grid: Op
    accesses: Mapping[Value, Sequence[Access]]
    plan: GridPlan


@dataclass(frozen=True)
class Place:
    """What a block inherits from the regions around it."""

    function: Function
    tapes: Tapes
    costs: LoopCosts
    shadows: Mapping[Value, Shadow]
    grid: tuple[LoopAxis, ...] = ()  # the parallel axes, each of whose iterations needs tapes of its own
    blocks: int | None = None  # their typical number of iterations, or None outside grids


class RegionReversePass(ReversePass):
    """Reverses one block, and makes a pass like itself for each region in that."""

    def __init__(self, primal: Primal, place: Place) -> None:
        super().__init__(primal)
        self.place, self.can_allocate = place, place.blocks is None

    def ties(self, extreme: Op) -> tuple[Formula, Formula, Value]:
        return argmax_flags(self, extreme)

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops[::-1]:
            self.location = op.location
            if op.regions:
                self._region(op)
            elif op.name in WINDOWED + INDEXED and (shadow := self.place.shadows.get(op.operands[0])):
                (self._write if OPS[op.name].effect is Effect.WRITE else self._read)(op, shadow)
            else:
                super().run([op])

    # Accesses

    def _read(self, op: Op, shadow: Shadow) -> None:
        if (g := self.total(op.result)) is None:
            return
        if shadow.update == "atomic" or may_repeat(op):
            scatter(self, shadow.memory, g, self._indices(op, shadow, g), "add", padded=True)
        else:
            total = g if shadow.update == "store" else self.elementwise("add", self._fetch(op, shadow, g), g)
            self._put(op, shadow, total)

    def _write(self, op: Op, shadow: Shadow) -> None:
        self.refuse_atomic_extremes(op)
        g = self._fetch(op, shadow, op.operands[1])
        self.accumulate(op.operands[1], g)
        if OVERWRITES in op.attributes:
            self._put(op, shadow, self.zeros(g.shape, g.dtype))

    def _fetch(self, op: Op, shadow: Shadow, like: Value) -> Value:
        if op.name in INDEXED:
            return gather(self, shadow.memory, self._indices(op, shadow, like), like.shape, padded=True)
        return self.load(shadow.memory, **_window(op, shadow))

    def _put(self, op: Op, shadow: Shadow, value: Value) -> None:
        value = self.cast(value, shadow.memory.dtype)
        if op.name in INDEXED:
            scatter(self, shadow.memory, value, self._indices(op, shadow, value), None, padded=True)
        else:
            self.add("store", [shadow.memory, value], **_window(op, shadow))

    def _indices(self, op: Op, shadow: Shadow, like: Value) -> list[Value]:
        if op.name in INDEXED:
            return [*map(self.index, shadow.copy), *indices_of(op)]
        indices = list(map(self.index, (*shadow.copy, *op["origin"])))
        for axis, along in enumerate(window_axes(op)):
            at = len(shadow.copy) + along
            indices[at] = (self.positions(like.shape, axis) + self.formula(indices[at])).value
        return indices

    # Regions

    def _region(self, op: Op) -> None:
        if op.attributes.get(STATES) == "passive" or not (reached := self._reached(op)):
            return
        if op.name == "grid":
            self._grid(op, reached)
            return
        sources = [x for x in op.free_values() if x in reached and x not in self.place.shadows]
        accesses = accesses_in([op], sources) if self.can_allocate else {}
        shadows = {
            source: self._written(source, found) if any(x.writes for x in found) else self._zeroed(source)
            for source, found in accesses.items()
        }
        place = replace(self.place, shadows={**self.place.shadows, **shadows})
        outer = [x for x in _captured(op) if x in reached]
        (self._loop if op.name == "for" else self._branch)(op, reached, outer, place)
        self._collect(shadows)

    def _reached(self, op: Op) -> set[Value]:
        """The values in and around `op` that get a cotangent from it. Zeros for the others could meet infinities."""
        roots = [result for result in op.results if result in self.parts]
        writes = [x for x in op.walk() if OPS[x.name].effect is Effect.WRITE]
        roots += [x.operands[0] for x in writes if x.operands[0] in self.parts or x.operands[0] in self.place.shadows]
        reached = backward_slice(roots, [op], inputs=differentiable_operands)
        while stored := [x.operands[1] for x in writes if x.operands[0] in reached and x.operands[1] not in reached]:
            reached |= backward_slice(stored, [op], inputs=differentiable_operands)
        return reached & self.active

    def _reversed(
        self, replay: Block, seeds: Sequence[tuple[Value, Value]], sources: Sequence[Value], place: Place
    ) -> RegionReversePass:
        """Emits a replayed body and its reverse. `sources` are the states in it that depend on the arguments."""
        active = {*self.active, *sources}
        Checkpointer(place.tapes, place.costs, place.blocks or 1).plan(replay, depending_on(active, replay.ops))
        leaving = Op("yield", [value for value, _ in seeds], {}, [])
        inner = RegionReversePass(Primal(place.function, active, [*replay.ops, leaving]), place)
        self.block.ops += replay.ops
        inner.block, inner.location = self.block, self.location
        for value, cotangent in seeds:
            inner.accumulate(value, cotangent)
        inner.run(replay.ops)
        inner.location = self.location
        return inner

    def _total_or_zeros(self, value: Value) -> Value:
        return self.total(value) or self.zeros(value.shape, widened(value.dtype))

    def _branch(self, op: Op, reached: set[Value], outer: list[Value], place: Place) -> None:
        given, regions = [self.total(result) for result in op.results], []
        for region in op.regions:
            replayer = Replayer()
            seeds = [(value, g) for value, g in zip(replayer.inline(region), given) if g]
            with self.inside(Block()) as block:
                inner = self._reversed(replayer.block, seeds, [], place)
                self.add("yield", [inner._total_or_zeros(value) for value in outer])
            regions.append(block)
        for value, g in zip(outer, self.add("if", op.operands, [x.type for x in regions[0].yielded], regions).results):
            self.accumulate(value, g)

    def _loop(self, loop: Op, reached: set[Value], outer: list[Value], place: Place) -> None:
        """The reversed loop carries the cotangents of the states, and the sums of those of the values from `outer`."""
        carries = [i for i, result in enumerate(loop.results) if result in reached]
        initial = [self._total_or_zeros(loop.results[i]) for i in carries]
        initial += [self.zeros(value.shape, widened(value.dtype)) for value in outer]
        names = [*(loop.carried[i].name for i in carries), *(value.name for value in outer)]
        carried = [Value(value.type, f"d_{name}") for value, name in zip(initial, names)]
        replayer = Replayer()
        axis, at = replayer.backwards(loop) if _has_order(loop) else replayer.forwards(loop)
        with self.inside(loop_body([axis], carried)) as body:
            states = self._states(loop, at)
            for argument, state in zip(loop.carried, states):
                replayer.bind(argument, state)
            self.block.ops += replayer.block.ops
            with replayer.inside(Block()) as replay:
                yielded = replayer.inline(loop.body)
            sources = [states[i] for i in carries]
            inner = self._reversed(replay, [(yielded[i], g) for i, g in zip(carries, carried)], sources, place)
            sums = [(total, inner.total(value)) for total, value in zip(carried[len(carries) :], outer)]
            added = [self.elementwise("add", total, g) if g else total for total, g in sums]
            self.add("yield", [*map(inner._total_or_zeros, sources), *added])
        reverse = self.loop(axis, initial, body)
        if length := loop.attributes.get("typical_length"):
            reverse.attributes["typical_length"] = length * (axis.range.step or 1) // (loop.axes[0].range.step or 1)
        for value, g in zip([*(loop.operands[i] for i in carries), *outer], reverse.results):
            self.accumulate(value, g)

    def _states(self, loop: Op, at: Size) -> list[Value]:
        """The states with which the iteration `at` began. A replay takes those that are taped from their tapes."""
        if loop[STATES] == "recomputed":
            states = part_of(Replayer(self.block), loop, loop.axes[0].range.start, at, loop.operands)
            self.block.ops[-1].attributes["typical_length"] = loop.attributes.get("typical_length", 0) // 2
            return states
        if loop[STATES] == "taped":
            self.place.tapes.keep_states(loop, [*self.place.grid, *loop.axes])
        return [placeholder(self, value) for value in loop.operands]

    def _grid(self, grid: Op, reached: set[Value]) -> None:
        """Reverses it whole, or distributes its loop, or distributes a loop over segments of that."""
        tapes, costs = self.place.tapes, self.place.costs
        whole, seconds = self._planned(grid, reached), {}
        loop = distributable_loop(grid, tapes)
        for form in filter(None, [grid, in_segments(grid, loop, tapes, costs)] if loop else []):
            (outer,) = (op for op in form.body.ops if op.regions)
            rest = self._planned(independent_iterations(form, outer, {}), reached, REST_WORK)
            seconds[form, outer] = rest.plan.seconds + recurrence_seconds(form, outer, costs)
        if min(seconds.values(), default=math.inf) >= whole.plan.seconds:
            self._reverse_grid(whole)
            return
        form, loop = min(seconds, key=seconds.__getitem__)
        grid.attributes, grid.regions = form.attributes, form.regions
        self.active |= depending_on(self.active, [grid])
        self._distributed(distribute(grid, loop, self._reached(grid), self.active, tapes, costs, self.block))

    def _distributed(self, grids: Distributed) -> None:
        outer, tapes = self.place, grids.probes.values()
        self.active |= {*grids.probes, *tapes}
        shadows = {probe: Shadow(tape, "store") for probe, tape in grids.probes.items()}
        self.place = replace(outer, shadows={**outer.shadows, **shadows, **{tape: Shadow(tape) for tape in tapes}})
        for grid, work in ((grids.recurrence, RECURRENCE_WORK), (grids.rest, REST_WORK)):
            self.active |= depending_on(self.active, [grid])
            self._reverse_grid(self._planned(grid, self._reached(grid), work))
        self.place = outer

    def _planned(self, grid: Op, reached: set[Value], work: float = BACKWARD_WORK) -> _PlannedGrid:
        sources = [x for x in grid.free_values() if x in reached]
        grid = _with_slices(grid, [x for x in _captured(grid) if x in reached])
        accesses = accesses_in([grid], sources)
        return _PlannedGrid(grid, accesses, plan_grid(grid, accesses, self.place.costs, work))

    def _reverse_grid(self, planned: _PlannedGrid) -> None:
        plan, shadows = planned.plan, {}
        grid, parts = cut_into_parts(planned.grid, plan, self.place.costs)
        for source, accesses in accesses_in([grid], planned.accesses).items():
            sharing, is_atomic = plan.sharing[source], source in plan.atomic
            copies = [parts[axis] for axis in sharing if axis in parts]
            if (outer := self.place.shadows.get(source)) and not copies:
                shadows[source] = outer._replace(update="atomic") if is_atomic else outer
            elif any(access.writes for access in accesses):
                shadows[source] = self._written(source, accesses)
            elif is_atomic or not _are_disjoint(accesses):
                shadows[source] = self._zeroed(source, copies, "atomic" if is_atomic else "add")
            else:
                is_covered = any(covers(access, sharing, self.place.costs) for access in planned.accesses[source])
                shadows[source] = self._zeroed(source, copies, "store", is_covered)
        place = replace(self.place, shadows=shadows, grid=tuple(grid.axes), blocks=plan.blocks)
        with self.inside(loop_body(grid.axes)) as body:
            self._reversed(Block(ops=grid.body.ops), [], [], place)
        reversed_grid = self.grid(grid.axes, body)
        if not plan.parts and OPEN in planned.grid.attributes:
            reversed_grid.attributes[OPEN] = planned.grid[OPEN]
        self._collect(shadows)

    # Shadows

    def _zeroed(
        self, source: Value, copies: Sequence[Part] = (), update: Update = "add", is_covered: bool = False
    ) -> Shadow:
        """The shadow of an array that a region only reads. It needs no zeros if stores are sure to cover it."""
        is_final = update == "store" and not copies and len(self.primal.users[source]) == 1
        dtype = source.dtype if is_final and not source.dtype.is_float8 else widened(source.dtype)
        shape = (*(part.among for part in copies), *source.shape)
        memory = self.place.tapes.array(f"d_{source.name}", dtype, shape, self.location)
        if not is_covered:
            self._fill(memory, self.zeros(memory.shape, dtype))
        return Shadow(memory, update, tuple(part.number for part in copies))

    def _collect(self, shadows: Mapping[Value, Shadow]) -> None:
        """After a region, takes the cotangents from the shadows that were made for it."""
        for source, (memory, _, copy, is_borrowed) in shadows.items():
            outer = self.place.shadows.get(source)
            if is_borrowed or (outer and outer.memory is memory):
                continue
            total = self.load(memory, [0] * memory.rank, (*memory.shape[: len(copy)], *source.shape))
            total = self.reduce("sum", total, range(len(copy)))
            if outer and isinstance(source.type, Memory):
                self._fill(outer.memory, self.elementwise("add", self.contents(outer.memory), total))
            else:
                self.accumulate(source, total)

    def _written(self, memory: Value, accesses: Sequence[Access]) -> Shadow:
        """The shadow of an array that a region writes. It starts as the cotangent so far."""
        g = self._total_or_zeros(memory)
        load = (widening.operands[0] if (widening := g.made_by("cast")) else g).made_by("load")
        is_unchanged = all(x.writes and OVERWRITES not in x.op.attributes for x in accesses)
        if is_unchanged and load and is_whole(load):
            return Shadow(load.operands[0], is_borrowed=True)
        self.parts.pop(memory, None)
        self.totals.pop(memory, None)
        shadow = Shadow(self.place.tapes.array(f"d_{memory.name}", g.dtype, g.shape, self.location))
        self._fill(shadow.memory, g)
        return shadow

    def _fill(self, memory: Value, value: Value) -> None:
        self.store(memory, value, [0] * value.rank, value.shape)


def _window(op: Op, shadow: Shadow) -> dict[str, Any]:
    window = {"origin": (*shadow.copy, *op["origin"]), "extent": (*(None for _ in shadow.copy), *op["extent"])}
    return window | {"padded": True} if op.attributes.get("padded") else window


def _has_order(loop: Op) -> bool:
    """Whether an iteration may depend on an earlier one, or replace what that stored."""
    written = written_memory(loop)
    in_memory = any(
        OVERWRITES in op.attributes or (reads_memory(op) and op.operands[0] in written) for op in loop.walk()
    )
    return in_memory or bool(needed_states(loop))


def _are_disjoint(reads: Sequence[Access]) -> bool:
    """Whether one iteration of a grid reads no element twice."""
    pairs = itertools.product(reads, reads)
    return not any(may_repeat(read.op) for read in reads) and not any(itertools.starmap(may_follow, pairs))


def _captured(op: Op) -> list[Value]:
    """The computed values from outside that the regions of `op` use."""
    free = set(op.free_values())
    ops = (inner for region in op.regions for inner in region.walk())
    used = (x for inner in ops for x in inner.operands if x in free and isinstance(x.type, Tensor))
    return list(dict.fromkeys(used))


def _with_slices(grid: Op, outer: Sequence[Value]) -> Op:
    """A copy of `grid` that reaches these values only through slices, so that shadows can take their cotangents."""
    copier = Rewriter()
    copier.copy(grid)
    (grid,) = copier.block.ops
    with copier.inside(Block()) as slices:
        whole = {value: copier.load(value, [0] * value.rank, value.shape) for value in outer}
    for op in grid.body.walk():
        first = int(op.name in ("slice", "take"))
        op.operands[first:] = [whole.get(value, value) for value in op.operands[first:]]
    used = {value for op in grid.body.walk() for value in op.operands}
    grid.body.ops[:0] = [op for op in slices.ops if op.result in used]
    return grid
