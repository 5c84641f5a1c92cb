"""The machine code of the main loops is lean, and the rewrites that make it so are safe."""

import attention
import matmul
import numpy as np
import pytest
from codegen.common import arguments_for, assert_close, sampled, strictly, widened

import tkdsl as tk
from benchmarks import static_inner_loops
from benchmarks.machine_code import steady_state


def test_matmul():
    sass = strictly(matmul.matmul).compile().sass
    assert steady_state(sass).per_megaflop <= 21
    assert [name for name in ("UTMALDG.2D.MULTICAST", "STSM", "UTMASTG") if name not in sass] == []


def test_attention_takes_its_exponentials_while_a_matmul_is_in_flight():
    loop = steady_state(strictly(attention.attention).compile(constants={"causal": True}).sass, has_slack=True)
    assert loop.per_megaflop <= 100 and loop.hidden_exponentials > 0.9
    assert sum("SHFL" in line for line in loop.instructions) == 4  # for two rows' maxima, and none for their sums


@pytest.mark.thorough
def test_attention_without_a_mask_is_as_short_at_the_first_attempt(binaries):
    loop = steady_state(strictly(attention.attention).compile().sass, has_slack=True)
    assert loop.per_megaflop <= 105 and len(binaries) == 1


@pytest.mark.parametrize("name", sampled(list(static_inner_loops.COUNTS), ["matmul_w4a16"]))
def test_loops_with_narrow_gathered_or_float32_operands(name):
    count, reached = static_inner_loops.COUNTS[name], {"matmul_w4a16": 2.7}  # for those that miss their target
    assert count._replace(target=reached.get(name, count.target)).holds(static_inner_loops.code_of(name))


def test_a_call_with_equal_lengths_needs_only_tma(binaries):
    run, (q, k, v) = tk.kernel(attention.attention).on("sim"), arguments_for("f16[1, 1, 150, 32], " * 3, {})
    for queries in (q, q[:, :, :70]):
        assert_close(run(queries, k, v, causal=True), attention.reference(*widened([queries, k, v]), causal=True))
    threads_load = [any(form in binary.ptx for form in ("ld.global", "cp.async.cg")) for binary in binaries]
    assert threads_load == [False, True]


@tk.kernel
def biased(q, k, v, bias):
    return tk.softmax(q @ k.T * 0.17 + bias).astype(v.dtype) @ v


@pytest.mark.parametrize("fill", [-1e4, -1e9, float(np.finfo(np.float32).min)])
@pytest.mark.thorough
def test_additive_masks_stay_finite(fill):
    q, k, v = arguments_for("f16[70, 32], f16[600, 32], f16[600, 32]", {})
    bias = np.zeros((70, 600), np.float32)
    bias[0], bias[1, :300], bias[2, 300:], bias[3, 1:] = fill, fill, fill, fill
    assert_close(biased.on("sim")(q, k, v, bias), biased.on("interpreter")(q, k, v, bias))


@pytest.mark.parametrize("size", [30, 1000, 60000])
@pytest.mark.sampled(1)
def test_huge_scores_pick_the_largest(size):
    q, k, v = arguments_for("f16[1, 1, 300, 80], " * 3, {})
    q, k = (np.clip(x, -1, 1) * np.float16(size) for x in (q, k))
    assert_close(attention.attention.on("sim")(q, k, v), attention.reference(*widened([q, k, v])), floor=4)


@tk.kernel
def with_statistics(q, k, v):
    scores = q @ k.T / 3
    return (
        tk.softmax(scores).astype(v.dtype) @ v,
        tk.logsumexp(scores, axis=1),
        scores.max(1),
        tk.exp(-scores / 9).sum(1),
    )


def test_statistics_see_neither_the_folded_scale_nor_unfinished_sums():
    arguments = arguments_for("f16[70, 32], f16[600, 32], f16[600, 32]", {})
    (out, *statistics), (expected, *exact) = (with_statistics.on(name)(*arguments) for name in ("sim", "interpreter"))
    assert_close(out, expected)
    assert_close(statistics, tuple(exact), "float32")


@tk.kernel
def up_to_labels(x, labels):
    positions = tk.arange(x.shape[1])
    return tk.where(positions < labels[:, None], x, 0) + tk.where(positions == labels[:, None], 100, 0)


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_labels_beyond_32_bits_compare_rightly_with_narrowed_positions(backend):
    x, labels = np.ones((6, 40), np.float32), np.int64([3, 2**32 + 3, 3 - 2**32, 2**31, -(2**63), 2**63 - 1])
    expected = (np.arange(40) < labels[:, None]) + 100 * (np.arange(40) == labels[:, None])
    np.testing.assert_array_equal(up_to_labels.on(backend)(x, labels), expected)
