"""Lazy evaluation: visits a function's statements, and defers whole-array work until its result is needed.

Outside grids, all array work is deferred, and becomes launches. Inside a user's grid, only work along an axis that no
tile can hold is deferred, and becomes loops. The rest of the program stays as it is.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Memory, Op, Tensor, Value
from tkdsl.ir.ops import reads_memory, replaced, written_memory
from tkdsl.ir.sizes import Size, at_most
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.fusion.loop_nests.indices import TINY
from tkdsl.lowering.fusion.loop_nests.nests import UserGrid
from tkdsl.lowering.fusion.partition.arrays import MOVES, REDUCING_OPS, Output, is_fusible
from tkdsl.lowering.fusion.partition.horizontal_fusion import MAX_OUTPUTS
from tkdsl.lowering.fusion.partition.launches import Launcher
from tkdsl.lowering.fusion.partition.summation_order import SUMMED_TWICE
from tkdsl.lowering.fusion.split_reduction.mergeable_loops import mark_user_loop
from tkdsl.lowering.passes.numerics.ordered_sums import rounds_by_order


def fuse_block(block: Block, launcher: Launcher, grids: Mapping[Op, UserGrid], within: UserGrid | None = None) -> None:
    """Rewrites `block` in place. A value may end up defined more than once, each time before its uses."""
    with launcher.arrays.region():
        _BlockFuser(block, launcher, grids, within).run()


class _BlockFuser:
    def __init__(self, block: Block, launcher: Launcher, grids: Mapping[Op, UserGrid], within: UserGrid | None) -> None:
        self.block, self.launcher, self.grids, self.within = block, launcher, grids, within
        self.arrays, self.costs = launcher.arrays, launcher.costs
        self.stores: dict[Value, list[Output]] = {}  # the deferred stores to each memory, which never overlap
        self.live: dict[Value, None] = {}  # the deferred values of this block that are still to be used
        self.loaded: set[Value] = set()  # the memory that they may read

    def run(self) -> None:
        ops, self.block.ops = self.block.ops, []
        uses = [op.free_values() if op.regions else op.inputs() for op in ops]
        last_user = {value: op for op, used in zip(ops, uses) for value in used}
        for op, used in zip(ops, uses):
            self._make_ready(op.symbols())
            if op.name == "store":
                for part in self._parts(op) if last_user[op.operands[1]] is op else [op]:
                    self._store(part)
            elif op.name == "scatter" and not op.results:
                self._scatter(op)
            elif op.name == "expect":
                self._check(op)
            elif is_fusible(op):
                self._define(op, last_user)
            elif op.name in ("const", "index", "alloc"):
                self.block.ops.append(op)
            else:
                self._barrier(op, used)
            for value in (value for value in used if last_user[value] is op):
                self.live.pop(value, None)
        self._flush()

    def _fits(self, value: Value) -> bool:
        """Whether `value` can be a tile here."""
        return not value.rank if self.within is None else all(size in self.within.held for size in value.shape)

    def _define(self, op: Op, used: Container[Value]) -> None:
        arrays = self.arrays
        if reads_memory(op) and (earlier := self._stored_at(op)):
            op = Op("arrange", [earlier.value], {"axes": tuple(range(op.result.rank))}, op.results, [], op.location)
        tiles = [value for value in (*op.operands, *op.results) if isinstance(value.type, Tensor)]
        waiting = [value for value in op.operands if arrays.is_deferred(value)]
        deferred = op.name in MOVES or not all(map(self._fits, tiles))
        if self.within:
            deferred = deferred or any(map(arrays.has_reduction, waiting))
        else:
            deferred = deferred or bool(waiting) or (op.name == "load" and op.operands[0] in arrays.written)
        if not deferred:
            self._make_ready(waiting)
            self.block.ops.append(op)
        for single in _one_for_each_result(op):
            if deferred and single.result in used:
                self.live[single.result] = None
                self.loaded.update(op.operands[:1] if reads_memory(op) else ())
            arrays.define(single, deferred)

    def _store(self, op: Op) -> None:
        memory, value = op.operands
        if earlier := self._stored_at(op):
            self.stores[memory].remove(earlier)
        if self.within and not self.arrays.is_deferred(value):
            self._flush({memory})
            self.block.ops.append(op)
        else:
            self.stores.setdefault(memory, []).append(Output(value, Window.of(op), op))

    def _stored_at(self, op: Op) -> Output | None:
        """Store-to-load forwarding: returns the deferred store to the same window, and flushes any that may alias."""
        earlier = self.stores.get(op.operands[0], ())
        same = next((output for output in earlier if _same_window(op, output.op)), None)
        if earlier and not same and not (op.name == "store" and all(_are_apart(op, x.op) for x in earlier)):
            self._flush()
        return same

    def _parts(self, store: Op) -> list[Op]:
        """Splits the store of a concatenation into one store for each part, so that no part needs a select."""
        value = store.operands[1]
        join = None if self.within else self.arrays.concatenate_behind(value)
        if not join or len(join.operands) > MAX_OUTPUTS:
            return [store]
        axis, lengths = join["axis"], [part.shape[join["axis"]] for part in join.operands]
        if axis == value.rank - 1 and any(at_most(length, TINY) for length in lengths):
            return [store]
        builder = Builder()
        builder.location = store.location
        origin: list[Size] = [0] * value.rank
        for length in lengths:
            part = builder.load(value, origin, replaced(value.shape, axis, length))
            part.name = value.name
            self.arrays.define(builder.block.ops.pop(), deferred=True)
            window = replace(Window.of(store), origin=Window.of(store).locate(origin))
            builder.block.ops.append(window.store(part, store.location))
            origin[axis] += length
        return builder.block.ops

    def _scatter(self, op: Op) -> None:
        memory, value, *_ = op.operands
        if memory in self.stores:
            self._flush()
        if self.within and op["combine"] and not any(map(self.arrays.is_deferred, op.operands)):
            self._flush({memory})
            self.block.ops.append(op)
        else:
            placed = Op("placed", op.operands[1:], {}, [Value(value.type, memory.name)], location=op.location)
            self.arrays.define(placed, deferred=True)
            self.stores[memory] = [Output(placed.result, Window(memory, (), tuple(range(value.rank))), op)]

    def _check(self, op: Op) -> None:
        """Defers a check like a store, so that it can share a launch or a loop that reads the same elements."""
        holds = op.operands[0]
        if self.within and not any(map(self.arrays.is_deferred, op.operands)):
            self.block.ops.append(op)
            return
        placed = Op("placed", op.operands, {}, [Value(holds.type, "check")], location=op.location)
        self.arrays.define(placed, deferred=True)
        nowhere = Value(Memory(holds.dtype), "check")
        self.stores[nowhere] = [Output(placed.result, Window(nowhere, (), tuple(range(holds.rank))), op)]

    def _barrier(self, op: Op, used: list[Value]) -> None:
        """Emits a statement that cannot be fused. Reductions that its regions use are hoisted out of it first."""
        inside = [value for value in used if op.regions and self.arrays.is_pending(value)]
        if self.within:
            tiles = [] if self.within.streams else self._reduced_tiles(inside)
            self._flush(written_memory(op), tiles=[*op.operands, *tiles])
        else:
            self._flush(written_memory(op), self._stored_before(op, inside), op.operands)
        for region in op.regions:
            fuse_block(region, self.launcher, self.grids, self.within or self.grids.get(op))
        if self.within and op.name == "for":
            mark_user_loop(op)
        self.block.ops.append(op)

    def _reduced_tiles(self, values: list[Value]) -> list[Value]:
        """Returns the nearest arrays upstream of `values` that fit in a tile and contain a reduction."""
        arrays = self.arrays
        nearest = arrays.with_inputs(values, lambda value: not self._fits(value))
        return [x for x in nearest if arrays.is_pending(x) and self._fits(x) and arrays.has_reduction(x)]

    def _stored_before(self, op: Op, inside: list[Value]) -> dict[Value, str]:
        if op in self.grids and (source := self.grids[op].streams) in inside:
            inside = [*(value for value in inside if value is not source), *self._reused(source)]
        costly = filter(self.arrays.has_reduction, inside)
        if op.name == "grid":
            return dict.fromkeys(costly, "a grid uses it")
        return {x: "a loop uses it" for x in costly if op.name == "for" and self.costs.is_worth_its_memory(x)}

    def _reused(self, source: Value) -> list[Value]:
        """Returns the reductions that each tile of `source` would recompute: smaller arrays, scans and sorts."""
        arrays, size = self.arrays, self.arrays.volume(source)

        def is_repeated(value: Value) -> bool:
            name = arrays.definitions[value].name
            return name in ("scan", "sort") or (
                name in REDUCING_OPS and not arrays.sizing.equal(arrays.volume(value), size)
            )

        streamed = arrays.upstream([source], lambda value: arrays.is_pending(value) and not is_repeated(value))
        operands = [source, *(operand for value in streamed for operand in arrays.definitions[value].operands)]
        factors = [x for value in streamed if (op := arrays.definitions[value]).name == "dot" for x in op.operands]
        return [x for x in operands if arrays.is_pending(x) and (x not in streamed or x in factors)]

    def _flush(
        self, writes: Iterable[Value] = (), to_store: Mapping[Value, str] | None = None, tiles: Iterable[Value] = ()
    ) -> None:
        """Emits the deferred stores. Live arrays that read the memory being overwritten are materialized first."""
        stale = self.loaded & {*writes, *self.stores}
        to_store, tiles = dict(to_store or {}), list(tiles)
        for value in self.live if stale else ():
            if stale & self.arrays.reads([value]):
                if self.within and self._fits(value):
                    tiles.append(value)
                else:
                    to_store.setdefault(value, "it is used after the memory that it comes from is overwritten")
        outputs, self.stores = [output for outputs in self.stores.values() for output in outputs], {}
        roots = [*(output.value for output in outputs), *to_store, *tiles]
        for value in () if self.within else self._needed_again(roots):
            to_store.setdefault(value, "it is costly, and needed both before and after a statement that waits for it")
        for value in () if self.within else self._sums_needed_again([*roots, *to_store]):
            op = self.arrays.definitions[value]
            if op.name in ("dot", "reduce") and not self.costs.is_worth_its_memory(value):
                op.attributes.update(ordered=True, gather_by_reduction=True)
            else:
                to_store.setdefault(value, SUMMED_TWICE)
        self._make_ready(tiles, outputs, to_store)

    def _needed_again(self, roots: list[Value]) -> list[Value]:
        """Returns the last costly arrays that both `roots` and later statements depend on."""
        arrays, now = self.arrays, set(self.arrays.upstream(roots))
        if not any(arrays.definitions[value].name == "dot" for value in now):
            return []
        edge = arrays.with_inputs(self.live, lambda value: value not in now)
        shared = (value for value in dict.fromkeys(edge) if value in now)
        return [value for value in shared if self.costs.recomputing(value) > self.costs.storing(value)]

    def _sums_needed_again(self, roots: list[Value]) -> list[Value]:
        """Returns the sums that both `roots` and later statements would compute, or the roots that contain them."""
        arrays = self.arrays
        sums = {value for value in arrays.upstream(roots) if rounds_by_order(arrays.definitions[value])}
        ends = {*roots, *sums}
        edge = arrays.with_inputs(self.live if sums else (), lambda value: value not in ends)
        return [x for x in dict.fromkeys(edge) if x in ends and not sums.isdisjoint(arrays.upstream([x]))]

    def _make_ready(
        self, values: Iterable[Value], outputs: Iterable[Output] = (), to_store: Mapping[Value, str] | None = None
    ) -> None:
        """Emits ops that define `values`. Outside a grid they are scalars, which are passed through memory."""
        arrays, to_store = self.arrays, dict(to_store or {})
        needed = [value for value in dict.fromkeys(values) if arrays.is_deferred(value)]
        if self.within:
            outputs = [*outputs, *(Output(value, None, arrays.definitions[value]) for value in needed)]
        else:
            to_store |= dict.fromkeys(needed, "it is an index, a bound or a condition")
        self.launcher.compute(list(outputs), to_store, self.block, self.within)
        for value in filter(arrays.is_deferred, needed):
            self.block.ops.append(arrays.stored[value].load(value, arrays.definitions[value].location))
            arrays.deferred[value] = False


def _same_window(a: Op, b: Op) -> bool:
    """Whether two ops are sure to address the same elements of a memory, all of them inside it."""
    windows = all(op.name in ("load", "store") and not op.attributes.get("bits") for op in (a, b))
    return windows and not a.attributes.get("padded") and all(a[key] == b[key] for key in ("origin", "extent"))


def _are_apart(a: Op, b: Op) -> bool:
    """Whether two stores are sure not to overlap."""
    if b.name != "store":
        return False
    ends = ([(start, start + (1 if n is None else n)) for start, n in zip(x["origin"], x["extent"])] for x in (a, b))
    return any(at_most(ours[1], theirs[0]) or at_most(theirs[1], ours[0]) for ours, theirs in zip(*ends))


def _one_for_each_result(op: Op) -> list[Op]:
    if op.name != "scan":
        return [op]
    return [replace(op, attributes={**op.attributes, "which": i}, results=[x]) for i, x in enumerate(op.results)]
