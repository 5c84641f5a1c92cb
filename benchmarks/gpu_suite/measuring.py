"""The tasks that run in the worker: check one implementation of one workload, then time it."""

import importlib.metadata
import importlib.util
import math
import os
import time
from functools import lru_cache, partial

from benchmarks.gpu_suite.baselines import BASELINES, GPU_ONLY
from benchmarks.gpu_suite.devices import open_device
from benchmarks.gpu_suite.workloads import WORKLOADS, as_tuple, relative_error

OURS = "tkdsl"
BASELINE_TOLERANCE = 2e-2  # only to show that a baseline does the same work; some round their intermediates


def describe(backend):
    packages = {d.metadata["Name"]: d.version for d in importlib.metadata.distributions()}
    wanted = ("tkdsl", "cupy", "torch", "triton", "nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-cudnn")
    return open_device(backend).describe() | {"versions": {k: v for k, v in packages.items() if k.startswith(wanted)}}


@lru_cache(maxsize=1)
def _prepared(backend, name):
    workload, device = WORKLOADS[name], open_device(backend)
    sizes = workload.full if device.is_real else workload.small
    arguments = workload.make(*sizes)
    return device, sizes, list(map(device.put, arguments)), workload.samples(arguments)


def check(backend, name, implementation=OURS):
    """Gives the record so far, and the call that was checked."""
    workload, (device, sizes, arguments, samples) = WORKLOADS[name], _prepared(backend, name)
    if implementation == OURS:
        call, tolerance = partial(workload.kernel.on(backend), *arguments, **workload.constants), workload.tolerance
    elif missing := _missing(device, implementation):
        return {"status": "unavailable", "problem": f"it needs {missing}"}, None
    else:
        import torch

        baseline = BASELINES[workload.family][implementation]
        call, tolerance = baseline(*map(torch.from_dlpack, arguments), **workload.constants), BASELINE_TOLERANCE
    start = time.perf_counter()
    results = as_tuple(call())
    seconds = time.perf_counter() - start
    error = relative_error([device.fetch(result) for result in results], samples)
    record = {"status": "ok", "sizes": sizes, "first_call_seconds": seconds}
    if not error <= tolerance:
        record |= {"status": "wrong", "problem": f"the relative error is {error:.1e}, above {tolerance}"}
    return record | {"error": error if math.isfinite(error) else None}, call


def measure(backend, name, implementation):
    record, call = check(backend, name, implementation)
    if record["status"] != "ok":
        return record
    workload, (device, sizes, *_) = WORKLOADS[name], _prepared(backend, name)
    record |= device.time(call)
    if workload.flops and "microseconds" in record:
        record["teraflops"] = workload.flops(*sizes) / record["microseconds"] / 1e6
    return record


def _missing(device, implementation):
    if implementation in GPU_ONLY and not device.is_real:
        return "a GPU"
    for package in ("torch", "triton") if implementation == "Triton" else ("torch",):
        if importlib.util.find_spec(package) is None:
            return package
    if not device.is_real:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not importlib.import_module("torch").cuda.is_available():
        return "a CUDA build of torch"
    return None
