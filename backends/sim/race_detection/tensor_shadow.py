"""The shadow of tensor memory, and the order that the manual demands between the tcgen05 instructions that use it.

An earlier access must be known to have finished. If another warp or an MMA made it, the two thread-sync fences must
also have passed it on. Only the MMAs and copies of the tensor core's pipeline may follow one another unfinished.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from tkdsl.errors import RaceError

from ..execution.lanes import WARP, WARPS, Lanes
from ..ptx.types import S64, Array
from .clocks import FINISHED, VISIBLE, agent_of, line_of, time_of

if TYPE_CHECKING:
    from ..execution.machine import Warpgroup

COLUMNS = 512
BAND, BANDS = 16, 8  # no instruction reaches less than a band of 16 lanes
COPY = "copy"  # the pipeline of a tcgen05.cp


@dataclass(slots=True)
class TensorTouch:
    """One instruction, as one warp runs it or one thread issues it."""

    group: Warpgroup
    lanes: Lanes
    instruction: str
    stamp: int
    pipeline: object = None  # COPY, or what an MMA shares with those that are promised to run in order with it
    needs_fences: bool = True


class TensorShadow:
    def __init__(self) -> None:
        self._writes = np.zeros((BANDS, COLUMNS), S64)
        self._reads: dict[int, Array] = {}  # since the latest write, for each warpgroup and each issuing thread
        self._pipelines: dict[int, object] = {}  # by stamp

    def note(self, touch: TensorTouch, bands: slice, columns: slice, is_written: bool) -> None:
        self.check(touch, bands, columns, is_written)
        if touch.pipeline:
            self._pipelines[touch.stamp] = touch.pipeline
        if is_written:
            self._writes[bands, columns] = touch.stamp
            for reads in self._reads.values():
                reads[bands, columns] = 0
            return
        agent = agent_of(touch.stamp)
        reader = agent if touch.pipeline else agent - agent % WARPS  # a warpgroup's warps share no lanes
        if reader not in self._reads:
            self._reads[reader] = np.zeros_like(self._writes)
        self._reads[reader][bands, columns] = touch.stamp

    def check(self, touch: TensorTouch, bands: slice, columns: slice, is_written: bool) -> None:
        for log in (self._writes, *self._reads.values()) if is_written else (self._writes,):
            for stamp in _distinct(log[bands, columns]):
                # The manual pipelines a copy with any later MMA, and an MMA with those of its accumulator and shape.
                earlier = self._pipelines.get(stamp) if log is self._writes else None
                is_mma = touch.pipeline not in (None, COPY)
                is_pipelined = is_mma and (earlier == COPY or (is_written and earlier == touch.pipeline))
                if problem := _problem(touch, stamp, is_pipelined):
                    _report(touch, is_written, log, bands, columns, stamp, *problem)

    def forget(self, columns: slice) -> None:
        for log in (self._writes, *self._reads.values()):
            log[:, columns] = 0


def _distinct(stamps: Array) -> list[int]:
    first = int(stamps[0, 0])
    found = np.unique(stamps).tolist() if np.count_nonzero(stamps != first) else [first]
    return [stamp for stamp in found if stamp]


def _problem(touch: TensorTouch, stamp: int, is_pipelined: bool) -> tuple[str, str] | None:
    """Why an earlier access may not precede this one, and the remedy."""
    group, clocks = touch.group, touch.group.clocks
    agent, time, known = agent_of(stamp), time_of(stamp), group.vector_clocks.common(touch.lanes)
    is_finished, is_issued = known[FINISHED, agent] >= time, agent >= clocks.tensor_issuers
    if stamp == touch.stamp and is_issued:
        return "also uses as an operand", "an accumulator must not overlap the operands of its MMA"
    if is_issued and agent == agent_of(touch.stamp):
        if not is_finished and not is_pipelined:
            group.launch.tally.assumed_orders.add((line_of(stamp), line_of(touch.stamp)))
        return None
    follows_issue = is_pipelined and max(known[VISIBLE, agent], known[FINISHED, clocks.thread_of_issuer(agent)]) >= time
    if not is_finished and not follows_issue:
        if is_issued:
            return "may still be using", "its thread needs tcgen05.commit, and this one a wait on that mbarrier"
        wait = "st" if agent >= clocks.tensor_stores else "ld"
        return "may still be using", f"its warp needs tcgen05.wait::{wait}, before it signals any other warp"
    is_own = not is_issued and clocks.warp_of(np.asarray(agent)) == group.warps(touch.lanes)[0]
    if is_own or not touch.needs_fences or not group.launch.strict_tcgen05:
        return None
    if known[VISIBLE, agent] < time:
        return "has not handed over", "its thread needs tcgen05.fence::before_thread_sync before it signals"
    if group.vector_clocks.tensor_time_at_fence(touch.lanes, agent) < time:
        return "used, with no fence since", "put tcgen05.fence::after_thread_sync between the wait and this instruction"
    return None


def _report(
    touch: TensorTouch, is_written: bool, log: Array, bands: slice, columns: slice, stamp: int, fault: str, hint: str
) -> NoReturn:
    clocks, agent = touch.group.clocks, agent_of(stamp)
    band, column = np.argwhere(log[bands, columns] == stamp)[0]
    earlier = "tcgen05.mma or tcgen05.cp" if agent >= clocks.tensor_issuers else "tcgen05.ld"
    if clocks.tensor_stores <= agent < clocks.tensor_issuers:
        earlier = "tcgen05.st"
    raise RaceError(
        f"the {touch.instruction} of {clocks.name(WARP * touch.group.first_warp + int(touch.lanes.index[0]))} "
        f"{'writes' if is_written else 'reads'} lane {BAND * range(BANDS)[bands][band]}, "
        f"column {columns.start + column} of tensor memory, "
        f"which the {earlier} of {clocks.name(agent)} at PTX line {line_of(stamp)} {fault}",
        hint=hint,
    )
