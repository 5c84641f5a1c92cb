"""An IR builder for LLVM's text form, with `with` blocks for control flow."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tkdsl.backends.cpu.llvm.registers import FLOATS, Index, Operand, Register, Variable, type_name
from tkdsl.lowering.cpu.targets import Machine

_REGISTER = re.compile(r"%v\d+")
_HARMLESS = (  # instructions that cannot trap
    *("add", "sub", "mul", "and", "or", "xor", "shl", "ashr", "lshr", "icmp", "select", "getelementptr"),
    *("fadd", "fsub", "fmul", "fneg", "fcmp", "zext", "sext", "trunc", "fpext", "fptrunc", "sitofp", "uitofp"),
    *("bitcast", "insertelement", "shufflevector"),
)


class Code:
    """The body of one function."""

    def __init__(self, module: Module, parameters: Sequence[str]) -> None:
        self.module = module
        self.machine = module.machine
        self.parameters = [Register(self, element, 0, f"%p{i}") for i, element in enumerate(parameters)]
        self.frame: list[str] = []
        self.lines: list[str] = []
        self._serial = itertools.count()
        self._outer: list[list[str]] = []  # the lines before each open `hoisting`
        self._hoisted: list[dict[str, str]] = []  # the register of each instruction that has moved there
        self._depths: dict[str, int] = {}  # how many of those each register is inside
        self._floor = 0  # the depth of the innermost branch, which nothing leaves
        self.each_iteration: Callable[[], None] | None = None  # writes the start of every loop's body

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, element: str, lanes: int, instruction: str, may_move: bool = False) -> Register:
        lines, depth = self._home(instruction, may_move or instruction.startswith(_HARMLESS))
        hoisted = self._hoisted[depth] if lines is not self.lines else {}
        if instruction not in hoisted:
            name = hoisted[instruction] = f"%v{next(self._serial)}"
            self._depths[name] = depth
            lines.append(f"  {name} = {instruction}")
        return Register(self, element, lanes, hoisted[instruction])

    def _home(self, instruction: str, may_move: bool) -> tuple[list[str], int]:
        depth = len(self._outer)
        if may_move and depth > self._floor:
            depth = max([self._floor, *(self._depths.get(name, 0) for name in _REGISTER.findall(instruction))])
        return (self._outer[depth], depth) if depth < len(self._outer) else (self.lines, len(self._outer))

    @contextmanager
    def hoisting(self) -> Iterator[None]:
        """Loop-invariant code motion for the loop that is written inside. LLVM's back end gives up on it too soon."""
        self._outer.append(self.lines)
        self._hoisted.append({})
        self.lines = []
        yield
        self._hoisted.pop()
        self._outer[-1] += self.lines
        self.lines = self._outer.pop()

    def stack(self, type: str) -> Register:
        address = Register(self, "ptr", 0, f"%v{next(self._serial)}")
        self.frame.append(f"  {address.text} = alloca {type}")
        return address

    def constant(self, element: str, number: Any) -> Register:
        if element not in FLOATS:
            bits = int(element[1:])
            return Register(self, element, 0, str(int(number) & (1 << bits) - 1))
        exact = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
        return Register(self, element, 0, f"0x{struct.pack('>d', exact).hex()}")

    def numbers(self, element: str, numbers: Sequence[int]) -> Register:
        return Register(self, element, len(numbers), f"<{', '.join(f'{element} {n}' for n in numbers)}>")

    def address_of(self, name: str) -> Register:
        return Register(self, "ptr", 0, f"@{name}")

    def data(self, content: bytes) -> Register:
        return self.address_of(self.module.data(content))

    def index(self, number: Index) -> Register:
        return self.constant("i64", number) if isinstance(number, int) else number

    def match(self, *operands: Operand, lanes: int = 0) -> list[Register]:
        """The operands, with one type."""
        registers = [x for x in operands if isinstance(x, Register)]
        element, lanes = registers[0].element if registers else "i64", max([lanes, *(x.lanes for x in registers)])
        return [(x if isinstance(x, Register) else self.constant(element, x)).splat(lanes) for x in operands]

    def select(self, condition: Register, if_true: Operand, if_false: Operand) -> Register:
        a, b = self.match(if_true, if_false, lanes=condition.lanes)
        return self.value(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def call(self, callee: str | Register, *arguments: Index, returns: str = "void", lanes: int = 0) -> Register:
        """Calls one of the module's functions, a pointer, an intrinsic or the C library."""
        registers, type = list(map(self.index, arguments)), type_name(returns, lanes)
        if isinstance(callee, str):
            self.module.declare(callee, f"{type} @{callee}({', '.join(x.type for x in registers)})")
            callee = self.address_of(callee)
        text = f"call {type} {callee.text}({', '.join(map(str, registers))})"
        if returns != "void":
            return self.value(returns, lanes, text)
        self.do(text)
        return Register(self, "void", 0, "")

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """Calls an intrinsic whose operands and result share a type."""
        first, *rest = self.match(*operands)
        return self.call(f"llvm.{name}.{first.suffix}", first, *rest, returns=first.element, lanes=first.lanes)

    def multiply_add(self, *operands: Operand) -> Register:
        """`a * b + c`, rounded once wherever the processor can. `llvm.fmuladd` would leave that choice to LLVM."""
        a, b, c = self.match(*operands)
        return self.intrinsic("fma", a, b, c) if self.machine.is_arm or self.machine.has("fma") else a * b + c

    def least(self, a: Index, b: Index) -> Index:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smin", a, b)

    def greatest(self, a: Index, b: Index) -> Index:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smax", a, b)

    def load(self, address: Register, element: str, lanes: int = 0, may_move: bool = False) -> Register:
        return self.value(element, lanes, f"load {type_name(element, lanes)}, {address}, align 1", may_move)

    def store(self, value: Index, address: Register) -> None:
        self.do(f"store {self.index(value)}, {address}, align 1")

    def stream(self, value: Register, address: Register, alignment: int) -> None:
        """A non-temporal store, which other threads may not see before `fence_streams`.

        It is made in pieces of `alignment` bytes, unless the address turns out to suit whole registers.
        """

        def store(known: int) -> None:
            self.do(f"store {value}, {address}, align {known}, !nontemporal !{{i32 1}}")

        if (whole := self.machine.vector_bytes) == alignment:
            store(alignment)
            return
        with self.when((address.convert("ptrtoint", "i64") & whole - 1).compare("eq", 0)) as otherwise:
            store(whole)
            otherwise()
            store(alignment)

    def fence_streams(self) -> None:
        self.call("llvm.x86.sse.sfence")

    def masked_load(self, address: Register, element: str, mask: Register) -> Register:
        """The other lanes are 0, and their memory is not touched."""
        zero = self.constant(element, 0).splat(mask.lanes)
        name = f"llvm.masked.load.{zero.suffix}.p0"
        return self.call(name, address, self.constant("i32", 1), mask, zero, returns=element, lanes=zero.lanes)

    def masked_store(self, value: Register, place: Register, mask: Register) -> None:
        """`place` is one address, or one for each lane."""
        name = f"scatter.{value.suffix}.v{value.lanes}p0" if place.lanes else f"store.{value.suffix}.p0"
        self.call(f"llvm.masked.{name}", value, place, self.constant("i32", 1), mask)

    def gather(self, addresses: Register, element: str, mask: Register | None = None) -> Register:
        zero = self.constant(element, 0).splat(addresses.lanes)
        mask = mask or self.constant("i1", 1).splat(addresses.lanes)
        name = f"llvm.masked.gather.{zero.suffix}.v{zero.lanes}p0"
        return self.call(name, addresses, self.constant("i32", 1), mask, zero, returns=element, lanes=zero.lanes)

    def vector(self, scalars: Sequence[Register]) -> Register:
        whole = Register(self, scalars[0].element, len(scalars), "poison")
        for lane, scalar in enumerate(scalars):
            whole = self.value(whole.element, whole.lanes, f"insertelement {whole}, {scalar}, i32 {lane}")
        return whole

    def join(self, vectors: Sequence[Register]) -> Register:
        """Concatenates vectors, whose number must be a power of two."""
        while len(vectors) > 1:
            vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2])]
        return vectors[0]

    def prefetch(self, address: Register, level: int = 1) -> None:
        """A hint, which never faults."""
        self.module.declare("llvm.prefetch.p0", "void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        lines, _ = self._home(address.text, may_move=True)
        lines.append(f"  call void @llvm.prefetch.p0({address}, i32 0, i32 {4 - level}, i32 1)")

    def copy_bytes(self, destination: Register, source: Register, count: Index) -> None:
        self.call("llvm.memcpy.p0.p0.i64", destination, source, count, self.constant("i1", 0))

    def leave(self, result: str) -> None:
        """Return early. What is written next is never reached."""
        self.lines += [f"  ret {result}", f"{self._labels(1)[0]}:"]

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._serial)}" for _ in range(count)]

    def _jump(self, target: str, then_begin: str) -> None:
        self.lines += [f"  br label %{target}", f"{then_begin}:"]

    def _branch(self, condition: Register, taken: str, otherwise: str, is_likely: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1000, i32 1}' if is_likely else ""
        self.lines += [f"  br {condition}, label %{taken}, label %{otherwise}{weights}", f"{taken}:"]

    @contextmanager
    def when(self, condition: Register, is_likely: bool = False) -> Iterator[Callable[[], None]]:
        """Calling what this yields starts the `else` part."""
        taken, end, *pending = self._labels(3)
        self._branch(condition, taken, pending[0], is_likely)
        floor, self._floor = self._floor, len(self._outer)
        yield lambda: self._jump(end, pending.pop())
        self._floor = floor
        for label in (*pending, end):
            self._jump(end, label)

    @contextmanager
    def unless(self, condition: Register) -> Iterator[None]:
        """The cold path, for a condition that nearly always holds."""
        with self.when(condition, is_likely=True) as otherwise:
            otherwise()
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Register]) -> Iterator[None]:
        test, body, end = self._labels(3)
        self._jump(test, test)
        self._branch(condition(), body, end)
        if self.each_iteration:
            self.each_iteration()
        yield
        self._jump(test, end)

    @contextmanager
    def count(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and 0 < stop - start <= step:
            yield start
            return
        counter = Variable(self.index(start))
        with self.repeat_while(lambda: counter.get() < stop):
            yield (position := counter.get())
            counter.set(position.binary("add nsw", step))

    @contextmanager
    def loops(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """A loop nest, outermost first, which yields its counters. A constant extent of 1 needs no loop."""
        with ExitStack() as nest:
            yield [nest.enter_context(self.count(0, extent)) for extent in extents]


class Module:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._declared: dict[str, str] = {}
        self._defined: dict[str, str] = {}
        self._shared: dict[Hashable, str] = {}
        self._serial = itertools.count()

    def declare(self, name: str, heading: str) -> None:
        self._declared[name] = heading

    def data(self, content: bytes) -> str:
        """The name of a constant."""
        if content not in self._shared:
            name = self._shared[content] = self.fresh_name("data")
            text = "".join(f"\\{byte:02x}" for byte in content)
            self._defined[name] = f'@{name} = private constant [{len(content)} x i8] c"{text}", align 8'
        return self._shared[content]

    def fresh_name(self, stem: str) -> str:
        return f"{stem}.{next(self._serial)}"

    @contextmanager
    def define(self, name: str, *parameters: str, returns: str = "void", public: bool = False) -> Iterator[Code]:
        """A function that returns something must end with its own `ret`."""
        yield (code := Code(self, parameters))
        bits = 8 * self.machine.vector_bytes
        attributes = f'noinline nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        heading = f"define {'' if public else 'internal '}{returns} @{name}({', '.join(map(str, code.parameters))})"
        if returns == "void":
            code.do("ret void")
        self._defined[name] = "\n".join([f"{heading} {attributes} {{", *code.frame, *code.lines, "}"])

    def shared(self, write: Callable[..., None], parameters: Sequence[str], *details: Hashable) -> str:
        """The name of the function that `write(code, *details)` writes, once for all its callers."""
        if (key := (write, *details)) not in self._shared:
            self._shared[key] = self.fresh_name(write.__name__.strip("_"))
            with self.define(self._shared[key], *parameters) as code:
                write(code, *details)
        return self._shared[key]

    def __str__(self) -> str:
        declared = [f"declare {heading}" for name, heading in self._declared.items() if name not in self._defined]
        return "\n".join([f'target triple = "{self.machine.triple}"', *declared, *self._defined.values()])
