"""Exported programs that hold kernels, saved and loaded."""

import io
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from export import version_1
from export.version_1 import accumulate, halves
from support import python_path, thorough
from torch.export import Dim, export
from torch.testing import assert_close

import tkdsl as tk
import tkdsl.torch

SAVED = Path(version_1.__file__).with_suffix(".pt2")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TKDSL_BACKEND", "interpreter")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def reloaded(program):
    operators = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("tkdsl.")}
    assert operators <= {"tkdsl.program.default", "tkdsl.mutating_program.default"}
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def assert_is_the_model(loaded):
    """In plain torch, at sizes that it was not exported with."""
    weight, total = version_1.model().weight, torch.zeros(8)
    for rows in (5, 300):
        x = torch.rand(rows, 8, requires_grad=True)
        total += x.detach().sum(0)
        found, y = loaded(x), ((x[:, :4] ** 3 * rows**-0.5) @ weight).sin()
        assert_close(found, (y, torch.arange(rows + 2), total.max()))
        assert_close(torch.autograd.grad(found[0].sum(), (x, loaded.weight)), torch.autograd.grad(y.sum(), (x, weight)))


def test_a_file_of_version_1_runs_and_trains():
    assert_is_the_model(torch.export.load(SAVED).module())


@pytest.mark.parametrize("how", ["plain", thorough("strict"), thorough("decomposed")])
def test_sizes_stay_dynamic_even_after_training(how):
    model, x = version_1.model(), torch.rand(3, 8)
    model(x)[0].sum().backward()
    program = export(version_1.model(), (x,), dynamic_shapes=[{0: Dim("rows", min=2)}], strict=how == "strict")
    assert_is_the_model(reloaded(program.run_decompositions() if how == "decomposed" else program))


@pytest.mark.thorough
def test_another_process_needs_no_source(tmp_path):
    def run(script):
        (tmp_path / "script.py").write_text(f"import torch, tkdsl as tk, tkdsl.torch\n{script}")
        environment = {"PYTHONPATH": python_path(Path(tk.__file__).parents[1]), "TKDSL_CACHE_DIR": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    saving = run("""
@tk.kernel
def shifted(x, *, by):
    return x + by
shifted.backward(lambda grads, outputs, x: grads)
class Model(torch.nn.Module):
    def forward(self, x):
        return shifted(x, by=2)
torch.export.save(torch.export.export(Model(), (torch.ones(2),)), "model.pt2")
""")
    assert saving.returncode == 0, saving.stderr
    loading = run("""
y = torch.export.load("model.pt2").module()(torch.ones(2, requires_grad=True))
print(y.tolist())
y.sum().backward()
""")
    assert loading.stdout == "[3.0, 3.0]\n" and "`shifted` has a registered backward" in loading.stderr


def test_scalars_of_every_kind_and_absent_arguments():
    @tk.kernel
    def mixed(x, absent, a, b, c, d, e):
        return (x * a if absent is None else x, x + b, tk.where(c, x, 0), x * d, tk.full(1, e >> 60))

    def function(x):
        return mixed(x, None, np.float32(1.5), np.int8(-3), True, 1 + 2j, np.uint64(15 << 60))

    x = torch.randn(3)
    assert_close(reloaded(export(Calling(function), (x,)))(x), function(x))


def test_kernels_get_the_builtins_that_export_replaces():
    kernel = tk.kernel(lambda x: tk.eye(len(x)) * max(x[0], 0) + min(len(x), 2) * math.pow(abs(x[1]), 2))
    of_lists, x = tk.kernel(lambda xs: [x * max(x[0], 0) for x in xs]), torch.tensor([2.0, -3, 1])
    loaded = reloaded(export(Calling(lambda x: (kernel(x), *of_lists([x]), max(x[0], x[2]))), (x,)))
    assert_close(loaded(x), (torch.eye(3) * 2 + 18, x * 2, x[0]))


def test_a_quicker_method_for_short_axes_does_not_bound_a_dynamic_one():
    kernel = tk.kernel(lambda x, picks: (tk.searchsorted(x, x[picks]), tk.take_along_axis(x * 2, picks, 0)))
    dynamic = {"args": ({0: Dim("length", min=1)}, {0: Dim("count")})}
    loaded = reloaded(export(Calling(kernel), (torch.arange(3.0), torch.tensor([2, 0])), dynamic_shapes=dynamic))
    picks = torch.randperm(300)
    assert_close(loaded(torch.arange(300.0), picks), (picks, picks * 2.0))


def test_a_supplied_backward_serves_the_process_that_exports():
    kernel = tk.kernel(lambda x, unused=None, *, slope: tk.round(x))
    kernel.backward(lambda grads, outputs, x, unused, *, slope: grads * slope)
    x = torch.randn(3, requires_grad=True)
    reloaded(export(Calling(lambda x: kernel(x, slope=2) + kernel(x, slope=3)), (x,)))(x).sum().backward()
    assert x.grad.tolist() == [5] * 3


@pytest.mark.parametrize("decomposed", [False, thorough(True)])
def test_aliases_and_lists(decomposed):
    @tk.kernel
    def reverse(out, x):
        out[:] = x[::-1]

    @tk.kernel
    def step(xs, gs, rate):
        norm = sum(abs(g).sum() for g in gs)
        for x, g in zip(xs, gs):
            x -= rate * g / norm
        return [x * 2 for x in xs]

    def function(a, b):
        reverse(a, a)
        return step([a, b], [a + 1, b * b], 0.5)

    ours, theirs = ([torch.arange(4.0), torch.ones(2, 3)] for _ in range(2))
    program = export(Calling(function), tuple(x.clone() for x in ours))
    assert_close(reloaded(program.run_decompositions() if decomposed else program)(*ours), function(*theirs))
    assert_close(ours, theirs)


@pytest.mark.thorough
def test_maps_are_exported_and_loaded_programs_are_mapped_and_compiled():
    def function(x, weight, total):
        return halves(x, weight, 1, 2.0)[0] + accumulate(total, x)

    x, weight = torch.randn(5, 3, 8), torch.randn(4, 2)
    mapped = torch.vmap(function, (0, None, 0))
    expected, item = mapped(x, weight, torch.zeros(5, 8)), (x[0], weight, torch.zeros(8))
    whole, one = export(Calling(mapped), (x, weight, torch.zeros(5, 8))), reloaded(export(Calling(function), item))
    for found in (reloaded(whole.run_decompositions()), torch.vmap(one, (0, None, 0))):
        assert_close(found(x, weight, total := torch.zeros(5, 8)), expected)
        assert_close(total, x.sum(1))
    assert_close(torch.compile(one, backend="aot_eager")(x[0], weight, torch.zeros(8)), expected[0])
