"""Run a cluster to its end, or say why it cannot get there."""

from __future__ import annotations

from tkdsl.errors import DeadlockError, Error, Location

from .machine import Cluster, Path, Warpgroup

_TURN = 512  # branches and waits before the next warpgroup runs, so that loops which poll memory starve nobody
_TIMEOUTS = 64  # how often every mbarrier wait may fail, with no arrival anywhere, before that counts as a deadlock


def run(cluster: Cluster, max_steps: int) -> None:
    groups = [group for block in cluster.blocks for group in block.groups]
    timeouts, arrivals = 0, 0
    while groups := [group for group in groups if group.paths]:
        before = cluster.steps_run
        for group in groups:
            _take_turn(group)
        if cluster.steps_run > max_steps:
            raise DeadlockError(
                f"the kernel is still running after {max_steps} steps:\n{_whereabouts(groups)}",
                hint="if no loop is endless, raise max_steps",
            )
        if cluster.steps_run == before:
            timeouts, arrivals = (timeouts + 1 if cluster.arrivals == arrivals else 1), cluster.arrivals
            if timeouts > _TIMEOUTS or not _time_out(groups):
                raise DeadlockError(f"no thread can advance:\n{_whereabouts(groups)}")


def _take_turn(group: Warpgroup) -> None:
    ranks = group.launch.program.ranks
    for turn in range(_TURN):
        ready = _ready_paths(group)
        if not ready:
            return
        # A turn ends with the path that has waited longest, lest a spinning thread starve its own warpgroup.
        is_fair = len(ready) == 1 or turn == _TURN - 1
        path = ready[0] if is_fair else min(ready, key=lambda path: ranks[path.pc])
        group.paths = [other for other in group.paths if other is not path]
        group.paths += _follow(group, path)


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
    steps, lanes, pc = group.launch.program.steps, path.lanes, path.pc
    try:
        while (outcome := steps[pc](group, lanes)) is None:
            pc += 1
    except Error as error:
        raise _located(error, group, path, pc) from None
    group.block.cluster.steps_run += pc + 1 - path.pc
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


def _whereabouts(groups: list[Warpgroup]) -> str:
    reports = []
    for group in groups:
        program = group.launch.program
        for path in group.paths:
            if path.wait:
                pc, state = path.pc - 1, f"waiting for {path.wait.describe()}"
            else:
                pc, state = (
                    path.pc,
                    "waiting for the rest of the warp or warpgroup" if path.lacks_company else "running",
                )
            reports.append(
                f"  {group.describe(path.lanes)}: {state}\n    PTX line {program.lines[pc]}: {program.text_at(pc)}"
            )
    return "\n".join(reports)
