"""Keeps what lies past a length mask, such as `arange(n) < length`, out of every result.

A mask gives the elements past the length a weight of 0, or a score of minus infinity. But 0 times NaN is NaN, and the
unused part of a cache may hold anything. So whatever meets such a weight or score is cleared under the same mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Function, Op, Value
from tkdsl.ir.dtypes import Kind
from tkdsl.ir.ops import OPS, axis_map, is_pure, meaning_of, window_axes
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import at_most
from tkdsl.lowering.conditions import Condition, Regrouped, varying_axes


class Filling(NamedTuple):
    """What a value is wherever a condition fails. It is not `exact` if it rests on a finite mask, such as -1e9."""

    number: Any
    exact: bool = True


def clear_past_lengths(function: Function) -> Function:
    if not any(_length_masks(op, function) for op in function.body.walk()):
        return function
    clearer = _Clearer(function)
    cleared = clearer.run(function)
    return cleared if clearer.cleared else function


def _length_masks(op: Op, function: Function) -> list[tuple[bool, set[int]]]:
    """The outcomes of a comparison that mean "inside a length", each with the axes that its positions run along."""
    if op.name not in ("lt", "le") or op.operands[0].dtype.kind is not Kind.INTEGER:
        return []
    found = []
    for below, (positions, length) in ((True, op.operands), (False, op.operands[::-1])):
        if (axes := varying_axes(positions)) and _counts_up(positions) and axes.isdisjoint(varying_axes(length)):
            sources = backward_slice([length], through=is_pure, inputs=_inputs)
            if not any(value.made_by("iota") for value in sources):
                found += [(below, axes), (not below, axes)]  # padding may come first, too
            elif any(value in function.parameters or value.made_by("load", "gather") for value in sources):
                found.append((below, axes))  # a causal mask, which ends wherever an argument says
    return found


def _counts_up(value: Value, depth: int = 24) -> bool:
    op = value.producer
    if op is None or not depth or op.name not in ("arrange", "reshape", "cast", "add", "sub", "mul"):
        return bool(value.made_by("iota"))
    varying = [operand for operand in op.operands if varying_axes(operand)]
    is_reversed = op.name == "sub" and op.operands[1] in varying
    return not is_reversed and all(_counts_up(operand, depth - 1) for operand in set(varying))


def _inputs(op: Op) -> list[Value]:
    """Without the sizes that only give a shape."""
    return op.inputs() if op.name in ("index", "iota") else op.operands


def _targets(op: Op, operand: int) -> Sequence[int | None]:
    """The axis of the result that each axis of an operand becomes, with its positions unchanged."""
    if op.name != "slice":
        return axis_map(op)[operand]
    kept = window_axes(op)
    return [kept.index(axis) if axis in kept and start == 0 else None for axis, start in enumerate(op["origin"])]


def _vanishes(number: Any) -> bool:
    """Whether a score is so low that its exponential is 0."""
    return isinstance(number, float) and number < 0 and math.exp(number) == 0


def _survives(reduction: Op, filling: Filling) -> bool:
    """Whether a reduction of nothing but this filling gives it again. That of an empty `prod` is 1."""
    if reduction["kind"] == "prod" and not all(at_most(1, reduction.operands[0].shape[i]) for i in reduction["axes"]):
        return False
    return reduction["kind"] in ("max", "min") or bool(filling.number == 0)


class _Clearer(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function
        self.fillings: dict[Value, dict[Condition, Filling]] = {}
        self.counted: dict[Value, set[int]] = {}  # for each mask, the axes of its positions
        self.cleared = False

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not is_pure(op):
            return self.copy(op)
        operands = [self[value] for value in op.operands]
        fillings: dict[Condition, Filling] = {}
        for i, operand in enumerate(operands[:2] if op.name == "dot" else operands[:]):
            for condition, filling in self.fillings.get(operand, {}).items():
                if OPS[op.name].elementwise:
                    found = self._elementwise(op, operands, condition)
                elif op.name == "dot":
                    found = self._product(op, operands, i, condition, filling)
                elif op.name == "reduce":
                    found = filling if _survives(op, filling) else None
                else:
                    found = filling if op.name in ("arrange", "reshape", "slice") else None
                if found and op.name == "reshape":
                    fillings[condition.reshaped(operand.shape, self.type_of(op.result).shape)] = found
                elif found and not (moved := condition.moved(_targets(op, i))).lost_axes:
                    fillings[moved] = found
        (result,) = self.copy(op, operands)
        for wanted, axes in _length_masks(op, self.function):
            self.counted.setdefault(result, set()).update(axes)
            fillings[Condition.of(result, wanted)] = Filling(not wanted)
        self.fillings[result] = fillings
        return [result]

    def _filling(self, value: Value, condition: Condition) -> Filling | None:
        number = constant_of(value)
        return self.fillings.get(value, {}).get(condition) if number is None else Filling(number)

    def _elementwise(self, op: Op, operands: list[Value], condition: Condition) -> Filling | None:
        """Clears in `operands` whichever would spoil the filling of the result."""
        known = [self._filling(operand, condition) for operand in operands]
        if op.name == "where":
            if (test := known[0]) is None:
                return known[1] if known[1] == known[2] else None
            chosen = known[1 if test.number else 2]
            return chosen and Filling(chosen.number, chosen.exact and test.exact)
        found = [filling for filling in known if filling]
        exact = all(filling.exact for filling in found)
        if len(found) == len(known):
            with np.errstate(all="ignore"):
                arrays = (np.asarray(filling.number, x.dtype) for filling, x in zip(found, operands))
                result = np.asarray(meaning_of(op.name)(op, None, *arrays))
            number = float(result) if op.result.dtype.is_float else result.item()
            return Filling(number, exact) if exact or number == 0 or _vanishes(number) else None
        if len(known) != 2 or not found:
            return None
        number, other = found[0].number, known.index(None)
        if op.name in ("and", "or") and op.result.dtype.kind is Kind.BOOL:
            return found[0] if number == (op.name == "or") else None
        scales = op.name == "mul" or (op.name == "div" and other == 1)
        shifts = op.name == "add" or (op.name == "sub" and other == 1)
        if op.name == "sub" and other == 0 and _vanishes(-number):
            number, shifts = -number, True
        if not ((scales and number == 0) or ((scales or shifts) and _vanishes(number))):
            return None
        exact = exact and (number == 0 or (shifts and math.isinf(number)))  # a scale may turn out to be negative
        if shifts or number == 0:
            in_other = condition.in_operand(op, other)  # a scalar has none of the result's axes
            operands[other] = self._clear(operands[other], in_other, exact, int(op.name == "div"))
        return Filling(number, exact)

    def _product(
        self, op: Op, operands: list[Value], side: int, condition: Condition, filling: Filling
    ) -> Filling | None:
        if filling.number != 0:
            return None
        *batch, rows, columns = range(op.result.rank)
        summed, targets = (columns, [*batch, None, rows]) if side == 0 else (rows, [*batch, columns, None])
        if summed in self._positions(condition) and (rows + columns - summed) not in self._positions(condition):
            operands[1 - side] = self._clear(operands[1 - side], condition.moved(targets), filling.exact, 0)
        return None if operands[2:] else filling

    def _positions(self, condition: Condition) -> set[int]:
        """The axes of the array along which the mask counts."""
        test = condition.test
        counted = range(len(test.shape)) if isinstance(test, Regrouped) else self.counted[test]
        return {axis for i in counted if (axis := condition.axes[i]) is not None}

    def _clear(self, value: Value, condition: Condition, exact: bool, number: int) -> Value:
        """`value`, with `number` where `condition` fails. If its weight there may not be 0, finite elements stay."""
        if not self._may_hold_anything(value, condition):
            return value
        if (op := value.made_by("cast")) and op.operands[0].dtype.is_float:  # so that a product can stay narrow
            cleared = self.cast(self._clear(op.operands[0], condition, exact, number), value.dtype)
        else:
            cleared = self._select(value, condition, exact, number)
        if cleared is not value:
            kept = {other: known for other, known in self.fillings.get(value, {}).items() if known.number == number}
            self.fillings[cleared] = kept | ({condition: Filling(number)} if exact and not condition.lost_axes else {})
        return cleared

    def _select(self, value: Value, condition: Condition, exact: bool, number: int) -> Value:
        outside = self.const(number, value.dtype)
        if not exact:
            if not value.dtype.is_float or value.dtype.is_float8:
                return value
            finite = self.elementwise("lt", self.elementwise("abs", value), self.const(math.inf, value.dtype))
            outside = self.elementwise("where", finite, value, outside)
        self.cleared = True
        return self.elementwise("where", condition.build(self, value.shape), value, outside)

    def _may_hold_anything(self, value: Value, condition: Condition) -> bool:
        """Whether its elements past the length come from floats in memory, or by way of indices that may be junk."""
        pending, seen = [(value, condition)], set[tuple[Value, Condition]]()
        while pending:
            value, condition = pending.pop()
            if not self._positions(condition) or self._filling(value, condition) or (value, condition) in seen:
                continue
            seen.add((value, condition))
            op = value.producer
            if op and OPS[op.name].axes:
                test = self._filling(op.operands[0], condition) if op.name == "where" else None
                used = [1 if test.number else 2] if test and test.exact else range(len(op.operands))
                pending += [(op.operands[i], condition.in_operand(op, i)) for i in used]
            elif not value.made_by("iota") and (value.dtype.is_float or not value.made_by("load")):
                return True
        return False
