"""Shadow shared memory: who last wrote and read each cell, to find accesses that nothing orders.

Accesses are aligned units of one size, given by index. Cells start 16 bytes wide and split when a narrower access
comes, so tiles that only move in bulk stay cheap to check.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tkdsl.errors import RaceError

from .clocks import FENCED, FINISHED, TIME_SHIFT, Clocks, agent_of, line_of
from .lanes import WARPS
from .values import S64, Array


@dataclass(slots=True)
class Touch:
    """One instruction's access to shared memory."""

    units: Array | slice
    size: int
    warps: Array  # an ordinary access has one for each unit; asynchronous work must be in order for all of them
    action: str
    is_async: bool = False


class _Log:
    """The latest reads, or atomic updates, by the four warps of a warpgroup."""

    def __init__(self, cells: int) -> None:
        self.stamps = np.zeros((WARPS, cells), S64)
        self.newest = np.zeros(WARPS, S64)


class Shadow:
    def __init__(self, size: int, clocks: Clocks) -> None:
        self.clocks = clocks
        self.cell_size = 16
        self.writes = np.zeros(size // self.cell_size, S64)
        self.reads: dict[int, _Log] = {}  # by the first of four agents
        self.updates: dict[int, _Log] = {}

    def read(self, touch: Touch, stamps: Array) -> None:
        self._check_writes(touch, FENCED if touch.is_async else FINISHED)
        self._check_logs(touch, self.updates, "updated")
        self._log(self.reads, touch, stamps)

    def update(self, touch: Touch, stamps: Array) -> None:
        """Atomic updates conflict with everything but each other."""
        self._check_writes(touch, FINISHED)
        self._check_logs(touch, self.reads, "read")
        self._log(self.updates, touch, stamps)

    def write(self, touch: Touch, stamps: Array, unchanged: Array | None = None) -> None:
        """Warps may store the same value in any order: `unchanged` marks the units that already hold theirs."""
        self._check_writes(touch, FINISHED, unchanged)
        self._check_logs(touch, self.reads, "read")
        self._check_logs(touch, self.updates, "updated")
        self.restamp(touch.units, touch.size, stamps)

    def restamp(self, units: Array | slice, size: int, stamps: Array) -> None:
        cells = self._cells_per_unit(size)
        self.writes.reshape(-1, cells)[units] = stamps[..., None]

    def _cells_per_unit(self, size: int) -> int:
        if size < self.cell_size:
            factor, self.cell_size = self.cell_size // size, size
            self.writes = self.writes.repeat(factor)
            for log in (*self.reads.values(), *self.updates.values()):
                log.stamps = log.stamps.repeat(factor, axis=1)
        return size // self.cell_size

    def _check_writes(self, touch: Touch, plane: int, unchanged: Array | None = None) -> None:
        cells = self._cells_per_unit(touch.size)
        stamps = _select(self.writes.reshape(-1, cells), touch.units, 0)
        agents = agent_of(stamps)
        if touch.is_async:
            known = np.minimum.reduce(self.clocks.known[touch.warps, plane]).take(agents)
        else:
            known = self.clocks.known[touch.warps[:, None], plane, agents]
        unordered = stamps >> TIME_SHIFT > known
        if not np.count_nonzero(unordered):
            return
        if unchanged is not None:
            unordered &= ~(unchanged[:, None] & (agents < self.clocks.warps))
        if unordered.any():
            position, cell = np.argwhere(unordered)[0]
            raise self._race(touch, position, int(stamps[position, cell]), "wrote")

    def _check_logs(self, touch: Touch, logs: dict[int, _Log], verb: str) -> None:
        cells = touch.size // self.cell_size
        for first, log in logs.items():
            known = self.clocks.known[touch.warps, FINISHED, first : first + WARPS]
            least = np.minimum.reduce(known)
            if not np.count_nonzero(log.newest > least):
                continue
            limit = (least[:, None] if touch.is_async else known.T) + 1 << TIME_SHIFT
            stamps = _select(log.stamps.reshape(WARPS, -1, cells), touch.units, 1)
            unordered = stamps >= limit[:, :, None]
            if np.count_nonzero(unordered):
                warp, position, cell = np.argwhere(unordered)[0]
                raise self._race(touch, position, int(stamps[warp, position, cell]), verb)

    def _log(self, logs: dict[int, _Log], touch: Touch, stamps: Array) -> None:
        first = agent_of(int(stamps[0])) // WARPS * WARPS
        if first not in logs:
            logs[first] = _Log(len(self.writes))
        log, rows = logs[first], touch.warps % WARPS
        cells = log.stamps.reshape(WARPS, -1, touch.size // self.cell_size)
        if touch.is_async:
            cells[rows[0] : rows[-1] + 1, touch.units] = stamps[:, None, None]
        else:
            cells[rows, touch.units] = stamps[:, None]
        log.newest[rows] = stamps >> TIME_SHIFT

    def _race(self, touch: Touch, position: int, stamp: int, verb: str) -> RaceError:
        clocks, agent, line = self.clocks, agent_of(stamp), f"PTX line {line_of(stamp)}"
        unit = touch.units.start + position if isinstance(touch.units, slice) else touch.units[position]
        warps = touch.warps if touch.is_async else touch.warps[position : position + 1]
        owner = clocks.name_warp(agent % clocks.warps)
        if stamp >> TIME_SHIFT <= clocks.known[warps, FINISHED, agent].min():
            conflict = f"which the ordinary write at {line} has not published to the async proxy"
            hint = "put fence.proxy.async between the write and this instruction"
        elif agent < clocks.products:
            conflict = f"which {owner} {verb} at {line}, and nothing orders the two"
            hint = "put a barrier, or an mbarrier arrival and wait, between them"
        elif agent < clocks.bulk_stores:
            conflict = f"which the wgmma of {owner} at {line} may still be reading"
            hint = "every warp must commit and wait for that wgmma before it releases the memory"
        elif agent < clocks.in_flight:
            conflict = f"which the bulk store of {owner} at {line} may still be reading"
            hint = "the issuing thread must commit and wait for that store, then synchronise with the writers"
        elif agent == clocks.live_mbarrier:
            conflict, hint = f"which holds the mbarrier initialised at {line}", "use mbarrier.inval first"
        else:
            conflict = f"which the asynchronous copy at {line} may still be writing"
            hint = "wait for the copy, on its mbarrier or its group, or synchronise with a thread that has"
        subject = f"{clocks.name_warp(int(warps[0]))} {touch.action} shared address {int(unit) * touch.size:#x}"
        return RaceError(f"{subject}, {conflict}", hint=hint)


def _select(cells: Array, units: Array | slice, axis: int) -> Array:
    return cells[..., units, :] if isinstance(units, slice) else cells.take(units, axis=axis)
