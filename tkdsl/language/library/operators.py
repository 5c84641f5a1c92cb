"""The operators, as functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tkdsl.language import arithmetic as tk
from tkdsl.language.scope import builtin
from tkdsl.language.values import operand

# fmt: off
__all__ = [  # noqa: RUF022
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "negative", "positive", "square",
    "reciprocal", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift",
    "logical_and", "logical_or", "logical_xor", "logical_not",
    "true_divide", "mod", "power", "absolute", "rint", "invert", "bitwise_not", "left_shift", "right_shift",
]
# fmt: on


def _binary(name: str, op: str, symbol: str, convert: Callable[[Any], Any] = lambda x: x) -> Callable[[Any, Any], Any]:
    def function(x1: Any, x2: Any) -> Any:
        return tk.apply(op, convert(x1), convert(x2))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`x1 {symbol} x2`, element by element."
    return builtin(function)


add = _binary("add", "add", "+")
subtract = _binary("subtract", "sub", "-")
multiply = _binary("multiply", "mul", "*")
divide = true_divide = _binary("divide", "div", "/")
floor_divide = _binary("floor_divide", "floordiv", "//")
remainder = mod = _binary("remainder", "mod", "%")
equal = _binary("equal", "eq", "==")
not_equal = _binary("not_equal", "ne", "!=")
less = _binary("less", "lt", "<")
less_equal = _binary("less_equal", "le", "<=")
greater = _binary("greater", "gt", ">")
greater_equal = _binary("greater_equal", "ge", ">=")
bitwise_and = _binary("bitwise_and", "and", "&")
bitwise_or = _binary("bitwise_or", "or", "|")
bitwise_xor = _binary("bitwise_xor", "xor", "^")
bitwise_left_shift = left_shift = _binary("bitwise_left_shift", "shl", "<<")
bitwise_right_shift = right_shift = _binary("bitwise_right_shift", "shr", ">>")
logical_and = _binary("logical_and", "and", "and", tk.truth)
logical_or = _binary("logical_or", "or", "or", tk.truth)
logical_xor = _binary("logical_xor", "xor", "xor", tk.truth)


@builtin
def pow(x1: Any, x2: Any) -> Any:
    """`x1 ** x2`."""
    return tk.power(x1, x2)


@builtin
def negative(x: Any) -> Any:
    """`-x`."""
    return tk.apply("neg", x)


@builtin
def positive(x: Any) -> Any:
    """`+x`."""
    return operand(x)


@builtin
def bitwise_invert(x: Any) -> Any:
    """`~x`."""
    return tk.apply("not", x)


@builtin
def logical_not(x: Any) -> Any:
    """Whether each element is 0."""
    return tk.apply("not", tk.truth(x))


def square(x: Any) -> Any:
    """`x * x`."""
    return pow(x, 2)


def reciprocal(x: Any) -> Any:
    """`1 / x`, which is a float even for integers."""
    return divide(1, x)


power, absolute, rint, invert, bitwise_not = pow, tk.abs, tk.round, bitwise_invert, bitwise_invert
