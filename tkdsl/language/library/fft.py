"""`tk.fft`: NumPy's discrete Fourier transforms, for lengths that are powers of two, in complex64 and float32."""

from __future__ import annotations

from typing import Any

from tkdsl.language.arithmetic import astype, where
from tkdsl.language.creation import arange
from tkdsl.language.indexing.loads_stores import padded
from tkdsl.language.library.butterflies import FORWARD, INVERSE, real_inverse, real_transform, transform
from tkdsl.language.library.complex_numbers import conj, joined, parts
from tkdsl.language.library.manipulation import roll
from tkdsl.language.library.support import (
    along,
    as_array,
    as_constant,
    as_tuple,
    axes_in,
    axis_in,
    fixed,
    is_complex,
    is_surely_at_most,
    require,
    require_equal,
)

# fmt: off
__all__ = [  # noqa: RUF022
    "fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "ifftn", "rfftn", "irfftn", "fft2", "ifft2", "rfft2",
    "irfft2", "fftfreq", "rfftfreq", "fftshift", "ifftshift",
]
# fmt: on
_OPPOSITES = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _power_of_two(length: Any) -> int:
    n = fixed(length, "the length of a Fourier transform")
    is_power = n > 0 and n & n - 1 == 0
    require(is_power, f"the length of a Fourier transform must be a power of two, not {n}", "pad it to one, with `n=`")
    return n


def _resized(x: Any, axis: int, n: int, is_given: bool) -> Any:
    """Cuts the axis short, or pads it with zeros."""
    if not is_given:
        require_equal(x.shape[axis], n, "this axis does not have the length of the transform")
        return x
    return along(x if is_surely_at_most(n, x.shape[axis]) else padded(x), axis, slice(n))


def _checked(norm: Any) -> Any:
    hint = 'use "backward", "ortho" or "forward"'
    require(as_constant(norm, "`norm`") in _OPPOSITES, f"there is no norm {norm!r}", hint)
    return norm or "backward"


def _normalized(x: Any, n: int, norm: Any, sign: int) -> Any:
    if _checked(norm) == "ortho":
        return x * n**-0.5
    return x * (1 / n) if (_checked(norm) == "forward") == (sign == FORWARD) else x


def _complex(a: Any, n: Any, axis: Any, norm: Any, sign: int) -> Any:
    x = as_array(a)
    axis = axis_in(axis, x.ndim)
    length = _power_of_two(x.shape[axis] if n is None else n)
    z = joined(*parts(_resized(x, axis, length, n is not None)))
    return _normalized(transform(z, axis, length, sign), length, norm, sign)


def fft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """The discrete Fourier transform along `axis`, which is first cut or padded to the length `n`."""
    return _complex(a, n, axis, norm, FORWARD)


def ifft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """The inverse of `fft`."""
    return _complex(a, n, axis, norm, INVERSE)


def rfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """The `n // 2 + 1` frequencies of real numbers that are not negative."""
    x = as_array(a)
    require(not is_complex(x), "`rfft` takes real numbers", "use `tk.fft.fft`, or take `.real`")
    axis = axis_in(axis, x.ndim)
    length = _power_of_two(x.shape[axis] if n is None else n)
    x, _ = parts(_resized(x, axis, length, n is not None))
    return _normalized(real_transform(x, axis, length), length, norm, FORWARD)


def irfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """The inverse of `rfft`. `n` is the length of the result."""
    z = as_array(a)
    axis = axis_in(axis, z.ndim)
    length = _power_of_two(2 * (fixed(z.shape[axis], "the number of frequencies") - 1) if n is None else n)
    z = joined(*parts(_resized(z, axis, length // 2 + 1, n is not None)))
    return _normalized(real_inverse(z, axis, length), length, norm, INVERSE)


def hfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """The real transform of a sequence with Hermitian symmetry, given its first half."""
    return irfft(conj(a), n, axis, _OPPOSITES[_checked(norm)])


def ihfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """The inverse of `hfft`."""
    return conj(rfft(a, n, axis, _OPPOSITES[_checked(norm)]))


def _lengths_and_axes(a: Any, s: Any, axes: Any) -> list[tuple[Any, int]]:
    """A length of -1 stands for the whole axis."""
    x = as_array(a)
    axes = axes_in(as_tuple(range(-len(s), 0)) if axes is None and s is not None else axes, x.ndim)
    require(s is None or len(s) == len(axes), "`s` and `axes` differ in length", "give one length for each axis")
    require(len(axes) > 0, "there is no axis to transform", "name at least one")
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(s or [None] * len(axes), axes)]


def _along_each(function: Any, z: Any, steps: Any, norm: Any) -> Any:
    for n, axis in steps:
        z = function(z, n, axis, norm)
    return z


def fftn(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """`fft` along each of `axes`, with the lengths `s`."""
    return _along_each(fft, a, _lengths_and_axes(a, s, axes)[::-1], norm)


def ifftn(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """The inverse of `fftn`."""
    return _along_each(ifft, a, _lengths_and_axes(a, s, axes)[::-1], norm)


def rfftn(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    *others, last = _lengths_and_axes(a, s, axes)
    return _along_each(fft, rfft(a, *last, norm), others[::-1], norm)


def irfftn(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """The inverse of `rfftn`."""
    *others, last = _lengths_and_axes(a, s, axes)
    return irfft(_along_each(ifft, a, others, norm), *last, norm)


def fft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    """`fftn`, of the last two axes by default."""
    return fftn(a, s, axes, norm)


def ifft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    """The inverse of `fft2`."""
    return ifftn(a, s, axes, norm)


def rfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    """`rfftn`, of the last two axes by default."""
    return rfftn(a, s, axes, norm)


def irfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    """The inverse of `rfft2`."""
    return irfftn(a, s, axes, norm)


def fftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None) -> Any:
    """The frequency of each result of `fft`, for samples that are `d` apart."""
    k = arange(n)
    return _frequencies(where(2 * k < n, k, k - n), n, d, dtype)


def rfftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None) -> Any:
    """The frequency of each result of `rfft`."""
    return _frequencies(arange(n // 2 + 1), n, d, dtype)


def _frequencies(k: Any, n: Any, d: Any, dtype: Any) -> Any:
    require(n > 0, "`n` must be positive", "give the number of samples")
    return k / (n * d) if dtype is None else astype(k / (n * d), dtype)


def fftshift(x: Any, axes: Any = None) -> Any:
    """Moves the frequency 0 to the middle."""
    x = as_array(x)
    return roll(x, [x.shape[axis] // 2 for axis in axes_in(axes, x.ndim)], axes_in(axes, x.ndim))


def ifftshift(x: Any, axes: Any = None) -> Any:
    """The inverse of `fftshift`."""
    x = as_array(x)
    return roll(x, [-(x.shape[axis] // 2) for axis in axes_in(axes, x.ndim)], axes_in(axes, x.ndim))
