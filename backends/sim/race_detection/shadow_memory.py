"""Shadow memory: who last wrote and read each cell, to find accesses that nothing orders.

Accesses are aligned units of one size, given by index. Cells start 16 bytes wide and split when a narrower access
comes, so tiles that only move in bulk stay cheap to check.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from tkdsl.errors import RaceError

from ..execution.lanes import WARPS, WIDTH, Lanes
from ..ptx.types import S64, Array
from .clocks import FENCED_SHARED, FINISHED, VISIBLE, Clocks, agent_of, line_of, time_of
from .patterns import Scope
from .vector_clocks import VectorClocks


class Kind(Enum):
    """A kind of access, with its verb. Each conflicts with plain writes, and with its rivals."""

    WRITE = "writes", "wrote"
    READ = "reads", "read"
    ATOMIC_READ = "atomically reads", "atomically read"
    ATOMIC_WRITE = "atomically writes", "atomically wrote"
    UPDATE = "atomically updates", "atomically updated"
    REDUCTION = "reduces into", "reduced into"
    SWAP = "compares and swaps", "compared and swapped"

    def __init__(self, verb: str, past_tense: str) -> None:
        self.verb = verb
        self.past_tense = past_tense


STRONG_READS = Kind.ATOMIC_READ, Kind.UPDATE, Kind.SWAP
STRONG_WRITES = Kind.ATOMIC_WRITE, Kind.UPDATE, Kind.REDUCTION, Kind.SWAP
# A plain read does not conflict with a swap, whose loop takes it only as a first guess.
_RIVALS = {Kind.READ: STRONG_WRITES[:-1], **dict.fromkeys(STRONG_WRITES[:-1], (Kind.READ,))}

# Stores of equal values may come in any order. This tells which bytes already hold what an access writes, or what
# its reader wrote there itself.
Agreement = Callable[[], Array] | None


@dataclass(slots=True)
class Touch:
    """One instruction's access: a unit for each thread, or else many units for all of the threads together."""

    units: Array | slice
    size: int
    vector_clocks: VectorClocks
    lanes: Lanes
    action: str
    is_async: bool = False
    agrees: Agreement = None
    scope: Scope = Scope.GPU  # of a strong access


class Log:
    """Earlier accesses of one kind: a few slots of stamps for each cell."""

    def __init__(self, slots: int, cells: int) -> None:
        self.stamps = np.zeros((slots, cells), S64)

    def add(self, touch: Touch, stamps: Array, cells_per_unit: int) -> None:
        raise NotImplementedError

    def is_known_to(self, touch: Touch, plane: int) -> bool:
        """A fast path: whether every access here is ordered before this one."""
        return False


class WarpgroupLog(Log):
    """For each of four warps its latest access, and if the agents are threads, the latest by another of them."""

    def __init__(self, first_agent: int, agents: int, cells: int) -> None:
        super().__init__(WARPS if agents == WARPS else 2 * WARPS, cells)
        self.agents = slice(first_agent, first_agent + agents)
        self.newest = np.zeros(agents, S64)

    def add(self, touch: Touch, stamps: Array, cells_per_unit: int) -> None:
        slots, lanes = self.stamps.reshape(len(self.stamps), -1, cells_per_unit), touch.lanes
        self.newest[agent_of(stamps) - self.agents.start] = time_of(stamps)
        if touch.is_async:
            first = agent_of(int(stamps[0])) - self.agents.start
            slots[first : first + len(stamps), touch.units] = stamps[:, None, None]
        elif len(slots) == WARPS:
            slots[lanes.warp_of_each, touch.units] = stamps[:, None]
        else:
            latest, other = slots.reshape(2, -1, cells_per_unit)
            displace(latest, lanes.warp_of_each * slots.shape[1] + touch.units, stamps, [(other, agent_of)])

    def is_known_to(self, touch: Touch, plane: int) -> bool:
        return not np.count_nonzero(self.newest > touch.vector_clocks.common(touch.lanes)[plane, self.agents])


def displace(latest: Array, units: Array, stamps: Array, others: list[tuple[Array, Callable[[Array], Array]]]) -> None:
    """Stamp the latest accesses. Each other slot keeps the latest access whose key differs from theirs."""
    earlier, arriving = latest.take(units, axis=0), stamps[:, None]
    latest[units] = arriving
    winners = latest.take(units, axis=0)
    for losers in (earlier, arriving):
        if np.count_nonzero((losers != winners) & (losers != 0)):
            for slot, key in others:
                where, cells = ((key(losers) != key(winners)) & (losers != 0)).nonzero()
                slot[units[where], cells] = losers[where, cells % losers.shape[1]]


class Shadow:
    """The shadow of one block's shared memory. That of global memory extends it."""

    def __init__(self, size: int, clocks: Clocks, place: Callable[[int], str]) -> None:
        self.clocks = clocks
        self.place = place  # names an offset
        self.cell_size = 16
        self.writes = np.zeros(size // self.cell_size, S64)
        self.logs: dict[tuple[Kind, int], Log] = {}

    def note(self, kind: Kind, touch: Touch, stamps: Array) -> None:
        self.check(kind, touch)
        if kind is Kind.WRITE:
            self.restamp(touch.units, touch.size, stamps)
        else:
            self.log(kind, touch, stamps)

    def log(self, kind: Kind, touch: Touch, stamps: Array) -> None:
        cells = self._cells_per_unit(touch.size)
        self._log_for(kind, touch, stamps).add(touch, stamps, cells)

    def check(self, kind: Kind, touch: Touch) -> None:
        repeats = self._check_writes(touch)
        for (logged, _), log in self.logs.items():
            if kind is Kind.WRITE or logged in _RIVALS.get(kind, ()):
                self._check_log(touch, log, logged, repeats if kind is Kind.WRITE else None)
        if touch.is_async:
            self._check_proxy(kind, touch)

    def restamp(self, units: Array | slice, size: int, stamps: Array) -> None:
        cells = self._cells_per_unit(size)
        self.writes.reshape(-1, cells)[units] = stamps[..., None]

    def _cells_per_unit(self, size: int) -> int:
        if size < self.cell_size:
            factor, self.cell_size = self.cell_size // size, size
            self.writes = self.writes.repeat(factor)
            for log in self.logs.values():
                log.stamps = log.stamps.repeat(factor, axis=1)
        return size // self.cell_size

    def earlier_writes(self, touch: Touch) -> Array:
        cells = self._cells_per_unit(touch.size)
        return _select(self.writes.reshape(-1, cells), touch.units)

    def _check_writes(self, touch: Touch) -> Array | None:
        """Give the cells, if any, where an unordered store is harmless."""
        earlier = self.earlier_writes(touch)
        unordered = self._unordered(touch, earlier, VISIBLE)
        if not np.count_nonzero(unordered):
            return None
        harmless = unordered & (agent_of(earlier) < self.clocks.in_flight)
        harmless &= touch.agrees().reshape(len(earlier), -1, self.cell_size).all(axis=2) if touch.agrees else False
        self._require_order(touch, earlier, unordered & ~harmless, "wrote")
        return np.asarray(harmless)

    def _check_log(self, touch: Touch, log: Log, kind: Kind, exempt: Array | None = None) -> None:
        plane = VISIBLE if kind in STRONG_WRITES else FINISHED
        if not log.is_known_to(touch, plane):
            earlier = self._logged(log, touch)
            unordered = self._unordered(touch, earlier, plane)
            if kind in STRONG_WRITES and np.count_nonzero(unordered):
                unordered &= time_of(earlier) > self._observed_until(touch)
            self._require_order(touch, earlier, unordered if exempt is None else unordered & ~exempt, kind.past_tense)

    def _logged(self, log: Log, touch: Touch) -> Array:
        return _select(log.stamps.reshape(len(log.stamps), -1, touch.size // self.cell_size), touch.units)

    def _observed_until(self, touch: Touch) -> Array:
        """The time of each cell's latest strong read before this access. The strong writes that it saw precede both."""
        until = np.zeros(1, S64)
        for (kind, _), log in self.logs.items():
            if kind in STRONG_READS:
                reads = self._logged(log, touch)
                until = np.maximum(until, (time_of(reads) * ~self._unordered(touch, reads, VISIBLE)).max(axis=0))
        return until

    def _check_proxy(self, kind: Kind, touch: Touch) -> None:
        if kind is Kind.READ:
            writes = self.earlier_writes(touch)
            unfenced = touch.vector_clocks.unordered(touch.lanes, writes, FENCED_SHARED, by_thread=False)
            self._require_fence(touch, writes, unfenced, "fence.proxy.async")

    def _require_fence(self, touch: Touch, writes: Array, unfenced: Array, fence: str) -> None:
        if np.count_nonzero(unfenced):
            _, subject, stamp = self._first(touch, writes, unfenced)
            raise RaceError(
                f"{subject}, which the ordinary write at PTX line {line_of(stamp)} "
                "has not published to the async proxy",
                hint=f"put {fence} between the write and this instruction",
            )

    def _require_order(self, touch: Touch, earlier: Array, unordered: Array, verb: str) -> None:
        if np.count_nonzero(unordered):
            thread, subject, stamp = self._first(touch, earlier, unordered)
            conflict, hint = self._conflict(thread, stamp, verb)
            raise RaceError(f"{subject}, which {conflict}", hint=hint)

    def _first(self, touch: Touch, earlier: Array, at_fault: Array) -> tuple[int, str, int]:
        """The first thread at fault, what it does, and the stamp that it meets."""
        where = tuple(np.argwhere(at_fault)[0])
        unit = touch.units.start + where[-2] if isinstance(touch.units, slice) else touch.units[where[-2]]
        lane = touch.lanes.index[0 if touch.is_async else where[-2] % touch.lanes.count]
        thread = int(touch.vector_clocks.threads[lane])
        place = self.place(int(unit) * touch.size + int(where[-1]) * self.cell_size)
        return thread, f"{self.clocks.name(thread)} {touch.action} {place}", int(earlier[where])

    def _conflict(self, thread: int, stamp: int, verb: str) -> tuple[str, str]:
        """What the earlier access was, and the remedy."""
        clocks, agent, line = self.clocks, agent_of(stamp), f"PTX line {line_of(stamp)}"
        owner = clocks.name(agent)
        if agent < clocks.wgmmas:
            warps = clocks.warp_of(np.array([agent, thread]))
            remedy = "__syncwarp()" if warps[0] == warps[1] else "a barrier, or an mbarrier arrival and wait,"
            if len(set(warps // clocks.warps_per_block)) > 1:
                remedy = "a cluster barrier, or an mbarrier arrival and wait that both have .cluster scope,"
            return f"{owner} {verb} at {line}, and nothing orders the two", f"put {remedy} between them"
        if agent < clocks.bulk_reads:
            return (
                f"the wgmma of {owner} at {line} may still be reading",
                "every warp must commit and wait for that wgmma before it releases the memory",
            )
        if clocks.tensor_issuers <= agent < clocks.in_flight:
            return (
                f"the tcgen05.mma or tcgen05.cp of {owner} at {line} may still be reading",
                "that thread needs tcgen05.commit, and this one a wait on that mbarrier",
            )
        if agent < clocks.in_flight:
            return (
                f"the bulk store of {owner} at {line} may still be {'writing' if verb == 'wrote' else 'reading'}",
                "the issuing thread must commit and wait for that store, then synchronise with the others",
            )
        if agent == clocks.live_mbarrier:
            return f"holds the mbarrier initialised at {line}", "use mbarrier.inval first"
        return (
            f"the asynchronous copy at {line} may still be {'writing' if verb == 'wrote' else 'reading'}",
            "wait for the copy, on its mbarrier or its group, or synchronise with a thread that has",
        )

    def _unordered(self, touch: Touch, stamps: Array, plane: int) -> Array:
        return touch.vector_clocks.unordered(touch.lanes, stamps, plane, not touch.is_async or touch.lanes.count == 1)

    def _log_for(self, kind: Kind, touch: Touch, stamps: Array) -> Log:
        agent = agent_of(int(stamps[0]))
        agents = WIDTH if agent < self.clocks.whole_warps else WARPS
        first = agent - agent % agents
        if (kind, first) not in self.logs:
            self.logs[kind, first] = WarpgroupLog(first, agents, len(self.writes))
        return self.logs[kind, first]


def _select(cells: Array, units: Array | slice) -> Array:
    return cells[..., units, :] if isinstance(units, slice) else cells.take(units, axis=-2)
