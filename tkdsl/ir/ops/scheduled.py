"""The ops of the scheduled stage, where a GPU block's threads, shared memory and waits are explicit.

A scheduled `grid` also has the attributes `threads`, `shared_bytes`, `channels` and `rasterization`. One that uses
tensor memory has the `tensor_columns` that it allocates, and `pairs` if two blocks share each MMA.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tkdsl.ir.core import Block, Memory, Op, Shared, Stage, Tensor, TensorMemory, Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.layouts import Digit, Layout, places
from tkdsl.ir.ops import OPS, Effect, Measure, OpDef, axis_map, dot, dot_fits, meaning_of, reduce_in_numpy, replaced
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.gather_scatter import picked
from tkdsl.ir.ops.scans import in_numpy
from tkdsl.ir.records import record
from tkdsl.ir.sizes import round_up

PRODUCER, TRANSFORM, CONSUMERS = "producer", "transform", "consumers"  # the usual roles' names
ISSUER, RESCALERS = "issuer", "rescalers"  # with tensor memory
REGISTERS, SHARED_MEMORY, TENSOR_MEMORY = "registers", "shared", "tensor"  # memory spaces
OWN_THREAD, OTHER_LANE, OTHER_WARP = range(3)  # how far a `shuffle` has to reach for an element


@record
@dataclass(frozen=True)
class Role:
    """Consecutive threads that run one program. Only the first `active` work, but all resize their registers.

    A role that only loads is a producer. One that `computes` is a consumer, and claims what the producers give up.
    """

    name: str
    first_thread: int
    threads: int
    active: int
    registers: int
    computes: bool = True


def programs_of(grid: Op) -> list[tuple[Role, Block]]:
    """Each role with its program. Without warp specialisation, all the block's threads are one role."""
    if roles := next((op for op in grid.body.ops if op.name == "roles"), None):
        return list(zip(roles["roles"], roles.regions))
    return [(Role(CONSUMERS, 0, grid["threads"], grid["threads"], 0), grid.body)]


def layout_of(value: Value) -> Layout:
    """A scalar is one register that every thread holds."""
    return (value.type.layout if isinstance(value.type, Tensor) else None) or Layout((), ())


def alignment_of(tile: Shared) -> int:
    return max(8 * tile.layout.swizzle, 128)


@record
@dataclass(frozen=True)
class Channel:
    """A ring buffer that the role `source` fills and the role `destination` reads, at `offset` in the memory `space`.

    Between two roles it has "full" and "empty" mbarriers, at `barriers` in shared memory.
    Each slot holds one of each of `tiles`. That many `peers` of a cluster write to it, and so wait for it to be free.
    The `gathered` parts are copied row by row, by all the producer's threads.
    A negative part indexes `subtiles`. Nothing is sent for it, since it is some columns of another part.
    In tensor memory, a slot has one tile, and offsets and sizes count columns.
    With several `turns`, each consumer warpgroup's rows have their own mbarriers, and other roles' ops name a `turn`.
    """

    name: str
    tiles: tuple[Shared, ...]
    depth: int
    source: str
    destination: str
    space: str = SHARED_MEMORY
    offset: int = 0
    barriers: int | None = None
    peers: int = 1
    gathered: tuple[int, ...] = ()
    subtiles: tuple[tuple[int, int, int], ...] = ()  # each a part, its first column and its number of columns
    also_read_by: tuple[str, ...] = ()  # further roles that receive and release every slot
    halved: tuple[tuple[int, int], ...] = ()  # each a part, and the axis along which a pair's blocks share it out
    turns: int = 1
    shares_slot: bool = False  # whether those warpgroups' rows take the same columns, one after another
    lender: str = ""  # the channel whose slot it borrows, while the issuer holds that

    @property
    def readers(self) -> tuple[str, ...]:
        return self.destination, *self.also_read_by

    def stored(self, part: int) -> Shared:
        """What one block holds of a part."""
        axis = dict(self.halved).get(part)
        return self.tiles[part] if axis is None else self.tiles[part].halved(axis)

    @property
    def alignment(self) -> int:
        return max(map(alignment_of, self.tiles))

    def tile_of(self, part: int) -> Shared:
        if part >= 0:
            return self.tiles[part]
        whole, _, columns = self.subtiles[part]
        tile = self.tiles[whole]
        return replace(tile, shape=replaced(tile.shape, tile.layout.order[-1], columns))

    def start_of(self, part: int) -> int:
        if part < 0:  # Its first column starts a panel.
            whole, first, _ = self.subtiles[part]
            tile = self.tiles[whole]
            return self.start_of(whole) + first * tile.nbytes // tile.static_shape[tile.layout.order[-1]]
        return sum(round_up(self.stored(earlier).nbytes, self.alignment) for earlier in range(part))

    @property
    def slot_size(self) -> int:
        first = self.tiles[0]
        if isinstance(first, TensorMemory):
            return first.row_words if self.shares_slot else first.columns
        return self.start_of(len(self.tiles))


def channels_of(grid: Op) -> dict[str, Channel]:
    return {channel.name: channel for channel in grid["channels"]}


def channel_name(op: Op) -> str | None:
    name: str | None = op.attributes.get("channel") or op.attributes.get("ring")
    return name


def _partial(op: Op, _: Measure, x: Any) -> Any:
    digits: tuple[Digit, ...] = op["kept"]
    position = np.arange(x.shape[op["axis"]])
    part = sum(position // digit.stride % digit.size * place for digit, place in places(digits))
    groups = (np.compress(part == i, x, op["axis"]) for i in range(math.prod(digit.size for digit in digits)))
    return np.stack([reduce_in_numpy(op["kind"], group, (op["axis"],), op.result) for group in groups], op["axis"])


def _per_thread(op: Op, _: Measure, x: Any) -> Any:
    parts = np.full(op.result.type.static_shape, REDUCTIONS[op["kind"]].identity(op.result.dtype), op.result.dtype)
    parts[..., 0] = x
    return parts


def _scan_chunks(op: Op, measure: Measure, *arrays: Any) -> list[Any]:
    axis, scan = op["axis"], meaning_of("scan")
    chunks = zip(*(np.split(x, x.shape[axis] // op["span"], axis) for x in arrays))
    scanned = [np.concatenate(parts, axis) for parts in zip(*(scan(op, measure, *parts) for parts in chunks))]
    ends = range(op["span"] - 1, arrays[0].shape[axis], op["span"])
    return [*scanned, *(np.take(x, ends, axis) for x in scanned)][: len(op.results)]


def _join_chunks(op: Op, _: Measure, *arrays: Any) -> list[Any]:
    own, totals = arrays[: len(op.results)], arrays[len(op.results) :]
    chunk = np.indices(own[0].shape)[op["axis"]] // op["span"]
    earlier = [np.take_along_axis(total, chunk - 1, op["axis"]) for total in totals]
    return [np.where(chunk > 0, new, old) for new, old in zip(op["combine"].apply(earlier, own, in_numpy), own)]


def _shuffle(op: Op, measure: Measure, source: Any, *others: Any) -> Any:
    axes = enumerate(zip(op["limits"], source.shape), -source.ndim)
    limits = [size if axis in op["kept"] else measure(limit) for axis, (limit, size) in axes]
    return picked(source, others[: source.ndim], limits, op.result.type.static_shape)


def _exponent(op: Op, _: Measure, x: Any, anchor: Any, factor: Any, slope: Any) -> Any:
    return (x * factor - anchor) * slope


def permuted(op: Op, x: Any) -> Any:
    """`x` with the permutation that the attributes of `op` give, if they give one."""
    if not (strides := op.attributes.get("strides")):
        return x
    after = np.arange(x.shape[op["axis"]])
    within = sum((after >> bit & 1) * stride for bit, stride in enumerate(strides))
    return np.take(x, (after >> len(strides) << len(strides)) + within, op["axis"])


def _scaled_add(op: Op, _: Measure, x: Any, s: Any, t: Any, total: Any) -> Any:
    return x * s * t + total


def _moves(op: Op, source: type, target: type) -> bool:
    before, after = op.operands[0].type, op.result.type
    return (type(before), type(after), before.dtype, before.shape) == (source, target, after.dtype, after.shape)


def _mma_fits(op: Op) -> bool:
    swizzled = all(x.type.layout.swizzle for x in op.multiplicands if isinstance(x.type, Shared))
    return dot_fits(op) and swizzled and isinstance(op.operands[0 if op["swapped"] else 1].type, Shared)


def _tensor_mma_fits(op: Op) -> bool:
    (a, b), keeps = op.multiplicands, op.operands[2]
    agree = len(op.operands) == 4 if "encodings" in op.attributes else a.shape[1] == b.shape[0]
    return a.rank == b.rank == 2 and agree and keeps.type == Tensor(bool_) and not op.results


_OPS = {
    # {roles}: one region for each, all running at once
    "roles": OpDef(lambda op: len(op.regions) == len(op["roles"]), Effect.ORDERED),
    # {channel, part, origin, extent, zeroed, tma, overhang, peers}: copy a window into a slot. Part 0 waits for a
    # free one, and the last part publishes it. The producer's threads do the copy themselves if `tma` is false, or if
    # any size in `overhang` is positive. Each of several `peers` copies some rows for all.
    # With a gather's indices, it has {lengths} in place of a window, and reads zeros past them. So may `copy`.
    # Any {shifts} of a `send` are added to those indices.
    "send": OpDef(lambda op: isinstance(op.operands[0].type, Memory), Effect.ORDERED),
    # {channel, part, origin, extent, zeroed}: with no producer, start copying this thread's share into the next slot
    "copy": OpDef(lambda op: isinstance(op.operands[0].type, Memory), Effect.ORDERED),
    # close a group of copies
    "copy_commit": OpDef(lambda op: not op.operands, Effect.ORDERED),
    # {pending}: wait until at most that many of this thread's groups are in flight
    "copy_wait": OpDef(lambda op: op["pending"] >= 0, Effect.ORDERED),
    # {channel, part, kept}: a tile of the next full slot, which part 0 waits for. A `kept` one is recalled later.
    "receive": OpDef(lambda op: op.result.rank > 0, Effect.ORDERED),
    # {channel, part}: a tile of the oldest slot that is held. That is the last one received, unless it is {previous}.
    "recall": OpDef(lambda op: op.result.rank > 0, Effect.ORDERED),
    # {channel, by_threads}: hand back that slot, which threads may have read for themselves
    "release": OpDef(lambda op: not op.operands, Effect.ORDERED),
    # {ring}: write a tile to the next free slot of that channel, and publish it. Tensor memory needs it in a {layout}.
    "stage": OpDef(lambda op: op.operands[0].rank > 0, Effect.ORDERED),
    # {ring, encodings, windows, depth}: the same, for the extras of a `tensor_mma` that sums `depth` elements
    "stage_extras": OpDef(lambda op: op.operands == op.extras, Effect.ORDERED),
    # {ring, axis}: the same, for the fp4 values that are packed along `axis`, which become fp8
    "stage_widened": OpDef(lambda op: op.operands[0].rank == 2, Effect.ORDERED),
    # {encodings, windows}: negate the fp4 values whose scales are negative, in place. `stage_extras` drops the signs.
    "take_signs": OpDef(lambda op: op.operands[1:] == op.extras, Effect.ORDERED),
    # {ring, origin, extent, peers}: add the next full slot to a window by TMA, release it, and wait for the adds
    "tma_add": OpDef(lambda op: isinstance(op.operands[0].type, Memory), Effect.ORDERED),
    # {channel, part}: copy a received tile into the next slot, in that slot's layout. It may `permute` on the way.
    "transform": OpDef(lambda op: len(op.operands) == 1, Effect.ORDERED),
    # {offset}: registers to shared memory. A tile that is there already is transposed, and it may `permute` too.
    "store_shared": OpDef(lambda op: _moves(op, Tensor, Shared) or _moves(op, Shared, Shared), Effect.ORDERED),
    # shared memory to registers
    "load_shared": OpDef(lambda op: _moves(op, Shared, Tensor), Effect.ORDERED),
    # {origin, extent, panel, buffers, offset}: a `store` that each warp hands to TMA, `panel` bytes of its rows at once
    "tma_store": OPS["store"],
    # {kind, lanes}: finish a `reduce` or `partial`, of which each lane holds only its own part until then. `lanes` are
    # the bits that tell those lanes apart.
    "across_lanes": OpDef(lambda op: op.operands[0].type == op.result.type, meaning=lambda op, _, x: x),
    # {limits, kept, distances, registers}: a `take` from registers. Register i of the result comes from the source's
    # register `registers[i]`, at `distances[i]`. Those from other warps are in a last operand, which has been taken.
    "shuffle": OpDef(lambda op: len(op["registers"]) == layout_of(op.result).register_count, meaning=_shuffle),
    # {kind, axis, kept}: reduce within each warp; the axis shrinks to the digits that tell the warps apart
    "partial": OpDef(lambda op: op.result.rank == op.operands[0].rank, meaning=_partial),
    # {kind}: the values that threads hold of a privatized reduction, along a new last axis. No data moves.
    "per_thread": OpDef(lambda op: op.result.shape[:-1] == op.operands[0].shape, meaning=_per_thread),
    # {axis, combine, span}: scan each chunk of `span`, which one warp holds. If several, their totals follow.
    "scan_chunks": OpDef(lambda op: len(op.results) >= len(op.operands), meaning=_scan_chunks),
    # {axis, combine, span}: finish that scan, given the scan of the totals in shared memory
    "join_chunks": OpDef(lambda op: 2 * len(op.results) == len(op.operands), meaning=_join_chunks),
    # {axis, strides}: each element comes from the position in which the low bits of its own have these strides
    "permute": OpDef(lambda op: op.operands[0].shape == op.result.shape, meaning=lambda op, _, x: permuted(op, x)),
    # {mma, swapped, split}: start a `dot` by the instruction `mma`. If `swapped`, that computes its transpose.
    "mma": OpDef(_mma_fits, Effect.ORDERED),
    # {mma, swapped, split}: the same, by an instruction that finishes before the next op
    "warp_mma": OpDef(_mma_fits, meaning=dot),
    # {pending}: wait until at most that many are in flight. The operands are what the finished ones wrote and read.
    "mma_wait": OpDef(lambda op: op["pending"] >= 0, Effect.ORDERED),
    # {channel}: wait for the next slot to be free. If it is the channel's only one, it keeps its contents.
    "acquire": OpDef(lambda op: not op.operands, Effect.ORDERED),
    # {channel}: start multiplying the first two operands into that slot, adding to it if the third is true.
    # With {encodings}, the fourth holds their extras.
    # A `release` of an operand takes effect when the MMAs before it have finished.
    "tensor_mma": OpDef(_tensor_mma_fits, Effect.ORDERED),
    # {channel}: hand on that slot, when the MMAs before this have finished
    "publish": OpDef(lambda op: not op.operands, Effect.ORDERED),
    # {channel, start, layout}: some columns of the received slot of tensor memory, or zeros if the operand is false
    "read_slot": OpDef(lambda op: op.operands[0].dtype is bool_ and op.result.rank == 2, Effect.ORDERED),
    # {channel, start, layout}: overwrite some columns of that slot
    "write_slot": OpDef(lambda op: op.operands[0].rank == 2, Effect.ORDERED),
    # {channel, start, layout}: read all of it likewise, multiply, and write back. A warp skips factors that are all 1.
    "rescale_slot": OpDef(lambda op: op.operands[0].rank == 2 and op.operands[1].dtype is bool_, Effect.ORDERED),
    # {channel}: the same, by a received vector with a factor for each row
    "rescale_rows": OpDef(lambda op: op.operands[0].rank == 1 and op.operands[1].dtype is bool_, Effect.ORDERED),
    # wait for the warpgroup before this one to pass the turn, and pass it to the next
    "pingpong_wait": OpDef(lambda op: not op.operands, Effect.ORDERED),
    "pingpong_arrive": OpDef(lambda op: not op.operands, Effect.ORDERED),
    # (x * factor - anchor) * slope, for a positive scalar factor and a constant slope. It is one `fma` near 0.
    "exponent": replace(OPS["where"], well_typed=lambda op: len(op.operands) == 4, meaning=_exponent),
    # {repeats}: x * s * t + total, which may multiply s by t first. Both repeat that often along each axis (0: always).
    "scaled_add": replace(OPS["where"], well_typed=lambda op: len(op.operands) == 4, meaning=_scaled_add),
    # to within a unit in the last place, and flushing subnormals
    "reciprocal": replace(OPS["neg"], meaning=lambda op, _, x: 1 / x),
    # a `div` by a broadcast, with one true division for each divisor that a thread holds
    "quotient": OPS["div"],
    # a `mul` that a warp skips when all its factors are 1
    "rescale": OPS["mul"],
    # all threads of the role meet
    "barrier": OpDef(lambda op: not op.operands, Effect.ORDERED),
    # let the call's next launch start, once every block of this one has got here
    "launch_dependents": OpDef(lambda op: not op.operands, Effect.ORDERED),
    # run the region, then wait for the call's earlier launches, which may change the operands until then
    "grid_wait": OpDef(lambda op: all(isinstance(x.type, Memory) for x in op.operands), Effect.ORDERED),
    # {ring, part, origin, extent, peers}: bring into L2 the window that a `send` to that channel will copy by TMA
    "prefetch": OpDef(lambda op: isinstance(op.operands[0].type, Memory), Effect.ORDERED),
    # make this thread's writes to shared memory visible to the tensor cores
    "fence": OpDef(lambda op: not op.operands, Effect.ORDERED),
}
# These appear while the tiles still lack layouts, as may any elementwise op.
_EARLY = {"roles", "send", "copy", "copy_commit", "copy_wait", "receive", "recall", "barrier", "permute"}
_EARLY |= {"stage", "tma_add", "transform", "release", "stage_extras", "stage_widened", "take_signs"}
_EARLY |= {"acquire", "tensor_mma", "publish", "read_slot", "write_slot", "rescale_slot", "rescale_rows"}
_FILLING = ("send", "copy", "transform", "acquire", "tensor_mma", "publish")
for _name, _definition in _OPS.items():
    _stages = {Stage.TILE, Stage.SCHEDULED} if _name in _EARLY or _definition.elementwise else {Stage.SCHEDULED}
    OPS[_name] = replace(_definition, stages=frozenset(_stages))


def _role_fault(grid: Op) -> str | None:
    channels, programs = channels_of(grid), programs_of(grid)
    threads = [thread for role, _ in programs for thread in range(role.first_thread, role.first_thread + role.threads)]
    if sorted(threads) != list(range(grid["threads"])):
        return "has roles that do not share out its threads"
    for role, program in programs:
        for op in (op for op in program.walk() if "channel" in op.attributes):
            channel = channels[op["channel"]]
            if role.name not in ((channel.source,) if op.name in _FILLING else channel.readers):
                return f"has a `{op.name}` in the role {role.name}, which is not at that end of {channel.name}"
    return None


def fault(op: Op) -> str | None:
    """What is wrong with a grid's roles, or with the layouts round any other op, if anything."""
    if op.name == "grid":
        return _role_fault(op)
    if op.name in ("receive", "recall") and not isinstance(op.result.type, Shared):
        return "has a result that is not in shared memory"
    for value in op.results:
        if isinstance(value.type, Tensor) and value.rank:
            layout = value.type.layout
            if layout is None or tuple(map(layout.extent, range(value.rank))) != value.shape:
                return "has a result whose layout does not cover it"
    if "layout" in op.attributes and layout_of((op.results or op.operands)[0]) != op["layout"]:
        return "moves a tile in another layout than tensor memory needs"
    if not (OPS[op.name].elementwise or op.name in ("arrange", "reduce")):
        return None
    result = op.result.type
    for operand, axes in zip(op.operands, axis_map(op)):
        source = operand.type
        if not (isinstance(source, Tensor) and source.layout and isinstance(result, Tensor) and result.layout):
            continue
        if op.name == "reduce":
            if source.layout.mapped(axes.__getitem__) != result.layout:
                return "has a result that is not a slice of its operand's layout"
        elif result.layout.mapped({new: old for old, new in enumerate(axes)}.get) != source.layout:
            return "has an operand in the wrong layout"
    return None
