"""The registers and shared memory that a grid needs under one choice of tile sizes and MMA partitions."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tkdsl.ir.core import LoopAxis, Op, Shape, Value
from tkdsl.ir.layouts import VECTOR_BYTES, WARP
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size, Symbol, round_up
from tkdsl.lowering.gpu.encodings.costs import encoding_of, window_bytes
from tkdsl.lowering.gpu.layouts.coalescing import coalesced, thread_tile, within_threads
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, long_axes, moved_tile
from tkdsl.lowering.gpu.memory.packed_loads import gains_from_whole_words
from tkdsl.lowering.gpu.memory.tma_store import STAGE_BYTES
from tkdsl.lowering.gpu.mma.instructions import instruction_of
from tkdsl.lowering.gpu.mma.partition import MmaPartition, may_be_in_registers, required_inner_axis, warpgroups_in
from tkdsl.lowering.gpu.mma.permuted_operands import may_permute, may_permute_rows
from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis, Level
from tkdsl.lowering.gpu.scheduler.tensor_memory_model import TensorMemoryAnalysis, TensorMemoryUse
from tkdsl.lowering.gpu.scheduler.tile_shapes import mma_granules, padded_tiling
from tkdsl.lowering.gpu.scheduler.timeline import Timeline
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.gpu.warp_specialization.channels import LONGEST_UNROLLED_ROW
from tkdsl.lowering.gpu.warp_specialization.operand_transforms import transformed_depth
from tkdsl.lowering.memo import cached_property, memoized
from tkdsl.lowering.passes.tiling import Tiling
from tkdsl.lowering.schedule import Schedule

SECTOR_BYTES = 32  # the least that moves between L2 and an SM, or DRAM
LANES_PER_ROW = 4  # of an accumulator
SPARE_SHARED_BYTES = 2048  # for barriers, alignment and reductions
PART_BYTES = 1024  # the least that a part takes of a slot, which is aligned for the widest swizzle
SPARE_REGISTERS = 44  # for addresses, counters and temporaries
ROUTINE_REGISTERS = 16  # for a division or the like, which is many instructions or a call
FRAGMENT_REGISTERS = 16  # operands on their way to `mma.sync`, and 8 more for each block of rows
MIXING_REGISTERS = 28  # when ptxas interleaves the loads of those fragments with other work
FACTOR_REGISTERS = 3  # for each row and column of a thread's tile: ptxas keeps most of a vector of each at once
SCHEDULER_REGISTERS = 8  # the tile scheduler's counters, which only wgmma kernels keep in uniform registers
COPY_REGISTERS = 44  # addresses for `cp.async`, or 4 for each that a thread starts in an iteration
ROLLED_COPY_REGISTERS = 12
INDEX_REGISTERS = 4  # for each index of a gathered row: 64 bits, and its share of the arithmetic
MERGE_REGISTERS = 32  # for another part's state, on its way from memory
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
def _spread(shape: tuple[int, ...], threads: int, inner: int, itemsize: int | None, axis: int) -> Spread:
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


class Footprint:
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
        # No cache refers back to its footprint, so a search frees its thousands without the garbage collector.
        self.elements: Callable[[Value], int]
        self.elements = memoized(lambda value: math.prod(map(capacity.__getitem__, value.type.shape)))
        self._data_registers: dict[bool, float] = {}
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
        on_tensor_cores = ((dot, plan) for dot, plan in self.plans.items() if plan.uses_tensor_cores)
        self._row_sizes = {dot.result.shape[plan.swapped - 2] for dot, plan in on_tensor_cores}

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
        self._splits: dict[Hashable, Footprint] = {}
        self.work: dict[Hashable, dict[str, float]] = {}  # that the cost model has counted, by level or phase

    def _uncounted(self) -> Footprint:
        other = object.__new__(Footprint)
        vars(other).update(vars(self), _splits={})
        for name in _COUNTED:
            vars(other).pop(name, None)
        return other

    def at(self, analysis: GridAnalysis) -> Footprint:
        """The same choices, at the sizes of `analysis`."""
        other = self._uncounted()
        other._measure(analysis)
        return other._split(self._split_by)

    def split(self, schedule: Schedule) -> Footprint:
        """The same choices, with each tile's reduction shared among blocks as `schedule` says."""
        if (schedule.split or 1) == 1:
            return self
        if (key := (schedule.split, bool(schedule.stream_k), schedule.blocks, schedule.cluster)) not in self._splits:
            self._splits[key] = self._uncounted()._split(schedule)
        return self._splits[key]

    def _split(self, schedule: Schedule) -> Footprint:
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
        return math.ceil(self.elements(value) * stored_size(value)) + self._extra_bytes(
            value, self.capacity.__getitem__
        )

    def _extra_bytes(self, tile: Value, length: Callable[[Size], float]) -> int:
        """What an encoded tile's load takes of its metadata or scales."""
        if not (tile.producer and (encoding := encoding_of(tile))):
            return 0
        along = window_axes(tile.producer).index(tile.producer["encoded_axis"])
        columns = self.capacity[tile.shape[along]] // encoding.block
        return round(math.prod(map(length, tile.shape[:along] + tile.shape[along + 1 :]))) * window_bytes(
            columns, columns
        )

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
            return _spread(shape, self.threads, self.analysis.read_outs[tile], None, axis)
        return _spread(shape, self.threads, inner, vectors.get(tile.shape[inner], tile.dtype.itemsize), axis)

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

    # Resources

    def _registers(self, value: Value) -> float:
        words, elements = max(value.dtype.itemsize, 2) / 4, self.elements(value)
        if len(axes := long_axes(value)) != 1:
            if value.dtype.is_narrow_float and self.analysis.uses_tensor_cores:  # It is packed into fragments.
                words = value.dtype.itemsize / 4
            return max(elements * self.copies(value) / self.threads * words, 1)
        if not self.analysis.uses_tensor_cores:
            return max(elements * self.copies(value) / self.threads, min(elements, 4)) * words
        # A row or column statistic is replicated in every thread that holds part of that row or column.
        lanes = 1 if self.tensor_memory and self.tensor_memory.has_rows else LANES_PER_ROW
        spread = self.threads / lanes if value.shape[axes[0]] in self._row_sizes else lanes
        return float(elements / spread * max(words, 1))

    def data_registers(self, pipelined: bool) -> float:
        if pipelined not in self._data_registers:
            live_sets = self.tensor_memory.facts.live_sets if self.tensor_memory else self.analysis.live_sets[pipelined]
            each = {value: self._registers(value) for value in frozenset().union(*live_sets)}
            self._data_registers[pipelined] = max((sum(map(each.__getitem__, live)) for live in live_sets), default=0)
        return self._data_registers[pipelined]

    @cached_property
    def gathers(self) -> list[Op]:
        """The producer's gathers, but for those that become plain loads because no tile crosses a page."""
        loads = (load for level in self.analysis.levels for load in level.loads if load.name == "gather")
        return [load for load in loads if not ((pages := self.analysis.pages.get(load)) and pages.hold(self.steps))]

    def gathering_registers(self, threads: int) -> int:
        """The registers for row indices, if `threads` threads share the copying of gathered rows."""
        rows: dict[Value, float] = {}
        for gather in self.gathers:
            views = (Arranged.of(index) for index in indices_of(gather) if index.rank)
            shape, along = tuple(map(self.capacity.__getitem__, gather.result.shape)), gather["along"]
            each = _spread(shape, threads, along, gather.result.dtype.itemsize, along).others
            rows |= {view.source: each for view in views if view.axes[gather["along"]] is None}
        return math.ceil(INDEX_REGISTERS * sum(rows.values()))

    def _fragment_registers(self) -> int:
        plans = ((dot, plan) for dot, plan in self.plans.items() if plan.uses_registers)
        blocks = max(
            self.capacity[dot.result.shape[plan.swapped - 2]] // plan.row_step(instruction_of(dot), self.warpgroups)
            for dot, plan in plans
        )
        return FRAGMENT_REGISTERS + 8 * blocks + (MIXING_REGISTERS if self.analysis.mixes_work else 0)

    def _has_long_rows(self, load: Op) -> bool:
        axis, tile = contiguous_axis(load), load.result
        return axis is not None and self.capacity[tile.shape[axis]] * stored_size(tile) > LONGEST_UNROLLED_ROW

    def _copy_registers(self) -> int:
        loads = [load for level in self.analysis.levels[1:] for load in level.loads]
        unrolled = [load.result for load in loads if load in self.gathers or not self._has_long_rows(load)]
        copied = sum(map(self.bytes, unrolled))
        least = ROLLED_COPY_REGISTERS if loads and not unrolled else COPY_REGISTERS
        wide_positions = 8 if self.analysis.follows_data else 0
        return max(least, 4 * copied // (VECTOR_BYTES * self.threads)) + wide_positions

    def registers(self, pipelined: bool, machine: Machine) -> int:
        spare = SPARE_REGISTERS + (ROUTINE_REGISTERS if self.analysis.calls_routines else 0)
        if self.analysis.uses_tensor_cores:
            spare += self._fragment_registers() if self.loads_fragments else 0
            spare += 0 if machine.tma else self._copy_registers() + self.gathering_registers(self.threads)
            spare += SCHEDULER_REGISTERS if machine.tma and self.loads_fragments else 0
            spare += 0 if machine.tma else math.ceil(sum(map(self._registers, self.analysis.staged_vectors)))
            loaded = (dot.operands[side] for dot, side in self.transposed)
            spare += max((self.elements(x) * x.dtype.itemsize // (4 * self.threads) for x in loaded), default=0)
        elif self.analysis.matmuls and (square := self.thread_tile(self.analysis.matmuls[0])):
            spare += FACTOR_REGISTERS * sum(square)
        held = self.data_registers(pipelined)
        return math.ceil(max(held, self.tensor_memory.slice_registers) if self.tensor_memory else held) + spare

    @cached_property
    def loads_fragments(self) -> bool:
        return any(plan.uses_registers and not instruction_of(dot).reads_shared for dot, plan in self.plans.items())

    def merging_registers(self) -> int:
        """To merge the parts of a split, the threads hold their states whole."""
        return math.ceil(sum(map(self._registers, self.analysis.states))) + SPARE_REGISTERS + MERGE_REGISTERS

    def thread_tile(self, dot: Op) -> tuple[int, int] | None:
        """A thread's rows and columns of a matmul without tensor cores, if it is register-blocked."""
        each = self.elements(dot.result) / self.threads
        return thread_tile(each, dot.result.dtype.itemsize) if self.analysis.blocks_registers else None

    def prefetching_registers(self, depth: int) -> int:
        """For the loads that a loop without matmuls has in flight. ptxas widens narrow ones as they arrive."""

        def words(tile: Value) -> int:
            held = max(self.elements(tile) / self.threads, self.fewest_held(tile))
            return math.ceil(held * max(tile.dtype.itemsize / 4, 1))

        stages = (sum(words(load.result) for load in loads) for loads in self.analysis.prefetchable.values())
        return depth * max(stages, default=0) if depth > 1 else 0

    def shared_bytes(self, schedule: Schedule) -> int:
        staging = self.threads // WARP * (schedule.staging or 0) * STAGE_BYTES
        depth, transformed = schedule.depth or 1, map(self.bytes, self.transformed)
        if schedule.registers:  # With a producer, vectors join the tiles, and adds have a slot.
            staging += depth * len(self.analysis.staged_vectors) * PART_BYTES
            staging += sum(self.bytes(add.operands[1]) for add in self.analysis.tma_adds)
        rings = depth * self._stage_bytes + sum(n * transformed_depth(depth, n) for n in transformed)
        rings += (depth - 1) * sum(self.bytes(load.result) for load in self.analysis.buffered)  # One is `staged`.
        if schedule.pairs:
            slots = (
                (load, depth if level.is_innermost else 1) for level in self.analysis.levels for load in level.loads
            )
            halved = ((load.result, n) for load, n in slots if load in self.paired_loads)
            rings -= sum(n * math.ceil(self.elements(tile) * stored_size(tile)) // 2 for tile, n in halved)
        return rings + self._unbuffered_bytes + staging + SPARE_SHARED_BYTES

    @cached_property
    def _stage_bytes(self) -> int:
        """Of one stage of all the ring buffers."""
        innermost = (level for level in self.analysis.levels if level.is_innermost)
        return sum(self.bytes(load.result) for level in innermost for load in level.loads)

    @cached_property
    def _unbuffered_bytes(self) -> int:
        outer = (level for level in self.analysis.levels if not level.is_innermost)
        staged = sum(self.bytes(load.result) for level in outer for load in level.loads)
        staged += sum(self.elements(value) * value.dtype.itemsize for value in self.staged)
        ahead = self.staged & self.tensor_memory.facts.placement.prepared_ahead if self.tensor_memory else ()
        staged += sum(self.elements(value) * value.dtype.itemsize for value in ahead)
        staged += self.tensor_memory.widened_bytes if self.tensor_memory else 0
        staged += max(
            (sum(self.elements(x) * x.dtype.itemsize for x in live - self.staged) for live in self.analysis.taken),
            default=0,
        )
        longest = Tiling(self.steps).longest
        return staged + sum(math.prod(map(longest, x.shape)) * x.dtype.itemsize for x in self.analysis.held)
