"""Whole convolutional networks, MLPs and recurrent layers. At a scale of 10 the CNNs have their usual widths."""

import itertools

import torch
from torch import nn, randn
from torch.nn import functional as F

from .parts import Lambda, batch_norm, residual


def scaled(width, n):
    return max(width * n // 10, 4)


def picture(n, count=1):
    return randn(count, 3, 16 * n + 64, 16 * n + 64)


def convolution(inputs, outputs, size, stride=1, groups=1, bias=False):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=bias)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")  # so that the input still shows in the last layer
    return layer


def normed(inputs, outputs, size, stride=1, groups=1):
    return convolution(inputs, outputs, size, stride, groups), batch_norm(outputs)


def classifier(width, n):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 100 * n)


def basic_block(inputs, outputs, stride):
    body = nn.Sequential(*normed(inputs, outputs, 3, stride), nn.ReLU(True), *normed(outputs, outputs, 3))
    shortcut = nn.Identity() if stride == 1 else nn.Sequential(*normed(inputs, outputs, 1, stride))
    return Lambda(lambda body, shortcut, x: F.relu(body(x) + shortcut(x)), body, shortcut)


def resnet18(n):
    widths = [scaled(width, n) for width in (64, 64, 128, 256, 512)]
    layers = [*normed(3, widths[0], 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in itertools.pairwise(widths):
        layers += basic_block(inputs, outputs, 1 if inputs == outputs else 2), basic_block(outputs, outputs, 1)
    return nn.Sequential(*layers, *classifier(widths[-1], n)), picture(n, 2)


def inverted_residual(inputs, outputs, stride, expansion):
    hidden = inputs * expansion
    widen = (*normed(inputs, hidden, 1), nn.ReLU6(True)) if expansion > 1 else ()
    layers = *widen, *normed(hidden, hidden, 3, stride, hidden), nn.ReLU6(True), *normed(hidden, outputs, 1)
    return residual(*layers) if (stride, inputs) == (1, outputs) else nn.Sequential(*layers)


def mobilenet_v2(n):
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    inputs, last = scaled(32, n), scaled(1280, n)
    layers = [*normed(3, inputs, 3, 2), nn.ReLU6(True)]
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            layers.append(inverted_residual(inputs, scaled(width, n), 1 if block else stride, 6 if stage else 1))
            inputs = scaled(width, n)
    return nn.Sequential(*layers, *normed(inputs, last, 1), nn.ReLU6(True), *classifier(last, n)), picture(n, 2)


def densenet(n):
    """Two dense blocks of four layers, each followed by a transition."""
    growth, width = scaled(32, n), scaled(64, n)
    layers = [*normed(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for _ in range(2):
        for _ in range(4):
            grow = nn.Sequential(batch_norm(width), nn.ReLU(True), convolution(width, growth, 3))
            layers.append(Lambda(lambda grow, x: torch.cat((x, grow(x)), 1), grow))
            width += growth
        layers += batch_norm(width), nn.ReLU(True), convolution(width, width // 2, 1), nn.AvgPool2d(2)
        width //= 2
    return nn.Sequential(*layers, *classifier(width, n)), picture(n)


def unet(n):
    def twice(inputs, outputs):
        return nn.Sequential(*normed(inputs, outputs, 3), nn.ReLU(), *normed(outputs, outputs, 3), nn.ReLU())

    def level(down, below, up, x):
        return up(torch.cat((skipped := down(x), below(skipped)), 1))

    def around(inner, inputs, width):
        below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))
        return Lambda(level, twice(inputs, width), below, twice(2 * width, width))

    width = scaled(16, n)
    body = around(around(twice(2 * width, 4 * width), width, 2 * width), 3, width)
    return nn.Sequential(body, nn.Conv2d(width, 4, 1), nn.Softmax(1)), randn(1, 3, 12 * n + 8, 12 * n + 8)


def mlp(n):
    widths = 100 * n, 200 * n, 200 * n, 50 * n
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10)), randn(1, widths[0])


def recur(step, xs, hidden):
    for x in xs:
        hidden = torch.tanh(step(torch.cat((x, hidden), 1)))
    return hidden


def lstm(n):
    layers = nn.LSTMCell(12 * n + 8, 25 * n + 6), nn.Linear(25 * n + 6, 10)

    def run(cell, head, xs):
        state = None
        for x in xs:
            state = cell(x, state)
        return head(state[0])

    return Lambda(run, *layers), randn(6, n, 12 * n + 8)


MODULES = {
    "ResNet-18": resnet18,
    "MobileNetV2": mobilenet_v2,
    "DenseNet": densenet,
    "MLP of one row": mlp,
    "U-Net": unet,
    "rnn": lambda n: (Lambda(recur, nn.Linear(64 * n, 32 * n)), randn(4, 16 * n, 32 * n), randn(16 * n, 32 * n)),
    "lstm": lstm,
}
