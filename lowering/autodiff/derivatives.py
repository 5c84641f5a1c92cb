"""Arithmetic on values with Python's operators, and the derivative of each elementwise op."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Op, Value

Derivatives = tuple["Callable[..., Formula] | None", ...]


@dataclass(frozen=True)
class Formula:
    """An IR value whose operators emit ops. Any other elementwise op is `x.apply("cos")`, and `where` is `select`."""

    builder: Builder
    value: Value

    def apply(self, name: str, *others: Formula | float) -> Formula:
        return self._call(name, self, *others)

    def select(self, chosen: Formula | float, otherwise: Formula | float) -> Formula:
        return self._call("where", self, chosen, otherwise)

    def _call(self, name: str, *items: Formula | float) -> Formula:
        """Builds an elementwise op. Python numbers take the dtype of the last formula among the operands."""
        dtype = next(item.value.dtype for item in reversed(items) if isinstance(item, Formula))
        values = [item.value if isinstance(item, Formula) else self.builder.const(item, dtype) for item in items]
        return Formula(self.builder, self.builder.elementwise(name, *values))

    def __add__(self, other: Formula | float) -> Formula:
        return self.apply("add", other)

    def __radd__(self, other: float) -> Formula:
        return self + other

    def __sub__(self, other: Formula | float) -> Formula:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Formula:
        return self._call("sub", other, self)

    def __mul__(self, other: Formula | float) -> Formula:
        return self.apply("mul", other)

    def __rmul__(self, other: float) -> Formula:
        return self * other

    def __truediv__(self, other: Formula | float) -> Formula:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Formula:
        return self._call("div", other, self)

    def __neg__(self) -> Formula:
        return self.apply("neg")

    def __lt__(self, other: Formula | float) -> Formula:
        return self.apply("lt", other)

    def __le__(self, other: Formula | float) -> Formula:
        return self.apply("le", other)

    def __gt__(self, other: Formula | float) -> Formula:
        return self._call("lt", other, self)

    def __ge__(self, other: Formula | float) -> Formula:
        return self._call("le", other, self)

    def __and__(self, other: Formula) -> Formula:
        return self.apply("and", other)

    def __or__(self, other: Formula) -> Formula:
        return self.apply("or", other)

    def equals(self, other: Formula | float) -> Formula:
        return self.apply("eq", other)


def _divided(g: Formula, by: Formula) -> Formula:
    """Multiplies by the reciprocal of a broadcast divisor, so that there is one division for a whole row."""
    return g * (1 / by) if by.value.made_by("arrange") or not by.value.rank else g / by


def _split_tie(g: Formula, loses: Formula, a: Formula, b: Formula) -> Formula:
    """The cotangent of operand `a` of a maximum or minimum. Equal operands get half each."""
    return loses.select(0, a.equals(b).select(g * 0.5, g))


def _unless_zero(length: Formula) -> Formula:
    """A divisor that makes the gradient of a length or an angle 0 at the origin, as torch's `abs` and `angle` do."""
    return length.equals(0).select(1, length)


def _over_squares(x: Formula, a: Formula, b: Formula) -> Formula:
    """Returns `x / (a * a + b * b)`, without overflow."""
    length = _unless_zero(a.apply("hypot", b))
    return x / length / length


def times(g: Formula, factor: Formula) -> Formula:
    """Returns `g * factor`, but 0 where `g` is 0 and the factor has overflowed, as in `1 / (1 + exp(-x))`.
    A finite factor is kept even where `g` is 0, because a second derivative differentiates with respect to `g`."""
    return g * (g.equals(0) & (factor.apply("abs") < math.inf).apply("not")).select(0, factor)


# For each operand, its cotangent in terms of the result's cotangent `g`, the result `y` and the operands.
# Any other op is piecewise constant, so its derivative is 0.
_DERIVATIVES: dict[str, Derivatives] = {
    "cast": (lambda g, y, x: g,),
    "where": (None, lambda g, y, test, a, b: test.select(g, 0), lambda g, y, test, a, b: test.select(0, g)),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
    "div": (lambda g, y, a, b: _divided(g, b), lambda g, y, a, b: -(g * y / b)),
    "mod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * a.apply("floordiv", b)),
    "pow": (
        lambda g, y, a, b: b.equals(0).select(0, g * b * a.apply("pow", b - 1)),
        lambda g, y, a, b: (a.equals(0) & (b >= 0)).select(0, g * y * a.apply("log")),
    ),
    "atan2": (lambda g, y, a, b: g * _over_squares(b, a, b), lambda g, y, a, b: -g * _over_squares(a, a, b)),
    "hypot": (lambda g, y, a, b: g * (a / _unless_zero(y)), lambda g, y, a, b: g * (b / _unless_zero(y))),
    "copysign": (lambda g, y, a, b: a.equals(0).select(0, a.equals(y).select(g, -g)), None),
    "maximum": (lambda g, y, a, b: _split_tie(g, a < b, a, b), lambda g, y, a, b: _split_tie(g, b < a, b, a)),
    "minimum": (lambda g, y, a, b: _split_tie(g, b < a, a, b), lambda g, y, a, b: _split_tie(g, a < b, b, a)),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: (x > 0).select(g, (x < 0).select(-g, 0)),),
    "sqrt": (lambda g, y, x: 0.5 * g / y,),
    "rsqrt": (lambda g, y, x: g * -0.5 * y * y * y,),
    "exp": (lambda g, y, x: times(g, y),),
    "exp2": (lambda g, y, x: times(g, y) * math.log(2),),
    "expm1": (lambda g, y, x: times(g, y + 1),),
    "log": (lambda g, y, x: g / x,),
    "with_gradient": (None, lambda g, y, x, like: g),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / x * math.log10(math.e),),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -g * x.apply("sin"),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "erf": (lambda g, y, x: g * (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi)),),
}
# For ops whose `tie` operand gets the whole gradient. As in torch, `clip` gives a NaN no gradient, and `relu` does.
_WITH_TIE: dict[tuple[str, int], Derivatives] = {
    ("maximum", 0): (lambda g, y, a, b: (b <= a).select(g, 0), lambda g, y, a, b: (a < b).select(g, 0)),
    ("minimum", 0): (lambda g, y, a, b: (a <= b).select(g, 0), lambda g, y, a, b: (b < a).select(g, 0)),
    ("maximum", 1): (lambda g, y, a, b: (a <= b).select(0, g), lambda g, y, a, b: (a <= b).select(g, 0)),
}


def _flat_at_zero(derivative: Callable[..., Formula]) -> Callable[..., Formula]:
    """Makes a norm's derivative 0 at 0. It is evaluated at 1 there, to keep infinities out of a second derivative."""

    def of_a_norm(g: Formula, y: Formula, x: Formula, *others: Formula) -> Formula:
        is_zero = x.equals(0)
        return is_zero.select(0, derivative(g, is_zero.select(1, y), is_zero.select(1, x), *others))

    return of_a_norm


def derivatives_of(op: Op, is_norm: bool) -> Derivatives:
    if "tie" in op.attributes:
        return _WITH_TIE[op.name, op["tie"]]
    derivatives = _DERIVATIVES.get(op.name, ())
    return (_flat_at_zero(derivatives[0]), *derivatives[1:]) if is_norm and derivatives[0] else derivatives
