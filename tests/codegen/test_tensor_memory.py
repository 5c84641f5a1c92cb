"""Any kernel's matmuls can run by `tcgen05` on a B200, whatever their control flow, operands and partitions."""

from dataclasses import replace

import matmul
import matmul_w4a16
import ml_dtypes
import numpy as np
import pytest
from attention import attention, reference
from codegen.common import arguments_for, assert_close, sampled, strictly, widened
from codegen.kernels import CASES, Case, product
from demo import Draw
from fusion import math_kernels
from gradients.derived import cotangents_for, gradients
from support import thorough

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.ir.parse import from_text
from tkdsl.lowering.gpu.targets import MACHINES

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")

MATRICES = "f16[M, K], f16[K, N]"
STEERED = {}


@pytest.fixture
def slow_mma_sync(monkeypatch):
    """On two SMs each block takes several tiles, and even a small matmul is best in tensor memory."""
    monkeypatch.setitem(MACHINES, "sm_100", replace(MACHINES["sm_100"], mma_slowdown=1000, multiprocessors=2))


def steered(signature, expected, **sizes):
    def register(function):
        kernel = tk.kernel(function, example=signature)
        STEERED[function.__name__] = Case(kernel, expected, {"M": 300, "N": 136, "K": 168} | sizes)

    return register


def simulated(kernel, arguments, schedule=None, seed=0, **constants):
    """Gives the result, and the opcodes that ran."""
    with sim.recording(seed=seed) as records:
        result = kernel.on("sim", arch="sm_100", schedule=schedule)(*arguments, **constants)
    assert not any(record.assumed_orders for record in records)
    return result, " ".join(line.text for record in records for line in record.lines if line.executions)


def planned(*products, warps=4, **decisions):
    tiles = {name: decisions.pop(name) for name in list(decisions) if len(name) == 1}
    return {"tiles": tiles, "warps": warps, "products": list(products), **decisions}


def _blocks_that_start_positive(a, b):
    kept = np.repeat(b[::32].sum(1) > 0, 32)[: len(b)]
    return a[:, kept] @ b[kept]


@steered(MATRICES, _blocks_that_start_positive)
def branch_on_a_reduction(a, b):
    out = tk.empty((len(a), b.shape[1]))
    for m in tk.grid(tk.tiles(len(a))):
        acc = tk.zeros((m, b.shape[1]))
        for k in tk.tiles(len(b), size=32):
            if b[k.start, :].astype(tk.float32).sum() > 0:
                acc += a[m, k] @ b[k, :]
        out[m, :] = acc
    return out


def _until_large(a, b):
    out = np.zeros((len(a), b.shape[1]))
    for m in range(0, len(a), 128):
        for k in range(0, len(b), 32):
            out[m : m + 128] += a[m : m + 128, k : k + 32] @ b[k : k + 32]
            if (out[m : m + 128] ** 2).sum() > 128 * 64 * 80:
                break
    return out


@steered(MATRICES, _until_large, M=300, N=64)
def stops_when_the_sum_is_large(a, b):
    out = tk.empty((len(a), b.shape[1]))
    for m in tk.grid(tk.tiles(len(a), size=128)):
        acc = tk.zeros((m, b.shape[1]))
        for k in tk.tiles(len(b), size=32):
            acc += a[m, k] @ b[k, :]
            if (acc * acc).sum() > 128 * 64 * 80:
                break
        out[m, :] = acc
    return out


def _triangular(a, b):
    return (a * (np.arange(a.shape[1]) < np.arange(len(a))[:, None] // 128 * 128)) @ b


@steered(MATRICES, _triangular, K=300)
def some_loops_never_run(a, b):
    out = tk.empty((len(a), b.shape[1]))
    for m, n in tk.grid(tk.tiles(len(a), size=128), tk.tiles(b.shape[1])):
        acc = tk.zeros((m, n))
        for k in tk.tiles(m.start):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc
    return out


@steered(f"{MATRICES}, f32[M, N]", lambda a, b, c: 2 * c + a @ b)
def starts_from_a_loaded_value(a, b, c):
    out = tk.empty(c.shape)
    for m, n in tk.grid(tk.tiles(len(a)), tk.tiles(b.shape[1])):
        acc = 2 * c[m, n]
        for k in tk.tiles(len(b)):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc
    return out


def _decayed_states(a, b):
    terms = [a[:, k : k + 64] @ b[k : k + 64] for k in range(0, len(b), 64)]
    return np.stack([sum(term / 2 ** (i - j) for j, term in enumerate(terms[: i + 1])) for i in range(len(terms))])


@steered(MATRICES, _decayed_states, K=192)
def stores_each_decayed_state(a, b):
    out = tk.empty((len(b) // 64, len(a), b.shape[1]))
    for m, n in tk.grid(tk.tiles(len(a)), tk.tiles(b.shape[1])):
        acc = tk.zeros((m, n))
        for k in tk.tiles(len(b), size=64):
            acc = acc / 2 + a[m, k] @ b[k, n]
            out[k.start // 64, m, n] = acc
    return out


def _by_row_block(a, b, c):
    return np.where(np.arange(len(a))[:, None] // 128 % 2 == 0, a @ b, 1 + a @ c)


@steered(f"{MATRICES}, f16[K, N]", _by_row_block)
def a_loop_in_each_branch(a, b, c):
    out = tk.empty((len(a), b.shape[1]))
    for m, n in tk.grid(tk.tiles(len(a), size=128), tk.tiles(b.shape[1])):
        out[m, n] = product(a, b, m, n) if m.start // 128 % 2 == 0 else 1 + product(a, c, m, n)
    return out


@steered("f16[B, 128, 64], f16[64, 64]", lambda x, w: np.tanh(np.tanh(np.tanh(x @ w / 8) @ w / 8) @ w / 8), B=3)
def recurrence_in_a_while_loop(x, w):
    out = tk.empty(x.shape)
    for b in tk.grid(len(x)):
        state, steps = x[b].astype(tk.float32), 0
        while steps < len(x):
            state = tk.tanh(state.astype(x.dtype) @ w[:, :] / 8)
            steps += 1
        out[b] = state
    return out


@pytest.mark.usefixtures("slow_mma_sync")
@pytest.mark.parametrize("name", sampled([*STEERED, *CASES], ["branch_on_a_reduction", "low_rank_update"]))
@pytest.mark.sampled(1)
def test_kernels_that_are_unlike_the_examples(name):
    case = (STEERED | CASES)[name]
    arguments = arguments_for(case.kernel.example, case.sizes)
    expected, dtype = case.reference(*widened(arguments)), "bfloat16" if "bf16" in case.kernel.example else "float16"
    assert_close(case.kernel.on("interpreter", stage="scheduled", arch="sm_100")(*arguments), expected, dtype)
    result, ran = simulated(case.kernel, arguments, seed=1)
    assert_close(result, expected, dtype)
    assert "tcgen05.mma" in ran and "mma.sync" not in ran


@tk.kernel
def multiply(a, b):
    return tk.matmul(a, b, precision="tf32" if a.dtype == tk.float32 else None)


KINDS = {"f16": ml_dtypes.bfloat16, "tf32": np.float32, "i8": np.int8, "f8f6f4": ml_dtypes.float8_e5m2}


@pytest.mark.usefixtures("slow_mma_sync")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.sampled(2)
def test_every_kind_in_every_order_is_exact_on_small_integers(kind, orders):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(KINDS[kind]) for shape in ((272, 176), (176, 144)))
    result, ran = simulated(multiply, [np.asarray(x, order=order) for x, order in zip((a, b), orders)])
    np.testing.assert_array_equal(result, a.astype(float) @ b.astype(float))
    assert f"kind::{kind}" in ran


PAIR = {"cluster": 2, "pairs": True}
MATMULS = {
    "pair": planned("tcgen05 rows", m=128, n=128, k=64, blocks=2, **PAIR),
    "tall pair": planned("tcgen05 rows", warps=8, m=256, n=96, k=32, blocks=4, **PAIR),
    "swapped pair": planned("tcgen05 swapped rows", m=64, n=128, k=64, blocks=0, **PAIR),
    "multicast": planned("tcgen05 rows", m=64, n=64, k=64, blocks=4, cluster=4, pairs=False),
    "three warpgroups": planned("tcgen05 columns", warps=12, m=64, n=96, k=48, blocks=1, cluster=1),
    "one slot": planned("tcgen05 swapped columns", warps=8, m=256, n=256, k=32, blocks=1, cluster=1, depth=1),
    "split-K": planned("tcgen05 rows", m=128, n=64, k=32, split=3),
    "stream-K": planned("tcgen05 rows", m=128, n=64, k=32, blocks=8, stream_k=8, split=3, **PAIR),
    "queue": planned("tcgen05 rows", m=128, n=64, k=64, blocks=2, queue=True, **PAIR),
}


@pytest.mark.parametrize("name", sampled(list(MATMULS), ["pair"]))
def test_a_matmul_under_each_kind_of_schedule(name):
    arguments = arguments_for(matmul.matmul.example, {"M": 333, "K": 200, "N": 296})
    result, ran = simulated(matmul.matmul, arguments, MATMULS[name], seed=2)
    assert_close(result, matmul.reference(*widened(arguments)))
    assert f"tcgen05.mma.cta_group::{1 + MATMULS[name].get('pairs', False)}" in ran


@pytest.mark.thorough
def test_an_operand_that_three_warpgroups_cannot_share_goes_through_shared_memory():
    arguments = matmul_w4a16.inputs(Draw())
    result, _ = simulated(matmul_w4a16.matmul_w4a16, arguments, planned("tcgen05 swapped columns", warps=12))
    assert_close(result, matmul_w4a16.reference(*widened(arguments)))


def test_a_long_float8_sum_stays_in_tensor_memory():
    signature = "float8_e4m3fn[M=4096, K=4096], float8_e4m3fn[K, N=4096]"
    ops = list(from_text(multiply.compile(signature, arch="sm_100", schedule={"split": 1}).ir).body.walk())
    (loop,) = (op for op in ops if op.name == "for" and any(x.name == "tensor_mma" for x in op.body.ops))
    assert not any(op.name == "publish" for op in loop.walk())


@pytest.mark.parametrize(
    ("first", "second"),
    [("tcgen05 rows", "tcgen05 rows"), thorough("tcgen05 rows", "rows"), thorough("rows", "tcgen05 rows")],
)
def test_attention_takes_a_row_to_a_thread_and_may_mix_instructions(first, second):
    arguments = arguments_for("f16[1, 1, 270, 64], " * 3, {})
    schedule = planned(first, second, m=128, k=64, stagger=True, split=1, blocks=2, cluster=1)
    result, ran = simulated(attention, arguments, schedule, causal=True)
    assert_close(result, reference(*widened(arguments), causal=True))
    if first == second:
        assert "tcgen05.st.sync.aligned.32x32b" in ran and "shfl.sync.bfly" not in ran


@pytest.mark.thorough
@pytest.mark.usefixtures("slow_mma_sync")
@pytest.mark.parametrize("program", [math_kernels.causal, math_kernels.window], ids=lambda program: program.__name__)
def test_a_derived_gradient(program):
    arguments = arguments_for("f16[1, 300, 64], " * 3, {})
    cotangents = cotangents_for([tk.kernel(program).on("interpreter")(*arguments)])
    with sim.recording() as records:
        found = gradients(program, arguments, cotangents, backend="sim", arch="sm_100")
    assert_close(tuple(found), tuple(gradients(program, widened(arguments), widened(cotangents))))
    assert not any("mma.sync" in line.text for record in records for line in record.lines)


@pytest.mark.thorough
@pytest.mark.parametrize("causal", [False, True])
def test_the_gradient_of_large_attention_builds_without_spills(causal, binaries):
    built = strictly(attention).compile(arch="sm_100", gradient=True, constants={"causal": causal})
    assert not any(usage.spill_bytes for binary in binaries for usage in binary.usage.values())
    assert "UTCHMMA" in built.sass and " HMMA" not in built.sass


def test_a_stored_partition_still_means_mma_sync():
    source = matmul.matmul.compile(arch="sm_100", schedule=planned("rows", m=64, n=64, k=32)).source
    assert "tcgen05" not in source


def test_too_much_tensor_memory_is_refused():
    schedule = planned("tcgen05 rows", warps=12, m=384, n=256, k=16)
    with pytest.raises(tk.CompileError, match="768 columns of tensor memory"):
        matmul.matmul.compile(arch="sm_100", schedule=schedule)


def test_other_targets_refuse_it():
    with pytest.raises(tk.ArgumentError, match="which sm_90a does not have"):
        matmul.matmul.compile(schedule={"products": ["tcgen05 rows"]})
    with pytest.raises(tk.ArgumentError, match="cannot set `pairs`"):
        matmul.matmul.compile(schedule={"pairs": True})
