"""Random programs agree with the interpreter, which fuses nothing."""

import functools
from random import Random

import numpy as np
import pytest
from fusion.random_programs import any_program, awkward_inputs, chained_reductions
from fusion.tools import ONE_CORE, SPLITTING, TINY_CHIP, Fused, effects, error, kernel_from, widened
from hypothesis import given, note
from hypothesis import strategies as st

from tkdsl.lowering.chip import HOPPER

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")


@given(st.randoms(note_method_calls=False), st.sampled_from([ONE_CORE, SPLITTING, TINY_CHIP]))
@pytest.mark.thorough
def test_fusing_costs_no_accuracy(random, chip):
    note(source := chained_reductions(random))
    kernel, arguments = kernel_from(source), awkward_inputs(random)
    unfused = kernel.on("interpreter")
    exact = unfused(*widened(arguments))
    assert error(Fused(chip)(kernel, *arguments), exact) <= max(3e-5, 8 * error(unfused(*arguments), exact))


# Hypothesis would draw other programs whenever a constant in the source changed, and a few take minutes to interpret.
@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(i, marks=pytest.mark.thorough) for i in range(16, 200))])
def test_any_program_compiles_and_has_the_same_effects(seed):
    source, arguments = any_program(Random(seed))
    chip = [ONE_CORE, SPLITTING, TINY_CHIP, HOPPER][seed % 4]
    print(source)
    kernel = kernel_from(source)
    fused = effects(functools.partial(Fused(chip), kernel), arguments)
    for got, want in zip(fused, effects(kernel.on("interpreter"), arguments), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-9 * max(np.abs(want).max(initial=0), 1))
