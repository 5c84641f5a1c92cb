"""Writes a convolution as a sum of products of two gathers, which fusion never stores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.ir import sizes
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Op, Shape, Tensor, Value
from tkdsl.ir.ops import accumulator_dtype
from tkdsl.ir.ops.convolution import INPUT, WEIGHT, Sliding
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.sizes import Size, Symbol, ceil_divide, substitute
from tkdsl.lowering.fusion.buffers import Scratch
from tkdsl.lowering.rewriting import evaluated, positions_along

MOST_UNROLLED = 125  # terms of a direct loop; more would be slow to compile
BLENDED_STRIDES = 2, 4  # which divide every vector's length
LONGEST_CHAIN = 3  # of multiply-adds that wait for one another


class Index(Symbol):
    """An index of a formula, in `0..length`."""

    def __init__(self, length: Size) -> None:
        super().__init__("i", 0, length - 1)
        self.length = length


class Element(NamedTuple):
    """`source[positions]`, or 0 outside it."""

    source: Value
    positions: Sequence[Size]

    def varies_with(self, index: Index) -> bool:
        return any(index in sizes.symbols(position) for position in self.positions)


class Method(NamedTuple):
    is_direct: bool = False
    is_last: bool = False  # whether the image that it slides over has its channels last
    has_taps_first: bool = False  # whether the terms go through all the channels for one tap, and then the next
    stores_weights: bool = False  # whether they are first copied into the order of the matmul's terms
    scratch: Scratch | None = None  # None where nothing can be allocated


class Phases(NamedTuple):
    """Along one axis of a transposed convolution, tap `phase + period * t` only reaches every `stride`th position.

    With `q` for the source's position plus `apart * t`, that is `q * stride + phase * dilation - padding`. So each
    phase is a convolution without a stride, and none multiplies the zeros between the source's elements.
    """

    axis: Sliding
    period: int
    apart: int
    classes: Sequence[range]  # of phases that have equally many taps, and so can share a matmul

    @staticmethod
    def of(axis: Sliding, are_split: bool) -> Phases:
        """Unless they are split into classes, some phases get taps of 0."""
        common = math.gcd(axis.stride, axis.dilation)
        period = axis.stride // common
        every, longer = min(period, axis.taps), axis.taps % period if are_split else 0
        return Phases(axis, period, axis.dilation // common, [*filter(None, (range(longer), range(longer, every)))])

    def first(self, part: range) -> int:
        """The least `q` with which a class reaches the result."""
        return -((self.axis.dilation * part[-1] - self.axis.padding) // self.axis.stride)

    def length(self, positions: Size) -> Size:
        """The most `q` with which any class reaches a result of so many positions."""
        axis = self.axis
        before = max(axis.padding - axis.dilation * x.start - axis.stride * self.first(x) for x in self.classes)
        return ceil_divide(positions + before, axis.stride)

    def place_of(self, position: Size) -> tuple[Size, Size]:
        """The phase that reaches a position, and its `q` counted from the first. It is out of range if none does."""
        axis, common = self.axis, self.axis.stride // self.period
        at = position + axis.padding
        phase = at // common * pow(self.apart, -1, self.period) % self.period
        longer, last = self.classes[0], self.classes[-1]
        is_later = (phase + self.period - longer.stop) // self.period
        first = self.first(longer) + is_later * (self.first(last) - self.first(longer))
        return phase + at % common * self.period, (at - axis.dilation * phase) // axis.stride - first


class Formula(Builder):
    """Emits one convolution into the block of another builder."""

    def __init__(self, outer: Builder, op: Op, method: Method) -> None:
        super().__init__(outer.block)
        self.location, self.op, self.method = op.location, op, method
        self.axes: Sequence[Sliding] = op["sliding"]
        self.group = Index(op["groups"])

    def result(self, operands: Sequence[Value], shape: Shape) -> Value:
        """An image's channels may have been padded with zeros, to align its rows."""
        a, b = operands
        if self.op["gives"] == INPUT:
            return self._transposed(a, b, shape)
        weight, output = (shape, b.shape) if self.op["gives"] == WEIGHT else (b.shape, shape)
        is_padded = self.group.length == 1 and self.op["gives"] != WEIGHT
        batch, pixels, taps = Index(a.shape[0]), _indices(output[2:]), _indices(weight[2:])
        (filters, group, filter), channel = self._channels(weight[0]), Index(a.shape[1] if is_padded else weight[1])
        places = (o.size * x.stride + t.size * x.dilation - x.padding for o, t, x in zip(pixels, taps, self.axes))
        image = Element(a, [batch.size, group * channel.length + channel.size, *places])
        if self.op["gives"] == WEIGHT:
            cotangent = Element(b, [batch.size, filter, *_sizes(pixels)])
            return self._merged(self._sum(image, cotangent, [*filters, channel, *taps], [batch, *pixels]), shape)
        weights = Element(b, [filter, channel.size, *_sizes(taps)])
        return self._merged(self._sum(image, weights, [batch, *filters, *pixels], self._terms(channel, taps)), shape)

    def _channels(self, count: Size) -> tuple[list[Index], Size, Size]:
        """The indices of the result's channels, and in terms of those a channel's group and its number."""
        each = count // self.group.length
        if self.method.is_direct or self.group.length == 1:
            return [index := Index(count)], 0 if self.group.length == 1 else index.size // each, index.size
        return [self.group, index := Index(each)], self.group.size, self.group.size * each + index.size

    def _terms(self, channel: Index, taps: Sequence[Index]) -> list[Index]:
        return [*taps, channel] if self.method.has_taps_first else [channel, *taps]

    def _merged(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.value("reshape", [value], Tensor(value.dtype, shape))

    def _transposed(self, weight: Value, source: Value, shape: Shape) -> Value:
        """Stores the results of all the phases in one array, and then interleaves them."""
        scratch = self.method.scratch
        phases = [Phases.of(axis, are_split=bool(scratch)) for axis in self.axes]
        if all(axis.stride == 1 for axis in self.axes):
            return self._merged(self._of_phases(weight, source, phases, [range(1)] * len(phases), shape[2:]), shape)
        rank, lengths = len(phases), list(map(Phases.length, phases, shape[2:]))
        whole = (*shape[:2], *(x.classes[-1].stop for x in phases), *lengths)
        own, pixels = range(2, 2 + rank), range(2 + rank, len(whole))
        order = [0, *pixels, *own, 1] if self.method.is_last else [0, 1, *own, *pixels]
        stored = scratch and scratch.allocate("phases", self.op.result.dtype, [whole[i] for i in order], self.location)
        for classes in itertools.product(*(x.classes for x in phases)):
            part = self._of_phases(weight, source, phases, classes, lengths)
            joined = self.arrange(self._merged(part, (*shape[:2], *part.shape[-2 * rank :])), order)
            if stored:
                origin = (0, 0, *(x.start for x in classes), *[0] * rank)
                self.store(stored.memory, joined, [origin[i] for i in order], joined.shape)
        return self._interleaved(stored.memory if stored else joined, order, phases, _indices(shape))

    def _interleaved(
        self, source: Value, order: Sequence[int], phases: Sequence[Phases], indices: Sequence[Index]
    ) -> Value:
        """Where the phases alternate along a vector, it blends a run of each."""
        column, stride = indices[-1].size, self.axes[-1].stride
        outer = [x.place_of(index.size) for x, index in zip(phases, indices[2:-1])]

        def read(phase: Size, q: Size) -> Value:
            positions = [*_sizes(indices[:2]), *itertools.chain(*zip(*outer, (phase, q)))]
            return self._array(Element(source, [positions[i] for i in order]), indices)

        if self.method.is_last or stride not in BLENDED_STRIDES:
            return read(*phases[-1].place_of(column))
        result, *others = (read(phase, q + column // stride) for phase, q in map(phases[-1].place_of, range(stride)))
        places: dict[Symbol, Value] = {indices[-1]: positions_along(self, result.shape, result.rank - 1)}
        for remainder, other in enumerate(others, 1):
            is_chosen = self.elementwise("eq", evaluated(self, column % stride, places), self.index(remainder))
            result = self.elementwise("where", is_chosen, other, result)
        return result

    def _of_phases(
        self, weight: Value, source: Value, phases: Sequence[Phases], classes: Sequence[range], lengths: Sequence[Size]
    ) -> Value:
        """Its axes are the batch, the channels, the phases and the pixels."""
        batch, filter = Index(source.shape[0]), Index(source.shape[1] // self.group.length)
        channels, group, channel = self._channels(weight.shape[1] * self.group.length)
        own, pixels = _indices([len(x) for x in classes]), _indices(lengths)
        taps = _indices([ceil_divide(x.axis.taps - part.start, x.period) for x, part in zip(phases, classes)])
        places = (q.size + x.first(part) - x.apart * t.size for x, part, q, t in zip(phases, classes, pixels, taps))
        image = Element(source, [batch.size, group * filter.length + filter.size, *places])
        chosen = (part.start + i.size + x.period * t.size for x, part, i, t in zip(phases, classes, own, taps))
        weights = Element(weight, [image.positions[1], channel - group * weight.shape[1], *chosen])
        return self._sum(image, weights, [batch, *channels, *own, *pixels], self._terms(filter, taps))

    def _sum(self, image: Element, other: Element, kept: Sequence[Index], summed: Sequence[Index]) -> Value:
        return (self._direct if self.method.is_direct else self._matmul)(image, other, kept, summed)

    def _matmul(self, image: Element, other: Element, kept: Sequence[Index], summed: Sequence[Index]) -> Value:
        """One axis of each side is the matmul's, and the rest are batch axes, as in `einsum`."""
        row, column = (
            next(index for index in reversed(kept) if a.varies_with(index) and not b.varies_with(index))
            for a, b in ((image, other), (other, image))
        )
        batch = [index for index in kept if index not in (row, column)]
        if self.method.stores_weights:
            other = self._stored(other, [*filter(other.varies_with, kept), *summed])
        depth = math.prod(index.length for index in summed)
        a, b = (
            self._merged(self._array(x, [*batch, side, *summed]), (*_lengths([*batch, side]), depth))
            for x, side in ((image, row), (other, column))
        )
        options = {name: item for name, item in self.op.attributes.items() if name == "precision"}
        product = self.dot(a, self.arrange(b, [*range(len(batch)), len(batch) + 1, len(batch)]), **options)
        return self.arrange(product, [[*batch, row, column].index(index) for index in kept])

    def _stored(self, element: Element, indices: Sequence[Index]) -> Element:
        assert self.method.scratch
        value = self._array(element, indices)
        memory = self.method.scratch.allocate("weights", value.dtype, value.shape, self.location).memory
        self.store(memory, value, [0] * value.rank, value.shape)
        return Element(memory, _sizes(indices))

    def _direct(self, image: Element, other: Element, kept: Sequence[Index], summed: Sequence[Index]) -> Value:
        """Unrolls the innermost taps, so that their sum stays in registers and the tile's axes are the image's."""
        looped, counts = list(summed), list[int]()
        most = 1 if self.op["gives"] == WEIGHT else MOST_UNROLLED
        while looped and isinstance(n := looped[-1].length, int) and 0 < n * math.prod(counts) <= most:
            counts.insert(0, n)
            looped.pop()
        dtype, chains = accumulator_dtype(image.source), list[Value]()
        for i, numbers in enumerate(itertools.product(*map(range, counts))):
            known: dict[Symbol, Size] = dict(zip(summed[len(looped) :], numbers))
            terms = (Element(x.source, [substitute(at, known) for at in x.positions]) for x in (image, other))
            a, b = (self.cast(self._array(term, [*kept, *looped]), dtype) for term in terms)
            is_first = i % LONGEST_CHAIN == 0 or not dtype.is_float
            chains.append(self.elementwise("mul", a, b) if is_first else self.elementwise("fma", a, b, chains.pop()))
        total = functools.reduce(functools.partial(self.elementwise, "add"), chains)
        return self.reduce("sum", total, range(len(kept), total.rank))

    def _array(self, element: Element, indices: Sequence[Index]) -> Value:
        shape = _lengths(indices)
        places: dict[Symbol, Value] = {index: positions_along(self, shape, i) for i, index in enumerate(indices)}
        value = gather(self, element.source, [evaluated(self, at, places) for at in element.positions], shape, True)
        self.block.ops[-1].attributes["sliding"] = True  # See `fusion/loop_nests/collapsing.py`.
        return value


def _indices(lengths: Sequence[Size]) -> list[Index]:
    return list(map(Index, lengths))


def _sizes(indices: Sequence[Index]) -> list[Size]:
    return [index.size for index in indices]


def _lengths(indices: Sequence[Index]) -> Shape:
    return tuple(index.length for index in indices)
