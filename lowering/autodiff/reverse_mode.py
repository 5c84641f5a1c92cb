"""The backward pass: visits the ops in reverse, and applies each op's vector-Jacobian product (VJP) rule.

Cotangents are at least float32. A memory's cotangent is that of its contents at the op being visited.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Block, Op, Tensor, Value
from tkdsl.ir.dtypes import bfloat16, widened
from tkdsl.ir.ops import OPS, accumulator_dtype, axis_map
from tkdsl.ir.ops.convolution import in_roles
from tkdsl.ir.ops.gather_scatter import gather, indices_of, scatter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.autodiff.data_movement import ArrayBuilder, window_indices
from tkdsl.lowering.autodiff.derivatives import Formula, derivatives_of, times
from tkdsl.lowering.autodiff.norms import Norms
from tkdsl.lowering.autodiff.one_hot_sums import argmax_flags
from tkdsl.lowering.autodiff.primal import REMEDY, NotDifferentiable, Primal, changed_by, depending_on
from tkdsl.lowering.autodiff.scans import adjoint_recurrence
from tkdsl.lowering.autodiff.shift_invariance import ShiftAnalysis
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole

Cotangents = Iterator[tuple[Value, Value]]


class ReversePass(ArrayBuilder):
    """An op's VJP rule is the method of its name, such as `_dot`. A rule yields operands with their cotangents."""

    def __init__(self, primal: Primal) -> None:
        super().__init__()
        self.primal = primal
        self.shifts = ShiftAnalysis(primal)
        self.active = primal.active - self.shifts.invariant
        self.norms = Norms(self.active)
        self.parts: dict[Value, list[Value]] = {}  # the addends of each cotangent
        self.windows: dict[Value, list[tuple[Op, Value]]] = {}  # the cotangents of each value's loads and slices
        self.totals: dict[Value, Value] = {}
        self.weighted: dict[Value, Value] = {}  # maps each product `cotangent * primal` to its primal

    def accumulate(self, value: Value, cotangent: Value) -> None:
        if value in self.active:
            cotangent = self.cast(cotangent, widened(value.dtype))
            cotangent.name = cotangent.name or (value.name and f"d_{value.name}")
            self.parts.setdefault(value, []).append(cotangent)

    def total(self, value: Value) -> Value | None:
        if windows := self.windows.pop(value, None):
            self.parts[value] += self.assembled(windows[::-1], value)
            self.totals.pop(value, None)
        if value in self.parts and (value not in self.totals or len(self.parts[value]) > 1):
            self.totals[value] = functools.reduce(functools.partial(self.elementwise, "add"), self.parts[value])
            self.parts[value] = [self.totals[value]]
        return self.parts[value][0] if value in self.parts else None

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops[::-1]:
            self.location = op.location
            if self.active.isdisjoint(op.operands) or self.parts.keys().isdisjoint(changed_by(op)):
                continue
            rule = self._elementwise if OPS[op.name].elementwise else getattr(self, f"_{op.name}", None)
            if rule is None:
                raise NotDifferentiable(f"cannot derive the gradient of `{op.name}`", op.location, REMEDY)
            self.refuse_atomic_extremes(op)
            for operand, cotangent in list(rule(op)):
                self.accumulate(operand, cotangent)

    def refuse_atomic_extremes(self, op: Op) -> None:
        if op.attributes.get("combine") in ("maximum", "minimum"):
            raise NotDifferentiable("cannot derive the gradient of an atomic maximum or minimum", op.location, REMEDY)

    def of(self, value: Value) -> Value:
        total = self.total(value)
        assert total is not None
        return total

    def wide(self, value: Value) -> Formula:
        return self.formula(self.cast(value, widened(value.dtype)))

    def _elementwise(self, op: Op) -> Cotangents:
        g, result = self.formula(self.of(op.result)), self.wide(op.result)
        for operand, derivative in zip(op.operands, derivatives_of(op, op in self.norms)):
            if derivative and operand in self.active:
                if op.name == "exp" and op.result in self.shifts.weights:  # A softmax weight cannot overflow.
                    part = (g * result).value
                else:
                    part = derivative(g, result, *map(self.wide, op.operands)).value
                if "speculated" in op.attributes and op.name != "where":
                    is_unused = g.equals(0) & self.formula(self.elementwise("ne", part, part))
                    part = self.elementwise("where", is_unused.value, self.const(0, part.dtype), part, speculated=True)
                if op.name == "exp":
                    self.weighted[part] = op.result
                yield operand, self.summed(part, range(part.rank) if not operand.rank else ())

    def _arrange(self, op: Op) -> Cotangents:
        source, copied = op.operands[0], [i for i, axis in enumerate(op["axes"]) if axis is None]
        kept = [axis for axis in op["axes"] if axis is not None]
        axes = [kept.index(axis) if axis in kept else None for axis in range(source.rank)]
        for part in self.parts[op.result] if copied and op.result not in self.windows else [self.of(op.result)]:
            yield source, self.arrange(self.summed(part, copied), axes, source.shape)

    def summed(self, value: Value, axes: Sequence[int]) -> Value:
        """Sums over `axes`, and moves negations and divisors that are constant along those axes out of the sum."""
        kept, long = [axis for axis in range(value.rank) if axis not in axes], [a for a in axes if value.shape[a] != 1]
        if not long:
            return self.arrange(value, kept)
        if op := value.made_by("neg"):
            return self.elementwise("neg", self.summed(op.operands[0], axes))
        broadcast = op.operands[1].made_by("arrange") if (op := value.made_by("div")) else None
        if op and broadcast and op.operands[0].rank and all(broadcast["axes"][axis] is None for axis in long):
            shape = tuple(value.shape[axis] for axis in kept)
            by = self.arrange(broadcast.operands[0], [broadcast["axes"][axis] for axis in kept], shape)
            return self.elementwise("div", self.summed(op.operands[0], axes), by)
        primal = self._weighted_by(value)
        if primal and len(long) == 1 and (smaller := self._sum_after_matmul(primal, long[0])):
            return self.arrange(smaller, kept)
        return self.reduce("sum", value, axes)

    def _weighted_by(self, value: Value) -> Value | None:
        if op := value.made_by("mul"):
            g, primal = op.operands
            primal = cast.operands[0] if (cast := primal.made_by("cast")) and primal not in self.totals else primal
            if self.totals.get(primal) is g:
                return primal
        return self.weighted.get(value)

    def _sum_after_matmul(self, value: Value, axis: int) -> Value | None:
        """Returns `(value * cotangent).sum(axis, keepdims=True)` as a smaller sum, or None if there is none.

        This generalises FlashAttention's `rowsum(P * dP) == rowsum(O * dO)`: any op linear in `value` keeps the sum.
        """
        users = self.primal.users[value]
        users = [op for op in users if op.regions or not op.results or any(x in self.parts for x in op.results)]
        if len(users) != 1 or len(users[0].results) != 1 or users[0].operands.count(value) != 1:
            return None
        op, shape = users[0], (*value.shape[:axis], 1, *value.shape[axis + 1 :])
        side, result = op.operands.index(value), op.result
        if op.name == "dot":
            shrinks = self.primal.volume(result) < self.primal.volume(value) or not self.primal.is_small(value)
            if axis != value.rank - 1 - side or not shrinks:
                return None
            total = self.reduce("sum", self.elementwise("mul", self.of(result), result), [axis])
            return self.arrange(total, [*range(axis), None, *range(axis, total.rank)])
        if op.name == "arrange" and all(n == 1 for n, source in zip(result.shape, op["axes"]) if source is None):
            (targets,) = axis_map(op)
            inner = self._sum_after_matmul(result, op["axes"].index(axis))
            return inner and self.arrange(inner, targets, shape)
        if op.name == "reshape" and (axis, result.shape[-1:]) == (value.rank - 1, value.shape[-1:]):
            inner = self._sum_after_matmul(result, result.rank - 1)
            return inner and self.reshaped(inner, shape)
        masks = op.name == "where" and side > 0 and constant_of(op.operands[3 - side]) == 0
        is_linear = masks or op.name in ("cast", "neg", "mul") or (op.name, side) == ("div", 0)
        inner = self._sum_after_matmul(result, axis) if is_linear else None
        return inner and self.cast(inner, widened(value.dtype))

    def _reduce(self, op: Op) -> Cotangents:
        source = op.operands[0]

        def broadcast(value: Value) -> Formula:
            return self.formula(self.arrange(value, axis_map(op)[0], source.shape))

        g = self.of(op.result)
        if op["kind"] == "sum":
            yield source, broadcast(g).value
            for maximum, leak in self.shifts.leaks(self, op, g):
                self.parts.setdefault(maximum, []).append(leak)
        elif op["kind"] == "prod":
            yield source, self._product_of_others(op, broadcast(g)).value
        elif op in self.shifts.reductions:  # A softmax's maximum is not worth storing `source` for.
            is_first, attains, count = self.ties(op)
            shares = is_first | (attains & (broadcast(count) > 1))
            yield source, shares.select(broadcast(self.elementwise("div", g, self.cast(count, g.dtype))), 0).value
        else:
            x = self.formula(self.materialized(source))
            attains = x.equals(broadcast(self.reduce(op["kind"], x.value, op["axes"])))
            if not op.result.rank:  # As in torch, NaNs share the gradient of a whole array's extreme.
                attains |= x.apply("ne", x)
            count = self.reduce("sum", self.cast(attains.value, g.dtype), op["axes"])
            none = self.formula(count).equals(0).select(self.formula(self.const(math.nan, g.dtype)), 0)
            yield source, attains.select(broadcast(self.elementwise("div", g, count)), broadcast(none.value)).value

    def ties(self, extreme: Op) -> tuple[Formula, Formula, Value]:
        with self.inside(Block()) as block:
            flags = argmax_flags(self, extreme)
        self.primal.ops += block.ops  # The forward function then finds and saves the position and the count.
        return flags

    def _product_of_others(self, op: Op, g: Formula) -> Formula:
        """The VJP of `prod`. A single zero among the other elements stays a factor, for second derivatives."""
        x = self.wide(op.operands[0])

        def over_all(kind: str, terms: Formula) -> Formula:
            reduced = self.reduce(kind, terms.value, op["axes"])
            return self.formula(self.arrange(reduced, axis_map(op)[0], x.value.shape))

        is_zero = x.equals(0)
        flags = self.formula(self.cast(is_zero.value, g.value.dtype))
        zeros, rest = is_zero.select(x, 0), is_zero.select(1, x)
        count, lone = over_all("sum", flags) - flags, over_all("sum", zeros) - zeros
        return times(count.equals(0).select(1, count.equals(1).select(lone, 0)), over_all("prod", rest) * g / rest)

    def _dot(self, op: Op) -> Cotangents:
        """The cotangent is rounded to the operands' dtype, so that the backward matmuls use tensor cores too."""
        a, b = op.operands
        dtype = bfloat16 if a.dtype.is_float8 else a.dtype
        g, scale = self.of(op.result), None
        if dtype.is_narrow_float and (scaled := g.made_by("mul")) and not scaled.operands[1].rank:
            g, scale = scaled.operands  # Scaling the result costs less, and cannot underflow.
        g, is_rounded = self.cast(g, dtype), dtype.is_narrow_float

        def flipped(x: Value) -> Value:
            return self.arrange(self.cast(x, dtype), [*range(x.rank - 2), x.rank - 1, x.rank - 2])

        options = {name: item for name, item in op.attributes.items() if name not in ("settled", "cotangent")}
        for side, (operand, factors) in enumerate(((a, [g, flipped(b)]), (b, [flipped(a), g]))):
            options |= {"cotangent": side} if is_rounded else {}  # Reordering may leave that rounding out.
            product = self.value("dot", factors, Tensor(accumulator_dtype(g), operand.shape), **options)
            yield operand, self.elementwise("mul", product, scale) if scale else product

    def _conv(self, op: Op) -> Cotangents:
        """With the cotangent in the result's place, each operand's is the convolution that gives that operand."""
        dtype = bfloat16 if op.operands[0].dtype.is_float8 else op.operands[0].dtype
        arrays = [self.cast(x, dtype) for x in in_roles(op, op.operands, self.of(op.result))]
        for operand, role in zip(op.operands, (role for role in range(3) if role != op["gives"])):
            type, others = Tensor(op.result.dtype, operand.shape), [*arrays[:role], *arrays[role + 1 :]]
            yield operand, self.value("conv", others, type, **op.attributes | {"gives": role})

    def _reshape(self, op: Op) -> Cotangents:
        yield op.operands[0], self.reshaped(self.of(op.result), op.operands[0].shape)

    def _concatenate(self, op: Op) -> Cotangents:
        origin: list[Size] = [0] * op.result.rank
        for part in op.operands:
            yield part, self.load(self.of(op.result), origin, part.shape)
            origin[op["axis"]] += part.shape[op["axis"]]

    def _load(self, op: Op) -> Cotangents:
        source, g = op.operands[0], self.of(op.result)
        if is_whole(op):
            yield source, g
        else:
            self.parts.setdefault(source, [])
            self.windows.setdefault(source, []).append((op, g))

    _slice = _load

    def _gather(self, op: Op) -> Cotangents:
        yield op.operands[0], self.scatter_add(self.of(op.result), indices_of(op), op.operands[0].shape)

    _take = _gather

    def _topk(self, op: Op) -> Cotangents:
        values, positions = op.results
        indices = [positions if i == op["axis"] else self.positions(values.shape, i).value for i in range(values.rank)]
        yield op.operands[0], self.scatter_add(self.of(values), indices, op.operands[0].shape)

    def _store(self, op: Op) -> Cotangents:
        memory, value = op.operands
        g = self.of(memory)
        del self.parts[memory], self.totals[memory]
        yield value, g if is_whole(op) else self.load(g, op["origin"], op["extent"])
        if not is_whole(op):
            written = self.scatter_add(self.full(value.shape, self.const(1, g.dtype)), window_indices(op), memory.shape)
            yield memory, self.formula(written).equals(0).select(self.formula(g), 0).value

    def _scatter(self, op: Op) -> Cotangents:
        memory, value, *indices = op.operands
        g = self.of(memory)
        yield value, gather(self, g, indices, value.shape, padded=True)
        if not op["combine"]:
            del self.parts[memory], self.totals[memory]
            scatter(self, rest := self.in_memory(g), self.zeros(value.shape, g.dtype), indices, None)
            yield memory, self.contents(rest)

    def _scan(self, op: Op) -> Cotangents:
        """Each result is `combine(the result before, the element)`, so the cotangents obey a linear recurrence."""
        axis, shape = op["axis"], op.operands[0].shape
        before = [self.shifted(result, axis, -1, 1) for result in op.results]
        elements = [self.value("arrange", [x], x.type, axes=tuple(range(x.rank))) for x in op.operands]
        with self.inside(Block()) as step:
            combined = op["combine"].build(self, before, elements)
        self.block.ops += step.ops
        sources = [*before, *elements]
        self.active |= depending_on((value for value in sources if value.dtype.is_float), step.ops)

        def pulled_back(seeds: dict[int, Value]) -> list[Value | None]:
            for i, seed in seeds.items():
                self.accumulate(combined[i], seed)
            self.run(step.ops)
            found = [self.total(value) for value in sources]
            for value in (*sources, *step.defined()):
                self.parts.pop(value, None)
                self.totals.pop(value, None)
            return found

        def slopes(i: int) -> list[Value | None]:
            return pulled_back({i: self.full(shape, self.const(1, widened(combined[i].dtype)))})[: len(before)]

        given = {i: g for i, result in enumerate(op.results) if (g := self.total(result))}
        is_product = op["combine"].is_product
        totals = adjoint_recurrence(self, given, slopes, axis, zeros_absorb=is_product)
        if is_product:
            parts: list[Value | None] = [times(self.wide(before[0]), self.formula(totals[0])).value]
        else:
            parts = pulled_back(totals)[len(before) :]
        first = self.positions(shape, axis).equals(0)
        for i, (operand, part) in enumerate(zip(op.operands, parts)):
            if part or i in totals:
                start, later = (self.formula(x) if x else 0 for x in (totals.get(i), part))
                yield operand, first.select(start, later).value
