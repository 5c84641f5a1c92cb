"""Writes a network as matmuls in its cheapest order, with the range of the order that the user wrote.

`k.T @ v` may overflow where `q @ k.T` and the result do not. So before two arrays meet that the program does not
multiply, the smaller is divided by a power of two that brings its absolute sum to just under 1. Their product is then
no larger than the other array, and the power multiplies the result. Powers of two change no rounding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tkdsl.ir.builder import Builder, constant_of
from tkdsl.ir.core import Shape, Tensor, Value
from tkdsl.ir.dtypes import SIGNED, DType, bfloat16, float16, float32, float64
from tkdsl.ir.ops import accumulator_dtype
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.sizes import Size
from tkdsl.lowering.algebra.contraction_order import Order, Problem, Tree, cheapest_order
from tkdsl.lowering.algebra.costs import Pricing
from tkdsl.lowering.algebra.networks import Factor, Label, Network, flattened
from tkdsl.lowering.passes.matmuls.matmul_epilogues import SIZE_EXPONENT, exponent_bound
from tkdsl.lowering.rewriting import positions_along, source_of

# The binary exponents of a dtype's numbers stay within these.
_EXPONENTS = {float16: 24, bfloat16: 133, float32: 149, float64: 1074}
_FLOAT8_EXPONENT = 16
_SAFE_EXPONENTS = {float32: 100, float64: 990}  # A product within this can be summed, and is not subnormal.
_MODERATE_EXPONENT = 8
_MANTISSA_BITS = {float32: 23, float64: 52}


def stays_in_range(values: Collection[Value], dtype: DType) -> bool:
    """Whether the dtypes alone prove that `dtype` holds a sum of products of these arrays. Integers wrap exactly."""
    if not dtype.is_float:
        return True
    sources = (source_of(value, "arrange").dtype for value in values)
    return sum(_EXPONENTS.get(source, _FLOAT8_EXPONENT) for source in sources) <= _SAFE_EXPONENTS[dtype]


def _is_moderate(scalar: Value) -> bool:
    """Whether it is a constant near 1, or made from a size, and so may be applied late at little cost in range."""
    return exponent_bound(scalar) <= (SIZE_EXPONENT if constant_of(scalar) is None else _MODERATE_EXPONENT)


def _shape(labels: Sequence[Label]) -> Shape:
    return tuple(label.size for label in labels)


class Operand(NamedTuple):
    """An array with one axis for each label. It is about as large as the product of the factors in `magnitude`."""

    value: Value
    labels: tuple[Label, ...]
    magnitude: frozenset[Factor] = frozenset()


class Plan:
    """Orders one network. Factors that take part in no sum are scales, which wait for the result."""

    def __init__(
        self, network: Network, result: Sequence[Label], dtype: DType, precision: str | None, pricing: Pricing
    ) -> None:
        self.network, self.result, self.precision = network, tuple(result), precision
        summed = set(flattened(network.summed))
        self.factors = [factor for factor in network.factors if not summed.isdisjoint(factor.labels)]
        self.scales = [factor for factor in network.factors if factor not in self.factors]
        labels = list(dict.fromkeys(label for factor in self.factors for label in factor.labels))
        self.repeats = math.prod(label.size for label in flattened(network.summed) if label not in labels)

        def mask(chosen: Collection[Label]) -> int:
            return sum(1 << i for i, label in enumerate(labels) if label in chosen)

        lengths = tuple(pricing.length(label.size) for label in labels)
        arrays = tuple((mask(x.labels), dtype if x.divides else x.value.dtype) for x in self.factors)
        problem = Problem(lengths, arrays, mask(result), dtype, precision, pricing.rates)
        self.order: Order | None = cheapest_order(problem) if arrays else None

    def __str__(self) -> str:
        """The order, without transposes and scales."""

        def spelt(tree: Tree, is_outermost: bool = False) -> str:
            if isinstance(tree, int):
                return _name_of(self.factors[tree].value)
            text = " @ ".join(map(spelt, tree))
            return text if is_outermost else f"({text})"

        return spelt(self.order.tree, True) if self.order else " * ".join(_name_of(x.value) for x in self.scales)


def _name_of(value: Value) -> str:
    while not value.name and value.producer and value.producer.operands:
        value = value.producer.operands[0]
    return value.name or "..."


class Evaluator(Builder):
    """Computes in `dtype`, and records whether that needed scaling, and whether any step is a true matmul."""

    def __init__(self, dtype: DType, pricing: Pricing) -> None:
        super().__init__()
        self.dtype, self.pricing = dtype, pricing
        self.rescales = self.has_matmul = False

    def total(self, plans: Sequence[Plan]) -> Value:
        total = None
        for plan in plans:
            term, negated = _Term(self, plan).value(), plan.network.negated
            if total:
                total = self.elementwise("sub" if negated else "add", total, term)
            else:
                total = self.elementwise("neg", term) if negated else term
        assert total
        return total

    def reshaped(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        if [size for size in value.shape if size != 1] != [size for size in shape if size != 1]:
            return self.value("reshape", [value], Tensor(value.dtype, shape))
        axes = (axis for axis, size in enumerate(value.shape) if size != 1)
        return self.arrange(value, [None if size == 1 else next(axes) for size in shape])

    def spread(self, x: Operand, labels: Sequence[Label], dtype: DType | None = None) -> Value:
        """Transposes and broadcasts `x` to `labels`."""
        axes = [x.labels.index(label) if label in x.labels else None for label in labels]
        return self.arrange(self.cast(x.value, dtype or self.dtype), axes, _shape(labels))

    def operand(self, factor: Factor) -> Operand:
        value = factor.value
        extent = [math.prod(_shape(labels)) if labels else None for labels in factor.axes]
        if any((length or 1) != size for length, size in zip(extent, value.shape)):
            value = self.load(value, [0] * value.rank, extent)
        repeated, labels = flattened(itertools.chain(*factor.axes)), factor.labels
        value = self.reshaped(value, _shape(repeated))
        if repeated != labels:
            indices = [positions_along(self, _shape(labels), labels.index(label)) for label in repeated]
            value = gather(self, value, indices, _shape(labels))
        return Operand(value, labels, frozenset([factor]))

    def product(self, a: Operand, b: Operand, kept: Collection[Label], precision: str | None) -> Operand:
        magnitude, inner = a.magnitude | b.magnitude, [label for label in a.labels if label not in kept]
        rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
        batch = [*(label for label in a.labels if label in b.labels and label in kept), *rows[:-1], *columns[:-1]]
        labels = (*batch, *rows[-1:], *columns[-1:])
        if not inner or not (rows or columns):
            every = (*labels, *inner)
            terms = self.elementwise("mul", self.spread(a, every), self.spread(b, every))
            return Operand(self.reduce("sum", terms, range(len(labels), len(every))), labels, magnitude)
        self.has_matmul |= bool(rows and columns)
        is_narrow = a.value.dtype is b.value.dtype and accumulator_dtype(a.value) is self.dtype
        dtype = a.value.dtype if is_narrow else self.dtype
        m, k, n = (math.prod(_shape(side)) for side in (rows[-1:], inner, columns[-1:]))
        left = self.reshaped(self.spread(a, [*batch, *rows[-1:], *inner], dtype), (*_shape(batch), m, k))
        right = self.reshaped(self.spread(b, [*batch, *inner, *columns[-1:]], dtype), (*_shape(batch), k, n))
        options = {"precision": precision} if precision and dtype is float32 else {}
        return Operand(self.reshaped(self.dot(left, right, **options, folded=True), _shape(labels)), labels, magnitude)

    def reciprocal(self, value: Value) -> Value:
        return self.elementwise("div", self.const(1, self.dtype), value)

    def power_of_two_below(self, value: Value) -> Value:
        """It is a normal number with a normal reciprocal, even for 0, infinity and NaN."""
        integer, shift = SIGNED[self.dtype.itemsize], _MANTISSA_BITS[self.dtype]
        ones = (1 << self.dtype.bits - 1 - shift) - 1
        bits = self.elementwise("bitcast", value, dtype=integer)
        for name, exponent in (("and", ones), ("maximum", 1), ("minimum", ones - 2)):
            bits = self.elementwise(name, bits, self.const(exponent << shift, integer))
        return self.elementwise("bitcast", bits, dtype=self.dtype)


class _Term:
    """Evaluates one plan, and gathers the scales that its result still needs."""

    def __init__(self, evaluator: Evaluator, plan: Plan) -> None:
        self.emit, self.plan, self.dtype = evaluator, plan, evaluator.dtype
        self.moderate = [factor for factor in plan.scales if _is_moderate(factor.value)]
        self.written = {factors.difference(self.moderate) for factors in plan.network.written}
        self.scales = [(x.divides, evaluator.operand(x)) for x in plan.scales if x not in self.moderate]
        self.headrooms: list[Operand] = []  # factors of at least 1, which are therefore applied last

    def value(self) -> Value:
        emit, plan = self.emit, self.plan
        order, one = plan.order, Operand(emit.const(1, self.dtype), ())
        total = self._evaluate(order.tree, set(plan.result), plan.result) if order else one
        value = emit.cast(total.value, self.dtype)
        for factor in self.moderate:
            value = emit.elementwise("div" if factor.divides else "mul", value, emit.cast(factor.value, self.dtype))
        # One scale leads straight to the result. Several may lead out of range on the way.
        is_safe = len(self.scales) < 2 or not self.dtype.is_float
        dtype = self.dtype if is_safe else float64
        value = emit.spread(total._replace(value=value), plan.result, dtype)
        for divides, scale in self.scales:
            value = emit.elementwise("div" if divides else "mul", value, emit.spread(scale, plan.result, dtype))
        if plan.repeats != 1:
            value = emit.elementwise("mul", value, emit.cast(emit.index(plan.repeats), dtype))
        for headroom in self.headrooms:
            value = emit.elementwise("mul", value, emit.spread(headroom, plan.result, dtype))
        return emit.cast(value, self.dtype)

    def _labels(self, tree: Tree) -> set[Label]:
        return set(self.plan.factors[tree].labels) if isinstance(tree, int) else set().union(*map(self._labels, tree))

    def _evaluate(self, tree: Tree, kept: set[Label], layout: Sequence[Label] = ()) -> Operand:
        if isinstance(tree, int):
            return self._summed(self.plan.factors[tree], kept)
        a, b = (self._evaluate(own, kept | self._labels(other)) for own, other in (tree, tree[::-1]))
        if a.magnitude and b.magnitude and not self._is_in_range(a.magnitude | b.magnitude):
            if min((a, b), key=self._cost_of_scaling) is a:
                a = self._normalised(a)
            else:
                b = self._normalised(b)
        if len(layout) > 1 and layout[-1] in a.labels and layout[-1] not in b.labels:
            a, b = b, a
        return self.emit.product(a, b, kept, self.plan.precision)

    def _is_in_range(self, factors: frozenset[Factor]) -> bool:
        return factors in self.written or stays_in_range([factor.value for factor in factors], self.dtype)

    def _cost_of_scaling(self, x: Operand) -> tuple[bool, int, int]:
        """Scaling would widen an array of float16 or fp8, which has no range to spare.

        Of two as large, it is better to keep the one that the program multiplies first: its next product is in range.
        """
        widens = x.value.dtype.is_narrow_float and x.value.dtype is not bfloat16
        first_product = min((len(factors) for factors in self.written if x.magnitude < factors), default=0)
        return widens, self.emit.pricing.elements(x.value), -first_product

    def _summed(self, factor: Factor, kept: Collection[Label]) -> Operand:
        emit = self.emit
        x = emit.operand(factor)
        if factor.divides:
            x = x._replace(value=emit.reciprocal(emit.cast(x.value, self.dtype)))
        if not (axes := [axis for axis, label in enumerate(x.labels) if label not in kept]):
            return x
        value = emit.cast(x.value, self.dtype)
        if not stays_in_range([factor.value], self.dtype):
            room = self._room_for(math.prod(value.shape[axis] for axis in axes), 2)
            value = emit.elementwise("mul", value, emit.reciprocal(room))
            self.headrooms.append(Operand(room, ()))
            emit.rescales = True
        return Operand(emit.reduce("sum", value, axes), tuple(filter(kept.__contains__, x.labels)), x.magnitude)

    def _normalised(self, x: Operand) -> Operand:
        """Each position along the result's axes has its own power, so a NaN spoils only what it would have."""
        emit, apply = self.emit, self.emit.elementwise
        labels = tuple(label for label in x.labels if label in self.plan.result)
        scaled = emit.cast(x.value, self.dtype)
        axes = [i for i, label in enumerate(x.labels) if label not in labels]
        total = emit.reduce("sum", apply("abs", scaled), axes)
        if axes and total.producer:
            total.producer.attributes["range_guard"] = True
        power = emit.power_of_two_below(apply("mul", total, emit.const(4, self.dtype)))
        # A sum near the largest number, or beyond it, needs a greater power than there is, and so takes two.
        fits = apply("le", total, emit.const(float(np.finfo(self.dtype.dtype).max) / 16, self.dtype))
        room = self._room_for(math.prod(scaled.shape[axis] for axis in axes), 8)
        room = apply("where", fits, emit.const(1, self.dtype), room)
        for divisor in (power, room):
            scaled = apply("mul", scaled, emit.spread(Operand(emit.reciprocal(divisor), labels), x.labels))
        self.scales.append((False, Operand(power, labels)))
        self.headrooms.append(Operand(room, labels))
        emit.rescales = True
        return Operand(emit.cast(scaled, bfloat16) if x.value.dtype is bfloat16 else scaled, x.labels)

    def _room_for(self, terms: Size, each: int) -> Value:
        """A power of two that is more than `each` for every term."""
        emit = self.emit
        return emit.power_of_two_below(emit.cast(emit.index(2 * each * terms), self.dtype))
