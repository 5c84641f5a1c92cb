"""Evaluates sizes and masks at evenly spread sample points, so that work is counted without visiting each element.

A number here is a float, or an array with one float for each sample. NaN stands for a value that depends on data.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from tkdsl.ir import sizes
from tkdsl.ir.analysis.loop_lengths import WHILE_ITERATIONS, loaded_ranges
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, LoopAxis, Op, Shape, Value
from tkdsl.ir.dtypes import Kind
from tkdsl.ir.ops import ENDLESS, OPS, axis_map, replaced, window_axes
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.sizes import Size, Symbol

SAMPLES = 1024
LONGEST_MASK = 64  # ops in a chain; what a longer one computes counts as data
Point = tuple[Any, ...]  # a coordinate for each axis
_PRIMES = [n for n in range(2, 200) if all(n % d for d in range(2, n))]
_MOVES = ("arrange", "slice", "reshape", "concatenate")
_SIZE_OPERATORS: dict[str, Any] = {
    "min": lambda *parts: reduce(np.minimum, parts),
    "mul": np.multiply,
    "div": lambda a, b: np.where(b == 0, 0, a // np.where(b == 0, 1, b)),
}


@cache
def spread(dimension: int) -> Any:
    """One dimension of a low-discrepancy sequence in the unit cube."""
    return (0.5 + np.arange(SAMPLES) * math.sqrt(_PRIMES[dimension % len(_PRIMES)])) % 1


class Sampler:
    """Each sample is one iteration of every loop. An open tile is as small as it can be, so that it pads nothing."""

    def __init__(self, function: Function, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._loaded = loaded_ranges(function.body, assumptions)
        given = assumptions.known | assumptions.scalars
        self._scalars: dict[Symbol, Any] = {symbol: float(number) for symbol, number in given.items()}
        self._coordinates: dict[tuple[int, Size], Any] = {}
        self._evaluated: dict[tuple[Any, ...], tuple[Any, Point]] = {}  # holding the point keeps its `id`s in use
        self._depths: dict[Value, int] = {}  # of the values that positions decide, at least in part
        self.trips: dict[Value, Any] = {}  # by each loop's position
        for op, loops in function.body.walk_with_loops():
            for depth, axis in enumerate(op.axes, sum(len(loop.axes) for loop in loops)):
                self._enter(axis, spread(-1 - depth))
            if len(op.results) == 1:
                self._try_to_decide(op)

    def _enter(self, axis: LoopAxis, fractions: Any) -> None:
        span = axis.range
        start, step = self.measure(span.start), span.step or span.multiple_of
        length = WHILE_ITERATIONS if span.stop == ENDLESS else np.maximum(self.measure(span.stop) - start, 0)
        trips = self.trips[axis.position] = np.ceil(length / step)
        done = np.floor(fractions * trips) * step
        self._scalars[axis.position] = start + done
        if axis.tile_size:
            self._scalars[axis.tile_size] = length / np.maximum(trips, 1)

    def _try_to_decide(self, op: Op) -> None:
        depths = [self._depths.get(x, 0) for x in op.operands if self.is_positional(x)]
        if op.name in ("const", "index", "iota") or (depths and (op.name in _MOVES or OPS[op.name].elementwise)):
            self._depths[op.result] = depth = 1 + max(depths, default=0)
            if depth > LONGEST_MASK or np.isnan(self.at(op.result, self.points(op.result.shape))).all():
                del self._depths[op.result]

    def is_positional(self, value: Value) -> bool:
        """Whether some elements of `value` are known without any data, as those that a causal mask hides are."""
        return value in self._depths or value in self._scalars

    def measure(self, size: Size) -> Any:
        total: Any = float(sizes.constant(size))
        for atom, k in sizes.terms(size):
            if isinstance(atom, Symbol):
                total = total + k * self._symbol(atom)
            else:
                total = total + k * _SIZE_OPERATORS[atom.operator](*map(self.measure, atom.arguments))
        return total

    def _symbol(self, symbol: Symbol) -> Any:
        assert isinstance(symbol, Value)
        number = self.at(symbol, ())
        return float(self._assumptions.typical(symbol.size, self._loaded)) if np.isnan(number).any() else number

    def volume(self, shape: Sequence[Size]) -> Any:
        return math.prod(np.maximum(self.measure(size), 0) for size in shape)

    def points(self, shape: Shape) -> Point:
        for axis, size in enumerate(shape):
            if (axis, size) not in self._coordinates:
                self._coordinates[axis, size] = np.floor(spread(axis) * self.measure(size))
        return tuple(self._coordinates[key] for key in enumerate(shape))

    def flattened(self, point: Point, shape: Shape) -> Any:
        return sum(coordinate * self.volume(shape[axis + 1 :]) for axis, coordinate in enumerate(point))

    def reshaped(self, point: Point, before: Shape, after: Shape) -> Point:
        flat, steps = self.flattened(point, before), (self.volume(after[axis + 1 :]) for axis in range(len(after)))
        return tuple(np.floor(flat / step) % self.measure(size) for step, size in zip(steps, after))

    def starts(self, concatenate: Op) -> list[Any]:
        """Where each part begins."""
        lengths = (self.measure(part.shape[concatenate["axis"]]) for part in concatenate.operands)
        return list(itertools.accumulate(lengths, initial=0))

    def at(self, value: Value, point: Point) -> Any:
        if value not in self._depths or value in self._scalars or value.producer is None:
            return self._scalars.get(value, math.nan)
        point = point if value.rank else ()
        if (key := (value, *map(id, point))) not in self._evaluated:
            self._evaluated[key] = self._evaluate(value.producer, point), point
        return self._evaluated[key][0]

    def _evaluate(self, op: Op, point: Point) -> Any:
        source = op.operands[0] if op.operands else op.result
        match op.name:
            case "const":
                return float(op["value"])
            case "index":
                return self.measure(op["size"])
            case "iota":
                return self.measure(op["start"]) + point[0]
            case "arrange":
                return self.at(source, tuple(0 if axis is None else point[axis] for axis in axis_map(op)[0]))
            case "reshape":
                return self.at(source, self.reshaped(point, op.result.shape, source.shape))
            case "slice":
                offsets, origin = dict(zip(window_axes(op), point)), map(self.measure, op["origin"])
                return self.at(source, tuple(start + offsets.get(axis, 0) for axis, start in enumerate(origin)))
            case "concatenate":
                axis, joined = op["axis"], math.nan
                for part, start in zip(op.operands, self.starts(op)):
                    own = self.at(part, replaced(point, axis, point[axis] - start))
                    joined = np.where(point[axis] >= start, own, joined)  # type: ignore[assignment]
                return joined
        return _apply(op, [self.at(operand, point) for operand in op.operands])


def _apply(op: Op, numbers: Sequence[Any]) -> Any:
    """An elementwise op. Data is taken to be finite, and a scale positive."""
    first, last, kind = numbers[0], numbers[-1], op.result.dtype.kind
    if op.name == "where":
        return np.where(np.isnan(first) & (numbers[1] != last), math.nan, np.where(first, numbers[1], last))
    if op.name == "cast":
        return first if kind is Kind.FLOAT else np.trunc(first) if kind is Kind.INTEGER else np.sign(np.abs(first))
    if op.name not in ELEMENTWISE:
        return math.nan
    twin = {Kind.FLOAT: float, Kind.INTEGER: np.int64, Kind.BOOL: bool}[op.operands[0].dtype.kind]
    result = ELEMENTWISE[op.name].numpy(*(np.asarray(number).astype(twin) for number in numbers))
    if not np.any(unknown := np.isnan(first) | np.isnan(last)):
        return np.asarray(result, float)
    match op.name:
        case "mul" | "and":
            absorbing = np.where((first == 0) | (last == 0), 0, math.nan)
        case "div":
            absorbing = np.where((first == 0) | np.isinf(first), first, math.nan)
        case "add" | "sub":
            other = last if op.name == "add" else -last
            absorbing = np.where(np.isinf(first), first, np.where(np.isinf(other), other, math.nan))
        case "or" if kind is Kind.BOOL:
            absorbing = np.where((first == 1) | (last == 1), 1, math.nan)
        case _:
            absorbing = np.array(math.nan)
    return np.where(unknown, absorbing, result)
