"""Prints the `flagged` gathers and scatters, by which blocks pass words to one another without a fence."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.index_expressions import Number
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.ir.core import Op
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.ops.scheduled import layout_of


def _place(out: Emitter, op: Op, i: Number) -> str:
    return f"{out.pointer(op.operands[0])}, {out.element(indices_of(op)[0], i)}"


def publish(out: Emitter, op: Op) -> None:
    words = op.operands[1]
    guards = out.first_replica(layout_of(words) if words.rank else None)
    with out.repeated(register_count(words)) as i:
        out.line(guarded(guards, f"publish_word({_place(out, op, i)}, {out.element(words, i)});"))


def poll(out: Emitter, op: Op) -> None:
    """All of a thread's first attempts are in flight together."""
    variable, count, pairs = out.declare(op.result), register_count(op.result), out.names.fresh("polled")
    out.line(f"uint64 {pairs}[{count}];")
    with out.repeated(count) as i:
        out.line(f"{pairs}[{i}] = poll_word({_place(out, op, i)});")
    with out.repeated(count) as i:
        out.line(f"while ({pairs}[{i}] >> 32 == 0) {pairs}[{i}] = poll_word({_place(out, op, i)});")
        out.line(f"{variable}[{i}] = unsigned({pairs}[{i}]);")
