"""The simulator must run Triton's PTX correctly, and object once a piece of its synchronisation is deleted."""

import dataclasses
import importlib
import re

import pytest
from support import require

from tkdsl.errors import DeadlockError, RaceError

require("triton")
CASES = importlib.import_module("sim.triton_cases").CASES


@pytest.mark.parametrize("name", CASES)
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
        ("staged_acc16", "k16.f16.f16.f16"),
        ("copy_to_mbarrier", "cp.async.mbarrier.arrive.noinc"),
        ("read_multicast", "multicast::cluster"),
        ("tma_ws", "setmaxnreg"),
    ],
)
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
        ("tma_ws", "mbarrier.arrive.shared", DeadlockError, "waiting for parity"),
        ("tma_ws", "setmaxnreg.dec", DeadlockError, "more registers"),
        ("read_multicast", "barrier.cluster", RaceError, "initialis"),
        ("copy_to_mbarrier", "cp.async.mbarrier.arrive", DeadlockError, "128 of 128 arrivals"),
        ("attention", "wgmma.wait_group", RaceError, "in flight"),
    ],
)
def test_deleting_an_instruction_raises(name, opcode, error, message):
    case = CASES[name]()
    # A deleted wait takes with it the branch that retries it.
    retry = r"\s*@!\S+\s+bra[^;]*;" if opcode == "mbarrier.try_wait" else ""
    ptx, count = re.subn(rf"(@!?%\w+\s+)?\b{re.escape(opcode)}[^;]*;{retry}", "", case.ptx)
    assert count
    with pytest.raises(error, match=message):
        dataclasses.replace(case, ptx=ptx).check()
