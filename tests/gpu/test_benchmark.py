"""`benchmarks/gpu.py`, rehearsed."""

import json
import operator
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support import require

from benchmarks import gpu as benchmark
from benchmarks.gpu_suite import isolation, measuring
from benchmarks.gpu_suite.baselines import GPU_ONLY
from benchmarks.gpu_suite.workloads import WORKLOADS, Workload, relative_error


@pytest.mark.parametrize("prefix", ["layer_norm", pytest.param("", marks=pytest.mark.thorough)])
def test_the_rehearsal_checks_every_workload_and_baseline(prefix, tmp_path):
    for package in ("cupy", "torch", "triton"):
        require(package)
    command = [sys.executable, benchmark.__file__, prefix, "--rehearse", "--seconds", "1800"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "gpu.json").read_text())
    results = [record for record in report["results"] if record["implementation"] not in GPU_ONLY]
    assert report["rehearsal"] and [record for record in results if record["status"] != "ok"] == []
    ours = [record["workload"] for record in results if record["implementation"] == "tkdsl"]
    assert ours == [name for name in WORKLOADS if name.startswith(prefix)]
    assert {"Triton", *["cuBLAS", "flash SDPA"] * (not prefix)} <= {record["implementation"] for record in results}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name, arrays, constants",
    [
        ("_matmul", 4, {"BM": 64, "BN": 64, "BK": 32}),
        ("_softmax", 2, {"BN": 256}),
        ("_layer_norm", 4, {"BN": 256}),
        ("_attention", 4, {"CAUSAL": False, "BD": 32, "BM": 64, "BN": 32}),
        ("_attention", 4, {"CAUSAL": True, "BD": 32, "BM": 64, "BN": 32}),
    ],
)
def test_the_triton_baselines_compile_for_hopper(name, arrays, constants):
    """The rehearsal interprets them, and Triton's interpreter accepts more than its compiler does."""
    require("torch")
    triton, kernel = require("triton"), getattr(require("benchmarks.gpu_suite.triton_kernels"), name)
    kernel = kernel if isinstance(kernel, triton.JITFunction) else kernel.fn
    types = {name: "fp32" if name == "scale" else "i32" for name in kernel.arg_names}
    types |= dict.fromkeys(kernel.arg_names[:arrays], "*fp16") | dict.fromkeys(constants, "constexpr")
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    source = triton.compiler.ASTSource(kernel, types, constants)
    assert ".entry" in triton.compile(source, target, {"enable_fp_fusion": True, "num_stages": 1}).asm["ptx"]


def test_a_wrong_result_is_reported_and_not_timed(monkeypatch):
    require("cupy")
    samples = Workload.samples
    monkeypatch.setattr(Workload, "samples", lambda *args: [(at, (1.01 * x,)) for at, (x,) in samples(*args)])
    monkeypatch.setattr(measuring, "_prepared", measuring._prepared.__wrapped__)
    monkeypatch.setattr("benchmarks.gpu_suite.devices.Simulator.time", None)
    record = measuring.measure("sim", "softmax", "tkdsl")
    assert record["status"] == "wrong" and record["error"] == pytest.approx(0.01, abs=1e-3)


def test_nan_outside_the_sampled_rows_is_noticed():
    assert np.isnan(relative_error([np.array([1, np.nan])], [(slice(1), (np.ones(1),))]))


def test_running_out_of_time_still_writes_the_file(tmp_path):
    assert benchmark.main(["softmax", "--rehearse", "--seconds", "0", "-o", str(tmp_path / "out.json")]) == 1
    assert {record["status"] for record in json.loads((tmp_path / "out.json").read_text())["results"]} == {
        "out of time"
    }


@pytest.mark.parametrize(
    "task, seconds, status, problem",
    [
        ((operator.truediv, 1, 0), 600, "failed", "ZeroDivisionError"),
        ((sys.exit, "it differs"), 600, "failed", "it differs"),
        ((os._exit, 9), 600, "failed", "died"),
        ((time.sleep, 3600), 0.1, "hung", "no answer"),
    ],
)
def test_the_worker_carries_on_in_a_new_process(task, seconds, status, problem):
    with isolation.Worker(1800) as worker:
        first = worker.run(600, os.getpid).value
        assert worker.run(600, os.getpid).value == first
        outcome = worker.run(seconds, *task)
        assert outcome.status == status and problem in outcome.problem
        assert worker.run(600, os.getpid).value not in (None, first)


def test_a_task_that_the_deadline_cuts_short_has_not_hung():
    with isolation.Worker(0.5) as worker:
        assert worker.run(600, time.sleep, 3600).status == "out of time"
