"""Writes the code by which a running kernel lets Python handle signals, and stops if a handler raises.

Each function counts down an estimate of its work, and polls when that runs out. A few times a second, a poll on the
main thread takes the GIL and runs the handlers. Their exception stays pending, and ctypes raises it on return.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tkdsl.backends.cpu import python_api
from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.core import Op, Tensor
from tkdsl.ir.sizes import bounds

STOPPED, DEADLINE, THREAD_STATE, POLL = range(4)  # the 8-byte slots of a call's state
PERIOD_MS = 200  # taking the GIL from a busy thread costs 5 ms
# Work is counted in operations on elements.
WORK_PER_POLL = 1 << 20
SHORT_LOOP = 1 << 16  # up to this, the enclosing loop accounts for a loop's work
LONG_STEP = 1 << 27  # from this on, one operation on tiles polls within itself
FMAS_PER_OPERATION = 16


def work_of(ops: Iterable[Op]) -> int:
    """An upper bound on the work of these ops, apart from loops that poll for themselves."""
    total = 0
    for op in ops:
        shapes = [value.type.static_shape for value in (*op.operands, *op.results) if isinstance(value.type, Tensor)]
        if op.name == "dot":
            total += math.prod(shapes[-1]) * shapes[0][-1] // FMAS_PER_OPERATION
        elif op.name != "grid":
            total += max(map(math.prod, shapes), default=1)
            total += sum(work_of(region.ops) for region in op.regions) * (short_loop_length(op) or 1)
    return total


def short_loop_length(op: Op) -> int | None:
    """The most iterations of a loop that is too short to poll. Only innermost loops are."""
    if op.name != "for" or any(inner.axes for inner in op.body.walk()):
        return None
    span = op.axes[0].range
    length = bounds(span.stop - span.start)[1] if not any(s.producer for s in op.symbols()) else math.inf
    iterations = length / (span.step or 1) + 1
    return max(int(iterations), 1) if iterations * work_of(op.body.ops) <= SHORT_LOOP else None


class Interrupts:
    """Writes one function's polls. `leaving` is what the function returns when the call has been stopped."""

    def __init__(self, state: Register, leaving: str = "void") -> None:
        self.code, self.state, self.leaving = state.code, state, leaving
        self.left = Variable(self.code.index(WORK_PER_POLL))

    def spend(self, work: Index) -> None:
        self.left.set(self.left.get() - work)
        with self.code.unless(self.left.get() > 0):
            self.left.set(WORK_PER_POLL)
            self.poll()

    @contextmanager
    def repeat(self, first: Register, last: Register, work: int) -> Iterator[None]:
        """A strip-mined loop with `work` in each iteration, which updates the countdown once for each strip."""
        strip = max(SHORT_LOOP // work, 1)
        with self.code.count(first, last, strip) as start:
            with self.code.count(start, self.code.least(start + strip, last)):
                yield
            self.spend(strip * work)

    @contextmanager
    def within(self, work_per_iteration: int) -> Iterator[None]:
        """Makes every loop that is written inside update the countdown on each iteration."""
        self.code.each_iteration = lambda: self.spend(work_per_iteration)
        yield
        self.code.each_iteration = None

    def poll(self) -> None:
        self.code.call(self.code.module.shared(_poll, ["ptr"]), self.state)
        self.leave_if_stopped()

    def stop(self) -> None:
        _stop(self.state)
        self.code.leave(self.leaving)

    def leave_if_stopped(self) -> None:
        with self.code.unless(~is_stopped(self.state)):
            self.code.leave(self.leaving)

    def print(self, data: Register, count: Index, kind: int) -> None:
        """Only on the thread that called the kernel."""
        self.code.call(self.code.module.shared(_print, ["ptr", "ptr", "i64", "i64"]), self.state, data, count, kind)
        self.leave_if_stopped()


@contextmanager
def without_gil(code: Code) -> Iterator[Register]:
    """Releases the GIL around the body of a function that Python calls, and yields the call's state."""
    state = code.stack("[4 x i64]")
    code.store(0, _slot(state, STOPPED))
    code.store(0, _slot(state, DEADLINE))
    code.store(code.address_of(code.module.shared(_poll, ["ptr"])), _slot(state, POLL))
    with code.when(_has_python(code)):
        code.store(code.call(_api(code, "PyEval_SaveThread"), returns="ptr"), _slot(state, THREAD_STATE))
    yield state
    with code.when(_has_python(code)):
        _take_gil(state)


def poll_while_waiting(frame: Register) -> None:
    """Polls from the thread pool, which finds the call's state in the first slot of a grid's frame."""
    code = frame.code
    state = code.load(frame, "ptr")
    code.call(code.load(_slot(state, POLL), "ptr"), state)


def _slot(address: Register, number: int) -> Register:
    return address.offset(number, "i64")


def is_stopped(state: Register) -> Register:
    return state.code.value("i64", 0, f"load atomic i64, {state} monotonic, align 8").compare("ne", 0)


def _stop(state: Register) -> None:
    state.code.do(f"store atomic i64 1, {state} monotonic, align 8")


def _table(code: Code) -> Register:
    code.module.declare(python_api.TABLE, f"extern_weak void @{python_api.TABLE}()")  # only its address is used
    return code.address_of(python_api.TABLE)


def _has_python(code: Code) -> Register:
    """The table is a weak symbol, so that an object file also runs without Python, as it does under an emulator."""
    return _table(code).convert("ptrtoint", "i64").compare("ne", 0)


def _from_table(code: Code, slot: int, element: str = "i64") -> Register:
    return code.load(_slot(_table(code), slot), element)


def _api(code: Code, name: str) -> Register:
    return _from_table(code, python_api.FUNCTIONS[name], "ptr")


def _take_gil(state: Register) -> None:
    state.code.call(_api(state.code, "PyEval_RestoreThread"), state.code.load(_slot(state, THREAD_STATE), "ptr"))


@contextmanager
def _with_gil(state: Register) -> Iterator[None]:
    _take_gil(state)
    yield
    state.code.call(_api(state.code, "PyEval_SaveThread"), returns="ptr")


def _call_python(state: Register, slot: int, *integers: Register) -> None:
    code = state.code
    variadic = _api(code, "PyObject_CallFunction")
    arguments = _from_table(code, slot, "ptr"), code.data(b"L" * len(integers) + b"\0"), *integers
    result = code.value("ptr", 0, f"call ptr (ptr, ptr, ...) {variadic.text}({', '.join(map(str, arguments))})")
    with code.when(result.convert("ptrtoint", "i64").compare("eq", 0)):
        _stop(state)
    code.call(_api(code, "Py_DecRef"), result)


def _poll(code: Code) -> None:
    state, time = code.parameters[0], code.stack("[2 x i64]")
    with code.when(~_has_python(code)):
        code.leave("void")
    is_main = code.call("pthread_self", returns="i64").compare("eq", _from_table(code, python_api.MAIN_THREAD))
    with code.when(is_main & ~is_stopped(state)):
        code.call("clock_gettime", _from_table(code, python_api.CLOCK).convert("trunc", "i32"), time, returns="i32")
        now = code.load(time, "i64") * 1000 + code.load(_slot(time, 1), "i64").binary("udiv", 1_000_000)
        deadline = code.load(_slot(state, DEADLINE), "i64")
        with code.when(now >= deadline):
            code.store(now + PERIOD_MS, _slot(state, DEADLINE))
            with code.when(deadline > 0), _with_gil(state):  # the first poll only starts the clock
                _call_python(state, python_api.RETIRE_SCRATCH)
                with code.when(code.call(_api(code, "PyErr_CheckSignals"), returns="i32") < 0) as otherwise:
                    _stop(state)
                    otherwise()
                    _call_python(state, python_api.RESTORE_SCRATCH)


def _print(code: Code) -> None:
    state, data, count, kind = code.parameters
    with _with_gil(state):
        _call_python(state, python_api.PRINT, data.convert("ptrtoint", "i64"), count, kind)
