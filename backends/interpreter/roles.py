"""Runs the scheduled stage: each warp role is a coroutine, and roles synchronize only through their channels.

It checks the protocol that the passes set up: no tile is read after its release or after another has taken its place in
shared memory, no MMA's result is read before its wait, and no role waits forever.
"""

from __future__ import annotations

import copy
import itertools
from collections import ChainMap, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tkdsl.backends.interface import Call, Executable, View
from tkdsl.backends.interpreter.arrays import ArrayInterpreter, poison
from tkdsl.backends.interpreter.bounds import describe_iteration
from tkdsl.backends.interpreter.evaluator import Steps
from tkdsl.backends.interpreter.memory import GridRun, TrackedMemory
from tkdsl.backends.interpreter.tile_scheduler import check_tile_scheduler
from tkdsl.errors import DeadlockError, RaceError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Op, Shared, Value
from tkdsl.ir.encodings import decoded, widened_codes
from tkdsl.ir.ops import dot, meaning_of
from tkdsl.ir.ops.counters import is_flagged
from tkdsl.ir.ops.gather_scatter import inside, picked
from tkdsl.ir.ops.scheduled import CONSUMERS, Channel, permuted
from tkdsl.lowering.gpu.scheduler.fallback import Lowering
from tkdsl.lowering.gpu.targets import find_machine
from tkdsl.lowering.schedule import Pins

_COPYING = "a tile before its copy has landed"
_OUR_FAULT = "this is a fault in tkdsl; please report it"


@dataclass(eq=False)
class _Guarded:
    """Data that may be read only while `fault` is None. A view of it shares its `owner`'s state."""

    data: Any
    fault: str | None = None
    owner: _Guarded | None = None


@dataclass
class _RingBuffer:
    """A channel as one of its readers sees it."""

    channel: Channel
    full: deque[list[_Guarded]] = field(default_factory=deque)
    held: deque[list[_Guarded]] = field(default_factory=deque)


class ScheduledInterpreter(ArrayInterpreter):
    def __init__(self, function: Function, call: Call) -> None:
        super().__init__(function, call)
        self.role = CONSUMERS
        self.rings: dict[str, dict[str, _RingBuffer]] = {}  # by channel and reader
        self.acquired: dict[str, Any] = {}  # the contents of the slot of tensor memory that the issuer last took
        self.shared_tiles: list[tuple[range, _Guarded]] = []
        self.in_flight: deque[tuple[_Guarded, list[Any], Op]] = deque()
        self.copies: deque[list[_Guarded]] = deque([[]])  # in groups, of which the last is still open
        self.moves = 0
        self.dealt: list[tuple[int, ...]] = []  # by this grid's tile scheduler

    def read(self, value: Value, reader: Op) -> Any:
        return _checked_read(self.values[value], reader)

    def steps(self, block: Block) -> Steps:
        """The consumers are one coroutine, so the first warpgroup's turn stands for all of them."""
        return super().steps(Block(ops=[op for op in block.ops if not op.attributes.get("turn")]))

    def do_grid(self, op: Op) -> Steps:
        self.dealt = check_tile_scheduler(op, self.values)
        self.rings = {c.name: {role: _RingBuffer(c) for role in c.readers} for c in op["channels"]}
        self.acquired = {}
        return self._in_clusters(op) if any(x.name == "all_gather" for x in op.walk()) else super().do_grid(op)

    def grid_iterations(self, grid: Op) -> Iterable[Sequence[dict[Value, Any]]]:
        if not grid["rasterization"].streamed:
            return super().grid_iterations(grid)
        along = [list(self.iterations(axis)) for axis in grid.axes]
        return ([iterations[i] for iterations, i in zip(along, indices)] for indices in self.dealt)

    def _in_clusters(self, grid: Op) -> Steps:
        """Runs the blocks of each cluster as coroutines, which meet at every `all_gather`."""
        *outer, last = grid.axes
        self.grids.append(run := GridRun())
        for tile in itertools.product(*map(self.iterations, outer)):
            blocks = [copy.copy(self) for _ in self.iterations(last)]
            for block, part in zip(blocks, self.iterations(last)):
                block.values, block.axes, block.shared_tiles = dict(ChainMap(part, *tile, self.values)), grid.axes, []
            running = [block.steps(grid.body) for block in blocks]
            while True:
                met = set()
                for block, steps in zip(blocks, running):
                    run.begin(describe_iteration(grid.axes, block.values))
                    met.add(next(steps, None))
                if len(met) > 1:
                    raise DeadlockError("the blocks of a cluster do not meet at the same place", grid.location)
                if (gather := met.pop()) is None:
                    break
                for own, result in zip(gather.operands, gather.results):
                    joined = np.concatenate([block.read(own, gather) for block in blocks])
                    for block in blocks:
                        block.values[result] = joined
        self.grids.pop()
        yield from ()

    def do_alloc_shared(self, op: Op) -> None:
        shape = op.result.type.static_shape
        self.values[op.result] = TrackedMemory(op.result.name, poison(shape, op.result.dtype), np.zeros(shape, bool))
        self.written.discard(op.result)  # No other block can race for it.

    def do_all_gather(self, op: Op) -> Steps:
        yield op

    def do_roles(self, op: Op) -> None:
        running = {role.name: self.steps(region) for role, region in zip(op["roles"], op.regions)}
        in_flight = {name: deque(self.in_flight) for name in running}  # A role waits only for its own MMAs.
        while running:
            before, waiting = self.moves, {}
            for name, steps in running.items():
                self.role, self.in_flight = name, in_flight[name]
                if at := next(steps, None):
                    waiting[name] = at
            if len(waiting) == len(running) and self.moves == before:
                rings = {name: at.attributes.get("channel") or at["ring"] for name, at in waiting.items()}
                stuck = "; ".join(f"{name} at `{at.name}` on {rings[name]}" for name, at in waiting.items())
                raise DeadlockError(f"no role can advance: {stuck}", next(iter(waiting.values())).location)
            running = {name: running[name] for name in waiting}
        self.role = CONSUMERS

    def _ring(self, op: Op) -> _RingBuffer:
        return self.rings[op.attributes.get("channel") or op["ring"]][self.role]

    def _wait_for_room(self, op: Op) -> Generator[Op, None, list[_RingBuffer]]:
        rings = list(self.rings[op.attributes.get("channel") or op["ring"]].values())
        while any(len(ring.full) + len(ring.held) == ring.channel.depth for ring in rings):
            yield op
        return rings

    def _fetched(self, op: Op, tile: Shared) -> Any:
        if not op.operands[1:]:
            return self.read_window(op, tile)
        array, shape = self.values[op.operands[0]].array, tile.static_shape
        shifts = op.attributes.get("shifts", [0] * array.ndim)
        indices = [self.values[index] + np.int64(self.measure(shift)) for index, shift in zip(op.operands[1:], shifts)]
        rows = picked(array, indices, array.shape, shape)
        rows[~inside(list(np.indices(shape)), list(map(self.measure, op["lengths"])), shape)] = 0
        return rows

    def do_send(self, op: Op) -> Steps:
        return self._fill(op, lambda tile: self._fetched(op, tile))

    def do_transform(self, op: Op) -> Steps:
        return self._fill(op, lambda _: permuted(op, self.read(op.operands[0], op)))

    def _fill(self, op: Op, data: Callable[[Shared], Any]) -> Steps:
        if (part := op.attributes.get("part", 0)) == 0:
            for ring in (yield from self._wait_for_room(op)):
                ring.full.append([])
        for ring in self.rings[op.attributes.get("channel") or op["ring"]].values():
            ring.full[-1].append(_Guarded(data(ring.channel.tiles[part])))
        self.moves += 1

    def do_receive(self, op: Op) -> Steps:
        ring = self._ring(op)
        if op["part"] == 0:
            while not ring.full or len(ring.full[0]) < len(ring.channel.tiles):
                yield op
            ring.held.append(ring.full.popleft())
        self.values[op.result] = self._part_of(ring.held[-1], op)
        self.moves += 1

    def do_stage(self, op: Op) -> Steps:
        return self._fill(op, lambda _: self.read(op.operands[0], op))

    def do_stage_extras(self, op: Op) -> Steps:
        """The slot holds them as they are, and not in the hardware's order."""
        windows = [window.measured(self.measure) for window in op["windows"]]
        return self._fill(op, lambda _: ([np.array(self.read(x, op)) for x in op.extras], windows))

    def do_stage_widened(self, op: Op) -> Steps:
        return self._fill(op, lambda _: widened_codes(self.read(op.operands[0], op), op["axis"]))

    def do_take_signs(self, op: Op) -> None:
        """The signs may as well stay with the scales."""
        for value in op.operands:
            self.read(value, op)

    def do_acquire(self, op: Op) -> Steps:
        (ring,) = yield from self._wait_for_room(op)
        if ring.channel.lender:
            self.acquired[op["channel"]] = self.acquired[ring.channel.lender]
        elif ring.channel.depth > 1 or op["channel"] not in self.acquired:
            (tile,) = ring.channel.tiles
            self.acquired[op["channel"]] = poison(tile.static_shape, tile.dtype)
        self.moves += 1

    def do_tensor_mma(self, op: Op) -> None:
        """Its operands' releases wait for it, so it may as well finish at once."""
        a, b, keeps, *extras = (self.read(value, op) for value in op.operands)
        if extras:
            a, b = decoded(op["encodings"], *extras[0], a, b)
        slot, (ring,) = self.acquired[op["channel"]], self.rings[op["channel"]].values()
        if any(held.data is slot for (held,) in (*ring.full, *ring.held)):
            raise RaceError("`tensor_mma` writes a slot that the consumers may be reading", op.location, _OUR_FAULT)
        precision = {"precision": "tf32"} if a.dtype == np.float32 and not extras else {}
        matmul = Op("dot", [], precision, [Value(ring.channel.tiles[0])])
        slot[...] = dot(matmul, self.measure, a, b) + (slot if keeps else 0)

    def do_publish(self, op: Op) -> None:
        for ring in self.rings[op["channel"]].values():
            ring.full.append([_Guarded(self.acquired[op["channel"]])])
        self.moves += 1

    def _columns(self, op: Op, like: Value) -> Any:
        """The part of the received slot of tensor memory that `op` reads or writes."""
        ring = self._ring(op)
        if not ring.held:
            raise RaceError(f"`{op.name}` uses a slot that the issuer may be writing", op.location, _OUR_FAULT)
        axis, start = ring.channel.tiles[0].layout.order[1], self.measure(op["start"])
        return ring.held[-1][0].data[(slice(None),) * axis + (slice(start, start + like.type.static_shape[axis]),)]

    def do_read_slot(self, op: Op) -> None:
        columns = self._columns(op, op.result)
        self.values[op.result] = columns.copy() if self.values[op.operands[0]] else np.zeros_like(columns)

    def do_write_slot(self, op: Op) -> None:
        self._columns(op, op.operands[0])[...] = self.read(op.operands[0], op)

    def do_rescale_slot(self, op: Op) -> None:
        columns, (factor, is_filled) = self._columns(op, op.operands[0]), (self.read(x, op) for x in op.operands)
        columns[...] = (columns if is_filled else 0) * factor

    def do_rescale_rows(self, op: Op) -> None:
        ring, (factors, is_filled) = self._ring(op), (self.read(x, op) for x in op.operands)
        slot = _checked_read(ring.held[-1][0], op)
        slot[...] = (slot if is_filled else 0) * np.expand_dims(factors, ring.channel.tiles[0].layout.order[1])

    def do_tma_add(self, op: Op) -> Steps:
        """TMA moves the whole tile, as far as it lies within the array."""
        ring = self._ring(op)
        while not ring.full:
            yield op
        tile = Value(ring.channel.tiles[0])
        self.values[tile], lengths = ring.full.popleft()[0], iter(tile.shape)
        window = {"origin": op["origin"], "extent": tuple(n if n is None else next(lengths) for n in op["extent"])}
        self.do_store(Op("store", [op.operands[0], tile], {**window, "combine": "add"}, [], location=op.location))
        self.moves += 1

    def do_recall(self, op: Op) -> None:
        self.values[op.result] = self._part_of(self._held_slot(op), op)

    def _part_of(self, slot: list[_Guarded], op: Op) -> _Guarded:
        part: int = op["part"]
        if part >= 0:
            return slot[part]
        channel = self._ring(op).channel
        part, first, columns = channel.subtiles[part]
        data = np.take(slot[part].data, range(first, first + columns), channel.tiles[part].layout.order[-1])
        return _Guarded(data, owner=slot[part])

    def _held_slot(self, op: Op) -> list[_Guarded]:
        held = self._ring(op).held
        return held[-2 if op.attributes.get("previous") else -1]

    def do_copy(self, op: Op) -> None:
        ring = self._ring(op)
        if len(ring.full) + len(ring.held) == ring.channel.depth:
            (ring.held or ring.full).popleft()[0].fault = "a tile that has been overwritten"
        ring.full.append([_Guarded(self._fetched(op, ring.channel.tiles[0]), _COPYING)])
        self.copies[-1] += ring.full[-1]

    def do_copy_commit(self, op: Op) -> None:
        self.copies.append([])

    def do_copy_wait(self, op: Op) -> None:
        while len(self.copies) - 1 > op["pending"]:
            for tile in self.copies.popleft():
                tile.fault = None if tile.fault == _COPYING else tile.fault

    def do_release(self, op: Op) -> None:
        slot = self._held_slot(op)
        if slot is not self._ring(op).held.popleft():
            raise RaceError("`release` frees a slot before an older one", op.location, _OUR_FAULT)
        for tile in slot:
            tile.fault = "a tile after its release"
        self.moves += 1

    def do_store_shared(self, op: Op) -> None:
        span = range(op["offset"], op["offset"] + op.result.type.nbytes)
        for other, tile in self.shared_tiles:
            if other.start < span.stop and span.start < other.stop:
                tile.fault = "a tile that has been overwritten"
        self.values[op.result] = stored = _Guarded(permuted(op, self.read(op.operands[0], op)))
        self.shared_tiles = [(span, stored), *(entry for entry in self.shared_tiles if not entry[1].fault)]

    def do_gather(self, op: Op) -> None:
        super().do_gather(op)
        if is_flagged(op):  # Iterations run one at a time, so the blocks that are sure to have started have finished.
            places, words = self.values[op.operands[1]], self.values[op.operands[0]].array
            if not words[places[places >= 0] + 1].all():
                raise DeadlockError("a block waits for a word that no earlier block publishes", op.location)

    def do_scatter(self, op: Op) -> None:
        super().do_scatter(op)
        if is_flagged(op):
            self.values[op.operands[0]].array[self.values[op.operands[2]] + 1] = 1

    def do_tma_store(self, op: Op) -> None:
        self.do_store(op)

    def do_load_shared(self, op: Op) -> None:
        self.values[op.result] = self.read(op.operands[0], op)

    def do_arrange(self, op: Op) -> None:
        source, meaning = self.values[op.operands[0]], meaning_of("arrange")
        guarded = isinstance(source, _Guarded)
        moved = meaning(op, self.measure, source.data if guarded else source)
        self.values[op.result] = _Guarded(moved, owner=source.owner or source) if guarded else moved

    def do_mma(self, op: Op) -> None:
        a, b, *addend = (self.values[value] for value in op.operands if value not in op.extras)
        chained = [x.data if isinstance(x, _Guarded) else x for x in addend]
        extras = (self.read(value, op) for value in op.extras)
        data = dot(op, self.measure, _checked_read(a, op), _checked_read(b, op), *chained, *extras)
        self.values[op.result] = result = _Guarded(data, "an MMA's result before its wait")
        self.in_flight.append((result, [x for x, v in zip((a, b), op.operands) if isinstance(v.type, Shared)], op))

    def do_mma_wait(self, op: Op) -> None:
        while len(self.in_flight) > op["pending"]:
            result, operands, mma = self.in_flight.popleft()
            for operand in operands:  # the tensor cores may have read it as late as now
                _checked_read(operand, mma)
            result.fault = None


def _checked_read(item: Any, reader: Op) -> Any:
    if not isinstance(item, _Guarded):
        return item
    if fault := (item.owner or item).fault:
        raise RaceError(f"`{reader.name}` reads {fault}", reader.location, _OUR_FAULT)
    return item.data


@dataclass(frozen=True)
class ScheduledInterpreterBackend:
    arch: str
    pins: Pins = ()
    on_device = False

    @property
    def target(self) -> str:
        return self.arch

    def layout_facts(self, view: View) -> tuple[int | None, bool]:
        return view.contiguous_axis(), view.is_aligned()

    def build(self, function: Function, assumptions: Assumptions) -> Executable:
        scheduled = Lowering(function, assumptions, find_machine(self.arch), self.pins).run()
        return lambda call: ScheduledInterpreter(scheduled, call).results()
