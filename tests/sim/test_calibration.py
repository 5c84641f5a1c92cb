"""The simulator must run Triton's PTX correctly, and object once a piece of its synchronisation is deleted."""

import importlib
import re

import pytest
from support import require, thorough

from tkdsl.backends import sim
from tkdsl.errors import DeadlockError, RaceError

require("triton")
cases = importlib.import_module("sim.triton_cases")
CASES = cases.CASES

# These cost the most to compile, and repeat for another type, swizzle or target what the default run pins.
REPEATS = re.compile(
    r"sm80_(f16|i8|tf32|exchanges)|sm86|sm89_(e4m3|mma_fp8e5|cvt_fp8e5)|sm90_(cvt|ptr_k32|atomic_(i|fp64))|"
    r"sm100_(exchanges|mma_[fb]..?16|cvt_fp8e5)|sm120_cvt|staged_(k32|k64|n0|n32|n64|n128)|"
    r"old_values_fp|tma_(k32|k64|n128|wide|ragged|bf16|e4m3|i8|tf32|ws_n|twist_(fp16|fp32|i8))"
)


@pytest.mark.parametrize("name", [thorough(name) if REPEATS.match(name) else name for name in CASES])
@pytest.mark.sampled(28)
def test_matches_numpy(name):
    CASES[name]().check()


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        *((f"read_{rank}d", f"tensor.{rank}d.shared") for rank in (1, 3, 4, 5)),
        *((f"write_{rank}d", f"tensor.{rank}d.global") for rank in (1, 4, 5)),
        *(
            (name, "{}.sync.aligned.m8n8.{}.shared".format(*name.replace("_t", ".t").split("_")))
            for name in CASES
            if "matrix" in name
        ),
        ("write_reusing", "wait_group.read"),
        ("add_2d", "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add"),
        ("sm90_atomic_fp32", "add.v2.f32"),
        ("sm90_atomic_fp16", "add.noftz.v2.f16"),
        *((f"old_values_i{bits}", f"{name}.b{bits}") for name in ("exch", "cas") for bits in (32, 64)),
        ("staged_acc16", "k16.f16.f16.f16"),
        ("copy_to_mbarrier", "cp.async.mbarrier.arrive.noinc"),
        ("read_multicast", "multicast::cluster"),
        ("tma_ws", "setmaxnreg"),
        ("remote_arrival", "mbarrier.arrive.shared::cluster"),
        ("tma_twist_mixed", "f32.e5m2.e4m3"),
        ("sm120_ptr", "f32.e5m2.e4m3.f32"),
        ("sm100_cvt_fp8e4nv", "fma.rn.f32x2"),
        ("sm80_atomic_bf16", "cas.b32"),
        ("sm100_cvt_fp8e4nv", "sub.f16x2"),
        ("sm100_cvt_fp8e4nv", "sub.bf16x2"),
        ("sm100_cvt_fp8e4nv", "mul.f16x2"),
        ("sm100_cvt_fp8e4nv", "mul.bf16x2"),
        ("tma_k128", "elect.sync"),
        ("sm89_cvt_fp8e4nv", "fma.rn.bf16x2"),
        pytest.param("sm89_cvt_fp8e5", "lop3.b32", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.sampled(21)
def test_a_case_holds_the_instruction_that_it_pins(name, spelling):
    assert spelling in CASES[name]().ptx


@pytest.mark.parametrize(
    ("name", "opcode", "error", "message"),
    [
        ("sm80_bf16", "cp.async.wait_group", RaceError, "asynchronous copy .* may still be writing"),
        ("sm80_bf16", "cp.async.commit_group", RaceError, "asynchronous copy .* may still be writing"),
        ("sm80_bf16", "bar.sync", RaceError, "nothing orders the two"),
        ("softmax", "bar.sync", RaceError, "nothing orders the two"),
        ("sm90_ptr", "fence.proxy.async", RaceError, "not published to the async proxy"),
        ("staged_k128", "fence.proxy.async", RaceError, "not published to the async proxy"),
        ("staged_k128", "wgmma.fence", RaceError, "no wgmma.fence"),
        ("staged_k128", "wgmma.commit_group", RaceError, "accumulator is read"),
        ("staged_k128", "wgmma.wait_group", RaceError, "accumulator is read"),
        ("tma_k128", "wgmma.wait_group", RaceError, "wgmma .* may still be reading"),
        ("tma_k128", "bar.sync", RaceError, "after its initialisation"),
        ("tma_k128", "fence.proxy.async", RaceError, "bulk store .* not published to the async proxy"),
        ("tma_k128", "mbarrier.init", RaceError, "none is initialised"),
        ("tma_k128", "mbarrier.arrive.expect_tx", DeadlockError, "1 of 1 arrivals and 0 bytes pending"),
        ("tma_k128", "cp.async.bulk.tensor.2d.shared", DeadlockError, "0 of 1 arrivals and 32768 bytes pending"),
        ("tma_k128", "cp.async.bulk.commit_group", RaceError, "exits while a bulk store"),
        ("tma_k128", "cp.async.bulk.wait_group", RaceError, "exits while a bulk store"),
        ("tma_k128", "mbarrier.try_wait", RaceError, "asynchronous copy .* may still be writing"),
        ("write_reusing", "cp.async.bulk.wait_group.read", RaceError, "bulk store .* may still be reading"),
        ("add_2d", "fence.proxy.async", RaceError, "bulk store .* not published to the async proxy"),
        ("add_2d", "cp.async.bulk.wait_group", RaceError, "exits while a bulk store"),
        ("tma_ws", "mbarrier.arrive.shared", DeadlockError, "waiting for parity"),
        ("tma_ws", "setmaxnreg.dec", DeadlockError, "more registers"),
        ("read_multicast", "barrier.cluster", RaceError, "initialis"),
        ("read_multicast", "fence.mbarrier_init", RaceError, "initialis"),
        ("remote_arrival", "mbarrier.arrive", DeadlockError, "2 of 2 arrivals"),
        ("sm90_ptr_k16", "bar.warp.sync", RaceError, "nothing orders the two"),
        ("locked_sum", "bar.sync", RaceError, "nothing orders the two"),
        ("copy_to_mbarrier", "cp.async.mbarrier.arrive", DeadlockError, "128 of 128 arrivals"),
        ("attention", "wgmma.wait_group", RaceError, "in flight"),
    ],
)
@pytest.mark.sampled(15)
def test_deleting_an_instruction_raises(name, opcode, error, message):
    with pytest.raises(error, match=message):
        CASES[name]().without(opcode).check()


@pytest.mark.parametrize(
    "name", ["read_multicast", "locked_sum", "attention", thorough("sm80_bf16"), thorough("tma_ws")]
)
def test_any_interleaving_is_clean(name):
    for seed in range(3):
        with sim.recording(seed=seed):
            CASES[name]().check()


@pytest.mark.parametrize("name", ["tma_k128", thorough("sm80_f16"), thorough("tma_ragged")])
def test_a_matmul_s_counts(name):
    """Triton's swizzles are free of conflicts, and a block reads its rows and columns once."""
    case = CASES[name]()
    record, first = case.check(), getattr(case.args[0], "array", case.args[0])
    assert record.flops == 2 * 256 * 256 * (192 if "ragged" in name else 256)
    assert (record.main_loops.flops, record.main_loops.conflicts) == (record.flops, 0)
    assert (record.bytes_read(first), record.bytes_written(case.out)) == (2 * first.nbytes, case.out.nbytes)
    assert {line.source.file.rpartition("/")[2] for line in record.lines} == {"triton_kernels.py"}


@pytest.mark.parametrize("swizzle", [(1, 1, 1), (8, 1, 2), (8, 1, 4), (8, 1, 8)])
def test_bank_conflicts_agree_with_triton_s_own_count(swizzle):
    case = cases.banked(swizzle)
    loads = [line for line in case.check().lines if "shared" in line.instructions and "ld" in line.text]
    assert loads
    assert {line.conflicts / (line.wavefronts - line.conflicts) for line in loads} == {int(case.args[2][0])}
