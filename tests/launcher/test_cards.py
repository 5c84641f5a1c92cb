"""What the scheduler and the launcher learn from the driver about the card at hand."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from matmul import matmul
from support import require

import tkdsl as tk
from tkdsl.backends.cuda.launch.array_libraries import copy_to_cupy
from tkdsl.backends.cuda.launch.devices import describe_device


def double(x):
    return x * 2


def test_an_h200_gets_its_own_bandwidth_and_l2(gpu):
    gpu.name, gpu.l2_bytes, gpu.memory_kilohertz, gpu.memory_bus_bits = b"NVIDIA H200", 60 << 20, 3_201_000, 6016
    machine = describe_device(0, "sm_90a")
    assert (machine.card, machine.l2_bytes) == ("NVIDIA H200", 60 << 20)
    assert machine.dram_bytes_per_second == pytest.approx(4.3e12, rel=0.01)


@pytest.mark.parametrize("cluster, blocks", [(2, 132), (4, 116), (8, 112)])
@pytest.mark.sampled(1)
def test_without_a_gpu_clusters_fit_as_in_cutlass(cluster, blocks):
    (launch,) = matmul.compile(schedule={"cluster": cluster}).report.to_dict()["launches"]
    assert launch["schedule"]["blocks"] == blocks


def test_the_driver_says_how_many_clusters_fit(gpu):
    gpu.simulate, gpu.gpcs = False, (18, 18, 18, 18, 18, 16, 16, 10)
    a, b, bias = (gpu.cupy_array(np.empty(shape, np.float16)) for shape in ((4096, 64), (64, 4096), 4096))
    matmul.on("cuda", schedule={"cluster": 4})(a, b, bias)
    assert gpu.launches[-1].blocks == 120 and not gpu.contexts


def test_code_for_an_older_gpu_is_loaded_as_ptx(gpu):
    x = gpu.cupy_array(np.ones(40, np.float32))
    assert tk.kernel(double).on("cuda", arch="sm_80")(x).array.tolist() == [2] * 40
    assert gpu.capture_mode == gpu.constant("CU_STREAM_CAPTURE_MODE_GLOBAL")


def test_code_that_only_hopper_runs_is_refused_elsewhere(gpu):
    gpu.capability = (10, 0)
    with pytest.raises(tk.BackendError, match="leave out `arch=`"):
        tk.kernel(double).on("cuda", arch="sm_90a")(gpu.cupy_array(np.ones(40, np.float32)))


@pytest.mark.parametrize("filed, asked", [("sm_100a", "sm_100"), ("sm_100", "sm_100a")])
def test_both_spellings_name_one_target(filed, asked):
    require("cupy")
    kernel, schedule = tk.kernel(double), {"version": 1, "target": filed, "launches": [{}]}
    assert kernel.on("sim", arch=asked, schedule=schedule)(np.ones(4, np.float32)).tolist() == [2] * 4
    assert "sm_100a" in kernel.compile("f32[N]", asked, schedule=schedule).source
    with pytest.raises(tk.ArgumentError, match="for the target"):
        kernel.on("sim", arch="sm_120", schedule=schedule)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (2, 1, 0)])
def test_a_copy_to_the_gpu_keeps_the_order_of_the_axes(order, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=lambda x: x.copy(order="A")))
    array = np.arange(24).reshape(2, 3, 4).transpose(order)
    assert (copy := copy_to_cupy(array)).strides == array.strides and np.array_equal(copy, array)
