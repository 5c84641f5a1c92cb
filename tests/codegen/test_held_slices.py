"""Small arrays that an iteration updates step by step stay in shared memory."""

from dataclasses import replace

import numpy as np
import pytest

import tkdsl as tk
from benchmarks.gpu_suite.kernels import cholesky
from tkdsl.lowering.gpu.targets import MACHINES

thorough = pytest.mark.thorough


@tk.kernel
def eliminate(a):
    """Gaussian elimination in place, one matrix for each iteration."""
    for b in tk.grid(len(a)):
        for j in range(a.shape[1] - 1):
            a[b, j + 1 :, :] -= a[b, j + 1 :, j : j + 1] / a[b, j, j] * a[b, j : j + 1, :]


def definite(count, n):
    roots = np.random.default_rng(0).standard_normal((count, n, n))
    return (roots @ roots.mT + n * np.eye(n)).astype(np.float32)


def is_held(kernel, a):
    (launch,) = kernel.compile_for(a).report.to_dict()["launches"]
    return any("_held" in region["holds"] for region in launch["shared_memory"])


@thorough
@pytest.mark.parametrize("n", [5, 8, 16])
def test_a_factorization_runs_on_chip_and_needs_no_launch_for_its_zeros(n, monkeypatch):
    monkeypatch.setitem(MACHINES, "sm_90a", replace(MACHINES["sm_90a"], multiprocessors=1))
    a = definite(259, n)
    assert is_held(cholesky, a)
    np.testing.assert_allclose(cholesky.on("sim")(a), np.linalg.cholesky(a.astype(np.float64)), atol=1e-5)


@thorough
@pytest.mark.parametrize(("count", "n"), [(257, 6), (2203, 4)], ids=["alone", "batched"])
def test_an_argument_is_updated_in_place(count, n):
    a = definite(count, n)
    lower = np.linalg.cholesky(a.astype(np.float64))
    assert is_held(eliminate, a)
    eliminate.on("sim")(a)
    np.testing.assert_allclose(a, (lower * np.diagonal(lower, axis1=1, axis2=2)[:, None]).mT, atol=1e-4)


def test_many_small_factorizations_are_near_their_floor():
    report = cholesky.compile_for(np.empty((65536, 16, 16), np.float32)).report.to_dict()
    assert report["predicted_seconds"] < 3 * report["floor_seconds"]
