"""Scaled dot-product attention, for each of torch's kernels. It is plain math, which fusion makes FlashAttention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import tkdsl as tk
from tkdsl.language.library.support import is_surely_at_most
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, hint_of, shape_of, spell, value_of
from tkdsl.torch.backend.translation.editing import emit, items_of, size_of
from tkdsl.torch.backend.translation.operands import Operands, rank_of, tuple_text
from tkdsl.torch.backend.translation.rules import aten, preparation, rule

_FOR_DROPOUT = ("seed", "offset", "query_starts", "key_starts")  # or for packed sequences


def for_each_query_head(x: Any, q: Any) -> Any:
    """Keys or values, which a group of heads or the whole batch may share."""
    return x if is_surely_at_most(q.shape[1], x.shape[1]) else tk.repeat(x, q.shape[1] // x.shape[1], 1)


def summed_to(grad: Any, x: Any) -> Any:
    """The gradient of `for_each_query_head`."""
    if not is_surely_at_most(grad.shape[1], x.shape[1]):
        grad = tk.reshape(grad, (grad.shape[0], x.shape[1], grad.shape[1] // x.shape[1], *x.shape[2:])).sum(2)
    return tk.astype(grad if is_surely_at_most(grad.shape[0], x.shape[0]) else grad.sum(0, keepdims=True), x.dtype)


def attend(scores: Any, v: Any, q: Any, if_hidden: float) -> Any:
    """The result, and each row's log-sum-exp, which is `if_hidden` where the row sees nothing."""
    sees_nothing = scores.max(-1) == -tk.inf
    out = tk.softmax(scores).astype(v.dtype) @ for_each_query_head(v, q)
    out = tk.where(sees_nothing[..., None], 0, out).astype(q.dtype)
    return out, tk.where(sees_nothing, if_hidden, tk.logsumexp(scores, -1))


def attend_backward(grad: Any, scores: Any, v: Any, out: Any, logsumexp: Any, grad_logsumexp: Any = 0) -> Any:
    """The gradients of the scores and of the values."""
    weights = tk.exp(scores - logsumexp[..., None])
    mean = (grad.astype(scores.dtype) * out.astype(scores.dtype)).sum(-1) - grad_logsumexp
    grad_scores = weights * (grad @ for_each_query_head(v, grad).mT - mean[..., None])
    return grad_scores, summed_to(weights.astype(v.dtype).mT @ grad, v)


def products_backward(grad: Any, q: Any, k: Any, scale: Any) -> Any:
    narrow = grad.astype(q.dtype)
    return (narrow @ for_each_query_head(k, q) * scale).astype(q.dtype), summed_to(narrow.mT @ q * scale, k)


def _scores(q: Any, k: Any, scale: Any, bias: Any, diagonal: Any) -> Any:
    scores = q @ for_each_query_head(k, q).mT * scale
    if bias is not None:
        scores = scores + bias
    if diagonal is not None:
        scores = tk.where(tk.arange(q.shape[2])[:, None] + diagonal >= tk.arange(k.shape[2]), scores, -tk.inf)
    return scores


@helper
def attention(q: Any, k: Any, v: Any, scale: Any, bias: Any, diagonal: Any, saved_shape: Any) -> Any:
    """Each of torch's kernels saves its log-sum-exp in a shape of its own, and one pads it."""
    rows = q.shape[:3]
    if diagonal is None and is_surely_at_most(rows[2], 1) and not is_surely_at_most(rows[1], k.shape[1]):
        # In decoding, the heads of a group become the rows of one head, so that they read its keys and values once.
        grouped = rows[0], k.shape[1], rows[1] // k.shape[1]
        q = tk.reshape(q, (*grouped, q.shape[3]))
        bias = None if bias is None else tk.reshape(tk.broadcast_to(bias, (*rows, k.shape[2])), (*grouped, k.shape[2]))
    out, logsumexp = attend(_scores(q, k, scale, bias, diagonal), v, q, 0.0)
    out, logsumexp = tk.reshape(out, (*rows, v.shape[3])), tk.reshape(logsumexp, rows)
    if saved_shape is None:
        return (out,)
    return out, tk.reshape(tk.padded(logsumexp, tk.inf)[:, :, : saved_shape[2]], saved_shape)


@helper
def attention_backward(
    grad: Any, out: Any, saved: Any, q: Any, k: Any, v: Any, scale: Any, bias: Any, diagonal: Any
) -> Any:
    logsumexp = tk.reshape(saved, saved.shape[:3])[:, :, : q.shape[2]]
    grad_scores, grad_v = attend_backward(grad, _scores(q, k, scale, bias, diagonal), v, out, logsumexp)
    return *products_backward(grad_scores, q, k, scale), grad_v, grad_scores.astype(q.dtype)


def _arguments(operands: Operands, inputs: Sequence[Node], bias: Any, p: Any, diagonal: str | None, scale: Any) -> str:
    if p:
        raise Untranslatable("random numbers are torch's own, and it draws these inside its kernel")
    if any(rank_of(x) != 4 or value_of(x).dtype is not value_of(inputs[0]).dtype for x in inputs):
        raise Untranslatable(NO_FORM)
    q, k, v = map(operands, inputs)
    factor = f"{q}.shape[3] ** -0.5" if scale is None else operands.number(scale)
    return f"{q}, {k}, {v}, {factor}, {operands(bias)}, {diagonal}"


def _forward(node: Node, inputs: Sequence[Node], bias: Any, p: Any, diagonal: str | None, scale: Any) -> Formula:
    operands, saved = Operands(), dict(items_of(node)).get(1)
    arguments = _arguments(operands, inputs, bias, p, diagonal, scale)
    shape = saved and tuple_text(map(spell, shape_of(saved)))
    return Formula(Kind.ATTENTION, f"attention({arguments}, {shape})", operands, names_sizes=True)


def _backward(
    saved: Sequence[Node], inputs: Sequence[Node], bias: Any, p: Any, diagonal: str | None, scale: Any
) -> Formula:
    operands = Operands()
    arguments = f"{', '.join(map(operands, saved))}, {_arguments(operands, inputs, bias, p, diagonal, scale)}"
    return Formula(Kind.ATTENTION, f"attention_backward({arguments})", operands, names_sizes=True)


def _top_left(is_causal: bool) -> str | None:
    return "0" if is_causal else None


def _bottom_right(is_causal: bool, q: Node, k: Node) -> str | None:
    return spell(shape_of(k)[2] - shape_of(q)[2]) if is_causal else None


# The parameters follow each op's schema.
# fmt: off
@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def _host(node: Node, q: Node, k: Node, v: Node, p: Any = 0, is_causal: bool = False,
          attn_mask: Any = None, scale: Any = None) -> Formula:
    return _forward(node, (q, k, v), attn_mask, p, _top_left(is_causal), scale)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, asks_eager=False)
def _host_backward(node: Node, grad: Node, q: Node, k: Node, v: Node, out: Node, saved: Node, p: Any, is_causal: bool,
                   attn_mask: Any = None, scale: Any = None) -> Formula:
    return _backward((grad, out, saved), (q, k, v), attn_mask, p, _top_left(is_causal), scale)


@rule(aten._scaled_dot_product_flash_attention.default, asks_eager=False)
def _flash(node: Node, q: Node, k: Node, v: Node, p: Any = 0, is_causal: bool = False, debugs: bool = False,
           scale: Any = None) -> Formula:
    return _forward(node, (q, k, v), None, p, _bottom_right(is_causal, q, k), scale)


@rule(aten._scaled_dot_product_flash_attention_backward, asks_eager=False, unread=_FOR_DROPOUT)
def _flash_backward(node: Node, grad: Node, q: Node, k: Node, v: Node, out: Node, saved: Node, query_starts: Any,
                    key_starts: Any, queries: Any, keys: Any, p: Any, is_causal: bool, seed: Any, offset: Any,
                    scale: Any = None) -> Formula:
    return _backward((grad, out, saved), (q, k, v), None, p, _bottom_right(is_causal, q, k), scale)


@rule(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention, asks_eager=False)
def _with_bias(node: Node, q: Node, k: Node, v: Node, bias: Any, saves: bool, p: Any = 0, is_causal: bool = False,
               debugs: bool = False, scale: Any = None) -> Formula:
    return _forward(node, (q, k, v), bias, p, _top_left(is_causal), scale)


@rule(aten._scaled_dot_product_efficient_attention_backward, asks_eager=False, unread=_FOR_DROPOUT)
def _efficient_backward(node: Node, grad: Node, q: Node, k: Node, v: Node, bias: Any, out: Node, saved: Node,
                        seed: Any, offset: Any, p: Any, wanted: Any, is_causal: bool = False,
                        scale: Any = None) -> Formula:
    if wanted[3] and shape_of(bias) != [*shape_of(q)[:3], shape_of(k)[2]]:
        raise Untranslatable(NO_FORM)
    return _backward((grad, out, saved), (q, k, v), bias, p, _top_left(is_causal), scale)


@rule(aten._scaled_dot_product_cudnn_attention_backward, asks_eager=False, unread=_FOR_DROPOUT)
def _cudnn_backward(node: Node, grad: Node, q: Node, k: Node, v: Node, out: Node, saved: Node, seed: Any, offset: Any,
                    bias: Any, query_starts: Any, key_starts: Any, queries: Any, keys: Any, p: Any, is_causal: bool,
                    scale: Any = None) -> Formula:
    return _backward((grad, out, saved), (q, k, v), bias, p, _top_left(is_causal), scale)
# fmt: on


_DROPOUT_ARGUMENT = {
    aten._scaled_dot_product_flash_attention.default: 3,
    aten._scaled_dot_product_efficient_attention.default: 5,
    aten._scaled_dot_product_cudnn_attention.default: 5,
}


@preparation
def detach_bookkeeping(graph: Any) -> None:
    """A GPU's kernels also give the two lengths, and a state of the generator, which nothing reads without dropout."""
    for node in [node for node in graph.nodes if node.target in _DROPOUT_ARGUMENT]:
        if any(node.args[_DROPOUT_ARGUMENT[node.target] :][:1]):
            continue
        q = value_of(node.args[0])
        for position, item in (pair for pair in items_of(node) if pair[0] > 1):
            value = value_of(item)
            with graph.inserting_before(node):
                if isinstance(value, torch.Tensor):
                    sizes, options = list(map(hint_of, value.shape)), {"dtype": value.dtype, "device": q.device}
                    order = list(range(value.dim()))
                    value = emit(graph, aten.empty_permuted.default, sizes, order, mode=q.fake_mode, **options)
                elif value is not None:
                    value = size_of(node.args[position - 4], 2)
            for user in list(item.users):
                user.args = torch.fx.map_arg(user.args, lambda x, item=item, new=value: new if x is item else x)
            graph.erase_node(item)
