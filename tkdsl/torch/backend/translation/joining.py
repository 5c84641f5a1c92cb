"""Ops that join, repeat and pad tensors, and the gradients of padding."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tkdsl as tk
from tkdsl.language.library.support import along
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, shape_of, value_of
from tkdsl.torch.backend.translation.casts import cast, wide
from tkdsl.torch.backend.translation.operands import Operands, axes_of, positions_along, rank_of, size_text, tuple_text
from tkdsl.torch.backend.translation.rules import aten, preparation, register, rule


@preparation
def drop_empty_parts(graph: Any) -> None:
    """A cache of keys starts as an empty tensor, to which the first ones are joined."""
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts = [part for part in node.args[0] if 0 not in shape_of(part)]
        if any(value_of(part).dtype is value_of(node).dtype for part in parts):
            node.update_arg(0, parts)


@rule(aten.cat)
def _cat(node: Node, parts: Sequence[Node], dim: int = 0) -> Formula:
    operands = Operands()
    listed = tuple_text(operands.converted(part, value_of(node).dtype) for part in parts)
    return Formula(Kind.GATHER, f"tk.concat({listed}, {axes_of(node, dim)[0]})", operands, names_sizes=True)


@rule(aten.repeat)
def _repeat(node: Node, x: Node, counts: Sequence[Any]) -> Formula:
    return Formula(Kind.GATHER, f"tk.tile({{0}}, {tuple_text(map(size_text, counts))})", [x], names_sizes=True)


@rule(aten.roll)
def _roll(node: Node, x: Node, shifts: Any, dims: Any = ()) -> Formula:
    shifts, dims = (item if isinstance(item, Sequence) else [item] for item in (shifts, dims))
    text = f"tk.roll({{0}}, {tuple_text(map(size_text, shifts))}, {tuple(dims) or None})"
    return Formula(Kind.GATHER, text, [x], names_sizes=True)


def _widths(x: Node, padding: Sequence[Any]) -> str:
    """A pair for each axis. Torch lists them from the last axis on, and crops by negative ones."""
    pairs = [tuple_text(map(size_text, pair)) for pair in zip(padding[::2], padding[1::2])]
    return tuple_text(["(0, 0)"] * (rank_of(x) - len(pairs)) + pairs[::-1])


@helper
def pad_with(x: Any, widths: Any, fill: Any) -> Any:
    return tk.padded(x, fill)[tuple([slice(-a, n + b) for n, (a, b) in zip(x.shape, widths)])]


@helper
def pad_from_within(x: Any, widths: Any, mode: str) -> Any:
    longer = tk.pad(x, [(max(a, 0), max(b, 0)) for a, b in widths], mode)
    return pad_with(longer, [(min(a, 0), min(b, 0)) for a, b in widths], 0)


@helper
def fold_padding(grad: Any, widths: Any, mode: str, count: int) -> Any:
    """The gradient of `pad_from_within` of the last `count` axes: each element gets those of its copies."""
    for axis in tuple(range(grad.ndim - count, grad.ndim)):
        before, after = widths[axis]
        length, endless = grad.shape[axis] - before - after, tk.padded(grad)
        i = positions_along((length, *grad.shape[axis + 1 :]), 0)
        if mode == "reflect":
            first = tk.where(i > 0, along(endless, axis, before - tk.arange(length)), 0)
            last = tk.where(i < length - 1, along(endless, axis, before + 2 * length - 2 - tk.arange(length)), 0)
        else:
            j = positions_along(grad.shape, axis) - before
            first = tk.where(i == 0, tk.where(j < 0, grad, 0).sum(axis, keepdims=True), 0)
            last = tk.where(i == length - 1, tk.where(j >= length, grad, 0).sum(axis, keepdims=True), 0)
        grad = along(endless, axis, slice(before, before + length)) + first + last
    return grad


@rule(aten.constant_pad_nd)
def _pad_with(node: Node, x: Node, padding: Sequence[Any], value: Any = 0) -> Formula:
    if not rank_of(x):
        raise Untranslatable(NO_FORM)
    operands = Operands([x])
    text = f"pad_with({{0}}, {_widths(x, padding)}, {operands.converted(value, value_of(x).dtype)})"
    return Formula(Kind.GATHER, text, operands, names_sizes=True)


def _pad_from_within(mode: str, node: Node, x: Node, padding: Sequence[Any]) -> Formula:
    return Formula(Kind.GATHER, f"pad_from_within({{0}}, {_widths(x, padding)}, {mode!r})", [x], names_sizes=True)


def _fold_padding(mode: str, node: Node, grad: Node, x: Node, padding: Sequence[Any]) -> Formula:
    dtype = value_of(node).dtype
    text = f"fold_padding({cast('{0}', dtype, wide(dtype))}, {_widths(x, padding)}, {mode!r}, {len(padding) // 2})"
    return Formula(Kind.WINDOW, cast(text, wide(dtype), dtype), [grad], names_sizes=True)


register(
    {
        getattr(aten, f"{name}_pad{rank}d{suffix}"): functools.partial(translate, mode)
        for name, mode in (("reflection", "reflect"), ("replication", "edge"))
        for rank in (1, 2, 3)
        for suffix, translate in (("", _pad_from_within), ("_backward", _fold_padding))
    }
)
