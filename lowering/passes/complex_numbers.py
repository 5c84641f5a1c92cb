"""Takes complex numbers out of the IR in two steps, so that no later pass and no back end need know them.

The language computes with real and imaginary parts, and only moves whole numbers. `split_complex` moves the parts
instead, which leaves complex numbers in memory alone. `complex_as_words` then treats that memory as 64-bit integers,
so that it is read and written in contiguous vectors, whatever its strides.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir.builder import loop_body
from tkdsl.ir.core import Block, Function, Memory, Op, Type, Value
from tkdsl.ir.dtypes import complex64, float32, uint32, uint64
from tkdsl.ir.ops import OPS, Effect
from tkdsl.ir.ops.complex_numbers import PARTS, from_parts, part_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.passes.dce import rewrite_function

_MOVES = ("const", "arrange", "reshape", "slice", "take", "concatenate", "where", "alloc")
_NUMBERS = ("value", "fill")  # the attributes that hold an element


def has_complex(function: Function) -> bool:
    results = (value for op in function.body.walk() for value in op.results)
    return any(value.dtype is complex64 for values in (function.parameters, results) for value in values)


def split_complex(function: Function, in_memory: bool = False) -> Function:
    """With `in_memory`, each complex array also becomes two, among the parameters and the results too."""
    if not has_complex(function):
        return function
    splitter = _Splitter(in_memory)
    parameters = splitter.declare(function.parameters)
    return replace(_rewritten(function, splitter), parameters=parameters)


def complex_as_words(function: Function) -> Function | None:
    return _rewritten(function, _Packer()) if has_complex(function) else None


def _rewritten(function: Function, rewriter: Rewriter) -> Function:
    """The checks before the launch may use complex scalars too."""
    rewritten = rewrite_function(replace(function, checks=Block()), rewriter)
    with rewriter.inside(Block()) as checks:
        rewriter.visit_all(function.checks.ops)
    return replace(rewritten, checks=checks)


class _Splitter(Rewriter):
    def __init__(self, in_memory: bool) -> None:
        super().__init__()
        self.in_memory = in_memory
        self.parts: dict[Value, Sequence[Value]] = {}

    def is_split(self, value: Value) -> bool:
        return value.dtype is complex64 and (self.in_memory or not isinstance(value.type, Memory))

    def types_of(self, old: Value) -> list[Type]:
        return [replace(self.type_of(old), dtype=float32)] * 2 if self.is_split(old) else [self.type_of(old)]

    def declare(self, olds: Sequence[Value]) -> list[Value]:
        for old in olds:
            if self.is_split(old) and isinstance(old.type, Memory):
                self.parts[old] = [Value(type, f"{old.name}_{name}") for type, name in zip(self.types_of(old), PARTS)]
        return [new for old in olds for new in self.parts.get(old, [old])]

    def parts_of(self, old: Value) -> Sequence[Value]:
        if old in self.parts or not self.is_split(old):
            return self.parts.get(old, [self[old]])
        return [part_of(self, self[old], name) for name in PARTS]  # It was loaded, or is a scalar argument.

    def spread(self, olds: Iterable[Value]) -> list[Value]:
        return [new for old in olds for new in self.parts_of(old)]

    def bind_all(self, olds: Iterable[Value], news: Iterable[Value]) -> None:
        remaining = iter(news)
        for old in olds:
            if self.is_split(old):
                self.parts[old] = next(remaining), next(remaining)
                for part, name in zip(self.parts[old], PARTS):
                    part.name = part.name or (old.name and f"{old.name}_{name}")
            else:
                self.bind(old, next(remaining))

    def visit(self, op: Op) -> None:
        self.location = op.location
        accesses_memory = OPS[op.name].effect in (Effect.READ, Effect.WRITE)
        if not any(map(self.is_split, (*op.operands, *op.results))):
            super().visit(op)
        elif op.name in PARTS:
            self.bind(op.result, self.parts_of(op.operands[0])[PARTS.index(op.name)])
        elif op.name == "complex":
            parts = self.spread(op.operands)
            shape = self.type_of(op.result).shape
            self.bind_all(op.results, (x if x.rank == len(shape) else self.full(shape, x) for x in parts))
        elif op.regions or op.name in ("yield", "return"):
            self._carry(op)
        elif accesses_memory and not self.in_memory:
            operands = [from_parts(self, *self.parts_of(x)) if self.is_split(x) else self[x] for x in op.operands]
            self.values.update(zip(op.results, self.copy(op, operands)))
        elif accesses_memory or op.name in _MOVES:
            self.bind_all(op.results, [result for index in range(2) for result in self._for_part(op, index)])
        else:
            hint = "apply it to `.real` and `.imag`, or to `tk.abs`"
            raise CompileError(f"`{op.name}` does not take complex numbers", op.location, hint)

    def _for_part(self, op: Op, index: int) -> list[Value]:
        operands = [self.parts_of(x)[index] if self.is_split(x) else self[x] for x in op.operands]
        attributes = {name: self.mapped(item) for name, item in op.attributes.items()}
        for name in _NUMBERS:
            if attributes.get(name) is not None:
                attributes[name] = getattr(complex(attributes[name]), PARTS[index])
        return self.add(op.name, operands, [self.types_of(x)[0] for x in op.results], **attributes).results

    def _carry(self, op: Op) -> None:
        """Copies a loop, a branch or the end of one, with two values in the place of each complex one."""
        operands, axes, regions = self.spread(op.operands), [self.copy_axis(axis) for axis in op.axes], []
        attributes = op.attributes | ({"ranges": tuple(axis.range for axis in axes)} if axes else {})
        for region in op.regions:
            olds = op.carried if op.name == "for" else []
            carried = [Value(type, old.name) for old in olds for type in self.types_of(old)]
            self.bind_all(olds, carried)
            with self.inside(loop_body(axes, carried)) as block:
                self.visit_all(region.ops)
            regions.append(block)
        self.location = op.location
        types = [type for old in op.results for type in self.types_of(old)]
        self.bind_all(op.results, self.add(op.name, operands, types, regions, **attributes).results)


class _Packer(Rewriter):
    """The real part is the low half of a word."""

    def type_of(self, old: Value) -> Type:
        type = super().type_of(old)
        return replace(type, dtype=uint64) if type.dtype is complex64 else type

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands = [self[value] for value in op.operands]
        if op.name in PARTS:
            word = operands[0] if op.name == "real" else self.elementwise("shr", operands[0], self.const(32, uint64))
            return [self.elementwise("bitcast", self.cast(word, uint32), dtype=float32)]
        if op.name == "complex":
            low, high = (self.cast(self.elementwise("bitcast", part, dtype=uint32), uint64) for part in operands)
            return [self.elementwise("or", low, self.elementwise("shl", high, self.const(32, uint64)))]
        if op.name in ("const", "alloc") and op.result.dtype is complex64:
            numbers = {name: np.complex64(op[name]) for name in _NUMBERS if op.attributes.get(name) is not None}
            return self.copy(op, operands, **{name: int(z.view(np.uint64)) for name, z in numbers.items()})
        return self.copy(op)
