"""Vector clocks for the threads of one warpgroup: which accesses happen before each thread's next one.

Threads that have synchronized alike share a clock, so a warpgroup seldom needs more than a few. A thread's own accesses
are not in its clock, because they are ordered for that thread alone until it releases them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ..execution.lanes import THREAD, WARP, WARP_OF_THREAD, WARPS, WIDTH, Lanes, lanes_of
from ..ptx.types import Array
from .clocks import DONE, FENCED_GLOBAL, VISIBLE, Clock, agent_of, make_stamp, merge, time_of
from .releases import Release, Releases


class VectorClocks:
    def __init__(self, releases: Releases, cluster: object, first_warp: int) -> None:
        self.releases = releases
        self.clocks = clocks = releases.clocks
        self.cluster = cluster
        self.first_warp = first_warp
        self.threads = WARP * first_warp + THREAD  # the agent of each
        self.warps = first_warp + WARP_OF_THREAD
        self._whole_warps = clocks.whole_warps + self.warps
        self._rows = np.stack([clocks.blank().times] * WARPS)
        self._acquired = np.zeros(WIDTH, object)  # by thread, a set of releases
        self._row_of = WARP_OF_THREAD
        self._selections: dict[Lanes, tuple[Array, Array]] = {}
        self._common: dict[Lanes, Array] = {}

    def stamps(self, lanes: Lanes, line: int, whole_warps: bool = False) -> Array:
        """Stamps for accesses that these threads, or their warps as a whole, make now."""
        return make_stamp(self.clocks.now, lanes.select(self._whole_warps if whole_warps else self.threads), line)

    def release(self, lanes: Lanes, into: Clock) -> None:
        merge(np.maximum.reduce(self._rows[self._select(lanes)[0]]), into=into.times)
        into.times[DONE, self._own_agents(lanes)] = self.clocks.tick()
        if self.releases.all:
            for acquired in set(lanes.select(self._acquired)):
                into.acquired |= acquired

    def acquire(self, lanes: Lanes, clock: Clock) -> None:
        rows = self._rows_to_change(lanes)
        if len(rows) == len(self._rows):
            merge(clock.times, into=self._rows)
        else:
            self._rows[rows] = np.maximum(self._rows[rows], clock.times)
        if clock.acquired:
            self._acquired[lanes.index] |= clock.acquired

    def make_releases(self, lanes: Lanes) -> dict[int, Release]:
        """By thread. Each speaks for that thread alone."""
        rows, time = {row: self._rows[row].copy() for row in self._select(lanes)[0]}, self.clocks.tick()
        return {
            thread: Release(Clock(rows[self._row_of[thread]], self._acquired[thread]), agents, time)
            for thread, agents in zip(lanes.index.tolist(), self._own_agents(lanes).T.tolist())
        }

    def acquire_releases(self, gained: Mapping[int, int]) -> None:
        """By thread. Those of this cluster go into the threads' clocks, and the others are looked up when needed."""
        own, learners = self.releases.made_in(self.cluster), defaultdict(list)
        for thread, releases in gained.items():
            known = self._acquired[thread]
            news = self.releases.with_causes(releases & ~known) & ~known
            self._acquired[thread] = known | news
            if news & own:
                learners[news & own].append(thread)
        for releases, threads in learners.items():
            self.acquire(lanes_of(np.isin(THREAD, threads)), self.releases.clock_of(releases))

    def observe(self, lanes: Lanes, agents: Array | int, time: int, planes: int | slice = DONE) -> None:
        """Advances each thread's clock to `time` for one agent, which is the same for the thread's whole warp."""
        self._rows_to_change(lanes)
        where = lanes.select(self._row_of), planes, agents
        self._rows[where] = np.maximum(self._rows[where], time)

    def fence_proxy(self, lanes: Lanes, planes: Sequence[int]) -> None:
        rows, time = self._rows_to_change(lanes), self.clocks.tick()
        for plane in planes:
            self._rows[rows, plane] = np.maximum(self._rows[rows, plane], self._rows[rows, VISIBLE])
            # This tells the threads of each other's fences, but not that the fenced writes are finished.
            self._rows[lanes.select(self._row_of), plane, self._own_agents(lanes)] = time
        if FENCED_GLOBAL in planes:
            for thread in lanes.index:
                self._acquired[thread] = self.releases.fenced(self._acquired[thread])

    def fence_before_thread_sync(self, lanes: Lanes) -> None:
        clocks, warps = self.clocks, lanes.select(self.warps)
        time = clocks.tick()
        for agents in (clocks.tensor_loads, clocks.tensor_stores):
            self.observe(lanes, agents + warps, time, VISIBLE)
        for thread, agent in clocks.issuers.items():
            if 0 <= (own := thread - self.threads[0]) < WIDTH and lanes.mask[own]:
                self.observe(lanes_of(own == THREAD), agent, time, VISIBLE)

    def fence_after_thread_sync(self, lanes: Lanes) -> None:
        """What this lets a thread's later tcgen05 work follow is not passed on to other threads."""
        self._at_tensor_fence[lanes.index] = self._rows[lanes.select(self._row_of), VISIBLE, self.clocks.tensor_agents]

    def tensor_time_at_fence(self, lanes: Lanes, agent: int) -> int:
        return int(lanes.select(self._at_tensor_fence[:, agent - self.clocks.tensor_loads]).min())

    @cached_property
    def _at_tensor_fence(self) -> Array:
        return np.zeros((WIDTH, self.clocks.tensor_agents.stop - self.clocks.tensor_loads), self._rows.dtype)

    def common(self, lanes: Lanes) -> Array:
        """The clock that all of these threads have reached."""
        clock = self._common.get(lanes)
        if clock is None:
            clock = self._common[lanes] = np.minimum.reduce(self._rows[self._select(lanes)[0]])
        return clock

    def unordered(self, lanes: Lanes, stamps: Array, plane: int, by_thread: bool = True) -> Array:
        """Which of this cluster's stamps these threads' clocks have not reached, in one plane.

        With `by_thread`, the second-last axis has an entry for each thread, unless there is only one thread, and a
        thread's own accesses are in order.
        """
        times, agents = time_of(stamps), agent_of(stamps)
        unordered: Array = times > self.common(lanes)[plane].take(agents)
        if not by_thread or not np.count_nonzero(unordered):
            return unordered
        each = lanes.index[:, None]
        unordered = times > self._rows[self._row_of[each], plane, agents]
        return np.asarray(unordered & (agents != self.threads[each]) & (agents != self._whole_warps[each]))

    def unordered_in_launch(self, lanes: Lanes, stamps: Array, plane: int, by_thread: bool = True) -> Array:
        """The same, for stamps of any cluster. Another's must precede a release that the thread has acquired."""
        clocks, times = self.clocks, time_of(stamps)
        unordered = self.unordered(lanes, stamps, plane, by_thread)
        if np.count_nonzero((times > 0) & (times < clocks.turn_starts[-1])):
            turns = clocks.turn_of(stamps)
            for turn in np.unique(turns[turns >= 0]):
                if (cluster := clocks.turn_owners[turn]) != self.cluster:
                    known = self._known_of(cluster, lanes, plane, agent_of(stamps))
                    unordered = np.where(turns == turn, times > known, unordered)
        return unordered

    def _known_of(self, cluster: object, lanes: Lanes, plane: int, agents: Array) -> Array:
        """The time that each thread knows some agents of another cluster to have reached."""
        acquired, known = lanes.select(self._acquired) & self.releases.made_in(cluster), np.zeros_like(agents)
        for releases in set(acquired) - {0}:
            times = self.releases.clock_of(releases).times[plane].take(agents)
            known = np.where((acquired == releases)[:, None], times, known)
        return known

    def _own_agents(self, lanes: Lanes) -> Array:
        return self._select(lanes)[1]

    def _select(self, lanes: Lanes) -> tuple[Array, Array]:
        """The rows of these threads' clocks, and their own agents."""
        if lanes not in self._selections:
            own = np.array([lanes.select(self.threads), lanes.select(self._whole_warps)])
            self._selections[lanes] = np.flatnonzero(np.bincount(lanes.select(self._row_of))), own
        return self._selections[lanes]

    def _rows_to_change(self, lanes: Lanes) -> Array:
        """Copy on write: these threads' rows, after copying any that other threads share."""
        self._common.clear()
        rows = self._select(lanes)[0]
        if lanes.whole_warps is not lanes:
            outsiders = np.bincount(self._row_of[~lanes.mask], minlength=len(self._rows))
            for row in rows[outsiders[rows] > 0]:
                self._row_of = np.where(lanes.mask & (self._row_of == row), len(self._rows), self._row_of)
                self._rows = np.concatenate([self._rows, self._rows[row, None]])
                self._selections.clear()
        return self._select(lanes)[0]
