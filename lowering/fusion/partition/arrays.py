"""Records a function's deferred arrays, and the buffers of those that have been materialized."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.analysis.index import affine_of
from tkdsl.ir.core import Function, Memory, Op, Value
from tkdsl.ir.ops import OPS, axis_map, window_axes, written_memory
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.fusion.loop_nests.indices import LONGEST_PACK, TINY
from tkdsl.lowering.fusion.loop_nests.reshapes import Groups, reshape_groups, shared_out
from tkdsl.lowering.fusion.sizing import Sizing

REDUCING_OPS = ("reduce", "dot", "scan")
EXCHANGES = ("exchange", "sort")  # A tile computes a block of these whole, and may read it at any positions.
INDEX_MAPS = ("arrange", "slice", "reshape")
MOVES = ("slice", "reshape", "concatenate", "gather", "take", "exchange")  # always deferred: they may fold into loads


def is_elementwise(op: Op) -> bool:
    return op.name in OPS and OPS[op.name].elementwise


def is_fusible(op: Op) -> bool:
    return is_elementwise(op) or op.name in (*REDUCING_OPS, *INDEX_MAPS, *MOVES, "load", "iota", "sort")


def counted_axis(index: Value, length: Size, sizing: Sizing) -> int | None:
    """If `index` is a broadcast `arange(length)`, returns the axis that it runs along."""
    broadcast = index.made_by("arrange")
    iota = (broadcast.operands[0] if broadcast else index).made_by("iota")
    if not iota or iota["start"] != 0 or not sizing.equal(iota.result.shape[0], length):
        return None
    return axis_map(broadcast)[0][0] if broadcast else 0


@functools.lru_cache(maxsize=256)
def _product(sizes: tuple[Size, ...]) -> Size:
    return math.prod(sizes)


class Dimension(NamedTuple):
    """One axis of an array. `sub_axes` are the lengths of the axes that a reshape merged into it."""

    sub_axes: tuple[Size, ...]
    varies: bool = True
    source: tuple[Value, int] | None = None  # the axis of memory that it first ran along
    is_row: bool = False  # the row axis of a narrow matmul, which needs a tile axis even for a single row
    is_packed: bool = False  # a few neighbours that a reshape split off the last axis, as packing and pooling do


@dataclass(frozen=True, eq=False)
class Output:
    """An array to compute: into `window`, or without one, into a tile.

    For a scatter, `value` is defined by a `placed` op on the scatter's value and indices, which say where it goes.
    For a check it is likewise defined on the check's operands, and `window` lies in memory that is never made.
    """

    value: Value
    window: Window | None
    op: Op  # the op that requested it

    @property
    def is_check(self) -> bool:
        return self.op.name == "expect"


class Arrays:
    """Fusible ops are only recorded here, as the `definitions` of their results, until something needs them."""

    def __init__(self, function: Function, sizing: Sizing) -> None:
        self.sizing = sizing
        self.written = written_memory(function.body)
        self.definitions: dict[Value, Op] = {}
        self.position: dict[Value, int] = {}
        self.stored: dict[Value, Window] = {}
        self.deferred: dict[Value, bool] = {}  # true of values that no emitted op defines
        self.positional: set[Value] = set()  # the values that depend only on positions and scalars
        self.volatile: set[Value] = set()  # computed from memory that may have changed since
        self._products: set[Value] = set()  # matmuls, and elementwise functions of them
        self._region_start = 0  # the position of the present region's first array
        self._groups: dict[Op, Groups] = {}
        self._dimensions: dict[Value, tuple[Dimension, ...]] = {}

    @contextmanager
    def region(self) -> Iterator[None]:
        """Opens a scope: the arrays that a region computes or stores are not available after it."""
        outer = self.stored, self.deferred, self._region_start
        self.stored, self.deferred, self._region_start = dict(self.stored), dict(self.deferred), len(self.position)
        yield
        self.stored, self.deferred, self._region_start = outer

    def define(self, op: Op, deferred: bool) -> None:
        value = op.result
        self.position[value] = len(self.position)
        self.deferred[value] = deferred
        self.definitions[value] = op
        self._dimensions[value] = tuple(self._derive_dimensions(op))
        arrays = [operand for operand in op.operands if operand.rank or isinstance(operand.type, Memory)]
        if any(operand in self.volatile or operand in self.written for operand in arrays):
            self.volatile.add(value)
        elif op.name not in (*REDUCING_OPS, *EXCHANGES) and self.positional.issuperset(arrays):
            self.positional.add(value)
        if op.name == "dot" or (is_elementwise(op) and not self._products.isdisjoint(arrays)):
            self._products.add(value)

    def is_hoisted_matmul(self, value: Value) -> bool:
        """Whether `value` comes from a matmul, and from outside the present loop or branch."""
        return value in self._products and self.position[value] < self._region_start

    def is_deferred(self, value: Value) -> bool:
        return self.deferred.get(value, False)

    def is_pending(self, value: Value) -> bool:
        return self.is_deferred(value) and value not in self.stored

    def upstream(self, roots: Iterable[Value], enter: Callable[[Value], bool] | None = None) -> list[Value]:
        """Returns the backward slice of `roots` through pending values, with the roots, in program order."""
        enter = enter or self.is_pending
        found = reachable(filter(enter, roots), lambda value: filter(enter, self.definitions[value].operands))
        return sorted(found, key=self.position.__getitem__)

    def with_inputs(self, roots: Collection[Value], enter: Callable[[Value], bool]) -> list[Value]:
        """Returns `roots`, and the operands of the pending values upstream of them that `enter` accepts."""
        inner = self.upstream(roots, lambda value: self.is_pending(value) and enter(value))
        return [*roots, *(operand for value in inner for operand in self.definitions[value].operands)]

    def reads(self, roots: Iterable[Value]) -> set[Value]:
        ops = (self.definitions[value] for value in self.upstream(roots))
        return {op.operands[0] for op in ops if op.name in ("load", "gather")}

    def has_reduction(self, value: Value) -> bool:
        """Whether a pending reduction, or an exchange, makes `value` costly to compute again."""
        seen, waiting = {value}, deque([value])
        while waiting:  # The search is breadth-first, so that it does not walk the whole of a long chain.
            if self.is_pending(source := waiting.popleft()):
                op = self.definitions[source]
                if op.name in (*REDUCING_OPS, *EXCHANGES):
                    return True
                waiting += (operand for operand in op.operands if operand not in seen)
                seen.update(op.operands)
        return False

    def has_op(self, value: Value, *names: str) -> bool:
        return any(self.definitions[source].name in names for source in self.upstream([value]))

    def concatenate_behind(self, value: Value) -> Op | None:
        """Returns the one `concatenate` that `value` is an elementwise function of, if there is one."""
        found = self.upstream([value], lambda x: self.is_pending(x) and x.shape == value.shape)
        ops = [self.definitions[x] for x in found]
        joins = [op for op in ops if op.name == "concatenate"]
        return joins[0] if len(joins) == 1 and all(map(is_elementwise, ops[ops.index(joins[0]) + 1 :])) else None

    def groups(self, reshape: Op) -> Groups:
        if reshape not in self._groups:
            self._groups[reshape] = reshape_groups(reshape.operands[0].shape, reshape.result.shape, self.sizing.equal)
        return self._groups[reshape]

    def shares(self, reshape: Op, before: range, after: range) -> list[tuple[Size, ...]] | None:
        """Returns the sub-axes of each axis that `reshape` splits a merged axis into, if tiles can follow the split."""
        dimensions, lengths = self.dimensions(reshape.operands[0]), [reshape.result.shape[axis] for axis in after]
        sub_axes = [length for axis in before for length in dimensions[axis].sub_axes if length != 1]
        shares = shared_out(sub_axes, lengths) if len(sub_axes) > 1 and lengths else None
        return shares if shares and self.sizing.equal(math.prod(shares[0]), lengths[0]) else None

    def dimensions(self, value: Value) -> tuple[Dimension, ...]:
        return self._dimensions.get(value) or tuple(Dimension((size,), size != 1) for size in value.shape)

    def varying_shape(self, value: Value) -> list[Size | None]:
        return [size if dimension.varies else None for size, dimension in zip(value.shape, self.dimensions(value))]

    def volume(self, value: Value) -> Size:
        return _product(tuple(size for size in self.varying_shape(value) if size is not None))

    def _derive_dimensions(self, op: Op) -> Iterator[Dimension]:
        shape, source = op.result.shape, op.operands[0] if op.operands else op.result
        if op.name == "load":
            yield from (Dimension((n,), True, (source, axis)) for n, axis in zip(shape, window_axes(op)))
        elif op.name == "slice":
            for size, axis in zip(shape, window_axes(op)):
                old = self.dimensions(source)[axis]
                is_merged = len(old.sub_axes) > 1
                whole = is_merged and op["origin"][axis] == 0 and self.sizing.equal(size, source.shape[axis])
                yield old if whole else Dimension((size,), old.varies, old.source)
        elif op.name in ("reshape", "exchange") and op.attributes.get("block"):
            yield from (self._cut_at_block(size, *part) for size, part in zip(shape, op["block"]))
        elif op.name == "reshape":
            for before, after in self.groups(op):
                old_ones = [self.dimensions(source)[axis] for axis in before]
                varies = any(old.varies for old in old_ones)
                sub_axes = tuple(sub for old in old_ones for sub in old.sub_axes if sub != 1)
                if after.stop == len(shape):
                    sub_axes = _without_tiny_end(sub_axes)
                merges = sum(shape[axis] != 1 for axis in after) == 1
                shares = None if merges else self.shares(op, before, after)
                for i, size in enumerate(shape[axis] for axis in after):
                    own = sub_axes if merges and sub_axes and size != 1 else shares[i] if shares else (size,)
                    is_packed = not merges and after[i] == len(shape) - 1 and size in range(2, LONGEST_PACK + 1)
                    yield Dimension(own, varies and size != 1, is_packed=is_packed)
        elif op.name == "iota":
            yield Dimension(shape, shape != (1,))
        else:
            merged = [Dimension((size,), False) for size in shape]
            for old, target in self._inherited(op):
                if target is not None:
                    new = merged[target]
                    sub_axes = max(new.sub_axes, old.sub_axes, key=len)
                    varies, is_row = new.varies or old.varies, new.is_row or old.is_row
                    is_packed = new.is_packed or old.is_packed
                    merged[target] = Dimension(sub_axes, varies, new.source or old.source, is_row, is_packed)
            if op.name == "dot" and source.dtype.itemsize < 4 and merged[-2].varies:
                merged[-2] = merged[-2]._replace(is_row=True)
            if op.name == "take":
                for axis, dimension in self._strided(op):
                    merged[axis] = dimension
            if op.name in ("scan", "sort", "concatenate"):
                size = shape[op["axis"]]
                merged[op["axis"]] = Dimension((size,), size != 1, merged[op["axis"]].source)
            yield from merged

    def _cut_at_block(self, size: Size, count: Size, stride: int) -> Dimension:
        """Splits an axis where an exchange's block begins and ends, so that a tile can hold just the block whole."""
        if count in (1, size) or not self.sizing.equal(size // (count * stride) * count * stride, size):
            return Dimension((size,), size != 1)
        return Dimension(tuple(n for n in (size // (count * stride), count, stride) if n != 1))

    def _strided(self, take: Op) -> Iterator[tuple[int, Dimension]]:
        """Yields the axes that step through a merged axis. They keep its groups, and so the groups' reductions."""
        for old, index in zip(self.dimensions(take.operands[0]), indices_of(take)):
            *groups, last = old.sub_axes
            line = affine_of(index) if groups and isinstance(last, int) else None
            if line and len(line.slopes) == 1:
                ((axis, step),) = line.slopes.items()
                sub_axes = (*groups, last // step)
                is_even = step > 1 and last % step == 0 and line.base in range(step)
                if is_even and self.sizing.equal(math.prod(sub_axes), take.result.shape[axis]):
                    yield axis, Dimension(tuple(n for n in sub_axes if n != 1) or (1,), old.varies)

    def _inherited(self, op: Op) -> Iterator[tuple[Dimension, int | None]]:
        """Yields the axes of the operands, each with the axis of the result that it becomes."""
        operands = op.operands
        if op.name in ("gather", "take"):
            source, operands = op.operands[0], indices_of(op)
            for axis, (old, index) in enumerate(zip(self.dimensions(source), operands)):
                old = old._replace(source=(source, axis)) if op.name == "gather" else old
                yield old, counted_axis(index, source.shape[axis], self.sizing)
        has_map = op.name in OPS and OPS[op.name].axes
        for operand, targets in zip(operands, axis_map(op) if has_map else [range(x.rank) for x in operands]):
            yield from zip(self.dimensions(operand), targets)


def _without_tiny_end(sub_axes: tuple[Size, ...]) -> tuple[Size, ...]:
    """Merges tiny trailing sub-axes, such as interleaved pairs, so that tiles run along whole rows in memory order."""
    while len(sub_axes) > 1 and isinstance(sub_axes[-1], int) and sub_axes[-1] <= TINY:
        sub_axes = (*sub_axes[:-2], sub_axes[-2] * sub_axes[-1])
    return sub_axes
