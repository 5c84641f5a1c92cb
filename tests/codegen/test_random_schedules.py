"""Any legal schedule gives the right answer, with no race or deadlock."""

import importlib
import re

import numpy as np
import pytest
from codegen.common import arguments_for, assert_close, sampled, widened
from demo import Draw
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.errors import InternalError
from tkdsl.lowering.schedule import MMA_PARTITIONS

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")

HEADS = "f16[1, 3, 150, 32], " * 3
# Each example's tiles and number of matmuls, with its arguments (unless it draws its own) and constants.
EXAMPLES = {
    "matmul": ("mnk", 1, "f16[200, 136], f16[136, 168], f16[168]", {}),
    "attention_tiled": ("mn", 2, HEADS, {"causal": True}),
    "attention": ("mk", 2, HEADS, {}),
    "attention_window": ("mk", 2, HEADS, {"window": 70}),
    "attention_latent": ("hk", 2, None, {}),
    "linear_attention": ("c", 4, HEADS, {}),
    "fused_mlp": ("mh", 2, "f16[150, 32], f16[32, 136], f16[136, 48]", {}),
    "convolution": ("pfc", 1, None, {}),
    "matmul_w4a16": ("mn", 1, None, {}),
    "matmul_w4a8": ("mn", 1, None, {}),
}
OPTIONS = {
    "depth": st.integers(1, 4),
    **dict.fromkeys(["overlap", "stagger", "pingpong", "lazy_rescale", "longest_first", "queue"], st.booleans()),
    "blocks": st.sampled_from([0, 2, 4]),
    "cluster": st.sampled_from([1, 2, 4]),
    "group": st.integers(1, 3),
    "staging": st.integers(0, 2),
}


def schedules(tiles, products, arch):
    names, usual, sizes, options = MMA_PARTITIONS[:-1], "rows", [16, 40, 48, 64, 96], OPTIONS
    if arch == "sm_100":
        usual, sizes, options = "tcgen05 rows", [*sizes, 128], {**OPTIONS, "pairs": st.booleans()}
    else:
        names = [name for name in names if "tcgen05" not in name]
    plans = st.tuples(*[st.sampled_from(names)] * products) | st.just((usual,) * products)
    sizes = st.fixed_dictionaries(dict.fromkeys(tiles, st.sampled_from(sizes)))
    return st.fixed_dictionaries({"tiles": sizes, "warps": st.sampled_from([4, 8, 12]), "products": plans, **options})


def run_legally(kernel, schedule, arguments, constants, **options):
    """Gives up each decision that the kernel refuses, and those that take memory until the rest fits."""
    while True:
        try:
            return kernel.on(**options, schedule=schedule)(*arguments, **constants)
        except tk.ArgumentError as error:
            refused = error.message.removeprefix("the schedule cannot set `").partition("`")[0]
            del schedule[refused]
        except tk.CompileError as error:
            if isinstance(error, InternalError) or not re.search("(shared|tensor) memory", error.message):
                raise
            if not (costly := [name for name in ("depth", "products", "tiles") if name in schedule]):
                return None
            del schedule[costly[0]]


def check(name, examples, **options):
    tiles, products, signature, constants = EXAMPLES[name]
    module = importlib.import_module(name)
    arguments = [x / 2 for x in arguments_for(signature, {})] if signature else module.inputs(Draw())
    expected, kept = module.reference(*widened(arguments), **constants), []

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(schedules(tiles, products, options.get("arch")), st.integers(0, 9))
    def agrees(schedule, seed):
        accepted = dict(schedule)
        with sim.recording(seed=seed):
            result = run_legally(getattr(module, name), accepted, arguments, constants, **options)
        if result is not None:
            assert_close(result, expected)
        kept.append(0 if result is None else len(accepted) / len(schedule))

    agrees()
    assert np.mean(kept) > 0.6, f"most decisions were refused; each schedule kept these shares: {kept}"


@pytest.mark.parametrize("name", sampled(list(EXAMPLES), ["attention_tiled"]))
@pytest.mark.thorough
def test_on_the_simulator(name):
    check(name, max(settings().max_examples // 50, 3), backend="sim")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["matmul", "attention_tiled", "convolution"])
def test_without_a_producer(name):
    check(name, 4, backend="sim", arch="sm_80")


@pytest.mark.thorough
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.thorough
def test_with_tensor_memory(name):
    check(name, max(settings().max_examples // 50, 4), backend="sim", arch="sm_100")


@pytest.mark.parametrize("name", sampled(list(EXAMPLES), ["matmul", "attention", "convolution", "matmul_w4a16"]))
@pytest.mark.sampled(1)
def test_on_the_scheduled_interpreter(name):
    check(name, max(settings().max_examples // 10, 4), backend="interpreter", stage="scheduled")


@pytest.mark.parametrize("name", sampled(list(EXAMPLES), ["attention_tiled"]))
def test_with_tensor_memory_on_the_scheduled_interpreter(name):
    check(name, max(settings().max_examples // 10, 4), backend="interpreter", stage="scheduled", arch="sm_100")


@tk.kernel
def count_visits(a, b, visits):
    for m, n in tk.grid(tk.tiles(len(a), size=64), tk.tiles(b.shape[1], size=16)):
        tk.atomic_add(visits[m, n], a[m, :] @ b[:, n])


@pytest.mark.parametrize("walk", [{"group": 8, "blocks": 4, "cluster": 2}, {"group": 2, "blocks": 0, "cluster": 4}])
def test_every_tile_is_visited_once_when_groups_and_clusters_leave_some_over(walk):
    visits = np.zeros((3 * 64, 11 * 16), np.float32)
    count_visits.on("sim", schedule=walk)(np.ones((3 * 64, 32), np.float16), np.ones((32, 176), np.float16), visits)
    np.testing.assert_array_equal(visits, 32)
