"""Vector clocks: what each warp of a cluster knows to have finished.

An agent is anything whose accesses finish in order: a warp, a warp's wgmmas, a warp's bulk stores, or the copies
that land on one mbarrier. Asynchronous work carries a time that nobody knows until they have waited for it.

A clock has two planes. The first says what is finished. The second says what the async proxy can see, and catches
up with the first at a proxy fence.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from tkdsl.errors import BackendError

from .values import S64, Array

FINISHED, FENCED = 0, 1
_LANDING_AGENTS_PER_BLOCK = 128

# A stamp packs an access's time, agent and PTX line, so that shadow memory needs one number for each cell.
_AGENT_SHIFT, TIME_SHIFT = 22, 36
Number = TypeVar("Number", int, Array)


def make_stamp(time: Array | int, agent: Number, line: int) -> Array:
    return np.asarray(time << TIME_SHIFT | agent << _AGENT_SHIFT | line % (1 << _AGENT_SHIFT))


def agent_of(stamp: Number) -> Number:
    return (stamp >> _AGENT_SHIFT) & ((1 << TIME_SHIFT - _AGENT_SHIFT) - 1)


def line_of(stamp: int) -> int:
    return stamp % (1 << _AGENT_SHIFT)


class Clocks:
    def __init__(self, blocks: int, warps_per_block: int) -> None:
        self.warps_per_block = warps_per_block
        self.warps = warps = blocks * warps_per_block
        self.products = warps  # plus a warp's number: the agent for its wgmmas
        self.bulk_stores = 2 * warps  # likewise
        self.in_flight = 3 * warps  # nobody ever learns this agent's time, nor the next one's
        self.live_mbarrier = 3 * warps + 1
        self._landings: dict[object, int] = {}
        self._first_landing = 3 * warps + 2
        self._agents = self._first_landing + blocks * _LANDING_AGENTS_PER_BLOCK
        self._landing_time = 0
        self.known = np.zeros((warps, 2, self._agents), S64)
        self._tick(np.arange(warps))

    def blank(self) -> Array:
        return np.zeros((2, self._agents), S64)

    def stamp(self, warps: Array, line: int) -> Array:
        """Stamps for ordinary accesses that these warps make now."""
        return make_stamp(self.known[warps, FINISHED, warps], warps, line)

    def release(self, warps: Array, into: Array) -> None:
        np.maximum(into, np.maximum.reduce(self.known[warps]), out=into)
        self._tick(warps)

    def acquire(self, warps: Array, clock: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], clock)

    def fence_proxy(self, warps: Array) -> None:
        self.known[warps, FENCED] = self.known[warps, FINISHED]
        self._tick(warps)

    def next_landing(self, key: object) -> tuple[int, int]:
        """The time and agent for the next copy to land in the series that `key` names."""
        agent = self._landings.setdefault(key, self._first_landing + len(self._landings))
        if agent >= self._agents:
            raise BackendError(f"the simulator follows copies on at most {_LANDING_AGENTS_PER_BLOCK} mbarriers a block")
        self._landing_time += 1
        return self._landing_time, agent

    def name_warp(self, warp: int) -> str:
        rank, within = divmod(warp, self.warps_per_block)
        return f"warp {within}" + (f" of cluster rank {rank}" if self.warps > self.warps_per_block else "")

    def _tick(self, warps: Array) -> None:
        self.known[warps, FINISHED, warps] += 1
