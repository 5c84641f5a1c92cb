"""Moves accumulators into tensor memory, and spells out where their slots change hands.

Each accumulator is a channel from the issuer to the consumers, whose slot goes round a cycle: the issuer acquires it,
runs MMAs into it and publishes it, and the consumers receive it, read it and release it. If the channel has only one
slot, its contents survive that cycle. So the consumers can also look at a running sum, rescale it or set its first
value, and the issuer then carries on. A sum that starts from zero has a flag, which is false until an MMA has run.

The result is one sequential program in which no wait would block. Any split of it into roles is free of deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tkdsl.ir.builder import constant_of, loop_body, new_axis
from tkdsl.ir.core import Block, Op, Range, Tensor, TensorMemory, Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.layouts import TENSOR_COLUMNS, WARPGROUP, Layout, SharedLayout
from tkdsl.ir.ops import is_guarded, replaced
from tkdsl.ir.ops.scheduled import CONSUMERS, ISSUER, TENSOR_MEMORY, Channel, Role, channels_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.memory.accesses import long_axes
from tkdsl.lowering.gpu.memory.shared_allocation import DoesNotFit
from tkdsl.lowering.gpu.mma.instructions import TCGEN05
from tkdsl.lowering.gpu.mma.partition import plan_of, tensor_core_dots
from tkdsl.lowering.gpu.peepholes.lazy_rescaling import rescalings
from tkdsl.lowering.gpu.scheduler.mma_orientation import Orientations
from tkdsl.lowering.gpu.tensor_memory.access_layouts import access_layout
from tkdsl.lowering.gpu.tensor_memory.accumulators import Accumulator, Use, squeezed
from tkdsl.lowering.gpu.tensor_memory.encoded_operands import EncodedOperands
from tkdsl.lowering.gpu.tensor_memory.operand_channels import axes_in, new_name, open_operand_channels
from tkdsl.lowering.gpu.tensor_memory.placement import Placement
from tkdsl.lowering.gpu.tensor_memory.slices import Sliced, Slicer, slice_width
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.schedule import Schedule

FREE, ACQUIRED, PUBLISHED, RECEIVED = range(4)  # the cycle of a slot


def use_tensor_memory(consumer: Block, role: Role, grid: Op, schedule: Schedule) -> None:
    dots = tensor_core_dots(consumer)
    if not (plans := {dot: plan for dot in dots if (plan := plan_of(dot)).in_tensor_memory}):
        return
    placement = Placement(consumer, plans, Orientations(grid, dots), bool(schedule.pingpong))
    channels, lazy = channels_of(grid), rescalings(consumer) if schedule.lazy_rescale else []
    builder = _Handovers(consumer, placement, role.threads // WARPGROUP, channels, lazy)
    builder.visit_all(consumer.ops)
    builder.free(builder.slots)
    remove_dead_code(builder.block)
    consumer.ops = builder.block.ops
    may_double = [name for name in builder.slots if name not in builder.revisited]
    if builder.turns > 1:
        shared, may_double = {builder.names[accumulator] for accumulator in placement.transient}, []
        for name in [name for name, channel in channels.items() if channel.space == TENSOR_MEMORY]:
            channels[name] = replace(channels[name], depth=1, turns=builder.turns, shares_slot=name in shared)
    _allocate_columns(grid, channels, may_double)


def _allocate_columns(grid: Op, channels: dict[str, Channel], may_double: Iterable[str]) -> None:
    """Accumulators are double-buffered as far as there is room, so that one is read while the next is summed."""
    own = [name for name, channel in channels.items() if channel.space == TENSOR_MEMORY]
    needed = sum(channels[name].depth * channels[name].slot_size for name in own)
    if (over := needed - TENSOR_COLUMNS) > 0:
        message = f"this grid needs {needed:,} columns of tensor memory, {over:,} more than there are"
        raise DoesNotFit(message, grid.location, "use smaller tiles, or plan some matmuls without `tcgen05`")
    for name in may_double:
        if needed + channels[name].slot_size <= TENSOR_COLUMNS:
            channels[name] = replace(channels[name], depth=2)
            needed += channels[name].slot_size
    end = 0
    for name in own:
        channels[name] = replace(channels[name], offset=end)
        end += channels[name].depth * channels[name].slot_size
    grid.attributes.update(channels=tuple(channels.values()), tensor_columns=max(1 << (end - 1).bit_length(), 32))


@dataclass(frozen=True)
class _Slot:
    state: int = FREE
    value: Value | None = None  # what it holds, in terms of the old program
    filled: Value | None = None  # If this is false, it stands for zeros.


class _Handovers(Rewriter):
    def __init__(
        self, body: Block, placement: Placement, warpgroups: int, channels: dict[str, Channel], lazy: Sequence[Op]
    ) -> None:
        super().__init__()
        self.placement, self.accumulators, self.warpgroups = placement, placement.accumulators, warpgroups
        self.channels, self.lazy = channels, lazy
        received = {op.result for op in body.walk() if op.name == "receive"}
        allocation = placement.allocate(int, warpgroups, received)  # type: ignore[arg-type]
        self.turns = allocation.turns
        self.names: dict[Accumulator, str] = {}
        for ring in allocation.rings:
            self.names |= dict.fromkeys(ring, self._open(ring))
        self.staged = open_operand_channels(placement, allocation, warpgroups, channels)
        self.encoded = EncodedOperands(self, placement, channels)
        self.arrived: dict[Use, Value] = {}  # the staged operands, as the issuer sees them
        self.slots = dict.fromkeys(self.names.values(), _Slot())
        self.revisited: set[str] = set()  # the channels whose contents have to survive a cycle
        self.in_registers: dict[Value, Value] = {}
        self.sliced = {sink: group for group in placement.slices for sink in group.sinks}
        self.in_slices = {value for group in placement.slices for value in group.axes}
        self.end = len(self.accumulators.order)  # of the block that is being copied

    def _open(self, ring: list[Accumulator]) -> str:
        values = (value for value, accumulator in self.accumulators.of.items() if accumulator is ring[0])
        name = new_name(next((value.name for value in values if value.name), "acc"), self.channels)
        result, swapped = ring[0].dot.result, int(ring[0].plan.swapped)
        tile = TensorMemory(result.dtype, result.shape, SharedLayout((swapped, 1 - swapped), 0))
        self.channels[name] = Channel(name, (tile,), 1, ISSUER, CONSUMERS, TENSOR_MEMORY)
        return name

    def _name_of(self, value: Value) -> str:
        return self.names[self.accumulators.of[value]]

    def __getitem__(self, old: Value) -> Value:
        if (source := squeezed(old)) not in self.accumulators.of:
            return super().__getitem__(old)
        return _reshaped(self, self.in_registers[source], old)

    # The cycle

    def _advance(self, name: str, state: int) -> None:
        while (slot := self.slots[name]).state != state:
            self.slots[name] = replace(slot, state=(slot.state + 1) % 4)
            if slot.state == FREE:
                self.add("acquire", channel=name)
                if slot.value:
                    self.revisited.add(name)
            elif slot.state == ACQUIRED:
                self._after_last_use(Op("publish", [], {"channel": name}, []))
            elif slot.state == PUBLISHED:
                (tile,) = self.channels[name].tiles
                self.value("receive", [], Tensor(tile.dtype, tile.shape), channel=name, part=0, kept=True)
            else:
                self._after_last_use(Op("release", [], {"channel": name, "by_threads": True}, []))

    def _after_last_use(self, signal: Op) -> None:
        """A signal never blocks, so it goes as early as it can."""
        ops, at = self.block.ops, len(self.block.ops)
        while at and not any(op.attributes.get("channel") == signal["channel"] for op in ops[at - 1].walk()):
            at -= 1
        ops.insert(at, signal)

    def free(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.slots[name] = _Slot(self.slots[name].state)
            self._advance(name, FREE)

    # Reading and writing

    def _is_filled(self, name: str) -> Value:
        filled = self.slots[name].filled
        assert filled is not None
        return filled

    def _layout(self, accumulator: Accumulator, width: int) -> tuple[Tensor, Layout]:
        (tile,) = self.channels[self.names[accumulator]].tiles
        part = TensorMemory(tile.dtype, replaced(tile.shape, tile.layout.order[1], width), tile.layout)
        by_rows = accumulator.rows in self.placement.reduced_rows
        layout = access_layout(part, accumulator.plan.split, self.warpgroups, by_rows)
        return Tensor(part.dtype, part.shape), layout

    def _read(self, value: Value, start: Size, width: int) -> Value:
        name, (type, layout) = self._name_of(value), self._layout(self.accumulators.of[value], width)
        assert self.slots[name].value is value
        return self.value("read_slot", [self._is_filled(name)], type, channel=name, start=start, layout=layout)

    def _write(self, accumulator: Accumulator, tile: Value, start: Size, width: int) -> None:
        matrix, layout = self.arrange(tile, long_axes(tile)), self._layout(accumulator, width)[1]
        self.add("write_slot", [matrix], channel=self.names[accumulator], start=start, layout=layout)

    def _load(self, operands: Iterable[Value]) -> None:
        """Brings into registers those of `operands` that are only in tensor memory."""
        for value in map(squeezed, operands):
            if value in self.accumulators.of and value not in self.in_registers:
                self._advance(self._name_of(value), RECEIVED)
                self.in_registers[value] = self._read(value, 0, _columns(self.accumulators.of[value]))
                self.in_registers[value].name = value.name

    def _save(self, name: str, since: int, but: Iterable[Use] = ()) -> None:
        """Loads what a slot holds, if this block needs it from the op numbered `since` on."""
        if (value := self.slots[name].value) is not None and value in self.accumulators.of:
            uses = (use for use in self.accumulators.uses_of(value) if use not in but and not self._is_sliced(use))
            if any(since <= self.accumulators.order[use.op] <= self.end for use in uses):
                self._load([value])

    def _is_sliced(self, use: Use) -> bool:
        is_step = not self.in_slices.isdisjoint(use.op.results) and use not in self.accumulators.entries
        return is_step or use in self.sliced

    def _put(self, use: Use, accumulator: Accumulator) -> None:
        """Makes an accumulator's slot hold the operand of `use`, or zeros if there is none."""
        name = self.names[accumulator]
        operands = [x for x in use.op.operands[use.position :][:1] if x not in use.op.extras]
        self._save(name, self.accumulators.order[use.op], but=[use])
        if not operands or constant_of(operands[0]) == 0:
            self.free([name])
            self._advance(name, ACQUIRED)
            self.slots[name] = _Slot(ACQUIRED, zeros := self.const(False, bool_), zeros)
        elif self.slots[name].value is not squeezed(operands[0]):
            if group := self.sliced.get(use):
                self._update(group, accumulator, operands[0])
            else:
                self._load(operands)
                self.slots[name] = _Slot(self.slots[name].state)
                self._advance(name, RECEIVED)
                self._write(accumulator, self[operands[0]], 0, _columns(accumulator))
            self.slots[name] = _Slot(RECEIVED, operands[0], self.const(True, bool_))

    def _update(self, group: Sliced, accumulator: Accumulator, new: Value) -> None:
        name, op = self.names[accumulator], new.producer
        if op and op in self.lazy and op.operands[0] in group.sources and op.operands[1] not in group.axes:
            self._advance(name, RECEIVED)
            self.location, layout = op.location, self._layout(accumulator, _columns(accumulator))[1]
            operands = [self[op.operands[1]], self._is_filled(name)]
            self.add("rescale_slot", operands, channel=name, start=0, layout=layout)
        else:
            self._in_slices(group, lambda x: self._write(accumulator, x.of(new, group.axes[new]), x.start, x.width))

    def _in_slices(self, group: Sliced, finish: Callable[[Slicer], None]) -> None:
        for source in group.sources:
            self._advance(self._name_of(source), RECEIVED)
        accumulator = self.accumulators.of[group.sources[0]]
        columns, granule = _columns(accumulator), accumulator.plan.granules(TCGEN05, self.warpgroups)
        rows, threads = accumulator.dot.result.type.static_shape[accumulator.plan.swapped], self.warpgroups * WARPGROUP
        width = slice_width(rows, columns, threads, granule[not accumulator.plan.swapped])
        axis, location = new_axis(Range(0, columns // width), "slice"), self.location
        start = axis.position.size * width if width < columns else 0

        def read(source: Value) -> Value:
            return _reshaped(self, self._read(source, start, width), source)

        with self.inside(loop_body([axis]) if width < columns else self.block) as body:
            finish(Slicer(self, group, start, width, read))
        self.location = location
        if width < columns:
            body.ops.append(Op("yield", [], {}, []))
            self.add("for", [], [], [body], ranges=(axis.range,), slices=True)

    def _stage(self, values: Iterable[Value]) -> None:
        """Hands these to the issuer, if they are operands of its matmuls."""
        for source in values:
            for staged in self.staged.get(source, ()):
                name, (tile,) = staged.channel.name, staged.channel.tiles
                self._load([source])
                if source.made_by("receive") and source.dtype.itemsize != 2:
                    self.add("transform", [self[source]], channel=name, part=0)
                else:
                    whole = self.arrange(self[source], axes_in(source, staged.tile), tile.shape)
                    self.add("stage", [whole], ring=name, **staged.options)
                arrived = self.value("receive", [], Tensor(tile.dtype, tile.shape), channel=name, part=0, kept=False)
                for use in staged.uses:
                    axes = (0, 1) if isinstance(tile, TensorMemory) else axes_in(source, use.op.operands[use.position])
                    self.arrived[use] = self.arrange(arrived, axes)
            self.encoded.take_signs(source, self.arrived)

    # The ops

    def visit(self, op: Op) -> None:
        self.location = op.location
        if op in self.placement.plans:
            self._matmul(op)
        elif op.regions and (names := self._names_within(op)):
            if op.name == "for":
                self._loop(op, names)
            else:
                self._branch(op, names)
        elif group := self.sliced.get(Use(op, 1)):
            if op is group.sinks[-1].op:
                self._in_slices(group, Slicer.store)
        elif not any(x in self.in_slices or squeezed(x) in self.accumulators.of for x in op.results):
            self._load(op.free_values() if op.regions else op.operands)
            super().visit(op)
        self._stage(op.results)

    def _names_within(self, outer: Op) -> list[str]:
        results = (x for op in outer.walk() for x in op.results if x in self.accumulators.of)
        return list(dict.fromkeys(map(self._name_of, results)))

    def _matmul(self, dot: Op) -> None:
        accumulator = self.accumulators.of[dot.result]
        name = self.names[accumulator]
        self._put(Use(dot, 2), accumulator)
        self._advance(name, ACQUIRED)
        self.location = dot.location
        operands = [self.arrived.get(Use(dot, side)) or self[x] for side, x in enumerate(dot.multiplicands)]
        if dot.extras:
            self.encoded.multiply(dot, [*operands, self._is_filled(name)], name)
        else:
            self.add("tensor_mma", [*operands, self._is_filled(name)], channel=name)
        self.slots[name] = _Slot(ACQUIRED, dot.result, self.const(True, bool_))

    def _load_for(self, op: Op, names: Sequence[str]) -> None:
        """Loads the inputs of a loop or a branch, but for those in the slots that it uses itself."""
        inputs = (x for x in map(squeezed, op.free_values()) if x in self.accumulators.of)
        self._load([x for x in inputs if self._name_of(x) not in names])

    def _loop(self, loop: Op, names: Sequence[str]) -> None:
        held = {i: self._name_of(x) for i, x in enumerate(loop.results) if x in self.accumulators.of}
        plain = [i for i in range(len(loop.results)) if i not in held]
        self._load_for(loop, names)
        for name in names:
            self._save(name, self.accumulators.order[loop], but=[Use(loop, i) for i in held if held[i] == name])
        # Between iterations, a slot is on its way to whichever role needs it first.
        states = {i: PUBLISHED if self.accumulators.is_read(loop.carried[i]) else ACQUIRED for i in held}
        initial = self._leave(loop, loop, names, states)
        axis = self.copy_axis(loop.axes[0])
        carried = [Value(loop.carried[i].type, loop.carried[i].name) for i in plain]
        flags = [Value(Tensor(bool_), f"{name}_is_filled") for name in held.values()]
        for i, new in zip(plain, carried):
            self.bind(loop.carried[i], new)
        for (i, name), flag in zip(held.items(), flags):
            self.slots[name] = _Slot(states[i], loop.carried[i], flag)
        body = self._region(loop, loop.body, loop_body([axis], [*carried, *flags]), names, states)
        results = self.loop(axis, initial, body, is_guarded(loop)).results
        for i in range(len(plain), len(results)):
            if constant_of(body.yielded[i]) and not is_guarded(loop):  # The consumers may then need no loop at all.
                runs = self.elementwise("lt", self.index(axis.range.start), self.index(axis.range.stop))
                results = list(replaced(results, i, self.elementwise("or", initial[i], runs)))
        self._finish(loop, results, states)

    def _branch(self, branch: Op, names: Sequence[str]) -> None:
        self._load_for(branch, names)
        for name in names:
            self._save(name, self.accumulators.end_of(branch) + 1)
            if self.slots[name].state == RECEIVED:  # The consumers release each slot in the block that receives it.
                self._advance(name, FREE)
        states = {i: ACQUIRED for i, result in enumerate(branch.results) if result in self.accumulators.of}
        before, regions = self.slots, []
        for region in branch.regions:
            self.slots = dict(before)
            regions.append(self._region(branch, region, Block(), names, states))
        types = [value.type for value in regions[0].yielded]
        self._finish(branch, self.add("if", [self[branch.operands[0]]], types, regions).results, states)

    def _region(self, owner: Op, old: Block, new: Block, names: Sequence[str], states: Mapping[int, int]) -> Block:
        outer = self.end, self.in_registers
        self.end, self.in_registers = self.accumulators.order[old.ops[-1]], dict(self.in_registers)
        with self.inside(new):
            self._stage(old.arguments)
            self.visit_all(old.ops[:-1])
            self.add("yield", self._leave(old.ops[-1], owner, names, states))
        self.end, self.in_registers = outer
        self.location = owner.location
        return new

    def _leave(self, op: Op, owner: Op, names: Sequence[str], states: Mapping[int, int]) -> list[Value]:
        """Brings the slots into the states in which control passes on. Gives the other operands, and then the flags."""
        plain = [operand for i, operand in enumerate(op.operands) if i not in states]
        self._load(plain)
        held = {i: self._name_of(owner.results[i]) for i in states}
        for i in states:
            self._put(Use(op, i), self.accumulators.of[owner.results[i]])
        for i, name in held.items():
            self._advance(name, states[i])
        self.free(name for name in names if name not in held.values())
        return [*(self[x] for x in plain), *map(self._is_filled, held.values())]

    def _finish(self, op: Op, results: Sequence[Value], states: Mapping[int, int]) -> None:
        plain = [result for i, result in enumerate(op.results) if i not in states]
        for old, new in zip(plain, results):
            self.bind(old, new)
        for i, flag in zip(states, results[len(plain) :]):
            self.slots[self._name_of(op.results[i])] = _Slot(states[i], op.results[i], flag)


def _columns(accumulator: Accumulator) -> int:
    return accumulator.dot.result.type.static_shape[not accumulator.plan.swapped]


def _reshaped(builder: Rewriter, matrix: Value, like: Value) -> Value:
    """`matrix`, with the axes of size 1 that `like` has."""
    axes = long_axes(like)
    return builder.arrange(matrix, [axes.index(i) if i in axes else None for i in range(like.rank)])
