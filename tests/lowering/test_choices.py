"""What the scheduler chooses with no hint, and what it says of a schedule that cannot be. None of this needs NVRTC."""

import json
import pickle
import re

import attention
import attention_decode
import convolution
import fused_mlp
import matmul
import pytest

import tkdsl as tk
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.ir.parse import from_text
from tkdsl.ir.text import to_text
from tkdsl.lowering.gpu.scheduler import fallback
from tkdsl.lowering.gpu.scheduler.cost_model import estimate
from tkdsl.lowering.gpu.scheduler.timeline import Load, Step, Timeline
from tkdsl.lowering.gpu.targets import find_machine
from tkdsl.lowering.pass_manager import observe_passes


@pytest.fixture(autouse=True)
def without_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)


def launches(kernel, *signature, **options):
    return json.loads(json.dumps(kernel.compile(*signature, **options).report.to_dict()))["launches"]


def test_a_large_matmul_is_persistent_and_clustered():
    (launch,) = launches(matmul.matmul)
    schedule = launch["schedule"]
    assert schedule["tiles"]["m"] * schedule["tiles"]["n"] == 128 * 256
    assert (schedule["blocks"], schedule["cluster"]) == (132, 2) and schedule["group"] > 1 and schedule["staging"]
    assert launch["predicted"]["bound"] == "tensor" and len(launch["runners_up"]) == 5


@pytest.mark.parametrize("causal", [False, True])
def test_attention_overlaps_its_softmax(causal):
    (launch,) = launches(attention.attention, constants={"causal": causal})
    schedule = launch["schedule"]
    assert schedule["warps"] in (8, 12) and schedule["stagger"] and schedule["longest_first"] == causal
    assert {"k", "v"} <= {region["holds"].partition(":")[0] for region in launch["shared_memory"]}


@tk.kernel(example="f16[N=8192, 64], f16[N, 64], f16[N, 64]")
def kernel_regression(x, points, values):
    return (1 / (1 + (x @ points.T) ** 2)).astype(values.dtype) @ values


@pytest.mark.parametrize("kernel", [kernel_regression, fused_mlp.fused_mlp])
def test_any_chain_of_matmuls_is_software_pipelined(kernel):
    assert launches(kernel)[0]["schedule"]["stagger"] and "recall(" in kernel.compile().ir


def test_work_that_cannot_fill_the_gpu_splits_its_reduction():
    for (launch,) in (
        launches(matmul.matmul, "f16[M=16, K=16384], f16[K, N=512]"),
        launches(attention_decode.attention_decode),
    ):
        assert launch["schedule"]["split"] > 1


def test_the_reported_schedule_builds_the_same_source():
    built = matmul.matmul.compile(schedule=tk.Schedule(tiles={"n": 80}, depth=2))
    (launch,) = json.loads(json.dumps(built.report.to_dict()))["launches"]
    assert (launch["schedule"]["tiles"]["n"], launch["schedule"]["depth"]) == (80, 2)
    assert matmul.matmul.compile(schedule=launch["schedule"]).source == built.source
    assert "2 pipeline stages" in str(built.report) and "predicted" in str(built.report)
    assert to_text(from_text(built.ir)) == built.ir


@pytest.mark.parametrize(
    ("schedule", "error", "message"),
    [
        ({"tiles": {"m": 128, "n": 128, "k": 256}, "depth": 4}, tk.CompileError, "524,352 bytes .*, 291,904 more"),
        ({"tiles": {"m": 2048, "n": 2048}}, tk.CompileError, r"registers per thread, [\d,]+ more"),
        ({"tiles": {"z": 64}}, tk.ArgumentError, "its tiles: m, n, k"),
        ({"warps": 6}, tk.ArgumentError, "can use 4, 8, 12"),
        ({"warps": 8, "registers": 248}, tk.ArgumentError, "8 more than there are"),
        ({"depth": 0}, tk.ArgumentError, "positive integer"),
        ({"stagger": True}, tk.ArgumentError, "no loop feeds one matmul from another"),
        ({"pingpong": True, "warps": 4}, tk.ArgumentError, "no other to take turns with"),
        ({"cluster": 3}, tk.ArgumentError, "a cluster has 1, 2, 4, 8 blocks"),
        ({"cluster": 4, "blocks": 6}, tk.ArgumentError, "leaves 2 over"),
        ({"products": ["rows", "rows"]}, tk.ArgumentError, "plans 2 matmuls, but this grid has 1"),
        ({"products": ["diagonal"]}, tk.ArgumentError, "one plan for each matmul"),
        ({"stages": 3}, tk.ArgumentError, "is not a schedule"),
        ([{}, {}, {}], tk.ArgumentError, "has 1 launches"),
    ],
)
def test_an_impossible_schedule_says_why(schedule, error, message):
    with pytest.raises(error, match=message):
        matmul.matmul.compile(schedule=schedule)


def test_a_shared_schedule_that_no_grid_could_take_is_not_split_between_them():
    with pytest.raises(tk.ArgumentError, match="leaves 2 over"):
        attention_decode.attention_decode.compile(schedule={"cluster": 4, "blocks": 6})


def test_absurd_pipeline_depths_are_refused_before_their_copies_are_unrolled():
    with pytest.raises(tk.CompileError, match=r"ring buffers need .* bytes of shared memory") as raised:
        matmul.matmul.compile(arch="sm_80", schedule={"tiles": {"m": 64, "n": 64, "k": 16}, "depth": 10**6})
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_producer_that_cannot_hold_its_indices_is_named():
    with pytest.raises(tk.CompileError, match="times the producer's registers"):
        convolution.convolution.compile(schedule={"tiles": {"p": 2048, "f": 16, "c": 1024}})


def lowering_of(kernel, **pins):
    function, formals = kernel._parse_for(kernel.example, {})
    return fallback.Lowering(function, formals.assumptions, find_machine("sm_90a"), (tk.Schedule(**pins),))


def test_backing_off_keeps_the_overlap_that_a_pinned_stagger_needs():
    lowering, seen = lowering_of(attention.attention, stagger=True), []

    def always_serialised(_):
        seen.append(lowering.grids[0].best(1)[0].schedule)
        return [fallback.Verdict(serialised=True)]

    lowering.run(always_serialised)
    assert seen[0].lazy_rescale and not seen[1].lazy_rescale
    assert all(schedule.stagger and schedule.overlap for schedule in seen)


@tk.kernel(example="f16[N=4096, 128], f16[N, 128], f16[N, 128], f32[R=512, C=300]")
def attention_and_norms(q, k, v, x):
    out, norms = tk.empty_like(q), tk.empty(len(x))
    for m in tk.grid(tk.tiles(len(q))):
        out[m] = tk.softmax(q[m] @ k.T).astype(v.dtype) @ v
    for r in tk.grid(tk.tiles(len(x))):
        norms[r] = (x[r] * x[r]).sum(1)
    return out, norms


def test_falling_back_lowers_one_grid_again_and_prices_what_it_built():
    lowering, ran = lowering_of(attention_and_norms), []
    verdicts = iter([[fallback.Verdict(serialised=True), fallback.Verdict()], [fallback.Verdict()] * 2])
    with observe_passes(lambda name, _: ran.append(name)):
        lowering.run(lambda _: next(verdicts))
    assert (ran.count("grid0.allocate_shared"), ran.count("grid1.allocate_shared")) == (2, 1)
    (built,) = lowering.grids[0].best(1)
    assert built.estimate.seconds == estimate(built.footprint, built.schedule, find_machine("sm_90a")).seconds


def test_the_report_leaves_out_decisions_that_were_not_built():
    # Unaligned rows rule out TMA: the producer threads copy, with registers that the consumers would have had.
    pins = {"staging": 2, "pingpong": False, "warps": 8, "registers": 240}
    built = matmul.matmul.compile("f16[M, K]:any, f16[K, N]:any", schedule=pins)
    (launch,) = built.report.to_dict()["launches"]
    assert launch["schedule"]["staging"] == 0 and "TMA stores" not in built.source
    assert f"setmaxnreg_inc<{launch['schedule']['registers']}>" in built.source
    assert launch["schedule"]["registers"] < 240


@tk.kernel(example="i8[B, M, 64], i8[B, 64, 64]")
def batched_bytes(a, b):
    out = tk.empty(a.shape, tk.int32)
    for i, m in tk.grid(tk.tiles(len(a)), tk.tiles(a.shape[1])):
        out[i, m] = a[i, m, :] @ b[i, :, :]
    return out


def test_an_integer_matmul_that_misses_the_tensor_cores_warns():
    with pytest.warns(tk.PerformanceWarning, match="misses the tensor cores"):
        batched_bytes.compile(schedule={"tiles": {"i": 2}})


def test_a_target_refuses_what_it_lacks():
    with pytest.raises(tk.ArgumentError, match="sm_80 has no multicast"):
        matmul.matmul.compile(arch="sm_80", schedule={"cluster": 2})
    with pytest.raises(tk.ArgumentError, match="sm_80, sm_86, sm_89, sm_90a, sm_100, sm_120"):
        matmul.matmul.compile(arch="sm_75")


@pytest.mark.parametrize(
    ("warpgroups", "depth", "period"),
    [(1, 4, 100 + 80 / 0.8), (3, 4, 300), (1, 1, 50 + 350 + 100)],
    ids=["one warpgroup takes turns with itself", "several fill the busiest unit", "one slot exposes the load"],
)
def test_the_timeline_finds_what_bounds_a_loop(warpgroups, depth, period):
    steps = [Step("mma", {"tensor": 100}, 0, True, (), [(0, 0)]), Step("exp", {"alu": 80}, 0, False, (0,), [])]
    assert Timeline(steps, [Load("load", 50, 0, 350, depth)], warpgroups).period == pytest.approx(period, rel=0.1)


def test_one_schedule_for_several_grids_applies_where_it_can():
    first, second = launches(attention_and_norms, schedule={"stagger": True})
    assert first["schedule"]["stagger"] and not second["schedule"]["stagger"]


@tk.kernel(example="f16[N, 16], f16[16, 3], f32[16, 3, 3, 3]")
def padding_would_explode(x, w, y):
    out = tk.empty((len(x), 16, 3, 3, 3))
    for m in tk.grid(tk.tiles(len(x), size=16)):
        out[m] = (x[m, :] @ w[:, :])[:, None, None, None] * y[:] + y[:].sum(0)
    return out


def test_a_matmul_gives_up_its_tensor_cores_before_its_grid_is_refused():
    with pytest.warns(tk.PerformanceWarning, match="misses the tensor cores"):
        assert launches(padding_would_explode)[0]["schedule"]["products"] == ["scalar"]


@tk.kernel(example="f16[32, 16], i32[16, 16]")
def padding_would_spill(x, rows):
    out = tk.empty((3, 16, 16))
    for b in tk.grid(3):
        picked = tk.take_along_axis(x[:16, :] * b, rows[:, :], 0)
        total = tk.zeros((16, 16))
        for k in tk.tiles(16, size=16):
            total += (picked @ picked[:, k]).astype(tk.float16) @ x[k, :]
        out[b] = total
    return out


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
def test_no_thread_is_left_with_a_tile_far_beyond_its_registers(monkeypatch):
    def longest(arch):
        source = tk.kernel(padding_would_spill.__wrapped__).compile("f16[32, 16], i32[16, 16]", arch=arch).source
        return max(map(int, re.findall(r"^ *\w+ \w+\[(\d+)\];", source, re.MULTILINE)))

    assert longest("sm_80") <= 255
    monkeypatch.setattr(fallback, "LONGEST_IN_REGISTERS", 1 << 20)
    assert longest("sm_80") > 255
