"""A grid under one choice of tile sizes and MMA partitions: its trip counts, and its tiles' sizes and layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from tkdsl.ir.core import LoopAxis, Op, Shape, Value
from tkdsl.ir.layouts import VECTOR_BYTES, WARP
from tkdsl.ir.ops import window_axes
from tkdsl.ir.sizes import Size, Symbol, round_up
from tkdsl.lowering.gpu.encodings.costs import encoding_of, window_bytes
from tkdsl.lowering.gpu.layouts.coalescing import coalesced, within_threads
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, moved_tile
from tkdsl.lowering.gpu.memory.packed_loads import gains_from_whole_words
from tkdsl.lowering.gpu.mma.partition import MmaPartition, may_be_in_registers, required_inner_axis, warpgroups_in
from tkdsl.lowering.gpu.mma.permuted_operands import may_permute, may_permute_rows
from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis, Level
from tkdsl.lowering.gpu.scheduler.tensor_memory_model import TensorMemoryAnalysis, TensorMemoryUse
from tkdsl.lowering.gpu.scheduler.tile_shapes import mma_granules, padded_tiling
from tkdsl.lowering.gpu.scheduler.timeline import Timeline
from tkdsl.lowering.memo import cached_property, memoized
from tkdsl.lowering.schedule import Schedule

SECTOR_BYTES = 32  # the least that moves between L2 and an SM, or DRAM
_UNSPLIT = Schedule()
_COUNTED = ("counts", "iterations", "chunk_count", "flops", "accesses", "global_bytes", "traffic")  # by trip counts


class Access(NamedTuple):
    """What one op touches in one iteration of the grid."""

    axes: frozenset[int]  # the grid's axes that its address depends on
    bytes: float
    times: float
    array: Value
    writes: bool
    level: int


class Spread(NamedTuple):
    """How many registers, lanes and warps share one axis of a tile."""

    registers: int
    lanes: int
    warps: int
    others: int  # registers of a thread, along the other axes


@lru_cache(maxsize=1 << 12)
def spread_of(shape: tuple[int, ...], threads: int, inner: int, itemsize: int | None, axis: int) -> Spread:
    """Without an `itemsize`, the tile is not loaded, and `inner` is the axis that is read out."""
    layout = coalesced(shape, threads, inner, itemsize) if itemsize else within_threads(shape, threads, inner)
    parts = (layout.registers, *layout.lanes_and_warps())
    registers, lanes, warps = (math.prod(digit.size for digit in part if digit.axis == axis) for part in parts)
    return Spread(registers, lanes, warps, layout.register_count // registers)


def stored_size(value: Value) -> float:
    """The bytes that an element takes in memory, without any extra."""
    if encoding := encoding_of(value):
        return encoding.bits / 8
    bits: int = (value.producer.attributes if value.producer else {}).get("bits", 8 * value.dtype.itemsize)
    return bits / 8


def _source(dot: Op, side: int) -> Value:
    return Arranged.of(dot.operands[side]).source


class TiledGrid:
    def __init__(
        self, analysis: GridAnalysis, warps: int, steps: Mapping[Symbol, int], plans: Sequence[MmaPartition]
    ) -> None:
        self.steps = steps
        self.plans = dict(zip(analysis.matmuls, plans))
        self._repeats_matmuls = any(plan.split == "whole" for plan in plans)
        self.threads = warps * WARP
        self.warpgroups = warpgroups_in(warps)
        tiling = padded_tiling(
            steps, analysis.sizes, mma_granules(analysis.matmuls, plans, warps), analysis.sorted_sizes
        )
        self.capacity = capacity = {size: tiling.capacity(size) for size in analysis.sizes}
        # No cache refers back to its owner, so a search frees its thousands without the garbage collector.
        self.elements: Callable[[Value], int]
        self.elements = memoized(lambda value: math.prod(map(capacity.__getitem__, value.type.shape)))
        self._fewest: dict[Shape, int] = {}
        self._measure(analysis)
        self.timelines: dict[Hashable, Timeline] = {}  # that the cost model has played
        self.tensor_memory = self._tensor_memory_use()
        self.tensor_columns = self.tensor_memory.columns if self.tensor_memory else 0
        operands = [(dot, side) for dot in self.plans for side in (0, 1)]
        self.transposed = {operand for operand in operands if self._is_transposed(*operand)}
        staged = [operand for operand in operands if self._is_staged(*operand)]
        self.staged = {_source(*operand) for operand in staged}
        self.in_whole_words = set(filter(self._takes_whole_words, analysis.whole_words))
        b_operands = ((dot, 1 - plan.swapped) for dot, plan in self.plans.items())
        changed = {x: _source(*x) for x in b_operands if x in self.transposed or x[0] in self.in_whole_words}
        self.transformed = analysis.transformable.intersection(changed.values())  # and so not by the consumers
        self.transposed -= {operand for operand, source in changed.items() if source in self.transformed}
        self.staged -= self.transformed
        self.staged_operands = {x for x in staged if _source(*x) in self.staged}  # Other users may keep registers.

    def _tensor_memory_use(self) -> TensorMemoryUse | None:
        if not (plans := {dot: plan for dot, plan in self.plans.items() if plan.in_tensor_memory}):
            return None
        known = self.analysis.with_tensor_memory
        if (key := tuple(plans.items())) not in known:
            known[key] = TensorMemoryAnalysis(self.analysis, plans)
        return TensorMemoryUse(known[key], self.capacity.__getitem__, self.warpgroups)

    def _measure(self, analysis: GridAnalysis) -> None:
        """Sets all that depends on the sizes of the call."""
        self.analysis = analysis
        extents, steps, capacity = analysis.extents, self.steps, self.capacity
        self.trip_count: Callable[[LoopAxis], float] = memoized(lambda axis: extents.trip_count(axis, steps))
        self._fullest: Callable[[Size], float] = memoized(lambda size: min(capacity[size], extents.longest(size)))
        self._filled: Callable[[Size], float] = memoized(lambda size: min(capacity[size], extents.filled(size, steps)))
        self._moved: dict[tuple[Op, bool], float] = {}
        self.parts, self.has_counters = 1.0, False  # the blocks that share a tile, and whether they need counting
        self._split_by = _UNSPLIT
        self._splits: dict[Hashable, Self] = {}
        self.work: dict[Hashable, dict[str, float]] = {}  # that the cost model has counted, by level or phase

    def _uncounted(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _splits={})
        for name in _COUNTED:
            vars(other).pop(name, None)
        return other

    def at(self, analysis: GridAnalysis) -> Self:
        """The same choices, at the sizes of `analysis`."""
        other = self._uncounted()
        other._measure(analysis)
        return other._split(self._split_by)

    def split(self, schedule: Schedule) -> Self:
        """The same choices, with each tile's reduction shared among blocks as `schedule` says."""
        if (schedule.split or 1) == 1:
            return self
        if (key := (schedule.split, bool(schedule.stream_k), schedule.blocks, schedule.cluster)) not in self._splits:
            self._splits[key] = self._uncounted()._split(schedule)
        return self._splits[key]

    def _split(self, schedule: Schedule) -> Self:
        """`parts` counts a short last chunk as a fraction, so that both the longest block and the total are right."""
        if (most := schedule.split or 1) == 1:
            return self
        self.has_counters, self._split_by = True, schedule
        if schedule.stream_k:  # Most tiles stay whole.
            return self
        filling = schedule.blocks // self.tiles_in_clusters(schedule.cluster or 1) if schedule.blocks else most
        self.has_counters = filling > 1
        self.parts = self.chunk_count / math.ceil(self.chunk_count / max(min(most, filling), 1))
        whole, divisors = self.trip_count, dict[LoopAxis, float]()
        for chain in self.analysis.split_loops:  # Once a part has one iteration of a loop, it shortens the next.
            left = self.parts
            for axis in chain:
                divisors[axis] = min(left, max(whole(axis), 1))
                left /= divisors[axis]
        self.trip_count = memoized(lambda axis: whole(axis) / divisors.get(axis, 1))
        return self

    # Sizes and counts

    def bytes(self, value: Value) -> int:
        own = math.ceil(self.elements(value) * stored_size(value))
        return own + self._extra_bytes(value, self.capacity.__getitem__)

    def _extra_bytes(self, tile: Value, length: Callable[[Size], float]) -> int:
        """What an encoded tile's load takes of its metadata or scales."""
        if not (tile.producer and (encoding := encoding_of(tile))):
            return 0
        along = window_axes(tile.producer).index(tile.producer["encoded_axis"])
        columns = self.capacity[tile.shape[along]] // encoding.block
        rows = round(math.prod(map(length, tile.shape[:along] + tile.shape[along + 1 :])))
        return rows * window_bytes(columns, columns)

    def copies(self, value: Value) -> int:
        """How many threads hold each element of a tile that is large enough for all to have their own."""
        if not self.plans:
            vectors = self.elements(value) // self.fewest_held(value)
            return self.threads // math.gcd(vectors, self.threads) if vectors > self.threads else 1
        if not self._repeats_matmuls:
            return 1
        holder, takers = self.analysis.holders.get(value), self.analysis.takers.get(value, ())
        matmuls = [holder] if holder else [dot for dot, side in takers if side == self.plans[dot].swapped]
        return self.warpgroups if any(self.plans[dot].split == "whole" for dot in matmuls) else 1

    def moved_bytes(self, access: Op, fullest: bool = False) -> float:
        """What an access moves: no padding, and an element that a gather names repeatedly only once."""
        if (key := (access, fullest)) not in self._moved:
            filled = self.filled_bytes(moved_tile(access), access.attributes.get("repeats"), fullest)
            self._moved[key] = filled * access.attributes.get("active", 1)
        return self._moved[key]

    def filled_bytes(self, tile: Value, repeats: Sequence[int] | None = None, fullest: bool = False) -> float:
        """Of the mean tile, or of the `fullest`, which sets the pace."""
        length = self._fullest if fullest else self._filled
        lengths = map(length, tile.shape)
        distinct = [max(n / same, 1) for n, same in zip(lengths, repeats)] if repeats else lengths
        return float(math.prod(distinct) * stored_size(tile)) + self._extra_bytes(tile, length)

    def repeats(self, level: Level) -> float:
        return math.prod(map(self.trip_count, level.loops))

    @cached_property
    def counts(self) -> list[float]:
        """The iterations along each axis of the grid. The parts of a split are its last axis."""
        return [*map(self.trip_count, self.analysis.axes), *([self.parts] if self.parts > 1 else [])]

    @cached_property
    def iterations(self) -> float:
        return math.prod(self.counts)

    def tiles_in_clusters(self, cluster: int) -> int:
        """The grid's tiles, with those that only fill up a cluster."""
        counts = [math.ceil(self.trip_count(axis)) for axis in self.analysis.axes]
        return max(math.prod(round_up(n, cluster) if i == self.cluster_axis else n for i, n in enumerate(counts)), 1)

    @cached_property
    def chunk_count(self) -> float:
        """The most chunks that a split can make: the iterations of the longest loop that it divides."""
        return max([1, *(math.prod(map(self.trip_count, chain)) for chain in self.analysis.split_loops)])

    @cached_property
    def largest(self) -> int:
        return max((math.prod(map(self.capacity.__getitem__, shape)) for shape in self.analysis.shapes), default=1)

    @cached_property
    def flops(self) -> float:
        """The matmuls' FLOPs in one iteration of the grid."""
        dots = ((self.repeats(level), dot) for level in self.analysis.levels for dot in level.matmuls)
        return sum(2 * n * self.elements(dot.result) * self.capacity[dot.operands[0].shape[-1]] for n, dot in dots)

    @cached_property
    def accesses(self) -> list[Access]:
        found, extents = [], self.analysis.extents
        repeats = list(map(self.repeats, self.analysis.levels))
        for op, level, axes, split_axes, moving, is_scattered in self.analysis.places:
            moved = math.prod(map(self.trip_count, moving))
            nbytes = self.moved_bytes(op) * (SECTOR_BYTES / stored_size(moved_tile(op)) if is_scattered else 1)
            for loop in moving:
                nbytes *= extents.longest_over_mean(loop, self.steps)
            times, along = repeats[level] / moved if moved else 1, split_axes if self.parts > 1 else axes
            found.append(Access(along, nbytes * moved, times, op.operands[0], not op.results, level))
        return found

    @cached_property
    def global_bytes(self) -> float:
        """What all the blocks load from global memory and store to it, before any multicast."""
        each = (self.repeats(level) * self.moved_bytes(op) for level in self.analysis.levels for op in level.accesses)
        return sum(each) * self.iterations

    @cached_property
    def traffic(self) -> dict[Hashable, float]:
        """The bytes from DRAM that have been predicted for it."""
        return {}

    @cached_property
    def cluster_axis(self) -> int:
        common = self.analysis.common_loads
        axes = [axis for axis in common if self._paired_along(axis)] or common
        return max(axes, key=lambda axis: sum(self.bytes(load.result) for load in common[axis]), default=0)

    @cached_property
    def paired_loads(self) -> list[Op]:
        """Those of which each block of a pair would hold half. There are none if the blocks cannot pair."""
        return self._paired_along(self.cluster_axis)

    def _paired_along(self, axis: int) -> list[Op]:
        use = None if self.transposed else self.tensor_memory
        return use.paired_loads(self.analysis, axis) if use else []

    # Layouts

    def is_swapped(self, matrix: Value, holder: Op) -> bool:
        """Whether the rows of `matrix` lie along the columns of the accumulator whose layout it takes."""
        return self.plans[holder].swapped == self.analysis.orientations.same_way_up(matrix, holder)

    def spread(self, tile: Value, axis: int) -> Spread:
        """How a tile that no MMA holds lies along `axis`, if it keeps the layout in which it was loaded."""
        vectors = self.analysis.vectors
        inner = max(range(tile.rank), key=lambda i: (tile.shape[i] in vectors, i))
        shape = tuple(self.capacity[size] for size in tile.shape)
        if tile in self.analysis.read_outs:
            return spread_of(shape, self.threads, self.analysis.read_outs[tile], None, axis)
        return spread_of(shape, self.threads, inner, vectors.get(tile.shape[inner], tile.dtype.itemsize), axis)

    def fewest_held(self, tile: Value) -> int:
        """The elements that a thread holds of a small tile: a whole vector, or all that its part of a state needs."""
        if (fewest := self._fewest.get(tile.shape)) is None:
            fewest = self._fewest[tile.shape] = self._fewest_held(tile)
        return fewest

    def _fewest_held(self, tile: Value) -> int:
        for state in (state for state in self.analysis.read_outs if set(tile.shape) <= set(state.shape)):
            return math.prod(self.spread(state, state.shape.index(size)).registers for size in tile.shape)
        vectors = {} if self.analysis.uses_tensor_cores else self.analysis.vectors
        runs = (min(self.capacity[size], VECTOR_BYTES // vectors[size]) for size in tile.shape if size in vectors)
        return max(runs, default=1)

    def crosses_warps(self, reduce: Op) -> bool:
        source = reduce.operands[0]
        if not (holder := self.analysis.holders[source]):
            return True
        along_columns = reduce["axes"] == (source.rank - 1 - self.is_swapped(source, holder),)
        return not along_columns or self.plans[holder].split == "columns"

    def _is_transposed(self, dot: Op, side: int) -> bool:
        """Whether threads must load this operand to transpose or unpack it, before the tensor cores can read it."""
        view = Arranged.of(dot.operands[side])
        load = view.source.producer
        if not (load and view.source in self.analysis.received and self.plans[dot].uses_tensor_cores):
            return False
        inner = required_inner_axis(dot, self.plans[dot], side)
        return (inner is not None and contiguous_axis(load) != view.axes[inner]) or "bits" in load.attributes

    def has_permuted_rows(self, dot: Op) -> bool:
        def is_a_transposed(other: Op) -> bool:
            operand = other, int(self.plans[other].swapped)
            return operand in self.transposed and stored_size(_source(*operand)) >= 1

        return may_permute_rows(dot, self.analysis.orientations, is_a_transposed)

    def _takes_whole_words(self, dot: Op) -> bool:
        plan, (m, n) = self.plans[dot], map(self.capacity.__getitem__, dot.result.shape[-2:])
        gains = gains_from_whole_words(self.analysis.whole_words[dot]["bits"], *((n, m) if plan.swapped else (m, n)))
        return gains and may_permute(dot, plan) and _source(dot, 1 - plan.swapped) in self.analysis.transformable

    def _is_staged(self, dot: Op, side: int) -> bool:
        """Whether the consumers must write this operand to shared memory."""
        analysis, plan, operand = self.analysis, self.plans[dot], dot.operands[side]
        source, holder = Arranged.of(operand).source, analysis.holders[operand]
        is_a = may_be_in_registers(dot, plan, side)
        if self.tensor_memory and plan.in_tensor_memory:
            is_in_place = source in analysis.received and (dot, side) not in self.transposed
            return not is_in_place and source not in self.tensor_memory.operands
        if source in analysis.received:
            return (dot, side) in self.transposed and not is_a
        if not is_a or analysis.homes.get(source) is not analysis.homes[dot.result]:
            return True
        if holder is None:
            return plan.split == "columns"
        spread_alike = self.warpgroups == 1 or self.plans[holder].split == ("rows" if plan.split == "rows" else "whole")
        is_packed = stored_size(Arranged.of(dot.operands[1 - side]).source) < 1
        is_permuted = may_permute(dot, plan) and (dot, 1 - side) in self.transposed and not is_packed
        fits_fragments = operand.dtype.itemsize == 2 or (operand.dtype.itemsize == 1 and is_permuted)
        return self.is_swapped(operand, holder) != plan.swapped or not spread_alike or not fits_fragments
