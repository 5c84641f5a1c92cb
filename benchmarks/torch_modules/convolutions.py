"""Convolutions of every kind, alone and with what follows them."""

import torch
from torch import nn, randn
from torch.nn import functional as F

from .parts import Lambda, batch_norm, residual


def maps(n, channels):
    return randn(n // 2 + 1, channels, 5 * n + 6, 5 * n + 6)


def volumes(n, channels):
    return randn(n // 3 + 1, channels, n + 6, 2 * n + 6, 2 * n + 6)


def then(convolution, function, *parts):
    return nn.Sequential(convolution, Lambda(function, *parts))


def residual_block(channels):
    first, second = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
    return nn.Sequential(residual(first, batch_norm(channels), nn.ReLU(True), second, batch_norm(channels)), nn.ReLU())


MODULES = {
    "conv 11 x 11, stride 4": lambda n: (nn.Conv2d(3, 8 * n + 16, 11, 4, 2), randn(2, 3, 22 * n + 4, 22 * n + 4)),
    "depthwise conv": lambda n: (nn.Conv2d(8 * n, 8 * n, 3, padding=1, groups=8 * n), maps(n, 8 * n)),
    "conv 1d, dilated": lambda n: (nn.Conv1d(3 * n + 2, 6 * n + 4, 3, 3, dilation=4), randn(n, 3 * n + 2, 200 * n)),
    "transposed conv 2d": lambda n: (nn.ConvTranspose2d(3 * n + 2, 4 * n, 3, 2, 1, 1), maps(n, 3 * n + 2)),
    "grouped conv, asymmetric": lambda n: (nn.Conv2d(4 * n, 8 * n, (3, 5), padding=(1, 2), groups=4), maps(n, 4 * n)),
    "conv, relu, bias": lambda n: (
        then(nn.Conv2d(3, 16, 3), lambda bias, x: x.relu() + bias, randn(16, 1, 1)),
        randn(6 * n, 3, 2 * n + 12, 2 * n + 12),
    ),
    "conv, group norm, tanh, logsumexp": lambda n: (
        then(
            nn.Conv2d(2 * n, 4 * n, 3),
            lambda norm, x: (x + F.hardswish(norm(x).tanh())).logsumexp(1, keepdim=True),
            nn.GroupNorm(4, 4 * n),
        ),
        maps(n, 2 * n),
    ),
    "conv 3d, softmax, max pool": lambda n: (
        then(nn.Conv3d(3, 16, 3), lambda x: F.max_pool3d(x.softmax(1), 2)),
        volumes(n, 3),
    ),
    "residual block, channels last": lambda n: (
        residual_block(4 * n),
        maps(n, 4 * n).to(memory_format=torch.channels_last),
    ),
    "transposed conv 3d, average pool, clamp": lambda n: (
        then(nn.ConvTranspose3d(n + 6, n + 6, 3, 2, 1, 1), lambda x: F.avg_pool3d(x, 2).clamp(0, 1) * 2),
        volumes(n, n + 6),
    ),
}
