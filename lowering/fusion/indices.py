"""Index maps: reshapes as arithmetic on positions, and which axes a window of memory can run along."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence

from tkdsl.ir import sizes
from tkdsl.ir.builder import as_size
from tkdsl.ir.core import Shape
from tkdsl.ir.dtypes import int64
from tkdsl.ir.sizes import Atom, Compound, Size, Symbol, at_most
from tkdsl.lowering.fusion.nodes import Axis, Node, axes_in, lookups_in

TINY = 4  # an axis this short is not worth a tile

ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "cast": lambda a: a,
    "neg": lambda a: -a,
    "floordiv": sizes.floor_divide,
    "mod": sizes.remainder,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
}


def as_index(node: Node, depth: int = 16) -> Size:
    """An int64 node as a formula in the positions, plus lookups for whatever else it adds to that."""
    if node.op in ("const", "index"):
        size: Size = node.detail
        return size
    if node.op == "scalar":
        return as_size(node.detail)
    if depth and node.op in ON_SIZES and all(operand.dtype is int64 for operand in node.operands):
        parts = [as_index(operand, depth - 1) for operand in node.operands]
        if node.op in ("add", "sub") or not lookups_in(*parts):
            return ON_SIZES[node.op](*parts)
    return node.graph.lookup(node)


def flatten(digits: Sequence[Size], lengths: Sequence[Size]) -> Size:
    flat = digits[0] if digits else 0
    for digit, length in zip(digits[1:], lengths[1:]):
        flat = flat * length + digit
    return flat


def unflatten(flat: Size, lengths: Sequence[Size]) -> list[Size]:
    digits: list[Size] = []
    for length in reversed(lengths[1:]):
        quotient = _quotient(flat, length)
        digits.append(flat - quotient * length)
        flat = quotient
    return [flat, *reversed(digits)][: len(lengths)]


def _quotient(flat: Size, length: Size) -> Size:
    """`flat // length`, where `length` is positive since something lies along it."""
    if isinstance(length, int):
        return flat // length if length else 0
    whole: Size = 0
    lead, scale = length.terms[-1]
    for atom, k in sizes.terms(flat):
        ours, theirs = Counter(_factors(atom)), Counter(_factors(lead))
        if k % scale == 0 and theirs <= ours:
            whole += math.prod(map(sizes.of_atom, (ours - theirs).elements())) * (k // scale)
    rest = flat - whole * length
    return whole if rest == 0 or (at_most(0, rest) and at_most(rest, length - 1)) else flat // length


def _factors(atom: Atom) -> list[Atom]:
    if isinstance(atom, Compound) and atom.operator == "mul":
        return [factor for part in atom.arguments for factor in _factors(sizes.terms(part)[0][0])]
    return [atom]


Groups = list[tuple[range, range]]


def reshape_groups(source: Shape, result: Shape, equal: Callable[[Size, Size], bool]) -> Groups:
    """The runs of axes, of the source and of the result, that hold the same elements.

    `equal` may specialise, so it is asked only about runs that the sizes' forms leave regrouped.
    """
    groups: Groups = []
    for before, after in _cut(source, result, range(len(source)), range(len(result)), operator.eq):
        groups += _cut(source, result, before, after, equal)
    return groups


def _cut(source: Shape, result: Shape, ours: range, theirs: range, equal: Callable[[Size, Size], bool]) -> Groups:
    def same(a: Shape, b: Shape) -> bool:
        return equal(*(_cancelled(math.prod(shape)) for shape in (a, b)))

    cuts = [(ours.start, theirs.start)]
    for i in ours[1:]:
        for j in range(cuts[-1][1] + 1, theirs.stop):
            before = source[cuts[-1][0] : i], result[cuts[-1][1] : j]
            if same(*before) or same(source[i : ours.stop], result[j : theirs.stop]):
                cuts.append((i, j))
                break
    cuts.append((ours.stop, theirs.stop))
    return [(range(i, k), range(j, n)) for (i, j), (k, n) in itertools.pairwise(cuts)]


def _cancelled(size: Size) -> Size:
    """With a quotient worked out as if its divisor were not 0, as where -1 stands for a size."""
    match sizes.terms(size), sizes.constant(size):
        case ((Compound("div", (top, bottom)), k),), 0:
            return _quotient(top, bottom) * k
    return size


def unit_axes(index: Size) -> set[Axis]:
    """The axes along which `index` counts up in ones."""
    plain = {atom for atom, k in sizes.terms(index) if isinstance(atom, Axis) and k == 1}
    return plain - axes_in(*(sizes.of_atom(atom) for atom, _ in sizes.terms(index) if not isinstance(atom, Axis)))


def unwindowed(indices: Sequence[Size]) -> set[Axis]:
    """The axes along which no window of memory follows `indices`: strided, divided, looked up or diagonal ones."""
    uses = Counter(axis for index in indices for axis in axes_in(index))
    crooked = {axis for index in indices for axis in axes_in(index) - unit_axes(index)}
    return crooked | {axis for axis, count in uses.items() if count > 1}


def is_window(indices: Sequence[Size], tiled: frozenset[Axis]) -> bool:
    """Whether the elements at `indices`, over a tile along the axes `tiled`, are a window of their array."""
    return tiled.isdisjoint(unwindowed(indices)) and all(len(axes_in(index) & tiled) <= 1 for index in indices)


def extreme(size: Size, upper: bool, known: Callable[[Symbol], bool]) -> Size | None:
    """A bound on `size`, from above or below, that mentions only `known` symbols."""
    total: Size = sizes.constant(size)
    for atom, k in sizes.terms(size):
        if (bound := _extreme_atom(atom, upper == (k > 0), known)) is None:
            return None
        total += bound * k
    return total


def _extreme_atom(atom: Atom, upper: bool, known: Callable[[Symbol], bool]) -> Size | None:
    if all(map(known, sizes.symbols(sizes.of_atom(atom)))):
        return sizes.of_atom(atom)
    if isinstance(atom, Symbol):
        limit = atom.high if upper else atom.low
        return None if limit is None else extreme(limit, upper, known)
    parts = [extreme(part, upper, known) for part in atom.arguments]
    found = [part for part in parts if part is not None]
    if atom.operator == "min":
        return sizes.minimum(*found) if found and (upper or found == parts) else None
    if atom.operator == "div" and isinstance(atom.arguments[1], int):
        return None if parts[0] is None else parts[0] // atom.arguments[1]
    if found != parts or not all(at_most(0, part) for part in atom.arguments):
        return None
    return found[0] * found[1] if atom.operator == "mul" else found[0] if upper else 0
