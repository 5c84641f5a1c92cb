"""Radix keys: unsigned integers whose ascending order is the order that a sort asks for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tkdsl.ir.analysis.value_ranges import RangeAnalysis
from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Value
from tkdsl.ir.dtypes import LARGEST_FLOAT8, SIGNED, DType, float8_e4m3fn, uint32, uint64, widened
from tkdsl.ir.sizes import at_most, bounds
from tkdsl.lowering.fusion.sizing import Sizing


def word_dtype(bits: int) -> DType:
    return uint32 if bits <= 32 else uint64


def unwidened(value: Value) -> Value:
    """Looks through a cast that widens floats, since the narrow ones have shorter keys."""
    source = op.operands[0] if (op := value.made_by("cast")) else value
    return source if source.dtype.is_narrow_float and value.dtype is widened(source.dtype) else value


@dataclass(frozen=True)
class Keys:
    """A key is the distance from `low`, or from `high` if `descending`.

    A float counts as its bits in two's complement. So both zeros have one key, and so have all NaNs, which are `high`.
    """

    dtype: DType
    low: int
    high: int
    descending: bool

    @staticmethod
    def of(value: Value, descending: bool, sizing: Sizing) -> Keys:
        """Integers that are known to be small, such as the numbers of experts, get short keys."""
        dtype = value.dtype
        low, high = (SIGNED[dtype.itemsize] if dtype.is_float else dtype).limits
        least, most = RangeAnalysis().of(value)
        if least is not None and most is not None and at_most(0, least):
            tops = ((1 << bits) - 1 for bits in (8, 16, 32) if bits < dtype.bits)
            top = next((top for top in tops if sizing.fits(most, top)), high)
            low, high = 0, int(max(min(top, bounds(most)[1]), 1))
        return Keys(dtype, low, high, descending)

    @property
    def bits(self) -> int:
        return (self.high - self.low).bit_length()

    @property
    def key_dtype(self) -> DType:
        return word_dtype(self.bits)

    @property
    def of_keys(self) -> Keys:
        """For sorting the keys themselves."""
        return Keys(self.key_dtype, 0, self.high - self.low, False)

    def padded(self, builder: Builder, values: Value, is_inside: Value) -> Value:
        """Elsewhere it has a number that no other comes after. Floats go as bits, since fp8 constants saturate."""
        last = self.low if self.descending else self.high
        if not self.dtype.is_float:
            return builder.elementwise("where", is_inside, values, builder.const(last, self.dtype))
        bits = self._as_integers(builder, values)
        if self.descending:
            least = -LARGEST_FLOAT8[self.dtype] if self.dtype is float8_e4m3fn else -math.inf
            last = np.array(least, self.dtype).view(bits.dtype.dtype).item()
        bits = builder.elementwise("where", is_inside, bits, builder.const(last, bits.dtype))
        return builder.elementwise("bitcast", bits, dtype=self.dtype)

    def encode(self, builder: Builder, values: Value) -> Value:
        if self.dtype.is_float:
            wide, signed = builder.cast(values, widened(self.dtype)), SIGNED[self.key_dtype.itemsize]
            ordered = self._mirrored(builder, builder.cast(self._as_integers(builder, values), signed))
            is_nan = builder.elementwise("ne", wide, wide)
            values = builder.elementwise("where", is_nan, builder.const(self.high, signed), ordered)
        values = builder.cast(values, self.key_dtype)
        if self.descending:
            return builder.elementwise("sub", builder.const(self.high, self.key_dtype), values)
        return builder.elementwise("sub", values, builder.const(self.low, self.key_dtype))

    def signs(self, builder: Builder, floats: Value) -> Value:
        """The sign bits, which the keys of zeros and NaNs have lost."""
        bits = self._as_integers(builder, floats)
        return builder.elementwise("lt", bits, builder.const(0, bits.dtype))

    def decode(self, builder: Builder, keys: Value, signs: Value | None = None) -> Value:
        if self.descending:
            values = builder.elementwise("sub", builder.const(self.high, self.key_dtype), keys)
        else:
            values = builder.elementwise("add", keys, builder.const(self.low, self.key_dtype))
        if not self.dtype.is_float:
            return builder.cast(values, self.dtype)
        bits = self._mirrored(builder, builder.cast(values, SIGNED[self.key_dtype.itemsize]))
        if signs:
            negative = builder.elementwise("or", bits, builder.const(self.low, bits.dtype))
            bits = builder.elementwise("where", signs, negative, bits)
        return builder.elementwise("bitcast", builder.cast(bits, SIGNED[self.dtype.itemsize]), dtype=self.dtype)

    def _as_integers(self, builder: Builder, floats: Value) -> Value:
        return builder.elementwise("bitcast", floats, dtype=SIGNED[self.dtype.itemsize])

    def _mirrored(self, builder: Builder, bits: Value) -> Value:
        """Converts between sign-magnitude and two's complement. The conversion is its own inverse."""
        is_negative = builder.elementwise("lt", bits, builder.const(0, bits.dtype))
        negated = builder.elementwise("sub", builder.const(self.low, bits.dtype), bits)
        return builder.elementwise("where", is_negative, negated, bits)
