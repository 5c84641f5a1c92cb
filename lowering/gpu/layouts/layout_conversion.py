"""Layout conversion: puts each tile where its user needs it, in registers under some layout or in shared memory.

A tile changes from one register layout to another through shared memory: `store_shared`, then `load_shared`. A
*flexible* tile, such as an index, a view or a received tile, is instead rematerialized in each layout that is asked
for. Each op asks for its operands through `in_registers` or `in_shared`.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from tkdsl.ir.core import Block, Function, Op, Shared, Stage, Tensor, Type, Value
from tkdsl.ir.encodings import UNORDERED
from tkdsl.ir.layouts import WARPGROUP, Digit, Layout, places
from tkdsl.ir.ops import OPS, Effect
from tkdsl.ir.ops.gather_scatter import fetches
from tkdsl.ir.ops.scheduled import Channel, channels_of, layout_of, programs_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.layouts.coalescing import coalesced, swizzled, within_warps
from tkdsl.lowering.gpu.layouts.layout_inference import (
    Layouts,
    accumulator_layout,
    is_received,
    register_operand_layout,
)
from tkdsl.lowering.gpu.layouts.sorting_networks import runs_of
from tkdsl.lowering.gpu.layouts.thread_shares import (
    private_reductions,
    reduce_in_every_iteration,
    share_of,
    stays_private,
    with_thread_axis,
)
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.memory.accesses import is_held
from tkdsl.lowering.gpu.mma.instructions import instruction_of
from tkdsl.lowering.gpu.mma.partition import column_pieces, may_be_in_registers, plan_of, required_inner_axis
from tkdsl.lowering.gpu.mma.permuted_operands import layout_before


def assign_layouts(function: Function) -> Function:
    """Infers each tile's layout, and inserts a layout conversion wherever a user needs another."""
    for grid in function.grids():
        channels, pieces = channels_of(grid), column_pieces(grid)
        for role, program in programs_of(grid):
            if role.computes or any(value.rank for op in program.walk() for value in op.results):
                converted = _converted(program, role.threads, channels, pieces)
                if any(op.name == "across_threads" for op in program.walk()) and not stays_private(converted):
                    reduce_in_every_iteration(program)
                    converted = _converted(program, role.threads, channels, pieces)
                program.ops = converted.ops
    return replace(function, stage=Stage.SCHEDULED)


def _converted(program: Block, threads: int, channels: Mapping[str, Channel], pieces: Mapping[int, int]) -> Block:
    converter = _LayoutConverter(Layouts(program, threads), channels, pieces)
    converter.find_shares(program)
    converter.visit_all(program.ops)
    return converter.block


class _LayoutConverter(Rewriter):
    def __init__(self, layouts: Layouts, channels: Mapping[str, Channel], pieces: Mapping[int, int]) -> None:
        super().__init__()
        self.layouts = layouts
        self.channels = channels
        self.pieces = pieces
        self.made: ChainMap[tuple[Value, Layout], Value] = ChainMap()
        self.made_in = {self.block: self.made}
        self.staged: dict[tuple[Value, int], Value] = {}  # by value and innermost axis
        self.home: dict[Value, Block] = {}  # the new block that defines each old value
        self.owners: list[Op] = []
        self.shares: dict[tuple[int, int], Layout] = {}  # of privatized reductions, by loop and axis

    def find_shares(self, program: Block) -> None:
        """An operand that has a layout of its own decides, and flexible ones follow it."""
        for op in sorted(private_reductions(program), key=lambda op: not self._has_layout(op.operands[0])):
            self.shares.setdefault(op["share"], share_of(op, self._natural(op.operands[0])))

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.made = self.made, self.made.new_child()
        self.made_in[block] = self.made
        self.home.update((old, block) for old, new in self.values.items() if new in block.arguments)
        with super().inside(block):
            yield block
        self.made = outer

    @contextmanager
    def at_home(self, old: Value) -> Iterator[None]:
        """Appends to the block that defines `old`, so that the loops being built do not repeat the work."""
        here = self.block, self.made
        self.block, self.made = self.home[old], self.made_in[self.home[old]]
        yield
        self.block, self.made = here

    def type_of(self, old: Value) -> Type:
        return Tensor(old.dtype, old.shape, self.layouts[old]) if old.rank and not is_held(old) else old.type

    def visit(self, op: Op) -> None:
        self.home.update(dict.fromkeys(op.results, self.block))
        made_on_demand = len(op.results) == 1 and op.result.rank and not op.regions and not is_received(op.result)
        if not (made_on_demand and self.layouts.is_flexible(op.result)):
            super().visit(op)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name in ("receive", "recall"):
            return [self.value(op.name, [], self.channels[op["channel"]].tile_of(op["part"]), **op.attributes)]
        if op.name == "stage_widened":
            return self.copy(op, [self.in_shared(op.operands[0], op["axis"])])
        if op.name in ("tensor_mma", "stage_extras", "take_signs"):
            return self.copy(op, [self.in_shared(x) if x.rank else self[x] for x in op.operands])
        if op.name == "read_slot":
            (read,) = self.copy(op)
            read.type = Tensor(read.dtype, read.shape, op["layout"])
            return [self._convert(read, self.layouts[op.result])]
        if "layout" in op.attributes:  # It writes to tensor memory.
            return self.copy(op, [self.in_registers(x, op["layout"]) if x.rank else self[x] for x in op.operands])
        if fetches(op):
            return [self._atomic(op)]
        if OPS[op.name].effect is Effect.WRITE and op.operands[1].rank:
            memory, *tiles = op.operands
            layout = self.layouts.for_store(op)
            return self.copy(op, [self[memory], *(self.in_registers(x, layout) if x.rank else self[x] for x in tiles)])
        if op.name in ("expect", "stage"):  # On a GPU, a failed check prints no values, so it needs only the condition.
            tile = op.operands[0]
            return self.copy(op, [self.in_registers(tile, self._natural(tile)) if tile.rank else self[tile]])
        if op.name in ("gather", "take"):
            source, *indices = op.operands
            source = self.in_shared(source) if op.name == "take" and source.rank else self[source]
            return self.copy(op, [source, *self._matching(indices, op.results * len(indices))])
        if op.name in ("send", "copy") and op.operands[1:]:
            memory, *indices = op.operands
            tile = self.channels[op["channel"]].tiles[op["part"]]
            layout = coalesced(tile.static_shape, self.layouts.threads, op["along"], tile.dtype.itemsize)
            return self.copy(op, [memory, *(self.in_registers(x, layout) if x.rank else self[x] for x in indices)])
        if op.name == "all_gather":
            return self.copy(op, list(map(self.in_shared, op.operands)))
        if op.name == "scan":
            return self._scan(op, self._matching(op.operands, op.results))
        if op.name == "sort":
            return [self._sort(op)]
        if op.name == "across_threads":
            return [self._across_threads(op)]
        if op.name in ("reduce", "dot"):
            result = self._reduce(op) if op.name == "reduce" else self._matmul(op)
            return [self._convert(result, self.layouts[op.result]) if result.rank else result]
        if op.name == "yield":
            values = self._matching(op.operands, self.owners[-1].results)
            for value, result in zip(values, self.owners[-1].results):
                value.name = value.name or result.name  # This lets the CUDA update the variable in place.
            return self.copy(op, values)
        if op.name == "arrange":  # This one turns a tile of one element into a scalar.
            return self.copy(op, [self.in_registers(op.operands[0], self._natural(op.operands[0]))])
        users = op.results * len(op.operands) if OPS[op.name].elementwise else op.results
        operands = self._matching(op.operands, users) if op.name == "for" or OPS[op.name].elementwise else None
        self.owners.append(op)
        results = self.copy(op, operands)
        self.owners.pop()
        return results

    def _atomic(self, op: Op) -> Value:
        """Of the threads that hold copies of an element, the first updates it, and tells the others what it found."""
        memory, *tiles = op.operands
        (found,) = self.copy(op, [self[memory], *self._matching(tiles, op.results * len(tiles))])
        has_replicas = any(digit.axis is None for digit in layout_of(found).threads)
        return self.value("load_shared", [self._store_shared(found)], found.type) if has_replicas else found

    def _matching(self, operands: Sequence[Value], users: Sequence[Value]) -> list[Value]:
        return [self.in_registers(x, self.layouts[user]) if x.rank else self[x] for x, user in zip(operands, users)]

    def _has_layout(self, old: Value) -> bool:
        view = Arranged.of(old)
        return not view.broadcasts and not self.layouts.is_flexible(view.source)

    def _natural(self, old: Value) -> Layout:
        """A layout in which `old` is available without a conversion, if there is one."""
        view = Arranged.of(old)
        if self._has_layout(old):
            return view.outward(self.layouts[view.source])
        tile = self[view.source].type
        inner = tile.layout.inner if isinstance(tile, Shared) else None
        return self.layouts.plain(old, None if inner is None else view.outer_axis(inner), old.dtype.itemsize)

    def in_registers(self, old: Value, layout: Layout) -> Value:
        with self.at_home(old) if old in self.layouts.addresses else nullcontext():
            if (old, layout) not in self.made:
                self.made[old, layout] = self._make(old, layout)
            return self.made[old, layout]

    def _make(self, old: Value, layout: Layout) -> Value:
        type, op = Tensor(old.dtype, old.shape, layout), old.producer
        if not self.layouts.is_flexible(old):
            if (own := layout_of(self[old])) == layout:
                return self[old]
            if own.threads == layout.threads and set(own.registers) == set(layout.registers):
                return self.value("permute", [self[old]], type, axis=0, strides=())  # This only renumbers registers.
            return self.value("load_shared", [self.in_shared(old)], type)
        assert op is not None
        if is_received(old):
            made = self.value("load_shared", [self[old]], type)
        elif op.name == "permute":
            source, before = op.operands[0], layout_before(layout, op["axis"], op["strides"])
            own = self._natural(source)
            is_held_alike = not self.layouts.is_flexible(Arranged.of(source).source) and own.threads == before.threads
            held = self.in_registers(source, own if is_held_alike else before)
            made = self.value("permute", [held], type, **op.attributes)
        elif op.name == "unpack":
            words = op.operands[0]  # Threads read 32 bits at a time, so narrower words must be contiguous.
            shared = self.in_shared(words, op["axis"] if words.dtype.itemsize < 4 else None)
            made = self.value("unpack", [shared], type, **op.attributes)
        else:
            wanted = Arranged.of(old).inward(layout)
            tiles = [x.rank and isinstance(x.type, Tensor) for x in op.operands]
            operands = [self.in_registers(x, wanted) if tile else self[x] for x, tile in zip(op.operands, tiles)]
            made = self.value(op.name, operands, type, **{k: self.mapped(item) for k, item in op.attributes.items()})
        made.name = old.name
        return made

    def _convert(self, value: Value, layout: Layout) -> Value:
        if layout_of(value) == layout:
            return value
        return self.value("load_shared", [self._store_shared(value)], Tensor(value.dtype, value.shape, layout))

    def _store_shared(self, value: Value, inner: int | None = None) -> Value:
        layout = layout_of(value)
        if inner is None:
            digits = (*layout.registers[:1], *layout.threads, *layout.registers)
            inner = next((digit.axis for digit in digits if digit.stride == 1), None) or 0
        if (value, inner) not in self.staged:
            type = self._staged_type(value, inner)
            staged = self.staged[value, inner] = self.value("store_shared", [value], type, offset=0)
            staged.name = value.name and f"{value.name}_shared"
        return self.staged[value, inner]

    def _staged_type(self, value: Value, inner: int) -> Shared:
        shape = value.type.static_shape
        return Shared(value.dtype, shape, swizzled(shape, inner, value.dtype.itemsize, self.pieces))

    def _transposed(self, tile: Value, inner: int, **permutation: Any) -> Value:
        """A copy of a received tile, with another innermost axis."""
        if permutation:
            return self.value("store_shared", [tile], self._staged_type(tile, inner), offset=0, **permutation)
        return self._store_shared(tile, inner)

    def in_shared(self, old: Value, inner: int | None = None) -> Value:
        """`old` as a tile in shared memory, with `inner` as its innermost axis if that is given."""
        view = Arranged.of(old)
        if view.broadcasts or not view.source.rank:
            view = Arranged(old, old, tuple(range(old.rank)))
        source, inner = view.source, None if inner is None else view.axes[inner]
        shared = self[source]
        with self.at_home(source):
            if (permute := source.made_by("permute")) and inner is not None:
                shared = self._transposed(self[permute.operands[0]], inner, **permute.attributes)
            elif not isinstance(shared.type, Shared):
                shared = self._store_shared(self.in_registers(source, self._natural(source)), inner)
            elif inner is not None and (shared.type.layout.inner or 0) != inner:
                is_regular = shared.type.layout.swizzle and self._staged_type(shared, inner).layout.swizzle
                if is_regular and old.dtype.itemsize in (1, 4):
                    shared = self._transposed(shared, inner)
                else:
                    shared = self._store_shared(self.in_registers(source, self._natural(source)), inner)
        assert isinstance(shared.type, Shared)
        type = Shared(old.dtype, old.shape, shared.type.layout.mapped(view.outer_axis))
        return shared if source is old else self.value("arrange", [shared], type, axes=view.axes)

    def _matmul(self, op: Op) -> Value:
        plan, mma, shape = plan_of(op), instruction_of(op), op.result.type.static_shape
        warpgroups = self.layouts.threads // WARPGROUP
        layout = accumulator_layout(op, warpgroups) if plan.uses_tensor_cores else self.layouts[op.result]
        operands = []
        for side, operand in enumerate(op.multiplicands):
            held = self._as_register_operand(op) if may_be_in_registers(op, plan, side) else None
            operands.append(held or self.in_shared(operand, required_inner_axis(op, plan, side)))
        if op.accumulator:
            operands.append(self.in_registers(op.accumulator, layout))
        operands += map(self.in_shared, op.extras)
        type = Tensor(op.result.dtype, shape, layout)
        if not plan.uses_tensor_cores:
            return self.value("dot", operands, type)
        name = "mma" if mma.is_asynchronous else "warp_mma"
        kept = "encodings", "windows", *UNORDERED
        encoded = {key: self.mapped(x) for key, x in op.attributes.items() if key in kept}
        return self.value(name, operands, type, mma=mma.name, swapped=plan.swapped, split=plan.split, **encoded)

    def _as_register_operand(self, dot: Op) -> Value | None:
        """The A operand stays in registers if each iteration computes it there, in the MMA's fragment layout."""
        operand, layout = register_operand_layout(dot, self.layouts.threads // WARPGROUP)
        view = Arranged.of(operand)
        if isinstance(tile := self[view.source].type, Shared) and not view.broadcasts:
            inner = required_inner_axis(dot, plan_of(dot), plan_of(dot).swapped)
            if inner is None or tile.layout.inner == view.axes[inner]:
                return None
        if self.layouts.is_flexible(view.source):
            return self.in_registers(operand, layout)
        is_ready = self.home[view.source] is self.block and self.layouts[view.source] == view.inward(layout)
        return self.in_registers(operand, layout) if is_ready else None

    def _reduce(self, op: Op) -> Value:
        (source,), (axis,), layout = op.operands, op["axes"], self._natural(op.operands[0])
        if "share" not in op.attributes:
            return self._block_reduce(self.in_registers(source, layout), axis, op["kind"])
        if source.rank == 1 and not self._has_layout(source):
            layout = self.shares[op["share"]]
        value = self.in_registers(source, layout)
        return self.value("reduce", [value], _reduced_type(value, axis), **op.attributes)

    def _across_threads(self, op: Op) -> Value:
        (own,) = self._matching(op.operands, op.results)
        shares = (share for (loop, _), share in self.shares.items() if loop == op["loop"])
        parts = self.value("per_thread", [own], with_thread_axis(own, shares, self.layouts.threads), kind=op["kind"])
        merged = self._block_reduce(parts, own.rank, op["kind"])
        return self._convert(merged, layout_of(own)) if own.rank else merged

    def _block_reduce(self, value: Value, axis: int, kind: str) -> Value:
        """Reduces within each thread, then by warp shuffles, then across warps through shared memory."""
        layout, reduced = layout_of(value), _reduced_type(value, axis)
        lanes, warps = layout.lanes_and_warps()
        if kept := tuple(digit for digit in warps if digit.axis == axis):
            parts = math.prod(digit.size for digit in kept)
            shape = (*value.shape[:axis], parts, *value.shape[axis + 1 :])
            others = [digit for digit in layout.registers if digit.axis != axis]
            per_warp = Layout.of(others, [*_cover(lanes, axis, 1)[0], *_cover(warps, axis, parts)[0]])
            type = Tensor(value.dtype, shape, per_warp)
            value = self._within_warps("partial", value, type, axis, kind, axis=axis, kept=kept)
            spread, covered = _cover(lanes, axis, parts)
            registers = [*others, Digit(axis, parts // covered, covered)]
            value = self._convert(value, Layout.of(registers, [*spread, *_cover(warps, axis, 1)[0]]))
        return self._within_warps("reduce", value, reduced, axis, kind, axes=(axis,))

    def _within_warps(self, name: str, value: Value, type: Tensor, along: int, kind: str, **attributes: Any) -> Value:
        digits = (pair for pair in places(layout_of(value).lanes_and_warps()[0]) if pair[0].axis == along)
        lanes = tuple(place << bit for digit, place in digits for bit in range(digit.size.bit_length() - 1))
        reduced = self.value(name, [value], type, kind=kind, **attributes)
        return self.value("across_lanes", [reduced], type, kind=kind, lanes=lanes) if lanes else reduced

    def _sort(self, op: Op) -> Value:
        (words,), layout = self._matching(op.operands, op.results), self.layouts[op.result]
        for run in runs_of(layout, words.type.static_shape, op["axis"]):
            type = Tensor(words.dtype, words.shape, run.result)
            words = self.value("bitonic", [self._convert(words, run.layout)], type, **run.attributes)
        return self._convert(words, layout)

    def _scan(self, op: Op, values: Sequence[Value]) -> list[Value]:
        """A block scan: each warp scans its chunks, the chunks' totals are scanned, and those are added back."""
        axis, layout, shape = op["axis"], layout_of(values[0]), values[0].type.static_shape
        lanes, warps = layout.lanes_and_warps()
        span = min((digit.stride for digit in warps if digit.axis == axis), default=shape[axis])
        attributes, types = {**op.attributes, "span": span}, [value.type for value in values]
        if span == shape[axis]:
            return self.add("scan_chunks", values, types, **attributes).results

        def coarser(digit: Digit) -> Digit:
            if digit.axis != axis:
                return digit
            return Digit(axis, digit.size, digit.stride // span) if digit.stride >= span else Digit(None, digit.size, 0)

        shape = (*shape[:axis], shape[axis] // span, *shape[axis + 1 :])
        registers = (digit for digit in map(coarser, layout.registers) if digit.axis is not None)
        coarse = Layout.of(registers, map(coarser, lanes + warps))
        ends = [Tensor(value.dtype, shape, coarse) for value in values]
        scanned = self.add("scan_chunks", values, types + list(ends), **attributes).results
        local = within_warps(shape, self.layouts.threads, axis)
        totals = self._scan(op, [self._convert(total, local) for total in scanned[len(values) :]])
        operands = [*scanned[: len(values)], *map(self._store_shared, totals)]
        return self.add("join_chunks", operands, types, **attributes).results


def _reduced_type(value: Value, axis: int) -> Tensor:
    shape = (*value.shape[:axis], *value.shape[axis + 1 :])
    sliced = layout_of(value).mapped(lambda old: None if old == axis else old - (old > axis))
    return Tensor(value.dtype, shape, sliced if shape else None)


def _cover(digits: Sequence[Digit], axis: int, length: int) -> tuple[list[Digit], int]:
    """Reassigns the sub-axes along `axis` to cover as much of `length` as they can. The rest hold replicas."""
    reassigned, covered = [], 1
    for digit in digits:
        used = math.gcd(digit.size, length // covered) if digit.axis == axis else 0
        reassigned += [Digit(axis, used, covered), Digit(None, digit.size // used, 0)] if used else [digit]
        covered *= used or 1
    return reassigned, covered
