"""What a kernel's variables hold for a list whose length is known only at run time."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

from tkdsl.ir.core import Block, Op, Value
from tkdsl.language.values import NeedsConstant, Stored

ABSENT = object()  # the item of a kind that a comprehension's `if` left out


@dataclass(eq=False)
class Kind:
    """The members that share one parse: they agree in dtypes and ranks, and meet the same guards."""

    position: Value
    blocks: list[Block] = field(default_factory=list)  # all that has been parsed for it


@dataclass(eq=False)
class Family:
    """The lists of a call that have one length, so that a loop can take them together."""

    name: str
    length: Value
    kinds: list[Kind]


class NeedsUnrolling(NeedsConstant):
    """The kernel is parsed again with this family as Python lists, if they are short."""

    def __init__(self, family: Family, reason: str) -> None:
        super().__init__(reason)
        self.family = family


class NeedsMember(BaseException):
    """The kernel is parsed again with this member as an argument of its own."""

    def __init__(self, argument: int, index: int, location: Any) -> None:
        self.argument, self.index, self.location = argument, index, location


@dataclass(eq=False)
class Rolled(Stored):
    """The parser knows a few uses of these. Any other treats one as an array, and so asks for unrolling."""

    family: Family

    def refuse(self) -> NoReturn:
        raise NeedsUnrolling(self.family, "this needs each member of the list by itself")

    @property
    def dtype(self) -> NoReturn:
        self.refuse()

    @property
    def shape(self) -> NoReturn:
        self.refuse()

    def fetch(self, selection: Any, padded: bool = False) -> NoReturn:
        self.refuse()


@dataclass(eq=False)
class ArrayList(Rolled):
    items: list[Any]  # one for each kind
    container: type = list
    argument: int | None = None  # its place among the kernel's arguments, if it is one

    @property
    def present(self) -> list[bool]:
        return [item is not ABSENT for item in self.items]


@dataclass(eq=False)
class Accumulator(Rolled):
    """A variable inside a loop over lists: its earlier value, combined with `term` by `operation`."""

    name: str
    operation: str | None = None
    term: Any = ABSENT

    def refuse(self) -> NoReturn:
        reason = f"`{self.name}` is carried from one member to the next, and is no sum, product or extreme of scalars"
        raise NeedsUnrolling(self.family, reason)


def is_member_loop(op: Op) -> bool:
    """Until the program is cut, such a loop is a `grid` with no axes and a region for each kind.

    If the regions yield a scalar, the result is the vector of every member's.
    """
    return "family" in op.attributes
