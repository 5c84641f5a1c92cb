"""`tk.pack`: rounds numbers to a packed dtype, and writes their codes as a stream of bits."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from tkdsl.ir.dtypes import int32, uint8, uint32
from tkdsl.language import arithmetic as tk
from tkdsl.language.creation import arange
from tkdsl.language.indexing.loads_stores import padded
from tkdsl.language.library.dtypes import iinfo
from tkdsl.language.library.support import along, as_array, axis_in, floating, is_surely_at_most
from tkdsl.language.packing import field_dtype
from tkdsl.language.scope import builtin
from tkdsl.language.shaping import reshape

__all__ = ["pack"]

_field_dtype = builtin(field_dtype)
_FRACTION_BITS = {32: 23, 64: 52}  # of float32 and float64


def pack(x: Any, dtype: Any, axis: Any = -1) -> Any:
    """The inverse of `unpack`, as uint8. It rounds to nearest and saturates, and fills the last byte with zeros."""
    x, dtype = as_array(x), _field_dtype(dtype, uint8)
    axis = axis_in(axis, x.ndim)
    if not dtype.is_float:
        return _stream(_integer_codes(x, dtype), dtype.bits, axis)
    wide = floating(x)
    return _stream(_float_codes(wide, dtype) if dtype.signed else _exponent_codes(wide), dtype.bits, axis)


def _integer_codes(x: Any, dtype: Any) -> Any:
    whole, limits = tk.round(floating(x)).astype(int32) if x.dtype.is_inexact else x + 0, iinfo(dtype)
    return whole.clip(limits.min, limits.max).astype(uint8) & (1 << dtype.bits) - 1


def _float_codes(x: Any, dtype: Any) -> Any:
    """Adds a power of two whose last digit is the format's step at `x`, so that the addition does the rounding."""
    words, fraction_bits = f"int{x.dtype.bits}", _FRACTION_BITS[x.dtype.bits]
    kept, bias = dtype.bits - 1 - dtype.exponent_bits, (1 << dtype.exponent_bits - 1) - 1
    largest = (2 - 0.5**kept) * 2 ** (bias + 1)
    size = tk.where(tk.isnan(x), 0, tk.minimum(tk.abs(x), largest)).astype(x.dtype)
    least = tk.astype(2.0 ** (1 - bias), x.dtype).bitcast(words)  # the format's least normal number
    power = tk.maximum(size.bitcast(words) & -1 << fraction_bits, least)
    steps = (size + (power + (fraction_bits - kept << fraction_bits)).bitcast(x.dtype)).bitcast(words)
    sign = x.bitcast(words) >> x.dtype.bits - dtype.bits & 1 << dtype.bits - 1
    return (steps + (power - least >> fraction_bits - kept) | sign).astype(uint8)


def _exponent_codes(x: Any) -> Any:
    """float8_e8m0fnu. A tie rounds up, since there is no digit to make even."""
    fraction_bits, bias = _FRACTION_BITS[x.dtype.bits], 127 if x.dtype.bits == 32 else 1023
    bits = x.clip(2.0**-126, 2.0**127).bitcast(f"int{x.dtype.bits}")
    codes = ((bits + (1 << fraction_bits - 1) >> fraction_bits) - (bias - 127)).astype(uint8)
    return tk.where(tk.isnan(x), 255, tk.where(x < 1.5 * 2.0**-127, 0, codes))


def _stream(codes: Any, bits: int, axis: int) -> Any:
    """Lays the codes end to end along `axis`, low bits first."""
    before, length, after = codes.shape[:axis], codes.shape[axis], codes.shape[axis + 1 :]
    count = math.ceil((8 + bits - math.gcd(bits, 8)) / bits)  # the most codes that reach into one byte
    if count * bits == 8 and is_surely_at_most(length, length // count * count):
        grouped = reshape(codes, (*before, length // count, count, *after))
        return functools.reduce(operator.or_, [along(grouped, axis + 1, i) << i * bits for i in range(count)])
    starts = 8 * arange((length * bits + 7) // 8)
    fields = [along(padded(codes), axis, starts // bits + i).astype(uint32) << i * bits for i in range(count)]
    skipped = reshape(starts % bits, starts.shape + (1,) * len(after)).astype(uint32)
    return (functools.reduce(operator.or_, fields) >> skipped).astype(uint8)
