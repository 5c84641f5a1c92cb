"""Replaces the arithmetic that decodes a matmul's operand with a load from a view of the dense array.

Fusion then sees a plain matmul of arrays in memory, so it fuses the epilogue, and has no reason to store the operand.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Block, Function, Memory, Op, Shape, Tensor, Value
from tkdsl.ir.dtypes import DType, bfloat16, float32, uint8
from tkdsl.ir.encodings import UNORDERED
from tkdsl.ir.ops import replaced, source_shape, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, Symbol, divisor, symbols
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.gpu.encodings.matching import Factor, Match, Matcher, may_be_codes
from tkdsl.lowering.gpu.encodings.tensor_scales import scale_after_loops
from tkdsl.lowering.gpu.encodings.tracing import Element, Indices
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.rewriting import expand_ops

_INDEX_MAPS = ("arrange", "slice", "reshape", "take")


def view_encoded_operands(
    function: Function, assumptions: Assumptions, machine: Machine, decoded: Collection[int] = ()
) -> Function | None:
    """`decoded` has the numbers of the arrays that an earlier attempt could not leave to the tensor cores."""
    ops = list(function.body.walk())
    has_sparse = any("sparse" in op.attributes for op in ops)
    has_codes = machine.scaled_rate and any(x.rank and may_be_codes(x.dtype) for op in ops for x in op.results)
    if not ((has_sparse or has_codes) and any(op.name == "dot" for op in ops)):
        return None
    copy = Rewriter().run(function)
    viewer = _Viewer(copy, Sizing(copy, assumptions, machine.chip), machine, decoded)
    for statement in list(copy.body.ops):
        viewer.rewrite(statement)
    if not viewer.views:
        return None
    _leave_checks_to_matmuls(copy.body)
    scale_after_loops(copy, viewer.scaled)
    return copy


def _leave_checks_to_matmuls(body: Block) -> None:
    """A sparse MMA tests the positions as it reads them, so only those that something else expands need a check."""
    remove_dead_code(body)
    expanded = {x for op in body.walk() if "sparse" in op.attributes for x in _upstream(op.operands[0])}

    def is_needed(op: Op) -> bool:
        is_of_positions = op.name == "expect" and op["message"] == UNORDERED["message"]
        return not is_of_positions or not expanded.isdisjoint(_upstream(op.operands[0]))

    expand_ops(body, lambda op: [op] if is_needed(op) else [])
    remove_dead_code(body)


def _upstream(test: Value) -> set[Value]:
    return backward_slice([test], through=lambda op: op.name in ("eq", "lt", "arrange"), inputs=operands_of)


class _Viewer:
    """Edits the function in place."""

    def __init__(self, function: Function, sizing: Sizing, machine: Machine, decoded: Collection[int]) -> None:
        self.function, self.machine, self.decoded = function, machine, decoded
        self.matcher = Matcher(sizing)
        arrays = (*function.parameters, *(x for op in function.body.walk() for x in op.results))
        self.numbers = {array: i for i, array in enumerate(arrays)}
        self.statements = {op: i for i, statement in enumerate(function.body.ops) for op in statement.walk()}
        self.last_writes = {x: i for i, op in enumerate(function.body.ops) for x in written_memory(op)}
        self.outermost = set(function.body.defined())
        self.views: dict[tuple[object, ...], Value] = {}
        self.scaled: list[Op] = []  # the matmuls that have given up factors
        self.prologue = Builder()  # of the present statement

    def rewrite(self, statement: Op) -> None:
        body, self.prologue = self.function.body, Builder()
        self.prologue.location = statement.location
        expand_ops(block := Block(ops=[statement]), lambda op: self._matmul(op) if op.name == "dot" else [op])
        at = body.ops.index(statement)
        body.ops[at : at + 1] = [*self.prologue.block.ops, *block.ops]

    def _matmul(self, dot: Op) -> list[Op]:
        builder = Builder()
        builder.location = dot.location
        for side, operand in enumerate(dot.multiplicands):
            if viewed := self._viewed(builder, operand, operand.rank - 1 - side, is_sparse=True):
                dot.operands[side] = builder.cast(viewed, operand.dtype)
                return [*builder.block.ops, dot]
        if self.machine.scaled_rate and dot.result.dtype is float32 and not dot.accumulator:
            return self._scaled(builder, dot)
        return [dot]

    def _scaled(self, builder: Builder, dot: Op) -> list[Op]:
        found = []
        for side, operand in enumerate(dot.multiplicands):
            at, summed = _positions(operand.shape), operand.rank - 1 - side
            if not (matches := self._matches(operand, at, summed, is_sparse=False)):
                return [dot]
            found.append((operand, summed, at, matches[0]))
        if len({match.encoding.extra for *_, match in found}) > 1:
            return [dot]
        factors = [(x, self._factor(builder, x, at, k, dot)) for _, k, at, match in found for x in match.factors]
        viewed = [self._viewed(builder, operand, summed, is_sparse=False) for operand, summed, *_ in found]
        if not (viewed[0] and viewed[1] and all(tile for _, tile in factors)):
            return [dot]
        result = builder.dot(viewed[0], viewed[1], **{k: x for k, x in dot.attributes.items() if k != "precision"})
        assert result.producer
        if factors:
            self.scaled.append(result.producer)
        for factor, tile in factors:
            assert tile
            result = builder.elementwise("div" if factor.divides else "mul", result, tile)
        return [*builder.block.ops[:-1], replace(builder.block.ops[-1], results=dot.results)]

    def _factor(self, builder: Builder, factor: Factor, at: Sequence[Symbol], summed: int, dot: Op) -> Value | None:
        """It takes the shape of the result, whose other matrix axis stands where the operand's summed axis did."""
        array, indices, read = factor.element
        if read and ("bits" in read.attributes or not self._is_settled(factor.element)):
            return None
        tile = _window(builder, array, indices, at, dot.result.shape) if array.rank or read else array
        return tile and builder.cast(tile, float32)

    def _matches(self, value: Value, at: Sequence[Symbol], summed: int | None, is_sparse: bool) -> list[Match]:
        """Those whose arrays a later launch could read. Without `summed`, they may be encoded along any axis."""
        element = self.matcher.element(value, [0 if size == 1 else x.size for x, size in zip(at, value.shape)])
        positions = at if summed is None else [at[summed]]
        scaled = (match for position in positions for match in self.matcher.scaled(element, position))
        found = list(self.matcher.sparse(element) if is_sparse else scaled)
        if any(self.numbers.get(match.values.array) in self.decoded for match in found):
            return []
        found = list(filter(self._has_whole_bytes, found))
        along = (x for x in found if any(position in symbols(x.indices[x.axis]) for position in positions))
        return [match for match in along if self._is_settled(match.values) and self._is_settled(match.extra)]

    def _has_whole_bytes(self, match: Match) -> bool:
        """A view of fields that is cut short may end within a byte."""
        if match.encoding.values != "e2m1" or match.values.read:
            return True
        length = match.values.array.shape[match.axis]
        return divisor(length) % 2 == 0 or self.matcher.sizing.divides(2, length)

    def _is_settled(self, element: Element) -> bool:
        """Whether the array is memory that is not written again, or is computed outside any loop and can be stored."""
        array, read = element.array, element.read
        if read:
            is_filled = array in self.last_writes or array in self.function.parameters
            return is_filled and self.last_writes.get(array, -1) < self.statements.get(read, -1)
        return array in self.outermost and {x for n in array.shape for x in symbols(n)} <= set(self.function.sizes)

    def _viewed(self, builder: Builder, value: Value, summed: int | None, is_sparse: bool) -> Value | None:
        """Emits `value` as a window of a view. If it is none, it may be a reshape or a selection of one."""
        at, op = _positions(value.shape), value.producer
        matches = self._matches(value, at, summed, is_sparse)
        for match in matches if not is_sparse or self._has_sparse_mma(value.dtype) else ():
            if _window(Builder(), Value(self._type_of(match, value)), match.indices, at, value.shape):
                return _window(builder, self._view(match, value), match.indices, at, value.shape)
        if not (matches and op and op.name in (*_INDEX_MAPS, "cast")) or matches[0].factors:
            return None
        if not (source := self._viewed(builder, op.operands[0], None, is_sparse)):
            return None
        if op.name == "cast":
            return builder.cast(source, value.dtype) if is_sparse else source
        return builder.value(op.name, [source, *op.operands[1:]], Tensor(source.dtype, value.shape), **op.attributes)

    def _has_sparse_mma(self, dtype: DType) -> bool:
        if dtype.is_float8:
            return self.machine.float8
        return dtype.is_narrow_float or may_be_codes(dtype)

    def _type_of(self, match: Match, value: Value) -> Memory:
        array, _, read = match.values
        shape = source_shape(read) if read else array.shape
        if match.encoding.is_sparse:
            return Memory(value.dtype, replaced(shape, match.axis, 2 * shape[match.axis]), match.axis, True)
        return Memory(bfloat16, shape, match.axis, True)

    def _view(self, match: Match, value: Value) -> Value:
        key = match.values.array, match.extra.array, match.encoding, match.axis, match.casts
        if key not in self.views:
            builder = self.prologue
            fields = match.axis if match.encoding.values == "e2m1" else None
            arrays = [self._in_memory(match.values, match.casts, fields), self._in_memory(match.extra)]
            attributes = {"encoding": match.encoding, "axis": match.axis, "number": self.numbers[match.values.array]}
            view = self.views[key] = builder.value("dense_view", arrays, self._type_of(match, value), **attributes)
            if not any(array in self.last_writes or array.producer for array in arrays):
                self.function.body.ops.insert(0, builder.block.ops.pop())  # Then it holds up no deferred store.
            view.name = match.values.array.name
        return self.views[key]

    def _in_memory(self, element: Element, casts: Sequence[DType] = (), packed_axis: int | None = None) -> Value:
        """An array that the kernel computes is stored, still compressed."""
        array, builder = element.array, self.prologue
        if element.read and not casts:
            return array
        origin = [0] * array.rank
        computed = builder.load(array, origin, array.shape) if element.read else array
        for dtype in casts:
            computed = builder.cast(computed, dtype)
        computed = computed if packed_axis is None else _packed(builder, computed, packed_axis)
        memory = builder.value("alloc", [], Memory(computed.dtype, computed.shape), fill=None)
        builder.store(memory, computed, origin, computed.shape)
        memory.name = array.name
        return memory


def _packed(builder: Builder, codes: Value, axis: int) -> Value:
    """Two codes of 4 bits to a byte."""
    shape = replaced(codes.shape, axis, codes.shape[axis] // 2)
    split = (*shape[: axis + 1], 2, *shape[axis + 1 :])
    pairs = builder.value("reshape", [builder.cast(codes, uint8)], Tensor(uint8, split))
    extent = replaced(split, axis + 1, None)
    low, high = (builder.load(pairs, replaced([0] * len(split), axis + 1, i), extent) for i in (0, 1))
    low = builder.elementwise("and", low, builder.const(15, uint8))
    return builder.elementwise("or", low, builder.elementwise("shl", high, builder.const(4, uint8)))


def _positions(shape: Shape) -> list[Symbol]:
    return [Symbol("i", 0, size - 1) for size in shape]


def _window(builder: Builder, source: Value, indices: Indices, at: Sequence[Symbol], shape: Shape) -> Value | None:
    """Emits the array of this shape whose element `at` is that of `source` at `indices`, if a load can read it."""
    origin: list[Size] = []
    extent: list[Size | None] = []
    moving: list[int] = []
    for axis, run in itertools.groupby(range(source.rank), lambda i: _axis_in(indices[i], at)):
        own, lengths = zip(*((indices[i], source.shape[i]) for i in run))
        if axis is None:
            origin, extent = [*origin, *own], extent + [None] * len(own)
            continue
        moving.append(axis)
        if own[1:] and flatten(own, lengths) == at[axis].size and math.prod(lengths) == shape[axis]:  # merged axes
            origin, extent = origin + [0] * len(own), [*extent, *lengths]
        else:
            origin, extent = [*origin, own[0] - at[axis].size, *own[1:]], extent + [shape[axis]] * len(own)
    if len(set(moving)) < len(moving) or not all(isinstance(x, Value) for start in origin for x in symbols(start)):
        return None
    tile, merged = builder.load(source, origin, extent), tuple(shape[axis] for axis in moving)
    tile = tile if tile.shape == merged else builder.value("reshape", [tile], Tensor(tile.dtype, merged))
    return builder.arrange(tile, [moving.index(i) if i in moving else None for i in range(len(shape))], shape)


def _axis_in(index: Size, at: Sequence[Symbol]) -> int | None:
    return next((axis for axis, position in enumerate(at) if position in symbols(index)), None)
