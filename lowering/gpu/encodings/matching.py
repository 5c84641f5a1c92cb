"""Recognizes an encoded operand in the arithmetic that gives one of its elements.

A decoder is known by what it computes and not by how it is spelt: any function of one code is tabulated, and the table
is compared with each format's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tkdsl.ir.core import Op
from tkdsl.ir.dtypes import DType, bfloat16, bool_, float16, float32, float64
from tkdsl.ir.encodings import POSITIONS, Encoding, numbers_of
from tkdsl.ir.ops import OPS, meaning_of, replaced
from tkdsl.ir.sizes import Symbol, as_symbol, divisor, symbols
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

    def sparse(self, element: Element) -> Match | None:
        selection, later_casts = self._through_casts(element)
        if not (selection.op and "sparse" in selection.op.attributes):
            return None
        test, first, rest = self.operands(selection)
        bits = self._operand_made_by(self._operand_made_by(test, "and"), "shr")
        if not (bits and rest.op and rest.op.name == "where"):
            return None
        (values, casts), (second, _) = (self._through_casts(x) for x in (first, self.operands(rest)[1]))
        steps = [after - before for before, after in zip(values.indices, second.indices)]
        if 1 not in steps or (values.read and "bits" in values.read.attributes):
            return None
        axis, positions = steps.index(1), self.operands(bits)[0]
        start, dtypes = values.indices[axis], (*casts, *later_casts)
        if divisor(start) % 2 or not self._serves(positions, values.indices, axis, 4):
            return None
        indices = replaced(values.indices, axis, 2 * start + selection.indices[-1])
        return Match(Encoding(element.array.dtype.short, POSITIONS), values, positions, axis, indices, dtypes)

    def _through_casts(self, element: Element) -> tuple[Element, tuple[DType, ...]]:
        if not (element.op and element.op.name == "cast"):
            return element, ()
        source, casts = self._through_casts(self.operands(element)[0])
        return source, (*casts, element.array.dtype)

    def _operand_made_by(self, element: Element | None, name: str) -> Element | None:
        operands = self.operands(element) if element and element.op and OPS[element.op.name].elementwise else []
        return next((x for x in operands if x.op and x.op.name == name), None)

    def _serves(self, extra: Element, indices: Indices, axis: int, block: int) -> bool:
        """Whether `extra` is the byte for the block of this many values that lies at `indices`."""
        wanted = replaced(indices, axis, indices[axis] // block)
        is_byte = extra.array.dtype.itemsize == 1 and not (extra.read and "bits" in extra.read.attributes)
        return is_byte and len(wanted) == len(extra.indices) and all(map(self.is_same_index, wanted, extra.indices))

    def scaled(self, element: Element, summed: Symbol) -> Match | None:
        """`summed` is the element's position along the summed axis."""
        product = _Product()
        if not self._multiplied(element, summed, product) or len(product.tables) != 2:
            return None
        for encoding, values, scales in _readings(*product.tables):
            # A factor moves past the sum. That is safe only if it is not rounded, and if the scales cannot overflow.
            is_exact = all(x.itemsize >= 4 if moved else x in _EXACT[encoding.extra] for x, moved in product.roundings)
            if not is_exact or (product.factors and encoding.extra != "ue4m3"):
                continue
            packed = values.read.attributes.get("packed_axis") if values.read else None
            for axis in range(len(values.indices)) if packed is None else [packed]:
                if summed in symbols(values.indices[axis]) and self._serves(
                    scales, values.indices, axis, encoding.block
                ):
                    return Match(encoding, values, scales, axis, values.indices, factors=tuple(product.factors))
        return None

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
        if element.read and "bits" in element.read.attributes:
            codes = np.arange(16, dtype=np.uint8) << 4
            return _Table(element, codes.view(element.read.result.dtype) >> 4) if element.read["bits"] == 4 else None
        found = self._computed(element, op) if op and OPS[op.name].elementwise and op.name != "mask" else None
        if found is None and dtype.itemsize == 1 and dtype is not bool_:
            return _Table(element, np.arange(256, dtype=np.uint8).view(dtype))
        return found

    def _computed(self, element: Element, op: Op) -> _Table | None:
        if op.name == "cast" and op.result.dtype.is_float8:  # It is quantized here, so these are the codes.
            return None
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


def _varies(element: Element, summed: Symbol) -> bool:
    return any(x is summed or isinstance(x, Unknown) for index in element.indices for x in symbols(index))


def _formats(table: _Table) -> set[str]:
    numbers: Any = np.asarray(table.numbers, np.float64)
    names = {name for encoding in _SCALED for name in (encoding.values, encoding.extra)}
    return {name for name in names if np.array_equal(numbers, numbers_of(name), equal_nan=True)}


def _readings(first: _Table, second: _Table) -> Iterator[tuple[Encoding, Element, Element]]:
    """Each encoding that the two could be the values and the scales of, with their codes in that order."""
    for values, scales in ((first, second), (second, first)):
        for encoding in (x for x in _SCALED if x.values in _formats(values) and x.extra in _formats(scales)):
            assert values.code and scales.code
            yield encoding, values.code, scales.code
