"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, value_of
from tkdsl.torch.backend.translation.casts import cast, converted, literal, wide
from tkdsl.torch.backend.translation.operands import axes_of, positions_along, rank_of
from tkdsl.torch.backend.translation.rules import aten, register


@helper
def variance(x: Any, axes: Any, ddof: Any, keepdims: bool = False) -> Any:
    """That of float32 numbers in float64, at about the cost of one in float32. Sums about the first element need just
    one pass. They cancel by at most a factor of the count, for which float64 has the digits to spare."""
    shifted = x - x[tuple([slice(0, 1) if axis in axes else slice(None) for axis in range(x.ndim)])]
    count = math.prod([x.shape[axis] for axis in axes])
    total, squares = shifted.sum(axes, keepdims=keepdims), (shifted * shifted).sum(axes, keepdims=keepdims)
    return (squares - total * total / count) / tk.maximum(count - ddof, 0)


@helper
def running_extreme(x: Any, axis: int, beats: Any) -> Any:
    """And its position. Of equal elements torch keeps the last, and it counts NaN as the most extreme."""

    def combine(earlier: Any, later: Any) -> Any:
        is_new = tk.isnan(later[0]) | beats(later[0], earlier[0])
        return tk.where(is_new, later[0], earlier[0]), tk.where(is_new, later[1], earlier[1])

    return tk.scan(combine, (x, tk.broadcast_to(positions_along(x.shape, axis), x.shape)), axis)


@helper
def logcumsumexp(x: Any, axis: int) -> Any:
    return tk.scan(tk.logaddexp, x, axis)


def _summand(x: Node, result: Any, working: Any) -> str:
    return cast(converted("{0}", value_of(x).dtype, result, value_of(x).device), result, working)


def _from_zero(total: str, x: Node, result: Any) -> str:
    """Torch's sums start from 0, so they never give -0."""
    may_be_negative = x.target not in (aten.exp.default, aten.abs.default)
    return f"({total} + 0)" if result.is_floating_point and may_be_negative else total


def _is_widened_float32(x: Node) -> bool:
    is_converted = x.target is aten._to_copy.default and value_of(x).dtype is torch.float64
    return bool(is_converted and wide(value_of(x.args[0]).dtype) is torch.float32)


def _reduction(function: str, keeps_dtype: bool = False) -> Callable[..., Formula]:
    def rule(node: Node, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None, **extra: Any) -> Formula:
        result = value_of(node).dtype
        operand = "{0}" if keeps_dtype else _summand(x, result, wide(result))
        axes: tuple[int, ...]
        if not rank_of(x):
            operand, axes, keepdim = f"{operand}[None]", (0,), False
        elif dim is not None and function in ("any", "all") and dim in ([], ()):
            raise Untranslatable(NO_FORM)
        else:
            axes = axes_of(x, dim)
        correction = 1 if extra.get("correction") is None else extra["correction"]
        ddof = f", ddof={literal(correction)}" if function == "var" else ""
        name = "variance" if function == "var" and _is_widened_float32(x) else f"tk.{function}"
        text = f"{name}({operand}, {axes}{ddof}{', keepdims=True' if keepdim else ''})"
        text = _from_zero(text, x, result) if function in ("sum", "mean") else text
        kept = iter(range(rank_of(node)))
        mapping = [None if axis in axes else axis if keepdim else next(kept) for axis in range(rank_of(x))]
        return Formula(Kind.REDUCTION, cast(text, None, result), [x], [mapping])

    return rule


def _position(function: str) -> Callable[..., Formula]:
    def rule(node: Node, x: Node, dim: int | None = None, keepdim: bool = False) -> Formula:
        axis = None if dim is None else axes_of(x, dim)[0]
        return Formula(Kind.REDUCTION, f"tk.{function}({{0}}, {axis}{', keepdims=True' if keepdim else ''})", [x])

    return rule


def _scan(function: str) -> Callable[..., Formula]:
    def rule(node: Node, x: Node, dim: int, dtype: Any = None) -> Formula:
        result = value_of(node).dtype
        is_double = function == "tk.cumsum" and result is torch.float32 and value_of(x).is_cpu  # as in eager
        operand = _summand(x, result, torch.float64 if is_double else wide(result))
        text = f"{function}({operand}, {axes_of(x, dim)[0]})"
        text = _from_zero(text, x, result) if function == "tk.cumsum" else text
        return Formula(Kind.REDUCTION, cast(text, None, result), [x])

    return rule


def _running_extreme(beats: str) -> Callable[..., Formula]:
    return lambda node, x, dim: Formula(Kind.REDUCTION, f"running_extreme({{0}}, {axes_of(x, dim)[0]}, {beats})", [x])


register(
    {
        **{getattr(aten, name): _reduction(name) for name in ("sum", "prod", "mean", "logsumexp")},
        aten.var.correction: _reduction("var"),
        **dict.fromkeys((aten.amax, aten.max.default), _reduction("max", keeps_dtype=True)),
        **dict.fromkeys((aten.amin, aten.min.default), _reduction("min", keeps_dtype=True)),
        aten.any: _reduction("any", keeps_dtype=True),
        aten.all: _reduction("all", keeps_dtype=True),
        **{getattr(aten, name): _position(name) for name in ("argmax", "argmin")},
        **{getattr(aten, name): _scan(f"tk.{name}") for name in ("cumsum", "cumprod")},
        aten.logcumsumexp: _scan("logcumsumexp"),
        aten.cummax: _running_extreme("tk.greater_equal"),
        aten.cummin: _running_extreme("tk.less_equal"),
    }
)
