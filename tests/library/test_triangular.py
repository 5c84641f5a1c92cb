"""Triangular solves and Cholesky factors, judged by their backward errors, which LAPACK keeps to a few roundings."""

import ml_dtypes
import numpy as np
import pytest
from frontend.kit import refusal, run, underlined
from gradients.derived import assert_matches_differences
from support import require, thorough

import tkdsl as tk

ROUNDING = 2.0**-24
NUMBERS = np.random.default_rng(0)


def positive_definite(n, condition, *batch):
    basis = np.linalg.qr(NUMBERS.standard_normal((*batch, n, n)))[0]
    return basis * np.geomspace(1, 1 / condition, n) @ basis.mT


def hard_triangles(n):
    """With conditions of 1e4, of about 2 ** n, and of 1e20 through the scales of the rows alone."""
    graded = (np.eye(n) + np.tril(NUMBERS.standard_normal((n, n))) / n) * np.geomspace(1e-10, 1e10, n)[:, None]
    return np.stack([np.linalg.cholesky(positive_definite(n, 1e8)), np.tril(NUMBERS.standard_normal((n, n))), graded])


@tk.kernel
def solve(a, b, *, lower=True, unit=False, precision=None):
    return tk.solve_triangular(a, b, lower=lower, unit_diagonal=unit, precision=precision)


@tk.kernel
def factor(a, *, upper=False):
    return tk.linalg.cholesky(a, upper=upper)


def sizes(*interpreted):
    compiled = [thorough(on, n) for on in ("cpu", "sim") for n in (5, 21, 64)]
    return pytest.mark.parametrize("on, n", [*(("interpreter", n) for n in interpreted), *compiled])


@sizes(1, 16, 37)
@pytest.mark.parametrize("lower, unit", [(True, False), (False, True), thorough(True, True), thorough(False, False)])
def test_a_solve_is_backward_stable_and_reads_one_triangle(lower, unit, on, n):
    a = hard_triangles(n).astype(np.float32)
    a = np.tril(a / np.diagonal(a, 0, 1, 2)[..., None]) if unit else a
    given = np.where(np.tri(n, k=-unit, dtype=bool), a, np.nan)
    a, given = (a, given) if lower else (a.mT, given.mT.copy())
    b = (a @ NUMBERS.standard_normal((n, 19))).astype(np.float32)
    x = solve.on(on)(given, b, lower=lower, unit=unit)
    assert x.dtype == np.float32
    assert (abs(a @ x.astype(float) - b) <= 16 * ROUNDING * (abs(a) @ abs(x.astype(float)))).all()


@sizes(1, 16, 37)
@pytest.mark.parametrize("upper", [False, thorough(True)])
def test_a_factor_is_backward_stable_and_reads_one_triangle(upper, on, n):
    scales = np.geomspace(1e-8, 1e8, n)
    a = np.stack([positive_definite(n, 1e6), positive_definite(n, 10) * scales * scales[:, None]]).astype(np.float32)
    given = np.where(np.tri(n, dtype=bool), a, np.nan)
    low = (factor.on(on)(given.mT.copy(), upper=True).mT if upper else factor.on(on)(given)).astype(float)
    assert not np.triu(low, 1).any()
    assert (abs(np.tril(low @ low.mT - a)) <= 16 * ROUNDING * (abs(low) @ abs(low.mT))).all()


@pytest.mark.parametrize("on", ["interpreter", thorough("cpu"), thorough("sim")])
@pytest.mark.parametrize(
    "shapes", [((3, 3), (3,)), ((2, 1, 20, 20), (3, 20, 2)), ((2, 18, 18), (18,)), ((0, 0), (0, 2))]
)
def test_vectors_batches_and_float64(shapes, on):
    a, b = (NUMBERS.standard_normal(shape) for shape in shapes)
    a += 9 * np.eye(a.shape[-1])
    np.testing.assert_allclose(solve.on(on)(a, b), np.linalg.solve(np.tril(a), b), atol=1e-14, strict=True)


def by_chunks(x, y, *, size=24, precision=None):
    """Each chunk of the rows is a least-squares problem of its own."""
    out = tk.empty(y.shape, tk.result_type(y.dtype, tk.float32))
    for b in tk.grid(len(x)):
        for c in tk.tiles(x.shape[1], size=size):
            low = tk.cholesky(x[b, c] @ x[b, c].T + 9 * (c.index[:, None] == c.index))
            halfway = tk.solve_triangular(low, y[b, c], lower=True, precision=precision)
            out[b, c] = tk.solve_triangular(low.T, halfway, precision=precision)
    return out


@pytest.mark.parametrize("on", ["interpreter", thorough("cpu"), thorough("sim")])
@pytest.mark.parametrize("precision, tolerance", [(None, 1e-6), (tk.bfloat16, 1e-3)])
def test_ragged_tiles_in_a_loop(precision, tolerance, on):
    x, y = (NUMBERS.standard_normal((1, 31, 8)).astype(ml_dtypes.bfloat16) for _ in range(2))
    got = tk.kernel(by_chunks).on(on)(x, y, precision=precision)
    for c in (np.s_[0, :24], np.s_[0, 24:]):
        rows = x[c].astype(float)
        want = np.linalg.solve(rows @ rows.T + 9 * np.eye(len(rows)), y[c].astype(float))
        np.testing.assert_allclose(got[c], want, atol=tolerance * (3 if precision else 1))


def by_blocks(a, y):
    x = tk.zeros_like(y)
    for t in tk.tiles(len(a), size=4):
        x[t] = tk.solve_triangular(tk.cholesky(a[t, t]), y[t] - a[t] @ x, lower=True)
    return x


@pytest.mark.parametrize("on", ["interpreter", thorough("cpu"), thorough("sim")])
def test_tiles_in_a_loop_outside_grids(on):
    a, y, want = positive_definite(7, 10), NUMBERS.standard_normal((7, 2)), np.zeros((7, 2))
    for t in (np.s_[:4], np.s_[4:]):
        want[t] = np.linalg.solve(np.linalg.cholesky(a[t, t]), y[t] - a[t] @ want)
    np.testing.assert_allclose(tk.kernel(by_blocks).on(on)(a, y), want, rtol=1e-10)


def test_what_is_not_finite_reaches_only_later_rows():
    a, b = positive_definite(20, 10), np.ones((20, 1))
    a[18, 18], b[17] = -1, np.inf
    low = run(factor.__tkdsl_function__, a)
    assert np.isfinite(low[:, :18]).all() and np.isnan(low[18:, 18]).all()
    assert np.isfinite(solve.on("interpreter")(a, b)[:, 0]).tolist() == [True] * 17 + [False] * 3


@pytest.mark.parametrize("on, n", [("interpreter", 4), *(thorough(on, 19) for on in ("interpreter", "cpu", "sim"))])
def test_gradients(on, n):
    def both(a, b):
        return tk.solve_triangular(a, b, unit_diagonal=True) * tk.solve_triangular(tk.cholesky(a), b, lower=True)

    assert_matches_differences(both, [positive_definite(n, 10, 2), NUMBERS.standard_normal((n, 3))], backend=on)


@pytest.mark.thorough
def test_gradients_in_a_loop():
    assert_matches_differences(by_chunks, list(NUMBERS.standard_normal((2, 1, 31, 8))))


@pytest.mark.thorough
def test_second_derivatives():
    torch = require("torch")
    a, b = (torch.tensor(x, requires_grad=True) for x in (positive_definite(3, 10), NUMBERS.standard_normal((3, 2))))
    assert torch.autograd.gradgradcheck(solve.on("interpreter"), (a, b), fast_mode=True)
    assert torch.autograd.gradgradcheck(factor.on("interpreter"), (a,), fast_mode=True)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_blocks_are_updated_on_tensor_cores(arch):
    for kernel, signature in ((solve, "f32[B=4096, 64, 64], f32[B, 64, 64]"), (factor, "f32[B=4096, 64, 64]")):
        ptx = kernel.compile(signature, arch=arch).ptx
        assert "mma" in ptx and ptx.count(".entry") == 1


@pytest.mark.parametrize(
    "shapes, cause", [(((3, 4), (3,)), "square"), (((3,), (3,)), "matrices"), (((3, 3), (4, 1)), "a row for each")]
)
def test_bad_shapes(shapes, cause):
    error = refusal(solve.__tkdsl_function__, *map(np.ones, shapes), error=tk.Error)
    assert cause in error.message and underlined(error).startswith("tk.solve_triangular")
