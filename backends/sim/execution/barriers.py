"""The state of named barriers, cluster barriers and mbarriers, and the clocks that they carry."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from tkdsl.errors import RaceError

from ..ptx.types import Array
from ..race_detection.clocks import DONE, FENCED_SHARED, FINISHED, Clock, Clocks, agent_of, line_of, make_stamp
from ..race_detection.vector_clocks import VectorClocks
from .lanes import Lanes
from .tcgen05_queue import Commit

MBARRIER_LIMIT = 2**20 - 1


class BarrierPhase:
    """One phase of a named barrier or cluster barrier, from its first arrival until it opens."""

    def __init__(self, clocks: Clocks, expected_warps: int | None) -> None:
        self.expected_warps = expected_warps  # None: every warp that has not exited
        self.arrived_warps = 0
        self.clock = clocks.blank()
        self.is_open = False
        self.voters = 0  # for bar.red
        self.votes = 0

    def open_if_complete(self, live_warps: int) -> bool:
        self.is_open = self.arrived_warps >= (self.expected_warps or live_warps)
        return self.is_open


class MBarrier:
    def __init__(self, clocks: Clocks, rank: int, offset: int, count: int, initialised: Array) -> None:
        self.clocks = clocks
        self.offset = offset
        self.location = rank, offset
        self.name = f"the mbarrier at shared address {offset:#x}"
        self.expected = self.pending = count
        self.bytes_pending = 0
        self.phase = 0
        self.previous_phase_seen = True
        self.gathered = clocks.blank()  # from the arrivals and copies so far
        self.published = clocks.blank()  # as of the last completed phase
        # The same, from other blocks' arrivals at cluster scope, for the waits that have that scope too.
        self.gathered_from_peers: Clock | None = None
        self.published_from_peers: Clock | None = None
        # Asynchronous work finishes as late as it can: when a thread waits here and nothing else is missing.
        self.late_arrivals: deque[Callable[[], object]] = deque()
        self.late_copies: deque[Callable[[], None]] = deque()
        self.late_commits: deque[Commit] = deque()
        self._initialised = initialised  # one stamp
        self._users: set[tuple[VectorClocks, Lanes]] = set()

    def check_initialised_for(self, vector_clocks: VectorClocks, lanes: Lanes) -> None:
        if (vector_clocks, lanes) in self._users:
            return
        early = vector_clocks.unordered(lanes, self._initialised.repeat(lanes.count)[:, None], FINISHED)
        if early.any():
            user, stamp = lanes.select(vector_clocks.threads)[early.argmax()], int(self._initialised[0])
            raise RaceError(
                f"{self.clocks.name(user)} uses {self.name}, but nothing orders that after its initialisation "
                f"by {self.clocks.name(agent_of(stamp))} at PTX line {line_of(stamp)}",
                hint="put a block barrier after mbarrier.init; in a cluster, fence.mbarrier_init and a cluster barrier",
            )
        self._users.add((vector_clocks, lanes))

    def expect_bytes(self, count: int) -> None:
        self.bytes_pending += count
        if abs(self.bytes_pending) > MBARRIER_LIMIT:
            raise RaceError(f"{self.name} has {self.bytes_pending} bytes pending, beyond its limit of {MBARRIER_LIMIT}")
        self._advance()

    def check_arrivals(self, count: int) -> None:
        if not self.previous_phase_seen or count > self.pending:
            unseen = self.phase if self.previous_phase_seen else self.phase - 1
            raise RaceError(
                f"{self.name} gets more than its {self.expected} arrivals before any wait has seen phase {unseen} end",
                hint="check the count given to mbarrier.init, and that a wait separates one phase from the next",
            )

    def arrive(self, count: int, drops_out: bool = False) -> None:
        self.check_arrivals(count)
        self.pending -= count
        self.expected -= count * drops_out
        self._advance()

    def stamp_landing(self, line: int, in_async_proxy: bool) -> Array:
        """The stamp for a copy that lands now, which those who see this phase end will know about."""
        time, agent = self.clocks.tick(), self.clocks.landing_agent((self.location, in_async_proxy))
        self.gathered.times[DONE, agent] = time
        if in_async_proxy:
            self.gathered.times[FENCED_SHARED, agent] = time
        return make_stamp(time, agent, line)

    def has_passed(self, parity: int) -> bool:
        """Whether the latest phase of this parity is complete, after finishing the work that it waits for."""
        while self.phase % 2 == parity:
            if self.late_arrivals:
                self.late_arrivals.popleft()()
            elif self.late_commits:
                self.late_commits[0].land()
            elif self.late_copies and not self.pending:
                self.late_copies.popleft()()
            else:
                return False
        self.previous_phase_seen = True
        return True

    def describe(self) -> str:
        return (
            f"{self.name}, which is in phase {self.phase} with {self.pending} of {self.expected} arrivals "
            f"and {self.bytes_pending} bytes pending"
        )

    def _advance(self) -> None:
        if not self.pending and not self.bytes_pending:
            self.phase += 1
            self.pending = self.expected
            self.previous_phase_seen = False
            self.published = self.gathered.copy()
            self.published_from_peers = self.gathered_from_peers and self.gathered_from_peers.copy()
