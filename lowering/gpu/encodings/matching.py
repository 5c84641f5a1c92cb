"""Recognizes an encoded operand in the arithmetic that gives one of its elements.

A decoder is known by what it computes and not by how it is spelt: any function of one code is tabulated, and the table
is compared with each format's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tkdsl.ir.analysis.value_ranges import RangeAnalysis
from tkdsl.ir.core import Op, Value
from tkdsl.ir.dtypes import DType, Kind, bfloat16, bool_, float16, float32, float64
from tkdsl.ir.encodings import POSITIONS, Encoding, numbers_of
from tkdsl.ir.ops import OPS, meaning_of, replaced
from tkdsl.ir.sizes import Symbol, as_symbol, divisor, substitute, symbols
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.gpu.encodings.tracing import Element, Indices, Tracer, Unknown

_SCALED = [
    *(Encoding(values, "ue8m0") for values in ("e2m1", "e4m3", "e5m2")),  # MXFP4 and MXFP8
    Encoding("e2m1", "ue4m3"),  # NVFP4
]
# The dtypes that hold every value times every scale, or else overflow and underflow where float32 does.
_EXACT = {"ue8m0": (bfloat16, float32, float64), "ue4m3": (float16, bfloat16, float32, float64)}


class Factor(NamedTuple):
    """A scale that is the same all along the summed axis."""

    element: Element
    divides: bool


@dataclass(frozen=True)
class Match:
    encoding: Encoding
    values: Element
    extra: Element
    axis: int  # of both arrays, along which they are encoded
    indices: Indices  # of the element, in the dense form of `values`
    casts: tuple[DType, ...] = ()  # that sparse values go through
    factors: tuple[Factor, ...] = ()


class _Table(NamedTuple):
    """A function of one code. Without a code it is a constant."""

    code: Element | None
    numbers: Any


@dataclass
class _Product:
    tables: list[_Table] = field(default_factory=list)
    factors: list[Factor] = field(default_factory=list)
    roundings: list[tuple[DType, bool]] = field(default_factory=list)  # each with whether a factor has come in by then


class Matcher(Tracer):
    def __init__(self, sizing: Sizing) -> None:
        super().__init__(sizing)
        self._tables: dict[Element, _Table | None] = {}
        self._ranges = RangeAnalysis()

    def sparse(self, element: Element) -> Iterator[Match]:
        """Yields each pair of arrays that it can be read from, the nearest to memory first."""
        selection, later_casts = self._through_casts(element)
        if not (selection.op and "sparse" in selection.op.attributes):
            return
        test, chosen, rest = self.operands(selection)
        bits = self._operand_made_by(self._operand_made_by(test, "and"), "shr")
        if not (bits and rest.op and rest.op.name == "where"):
            return
        encoding = Encoding(element.array.dtype.short, POSITIONS)
        for first, axis, casts in self._neighbours(chosen, self.operands(rest)[1]):
            indices = replaced(first.indices, axis, 2 * first.indices[axis] + selection.indices[-1])
            for positions in self.aliases(self.operands(bits)[0]):
                if divisor(first.indices[axis]) % 2 == 0 and self._serves(positions, first, axis, 4):
                    yield Match(encoding, first, positions, axis, indices, (*casts, *later_casts))

    def _neighbours(self, first: Element, second: Element) -> Iterator[tuple[Element, int, tuple[DType, ...]]]:
        """Yields `first` in each array where `second` follows it, with that axis and the casts that come after."""
        (source, casts), (other, _) = map(self._through_casts, (first, second))
        ways = [(source, other, casts), (first, second, ())] if casts else [(first, second, ())]
        for ours, theirs, later in ways:
            for a, b in itertools.product(self.aliases(ours), self.aliases(theirs)):
                steps = [j - i for i, j in zip(a.indices, b.indices)]
                if a.array is b.array and 1 in steps and not _is_field(a):
                    yield a, steps.index(1), later

    def _through_casts(self, element: Element) -> tuple[Element, tuple[DType, ...]]:
        if not (element.op and element.op.name == "cast"):
            return element, ()
        source, casts = self._through_casts(self.operands(element)[0])
        return source, (*casts, element.array.dtype)

    def _operand_made_by(self, element: Element | None, name: str) -> Element | None:
        operands = self.operands(element) if element and element.op and OPS[element.op.name].elementwise else []
        return next((x for x in operands if x.op and x.op.name == name), None)

    def _serves(self, extra: Element, values: Element, axis: int, block: int) -> bool:
        """Whether `extra` is the byte for the block of this many values that has `values`."""
        if extra.array.dtype.itemsize > 1 or _is_field(extra) or extra.array.rank != values.array.rank:
            return False
        lengths = (pair for i, pair in enumerate(zip(extra.array.shape, values.array.shape)) if i != axis)
        used = {x for index in extra.indices for x in symbols(index)}
        same = {x: n for own, n in lengths if (x := as_symbol(own)) and x in used and self.sizing.equal(own, n)}
        wanted = replaced(values.indices, axis, values.indices[axis] // block)
        return all(self.is_same_index(*(substitute(x, same) for x in pair)) for pair in zip(wanted, extra.indices))

    def scaled(self, element: Element, summed: Symbol) -> Iterator[Match]:
        """Likewise. `summed` is the element's position along the summed axis."""
        product = _Product()
        if not self._multiplied(element, summed, product) or len(product.tables) != 2:
            return
        for encoding, *codes in _readings(*product.tables):
            # A factor moves past the sum. That is safe only if it is not rounded, and if the scales cannot overflow.
            is_exact = all(x.itemsize >= 4 if moved else x in _EXACT[encoding.extra] for x, moved in product.roundings)
            if not is_exact or (product.factors and encoding.extra != "ue4m3"):
                continue
            for values, scales in itertools.product(*map(self.aliases, codes)):
                packed = values.read.attributes.get("packed_axis") if values.read else None
                axes = (i for i, index in enumerate(values.indices) if summed in symbols(index) and packed in (None, i))
                for axis in (axis for axis in axes if self._serves(scales, values, axis, encoding.block)):
                    yield Match(encoding, values, scales, axis, values.indices, factors=tuple(product.factors))

    def _multiplied(self, element: Element, summed: Symbol, product: _Product) -> bool:
        """Adds the factors of `element` to `product`. Returns whether each is a decoded number, or is constant."""
        table, op, earlier = self._table(element), element.op, len(product.factors)
        if table and table.code and _formats(table):
            product.tables.append(table)
            return len(product.tables) <= 2
        if not _varies(element, summed):
            product.factors.append(Factor(element, divides=False))
            return True
        if not (op and op.name in ("mul", "div", "cast") and op.operands[0].dtype.is_float):
            return False
        operands = self.operands(element)
        if op.name == "div":
            if _varies(operands[1], summed):
                return False
            product.factors.append(Factor(operands.pop(), divides=True))
        if not all(self._multiplied(operand, summed, product) for operand in operands):
            return False
        product.roundings.append((element.array.dtype, len(product.factors) > earlier))
        return True

    def _table(self, element: Element) -> _Table | None:
        if element not in self._tables:
            self._tables[element] = self._tabulated(element)
        return self._tables[element]

    def _tabulated(self, element: Element) -> _Table | None:
        op, dtype = element.op, element.array.dtype
        if op and op.name == "const":
            return _Table(None, np.asarray(op["value"], dtype))
        if op and op.name == "iota":  # the position in a lookup table
            index = as_symbol(op["start"] + element.indices[0])
            return self._table(index.element) if isinstance(index, Unknown) else None
        if _is_field(element):
            assert element.read
            return self._as_nibble(element, element.read.result) if element.read["bits"] == 4 else None
        found = self._computed(element, op) if op and OPS[op.name].elementwise else None
        if found and (not (found.code and found.code.op) or (len(found.numbers) == 16 and not dtype.is_float8)):
            return found
        # Of what the kernel computes, the first nibbles or the last bytes are the codes: they can be stored.
        if op and (nibble := self._as_nibble(element, element.array)):
            return nibble
        return _Table(element, np.arange(256, dtype="u1").view(dtype)) if may_be_codes(dtype) else found

    def _as_nibble(self, element: Element, codes: Value) -> _Table | None:
        """None unless the low four bits of `codes` determine the rest."""
        low, high = self._ranges.of(codes)
        if codes.dtype.kind is not Kind.INTEGER or not (isinstance(low, int) and isinstance(high, int)):
            return None
        least = 0 if low >= 0 else -8
        numbers = np.roll(np.arange(least, least + 16), least).astype(codes.dtype)
        return _Table(element, numbers) if least <= low and high < least + 16 else None

    def _computed(self, element: Element, op: Op) -> _Table | None:
        tables = []
        for operand in self.operands(element):
            if (table := self._table(operand)) is None:
                return None
            tables.append(table)
        codes = {table.code._replace(read=None): table.code for table in tables if table.code}
        if len(codes) > 1 or len({len(table.numbers) for table in tables if table.code}) > 1:
            return None
        with np.errstate(all="ignore"):
            numbers = meaning_of(op.name)(op, None, *(table.numbers for table in tables))
        return _Table(next(iter(codes.values()), None), numbers)


def may_be_codes(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtype is not bool_


def _is_field(element: Element) -> bool:
    return element.read is not None and "bits" in element.read.attributes


def _varies(element: Element, summed: Symbol) -> bool:
    return any(x is summed or isinstance(x, Unknown) for index in element.indices for x in symbols(index))


def _formats(table: _Table) -> set[str]:
    """`exp2(code - 127)` overflows where the format has its NaN. Either leaves no finite sum, so it counts as that."""
    numbers: Any = np.array(table.numbers, np.float64)
    if numbers[-1] == np.inf:
        numbers[-1] = np.nan
    names = {name for encoding in _SCALED for name in (encoding.values, encoding.extra)}
    return {name for name in names if np.array_equal(numbers, numbers_of(name), equal_nan=True)}


def _readings(first: _Table, second: _Table) -> Iterator[tuple[Encoding, Element, Element]]:
    """Each encoding that the two could be the values and the scales of, with their codes in that order."""
    for values, scales in ((first, second), (second, first)):
        for encoding in (x for x in _SCALED if x.values in _formats(values) and x.extra in _formats(scales)):
            assert values.code and scales.code
            yield encoding, values.code, scales.code
