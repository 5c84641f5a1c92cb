"""Adaptive pooling: of n elements pooled to m, window i has those from i * n / m, rounded down, to (i + 1) * n / m,
rounded up. Element j then lies in the windows that the same rule gives for pooling m to n.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tkdsl as tk
from tkdsl.language.library.support import along, is_surely_at_most
from tkdsl.torch.backend.formulas import Formula, Kind, helper
from tkdsl.torch.backend.sizes import Node, value_of
from tkdsl.torch.backend.translation.casts import cast, wide
from tkdsl.torch.backend.translation.operands import size_text, tuple_text
from tkdsl.torch.backend.translation.rules import aten, register, rule


def _bounds(n: Any, m: Any) -> Any:
    i = tk.arange(m)
    return i * n // m, ((i + 1) * n + m - 1) // m


def _positions(n: Any, m: Any) -> Any:
    """A row for each window. It goes on past the end of all but the longest."""
    return _bounds(n, m)[0][:, None] + tk.arange((n + m - 1) // m + 1)


def _window_sums(x: Any, axis: int, m: Any) -> Any:
    n = x.shape[axis]
    if is_surely_at_most(n % m, 0):
        return tk.reshape(x, (*x.shape[:axis], m, n // m, *x.shape[axis + 1 :])).sum(axis + 1)
    if is_surely_at_most(m % n, 0):
        return tk.repeat(x, m // n, axis)
    is_inside = (_positions(n, m) < _bounds(n, m)[1][:, None])[(..., *[None] * (x.ndim - 1 - axis))]
    return tk.where(is_inside, along(tk.padded(x), axis, _positions(n, m)), 0).sum(axis + 1)


def _window_lengths(n: Any, m: Any, axes_after: int) -> Any:
    starts, stops = _bounds(n, m)
    return (stops - starts)[(..., *[None] * axes_after)]


@helper
def adaptive_mean(x: Any, shape: Any, count: int) -> Any:
    for axis in tuple(range(x.ndim - count, x.ndim)):
        x = _window_sums(x, axis, shape[axis]) / _window_lengths(x.shape[axis], shape[axis], x.ndim - 1 - axis)
    return x


@helper
def adaptive_mean_backward(grad: Any, shape: Any, count: int) -> Any:
    for axis in tuple(range(grad.ndim - count, grad.ndim)):
        shares = grad / _window_lengths(shape[axis], grad.shape[axis], grad.ndim - 1 - axis)
        grad = _window_sums(shares, axis, shape[axis])
    return grad


@helper
def adaptive_max(x: Any, sizes: Any) -> Any:
    """And its position in the flattened image. The axes go from last to first, so that ties go to the first."""
    image = x.shape[-len(sizes) :]
    places = tk.broadcast_to(tk.reshape(tk.arange(math.prod(image)), image), x.shape)
    for axis in tuple(range(x.ndim - 1, x.ndim - 1 - len(sizes), -1)):
        n, m = x.shape[axis], sizes[axis - x.ndim]
        positions = tk.minimum(_positions(n, m), _bounds(n, m)[1][:, None] - 1)
        windows = tk.take(x, positions, axis)
        best = tk.argmax(windows, axis + 1, keepdims=True)
        places = tk.squeeze(tk.take_along_axis(tk.take(places, positions, axis), best, axis + 1), axis + 1)
        x = windows.max(axis + 1)
    return x, places


def _averaging(function: str, count: int, node: Node, x: Node, sized: Any) -> Formula:
    dtype = value_of(node).dtype
    text = cast(f"{function}({cast('{0}', dtype, wide(dtype))}, {{shape}}, {count})", wide(dtype), dtype)
    return Formula(Kind.WINDOW, text, [x], names_sizes=True)


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _maximum(node: Node, x: Node, sizes: Sequence[Any]) -> Formula:
    return Formula(Kind.WINDOW, f"adaptive_max({{0}}, {tuple_text(map(size_text, sizes))})", [x], names_sizes=True)


register(
    {
        getattr(aten, f"_adaptive_avg_pool{count}d{suffix}"): functools.partial(
            _averaging, f"adaptive_mean{suffix}", count
        )
        for count in (2, 3)
        for suffix in ("", "_backward")
    }
)
