"""`benchmarks/gpu.py`, rehearsed."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support import require, thorough

from benchmarks import gpu as benchmark
from benchmarks.gpu_suite import isolation, ladder, measuring, sanitizer, summary
from benchmarks.gpu_suite.entries import Entry
from benchmarks.gpu_suite.models import MODELS
from benchmarks.gpu_suite.workloads import WORKLOADS


@pytest.fixture(autouse=True)
def packages():
    for package in ("cupy", "torch", "triton"):
        require(package)


def rehearse(folder, *arguments):
    command = [sys.executable, benchmark.__file__, *arguments, "--rehearse", "--workers", "1"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and done.stdout.endswith("wrote gpu.json\n"), done.stdout + done.stderr
    return json.loads((folder / "gpu.json").read_text())


@pytest.mark.thorough
def test_the_main_job_runs_on_its_tuned_path(tmp_path):
    rungs = rehearse(tmp_path, "ladder tuned")["ladder"]
    assert [(rung["rung"], rung["status"]) for rung in rungs] == [("tuned matmul", "ok"), ("tuned attention", "ok")]
    for rung in rungs:
        assert {"TMA", "wgmma", "warp roles"} <= set(rung["features"]) and 0 < rung["error"] < 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("prefix", ["matmul_moe", None])
def test_the_rehearsal_checks_every_workload_and_peer(prefix, tmp_path):
    report = rehearse(tmp_path, *filter(None, [prefix]))
    records = [*report["ladder"], *report["results"], *report["constants"]]
    assert report["rehearsal"] and [r for r in records if r["status"] not in ("ok", "unavailable")] == []
    ours = [record for record in report["results"] if record["implementation"] == "tkdsl"]
    usual = [name for name, workload in WORKLOADS.items() if workload.by_default]
    assert [record["workload"] for record in ours] == [
        name for name in [*usual, *MODELS] if name.startswith(prefix or "")
    ]
    for record in (record for record in ours if record["workload"] in WORKLOADS):
        assert record["schedule"] and record["predicted_microseconds"] > 0 and "microseconds" not in record
        workload = WORKLOADS[record["workload"]]
        assert max(record["error"], record["numpy_error"] if workload.numpy_reference else 0) <= workload.tolerance
    expected = {"cuBLAS"} if prefix else {"cuBLAS", "flash SDPA", "Inductor", "Triton", "tkdsl runner-up"}
    assert expected <= {record["implementation"] for record in report["results"] if record["status"] == "ok"}


def one_call_of_each_kind():
    kinds = {(x.example, x.gradient): name for name, x in WORKLOADS.items() if name.startswith("call ")}
    return [name if name == "call swiglu" else thorough(name) for name in kinds.values()]


@pytest.mark.parametrize("name", one_call_of_each_kind())
def test_a_call_agrees_with_its_formula(name):
    assert measuring.build("sim", Entry(name))["predicted_microseconds"] > 0
    assert measuring.check("sim", Entry(name))["status"] == "ok"


@pytest.mark.parametrize("rung", [rung if rung in ("wgmma", "TMA stores") else thorough(rung) for rung in ladder.RUNGS])
def test_a_rung_has_the_features_that_it_names(rung):
    assert "problem" not in ladder.build("sim", rung)


@pytest.mark.parametrize("factor, error", [(1.01, pytest.approx(0.01, abs=1e-3)), (math.nan, None)])
def test_a_wrong_result_is_reported(factor, error, monkeypatch):
    name = f"softmax times {factor}"
    monkeypatch.setitem(WORKLOADS, name, WORKLOADS["softmax"])
    monkeypatch.setattr("benchmarks.gpu_suite.formulas.softmax", lambda x: factor * x.softmax(-1))
    record = measuring.check("sim", Entry(name))
    assert record["status"] == "wrong" and record["error"] == error


def test_a_workload_without_a_formula_is_checked_by_numpy(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "new", replace(WORKLOADS["softmax"], peers=()))
    monkeypatch.delattr("benchmarks.gpu_suite.formulas.softmax")
    assert measuring.check("sim", Entry("new")) == {"status": "ok", "error": pytest.approx(3e-4, abs=2e-4)}


def test_a_batch_gets_its_reference_in_parts():
    torch, formulas, workload = (
        require("torch"),
        require("benchmarks.gpu_suite.formulas"),
        WORKLOADS["attention_backward"],
    )
    arrays = workload.make(2, 2, 8, 4)
    results = formulas.in_float64(formulas.attention_backward, list(map(torch.from_numpy, arrays)), {})
    torch.testing.assert_close(results, tuple(map(torch.from_numpy, workload.numpy_reference(arrays))))


def test_running_out_of_time_still_writes_the_file(tmp_path):
    assert benchmark.main(["softmax", "--rehearse", "--seconds", "0", "-o", str(tmp_path / "out.json")]) == 1
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert {record["status"] for record in results} == {"out of time", "not reached"}


def test_the_visit_outlives_a_hang_and_names_the_feature(tmp_path, monkeypatch, capsys):
    def run(worker, seconds, task, backend=None, *subject):
        assert json.loads(path.read_text())["rehearsal"], "results are written as they arrive"
        if task is ladder.check and subject[0] in ("clusters", "persistence"):
            return isolation.Outcome("hung", problem="no answer")
        if task is measuring.measure:
            return isolation.Outcome("ok", {"microseconds": 15.0 if subject[0].peer else 10.0 + subject[0].variant})
        return isolation.Outcome("ok", {"device": "a card"})

    monkeypatch.setattr(isolation.Worker, "run", run)
    assert benchmark.main(["ladder", "softmax", "--rehearse", "-o", str(path := tmp_path / "out.json")]) == 1
    table = capsys.readouterr().out.partition("a card")[2]
    assert "the lowest rung that fails: clusters" in table and "geometric mean 1.50" in table
    assert [record["rung"] for record in summary.faults(json.loads(path.read_text()))] == ["clusters", "persistence"]


def test_what_a_lost_process_had_compiled_is_compiled_again_before_any_timing(tmp_path, monkeypatch):
    tasks = []

    def run(worker, seconds, task, backend=None, entry=None, *_):
        tasks.append((task, entry))
        is_cut_short = task is measuring.build and entry == Entry("softmax", "Inductor")
        worker.process = None if is_cut_short else worker.process or object()
        return isolation.Outcome("out of time") if is_cut_short else isolation.Outcome("ok", {"device": "a card"})

    monkeypatch.setattr(isolation.Worker, "run", run)
    monkeypatch.setattr(isolation.Worker, "stop", lambda worker: None)
    monkeypatch.setattr(isolation.Worker, "cancel", lambda worker: None)
    assert benchmark.main(["softmax", "--rehearse", "--workers", "1", "-o", str(tmp_path / "out.json")]) == 0
    checked = [entry for task, entry in tasks if task is measuring.check]
    later = [(task, entry) for task, entry in tasks if task in (measuring.warm_up, measuring.measure)]
    assert [task for task, _ in later] == [measuring.warm_up] * len(checked) + [measuring.measure] * len(checked)
    assert later[0][1] == Entry("softmax") and {entry for _, entry in later} == set(checked)


def test_a_second_try_keeps_the_figures_of_the_first(tmp_path):
    path, earlier = tmp_path / "gpu.json", [json.dumps({"rehearsal": False, "seconds": n}) for n in (1, 2)]
    for text in [*earlier, json.dumps({"rehearsal": True})]:
        path.write_text(text)
        benchmark.main(["softmax", "--rehearse", "--seconds", "0", "-o", str(path)])
    assert [kept.read_text() for kept in sorted(tmp_path.glob("gpu.*.json"))] == earlier


def test_the_table_outlives_a_time_that_noise_made_negative():
    times = {("softmax", "tkdsl"): -0.1, ("softmax", "torch"): 2, ("rope", "tkdsl"): 2, ("rope", "torch"): 3}
    results = [{"workload": w, "implementation": i, "status": "ok", "microseconds": t} for (w, i), t in times.items()]
    report = {"device": "a card", "seconds": 1, "results": results, "ladder": [], "constants": [], "sanitizer": []}
    assert "geometric mean 1.50" in summary.table(report)


@pytest.mark.parametrize(
    "arguments, message",
    [(["sofmax"], "try one of: softmax"), (["--seconds", "nan"], "0 or more"), (["-o", "-"], "needs a file")],
)
def test_a_bad_argument_is_refused_briefly(arguments, message, capsys):
    with pytest.raises(SystemExit):
        benchmark.main(arguments)
    assert message in (error := capsys.readouterr().err) and len(error) < 1000


@pytest.mark.parametrize(
    "script, status",
    [
        ("echo '========= ERROR SUMMARY: 0 errors'", "ok"),
        ("echo '========= Invalid __global__ write of size 4 bytes'; exit $4", "wrong"),
        ("echo '========= Error: Device not supported'; exit $4", "unavailable"),
        ("exit 1", "failed"),
        ("sleep 600 & wait", "out of time"),
    ],
)
def test_the_sanitizers_verdicts(script, status, tmp_path, monkeypatch):
    (program := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert sanitizer.sanitize("cuda", "matmul", "memcheck", 0.2 if "sleep" in script else 60)["status"] == status


def test_one_message_names_all_the_wheels_to_fetch():
    hide = "import sys; sys.modules.update(lark=None, tqdm=None); from benchmarks import gpu; gpu.main([])"
    done = subprocess.run([sys.executable, "-c", hide], cwd=benchmark.checkout.ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "pip download --no-deps -d wheels lark tqdm" in done.stderr
