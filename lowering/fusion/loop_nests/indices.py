"""Index analysis for fusion: which axes an access is contiguous along, and symbolic bounds on an index."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from tkdsl.ir import sizes
from tkdsl.ir.analysis.index import ON_SIZES
from tkdsl.ir.builder import as_size
from tkdsl.ir.core import Shape, Value
from tkdsl.ir.dtypes import int64
from tkdsl.ir.sizes import Atom, Size, Symbol, as_symbol, at_most
from tkdsl.lowering.fusion.loop_nests.nodes import Axis, Node, axes_in, lookups_in

TINY = 4  # An axis of at most this length is not worth tiling.
LONGEST_PACK = 8  # neighbours that one thread or vector lane combines, as when 4-bit fields fill a word

NODE_SIZES: dict[str, Callable[..., Size]] = {**ON_SIZES, "cast": lambda size: size}


def as_index(node: Node, depth: int = 16) -> Size:
    """Converts an int64 node to an index expression. Each part that is not a function of the axes becomes a lookup."""
    if node.op in ("const", "index"):
        size: Size = node.detail
        return size
    if node.op == "scalar":
        return as_size(node.detail)
    if depth and node.op in NODE_SIZES and all(operand.dtype is int64 for operand in node.operands):
        parts = [as_index(operand, depth - 1) for operand in node.operands]
        if node.op in ("add", "sub") or not lookups_in(*parts):
            return NODE_SIZES[node.op](*parts)
    return node.graph.lookup(node)


def unit_axes(index: Size) -> set[Axis]:
    """Returns the axes along which `index` has a stride of 1."""
    plain = {atom for atom, k in sizes.terms(index) if isinstance(atom, Axis) and k == 1}
    return plain - axes_in(*(sizes.of_atom(atom) for atom, _ in sizes.terms(index) if not isinstance(atom, Axis)))


def irregular_axes(indices: Sequence[Size]) -> set[Axis]:
    """Returns the axes that need a gather, because `indices` are strided, divided, loaded or diagonal along them."""
    uses = Counter(axis for index in indices for axis in axes_in(index))
    irregular = {axis for index in indices for axis in axes_in(index) - unit_axes(index)}
    return irregular | {axis for axis, count in uses.items() if count > 1}


def is_window(indices: Sequence[Size], tiled: frozenset[Axis]) -> bool:
    """Whether a tile along the axes `tiled` reads a rectangular slice of its array at `indices`."""
    return tiled.isdisjoint(irregular_axes(indices)) and all(len(axes_in(index) & tiled) <= 1 for index in indices)


def known_bound(size: Size, upper: bool, known: Callable[[Symbol], bool]) -> Size | None:
    """Returns an upper or lower bound on `size` that mentions only `known` symbols."""
    total: Size = sizes.constant(size)
    for atom, k in sizes.terms(size):
        if (bound := _atom_bound(atom, upper == (k > 0), known)) is None:
            return None
        total += bound * k
    return total


def _atom_bound(atom: Atom, upper: bool, known: Callable[[Symbol], bool]) -> Size | None:
    if all(map(known, sizes.symbols(sizes.of_atom(atom)))):
        return sizes.of_atom(atom)
    if isinstance(atom, Symbol):
        limit = atom.high if upper else atom.low
        return None if limit is None else known_bound(limit, upper, known)
    parts = [known_bound(part, upper, known) for part in atom.arguments]
    found = [part for part in parts if part is not None]
    if atom.operator == "min":
        return sizes.minimum(*found) if found and (upper or found == parts) else None
    if atom.operator == "div" and isinstance(atom.arguments[1], int):
        return None if parts[0] is None else parts[0] // atom.arguments[1]
    if found != parts or not all(at_most(0, part) for part in atom.arguments):
        return None
    return found[0] * found[1] if atom.operator == "mul" else found[0] if upper else 0


def gathered_axis(value: Value, indices: Sequence[Size]) -> int | None:
    """Returns the axis along which `indices` gather one element from each row, as labels or a diagonal do."""
    for axis in reversed(range(value.rank)):
        index, others = indices[axis], axes_in(*indices[:axis], *indices[axis + 1 :])
        is_gather = axis == value.rank - 1 or bool(axes_in(index))
        if is_gather and others and value.shape[axis] != 1 and axes_in(index) <= others:
            return axis
    return None


def is_all_of(indices: Sequence[Size], shape: Shape) -> bool:
    """Whether `indices` address a whole tile of this shape, with no offset or stride."""
    axes = [(as_symbol(index), length) for index, length in zip(indices, shape) if (index, length) != (0, 1)]
    return len(dict(axes)) == len(axes) and all(isinstance(a, Axis) and a.whole and a.length == n for a, n in axes)
