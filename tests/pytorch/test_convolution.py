"""`tk.conv` against torch, and the back end's convolutions, poolings and batch norms against eager."""

import random

import pytest
import torch
from pytorch.eager import assert_like_eager, assert_trains_like_eager
from support import thorough
from torch import nn, randn
from torch.nn import functional as F
from torch.testing import assert_close

import tkdsl as tk


@tk.kernel
def convolve(x, weight, bias, *, options):
    return tk.conv(x, weight, bias, **dict(options))


def in_torch(x, weight, bias, transposed=False, **options):
    return getattr(F, f"conv{'_transpose' * transposed}{weight.dim() - 2}d")(x, weight, bias, **options)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def random_case(seed):
    """Arrays in any layout, some of them slices, and the options of a convolution that suits them."""
    choose, rank = random.Random(seed).choice, 1 + seed % 3
    torch.manual_seed(seed)
    window, stride, dilation, padding = (
        tuple(choose(numbers) for _ in range(rank)) for numbers in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2], [0, 1, 2])
    )
    groups, inputs, outputs = choose([1, 1, 2, 9]), choose([1, 3, 33]), choose([1, 2, 7, 18])
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    shape = (groups * outputs, inputs)
    if choose([False, False, True]):
        extra = tuple(choose(range(step)) for step in stride)
        options, shape = options | {"transposed": True, "output_padding": extra}, (groups * inputs, outputs)
    lengths = [d * (k - 1) + choose([5, 8, 41 // rank]) for k, d in zip(window, dilation)]
    x, weight = randn(choose([1, 3]), groups * inputs, *lengths), randn(*shape, *window) / inputs**0.5
    layouts = [torch.clone, channels_last, lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]]]
    return choose(layouts)(x), choose(layouts)(weight), randn(groups * outputs), options


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(1)
def test_conv_and_its_gradients_are_torchs(seed):
    *arrays, options = random_case(seed)
    arrays = [x.requires_grad_() for x in arrays]
    wanted, found = in_torch(*arrays, **options), convolve(*arrays, options=tuple(options.items()))
    g = torch.randn_like(wanted)
    theirs, ours = ((y, *torch.autograd.grad(y, arrays, g)) for y in (wanted, found))
    for a, b in zip(ours, theirs):
        assert_close(a, b, rtol=1e-4, atol=1e-5 * b.abs().max().item())


@pytest.mark.parametrize("seed", range(12))
def test_the_interpreter_agrees_with_torch(seed):
    *arrays, options = random_case(seed)
    found = convolve.on("interpreter")(*arrays, options=tuple(options.items()))
    assert_close(found, in_torch(*arrays, **options), rtol=1e-4, atol=1e-4)


def with_ties_and_nan(*shape):
    x = torch.randint(3, shape).float()
    x[0, 0, ..., :2], x[0, 1] = torch.nan, -torch.inf
    return x


POOLINGS = {
    "maximum": lambda: (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), with_ties_and_nan(2, 3, 9, 12)),
    "maximum, dilated, channels last": lambda: (
        lambda x: F.max_pool2d(x, (2, 3), (3, 1), 1, 2, ceil_mode=True, return_indices=True),
        channels_last(with_ties_and_nan(2, 9, 8, 7)),
    ),
    "maximum, 3-D": lambda: (lambda x: F.max_pool3d(x, 2), randn(1, 2, 5, 6, 7)),
    "average": lambda: (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), channels_last(randn(2, 9, 8, 10))),
    "average, a large window": lambda: (lambda x: F.avg_pool2d(x, (6, 7), (4, 5), 2, True), randn(3, 15, 23)),
    "average, 3-D": lambda: (lambda x: F.avg_pool3d(x, (2, 4, 5), 2, divisor_override=3), randn(1, 2, 5, 8, 9)),
}


@pytest.mark.parametrize("name", [name if name == "maximum" else thorough(name) for name in POOLINGS])
def test_pooling_trains_like_eager(name):
    assert not assert_trains_like_eager(*POOLINGS[name]()).left


@pytest.mark.thorough
def test_a_large_window_is_a_loop():
    def pools(x):
        return F.max_pool2d(x, 9, 1, 4), F.max_pool1d(x[0], 40, 3)

    assert not assert_like_eager(pools, randn(2, 3, 11, 50)).left


def normed(*args, **options):
    convolution = nn.Conv2d(*args, bias=False, **options)
    norm = nn.BatchNorm2d(convolution.out_channels)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.data.uniform_(0.5, 1.5)
    return nn.Sequential(convolution, norm, nn.ReLU6())


def test_the_images_inside_a_network_get_a_layout_of_their_own():
    model = nn.Sequential(normed(3, 48, 1), normed(48, 48, 3, padding=1, groups=48)).eval()
    compiled = assert_like_eager(model, randn(2, 3, 7, 7))
    assert not compiled.left and len(compiled.kernels) == 2
    assert "(0, 2, 3, 1))" in compiled.kernels[0].source.splitlines()[-1]


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(2),
        thorough(nn.MaxPool2d(2, padding=1)),
        thorough(nn.MaxPool2d(3, return_indices=True)),
        thorough(nn.AvgPool2d((2, 3), 3, 1, ceil_mode=True)),
    ],
)
def test_a_pooling_reads_the_phases_of_a_transposed_convolution(pool):
    model = nn.Sequential(nn.ConvTranspose2d(5, 6, (2, 3), 2, (0, 1), 1), nn.Tanh(), pool)
    compiled = assert_like_eager(model, randn(2, 5, 6, 9))
    assert not compiled.left and len(compiled.kernels) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_network_trains_like_eager(dynamic):
    def network(x, first, depthwise, up, bias):
        y = F.batch_norm(F.conv2d(x, first, stride=2, padding=1), None, None, training=True).relu()
        return F.conv_transpose2d(F.conv2d(y, depthwise, padding=1, groups=8) + y, up, bias, stride=2)

    arrays = randn(2, 3, 11, 12), randn(8, 3, 3, 3), randn(8, 1, 3, 3), randn(8, 5, 3, 2), randn(5)
    assert not assert_trains_like_eager(network, *arrays, tolerance=1e-3, dynamic=dynamic).left
