"""Writes a whole kernel: the entry point, which runs the scalar host code, and an outlined function for each grid."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tkdsl.backends.cpu.codegen.atomics import Owners, count_owners
from tkdsl.backends.cpu.codegen.blocks import BlockWriter
from tkdsl.backends.cpu.codegen.checks import FailureRecord
from tkdsl.backends.cpu.codegen.grids import GridWriter
from tkdsl.backends.cpu.codegen.interrupts import Interrupts, without_gil, work_of
from tkdsl.backends.cpu.codegen.scope import Scope
from tkdsl.backends.cpu.codegen.windows import Window
from tkdsl.backends.cpu.llvm.builder import Code, Module
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.backends.cpu.program import ENTRY, MEASURE, STEP, Slots
from tkdsl.backends.cpu.python_api import FLUSH
from tkdsl.backends.cpu.threading.load_balancing import Axis, balance_tiles, is_worth_threads
from tkdsl.errors import CompileError
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.ops.checks import checks_in
from tkdsl.ir.sizes import Symbol, at_most, divide_up, round_up, substitute, symbols
from tkdsl.lowering.cpu.plan import Plan
from tkdsl.lowering.cpu.queries import contiguous_axis

MIB = 1 << 20
MOST_SCRATCH_BYTES = 256 * MIB
PAGE = 4096
SMALLEST_ON_HUGE_PAGES = 4 * MIB  # as in NumPy
MADV_HUGEPAGE = 14


def allocations(function: Function) -> list[Value]:
    """The results, then the temporaries."""
    made = (op.result for op in function.body.walk() if op.name == "alloc")
    return list(dict.fromkeys((*function.body.yielded, *made)))


def prints(block: Block) -> bool:
    return any(op.name == "print" for op in block.walk())


def write_kernel(module: Module, plan: Plan, parsed: Function) -> int:
    """Gives the scratch bytes that each thread needs. The code takes the arguments of `parsed`; see `Slots`."""
    with module.define(measure := module.fresh_name(MEASURE), "ptr", "ptr", "ptr") as code:
        _ShapeWriter(code, plan, parsed, Interrupts(code.parameters[-1])).write(plan.function.body)
    with module.define(STEP, "ptr", "ptr", returns="i1", public=True) as code:
        writer = _EntryWriter(code, plan, parsed, Interrupts(code.parameters[-1], "i1 1"))
        writer.write(plan.function.body)
        if prints(plan.function.body):
            writer.interrupts.print(code.data(b""), 0, FLUSH)
        code.do(f"ret {writer.wants_threads.get()}")
    with module.define(MEASURE, "ptr", "ptr", public=True) as code, without_gil(code) as state:
        code.call(measure, *code.parameters, state)
    with module.define(ENTRY, "ptr", returns="i1", public=True) as code:
        with without_gil(code) as state:
            wants_threads = code.call(STEP, *code.parameters, state, returns="i1")
        code.do(f"ret {wants_threads}")
    return writer.scratch_bytes


class _HostWriter(BlockWriter):
    """Writes the scalar host code around the grids."""

    def __init__(self, code: Code, plan: Plan, parsed: Function, interrupts: Interrupts) -> None:
        super().__init__(scope := Scope(code), interrupts)
        self.plan = plan
        self.allocated = allocations(plan.function)
        self.slots = slots = Slots(parsed)
        scope.scalars.update((size, self.slot(slot)) for size, slot in zip(parsed.sizes, slots.sizes))
        strides = iter(slots.strides)
        for parameter, original, slot in zip(plan.function.parameters, parsed.parameters, slots.parameters):
            if isinstance(parameter.type, Memory):
                given = [self.slot(next(strides)) for _ in parameter.shape]
                known = (1 if axis == contiguous_axis(parameter) else stride for axis, stride in enumerate(given))
                scope.windows[parameter] = Window(self.slot(slot, "ptr"), parameter.dtype, tuple(known))
            else:
                address = code.parameters[0].offset(slot, "i64")
                scope.scalars[parameter] = scope.scalars[original] = Window(address, parameter.dtype, ()).read(())

    def slot(self, number: int, element: str = "i64") -> Register:
        return self.code.load(self.code.parameters[0].offset(number, "i64"), element)


class _ShapeWriter(_HostWriter):
    """Writes `MEASURE`, which skips the grids and records the largest shape that each allocation takes."""

    def do_grid(self, grid: Op) -> None:
        pass

    def do_print(self, op: Op) -> None:
        pass

    def do_alloc(self, op: Op) -> None:
        first = sum(memory.rank for memory in self.allocated[: self.allocated.index(op.result)])
        for number, size in enumerate(op.result.shape, first):
            address = self.code.parameters[1].offset(number, "i64")
            self.code.store(self.code.greatest(self.code.load(address, "i64"), self.scope.size(size)), address)


class _EntryWriter(_HostWriter):
    def __init__(self, code: Code, plan: Plan, parsed: Function, interrupts: Interrupts) -> None:
        super().__init__(code, plan, parsed, interrupts)
        self.scratch_bytes = 0
        self.wants_threads = Variable(code.constant("i1", 0))
        self.failures = FailureRecord.empty(code, checks_in(parsed.body))

    def do_alloc(self, op: Op) -> None:
        memory = op.result
        outer = [self.code.index(self.scope.size(math.prod(memory.shape[axis:]))) for axis in range(1, memory.rank)]
        pointer = self.slot(self.slots.first_allocation + self.allocated.index(memory), "ptr")
        strides: list[Index] = [*outer, 1] if memory.rank else []
        self.scope.windows[memory] = Window(pointer, memory.dtype, tuple(strides))
        nbytes = math.prod(memory.shape) * memory.dtype.itemsize
        may_be_large = memory in self.plan.function.body.yielded and not at_most(nbytes, SMALLEST_ON_HUGE_PAGES - 1)
        if may_be_large and "linux" in self.code.machine.triple:
            _ask_for_huge_pages(pointer, self.code.index(self.scope.size(nbytes)))

    def do_grid(self, grid: Op) -> None:
        code, scope = self.code, self.scope
        is_large = is_worth_threads(scope, grid, self.plan.grids[grid])
        is_large &= not prints(grid.body)  # The calling thread prints in order, and a notebook shows its output.
        self.wants_threads.set(self.wants_threads.get() | is_large)
        threads = code.select(is_large, self.slot(Slots.THREADS), 1)
        axes = balance_tiles(scope, grid, threads)
        count = math.prod((axis.iterations for axis in axes), start=code.index(1))
        owners = None
        if rows := self.plan.grids[grid].owned_rows:
            owners = count_owners(rows, list(map(scope.size, rows.memory.shape)), threads)
            count = code.select((owners > 1) & (count > 0), owners, count)
        may_fail = any(op.name == "expect" or "checks" in op.attributes for op in grid.walk())
        frame = _Frame(scope, grid, axes, owners, self.failures if may_fail else None, self.interrupts.state)
        function, scratch_bytes = self._write_grid(grid, frame)
        scratch = self.slot(Slots.SCRATCH, "ptr")
        with code.when((threads > 1) & (count > 1)) as otherwise:
            pool, body = self.slot(Slots.POOL, "ptr"), code.address_of(function)
            parts = 1 if any(_grows_along(grid, axis.position) for axis in grid.axes) else threads
            code.call(code.load(pool, "ptr"), pool, body, frame.address, count, scratch, scratch_bytes, threads, parts)
            otherwise()
            with code.when(count > 0):
                code.call(function, frame.address, scratch, 0, count)
        self.interrupts.leave_if_stopped()
        if frame.failures:
            frame.failures.report(self.interrupts)

    def _write_grid(self, grid: Op, frame: _Frame) -> tuple[str, int]:
        """A function that runs the iterations `first..last`, numbered with the last axis varying fastest.

        If several threads own rows, `first..last` numbers those owners instead, and it runs every iteration.
        """
        name = self.code.module.fresh_name("grid")
        with self.code.module.define(name, "ptr", "ptr", "i64", "i64") as code:
            address, scratch, first, last = code.parameters
            scope, axes, owners = frame.unpack(address)
            count = math.prod((axis.iterations for axis in axes), start=code.index(1))
            if owners and (rows := self.plan.grids[grid].owned_rows):
                scope.owners = Owners(rows, code.select(owners > 1, first, 0), code.select(owners > 1, last, 1), owners)
                first, last = code.select(owners > 1, 0, first), code.select(owners > 1, count, last)
            interrupts = Interrupts(code.load(address, "ptr"))
            interrupts.poll()
            writer = GridWriter(scope, grid, self.plan.grids[grid], scratch, interrupts)
            counters: list[Variable] = []
            rest = first
            backwards = [] if prints(grid.body) else [at for _, at, _ in grid.axes if _grows_along(grid, at)]
            for axis in reversed(axes):
                counters.insert(0, Variable(rest.binary("urem", axis.iterations)))
                rest = rest.binary("udiv", axis.iterations)
            privatized = writer.privatized(grid, last - first, (last - first).compare("eq", count))
            with privatized, interrupts.repeat(first, last, work_of(grid.body.ops) + 1):
                for (_, position, _), axis, counter in zip(grid.axes, axes, counters):
                    number = axis.iterations - 1 - counter.get() if position in backwards else counter.get()
                    scope.scalars[position] = number * axis.step + axis.start
                writer.write(grid.body)
                _advance(counters, axes)
            if writer.has_streams:
                code.fence_streams()
        scratch_bytes = round_up(writer.scratch_bytes, PAGE)
        if scratch_bytes > MOST_SCRATCH_BYTES:
            raise CompileError(
                f"this grid's tiles need {divide_up(scratch_bytes, MIB)} MiB of scratch memory for each thread, "
                f"{divide_up(scratch_bytes - MOST_SCRATCH_BYTES, MIB)} MiB over the limit of "
                f"{MOST_SCRATCH_BYTES // MIB} MiB",
                grid.location,
                "ask for smaller tiles, in the kernel or its schedule, or loop along the long axes with `tk.tiles`",
            )
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        return name, scratch_bytes


def _ask_for_huge_pages(pointer: Register, nbytes: Register) -> None:
    """Torch maps a large result afresh, and faulting its small pages in would take longer than computing it."""
    code, skipped = pointer.code, 0 - pointer.convert("ptrtoint", "i64") & PAGE - 1
    with code.when(nbytes >= SMALLEST_ON_HUGE_PAGES):
        advice = code.constant("i32", MADV_HUGEPAGE)
        code.call("madvise", pointer.offset(skipped), nbytes - skipped & -PAGE, advice, returns="i32")


def _advance(counters: Sequence[Variable], axes: Sequence[Axis]) -> None:
    carry: Index = 1
    for counter, axis in zip(reversed(counters), reversed(axes)):
        following = counter.get() + carry
        wraps = following >= axis.iterations
        counter.set(following.code.select(wraps, 0, following))
        carry = wraps.convert("zext", "i64")


def _grows_along(grid: Op, position: Value) -> bool:
    """Whether later iterations are longer, as under a causal mask. Running those first balances the load."""
    for span, _, _ in (axis for op in grid.body.walk() for axis in op.axes):
        if position in symbols(span.stop) and position not in symbols(span.start):
            return at_most(substitute(span.stop, {position: position.low or 0}), span.stop)
    return False


class _Frame:
    """The closure of a grid's function: the values that it captures, in 8-byte slots. The call's state comes first."""

    def __init__(
        self,
        outer: Scope,
        grid: Op,
        axes: list[Axis],
        owners: Register | None,
        failures: FailureRecord | None,
        state: Register,
    ) -> None:
        self.outer = outer
        self.failures = failures
        self.axes = axes
        self.owners = owners
        self.values = _free_values(grid)
        registers = [state, *(x for axis in axes for x in axis)] + ([failures.address] if failures else [])
        if owners:
            registers.append(owners)
        for value in self.values:
            window = outer.windows.get(value)
            parts = (window.pointer, *window.strides) if window else (outer.scalars[value],)
            registers += [part for part in parts if isinstance(part, Register)]
        self.address = outer.code.stack(f"[{len(registers)} x i64]")
        self.slots = {register: slot for slot, register in enumerate(registers)}
        for register, slot in self.slots.items():
            outer.code.store(register, self.address.offset(slot, "i64"))

    def unpack(self, address: Register) -> tuple[Scope, list[Axis], Register | None]:
        code = address.code
        inner = {x: code.load(address.offset(slot, "i64"), x.element) for x, slot in self.slots.items()}
        scope = Scope(code)
        for value in self.values:
            if window := self.outer.windows.get(value):
                strides = tuple(inner[x] if isinstance(x, Register) else x for x in window.strides)
                scope.windows[value] = Window(inner[window.pointer], window.dtype, strides)
            else:
                scope.scalars[value] = inner[self.outer.scalars[value]]
        scope.failures = self.failures and self.failures._replace(address=inner[self.failures.address])
        return scope, [Axis(*(inner[x] for x in axis)) for axis in self.axes], self.owners and inner[self.owners]


def _free_values(grid: Op) -> list[Value]:
    """The values to capture. Constants and sizes are rematerialized inside the grid, from their symbols."""
    found: dict[Value, None] = {}
    pending: list[Symbol] = list(grid.free_values())
    while pending:
        value = pending.pop()
        assert isinstance(value, Value)
        if op := value.made_by("const", "index"):
            pending += op.symbols()
        elif value not in found:
            found[value] = None
            pending += [symbol for size in value.shape for symbol in symbols(size)]
    return list(found)
