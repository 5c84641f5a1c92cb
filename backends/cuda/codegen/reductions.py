"""Prints reductions: over a thread's own registers, then across the lanes of a warp."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen import scalars
from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import Number, spread
from tkdsl.backends.cuda.codegen.memory.loads_stores import shared_address
from tkdsl.ir.core import Op
from tkdsl.ir.ops.elementwise import REDUCTIONS
from tkdsl.ir.ops.scheduled import layout_of


def reduce(out: Emitter, op: Op) -> None:
    source, dtype = op.operands[0], op.result.dtype
    axis, layout = op["axis"] if op.name == "partial" else op["axes"][0], layout_of(source)
    along = [digit.axis == axis for digit in layout.registers]
    variable, count = out.declare(op.result), register_count(op.result)
    length = layout.register_count // count
    with out.repeated(count) as i:
        reduced = f"{variable}[{i}]" if op.result.rank else variable
        first = spread(i, layout.registers, [not a for a in along])
        if "paired" in op.attributes:
            at = first + spread(Number.counter("j", length, 2), layout.registers, along)
            _reduce_in_pairs(out, op, reduced, out.pair(source, at), length)
            return
        out.line(f"{reduced} = {out.element(source, first)};")
        if length > 1:
            at = first + spread(Number.counter("j", length), layout.registers, along)
            if op["kind"] == "sum" and source in out.inlined and (product := source.made_by("mul")):
                a, b = (out.element(factor, at) for factor in product.operands)
                combined = scalars.multiply_add(a, b, reduced, dtype)
            else:
                combine = REDUCTIONS[op["kind"]].combine
                combined = scalars.elementwise(combine, [reduced, out.element(source, at)], dtype)
            out.line(f"UNROLLED for (int j = 1; j < {length}; ++j) {reduced} = {combined};")


def _reduce_in_pairs(out: Emitter, op: Op, reduced: str, pair: str, length: int) -> None:
    """Two chains of pairs, since a thread that holds a whole row would otherwise wait for each step's result."""
    combine, parts = REDUCTIONS[op["kind"]].combine, out.names.fresh("parts")
    out.line(f"float2 {parts}[2];")
    with out.repeated(length, 2, "j"):
        out.line(f"const float2 piece = {pair};")
        out.line(f"{parts}[j / 2 % 2] = j < 4 ? piece : {combine}2({parts}[j / 2 % 2], piece);")
    out.line(f"{parts}[0] = {combine}2({parts}[0], {parts}[1]);")
    out.line(f"{reduced} = {scalars.elementwise(combine, [f'{parts}[0].x', f'{parts}[0].y'], op.result.dtype)};")


def across_lanes(out: Emitter, op: Op) -> None:
    source, combine = op.operands[0], REDUCTIONS[op["kind"]].combine
    variable = out.variables[op.result] = out.materialise(source, op.result.name or source.name)
    with out.repeated(register_count(source)) as i:
        own = f"{variable}[{i}]" if source.rank else variable
        for lanes in op["lanes"]:
            out.line(f"{own} = {scalars.elementwise(combine, [own, f'shuffle({own}, {lanes})'], source.dtype)};")


def per_thread(out: Emitter, op: Op) -> None:
    out.assign(out.declare(op.result), op.result, lambda i: out.element(op.operands[0], i))


def all_gather(out: Emitter, op: Op) -> None:
    """The first barrier publishes every block's shared tiles, and the second keeps them until all have read them."""
    out.line("cluster_sync();")
    for own, every in zip(op.operands, op.results):
        variable, layout = out.declare(every), layout_of(every)
        with out.repeated(register_count(every)) as i:
            peer, *place = (out.coordinate(layout, axis, i) for axis in range(every.rank))
            out.line(f"read_peer({variable}[{i}], {shared_address(out, own, ['0', *place])}, {peer});")
    out.line("cluster_sync();")
