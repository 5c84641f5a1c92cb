"""The ops to which `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` hand all their work in inference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F

aten = torch.ops.aten
_PADDING_MASK = 1  # a type of mask, with one flag for each key


def _multi_head_attention(*args: Any) -> Any:
    *inputs, _, heads, weight, bias, out_weight, out_bias = args[:9]
    return _attend(inputs, heads, (weight, bias), (out_weight, out_bias), *args[9:])


def _attend(
    inputs: Sequence[Any],
    heads: int,
    projection: Any,
    output: Any,
    hidden: Any = None,
    gives_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> Any:
    if all(x is inputs[0] for x in inputs):
        projected = F.linear(inputs[0], *projection).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, inputs, *(item.chunk(3) for item in projection)))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    if hidden is None and not gives_weights:
        return F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), *output), None
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if hidden is not None:  # Any number but 0 hides a key, and a row that sees nothing is NaN.
        is_by_key = mask_type == _PADDING_MASK and hidden.dim() == 2
        scores = scores.masked_fill((hidden[:, None, None] if is_by_key else hidden).bool(), -torch.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), *output)
    return out, None if not gives_weights else weights.mean(1) if averages else weights


def _encoder_layer(x: Any, width: int, heads: int, *args: Any) -> Any:
    projection, output, (uses_gelu, norms_first, eps) = args[0:2], args[2:4], args[4:7]
    first_norm, second_norm, up, down = args[7:9], args[9:11], args[11:13], args[13:15]
    hidden, mask_type = (*args[15:], None, None)[:2]

    def attention(x: Any) -> Any:
        return _attend([x] * 3, heads, projection, output, hidden, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (gain, bias) in ((attention, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(F.layer_norm(x, (width,), gain, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), gain, bias, eps)
    return x


LAYERS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
