"""Gives a constant bound to every axis that a tile holds whole, such as the `:` of `x[m, :]`."""

from __future__ import annotations

from collections.abc import Mapping

from tkdsl.errors import CompileError
from tkdsl.ir.assumptions import TINY_LENGTH, Assumptions, SizeClass
from tkdsl.ir.core import Function, Op, Tensor, Value
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Compound, Size, Symbol, as_symbol, bounds, narrow, substitute, symbols, terms

LONGEST_EXACT = 640  # A matmul axis along rows of up to this length is probably a head size, and worth its own variant.
SMALLEST_CLASS = 16
VERY_SHORT = 4
MAX_PADDING = 2
LONGEST_BOUND = 1 << 24


def tile_sizes(grid: Op) -> list[Value]:
    return [axis.tile_size for op in grid.walk() for axis in op.axes if axis.tile_size]


def axes_of(grid: Op) -> dict[Size, Op]:
    """Returns the distinct sizes of the tiles in `grid`, each with the first op that makes one."""
    found: dict[Size, Op] = {}
    for op in grid.walk():
        for size in (size for value in op.results if isinstance(value.type, Tensor) for size in value.shape):
            found.setdefault(size, op)
    return found


def _lone_axis(grid: Op) -> Symbol | None:
    """The one length that `grid` holds whole, if it has no matmul and a schedule may shrink every other axis to 1."""
    if any(op.name == "dot" for op in grid.walk()):
        return None
    free = {axis.tile_size.size for op in grid.walk() for axis in op.axes if axis.tile_size and not axis.range.step}
    held = [size for size in axes_of(grid) if size != 1 and size not in free]
    is_square = any(value.shape.count(size) > 1 for size in held[:1] for op in grid.walk() for value in op.results)
    return as_symbol(held[0]) if len(held) == 1 and not is_square else None


def _bound(symbol: Symbol, function: Function, assumptions: Assumptions) -> int:
    """A power of two. A short row that is held alone gets the top of its class, and so adds no variant."""
    if symbol in assumptions.edges and not assumptions.is_pinned:
        low, _, high = SizeClass.of(assumptions.known[symbol], assumptions.edges[symbol])
        holders = (grid for grid in function.grids() if any(symbol in symbols(size) for size in axes_of(grid)))
        if SMALLEST_CLASS < high <= TINY_LENGTH and all(_lone_axis(grid) is symbol for grid in holders):
            assumptions.require(low, "<=", symbol.size)
            assumptions.require(symbol.size, "<=", high)
            return high
    return assumptions.size_class(symbol.size, _least_bound(symbol, function, assumptions)) or 0


def _least_bound(symbol: Symbol, function: Function, assumptions: Assumptions) -> int:
    """The paddings of axes that are held together multiply, so very short ones are worth a variant in a large call."""
    if not assumptions.shapes or assumptions.is_pinned:
        return SMALLEST_CLASS
    for grid in function.grids():
        tiles = set(tile_sizes(grid))
        for value in (value for op in grid.walk() for value in op.results if isinstance(value.type, Tensor)):
            held = [size for size in value.shape if size != 1 and tiles.isdisjoint(symbols(size))]
            if held[1:] and symbol.size in held and not assumptions.is_tiny():
                return VERY_SHORT if assumptions.is_at_most(symbol.size, VERY_SHORT) else SMALLEST_CLASS
    return SMALLEST_CLASS


def bound_whole_axes(function: Function, assumptions: Assumptions) -> Function:
    """Specialises on the exact length of a short matmul axis, and on a power-of-two bucket for other axes."""
    exact: dict[Symbol, Size] = {}
    row_lengths = {symbol for array in function.parameters if array.rank for symbol in symbols(array.shape[-1])}
    # Matmuls come first, since a size that another grid has bounded would no longer be fixed.
    for grid in sorted(function.grids(), key=lambda grid: not any(op.name == "dot" for op in grid.walk())):
        one_each: dict[Symbol, Size] = dict.fromkeys(tile_sizes(grid), 1)
        multiplied = {size for op in grid.walk() if op.name == "dot" for value in op.operands for size in value.shape}
        for size, op in sorted(axes_of(grid).items(), key=lambda pair: pair[0] not in multiplied):
            held = substitute(size, one_each | exact)
            unknown = [s for s in dict.fromkeys(_unbounded(held)) if assumptions.peek(s.size) is not None]
            if unknown and assumptions.for_call:
                now = {symbol: assumptions.known[symbol] for symbol in unknown}
                length = bounds(substitute(held, now))[1]
                longest_exact = SMALLEST_CLASS if row_lengths.isdisjoint(unknown) else LONGEST_EXACT
                is_head = size in multiplied and length <= longest_exact
                if is_head or _class_of(held, now) > MAX_PADDING * max(length, SMALLEST_CLASS):
                    exact |= {symbol: assumptions.fix(symbol.size) or 0 for symbol in unknown}
                else:
                    for symbol in unknown:
                        narrow(symbol, _bound(symbol, function, assumptions))
            if bounds(substitute(size, one_each | exact))[1] > LONGEST_BOUND:
                raise CompileError(
                    f"a tile holds an axis of size `{size}` whole, so that size must be fixed",
                    op.location,
                    "write a plain integer for it in the signature, or loop over it with `tk.tiles`",
                )
    return Rewriter(sizes=exact).run(function)


def _class_of(size: Size, values: Mapping[Symbol, int]) -> float:
    """Bounds `size`, given only the buckets of its symbols. A difference of two symbols gets a loose bound."""
    tops = {s: max(1 << max(n - 1, 0).bit_length(), SMALLEST_CLASS) for s, n in values.items()}
    return bounds(substitute(size, {s: Symbol("", s.low, top).size for s, top in tops.items()}))[1]


def _unbounded(size: Size) -> list[Symbol]:
    """Returns the arguments' sizes and scalars that `size` may grow with, if it has no useful bound yet."""
    quotients = (atom for atom, _ in terms(size) if isinstance(atom, Compound) and atom.operator == "div")
    if bounds(size)[1] <= LONGEST_BOUND:  # The longest possible array does not usefully bound its number of tiles.
        is_short = bounds(size)[1] <= LONGEST_EXACT
        return [] if is_short else [symbol for atom in quotients for symbol in _unbounded(atom.arguments[0])]
    found: list[Symbol] = []
    for symbol in symbols(size):
        is_position = symbol.high is not None and bool(symbols(symbol.high))
        if is_position:
            found += _unbounded(symbol.high or 0)
        elif bounds(symbol.size)[1] > LONGEST_BOUND and not (isinstance(symbol, Value) and symbol.producer):
            found.append(symbol)
    return found
