"""Slices, reshapes and joins of computed tiles, and printed tiles, all become `take`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Function, Op, Range, Shape, Value
from tkdsl.ir.indexed import gather
from tkdsl.ir.ops import window_axes
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size


def expand_to_takes(function: Function) -> Function:
    """For a prepared function, in which these ops remain only where nothing cheaper was found."""
    return _Expander().run(function)


class _Expander(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        operands = [self[value] for value in op.operands]
        if op.name == "slice":
            return [self._slice(op, operands[0], self.mapped(op.result.shape))]
        if op.name == "reshape":
            return [self._reshape(operands[0], self.mapped(op.result.shape))]
        if op.name == "concatenate":
            return [self._concatenate(operands, op["axis"], self.mapped(op.result.shape))]
        if op.name == "print" and any(value.rank for value in operands):
            for text, value in zip(op["parts"], operands):
                self._print(text, value, [])
            self.add("print", parts=op["parts"][-1:])
            return []
        return self.copy(op)

    def _positions(self, shape: Shape, axis: int, start: Size = 0) -> Value:
        return self.arrange(self.iota(start, shape[axis]), [0 if i == axis else None for i in range(len(shape))], shape)

    def _slice(self, op: Op, source: Value, shape: Shape) -> Value:
        origin, axes = self.mapped(op["origin"]), window_axes(op)
        if shape == source.shape and not any(origin):
            return source
        indices = [
            self._positions(shape, axes.index(axis), start) if axis in axes else self.index(start)
            for axis, start in enumerate(origin)
        ]
        return gather(self, source, indices, shape, padded=True)

    def _reshape(self, source: Value, shape: Shape) -> Value:
        flat = self.index(0)
        for axis in range(len(shape)):
            step = self.index(math.prod(shape[axis + 1 :]))
            flat = self.elementwise("add", flat, self.elementwise("mul", self._positions(shape, axis), step))
        indices = []
        for axis, size in enumerate(source.shape):
            index = self.elementwise("floordiv", flat, self.index(math.prod(source.shape[axis + 1 :])))
            indices.append(self.elementwise("mod", index, self.index(size)) if axis else index)
        return gather(self, source, indices, shape)

    def _concatenate(self, parts: Sequence[Value], axis: int, shape: Shape) -> Value:
        joined = None
        start: Size = 0
        for part in parts:
            indices = [self._positions(shape, i, -start if i == axis else 0) for i in range(len(shape))]
            moved = gather(self, part, indices, shape, padded=True)
            earlier = self.elementwise("lt", indices[axis], self.index(0))
            joined = self.elementwise("where", earlier, joined, moved) if joined else moved
            start += part.shape[axis]
        assert joined is not None
        return joined

    def _print(self, before: str, value: Value, position: list[Value]) -> None:
        """Nested lists, one element at a time."""
        if len(position) == value.rank:
            self.add("print", [gather(self, value, position, ()) if position else value], parts=(before, ""))
            return
        self.add("print", parts=(before + "[",))
        axis = new_axis(Range(0, value.shape[len(position)]))
        with self.inside(loop_body([axis])) as body:
            comma = Op("print", [], {"parts": (", ",)}, [], location=self.location)
            self.when(self.elementwise("lt", self.index(0), self.index(axis.position.size)), [comma])
            self._print("", value, [*position, self.index(axis.position.size)])
            self.add("yield")
        self.loop(axis, [], body)
        self.add("print", parts=("]",))
