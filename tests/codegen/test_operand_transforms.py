"""Operands in any order and of any width reach the matmul right, free of races, and without bank conflicts."""

import re
from functools import partial

import attention_fp8
import matmul_w4a16
import numpy as np
import pytest
from codegen.common import assert_close, sampled, widened
from codegen.test_random_schedules import run_legally, schedules
from demo import Draw
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tkdsl as tk
from benchmarks import static_bank_conflicts
from benchmarks.static_bank_conflicts import ORDERS, product, transpose
from tkdsl.backends import sim

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
random = np.random.default_rng(0)
BACK_ENDS = {"backend": "interpreter", "stage": "scheduled"}, {"backend": "sim"}


def small_integers(shape, dtype, order="C"):
    return random.integers(-3, 4, shape).astype(dtype.dtype, order=order)


@pytest.mark.parametrize("name", sampled(list(static_bank_conflicts.CASES), ["float32 transpose", "int8 a.T @ b"]))
def test_no_bank_conflicts(name):
    case = static_bank_conflicts.CASES[name]
    arguments, result, record = case.run()
    assert_close(result, case.kernel.on("interpreter")(*arguments, **case.constants).astype(float))
    assert record.conflicts == 0


TRANSPOSES = [(dtype, m, n) for dtype in ("int8", "float16", "int64") for m, n in ((96, 32), (16, 384), (512, 8))]


@pytest.mark.parametrize("dtype, m, n", sampled(TRANSPOSES, [("float16", 96, 32)]))
def test_a_fitted_swizzle_serves_any_tile(dtype, m, n):
    x = random.integers(-100, 100, (208, 144)).astype(dtype)
    with sim.recording() as records:
        np.testing.assert_array_equal(transpose.on("sim", schedule={"tiles": {"m": m, "n": n}, "warps": 4})(x), x.T)
    assert records[0].conflicts == 0


PRODUCTS = [
    (dtype, orders, plan, arch)
    for dtype in ("int8", "float32")
    for orders, plan in (("FC", "rows"), ("CC", "columns"), ("CC", "swapped rows"))
    for arch in ("sm_90a", "sm_80")
]


@pytest.mark.parametrize("dtype, orders, plan, arch", sampled(PRODUCTS, [("float32", "FC", "rows", "sm_90a")]))
def test_transposed_operands_with_ragged_edges(dtype, orders, plan, arch, binaries):
    a, b = (small_integers(shape, getattr(tk, dtype), o) for shape, o in zip(((144, 208), (208, 80)), orders))
    tiles = {"m": 64, "n": 128, "k": 64} if "swapped" in plan else {"m": 128, "n": 64, "k": 64}
    schedule = {"tiles": tiles, "warps": 8, "products": [plan], "split": 1, "depth": 2}
    constants = {"precision": "tf32"} if dtype == "float32" else {}
    for options in BACK_ENDS:
        result = product.on(**options, arch=arch, schedule=schedule)(a, b, **constants)
        np.testing.assert_array_equal(result, a.astype(float) @ b.astype(float))
    assert "ld.shared.u8" not in binaries[0].ptx
    assert arch != "sm_90a" or not re.search(r"bar.sync\s+[1-9]", binaries[0].ptx)  # The consumers never meet.


@tk.kernel
def gated(x, gate, up):
    return (x @ gate) * (x @ up)


@pytest.mark.thorough
def test_matmuls_whose_results_meet_permute_their_rows_alike():
    x, gate, up = (small_integers(shape, tk.int8) for shape in ((48, 160), (160, 144), (160, 144)))
    with sim.recording() as records:
        result = gated.on("sim", schedule={"warps": 4, "products": ["swapped rows"] * 2, "split": 1})(x, gate, up)
    np.testing.assert_array_equal(result, (x.astype(int) @ gate) * (x.astype(int) @ up))
    assert records[0].conflicts == 0


def check_random_schedules(kernel, strategy, arguments, agrees, **constants):
    ran = []

    @settings(max_examples=4, suppress_health_check=list(HealthCheck))
    @given(strategy, st.integers(0, 9))
    def check(schedule, seed):
        for options in BACK_ENDS:
            with sim.recording(seed=seed):
                result = run_legally(kernel, dict(schedule), arguments, constants, **options)
            if result is not None:
                agrees(result)
                ran.append(schedule)

    check()
    assert len(ran) > 4


@pytest.mark.thorough
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float32"])
def test_random_schedules_of_matmuls(dtype, orders):
    a, b = (small_integers(shape, getattr(tk, dtype), o) for shape, o in zip(((144, 112), (112, 176)), orders))
    exact, constants = a.astype(float) @ b.astype(float), {"precision": "tf32"} if dtype == "float32" else {}
    agrees = partial(np.testing.assert_array_equal, exact)
    check_random_schedules(product, schedules("mnk", 1), (a, b), agrees, **constants)


def assert_is_fp8_attention(result, arguments):
    expected = attention_fp8.reference(*widened(arguments))
    np.testing.assert_allclose(result, expected, atol=attention_fp8.TOLERANCE * np.abs(expected).max())


@pytest.mark.thorough
def test_random_schedules_of_fp8_attention():
    arguments = attention_fp8.inputs(Draw())
    agrees = partial(assert_is_fp8_attention, arguments=arguments)
    check_random_schedules(attention_fp8.attention_fp8, schedules("mk", 2), arguments, agrees)


def test_a_run_time_scale_may_have_any_sign_or_size():
    """The heads' scales are ordinary, negative, zero, large enough for the exact exponent, tiny and huge."""
    q, k, v, scales = attention_fp8.inputs(Draw(), H=6, N=80, D=32)
    scales[0, :, 0] *= [1, -1, 0, 1e4, 1e-20, 1e20]
    schedule = {"tiles": {"m": 64, "k": 32}, "warps": 4, "products": ["rows"] * 2, "split": 1}
    for options in BACK_ENDS:
        result = attention_fp8.attention_fp8.on(**options, schedule=schedule)(q, k, v, scales)
        assert_is_fp8_attention(result, (q, k, v, scales))


@tk.kernel
def largest_scaled_score(q, k, v, scales):
    """The scale changes in every iteration, so it cannot sink out of the loop with the maximum that is yielded."""
    out, tops = tk.empty(q.shape, tk.float32), tk.empty(len(q), tk.float32)
    for m in tk.grid(tk.tiles(len(q))):
        acc, top = tk.zeros((m, q.shape[1])), tk.full((m,), -np.inf)
        for n in tk.tiles(len(k), size=32):
            scores = q[m] @ k[n].T * scales[n.start // 32]
            top = scores.max(axis=1)
            acc += tk.exp(scores - top[:, None]).astype(v.dtype) @ v[n]
        out[m], tops[m] = acc, top
    return out, tops


def test_a_run_time_scale_stays_in_its_loop():
    arguments = [*(small_integers((96, 32), tk.float16) for _ in "qkv"), np.array([0.1, -0.2, 0.3], np.float32)]
    ours = largest_scaled_score.on("interpreter", stage="scheduled")(*arguments)
    assert_close(ours, largest_scaled_score.on("interpreter")(*arguments))


WORDS = [("float16", 8, 2), ("bfloat16", 4, 1), ("float16", 12, 1)]


@pytest.mark.parametrize("dtype, warps, cluster", sampled(WORDS, [("bfloat16", 4, 1)]))
def test_threads_take_whole_words_of_weights(dtype, warps, cluster, binaries):
    """The last tile is ragged along the summed axis, whose mask is applied before the permutation."""
    x, w, scales = matmul_w4a16.inputs(Draw(), M=13, K=288, N=200)
    x, scales = (each.astype(getattr(tk, dtype).dtype) for each in (x, scales))
    tiles = {"m": 16, "n": 16 * warps}
    schedule = {"tiles": tiles, "warps": warps, "products": ["swapped rows"], "cluster": cluster, "split": 1}
    with sim.recording() as records:
        results = [matmul_w4a16.matmul_w4a16.on(**options, schedule=schedule)(x, w, scales) for options in BACK_ENDS]
    for result in results:
        assert_close(result, matmul_w4a16.reference(*widened([x, w, scales])), dtype)
    assert "ldmatrix" in binaries[0].ptx and records[0].conflicts == 0


SCALAR = [
    (dtype, orders, depth) for dtype, depth in (("float32", 2), ("int16", 3), ("float64", 2)) for orders in ORDERS
]


@pytest.mark.parametrize("dtype, orders, depth", sampled(SCALAR, [("float32", "CF", 2)]))
def test_a_scalar_matmul_prefetches_its_operands(dtype, orders, depth, binaries):
    a, b = (small_integers(shape, getattr(tk, dtype), o) for shape, o in zip(((72, 56), (56, 136)), orders))
    schedule = {"tiles": {"m": 64, "n": 64, "k": 16}, "warps": 4, "depth": depth, "split": 1}
    with sim.recording() as records:
        results = [product.on(**options, schedule=schedule)(a, b) for options in BACK_ENDS]
    for result in results:
        np.testing.assert_array_equal(result, a @ b)
    assert "cp.async" in binaries[0].ptx and (records[0].conflicts == 0 or dtype == "int16")
