"""The discrete Fourier transform along one axis, whose length is a power of two.

Each stage is whole-array math that reads the stage before, so fusion keeps a transform on chip, together with the work
around it. Every gather is its own inverse, so the gradient is a chain of the same kind.
Nothing here is normalized.
"""

from __future__ import annotations

import math
from typing import Any

from tkdsl.ir.dtypes import float32, int32, int64
from tkdsl.language import arithmetic as tk
from tkdsl.language.concatenation import concatenate, stack
from tkdsl.language.creation import arange
from tkdsl.language.library.complex_numbers import conj, joined
from tkdsl.language.library.manipulation import flip
from tkdsl.language.library.support import along
from tkdsl.language.scope import builtin
from tkdsl.language.shaping import reshape, swapaxes

LONGEST_ON_CHIP = 8192  # A longer transform is two rounds of shorter ones, with memory in between.
FORWARD, INVERSE = -1, 1  # the sign of the exponent


@builtin
def _fma(a: Any, b: Any, c: Any) -> Any:
    return tk.apply("fma", a, b, c)


def _multiply(root: Any, z: Any) -> Any:
    """In four instructions, where `*` rounds six times."""
    c, s = root.real, root.imag
    return joined(_fma(c, z.real, s * -z.imag), _fma(s, z.real, c * z.imag))


def _roots_of_unity(k: Any, n: int, sign: int) -> Any:
    """`exp(sign * 2j * pi * k / n)`, to the last digit, and exact on the axes.

    The integers give the nearest quarter turn without rounding, and Taylor's series the small angle that is left.
    """
    k = k.astype(int32 if n < 1 << 27 else int64)
    quarter = (8 * k + n) // (2 * n)
    angle = (4 * k - quarter * n).astype(float32) * (math.pi / 2 / n)
    square = angle * angle
    sine, cosine = 1 / math.factorial(9), 1 / math.factorial(8)
    for power in (6, 4, 2, 0):
        sine = _fma(sine, square, (-1) ** (power // 2) / math.factorial(power + 1))
        cosine = _fma(cosine, square, (-1) ** (power // 2) / math.factorial(power))
    sine, is_odd, is_opposite = sine * angle, quarter & 1 != 0, quarter & 2 != 0
    x, y = tk.where(is_odd, -sine, cosine), tk.where(is_odd, cosine, sine)
    return joined(tk.where(is_opposite, -x, x), tk.where(is_opposite, -sign * y, sign * y))


def _positions(n: int, z: Any, axis: int) -> Any:
    """`arange(n)`, to broadcast along that axis of `z`."""
    return reshape(arange(n), (n,) + (1,) * (z.ndim - axis - 1))


def _butterflies(z: Any, axis: int, n: int, distance: int) -> Any:
    """Of each two elements that lie `distance` apart, the first becomes their sum and the second their difference."""
    partner = along(z, axis, arange(n) ^ distance)
    sign = tk.where(_positions(n, z, axis) & distance == 0, 1, -1).astype(float32)
    return joined(_fma(sign, z.real, partner.real), _fma(sign, z.imag, partner.imag))


def _bit_reversed(z: Any, axis: int, n: int) -> Any:
    i: Any = arange(n, dtype=int32)
    bits = n.bit_length() - 1
    return along(z, axis, sum([(i >> bit & 1) << bits - 1 - bit for bit in range(bits)]) & n - 1) if n > 2 else z


def transform(z: Any, axis: int, n: int, sign: int) -> Any:
    """Decimation in frequency, with radix 2 squared: every other stage multiplies only by a quarter turn."""
    if n > LONGEST_ON_CHIP:
        return _in_four_steps(z, axis, n, sign)
    i, size = _positions(n, z, axis), n
    while size >= 4:
        quarter = size // 4
        z = _butterflies(z, axis, n, 2 * quarter)
        z = _butterflies(tk.where(i // quarter % 4 == 3, sign * 1j * z, z), axis, n, quarter)
        if quarter > 1:
            turns = i // (2 * quarter) % 2 + i // quarter % 2 * 2
            z = _multiply(_roots_of_unity(i % quarter * turns, size, sign), z)
        size = quarter
    return _bit_reversed(_butterflies(z, axis, n, 1) if size == 2 else z, axis, n)


def _in_four_steps(z: Any, axis: int, n: int, sign: int) -> Any:
    """Bailey's algorithm: transform the columns of a matrix, turn each element, transform the rows, and transpose."""
    before, after, rows = z.shape[:axis], z.shape[axis + 1 :], 1 << (n.bit_length() - 1) // 2
    z = transform(reshape(z, (*before, rows, n // rows, *after)), axis, rows, sign)
    z = _multiply(_roots_of_unity(_positions(rows, z, axis) * _positions(n // rows, z, axis + 1), n, sign), z)
    return reshape(swapaxes(transform(z, axis + 1, n // rows, sign), axis, axis + 1), (*before, n, *after))


def _with_mirror_image(z: Any, mirrored: Any, axis: int, n: int, sign: int) -> Any:
    """Turns the transform of `even + 1j * odd` into twice that of the real sequence, or back."""
    root = _roots_of_unity(_positions(z.shape[axis], z, axis), n, sign)
    return _multiply(sign * 1j * root, z - conj(mirrored)) + (z + conj(mirrored))


def real_transform(x: Any, axis: int, n: int) -> Any:
    """The first `n // 2 + 1` frequencies of real numbers, by a complex transform of half the length."""
    if n == 1:
        return joined(x)
    pairs = reshape(x, (*x.shape[:axis], n // 2, 2, *x.shape[axis + 1 :]))
    z = transform(joined(along(pairs, axis + 1, 0), along(pairs, axis + 1, 1)), axis, n // 2, FORWARD)
    z = concatenate([z, along(z, axis, slice(1))], axis)
    return 0.5 * _with_mirror_image(z, flip(z, axis), axis, n, FORWARD)


def real_inverse(z: Any, axis: int, n: int) -> Any:
    """The inverse of `real_transform`. As in NumPy, the first and last frequencies count as real."""
    if n == 1:
        return z.real
    is_end = _positions(n // 2, z, axis) == 0
    halves = [along(z, axis, part) for part in (slice(n // 2), slice(n // 2, 0, -1))]
    z, mirrored = [joined(half.real, tk.where(is_end, 0, half.imag)) for half in halves]
    z = transform(_with_mirror_image(z, mirrored, axis, n, INVERSE), axis, n // 2, INVERSE)
    return reshape(stack([z.real, z.imag], axis + 1), (*z.shape[:axis], n, *z.shape[axis + 1 :]))
