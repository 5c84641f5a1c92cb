"""Prints the ops on counters in global memory. One thread acts for its role, between two barriers."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.lines import guarded
from tkdsl.backends.cuda.launch import plan
from tkdsl.ir.core import Op
from tkdsl.ir.sizes import Size

_WRAPPERS = {"fetch_add": "counter_fetch_add", "await": "counter_await"}


def barrier(out: Emitter, op: Op) -> None:
    out.line(f"named_barrier_sync<{out.named_barrier}, {out.role.threads}>();" if out.role else "__syncthreads();")


def _address(out: Emitter, op: Op, at: Size | None = None) -> str:
    counters = op.operands[0]
    pointer = out.parameter(plan.Pointer(counters), "unsigned*", counters.name or "counters")
    return f"{pointer} + unsigned({out.size(op['at'] if at is None else at)})"


def _is_alone(out: Emitter) -> bool:
    return out.role is not None and out.role.active == 1


def signal(out: Emitter, op: Op) -> None:
    """The barrier makes the one thread's release cover what all the threads have written."""
    is_alone = _is_alone(out)
    if not is_alone:
        barrier(out, op)
    store = f"counter_signal({_address(out, op)}, {out.element(op.operands[1])});"
    out.line(guarded(["" if is_alone else "tid == 0", *out.guards], store))


def await_count(out: Emitter, op: Op) -> None:
    """Every thread polls, which takes one request for each warp, and no barrier. One thread relays."""
    arguments = f"{_address(out, op)}, {out.element(op.operands[1])}"
    if "relay" in op.attributes and (_is_alone(out) or not out.has_async_mma):  # Its branches would serialize MMAs.
        own, limit = op["relay"]
        relay = f"counter_relay({arguments}, {_address(out, op, own)}, {out.size(limit)});"
        out.line(guarded(["" if _is_alone(out) else "tid == 0"], relay))
        if _is_alone(out):
            return
    out.line(f"counter_await_count({arguments});")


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
