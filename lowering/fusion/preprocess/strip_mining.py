"""Strip mining: computes a large matmul one strip at a time, and stores or accumulates what each strip yields.

It has two uses. A host loop over strips avoids storing a vast result that wide matmuls consume, such as logits. A loop
in each block avoids computing a result twice where narrow matmuls reduce both of its axes, as in attention's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.builder import Builder, loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Memory, Op, Range, Shape, Tensor, Value
from tkdsl.ir.dtypes import bool_
from tkdsl.ir.ops import OPS, Effect
from tkdsl.ir.sizes import Size
from tkdsl.lowering.algebra.costs import Variation
from tkdsl.lowering.conditions import varying_axes
from tkdsl.lowering.fusion.buffers import Scratch, Window
from tkdsl.lowering.fusion.cost_model.array_costs import ABOUT_AS_FAST, UNOVERLAPPED, matmul_seconds, memory_rent
from tkdsl.lowering.fusion.loop_nests.nests import UserGrid
from tkdsl.lowering.fusion.notes import StripMiningNote, quote
from tkdsl.lowering.fusion.occupancy import TYPICAL_TILE
from tkdsl.lowering.fusion.preprocess.separable_work import Placing, Separable, find_separable, kept_axes
from tkdsl.lowering.fusion.sizing import Sizing, byte_count, element_count
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.rewriting import Uses

LAUNCH_AND_TAIL = 4  # launches: the time that a matmul loses while its first blocks start and its last ones finish


class StripMiner:
    """The grids that this creates are recorded in `grids`."""

    def __init__(self, scratch: Scratch, sizing: Sizing) -> None:
        self.scratch, self.sizing = scratch, sizing
        self.grids: dict[Op, UserGrid] = {}
        self.notes: list[StripMiningNote] = []

    def rewrite(self, block: Block) -> None:
        self.uses = Uses(block.ops)
        for op in [op for op in block.ops if op.name == "dot" and self.sizing.chip.fuses]:
            remains = op in self.uses.position  # It may have been strip-mined with an earlier matmul.
            if remains and self.scratch.knows(element_count(op.result)) and not self._in_launches(op, block):
                self._in_blocks(op, block)

    def _partitions(self, matmul: Op, choices: Sequence[Placing]) -> list[Separable]:
        """Returns the ways to divide the work into strips, with those that accumulate least first."""

        def added_up(work: Separable) -> int:
            return sum(self.sizing.typical(element_count(x)) for x in work.live_outs if work.is_summed(x))

        partitions = [work for axes in choices if (work := find_separable(matmul, axes, self.uses, self.sizing))]
        return sorted(partitions, key=added_up)

    def _in_launches(self, matmul: Op, block: Block) -> bool:
        sizing, value = self.sizing, matmul.result
        if not (rent := memory_rent(sizing.typical(byte_count(value)), sizing, lambda: self._seconds(matmul))):
            return False
        for work in self._partitions(matmul, [(axis,) for axis in range(value.rank)]):
            (length,) = work.lengths
            if self._fuses_well(work) or sizing.typical(_scratch_bytes(work)) >= sizing.typical(byte_count(value)):
                continue
            if (step := self._strip_width(work, rent)) and (around := _rest(work, block.ops)):
                strips = new_axis(Range(0, length, step, True), "strip")
                writer = _StripWriter(work, [strips], self.scratch, sizing)
                writer.write_loop()
                self._replace(block, around, writer, "it is too large to store")
                return True
        return False

    def _fuses_well(self, work: Separable) -> bool:
        """Whether narrow matmuls read it, and none confines its tiles to the few rows of one matrix in a batch."""
        wide = [width for width in work.widths.values() if not self.sizing.likely_short(width)]
        if wide and not self._holds_heads(work, wide):
            return False
        variation, batch = Variation(), frozenset(range(work.matmul.rank - 2))

        def paired(value: Value) -> frozenset[int]:
            assert value.producer
            return batch.intersection(*map(variation.of, value.producer.operands))

        is_thin = self.sizing.typical(work.matmul.shape[-2]) < TYPICAL_TILE
        return not (is_thin and any(paired(x) > paired(work.matmul) for x in work.widths if x.rank == work.matmul.rank))

    def _holds_heads(self, work: Separable, widths: list[Size]) -> bool:
        assert work.matmul.producer
        sizing, left = self.sizing, work.matmul.producer.operands[0]
        depths = [n for n in left.shape[-1:] if n in widths or sizing.is_wide_head(n, is_summed=True)]
        is_chain = len(work.widths) == 1 and sizing.is_wide_head(widths[0])
        return is_chain and sizing.has_room_for([*depths, *widths], [left.dtype])

    def _seconds(self, matmul: Op) -> float:
        return matmul_seconds(matmul, self.sizing.typical(element_count(matmul.result)), self.sizing)

    def _strip_width(self, work: Separable, rent: float) -> int | None:
        """Returns the narrowest strip that is about as fast as none, or else the best. None if it saves too little.

        Each strip costs its launches, a pass over every sum, and a pass over the operands that it needs whole.
        """
        sizing, rates = self.sizing, self.sizing.chip.rates
        dots = [op for value in (work.matmul, *work.widths) if (op := value.producer)]
        (length,) = work.lengths
        whole = {x for dot in dots for x in dot.operands if x not in work.placings and length not in x.shape}
        sums = list(filter(work.is_summed, work.live_outs))
        moved = sum(sizing.typical(byte_count(value)) for value in (*sums, *sums))
        reloaded = sum(sizing.typical(byte_count(value)) for value in whole)
        each = len(dots) * LAUNCH_AND_TAIL * rates.launch_seconds + (moved + UNOVERLAPPED * reloaded) / rates.memory
        tolerated = min((ABOUT_AS_FAST - 1) * sum(map(self._seconds, dots)), rent / 2)
        nbytes = sizing.typical(byte_count(work.matmul))

        def cost(width: int) -> float:
            count = sizing.typical(length) / width
            return max(count * each, tolerated) + memory_rent(nbytes / count, sizing)

        widths = (2 * sizing.chip.longest_matmul_axis << i for i in range(32))
        best = min((width for width in widths if width < sizing.typical(length)), key=cost, default=None)
        return best if best and cost(best) < rent else None

    def _in_blocks(self, matmul: Op, block: Block) -> None:
        """Applies only without tensor cores, where recomputing costs more than accumulating in memory does."""
        sizing, batch, depth = self.sizing, matmul.result.shape[:-2], matmul.operands[0].shape[-1]
        if matmul.operands[0].dtype.itemsize < 4 or not sizing.likely_short(depth):
            return
        for work in self._partitions(matmul, [(*range(len(batch)), len(batch) + side) for side in (1, 0)]):
            if self._is_profitable_in_blocks(work, depth) and (around := _rest(work, block.ops)):
                axes = [new_axis(Range(0, length), "b") for length in batch]
                strips = new_axis(Range(0, work.lengths[-1], None, True), "n")
                writer = _StripWriter(work, [*axes, strips], self.scratch, sizing)
                with writer.inside(loop_body(axes)) as body:
                    writer.write_loop()
                held = {depth, *work.widths.values(), *writer.sizes}
                self.grids[writer.grid(axes, body)] = UserGrid(axes, {1, *held})
                self._replace(block, around, writer, "it is summed along both its axes")
                return

    def _is_profitable_in_blocks(self, work: Separable, depth: Size) -> bool:
        sizing, (*batch, rows, columns) = self.sizing, work.matmul.shape
        return (
            {work.is_summed(value) for value in work.widths} == {True, False}
            and not any(None in work.placings[value][:-1] for value in work.live_outs)
            and all(sizing.is_short([width]) for width in (depth, *work.widths.values()))
            and not sizing.likely_at_most(math.prod(batch), sizing.chip.workers - 1)
            and not any(sizing.likely_at_most(length, TYPICAL_TILE) for length in (rows, columns))
            and not memory_rent(sizing.typical(_scratch_bytes(work)), sizing)
            and not _has_data_mask(work)
        )

    def _replace(self, block: Block, around: tuple[list[Op], list[Op]], writer: _StripWriter, reason: str) -> None:
        block.ops = [*around[0], *writer.block.ops, *writer.loads, *around[1]]
        remove_dead_code(block)
        self.uses = Uses(block.ops)
        matmul = writer.work.matmul
        location = matmul.producer.location if matmul.producer else None
        self.notes.append(StripMiningNote(quote(matmul.name, location), location, reason))


def _has_data_mask(work: Separable) -> bool:
    """Whether a list of tiles may skip some of the work, which it can only in a launch that fusion plans whole."""

    def sources(values: Iterable[Value]) -> set[Value]:
        return backward_slice(values, through=lambda op: op.name != "dot", inputs=operands_of)

    last = work.matmul.rank - 1
    flags = (x for x in sources(work.placings) if x.dtype is bool_)
    masks = sources(x for x in flags if x.made_by("load") or (x.rank > last and last in varying_axes(x)))
    is_random = any(x.made_by("xor") for x in masks)
    return any(x.rank and x.made_by("load", "gather", *(() if is_random else ("floordiv", "or"))) for x in masks)


def _scratch_bytes(work: Separable) -> Size:
    """What the strips yield is stored whole."""
    return sum(byte_count(value) for value, store in work.live_outs.items() if not store)


def _rest(work: Separable, ops: Sequence[Op]) -> tuple[list[Op], list[Op]] | None:
    """Returns the ops before and after the loop. It replaces the last live-out, if earlier users can move down."""
    replaced = {store or value.producer for value, store in work.live_outs.items()}
    last = max(i for i, op in enumerate(ops) if op in replaced)
    late = {store.operands[0] if store else value for value, store in work.live_outs.items()}
    before, moved = [], []
    for op in ops[: last + 1]:
        waits = late.intersection(op.free_values())
        if op in replaced or any(result in work.placings for result in op.results):
            target = {op.operands[0]} if op.name == "store" else set()
            if any(value not in work.placings for value in waits - target):
                return None
            if op not in replaced:
                before.append(op)
        elif not waits:
            before.append(op)
        elif OPS[op.name].effect in (Effect.PURE, Effect.READ, Effect.WRITE):
            moved.append(op)
            late.update(op.results, (value for value in op.operands if isinstance(value.type, Memory)))
        else:
            return None
    return before, [*moved, *ops[last + 1 :]]


class _StripWriter(Builder):
    """Emits the loop over the strips, which is the last of `axes`."""

    def __init__(self, work: Separable, axes: Sequence[LoopAxis], scratch: Scratch, sizing: Sizing) -> None:
        super().__init__()
        self.work, self.axes, self.sizing = work, axes, sizing
        self.large: dict[Value, bool] = {}
        self.sizes = [axis.tile_size.size if axis.tile_size else 1 for axis in axes]
        self.strips: dict[tuple[Value, Placing], Value] = {}
        self.buffers: dict[Value, Value] = {}
        self.loads: list[Op] = []
        for value, store in work.live_outs.items():
            self.location = value.producer.location if value.producer else None
            if store:
                self.buffers[value] = store.operands[0]
            else:
                window = scratch.allocate(value.name or "strips", value.dtype, value.shape, self.location)
                self.buffers[value] = window.memory
            if work.is_summed(value):
                zeros = self.full(value.shape, self.const(0, value.dtype))
                self.store(self.buffers[value], zeros, [0] * value.rank, value.shape)

    def write_loop(self) -> None:
        work = self.work
        with self.inside(loop_body(self.axes[-1:])) as body:
            for value, memory in self.buffers.items():
                part, window = self._strip(value, work.placings[value]), self._window(value.shape, work.placings[value])
                total = self.elementwise("add", self.load(memory, *window), part) if work.is_summed(value) else part
                self.store(memory, total, *window)
            self.add("yield")
        self.loop(self.axes[-1], [], body)
        for value in (value for value, store in work.live_outs.items() if not store):
            self.loads.append(Window.whole(self.buffers[value]).load(value, self.location))

    def _window(self, shape: Shape, placing: Placing) -> tuple[Shape, Shape]:
        starts = dict(zip(placing, (axis.position.size for axis in self.axes)))
        sizes = dict(zip(placing, self.sizes))
        return tuple(starts.get(i, 0) for i in range(len(shape))), tuple(sizes.get(*item) for item in enumerate(shape))

    def _strip(self, value: Value, placing: Placing) -> Value:
        if all(axis is None for axis in placing) and value not in self.work.placings:
            return value
        if (value, placing) not in self.strips:
            strip = self._computed(value, placing) or self.load(value, *self._window(value.shape, placing))
            self.strips[value, placing], strip.name = strip, value.name
        return self.strips[value, placing]

    def _computed(self, value: Value, placing: Placing) -> Value | None:
        """Computes a strip from strips of its operands, if `value` is as large as the matmul or derives from it."""
        op, placings, shape = value.producer, self.work.placings, self._window(value.shape, placing)[1]
        if not op or len(op.results) > 1 or not (value in placings or self._is_large(value)):
            return None
        sources = []
        for i, operand in enumerate(op.operands):
            axes = {target: axis for axis, target in kept_axes(op, i, self.sizing).items()}
            sums = op.name == "dot" and value in placings
            own = tuple(axes.get(axis) if axis is not None or sums else None for axis in placing)
            sources.append(placings[operand] if operand in placings and value in placings else own)
        if not OPS[op.name].axes and (not sources or sources[0].count(None) > placing.count(None)):
            return None
        operands, attributes = list(map(self._strip, op.operands, sources)), dict(op.attributes)
        self.location = op.location
        if op.name == "slice":
            attributes["extent"] = tuple(dict(zip(sources[0], self.sizes)).get(*x) for x in enumerate(op["extent"]))
        if op.name == "take":
            attributes["limits"] = operands[0].shape
            for source, axis in zip(sources[0], placing):
                along = [0 if i == axis else None for i in range(value.rank)]
                operands[1 + (source or 0)] = self.arrange(self.iota(0, shape[axis or 0]), along, shape)
        return self.value(op.name, operands, Tensor(value.dtype, shape), **attributes)

    def _is_large(self, value: Value) -> bool:
        """Whether `value` derives from a matmul as large as the one being strip-mined, with no reduction between."""
        op = value.producer
        if op is None or op.name == "dot":
            return element_count(value) == element_count(self.work.matmul)
        if value not in self.large:
            self.large[value] = op.name != "reduce" and any(map(self._is_large, op.operands))
        return self.large[value]
