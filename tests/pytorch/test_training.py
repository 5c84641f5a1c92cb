"""A small transformer learns as it does in plain torch, whether its layers are kernels or it is compiled."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from attention import attention
from support import require
from torch.nn import functional as F
from torch.testing import assert_close

import tkdsl as tk

WIDTH, HEADS, WORDS = 32, 2, 50


@tk.kernel
def layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) * tk.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain


@tk.kernel
def swiglu(x, gate, up):
    return tk.silu(x @ gate) * (x @ up)


@tk.kernel
def linear_cross_entropy(x, weight, labels):
    logits = x @ weight.T
    return (tk.logsumexp(logits, 1) - tk.take_along_axis(logits, labels[:, None], 1)[:, 0]).mean()


KERNELS = SimpleNamespace(
    norm=layer_norm, swiglu=swiglu, loss=linear_cross_entropy, attend=lambda *x: attention(*x, causal=True)
)
PLAIN = SimpleNamespace(
    norm=lambda x, gain: F.layer_norm(x, gain.shape, gain),
    swiglu=lambda x, gate, up: F.silu(x @ gate) * (x @ up),
    loss=lambda x, weight, labels: F.cross_entropy(x @ weight.T, labels),
    attend=lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
)


def loss_of(layers, tokens, words, gains, *weights):
    x = words[tokens[:, :-1]]
    for gain, (project, mix, gate, up, down) in zip(gains, (weights[:5], weights[5:])):
        heads = (layers.norm(x, gain[0] + 1) @ project).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + layers.attend(*heads).transpose(1, 2).flatten(2) @ mix
        x = x + layers.swiglu(layers.norm(x, gain[1] + 1), gate, up) @ down
    return layers.loss(x.flatten(0, 1), words, tokens[:, 1:].flatten())


def curve(layers, loss_of=loss_of):
    """At a higher rate training diverges, and rounding errors grow until torch no longer agrees with itself."""
    torch.manual_seed(0)
    layer = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)]
    weights = [(torch.randn(shape) / 8).requires_grad_() for shape in [(WORDS, WIDTH), (2, 2, WIDTH), *layer, *layer]]
    optimiser, losses = torch.optim.SGD(weights, lr=0.04, momentum=0.9), []
    for _ in range(40):
        loss = loss_of(layers, (torch.randint(WORDS, (4, 1)) + 3 * torch.arange(20)) % WORDS, *weights)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "layers, compiles",
    [(KERNELS, False), *(pytest.param(layers, True, marks=pytest.mark.thorough) for layers in (KERNELS, PLAIN))],
    ids=["kernels", "kernels, compiled", "torch, compiled"],
)
@pytest.mark.thorough
def test_the_loss_curve_is_torchs(layers, compiles):
    expected = curve(PLAIN)
    assert expected[-1] < expected[0] / 2
    found = curve(layers, torch.compile(loss_of, backend="tkdsl", fullgraph=True) if compiles else loss_of)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


OPTIMISERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01, foreach=True),
    "Adam, one tensor at a time": lambda weights: torch.optim.Adam(weights, 0.01, amsgrad=True, foreach=False),
    "AdamW, with a tensor for its rate": lambda weights: torch.optim.AdamW(weights, torch.tensor(0.01), foreach=False),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.1, nesterov=True, foreach=True),
}


@pytest.mark.parametrize(
    "name", ["AdamW", *(pytest.param(x, marks=pytest.mark.thorough) for x in list(OPTIMISERS)[1:])]
)
def test_a_compiled_optimiser_steps_as_eager_does(name):
    def trained(reports=None):
        torch.manual_seed(0)
        weights = [torch.randn(shape, requires_grad=True) for shape in ((70, 3), (90,))]
        optimiser = OPTIMISERS[name](weights)

        def update():
            torch.nn.utils.clip_grad_norm_(weights, 10.0, foreach=True)
            optimiser.step()

        if reports is not None:
            update = torch.compile(update, backend="tkdsl", options={"report": reports.append})
        for scale in (1.0, 0.1, 3.0):
            for weight in weights:
                weight.grad = torch.randn_like(weight) * scale
            update()
        return weights

    assert_close(trained(reports := []), trained())
    assert reports and not any(report.left for report in reports)


@pytest.mark.thorough
def test_a_compiled_llama_has_eagers_loss_curve(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    require("transformers")
    benchmark, reports = require("llama_training"), []

    def losses(backend=None, **options):
        model, data = benchmark.llama(layers=1, width=32, words=WORDS), benchmark.batches(WORDS, tokens=20)
        step = benchmark.trainer(model, data, backend, rate=0.01, **options)
        return [step() for _ in range(30)]

    expected = losses()
    assert expected[-1] < expected[0] / 2
    assert_close(losses("tkdsl", options={"report": reports.append}), expected, rtol=1e-4, atol=1e-5)
    assert [(report.calls, report.left.total()) for report in reports] == [(1, 0)] * len(reports)
