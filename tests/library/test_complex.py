"""complex64, against NumPy and torch."""

import warnings

import numpy as np
import pytest
from frontend.kit import refusal, run, underlined
from fusion.tools import kernel_from, normal
from support import require, thorough

import tkdsl as tk


def numbers(*shape, seed=0):
    return normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)


def assert_close(got, want):
    """To within a share of each number's magnitude, since one part may cancel."""
    want = np.asarray(want)
    assert got.dtype == {"c": np.complex64, "f": np.float32}.get(want.dtype.kind, want.dtype)
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=1e-6 * np.abs(want).max(initial=0))


def both(line):
    """The kernel, and the same function in NumPy or torch."""
    kernel = kernel_from(f"def program(z, w, x):\n    return {line}\n")
    return kernel, lambda library, z, w, x: eval(line, {"tk": library, "z": z, "w": w, "x": x})


ARITHMETIC = "z + w * x - 2, z / w, 1j * x / z, -z / x, z**3 + w**-2, z**w, (1 + 2j) * z.conj(), abs(z), tk.angle(w)"
FUNCTIONS = "[f(z) for f in (tk.exp, tk.expm1, tk.log, tk.log1p, tk.log2, tk.sqrt, tk.sin, tk.cosh, tk.tanh, tk.tan)]"
REDUCTIONS = "z.sum(0), z.mean(), z.var(1), z.cumsum(1), z[:, :5].cumprod(1), w[:4].prod(0), z @ w.T, z.real @ w.T"
MOVES = "tk.where(x > 0, z, 1), z.T[::2], z[[2, 0], 1:], tk.concatenate([z, x]).reshape(-1), tk.tile(w, (1, 2)), z.imag"


@pytest.mark.parametrize("backend", ["interpreter", thorough("cpu"), thorough("sim")])
@pytest.mark.parametrize(
    "line", [ARITHMETIC, FUNCTIONS, REDUCTIONS, MOVES, "z == w, z != z.round(), tk.sign(z), tk.einsum('ij,kj', z, x)"]
)
def test_agrees_with_numpy(line, backend):
    kernel, function = both(line)
    arguments = numbers(6, 20), numbers(20, 6, seed=1).T, normal(6, 20, seed=2)
    for got, want in zip(kernel.on(backend)(*arguments), function(np, *arguments), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", "abs angle sqrt log log1p exp expm1 tanh reciprocal isnan isinf isfinite".split())  # noqa: SIM905
def test_hard_values(name):
    sizes = np.float32([0, 1e-30, 1e-4, 1, 1.0001, 3, 50, 1e30] + [np.inf, np.nan] * name.startswith(("is", "a")))
    z = np.empty((2 * len(sizes),) * 2, np.complex64)
    z.real, z.imag = np.meshgrid([*sizes, *-sizes], [*sizes, *-sizes])
    with warnings.catch_warnings(action="ignore"):
        got, want = run(lambda z: getattr(tk, name)(z), z), getattr(np, name)(z.astype(np.complex128))
        is_finite = np.isfinite(want.astype(got.dtype))
    least = 1e-16 if name == "log1p" else 1e-37  # NumPy adds the 1
    np.testing.assert_array_equal(np.isfinite(got), is_finite)
    np.testing.assert_allclose(got[is_finite], want[is_finite], rtol=1e-5, atol=least)


def oscillators(z, poles, gain, state):
    out = tk.full(z.shape, 1j)
    for rows in tk.grid(tk.tiles(len(z))):
        h = tk.zeros((rows,), tk.complex64)
        for t in range(1, z.shape[1]):
            h = h * poles[rows] + z[rows, t] if t % 3 else h.conj()
            out[rows, t] = gain * h
        state[rows] += h
    total = 0.0
    for i in range(len(z)):
        total += z.real[i, 0] * poles[i]
    return out, total


@pytest.mark.parametrize("backend, stage", [("interpreter", "tile"), ("cpu", None), thorough("sim", None)])
def test_loops_stores_and_scalars(backend, stage):
    z, poles, state = numbers(37, 8), numbers(37) / 2, numbers(74, seed=1)[::2]
    h, want, before = 0, np.full(z.shape, 1j), state.copy()
    for t in range(1, 8):
        h = h * poles + z[:, t] if t % 3 else h.conj()
        want[:, t] = (2 - 1j) * h
    kernel = tk.kernel(oscillators).on(backend, stage=stage)
    for _ in range(2):  # the second call may take the fast path
        state[...] = before
        results = (*kernel(z, poles, np.complex64(2 - 1j), state), state)
        for got, expected in zip(results, (want, z.real[:, 0] @ poles, before + h), strict=True):
            assert_close(got, expected)


def test_a_recurrence_is_a_scan():
    def recurrence(a, b):
        return tk.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b), axis=0)[1]

    a, b, h = numbers(9) / 2, normal(9), 0
    assert_close(run(recurrence, a, b), [h := h * p + q for p, q in zip(a, b)])


def test_python_numbers_and_printing(capsys):
    def shown(x, scale):
        assert abs(scale) < 3
        print(complex(x[0], -x[1]) * scale)
        return tk.padded(x * scale, 1j)[1:3]

    assert tk.kernel(shown)(np.float32([1, 2]), 2j).tolist() == [4j, 1j]
    assert capsys.readouterr().out == "4 + 2j\n"
    assert "abs(scale) < 3" in refusal(shown, np.float32([1, 2]), 4j, error=tk.ArgumentError).message


@pytest.mark.parametrize("backend", ["interpreter", thorough("cpu"), thorough("sim")])
@pytest.mark.parametrize(
    "line",
    [
        ARITHMETIC,
        "tk.exp(z) * tk.log(w) + tk.sqrt(z) + tk.tanh(w), z.sum(0) @ w.T, z.cumsum(1), z[:, :5].cumprod(1)",
        MOVES,
        "tk.fft.irfft(tk.fft.rfft(x, 32) * tk.fft.fft(z, 32)[:, :17]), tk.fft.ifft(w[:4], None, 0, 'ortho')",
    ],
)
@pytest.mark.sampled(2)
def test_gradients_are_torchs(line, backend):
    torch, (kernel, function) = require("torch"), both(line)
    arrays = numbers(6, 20), numbers(6, 20, seed=1), normal(6, 20, seed=2)
    tensors = [torch.from_numpy(array).requires_grad_() for array in arrays]
    ours, theirs = kernel.on(backend)(*tensors), function(torch, *tensors)
    weights = [torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0)).conj() for y in theirs]
    found, wanted = (torch.autograd.grad(y, tensors, weights, materialize_grads=True) for y in (ours, theirs))
    for got, want in zip((*ours, *found), (*theirs, *wanted), strict=True):
        assert_close(got.detach().numpy(), want.detach().resolve_conj().numpy())


def test_the_sign_of_zero_has_no_slope():
    z = require("torch").from_numpy(np.zeros(2, np.complex64)).requires_grad_()
    tk.kernel(lambda z: tk.sign(z).real.sum()).on("interpreter")(z).backward()
    assert z.grad.tolist() == [0, 0]


def test_a_gradient_goes_through_a_loop_and_stops_where_it_is_told():
    def recurrence(z, poles, xp=None):
        h = z[0] * 0
        for t in range(len(z)):
            h = h * poles + z[t] * (z[t].detach() if xp else tk.stop_gradient(z[t]))
        return abs(h).sum()

    torch = require("torch")
    tensors = [torch.from_numpy(x).requires_grad_() for x in (numbers(5, 3), numbers(3) / 2)]
    losses = tk.kernel(recurrence).on("interpreter")(*tensors), recurrence(*tensors, torch)
    for got, want in zip(*(torch.autograd.grad(loss, tensors) for loss in losses), strict=True):
        assert_close(got.numpy(), want.numpy())


@pytest.mark.thorough
def test_a_compiled_graph_may_hold_a_complex_kernel():
    torch, kernel = require("torch"), tk.kernel(lambda z, scale: tk.exp(z) * scale)
    z = torch.from_numpy(numbers(5)).requires_grad_()
    y = torch.compile(lambda z: kernel(z, 2j).abs().sum(), backend="aot_eager", fullgraph=True)(z)
    (got,), (want,) = (torch.autograd.grad(loss, z) for loss in (y, (z.exp() * 2j).abs().sum()))
    assert_close(got.numpy(), want.numpy())


def test_the_checker_says_what_it_cannot_judge():
    with pytest.raises(tk.ArgumentError, match="cannot judge"):
        tk.testing.check(tk.kernel(lambda x: x * 1j), None, "f32[N]")


def test_a_conjugated_tensor_is_not_misread():
    torch, kernel = require("torch"), tk.kernel(lambda z: z + 0)
    z = torch.tensor([1 + 2j])
    assert kernel(z).tolist() == [1 + 2j]
    with pytest.raises(tk.ArgumentError, match="resolve_conj"):
        kernel(z.conj())


def test_a_signature_may_be_complex():
    built = tk.kernel(lambda z, scale: z * scale).compile("c64[N], complex64")
    assert "uint64_t" in built.header and "__global__" in built.source


@pytest.mark.parametrize(
    "call, cause",
    [
        ("z < 1", "`<` does not take complex"),
        ("tk.floor(z)", "`floor` does not take complex"),
        ("tk.asin(z)", "`asin` does not take complex"),
        ("tk.softmax(z)", "does not take complex"),
        ("z.max()", "no order"),
        ("z.astype(tk.float32)", "drop their imaginary parts"),
        ("z * x", "does not mix"),
        ("1j * x", "does not mix"),
        ("tk.concatenate([z, x])", "does not mix"),
        ("tk.fft.fft(x)", "does not mix"),
        ("tk.atomic_add(z[0], 1)", "cannot update"),
        ("z.bitcast(tk.int64)", "cannot bitcast"),
        ("tk.fft.fft(z[:3])", "power of two, not 3"),
        ("tk.fft.irfft(z)", "power of two, not 6"),
        ("tk.fft.rfft(z)", "takes real numbers"),
        ("tk.fft.fft(z, norm='unit')", "no norm 'unit'"),
    ],
)
def test_what_would_lose_something_is_refused(call, cause):
    error = refusal(kernel_from(f"def program(z, x):\n    return {call}\n"), numbers(4), np.ones(4))
    assert cause in error.message and underlined(error) == call
