"""What the `torch.compile` back end needs on a GPU machine, shown without one."""

import re

import pytest
import torch
from pytorch.eager import assert_like_eager
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tkdsl.torch
from benchmarks.gpu_suite.models import MODELS
from benchmarks.gpu_suite.torch_models import report_for_gpu
from tkdsl.torch.backend.decompositions import decompositions
from tkdsl.torch.backend.rewriting import rewrite


@pytest.mark.parametrize("dtype, fused", [(torch.float32, 0), (torch.float16, 1)])
def test_a_large_matmul_is_a_kernel_unless_that_would_miss_the_tensor_cores(dtype, fused):
    with FakeTensorMode():
        inputs = [torch.empty(4096, 4096, device="cuda", dtype=dtype) for _ in range(2)]
        _, report = rewrite(make_fx(torch.mm, decompositions())(*inputs).graph)
    assert len(report.kernels) == fused == 1 - report.left.total()
    assert not any(kernel.failure or kernel.warnings for kernel in report.kernels)


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_a_model_compiles_for_hopper_with_tensor_cores_and_no_cliff(name):
    report = report_for_gpu(MODELS[name], MODELS[name].full)
    assert report.calls == 1 and not report.left
    assert not [kernel for kernel in report.kernels if kernel.failure or kernel.warnings]
    multiplying = [x for x in report.kernels if any(re.search("mm$|attention|convolution", op) for op in x.ops)]
    assert multiplying and all("wgmma" in kernel.compile("sm_90a").ptx for kernel in multiplying)


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_on_the_simulator(name, monkeypatch):
    monkeypatch.setenv("TKDSL_BACKEND", "sim")
    assert not assert_like_eager(*MODELS[name].make(MODELS[name].small, "cpu"), tolerance=MODELS[name].tolerance).left


def test_explain_works_again_and_again_where_torch_cannot_isolate_recompiles(monkeypatch):
    def compile_as_in_2_11(model, *, backend, options):
        return compile_now(model, backend=backend, options=options)

    def model(x):
        return (x + 1).relu()

    compile_now = torch.compile
    monkeypatch.setattr(torch, "compile", compile_as_in_2_11)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert [len(tkdsl.torch.explain(model, torch.ones(3)).kernels) for _ in range(3)] == [1, 1, 1]
