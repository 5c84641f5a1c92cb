"""Tensors that follow from numbers or from positions."""

from __future__ import annotations

from typing import Any

import torch

from tkdsl.torch.backend.formulas import EAGER_REFUSES, NO_FORM, Formula, Kind, Untranslatable
from tkdsl.torch.backend.sizes import Node, is_tensor, shape_of, spell, value_of
from tkdsl.torch.backend.translation.casts import cast
from tkdsl.torch.backend.translation.editing import constant_of, emit
from tkdsl.torch.backend.translation.operands import Operands, rank_of, size_text
from tkdsl.torch.backend.translation.pointwise import broadcast, pointwise
from tkdsl.torch.backend.translation.rules import aten, is_supported, preparation, register, rule


@preparation
def spell_out_constants(graph: Any) -> None:
    """A scalar such as `torch.tensor(0.5)` becomes a number, on the device of each op that uses it."""
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        if rank_of(node) or node.args[0].op != "get_attr" or not is_supported(like := value_of(node)):
            continue
        number = constant_of(graph.owning_module, node.args[0])
        for user in list(node.users):
            device = value_of(user).device if is_tensor(user) else like.device
            with graph.inserting_before(user):
                full = emit(graph, aten.full.default, [], number, mode=like.fake_mode, dtype=like.dtype, device=device)
            user.replace_input_with(node, full)


def _fill(node: Node, number: Any) -> Formula:
    dtype = value_of(node).dtype
    return broadcast(node, pointwise(node, "{0}", [number], [dtype], dtype))


@rule(aten.arange, asks_eager=False)
def _arange(node: Node, start: Any, end: Any = None, step: Any = 1, **options: Any) -> Formula:
    start, dtype, operands = 0 if end is None else start, value_of(node).dtype, Operands()
    if dtype in (torch.bool, torch.uint16, torch.uint32, torch.uint64):
        raise Untranslatable(EAGER_REFUSES)
    text = f"tk.arange({spell(shape_of(node)[0])})"
    if all(isinstance(value_of(bound), int | torch.SymInt) for bound in (start, step)):
        text = f"{text} * ({size_text(step)}) + ({size_text(start)})".replace(" * (1)", "").replace(" + (0)", "")
        return Formula(Kind.POINTWISE, cast(text, torch.int64, dtype), (), names_sizes=True)
    if not dtype.is_floating_point:
        raise Untranslatable(NO_FORM)
    text = f"tk.astype({text}, tk.float64) * {operands.number(step)} + {operands.number(start)}"
    return Formula(Kind.POINTWISE, cast(text, torch.float64, dtype), operands, names_sizes=True)


@rule(aten.eye)
def _eye(node: Node, *sizes: Any, **options: Any) -> Formula:
    text = cast("tk.eye(*{shape}, dtype=tk.bool)", torch.bool, value_of(node).dtype)
    return Formula(Kind.POINTWISE, text, (), names_sizes=True)


@rule(aten.empty_like, aten.new_empty, aten.new_empty_strided, asks_eager=False, unread=["like"])
def _new_empty(node: Node, like: Node, *layout: Any, **options: Any) -> Formula:
    return _fill(node, 0)


@rule(aten.empty_permuted)
def _allocation(node: Node, *args: Any, **options: Any) -> Formula:
    raise Untranslatable("it only allocates")


register(
    {
        aten.scalar_tensor: lambda node, number, **options: _fill(node, number),
        aten.full: lambda node, size, number, **options: _fill(node, number),
        aten.zeros: lambda node, size, **options: _fill(node, 0),
        aten.ones: lambda node, size, **options: _fill(node, 1),
        **dict.fromkeys((aten.empty, aten.empty_strided), lambda node, *layout, **options: _fill(node, 0)),
    }
)
