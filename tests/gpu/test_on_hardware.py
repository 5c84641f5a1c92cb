"""Every example, and the faults that only a GPU shows for certain."""

from pathlib import Path

import pytest
from gpu import tasks
from support import require

from benchmarks.gpu_suite.workloads import WORKLOADS

MODELS = ("gpt2", "ring_attention", "tensor_parallel")  # tests/pytorch runs these
SCRIPTS = sorted(path for path in Path(__file__).parents[2].glob("examples/*.py") if path.stem not in ("demo", *MODELS))
NO_REHEARSAL = pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def names(function):
    return function.__name__


def require_torch(backend):
    if backend == "cuda" and not require("torch").cuda.is_available():
        pytest.skip("torch is not a CUDA build")
    require("torch")


@pytest.mark.parametrize(
    "task",
    [
        tasks.scalars_arrive_exactly,
        tasks.subnormals_are_kept,
        tasks.float32_matmuls_are_true_float32,
        tasks.a_remainder_of_the_inner_axis_counts,
        tasks.offset_and_reversed_views_work,
        tasks.a_grid_axis_may_exceed_65535,
        tasks.a_new_thread_can_launch,
    ],
    ids=names,
)
@pytest.mark.sampled(3)
def test_faults_seen_in_other_compilers(isolated, task):
    isolated(task)


def test_torch_tensors(isolated, backend):
    require_torch(backend)
    isolated(tasks.torch_bfloat16_works)


@NO_REHEARSAL  # the stub driver's tests stand in
@pytest.mark.parametrize(
    "task",
    [tasks.a_cupy_graph_captures_the_launch, tasks.a_torch_graph_captures_the_launch, tasks.arrays_choose_the_device],
    ids=names,
)
def test_streams_and_devices(isolated, backend, task):
    if "torch" in task.__name__:
        require_torch(backend)
    isolated(task)


@pytest.mark.parametrize(
    "backend, script",
    [
        pytest.param(backend, script, marks=marks, id=f"{backend}-{script.stem}")
        for script in SCRIPTS
        for backend, marks in [
            ("cuda", [pytest.mark.gpu]),
            ("sim", [] if script.stem == "dropout" else [pytest.mark.thorough]),
        ]
    ],
    indirect=["backend"],
    scope="session",
)
def test_an_example_agrees_with_numpy(isolated, backend, script):
    assert f"on {backend}: agrees with NumPy" in isolated(tasks.run_script, str(script))


def test_every_example_has_a_workload():
    assert {x.example for name, x in WORKLOADS.items() if not name.startswith("call ")} == {
        path.stem for path in SCRIPTS
    }
