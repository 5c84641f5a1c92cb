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
