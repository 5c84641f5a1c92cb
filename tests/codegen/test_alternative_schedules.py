"""One variant may hold several kernels for a grid, and each call starts one that is right for its sizes."""

from dataclasses import replace

import numpy as np
import pytest

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.lowering.gpu.targets import MACHINES


@pytest.mark.thorough
def test_calls_of_one_variant_start_different_kernels(monkeypatch):
    monkeypatch.setitem(MACHINES, "sm_90a", replace(MACHINES["sm_90a"], multiprocessors=6, launch_seconds=1e-7))
    started, launch = [], sim.launch
    monkeypatch.setattr(
        sim, "launch", lambda ptx, entry, *a, **k: started.append((ptx, entry)) or launch(ptx, entry, *a, **k)
    )
    product, rng = tk.kernel(lambda a, b: a @ b.T).on("sim"), np.random.default_rng(0)
    for m, n in [(260, 136), (380, 184), (512, 256)]:
        a, b = (rng.integers(-2, 3, (rows, 256)).astype(np.float16) for rows in (m, n))
        np.testing.assert_array_equal(product(a, b), a.astype(np.float32) @ b.astype(np.float32).T)
    assert len({ptx for ptx, _ in started}) == 1 and len({entry for _, entry in started}) > 1


@pytest.mark.parametrize("target", ["sim", pytest.param("interpreter", marks=pytest.mark.thorough)])
def test_each_bound_on_a_held_row_serves_the_rows_within_it(target, monkeypatch):
    monkeypatch.setitem(MACHINES, "sm_90a", replace(MACHINES["sm_90a"], multiprocessors=1, launch_seconds=1e-7))
    softmax = tk.kernel(lambda x: tk.softmax(x)).on(target, **({} if target == "sim" else {"stage": "scheduled"}))
    rng = np.random.default_rng(0)
    assert tk.kernel(softmax.__wrapped__).compile_for(np.empty((257, 72), np.float16)).source.count("__global__") > 1
    for length in (72, 128, 136, 256):
        x = rng.standard_normal((257, length)).astype(np.float16)
        weights = np.exp(x.astype(np.float64))
        np.testing.assert_allclose(softmax(x), weights / weights.sum(-1, keepdims=True), rtol=2e-3, atol=1e-6)
