"""Writes LLVM's text form, with Python operators for arithmetic and `with` blocks for control flow."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from tkdsl.lowering.cpu.machine import Machine

FLOATS = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


class Register:
    """A value or constant. It is a scalar if `lanes` is 0; scalars and Python numbers widen to meet a vector."""

    __slots__ = ("code", "element", "lanes", "text")

    def __init__(self, code: Code, element: str, lanes: int, text: str) -> None:
        self.code = code
        self.element = element
        self.lanes = lanes
        self.text = text

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        return (f"v{self.lanes}" if self.lanes else "") + FLOATS.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def binary(self, name: str, other: Operand, reverse: bool = False) -> Register:
        a, b = self.code.match(*((other, self) if reverse else (self, other)))
        return self.code.value(a.element, a.lanes, f"{'f' * (a.element in FLOATS)}{name} {a}, {b.text}")

    def compare(self, predicate: str, other: Operand) -> Register:
        a, b = self.code.match(self, other)
        return self.code.value("i1", a.lanes, f"{'f' if a.element in FLOATS else 'i'}cmp {predicate} {a}, {b.text}")

    def _order(self, relation: str, other: Operand) -> Register:
        return self.compare(("o" if self.element in FLOATS else "s") + relation, other)

    def convert(self, how: str, element: str) -> Register:
        return self.code.value(element, self.lanes, f"{how} {self} to {type_name(element, self.lanes)}")

    def bitcast(self, element: str, lanes: int | None = None) -> Register:
        lanes = self.lanes if lanes is None else lanes
        return self.code.value(element, lanes, f"bitcast {self} to {type_name(element, lanes)}")

    def splat(self, lanes: int) -> Register:
        if self.lanes or not lanes:
            return self
        if not self.text.startswith("%"):
            return Register(self.code, self.element, lanes, f"splat ({self})")
        one = self.code.value(self.element, 1, f"insertelement <1 x {self.element}> poison, {self}, i32 0")
        text = f"shufflevector {one}, {one.type} poison, <{lanes} x i32> zeroinitializer"
        return self.code.value(self.element, lanes, text)

    def shuffle(self, picks: Sequence[int], other: Register | None = None) -> Register:
        mask = self.code.numbers("i32", picks)
        return self.code.value(self.element, len(picks), f"shufflevector {self}, {other or self}, {mask}")

    def lane(self, index: int) -> Register:
        return self.code.value(self.element, 0, f"extractelement {self}, i32 {index}")

    def offset(self, count: Index, element: str = "i8") -> Register:
        """This pointer, `count` elements on."""
        if isinstance(count, int) and count == 0:
            return self
        count = self.code.index(count)
        return self.code.value("ptr", self.lanes or count.lanes, f"getelementptr {element}, {self}, {count}")

    def __add__(self, other: Operand) -> Register:
        return self if type(other) is int and other == 0 else self.binary("add", other)

    def __mul__(self, other: Operand) -> Register:
        return self if type(other) is int and other == 1 else self.binary("mul", other)

    def __sub__(self, other: Operand) -> Register:
        return self.binary("sub", other)

    def __rsub__(self, other: Operand) -> Register:
        return self.binary("sub", other, reverse=True)

    def __truediv__(self, other: Operand) -> Register:
        return self.binary("div", other)

    def __rtruediv__(self, other: Operand) -> Register:
        return self.binary("div", other, reverse=True)

    def __neg__(self) -> Register:
        return self.code.value(self.element, self.lanes, f"fneg {self}") if self.element in FLOATS else 0 - self

    def __and__(self, other: Operand) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Register:
        return self.binary("xor", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Register:
        return self.binary("ashr", other)

    def __lt__(self, other: Operand) -> Register:
        return self._order("lt", other)

    def __le__(self, other: Operand) -> Register:
        return self._order("le", other)

    def __gt__(self, other: Operand) -> Register:
        return self._order("gt", other)

    def __ge__(self, other: Operand) -> Register:
        return self._order("ge", other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Register | int | float
Index: TypeAlias = Register | int  # 64 bits


class Variable:
    """A mutable local, which LLVM keeps in registers."""

    def __init__(self, initial: Register) -> None:
        self.model = initial
        self.address = initial.code.stack(initial.type)
        self.set(initial)

    def get(self) -> Register:
        model = self.model
        return model.code.value(model.element, model.lanes, f"load {model.type}, {self.address}")

    def set(self, new: Operand) -> None:
        self.model.code.do(f"store {self.model.code.match(self.model, new)[1]}, {self.address}")


class Code:
    """The body of one function."""

    def __init__(self, module: Module, parameters: Sequence[str]) -> None:
        self.module = module
        self.machine = module.machine
        self.parameters = [Register(self, element, 0, f"%p{i}") for i, element in enumerate(parameters)]
        self.frame: list[str] = []
        self.lines: list[str] = []
        self._serial = itertools.count()

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, element: str, lanes: int, instruction: str) -> Register:
        result = Register(self, element, lanes, f"%v{next(self._serial)}")
        self.do(f"{result.text} = {instruction}")
        return result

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
        text = (
            f"call {type} {f'@{callee}' if isinstance(callee, str) else callee.text}({', '.join(map(str, registers))})"
        )
        if returns != "void":
            return self.value(returns, lanes, text)
        self.do(text)
        return Register(self, "void", 0, "")

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """One whose operands and result share a type."""
        first, *rest = self.match(*operands)
        return self.call(f"llvm.{name}.{first.suffix}", first, *rest, returns=first.element, lanes=first.lanes)

    def least(self, a: Index, b: Index) -> Index:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smin", a, b)

    def greatest(self, a: Index, b: Index) -> Index:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smax", a, b)

    def load(self, address: Register, element: str, lanes: int = 0) -> Register:
        return self.value(element, lanes, f"load {type_name(element, lanes)}, {address}, align 1")

    def store(self, value: Index, address: Register) -> None:
        self.do(f"store {self.index(value)}, {address}, align 1")

    def gather(self, addresses: Register, element: str) -> Register:
        zero, every = (self.constant(type, n).splat(addresses.lanes) for type, n in ((element, 0), ("i1", 1)))
        name = f"llvm.masked.gather.{zero.suffix}.v{zero.lanes}p0"
        return self.call(name, addresses, self.constant("i32", 1), every, zero, returns=element, lanes=zero.lanes)

    def join(self, vectors: Sequence[Register]) -> Register:
        """A power of two of them, end to end."""
        while len(vectors) > 1:
            vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2])]
        return vectors[0]

    def prefetch(self, address: Register, level: int = 1) -> None:
        """A hint, which never faults."""
        self.call("llvm.prefetch.p0", address, *(self.constant("i32", n) for n in (0, 4 - level, 1)))

    def copy_bytes(self, destination: Register, source: Register, count: Index) -> None:
        self.call("llvm.memcpy.p0.p0.i64", destination, source, count, self.constant("i1", 0))

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._serial)}" for _ in range(count)]

    def _jump(self, target: str, then_begin: str) -> None:
        self.lines += [f"  br label %{target}", f"{then_begin}:"]

    def _branch(self, condition: Register, taken: str, otherwise: str, is_likely: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1000, i32 1}' * is_likely
        self.lines += [f"  br {condition}, label %{taken}, label %{otherwise}{weights}", f"{taken}:"]

    @contextmanager
    def when(self, condition: Register, is_likely: bool = False) -> Iterator[Callable[[], None]]:
        """Calling what this yields starts the `else` part."""
        taken, end, *pending = self._labels(3)
        self._branch(condition, taken, pending[0], is_likely)
        yield lambda: self._jump(end, pending.pop())
        for label in (*pending, end):
            self._jump(end, label)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Register]) -> Iterator[None]:
        test, body, end = self._labels(3)
        self._jump(test, test)
        self._branch(condition(), body, end)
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
        body = [*code.frame, *code.lines, *["  ret void"] * (returns == "void")]
        self._defined[name] = "\n".join([f"{heading} {attributes} {{", *body, "}"])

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
