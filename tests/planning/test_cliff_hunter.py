"""`benchmarks/cliffs.py`: a few of its seeds, and that it would notice a cliff."""

from random import Random

import numpy as np
import pytest
from support import thorough

import tkdsl as tk
from benchmarks import cliffs
from benchmarks.cliff_hunter.pricing import Predicted, Price
from benchmarks.cliff_hunter.programs import Limits, draw
from benchmarks.cliff_hunter.properties import hunt


@pytest.mark.parametrize("seed", [seed if 3 <= seed < 10 else thorough(seed) for seed in range(40)])
@pytest.mark.sampled(3)
def test_no_cliff_is_found(seed, capsys):
    assert cliffs.main([str(seed)]) == 0, capsys.readouterr().out


@pytest.mark.parametrize("seed", [*range(8), *map(thorough, range(8, 200))])
def test_the_spellings_of_a_program_agree(seed):
    program, numbers = draw(seed, Limits(1 << 11, 1 << 13, 1 << 16)), np.random.default_rng(seed)
    arrays = [
        numbers.integers(0, x.indexes.length(program.sizes), program.shape(x.axes))
        if x.indexes
        else numbers.standard_normal(program.shape(x.axes), np.float32)
        for x in program.parameters.values()
    ]
    first, second = (x.kernel().on("interpreter")(*arrays) for x in (program, program.respelt(Random(seed))))
    assert first.shape == program.shape(program.result)
    np.testing.assert_allclose(first, second, atol=1e-3 * np.abs(first).max() + 1e-6)


class Erratic(Predicted):
    """One program takes a second. It is quicker unfused, and each of its relatives is far slower."""

    def __init__(self, program):
        super().__init__()
        self.program = program

    def __call__(self, program, fuses=True):
        if program == self.program:
            return Price(1 if fuses else 0.5)
        return Price(1e-6 if len(program.steps) == 1 else 1000)


def test_each_property_can_fail():
    program = next(x for x in map(draw, range(100)) if not x.gradient and len(x.steps) > 3)
    assert [x.property for x in hunt(program, 0, Erratic(program))] == ["unfused", "appended", "respelt", "grown"]


@tk.kernel
def mean_of_activations(x, w):
    return tk.softplus(x @ w.T).mean()


def test_a_sum_that_is_added_in_nested_chunks_is_split_across_the_machine(without_nvrtc):
    report = mean_of_activations.compile("bf16[M=14336, 64], bf16[N=1024, 64]").report.to_dict()
    assert report["launches"][0]["blocks"] >= 100 and report["predicted_seconds"] < 100e-6
