"""The VJPs of `for`, `grid` and `if`. Each emits its own kind of op, whose body replays the original and reverses that.

Within a region, the cotangent of an array from outside lives in a *shadow*: memory of the same shape. A load adds to
its window of the shadow. A store reads its window, and clears it if it overwrote something.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Memory, Op, Range, Tensor, Value
from tkdsl.ir.dtypes import widened
from tkdsl.ir.ops import INDEXED, OPS, WINDOWED, Effect, window_axes
from tkdsl.ir.ops.gather_scatter import gather, indices_of, scatter
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, ceil_divide, minimum
from tkdsl.lowering.autodiff.derivatives import Formula
from tkdsl.lowering.autodiff.loops.checkpointing import Checkpointer, part_of
from tkdsl.lowering.autodiff.loops.costs import LoopCosts
from tkdsl.lowering.autodiff.loops.overlap import Access, accesses_in, covers, may_follow, may_repeat
from tkdsl.lowering.autodiff.loops.partial_sums import GridPlan, plan_grid
from tkdsl.lowering.autodiff.loops.tapes import OVERWRITES, STATES, Replayer, Tapes
from tkdsl.lowering.autodiff.one_hot_sums import argmax_flags
from tkdsl.lowering.autodiff.primal import Primal, differentiable_operands
from tkdsl.lowering.autodiff.reverse_mode import ReversePass
from tkdsl.lowering.fusion.preprocess.grid_collapsing import as_loops
from tkdsl.lowering.passes.slice_pushdown import is_whole
from tkdsl.lowering.rewriting import source_of


@dataclass(frozen=True)
class Shadow:
    memory: Value
    update: Literal["store", "add", "atomic"] = "add"  # "store" if each element gets at most one addend
    copy: tuple[Size, ...] = ()  # which of its copies this part of a grid adds to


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
        with self._shadowed(op, accesses) as shadows:
            place = replace(self.place, shadows={**self.place.shadows, **shadows})
            outer = [x for x in _captured(op) if x in reached]
            (self._loop if op.name == "for" else self._branch)(op, reached, outer, place)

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
        Checkpointer(place.tapes, place.costs, place.blocks or 1).plan(replay)
        leaving = Op("yield", [value for value, _ in seeds], {}, [])
        inner = RegionReversePass(Primal(place.function, {*self.active, *sources}, [*replay.ops, leaving]), place)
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
        ((span, position, _),) = loop.axes
        step, carries = span.step or 1, [i for i, result in enumerate(loop.results) if result in reached]
        trips = ceil_divide(span.stop - span.start, step)
        initial = [self._total_or_zeros(loop.results[i]) for i in carries]
        initial += [self.zeros(value.shape, widened(value.dtype)) for value in outer]
        names = [*(loop.carried[i].name for i in carries), *(value.name for value in outer)]
        axis, carried = (
            new_axis(Range(0, trips), position.name),
            [Value(x.type, f"d_{n}") for x, n in zip(initial, names)],
        )
        at = span.start + (trips - 1 - axis.position.size) * step
        with self.inside(loop_body([axis], carried)) as body:
            states, keep = self._states(loop, at)
            replayer = Replayer(self.block)
            replayer.enter(loop, at, states)
            with replayer.inside(Block()) as replay:
                yielded = replayer.inline(loop.body)
            sources = [states[i] for i in carries]
            inner = self._reversed(replay, [(yielded[i], g) for i, g in zip(carries, carried)], sources, place)
            sums = [(total, inner.total(value)) for total, value in zip(carried[len(carries) :], outer)]
            added = [self.elementwise("add", total, g) if g else total for total, g in sums]
            self.add("yield", [*map(inner._total_or_zeros, sources), *added])
        loop.body.ops[:0] = keep
        for value, g in zip([*(loop.operands[i] for i in carries), *outer], self.loop(axis, initial, body).results):
            self.accumulate(value, g)

    def _states(self, loop: Op, at: Size) -> tuple[list[Value], list[Op]]:
        """Returns the states with which the iteration `at` began, and the stores by which `loop` has to keep them."""
        (axis,) = loop.axes
        if loop[STATES] == "recomputed":
            return part_of(Replayer(self.block), loop, axis.range.start, at, loop.operands), []
        states, stores, moved = [], [], Rewriter(sizes={axis.position: at})
        for carried in loop.carried:
            window = self.place.tapes.tape(carried, [*self.place.grid, axis], loop.location)
            stores.append(window.store(carried, loop.location))
            states.append(Value(carried.type, carried.name))
            self.append(replace(window, origin=moved.mapped(window.origin)).load(states[-1], loop.location))
        return states, stores

    def _grid(self, grid: Op, reached: set[Value]) -> None:
        sources = [x for x in grid.free_values() if x in reached]
        grid = _with_slices(grid, [x for x in _captured(grid) if x in reached])
        accesses = accesses_in([grid], sources)
        plan = plan_grid(grid, accesses, self.place.costs)
        replayer, parallel, serial, parts = Replayer(), [], [], {}
        for old in grid.axes:
            span, count = old.range, plan.parts.get(old)
            if count is None:
                parallel.append(axis := replayer.copy_axis(old))
                parts[old] = (axis.position.size - span.start) // (span.step or 1), span.trips
                continue
            if count > 1:
                parallel.append(part := new_axis(Range(0, count), f"{old.position.name}_part"))
                length = ceil_divide(span.trips, count) * (span.step or 1)
                start = span.start + part.position.size * length
                span, parts[old] = (
                    replace(span, start=start, stop=minimum(start + length, span.stop)),
                    (part.position.size, count),
                )
            serial.append(replayer.copy_axis(old._replace(range=span)))
        replayer.visit_all(grid.body.ops)
        with self._shadowed(grid, accesses, plan, parts) as shadows:
            place = replace(self.place, shadows=shadows, grid=tuple(parallel), blocks=plan.blocks)
            with self.inside(Block()) as inner:
                self._reversed(replayer.block, [], [], place)
            body = loop_body(parallel)
            body.ops = as_loops(serial, inner.ops, grid)
            for op in body.walk():
                op.attributes.pop("independent", None)
            self.grid(parallel, body)

    # Shadows

    @contextlib.contextmanager
    def _shadowed(
        self,
        op: Op,
        accesses: Mapping[Value, Sequence[Access]],
        plan: GridPlan | None = None,
        parts: Mapping[LoopAxis, tuple[Size, Size]] | None = None,
    ) -> Iterator[dict[Value, Shadow]]:
        """Makes the shadows for a region, and afterwards takes the cotangents from them.

        `parts` has, for each parallel axis of a grid, the number of the present part and the count of them.
        """
        shadows, fresh = {}, []
        for source, found in accesses.items():
            sharing = plan.sharing[source] if plan else []
            copies = [parts[axis] for axis in sharing if parts and axis in parts]
            is_atomic = bool(plan and source in plan.atomic)
            if source in self.place.shadows and not copies:
                shadows[source] = replace(self.place.shadows[source], update="atomic" if is_atomic else "add")
            elif any(access.writes for access in found):
                shadows[source], is_copy = self._written(source, found)
                fresh += [source] if is_copy else []
            else:
                is_once = bool(plan) and len(copies) == len(sharing) and not is_atomic and _are_disjoint(found)
                is_once = is_once and bool(plan and plan.parts.keys().isdisjoint(sharing))
                is_last = is_once and not copies and len(self.primal.users[source]) == 1
                shape = (*(count for _, count in copies), *source.shape)
                dtype = source.dtype if is_last and not source.dtype.is_float8 else widened(source.dtype)
                memory = self.place.tapes.array(f"d_{source.name}", dtype, shape, op.location)
                if not (is_once and any(covers(access, sharing) for access in found)):
                    self._fill(memory, self.zeros(memory.shape, dtype))
                update = "atomic" if is_atomic else "store" if is_once else "add"
                shadows[source] = Shadow(memory, update, tuple(number for number, _ in copies))
                fresh.append(source)
        yield shadows
        self.location = op.location
        for source in fresh:
            memory, count = shadows[source].memory, len(shadows[source].copy)
            total = self.load(memory, [0] * memory.rank, (*memory.shape[:count], *source.shape))
            total = self.reduce("sum", total, range(count))
            if isinstance(source.type, Memory) and (outer := self.place.shadows.get(source)):
                self._fill(
                    outer.memory,
                    self.elementwise("add", self.contents(outer.memory), self.cast(total, outer.memory.dtype)),
                )
            else:
                self.accumulate(source, total)

    def _written(self, memory: Value, accesses: Sequence[Access]) -> tuple[Shadow, bool]:
        """The shadow of an array that a region writes, and whether it is a copy that takes the cotangent's place."""
        g = self._total_or_zeros(memory)
        load = source_of(g, "cast").made_by("load")
        is_unchanged = all(x.writes and OVERWRITES not in x.op.attributes for x in accesses)
        if is_unchanged and load and is_whole(load) and load.result in (g, *g.producer.operands):
            return Shadow(load.operands[0]), False
        self.parts.pop(memory, None)
        self.totals.pop(memory, None)
        shadow = Shadow(self.place.tapes.array(f"d_{memory.name}", g.dtype, g.shape, self.location))
        self._fill(shadow.memory, g)
        return shadow, True

    def _fill(self, memory: Value, value: Value) -> None:
        self.store(memory, value, [0] * value.rank, value.shape)


def _window(op: Op, shadow: Shadow) -> dict[str, Any]:
    window = {"origin": (*shadow.copy, *op["origin"]), "extent": (*(None for _ in shadow.copy), *op["extent"])}
    return window | {"padded": True} if op.attributes.get("padded") else window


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
