"""What a kernel can say about its own gradient."""

from __future__ import annotations

from typing import Any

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
