"""One loop that reduces along both of its axes reads its arrays once, is right, and gives the same bits every time."""

from dataclasses import replace

import numpy as np
import pytest
from codegen.common import assert_close, sampled, widened
from fusion.tools import Fused, normal
from gradients.derived import Derived, cotangents_for
from support import thorough

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.lowering.chip import Chip, Rates
from tkdsl.lowering.gpu.targets import MACHINES
from tkdsl.runtime.backends import find_backend

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
FEW_CORES = Chip(4, 512, 64, merges_in_launch=False, cache_bytes=1 << 12, rates=Rates(launch_seconds=1e-8))


@pytest.fixture
def small_gpus(monkeypatch):
    """With eight SMs, slow memory and quick launches, small arrays are planned as large ones are on a real card."""
    for arch, machine in list(MACHINES.items()):
        small = {"multiprocessors": 8, "l2_bytes": 1 << 14, "launch_seconds": 1e-8, "load_latency": 20}
        monkeypatch.setitem(MACHINES, arch, replace(machine, dram_bytes_per_second=3e10, **small))


def rms_norm(x, w):
    y = x.astype(tk.float32)
    return (y * tk.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def layer_norm(x, w, b):
    y = x.astype(tk.float32)
    y = y - y.mean(-1, keepdims=True)
    return (y * tk.rsqrt((y * y).mean(-1, keepdims=True) + 1e-5) * w + b).astype(x.dtype)


def norm_gradients(g, x, w, *bias):
    """By the textbook's formulas."""
    x = x - x.mean(-1, keepdims=True) if bias else x
    scale = ((x * x).mean(-1, keepdims=True) + (1e-5 if bias else 1e-6)) ** -0.5
    y, d_y, rows = x * scale, g * w, tuple(range(x.ndim - 1))
    d_x = scale * (d_y - y * (d_y * y).mean(-1, keepdims=True) - (d_y.mean(-1, keepdims=True) if bias else 0))
    return d_x, (g * y).sum(rows), *(g.sum(rows) for _ in bias)


def margins(x):
    return x.sum(0), x.sum(1)


def extremes(x):
    return x.min(1), x.max(0), x.sum()


def both_products(a, x, y):
    return a @ x, a.T @ y


def scaled_rows(x):
    y = x / abs(x).sum(1)[:, None]
    return y, y.mean(0), y.var(0)


def checked_gradient(norm, shape, **options):
    """Returns how many times the backward launches read the input and the cotangent."""
    arguments = [normal(*shape) + 3, *(normal(shape[-1], seed=i) for i in range(1 + (norm is layer_norm)))]
    derived = Derived(norm, arguments, **options)
    derived.backend, backend = find_backend("interpreter"), derived.backend
    (cotangent,), derived.backend = cotangents_for(derived.forward()), backend
    with sim.recording(seed=1) as records:
        found = derived.backward([cotangent])
    assert_close(tuple(found), norm_gradients(*widened([cotangent, *arguments])), "float32")
    return [sum(record.bytes_read(x) for record in records) / x.nbytes for x in (arguments[0], cotangent)]


@pytest.mark.parametrize(("norm", "shape"), [(layer_norm, (301, 520)), thorough(rms_norm, (3, 101, 1000))])
def test_a_norm_s_gradient_reads_each_element_once(small_gpus, norm, shape):
    assert checked_gradient(norm, shape, backend="sim") == [1, 1]


@pytest.mark.parametrize("norm", [layer_norm, thorough(rms_norm)])
def test_a_norm_s_gradient_on_the_cpu(norm):
    checked_gradient(norm, (2, 1501, 700), backend="cpu")


@pytest.mark.parametrize("length", [thorough(5000), thorough(20_008)])
def test_the_blocks_of_a_cluster_share_a_long_row(small_gpus, length):
    x = normal(41, length)
    pins = [{"split": 4, "merge": "cluster"}, {}]
    with sim.recording(seed=2) as records:
        found = tk.kernel(scaled_rows).on("sim", schedule=pins)(x)
    assert_close(found, scaled_rows(*widened([x])), "float32")
    assert sum(record.bytes_read(x) for record in records) == x.nbytes


PROGRAMS = {
    "margins": (margins, [(300, 200)]),
    "square": (margins, [(260, 260)]),
    "extremes": (extremes, [(300, 200)]),
    "products": (both_products, [(300, 200), (200,), (300,)]),
    "scaled": (scaled_rows, [(300, 200)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_core_sums_its_own_rows(name):
    program, shapes = PROGRAMS[name]
    arguments, fused = [normal(*shape) for shape in shapes], Fused(FEW_CORES)
    assert_close(fused(program, *arguments), program(*widened(arguments)), "float32")
    assert sum(op.operands[0] is fused.functions[-1].parameters[0] for op in fused.ops("load")) == 1


@pytest.mark.parametrize(
    ("name", "arch"), sampled([(name, arch) for name in PROGRAMS for arch in ("sm_80", "sm_90a")], [])
)
def test_a_matrix_is_read_once(small_gpus, name, arch):
    program, shapes = PROGRAMS[name]
    arguments = [normal(*shape) for shape in shapes]
    with sim.recording(seed=0) as records:
        found = tk.kernel(program).on("sim", arch=arch)(*arguments)
    assert_close(found, program(*widened(arguments)), "float32")
    assert sum(record.bytes_read(arguments[0]) for record in records) == arguments[0].nbytes


@pytest.mark.parametrize("length", [4096, thorough(1024), thorough(32768)])
def test_a_real_layer_norm_is_planned_near_its_bytes(monkeypatch, length):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)
    signature = f"bf16[M=32768, {length}], bf16[{length}], bf16[{length}]"
    report = tk.kernel(layer_norm).compile(signature, gradient=True).report.to_dict()
    assert sum(launch["predicted"]["dram_bytes"] for launch in report["launches"]) < 1.1 * 6 * 32768 * length


@pytest.mark.thorough
def test_a_file_that_was_tuned_for_two_passes_still_opens():
    launches = [{"tiles": {"m": 1}, "warps": 4}, {"tiles": {"m": 64, "k": 64}, "split": 8, "merge": "cluster"}]
    tuned = {"version": 1, "kernel": "layer_norm_backward", "launches": launches}
    with pytest.warns(UserWarning, match="is not used"):
        tk.kernel(layer_norm).compile("bf16[M=32768, 4096], bf16[4096], bf16[4096]", schedule=tuned, gradient=True)


def add_rows(out, rows, x):
    for m, n in tk.grid(tk.tiles(len(x)), tk.tiles(x.shape[1])):
        tk.atomic_add(out[rows[m], n], x[m, n])


@pytest.mark.parametrize(
    ("dtype", "arch"), [(np.float32, "sm_90a"), thorough(np.float16, "sm_90a"), thorough(np.float32, "sm_80")]
)
def test_neighbours_share_an_atomic_addition(dtype, arch):
    random = np.random.default_rng(0)
    rows, x = random.integers(0, 7, 20), random.integers(-9, 10, (20, 72)).astype(dtype)[:, :69]
    out, want = np.zeros((7, 72), dtype), np.zeros((7, 72))
    np.add.at(want[:, :69], rows, x)
    with sim.recording() as records:
        tk.kernel(add_rows).on("sim", arch=arch)(out[:, :69], rows, x)
    np.testing.assert_array_equal(out, want)
    assert any("red." in line.text and ".v" in line.text for line in records[0].lines) == (arch == "sm_90a")
