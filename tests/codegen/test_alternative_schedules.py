"""One variant may hold several schedules of a matmul, and every one of them gives the product."""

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
