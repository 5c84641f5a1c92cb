"""Finds the elements that a program's results depend on: not those that a mask hides, nor those that a slice drops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tkdsl.ir.core import Block, Op, Shape, Value
from tkdsl.ir.ops import OPS, Effect, axis_map, replaced, window_axes
from tkdsl.lowering.floor.sampling import SAMPLES, Point, Sampler, spread

Test = Callable[[Point], Any]
WITNESSES = np.linspace(0, 1, 5)  # where along a dropped axis to look for an element that is used
COSTLIEST_TEST = 64  # calls of other tests
WORTH_JOINING = 1.02  # A union that is no larger than this is not worth evaluating both of its parts again.


class Used(NamedTuple):
    """The elements of a shape at which `test` holds, or all of them if it is None."""

    shape: Shape
    test: Test | None = None
    share: float = 1

    def holds(self, point: Point) -> Any:
        return self.test(point) if self.test else True


class Usage:
    """`work` has what each live op must compute. A matmul's shape there ends with the axis that it sums over."""

    def __init__(self, body: Block, sampler: Sampler) -> None:
        self._sampler = sampler
        self._used: dict[Value, Used] = {}
        self._calls = 0  # of tests
        self.work: dict[Op, Used] = {}
        self._visit(body)

    def _visit(self, block: Block) -> None:
        local = set(block.defined())
        for op in reversed(block.ops):
            for region in op.regions:
                self._visit(region)
            is_root = OPS[op.name].effect in (Effect.WRITE, Effect.NESTED) or op.name == "yield"
            if is_root or any(result in self._used for result in op.results):
                self.work[op] = work = self._work_of(op)
                for operand, used in zip(op.operands, self._operands(op, work)):
                    # Each iteration of a loop may use another part of what was computed before it.
                    self._add(operand, used if operand in local and operand.rank else Used(operand.shape))

    def _sampled(self, shape: Shape, test: Test) -> Used:
        """A test calls those that it was made from, and in a chain of butterflies they multiply at each stage.
        So one that has become costly gives way to as many elements from the start, which only lowers the floor."""
        sampler, before = self._sampler, self._calls

        def counted(point: Point) -> Any:
            self._calls += 1
            return test(point)

        share = float(np.mean(counted(sampler.points(shape))))
        if share == 1:
            return Used(shape)
        if self._calls - before > COSTLIEST_TEST:
            return Used(shape, lambda point: sampler.flattened(point, shape) < share * sampler.volume(shape), share)
        return Used(shape, counted, share)

    def _add(self, value: Value, used: Used) -> None:
        small, large = sorted((used, self._used.get(value, used)), key=lambda item: item.share)
        if large.test and small.test is not large.test:
            both = self._sampled(value.shape, lambda point: small.holds(point) | large.holds(point))
            self._used[value] = both if both.share > min(WORTH_JOINING * large.share, 1 - 1 / SAMPLES) else large
        else:
            self._used[value] = large

    def _work_of(self, op: Op) -> Used:
        if OPS[op.name].effect is Effect.WRITE:
            return Used(op.operands[1].shape)
        if op.name in ("scan", "topk"):
            return Used(op.operands[0].shape)
        if op.regions or len(op.results) != 1:
            return Used(())
        sampler, used = self._sampler, self._used[op.result]
        if op.name == "reduce":
            (source,), (axes,) = op.operands, axis_map(op)
            kept = [axis for axis, target in enumerate(axes) if target is not None]
            return self._sampled(
                source.shape, lambda at: used.holds(_picked(at, kept)) & np.isnan(sampler.at(source, at))
            )
        if op.name == "dot":
            factors = [(x, axes) for x, axes in zip(op.multiplicands, _axes(op)) if sampler.is_positional(x)]

            def contributes(point: Point) -> Any:
                found = used.holds(point[:-1])
                for factor, axes in factors:
                    found = found & (sampler.at(factor, _picked(point, axes)) != 0)
                return found

            return self._sampled((*used.shape, op.operands[0].shape[-1]), contributes)
        if sampler.is_positional(op.result):
            return self._sampled(used.shape, lambda point: used.holds(point) & np.isnan(sampler.at(op.result, point)))
        return used

    def _operands(self, op: Op, work: Used) -> Iterator[Used]:
        sampler = self._sampler
        for i, operand in enumerate(op.operands):
            shape = operand.shape
            if op.name == "where" and i and sampler.is_positional(op.operands[0]):
                yield self._chosen(work, op.operands[0], refused=i - 1)
            elif op.name == "slice":
                yield self._sliced(op, work)
            elif op.name == "take" and i == 0:
                yield self._taken(op, work)
            elif not (work.test and operand.rank):
                yield Used(shape)
            elif op.name == "reshape":
                yield self._moved(work, shape, lambda at: sampler.reshaped(at, op.operands[0].shape, work.shape))
            elif op.name == "concatenate":
                yield self._shifted(work, shape, op["axis"], sampler.starts(op)[i])
            elif op.name in ("dot", "arrange"):
                yield self._projected(work, shape, _axes(op)[i])
            else:
                yield work if shape == work.shape else Used(shape)

    def _chosen(self, work: Used, condition: Value, refused: int) -> Used:
        return self._sampled(work.shape, lambda at: work.holds(at) & (self._sampler.at(condition, at) != refused))

    def _taken(self, op: Op, work: Used) -> Used:
        """Which elements it takes is not known, but how many is. Where data is the index, the first stand in."""
        sampler, (source, *indices) = self._sampler, op.operands
        axes = [axis for axis, index in enumerate(indices) if not sampler.is_positional(index)] or range(source.rank)
        lengths = _picked(source.shape, axes)
        count = work.share * sampler.volume(work.shape) / sampler.volume(source.shape) * sampler.volume(lengths)
        return self._sampled(source.shape, lambda point: sampler.flattened(_picked(point, axes), lengths) < count)

    def _moved(self, work: Used, shape: Shape, move: Callable[[Point], Point]) -> Used:
        return self._sampled(shape, lambda point: work.holds(move(point)))

    def _shifted(self, work: Used, shape: Shape, axis: int, start: Any) -> Used:
        return self._moved(work, shape, lambda point: replaced(point, axis, point[axis] + start))

    def _sliced(self, op: Op, work: Used) -> Used:
        measure = self._sampler.measure
        window = [(measure(start), measure(1 if n is None else n)) for start, n in zip(op["origin"], op["extent"])]

        def test(point: Point) -> Any:
            offsets = tuple(coordinate - start for coordinate, (start, _) in zip(point, window))
            found = work.holds(_picked(offsets, window_axes(op)))
            for offset, (_, length) in zip(offsets, window):
                found = found & (offset >= 0) & (offset < length)
            return found

        return self._sampled(op.operands[0].shape, test)

    def _projected(self, work: Used, shape: Shape, axes: Sequence[int | None]) -> Used:
        """An operand's element is used if any of the elements that read it is. Missing one only lowers the floor."""
        dropped = {axis: self._sampler.measure(size) for axis, size in enumerate(work.shape) if axis not in axes}
        if not dropped:
            return self._moved(work, shape, lambda at: tuple(at[axes.index(i)] for i in range(len(work.shape))))

        def test(point: Point) -> Any:
            full = dict(zip(axes, point))
            if any(np.ndim(coordinate) > 1 for coordinate in point):  # A search within a search makes one guess.
                full |= {axis: np.floor(spread(8 + axis) * length) for axis, length in dropped.items()}
                return work.holds(tuple(full[axis] for axis in range(len(work.shape))))
            for axis, length in dropped.items():  # A narrow band is found on the diagonal.
                guesses = np.broadcast_arrays(*(np.floor(x * length) for x in WITNESSES), *point, spread(0))[:-1]
                full[axis] = np.clip(guesses, 0, length - 1)
            found = work.holds(tuple(full[axis] for axis in range(len(work.shape))))
            return found.any(axis=0) if np.ndim(found) > 1 else found

        return self._sampled(shape, test)


def _axes(op: Op) -> list[tuple[int | None, ...]]:
    """For each axis of each operand, the axis of the op's work that it runs along."""
    summed = op.result.rank if op.name == "dot" else None
    return [tuple(summed if axis is None else axis for axis in axes) for axes in axis_map(op)]


def _picked(point: Point, axes: Sequence[int | None]) -> Point:
    return tuple(point[axis] for axis in axes if axis is not None)
