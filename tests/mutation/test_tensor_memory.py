"""Deleting any needed wait, commit or fence from the generated `tcgen05` code is caught."""

import re
from collections import Counter
from functools import cache

import pytest
from attention import attention
from codegen.test_tensor_memory import PAIR, planned
from fused_mlp import fused_mlp
from matmul import matmul
from mutation.mutants import synchronisation_mutants
from mutation.subjects import Subject, ragged
from mutation.test_mutants import AFTER_INIT
from support import require, thorough

require("cupy")
pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")

PRODUCT = [ragged(261, 141), ragged(141, 264), ragged(264)]
ONE_BLOCK = {"depth": 2, "cluster": 1, "blocks": 1, "split": 1}
CHAINED = "tcgen05 rows", "tcgen05 rows"
# Each loop runs several times, and each block takes several tiles, so that every slot is reused.
KERNELS = {
    "matmul": (matmul, planned("tcgen05 rows", m=128, n=128, k=64, **ONE_BLOCK), PRODUCT),
    "pair": (matmul, planned("tcgen05 rows", m=128, n=128, k=64, **ONE_BLOCK | PAIR | {"blocks": 2}), PRODUCT),
    "mlp": (
        fused_mlp,
        planned(*CHAINED, m=64, h=64, stagger=False, **ONE_BLOCK),
        [ragged(133, 32), ragged(32, 200) / 8, ragged(200, 48) / 8],
    ),
    "attention": (
        attention,
        planned(*CHAINED, m=128, k=64, stagger=True, **ONE_BLOCK),
        [ragged(1, 1, length, 64) for length in (261, 205, 205)],
    ),
    "turns": (
        attention,
        planned(*CHAINED, warps=8, m=256, k=32, stagger=True, slack=False, rescaling_warps=True, **ONE_BLOCK),
        [ragged(1, 1, length, 32) for length in (261, 101, 101)],
    ),
}
CONVERGED = "the wait for tensor memory just before it is one for the whole warp"
# What may survive: for each opcode, the reason why each of its survivors is not needed.
NOT_NEEDED = {
    "matmul": {"fence.proxy.async": [AFTER_INIT], "bar.warp.sync": [CONVERGED]},
    "pair": {
        "fence.proxy.async": [AFTER_INIT],
        "fence.mbarrier_init": ["the cluster barrier after it is not relaxed, so it publishes the mbarriers too"],
        "mbarrier.try_wait": ["the producer's last: the consumers wait for a later commit of the same issuer"],
        "barrier.cluster.wait": ["the consumers' own wait keeps the block alive"] * 2,
        "bar.warp.sync": [CONVERGED],
    },
}


@cache
def subject(name):
    kernel, schedule, arguments = KERNELS[name]
    return Subject(kernel, "sm_100", schedule, [arguments], {})


def survivors(name, is_wanted):
    mutants = [mutant for mutant in synchronisation_mutants(subject(name).ptx) if is_wanted(mutant.opcode)]
    verdicts = {mutant: subject(name).verdict(mutant.ptx, seeds=(None, 1, 2)) for mutant in mutants}
    assert len(verdicts) > 3
    assert "wrong values" not in verdicts.values(), "no check objects to a mutant, though it changes the result"
    print(name, Counter(verdicts.values()), *(mutant for mutant, verdict in verdicts.items() if not verdict), sep="\n")
    return [mutant.opcode for mutant, verdict in verdicts.items() if not verdict]


def test_every_commit_fence_and_wait_of_a_matmul_is_needed():
    assert survivors("matmul", lambda opcode: opcode.startswith("tcgen05")) == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", NOT_NEEDED)
def test_every_mutant_of_a_matmul_is_caught_or_known_not_to_be_needed(name):
    reasons = NOT_NEEDED[name]
    kinds = Counter(next(filter(opcode.startswith, reasons), opcode) for opcode in survivors(name, bool))
    assert not kinds - Counter({opcode: len(each) for opcode, each in reasons.items()})


@pytest.mark.parametrize("name", [thorough("mlp"), thorough("attention"), thorough("turns")])
def test_every_wait_and_signal_between_chained_matmuls_is_needed(name):
    assert survivors(name, lambda opcode: opcode.startswith(("mbarrier", "tcgen05.commit", "tcgen05.wait"))) == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mlp", "attention", "turns"])
@pytest.mark.parametrize("side", ["before", "after"])
def test_chained_matmuls_need_both_kinds_of_fence(name, side):
    """A fence serves all of tensor memory, so where handovers follow each other, one's covers the other."""
    without = subject(name).ptx.replace(f"tcgen05.fence::{side}_thread_sync;", "")
    assert subject(name).verdict(without, seeds=(None,)) == "RaceError"


@pytest.mark.thorough
def test_a_warp_meets_before_it_hands_over_its_factors():
    without = re.sub(r"bar\.warp\.sync\s+-1;", "", subject("turns").ptx)
    assert subject("turns").verdict(without, seeds=(None,)) == "RaceError"
