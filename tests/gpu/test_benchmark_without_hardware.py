"""What a rehearsal of the benchmark cannot reach, on the stub driver, a made-up clock and Triton's compiler."""

import contextlib
import json
import math
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
from launcher import conftest as launching
from launcher.fake_arrays import CUPY_STREAMS
from support import require, thorough

import tkdsl as tk
from benchmarks import gpu_fit
from benchmarks.gpu_suite import fitting, handwritten, ladder, microbenchmarks
from benchmarks.gpu_suite.building import build_module, priced_launches, shortlist
from benchmarks.gpu_suite.workloads import WORKLOADS
from tkdsl.lowering.gpu.scheduler.cost_model import estimate
from tkdsl.lowering.gpu.targets import find_machine
from tkdsl.lowering.schedule_files import as_fields

gpu, use_driver, stub_library = launching.gpu, launching.use_driver, launching.stub_library
H100 = find_machine("sm_90a")


def test_handwritten_kernels_launch_through_the_driver(gpu):
    gpu.binaries.append(handwritten.binary("cuda"))
    gpu.contexts.append(gpu.primary[0])
    handwritten.launch("cuda", "exchange", 1, 256, gpu.cupy_array(ones := np.ones(256, np.float32)), 3)
    assert ones.tolist() == [8] * 256 and gpu.launches[-1].stream == CUPY_STREAMS[0]


@pytest.mark.parametrize("rung", ["TMA", *map(thorough, ["cp.async and mma.sync", "persistence", "tuned attention"])])
def test_a_rung_runs_through_the_driver(rung, gpu, monkeypatch):
    monkeypatch.setattr("demo.to_gpu", gpu.cupy_array)
    monkeypatch.setattr("demo.to_host", lambda x: x.array)
    gpu.binaries.append(handwritten.binary("cuda"))
    gpu.contexts.append(gpu.primary[0])
    record = ladder.build("cuda", rung) | ladder.check("cuda", rung) | ladder.compare_with_simulator("cuda", rung)
    assert "problem" not in record and record["simulator_error"] == 0 and len(gpu.launches) == 1


class Clock:
    """Stands in for `torch.cuda`. A flush takes 80 us, and a call 7 us after one and otherwise 4."""

    def __init__(self):
        self.now, self.is_cold, self.captured = 0.0, False, None

    def run(self, name):
        if self.captured is not None:
            self.captured.append(name)
            return
        self.now += 80e-3 if name == "flush" else 7e-3 if self.is_cold else 4e-3
        self.is_cold = name == "flush"

    def Event(self, *, enable_timing):
        event = SimpleNamespace(synchronize=self.synchronize, elapsed_time=lambda stop: stop.time - event.time)
        event.record = lambda: setattr(event, "time", self.now)
        return event

    def CUDAGraph(self):
        graph = SimpleNamespace(replay=lambda: list(map(self.run, graph.names)))
        return graph

    @contextlib.contextmanager
    def graph(self, graph, *, stream, capture_error_mode):
        graph.names = self.captured = []
        yield
        self.captured = None

    def synchronize(self):
        assert self.captured is None

    current_stream = Stream = object


@pytest.mark.parametrize("in_graph", [True, False])
def test_the_timer_takes_the_flushes_off(in_graph, monkeypatch):
    timing, clock = require("benchmarks.gpu_suite.timing"), Clock()
    scratch = SimpleNamespace(sum=lambda: clock.run("flush"))
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=clock, zeros=lambda count, device: scratch))
    monkeypatch.setattr(timing, "torch_device", str)
    cold, warm, _ = timing.time_call("cuda", lambda: clock.run("call"), in_graph)
    assert cold == pytest.approx(7e-6) and warm == pytest.approx(4e-6, rel=0.02)


def test_measurements_become_the_models_constants():
    measured = {"tensor_flops_per_second": 798e12, "light_load_hertz": 2e9, "barrier_seconds": 30e-9}
    measured |= {"dram_load_seconds": 400e-9, "l2_bytes_per_second": 5.5e12, "wgmma_seconds": None}
    constants = microbenchmarks.constants_from([{"name": k, "value": v} for k, v in measured.items()], H100)
    expected = {"gigahertz": 1.64, "boost": 1.22, "barrier_cycles": 60, "load_latency": 656, "l2_rate": 25.4}
    assert constants == pytest.approx(expected, rel=2e-3) and constants.keys() <= set(fitting.FITTED)


def test_a_prediction_is_for_the_sizes_of_the_call():
    require("cupy")
    workload, seconds = WORKLOADS["attention 64"], []
    for heads in (32, 64):
        arguments = [np.empty((4, heads, 1024, 64), np.float16)] * 3
        seconds.append(build_module(workload.kernel.on("sim"), arguments, {}, H100).predicted_seconds())
    assert 0.2 < workload.flops(4, 64, 1024, 64) / seconds[1] / H100.flops_per_second < 1
    assert seconds[1] / seconds[0] == pytest.approx(2, rel=0.1)


@pytest.mark.thorough
def test_the_fit_recovers_a_gpu_that_differs_from_the_model(tmp_path, capsys):
    truth, results = replace(H100, gigahertz=1.2, dram_bytes_per_second=2.2e12, launch_seconds=3e-6), []
    for name, sizes in [("matmul NN", (2048,) * 3), ("matmul NT", (256,) * 3), ("softmax", (4096, 1024))]:
        workload = WORKLOADS[name]
        call = workload.make(*sizes), workload.constants
        for schedule in shortlist(workload.kernel.on("sim"), *call, 3):
            (c,) = (x.choice for x in priced_launches(workload.kernel.on("sim", schedule=schedule), *call, H100))
            time = {"microseconds": 1e6 * estimate(c.footprint, c.schedule, truth).cost}
            results.append({"workload": name, "implementation": "tkdsl", "sizes": sizes} | time)
            results[-1]["schedule"] = [as_fields(c.schedule)]
    (path := tmp_path / "gpu.json").write_text(
        json.dumps({"machine": asdict(H100), "results": results, "constants": []})
    )
    gpu_fit.main([str(path)])
    rows = {words[0]: words[1:] for words in map(str.split, capsys.readouterr().out.splitlines()) if words}
    before, after = (float(rows[label][1].rstrip("%")) for label in ("before", "after"))
    assert before > 20 and after < 1 and math.isclose(float(rows["gigahertz"][-1]), 1.2, rel_tol=0.05)


@tk.kernel
def count_up(x, times):
    for _ in range(times):
        for t in tk.grid(tk.tiles(len(x))):
            x[t] += 1


def test_the_fit_prices_a_call_as_the_compiler_does():
    require("cupy")
    call = count_up.on("sim"), [np.zeros(4096, np.float32), 10], {}, H100
    timing = fitting.Timing("ten launches", math.nan, priced_launches(*call))
    assert timing.predicted(H100) == pytest.approx(build_module(*call).predicted_seconds())
    assert timing.predicted(H100) > 5 * H100.launch_seconds


@pytest.mark.parametrize(
    "content, message",
    [
        ("{", "cannot read"),
        ("[]", "is not a file that"),
        ({"results": [], "constants": []}, "a rehearsal times nothing"),
    ],
)
def test_the_fit_refuses_a_file_without_times(content, message, tmp_path):
    text = content if isinstance(content, str) else json.dumps(content | {"machine": asdict(H100)})
    (path := tmp_path / "gpu.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        gpu_fit.main([str(path)])


def triton_configurations():
    for name, workload in WORKLOADS.items():
        for peer in (peer for peer in workload.peers if peer.name == "Triton"):
            yield from (thorough(name, peer, configuration) for configuration in peer.configurations)


@pytest.mark.parametrize("name, peer, configuration", list(triton_configurations()))
def test_the_triton_peers_compile_for_hopper_and_fit(name, peer, configuration, monkeypatch):
    """The rehearsal interprets them, and Triton's interpreter accepts more than its compiler does."""
    torch, triton, built = require("torch"), require("triton"), []
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    hopper = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    monkeypatch.setattr(type(triton.runtime.driver), "active", hopper)
    monkeypatch.setattr(
        triton.JITFunction, "__getitem__", lambda f, grid: lambda *a, **k: built.append(f.warmup(*a, grid=grid, **k))
    )
    workload = WORKLOADS[name]
    peer.bind(configuration, list(map(torch.from_numpy, workload.make(*workload.full))), workload.constants)()
    assert built[0].metadata.shared <= H100.shared_bytes
    assert ("wgmma" in built[0].asm["ptx"]) == (workload.flops is not None)
