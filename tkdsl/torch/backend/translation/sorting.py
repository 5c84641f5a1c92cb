"""Sorts, selections and searches. The language's are stable and put NaN last, as torch's do."""

from __future__ import annotations

from typing import Any

import torch

import tkdsl as tk
from tkdsl.language.library.support import along
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, is_tensor, value_of
from tkdsl.torch.backend.translation.casts import cast
from tkdsl.torch.backend.translation.operands import Operands, axes_of, size_text
from tkdsl.torch.backend.translation.rules import aten, rule


@helper
def ranked(x: Any, axis: int, descending: bool, count: Any = None) -> Any:
    both = tk.sort(x, axis, descending=descending), tk.argsort(x, axis, descending=descending)
    return both if count is None else tuple([along(item, axis, slice(count)) for item in both])


@rule(aten.sort.default, aten.sort.stable)
def _sort(node: Node, x: Node, dim: int = -1, descending: bool = False, stable: Any = None) -> Formula:
    return Formula(Kind.SORT, f"ranked({{0}}, {axes_of(x, dim)[0]}, {descending})", [x])


@rule(aten.topk)
def _topk(node: Node, x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Formula:
    (axis,) = axes_of(x, dim)
    if isinstance(k, int):
        return Formula(Kind.SORT, f"tk.topk({{0}}, {k}, {axis}, largest={largest})", [x])
    return Formula(Kind.SORT, f"ranked({{0}}, {axis}, {largest}, {size_text(k)})", [x], names_sizes=True)


@rule(aten.searchsorted)
def _searchsorted(
    node: Node,
    table: Node,
    wanted: Any,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Formula:
    operands = Operands()
    common = value_of(table).dtype if not is_tensor(wanted) else torch.result_type(value_of(table), value_of(wanted))
    if not (is_tensor(wanted) or common.is_floating_point or isinstance(wanted, int)):
        raise Untranslatable(NO_FORM)
    arrays = ", ".join(operands.converted(item, common) for item in (table, wanted))
    text = f"tk.searchsorted({arrays}, {side or ('right' if right else 'left')!r}, {operands(sorter)})"
    return Formula(Kind.SORT, cast(text, torch.int64, value_of(node).dtype), operands)


@rule(aten.bucketize)
def _bucketize(node: Node, wanted: Any, table: Node, out_int32: bool = False, right: bool = False) -> Formula:
    return _searchsorted(node, table, wanted, out_int32, right)
