"""A call is planned for the classes of its sizes: near enough to be fast, and few enough to compile rarely."""

import numpy as np
import pytest

import tkdsl as tk
from benchmarks.gpu_suite.calls import Call
from tkdsl.ir.assumptions import SizeClass
from tkdsl.lowering.cpu.passes import prepare_for_cpu
from tkdsl.lowering.gpu.scheduler.fallback import Lowering
from tkdsl.lowering.gpu.targets import find_machine
from tkdsl.runtime.backends import find_backend

pytestmark = pytest.mark.usefixtures("without_nvrtc")
thorough = pytest.mark.thorough


def variants(name, signatures, target="sim"):
    """How many variants these calls make. Each is planned, and none is assembled."""
    kernel, backend, made = tk.kernel(Call(name, "").kernel.__wrapped__), find_backend(target), []

    def plan(given, constants, backend):
        variant, sizes = kernel._checked(given, constants, backend)
        if target == "cpu":
            prepare_for_cpu(variant.function, variant.formals.assumptions, backend.machine, ())
        else:
            Lowering(variant.function, variant.formals.assumptions, find_machine("sm_90a"), ())
        made.append(variant)
        return variant, sizes

    for views in (Call(name, signature).views() for signature in signatures):
        kernel._variant(views, kernel._bind(views, {})[1], backend, plan)
    return len(made)


LENGTHS = sorted({*range(1, 70), *(n + more for n in range(64, 8192, 64) for more in (0, 1, 4, 8)), 8192})


@pytest.mark.parametrize("target", ["sim", pytest.param("cpu", marks=thorough)])
@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("softmax", "bf16[4096, {0}]"),
        pytest.param("softmax", "bf16[{0}, 4096]", marks=thorough),
        pytest.param("softmax", "f32[8, {0}]", marks=thorough),
        pytest.param("layer_norm", "bf16[3000, {0}], f32[{0}], f32[{0}]", marks=thorough),
        pytest.param("cross_entropy", "bf16[512, {0}], i64[512]", marks=thorough),
        pytest.param("swiglu", "f32[512, {0}], bf16[512, {0}]", marks=thorough),
        pytest.param("linear", "bf16[3000, 4096], bf16[{0}, 4096]", marks=thorough),
        pytest.param("linear", "bf16[{0}, 4096], bf16[4096, 4096]", marks=thorough),
        pytest.param("linear", "bf16[4096, 4096], bf16[{0}, 4096]", marks=thorough),
        pytest.param("linear", "bf16[4096, {0}], bf16[4096, {0}]", marks=thorough),
        pytest.param("linear", "bf16[{0}, 5120], bf16[5120, 5120]", marks=thorough),
        pytest.param("chained_products", "f32[4, 32, {0}, 64], " * 3, marks=thorough),
        pytest.param("attention", "f16[4, 16, {0}, 128], " * 3, marks=thorough),
        pytest.param("grouped_decode", "f16[1, 32, 1, 128]" + ", f16[1, 8, {0}, 128]" * 2, marks=thorough),
        pytest.param("grouped_decode", "f16[{0}, 32, 1, 128]" + ", f16[{0}, 8, 2048, 128]" * 2, marks=thorough),
        pytest.param("rms_norm", "bf16[{0}, 4096], bf16[4096]", marks=thorough),
        pytest.param("swiglu", "bf16[512, {0}], bf16[512, {0}]", marks=thorough),
        pytest.param("cumsum", "f32[{0}]", marks=thorough),
        pytest.param("cumsum", "f32[64, {0}]", marks=thorough),
    ],
)
@pytest.mark.thorough
def test_sweeping_a_length_makes_few_variants(name, signature, target):
    assert variants(name, map(signature.format, LENGTHS), target) <= 12


@pytest.mark.parametrize(("length", "padded"), [(128, 128), (32, 32), (197, 256), (5120, 5120)])
@pytest.mark.sampled(1)
def test_a_held_row_is_padded_little_where_padding_costs_time(length, padded):
    call = Call("layer_norm", f"bf16[M={(1 << 26) // length}, N={length}], bf16[N], bf16[N]")
    built, exact = call.kernel.compile_for(*call.views()), Call(call.name, f"bf16[M={(1 << 26) // length}, {padded}]")
    exact = call.kernel.compile(f"{exact.signature}, bf16[{padded}], bf16[{padded}]")
    seconds = [each.report.to_dict()["predicted_seconds"] for each in (built, exact)]
    assert seconds[0] <= 1.05 * seconds[1]


@pytest.mark.thorough
def test_a_split_reduction_fills_the_gpu_low_in_its_class():
    variance = tk.kernel(lambda x: x.astype(tk.float32).var(1))
    built = variance.compile_for(*Call("", "bf16[640, 1048576]").views()), variance.compile("bf16[640, 1048576]")
    for_class, exact = (each.report.to_dict()["predicted_seconds"] for each in built)
    assert for_class <= 1.1 * exact


def test_arrays_of_several_dtypes_share_their_alignments():
    @tk.kernel
    def add(x, y):
        return x + y

    def source(length):
        return add.compile_for(np.empty((999, length), np.float32), np.empty((999, length), np.float16)).source

    assert source(300) == source(301) != source(304)


def test_tiny_calls_share_a_variant():
    assert (
        variants("linear", (f"bf16[{m}, {k}], bf16[{n}, {k}]" for m, n, k in [(3, 8, 8), (200, 64, 40), (17, 256, 96)]))
        == 1
    )


@pytest.mark.thorough
def test_a_class_has_one_plan_whichever_call_comes_first():
    calls = (Call("linear", f"bf16[{m}, 4096], bf16[4096, 4096]") for m in (129, 256, 4096))
    low, high, other = (call.kernel.compile_for(*call.views()).source for call in calls)
    assert low == high != other


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1536, 4096, 4096),
        *(pytest.param(*x, marks=thorough) for x in [(16, 14336, 4096), (256, 4096, 4096), (1280,) * 3]),
    ],
)
def test_a_call_is_nearly_as_fast_as_a_plan_for_its_exact_sizes(m, n, k):
    call = Call("linear", f"bf16[M={m}, K={k}], bf16[N={n}, K]")
    built = call.kernel.compile_for(*call.views()), call.kernel.compile(call.signature)
    for_class, exact = (each.report.to_dict()["predicted_seconds"] for each in built)
    assert for_class <= 1.1 * exact


def test_a_typical_length_is_within_a_factor_of_two():
    for length in range(1, 10_000):
        low, typical, high = SizeClass.of(length)
        assert low <= length <= high and length / 2 <= typical <= 2 * length


def test_a_position_in_a_cache_is_in_no_class():
    @tk.kernel
    def attend(q, keys, values, start):
        scores = tk.where(start >= tk.arange(keys.shape[1]), q @ keys.mT, -tk.inf)
        return tk.softmax(scores).astype(q.dtype) @ values

    q, cache = np.zeros((12, 1, 64), np.float16), np.zeros((12, 8192, 64), np.float16)
    assert len({attend.compile_for(q, cache, cache, start).source for start in (3, 8000)}) == 1


@pytest.mark.thorough
def test_the_calls_of_a_class_share_a_source_and_each_starts_its_best_kernel():
    calls = [Call("linear", f"bf16[M={m}, K=4096], bf16[N=256, K]") for m in (4200, 6000, 8192)]
    built = [call.kernel.compile_for(*call.views()) for call in calls]
    reports = [each.report.to_dict() for each in built]
    assert len({each.source for each in built}) == 1 and all(len(report["launches"]) == 1 for report in reports)
    assert len({report["launches"][0]["entry"] for report in reports}) > 1
    exact = calls[1].kernel.compile(calls[1].signature).report.to_dict()
    assert reports[1]["predicted_seconds"] <= 1.1 * exact["predicted_seconds"]
    assert "linear_kernel" not in built[1].named("other").source
