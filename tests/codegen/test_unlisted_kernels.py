"""Kernels that no pass was written for get the same machine code as the examples, and the right answer."""

import pytest
from codegen.common import arguments_for, assert_close, assert_on_the_fast_path, sampled, stages, strictly, widened
from codegen.kernels import CASES

BY_DEFAULT = [
    "column_statistics",
    "low_rank_update",
    "carried_operand",
    "windowed",
]


@pytest.mark.parametrize("name", sampled(list(CASES), BY_DEFAULT))
@pytest.mark.sampled(2)
def test_is_right_at_every_stage_and_on_the_fast_path(name, binaries):
    case = CASES[name]
    arguments = arguments_for(case.kernel.example, case.sizes)
    dtype = "bfloat16" if "bf16" in case.kernel.example else "float16"
    for bound in stages(strictly(case.kernel)).values():
        assert_close(bound(*arguments), case.reference(*widened(arguments)), dtype)
    assert_on_the_fast_path(binaries[-1])
