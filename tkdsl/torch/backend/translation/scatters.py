"""Ops that give a copy of a tensor with some elements updated. Each helper updates its first argument."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import tkdsl as tk
from tkdsl.language.library.support import as_tuple
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, is_dense, is_tensor, shape_of, value_of
from tkdsl.torch.backend.translation.casts import cast, wide
from tkdsl.torch.backend.translation.gathers import index_text, unsigned
from tkdsl.torch.backend.translation.operands import Operands, axes_of, positions_along, rank_of, size_text, tuple_text
from tkdsl.torch.backend.translation.rules import aten, preparation, rule

_SUMS = ("sum", "mean")
_KEEPING_STRIDES = (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)


@preparation
def close_gaps(graph: Any) -> None:
    """A store into a slice is traced as ops whose results have the slice's strides. Only a view could tell."""
    for node in (node for node in graph.nodes if getattr(node.target, "overloadpacket", None) in _KEEPING_STRIDES):
        if not is_dense(node) and all(getattr(user.target, "is_view", True) is False for user in node.users):
            with value_of(node).fake_mode:
                node.meta["val"] = torch.empty_like(value_of(node))


@helper
def in_memory(x: Any) -> Any:
    """A copy that atomics and grids can update."""
    out = tk.empty_like(x)
    out[...] = x
    return out


@helper
def assign(out: Any, index: Any, values: Any) -> Any:
    out[index] = values
    return out


@helper
def assign_in_order(out: Any, index: Any, values: Any) -> Any:
    """Of the values for one element, the last wins. Atomics find out which that is."""
    axes = [axis for axis, item in enumerate(index) if not isinstance(item, slice)]
    arrays = tuple([index[axis] for axis in axes])
    shape = tk.broadcast_shapes(*[array.shape for array in arrays])
    turn = tk.reshape(tk.arange(math.prod(shape)), shape)
    last = tk.zeros([out.shape[axis] for axis in axes], tk.int64)
    tk.atomic_max(last[arrays], turn)
    wins = last[arrays] == turn
    places = [
        tk.where(wins, _from_start(item, size), -1) if axis in axes else item
        for axis, (item, size) in enumerate(zip(index, out.shape))
    ]
    tk.padded(out)[tuple(places)] = values
    return out


@helper
def assign_within_rows(out: Any, index: Any, values: Any) -> Any:
    """`scatter` along the last axis. Each row takes its values in turn, which is quicker than atomics."""
    for row in tk.grid(*index.shape[:-1]):
        for i in range(index.shape[-1]):
            out[(*as_tuple(row), unsigned(index[(*as_tuple(row), i)]))] = values[(*as_tuple(row), i)]
    return out


def _from_start(index: Any, length: Any) -> Any:
    signed = tk.astype(index, tk.int64)
    return tk.where(signed < 0, signed + length, signed)


@helper
def accumulate(out: Any, index: Any, values: Any, how: str = "sum", includes_old: bool = True) -> Any:
    if not includes_old:
        limits = (-tk.inf, tk.inf) if out.dtype.is_float else (tk.iinfo(out.dtype).min, tk.iinfo(out.dtype).max)
        out[index] = 0 if how in _SUMS else limits[how == "amin"]
    if how == "amax":
        tk.atomic_max(out[index], values)
    elif how == "amin":
        tk.atomic_min(out[index], values)
    else:
        tk.atomic_add(out[index], values)
    if how == "mean":
        counts = accumulate(tk.zeros(out.shape, tk.int32), index, 1)
        counts = tk.astype(counts + 1 if includes_old else tk.maximum(counts, 1), out.dtype)
        out[...] = out / counts if out.dtype.is_float else out // counts
    return out


@helper
def along_axis(index: Any, axis: int) -> Any:
    """The subscript by which `scatter` writes."""
    return tuple([unsigned(index) if i == axis else positions_along(index.shape, i) for i in tuple(range(index.ndim))])


def _update(x: Node, function: str, arguments: str, operands: Operands, working: Any = None) -> Formula:
    """`working` is the dtype in which a copy is updated, if not its own."""
    dtype = value_of(x).dtype
    working = working or dtype
    copy = "tk.array({})" if function in ("assign", "assign_diagonal") else "in_memory({})"  # Only the first fuses.
    text = cast(f"{function}({copy.format(cast('{0}', dtype, working))}, {arguments})", working, dtype)
    in_place = f"{function}({{0}}, {arguments})" if working is dtype else None
    return Formula(Kind.SCATTER, text, operands, names_sizes=True, in_place=in_place)


def _assignment(x: Node, index: str, values: str, operands: Operands, may_differ: bool) -> Formula:
    """`may_differ` if one element may be given different values. On a GPU, any of them may win in eager too."""
    function = "assign_in_order" if may_differ and value_of(x).is_cpu else "assign"
    return _update(x, function, f"{index}, {values}", operands)


def _accumulation(
    x: Node, index: str, values: str, operands: Operands, how: str = "sum", includes_old: bool = True
) -> Formula:
    dtype = value_of(x).dtype
    if how not in (*_SUMS, "amax", "amin"):
        raise Untranslatable("the language has no atomic product")
    if how in _SUMS and dtype.is_floating_point and torch.are_deterministic_algorithms_enabled():
        raise Untranslatable("atomic sums have no fixed order, and torch is set to be deterministic")
    options = "" if (how, includes_old) == ("sum", True) else f", {how!r}, {includes_old}"
    working = torch.int32 if dtype is torch.bool else wide(dtype)
    return _update(x, "accumulate", f"{index}, {cast(values, dtype, working)}{options}", operands, working)


def _has_several(item: Any) -> bool:
    return is_tensor(item) and any(size != 1 for size in shape_of(item))


def _at(x: Node, dim: int, item: str) -> str:
    return tuple_text(["slice(None)"] * axes_of(x, dim)[0] + [item])


@rule(aten.slice_scatter, asks_eager=False)
def _slice_scatter(
    node: Node, x: Node, source: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Formula:
    operands, end = Operands([x]), None if isinstance(end, int) and end >= 1 << 62 else end
    bounds = ", ".join("None" if bound is None else size_text(bound) for bound in (start, end, step))
    values = operands.converted(source, value_of(x).dtype)
    return _update(x, "assign", f"{_at(x, dim, f'slice({bounds})')}, {values}", operands)


@rule(aten.select_scatter)
def _select_scatter(node: Node, x: Node, source: Node, dim: int, index: Any) -> Formula:
    operands = Operands([x])
    values = operands.converted(source, value_of(x).dtype)
    return _update(x, "assign", f"{_at(x, dim, size_text(index))}, {values}", operands)


@helper
def assign_diagonal(out: Any, values: Any, offset: Any, axes: Any) -> Any:
    i = tk.arange(values.shape[-1])
    tk.moveaxis(out, axes, (-2, -1))[..., i + max(-offset, 0), i + max(offset, 0)] = values
    return out


@rule(aten.diagonal_scatter)
def _diagonal_scatter(node: Node, x: Node, source: Node, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Formula:
    operands = Operands([x])
    values = operands.converted(source, value_of(x).dtype)
    return _update(x, "assign_diagonal", f"{values}, {size_text(offset)}, {dim1, dim2}", operands)


@rule(aten.index_put, aten._unsafe_index_put)
def _index_put(node: Node, x: Node, indices: Sequence[Node | None], source: Node, accumulate: bool = False) -> Formula:
    operands = Operands([x])
    index, values = index_text(indices, operands), operands(source)
    indexed = max(rank_of(item) for item in indices) + rank_of(x) - sum(item is not None for item in indices)
    if (spare := rank_of(source) - indexed) > 0:  # torch drops leading axes of size 1
        values += f"[{(0,) * spare}]"
    if accumulate:
        return _accumulation(x, index, values, operands)
    return _assignment(x, index, values, operands, _has_several(source) and any(map(_has_several, indices)))


def _rows(x: Node, dim: int, index: Node, operands: Operands) -> str:
    return _at(x, dim, f"unsigned(tk.ravel({operands(index)}))")


@rule(aten.index_copy)
def _index_copy(node: Node, x: Node, dim: int, index: Node, source: Node) -> Formula:
    operands = Operands([x])
    return _assignment(x, _rows(x, dim, index, operands), operands(source), operands, _has_several(index))


@rule(aten.index_fill)
def _index_fill(node: Node, x: Node, dim: int, index: Node, value: Any) -> Formula:
    operands = Operands([x])
    rows = _at(x, dim, f"tk.ravel({operands(index)})")
    return _assignment(x, rows, operands.converted(value, value_of(x).dtype), operands, may_differ=False)


@rule(aten.index_add)
def _index_add(node: Node, x: Node, dim: int, index: Node, source: Node, alpha: Any = 1) -> Formula:
    operands = Operands([x])
    values = operands(source)
    if alpha != 1:
        values += f" * {operands.converted(alpha, value_of(x).dtype)}"
    return _accumulation(x, _rows(x, dim, index, operands), values, operands)


@rule(aten.index_reduce)
def _index_reduce(
    node: Node, x: Node, dim: int, index: Node, source: Node, how: str, include_self: bool = True
) -> Formula:
    operands = Operands([x])
    return _accumulation(x, _rows(x, dim, index, operands), operands(source), operands, how, include_self)


@rule(aten.scatter, aten.scatter_reduce)
def _scatter(
    node: Node, x: Node, dim: int, index: Node, source: Any, reduce: str | None = None, include_self: bool = True
) -> Formula:
    if rank_of(index) != rank_of(x) or (is_tensor(source) and rank_of(source) != rank_of(x)):
        raise Untranslatable(NO_FORM)
    operands, (axis,) = Operands([x]), axes_of(x, dim)
    places, values = f"along_axis({operands(index)}, {axis})", operands.converted(source, value_of(x).dtype)
    if is_tensor(source):
        values = f"leading({values}, {operands(index)}.shape)"
    if reduce:
        return _accumulation(x, places, values, operands, "sum" if reduce == "add" else reduce, include_self)
    may_differ = is_tensor(source) and shape_of(index)[axis] != 1
    if may_differ and value_of(x).is_cpu and 0 < axis == rank_of(x) - 1:
        return _update(x, "assign_within_rows", f"{operands(index)}, {values}", operands)
    return _assignment(x, places, values, operands, may_differ)


@rule(aten.scatter_add)
def _scatter_add(node: Node, x: Node, dim: int, index: Node, source: Node) -> Formula:
    return _scatter(node, x, dim, index, source, "sum")
