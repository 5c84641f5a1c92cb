"""The parts of complex numbers, and each function of complex numbers as a formula in those parts."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

from tkdsl.ir.core import Shape, Value
from tkdsl.ir.dtypes import DType, float32
from tkdsl.ir.ops.complex_numbers import PARTS, from_parts, part_of
from tkdsl.language import arithmetic as tk
from tkdsl.language.broadcasting import broadcast_together, common_dtype
from tkdsl.language.complex_rules import formula_for
from tkdsl.language.gradients import stop_gradient
from tkdsl.language.indexing.selections import Selection
from tkdsl.language.library.elementary import cosh, sinh
from tkdsl.language.library.manipulation import expand_dims, moveaxis
from tkdsl.language.library.statistics import cumulative_prod
from tkdsl.language.library.support import as_array, axes_in, is_complex
from tkdsl.language.matmuls import matmul
from tkdsl.language.scanning import scan
from tkdsl.language.scope import builtin, current
from tkdsl.language.shaping import broadcast_to
from tkdsl.language.values import Array, Stored, operand

__all__ = ["angle", "conj", "conjugate", "imag", "real"]


@dataclass(frozen=True, eq=False)
class _Part(Stored):
    """The real or imaginary parts of memory, which are loaded only where they are indexed."""

    base: Stored
    name: str

    @property
    def dtype(self) -> DType:
        return float32

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def is_endless(self) -> bool:
        return self.base.is_endless

    def fetch(self, selection: Selection, padded: bool = False) -> Value:
        return part_of(current(), self.base.fetch(selection, padded), self.name)


def _part(z: Any, name: str) -> Any:
    return _Part(z, name) if isinstance(z, Stored) else Array(part_of(current(), operand(z).value, name))


@builtin
def real(val: Any) -> Any:
    """The real part."""
    return _part(val, "real") if is_complex(val) else as_array(val)


@builtin
def imag(val: Any) -> Any:
    """The imaginary part, which is 0 for a real number."""
    return _part(val, "imag") if is_complex(val) else broadcast_to(tk.astype(0, (x := as_array(val)).dtype), x.shape)


@builtin
def parts(z: Any) -> tuple[Any, ...]:
    """Both parts, as float32. Those of a Python number stay Python numbers."""
    if isinstance(z, int | float | complex):
        return float(z.real), float(z.imag)
    dtype = common_dtype([array := operand(z), operand(0j)], False)  # which refuses float64
    return tuple(_part(tk.astype(array, dtype), name) for name in PARTS)


@builtin
def joined(real: Any, imag: Any = 0) -> Array:
    """`real + 1j * imag`, even where one is infinite."""
    return Array(from_parts(current(), *broadcast_together([operand(real), operand(imag)], [float32, float32])))


def conj(x: Any) -> Any:
    """The complex conjugate."""
    return joined(real(x), -imag(x)) if is_complex(x) else +as_array(x)


def angle(z: Any, deg: Any = False) -> Any:
    """The argument, between -pi and pi."""
    radians = tk.atan2(imag(z), real(z))
    return radians * (180 / math.pi) if deg else radians


conjugate = conj


def _by_parts(function: Any, *numbers: Any) -> Any:
    return joined(*map(function, *map(parts, numbers)))


formula_for("add")(lambda a, b: _by_parts(operator.add, a, b))
formula_for("sub")(lambda a, b: _by_parts(operator.sub, a, b))
formula_for("neg")(lambda z: _by_parts(operator.neg, z))
formula_for("round")(lambda z: _by_parts(tk.round, z))
formula_for("stop_gradient")(lambda z: _by_parts(stop_gradient, z))
formula_for("where")(lambda test, a, b: _by_parts(lambda x, y: tk.where(test, x, y), a, b))
formula_for("sum")(lambda z, axis, keepdims: _by_parts(lambda x: x.sum(axis, keepdims=keepdims), z))
formula_for("cumsum")(lambda z, axis: _by_parts(lambda x: x.cumsum(axis), z))
formula_for("cumprod")(lambda z, axis: scan(operator.mul, z, axis))
formula_for("eq")(lambda a, b: (parts(a)[0] == parts(b)[0]) & (parts(a)[1] == parts(b)[1]))
formula_for("ne")(lambda a, b: ~(a == b))
formula_for("isinf")(lambda z: tk.isinf(z.real) | tk.isinf(z.imag))
formula_for("isfinite")(lambda z: tk.isfinite(z.real) & tk.isfinite(z.imag))
formula_for("abs")(lambda z: tk.hypot(*parts(z)))
formula_for("sign")(lambda z: tk.where(z == 0, 0, z / tk.where(z == 0, 1, tk.abs(z))))
formula_for("mul")(lambda a, b: _product(operator.mul, a, b))
formula_for("matmul")(lambda a, b, precision: _product(lambda x, y: matmul(x, y, precision), a, b))


def _product(times: Any, left: Any, right: Any) -> Any:
    """A real factor, or an imaginary constant, needs only two of the four real products."""
    (a, b), (c, d) = parts(left), parts(right)
    if not is_complex(left):
        return joined(times(a, c), times(a, d))
    if not is_complex(right):
        return joined(times(a, c), times(b, c))
    if isinstance(left, complex) and a == 0:
        return joined(times(-b, d), times(b, c))
    if isinstance(right, complex) and c == 0:
        return joined(times(b, -d), times(a, d))
    return joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


@formula_for("div")
def _quotient(top: Any, bottom: Any) -> Any:
    """Smith's algorithm, which squares nothing, and so has the range of its result."""
    (a, b), (c, d) = parts(as_array(top)), parts(as_array(bottom))
    if not is_complex(bottom):
        return joined(a / c, b / c)
    is_flat = tk.abs(c) >= tk.abs(d)
    a, b, c, d = (tk.where(is_flat, x, y) for x, y in ((a, b), (b, -a), (c, d), (d, -c)))  # or else both times -1j
    ratio = tk.where(c == 0, 0, d / c)
    scale = c + d * ratio
    return joined((a + b * ratio) / scale, (b - a * ratio) / scale)


def _scaled(size: Any, sine: Any) -> Any:
    """`size * sine`, but 0 where an infinity meets a 0, so that the real axis maps to itself."""
    return tk.where(tk.isinf(size) & (sine == 0), sine, size * sine)


@formula_for("exp")
def _exp(z: Any) -> Any:
    size = tk.exp(z.real)
    return joined(size * tk.cos(z.imag), _scaled(size, tk.sin(z.imag)))


@formula_for("expm1")
def _expm1(z: Any) -> Any:
    a, b = parts(z)
    return joined(tk.expm1(a) * tk.cos(b) - 2 * tk.sin(0.5 * b) ** 2, _scaled(tk.exp(a), tk.sin(b)))


def _logarithm(a: Any, b: Any, excess: Any) -> Any:
    """`excess` is `a - 1`, which has the digits that matter near 1."""
    is_near = (tk.abs(excess) < 0.5) & (tk.abs(b) < 0.5)
    x, y = tk.where(is_near, excess, 0), tk.where(is_near, b, 0)
    return joined(tk.where(is_near, 0.5 * tk.log1p(x * (2 + x) + y * y), tk.log(tk.hypot(a, b))), tk.atan2(b, a))


formula_for("log")(lambda z: _logarithm(z.real, z.imag, z.real - 1))
formula_for("log1p")(lambda z: _logarithm(z.real + 1, z.imag, z.real))
formula_for("log2")(lambda z: tk.log(z) * math.log2(math.e))
formula_for("log10")(lambda z: tk.log(z) * math.log10(math.e))
formula_for("exp2")(lambda z: tk.exp(z * math.log(2)))


@formula_for("pow")
def _power(base: Any, exponent: Any) -> Any:
    z, w = joined(*parts(base)), as_array(exponent)
    vanishes = (z == 0) & ((real(w) > 0) | (w == 0))
    return tk.where(vanishes, w == 0, tk.exp(w * tk.log(tk.where(vanishes, 1, z))))


@formula_for("sqrt")
def _sqrt(z: Any) -> Any:
    a, b = parts(z)
    larger = tk.sqrt(0.5 * tk.abs(a) + tk.hypot(0.5 * a, 0.5 * b))
    smaller = tk.where((larger == 0) | tk.isinf(b), b, 0.5 * b / larger)
    side = tk.copysign(1, b)
    return tk.where(a < 0, joined(smaller * side, larger * side), joined(larger, smaller))


formula_for("rsqrt")(lambda z: 1 / tk.sqrt(z))
formula_for("sinh")(lambda z: joined(sinh(z.real) * tk.cos(z.imag), _scaled(cosh(z.real), tk.sin(z.imag))))
formula_for("cosh")(lambda z: joined(cosh(z.real) * tk.cos(z.imag), _scaled(sinh(z.real), tk.sin(z.imag))))
formula_for("sin")(lambda z: -1j * sinh(1j * z))
formula_for("cos")(lambda z: cosh(1j * z))
formula_for("tan")(lambda z: -1j * tk.tanh(1j * z))


@formula_for("tanh")
def _tanh(z: Any) -> Any:
    """In terms of the secant of the real part, which cannot overflow."""
    a, b = parts(z)
    slope, secant, cosine = tk.tanh(a), 1 / cosh(a.clip(-80, 80)), tk.cos(b)
    scale = slope * slope + (secant * cosine) ** 2
    return joined(slope / scale, secant * secant * cosine * tk.sin(b) / scale)


@formula_for("prod")
def _prod(z: Any, axis: Any, keepdims: bool) -> Any:
    axes = axes_in(axis, z.ndim)
    last = moveaxis(z, axes, range(-len(axes), 0))
    rows = last.reshape((*last.shape[: z.ndim - len(axes)], math.prod([z.shape[i] for i in axes])))
    product = cumulative_prod(rows, axis=-1, include_initial=True)[..., -1]
    return expand_dims(product, axes) if keepdims else product
