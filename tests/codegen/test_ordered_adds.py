"""A sweep that adds a second sum to memory is right, free of races and deadlocks, and repeats its bits."""

from dataclasses import replace

import numpy as np
import pytest
from codegen.common import assert_close, sampled, widened
from codegen.test_both_axes import FEW_CORES, margins, small_gpus  # noqa: F401
from codegen.test_random_schedules import OPTIONS
from fusion import math_kernels as m
from fusion.tools import Fused, normal
from gradients.derived import Derived, cotangents_for
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import thorough

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.errors import InternalError
from tkdsl.lowering.pass_manager import observe_passes
from tkdsl.runtime.backends import find_backend

pytestmark = [pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning"), pytest.mark.usefixtures("small_gpus")]
HOPPER_LIKE = {"tiles": {"m": 128, "k": 64}, "warps": 8, "products": ["rows", "rows", "rows", "swapped rows", "rows"]}
# Five matmuls pad each other's tiles, so larger ones, or more kinds of partition, would rarely fit in shared memory.
SCHEDULES = st.fixed_dictionaries(
    {
        **OPTIONS,
        "tiles": st.fixed_dictionaries(dict.fromkeys("mk", st.sampled_from([16, 40, 64]))),
        "warps": st.sampled_from([4, 8]),
        "products": st.tuples(*[st.sampled_from(["rows", "swapped rows", "columns"])] * 5),
        "depth": st.integers(1, 2),
        "blocks": st.sampled_from([0, 4]),
        "deterministic": st.booleans(),
    }
)


class Gradient:
    """Of attention with `rows` queries and `columns` keys. The array interpreter's, in float64, is the reference."""

    def __init__(self, program, rows=150, columns=300, size=64, dtype=np.float16):
        heads, shared = (2, 1) if program is m.grouped else (1, 1)
        shapes = (heads, rows, size), (shared, columns, size), (shared, columns, size)
        self.program, self.arguments = program, [normal(*x, dtype=dtype, seed=i) for i, x in enumerate(shapes)]
        exact = Derived(program, widened(self.arguments))
        self.cotangents = [x.astype(dtype).astype(np.float32) for x in cotangents_for(exact.forward())]
        self.expected = tuple(exact.backward(widened(self.cotangents)))

    def on(self, backend="sim", arch=None, schedule=None, stage=None):
        derived = Derived(self.program, self.arguments, backend="cpu" if backend == "cpu" else "sim")
        derived.backend = find_backend("interpreter")
        derived.forward()
        launches = schedule if isinstance(schedule, list) else [schedule]
        tuned = {"version": 1, "kernel": derived.gradient.backward.name, "launches": launches}
        derived.backend = find_backend(backend, arch, schedule and tuned, stage)  # It goes to the launch that it fits.
        self.derived, self.words = derived, set()  # the names of the ops, attributes and notes that it has had
        return self

    def run(self, seed=0):
        def note(label, function):
            self.words.update(word for op in function.body.walk() for word in (op.name, *op.attributes))
            self.words.update(type(note).__name__ for note in function.notes)

        with sim.recording(seed=seed) as records, observe_passes(note):
            found = tuple(self.derived.backward(self.cotangents))
        assert_close(found, self.expected, self.arguments[0].dtype.name)
        self.instructions = {line.text.split()[0] for record in records for line in record.lines if line.text}
        return found

    def uses(self, text):
        return any(text in instruction for instruction in self.instructions)


@pytest.mark.thorough
def test_causal_attention_adds_in_turn():
    gradient = Gradient(m.causal, 200, 280).on("interpreter", stage="scheduled")
    gradient.run()
    assert {"await_count", "tma_add"} <= gradient.words


@pytest.mark.thorough
def test_causal_attention_gives_the_same_bits_in_any_order_of_blocks():
    gradient = Gradient(m.causal, 200, 280).on()
    np.testing.assert_equal(gradient.run(seed=1), gradient.run(seed=2))
    assert gradient.uses("cp.reduce.async.bulk") and gradient.uses("ld.acquire")


@pytest.mark.parametrize(
    ("program", "arch"),
    [thorough(m.attention, "sm_80"), thorough(m.grouped, None), thorough(m.window, None)],
)
def test_other_masks_and_targets(program, arch):
    gradient = Gradient(program, 300, 300).on(arch=arch)
    np.testing.assert_equal(gradient.run(seed=1), gradient.run(seed=2))
    assert gradient.uses("ld.acquire")


@pytest.mark.thorough
@pytest.mark.parametrize("deterministic", [True, False])
def test_one_block_takes_every_tile_in_turn(deterministic):
    schedule = {**HOPPER_LIKE, "blocks": 1, "deterministic": deterministic}
    gradient = Gradient(m.causal, 200, 280).on(schedule=schedule)
    gradient.run()
    assert gradient.uses("cp.reduce.async.bulk") and gradient.uses("ld.acquire") == deterministic


@pytest.mark.thorough
@pytest.mark.parametrize("stagger", [False, True])
def test_one_sweep_in_tensor_memory(stagger):
    products = [f"tcgen05 {name}" for name in ("rows", "rows", "rows", "swapped columns", "rows")]
    schedule = {**HOPPER_LIKE, "products": products, "stagger": stagger, "blocks": 2}
    gradient = Gradient(m.causal, 200, 280).on(arch="sm_100", schedule=schedule)
    np.testing.assert_equal(gradient.run(seed=1), gradient.run(seed=2))
    assert all(map(gradient.uses, ["tcgen05.mma", "cp.reduce.async.bulk", "ld.acquire"]))


@pytest.mark.thorough
def test_a_file_that_was_tuned_for_two_sweeps_still_runs():
    launches = [{"tiles": {"m": 128, "k": 64}, "warps": 8, "products": ["rows"] * n, "cluster": 2} for n in (3, 4)]
    with pytest.warns(UserWarning, match="has no launch like it"):
        Gradient(m.causal, 200, 280).on("interpreter", schedule=launches, stage="scheduled").run()


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.* is not used, because")
@pytest.mark.parametrize(
    ("backend", "arch"), [(backend, arch) for backend in ("interpreter", "sim") for arch in ("sm_80", "sm_90a")]
)
def test_any_schedule(backend, arch):
    gradient, ran = Gradient(m.causal, 200, 280), []

    @settings(max_examples=max(settings().max_examples // 30, 3), suppress_health_check=list(HealthCheck))
    @given(SCHEDULES, st.integers(0, 9))
    def agrees(schedule, seed):
        stage = "scheduled" if backend == "interpreter" else None
        try:
            gradient.on(backend, arch, schedule, stage).run(seed)
            ran.append("adds_along" in gradient.words)
        except tk.CompileError as error:
            if isinstance(error, InternalError) or "shared memory" not in error.message:
                raise

    agrees()
    assert ran and all(ran)


@pytest.mark.parametrize("program", sampled([m.causal, m.attention], []), ids=lambda x: x.__name__)
def test_on_a_cpu_each_part_of_the_keys_has_its_own_sums(program):
    gradient = Gradient(program, 1100, 1500, 64, np.float32).on("cpu")
    np.testing.assert_equal(gradient.run(), gradient.run())
    assert {"SharedSweepNote", "StripMiningNote"} & gradient.words  # One core needs only strips.


def test_rows_that_are_too_long_to_hold_are_summed_by_tiles():
    x, fused = normal(300, 1100), Fused(replace(FEW_CORES, merges_in_launch=True, longest_row=64))
    assert_close(fused(margins, x), margins(*widened([x])), "float32")
    assert sum(op.operands[0] is fused.functions[-1].parameters[0] for op in fused.ops("load")) == 1
