"""Attention, transformer blocks and a vision transformer."""

import math

import torch
from torch import nn, randn
from torch.nn import functional as F

from .parts import Lambda, heads, residual


class CausalAttention(nn.Module):
    def __init__(self, width, heads, longest=1024):
        super().__init__()
        self.heads, self.project, self.mix = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("visible", torch.ones(longest, longest).tril())

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (y.view(batch, length, self.heads, -1).transpose(1, 2) for y in self.project(x).split(width, 2))
        scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1)))
        weights = scores.masked_fill(self.visible[:length, :length] == 0, -math.inf).softmax(-1)
        return self.mix((weights @ v).transpose(1, 2).contiguous().view(batch, length, width))


def attention(q, k, v):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf).softmax(-1) @ v


def feed_forward(width, activation):
    return residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))


def gpt_block(n):
    count = n + 2
    width = count * (6 * n + 4)
    attend = residual(nn.LayerNorm(width), CausalAttention(width, count))
    return nn.Sequential(attend, feed_forward(width, nn.GELU("tanh"))), randn(2, 25 * n + 6, width)


def vision_transformer(n):
    """At a scale of 10, this is ViT-S/16 with six of its twelve layers."""
    count, side = n // 2 + 1, n + 4
    width = count * (6 * n + 4)

    def attend(project, mix, x):
        q, k, v = project(x).unflatten(2, (3, count, -1)).permute(2, 0, 3, 1, 4)
        return mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def embed(patches, first, positions, x):
        return torch.cat((first.expand(len(x), -1, -1), patches(x).flatten(2).mT), 1) + positions

    layers = [Lambda(embed, nn.Conv2d(3, width, 16, 16), randn(1, 1, width), randn(side * side + 1, width))]
    for _ in range(n // 2 + 1):
        mixer = Lambda(attend, nn.Linear(width, 3 * width), nn.Linear(width, width))
        layers += residual(nn.LayerNorm(width), mixer), feed_forward(width, nn.GELU())
    head = nn.LayerNorm(width), Lambda(lambda x: x[:, 0]), nn.Linear(width, 100 * n)
    return nn.Sequential(*layers, *head), randn(2, 3, 16 * side, 16 * side)


def mixer_block(n):
    length, width = 19 * n + 6, 25 * n + 6
    across = nn.Linear(length, width), nn.GELU(), nn.Linear(width, length)
    mix = residual(nn.LayerNorm(width), Lambda(lambda f, x: f(x.mT).mT, nn.Sequential(*across)))
    return nn.Sequential(mix, feed_forward(width, nn.GELU())), randn(4, length, width)


def encoder_layer(n):
    return nn.TransformerEncoderLayer(32 * n, 4, 128 * n, 0.0, batch_first=True), randn(4, 12 * n + 8, 32 * n)


MODULES = {
    "attention by hand": lambda n: (Lambda(attention), heads(n), heads(n), heads(n)),
    "transformer block": gpt_block,
    "mixer block": mixer_block,
    "scaled_dot_product_attention": lambda n: (Lambda(F.scaled_dot_product_attention), heads(n), heads(n), heads(n)),
    "encoder layer": encoder_layer,
    "ViT": vision_transformer,
}
