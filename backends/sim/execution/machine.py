"""The state of a running cluster: its blocks, their warpgroups, and where each thread is."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tkdsl.errors import RaceError

from ..counters.counts import Tally
from ..memory.base import Access, Memory
from ..memory.global_memory import GlobalMemory
from ..memory.local_memory import LocalMemory
from ..memory.shared_memory import SharedMemory
from ..memory.tensor_memory import TensorMemory
from ..ptx.types import S64, UNITS, Array
from ..race_detection.clocks import FINISHED, Clocks, line_of, time_of
from ..race_detection.patterns import Patterns
from ..race_detection.releases import Releases
from ..race_detection.vector_clocks import VectorClocks
from .barriers import BarrierPhase, MBarrier
from .copy_queues import CommitQueue
from .lanes import THREAD, WARP, WARPS, WIDTH, Lanes, lanes_of
from .progress import Progress
from .tcgen05_queue import Commit, LoadQueue
from .wgmma_queue import WgmmaQueue

if TYPE_CHECKING:
    from ..instructions.async_copy import SmallCopy
    from ..instructions.bulk_copy import BulkStore
    from ..memory.tensor_map import MappedTensor
    from ..ptx.program import Program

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


@dataclass(slots=True)
class RegisterRequest:
    """A setmaxnreg, and the threads of its warpgroup that have asked so far."""

    count: int
    lanes: Lanes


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
    tensor_maps: dict[bytes, MappedTensor]  # by the 128 bytes that stand for each
    clocks: Clocks
    releases: Releases
    tally: Tally
    strict_tcgen05: bool


class Cluster:
    def __init__(self, launch: Launch, indices: list[Extent]) -> None:
        self.launch = launch
        self.index: Extent = indices[0]
        self.blocks = [Block(self, index, rank) for rank, index in enumerate(indices)]
        self.groups = [group for block in self.blocks for group in block.groups]
        self.barrier_phase: BarrierPhase | None = None
        self.progress = Progress()
        self.delays_laggards = False  # whether each warpgroup's `lagging_warp` is held back for now
        self.arrivals = 0  # at barriers of any kind: the measure of progress while threads poll

    @property
    def live_warps(self) -> int:
        return sum(block.live_warps for block in self.blocks)

    def open_barrier(self) -> None:
        """A warp that has arrived and then exited is counted once, as having arrived."""
        if phase := self.barrier_phase:
            arrivals = (
                (group, warp) for group in self.groups for warp, at in group.cluster_arrivals.items() if at is phase
            )
            if phase.open_if_complete(self.live_warps + sum(warp not in group.live.warps for group, warp in arrivals)):
                self.barrier_phase = None


class Block:
    def __init__(self, cluster: Cluster, index: Extent, rank: int) -> None:
        launch = cluster.launch
        self.cluster = cluster
        self.index: Extent = index
        self.rank: int = rank
        shared_end = launch.program.symbols.dynamic_shared_start + launch.shared_bytes
        self.shared = SharedMemory(shared_end, rank, launch.clocks)
        self.barrier_phases: dict[int, BarrierPhase] = {}  # by barrier number
        self.mbarriers: dict[int, MBarrier] = {}  # by offset
        self.spare_registers = 0  # per thread of one warpgroup
        self.groups = [Warpgroup(self, number) for number in range(launch.clocks.warps_per_block // WARPS)]
        self.exited = launch.clocks.blank()  # what the threads that have exited knew, and did
        self._visits = np.zeros(WARP * launch.clocks.warps, S64)  # by thread of another block, the latest stamp

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory()

    @property
    def live_warps(self) -> int:
        return sum(len(group.live.warps) for group in self.groups)

    def open_barriers(self) -> None:
        live = self.live_warps
        self.barrier_phases = {
            key: phase for key, phase in self.barrier_phases.items() if not phase.open_if_complete(live)
        }

    def note_visit(self, access: Access) -> None:
        """Another block reaches into this one, which must have started and must not exit before it."""
        self.check_started(access)
        self._visits[access.lanes.select(access.group.vector_clocks.threads)] = access.stamps()
        if not self.live_warps:
            self._check_visits()

    def check_started(self, access: Access) -> None:
        vector_clocks, clocks, first = access.group.vector_clocks, access.group.clocks, self.groups[0].first_warp
        known, warps = vector_clocks.common(access.lanes)[FINISHED], slice(first, first + clocks.warps_per_block)
        if not known[clocks.cluster_arrivals :][warps].any() and not known[clocks.whole_warps :][warps].any():
            raise RaceError(
                f"{access.thread(0)} reaches into the block of cluster rank {self.rank}, which may not have started",
                hint="put a cluster barrier first, after any initialisation of mbarriers",
            )

    def retire(self) -> None:
        """Check that nothing still needs this block's shared memory, then finish its stores."""
        self._check_visits()
        if self.cluster.launch.program.cta_group:
            self.tensor_memory.check_freed()
        for barrier in self.mbarriers.values():
            for commit in barrier.late_commits:
                if commit.rank != self.rank:
                    raise RaceError(
                        f"the block exits before another's commit at PTX line {commit.line} arrives at {barrier.name}",
                        hint="wait for that commit, or for a later one of the same thread",
                    )
            if barrier.late_copies or barrier.bytes_pending < 0:
                raise RaceError(
                    f"the block exits while a bulk load or st.async that signals {barrier.name} is in flight",
                    hint="wait for every load that is issued",
                )
        for group in self.groups:
            if group.bulk_reads.entries:
                raise RaceError(
                    "the block exits while a bulk store may still be reading its shared memory",
                    hint="the issuing thread needs cp.async.bulk.commit_group, then cp.async.bulk.wait_group 0",
                )
            for entry in group.bulk_writes.entries:
                entry.work.finish()

    def _check_visits(self) -> None:
        clocks, known = self.cluster.launch.clocks, self.exited.times[FINISHED]
        arrivals = known[clocks.cluster_arrivals :][: clocks.warps].repeat(WARP)
        for thread in np.flatnonzero(time_of(self._visits) > np.maximum(known[: len(arrivals)], arrivals))[:1]:
            raise RaceError(
                f"the block of cluster rank {self.rank} may exit before {clocks.name(thread)} "
                f"reaches into its shared memory at PTX line {line_of(self._visits[thread])}",
                hint="put a cluster barrier before the exit",
            )


class Warpgroup:
    def __init__(self, block: Block, number: int) -> None:
        launch = block.cluster.launch
        self.block: Block = block
        self.launch: Launch = launch
        self.clocks: Clocks = launch.clocks
        self.first_thread: int = number * WIDTH
        self.first_warp = block.rank * self.clocks.warps_per_block + number * WARPS  # counted across the cluster
        self.vector_clocks: VectorClocks = VectorClocks(launch.releases, block.cluster.index, self.first_warp)
        self.patterns: Patterns = Patterns(self.vector_clocks, block.index)
        self.live = lanes_of(self.first_thread + THREAD < math.prod(launch.block))
        self.paths = [Path(0, self.live)]
        self.paths_run = 0
        self.lagging_warp: int | None = None  # which a seed makes slow to see an mbarrier's phase end
        self.register_count = launch.entry_registers or 0
        self.register_request: RegisterRequest | None = None

        self.recent_stores: deque[tuple[Memory, Lanes, Array, Array]] = deque(maxlen=64)  # offsets and values
        self.wgmmas = WgmmaQueue()
        self.tensor_loads = LoadQueue()
        self.commits: defaultdict[int, deque[Commit]] = defaultdict(deque)  # by thread
        self.small_copies: CommitQueue[SmallCopy] = CommitQueue()
        self.bulk_reads: CommitQueue[BulkStore] = CommitQueue()
        self.bulk_writes: CommitQueue[BulkStore] = CommitQueue()
        self.cluster_arrivals: dict[int, BarrierPhase] = {}  # by warp, until it waits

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
        self.vector_clocks.release(lanes, self.block.exited)
        self.live -= lanes
        for path in self.paths:
            path.lacks_company = False
        self.block.open_barriers()
        self.block.cluster.open_barrier()
        if not self.block.live_warps:
            self.block.retire()

    def describe(self, lanes: Lanes) -> str:
        return f"block {self.block.index}, {lanes.describe(self.first_thread)}"
