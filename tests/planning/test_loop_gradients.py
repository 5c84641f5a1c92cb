"""What the gradients of loops and scans keep and compute, at the sizes that models use."""

import pytest

from benchmarks.gpu_suite.calls import CALLS

pytestmark = [pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning"), pytest.mark.usefixtures("without_nvrtc")]


def report(name):
    call = CALLS[name]
    return call.kernel.compile_for(*call.views(), gradient=call.gradient, **call.constants).report.to_dict()


def flops(report):
    return sum(launch["predicted"]["flops"] for launch in report["launches"])


@pytest.mark.parametrize("name", ["scangrad_8", pytest.param("scangrad_1", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_the_selective_scan_keeps_under_a_gigabyte(name):
    assert report(name)["temporary_bytes"] < 1e9


@pytest.mark.thorough
def test_tiled_attention_keeps_less_than_its_arguments_and_result():
    """Its float32 scores would take 16 times as much, and a tape of its accumulator more still."""
    assert report("attn_tiled_grad")["temporary_bytes"] < 4 * (4 * 32 * 4096 * 128) * 2


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "states"), [("delta", 4 * 32 * 64 * 128 * 128), ("ssd", 4 * 64 * 64 * 128 * 64)])
def test_a_chunked_model_keeps_a_state_for_each_chunk_and_uses_tensor_cores(name, states):
    forward, backward = report(name), report(f"{name}_grad")
    assert backward["temporary_bytes"] <= 1.3 * 4 * states  # A state and its cotangent take 16 bits each.
    assert flops(backward) <= 3.5 * flops(forward)
    assert not any("scalar" in (launch["schedule"]["products"] or ()) for launch in backward["launches"])
