"""Kernels that no pass was written for get the same machine code as the examples, and the right answer."""

import pytest
from codegen.common import arguments_for, assert_close, assert_on_the_fast_path, stages, strictly, widened
from codegen.kernels import CASES
from codegen.programs import Program


@pytest.mark.parametrize("name", CASES)
def test_is_on_the_fast_path(name):
    assert_on_the_fast_path(strictly(CASES[name].kernel).compile())


@pytest.mark.parametrize("name", CASES)
def test_is_right_at_every_stage(name):
    case = CASES[name]
    arguments = arguments_for(case.kernel.example, case.sizes)
    for bound in stages(case.kernel).values():
        dtype = "bfloat16" if "bf16" in case.kernel.example else "float16"
        assert_close(bound(*arguments), case.reference(*widened(arguments)), dtype)


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("seed", [*range(12), 18, 23, 34])  # ptxas serialises the first schedule of the last three
def test_a_random_program_is_right_at_every_stage(seed):
    program = Program(seed)
    interpreted, *compiled = (program.run(bound) for bound in stages(program.kernel()).values())
    for result in compiled:
        assert_close(result, interpreted, "bfloat16" if program.narrow == "bfloat16" else "float16", floor=1)
