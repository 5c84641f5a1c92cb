"""Ops that only change which element is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, formula_of, shape_of, spell, value_of
from tkdsl.torch.backend.translation.casts import dtype_text
from tkdsl.torch.backend.translation.operands import axes_of, broadcasting, rank_of, size_text, subscript
from tkdsl.torch.backend.translation.rules import aten, register


def _permute(node: Node, x: Node, dims: Sequence[int] | None = None) -> Formula:
    order = tuple(range(rank_of(x)) if dims is None else (axis % rank_of(x) for axis in dims))
    text = "{0}" if order == tuple(sorted(order)) else f"tk.transpose({{0}}, {order})"
    return Formula(Kind.VIEW, text, [x], [[order.index(axis) for axis in range(len(order))]])


def _transpose(node: Node, x: Node, first: int = 0, second: int = -1) -> Formula:
    if order := list(range(rank_of(x))):
        order[first], order[second] = order[second], order[first]
    return _permute(node, x, order)


def _expand(node: Node, x: Node, size: Any, implicit: bool = False) -> Formula:
    if shape_of(x) == shape_of(node):
        return _permute(node, x)
    return Formula(Kind.BROADCAST, "tk.broadcast_to({0}, {shape})", [x], [broadcasting(x, node)], names_sizes=True)


def _slice(node: Node, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Formula:
    if shape_of(x) == shape_of(node):
        return _permute(node, x)
    bounds = ["" if bound is None else size_text(bound) for bound in (start, end)]
    if isinstance(end, int) and end >= 1 << 62:
        bounds[1] = ""
    item = ":".join(bounds if step == 1 else [*bounds, size_text(step)])
    return Formula(Kind.VIEW, subscript(x, {axes_of(x, dim)[0]: item}), [x], names_sizes=True)


def _select(node: Node, x: Node, dim: int, index: Any) -> Formula:
    length = shape_of(x)[dim]
    if isinstance(index, int):
        position = spell(index + length if index < 0 else formula_of(index))
    else:
        position = f"({size_text(index)}) % ({spell(length)})"  # torch guards that it is in range, but not its sign
    return Formula(Kind.VIEW, subscript(x, {axes_of(x, dim)[0]: position}), [x], names_sizes=True)


def _flip(node: Node, x: Node, dims: Sequence[int]) -> Formula:
    return Formula(Kind.POINTWISE, subscript(x, dict.fromkeys(axes_of(x, dims), "::-1")) if dims else "{0}", [x])


def _reshape(node: Node, x: Node, *how: Any) -> Formula:
    return Formula(Kind.RESHAPE, "tk.reshape({0}, {shape})", [x], names_sizes=True)


@helper
def unfolded(x: Any, axis: int, size: Any, step: Any) -> Any:
    starts = tk.arange((x.shape[axis] - size) // step + 1) * step
    return tk.moveaxis(tk.take(x, starts[:, None] + tk.arange(size), axis), axis + 1, -1)


def _unfold(node: Node, x: Node, dim: int, size: Any, step: Any) -> Formula:
    text = f"unfolded({{0}}, {axes_of(x, dim)[0]}, {size_text(size)}, {size_text(step)})"
    return Formula(Kind.VIEW, text, [x], names_sizes=True)


def _diagonal(node: Node, x: Node, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Formula:
    return Formula(Kind.VIEW, f"tk.diagonal({{0}}, {size_text(offset)}, {dim1}, {dim2})", [x], names_sizes=True)


def _reinterpret(node: Node, x: Node, dtype: Any) -> Formula:
    source = value_of(x).dtype
    if source.itemsize != dtype.itemsize or torch.bool in (source, dtype):
        raise Untranslatable(NO_FORM)
    return Formula(Kind.VIEW, f"tk.bitcast({{0}}, {dtype_text(dtype)})", [x], [range(rank_of(x))])


def _strided(node: Node, *args: Any, **options: Any) -> Formula:
    raise Untranslatable("the language cannot say where elements lie in memory")


register(
    {
        aten.flip: _flip,
        **dict.fromkeys((aten.permute, aten.alias, aten.detach, aten.lift_fresh), _permute),
        **dict.fromkeys((aten.t, aten.transpose.int), _transpose),
        **dict.fromkeys(
            (aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze), _reshape
        ),
        aten.expand: _expand,
        aten.unfold: _unfold,
        aten.diagonal.default: _diagonal,
        aten.view.dtype: _reinterpret,
        **dict.fromkeys((aten.as_strided, aten.as_strided_scatter), _strided),
        aten.slice.Tensor: _slice,
        aten.select.int: _select,
    }
)
