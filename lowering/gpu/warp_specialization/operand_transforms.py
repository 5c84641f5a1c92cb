"""Moves the transposition or permutation of a wgmma's B operand to transform warps, between producer and consumers.

TMA needs only one warp of the producer's warpgroup, so the other three take this role. The consumers then neither
spend instructions on it nor meet at barriers, which would stop their warpgroups from taking turns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.core import Block, Op, Tensor, Value
from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.ir.ops.scheduled import CONSUMERS, PRODUCER, TRANSFORM, Channel, Role, channels_of, programs_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.layouts.coalescing import swizzled
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.instructions import instruction_of
from tkdsl.lowering.gpu.mma.partition import plan_of, required_inner_axis, tensor_core_dots
from tkdsl.lowering.gpu.targets import ROOMY_PRODUCER, consumer_registers, producer_registers
from tkdsl.lowering.passes.dce import rewrite_in_place

TRANSFORM_WARPS = WARPGROUP // WARP - 1
SPARE_BYTES = 16 << 10


def transformed_depth(depth: int, nbytes: int) -> int:
    """Two slots suffice behind a ring buffer of `depth`. With as many, the consumers track one position for all."""
    return depth if depth * nbytes <= SPARE_BYTES else min(depth, 2)


def read_once(tiles: Collection[Value], ops: Iterable[Op]) -> set[Value]:
    """Those of `tiles` that only one op reads, so that they may arrive in whatever form suits it."""
    reads = Counter(Arranged.of(x).source for op in ops if op.name != "arrange" for x in op.operands)
    return {tile for tile in tiles if reads[tile] == 1}


def transformable_operands(grid: Op) -> dict[Op, Op]:
    """Each `receive` that may be transformed, with its matmul. One warp could not copy or gather tiles by itself."""
    programs = programs_of(grid)
    if [role.name for role, _ in programs] != [PRODUCER, CONSUMERS]:
        return {}
    (_, producer), (_, consumer) = programs
    if not all(op.attributes.get("tma") for op in producer.walk() if op.name == "send"):
        return {}
    found = {}
    for dot in (dot for dot in tensor_core_dots(consumer) if instruction_of(dot).reads_shared):
        view = Arranged.of(dot.operands[1 - plan_of(dot).swapped])
        tile = permute.operands[0] if (permute := view.source.made_by("permute")) else view.source
        if (receive := tile.made_by("receive")) and not view.broadcasts:
            found[receive] = dot
    alone = read_once([receive.result for receive in found], consumer.walk())
    shared = {name for name, channel in channels_of(grid).items() if channel.subtiles}
    return {op: dot for op, dot in found.items() if op.result in alone and op["channel"] not in shared}


def add_transform_warps(grid: Op) -> None:
    channels, transforms = channels_of(grid), dict[str, Op]()
    for receive, dot in transformable_operands(grid).items():
        side, arriving = 1 - plan_of(dot).swapped, channels[receive["channel"]].tiles[receive["part"]]
        view, summed = Arranged.of(dot.operands[side]), required_inner_axis(dot, plan_of(dot), side)
        inner, permute = arriving.layout.inner if summed is None else view.axes[summed], view.source.made_by("permute")
        if inner is None or not (permute or inner != arriving.layout.inner):
            continue
        source = replace(_separated(receive, grid, channels), destination=TRANSFORM)
        tile = replace(arriving, layout=swizzled(arriving.static_shape, inner, arriving.dtype.itemsize, {}))
        target = Channel(
            f"{source.name}.ready", (tile,), transformed_depth(source.depth, tile.nbytes), TRANSFORM, CONSUMERS
        )
        channels |= {source.name: source, target.name: target}
        receive.attributes["channel"] = target.name
        permutation = permute.attributes if permute else {}
        transforms[source.name] = Op("transform", [], {"channel": target.name, "part": 0, **permutation}, [])
        for op in grid.walk() if permute else ():
            op.operands = [receive.result if x is view.source else x for x in op.operands]
    if transforms:
        grid.attributes["channels"] = tuple(channels.values())
        _add_role(grid, _Transformer(transforms, channels))


def _separated(receive: Op, grid: Op, channels: dict[str, Channel]) -> Channel:
    """Gives this part of a channel one of its own, and renumbers the parts that stay."""
    old, part = channels[receive["channel"]], receive["part"]
    ops = [op for op in grid.walk() if op.attributes.get("channel") == old.name]
    name = f"{old.name}.{len(channels)}" if old.tiles[1:] else old.name
    for op in ops:
        moved = {"channel": name, "part": 0} if op["part"] == part else {"part": op["part"] - (op["part"] > part)}
        op.attributes.update(moved)
    peers = {x: max(op.attributes.get("peers", 1) for op in ops if op["channel"] == x) for x in (old.name, name)}
    channels[old.name] = replace(old, tiles=old.tiles[:part] + old.tiles[part + 1 :], peers=peers[old.name])
    return replace(old, name=name, tiles=(old.tiles[part],), peers=peers[name])


def _add_role(grid: Op, transformer: _Transformer) -> None:
    (roles,), ((producer, sending), (consumers, computing)) = grid.body.ops, programs_of(grid)
    transforming = Block(ops=sending.ops)
    rewrite_in_place(transforming, transformer)
    rewrite_in_place(computing, Rewriter())  # This drops the permutations that have moved.
    groups, threads = consumers.threads // WARPGROUP, TRANSFORM_WARPS * WARP
    each = min(consumers.registers, consumer_registers(groups, ROOMY_PRODUCER))
    left = producer_registers(groups, each)
    roles.regions = [sending, transforming, computing]
    roles.attributes["roles"] = (
        replace(producer, threads=WARP, active=min(producer.active, WARP), registers=left),
        Role(TRANSFORM, producer.first_thread + WARP, threads, threads, left, computes=False),
        replace(consumers, registers=each),
    )


class _Transformer(Rewriter):
    """Follows the producer's control flow."""

    def __init__(self, transforms: Mapping[str, Op], channels: Mapping[str, Channel]) -> None:
        super().__init__()
        self.transforms, self.channels = transforms, channels

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name not in ("send", "expect"):
            return self.copy(op)
        if transform := self.transforms.get(op.attributes.get("channel", "")):
            (tile,) = self.channels[op["channel"]].tiles
            arrived = self.value(
                "receive", [], Tensor(tile.dtype, tile.shape), channel=op["channel"], part=0, kept=False
            )
            self.add("transform", [arrived], **transform.attributes)
            self.add("release", channel=op["channel"], by_threads=False)  # `transform` ends with a fence.
        return []
