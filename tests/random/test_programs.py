"""Random programs give the interpreter's answer at every stage and on every back end. sweep.py runs more."""

import functools
import re

import pytest
from support import require

from tests.random.cases import STAGES
from tests.random.generator import Program
from tests.random.sweep import check

SEEDS = range(24)
ALSO_ON_CPU = 12


@functools.cache
def outcomes(seed):
    print(case := Program(seed).case())
    expected = case.run("interpreter")
    targets = [*STAGES, "cpu"] if seed < ALSO_ON_CPU else STAGES
    return {target: check(case, target, expected) for target in targets}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(5)
def test_every_stage_agrees(seed):
    assert all(outcome.startswith("agrees") for outcome in outcomes(seed).values())


@pytest.mark.thorough
def test_most_drawn_schedules_are_accepted():
    drawn = [outcomes(seed)["scheduled"] for seed in SEEDS if Program(seed).schedule]
    assert drawn.count("agrees") > len(drawn) / 2, drawn


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5])
@pytest.mark.sampled(2)
def test_the_simulator_agrees(seed):
    require("cupy")
    print(case := Program(seed).case())
    assert check(case, "sim").startswith("agrees")


def test_the_generator_reaches_the_whole_language():
    sources = "".join(Program(seed).case().source for seed in range(1500))
    words = set(re.findall(r"\w+", sources))
    wanted = """atomic_add atomic_max atomic_min padded unpack while break continue else scan cumsum cumprod topk rand
        bitcast einsum tf32 tf32x3 take_along_axis concatenate stack repeat tril reshape softmax logsumexp var argmax
        prod any erf isnan multiple_of float8_e4m3fn float8_e5m2 float4_e2m1fn int3 uint64 float64 bfloat16 bool"""
    assert set(wanted.split()) <= words


def test_a_wrong_answer_is_noticed():
    case = Program(0).case()
    expected = case.run("interpreter")
    expected[0] = expected[0] + 1
    with pytest.raises(AssertionError):
        check(case, "tile", expected)
