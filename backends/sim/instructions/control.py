"""Predication, branches, calls, and waiting for the threads that a collective instruction needs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tkdsl.errors import BackendError

from ..lanes import LANE_BIT, WARP, WARPS, WIDTH, Lanes
from ..machine import Path, Step, Warpgroup
from ..opcodes import instruction
from ..operands import Instruction, Reader
from ..syntax import Function, Variable
from ..values import U32
from .printing import call_builtin


def guarded(ins: Instruction, guard: str, step: Step) -> Step:
    holds, following = ins.reader(guard, "pred"), ins.pc + 1

    def run_if(group: Warpgroup, lanes: Lanes) -> list[Path] | None:
        active = lanes.where(holds(group.registers))
        if not active.count:
            return None
        outcome = step(group, active)
        if outcome is None or active.count == lanes.count:
            return outcome
        return [*outcome, Path(following, lanes - active)]

    return run_if


def meeting_point(pc: int) -> Step:
    """The step for a label: threads pause there if others of their warpgroup might join them."""
    return lambda group, lanes: [Path(pc + 1, lanes)] if group.paths else None


def across_warp(ins: Instruction, step: Step, members: Reader | None = None) -> Step:
    """Hold each thread back until its whole warp has come, or as much of it as a member mask names."""
    pc = ins.pc

    def gathered(group: Warpgroup, lanes: Lanes) -> list[Path] | None:
        if members and np.count_nonzero(lanes.pick(members(group.registers) & LANE_BIT)) < lanes.count:
            raise BackendError("a thread runs this instruction, but its member mask leaves it out")
        if lanes is group.live or lanes.whole_warps is lanes:
            return step(group, lanes)
        absent = ((group.live - lanes).mask * LANE_BIT).reshape(WARPS, WARP).sum(axis=1).repeat(WARP)
        held = lanes.where((absent & members(group.registers) if members else absent) != 0)
        if not held:
            return step(group, lanes)
        ready = lanes - held
        outcome = step(group, ready) if ready else []
        return [Path(pc, held, lacks_company=True), *([Path(pc + 1, ready)] if outcome is None else outcome)]

    return gathered


def across_warpgroup(ins: Instruction, step: Step) -> Step:
    pc = ins.pc
    return lambda group, lanes: step(group, lanes) if lanes.count == WIDTH else [Path(pc, lanes, lacks_company=True)]


@instruction("bra [uni]")
def branch(ins: Instruction) -> Step:
    target = ins.label(*ins.expect(1))
    return lambda group, lanes: [Path(target, lanes)]


@instruction("brx idx [uni]")
def indexed_branch(ins: Instruction) -> Step:
    index, table = ins.expect(2)
    names = next((scope.branch_tables[table] for scope in ins.scope.outwards() if table in scope.branch_tables), None)
    if names is None:
        raise BackendError(f"{table} is not a list of .branchtargets")
    read, targets = ins.reader(index, "u32"), [ins.label(name) for name in names]

    def step(group: Warpgroup, lanes: Lanes) -> list[Path]:
        chosen = list(lanes.split_by(read(group.registers)))
        if (largest := max(choice for choice, _ in chosen)) >= len(targets):
            raise BackendError(f"the index {largest} is beyond the {len(targets)} branch targets")
        return [Path(targets[choice], takers) for choice, takers in chosen]

    return step


def _return_slot(ins: Instruction, function: Function) -> int:
    return ins.symbols.slot(("return", function), 32)


def _copier(ins: Instruction, origins: list[Variable], targets: list[Variable]) -> Callable[[Warpgroup, Lanes], None]:
    if [variable.size for variable in origins] != [variable.size for variable in targets]:
        raise BackendError("the call's arguments or results do not match the function's")
    moves = [(*map(ins.symbols.fixed_address, pair), pair[0].size) for pair in zip(origins, targets)]

    def copy(group: Warpgroup, lanes: Lanes) -> None:
        frames = group.local.frames
        for origin, target, size in moves:
            frames[lanes.index, target : target + size] = frames[lanes.index, origin : origin + size]

    return copy


@instruction("call [uni]")
def call(ins: Instruction) -> Step:
    operands = ins.expect(1, 2)
    results, name, arguments = operands if operands[0].startswith("(") else ["", *operands[:2]]
    callee = ins.program.module.functions.get(name)
    if callee is None or callee.is_entry:
        return call_builtin(ins, name, ins.variables(arguments))
    start, slot = ins.program.link(ins.function, callee), _return_slot(ins, callee)
    pass_arguments = _copier(ins, ins.variables(arguments), callee.parameters)
    ins.program.result_copiers[ins.pc] = _copier(ins, callee.results, ins.variables(results))
    call_site = np.full(WIDTH, ins.pc, U32)

    def step(group: Warpgroup, lanes: Lanes) -> list[Path]:
        pass_arguments(group, lanes)
        group.write(slot, call_site, lanes)
        return [Path(start, lanes)]

    return step


@instruction("ret [uni]", "exit")
def leave(ins: Instruction) -> Step:
    ins.expect(0)
    slot, result_copiers = _return_slot(ins, ins.function), ins.program.result_copiers

    def exit_kernel(group: Warpgroup, lanes: Lanes) -> list[Path]:
        group.exit(lanes)
        return []

    def return_to_callers(group: Warpgroup, lanes: Lanes) -> list[Path]:
        callers = list(lanes.split_by(group.registers[slot]))
        for call_site, returning in callers:
            result_copiers[call_site](group, returning)
        return [Path(call_site + 1, returning) for call_site, returning in callers]

    return exit_kernel if ins.function.is_entry or ins.opcode.name == "exit" else return_to_callers


@instruction("trap")
def trap(ins: Instruction) -> Step:
    def step(group: Warpgroup, lanes: Lanes) -> None:
        raise BackendError("the kernel traps")

    return step


@instruction(
    "nanosleep u32",
    "prefetch [global|local] L1|L2|L2::evict_last|L2::evict_normal",
    "prefetch [const|param] tensormap",
    "prefetchu L1",
    "griddepcontrol launch_dependents|wait",
)
def hint(ins: Instruction) -> Step:
    """These affect only timing."""
    return lambda group, lanes: None
