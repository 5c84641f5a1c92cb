"""Activations, norms, reductions, losses, scans and pools."""

import math

import torch
from torch import nn, randn
from torch.nn import functional as F

from .parts import Lambda, batch_norm, heads, images, tokens


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat((-second, first), -1) * angles.sin()


def rows(n):
    return randn(n**3 + 2, 20 * n * n)


def on_rows(function, count=1):
    return lambda n: (Lambda(function), *(rows(n) for _ in range(count)))


def on_long_rows(function):
    return lambda n: (Lambda(function), randn(n + 6, 16 * n**3 + 384))


def on_cube(function):
    return lambda n: (Lambda(function), randn(n + 6, 25 * n + 6, 25 * n + 6))


def labels(n):
    return torch.randint(rows(n).shape[1], rows(n).shape[:1])


MODULES = {
    "tiny": lambda n: (Lambda(lambda x, y: (x + y).relu()), randn(4, 16), randn(16)),
    "hardsigmoid": on_long_rows(F.hardsigmoid),
    "gelu by hand": on_rows(lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "relu": on_long_rows(F.relu),
    "selu, softplus": on_long_rows(lambda x: F.softplus(F.selu(x))),
    "rotary": lambda n: (Lambda(rotate), heads(n), heads(n)[0, 0]),
    "instance norm": lambda n: (nn.InstanceNorm2d(4 * n), images(n)),
    "layer norm": lambda n: (nn.LayerNorm(images(n).shape[1:]), images(n)),
    "rms norm over channels": lambda n: (Lambda(lambda x: x / (x.pow(2).mean(1, True) + 1e-5).sqrt()), images(n)),
    "batch norm": lambda n: (batch_norm(4 * n), images(n)),
    "group norm": lambda n: (nn.GroupNorm(2, 4 * n), images(n)),
    "l1 norm": on_long_rows(lambda x: x / x.abs().sum(1, keepdim=True)),
    "frobenius norm": on_rows(lambda x: x / torch.norm(x)),
    "softmax": on_long_rows(lambda x: x.softmax(1)),
    "sum over a middle axis": on_cube(lambda x: x.sum(1, keepdim=True)),
    "argmax over a middle axis": on_cube(lambda x: x.argmax(1)),
    "min over the first axis": on_cube(lambda x: x.min(0)[0]),
    "cross entropy": lambda n: (nn.CrossEntropyLoss(), rows(n), labels(n)),
    "huber": on_rows(F.smooth_l1_loss, 2),
    "kl divergence": on_rows(lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"), 2),
    "masked cumsum": on_rows(lambda x, y: (x * (y > 0) + y).cumsum(1), 2),
    "triplet": on_rows(F.triplet_margin_loss, 3),
    "reverse cumsum": on_rows(lambda x: x.flip(1).cumsum(1).flip(1)),
    "max pool": lambda n: (nn.MaxPool2d(3, 2, 1, ceil_mode=True), images(n)),
    "average pool 3d": lambda n: (nn.AvgPool3d(3, 2, 1), images(n)[None]),
    "cumprod": on_rows(lambda x: (1 + x / 100).cumprod(1)),
    "average pool 1d": lambda n: (nn.AvgPool1d(4, 2, 1), tokens(n)),
}
