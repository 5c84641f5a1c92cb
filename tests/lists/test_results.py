"""Kernels on lists do what the same Python does with NumPy."""

import numpy as np
import pytest
from lists import kernels
from lists.kernels import agrees, arrays

MATRICES = [(3, 8), (40, 8), (1, 8)]


def strided():
    wide = arrays(0, [(6, 8), (6, 8), (20,), (2, 3, 4), (0, 3), ()])
    params = [wide[0].T, wide[1][:, ::2], wide[2][::-3], wide[3].transpose(2, 0, 1), *wide[4:]]
    return params, arrays(1, [p.shape for p in params]), [np.ones_like(p) for p in params], 0.1


def mixed():
    def make(seed):
        return arrays(seed)[:2] + arrays(seed, dtype=np.float64)[:1] + arrays(seed, dtype=np.float16)[:1]

    return make(0), [None, *make(1)[1:]], make(2), 0.5


def tied():
    params, grads, velocities = arrays(0), arrays(1), arrays(2)
    flat = np.arange(12, dtype=np.float32)
    params += [params[0], flat[:8], flat[4:]]
    grads += [params[0][::-1] + 1, *arrays(3, [(8,), (8,)])]
    return params, grads, velocities + [np.ones_like(p) for p in params[-3:]], 0.1


def in_a_chain():
    a, b, c = arrays(0, [(4,)] * 3)
    return [a, b], [c, a], [b * 0, c * 0], 1.0


CASES = {
    "a step": (kernels.momentum, (arrays(0), arrays(1), arrays(2), 0.1)),
    "clipping": (kernels.clipped_step, (arrays(0), arrays(1), 0.1, 2.0)),
    "norms": (kernels.lamb, (arrays(0), arrays(1), 0.1)),
    "results": (kernels.scaled, (arrays(0), 3.0)),
    "accumulators": (kernels.accumulators, (arrays(0),)),
    "positions": (kernels.by_position, (arrays(0), arrays(1), arrays(2, [(6,)])[0])),
    "ranks and numbers": (kernels.decay_matrices, (arrays(0), 0.1, [0.5, 1.0, 2.0, 3.0, 4.0, 5.0])),
    "a branch taken": (kernels.skipping_step, (arrays(0), arrays(1), 1.0)),
    "a branch skipped": (kernels.skipping_step, (arrays(0)[:2], [arrays(1)[0], np.float32([1, np.inf, 2])], 1.0)),
    "rows": (kernels.centred, (arrays(0, MATRICES), arrays(1, [(8,)])[0])),
    "a shared array": (kernels.into_one, (arrays(0, [(8,)] * 3), arrays(1, [(8,)])[0])),
    "matmuls": (kernels.projections, (arrays(0, [(2, 3)])[0], arrays(1, [(3, 8), (3, 5)]))),
    "unrolling": (kernels.layers, (*arrays(0, [(2, 4)]), arrays(1, [(4, 5), (5, 3)]), tuple(arrays(2, [(3,)] * 3)))),
    "joining": (kernels.joined, (arrays(0, [(3,)] * 3),)),
    "strides": (kernels.momentum, strided),
    "dtypes and None": (kernels.momentum, mixed),
    "tied and overlapping": (kernels.momentum, tied),
    "a read of an earlier member": (kernels.momentum, in_a_chain),
    "empty members": (
        kernels.clipped_step,
        (arrays(0, [(0,), (3, 0), (4,)]), arrays(1, [(0,), (3, 0), (4,)]), 1.0, 1.0),
    ),
    "empty lists": (kernels.clipped_step, ([], [], 0.1, 2.0)),
    "an empty result": (kernels.scaled, ([], 3.0)),
}
BY_DEFAULT = {"cpu": ("a step", "clipping", "tied and overlapping"), "sim": ("clipping",)}


@pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name, backend",
    [
        pytest.param(name, backend, marks=() if name in BY_DEFAULT.get(backend, CASES) else pytest.mark.thorough)
        for backend in ("interpreter", "cpu", "sim")
        for name in CASES
    ],
)
def test_agrees_with_python(name, backend):
    function, arguments = CASES[name]
    agrees(function, backend, arguments)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_on_other_gpus(arch):
    function, arguments = CASES["norms"]
    agrees(function, "sim", arguments, arch=arch)


def swaps_and_sums(xs, ys):
    sums = []
    for x, y in zip(xs, ys):
        old = x * 1
        x[...] = y - old
        y[...] = old * 2
        sums.append((x * y).sum(axis=-1))
    return sums


@pytest.mark.parametrize("shapes", [[(37,), (4099,)], pytest.param([(3, 5), (9, 70)], marks=pytest.mark.thorough)])
def test_updates_in_place_read_old_values_on_the_cpu(shapes):
    agrees(swaps_and_sums, "cpu", tuple(arrays(seed, shapes, np.float64) for seed in range(2)))
