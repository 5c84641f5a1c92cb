"""The simulator must run Triton's and Gluon's Blackwell PTX correctly, and object once synchronization is deleted."""

import dataclasses
import importlib
import re

import pytest
from sim.tensor_cores.handwritten import AFTER, BEFORE
from support import require, thorough

from tkdsl.backends import sim
from tkdsl.errors import BackendError, DeadlockError, RaceError

require("triton")
CASES = importlib.import_module("sim.tensor_cores.blackwell_cases").CASES
QUICK = (
    *("specialized", "attention", "tf32_tk_m64", "fp8_mm_m128", "i8_kk_m64", "upper_lanes", "ld_packed", "st_16x128b"),
    *("ld_16x64b", "copy_swizzle32", "copied_fp8_fp4", "sm100_nvfp4", "sm120_mxfp4", "pair", "pair_m128"),
)


def each(*rows):
    """Rows that start with the name of a case, which decides whether the default run takes them."""
    return [pytest.param(*row) if row[0] in QUICK else thorough(*row) for row in rows]


@pytest.mark.parametrize("name", each(*zip(CASES)))
def test_matches_numpy(name):
    CASES[name]().check()


@pytest.mark.parametrize(
    ("name", "spelling"),
    each(
        *((f"{op}_{shape}", f"{op}.sync.aligned.{shape}") for op in ("ld", "st") for shape in ("16x64b", "16x128b")),
        *((f"{op}_{shape}", f"{op}.sync.aligned.{shape}") for op in ("ld", "st") for shape in ("16x256b", "16x32bx2")),
        ("ld_packed", r"16x256b.x\d+.pack::16b"),
        ("st_unpacked", r"16x128b.x\d+.unpack::16b"),
        ("specialized", "setmaxnreg"),
        ("attention", r"kind::f16 \[[^]]*\], \["),
        ("tf32_tk_m64", r"kind::tf32 \[[^]]*\], \["),
        ("upper_lanes", r"kind::f16 \[ %\w+ \+ 1048576"),
        ("copy_swizzle32", "cp.cta_group::1.128x256b"),
        ("copy_128x128b", "cp.cta_group::1.128x128b"),
        ("copied_fp8_fp4", "(?s)warpx4.32x128b.*mxf8f6f4.block_scale"),
        ("sm100_fp8_fp4", "mxf8f6f4.block_scale"),
        ("narrow_mxfp8", "mxf8f6f4.block_scale"),
        ("sm100_mxfp4", "mxf4.block_scale.block32"),
        ("sm100_nvfp4", "mxf4nvf4.block_scale.block16"),
        ("sm120_mxfp8", "scale_vec::1X"),
        ("sm120_mxfp4", "scale_vec::2X"),
        ("sm120_nvfp4", "scale_vec::4X"),
        ("pair", "(?s)tensor.2d.cta_group::2.*mma.cta_group::2"),
        ("pairs_multicast", r"tensor.2d.cta_group::2\S*multicast"),
        ("commit_multicast", r"commit.cta_group::1\S*multicast"),
        ("pair_nvfp4", "cp.cta_group::2"),
    ),
)
def test_a_case_holds_the_instruction_that_it_pins(name, spelling):
    assert re.search(spelling, CASES[name]().ptx)


@pytest.mark.parametrize(
    ("name", "opcode", "error", "message"),
    each(
        ("specialized", "tcgen05.commit", DeadlockError, "waiting for parity"),
        ("specialized", "tcgen05.wait::st", RaceError, "tcgen05.mma .* tcgen05.st .* may still be using"),
        ("specialized", "tcgen05.wait::ld", RaceError, "tcgen05.dealloc .* tcgen05.ld .* may still be using"),
        ("specialized", "tcgen05.dealloc", BackendError, "exits with the 64 columns"),
        ("pipelined", "mbarrier.try_wait", RaceError, "asynchronous copy .* may still be writing"),
        ("attention", "tcgen05.wait::st", RaceError, "tcgen05.st .* may still be using"),
        ("attention", "tcgen05.wait::ld", RaceError, "tcgen05.ld .* may still be using"),
        ("fp8_mm_m128", "fence.proxy.async", RaceError, "tcgen05.mma .* not published to the async proxy"),
        ("fp8_mm_m128", "mbarrier.try_wait", RaceError, "tcgen05.ld .* tcgen05.mma .* may still be using"),
        ("copy_swizzle32", "fence.proxy.async", RaceError, "tcgen05.cp .* not published to the async proxy"),
        ("copy_swizzle32", "mbarrier.try_wait", RaceError, "tcgen05.ld .* tcgen05.cp .* may still be using"),
        ("sm100_nvfp4", "tcgen05.wait::st", RaceError, "tcgen05.st .* may still be using"),
        ("pair", "tcgen05.commit", DeadlockError, "waiting for parity"),
        ("pair", "barrier.cluster", RaceError, "may not have started|initialis"),
        ("pair", "mbarrier.try_wait", RaceError, "may still be|more than its"),
        ("pair_fp8_mm", "fence.proxy.async", RaceError, "not published to the async proxy"),
    ),
)
def test_deleting_an_instruction_raises(name, opcode, error, message):
    with pytest.raises(error, match=message):
        CASES[name]().without(opcode).check()


@pytest.mark.parametrize("name", each(("specialized",), ("attention",), ("pair",), ("pairs_multicast",)))
def test_any_interleaving_is_clean(name):
    case = CASES[name]()
    for seed in range(3):
        with sim.recording(seed=seed):
            case.check()


@pytest.mark.parametrize("name", each(("specialized",), ("attention",), ("pair",), ("pipelined",)))
def test_fences_round_every_signal_satisfy_the_strict_rules(name):
    case, guard = CASES[name](), r"(?:@!?%\w+\s+)?"
    waited = re.sub(r"tcgen05\.ld\.[^;]*;", r"\g<0> tcgen05.wait::ld.sync.aligned;", case.ptx)
    signalled = re.sub(rf"{guard}\b(bar|barrier|mbarrier\.arrive)\.", rf"{BEFORE} \g<0>", waited)
    fenced = re.sub(rf"{guard}\btcgen05\.(mma|ld|st)\.", rf"{AFTER} \g<0>", signalled)
    dataclasses.replace(case, ptx=fenced).check(strict_tcgen05=True)
    for ptx in (signalled, waited):
        with pytest.raises(RaceError, match="thread_sync"):
            dataclasses.replace(case, ptx=ptx).check(strict_tcgen05=True)


@pytest.mark.parametrize(("name", "flops"), each(("specialized", 2 * 128 * 64 * 256), ("pair", 2 * 256 * 64 * 96)))
def test_a_matmul_s_counts(name, flops):
    record = CASES[name]().check()
    assert (record.flops, record.assumed_orders) == (flops, [])
