"""Layers and inputs that several kinds of module share."""

from torch import nn, randn


class Lambda(nn.Module):
    """`function(*parts, *inputs)`, where the parts are modules, or tensors that become parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def residual(*layers):
    return Lambda(lambda body, x: x + body(x), nn.Sequential(*layers))


def batch_norm(channels, kind=nn.BatchNorm2d):
    """With statistics and weights like those of a trained layer, which no compiler can fold to nothing."""
    norm = kind(channels)
    for tensor in (norm.running_var, norm.weight.data):
        tensor.uniform_(0.5, 1.5)
    for tensor in (norm.running_mean, norm.bias.data):
        tensor.uniform_(-0.5, 0.5)
    return norm


def images(n):
    return randn(n + 1, 4 * n, 8 * n - 1, 8 * n + 2)


def heads(n):
    return randn(2, 3, 8 * n * n + 13, 8 * n)


def tokens(n):
    return randn(n + 1, 8 * n + 11, 8 * n * n)
