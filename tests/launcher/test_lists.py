"""Batches go through the driver as one table of parameters."""

import numpy as np
import pytest
from lists import kernels
from lists.kernels import arrays, assert_close

import tkdsl as tk


@pytest.mark.parametrize("version, launches", [(13000, 3), pytest.param(12000, 5, marks=pytest.mark.thorough)])
def test_a_clipped_step_takes_few_launches(gpu, version, launches):
    """Before CUDA 12.1, a table holds fewer members."""
    gpu.version, shapes = version, [(3, 4), (40,)] * (1 if version > 12000 else 75)
    params, grads = arrays(0, shapes), arrays(1, shapes)
    on_gpu = [[gpu.cupy_array(x.copy()) for x in each] for each in (params, grads)]
    norm = tk.kernel(kernels.clipped_step)(*on_gpu, 0.5, 1.0)
    expected = np.sqrt(sum((g * g).sum() for g in grads))
    assert_close(
        [x.array for x in (norm, *on_gpu[0])], [expected, *(p - 0.5 / expected * g for p, g in zip(params, grads))]
    )
    assert len(gpu.launches) == launches
