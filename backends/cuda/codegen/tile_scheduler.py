"""Prints a grid's tile scheduler. Its operands are unsigned and its divisors positive, so C's operators will do."""

from __future__ import annotations

from collections.abc import Callable

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.index_expressions import times, total
from tkdsl.backends.cuda.codegen.scalars import C_TYPES
from tkdsl.backends.cuda.launch import plan
from tkdsl.ir.core import Block, Op, Value
from tkdsl.ir.layouts import WARP
from tkdsl.ir.ops.scheduled import programs_of
from tkdsl.ir.ops.tile_scheduler import TICKET_SLOTS, scheduler_of
from tkdsl.ir.sizes import divide_up

_TICKETS = "tickets of the queue"  # among the names of the channels
# Each with its precedence.
_OPERATORS = {"le": ("<=", 1), "add": ("+", 2), "sub": ("-", 2), "mul": ("*", 3), "floordiv": ("/", 3), "mod": ("%", 3)}
_OPERATORS["lt"] = "<", 1
_FUNCTIONS = {"minimum": "least", "maximum": "greatest"}


def _has_ticket_ring(out: Emitter) -> bool:
    return out.grid["rasterization"].queue and len(programs_of(out.grid)) > 1


def declare_ticket_ring(out: Emitter) -> None:
    """Warp roles share no barrier, so their tickets pass through a ring buffer."""
    if _has_ticket_ring(out):
        shape = f"{out.grid['ticket_offset']}, {TICKET_SLOTS}, {out.grid['rasterization'].cluster}"
        name = out.rings[_TICKETS] = out.names.fresh("tickets")
        out.line(f"TicketRing<{shape}> {name};")


def init_ticket_ring(out: Emitter) -> None:
    if _has_ticket_ring(out):
        warps = sum(divide_up(role.active, WARP) for role, _ in programs_of(out.grid))
        out.line(f"{out.rings[_TICKETS]}.init({warps});")


def _ticket(out: Emitter, op: Op) -> str:
    """The first producer takes the tickets, since it is the first to need them."""
    counter = out.parameter(plan.Pointer(op.operands[0]), "unsigned*", op.operands[0].name)
    if not (role := out.role):
        return f"take_ticket({counter}, {out.grid['ticket_offset']})"
    ring, is_whole_warp = out.rings[_TICKETS], str(role.active > 1).lower()
    received = f"{ring}.receive<{is_whole_warp}>()"
    if role is not programs_of(out.grid)[0][0]:
        return received
    leads = f"threadIdx.x == {role.first_thread}" if role.active > 1 else "true"
    return f"({ring}.send({counter}, {leads}), {received})"


def print_tile_scheduler(out: Emitter, print_tile: Callable[[], None]) -> None:
    program = scheduler_of(out.grid).body
    out.variables[program.arguments[0]] = out.block_index
    out.point_at(out.grid.location)
    _block(out, program, print_tile)


def _block(out: Emitter, block: Block, print_tile: Callable[[], None]) -> None:
    for op in block.ops:
        if op.name == "work_loop":
            work = out.variables[op.body.arguments[0]] = out.names.fresh("work")
            first, stop, following = (_operand(out, value) for value in (*op.operands, *op.body.yielded))
            with out.braces(f"ROLLED for (unsigned {work} = {first}; {work} < {stop}; {work} = {following})"):
                _block(out, op.body, print_tile)
        elif op.name == "select_tile":
            axis = out.grid.axes[op["axis"]]
            type, name = out.position(axis)
            offset = times(f"{type}({_operand(out, op.operands[0])})", axis.range.step or 1)
            out.line(f"[[maybe_unused]] const {type} {name} = {total([out.size(axis.range.start), offset])};")
        elif op.name == "run_tile":
            out.guards = [_operand(out, condition) for condition in op.operands]
            print_tile()
        elif op.results and op.result.name:
            name = out.variables[op.result] = out.names.fresh(op.result.name)
            out.line(f"[[maybe_unused]] const {C_TYPES[op.result.dtype]} {name} = {_expression(out, op)};")


def _operand(out: Emitter, value: Value, precedence: int = 0) -> str:
    """In parentheses, if it binds less tightly than `precedence`."""
    if value.name or not (op := value.producer):
        return out.variables[value]
    code = _expression(out, op)
    return f"({code})" if op.name in _OPERATORS and _OPERATORS[op.name][1] < precedence else code


def _expression(out: Emitter, op: Op) -> str:
    if op.name == "const":
        return f"{op['value']}u"
    if op.name == "index":
        return f"unsigned({out.size(op['size'])})"
    if op.name == "where":
        return "({} ? {} : {})".format(*(_operand(out, value) for value in op.operands))
    if op.name == "take_ticket":
        return _ticket(out, op)
    left, right = op.operands
    if op.name in _FUNCTIONS:
        return f"{_FUNCTIONS[op.name]}({_operand(out, left)}, {_operand(out, right)})"
    symbol, precedence = _OPERATORS[op.name]
    return f"{_operand(out, left, precedence)} {symbol} {_operand(out, right, precedence + 1)}"
