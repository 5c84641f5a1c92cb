"""The arrays of a function that have not been computed yet, and where those that have been are kept."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.ops import OPS, axis_map, window_axes, written_memory
from tkdsl.ir.sizes import Size
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.fusion.indices import reshape_groups
from tkdsl.lowering.fusion.sizing import Sizing

FOLDS = ("reduce", "dot")
INDEX_MAPS = ("arrange", "slice", "reshape")
_OTHERS = ("load", "iota", "concatenate")


def is_fusible(op: Op) -> bool:
    return OPS[op.name].elementwise or op.name in (*FOLDS, *INDEX_MAPS, *_OTHERS)


@functools.lru_cache(maxsize=256)
def _product(sizes: tuple[Size, ...]) -> Size:
    return math.prod(sizes)


class Dimension(NamedTuple):
    """One axis of an array. `digits` are the lengths of the axes that a reshape merged into it."""

    digits: tuple[Size, ...]
    varies: bool = True
    source: tuple[Value, int] | None = None  # the axis of memory that it first ran along
    is_row: bool = False  # of a 16-bit product, which needs a tile axis there even for a single row


@dataclass(frozen=True, eq=False)
class Output:
    """An array to compute: into `window`, or without one, into a tile."""

    value: Value
    window: Window | None
    op: Op  # that asked for it


class Arrays:
    """Fusible ops are only recorded here, as the `definitions` of their results, until something needs them."""

    def __init__(self, function: Function, sizing: Sizing) -> None:
        self.sizing = sizing
        self.written = written_memory(function.body)
        self.definitions: dict[Value, Op] = {}
        self.position: dict[Value, int] = {}
        self.stored: dict[Value, Window] = {}
        self.deferred: dict[Value, bool] = {}  # true of values that no emitted op defines
        self._dimensions: dict[Value, tuple[Dimension, ...]] = {}

    @contextmanager
    def region(self) -> Iterator[None]:
        """What a region computes is not there after it."""
        outer = self.stored, self.deferred
        self.stored, self.deferred = dict(self.stored), dict(self.deferred)
        yield
        self.stored, self.deferred = outer

    def define(self, op: Op, deferred: bool) -> None:
        value = op.result
        self.position[value] = len(self.position)
        self.deferred[value] = deferred
        if deferred or op.name != "load" or op.operands[0] not in self.written:  # it can be worked out again
            self.definitions[value] = op
            self._dimensions[value] = tuple(self._derive_dimensions(op))

    def is_deferred(self, value: Value) -> bool:
        return self.deferred.get(value, False)

    def is_pending(self, value: Value) -> bool:
        return self.is_deferred(value) and value not in self.stored

    def upstream(self, roots: Iterable[Value], enter: Callable[[Value], bool] | None = None) -> list[Value]:
        """The pending values that `roots` are computed from, themselves included, in program order."""
        enter = enter or self.is_pending
        found: dict[Value, None] = {}
        stack = list(roots)
        while stack:
            if (value := stack.pop()) not in found and enter(value):
                found[value] = None
                stack += self.definitions[value].operands
        return sorted(found, key=self.position.__getitem__)

    def reads(self, roots: Iterable[Value]) -> set[Value]:
        ops = (self.definitions[value] for value in self.upstream(roots))
        return {op.operands[0] for op in ops if op.name == "load"}

    def has_folds(self, value: Value) -> bool:
        return any(self.definitions[source].name in FOLDS for source in self.upstream([value]))

    def dimensions(self, value: Value) -> tuple[Dimension, ...]:
        return self._dimensions.get(value) or tuple(Dimension((size,), size != 1) for size in value.shape)

    def varying_shape(self, value: Value) -> list[Size | None]:
        return [size if dimension.varies else None for size, dimension in zip(value.shape, self.dimensions(value))]

    def volume(self, value: Value) -> Size:
        return _product(tuple(size for size in self.varying_shape(value) if size is not None))

    def is_huge(self, value: Value) -> bool:
        return self.sizing.is_huge(self.volume(value) * value.dtype.itemsize)

    def _derive_dimensions(self, op: Op) -> Iterator[Dimension]:
        shape, source = op.result.shape, op.operands[0] if op.operands else op.result
        if op.name == "load":
            yield from (Dimension((n,), True, (source, axis)) for n, axis in zip(shape, window_axes(op)))
        elif op.name == "slice":
            for size, axis in zip(shape, window_axes(op)):
                old = self.dimensions(source)[axis]
                whole = len(old.digits) > 1 and op["origin"][axis] == 0 and self.sizing.equal(size, source.shape[axis])
                yield old if whole else Dimension((size,), old.varies, old.source)
        elif op.name == "reshape":
            for before, after in reshape_groups(source.shape, shape):
                old_ones = [self.dimensions(source)[axis] for axis in before]
                varies = any(old.varies for old in old_ones)
                digits = tuple(digit for old in old_ones for digit in old.digits if digit != 1)
                merges = sum(shape[axis] != 1 for axis in after) == 1
                for size in (shape[axis] for axis in after):
                    yield Dimension(digits if merges and digits and size != 1 else (size,), varies and size != 1)
        elif OPS[op.name].axes:
            merged = [Dimension((size,), False) for size in shape]
            for operand, targets in zip(op.operands, axis_map(op)):
                for old, target in zip(self.dimensions(operand), targets):
                    if target is not None:
                        new = merged[target]
                        digits = max(new.digits, old.digits, key=len)
                        varies, is_row = new.varies or old.varies, new.is_row or old.is_row
                        merged[target] = Dimension(digits, varies, new.source or old.source, is_row)
            if op.name == "dot" and source.dtype.is_narrow_float and merged[-2].varies:
                merged[-2] = merged[-2]._replace(is_row=True)
            yield from merged
        else:
            yield from (Dimension((size,), size != 1) for size in shape)
