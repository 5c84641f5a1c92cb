"""`torch.compile(backend="tkdsl")` gives eager's values, dtypes, strides and aliasing."""

import copy
import logging

import pytest
import torch
from pytorch.eager import Compiled, assert_like_eager
from torch import nn, randn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tkdsl as tk
import tkdsl.torch
from benchmarks.torch_modules import KINDS, MODULES, Lambda, attention, heads
from tkdsl.backends.cpu.backend import Cpu


def sample(*names, but=()):
    layers = [name for name in MODULES if name not in (*KINDS["networks"], *but)]
    return [name if name in names else pytest.param(name, marks=pytest.mark.thorough) for name in layers]


@pytest.mark.parametrize(
    "name",
    sample(
        "linear, group norm, hardtanh",
        "cross entropy",
        "reverse cumsum",
        "max pool",
        "residual block, channels last",
    ),
)
@pytest.mark.sampled(2)
def test_inference(name):
    module, *inputs = MODULES[name](1)
    compiled = assert_like_eager(module.eval(), *inputs)
    assert compiled.left <= {"mm", "addmm", "convolution", "cat", "clone", "full", "index_select"}


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in MODULES if name in KINDS["networks"]])
def test_whole_networks(name):
    module, *inputs = MODULES[name](1)
    assert assert_like_eager(module.eval(), *inputs, tolerance=1e-4).kernels


@pytest.mark.parametrize("name", sample("batch norm", "cross entropy", but=["argmax over a middle axis"]))
def test_training(name):
    module, *inputs = MODULES[name](1)
    twin, outcomes = copy.deepcopy(module), []
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    for model, run in ((module, module), (twin, compiled := Compiled(twin))):
        result = tree_leaves(run(*inputs))[0]
        weights = torch.linspace(-1, 2, result.numel()).view(result.shape)
        outcomes.append(
            (result, torch.autograd.grad(result, [*leaves, *model.parameters()], weights), *model.buffers())
        )
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert len(compiled.reports) == 2 and not any(kernel.failure for kernel in compiled.kernels)


@pytest.mark.parametrize("name", sample("attention by hand"))
def test_dynamic_shapes(name):
    module, *inputs = MODULES[name](1)
    assert_like_eager(module.eval(), *inputs, dynamic=True)


def test_new_sizes_reuse_the_graph():
    def program(x, scale):
        halves = (x * x.shape[1] ** -0.5).view(x.shape[0], 2, -1).softmax(-1)
        return (halves[:, :, 1:-1] * scale + torch.arange(x.shape[0])[:, None, None]).flatten(1)

    compiled = Compiled(program, dynamic=True)
    for rows, columns, scale in ((3, 14, 2), (5, 40, 3), (17, 22, 7)):
        assert_like_eager(program, randn(rows, columns), scale, compiled=compiled)
    assert len(compiled.reports) == len(compiled.kernels) == 1


@pytest.mark.parametrize("trains", [False, True])
def test_attention_by_hand_is_one_launch_that_stores_no_scores(trains, monkeypatch):
    built, build = [], Cpu.build
    monkeypatch.setattr(Cpu, "build", lambda *args: built.append(build(*args)) or built[-1])
    q, k, v = (randn(2, 300 + trains, 3, 24, requires_grad=trains).transpose(1, 2) for _ in range(3))
    report = tkdsl.torch.explain(attention, q, k, v)
    assert len(report.kernels) == 1 and not report.left
    assert [len(executable.program.allocations) for executable in built] == [1]


def special(*shape):
    x = randn(shape)
    x.view(-1)[:6] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 2.5])
    return x


def integers(*shape, dtype=torch.int32):
    return torch.randint(-9, 9, shape).to(dtype)


def mutate(x, y):
    x[1:].mul_(2).add_(y)
    return x, x[0], y.t(), y.clone(), x.relu_() + 1


def alias(x):
    y = x.exp()
    return y, y.t(), y.split(2), y[:, None].expand(-1, 3, -1), y.t().contiguous(), y.t() * 2, y.sum()


def draw(x):
    noisy = F.dropout(x.sin(), 0.3) + 1
    return noisy * torch.rand_like(x) + x.cos() * randn(x.shape[1])


def roundabout(x):
    y = x * 2
    return y + y.lgamma(), y.sum(1, keepdim=True).digamma() * y


def masked_attention(q, k, v):
    mask = torch.arange(q.shape[2])[:, None] > torch.arange(k.shape[2])  # the first row sees nothing
    return F.scaled_dot_product_attention(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, is_causal=True)


CASES = {
    "special values": lambda: (
        lambda x: (x.sign(), x.relu(), x.clamp(max=1), x.round(), x.nan_to_num(), x.amax(1), x.argmin(0), x.isinf()),
        special(4, 5),
    ),
    "promotion": lambda: (
        lambda i, b, h: (
            i / 2 + b,
            i * 2.5 > h,
            b + b,
            (i + 300).byte() > 200,
            h * i,
            b.sum(),
            i.cumsum(0),
            ~b | (i < 0),
        ),
        integers(4, 5),
        integers(5) > 0,
        randn(4, 1).half(),
    ),
    "stores": lambda: (mutate, randn(3, 4), randn(2, 4)),
    "aliases": lambda: (alias, randn(5, 4)),
    "random numbers": lambda: (draw, randn(6, 7)),
    "a way round through torch": lambda: (roundabout, randn(6, 7)),
    "a sum of constants": lambda: (lambda x: (torch.ones(4, 3).sum(0), x.exp() + torch.arange(3).cumsum(0)), randn(3)),
    "what only torch has": lambda: (
        lambda x, empty: (torch.fft.fft(x + 1).abs() * 2, empty.softmax(0) + 1, F.gelu(x.double()), x // 0.3, x**1.7),
        randn(4, 6),
        randn(0, 3),
    ),
}
WIDER_CASES = {
    "composites": lambda: (
        lambda x, s: (torch.mv(x, x[0]).logit(), s.nansum(0), x.aminmax(dim=1), x.renorm(2, 0, 1)),
        randn(4, 5),
        special(4, 5),
    ),
    "weight norm": lambda: (
        lambda v, g: (torch._weight_norm(v, g, 0), torch._weight_norm(v.T, g.T, 1)),
        randn(4, 5),
        randn(4, 1),
    ),
    "channels last": lambda: (
        lambda x: (F.group_norm(x, 2).relu(), F.avg_pool2d(x.contiguous(), 5) + 1, F.instance_norm(x)),
        randn(2, 4, 5, 11).to(memory_format=torch.channels_last),
    ),
    "masked attention": lambda: (
        masked_attention,
        *(heads(1).transpose(1, 2).contiguous().transpose(1, 2) for _ in "qkv"),
    ),
    "scalars": lambda: (
        lambda x, s: (x * s + s.exp(), s.sum(), s.softmax(0), x.add(s, alpha=-2), 1 - x),
        randn(3),
        randn(()),
    ),
    "sizes of one": lambda: (
        lambda x: (F.group_norm(x, 1), x.var(0, correction=0), x.squeeze() * 2, x.mean((0, 2))),
        randn(1, 3, 1),
    ),
    "strided inputs": lambda: (
        lambda x: (x[::2, 1:].t() + 1, x.permute(1, 0)[1] * x[:, 0], x.unfold(1, 2, 2).sum(2)),
        randn(5, 6),
    ),
    "slices inside": lambda: (lambda x: (y := x.exp())[-3:, ::2] * y[1, -3:] + y[:3, :99][:, 1::2], randn(5, 6)),
    "reductions": lambda: (
        lambda x: (
            x.prod(1),
            x.any(0),
            x.all(),
            x.argmax(),
            x.sum((), dtype=torch.float64),
            torch.std_mean(x, 1),
            x.min(),
            x.norm(1),
        ),
        randn(4, 5),
    ),
    "products": lambda: (
        lambda a, b: (
            torch.baddbmm(a[0, :, :1], a, b, beta=2, alpha=0.5).relu(),
            torch.einsum("bij,bjk->ik", a, b) + 1,
        ),
        randn(2, 3, 4),
        randn(2, 4, 5),
    ),
    "losses": lambda: (
        lambda x, labels: (
            F.cross_entropy(x, labels, x[0].abs(), ignore_index=1, label_smoothing=0.1),
            F.nll_loss(x, labels, reduction="none"),
            F.binary_cross_entropy_with_logits(x, x.sigmoid(), reduction="sum"),
        ),
        randn(4, 5),
        torch.tensor([0, 1, 4, 2]),
    ),
    "pooling": lambda: (
        lambda x: (
            F.max_pool2d(x, 2, return_indices=True),
            F.max_pool2d(x, (3, 2), 1, 1, (2, 1)),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool2d(x, 7),
        ),
        special(1, 3, 7, 8),
    ),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.thorough) for name in WIDER_CASES)])
@pytest.mark.sampled(4)
def test_corners(name):
    assert assert_like_eager(*(CASES | WIDER_CASES)[name]()).kernels


def test_a_matmul_is_left_to_torch_only_if_that_repays_splitting_the_call(monkeypatch):
    def program(x, w):
        return F.linear(x, w.T, w[0]).relu(), x[None, :2, :9] @ x[None, :9, :3]

    monkeypatch.setattr("tkdsl.torch.backend.partition.placement.host_library_speed", lambda *_: 4)
    compiled = assert_like_eager(program, randn(300, 1100), randn(1100, 200) / 33)
    assert compiled.left == {"addmm"} and "addmm: torch is predicted to take" in str(compiled.reports[0])


def test_bfloat16():
    module = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16)).bfloat16()
    assert_like_eager(module, randn(5, 8).bfloat16(), tolerance=torch.finfo(torch.bfloat16).eps * 2)


def test_a_bad_label_is_refused_as_in_eager():
    with pytest.raises(IndexError):
        Compiled(F.cross_entropy)(randn(2, 3), torch.tensor([0, 3]))


def test_the_report_says_what_was_left_and_why():
    report = tkdsl.torch.explain(Lambda(lambda x: (x + 1).relu().lgamma()), randn(3, 4))
    reason = "the back end has no formula for this op"
    assert str(report) == f"kernels: 1\n  1 x add relu\nleft to torch: 1\n  1 x aten.lgamma: {reason}"
    with pytest.raises(Exception, match="no option 'tiles'"):
        torch.compile(torch.sin, backend="tkdsl", options={"tiles": 1})(randn(2))


@pytest.mark.parametrize("broken", ["tkdsl.backends.cpu.backend.Cpu.build", "tkdsl.torch.backend.rewrite"])
def test_what_does_not_compile_is_left_to_torch(broken, monkeypatch, caplog):
    def program(x):
        return (x.view(-1, 2).cos() - 0.123).sum(0)

    def refuse(*args):
        raise tk.CompileError("out of order")

    monkeypatch.setattr(broken, refuse)
    compiled, x = Compiled(program, dynamic=True), randn(3, 6)
    with caplog.at_level(logging.WARNING, "tkdsl.torch"):
        assert_close(compiled.run(x), program(x))
    assert "to torch" in caplog.text and "out of order" in str(compiled.reports[0])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["linear, relu", "group norm", "max pool", "masked cumsum", "attention by hand"])
def test_regions_compile_for_a_gpu(name, monkeypatch):
    monkeypatch.setenv("TKDSL_BACKEND", "sim")
    module, *inputs = (item.half() for item in MODULES[name](1))
    assert_like_eager(module, *inputs, tolerance=4 * torch.finfo(torch.float16).eps)
