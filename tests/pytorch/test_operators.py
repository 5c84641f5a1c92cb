"""A kernel's call on tensors, under torch's compilers and modes."""

import copy
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import tkdsl as tk
import tkdsl.torch


@tk.kernel
def affine(x, scale, shift=None, *, power=1, activation=None, dtype=None):
    y = x**power * scale + (0 if shift is None else shift)
    return (activation(y) if activation else y).astype(dtype or x.dtype)


@tk.kernel
def halves(x, count):
    return x[:, : x.shape[1] // 2].sum(0), tk.arange(count + x.shape[0])


@tk.kernel
def accumulate(total, x):
    total += x


@tk.kernel
def step(total, x):
    total += x
    return (total * 2,)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def test_importing_and_calling_on_numpy_leave_torch_out():
    script = "import sys, tkdsl, tkdsl.runtime.dispatch; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


CALLS = {
    "scalars": lambda: (affine, (torch.randn(3, 4, requires_grad=True), 0.5, None), {"power": 2}),
    "results": lambda: (halves, (torch.randn(3, 8), 2), {}),
    "in place": lambda: (accumulate, (torch.randn(3, 8)[:, 1:5], torch.randn(4)), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    kernel, args, constants = CALLS[name]()
    torch.library.opcheck(tkdsl.torch.operator(kernel, *args, **constants), args)


def test_the_schema_comes_from_the_ir():
    schema = tkdsl.torch.operator(step, torch.ones(2), 1.0)._schema
    assert [a.is_write for a in schema.arguments] == [True, False] and len(schema.returns) == 1
    with pytest.raises(tk.ArgumentError, match="no kernel"):
        tkdsl.torch.operator(print)


def test_a_float_worked_out_from_a_size_does_not_fix_the_size():
    graph = make_fx(lambda x: affine(x, x.shape[0] ** -0.5), tracing_mode="symbolic")(torch.ones(9))
    assert_close(graph(torch.ones(4)), torch.full((4,), 0.5))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_results_and_stores_reach_the_graph(backend):
    def program(total, x):
        accumulate(total[1:], x)
        (doubled,) = step(total, 1.0)
        return halves(affine(doubled, 2, shift=x[0], power=2) + 1, 3)

    x, totals = torch.randn(2, 8), [torch.ones(3, 8) for _ in range(2)]
    assert_close(compiled(program, backend)(totals[0], x), program(totals[1], x))
    assert_close(*totals)
    assert totals[0]._version > 0


def test_new_sizes_and_integers_reuse_the_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    program = compiled(lambda x, n: [y * 2 for y in halves(x, n)], backend, dynamic=True)
    for rows, columns, n in ((3, 8, 2), (5, 11, 7), (9, 30, 4)):
        x = torch.randn(rows, columns)
        assert_close(program(x, n), [x[:, : columns // 2].sum(0) * 2, torch.arange(n + rows) * 2])
    assert len(graphs) == 1


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_any_constant_and_any_kernel_is_guarded(dynamic):
    program = compiled(lambda kernel, x, scale, **constants: kernel(x, scale, **constants), dynamic=dynamic)
    x = torch.rand(4)
    for kernel, scale, constants in (
        (affine, 2.0, {"power": 2, "activation": tk.exp}),
        (affine, 2.0, {"power": 3, "activation": tk.relu}),
        (affine, 3.0, {"power": 0.5, "dtype": tk.float64}),
        (affine, 3.0, {"power": 1.5, "dtype": tk.float16}),
        (affine, 3.0, {"activation": functools.partial(tk.maximum, x2=1), "dtype": torch.float16}),
        (affine.on("interpreter"), 3.0, {}),
        (tk.kernel(lambda x, scale: x - scale), 3.0, {}),
    ):
        assert_close(program(kernel, x, scale, **constants), kernel(x, scale, **constants))


def test_a_back_end_and_a_lambda_may_be_chosen_inside_the_graph():
    x = torch.randn(4)
    assert_close(compiled(lambda x: affine.on("interpreter")(x, 2, activation=lambda y: -y))(x), -2 * x)


def test_numpy_arrays_stay_numpy_arrays():
    result = compiled(lambda x: affine(x, 2))(np.ones(3))
    assert isinstance(result, np.ndarray) and result.tolist() == [2, 2, 2]


def test_meta_and_fake_tensors_get_shapes_and_errors():
    with FakeTensorMode():
        fake = torch.empty(3, 9, device="cuda", dtype=torch.float16)
        faked = halves(fake, 4)
    meta = torch.empty(3, 9, device="meta", dtype=torch.float16)
    for x, results in ((fake, faked), (meta, halves(meta, 4))):
        assert [(y.shape, y.dtype, y.device) for y in results] == [
            ((4,), torch.float32, x.device),
            ((7,), torch.int64, x.device),
        ]
    with pytest.raises(tk.ArgumentError, match="broadcast"):
        accumulate(meta, meta[:, :2])
    assert tk.kernel(lambda x, share: tk.zeros(int(len(x) * share)))(meta, 0.7).shape == (2,)


def test_tracers_see_a_call_that_has_a_fast_path():
    class Model(torch.nn.Module):
        def forward(self, x):
            return self.kernel(x, np.float32(2)) + 1

    model, x, y = Model(), torch.randn(3), torch.randn(3)
    model.kernel = affine
    model = copy.deepcopy(model)
    model(x)
    for name, traced in (("affine", make_fx(model)(x)), ("program", torch.export.export(model, (x,)).module())):
        assert f"tkdsl.{name}" in traced.code
        assert_close(traced(y), y * 2 + 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_a_call_goes_straight_to_memory(mode):
    weight = torch.nn.Parameter(torch.ones(3))
    with mode(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        total = torch.zeros(3)
        for _ in range(2):
            accumulate(total, weight)
            assert not affine(weight, 2).requires_grad
    assert total.tolist() == [2, 2, 2]
    assert {event.name.partition("::")[0] for event in profile.events()} >= {"aten"}
    assert not [event.name for event in profile.events() if event.name.startswith("tkdsl::")]


def test_numpy_scalars_and_graph_breaks():
    def program(x, scale):
        y = affine(x, scale)
        torch._dynamo.graph_break()
        return affine(y, np.float32(3), activation=tk.relu)

    x = torch.randn(4)
    assert_close(torch.compile(program, backend="eager")(x, np.float32(2)), (6 * x).relu())
