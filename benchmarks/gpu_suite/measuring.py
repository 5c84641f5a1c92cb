"""The workloads' tasks, which run in the workers: build an entry, check it, and time it.

No task needs an earlier one to have run in its process, so a worker can be replaced at any time. It is only quicker
where the entry was built.
"""

import copy
import importlib.util
import math
import os
import time
import traceback
from functools import cache, cached_property, lru_cache, partial
from unittest import mock

import demo
import numpy as np

from benchmarks.gpu_suite.building import backward_call, schedule_fields, shortlist
from benchmarks.gpu_suite.checking import verdict
from benchmarks.gpu_suite.devices import features_of
from benchmarks.gpu_suite.entries import OURS, find_workload
from benchmarks.gpu_suite.models import MODELS
from benchmarks.gpu_suite.workloads import WORKLOADS

PEER_TOLERANCE = 2e-2  # only to show that a peer does the same work; some round their intermediates
_CHECKS = {"cuda": 3, "sim": 1}  # a race may not show in every call, except on the simulator


class _Case:
    """A workload's inputs, on the host and as tensors, and the results that they should give."""

    def __init__(self, backend, name):
        from benchmarks.gpu_suite import timing

        self.workload, self.is_real, self.device = WORKLOADS[name], backend == "cuda", timing.torch_device(backend)
        self.sizes = self.workload.full if self.is_real else self.workload.small
        self.arrays = self.workload.make(*self.sizes)
        self.tensors = list(map(self._tensor, self.arrays))

    def _tensor(self, item):
        import torch

        if isinstance(item, list):
            return list(map(self._tensor, item))
        if not isinstance(item, np.ndarray):
            return item
        bits = torch.from_numpy(item.view(f"i{item.itemsize}"))  # torch takes no fp8 from NumPy
        return bits.to(self.device, copy=True).view(getattr(torch, item.dtype.name))

    def results_of(self, call):
        """A call that updates lists starts from their first values."""
        if not self.workload.has_lists:
            return _as_tuple(call())
        members = demo.outcome(None, self.tensors)
        for member, array in zip(members, demo.outcome(None, self.arrays)):
            member.copy_(self._tensor(array))
        call()
        return tuple(member.clone() for member in members)

    @cached_property
    def references(self):
        """By the field that holds the error against each: its results, and their index in the kernel's."""
        import torch

        from benchmarks.gpu_suite.formulas import find_formula, in_float64

        workload, found = self.workload, {}
        if formula := find_formula(workload.example, torch.float64):
            found["error"] = in_float64(formula, self.tensors, workload.constants, workload.gradient), ...
            torch.cuda.empty_cache()  # the other workers need the room
        if workload.numpy_reference and (workload.sample or not (formula and self.is_real)):
            arrays, index = workload.sample(*self.arrays) if workload.sample else (self.arrays, ...)
            results = tuple(map(self._tensor, _as_tuple(workload.numpy_reference(arrays))))
            found["numpy_error" if formula else "error"] = results, index
        return found

    def errors(self, results, is_complete):
        """A peer may give only the first results."""
        return {
            field: max(
                (_relative_error(got[index], want) for got, want in zip(results, expected, strict=is_complete)),
                default=0.0,
            )
            for field, (expected, index) in self.references.items()
        }


class _ModelCase(_Case):
    """`tensors` are a module and its inputs."""

    def __init__(self, backend, name):
        from benchmarks.gpu_suite import timing

        self.workload, self.backend = MODELS[name], backend
        self.sizes = self.workload.full if backend == "cuda" else self.workload.small
        self.tensors = self.workload.make(self.sizes, timing.torch_device(backend))

    @cached_property
    def references(self):
        """In float32, since attention in float64 would store its scores."""
        module, *inputs = self.tensors
        return {"error": (_as_tuple(copy.deepcopy(module).float()(*(x.float() for x in inputs))), ...)}

    @cached_property
    def ours(self):
        """The call, and the report on its graph."""
        import torch

        from tkdsl.torch.backend import compile_graph

        (module, *inputs), reports = self.tensors, []
        compiled = torch.compile(module, backend=compile_graph, dynamic=False, options={"report": reports.append})
        with mock.patch.dict(os.environ, TKDSL_BACKEND=self.backend):
            compiled(*inputs)
        return partial(compiled, *inputs), reports


def _as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _relative_error(got, want):
    """Infinite, rather than NaN, so that it is the greatest."""
    error = ((got.double() - want).abs().max() / want.abs().max()).item() if got.shape == want.shape else math.inf
    return math.inf if math.isnan(error) else error


@lru_cache(maxsize=1)
def _case(backend, name):
    return (_ModelCase if name in MODELS else _Case)(backend, name)


@cache
def _shortlist(backend, name):
    case = _case(backend, name)
    workload = case.workload
    return shortlist(workload.kernel.on(backend), case.tensors, workload.constants, 1 + workload.runners_up)


def _our_kernel(backend, entry):
    schedule = None if entry.implementation == OURS else _shortlist(backend, entry.workload)[entry.variant]
    return WORKLOADS[entry.workload].kernel.on(backend, schedule=schedule)


def _call(backend, entry):
    case = _case(backend, entry.workload)
    if peer := entry.peer:
        return peer.bind(peer.configurations[entry.variant], case.tensors, case.workload.constants)
    if entry.workload in MODELS:
        return case.ours[0]
    if case.workload.gradient:
        return backward_call(_our_kernel(backend, entry), case.tensors, case.workload.constants)
    return partial(_our_kernel(backend, entry), *case.tensors, **case.workload.constants)


def build(backend, entry):
    """All that may rightly take long: inputs, references and compiling. Only a model launches tkdsl's kernels."""
    case = _case(backend, entry.workload)
    record = {"sizes": case.sizes, "references": list(case.references)}
    start = time.perf_counter()
    record |= _build_peer(backend, entry) if entry.peer else _build_ours(backend, entry, case)
    return record | {"first_call_seconds": time.perf_counter() - start}


def _build_model(case):
    _, reports = case.ours
    if any(report.left or any(kernel.failure for kernel in report.kernels) for report in reports):
        return {"status": "failed", "problem": "\n".join(map(str, reports))}
    return {"kernels": sum(len(report.kernels) for report in reports)}


def _build_ours(backend, entry, case):
    if entry.workload in MODELS:
        return _build_model(case)
    if entry.variant and entry.variant >= len(_shortlist(backend, entry.workload)):
        return {"status": "unavailable", "problem": "the scheduler has no more schedules that differ"}
    options = case.workload.constants | {"gradient": case.workload.gradient}
    built = _our_kernel(backend, entry).compile_for(*case.tensors, **options)
    module = (built.parts[0] if case.workload.has_lists else built)._module
    seconds = built.report.to_dict()["predicted_seconds"] if case.workload.has_lists else module.predicted_seconds()
    return {
        "schedule": schedule_fields(module),
        "features": features_of(module.binary.ptx, module.schedules),
        "spill_bytes": sum(verdict.spill_bytes for verdict in module.verdicts),
        "predicted_microseconds": 1e6 * seconds,
    }


def _build_peer(backend, entry):
    """Peers compile in their first call."""
    from benchmarks.gpu_suite import timing

    peer = entry.peer
    if peer.needs_gpu and backend != "cuda":
        return {"status": "unavailable", "problem": "it needs a GPU"}
    if peer.name == "Triton" and not importlib.util.find_spec("triton"):
        return {"status": "unavailable", "problem": "it needs Triton"}
    record = {"configuration": peer.configurations[entry.variant]}
    try:
        _call(backend, entry)()
    except Exception:
        record |= {"status": "failed", "problem": traceback.format_exc(-3)[-2000:]}
    timing.finish(backend)  # raises if CUDA is spoilt; otherwise, the worker lives on with all that it has compiled
    return record


def check(backend, entry):
    case, call = _case(backend, entry.workload), _call(backend, entry)
    for _ in range(_CHECKS[backend]):
        results = case.results_of(call)
        tolerance = PEER_TOLERANCE if entry.peer else case.workload.tolerance
        record = verdict(tolerance, **case.errors(results, is_complete=not entry.peer))
        if record["status"] != "ok":
            break
        for result in results:  # the next call may be given this memory, and must not find the answer there
            result.detach().fill_(math.nan if result.is_floating_point() else 85)
    return record if results else {}


def warm_up(backend, entry):
    """Compiles an entry that another process has checked, mostly from the caches on disk."""
    from benchmarks.gpu_suite import timing

    _call(backend, entry)()
    timing.finish(backend)


def measure(backend, entry, in_graph):
    from benchmarks.gpu_suite import timing

    cold, warm, host = (1e6 * seconds for seconds in timing.time_call(backend, _call(backend, entry), in_graph))
    if math.isnan(cold):
        return {}
    record = {"microseconds": cold, "warm_microseconds": warm, "host_microseconds": host, "in_graph": in_graph}
    if flops := (workload := find_workload(entry.workload)).flops:
        record["teraflops"] = flops(*workload.full) / cold / 1e6
    return record


def release():
    """The workers share the GPU's memory."""
    import torch

    _case.cache_clear()
    torch.cuda.empty_cache()
