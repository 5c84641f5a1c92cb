"""`torch.vmap` of a kernel, against Python loops. The transformation itself is tested in tests/vmap."""

import pytest
import torch
from support import thorough
from torch.func import grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import tkdsl as tk
import tkdsl.torch
from tkdsl.torch.operators import call_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TKDSL_BACKEND", "interpreter")


@tk.kernel
def layer(x, w, scale=1.0):
    return tk.tanh(x @ w) * scale


def reference(x, w, scale=1.0):
    return torch.tanh(x @ w) * scale


@tk.kernel
def recurrence(x, w):
    out = tk.empty_like(x)
    for d in tk.grid(tk.tiles(x.shape[1])):
        state = tk.zeros(d)
        for t in range(len(x)):
            state = tk.tanh(w[d] * state + x[t, d])
            out[t, d] = state
    return out


@tk.kernel
def rounded(x, w, *, slope=1):
    return tk.round(x * w), (x > 0).sum()


@rounded.backward
def straight_through(grads, outputs, x, w, *, slope):
    return slope * grads[0] * w, slope * grads[0] * x


def looped(function, *args):
    """Over the first argument."""
    return torch.stack([function(item, *args[1:]) for item in args[0]])


def calls_in(function, *args):
    return [found for node in make_fx(function)(*args).graph.nodes if (found := call_of(node))]


def test_a_batch_is_one_call_on_the_arguments_as_they_are():
    x, w = torch.randn(3, 5), torch.randn(3, 4)
    mapped = vmap(lambda x, w: layer(x, w, 0.5), (1, None), 1)
    assert_close(mapped(x, w), reference(x.T, w, 0.5).T)
    ((_, args, _),) = calls_in(mapped, x, w)
    assert [node.op for node in args[:2]] == ["placeholder"] * 2


def test_nested_maps_and_batched_scalars():
    x, w, scale = torch.randn(5, 3), torch.randn(3, 2, 4), torch.randn(5)

    def nested(function):
        return vmap(vmap(function, (0, None, 0)), (None, 1, None))(x, w, scale)

    assert_close(nested(layer), nested(reference))


def test_a_result_that_no_item_changes_stays_unbatched():
    kernel, x, w = tk.kernel(lambda x, w: (x * w, w.sum())), torch.randn(5, 3), torch.randn(3)
    assert_close(vmap(kernel, (0, None), (0, None))(x, w), (x * w, w.sum()))
    assert_close(vmap(lambda x: x + kernel(w, w)[1])(x), x + w.sum())


@pytest.mark.parametrize("kernel, shapes", [(layer, [(4, 3), (3, 2)]), thorough(recurrence, [(4, 5, 3), (3,)])])
def test_gradients_inside_and_outside_a_map(kernel, shapes):
    x, w = (torch.randn(shape, requires_grad=True) for shape in shapes)

    def loss(x, w):
        return kernel(x, w).square().sum()

    expected = torch.autograd.grad(looped(loss, x, w).sum(), (x, w))
    assert_close(torch.autograd.grad(vmap(loss, (0, None))(x, w).sum(), (x, w)), expected)
    assert_close(grad(lambda *args: vmap(loss, (0, None))(*args).sum(), (0, 1))(x, w), expected)
    assert_close(vmap(grad(loss, 1), (0, None))(x, w), looped(grad(loss, 1), x, w))


def test_jacobians_and_a_gradient_of_per_sample_gradients():
    x, w = torch.randn(4, 3), torch.randn(3, 2)
    assert_close(jacrev(layer, (0, 1))(x, w), jacrev(reference, (0, 1))(x, w))

    def penalty(function):
        each = vmap(grad(lambda x, w: function(x, w).sum(), 1), (0, None))
        return grad(lambda x: each(x, w).square().sum())(x)

    assert_close(penalty(layer), penalty(reference))


def test_a_hessian_needs_reverse_mode_twice():
    x, w = torch.randn(3), torch.randn(3, 2)
    with pytest.raises(tk.ArgumentError, match=r"(?s)no forward-mode derivative.*jacrev"):
        torch.func.hessian(lambda x: layer(x, w).sum())(x)


def test_a_supplied_backward_is_mapped():
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(3, requires_grad=True)

    def loss(x, w):
        return rounded(x, w, slope=2)[0].sum()

    vmap(loss, (1, None))(x, w).sum().backward()
    assert_close((x.grad, w.grad), (2 * w[:, None].expand(3, 4), 2 * x.sum(1)))
    assert_close(vmap(grad(loss, 1), (1, None))(x, w), 2 * x.T)


def test_stores_reach_each_item():
    @tk.kernel
    def accumulate(total, x):
        total += x

    total, x = torch.ones(3, 4), torch.randn(3)
    vmap(lambda total: accumulate(total, x) or total, 1)(total)
    assert_close(total, 1 + x[:, None].expand(3, 4))
    assert total._version > 0
    with pytest.raises(tk.ArgumentError, match=r"(?s)writes `total`, which all the items.*total \+= x"):
        vmap(lambda item: accumulate(x, item) or item, 1)(total)
    square = torch.ones(3, 3)
    with pytest.raises(tk.ArgumentError, match="in another way"):
        vmap(lambda a, b: accumulate(a, b) or a, (0, 1))(square, square)


def test_lists_are_mapped_member_by_member():
    kernel = tk.kernel(lambda xs: [x / x.sum() for x in xs])
    xs = [torch.rand(4, 3), torch.rand(4, 5)]
    assert_close(vmap(kernel)(xs), [x / x.sum(1, keepdim=True) for x in xs])


@pytest.mark.thorough
def test_graphs_are_mapped_and_maps_are_compiled():
    x, w = torch.randn(4, 3, requires_grad=True), torch.randn(3, 2)
    expected = reference(x, w)
    graph = make_fx(lambda x, w: layer(x, w))(x[0].detach(), w)
    compiled = torch.compile(vmap(lambda x, w: layer(x, w), (0, None)), backend="aot_eager", fullgraph=True)
    for found in (vmap(graph, (0, None))(x, w), compiled(x, w)):
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (found, expected)))
