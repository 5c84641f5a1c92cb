"""What the `torch.compile` back end needs on a GPU machine, shown without one."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tkdsl.torch
from tkdsl.torch.backend.decompositions import decompositions
from tkdsl.torch.backend.rewriting import rewrite


@pytest.mark.parametrize("dtype, fused", [(torch.float32, 0), (torch.float16, 1)])
def test_a_large_matmul_is_a_kernel_unless_that_would_miss_the_tensor_cores(dtype, fused):
    with FakeTensorMode():
        inputs = [torch.empty(4096, 4096, device="cuda", dtype=dtype) for _ in range(2)]
        _, report = rewrite(make_fx(torch.mm, decompositions(False))(*inputs).graph)
    assert len(report.kernels) == fused == 1 - report.left.total()
    assert not any(kernel.failure or kernel.warnings for kernel in report.kernels)


def test_explain_works_again_and_again_where_torch_cannot_isolate_recompiles(monkeypatch):
    def compile_as_in_2_11(model, *, backend, options):
        return compile_now(model, backend=backend, options=options)

    def model(x):
        return (x + 1).relu()

    compile_now = torch.compile
    monkeypatch.setattr(torch, "compile", compile_as_in_2_11)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert [len(tkdsl.torch.explain(model, torch.ones(3)).kernels) for _ in range(3)] == [1, 1, 1]
