"""Lists of tensors, under autograd and `torch.compile`."""

import adamw
import pytest
import torch
from lists import kernels

import tkdsl as tk

SHAPES = [(5, 8), (3,), (2, 3, 4)]


def parameters():
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]


def step_of(function):
    ours, theirs = parameters(), parameters()
    optimizer = torch.optim.AdamW(theirs, lr=0.1)
    means, squares = ([torch.zeros_like(p) for p in ours] for _ in range(2))
    for step in (1, 2, 3):
        for p in theirs:
            p.grad = torch.randn_like(p)
        optimizer.step()
        function(ours, [p.grad for p in theirs], means, squares, 0.1, step)
    torch.testing.assert_close(ours, theirs)
    assert not any(x.requires_grad for x in means + squares)


@pytest.mark.thorough
def test_a_step_agrees_with_torchs_optimizer():
    step_of(adamw.adamw)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_step_agrees_too(backend):
    step_of(torch.compile(torch.no_grad()(lambda *args: adamw.adamw(*args)), backend=backend, fullgraph=True))


def test_a_step_outdates_a_backward_pass_and_gives_no_gradient():
    params = parameters()
    loss = (params[1] * params[1]).sum()
    norm = tk.kernel(kernels.clipped_step)(params, [torch.ones_like(p) for p in params], 0.1, 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(tk.CompileError, match="has no gradient"):
        norm.backward()


def normalised(xs, scale):
    total = sum((x * x).sum() for x in xs)
    return [x * scale / total for x in xs], total


@pytest.mark.thorough
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_flow_through_lists(is_compiled):
    kernel = tk.kernel(normalised)
    compiled = torch.compile(lambda *args: kernel(*args), backend="aot_eager", fullgraph=True)

    def gradients(function):
        xs, scale = parameters(), torch.tensor(2.0, requires_grad=True)
        ys, total = function(xs, scale)
        return torch.autograd.grad(total + sum(y.sin().sum() for y in ys), [*xs, scale])

    torch.testing.assert_close(gradients(compiled if is_compiled else kernel), gradients(normalised))


def filling_arrays(xs, scale, *, lib=tk):
    sums, shares = lib.zeros(len(xs)) + scale, [x * x for x in xs]
    for i, x in enumerate(xs):
        sums[i] += x.sum()
    for share in shares:
        share.reshape(-1)[0] = sums.max()
    return shares, sums


@pytest.mark.parametrize("on", ["interpreter", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_gradients_flow_through_arrays_that_loops_over_lists_fill(on):
    def gradients(function):
        xs, scale = parameters(), torch.tensor(2.0, requires_grad=True)
        ys, sums = function(xs, scale)
        return ys, torch.autograd.grad(sums.sin().sum() + sum(y.sin().sum() for y in ys), [*xs, scale])

    want = gradients(lambda *args: filling_arrays(*args, lib=torch))
    torch.testing.assert_close(gradients(tk.kernel(filling_arrays).on(on)), want, atol=1e-4, rtol=1e-4)


@pytest.mark.thorough
def test_a_call_without_gradients_is_one_node_of_a_graph():
    kernel, graphs, xs = tk.kernel(normalised), [], [p.detach() for p in parameters()]
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    compiled = torch.compile(lambda xs: kernel(xs, 2.0), backend=backend, fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(xs), normalised(xs, 2.0))
    assert sum("tkdsl" in str(node.target) for node in graphs[0].graph.nodes) == 1
    ys, _ = kernel([x.to("meta") for x in xs], 2.0)
    assert [(y.shape, y.is_meta) for y in ys] == [(shape, True) for shape in SHAPES]
