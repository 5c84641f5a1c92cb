"""Kernels that no pass was written for get the same machine code as the examples, and the right answer."""

import pytest
from codegen.common import arguments_for, assert_close, assert_on_the_fast_path, stages, strictly, widened
from codegen.kernels import CASES
from codegen.programs import Program


@pytest.mark.parametrize("name", CASES)
def test_is_right_at_every_stage_and_on_the_fast_path(name, binaries):
    case = CASES[name]
    arguments = arguments_for(case.kernel.example, case.sizes)
    dtype = "bfloat16" if "bf16" in case.kernel.example else "float16"
    for bound in stages(strictly(case.kernel)).values():
        assert_close(bound(*arguments), case.reference(*widened(arguments)), dtype)
    assert_on_the_fast_path(binaries[-1])


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("seed", [*range(6), 18, 23])  # ptxas serialises the first schedule of the last two
def test_a_random_program_is_right_at_every_stage(seed):
    program = Program(seed)
    interpreted, *compiled = (program.run(bound) for bound in stages(program.kernel()).values())
    for result in compiled:
        assert_close(result, interpreted, "bfloat16" if program.narrow == "bfloat16" else "float16", floor=1)
