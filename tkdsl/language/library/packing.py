"""`tk.pack`: rounds numbers to a packed dtype, and writes their codes as a stream of bits."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from tkdsl.ir.dtypes import int32, uint8
from tkdsl.language import arithmetic as tk
from tkdsl.language.concatenation import stack
from tkdsl.language.indexing.loads_stores import padded
from tkdsl.language.library.dtypes import iinfo
from tkdsl.language.library.elementary import signbit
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
    least = (1 << x.dtype.bits - fraction_bits - 2) - bias  # the exponent field of the format's least normal number
    exponent = tk.maximum(size.bitcast(words) >> fraction_bits, least)
    rounder = exponent + (fraction_bits - kept) << fraction_bits
    steps = (size + rounder.bitcast(x.dtype)).bitcast(words) - rounder
    return (steps + (exponent - least << kept) + tk.where(signbit(x), 1 << dtype.bits - 1, 0)).astype(uint8)


def _exponent_codes(x: Any) -> Any:
    """float8_e8m0fnu. A tie rounds up, since there is no digit to make even."""
    fraction_bits, bias = _FRACTION_BITS[x.dtype.bits], 127 if x.dtype.bits == 32 else 1023
    bits = x.clip(2.0**-126, 2.0**127).bitcast(f"int{x.dtype.bits}")
    codes = ((bits + (1 << fraction_bits - 1) >> fraction_bits) - (bias - 127)).astype(uint8)
    return tk.where(tk.isnan(x), 255, tk.where(x < 1.5 * 2.0**-127, 0, codes))


def _stream(codes: Any, bits: int, axis: int) -> Any:
    """Lays the codes end to end along `axis`, low bits first, in the shortest groups that fill whole bytes."""
    before, length, after = codes.shape[:axis], codes.shape[axis], codes.shape[axis + 1 :]
    count, size = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)  # the codes and the bytes in a group
    is_whole = is_surely_at_most(length, length // count * count)
    groups = length // count if is_whole else (length + count - 1) // count
    if not is_whole:
        codes = along(padded(codes), axis, slice(groups * count))
    grouped = reshape(codes, (*before, groups, count, *after))
    fields = [(along(grouped, axis + 1, i), i * bits) for i in range(count)]

    def byte(start: int) -> Any:
        held = [(field, at - start) for field, at in fields if start - bits < at < start + 8]
        return functools.reduce(operator.or_, [field << at if at >= 0 else field >> -at for field, at in held])

    if size == 1:
        return byte(0)
    stream = reshape(stack([byte(8 * i) for i in range(size)], axis + 1), (*before, groups * size, *after))
    return stream if is_whole else along(stream, axis, slice((length * bits + 7) // 8))
