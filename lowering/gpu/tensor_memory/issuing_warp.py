"""Splits the consumers' program in two: one thread of the issuer starts the MMAs, and the consumers do all the rest.

The issuer has its own copy of the scalar control flow. A scalar that it cannot compute, such as the result of a
reduction, reaches it through a channel.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.dependence import backward_slice, direct_inputs
from tkdsl.ir.core import Block, Memory, Op, Shared, Tensor, Value, use_counts
from tkdsl.ir.layouts import WARP, WARPGROUP, SharedLayout
from tkdsl.ir.ops import OPS, Effect, is_pure, reads_memory, written_memory
from tkdsl.ir.ops.counters import is_flagged
from tkdsl.ir.ops.scheduled import CONSUMERS, ISSUER, Channel, Role, channels_of, programs_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.layouts.views import Arranged, sources_read
from tkdsl.lowering.gpu.targets import COPYING_PRODUCER, ROOMY_PRODUCER, consumer_registers, producer_registers
from tkdsl.lowering.gpu.tensor_memory.lookahead import issue_ahead, leading_accumulators
from tkdsl.lowering.gpu.tensor_memory.operand_channels import new_name
from tkdsl.lowering.passes.dce import remove_dead_code, rewrite_in_place
from tkdsl.lowering.rewriting import expand_ops
from tkdsl.lowering.schedule import Schedule

ISSUER_OPS = ("acquire", "tensor_mma", "publish")


def add_issuing_warp(grid: Op, schedule: Schedule) -> None:
    if "tensor_columns" not in grid.attributes:
        return
    *others, (consumers, program) = programs_of(grid)
    channels = channels_of(grid)
    forwarded = _forward_scalars(program, written_memory(grid), channels)
    mmas = (op for op in program.walk() if op.name == "tensor_mma")
    tiles = (Arranged.of(x).source for mma in mmas for x in mma.operands if x.rank)
    multiplied = {tile.producer["channel"] for tile in tiles if tile.producer}
    issuer = _Issuer(multiplied | set(forwarded), channels, bool(schedule.stagger))
    issuer.visit_all(program.ops)
    remove_dead_code(issuer.block)
    for block in issuer.block.blocks():
        _hold_briefly(block, forwarded)
    if issuer.leading:
        grid.attributes["software_pipelined"] = True
        issue_ahead(issuer.block, issuer.leading, channels)

    computing = Block(ops=program.ops)
    rewrite_in_place(computing, _Consumer())
    uses = use_counts(computing)
    read = {op["channel"] for op in computing.walk() if op.name == "receive" and uses[op.result]}
    expand_ops(computing, lambda op: [] if op.name == "receive" and op["channel"] in multiplied - read else [op])
    for name in multiplied:
        channels[name] = replace(channels[name], destination=ISSUER, also_read_by=(CONSUMERS,) if name in read else ())

    roles = _with_issuer([role for role, _ in others], consumers, _copies_often(grid))
    regions = {role.name: region for role, region in others} | {ISSUER: issuer.block, CONSUMERS: computing}
    grid.body.ops = [Op("roles", [], {"roles": roles}, [], [regions[role.name] for role in roles], grid.location)]
    grid.attributes.update(threads=sum(role.threads for role in roles), channels=tuple(channels.values()))


def _copies_often(grid: Op) -> bool:
    return any(op.name == "send" and not op.attributes.get("tma") for op in grid.walk())


def _with_issuer(helpers: list[Role], consumers: Role, copies_often: bool) -> tuple[Role, ...]:
    """The issuer takes a warp from the producer's warpgroup, unless all of that is busy copying."""
    groups, issuers = consumers.threads // WARPGROUP, int(copies_often)
    by_threads = any(role.active > 1 for role in helpers)
    each = consumer_registers(groups, COPYING_PRODUCER if by_threads else ROOMY_PRODUCER, issuers=issuers)
    each = min(consumers.registers or each, each)
    left = producer_registers(groups, each, issuers=issuers)
    helpers = [replace(role, registers=left) for role in helpers]
    if copies_often or not helpers:
        first = consumers.threads + issuers * WARPGROUP
        issuer = Role(ISSUER, first, WARPGROUP, 1, ROOMY_PRODUCER if helpers else left, computes=False)
    else:
        last, kept = helpers.pop(), 2 * WARP if by_threads else WARP
        helpers.append(replace(last, threads=kept, active=min(last.active, kept)))
        issuer = Role(ISSUER, last.first_thread + kept, last.threads - kept, 1, left, computes=False)
    return *helpers, issuer, replace(consumers, registers=each)


def _forward_scalars(program: Block, written: Collection[Value], channels: dict[str, Channel]) -> dict[str, Value]:
    """Stages each scalar that steers the MMAs and that the issuer cannot compute. Gives them by their channels."""

    def can_run(op: Op) -> bool:
        if reads_memory(op):
            is_constant = op.operands[0] not in written and not is_flagged(op)
            return is_constant and not any(x.rank for x in op.operands if not isinstance(x.type, Memory))
        return bool(op.regions) or (is_pure(op) and not any(x.rank for x in op.operands))

    steering = (op for op in program.walk() if op.regions and any(x.name in ISSUER_OPS for x in op.walk()))
    roots = [x for op in steering for x in direct_inputs(op)]
    roots += (op.operands[2] for op in program.walk() if op.name == "tensor_mma")
    needed, forwarded = backward_slice(roots, program.ops, can_run), dict[str, Value]()

    def forward(op: Op) -> list[Op]:
        builder = Rewriter(Block(ops=[op]))
        builder.location = op.location
        for scalar in (x for x in op.results if x in needed and not x.rank and not can_run(op)):
            name = new_name(scalar.name or "scalar", channels)
            channels[name] = Channel(name, (Shared(scalar.dtype, (1,), SharedLayout((0,), 0)),), 2, CONSUMERS, ISSUER)
            forwarded[name] = scalar
            builder.add("stage", [builder.full((1,), scalar)], ring=name)
        return builder.block.ops

    expand_ops(program, forward)
    return forwarded


class _Consumer(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        return [] if op.name in ISSUER_OPS else self.copy(op)


class _Issuer(Rewriter):
    """Keeps the control flow and the ops on the issuer's channels. Whatever else is left is dead code."""

    def __init__(self, sources: Collection[str], channels: Mapping[str, Channel], looks_ahead: bool) -> None:
        super().__init__()
        self.sources, self.channels, self.looks_ahead = sources, channels, looks_ahead
        self.leading: dict[Op, set[str]] = {}  # by the new loop

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "stage" and op["ring"] in self.sources and op.operands[0].shape == (1,):
            scalar = Arranged.of(op.operands[0]).source
            arrived = self.value("receive", [], op.operands[0].type, channel=op["ring"], part=0, kept=False)
            self.bind(scalar, self.value("arrange", [arrived], Tensor(scalar.dtype), axes=()))
        is_own = op.name in ISSUER_OPS or (op.name == "receive" and op["channel"] in self.sources)
        if not is_own and OPS[op.name].effect in (Effect.WRITE, Effect.ORDERED):
            return [Value(self.type_of(result)) for result in op.results]
        results = self.copy(op)
        if op.name == "for" and self.looks_ahead and (names := leading_accumulators(op, self.channels)):
            self.leading[self.block.ops[-1]] = names
        return results


def _hold_briefly(block: Block, read_by_thread: Collection[str]) -> None:
    """Waits for each operand just before its first reader, and releases it just after its last."""
    for name in dict.fromkeys(op["channel"] for op in block.ops if op.name == "receive"):
        tiles = {op.result for op in block.ops if op.name == "receive" and op["channel"] == name}
        arrival = [op for op in block.ops if any(x.rank and Arranged.of(x).source in tiles for x in op.results)]
        rest = [op for op in block.ops if op not in arrival]
        readers = [i for i, op in enumerate(rest) if not tiles.isdisjoint(sources_read(op))]
        release = Op("release", [], {"channel": name, "by_threads": name in read_by_thread}, [])
        first, last = readers[0], readers[-1] + 1
        block.ops = [*rest[:first], *arrival, *rest[first:last], release, *rest[last:]]
