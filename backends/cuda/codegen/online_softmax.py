"""Prints the two online-softmax ops that skip their rare case with a warp-uniform branch."""

from __future__ import annotations

from functools import partial

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import FIRST, Number, squeeze
from tkdsl.backends.cuda.codegen.scalars import floats, grouped, literal
from tkdsl.ir.builder import constant_of
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import float32
from tkdsl.ir.ops.scheduled import layout_of
from tkdsl.lowering.gpu.layouts.views import Arranged

FEW_ROWS = 4  # in a thread, so that it has some registers to spare for each


def any_factor_differs(out: Emitter, factor: Value) -> str:
    """Whether any thread of the warp has a factor other than 1."""
    rows = Arranged.of(factor).source
    moved = " || ".join(f"{grouped(out.element(rows, FIRST + i))} != 1.0f" for i in range(register_count(rows)))
    return f"__any_sync(~0u, {moved})"


def rescale(out: Emitter, op: Op) -> None:
    tile, factor = op.operands
    variable = out.variables[op.result] = out.materialise(tile, op.result.name or tile.name)

    def scaled(i: Number) -> str:
        return f"{variable}[{i}] = __fmul_rn({variable}[{i}], {out.element(factor, i)});"

    with out.braces(f"if ({any_factor_differs(out, factor)})"):
        out.each(register_count(tile), scaled)


def exponent(out: Emitter, op: Op) -> None:
    """A large anchor is subtracted first, as the program does, and the multiply-add then only scales the difference.

    Each row's form depends on its own anchor alone, so its result does not depend on the others in the warp.
    """
    x, anchor, *constants = op.operands
    factor, slope = map(constant_of, constants)
    view, registers = Arranged.of(anchor), layout_of(x).registers
    rows, count = view.source, register_count(x)
    of_row = [digit.axis is not None and view.axes[digit.axis] is not None for digit in registers]
    variable = out.variables[op.result] = out.materialise(x, "exponent")
    offsets, large = out.names.fresh("offset"), out.names.fresh("large")
    if factor is None:
        times, inverse = out.array(constants[0], "factor"), out.names.fresh("inverse")
        both = f"__fmul_rn({times}, {literal(slope, float32)})"
        out.line(f"const float {inverse} = reciprocal({times});")
    else:
        times, inverse, both = (literal(number, float32) for number in (factor, 1 / factor, factor * slope))

    in_place = out.uses[rows] == 1 and register_count(rows) > FEW_ROWS  # The offsets take the anchors' own registers.

    def scaled(anchor: str) -> str:
        return f"__fmul_rn({anchor}, {literal(-slope, float32)})"

    def of_its_row(array: str, i: Number) -> str:
        return f"{array}[{squeeze(i, registers, of_row)}]"

    offset = partial(of_its_row, offsets)

    def subtracted(i: Number) -> str:
        own, top = f"{variable}[{i}]", out.element(anchor, i)
        difference = f"__fmul_rn(__fsub_rn(__fmul_rn({own}, {times}), {top}), {inverse})"
        return f"if (is_large_anchor({top})) {own} = {difference};"

    out.line(f"float {offsets}[{register_count(rows)}];")
    out.line(f"bool {large} = false;")
    with out.repeated(register_count(rows)) as i:
        out.line(f"{offsets}[{i}] = {out.element(rows, i) if in_place else scaled(out.element(rows, i))};")
        out.line(f"{large} |= is_large_anchor({out.element(rows, i)});")
    with out.braces(f"if (__any_sync(~0u, {large}))"):
        if register_count(rows) > FEW_ROWS:
            out.each(count, subtracted)
        else:
            shifts = out.names.fresh("shift")
            out.line(f"AnchorShift {shifts}[{register_count(rows)}];")
            out.each(register_count(rows), lambda i: f"{shifts}[{i}].set({out.element(rows, i)}, {times}, {inverse});")
            out.each(count, lambda i: f"{variable}[{i}] = {of_its_row(shifts, i)}.of({variable}[{i}]);")
        out.each(register_count(rows), lambda i: f"if (is_large_anchor({out.element(rows, i)})) {offsets}[{i}] = 0.0f;")
    if in_place:
        out.each(register_count(rows), lambda i: f"{offsets}[{i}] = {scaled(f'{offsets}[{i}]')};")

    def paired(i: Number) -> str:
        return f"fma2({out.pair(op.result, i)}, floats({both}), {floats(offset(i), offset(i + 1))})"

    if "paired" in op.attributes:
        out.assign_pairs(variable, x, paired)
    else:
        out.each(count, lambda i: f"{variable}[{i}] = fmaf({variable}[{i}], {both}, {offset(i)});")
