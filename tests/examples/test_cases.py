"""Each example agrees with its NumPy reference on every back end that needs no GPU."""

from pathlib import Path

import demo
import numpy as np
import pytest
from examples.cases import CASES, VARIATIONS

TARGETS = [("interpreter", None), ("cpu", None), ("sim", "sm_80"), ("sim", "sm_90a")]
# Compiling is slow, so by default only these also run on a GPU without TMA.
ALSO_ON_AMPERE = {"attention_paged", "matmul_w4a16"}
SLOWEST_ON_A_GPU = {
    "gated_delta_net",
    "fft_convolution",
    "matmul_int8_slices",
    "resnet_block",
    "matmul_mxfp4",
    "matmul_nvfp4",
    "matmul_mxfp8",
    "moe_routing",
    "mamba2_ssd",
    "top_p_sampling",
    "attention_latent",
}
RUNS = [
    pytest.param(case, backend, arch, id=f"{case} on {arch or backend}", marks=pytest.mark.thorough if is_extra else ())
    for case in CASES + VARIATIONS
    for backend, arch in TARGETS
    for is_extra in [
        (case in VARIATIONS and backend != "interpreter")
        or (arch == "sm_80" and case.example not in ALSO_ON_AMPERE)
        or (arch and case.example in SLOWEST_ON_A_GPU)
    ]
]


@pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("case, backend, arch", RUNS)
def test_agrees_with_numpy(case, backend, arch):
    arguments = case.arguments()
    expected = case.reference(arguments)
    results = demo.outcome(case.kernel.on(backend, arch=arch)(*arguments, **case.constants), arguments)
    for got, want in zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]:
        assert got.shape == want.shape
        slack = 0 if want.dtype.kind in "iu" else case.tolerance * np.abs(want).max()
        np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=slack)


def test_every_example_with_its_own_inputs_has_a_case():
    scripts = (Path(__file__).parents[2] / "examples").glob("*.py")
    assert {path.stem for path in scripts if "\ndef inputs(draw" in path.read_text()} == {c.example for c in CASES}
