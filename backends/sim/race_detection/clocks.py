"""Time, and the agents whose accesses it orders.

An agent is anything whose accesses finish in order: a thread, a warp's wgmmas, a thread's tcgen05 MMAs, or the copies
that land on one mbarrier. A clock gives, for each agent of a cluster, the time up to which its accesses are known to
have finished. Asynchronous work carries a time that nobody knows until they have waited for it.

A clock has four planes. The first says what is finished, which is enough to overwrite what it read. The second says
what is also visible. The others say what the async proxy can see of shared and of global memory, and catch up with the
second at a proxy fence. Of other clusters, a clock knows only through the releases that it has acquired.
For tcgen05 work, the second plane says what a `tcgen05.fence::before_thread_sync` has handed over, finished or not.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tkdsl.errors import BackendError

from ..execution.lanes import WARP
from ..ptx.types import S32, Array

FINISHED, VISIBLE, FENCED_SHARED, FENCED_GLOBAL = _PLANES = range(4)
DONE = slice(FINISHED, VISIBLE + 1)
_LANDING_AGENTS_PER_BLOCK = 128

# A stamp packs an access's time, agent and PTX line, so that shadow memory needs one number for each cell.
AGENT_SHIFT, TIME_SHIFT = 20, 35
Number = TypeVar("Number", int, Array)


def make_stamp(time: int, agent: Array | int, line: int) -> Array:
    return np.asarray(agent << AGENT_SHIFT | (time << TIME_SHIFT | line % (1 << AGENT_SHIFT)))


def time_of(stamp: Number) -> Number:
    return stamp >> TIME_SHIFT


def agent_of(stamp: Number) -> Number:
    return (stamp >> AGENT_SHIFT) & ((1 << TIME_SHIFT - AGENT_SHIFT) - 1)


def line_of(stamp: int) -> int:
    return stamp % (1 << AGENT_SHIFT)


def merge(times: Array, into: Array) -> None:
    np.maximum(into, times, out=into)


@dataclass(slots=True)
class Clock:
    times: Array  # by plane and agent
    acquired: int = 0  # a set of `releases`

    def copy(self) -> Clock:
        return Clock(self.times.copy(), self.acquired)

    def merge(self, other: Clock) -> None:
        merge(other.times, into=self.times)
        self.acquired |= other.acquired

    def of_agents(self, agents: slice) -> Clock:
        times = np.zeros_like(self.times)
        times[:, agents] = self.times[:, agents]
        return Clock(times)

    def merge_all_but_stores(self, other: Clock, clocks: Clocks) -> None:
        """For a signal whose scope is too narrow to make threads' stores visible, though it tells that they ran."""
        merge(other.times[FINISHED], into=self.times[FINISHED])
        merge(other.times[VISIBLE:, clocks.wgmmas :], into=self.times[VISIBLE:, clocks.wgmmas :])


class Clocks:
    """One launch's time. Every cluster numbers its agents alike; a stamp's time tells which cluster made it."""

    def __init__(self, blocks: int, warps_per_block: int) -> None:
        self.warps_per_block = warps_per_block
        self.warps = warps = blocks * warps_per_block
        # Threads come first. Each of the next seven is a first agent, to which a warp adds its number.
        self.whole_warps = WARP * warps  # ldmatrix, which has read for all before any thread goes on
        self.wgmmas = self.whole_warps + warps
        self.bulk_reads = self.wgmmas + warps  # the shared side of bulk stores
        self.bulk_writes = self.bulk_reads + warps  # their global side
        self.cluster_arrivals = self.bulk_writes + warps  # which order execution even if they order no memory
        self.tensor_loads = self.cluster_arrivals + warps
        self.tensor_stores = self.tensor_loads + warps
        self.tensor_issuers = self.tensor_stores + warps  # as many again, for the threads that issue tcgen05 work
        self.issuers: dict[int, int] = {}  # by thread
        self.tensor_agents = slice(self.tensor_loads, self.tensor_issuers + warps)
        self.in_flight = self.tensor_agents.stop  # nobody ever learns this agent's time, nor the next one's
        self.live_mbarrier = self.in_flight + 1
        self.earlier_launches = self.in_flight + 2  # whose time is 1 after griddepcontrol.wait
        self._first_landing = self.in_flight + 3
        self._landings: dict[object, int] = {}
        self._agents = self._first_landing + blocks * _LANDING_AGENTS_PER_BLOCK

        self.now = 1
        self.turn_starts = array("q")
        self.turn_owners: list[object] = []

    def blank(self) -> Clock:
        return Clock(np.zeros((len(_PLANES), self._agents), S32))

    def tick(self) -> int:
        """End the present moment, and give its time."""
        self.now += 1
        return self.now - 1

    def begin_turn(self, cluster: object) -> None:
        self.turn_starts.append(self.tick() + 1)
        self.turn_owners.append(cluster)

    def turn_of(self, stamps: Number) -> Array:
        return np.asarray(np.searchsorted(self.turn_starts, time_of(stamps), side="right") - 1)

    def landing_agent(self, key: object) -> int:
        """The agent for the series of copies that `key` names."""
        agent = self._landings.setdefault(key, self._first_landing + len(self._landings))
        if agent >= self._agents:
            raise BackendError(f"the simulator follows copies on at most {_LANDING_AGENTS_PER_BLOCK} mbarriers a block")
        return agent

    def issuer(self, thread: int) -> int:
        """The agent for one thread's tcgen05 MMAs and copies."""
        agent = self.issuers.setdefault(thread, self.tensor_issuers + len(self.issuers))
        if agent >= self.tensor_agents.stop:
            raise BackendError(
                f"more than {self.warps} threads issue tcgen05 MMAs or copies, which the simulator does not follow",
                hint="each thread that runs such an instruction issues its own, so elect one",
            )
        return agent

    def thread_of_issuer(self, agent: int) -> int:
        return list(self.issuers)[agent - self.tensor_issuers]

    def warp_of(self, agents: Array) -> Array:
        """The warp behind each agent that has one."""
        return np.where(agents < self.whole_warps, agents // WARP, (agents - self.whole_warps) % self.warps)

    def name(self, agent: int) -> str:
        if self.tensor_issuers <= agent < self.tensor_agents.stop:
            agent = self.thread_of_issuer(agent)
        rank, warp = divmod(int(self.warp_of(np.asarray(agent))), self.warps_per_block)
        lane = f" (lane {agent % WARP})" if agent < self.whole_warps else ""
        return f"warp {warp}{lane}" + (f" of cluster rank {rank}" if self.warps > self.warps_per_block else "")
