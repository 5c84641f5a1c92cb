"""The gradient of every differentiable op."""

import numpy as np
import pytest
from fusion.tools import ONE_CORE, Fused, kernel_from, normal
from gradients.derived import Derived, assert_matches_differences, gradients
from support import require

import tkdsl as tk
from tkdsl.lowering.autodiff import NotDifferentiable

X, Y, W = (normal(*shape, dtype=np.float64, seed=seed) for seed, shape in enumerate([(6, 20), (6, 20), (20, 5)]))
PICKS = np.random.default_rng(0).integers(0, 6, 20)

LINES = [
    "return x * y - x / (y * y + 1) + (-x) % 0.7 + x % (abs(y) + 3)",
    "return abs(x) ** y + x**3 + 2**y + tk.sqrt(x * x + 1) + tk.rsqrt(abs(y) + 1)",
    "return tk.exp(x) + tk.exp2(y) + tk.expm1(x * y) + tk.log(abs(x)) + tk.log2(y * y) + tk.log1p(x * x)",
    "return tk.sin(x) * tk.cos(y) + tk.tanh(x) + tk.erf(y) + tk.floor(x) * y",
    "return tk.maximum(x, y) + tk.minimum(x, 0.3) + tk.where(x > y, x * x, y[0]) + tk.clip(y, -1, x[0, 0] ** 2)",
    "return tk.gelu(x) + tk.silu(y) + tk.softplus(x) + tk.sigmoid(y) + tk.relu(x)",
    "return x.sum(0), y.mean(), x.prod(1), (x * y).max(0), y.min(), x.var(1), x.argmax()",
    "return tk.softmax(x * y, 0), tk.log_softmax(y) @ w, tk.logsumexp(x, 1), tk.softmax(x) @ w",
    "return tk.exp(x - x.max(1, keepdims=True)).sum(1)",
    "return tk.softmax(tk.padded(x - x.max())[:, :24])",
    "z = y - y.max(1, keepdims=True); e = tk.exp(z) * (x > 0); return tk.where(e == 0, z, e / e.sum(1)[:, None])",
    "return x @ w, x[0] @ w, y @ x[1], tk.einsum('ij,kj,jl->ikl', x, y, w), tk.einsum('ii', x @ y.T)",
    "return x.reshape(3, 2, 20) @ w, x.T.reshape(-1), tk.repeat(y, 3, 0), tk.broadcast_to(x[0], (2, 20))",
    "return x[1:4, 3], tk.tanh(y)[:, ::3], x[::-1, 17:2:-2], (x @ w)[2:, :3]",
    "return tk.concatenate([x, y[:, :4] * 2], 1), tk.stack([x[:, ::2], -x[:, 1::2]], -1).reshape(6, 20)",
    "z = tk.tanh(x); s = y.reshape(2, 3, 20); return z[:, :7] @ w[:7], z[:, 7:15], s[0] * s[1]",
    "z = x - x.max(1, keepdims=True); return tk.log(tk.exp(z).sum(1)) - z[tk.arange(6), picks[:6]]",
    "return x[picks], tk.tanh(y)[picks, tk.arange(20)], y[picks[:, None], picks]",
    "return tk.take_along_axis(x * y, picks[:6, None], 1), tk.padded(x, 1.5)[tk.arange(9) - 2]",
    "return tk.padded(x)[:, tk.arange(30) // 2 * 3 - 4], tk.padded(y * y)[picks - 2]",
    "return tk.cumsum(x, 1) * y, tk.cumprod(y, 0), tk.scan(tk.maximum, x, 1, reverse=True)",
    "return tk.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (tk.tanh(x), y), 1)",
    "return tk.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (tk.tanh(x), y), 1, reverse=True)[1]",
    "return tk.topk(x * y, 3)[0], tk.topk(y, 20)[0]",
    "out = tk.zeros_like(x); out[1:] = y[:-1]; out[:, 3] = out[:, 4] * x[:, 0]; return out, out.sum(0)",
    "out = tk.zeros((6, 5), w.dtype); tk.atomic_add(out[picks], w * w); return out",
    "out = tk.empty_like(x); out[...] = x; out[tk.arange(3) * 2] = y[:3] ** 2; return tk.tanh(out)",
]


def program_of(line):
    return kernel_from(f"def program(x, y, w, picks):\n    {line}\n")


@pytest.mark.parametrize("line", LINES)
@pytest.mark.sampled(5)
def test_matches_differences_when_fused(line):
    with Fused(ONE_CORE).planning():
        assert_matches_differences(program_of(line), [X, Y, W, PICKS], stage="tile")


@pytest.mark.parametrize(
    ("program", "x", "want"),
    [
        (lambda x: x.max(), [1, 3, 3, 2], [0, 0.5, 0.5, 0]),
        (lambda x: (x * 3).min(), [1, 1, 1, 2], [1, 1, 1, 0]),
        (lambda x: tk.maximum(x, x[::-1]), [1, 5, 5, 2], [0, 1, 1, 2]),
        (lambda x: tk.relu(x) + abs(x), [-1, 0, 1], [-1, 0, 2]),
        (lambda x: x.prod(), [2, 0, 3], [0, 6, 0]),
        (lambda x: x.prod(), [2, 0, 0], [0, 0, 0]),
        (lambda x: tk.cumprod(x, 0), [2, 0, 3], [1, 8, 0]),
        (lambda x: x ** x[1], [3, 0], [0, np.log(3)]),
        (lambda x: tk.sigmoid(x) + tk.silu(x), [-200, 0, 200], [0, 0.75, 1]),
        (lambda x: tk.softplus(x), [-200, 0, 200], [0, 0.5, 1]),
        (lambda x: tk.logsumexp(x), [-np.inf, 1e4, 1e4], [0, 0.5, 0.5]),
    ],
)
def test_ties_zeros_and_overflows_go_as_in_torch(program, x, want):
    x = np.array(x, np.float32)
    (got,) = gradients(program, [x], [np.ones_like(tk.kernel(program).on("interpreter")(x))])
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_what_is_not_read_is_not_kept():
    gradient = Derived(lambda x, y, w: (x + 1) @ w, [X, Y, W]).gradient
    assert (gradient.saved, gradient.reads) == (0, (0, 2, 4))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("for m in tk.grid(tk.tiles(6)): y[m] = x[m]\n    return x", "updates `y` in place"),
        ("x[0] = y[1]\n    return x", "updates `x` in place"),
        ("out = tk.zeros(6); tk.atomic_max(out[picks], x[0]); return out", "atomic maximum"),
    ],
)
def test_refusals_are_located_and_name_the_remedy(lines, message):
    with pytest.raises(NotDifferentiable, match=message) as refusal:
        Derived(program_of(lines), [X.copy(), Y.copy(), W, PICKS])
    assert refusal.value.location.line == 2 and "@kernel.backward" in refusal.value.hint


def test_the_gradient_of_a_tf32x3_matmul_keeps_its_bits():
    torch = require("torch")
    a, b, cotangent = torch.randn(3, 24, 24, generator=torch.Generator().manual_seed(0))
    kernel_from("def program(x, w):\n    return tk.matmul(x, w, 'tf32x3')\n")(a.requires_grad_(), b).backward(cotangent)
    exact = cotangent.double() @ b.double().T
    assert (a.grad - exact).abs().max() < 1e-6 * exact.abs().max()
