"""The C launcher starts what `HostProgram` starts."""

import importlib
from dataclasses import replace
from pathlib import Path

import attention
import numpy as np
import pytest
from cpp import kernels
from cpp.harness import Launcher, link, somewhere

import tkdsl as tk
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.ir.sizes import as_symbol, evaluate
from tkdsl.runtime.interop.arrays import view_of
from tkdsl.runtime.signature import has_lists

SOURCES = sorted(Path(attention.__file__).parent.glob("*.py"))
EXAMPLES = [
    path.stem for path in SOURCES if f"\ndef {path.stem}(" in path.read_text() and "example=" in path.read_text()
]


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (1, 8, 8), (300, 72, 264), (1 << 30, 8, 8)])
def test_a_matmul_gets_its_grid_and_tensor_maps(launcher, sizes):
    matmul = launcher("matmul")
    a, b, bias = matmul.arrays(*sizes)
    matmul.assert_follows_the_plan([a, b, bias], *sizes, packed=True)
    matmul.assert_follows_the_plan([replace(a, strides=(a.strides[0] + 8, 1)), b, bias], *sizes)


def test_only_small_tensors_lose_the_bit_that_the_driver_wrongly_sets(launcher):
    matmul = launcher("matmul")
    matmul.assert_follows_the_plan(matmul.arrays(8, 256, 264), 8, 256, 264)
    assert matmul.runtime.small_bits[:2] == [False, True]


@pytest.mark.parametrize("sizes", [(4, 32, 4096), (1, 1, 1), (3, 1, 130), (1, 5, 1)])
def test_heads_may_be_interleaved_and_any_axis_may_be_one(launcher, sizes):
    (B, H, N), causal = sizes, launcher("attention")
    causal.assert_follows_the_plan(causal.arrays(*sizes), *sizes, packed=True)
    fused = somewhere(tk.float16, (B, H, N, 128), (N * 3 * H * 128, 128, 3 * H * 128, 1))
    causal.assert_follows_the_plan([replace(fused, pointer=fused.pointer + i * H * 256) for i in range(3)], *sizes)


def test_transposed_and_arbitrary_strides_are_passed_on(launcher):
    ampere = launcher("ampere")
    a, b = ampere.arrays(136, 33, 40)
    ampere.assert_follows_the_plan([a, b], 136, 33, 40, packed=True)
    ampere.assert_follows_the_plan([a, replace(b, pointer=b.pointer + 2, strides=(0, -3))], 136, 33, 40)


@pytest.mark.parametrize("numbers", [(1001, 12, 0.3, 0.1), (5, 0, 40.0, -3.0), (0, 5, -1.0, 7e4), (70000, 2, 1.0, 0.0)])
def test_host_loops_branches_and_temporaries(launcher, numbers):
    iterate = launcher("iterate")
    launches = iterate.assert_follows_the_plan(iterate.arrays(numbers[0]), *numbers)
    assert len(launches) > (numbers[1] // 2 if numbers[0] else 0)
    assert [launch.dependent for launch in launches] == [False, *[True] * (len(launches) - 1)]


def test_an_old_driver_gets_only_ordinary_launches(launcher, monkeypatch):
    iterate, numbers = launcher("iterate"), (1001, 4, 0.3, 0.1)
    monkeypatch.setattr(iterate.runtime, "version", 12020)
    iterate.runtime.launches.clear()
    assert iterate.launch(iterate.arrays(1001), iterate.results(*numbers), *numbers) is None
    assert {launch.dependent for launch in iterate.runtime.launches} == {False}


def test_the_launches_give_the_interpreter_s_results_on_the_simulator(launcher):
    iterate, x = launcher("iterate"), np.linspace(-2, 2, 74, dtype=np.float32)[::-2]
    numbers = 7, np.float32(2.5), np.float16(0.1)
    wanted = kernels.iterate.on("interpreter")(x, *numbers)
    got = [np.empty(shape, like.dtype) for shape, like in zip(iterate.shapes(len(x), *numbers), wanted)]
    iterate.runtime.simulate, iterate.runtime.memory = True, {array.ctypes.data: array for array in (x, *got)}
    assert iterate.launch([view_of(x, "x")], [view_of(array, "out") for array in got], len(x), *numbers) is None
    for ours, theirs in zip(got, wanted):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_users_names_cannot_clash_with_ours_or_with_c_s(launcher):
    odd = launcher("größe")
    for sizes in ((3, 8), (5000, 4096)):
        odd.assert_follows_the_plan(odd.arrays(*sizes), *sizes, 200, True, 1.001, 1e-3)


def test_empty_grids_are_skipped(launcher):
    assert launcher("idle").assert_follows_the_plan([]) == []
    vast = launcher("vast")
    counts = [len(vast.assert_follows_the_plan([], *sides)) for sides in ((3, 4), (0, 4), (-3, -4), (0, 2**63 - 1))]
    assert counts == [2, 1, 1, 1]


@pytest.mark.thorough
def test_every_example(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)
    kernels = [getattr(importlib.import_module(name), name) for name in EXAMPLES]
    builts = [kernel.compile() for kernel in kernels if not has_lists(kernel.example)]  # which have no C launcher
    library = link(tmp_path, builts)
    for built in builts:
        example, module = Launcher(library, built), built._module
        known = dict.fromkeys(example.sizes, 64) | module.assumptions.known
        for left, _, right in module.assumptions.guards:  # each makes one size follow from the others
            inferred, rule = (left, right) if as_symbol(left) not in (None, *module.function.sizes) else (right, left)
            known[as_symbol(inferred)] = evaluate(rule, known)
        sizes = [known[size] for size in example.sizes]
        scalars = [1 for value in module.function.parameters if not hasattr(value.type, "aligned")]
        assert example.assert_follows_the_plan(example.arrays(*sizes), *sizes, *scalars), built
