"""Gradients through kernels: derived, supplied, or refused."""

import numpy as np
import pytest
import torch
from attention import attention
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tkdsl as tk


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def gradients(function, *args):
    result = function(*args)
    weights = torch.linspace(-1, 1, result.numel()).view(result.shape)
    return result, torch.autograd.grad(result, [x for x in args if getattr(x, "requires_grad", False)], weights)


def traced(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


EAGER_AND_TRACED = pytest.mark.parametrize("run", [lambda function: function, traced], ids=["eager", "traced"])


@tk.kernel
def norm(x, absent, gain, eps, *, power=2):
    scale = tk.rsqrt((x**power).mean(-1, keepdims=True) + eps)
    return x * scale * gain, x.argmax(-1), scale


def tiled_square(x, *, factor=1):
    out = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        out[t] = x[t] * x[t] * factor
    return out


@tk.kernel
def accumulate(total, x):
    total += x


def test_attention_on_views_matches_torch():
    def split(function):
        return lambda packed: function(*packed.permute(2, 0, 3, 1, 4))

    (packed,) = leaves((2, 70, 3, 2, 16))
    ours = gradients(split(lambda *x: attention(*x, causal=True)), packed)
    assert_close(ours, gradients(split(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)), packed))


def test_first_and_second_derivatives_of_several_results():
    kernel, args = norm.on("interpreter"), leaves((3, 4), 4, dtype=torch.float64)
    assert gradcheck(lambda x, gain: kernel(x, None, gain, np.float32(0.5))[::2], args)
    assert gradgradcheck(lambda x, gain: kernel(x, None, gain, 0.5, power=4)[::2], args)
    assert [y.requires_grad for y in kernel(args[0].detach(), None, args[1], 0.5)] == [True, False, True]


def test_a_second_derivative_through_saved_statistics():
    assert gradgradcheck(attention.on("interpreter"), leaves((3, 2), (4, 2), (4, 2), dtype=torch.float64))


def test_gradients_under_torch_compile_with_new_sizes():
    def program(x, gain):
        return norm.on("interpreter")(x.sin(), None, gain, 0.5)[0].cos()

    def reference(x, gain):
        return F.rms_norm(x.sin(), gain.shape, gain, 0.5).cos()

    compiled = traced(program, dynamic=True)
    for shape, stance in (((3, 5), "default"), ((4, 9), "fail_on_recompile")):
        args = leaves(shape, shape[1])
        with torch.compiler.set_stance(stance):
            assert_close(gradients(compiled, *args), gradients(reference, *args))


def test_torch_func_and_checkpoints_see_the_gradient():
    kernel, (x,) = tk.kernel(lambda x: tk.sin(x).sum()).on("interpreter"), leaves((3, 2))
    assert_close(torch.func.grad(kernel)(x), x.cos())
    assert_close(torch.func.vmap(torch.func.grad(kernel))(x), x.cos())
    assert_close(torch.autograd.grad(checkpoint(kernel, x, use_reentrant=False), x)[0], x.cos())


def test_second_derivatives_hold_where_a_cotangent_is_zero():
    kernel, (x,) = tk.kernel(lambda x: tk.exp(x) + tk.exp2(x) + tk.expm1(x)).on("interpreter"), leaves(3)
    jvp = torch.autograd.functional.jvp  # which differentiates the gradient by a cotangent of zeros
    assert_close(jvp(kernel, x, x), jvp(lambda x: x.exp() + x.exp2() + x.expm1(), x, x))


@pytest.mark.parametrize("x", [[2.0, 0.0, 3.0], [0.0, 0.0, 3.0]])
def test_a_product_has_second_derivatives_at_zeros(x):
    kernel, hessian = tk.kernel(lambda x: x.prod()).on("interpreter"), torch.autograd.functional.hessian
    assert_close(hessian(kernel, torch.tensor(x)), hessian(torch.prod, torch.tensor(x)))


def test_cotangents_may_come_in_a_batch():
    kernel, (x,) = tk.kernel(lambda x: tk.sin(x)).on("interpreter"), leaves(3)
    assert_close(torch.autograd.functional.jacobian(kernel, x, vectorize=True), x.cos().diag())


def test_a_result_that_the_backward_does_not_read_may_be_changed():
    (x,) = leaves(3)
    tk.kernel(lambda x: x * x).on("interpreter")(x).mul_(2).sum().backward()
    assert_close(x.grad, 4 * x)


@EAGER_AND_TRACED
def test_a_grid_has_a_gradient(run):
    kernel, (x,) = tk.kernel(tiled_square), leaves(5)
    run(kernel)(x).sum().backward()
    assert_close(x.grad, 2 * x)


@EAGER_AND_TRACED
def test_an_atomic_maximum_needs_a_backward(run):
    def program(x):
        out = tk.zeros_like(x)
        tk.atomic_max(out[:], x * x)
        return out

    kernel, (x,) = tk.kernel(program), leaves(5)
    result = run(kernel)(x)
    assert_close(result, x * x)
    with pytest.raises(tk.CompileError, match=r"(?s)test_autograd.py.*tk.atomic_max.*backward"):
        result.sum().backward()


@EAGER_AND_TRACED
def test_a_supplied_backward_gets_outputs_arguments_and_constants(run):
    kernel, (x,) = tk.kernel(tiled_square), leaves(5)
    bound = kernel.on("interpreter")

    @kernel.backward
    def rule(grads, outputs, x, *, factor):
        return grads * outputs + factor * x

    result = run(bound)(x, factor=3)
    result.backward(torch.full_like(x, 2))
    assert_close(x.grad, 2 * result + 3 * x)


def test_a_supplied_backward_may_be_a_kernel_and_is_differentiable():
    kernel = tk.kernel(tiled_square).on("interpreter")
    kernel.backward(tk.kernel(lambda grads, outputs, x: 2 * grads * x).on("interpreter"))
    assert gradgradcheck(kernel, leaves(3, dtype=torch.float64))


def test_a_supplied_backward_of_several_results_gets_tuples():
    kernel, (x,) = tk.kernel(lambda x, n: (x * n, x + 1)).on("interpreter"), leaves(3)
    kernel.backward(lambda grads, outputs, x, n: (grads[0] * n + grads[1], None))
    kernel(x, 5)[0].sum().backward()
    assert x.grad.tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    "gives, problem",
    [(None, "0 gradients for 1"), (torch.ones(2), r"\[2\] for `x`, which is \[5\]"), ((1.0,), "float")],
)
def test_a_wrong_backward_is_named(gives, problem):
    kernel = tk.kernel(tiled_square).on("interpreter")
    kernel.backward(lambda grads, outputs, x: gives)
    with pytest.raises(tk.ArgumentError, match=f"backward of `tiled_square`.*{problem}"):
        kernel(*leaves(5)).sum().backward()


@EAGER_AND_TRACED
@pytest.mark.parametrize("start", [torch.ones_like, torch.sin])
def test_what_a_kernel_overwrote_has_no_gradient(run, start):
    def program(x):
        total = start(x)
        accumulate(total[1:], x[1:])
        return total * 2

    (x,) = leaves(4)
    result = run(program)(x)
    assert_close(result[1:], (start(x) + x)[1:] * 2)
    with pytest.raises(tk.CompileError, match="`total` has no gradient after `accumulate`"):
        result.sum().backward()


def test_an_optimisers_step_stays_out_of_the_graph():
    @tk.kernel
    def step(weight, momentum):
        momentum += weight
        weight -= momentum

    (weight,), momentum = leaves(3), torch.ones(3)
    step.on("interpreter")(weight, momentum)
    assert_close(weight, -torch.ones(3))
    assert weight.is_leaf and not momentum.requires_grad


def test_forward_mode_is_refused():
    kernel, x = tk.kernel(lambda x: x + 1), torch.ones(3)
    kernel(x)
    with forward_ad.dual_level(), pytest.raises(tk.ArgumentError, match="forward-mode"):
        kernel(forward_ad.make_dual(x, x))


def test_an_activation_overwritten_beside_a_parameter_has_no_gradient():
    @tk.kernel
    def step(parameter, activation):
        parameter[...] = parameter - activation
        activation[...] = 0

    x = torch.ones(3, requires_grad=True)
    step.on("interpreter")(torch.ones(3, requires_grad=True), activation := x * 2)
    with pytest.raises(tk.CompileError, match="`activation` has no gradient"):
        activation.sum().backward()
