"""What a kernel can say about its own gradient."""

from __future__ import annotations

from typing import Any

from tkdsl.language.broadcasting import stretch
from tkdsl.language.complex_rules import is_complex, on_complex
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, Untyped, operand


@builtin
def stop_gradient(x: Any) -> Any:
    """`x` itself, which a derived gradient takes for a constant."""
    if is_complex(x):
        return on_complex("stop_gradient", x)
    if not (array := operand(x)).dtype.is_float or isinstance(x, float | Untyped):
        return x
    return Array(current().elementwise("stop_gradient", array.value), array.weak)


@builtin
def held_constant(x: Any) -> Array:
    """A constant for the first derivative only. For a formula whose first derivative is exact wherever `x` is."""
    return Array(current().elementwise("stop_gradient", operand(x).value, once=True))


@builtin
def with_gradient(x: Any, like: Any) -> Array:
    """`x`, with the first derivative of `like`, which only the backward pass ever computes."""
    return Array(current().elementwise("with_gradient", held_constant(x).value, stretch(operand(like).value, x.shape)))
