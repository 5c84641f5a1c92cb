"""FlexAttention, whose score and mask functions become helpers of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch._higher_order_ops.flex_attention

import tkdsl as tk
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, value_of
from tkdsl.torch.backend.translation.attention import attend, attend_backward, for_each_query_head, products_backward
from tkdsl.torch.backend.translation.casts import wide
from tkdsl.torch.backend.translation.operands import Operands, positions_along, size_text, tuple_text
from tkdsl.torch.backend.translation.rules import rule
from tkdsl.torch.backend.translation.scalar_functions import define_helper

LN2 = math.log(2)  # Torch's statistics are logarithms to base 2.


@helper
def listed_blocks(lists: Any, block: Any, q: Any, k: Any) -> Any:
    """Whether each score lies in a block that a `BlockMask` lists, as partly or as fully visible."""
    batch, heads, rows = lists[0][0].shape
    table = tk.zeros((batch, heads, rows, (k.shape[2] + block[1] - 1) // block[1]), tk.bool)
    for counts, columns in lists:
        index = [positions_along(columns.shape, axis) for axis in (0, 1, 2)]
        tk.padded(table)[(*index, tk.where(tk.arange(columns.shape[3]) < counts[..., None], columns, -1))] = True
    return table[:, :, tk.arange(q.shape[2])[:, None] // block[0], tk.arange(k.shape[2]) // block[1]]


def _scores(q: Any, k: Any, scale: Any, score_mod: Any, mask_mod: Any, listed: Any) -> Any:
    """Each function comes with what it has captured."""
    raw = q @ for_each_query_head(k, q).mT * scale
    positions = [positions_along(raw.shape, axis) for axis in (0, 1, 2, 3)]
    visible = mask_mod[0](*positions, *mask_mod[1:])
    visible = visible if listed is None else visible & listed
    modified = tk.broadcast_to(tk.astype(score_mod[0](raw, *positions, *score_mod[1:]), raw.dtype), raw.shape)
    return tk.where(visible, modified, -tk.inf), raw, positions, visible


@helper
def flex_attention(q: Any, k: Any, v: Any, scale: Any, score_mod: Any, mask_mod: Any, listed: Any) -> Any:
    scores = _scores(q, k, scale, score_mod, mask_mod, listed)[0]
    out, logsumexp = attend(scores, v, q, -tk.inf)
    return out, tk.astype(logsumexp / LN2, tk.float32), tk.astype(scores.max(-1) / LN2, tk.float32)


@helper
def flex_attention_backward(saved: Any, joint: Any, q: Any, k: Any, v: Any, scale: Any, *masking: Any) -> Any:
    (out, logsumexp, grad, grad_logsumexp), captured = saved, masking[0][1:]
    scores, raw, positions, visible = _scores(q, k, scale, *masking)
    grad_scores, grad_v = attend_backward(
        tk.zeros_like(out) if grad is None else grad,
        scores,
        v,
        out,
        tk.where(logsumexp == -tk.inf, 0, logsumexp * LN2),
        0 if grad_logsumexp is None else grad_logsumexp / LN2,
    )
    grad_raw, _, _, _, _, *grads = joint(raw, *positions, grad_scores, *captured)
    grad_raw = tk.where(visible, tk.broadcast_to(0.0 if grad_raw is None else grad_raw, raw.shape), 0)
    grads = [_gradient_of(x, found) for x, found in zip(captured, grads)]
    return *products_backward(grad_raw, q, k, scale), grad_v, tuple(grads)


def _gradient_of(captured: Any, grad: Any) -> Any:
    if grad is None:
        return tk.zeros_like(captured) if tk.asarray(captured).dtype.is_float else None
    return tk.astype(grad if captured.ndim else grad.sum(), captured.dtype)


def _helper_for(function: Node, q: Node, kinds: str, captured: Sequence[Any]) -> str:
    """`kinds` has an `s` for each argument that is a score or its gradient, and a `p` for each position."""
    like = value_of(q)
    with like.fake_mode:
        scalars = [like.new_empty((), dtype=wide(like.dtype) if kind == "s" else torch.int64) for kind in kinds]
    module = function.graph.owning_module.get_submodule(function.target)
    return define_helper(module, scalars, list(map(value_of, captured)))


def _arguments(operands: Operands, inputs: Sequence[Node], scale: Any, block_mask: Any, *functions: Any) -> str:
    """`functions` are the score function, what it has captured, and what the mask function has."""
    (q, k, _), (score_mod, for_score, for_mask) = inputs, functions
    if any(value_of(x).dtype is not value_of(q).dtype for x in inputs):
        raise Untranslatable(NO_FORM)
    parts = [*map(operands, inputs), operands.number(scale)]
    for function, kinds, captured in ((score_mod, "spppp", for_score), (block_mask[-1], "pppp", for_mask)):
        spelt = [operands.number(item, torch.int64) for item in captured]
        parts.append(tuple_text([_helper_for(function, q, kinds, captured), *spelt]))
    lists = [tuple_text(map(operands, pair)) for pair in (block_mask[2:4], block_mask[4:6]) if pair[0] is not None]
    block = block_mask[-3:-1]
    if all(isinstance(size, int) and size >= 1 << 30 for size in block):  # which stands for no `BlockMask`
        return ", ".join([*parts, "None"])
    listed = f"listed_blocks({tuple_text(lists)}, {tuple_text(map(size_text, block))}, {operands(q)}, {operands(k)})"
    return ", ".join([*parts, listed])


# fmt: off
@rule(torch.ops.higher_order.flex_attention, asks_eager=False)
def _forward(node: Node, q: Node, k: Node, v: Node, score_mod: Node, block_mask: Any, scale: Any, options: Any,
             for_score: Any = (), for_mask: Any = ()) -> Formula:
    operands = Operands()
    arguments = _arguments(operands, (q, k, v), scale, block_mask, score_mod, for_score, for_mask)
    return Formula(Kind.ATTENTION, f"flex_attention({arguments})", operands, names_sizes=True)


@rule(torch.ops.higher_order.flex_attention_backward, asks_eager=False)
def _backward(node: Node, q: Node, k: Node, v: Node, out: Node, logsumexp: Node, grad: Any, grad_logsumexp: Any,
              score_mod: Node, joint: Node, block_mask: Any, scale: Any, options: Any,
              for_score: Any = (), for_mask: Any = ()) -> Formula:
    operands = Operands()
    saved = tuple_text(map(operands, (out, logsumexp, grad, grad_logsumexp)))
    arguments = _arguments(operands, (q, k, v), scale, block_mask, score_mod, for_score, for_mask)
    text = f"flex_attention_backward({saved}, {_helper_for(joint, q, 'spppps', for_score)}, {arguments})"
    return Formula(Kind.ATTENTION, text, operands, names_sizes=True)
# fmt: on
