"""Forward error analysis: runs the unfused program on intervals, for float64 results and elementwise tolerances.

The interpreter has already checked the run's accesses, so nothing here does.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tkdsl.backends.interface import View
from tkdsl.ir import sizes
from tkdsl.ir.core import Block, Function, LoopAxis, Op, Value
from tkdsl.ir.dtypes import DType, bfloat16, int64
from tkdsl.ir.ops import is_guarded, meaning_of, unpacked
from tkdsl.ir.ops.elementwise import ELEMENTWISE
from tkdsl.ir.ops.gather_scatter import SWAPS, fetches, inside, picked, update_in_turn, updates_of
from tkdsl.ir.ops.scans import Step
from tkdsl.lowering.convolution.expansion import plain_convolutions
from tkdsl.testing import interval_arithmetic as intervals
from tkdsl.testing.hazards import Hazard, find_hazard
from tkdsl.testing.interval_arithmetic import Array, Interval

TF32_ERROR = 2.0**-9  # both operands are cut to 10 bits
FLOAT8_ERROR = 2.0**-12  # Hopper sums their products in about 14 bits


class Undecided(Exception):
    """Rounding may change which way the program goes, so nothing can be said of its results."""


class Store:
    """An array in memory. Atomic sums may come in any order, so their error is worked out from all their terms."""

    def __init__(self, middle: Array, dtype: DType) -> None:
        self.dtype, self.middle, self.radius = dtype, middle, np.zeros(middle.shape)
        self.terms: Array | None = None
        self.is_exact = self.is_whole = True

    def settle(self) -> Interval:
        if self.terms is not None:
            error = intervals.summing_error(self.terms, self.mass, self.dtype, self.is_whole) * (self.terms > 0)
            self.radius = np.array(intervals.settled(self.middle, self.radius, error, self.dtype, self.mass).spread)
            self.terms, self.is_exact = None, False
        return Interval(self.middle, None if self.is_exact else self.radius)

    def write(self, place: Any, x: Interval) -> None:
        self.settle()
        self.middle[place], self.radius[place] = x.middle, x.spread
        self.is_exact &= x.radius is None

    def combine(self, name: str, place: tuple[Array, ...], x: Interval) -> None:
        def at(ufunc: Any, array: Array, values: Any) -> None:
            ufunc.at(array[None], (np.zeros(len(x.middle), int), *place), values)

        if name == "add" and self.dtype.is_float:
            if self.terms is None:
                self.terms, self.mass = np.zeros(self.middle.shape), np.array(intervals.sizes_of(self.middle))
                self.is_whole = intervals.is_whole(Interval(self.middle, self.radius))
            at(np.add, self.terms, 1)
            at(np.add, self.mass, intervals.sizes_of(x.middle))
            self.is_whole &= intervals.is_whole(x)
        at(ELEMENTWISE[name].numpy, self.middle, x.middle)
        at(np.add if name == "add" else np.maximum, self.radius, x.spread)
        self.is_exact &= x.radius is None


class IntervalRun:
    """With `literal`, each hazard's operands are as the program's dtype would hold them."""

    def __init__(self, function: Function, given: Mapping[Value, Any], literal: bool = False, wider: Any = ()) -> None:
        self.literal, function = literal, plain_convolutions(function)
        self.wider: dict[DType, DType] = dict(wider)
        self.hazards: dict[Op, Hazard] = {}
        self.has_doubts = False  # whether a comparison or a conversion to integers might have gone otherwise
        self.symbols = {symbol for op in function.body.walk() for symbol in op.symbols()}
        self.numbers: dict[Value, int] = {}
        self.values: dict[Value, Any] = {}
        self.visits: dict[Value, Array] | None = None  # how often the running grid updates each element atomically
        self.is_counting = False
        for value, item in given.items():
            dtype = self._held(value.dtype)
            x = intervals.exact(item.numpy() if isinstance(item, View) else item, dtype)
            self._set([value], [Store(x.middle, dtype) if isinstance(item, View) else x])
        with np.errstate(all="ignore"):
            self.results: list[Interval] = [store.settle() for store in self._run(function.body)]

    def final(self, parameter: Value) -> Interval:
        with np.errstate(all="ignore"):
            x: Interval = self.values[parameter].settle()
        return x

    def _held(self, dtype: DType) -> DType:
        """The dtype that this run computes in, where the program says `dtype`."""
        return self.wider.get(dtype, dtype)

    def _set(self, values: Sequence[Value], items: Sequence[Any]) -> None:
        for value, item in zip(values, items):
            self.values[value] = item
            if value in self.symbols:
                self.numbers[value] = _decided(item)

    def _measure(self, size: sizes.Size) -> int:
        return sizes.evaluate(size, self.numbers)

    def _run(self, block: Block) -> list[Any]:
        for op in block.ops:
            if op.name not in ("yield", "return", "print", "assert", "expect"):
                made = getattr(self, f"_do_{op.name}", self._do_pure)(op, *(self.values[x] for x in op.operands))
                self._set(op.results, made if isinstance(made, list) else [made])
        return [self.values[value] for value in block.yielded] if block.ops[-1:] and not block.ops[-1].results else []

    def _do_pure(self, op: Op, *operands: Interval) -> Interval:
        if op.name in ELEMENTWISE or op.name in ("cast", "bitcast", "where", "const"):
            if hazard := find_hazard(op, operands):
                self.hazards.setdefault(op, hazard)
                operands = tuple(hazard.operands) if self.literal else operands
            sources = [value.dtype for value in op.operands]
            step = Step(op.name, op.result.dtype, value=op.attributes.get("value"))
            return self._pointwise(step, operands, sources, 1)
        meaning = meaning_of(op.name)  # it only moves elements about, or makes integers
        middle = np.asarray(meaning(op, self._measure, *(operand.middle for operand in operands)))
        if all(operand.radius is None for operand in operands):
            return Interval(middle)
        return Interval(middle, np.asarray(meaning(op, self._measure, *(operand.spread for operand in operands))))

    def _pointwise(
        self, step: Step, operands: Sequence[Interval], sources: Sequence[DType], roundings: float
    ) -> Interval:
        if step.name == "const":
            return intervals.constant(step.value, step.dtype)
        if step.name == "where":
            return intervals.where(*operands)
        if step.name in ("cast", "bitcast"):
            x = (intervals.cast if step.name == "cast" else intervals.bitcast)(operands[0], sources[0], step.dtype)
        else:
            x = intervals.elementwise(step.name, step.dtype, operands, roundings)
        if step.dtype.is_float and step.name not in ("floor", "ceil", "round", "floordiv", "mod"):
            return x
        self.has_doubts |= not x.is_exact
        return Interval(x.middle) if x.is_exact else x

    def _do_with_gradient(self, op: Op, x: Interval, like: Interval) -> Interval:
        return x

    def _do_reduce(self, op: Op, x: Interval) -> Interval:
        return intervals.reduce(op["kind"], x, op["axes"], self._held(op.result.dtype))

    def _do_dot(self, op: Op, a: Interval, b: Interval, addend: Interval | None = None) -> Interval:
        by_precision = {"tf32": TF32_ERROR, "tf32x3": TF32_ERROR**2}.get(op.attributes.get("precision", ""), 0)
        dtype, result = self._held(op.operands[0].dtype), self._held(op.result.dtype)
        made = intervals.matmul(a, b, result, FLOAT8_ERROR if dtype.is_float8 else by_precision, dtype is bfloat16)
        return made if addend is None else intervals.elementwise("add", result, [made, addend])

    def _do_scan(self, op: Op, *arrays: Interval) -> list[Interval]:
        """As a tree, whose few roundings stand for the many of a scan that goes one element at a time."""
        axis, combiner = op["axis"], op["combine"]
        totals = [Interval(*(np.array(np.moveaxis(part, axis, 0)) for part in (x.middle, x.spread))) for x in arrays]
        length = len(totals[0].middle)
        dtypes = [value.dtype for value in op.operands] * 2 + [step.dtype for step in combiner.steps]

        def make(step: Step, operands: list[Interval]) -> Interval:
            return self._pointwise(step, operands, [dtypes[slot] for slot in step.operands], 2 + length / 4)

        for shift in (1 << bit for bit in range(max(length - 1, 0).bit_length())):
            earlier, later = ([x.at(part) for x in totals] for part in (np.s_[:-shift], np.s_[shift:]))
            for (middle, radius), part in zip(totals, combiner.apply(earlier, later, make)):
                middle[shift:], radius[shift:] = part.middle, part.spread  # type: ignore[index]
        return [Interval(np.moveaxis(x.middle, 0, axis), np.moveaxis(x.spread, 0, axis)) for x in totals]

    def _do_topk(self, op: Op, x: Interval) -> list[Interval]:
        values, order = meaning_of("topk")(op, self._measure, x.middle)
        if x.is_exact:
            return [Interval(values), Interval(order)]
        places = np.arange(order.shape[op["axis"]])
        ranked = intervals.ranked_radius(x, op["axis"])
        radius, is_contested = (np.take(part, ~places if op["largest"] else places, op["axis"]) for part in ranked)
        self.has_doubts |= bool(is_contested.any())
        return [Interval(values, radius), Interval(order, np.where(is_contested, np.inf, 0))]

    def _do_alloc(self, op: Op) -> Store:
        dtype = self._held(op.result.dtype)
        store = Store(intervals.exact(np.zeros([*map(self._measure, op.result.shape)]), dtype).middle, dtype)
        if op["fill"]:
            store.write(..., intervals.constant(op["fill"], dtype))
        return store

    def _window(self, op: Op, shape: Sequence[int]) -> tuple[Any, ...] | None:
        """As an index, or None if some of it lies outside."""
        window: list[Any] = []
        for start, extent, size in zip(map(self._measure, op["origin"]), op["extent"], shape):
            stop = start + (1 if extent is None else max(self._measure(extent), 0))
            if start < 0 or stop > size:
                return None
            window.append(start if extent is None else slice(start, stop))
        return (*window, ...)

    def _window_indices(self, op: Op, shape: Sequence[int]) -> list[Interval]:
        along = iter(np.indices(shape, sparse=True))
        pairs = zip(map(self._measure, op["origin"]), op["extent"])
        return [intervals.exact(start if extent is None else start + next(along), int64) for start, extent in pairs]

    def _do_load(self, op: Op, source: Store | Interval) -> Interval:
        x = source.settle() if isinstance(source, Store) else source
        if "bits" in op.attributes:
            x = _unpacked(x, op)
        if window := self._window(op, x.middle.shape):
            return x.at(window)
        return self._do_gather(op, x, *self._window_indices(op, [*map(self._measure, op.result.shape)]))

    _do_slice = _do_load

    def _do_gather(self, op: Op, source: Store | Interval, *indices: Interval) -> Interval:
        x = source.settle() if isinstance(source, Store) else source
        where, shape = [index.middle for index in indices], [*map(self._measure, op.result.shape)]
        middle = picked(x.middle, where, x.middle.shape, shape)
        if all(part.radius is None for part in (x, *indices)):
            return Interval(middle)
        doubt = functools.reduce(np.add, (index.spread for index in indices), np.zeros(shape))
        return Interval(middle, np.where(doubt > 0, np.inf, picked(x.spread, where, x.middle.shape, shape)))

    _do_take = _do_gather

    def _do_store(self, op: Op, store: Store, x: Interval) -> None:
        if window := self._window(op, store.middle.shape):
            store.write(window, x)
        else:
            self._do_scatter(op, store, x, *self._window_indices(op, x.middle.shape))

    def _do_scatter(self, op: Op, store: Store, x: Interval, *indices: Interval) -> Interval | None:
        if op.results:
            return self._fetch_and_update(op, store, [x, *indices])
        valid = inside([index.middle for index in indices], store.middle.shape, x.middle.shape)
        place = tuple(np.broadcast_to(index.middle, valid.shape)[valid] for index in indices)
        if valid.any():
            self._write(op, store, place, x.at(valid))
        if not all(index.is_exact for index in indices):
            store.radius[...], store.is_exact = np.inf, False
        return None

    def _fetch_and_update(self, op: Op, store: Store, operands: Sequence[Interval]) -> Interval:
        """What an update finds is unknown if another may come before or after it, and so is what a swap leaves."""
        count, shape, combine = len(updates_of(op)), operands[0].middle.shape, op["combine"]
        valid = inside([index.middle for index in operands[count:]], store.middle.shape, shape)
        first = np.zeros(np.count_nonzero(valid), int)  # an index for a new axis, since the array may have none
        place = (first, *(np.broadcast_to(index.middle, shape)[valid] for index in operands[count:]))
        updates, before = [x.at(valid) for x in operands[:count]], store.settle()
        visits = (self.visits or {}).get(op.operands[0], np.zeros(store.middle.shape))
        if self.visits is None or self.is_counting:
            np.add.at(visits[None], place, 1)
        is_contested = visits[None][place] > 1
        middle, radius = np.zeros(shape, store.middle.dtype), np.zeros(shape)
        radius[valid] = np.where(is_contested, np.inf, before.spread[None][place])
        changed = store.middle if combine in SWAPS else store.middle.copy()
        middle[valid] = update_in_turn(changed[None], place, combine, *(x.middle for x in updates))
        if combine in SWAPS:
            is_unsure = (radius[valid] > 0) | (updates[-1].spread > 0) if count > 1 else is_contested
            store.radius[None][place] = np.where(is_unsure, np.inf, updates[0].spread)
            store.is_exact &= not store.radius.any()
        else:
            store.combine(combine, place[1:], updates[0])
        if not all(index.is_exact for index in operands[count:]):
            radius[...], store.radius[...], store.is_exact = np.inf, np.inf, False
        self.has_doubts |= bool(radius.any())
        return Interval(middle, radius if radius.any() and not self.is_counting else None)

    def _write(self, op: Op, store: Store, place: tuple[Array, ...], x: Interval) -> None:
        if name := op.attributes.get("combine"):
            store.combine(name, place, x)
        else:
            store.write(place or None, x)

    def _iterations(self, axis: LoopAxis) -> range:
        assert axis.range.step is not None
        return range(self._measure(axis.range.start), self._measure(axis.range.stop), axis.range.step)

    def _enter(self, axis: LoopAxis, positions: range, at: int) -> None:
        size = min(positions.step, positions.stop - at)
        values = [axis.position, axis.tile_size] if axis.tile_size else [axis.position]
        self._set(values, [intervals.exact(at, int64), intervals.exact(size, int64)])

    def _do_grid(self, op: Op) -> None:
        atomics = [x for x in op.walk() if fetches(x) and x.operands[0] in self.values]
        if self.visits is not None or not atomics:
            self._run_grid(op)
            return
        outer = self.values  # A first run, on copies of the memory, only counts the updates.
        self.values = {value: copy.deepcopy(x) if isinstance(x, Store) else x for value, x in outer.items()}
        self.visits = {x.operands[0]: np.zeros(outer[x.operands[0]].middle.shape) for x in atomics}
        self.is_counting = True
        self._run_grid(op)
        self.values, self.is_counting = outer, False
        for x in (x for x in op.walk() if x.name == "scatter" and x not in atomics and x.operands[0] in self.visits):
            self.visits[x.operands[0]] += np.inf
        self._run_grid(op)
        self.visits = None

    def _run_grid(self, op: Op) -> None:
        axes = op.axes
        ranges = list(map(self._iterations, axes))
        for corner in itertools.product(*ranges):
            for axis, positions, at in zip(axes, ranges, corner):
                self._enter(axis, positions, at)
            self._run(op.body)

    def _do_for(self, op: Op, *initial: Interval) -> list[Interval]:
        carried, (axis,) = list(initial), op.axes
        for at in (positions := self._iterations(axis)):
            if is_guarded(op) and not _decided(carried[0]):
                break
            self._enter(axis, positions, at)
            self._set(op.carried, carried)
            carried = self._run(op.body)
        return carried

    def _do_if(self, op: Op, condition: Interval) -> list[Interval]:
        return self._run(op.regions[0 if _decided(condition) else 1])


def _decided(x: Interval) -> int:
    if not x.is_exact:
        raise Undecided
    return int(x.middle)


def _unpacked(words: Interval, op: Op) -> Interval:
    axis, bits = op["packed_axis"], op["bits"]
    count = words.middle.shape[axis] * op.operands[0].dtype.bits // bits
    fields = unpacked(words.middle.astype(op.operands[0].dtype), axis, bits, op.result.dtype, 0, count)
    return Interval(fields, None if words.is_exact else np.full(fields.shape, np.inf))
