"""Generates the native loop that makes the calls in a graph's table. `backends/cpu/graphs.py` lays the table out."""

from __future__ import annotations

from tkdsl.backends.cpu.codegen.interrupts import is_stopped, without_gil
from tkdsl.backends.cpu.llvm.builder import Code, Module
from tkdsl.backends.cpu.llvm.native import assemble
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.backends.cpu.program import WALK, Words
from tkdsl.lowering.cpu.targets import Machine


def compile_walker(machine: Machine) -> bytes:
    module = Module(machine)
    with module.define("rows", "ptr", "ptr", "ptr", returns="i64") as code:
        _run_rows(code)
    with module.define(WALK, "ptr", "ptr", returns="i64", public=True) as code:
        with without_gil(code) as state:  # The kernels share this state, and so the clock by which they poll.
            outcome = code.call("rows", *code.parameters, state, returns="i64")
        code.do(f"ret {outcome}")
    return assemble(str(module), machine)


def _item(array: Register, position: Index, element: str = "i64") -> Register:
    return array.code.load(array.offset(position, "i64"), element)


def _run_rows(code: Code) -> None:
    table, words, state = code.parameters
    slots = _item(words, Words.ARENA, "ptr").offset(_item(table, 1))
    next_row, wants_threads = Variable(table.offset(2, "i64")), Variable(code.constant("i1", 0))
    with code.count(0, _item(table, 0)) as number:
        row = next_row.get()
        count, pairs = _item(row, 1), row.offset(2, "i64")
        with code.count(0, count) as slot:
            word = _item(words, _item(pairs, slot * 2))
            code.store(word + _item(pairs, slot * 2 + 1), slots.offset(slot, "i64"))
        wants_threads.set(wants_threads.get() | code.call(_item(row, 0, "ptr"), slots, state, returns="i1"))
        with code.when(is_stopped(state)):
            code.leave(str(~code.index(number)))
        next_row.set(pairs.offset(count * 2, "i64"))
    code.do(f"ret {wants_threads.get().convert('zext', 'i64')}")
