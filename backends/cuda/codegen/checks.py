"""Prints the run-time checks, and tells which one a simulated kernel failed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from tkdsl.backends.cuda.codegen.emitter import Emitter, register_count
from tkdsl.backends.cuda.codegen.names import comment, string_literal
from tkdsl.backends.cuda.codegen.scalars import grouped
from tkdsl.errors import Error
from tkdsl.ir.core import Block, Op
from tkdsl.ir.ops import is_guarded
from tkdsl.ir.ops.checks import checks_in

_LABEL = "tkdsl check"


def expect(out: Emitter, op: Op) -> None:
    """Each thread tests its own elements, so none waits for another."""
    holds = op.operands[0]
    if holds.rank:
        passed = out.names.fresh("passed")
        out.line(f"bool {passed} = true;")
        out.each(register_count(holds), lambda i: f"{passed} &= {out.element(holds, i)};")
    else:
        passed = grouped(out.element(holds))
    test(out, op, passed)


def test(out: Emitter, op: Op, passed: str) -> None:
    """Fails the check `op` in each thread where `passed` is false."""
    if _is_deferred(out, op):
        out.line(f"failed_check = failed_check < 0 && !{passed} ? {_number(out, op)} : failed_check;")
    elif _may_call(out):
        source = op.location.innermost if op.location else None
        file, line, function = (os.path.basename(source.file), source.line, source.function) if source else ("", 0, "")
        text = string_literal(f"{op['summary']} ({_LABEL} {_number(out, op)})")
        out.call(f"if (!{passed}) fail_check", [text, string_literal(file), str(line), string_literal(function)])
    else:
        _trap(out, op, f"!{passed}")


@contextmanager
def deferring(out: Emitter, body: Block) -> Iterator[None]:
    """Defers a role's traps to its end, because ptxas ignores `setmaxnreg` in code that a trap interrupts."""
    deferred = [op for op in checks_in(body) if _is_deferred(out, op)]
    if deferred:
        out.line("int failed_check = -1;")
    yield
    for op in deferred:
        out.point_at(op.location)
        _trap(out, op, f"failed_check == {_number(out, op)}")


def _may_call(out: Emitter) -> bool:
    """Any call, an assertion's included, makes ptxas serialise the MMAs and ignore `setmaxnreg`."""
    return not (out.role or out.has_async_mma)


def _is_deferred(out: Emitter, check: Op) -> bool:
    """Continuing is safe, since every access is bounds-checked, unless bad data could make a `while` loop endless."""
    return not _may_call(out) and check.operands[0].rank > 0 and not any(map(is_guarded, out.grid.walk()))


def _number(out: Emitter, check: Op) -> int:
    return checks_in(out.grid).index(check)


def _trap(out: Emitter, check: Op, condition: str) -> None:
    out.line(f'if ({condition}) asm volatile("trap;  // {_LABEL} {_number(out, check)}");  {comment(check["summary"])}')


def failed_check(error: Error, grid: Op, ptx: str) -> Op | None:
    """The check whose assertion or trap stopped the simulator, if that is what `error` reports."""
    trap = re.match(r"PTX line (\d+).*the kernel traps", error.message)
    labels = re.findall(rf"{_LABEL} (\d+)", ptx.split("\n")[int(trap[1]) - 1] if trap else error.message)
    return checks_in(grid)[int(labels[-1])] if labels else None
