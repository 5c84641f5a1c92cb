"""Random programs on hard data are about as accurate as NumPy, and their gradients as torch. sweep.py runs more."""

import numpy as np
import pytest
from accuracy.judge import MULTIPLE, excess
from accuracy.sweep import Trial
from support import require, thorough

KNOWN = {
    ("values", "tile", 764): "a row that is constant in float32 has a deviation of 0, where NumPy's is rounding error",
    ("gradients", "tile", 31): "a reordered cumsum breaks the ties that zeros leave in a sequential one",
}


def cases(**counts):
    """For each target, the number of seeds in the default run and under `-m thorough`."""
    return [
        (target, seed) if seed < quick else thorough(target, seed)
        for target, (quick, wide) in counts.items()
        for seed in range(wide)
    ]


def judge(target, seed, measure):
    if target == "sim":
        require("cupy")
    trial = Trial(seed, target)
    found = measure(trial)
    if (found > MULTIPLE).any() and (reason := KNOWN.get((measure.__name__, target, seed))):
        pytest.xfail(reason)
    assert not (found > MULTIPLE).any(), f"{np.nanmax(found):.3g} times the unfused error, in\n{trial.source}"


@pytest.mark.parametrize(("target", "seed"), cases(tile=(30, 1000), cpu=(8, 100), sim=(1, 6)))
@pytest.mark.sampled(8)
def test_values(target, seed):
    judge(target, seed, Trial.values)


@pytest.mark.parametrize(("target", "seed"), cases(tile=(8, 100), cpu=(3, 30), sim=(0, 4)))
@pytest.mark.sampled(4)
def test_gradients(target, seed):
    judge(target, seed, Trial.gradients)


def test_most_rows_are_judged():
    found = np.concatenate([Trial(seed, "tile").values() for seed in range(1000, 1010)])
    assert np.isnan(found).mean() < 0.25


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: (x * x).mean(1) - x.mean(1) ** 2,
        lambda x: ((x - x.mean(1, keepdims=True)).astype(np.float16) ** 2).mean(1, np.float32),
        lambda x: x.var(1) * np.nan,
    ],
    ids=["cancellation", "float16", "NaN"],
)
def test_the_judge_notices(mistake):
    x = np.random.default_rng(0).standard_normal((4, 100), np.float32) + 100
    assert (excess([mistake(x)], lambda arguments: [arguments[0].var(1)], [x]) > MULTIPLE).any()
