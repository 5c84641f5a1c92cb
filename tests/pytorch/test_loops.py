"""Kernels with loops train under autograd."""

import demo
import gated_delta_net
import mamba2_ssd
import pytest
import torch
from gradients import loop_programs
from torch.autograd import gradgradcheck

import tkdsl as tk


@tk.kernel
def delta_rule(q, k, v, decay, beta):
    """The example, with the default solve."""
    out, narrow = tk.empty_like(v), q.dtype
    for b, h, e in tk.grid(q.shape[0], q.shape[1], tk.tiles(v.shape[3])):
        state = tk.zeros((q.shape[3], e), decay.dtype)
        for c in tk.tiles(q.shape[2], size=64):
            keys, queries, rate, i = k[b, h, c], q[b, h, c], beta[b, h, c][:, None], c.index
            so_far, total, before = decay[b, h, c].cumsum(axis=0), decay[b, h, c].sum(), state.astype(narrow)
            fade = tk.exp(tk.where(i[:, None] >= i, so_far[:, None] - so_far, -tk.inf))
            from_start = tk.exp(so_far)[:, None]
            errors = rate * (v[b, h, c, e] - from_start * (keys @ before))
            overlaps = keys @ keys.T * rate * fade
            updates = tk.solve_triangular(overlaps, errors, lower=True, unit_diagonal=True)
            within = (queries @ keys.T * fade).astype(narrow) @ updates.astype(narrow)
            out[b, h, c, e] = from_start * (queries @ before) + within
            state = state * tk.exp(total) + keys.T @ (updates * tk.exp(total - so_far)[:, None]).astype(narrow)
    return out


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
    ("kernel", "example", "by_token"),
    [
        (gated_delta_net.gated_delta_net, gated_delta_net, delta_rule_by_token),
        (delta_rule, gated_delta_net, delta_rule_by_token),
        (mamba2_ssd.mamba2_ssd, mamba2_ssd, ssd_by_token),
    ],
    ids=["delta", "delta_by_substitution", "ssd"],
)
@pytest.mark.sampled(1)
def test_a_chunked_model_has_the_gradient_of_its_recurrence(kernel, example, by_token, backend):
    narrow = [torch.from_numpy(x).requires_grad_() for x in example.inputs(demo.Draw())]
    wide = [x.detach().double().requires_grad_() for x in narrow]
    out = kernel.on(backend)(*narrow)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    expected = torch.autograd.grad(by_token(*wide), wide, weights.double())
    for got, want in zip(torch.autograd.grad(out, narrow, weights), expected):
        assert (got - want).abs().max() <= demo.TOLERANCE * want.abs().max()


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*spills")
def test_the_delta_rule_trains_on_tensor_cores_with_one_state_for_each_chunk():
    signature = "bf16[B=4, H=16, N=4096, 128], bf16[B, H, N, 128], bf16[B, H, N, 128], f32[B, H, N], f32[B, H, N]"
    forward, backward = (delta_rule.compile(signature, "sm_90a", gradient=x).report.to_dict() for x in (False, True))
    assert backward["temporary_bytes"] <= 4 * 16 * (4096 // 64) * 128 * 128 * 4
    assert not any("scalar" in launch["schedule"]["products"] for launch in backward["launches"])
    flops = [sum(launch["predicted"]["flops"] for launch in report["launches"]) for report in (forward, backward)]
    assert flops[1] <= 3.5 * flops[0]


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
