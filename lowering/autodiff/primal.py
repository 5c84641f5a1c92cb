"""Analyses the primal (the function being differentiated): activity, uses and array sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.dependence import backward_slice, forward_slice
from tkdsl.ir.assumptions import TYPICAL_SIZE
from tkdsl.ir.core import Function, Memory, Op, Value
from tkdsl.ir.ops import OPS, Effect, axis_map
from tkdsl.ir.sizes import Size, evaluate, symbols
from tkdsl.lowering.rewriting import Uses

REMEDY = "register a gradient with `@kernel.backward`"
_LINEAR = ("add", "sub", "neg", "cast", "where")


class NotDifferentiable(CompileError):
    """No gradient can be derived for a kernel."""


def refuse_updates(function: Function) -> None:
    for op in function.body.walk():
        if OPS[op.name].effect is Effect.WRITE and (memory := op.operands[0]) in function.parameters:
            message = f"cannot derive the gradient of `{function.name}`, which updates `{memory.name}` in place"
            raise NotDifferentiable(message, op.location, f"{REMEDY}, or return the new array")


def mark_speculated(function: Function) -> None:
    """Marks the elementwise ops whose results a branch may leave unused, or that the parser has moved out of one.

    They then get a cotangent of 0, which must not become NaN where their derivative is infinite or undefined.
    """
    ops = list(function.body.walk())
    choices = (op for op in ops if op.name == "where" and (not op.result.rank or "speculated" in op.attributes))
    roots = [x for op in choices for x in op.operands]
    roots += [x for op in ops if op.name == "if" for x in op.free_values()]
    for value in backward_slice(roots, through=lambda op: OPS[op.name].elementwise, inputs=differentiable_operands):
        if (op := value.producer) and OPS[op.name].elementwise and op.name not in _LINEAR and value.dtype.is_float:
            op.attributes["speculated"] = True


def changed_by(op: Op) -> list[Value]:
    """Returns the memory that `op` writes, or else its results."""
    return op.operands[:1] if OPS[op.name].effect is Effect.WRITE else op.results


def differentiable_operands(op: Op) -> list[Value]:
    """A loop or branch has none of its own, since each of its results depends only on what is merged into it."""
    return [] if op.regions or op.name == "stop_gradient" else [x for x in op.operands if x.dtype.is_float]


def depending_on(sources: Iterable[Value], ops: Sequence[Op]) -> set[Value]:
    """Activity analysis: returns the float values and memory that depend on `sources`."""
    return forward_slice(
        sources, ops, inputs=differentiable_operands, outputs=lambda op: (x for x in changed_by(op) if x.dtype.is_float)
    )


class Primal(Uses):
    """A function's body, or the `ops` of a region in it. Sizes are compared symbolically, so all calls save alike."""

    def __init__(self, function: Function, wanted: Collection[Value], ops: Sequence[Op] | None = None) -> None:
        super().__init__(function.body.ops[:-1] if ops is None else ops)
        self.results = function.body.ops[-1].operands
        self.active = depending_on(wanted, self.ops)
        self.sizes = set(function.sizes)
        self.ends = [value for value in (*function.parameters, *self.results) if isinstance(value.type, Memory)]

    def is_small(self, value: Value) -> bool:
        """Whether `value` is no larger than some argument or result."""
        lengths = self._lengths(value)
        return any(lengths <= self._lengths(end) and self.volume(value) <= self.volume(end) for end in self.ends)

    def volume(self, value: Value) -> int:
        """Returns a typical element count of `value`, without its broadcast axes."""
        volume = math.prod(_varying_shape(value))
        return evaluate(volume, {s: TYPICAL_SIZE if s in self.sizes else 1 for s in symbols(volume)})

    def _lengths(self, value: Value) -> Counter[object]:
        return Counter(s for size in _varying_shape(value) for s in set(symbols(size)) if s in self.sizes)


def _varying_shape(value: Value) -> list[Size]:
    if op := value.made_by("arrange"):
        return [size for size, target in zip(op.operands[0].shape, axis_map(op)[0]) if target is not None]
    return list(value.shape)
