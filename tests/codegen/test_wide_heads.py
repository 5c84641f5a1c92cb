"""Heads of over 256 stay on chip, values that are columns of the keys are not loaded again, and pages arrive by TMA."""

import attention
import attention_paged
import numpy as np
import pytest
from attention_latent import attention_latent, inputs, reference
from codegen.common import arguments_for, assert_close, sampled, stages, strictly, widened
from demo import Draw

import tkdsl as tk
from benchmarks.gpu_suite.calls import CALLS
from benchmarks.gpu_suite.kernels import latent_decode
from benchmarks.static_inner_loops import LATENT, bytes_over_needed
from tkdsl.backends import sim

TARGETS = ["sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]
pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")


def poisoned(q, pages, table, lengths):
    """Nothing past a sequence's length may reach its result."""
    pages = pages.copy()
    for own, length in zip(table, lengths):
        page, slot = np.divmod(np.arange(length, own.size * pages.shape[1]), pages.shape[1])
        pages[own[page], slot] = np.nan
    return q, pages, table, lengths


@pytest.mark.thorough
@pytest.mark.parametrize("name", LATENT)
def test_the_cache_is_read_once_and_nothing_is_stored(name):
    assert bytes_over_needed(name) <= 1.05


@pytest.mark.parametrize(
    "arch, page_size",
    sampled([(arch, size) for arch in TARGETS for size in (64, 48, 1)], [("sm_90a", 64)]),
)
def test_paged_latent_decoding(arch, page_size):
    arguments = poisoned(*inputs(Draw(), B=1, H=12, N=192, page_size=page_size))
    with sim.recording() as records:
        result = attention_latent.on("sim", arch=arch, schedule={"split": 1})(*arguments)
    assert_close(result, reference(*widened(arguments)))
    if arch in ("sm_80", "sm_90a", "sm_100"):
        assert len(records) == 1 and records[0].bytes_read(arguments[1]) == arguments[3].sum() * 576 * 2


@pytest.mark.thorough
@pytest.mark.parametrize("page_size, by_tma", [(256, True), (8, False)])
def test_only_pages_that_hold_a_tile_arrive_by_tma(page_size, by_tma):
    pages = f"f16[PAGES=1024, {page_size}, H, 128], " * 2
    built = attention_paged.attention_paged.on("interpreter", stage="scheduled")
    ir = attention_paged.attention_paged.compile(f"f16[B=64, H=8, 4, 128], {pages} i32[B, P=16], i32[B]").ir
    assert ir.count("tma=True") == (3 if by_tma else 1) and ("gather(" in ir) != by_tma
    draw = Draw()
    k, v = (draw.normal(2, page_size, 1, 32) for _ in range(2))
    arguments = draw.normal(1, 1, 4, 32), k, v, np.int32([[1, -2]]), np.int32([page_size + 3])
    assert_close(built(*arguments), attention_paged.reference(*widened(arguments)))


@pytest.mark.thorough
def test_a_page_outside_the_cache_is_an_error():
    q, pages, table, lengths = inputs(Draw(), B=1, D=64)
    table[0, 1], lengths[0] = len(pages), 128
    with pytest.raises(tk.BoundsError, match="outside axis 0 of `pages`"):
        attention_latent.on("sim")(q, pages, table, lengths, width=32)


@tk.kernel
def some_columns(q, cache, *, first, last):
    return (tk.softmax(q @ cache.mT * 0.1).astype(q.dtype) @ cache[:, :, first:last]).astype(q.dtype)


@pytest.mark.parametrize(
    "arch, first, last",
    sampled(
        [(arch, *columns) for arch in ("sm_80", "sm_90a") for columns in ((64, 192), (16, 56), (8, 72), (160, 184))],
        [("sm_90a", 16, 56)],
    ),
)
def test_values_may_be_any_columns_of_the_keys(arch, first, last):
    q, cache = arguments_for("f16[1, 70, 192], f16[1, 300, 192]", {})
    wide_q, wide_cache = widened([q, cache])
    weights = np.exp(wide_q @ wide_cache.mT * 0.1)
    expected = weights / weights.sum(-1, keepdims=True) @ wide_cache[..., first:last]
    for stage in ("scheduled", "sim"):
        assert_close(stages(some_columns, arch=arch)[stage](q, cache, first=first, last=last), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("target", [*TARGETS, "cpu"])
def test_plain_attention_with_heads_of_512(target):
    arguments = [x / 2 for x in arguments_for("f16[1, 1, 700, 512], " * 3, {})]
    bound = attention.attention.on("cpu") if target == "cpu" else attention.attention.on("sim", arch=target)
    assert_close(bound(*arguments, causal=True), attention.reference(*widened(arguments), causal=True))


@pytest.mark.thorough
def test_a_call_holds_heads_that_their_size_class_would_not_allow():
    (launch,) = latent_decode.compile_for(*CALLS["mla"].views()).report.to_dict()["launches"]
    assert launch["predicted"]["dram_bytes"] <= 1.05 * 2 * 128 * (4096 * 576 + 128 * (576 + 512))


@pytest.mark.thorough
def test_heads_of_512_are_one_launch(binaries):
    built = strictly(attention.attention).compile("f16[B=2, H=16, N=4096, 512], " + "f16[B, H, N, 512], " * 2)
    assert len(built.report.to_dict()["launches"]) == len(binaries) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("backend, head", [("cpu", 576), ("cpu", 1088), ("sim", 1088)])
def test_heads_too_wide_to_hold_are_computed_in_parts(backend, head):
    arguments = poisoned(*inputs(Draw(), B=1, H=3, D=head))
    result = attention_latent.on(backend)(*arguments, width=head - 64)
    assert_close(result, reference(*widened(arguments), width=head - 64))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_dense_latent_decoding(backend):
    q, cache = arguments_for("f16[2, 70, 576], f16[2, 1500, 576]", {})
    expected = reference(*widened([q, cache]), np.arange(2)[:, None], [1500] * 2)
    assert_close(latent_decode.on(backend)(q, cache), expected)
