"""Kernels with loops train under autograd."""

import demo
import gated_delta_net
import mamba2_ssd
import pytest
import torch
from gradients import loop_programs
from torch.autograd import gradgradcheck

import tkdsl as tk


def delta_rule_by_token(q, k, v, decay, beta):
    state, out = 0 * k[:, :, 0, :, None] * v[:, :, 0, None], []
    for t in range(q.shape[2]):
        state = state * decay[:, :, t, None, None].exp()
        error = v[:, :, t] - (k[:, :, t, :, None] * state).sum(-2)
        state = state + k[:, :, t, :, None] * (beta[:, :, t, None] * error)[:, :, None]
        out.append((q[:, :, t, :, None] * state).sum(-2))
    return torch.stack(out, 2)


def ssd_by_token(x, dt, a, b, c):
    state, out = 0, []
    for t in range(x.shape[1]):
        drive = (dt[:, t, :, None] * x[:, t])[:, :, None]
        state = (dt[:, t] * a).exp()[:, :, None, None] * state + b[:, t, None, :, None] * drive
        out.append((c[:, t, None, :, None] * state).sum(-2))
    return torch.stack(out, 1)


@pytest.mark.parametrize(
    "backend", ["interpreter", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("cpu", "sim"))]
)
@pytest.mark.parametrize(
    ("example", "by_token"), [(gated_delta_net, delta_rule_by_token), (mamba2_ssd, ssd_by_token)], ids=["delta", "ssd"]
)
def test_a_chunked_model_has_the_gradient_of_its_recurrence(example, by_token, backend):
    narrow = [torch.from_numpy(x).requires_grad_() for x in example.inputs(demo.Draw())]
    wide = [x.detach().double().requires_grad_() for x in narrow]
    out = getattr(example, example.__name__).on(backend)(*narrow)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    expected = torch.autograd.grad(by_token(*wide), wide, weights.double())
    for got, want in zip(torch.autograd.grad(out, narrow, weights), expected):
        assert (got - want).abs().max() <= demo.TOLERANCE * want.abs().max()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        "recurrence_of_launches",
        "recurrence_in_a_grid",
        "chunks_with_a_state",
        "gathers_and_atomics",
        "branches",
        "matmul_with_pinned_tiles",
    ],
)
def test_second_derivatives(name):
    kernel, numbers = tk.kernel(getattr(loop_programs, name)).on("interpreter"), torch.Generator().manual_seed(0)
    shapes, picks = [(6, 20), (6, 20), (20, 5)], torch.arange(20) % 6
    leaves = [torch.randn(shape, dtype=torch.float64, generator=numbers).requires_grad_() for shape in shapes]
    assert gradgradcheck(lambda *arrays: kernel(*arrays, picks), leaves, fast_mode=True)
