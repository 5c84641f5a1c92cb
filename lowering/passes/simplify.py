"""Constant folding, common-subexpression elimination (CSE), dead-code elimination and loop-invariant code motion."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tkdsl.ir.analysis.value_ranges import ends_of
from tkdsl.ir.builder import Builder, constant_of
from tkdsl.ir.core import Block, Function, Op, Range, Type, Value
from tkdsl.ir.dtypes import convert
from tkdsl.ir.ops import OPS, Effect, is_guarded, is_pure, reads_memory, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import at_most
from tkdsl.lowering.passes.dce import rewrite_function, rewrite_in_place
from tkdsl.lowering.rewriting import expand_ops

_RIGHT_IDENTITY = {"mul": 1, "div": 1, "sub": 0}
_OPPOSITE = {"min": "max", "max": "min"}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor", "eq", "ne"}  # `maximum` is not, for zeros of opposite signs


class Simplifier(Rewriter):
    """A rewriter that simplifies what it copies. `written` is the memory whose loads may not be shared."""

    def __init__(self, written: set[Value]) -> None:
        super().__init__()
        self.written = written
        self.seen: ChainMap[Hashable, Value] = ChainMap()

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.seen = self.seen, self.seen.new_child()
        with super().inside(block):
            yield block
        self.seen = outer

    def bind(self, old: Value, new: Value) -> None:
        super().bind(old, new)
        if old in self.written:
            self.written.add(new)

    def value(self, name: str, operands: Sequence[Value], type: Type, **attributes: Any) -> Value:
        if name == "alloc" or (OPS[name].effect is Effect.READ and operands[0] in self.written):
            return super().value(name, operands, type, **attributes)
        exact = (x.hex() if isinstance(x, float) else x for x in attributes.values())  # This keeps -0.0 apart from 0.0.
        key = name, frozenset(operands) if name in _COMMUTATIVE else tuple(operands), type, *attributes, *exact
        if key not in self.seen:
            self.seen[key] = super().value(name, operands, type, **attributes)
        return self.seen[key]

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands = [self[value] for value in op.operands]
        if op.name == "if" and (known := constant_of(operands[0])) is not None:
            return self.inline(op.regions[0 if known else 1])
        if op.name == "for" and at_most(self.mapped(op.axes[0].range.stop - op.axes[0].range.start), 0):
            return operands
        if op.name == "expect":
            if constant_of(operands[0]) is True or ("expect", operands[0]) in self.seen:
                return []
            self.seen["expect", operands[0]] = operands[0]
        if not (is_pure(op) or reads_memory(op)):
            return self.copy(op)
        attributes = {name: self.mapped(item) for name, item in op.attributes.items()}
        return [self.simplified(op.name, operands, self.type_of(op.result), attributes)]

    def simplified(self, name: str, operands: list[Value], type: Type, attributes: dict[str, Any]) -> Value:
        if name == "index":
            return self.index(attributes["size"], type.dtype)
        if name == "arrange":
            return self.arrange(operands[0], attributes["axes"], type.shape)
        if name == "mask" and at_most(type.shape[attributes["axis"]], attributes["extent"]):
            return operands[0]
        if name == "mask" or not OPS[name].elementwise:
            return self.value(name, operands, type, **attributes)
        operands = [self._unbroadcast(operand) for operand in operands]
        if name == "neg" and type.dtype.is_float and (extreme := self._opposite_extreme(operands[0])):
            return extreme
        if name == "div" and type.dtype.is_float and (reciprocal := _exact_reciprocal(operands[1])):
            name, operands = "mul", [operands[0], self.const(reciprocal, type.dtype)]
        if name in _COMMUTATIVE:
            operands.sort(key=_uniformity)
        if name in ("lt", "le") and type.rank and _always_holds(name, *operands):
            return self.full(type.shape, self.const(True, type.dtype))
        identity = name in _RIGHT_IDENTITY and _is_exactly(operands[1], _RIGHT_IDENTITY[name])
        if name == "cast":
            result = self.cast(operands[0], type.dtype)
        else:
            result = operands[0] if identity else self.elementwise(name, *operands, dtype=type.dtype, **attributes)
        return result if result.rank == type.rank else self.full(type.shape, result)

    def _opposite_extreme(self, value: Value) -> Value | None:
        """`-(-x).min()` is `x.max()`."""
        op = value.made_by("reduce")
        negated = op.operands[0].made_by("neg") if op and op["kind"] in _OPPOSITE else None
        if not (op and negated):
            return None
        return self.value("reduce", negated.operands, value.type, **op.attributes | {"kind": _OPPOSITE[op["kind"]]})

    def _unbroadcast(self, value: Value) -> Value:
        op = value.made_by("arrange")
        return op.operands[0] if op and not op.operands[0].rank else value


def _uniformity(value: Value) -> int:
    """The canonical order of commutative operands, on which passes may rely: tile, broadcast, scalar, constant."""
    if not value.rank:
        return 2 if constant_of(value) is None else 3
    view = value.made_by("arrange")
    return int(view is not None and any(axis is None and size != 1 for axis, size in zip(view["axes"], value.shape)))


def _is_exactly(value: Value, number: int) -> bool:
    """Subtracting -0.0 is no identity: it turns -0.0 into 0.0."""
    constant = constant_of(value)
    return bool(constant == number and math.copysign(1, constant) > 0)


def _exact_reciprocal(divisor: Value) -> float | None:
    """Dividing by a power of two gives the same bits as multiplying by its reciprocal, if the dtype holds that."""
    number = constant_of(divisor)
    if number is None or abs(math.frexp(number)[0]) != 0.5:
        return None
    reciprocal = 1 / float(number)
    return reciprocal if math.isfinite(reciprocal) and convert(reciprocal, divisor.dtype).item() == reciprocal else None


def _always_holds(comparison: str, small: Value, large: Value) -> bool:
    """Whether value ranges prove the comparison, as for a length mask in a loop that stops at that length."""
    below, above = ends_of(small), ends_of(large)
    return bool(below and above and at_most(below.high + (comparison == "lt"), above.low))


def simplify(function: Function) -> Function:
    return rewrite_function(function, Simplifier(written_memory(function.body)))


def simplify_consumers(consumer: Block, grid: Op) -> None:
    rewrite_in_place(consumer, Simplifier(written_memory(grid)))


def hoist_loop_invariants(grid: Op) -> None:
    """Loop-invariant code motion, of pure ops, checks, and loads from memory that the grid does not write."""
    hoist_invariants(grid.body, written_memory(grid))


def hoist_invariants(block: Block, written: set[Value]) -> None:
    expand_ops(block, lambda op: _with_invariants_hoisted(op, written))


def _with_invariants_hoisted(op: Op, written: set[Value]) -> list[Op]:
    if op.name != "for":
        return [op]
    varying, hoisted, staying = set(op.body.arguments), [], []
    for inner in op.body.ops:
        movable = is_pure(inner) or (reads_memory(inner) and inner.operands[0] not in written)
        if movable and varying.isdisjoint(inner.inputs()):
            hoisted.append(inner)
        elif inner.name == "expect" and not is_guarded(op) and varying.isdisjoint(inner.inputs()):
            hoisted += _before_loop(inner, op.axes[0].range)
        else:
            staying.append(inner)
            varying.update(inner.results)
    op.body.ops = staying
    return [*hoisted, op]


def _before_loop(check: Op, span: Range) -> list[Op]:
    """Hoists a check out of a loop, with a guard so that it passes if the loop has no iterations."""
    builder, (holds, *shown) = Builder(), check.operands
    builder.location = check.location
    is_empty = builder.elementwise("le", builder.index(span.stop), builder.index(span.start))
    builder.add("expect", [builder.elementwise("or", holds, is_empty), *shown], **check.attributes)
    return builder.block.ops
