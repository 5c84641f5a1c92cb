"""The vector polynomials, across the whole range of float32. `TKDSL_EVERY_FLOAT=1` tries all four billion."""

import math
import os

import numpy as np
import pytest
from cpu.kit import ARCHES, sample

import tkdsl as tk

STRIDE = 1 if os.environ.get("TKDSL_EVERY_FLOAT") else 4099
BATCH = 1 << 22
TINY = float(np.finfo(np.float32).tiny)
EDGES = [0, TINY, 0.5, 1, 4, 87.3365, 88.72283, 126, 127, 128, 1e5, np.pi / 2, np.pi, 2**-0.5, 2**0.5, 3e38, np.inf]


def erf(x):
    result = np.where(np.abs(x) < 1e-9, x * (2 / math.sqrt(math.pi)), np.sign(x))
    between = (np.abs(x) >= 1e-9) & (np.abs(x) < 6)
    result[between] = np.frompyfunc(math.erf, 1, 1)(x[between])
    return result


REFERENCES = {
    name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos")
}


def batches():
    edges = np.array(EDGES, np.float32).view(np.uint32)
    near = (edges[:, None] + np.arange(-300, 300).astype(np.uint32)).ravel()
    yield np.concatenate([near, near ^ 0x80000000]).view(np.float32)
    for start in range(0, 1 << 32, BATCH * STRIDE):
        yield np.arange(start, min(start + BATCH * STRIDE, 1 << 32), STRIDE).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("arch", sample([None], ARCHES))
@pytest.mark.parametrize("name", [*REFERENCES, "erf"])
def test_is_accurate_everywhere(name, arch):
    """The language promises 1e-5 of max(1, |result|). All but the sinusoids keep that relative to the result itself."""
    function = getattr(tk, name)
    kernel = tk.kernel(lambda x: function(x)).on("cpu", arch=arch)
    floor = 1e-6 if name in ("sin", "cos") else TINY
    for x in batches():
        with np.errstate(all="ignore"):
            expected = REFERENCES.get(name, erf)(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(kernel(x), expected, rtol=1e-5, atol=floor)


def test_the_values_that_programs_rely_on_are_exact():
    kernel = tk.kernel(lambda x: (tk.exp(x), tk.exp2(x), tk.log2(x), tk.tanh(x)))
    exp, exp2, log2, tanh = kernel(np.array([0, -np.inf, 1, 64], np.float32))
    assert exp[:2].tolist() == [1, 0]
    assert exp2.tolist() == [1, 0, 2, 2.0**64]
    assert log2[2:].tolist() == [0, 6]
    assert tanh[[0, 1, 3]].tolist() == [0, -1, 1]
    assert tk.kernel(lambda x: tk.log10(x))(np.float32(10.0 ** np.arange(-37, 39))).tolist() == list(range(-37, 39))


def test_saturating_functions_stay_within_one():
    x = np.concatenate([np.linspace(3, 12, 100_000, dtype=np.float32), np.float32([1e30, np.inf])])
    for result in tk.kernel(lambda x: (tk.tanh(x), tk.erf(x), -tk.tanh(-x), -tk.expm1(-2 * x)))(x):
        assert result.max() == 1 and (result[x > 10] == 1).all()


@pytest.mark.parametrize("arch", sample([None], ARCHES))
def test_float64_is_accurate_everywhere(arch):
    generator, names = np.random.default_rng(0), ("exp", "exp2", "expm1", "tanh", "log", "log2", "log1p")
    edges = [0, 5e-324, 2.0**-1022, 1, 2, 709.782712893384, 709.79, 745.1, 745.2, 1023.99, 1024, 1074, np.inf, np.nan]
    anything = generator.integers(0, 0x7FF << 52, 50_000).view(np.float64)
    x = np.concatenate([edges, anything, *(generator.uniform(0, top, 50_000) for top in (2, 40, 1100))])
    x = np.concatenate([x, -x])
    functions = tuple(getattr(tk, name) for name in names)
    results = tk.kernel(lambda x: tuple([function(x) for function in functions])).on("cpu", arch=arch)(x)
    for name, result in zip(names, results):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(x)
        np.testing.assert_allclose(result, expected, rtol=7e-16, atol=5e-324, err_msg=name)
        assert (np.signbit(result) == np.signbit(expected))[expected == 0].all(), name


@pytest.mark.parametrize("arch", sample([None], ARCHES))
def test_powers_of_float32_are_accurate_and_have_the_special_cases_of_c(arch):
    kernel, generator = tk.kernel(lambda x, y: x[:, None] ** y).on("cpu", arch=arch), np.random.default_rng(0)
    edges = [0, 1e-45, 1e-40, 0.5, 1, 1 + 2**-23, 2, 3, 10, 2.5, 127, 2**24 - 1, 2**24 + 2, 1e8, 3e38, np.inf, np.nan]
    x = np.float32([*edges, *generator.uniform(0, 3, 200), *generator.uniform(0, 100, 100)])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = (x[:, None].astype(np.float64) ** x).astype(np.float32)
    np.testing.assert_allclose(result := kernel(x, x), expected, rtol=1.2e-7, atol=1.5e-45)
    assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()
    whole = np.arange(8, dtype=np.float32)
    np.testing.assert_array_equal(kernel(whole + 3, whole), (np.arange(8)[:, None] + 3) ** np.arange(8))
