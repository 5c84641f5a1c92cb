"""Reads an accumulator a few columns at a time, so that a thread never holds its whole share.

That is possible where only elementwise ops lie between the accumulator and some stores, or its own next value. Their
other operands, such as a bias, are loaded or computed again for each slice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tkdsl.ir.core import Block, Op, Tensor, Value
from tkdsl.ir.ops import OPS, Effect, is_pure, reads_memory, replaced, window_axes
from tkdsl.ir.ops.counters import is_flagged
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, minimum
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.tensor_memory.accumulators import Accumulators, Use

SLICE_REGISTERS = 64


@dataclass(eq=False)
class Sliced:
    """Some ops that run in one loop over slices, in the place of the last of their `sinks`."""

    sources: list[Value]  # in tensor memory
    axes: dict[Value, int]  # each value that depends on those, with the axis along which it is cut
    sinks: list[Use] = field(default_factory=list)
    inputs: set[Value] = field(default_factory=set)  # the other tiles that have that axis


def slice_width(rows: int, columns: int, threads: int, granule: int) -> int:
    widths = [n for n in range(granule, columns + 1, granule) if columns % n == 0]
    return max((n for n in widths if rows * n <= SLICE_REGISTERS * threads), default=widths[0])


def find_slices(body: Block, accumulators: Accumulators) -> list[Sliced]:
    groups: list[Sliced] = []
    for group in filter(None, (_users_of(value, accumulators) for value in accumulators.of)):
        for other in [other for other in groups if other.axes.keys() & group.axes.keys()]:
            groups.remove(other)
            group = Sliced(other.sources + group.sources, other.axes | group.axes, [*{*other.sinks, *group.sinks}])
        group.sinks.sort(key=lambda sink: accumulators.order[sink.op])
        groups.append(group)
    writes = Counter(op.operands[0] for op in body.walk() if OPS[op.name].effect is Effect.WRITE)
    return [group for group in groups if _Checker(group, accumulators, writes).is_legal()]


def _users_of(source: Value, accumulators: Accumulators) -> Sliced | None:
    """None if anything needs the whole of `source` at once."""
    group, pending = Sliced([source], {source: accumulators.of[source].column_axis(source)}), [source]
    own_block = set(accumulators.homes[source].ops)
    while pending:
        value = pending.pop()
        for use in (use for use in accumulators.uses[value] if not accumulators.stays(use)):
            op, axis = use.op, group.axes[value]
            if op not in own_block:
                return None
            is_stored = op.name in ("store", "scatter") and use.position == 1 and not op.results
            if use in accumulators.entries or is_stored:
                group.sinks.append(use)
            elif not (OPS[op.name].elementwise or (op.name == "arrange" and not Arranged.of(op.result).broadcasts)):
                return None
            elif op.result not in group.axes:
                group.axes[op.result] = op["axes"].index(axis) if op.name == "arrange" else axis
                pending.append(op.result)
    return group if group.sinks else None


@dataclass
class _Checker:
    group: Sliced
    accumulators: Accumulators
    writes: Counter[Value]

    def is_legal(self) -> bool:
        group, accumulators = self.group, self.accumulators
        slots, sinks = [accumulators.of[source] for source in group.sources], [sink.op for sink in group.sinks]
        if any(sink in accumulators.entries for sink in group.sinks):
            if slots != [accumulators.entries.get(sink) for sink in group.sinks] or slots[1:]:
                return False
        elif len({op.operands[0] for op in sinks}) < len(sinks) or any(map(is_flagged, sinks)):
            return False
        if len({(slot.plan, slot.rows, slot.columns) for slot in slots}) > 1:
            return False
        ops = accumulators.homes[group.sources[0]].ops
        last = ops.index(sinks[-1])
        if not all(op in sinks or is_pure(op) or self._reads_constants(op) for op in ops[ops.index(sinks[0]) : last]):
            return False
        for source, slot in zip(group.sources, slots):  # Each must still be in its slot at the last sink.
            since = ops[ops.index(source.producer) + 1 if source.producer else 0 : last]
            if any(accumulators.of.get(x) is slot for outer in since for op in outer.walk() for x in op.results):
                return False
        return all(self._can_cut(tile, group.axes[sink.op.operands[sink.position]]) for sink, tile in self._tiles())

    def _tiles(self) -> Iterator[tuple[Use, Value]]:
        for sink in self.group.sinks:
            is_entry = sink in self.accumulators.entries
            operands = [sink.op.operands[sink.position]] if is_entry else sink.op.operands[1:]
            yield from ((sink, tile) for tile in operands if tile.rank)

    def _reads_constants(self, op: Op) -> bool:
        return reads_memory(op) and not self.writes[op.operands[0]] and not is_flagged(op)

    def _is_updated_in_place(self, load: Op, axis: int) -> bool:
        """Whether each slice overwrites just what it has loaded, as in `out[m, n] += acc`."""
        order, sinks = self.accumulators.order, self.group.sinks
        stores = (sink.op for sink in sinks if sink.op.name == "store" and self.group.axes[sink.op.operands[1]] == axis)
        windows = [(store.operands[0], store["origin"], store["extent"]) for store in stores]
        is_only_write = self.writes[load.operands[0]] == 1 and order[load] < order[sinks[0].op]
        return is_only_write and (load.operands[0], load["origin"], load["extent"]) in windows

    def _can_cut(self, value: Value, axis: int) -> bool:
        group, op = self.group, value.producer
        if value in self.accumulators.of:
            return value in group.sources and axis == self.accumulators.of[value].column_axis(value)
        if op is None or group.axes.get(value, axis) != axis:
            return False
        if value not in group.axes:
            group.inputs.add(value)
        if op.name == "arrange":
            return op["axes"][axis] is None or self._can_cut(op.operands[0], op["axes"][axis])
        if op.name == "load":
            return "bits" not in op.attributes and (self._reads_constants(op) or self._is_updated_in_place(op, axis))
        if not (OPS[op.name].elementwise or op.name == "iota" or (op.name == "gather" and self._reads_constants(op))):
            return False
        return all(self._can_cut(x, axis) for x in op.operands if x.rank and isinstance(x.type, Tensor))


class Slicer:
    """Emits one slice of a group, from column `start` on. `read` gives that slice of a source."""

    def __init__(self, out: Rewriter, group: Sliced, start: Size, width: int, read: Callable[[Value], Value]) -> None:
        self.out, self.group, self.start, self.width, self.read = out, group, start, width, read
        self._made: dict[tuple[Value, int], Value] = {}

    def of(self, value: Value, axis: int) -> Value:
        if not (value.rank and isinstance(value.type, Tensor)):
            return self.out[value]
        if (value, axis) not in self._made:
            made = self.read(value) if value in self.group.sources else self._compute(value, axis)
            self._made[value, axis], made.name = made, made.name or value.name
        return self._made[value, axis]

    def store(self) -> None:
        """Every load comes before the first store."""
        stores = [(sink.op, self.group.axes[sink.op.operands[1]]) for sink in self.group.sinks]
        operands = [[self.of(operand, axis) for operand in op.operands] for op, axis in stores]
        for (op, axis), own in zip(stores, operands):
            self.out.location = op.location
            self.out.add(op.name, own, **self._attributes(op, axis))

    def _compute(self, value: Value, axis: int) -> Value:
        out, op, shape = self.out, value.producer, replaced(value.shape, axis, self.width)
        assert op is not None
        if op.name == "arrange":
            source, along = op.operands[0], op["axes"][axis]
            return out.arrange(out[source] if along is None else self.of(source, along), op["axes"], shape)
        operands = [self.of(operand, axis) for operand in op.operands]
        out.location = op.location
        return out.value(op.name, operands, Tensor(value.dtype, shape), **self._attributes(op, axis))

    def _attributes(self, op: Op, axis: int) -> dict[str, Any]:
        attributes = {name: self.out.mapped(item) for name, item in op.attributes.items()}

        def change(name: str, along: int, to: Callable[[Any], Any]) -> None:
            attributes[name] = replaced(attributes[name], along, to(attributes[name][along]))

        if op.name == "iota":
            attributes["start"] += self.start
        elif op.name == "mask" and op["axis"] == axis:
            attributes["extent"] -= self.start
        elif op.name in ("load", "store", "scatter"):
            along = axis if op.name == "scatter" else window_axes(op)[axis]
            change("extent", along, lambda extent: minimum(self.width, extent - self.start))
            if op.name != "scatter":
                change("origin", along, lambda origin: origin + self.start)
        if "repeats" in attributes:
            change("repeats", axis, lambda run: math.gcd(run, self.width))
        return attributes
