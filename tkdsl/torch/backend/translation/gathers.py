"""Ops that read where a tensor of indices says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, shape_of, spell, value_of
from tkdsl.torch.backend.translation.editing import items_of
from tkdsl.torch.backend.translation.operands import Operands, axes_of, rank_of, tuple_text
from tkdsl.torch.backend.translation.rules import DEPENDS_ON_DATA, aten, rule


@helper
def unsigned(index: Any) -> Any:
    """An index that does not count from the end, so that a negative one is out of range."""
    return tk.astype(index, tk.uint64)


@helper
def leading(x: Any, shape: Any, axis: int | None = None) -> Any:
    """The corner of `x` that has this shape, but for one axis that stays whole."""
    return x[tuple([slice(None) if i == axis else slice(size) for i, size in enumerate(shape)])]


@helper
def repeated_positions(counts: Any, total: Any) -> Any:
    assert (counts >= 0).all(), "repeats can not be negative"
    assert counts.sum() == total, "allocated size does not match required size"
    return tk.searchsorted(counts.cumsum(0), tk.arange(total), side="right").astype(counts.dtype)


def index_text(indices: Sequence[Node | None], operands: Operands) -> str:
    if any(value_of(index).dtype in (torch.bool, torch.uint8) for index in indices if index is not None):
        raise Untranslatable(DEPENDS_ON_DATA)
    return tuple_text("slice(None)" if index is None else operands(index) for index in indices)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(node: Node, x: Node, indices: Sequence[Node | None]) -> Formula:
    operands = Operands([x])
    return Formula(Kind.GATHER, f"{{0}}[{index_text(indices, operands)}]", operands)


@rule(aten.index_select)
def _index_select(node: Node, x: Node, dim: int, index: Node) -> Formula:
    return Formula(Kind.GATHER, f"tk.take({{0}}, unsigned(tk.ravel({{1}})), {axes_of(x, dim)[0]})", [x, index])


@rule(aten.embedding)
def _embedding(node: Node, table: Node, index: Node, *for_the_gradient: Any) -> Formula:
    return Formula(Kind.GATHER, "{0}[unsigned({1})]", [table, index])


@rule(aten.gather)
def _gather(node: Node, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Formula:
    (axis,) = axes_of(x, dim)
    if rank_of(index) != rank_of(x):
        raise Untranslatable(NO_FORM)
    text = f"tk.take_along_axis(leading({{0}}, {{1}}.shape, {axis}), unsigned({{1}}), {axis})"
    return Formula(Kind.GATHER, text, [x, index], names_sizes=True)


@rule(aten.take)
def _take(node: Node, x: Node, index: Node) -> Formula:
    return Formula(Kind.GATHER, "tk.take({0}, {1})", [x, index])


@rule(aten.repeat_interleave.Tensor, asks_eager=False)
def _repeat_interleave(node: Node, counts: Node, output_size: Any = None) -> Formula:
    if rank_of(counts) != 1 or value_of(counts).dtype not in (torch.int32, torch.int64):
        raise Untranslatable(NO_FORM)
    return Formula(Kind.SORT, "repeated_positions({0}, *{shape})", [counts], names_sizes=True)


@helper
def embedding_bag(table: Any, index: Any, offsets: Any, weights: Any, count: Any, mode: str, padding: Any) -> Any:
    assert (offsets[0] == 0) & (offsets[-1] <= len(index)), "the offsets must start at 0, and end within the input"
    out, working = tk.empty((count, table.shape[1]), table.dtype), tk.result_type(table, tk.float32)
    for bag, columns in tk.grid(count, tk.tiles(table.shape[1])):
        total, members = tk.full(columns, -tk.inf if mode == "max" else 0, working), 0
        for i in tk.tiles(offsets[bag], tk.padded(offsets, len(index))[bag + 1]):
            rows, counts = table[unsigned(index[i]), columns].astype(working), (index[i] != padding)[:, None]
            rows = rows if weights is None else rows * weights[i, None]
            if mode == "max":
                total = tk.maximum(total, tk.where(counts, rows, -tk.inf).max(0))
            else:
                total += tk.where(counts, rows, 0).sum(0)
            members += counts.sum()
        out[bag, columns] = tk.where(members > 0, total / max(members, 1) if mode == "mean" else total, 0)
    return (out,)


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(
    node: Node,
    table: Node,
    index: Node,
    offsets: Node,
    scales_gradient: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Node | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Formula:
    (position, out), *others = items_of(node)
    if position or others:
        raise Untranslatable("the back end has no formula for what this op saves for its gradient")
    operands = Operands()
    tensors = ", ".join(map(operands, (table, index, offsets, weights)))
    text = f"embedding_bag({tensors}, {spell(shape_of(out)[0])}, {('sum', 'mean', 'max')[mode]!r}, {padding})"
    return Formula(Kind.GATHER, text, operands, names_sizes=True)
