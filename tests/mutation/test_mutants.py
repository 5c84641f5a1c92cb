"""Deleting any one needed barrier, wait, fence or mask from the generated matmul and attention is caught."""

from collections import Counter

import pytest
from mutation.mutants import mask_mutants, synchronisation_mutants
from mutation.subjects import subject
from support import require

require("cupy")

AFTER_INIT = "a precaution of NVIDIA's examples after mbarrier.init, which the manual does not ask for"
NOTHING_BEFORE = "it guards the first use of a buffer, which nothing has used before"
ODD_REMAINDER = "it tests for half a pair of columns, which rows that are aligned to 16 bytes cannot have"
# What may survive: for each opcode, the reason why each of its survivors is not needed.
NOT_NEEDED = {
    ("matmul", "sm_90a"): {
        "fence.proxy.async": [AFTER_INIT],
        "fence.mbarrier_init": ["the cluster barrier after it is not relaxed, so it publishes the mbarriers too"],
        "barrier.cluster.wait": ["the producer's last: the consumers' own wait keeps the block alive"],
        "setp.ne": [ODD_REMAINDER],
    },
    ("matmul", "sm_80"): {"bar.sync": [NOTHING_BEFORE], "setp.ne": [ODD_REMAINDER] * 2},
    ("attention", "sm_90a"): {
        "fence.proxy.async": [AFTER_INIT],
        "bar.sync": [
            *["it keeps the producer's warps within a phase of each other, as the next tile's barrier also does"] * 3,
            "the last turn of the consumers, who take turns only for speed",
        ],
        "wgmma.fence": ["the masked loop has one trip, and nothing has used its registers since the last fence"],
    },
    ("attention", "sm_80"): {
        **{
            opcode: ["Q is first read after the main loop's own commit, wait and barrier"]
            for opcode in ("cp.async.commit_group", "cp.async.wait_group")
        },
        "bar.sync": [NOTHING_BEFORE, NOTHING_BEFORE, "Q is first read after the main loop's own barrier"],
    },
}


@pytest.mark.parametrize(
    ("name", "arch", "step"),
    [
        ("matmul", "sm_90a", 2),
        ("attention", "sm_80", 15),
        *(pytest.param(*key, 1, marks=pytest.mark.thorough) for key in NOT_NEEDED),
    ],
)
@pytest.mark.sampled(1)
def test_every_mutant_is_caught_or_known_not_to_be_needed(name, arch, step):
    kernel, reasons, verdicts = subject(name, arch), NOT_NEEDED[name, arch], {}
    for mutant in list(synchronisation_mutants(kernel.ptx))[step - 1 :: step]:
        verdicts[mutant] = kernel.verdict(mutant.ptx, seeds=(None, 1, 2) if step == 1 else (None,))
        assert verdicts[mutant] != "wrong values", f"no check objects to {mutant}, though it changes the result"
    for mutant in list(mask_mutants(kernel.ptx))[step - 1 :: step]:
        verdicts[mutant] = kernel.verdict(mutant.ptx, seeds=(None,))

    survivors = [mutant for mutant, verdict in verdicts.items() if not verdict]
    print(name, arch, Counter(verdicts.values()), *survivors, sep="\n")
    kinds = Counter(next(filter(mutant.opcode.startswith, reasons), mutant.opcode) for mutant in survivors)
    assert not kinds - Counter({opcode: len(each) for opcode, each in reasons.items()})
    assert len(verdicts) > 2 * len(survivors)
