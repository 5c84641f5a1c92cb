"""The state of a running cluster: its blocks, their warpgroups, and where each thread is."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tkdsl.errors import RaceError

from .barriers import Gathering, MBarrier
from .clocks import FINISHED, Clocks
from .lanes import THREAD, WARPS, WIDTH, Lanes, lanes_of
from .memory import Access, GlobalMemory, LocalMemory
from .products import ProductQueue
from .queues import CommitQueue
from .shared import SharedMemory
from .values import S64, UNITS, Array

if TYPE_CHECKING:
    from .instructions.async_copy import SmallCopy
    from .program import Program
    from .tensor_map import TensorMap

Extent = tuple[int, int, int]

# By slot, an array with an entry for each thread. Arrays never change, so moves share them. One may have any dtype
# of the register's size, and an accumulator in flight is no array at all, so every read goes through `.view(dtype)`.
Registers = list[Any]


@dataclass(slots=True)
class Wait:
    """Why some threads cannot go on. `poll` says whether they now can, and if so finishes their instruction."""

    poll: Callable[[], bool]
    describe: Callable[[], str]
    give_up: Callable[[], None] | None = None  # for instructions that may time out


@dataclass(slots=True)
class Path:
    """Threads of one warpgroup that are at the same instruction."""

    pc: int
    lanes: Lanes
    wait: Wait | None = None  # on behalf of the instruction before `pc`
    lacks_company: bool = False  # the instruction at `pc` needs threads that are elsewhere


# A step runs one instruction. It returns None if its threads go on to the next, or else what becomes of them.
Step = Callable[["Warpgroup", Lanes], list[Path] | None]


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: Extent
    block: Extent
    cluster: Extent
    shared_bytes: int
    entry_registers: int | None
    memory: GlobalMemory
    tensor_maps: dict[bytes, TensorMap]  # by the 128 bytes that stand for each


class Cluster:
    def __init__(self, launch: Launch, indices: list[Extent]) -> None:
        self.launch = launch
        groups_per_block = -(-math.prod(launch.block) // WIDTH)
        self.clocks = Clocks(len(indices), groups_per_block * WARPS)
        self.blocks = [Block(self, index, rank, groups_per_block) for rank, index in enumerate(indices)]
        self.gathering: Gathering | None = None
        self.steps_run = 0
        self.arrivals = 0  # at barriers of any kind: the measure of progress while threads poll

    @cached_property
    def atomic_clock(self) -> Array:
        """What releasing atomics have published. One clock serves all addresses."""
        return self.clocks.blank()

    def open_barrier(self) -> None:
        if self.gathering and self.gathering.open_if_complete(sum(block.live_warps for block in self.blocks)):
            self.gathering = None


class Block:
    def __init__(self, cluster: Cluster, index: Extent, rank: int, groups: int) -> None:
        launch = cluster.launch
        self.cluster = cluster
        self.index: Extent = index
        self.rank: int = rank
        shared_end = launch.program.symbols.dynamic_shared_start + launch.shared_bytes
        self.shared = SharedMemory(shared_end, rank, cluster.clocks)
        self.gatherings: dict[int, Gathering] = {}  # by barrier number
        self.mbarriers: dict[int, MBarrier] = {}  # by offset
        self.spare_registers = 0  # per thread of one warpgroup
        self.groups = [Warpgroup(self, number) for number in range(groups)]
        self._visits: dict[int, tuple[int, int]] = {}  # by warp of another block: the latest time and line

    @property
    def live_warps(self) -> int:
        return sum(len(group.live.warps) for group in self.groups)

    def open_barriers(self) -> None:
        live = self.live_warps
        self.gatherings = {key: use for key, use in self.gatherings.items() if not use.open_if_complete(live)}

    def note_visit(self, access: Access) -> None:
        for warp in access.group.warps(access.lanes):
            self._visits[warp] = self.cluster.clocks.known[warp, FINISHED, warp], access.line
        if not self.live_warps:
            self._check_visits()

    def retire(self) -> None:
        """Check that nothing still needs this block's shared memory, then finish its stores."""
        self._check_visits()
        for barrier in self.mbarriers.values():
            if barrier.late_copies:
                raise RaceError(
                    f"the block exits while a bulk load that signals {barrier.name} is in flight",
                    hint="wait for every load that is issued",
                )
        for group in self.groups:
            if group.bulk_reads.entries:
                raise RaceError(
                    "the block exits while a bulk store may still be reading its shared memory",
                    hint="the issuing thread needs cp.async.bulk.commit_group, then cp.async.bulk.wait_group 0",
                )
            for entry in group.bulk_writes.entries:
                entry.work()

    def _check_visits(self) -> None:
        clocks, first = self.cluster.clocks, self.groups[0].first_warp
        for warp, (time, line) in self._visits.items():
            if clocks.known[first : first + clocks.warps_per_block, FINISHED, warp].max() < time:
                raise RaceError(
                    f"the block of cluster rank {self.rank} may exit before {clocks.name_warp(warp)} "
                    f"reaches into its shared memory at PTX line {line}",
                    hint="put a cluster barrier before the exit",
                )


class Warpgroup:
    def __init__(self, block: Block, number: int) -> None:
        launch = block.cluster.launch
        self.block: Block = block
        self.launch: Launch = launch
        self.clocks = block.cluster.clocks
        self.first_thread: int = number * WIDTH
        self.first_warp = block.rank * self.clocks.warps_per_block + number * WARPS  # counted across the cluster
        self.live = lanes_of(self.first_thread + THREAD < math.prod(launch.block))
        self.paths = [Path(0, self.live)]
        self.register_count = launch.entry_registers or 0

        self.products = ProductQueue()
        self.small_copies: CommitQueue[SmallCopy] = CommitQueue()
        self.bulk_reads: CommitQueue[int] = CommitQueue()  # each store's time
        self.bulk_writes: CommitQueue[Callable[[], None]] = CommitQueue()
        self.bulk_stores_issued = 0
        self.cluster_arrivals: dict[int, Gathering] = {}  # by warp, until it waits
        self.fenced_for_atomics = self.clocks.blank()  # what a relaxed atomic write would publish
        self.seen_by_atomics = self.clocks.blank()  # what a fence would acquire

        symbols = launch.program.symbols
        self.registers: Registers = symbols.initial.copy()
        for slot, value in symbols.varying:
            self.registers[slot] = np.full(WIDTH, value(self), S64).astype(UNITS[symbols.bits[slot] // 8])

    @cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.launch.program.symbols.local_bytes)

    def write(self, slot: int, values: Array, lanes: Lanes) -> None:
        if lanes is not self.live:
            values = np.where(lanes.mask, values, self.registers[slot].view(values.dtype))
        self.registers[slot] = values

    def warps(self, lanes: Lanes) -> Array:
        """The numbers, within the cluster, of these threads' warps."""
        return self.first_warp + lanes.warps

    def exit(self, lanes: Lanes) -> None:
        self.live -= lanes
        for path in self.paths:
            path.lacks_company = False
        self.block.open_barriers()
        self.block.cluster.open_barrier()
        if not self.block.live_warps:
            self.block.retire()

    def describe(self, lanes: Lanes) -> str:
        return f"block {self.block.index}, {lanes.describe(self.first_thread)}"
