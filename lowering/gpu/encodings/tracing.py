"""Follows one element of an array back through transposes, slices, reshapes and gathers, as symbolic indices."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tkdsl.ir.analysis.index import ON_SIZES
from tkdsl.ir.builder import as_size, constant_of
from tkdsl.ir.core import INDEX, Op, Value
from tkdsl.ir.dtypes import Kind
from tkdsl.ir.ops import axis_map, is_pure
from tkdsl.ir.ops.gather_scatter import indices_of
from tkdsl.ir.sizes import Compound, Size, Symbol, at_most, constant, divisor, of_atom, terms
from tkdsl.lowering.fusion.buffers import Window
from tkdsl.lowering.fusion.loop_nests.reshapes import flatten, reshape_groups, unflatten
from tkdsl.lowering.fusion.sizing import Sizing

Indices = tuple[Size, ...]


class Element(NamedTuple):
    """Of a computed array, or else of the memory that `read` loads or gathers it from."""

    array: Value
    indices: Indices
    read: Op | None = None

    @property
    def op(self) -> Op | None:
        return None if self.read else self.array.producer


class Unknown(Symbol):
    """An index that is no formula of the positions, such as one from data."""

    def __init__(self, element: Element) -> None:
        super().__init__("unknown")
        self.element = element


class Tracer:
    def __init__(self, sizing: Sizing) -> None:
        self.sizing = sizing
        self._unknowns: dict[Element, Unknown] = {}
        self._aliases = defaultdict[Element, dict[Element, None]](dict)

    def element(self, value: Value, indices: Sequence[Size]) -> Element:
        found, passed = Element(value, tuple(indices) if value.rank else ()), []
        while (op := found.op) and (moved := self._in_operand(op, found.indices)) is not None:
            passed.append(found)
            found = Element(op.operands[0], moved, op if op.name in ("load", "gather") else None)
        self._aliases[found].update(dict.fromkeys(reversed(passed)))
        return found

    def aliases(self, element: Element) -> list[Element]:
        """The element itself, and then the same one in each view that it has been reached through."""
        return [element, *self._aliases[element]]

    def operands(self, element: Element) -> list[Element]:
        """Of an elementwise op."""
        assert element.op
        return [self.element(operand, element.indices) for operand in element.op.operands]

    def _in_operand(self, op: Op, indices: Indices) -> Indices | None:
        if op.attributes.get("padded"):
            return None
        if op.name in ("stop_gradient", "with_gradient"):
            return indices
        if op.name == "arrange":
            return tuple(0 if axis is None else indices[axis] for axis in axis_map(op)[0])
        if op.name in ("load", "slice"):
            return Window.of(op).locate(indices)
        if op.name in ("gather", "take"):
            return tuple(self._index(self.element(x, indices)) if x.rank else as_size(x) for x in indices_of(op))
        if op.name != "reshape":
            return None
        before, after, moved = op.operands[0].shape, op.result.shape, []
        for old, new in reshape_groups(before, after, self.sizing.equal):
            moved += unflatten(flatten([indices[i] for i in new], [after[i] for i in new]), [before[i] for i in old])
        return tuple(moved)

    def _index(self, element: Element) -> Size:
        if (formula := self._formula(element)) is not None:
            return formula
        return self._unknowns.setdefault(element, Unknown(element)).size

    def _formula(self, element: Element) -> Size | None:
        value, op = element.array, element.op
        if value.dtype.kind is not Kind.INTEGER or value.dtype.itemsize < 4 or element.read:
            return None
        if (number := constant_of(value)) is not None or value.type == INDEX:
            return as_size(value) if number is None else int(number)
        if op and op.name == "iota":
            start: Size = op["start"]
            return start + element.indices[0]
        if op and op.name == "where":  # A negative index counts from the end.
            test, _, written = self.operands(element)
            is_wrap = test.op and test.op.name == "lt" and self.operands(test)[0] == written
            index = self._formula(written) if is_wrap and self._formula(self.operands(test)[1]) == 0 else None
            return index if index is not None and at_most(0, index) else None
        if not op or op.name not in (*ON_SIZES, "cast", "shr"):
            return None
        parts = [part for x in self.operands(element) if (part := self._formula(x)) is not None]
        if len(parts) < len(op.operands):
            return None
        if op.name == "shr":
            return parts[0] // (1 << parts[1]) if isinstance(parts[1], int) and 0 <= parts[1] < 32 else None
        return parts[0] if op.name == "cast" else ON_SIZES[op.name](*parts)

    def is_same_index(self, a: Size, b: Size) -> bool:
        if _canonical(a) == _canonical(b):
            return True
        (ours, j), (theirs, k) = (terms(x)[-1] if terms(x) else (None, 0) for x in (a, b))
        if not (isinstance(ours, Symbol) and isinstance(theirs, Symbol)) or j != k:
            return False
        is_rest_same = self.is_same_index(a - ours.size * j, b - theirs.size * k)
        return is_rest_same and (ours is theirs or self._is_same_lookup(ours, theirs))

    def _is_same_lookup(self, a: Symbol, b: Symbol) -> bool:
        """Each access wraps a negative index for itself, by the length of its own array."""
        if isinstance(a, Unknown) and isinstance(b, Unknown):
            return self._is_same_element(a.element, b.element)
        if isinstance(a, Value) and isinstance(b, Value):
            return self._is_same_element(self.element(a, ()), self.element(b, ()))
        return False

    def _is_same_element(self, a: Element, b: Element) -> bool:
        if a == b:
            return True
        if not (a.op and b.op and is_pure(a.op) and (a.op.name, a.array.dtype) == (b.op.name, b.array.dtype)):
            return False
        if a.op.name == "index":
            return self.sizing.equal(a.op["size"], b.op["size"])
        is_alike = a.op.name in ("const", "cast", "add", "lt", "where") and a.op.attributes == b.op.attributes
        return is_alike and all(map(self._is_same_element, self.operands(a), self.operands(b)))


def _canonical(size: Size) -> Size:
    """One spelling of floor divisions: `(k + i) // 4 // 2` is `k // 8 + i // 8`, if 8 divides `k`."""
    total: Size = constant(size)
    for atom, k in terms(size):
        if isinstance(atom, Compound) and atom.operator == "div" and isinstance(by := atom.arguments[1], int):
            total += _quotient(_canonical(atom.arguments[0]), by) * k
        else:
            total += of_atom(atom) * k
    return total


def _quotient(top: Size, by: int) -> Size:
    parts = [constant(top) // by * by, *(of_atom(atom) * k for atom, k in terms(top))]
    whole = [part for part in parts if divisor(part) % by == 0]
    return sum(_one_division(part, by) for part in (*whole, top - sum(whole)))


def _one_division(top: Size, by: int) -> Size:
    common = math.gcd(by, constant(top), *(k for _, k in terms(top)))
    top, by = top // common, by // common
    match terms(top):
        case ((Compound("div", (inner, int(earlier))), 1),):
            return _quotient(inner + constant(top) * earlier, earlier * by)
    return top // by
