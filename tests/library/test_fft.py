"""`tk.fft`: its accuracy, and that it fuses. `test_array_api.py` tries its arguments."""

import numpy as np
import pytest
from fusion.tools import normal
from library.test_complex import numbers
from support import thorough

import tkdsl as tk
from tkdsl.backends.cuda.toolchain import nvrtc

LARGER = [("interpreter", 1 << 15), ("cpu", 512), ("cpu", 1 << 15), ("sim", 512)]


def error_of(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize(
    "backend, n",
    [("interpreter", 1), ("interpreter", 512), *(thorough(*case) for case in LARGER)],
)
def test_errs_about_as_little_as_numpy_does_in_float32(backend, n):
    z, x = numbers(3, n), normal(3, n)
    spectrum, half = tk.kernel(lambda z, x: (tk.fft.ifft(z), tk.fft.rfft(x))).on(backend)(z, x)
    exact = np.fft.ifft(z.astype(np.complex128))
    allowed = 2 * error_of(np.fft.ifft(z), exact)
    assert error_of(spectrum, exact) <= allowed and error_of(half, np.fft.rfft(x.astype(np.float64))) <= allowed


def test_a_constant_has_exactly_one_frequency():
    assert tk.kernel(lambda x: tk.fft.fft(x)).on("interpreter")(np.ones(64, np.int8)).tolist() == [64] + [0] * 63


def convolution(x, filters):
    return tk.fft.irfft(tk.fft.rfft(x, 64) * tk.fft.rfft(filters, 64))[..., : x.shape[-1]]


@pytest.mark.parametrize("gradient", [thorough(False), True])
def test_a_chain_of_transforms_is_one_launch(gradient, monkeypatch):
    """Its slice also leaves each stage partly used, which must not make the floor take exponential time."""
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)
    x = np.empty((4096, 30), np.float32)
    kernel, arguments = (lambda x: tk.fft.fft(x, 32), [x]) if gradient else (convolution, [x, x])
    report = tk.kernel(kernel, strict=True).compile_for(*arguments, gradient=gradient).report.to_dict()
    assert len(report["launches"]) == 1 and report["temporary_bytes"] == 0
