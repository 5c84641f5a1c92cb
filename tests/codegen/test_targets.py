"""Every example on every GPU: the first choice builds without spills, and keeps its tensor cores and its banks."""

import importlib
import itertools
import re

import attention
import matmul
import matmul_w4a16
import numpy as np
import pytest
from codegen.common import arguments_for, assert_close, sampled, stages, strictly, widened
from codegen.kernels import CASES
from demo import Draw

from benchmarks.gpu_suite.workloads import WORKLOADS
from tkdsl.backends import sim
from tkdsl.backends.cuda.toolchain.sass import disassemble
from tkdsl.ir.parse import from_text

COPIES = dict.fromkeys(["sm_80", "sm_86", "sm_89"], "LDGSTS") | dict.fromkeys(["sm_90a", "sm_100", "sm_120"], "UTMALDG")
EXAMPLES = sorted({workload.example for name, workload in WORKLOADS.items() if not name.startswith("call ")})
BUILT_BY_DEFAULT = [
    ("matmul_fp8", "sm_86"),
    ("matmul_fp8", "sm_89"),
    ("matmul_w4a8", "sm_100"),
    ("matmul_nf4", "sm_120"),
    ("rope", "sm_80"),
]


@pytest.mark.parametrize("name, arch", sampled(list(itertools.product(EXAMPLES, COPIES)), BUILT_BY_DEFAULT))
@pytest.mark.sampled(2)
def test_an_example_builds_well_at_the_first_attempt(name, arch, binaries):
    built = strictly(getattr(importlib.import_module(name), name)).compile(arch=arch)
    (binary,) = binaries
    assert binary.diagnostics == () and not any(usage.spill_bytes for usage in binary.usage.values())
    ops = list(from_text(built.ir).body.walk())
    assert [op for op in ops if op.name == "dot" and op.operands[0].dtype.itemsize < 4] == []
    assert bool(re.search(r"\b[HIOQ]G?MMA\.", built.sass)) == any(op.name in ("mma", "warp_mma") for op in ops)
    assert bool(re.search(r"\bUTC[HIOQ]MMA", built.sass)) == any(op.name == "tensor_mma" for op in ops)


def main_loops(kernel, arch, *arguments, schedule=None, **constants):
    with sim.recording() as records:
        result = strictly(kernel).on("sim", arch=arch, schedule=schedule)(*arguments, **constants)
    assert records[0].main_loops.flops > 0
    return result, records[0].main_loops


@pytest.mark.parametrize(
    "arch, orders",
    sampled(
        list(itertools.product(COPIES, ["CC", "CF", "FC", "FF"])),
        [("sm_80", "CC"), ("sm_86", "FF"), ("sm_100", "FC"), ("sm_120", "CC")],
    ),
)
@pytest.mark.sampled(1)
def test_matmul_copies_ahead_and_has_no_bank_conflicts(arch, orders, binaries):
    *operands, bias = arguments_for(matmul.matmul.example, {"M": 304, "K": 328, "N": 136})
    arguments = [*(np.asarray(x, order=order) for x, order in zip(operands, orders)), bias]
    result, loops = main_loops(matmul.matmul, arch, *arguments)
    assert_close(result, matmul.reference(*widened(arguments)))
    assert loops.conflicts == 0 and COPIES[arch] in disassemble(binaries[-1].cubin)


@pytest.mark.parametrize(
    "arch, head", sampled(list(itertools.product(COPIES, [64, 80, 96, 128])), [("sm_80", 80), ("sm_120", 64)])
)
@pytest.mark.sampled(1)
def test_attention_has_no_bank_conflicts(arch, head):
    arguments = arguments_for(f"f16[1, 1, 330, {head}], " * 3, {})
    as_for_long_inputs = {"products": ["rows", "rows"], "split": 1}
    result, loops = main_loops(attention.attention, arch, *arguments, schedule=as_for_long_inputs, causal=True)
    assert_close(result, attention.reference(*widened(arguments), causal=True))
    assert loops.conflicts == 0


@pytest.mark.parametrize(
    "arch, rows", sampled(list(itertools.product(COPIES, [1, 16])), [("sm_90a", 1), ("sm_80", 16)])
)
@pytest.mark.sampled(1)
def test_each_packed_weight_is_read_once(arch, rows):
    x, w, scales = matmul_w4a16.inputs(Draw(), M=rows, K=512, N=200)
    with sim.recording() as records:
        result = matmul_w4a16.matmul_w4a16.on("sim", arch=arch)(x, w, scales)
    assert_close(result, matmul_w4a16.reference(*widened([x, w, scales])))
    assert sum(record.bytes_read(w) for record in records) == w.nbytes and records[0].flops > 0


@pytest.mark.parametrize("name", sampled(list(CASES), ["computed_right_operand", "matmul_under_a_branch"]))
def test_unlisted_kernels_without_a_producer(name):
    case = CASES[name]
    arguments = arguments_for(case.kernel.example, case.sizes)
    dtype = "bfloat16" if "bf16" in case.kernel.example else "float16"
    for bound in stages(strictly(case.kernel), arch="sm_80").values():
        assert_close(bound(*arguments), case.reference(*widened(arguments)), dtype)
