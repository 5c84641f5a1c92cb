"""Computes the elements of values at one position of a loop nest, through every op that is not held in memory."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tkdsl.backends.cpu.arithmetic import apply
from tkdsl.backends.cpu.conversions import cast, constant
from tkdsl.backends.cpu.llvm_ir import Index, Register
from tkdsl.backends.cpu.scope import Scope
from tkdsl.backends.cpu.windows import Lanes
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import int64


class Place(NamedTuple):
    """One element of a value or, along `axis`, a vector of them."""

    position: tuple[Index, ...] = ()
    axis: int | None = None

    def moved(self, axis: int, at: Index) -> Place:
        return Place((*self.position[:axis], at, *self.position[axis + 1 :]), self.axis)


class Elements:
    """A result is a scalar wherever all its lanes agree. `fusible` products may join the sum that they feed."""

    def __init__(self, scope: Scope, lanes: Lanes, fusible: Collection[Value] = ()) -> None:
        self.scope = scope
        self.code = scope.code
        self.lanes = lanes
        self.fusible = fusible
        self.known: dict[tuple[Value, Place], Register] = {}

    def __call__(self, value: Value, place: Place) -> Register:
        place = place if value.rank else Place()
        if value in self.scope.scalars:
            return self.scope.scalars[value]
        if (value, place) not in self.known:
            if value in self.scope.windows:
                self.known[value, place] = self.scope.windows[value].read(*place, self.lanes)
            else:
                assert value.producer is not None
                self.compute(value.producer, place)
        return self.known[value, place]

    def compute(self, op: Op, place: Place) -> Register:
        result: Register = getattr(self, f"_{op.name}", self._arithmetic)(op, place)
        self.known[op.result, place] = result
        return result

    def _arithmetic(self, op: Op, place: Place) -> Register:
        if op.name in ("add", "sub"):
            for side, operand in enumerate(op.operands):
                if operand in self.fusible and operand.producer and operand.rank:
                    a, b, c = (self(x, place) for x in (*operand.producer.operands, op.operands[1 - side]))
                    a, c = (a, c) if op.name == "add" else (-a, c) if side else (a, -c)
                    return self.code.intrinsic("fmuladd", a, b, c)
        return apply(op.name, op.operands[0].dtype, *(self(operand, place) for operand in op.operands))

    def _const(self, op: Op, place: Place) -> Register:
        return constant(self.code, op["value"], op.result.dtype)

    def _index(self, op: Op, place: Place) -> Register:
        return cast(self.code.index(self.scope.size(op["size"])), int64, op.result.dtype)

    def _iota(self, op: Op, place: Place) -> Register:
        first = cast(self.code.index(self.scope.size(op["start"]) + place.position[0]), int64, op.result.dtype)
        return first if place.axis is None else self.code.numbers(first.element, range(self.lanes.width)) + first

    def _cast(self, op: Op, place: Place) -> Register:
        return cast(self(op.operands[0], place), op.operands[0].dtype, op.result.dtype)

    def _where(self, op: Op, place: Place) -> Register:
        return self.code.select(*(self(operand, place) for operand in op.operands))

    def _arrange(self, op: Op, place: Place) -> Register:
        source, axes = op.operands[0], op["axes"]
        position = tuple(place.position[axes.index(axis)] if axis in axes else 0 for axis in range(source.rank))
        return self(source, Place(position, None if place.axis is None else axes[place.axis]))

    def _mask(self, op: Op, place: Place) -> Register:
        left = self.code.index(self.scope.size(op["extent"]) - place.position[op["axis"]])
        is_real = self.lanes.below(left) if place.axis == op["axis"] else left > 0
        return self.code.select(is_real, self(op.operands[0], place), constant(self.code, op["fill"], op.result.dtype))

    def _group(self, op: Op, place: Place) -> Register:
        """Words of neighbouring elements, low bits first, with zeros past the depth."""
        code, source, axis = self.code, op.operands[0], op["axis"]
        count, (depth,) = 4 // source.dtype.itemsize, self.scope.extents(op["depth"], [source.shape[axis]])
        first = code.index(place.position[axis] * count)
        if place.axis == axis:
            lanes = Lanes(self.lanes.width * count, depth - first)
            parts = Elements(self.scope, lanes)(source, place.moved(axis, first))
            return code.select(lanes.mask(code), parts, 0).bitcast("i32", self.lanes.width)
        word = code.constant("i32", 0)
        for i in range(count):
            part = self(source, place.moved(axis, code.least(first + i, depth - 1)))
            word |= code.select(first + i < depth, part, 0).convert("zext", "i32") << 32 // count * i
        return word
