"""The simulator must run CUTLASS's PTX correctly. nvcc takes minutes over it, so only the thorough run does this."""

import importlib.util

import pytest
from sim.tensor_cores.cutlass_cases import CASES, ENTRIES

from tkdsl.errors import DeadlockError, RaceError

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not importlib.util.find_spec("cutlass_library"), reason="needs the `calibration` extra"),
]
DELETIONS = {
    "sparse_gemm": {"cp.async.wait_group": RaceError},
    "sparse_wgmma": dict.fromkeys(("fence.proxy.async", "wgmma.fence", "wgmma.wait_group"), RaceError),
    "tcgen05": {
        "tcgen05.commit": DeadlockError,
        **dict.fromkeys(("fence.proxy.async", "mbarrier.try_wait", "tcgen05.wait::ld"), RaceError),
    },
    "sm120_mma": {},
}


@pytest.mark.parametrize("file", ENTRIES)  # by file, so that no two workers compile the same one
def test_each_case_matches_numpy_and_needs_its_synchronization(file):
    for name in ENTRIES[file]:
        CASES[name]().check()
    for opcode, error in DELETIONS[file].items():
        with pytest.raises(error):
            CASES[name]().without(opcode).check()
