"""Prints the ops on counters in global memory. One thread acts for its role, between two barriers."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.backends.cuda.launch import plan
from tkdsl.ir.core import Op

_WRAPPERS = {"fetch_add": "counter_fetch_add", "await": "counter_await"}


def barrier(out: Emitter, op: Op) -> None:
    out.line(f"named_barrier_sync<{out.named_barrier}, {out.role.threads}>();" if out.role else "__syncthreads();")


def _address(out: Emitter, op: Op) -> str:
    counters = op.operands[0]
    pointer = out.parameter(plan.Pointer(counters), "unsigned*", counters.name or "counters")
    return f"{pointer} + unsigned({out.size(op['at'])})"


def signal(out: Emitter, op: Op) -> None:
    """The barrier makes the one thread's release cover what all the threads have written."""
    is_alone = out.role is not None and out.role.active == 1
    if not is_alone:
        barrier(out, op)
    store = f"counter_signal({_address(out, op)}, {out.element(op.operands[1])});"
    out.line(guarded(["" if is_alone else "tid == 0", *out.guards], store))


def await_count(out: Emitter, op: Op) -> None:
    """Every thread polls, which takes one request for each warp, and no barrier."""
    out.line(f"counter_await_count({_address(out, op)}, {out.element(op.operands[1])});")


def read_counter(out: Emitter, op: Op) -> None:
    """The first barrier also keeps the last answer in shared memory until every thread has read it."""
    answer = f"*reinterpret_cast<volatile unsigned*>(shared + {op['offset']})"
    barrier(out, op)
    read = f"{_WRAPPERS[op.name]}({_address(out, op)})"
    if out.guards:  # A block that only fills up its cluster must not count.
        read = f"{' && '.join(out.guards)} ? {read} : 0"
    out.line(guarded(["tid == 0"], f"{answer} = {read};"))
    barrier(out, op)
    # ptxas keeps MMAs in flight only across branches that it can prove warp-uniform.
    uniform = f"__shfl_sync(~0u, {answer}, 0)" if out.has_async_mma else answer
    out.line(f"{out.declare(op.result)} = {uniform};")
