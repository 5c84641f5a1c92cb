"""Matmuls of every shape, alone and with what follows them."""

import torch
from torch import nn, randn
from torch.nn import functional as F

from .parts import Lambda, batch_norm, tokens


def product(left, right, function=torch.matmul):
    return Lambda(function), randn(left), randn(right) / right[-2] ** 0.5


def linear(n):
    return nn.Linear(8 * n * n, 16 * n * n)


def batch(n):
    return randn(12 * n + 8, 8 * n * n)


MODULES = {
    "square matmul": lambda n: product((96 * n, 96 * n), (96 * n, 96 * n)),
    "batched matmul": lambda n: product((6 * n, 12 * n + 8, 16 * n), (6 * n, 16 * n, 20 * n)),
    "tall matmul": lambda n: product((80 * n * n, 16), (16, 80 * n)),
    "matmul over a long axis": lambda n: product((12 * n + 8, 32 * n**3), (32 * n**3, 12 * n + 8)),
    "matmul of transposes": lambda n: product((120 * n, 51 * n), (77 * n, 120 * n), lambda a, b: a.T @ b.T),
    "triangular matmul": lambda n: product((64 * n, 64 * n), (64 * n, 64 * n), lambda a, b: (a @ b).triu()),
    "matrix times vector": lambda n: product((25 * n, 32 * n**3), (32 * n**3, 1)),
    "linear, relu": lambda n: (nn.Sequential(linear(n), nn.ReLU()), tokens(n)),
    "linear, scale, logsumexp, mish": lambda n: (
        Lambda(lambda f, x: F.mish((f(x) * 2).clamp(-5, 5).logsumexp(-1, keepdim=True)), linear(n)),
        batch(n),
    ),
    "linear, max pool, sum": lambda n: (
        Lambda(lambda f, x: F.max_pool1d(f(x)[:, None], 2)[:, 0].sum(1) * 0.5, linear(n)),
        batch(n),
    ),
    "linear, group norm, hardtanh": lambda n: (
        nn.Sequential(linear(n), nn.GroupNorm(4, 16 * n * n), nn.Hardtanh()),
        batch(n),
    ),
    "small linear, batch norm, softmax": lambda n: (
        nn.Sequential(nn.Linear(6 * n + 4, 12 * n + 8), batch_norm(12 * n + 8, nn.BatchNorm1d), nn.Softmax(1)),
        randn(12 * n + 8, 6 * n + 4),
    ),
    "swiglu of a few rows": lambda n: (
        Lambda(lambda f, g, x: F.silu(f(x)) * g(x), linear(n), linear(n)),
        randn(8, 8 * n * n),
    ),
}
