"""LLVM's values, with Python operators for their arithmetic."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from tkdsl.backends.cpu.llvm.builder import Code

FLOATS = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _operator(name: str, reverse: bool = False) -> Callable[[Register, Operand], Register]:
    return lambda a, b: a.binary(name, b, reverse)


def _comparison(relation: str) -> Callable[[Register, Operand], Register]:
    """Floats use the ordered predicate, and integers the signed one."""
    return lambda a, b: a.compare(("o" if a.element in FLOATS else "s") + relation, b)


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

    @property
    def number(self) -> float | None:
        """The value of a scalar float constant."""
        return struct.unpack(">d", bytes.fromhex(self.text[2:]))[0] if self.text.startswith("0x") else None

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def binary(self, name: str, other: Operand, reverse: bool = False) -> Register:
        a, b = self.code.match(*((other, self) if reverse else (self, other)))
        return self.code.value(a.element, a.lanes, f"{'f' if a.element in FLOATS else ''}{name} {a}, {b.text}")

    def compare(self, predicate: str, other: Operand) -> Register:
        a, b = self.code.match(self, other)
        return self.code.value("i1", a.lanes, f"{'f' if a.element in FLOATS else 'i'}cmp {predicate} {a}, {b.text}")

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

    def shuffle(self, selection: Sequence[int], other: Register | None = None) -> Register:
        mask = self.code.numbers("i32", selection)
        return self.code.value(self.element, len(selection), f"shufflevector {self}, {other or self}, {mask}")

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

    def __neg__(self) -> Register:
        return self.code.value(self.element, self.lanes, f"fneg {self}") if self.element in FLOATS else 0 - self

    def __invert__(self) -> Register:
        return self ^ -1

    __radd__ = __add__
    __rmul__ = __mul__
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", reverse=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", reverse=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")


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
