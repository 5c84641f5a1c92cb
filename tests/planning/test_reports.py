"""`compile_for`, compiling gradients, and what a report says of a whole call."""

import json
import sys

import numpy as np
import pytest
from support import require

import tkdsl as tk
from benchmarks import plans
from benchmarks.gpu_suite import kernels
from tkdsl.backends import sim
from tkdsl.cli import main
from tkdsl.lowering.gpu.targets import find_machine

pytestmark = pytest.mark.usefixtures("without_nvrtc")


@tk.kernel(example="f32[M=512, N=1024], f32[N], i32[M]")
def scaled(x, weight, counts, *, power=2):
    return (x * weight).sum(axis=1) ** power * counts


@tk.kernel
def relax(x, steps, rate):
    for _ in range(int(steps * rate)):
        for _ in range(2):
            for m in tk.grid(tk.tiles(len(x), size=64)):
                x[m] = x[m] * 0.5 + 1


@pytest.mark.filterwarnings("ignore:.*2,000,000 short launches")
def test_host_loops_are_counted():
    x = np.zeros(6400, np.float32)
    few, many = (relax.compile_for(x, steps, 0.5).report.to_dict() for steps in (6, 2_000_000))
    assert not x.any()
    assert [(launch["blocks"], launch["starts"]) for launch in few["launches"] + many["launches"]] == [
        (100, 6),
        (100, 2_000_000),
    ]
    overlap = 5 * find_machine("sm_90a").launch_overlap_seconds
    assert few["predicted_seconds"] == pytest.approx(6 * few["launches"][0]["predicted"]["seconds"] - overlap)
    assert few["temporary_bytes"] == 0 and few["floor"]["bytes"] == 2 * x.nbytes
    assert "starts    6 times in a call, with 100 blocks" in str(relax.compile_for(x, 6, 0.5).report)


@tk.kernel
def reversed_twice(x):
    between, out = tk.empty_like(x), tk.empty_like(x)
    for i in tk.grid(len(x)):
        between[i] = x[len(x) - 1 - i]
    for i in tk.grid(len(x)):
        out[i] = between[len(x) - 1 - i]
    return out


@tk.kernel
def highest(x):
    out = tk.zeros_like(x[0])
    for i in tk.grid(len(x)):
        tk.atomic_max(out[:], x[i])
    return out


def test_figures_are_for_the_real_sizes():
    small, large = (reversed_twice.compile_for(np.empty((n, 4096), np.float32)).report.to_dict() for n in (5000, 8000))
    assert [launch["blocks"] for launch in small["launches"]] == [5000, 5000]
    assert small["temporary_bytes"] == 5000 * 4096 * 4
    assert large["floor_seconds"] / small["floor_seconds"] == pytest.approx(1.6)
    assert large["predicted_seconds"] / small["predicted_seconds"] == pytest.approx(1.6, rel=0.1)
    assert small["predicted_seconds"] > small["floor_seconds"]


def test_it_builds_what_a_call_runs(monkeypatch):
    require("cupy")
    monkeypatch.undo()
    x, bound = np.ones((3, 70), np.float32)[:, 1:], kernels.softmax.on("sim", arch="sm_80", schedule={"warps": 2})
    report = bound.compile_for(x).report.to_dict()
    with sim.recording() as records:
        bound(x)
    assert report["arch"] == "sm_80" and [record.entry for record in records] == [report["launches"][0]["entry"]]
    assert report["launches"][0]["threads"] == 64 and not any(
        "x:" in a and "16 bytes" in a for a in report["assumptions"]
    )


def test_meta_tensors_stand_for_arrays():
    torch = require("torch")
    x, weight, counts = torch.empty(64, 2048), torch.empty(2048), torch.empty(64, dtype=torch.int32)
    real, meta = (x, weight, counts), [item.to("meta") for item in (x, weight, counts)]
    assert scaled.compile_for(*meta, power=3).source == scaled.compile_for(*real, power=3).source
    assert scaled.compile_for(meta[0][:, 1:], meta[1][1:], meta[2]).source != scaled.compile_for(*meta).source
    meta[1].requires_grad_()
    assert scaled.compile_for(*meta).report.to_dict()["kernel"] == "scaled_forward"
    assert scaled.compile_for(*meta, gradient=True).report.to_dict()["signature"].count("f32[x.shape[0], ") == 1


def test_a_gradient_is_compiled_for_a_signature():
    by_both, by_weight = (scaled.compile(gradient=by).report.to_dict()["signature"] for by in (True, "weight"))
    assert by_both.startswith("scaled_backward(x: f32[M, N], weight: f32[N], counts: i32[M], result: f32[M]")
    assert by_both.endswith("-> f32[M, N], f32[N]") and by_weight.endswith("-> f32[N]")


def test_refusals():
    x = np.zeros(64, np.float32)
    with pytest.raises(tk.ArgumentError, match="bound to another back end"):
        relax.on("interpreter").compile_for(x, 1, 1.0)
    with pytest.raises(tk.ArgumentError, match="missing a required argument"):
        relax.compile_for(x)
    with pytest.raises(tk.ArgumentError, match="no array of floats named `counts`"):
        scaled.compile(gradient=["x", "counts"])
    with pytest.raises(tk.ArgumentError, match="`gradient` is 1"):
        scaled.compile(gradient=1)
    with pytest.raises(tk.ArgumentError, match="`gradient` is array"):
        relax.compile_for(x, 1, 1.0, gradient=np.ones(2))
    with pytest.raises(tk.ArgumentError, match="returns no array of floats"):
        relax.compile_for(x, 1, 1.0, gradient=True)
    with pytest.raises(tk.CompileError, match="atomic maximum"):
        highest.compile("f32[N, 8]", gradient=True)
    (own := tk.kernel(scaled, example=scaled.example)).backward(lambda *args: None)
    with pytest.raises(tk.ArgumentError, match="has a registered backward"):
        own.compile(gradient=True)


def test_the_commands_take_gradients(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # A command adds its kernel's folder.
    target = [f"{kernels.__file__}:swiglu", "--sig", "f16[N=65536], f16[N]"]
    assert main(["compile", "--gradient", *target, "--header"]) == 0
    assert "d_result" in (tmp_path / "swiglu_backward.h").read_text()
    assert main(["explain", *target, "--gradient-by", "up", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["floor"]["bytes"] == 3 * 2 * 65536
    assert main(["explain", *target, "--gradient", "--counts"]) == 1 and "--counts" in capsys.readouterr().err


@pytest.mark.thorough
def test_the_benchmark_prints_and_writes_its_rows(tmp_path, capsys):
    assert plans.main(["swiglu", "linear_1280", "-o", str(path := tmp_path / "plans.json")]) == 0
    assert "x its signature" in capsys.readouterr().out
    assert all(row["predicted_seconds"] >= row["floor_seconds"] > 0 for row in json.loads(path.read_text()).values())
