"""A role of its own for rescaling an accumulator, like FlashAttention-4's correction warps.

The consumers pass it each row's factor as soon as they know it, and go on to their exponentials. During the loop, the
accumulator's slot is lent to a second channel, so that each role sees every phase of the mbarriers that it waits on:

    issuer:     acquire O, L; publish L;  for ...: acquire L; tensor_mma; publish L;          publish O
    rescalers:                            for ...: receive L, F; rescale_rows; release F, L;  receive L; release L
    consumers:                            for ...: stage F;                                   receive O; read_slot
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Op, Shared, Tensor, TensorMemory, Value
from tkdsl.ir.layouts import TENSOR_LANES, WARPGROUP, SharedLayout
from tkdsl.ir.ops import OPS, Effect
from tkdsl.ir.ops.scheduled import CONSUMERS, ISSUER, RESCALERS, Channel, Role, channel_name, channels_of, programs_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.targets import COPYING_PRODUCER, RESCALER, ROOMY_PRODUCER, registers_beside_rescalers
from tkdsl.lowering.gpu.tensor_memory.operand_channels import new_name
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.rewriting import expand_ops
from tkdsl.lowering.schedule import Schedule

MOST_WARPGROUPS = 2  # of consumers; more would leave each too few registers
_CYCLE = ["receive", "rescale_slot", "release", "acquire", "publish"]


def lend_accumulators(consumer: Block, grid: Op, schedule: Schedule) -> None:
    """Opens the second channel, which the consumers still read."""
    if not schedule.rescaling_warps:
        return
    channels = channels_of(grid)
    loops = [(block, op) for block in consumer.blocks() for op in block.ops if op.name == "for"]
    for block, loop in loops:
        for rescale in [op for op in loop.body.ops if op.name == "rescale_slot"]:
            name, at = rescale["channel"], block.ops.index(loop)
            within = [op for op in loop.walk() if channel_name(op) == name]
            before = [op for op in block.ops[:at] if name in map(channel_name, op.walk())][-2:]
            is_plain = [op.name for op in within if op.name != "tensor_mma"] == _CYCLE and {*within} <= {*loop.body.ops}
            if is_plain and [op.name for op in before] == _CYCLE[-2:] and _scales_rows(rescale, channels[name]):
                lent = new_name(f"{name}_lent", channels)
                channels[lent] = replace(channels[name], name=lent, lender=name)
                for op in (*within, before[-1]):
                    op.attributes["channel"] = lent
                block.ops[at + 1 : at + 1] = _giving_back(channels[lent])
                block.ops.insert(block.ops.index(before[-1]), Op("acquire", [], {"channel": lent}, []))
    grid.attributes["channels"] = tuple(channels.values())


def _scales_rows(rescale: Op, channel: Channel) -> bool:
    (tile,), factor = channel.tiles, Arranged.of(rescale.operands[0])
    assert isinstance(tile, TensorMemory)
    row, column = (factor.axes[axis] for axis in tile.layout.order)
    return tile.block_rows == TENSOR_LANES and row is not None and column is None


def _giving_back(lent: Channel) -> list[Op]:
    builder, (tile,) = Builder(), lent.tiles
    builder.value("receive", [], Tensor(tile.dtype, tile.shape), channel=lent.name, part=0, kept=True)
    builder.add("release", channel=lent.name, by_threads=True)
    builder.add("publish", channel=lent.lender)
    return builder.block.ops


def add_rescaling_warps(grid: Op) -> None:
    """The consumers go on rescaling if the block has no registers to spare, or if only they can steer the loops."""
    channels = channels_of(grid)
    if not (lent := [name for name, channel in channels.items() if channel.lender]):
        return
    *helpers, (consumers, program) = programs_of(grid)
    groups = consumers.threads // WARPGROUP
    is_lean = grid["threads"] == consumers.threads + WARPGROUP
    is_steered = any(c.destination == ISSUER and c.tiles[0].shape == (1,) for c in channels.values())
    if is_steered or not is_lean or groups > MOST_WARPGROUPS:
        return
    factors = {name: _open_factors(channels[name], channels) for name in lent}
    rescalers = _Rescalers(factors)
    rescalers.visit_all(program.ops)
    remove_dead_code(rescalers.block)
    for block in program.blocks():
        for op in [op for op in block.ops if op.name == "rescale_slot" and op["channel"] in lent]:
            _stage_factors(op, block, channels[op["channel"]], factors[op["channel"]])
    expand_ops(program, lambda op: [] if channel_name(op) in lent else [op])
    remove_dead_code(program)
    channels |= {name: replace(channels[name], destination=RESCALERS) for name in lent}
    producer = COPYING_PRODUCER if any(role.active > 1 for role, _ in helpers) else ROOMY_PRODUCER
    roles = (
        *(replace(role, registers=producer) for role, _ in helpers),
        Role(RESCALERS, grid["threads"], WARPGROUP, WARPGROUP, RESCALER, computes=False),
        replace(consumers, registers=min(consumers.registers, registers_beside_rescalers(groups, producer))),
    )
    regions = [*(region for _, region in helpers), rescalers.block, program]
    grid.body.ops = [Op("roles", [], {"roles": roles}, [], regions, grid.location)]
    grid.attributes.update(threads=grid["threads"] + WARPGROUP, channels=tuple(channels.values()))


def _open_factors(lent: Channel, channels: dict[str, Channel]) -> Channel:
    (tile,), name = lent.tiles, new_name("factors", channels)
    vector = Shared(tile.dtype, (tile.shape[tile.layout.order[0]],), SharedLayout((0,), 0))
    channels[name] = Channel(name, (vector,), 1, CONSUMERS, RESCALERS, turns=lent.turns)
    return channels[name]


def _stage_factors(rescale: Op, block: Block, lent: Channel, factors: Channel) -> None:
    view, builder = Arranged.of(rescale.operands[0]), Builder()
    builder.location = rescale.location
    builder.add("stage", [builder.arrange(view.source, [view.axes[lent.tiles[0].layout.order[0]]])], ring=factors.name)
    at = block.ops.index(view.source.producer) + 1 if view.source.producer in block.ops else block.ops.index(rescale)
    block.ops[at:at] = builder.block.ops


class _Rescalers(Rewriter):
    """Keeps the control flow and the ops on the lent channels. Whatever else is left is dead code."""

    def __init__(self, factors: dict[str, Channel]) -> None:
        super().__init__()
        self.factors = factors

    def rewrite(self, op: Op) -> Sequence[Value]:
        if channel_name(op) not in self.factors and OPS[op.name].effect in (Effect.WRITE, Effect.ORDERED):
            return [Value(self.type_of(result)) for result in op.results]
        if op.name != "rescale_slot":
            return self.copy(op)
        channel = self.factors[op["channel"]]
        type = Tensor(channel.tiles[0].dtype, channel.tiles[0].shape)
        factors = self.value("receive", [], type, channel=channel.name, part=0, kept=False)
        self.add("rescale_rows", [factors, self[op.operands[1]]], channel=op["channel"])
        self.add("release", channel=channel.name, by_threads=True)
        return []
