"""GPUs without wgmma: `mma.sync`, fed by `cp.async` or by TMA."""

import attention_tiled
import matmul
import pytest
from codegen.common import arguments_for, assert_close, stages, strictly, widened
from codegen.kernels import CASES
from codegen.programs import Program

from tkdsl.backends.cuda.sass import disassemble

COPIES = {"sm_80": "LDGSTS", "sm_86": "LDGSTS", "sm_89": "LDGSTS", "sm_100": "UTMALDG", "sm_120": "UTMALDG"}


@pytest.mark.parametrize("arch", COPIES)
def test_each_target_gets_tensor_cores_and_asynchronous_copies(arch, binaries):
    arguments = arguments_for(matmul.matmul.example, {"M": 300, "K": 328, "N": 136})
    assert_close(strictly(matmul.matmul).on("sim", arch=arch)(*arguments), matmul.reference(*widened(arguments)))
    (binary,) = binaries
    assert [name for name in ("HMMA", "LDSM", COPIES[arch]) if name not in disassemble(binary.cubin)] == []
    assert binary.diagnostics == ()


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_attention(arch):
    kernel = strictly(attention_tiled.attention_tiled)
    for length in (1, 64, 330):
        arguments = arguments_for(f"f16[1, 1, {length}, 80], " * 3, {})
        for bound in stages(kernel, arch=arch).values():
            assert_close(bound(*arguments, causal=True), attention_tiled.reference(*widened(arguments), causal=True))


@pytest.mark.parametrize(
    "name",
    ["symmetrised", "computed_right_operand", "product_under_a_branch", "awkward_pinned_sizes", "row_statistics"],
)
def test_unlisted_kernels_without_a_producer(name):
    case = CASES[name]
    arguments = arguments_for(case.kernel.example, case.sizes)
    for bound in stages(strictly(case.kernel), arch="sm_80").values():
        assert_close(bound(*arguments), case.reference(*widened(arguments)))


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("seed", range(100, 103))
def test_a_random_program_without_a_producer(seed):
    program = Program(seed)
    interpreted, *compiled = (program.run(bound) for bound in stages(program.kernel(), arch="sm_80").values())
    for result in compiled:
        assert_close(result, interpreted, "bfloat16" if program.narrow == "bfloat16" else "float16", floor=1)
