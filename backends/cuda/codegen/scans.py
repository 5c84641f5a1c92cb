"""Prints scans: serially over a thread's registers and by shuffles across lanes, one sub-axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tkdsl.backends.cuda.codegen import scalars
from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import Number, spread, total
from tkdsl.backends.cuda.codegen.memory.loads_stores import shared_address
from tkdsl.backends.cuda.codegen.scalars import C_TYPES
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import DType
from tkdsl.ir.layouts import places
from tkdsl.ir.ops.scans import Step
from tkdsl.ir.ops.scheduled import layout_of

Combine = Callable[[Sequence[str], Sequence[str]], str]
_Typed = tuple[str, DType]


def _combiner(out: Emitter, op: Op, values: Sequence[Value]) -> Combine:
    """Declares the user's function. The statement that calls it leaves the result in its later arguments."""
    name = out.names.fresh("combine")
    with out.names.scope():
        earlier, later = ([(out.names.fresh(side), x.dtype) for x in values] for side in ("earlier", "later"))
        listed = [f"{C_TYPES[dtype]} {code}" for code, dtype in earlier]
        listed += [f"{C_TYPES[dtype]}& {code}" for code, dtype in later]

        def declared(code: str, dtype: DType) -> _Typed:
            out.line(f"const {C_TYPES[dtype]} {(variable := out.names.fresh('t'))} = {code};")
            return variable, dtype

        def make(step: Step, operands: list[_Typed]) -> _Typed:
            if step.name == "const":
                return scalars.literal(step.value, step.dtype), step.dtype
            codes, dtypes = zip(*operands)
            return declared(scalars.pointwise(step.name, codes, dtypes[0], step.dtype), step.dtype)

        with out.braces(f"const auto {name} = []({', '.join(listed)})"):
            results = [declared(*x) if x in later else x for x in op["combine"].apply(earlier, later, make)]
            for (target, _), (result, _) in zip(later, results):
                out.line(f"{target} = {result};")
    out.lines[-1] += ";"
    return lambda before, after: f"{name}({', '.join([*before, *after])});"


def _at(arrays: Sequence[str], i: Number) -> list[str]:
    return [f"{array}[{i}]" for array in arrays]


def scan_chunks(out: Emitter, op: Op) -> None:
    """Scans each warp's chunks. All the lanes that share a chunk keep its total in the chunk's first register."""
    layout, count = layout_of(op.results[0]), len(op.operands)
    scanned = [out.declare(result) for result in op.results[:count]]
    totals = [out.declare(Value(x.type), f"{name}_total") for x, name in zip(op.operands, scanned)]
    for array, operand in zip(scanned + totals, op.operands * 2):
        out.assign(array, operand)
    combine, registers = _combiner(out, op, op.operands), layout.registers
    outer = [True] * len(registers)

    def over(chosen: Sequence[bool], name: str) -> tuple[str, Number]:
        length = math.prod(digit.size for digit, keep in zip(registers, chosen) if keep)
        heading = f"{out.unrolled(length, name=name)} " if length > 1 else ""
        return heading, spread(Number.counter(name, length), registers, chosen)

    digits = [(d, place, k) for k, (d, place) in enumerate(places(registers))]
    digits += [(d, place, -1) for d, place in places(layout.lanes_and_warps()[0])]
    for digit, place, k in sorted(digits, key=lambda entry: entry[0].stride):
        if digit.axis != op["axis"] or digit.stride >= op["span"]:
            continue
        members, j = over([not keep for keep in outer], "j")
        outer = [keep and other != k for other, keep in enumerate(outer)]
        chunks, i = over(outer, "i")
        with out.braces(chunks.strip()):
            if k >= 0:
                with out.braces(f"UNROLLED for (int step = {place}; step < {place * digit.size}; step += {place})"):
                    later = [f"{array}[{total([i, 'step'])}]" for array in totals]
                    out.line(members + combine(_at(totals, i), [f"{x}[{total([i + j, 'step'])}]" for x in scanned]))
                    out.line(combine(_at(totals, i), later))
                    out.line(" ".join(f"{first} = {last};" for first, last in zip(_at(totals, i), later)))
                continue
            with out.braces(f"UNROLLED for (int step = {place}; step < {place * digit.size}; step *= 2)"):
                others = [out.names.fresh("other") for _ in totals]
                for other, own in zip(others, _at(totals, i)):
                    out.line(f"auto {other} = shuffle({own}, step);")
                with out.braces("if (tid & step)"):
                    out.line(members + combine(others, _at(scanned, i + j)))
                    out.line(combine(others, _at(totals, i)))
                with out.braces("else"):
                    out.line(combine(_at(totals, i), others))
                    out.line(" ".join(f"{own} = {other};" for own, other in zip(_at(totals, i), others)))
    for result, array in zip(op.results[count:], totals):
        out.assign(out.declare(result), result, lambda i, array=array: f"{array}[{spread(i, registers, outer)}]")  # type: ignore[misc]


def join_chunks(out: Emitter, op: Op) -> None:
    layout, axis, count = layout_of(op.results[0]), op["axis"], len(op.results)
    for result, operand in zip(op.results, op.operands):
        out.variables[result] = out.materialise(operand, result.name)
    combine = _combiner(out, op, op.results)
    with out.repeated(register_count(op.results[0])) as i:
        at = [out.coordinate(layout, a, i) for a in range(op.results[0].rank)]
        chunk = out.names.fresh("scan_chunk")
        out.line(f"const int {chunk} = unsigned({at[axis]}) / {op['span']};")
        at[axis] = f"({chunk} - 1)"
        earlier = [f"*(const {C_TYPES[x.dtype]}*)({shared_address(out, x, at)})" for x in op.operands[count:]]
        out.line(f"if ({chunk} > 0) {combine(earlier, _at([out.variables[x] for x in op.results], i))}")
