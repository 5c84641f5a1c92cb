"""Pooling, as a reduction over one strided slice for each position in the window."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tkdsl as tk
from tkdsl.lowering.cpu.vectorize.contiguity import SPARSEST_RUN
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, hint_of, value_of
from tkdsl.torch.backend.translation.rules import aten, preparation, register

MOST_POSITIONS = 64
_WITHOUT_INDICES = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}


@helper
def pool(x: Any, combine: Any, shape: Any, starts: Any, strides: Any) -> Any:
    """`starts` lists, for each pooled axis, where the first window's positions are."""
    lengths = shape[-len(strides) :]
    windows = [
        tuple([slice(at, at + (n - 1) * step + 1, step) for at, n, step in zip(corner, lengths, strides)])
        for corner in list(itertools.product(*starts))
    ]
    return functools.reduce(combine, [x[(..., *window)] for window in windows])


@helper
def add(total: Any, x: Any) -> Any:
    return total.astype(tk.float32) + x if total.dtype.is_narrow_float else total + x


@helper
def larger(earlier: Any, x: Any) -> Any:
    """Of zeros with different signs, torch keeps the earlier, and the host's `maximum` its second operand."""
    return tk.maximum(x, earlier)


@preparation
def drop_unused_indices(graph: Any) -> None:
    for node in [node for node in graph.nodes if node.target in _WITHOUT_INDICES and len(node.users) == 1]:
        (values,) = node.users
        if values.target is operator.getitem and values.args[1] == 0:
            values.target, values.args, values.kwargs = _WITHOUT_INDICES[node.target], node.args, node.kwargs
            graph.erase_node(node)


def _window(node: Node, source: str, combine: str, rank: int, *settings: Any) -> tuple[str, int]:
    """The call of `pool`, and the number of positions."""
    size, stride, padding, dilation = (_for_each_axis(setting, rank) for setting in settings)
    if not all(isinstance(n, int) for n in (*size, *stride, *padding, *dilation)) or math.prod(size) > MOST_POSITIONS:
        raise Untranslatable("the window is too large, or has no fixed size")
    if not value_of(node).is_floating_point():
        raise Untranslatable(NO_FORM)
    if value_of(node).is_cpu and hint_of(value_of(node).stride(-1)) > 1:
        raise Untranslatable("torch is faster with channels last")
    if value_of(node).is_cpu and (stride or size)[-1] > SPARSEST_RUN:
        raise Untranslatable("torch is faster with so long a step")
    starts = tuple(tuple(i * apart - pad for i in range(n)) for n, pad, apart in zip(size, padding, dilation))
    return f"pool({source}, {combine}, {{shape}}, {starts}, {stride or size})", math.prod(size)


def _for_each_axis(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    listed = tuple(setting) if isinstance(setting, Sequence) else (setting,)
    return listed * rank if len(listed) == 1 else listed


def _maximum(rank: int) -> Callable[..., Formula]:
    def rule(
        node: Node, x: Node, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> Formula:
        source = "tk.padded({0}, -inf)" if ceil_mode or any(_for_each_axis(padding, rank)) else "{0}"
        text, _ = _window(node, source, "larger", rank, size, stride, padding, dilation)
        return Formula(Kind.WINDOW, text, [x], names_sizes=True)

    return rule


def _average(rank: int) -> Callable[..., Formula]:
    def rule(
        node: Node, x: Node, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False, counts: bool = True
    ) -> Formula:
        is_padded = any(_for_each_axis(padding, rank))
        if ceil_mode or (is_padded and not counts):
            raise Untranslatable(NO_FORM)
        text, count = _window(node, "tk.padded({0}, 0)" if is_padded else "{0}", "add", rank, size, stride, padding, 1)
        return Formula(Kind.WINDOW, f"(({text} + 0) / {count}).astype({{0}}.dtype)", [x], names_sizes=True)

    return rule


register(
    {
        aten.max_pool2d: _maximum(2),
        aten.max_pool3d: _maximum(3),
        aten.avg_pool2d: _average(2),
        aten.avg_pool3d: _average(3),
    }
)
