"""Neural-network functions."""

from __future__ import annotations

import math
from typing import Any

from tkdsl.language import arithmetic as tk
from tkdsl.language.library.support import float_function, floating, rounded_like
from tkdsl.language.scope import builtin

__all__ = ["gelu", "log_softmax", "logsumexp", "relu", "sigmoid", "silu", "softmax", "softplus"]


def softmax(x: Any, axis: Any = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    x = floating(x)
    weights = tk.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    """`log(softmax(x))`, without underflow."""
    x = floating(x)
    shifted = x - x.max(axis, keepdims=True)
    return shifted - tk.log(tk.exp(shifted).sum(axis, keepdims=True))


def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, without overflow."""
    x = floating(x)
    top = x.max(axis, keepdims=keepdims)
    total = tk.exp(x - x.max(axis, keepdims=True)).sum(axis, keepdims=keepdims)
    return tk.where(tk.isinf(top), top, top + tk.log(total))


@float_function
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + tk.exp(-x))


@builtin
def relu(x: Any) -> Any:
    """`maximum(x, 0)`, with a gradient of 0 at 0."""
    return tk.apply("maximum", x, 0, tie=1)


@float_function
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return x / (1 + tk.exp(-x))


def gelu(x: Any, approximate: str = "none") -> Any:
    """`x` times the normal distribution's integral up to `x`; with `approximate="tanh"`, its common estimate."""
    assert approximate in ("none", "tanh"), 'approximate must be "none" or "tanh"'
    wide = floating(x)
    if approximate == "tanh":
        return rounded_like(0.5 * wide * (1 + tk.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))), x)
    return rounded_like(0.5 * wide * (1 + tk.erf(wide * math.sqrt(0.5))), x)


@float_function
def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, without overflow."""
    positive = x > 0  # with `maximum` and `abs`, the derived slope at 0 would not be 0.5
    return tk.where(positive, x, 0) + tk.log1p(tk.exp(tk.where(positive, -x, x)))
