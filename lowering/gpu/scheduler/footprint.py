"""The registers and shared memory that a grid needs under one choice of tile sizes and MMA partitions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tkdsl.ir.core import Op, Value
from tkdsl.ir.layouts import VECTOR_BYTES, WARP
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Symbol
from tkdsl.lowering.gpu.layouts.coalescing import thread_tile
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import contiguous_axis, long_axes
from tkdsl.lowering.gpu.memory.tma_store import STAGE_BYTES
from tkdsl.lowering.gpu.mma.instructions import instruction_of
from tkdsl.lowering.gpu.mma.partition import MmaPartition
from tkdsl.lowering.gpu.scheduler.grid_analysis import GridAnalysis
from tkdsl.lowering.gpu.scheduler.tiled_grid import TiledGrid, spread_of, stored_size
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.gpu.warp_specialization.channels import LONGEST_UNROLLED_ROW
from tkdsl.lowering.gpu.warp_specialization.operand_transforms import transformed_depth
from tkdsl.lowering.memo import cached_property
from tkdsl.lowering.passes.tiling import Tiling
from tkdsl.lowering.schedule import Schedule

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


class Footprint(TiledGrid):
    def __init__(
        self, analysis: GridAnalysis, warps: int, steps: Mapping[Symbol, int], plans: Sequence[MmaPartition]
    ) -> None:
        super().__init__(analysis, warps, steps, plans)
        self._data_registers: dict[bool, float] = {}
        on_tensor_cores = ((dot, plan) for dot, plan in self.plans.items() if plan.uses_tensor_cores)
        self._row_sizes = {dot.result.shape[plan.swapped - 2] for dot, plan in on_tensor_cores}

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
            each = spread_of(shape, threads, along, gather.result.dtype.itemsize, along).others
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
            for level in self.analysis.levels:
                slots = depth if level.is_innermost else 1
                halved = (load.result for load in level.loads if load in self.paired_loads)
                rings -= sum(slots * math.ceil(self.elements(tile) * stored_size(tile)) // 2 for tile in halved)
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
