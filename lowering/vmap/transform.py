"""Rewrites a function of one item as a function of a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tkdsl.errors import ArgumentError, CompileError
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Memory, Op, Range, Tensor, Value, use_counts
from tkdsl.ir.ops import INDEXED, OPS, WINDOWED, Effect, window_axes
from tkdsl.ir.ops.convolution import WEIGHT, in_roles
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.ops.sorting import topk
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size
from tkdsl.ir.verify import verify
from tkdsl.lowering.convolution.formulas import Formula, Method
from tkdsl.lowering.pass_manager import room_for_passes
from tkdsl.lowering.passes.dce import rewrite_function
from tkdsl.lowering.vmap.arrays import ArrayBatcher
from tkdsl.lowering.vmap.uniformity import Uniformity

T = TypeVar("T")


@room_for_passes()
def vmap(function: Function, axes: Sequence[int | None], count: Value, batches_all: bool = False) -> Function:
    """Each array with a number in `axes` gains an axis there, of `count` items. All items share the other parameters.

    A result gains a leading axis if it differs between items, or if `batches_all`. The `return` lists which do.
    """
    copier, batched = Rewriter(), dict[Value, int]()
    for old, axis in zip(function.parameters, axes, strict=True):
        if axis is not None:
            copier.bind(old, Value(Memory(old.dtype, _inserted(old.shape, axis, count.size)), old.name))
            batched[copier[old]] = axis
    function = copier.run(function)
    body, item = function.body, new_axis(Range(0, count.size), "item")
    uniformity = Uniformity(body, [*batched, *(body.yielded if batches_all else ())], _has_rule)
    for op in body.walk():
        if op.name == "alloc" and op.result in uniformity.varying:
            op.result.type, batched[op.result] = Memory(op.result.dtype, (count.size, *op.result.shape)), 0
            if "filled" in op.attributes:
                op.attributes["filled"] *= count.size
        elif OPS[op.name].effect in (Effect.READ, Effect.WRITE) and op.operands[0] in uniformity.varying:
            _select_item(op, batched, item.position)
    body.ops[-1].attributes["batched"] = tuple(result in batched for result in body.yielded)
    function = rewrite_function(replace(function, sizes=[count, *function.sizes]), _Mapper(item, uniformity, body))
    verify(function, "batching")
    return function


def _inserted(items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position:])


def _select_item(access: Op, batched: Mapping[Value, int], item: Value) -> None:
    """Makes an access to one item's array address that item's part of the batch."""
    memory, attributes = access.operands[0], access.attributes
    if memory not in batched:
        message = f"the kernel writes `{memory.name}`, which all the items of a `vmap` share"
        raise ArgumentError(message, access.location, f"map over `{memory.name}` too, or return a new array")
    axis = batched[memory]
    if access.name in INDEXED:
        access.operands.insert(len(access.operands) - (memory.rank - 1) + axis, item)
        return
    attributes["origin"] = _inserted(access["origin"], axis, item.size)
    attributes["extent"] = _inserted(access["extent"], axis, None)
    if attributes.get("packed_axis", -1) >= axis:
        attributes["packed_axis"] += 1


def _has_rule(op: Op) -> bool:
    return OPS[op.name].elementwise or hasattr(_Mapper, f"_batch_{op.name}")


def _part(value: Value, item: LoopAxis) -> tuple[tuple[Size, ...], tuple[Size | None, ...]]:
    """The origin and extent of one item, in an array whose first axis is the batch."""
    return (item.position.size, *[0] * (value.rank - 1)), (None, *value.shape[1:])


class _Mapper(ArrayBatcher):
    """Copies code that reads and writes the item at one position, so that it does all the items."""

    def __init__(self, item: LoopAxis, uniformity: Uniformity, body: Block) -> None:
        super().__init__(item, 0, item.range.stop, set())
        self.item, self.uniformity, self.uses = item, uniformity, use_counts(body)

    def visit(self, op: Op) -> None:
        if run := self.uniformity.runs.get(op):
            if op is run[0]:
                self._in_grid(run)
        elif self.batched.isdisjoint(op.free_values()):
            Rewriter.visit(self, op)
        elif op.regions:
            self._in_lockstep(op)
        else:
            super().visit(op)
            if op.name in WINDOWED + INDEXED:
                self._keep_padding(op)

    def _keep_padding(self, old: Op) -> None:
        """No item is padding, so an access that was tested before the launch still is."""
        new = next(op for op in reversed(self.block.ops) if op.name in WINDOWED + INDEXED)
        new.attributes.pop("padded", None)
        if (padded := old.attributes.get("padded", False)) or new.name in INDEXED:
            new.attributes["padded"] = padded

    # Whole-array math

    def _unpacking(self, load: Op) -> dict[str, Any]:
        if "bits" not in load.attributes:
            return {}
        return {"dtype": load.result.dtype, "bits": load["bits"], "packed_axis": load["packed_axis"]}

    def _batch_slice(self, op: Op) -> Value:
        source, origin = op.operands[0], self.mapped(op["origin"])
        if not any(map(self.varies, origin)):
            return super()._batch_slice(op)
        shape, along = self._shape(op.result.shape), {axis: i for i, axis in enumerate(window_axes(op), 1)}
        rows = [self._counting(0, 0, shape)] if source in self.batched else []
        indices = [self._counting(start, along.get(axis), shape) for axis, start in enumerate(origin)]
        return gather(self, self[source], [*rows, *indices], shape)

    def _batch_reduce(self, op: Op) -> Value:
        reduced = super()._batch_reduce(op)
        self.block.ops[-1].attributes = op.attributes | self.block.ops[-1].attributes
        return reduced

    def _batch_topk(self, op: Op) -> list[Value]:
        return topk(self, self._tile(op.operands[0]), self.mapped(op["k"]), op["axis"] + 1, op["largest"])

    def _batch_dot(self, op: Op) -> Value:
        """The items' vectors become the rows of one matrix, if they all meet the same matrix."""
        a, b = op.multiplicands
        *batch, rows, columns = range(a.rank)
        outer = [axis + 1 for axis in batch]
        if op.accumulator:
            return super()._batch_dot(op)
        if b not in self.batched and a.shape[rows] == 1:
            product = self.dot(self.arrange(self[a], [*outer, 0, columns + 1]), self[b], **op.attributes)
            return self.arrange(product, [rows, *batch, None, columns])
        if a not in self.batched and b.shape[columns] == 1:
            transposed = self.arrange(self[a], [*batch, columns, rows])
            product = self.dot(self.arrange(self[b], [*outer, 0, rows + 1]), transposed, **op.attributes)
            return self.arrange(product, [rows, *batch, columns, None])
        return super()._batch_dot(op)

    def _batch_conv(self, op: Op) -> Value:
        """The items' images join the batch of images. With weights of their own, they take the formula's rules."""
        if in_roles(op, op.operands, op.result)[WEIGHT] in (op.result, *self.batched.intersection(op.operands)):
            builder = Rewriter()
            builder.location = op.location
            result = Formula(builder, op, Method()).result(op.operands, op.result.shape)
            self.visit_all(builder.block.ops)
            return self._tile(result)
        count, *rest = self.mapped(op.result.shape)
        operands = [self._joined(self[x]) if x in self.batched else self[x] for x in op.operands]
        images = self.value("conv", operands, Tensor(op.result.dtype, (self.rows * count, *rest)), **op.attributes)
        if count == 1:
            return self.arrange(images, [0, None, *range(1, images.rank)])
        return self.value("reshape", [images], Tensor(images.dtype, (self.rows, count, *rest)))

    def _joined(self, value: Value) -> Value:
        """With its first two axes as one."""
        _, count, *rest = value.shape
        if count == 1:
            return self.arrange(value, [0, *range(2, value.rank)])
        return self.value("reshape", [value], Tensor(value.dtype, (self.rows * count, *rest)))

    # Control flow

    def _in_lockstep(self, op: Op) -> None:
        """A loop or a branch that all the items take alike."""
        varying, is_loop = self.uniformity.varying, op.name == "for"

        def merged(olds: Sequence[Value]) -> list[Value]:
            return [self._tile(old) if result in varying else self[old] for old, result in zip(olds, op.results)]

        def bind_all(olds: Sequence[Value], news: Sequence[Value]) -> None:
            self.batched.update(varying.intersection(olds))
            for old, new in zip(olds, news):
                self.bind(old, new)

        self.location = op.location
        operands = merged(op.operands) if is_loop else [self[op.operands[0]]]
        axes, regions = [self.copy_axis(axis) for axis in op.axes], []
        olds = op.carried if is_loop else []
        bind_all(olds, [Value(initial.type, old.name) for initial, old in zip(operands, olds)])
        for region in op.regions:
            with self.inside(loop_body(axes, [self[old] for old in olds])) as body:
                self.visit_all(region.ops[:-1])
                self.add("yield", merged(region.yielded))
            regions.append(body)
        self.location = op.location
        attributes = {name: self.mapped(item) for name, item in op.attributes.items()}
        types = [value.type for value in regions[0].yielded]
        bind_all(op.results, self.add(op.name, operands, types, regions, **attributes).results)

    def _in_grid(self, run: list[Op]) -> None:
        """Runs the ops in a grid over the items. If they are a grid already, that gains an axis."""
        self.location = run[0].location
        item, whole = new_axis(self.item.range, "item"), Op("grid", [], {}, [], [Block(ops=run)])
        copier = _ItemCopier(self, item)
        copier.location = self.location
        for old in whole.free_values():
            new = item.position if old is self.item.position else self[old]
            is_part = old in self.batched and new is not item.position
            copier.bind(old, copier.load(new, *_part(new, item)) if is_part else new)
        is_grid = len(run) == 1 and run[0].name == "grid" and self.batched.isdisjoint(run[0].symbols())
        axes = [item, *map(copier.copy_axis, run[0].axes if is_grid else ())]
        copier.visit_all(run[0].body.ops if is_grid else run)
        outside, kept = self.uses - use_counts(whole.body), {}
        for old in (result for op in run for result in op.results if result in outside):
            if isinstance(old.type, Memory):
                self.bind(old, copier[old])
            else:
                kept[old] = memory = self.value("alloc", [], Memory(old.dtype, self._shape(old.shape)), fill=None)
                copier.store(memory, copier[old], *_part(memory, item))
        body = loop_body(axes)
        body.ops = copier.block.ops
        self.grid(axes, body)
        for old, memory in kept.items():
            memory.name = old.name
            self._bind_batched([old], [self.load(memory, [0] * memory.rank, memory.shape)])


class _ItemCopier(Rewriter):
    """Copies ops into the body of a grid over the items. A grid cannot allocate, so `outside` does that."""

    def __init__(self, outside: Rewriter, item: LoopAxis) -> None:
        super().__init__(sizes=outside.sizes)
        self.outside, self.item, self.defined = outside, item, set[Value]()

    def rewrite(self, op: Op) -> Sequence[Value]:
        self.defined.update(op.results)
        if op.name != "alloc":
            return self.copy(op)
        if not self.defined.isdisjoint(op.symbols()):
            hint = "work out the size before the loop or branch, or make the array there"
            raise CompileError("`vmap` cannot make room for an array whose size is worked out here", op.location, hint)
        memory = self.outside.value("alloc", [], self.type_of(op.result), fill=None)
        if op["fill"] is not None:
            filled = self.full(memory.shape[1:], self.const(op["fill"], memory.dtype))
            self.store(memory, filled, *_part(memory, self.item))
        return [memory]
