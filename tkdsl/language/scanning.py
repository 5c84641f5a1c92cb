"""Prefix scans: `cumsum`, `cumprod`, and `scan` with the user's own function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.analysis.dependence import backward_slice, operands_of
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Block, Op, Shape, Tensor, Value
from tkdsl.ir.dtypes import DType, complex64, float32, float64
from tkdsl.ir.ops import OPS, has_side_effects, scans
from tkdsl.ir.ops.complex_numbers import PARTS, from_parts, part_of
from tkdsl.ir.ops.scans import Combiner, Step
from tkdsl.language.arithmetic import astype
from tkdsl.language.broadcasting import common_dtype, common_shape, stretch
from tkdsl.language.complex_rules import on_complex
from tkdsl.language.indexing.selections import Run, Selection
from tkdsl.language.numbers.python_numbers import narrowed
from tkdsl.language.numbers.untyped import accumulated, are_untyped, combined, has_float_dtype, origin_of, untyped
from tkdsl.language.reducing import accumulator
from tkdsl.language.scope import builtin, current
from tkdsl.language.shaping import flattened_unless
from tkdsl.language.values import (
    Array,
    NeedsConstant,
    Untyped,
    axis_number,
    default_dtype,
    is_numeric,
    operand,
    same_kind,
    what,
)

_ELEMENTWISE = "`combine` sees one element of each array at a time: use operators, `tk.where` and elementwise functions"


def _running(name: str, a: Any, axis: Any, dtype: Any) -> Array:
    if isinstance(a, Untyped):
        if dtype is None:
            return accumulated([a], lambda x: _running(name, x, axis, None))
        a = astype(a, accumulator(a.dtype, dtype)[0])
    x, axis = flattened_unless(a, axis)
    working, wanted = accumulator(x.dtype, dtype)
    if working is complex64:
        return on_complex("cumsum" if name == "add" else "cumprod", astype(x, working), axis)  # type: ignore[no-any-return]
    combiner = Combiner((Step(name, working, (0, 1)),), (2,))
    return astype(Array(scans.scan(current(), [astype(x, working).value], axis, combiner)[0]), wanted)


@builtin
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    """The running sum along `axis`, or of the flattened array, in the dtype of `sum`."""
    return _running("add", a, axis, dtype)


@builtin
def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    """The running product along `axis`, or of the flattened array, in the dtype of `prod`."""
    return _running("mul", a, axis, dtype)


@builtin
def scan(combine: Any, xs: Any, axis: Any = 0, reverse: Any = False) -> Any:
    """The inclusive scan of an array, or of a tuple of them, under the associative `combine(earlier, later)`."""
    scope, several = current(), isinstance(xs, tuple | list)
    if not isinstance(reverse, int):
        raise NeedsConstant(f"`reverse` must be a constant, not {what(reverse)}", hint="make it keyword-only")
    if not (arrays := [operand(x) for x in (xs if several else [xs])]):
        raise CompileError("`scan` needs at least one array", hint="write `tk.scan(combine, (a, b), axis)`")
    shape = common_shape([x.shape for x in arrays], lambda: f"cannot scan {' with '.join(map(what, arrays))}")
    stays_untyped = are_untyped(arrays)
    is_double = stays_untyped or any(has_float_dtype(x) and x.dtype is float64 for x in arrays)
    axis = axis_number(axis, len(shape))
    dtypes = [
        float64 if is_double and x.dtype.is_float and not has_float_dtype(x) else default_dtype(x) for x in arrays
    ]
    while (trace := _Trace(combine, xs if several else None, dtypes)).dtypes != dtypes:
        dtypes = trace.dtypes  # as `a * b` does, the narrower array takes the dtype that it meets
    combiner, captured = trace.close()

    def flipped(value: Value) -> Value:
        return _flip(value, shape, axis) if reverse else value

    operands = [*_in_parts(astype(x, dtype).value for x, dtype in zip(arrays, dtypes)), *captured]
    results = scans.scan(scope, [flipped(stretch(value, shape)) for value in operands], axis, combiner)
    totals = [Array(flipped(value)) for value in _from_parts(results, dtypes)]
    if stays_untyped:
        origin = combined([origin_of(x) for x in arrays])
        totals = [untyped(scope.cast(x.value, float32), x.value, origin) if x.dtype is float64 else x for x in totals]
    return same_kind(xs, totals) if several else totals[0]


def _in_parts(values: Iterable[Value]) -> list[Value]:
    """A complex array is scanned as two real ones."""
    found: list[Value] = []
    for value in values:
        found += [part_of(current(), value, name) for name in PARTS] if value.dtype is complex64 else [value]
    return found


def _from_parts(values: Iterable[Value], dtypes: Sequence[DType]) -> list[Value]:
    rest = iter(values)
    return [from_parts(current(), next(rest), next(rest)) if dtype is complex64 else next(rest) for dtype in dtypes]


def _flip(value: Value, shape: Shape, axis: int) -> Value:
    picks = [Run(shape[i] - 1, i, -1) if i == axis else Run(0, i) for i in range(len(shape))]
    return Selection(shape, tuple(picks)).read(value)


class _Trace:
    """The ops of one call of `combine` on scalars."""

    def __init__(self, combine: Any, model: Sequence[Any] | None, dtypes: list[DType]) -> None:
        scope = current()
        real_dtypes = [part for dtype in dtypes for part in ([float32, float32] if dtype is complex64 else [dtype])]
        self.earlier, self.later = ([Value(Tensor(dtype)) for dtype in real_dtypes] for _ in range(2))
        with scope.inside(Block()) as self.block:
            sides = [_from_parts(side, dtypes) for side in (self.earlier, self.later)]
            items = [same_kind(model, map(Array, side)) if model else Array(side[0]) for side in sides]
            returned = scope.call(combine, items, {})
            parts = list(returned) if model and isinstance(returned, tuple | list) else [returned]
            if len(parts) != len(dtypes) or not all(map(is_numeric, parts)):
                wanted = f"a tuple of {len(dtypes)}" if model else "one array"
                hint = "`combine(earlier, later)` takes and returns the same kind of thing as `xs`"
                raise CompileError(f"`combine` must return {wanted}, not {what(returned)}", hint=hint)
            results = list(map(operand, parts))
            self.dtypes = [common_dtype([Array(x), y], False) for x, y in zip(sides[1], results)]
            self.results = _in_parts(map(narrowed, results, self.dtypes))

    def close(self) -> tuple[Combiner, list[Value]]:
        """Closure conversion: the combiner and its captured values, each of which is scanned as one more, constant
        array."""
        varying, inner = {*self.earlier, *self.later}, []
        for op in self.block.ops:
            if has_side_effects(op):
                raise CompileError("`combine` may not store or print", op.location, "it runs in no fixed order")
            if varying.isdisjoint(op.free_values()):
                current().block.ops.append(op)
            elif op.name != "expect":
                varying.update(op.results)
                inner.append(op)
        live = backward_slice(self.results, inner, inputs=operands_of)  # later passes cannot see into a combiner
        inner = [op for op in inner if not live.isdisjoint(op.results)]
        used = dict.fromkeys([*(value for op in inner for value in op.operands), *self.results])
        captured = [value for value in used if value not in varying and constant_of(value) is None]
        count = len(self.later) + len(captured)
        slots = {value: i for i, value in enumerate(self.earlier)}
        slots |= {value: count + i for i, value in enumerate([*self.later, *captured])}
        steps: list[Step] = []

        def add(step: Step) -> int:
            steps.append(step)
            return 2 * count + len(steps) - 1

        def slot(value: Value) -> int:
            return slots[value] if value in slots else add(Step("const", value.dtype, value=constant_of(value)))

        for op in inner:
            if _only_broadcasts(op):
                slots[op.result] = slots[op.operands[0]]
            elif OPS[op.name].elementwise:
                operands = tuple(map(slot, op.operands))
                slots[op.result] = add(Step(op.name, op.result.dtype, operands, tie=op.attributes.get("tie")))
            else:
                raise CompileError("`combine` must work element by element", op.location, _ELEMENTWISE)
        results = tuple(map(slot, [*self.results, *captured]))
        return Combiner(tuple(steps), results), captured


def _only_broadcasts(op: Op) -> bool:
    if op.name != "arrange":
        return False
    added = op.result.rank - op.operands[0].rank
    return all(axis in (None, i - added) for i, axis in enumerate(op["axes"]))
