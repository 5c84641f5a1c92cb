"""Run a launch's clusters to their end, or say why they cannot get there."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from random import Random

from tkdsl.errors import DeadlockError, Error, Location

from .lanes import WARPS
from .machine import Cluster, Path, Warpgroup

_TURN = 512  # branches and waits before the next warpgroup runs, so that loops which poll memory starve nobody
_TIMEOUTS = 64  # how often every mbarrier wait may fail, with no arrival anywhere, before that counts as a deadlock
_PATIENCE = 1000  # steps for which a cluster polls global memory before another runs
_MOST_RESIDENT = 256  # clusters that a cooperative launch has under way at once
_RESIDENT = 1, 2, 4, 16  # from which a seed draws that number for any other launch


def run(clusters: Iterator[Cluster], max_steps: int, random: Random | None, is_cooperative: bool) -> None:
    """Resident clusters take turns. Another starts only when one ends, since a GPU promises no more than that."""
    room = _MOST_RESIDENT if is_cooperative else random.choice(_RESIDENT) if random else 1
    resident: deque[Cluster] = deque()
    idle_steps = 0  # since any cluster last advanced
    while True:
        if len(resident) < room:
            resident.extendleft(islice(clusters, 1))
        if not resident:
            return
        cluster = resident.popleft()
        start = cluster.progress.steps
        has_ended = _advance(cluster, max_steps, random)
        spent, idle = cluster.progress.steps - start, cluster.progress.idle_steps
        if has_ended:
            idle_steps = 0
        else:
            resident.insert(random.randint(min(1, len(resident)), len(resident)) if random else len(resident), cluster)
            idle_steps = idle if idle < spent else idle_steps + spent
        if idle_steps > max_steps:
            hint = "in that time it has reached no new global memory; if no loop is endless, raise max_steps"
            if cluster.progress.is_polling and (unstarted := next(clusters, None)):
                hint = (
                    f"it polls global memory, and block {unstarted.index} need not start until it ends; wait only for "
                    "blocks that have started, such as those with earlier tickets from a counter, or raise max_steps"
                )
            message = f"the kernel is still running after {max_steps} steps:\n{_whereabouts(cluster)}"
            raise DeadlockError(message, hint=hint)


def _advance(cluster: Cluster, max_steps: int, random: Random | None) -> bool:
    """Run a cluster until it ends, idles for too long or is interrupted by chance, and say whether it has ended."""
    cluster.launch.clocks.begin_turn(cluster.index)
    groups, progress = cluster.groups, cluster.progress
    start, has_advanced = progress.steps, True
    timeouts = arrivals = 0  # rounds of failed waits since the cluster's count of arrivals last changed, and that count

    for group in groups:
        group.lagging_warp = random.choice((None, *range(WARPS))) if random else None

    def is_stalled(since: int) -> bool:
        idle = min(progress.idle_steps, progress.steps - since)
        return idle > (_PATIENCE if progress.is_polling else max_steps)

    while groups := [group for group in groups if group.paths]:
        if is_stalled(start):
            return False
        before = progress.steps
        if random:
            random.shuffle(groups)
            # Delayed warps resume when no other can run, and also now and then, in case the others are spinning.
            cluster.delays_laggards = has_advanced and random.random() > 0.02
            _land_early(cluster, random)
        for group in groups:
            turn_start = progress.steps
            for _ in range(random.choice((1, 2, 8, _TURN)) if random else _TURN):
                strong_accesses = progress.strong_accesses
                if not _run_a_path(group) or is_stalled(turn_start):
                    break
                if random and progress.strong_accesses > strong_accesses and random.random() < 0.5:
                    return False
        has_advanced = progress.steps > before
        if not has_advanced and not cluster.delays_laggards:
            timeouts = timeouts + 1 if cluster.arrivals == arrivals else 1
            arrivals = cluster.arrivals
            if timeouts > _TIMEOUTS or not _time_out(groups):
                raise DeadlockError(f"no thread can advance:\n{_whereabouts(cluster)}")
    return True


def _land_early(cluster: Cluster, random: Random) -> None:
    """Commits and bulk loads land as late as they can, unless chance has one land now: loads in any order."""
    for block in cluster.blocks:
        for barrier in block.mbarriers.values():
            if barrier.late_commits and random.random() < 0.25:
                barrier.late_commits[0].land()
            if barrier.late_copies and random.random() < 0.25:
                barrier.late_copies.rotate(random.randrange(len(barrier.late_copies)))
                barrier.late_copies.popleft()()


def _run_a_path(group: Warpgroup) -> bool:
    ready = _ready_paths(group)
    if not ready:
        return False
    # Now and then the path that has waited longest runs, lest a spinning thread starve its own warpgroup.
    group.paths_run += 1
    period = 16 if group.block.cluster.progress.is_polling else _TURN
    is_fair, ranks = len(ready) == 1 or group.paths_run % period == 0, group.launch.program.ranks
    path = ready[0] if is_fair else min(ready, key=lambda path: ranks[path.pc])
    group.paths = [other for other in group.paths if other is not path]
    group.paths += _follow(group, path)
    return True


def _ready_paths(group: Warpgroup) -> list[Path]:
    """The paths that can run, after merging those that have met."""
    blocked: list[Path] = []
    met: dict[int, Path] = {}
    for path in group.paths:
        try:
            if path.wait and not path.wait.poll():
                blocked.append(path)
                continue
        except Error as error:
            raise _located(error, group, path, path.pc - 1) from None
        path.wait = None
        met[path.pc] = Path(path.pc, met[path.pc].lanes | path.lanes) if path.pc in met else path
    group.paths = [*blocked, *met.values()]
    return [path for path in met.values() if not path.lacks_company]


def _follow(group: Warpgroup, path: Path) -> list[Path]:
    """Run a path until it branches, waits or exits."""
    program, lanes, pc = group.launch.program, path.lanes, path.pc
    steps = program.steps
    try:
        while (outcome := steps[pc](group, lanes)) is None:
            pc += 1
    except Error as error:
        raise _located(error, group, path, pc) from None
    group.launch.tally.runs[path.pc, pc] += len(lanes.warps)
    group.block.cluster.progress.steps += program.costs[pc + 1] - program.costs[path.pc]
    return outcome


def _time_out(groups: list[Warpgroup]) -> bool:
    """Fail the waits that may fail, in case their threads have something else to do."""
    any_failed = False
    for group in groups:
        for path in group.paths:
            if path.wait and path.wait.give_up:
                path.wait.give_up()
                path.wait, any_failed = None, True
    return any_failed


def _located(error: Error, group: Warpgroup, path: Path, pc: int) -> Error:
    program = group.launch.program
    line, text = program.lines[pc], program.text_at(pc)
    error.message = f"PTX line {line}, {group.describe(path.lanes)}: {error.message}"
    error.args = (error.message,)
    error.location = Location("<ptx>", line, 0, len(text), text, program.entry.name)
    return error


def _whereabouts(cluster: Cluster) -> str:
    reports, program = [], cluster.launch.program
    for group in cluster.groups:
        for path in group.paths:
            if path.wait:
                pc, state = path.pc - 1, f"waiting for {path.wait.describe()}"
            elif path.lacks_company:
                pc, state = path.pc, "waiting for the rest of the warp or warpgroup"
            else:
                pc, state = path.pc, "running"
            reports.append(
                f"  {group.describe(path.lanes)}: {state}\n    PTX line {program.lines[pc]}: {program.text_at(pc)}"
            )
    return "\n".join(reports)
