"""Ping-pong with tensor memory: each warpgroup has its own 128 rows and signals, and the issuer serves them in turn.

The tensor cores then work on one warpgroup's tile while another takes its exponentials. The consumers' program stays
as it is. The issuer repeats each iteration for every warpgroup, and holds the operands that they share until the last.

An accumulator that lives for only one iteration has one slot of 128 rows, which the warpgroups use one after another.
That leaves room for attention's weights beside its scores, and keeps the warpgroups out of step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from tkdsl.errors import CompileError
from tkdsl.ir.core import Block, Op
from tkdsl.ir.ops.counters import COUNTER_OPS
from tkdsl.ir.ops.scheduled import Channel, channel_name, channels_of, programs_of
from tkdsl.ir.rewrite import Rewriter


class NeedsLockstep(CompileError):
    """The warpgroups meet within an iteration, so one could wait for another whose turn has not come."""


def take_turns(grid: Op) -> None:
    if not (own := {name: channel for name, channel in channels_of(grid).items() if channel.turns > 1}):
        return
    for role, program in programs_of(grid):
        if role.computes:
            _check_independent(program, own)
        elif any(channel_name(op) in own for op in program.walk()):
            _Repeater(own).repeat(program, is_iteration=False)


def _signals(op: Op) -> bool:
    return channel_name(op) is not None and op.name not in ("read_slot", "write_slot")


def _is_innermost(block: Block) -> bool:
    return not any(_signals(inner) for op in block.ops if op.regions for inner in op.walk())


def _check_independent(program: Block, own: Collection[str]) -> None:
    for block in program.blocks():
        has_turns = any(_signals(op) and channel_name(op) in own for op in block.ops)
        if has_turns and block is not program and _is_innermost(block):
            for op in block.walk():
                fills_together = op.name in ("stage", "transform") and channel_name(op) not in own
                if fills_together or op.name == "barrier" or op.name in COUNTER_OPS:
                    raise NeedsLockstep("the warpgroups cannot take turns in this loop", op.location)


class _Repeater:
    """Gives each op on a warpgroup's own channels a `turn`, and a copy for every later turn."""

    def __init__(self, own: Mapping[str, Channel]) -> None:
        self.own = own
        self.later = [Rewriter() for _ in range(1, max(channel.turns for channel in own.values()))]

    def repeat(self, block: Block, is_iteration: bool) -> None:
        ops, block.ops = block.ops, []
        for region in (region for op in ops for region in op.regions):
            self.repeat(region, _is_innermost(region))
        for run in (ops[:-1], ops[-1:]) if is_iteration else self._shortest_runs(ops):
            self._emit(run, block)

    def _shortest_runs(self, ops: Sequence[Op]) -> Iterator[list[Op]]:
        """Elsewhere the warpgroups keep step, except that one must publish a shared slot before the next takes it."""
        run, held = [], 0
        for op in ops:
            run.append(op)
            if op.name in ("acquire", "publish") and self.own[op["channel"]].shares_slot:
                held += 1 if op.name == "acquire" else -1
            if not held:
                yield run
                run = []

    def _emit(self, run: Sequence[Op], block: Block) -> None:
        releases = [op for op in run if op.name == "release" and op["channel"] not in self.own]
        block.ops += (op for op in run if op not in releases)
        for turn, copier in enumerate(self.later, 1):
            with copier.inside(block):
                for op in run:
                    if op in releases and copier is self.later[-1]:
                        block.ops.append(op)
                    elif channel_name(op) in self.own or (op.name == "arrange" and op.operands[0] in copier.values):
                        op.attributes["turn"] = 0
                        copier.visit(op)
                        block.ops[-1].attributes["turn"] = turn
