"""FlashAttention-4's techniques serve any online softmax, and change nothing that a program can tell."""

import importlib

import ml_dtypes
import numpy as np
import pytest
from attention import attention
from codegen.common import arguments_for, assert_close, sampled, widened
from codegen.test_random_schedules import run_legally
from demo import Draw
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import thorough

import tkdsl as tk
from benchmarks.machine_code import whole
from tkdsl.backends import sim

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")

IN_TURN = {"tiles": {"m": 256, "k": 64}, "warps": 8, "products": ["tcgen05 rows"] * 2, "blocks": 1, "cluster": 1}
IN_TURN |= {"split": 1, "stagger": True, "pingpong": True, "slack": True, "polynomial": 3}
HOPPER = {"tiles": {"m": 128, "k": 64}, "warps": 8, "split": 1, "lazy_rescale": True, "slack": True}
ROWS, KEYS, HEAD, HIDDEN = 270, 300, 32, 3


def with_statistics(xp, q, k, v):
    """The first rows see no key. It serves as a kernel and as its own reference."""
    scores = xp.where(xp.arange(len(q))[:, None] >= HIDDEN, q @ k.T, -xp.inf)
    top = scores.max(axis=1, keepdims=True)
    weights = xp.exp(scores - xp.where(top == -xp.inf, 0, top))
    total = weights.sum(axis=1, keepdims=True)
    return weights.astype(v.dtype) @ v / total, top, top + xp.log(total)


@tk.kernel
def attention_with_statistics(q, k, v):
    return with_statistics(tk, q, k, v)


def scored(scores, dtype, scale=1.0):
    """Arguments that give key j the score `scores[j]` times its row's factor, exactly, and a little noise."""
    random = np.random.default_rng(0)
    q, k = np.zeros((ROWS, HEAD)), np.zeros((KEYS, HEAD))
    q[:, 0], k[:, 0] = random.choice([1, 0.5, -1, 2], ROWS), scores
    q[:, 1], k[:, 1] = random.integers(-4, 5, ROWS) / 4, random.integers(-4, 5, KEYS) / 4
    return [x.astype(dtype) for x in (q, k, scale * random.uniform(0.5, 1, (KEYS, HEAD)))]


def replaced_at(position, score):
    return np.where(np.arange(KEYS) == position, score, 0)


POSITIONS = np.arange(KEYS)
HARD_SCORES = {
    "rising within the margin": POSITIONS // 64,
    "rising by just under the margin": POSITIONS // 64 * 5.5,
    "rising steeply": POSITIONS // 2,
    "rising past the large anchors": POSITIONS // 64 * 4 + 54,
    "huge": 16384 + POSITIONS // 64 * 128,
    "one far above the rest": replaced_at(200, 300),
    "infinite": replaced_at(130, np.inf),
    "NaN": replaced_at(131, np.nan),
    "masked at first": np.where(POSITIONS < 140, -np.inf, 0),
}


def check_hard_scores(kernel, dtype):
    cases = {name: scored(scores, dtype) for name, scores in HARD_SCORES.items()}
    if dtype is not np.float16:  # At each end of the range, the sum of the values is still a normal number.
        cases |= {f"values of {scale}": scored(5 * (POSITIONS >= 64), dtype, scale) for scale in (1e36, 1e-37)}
    for name, arguments in cases.items():
        with np.errstate(all="ignore"):
            out, top, log_sum = with_statistics(np, *widened(arguments))
        got = kernel(*arguments)
        np.testing.assert_allclose(got[0], out, rtol=float(ml_dtypes.finfo(dtype).eps), err_msg=name)
        np.testing.assert_array_equal(got[1], top, err_msg=name)
        np.testing.assert_allclose(got[2], log_sum, rtol=2e-7, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("arch", "dtype", "changes"),
    [
        ("sm_100", np.float16, {}),
        thorough("sm_100", ml_dtypes.bfloat16, {"rescaling_warps": True}),
        thorough("sm_100", np.float16, {"polynomial": 8, "slack": False, "rescaling_warps": True, "stagger": False}),
        thorough("sm_100", np.float16, {"split": 2, "blocks": 0, "tiles": {"m": 128, "k": 64}}),
        thorough("sm_90a", np.float16, {"stagger": True, "polynomial": 2}),
        thorough("sm_90a", ml_dtypes.bfloat16, {}),
        thorough("sm_80", np.float16, {}),
    ],
)
def test_hard_scores_on_the_simulator(arch, dtype, changes):
    schedule = (IN_TURN if arch == "sm_100" else HOPPER) | changes
    check_hard_scores(attention_with_statistics.on("sim", arch=arch, schedule=schedule), dtype)


def test_hard_scores_in_bfloat16_with_rescaling_warps():
    options = {"stage": "scheduled", "arch": "sm_100", "schedule": IN_TURN | {"rescaling_warps": True}}
    check_hard_scores(attention_with_statistics.on("interpreter", **options), ml_dtypes.bfloat16)


def executions(records, opcode):
    return sum(line.executions for record in records for line in record.lines if opcode in line.text)


@pytest.mark.thorough
def test_slack_skips_the_rescaling_of_a_slowly_rising_maximum():
    arguments, counts = scored(POSITIONS // 64 / 4, np.float16), []
    for slack in (True, False):
        with sim.recording() as records:
            attention_with_statistics.on("sim", arch="sm_100", schedule=IN_TURN | {"slack": slack})(*arguments)
        counts.append(executions(records, "tcgen05.st"))
    assert counts[0] < 0.8 * counts[1]


@tk.kernel(example="f16[8192, 64], f16[8192, 64]")
def log_partition(x, y):
    return tk.logsumexp(x @ y.T, axis=1)


def test_the_polynomial_of_a_loss_is_as_exact_as_the_instruction():
    """Each row has only two different terms, so the errors of its exponentials cannot average out."""
    x, y = np.zeros((256, 16), np.float16), np.zeros((300, 16), np.float16)
    x[:, 0], y[::2, 0] = np.linspace(-4, 0, len(x)), 1
    schedule = {"tiles": {"m": 128, "k": 32}, "warps": 4, "products": ["tcgen05 rows"], "polynomial": 8, "split": 1}
    with sim.recording() as records:
        got = log_partition.on("sim", arch="sm_100", schedule=schedule)(x, y)
    np.testing.assert_allclose(got, np.log(150 + 150 * np.exp(x[:, 0].astype(float))), rtol=2e-7)
    assert executions(records, "ex2.approx") < 300 * len(x) / 32 / 8


def decisions(kernel, **options):
    (launch,) = kernel.compile(arch="sm_100", **options).report.to_dict()["launches"]
    return launch["schedule"], launch


@pytest.mark.thorough
def test_the_cost_model_chooses_them():
    schedule, _ = decisions(attention)
    assert schedule["tiles"] == {"m": 256, "k": 128}
    assert schedule["pingpong"] and schedule["slack"] and schedule["polynomial"]
    code = whole(attention.compile(arch="sm_100").sass)
    assert all(code.count(opcode) for opcode in ("FMNMX3", "FFMA2", "FADD2"))
    assert decisions(log_partition)[0]["polynomial"]


EXAMPLES = ["attention", "attention_alibi", "attention_fp8", "attention_grouped", "attention_softcap"]
EXAMPLES += ["attention_tiled", "attention_varlen", "attention_window"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_kind_of_attention_takes_turns_without_spills(name):
    schedule, launch = decisions(getattr(importlib.import_module(name), name))
    assert schedule["pingpong"] and not launch["spill_bytes"]
    assert bool(schedule.get("slack")) == (name != "attention_fp8")


@tk.kernel
def differential(q, other_q, k, v):
    return tk.softmax(q @ k.T).astype(v.dtype) @ v - 0.5 * (tk.softmax(other_q @ k.T).astype(v.dtype) @ v)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
def test_each_softmax_of_a_loop_has_its_own_slack():
    q, other_q, k, v = arguments = arguments_for("f16[150, 16], " * 4, {})
    expected = [with_statistics(np, *widened([x, k, v]))[0][HIDDEN:] for x in (q, other_q)]
    schedule = {"tiles": {"m": 64, "k": 32}, "warps": 4, "split": 1, "slack": True}
    got = differential.on("interpreter", stage="scheduled", schedule=schedule)(*arguments)
    assert_close(got[HIDDEN:], expected[0] - 0.5 * expected[1])


@tk.kernel
def with_best_key(q, k, v):
    scores = q @ k.T
    return tk.softmax(scores).astype(v.dtype) @ v, scores.argmax(axis=1)


@tk.kernel
def gated(q, k, v, gate):
    scores = q @ k.T
    return (tk.exp(scores - scores.max(axis=1, keepdims=True)) * gate).astype(v.dtype) @ v


@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        (with_best_key, "f16[512, 64], " * 3),  # It compares scores with the anchor.
        thorough(gated, "f16[512, 64], " * 3 + "f32[512]"),  # Its products could overflow.
        thorough(attention_with_statistics, "e4m3[512, 64], " * 3),
    ],
)
def test_slack_is_refused_where_it_could_show(kernel, signature):
    with pytest.raises(tk.ArgumentError, match="cannot set `slack`"):
        kernel.compile(signature, arch="sm_100", schedule={"slack": True})


def test_a_share_of_over_the_whole_is_an_error():
    with pytest.raises(tk.ArgumentError, match="`polynomial` to 9"):
        tk.Schedule(polynomial=9)


@tk.kernel
def with_column_weights(q, k, v):
    """The sums down each column need all the warpgroups at once."""
    out = tk.empty((len(q), v.shape[1]))
    for m in tk.grid(tk.tiles(len(q), size=256)):
        acc = tk.zeros((m, v.shape[1]))
        for n in tk.tiles(len(k)):
            scores = q[m, :] @ k[n, :].T
            acc += (scores - scores.max(axis=0)).astype(v.dtype) @ v[n, :]
        out[m, :] = acc
    return out


@pytest.mark.thorough
def test_warpgroups_that_meet_in_a_loop_keep_step():
    arguments = arguments_for("f16[256, 32], f16[150, 32], f16[150, 32]", {})
    schedule = {"tiles": {"n": 64}, "warps": 8, "products": ["tcgen05 rows"] * 2, "pingpong": True, "stagger": False}
    q, k, v = widened(arguments)
    got = with_column_weights.on("sim", arch="sm_100", schedule=schedule)(*arguments)
    assert_close(got, (q @ k.T - (q @ k.T).max(0)) @ v)


@pytest.mark.thorough
def test_paired_arithmetic_rounds_every_product():
    @tk.kernel
    def shifted(a, b, scale, shift):
        return abs(a @ b) * scale - shift

    signature, schedule = "f16[512, 64], f16[64, 512], f32[512], f32[512]", {"products": ["tcgen05 rows"], "split": 1}
    code = whole(shifted.compile(signature, arch="sm_100", schedule=schedule).sass)
    assert code.count("FMUL2") and not code.count("FFMA2?")


@pytest.mark.thorough
def test_a_run_time_scale_of_one_is_skipped():
    @tk.kernel
    def scaled(q, k, v, scale):
        return tk.softmax(q @ k.T * scale).astype(v.dtype) @ v

    arguments, counts = arguments_for("f16[64, 32], " * 3, {}), []
    run = scaled.on("sim", arch="sm_80", schedule={"tiles": {"m": 64, "k": 64}, "warps": 4})
    for scale in (0.5, -0.5):  # Only a positive one folds into the exponent.
        with sim.recording() as records:
            run(*arguments, np.float32(scale))
        counts.append(executions(records, "mul.rn.f32"))
    assert counts[0] < counts[1]


HEADS = "f16[1, 2, 300, 32], " * 3
# Each example's tiles, with its arguments (unless it draws its own) and constants.
RANDOM = {
    "attention": ("mk", HEADS, {"causal": True}),
    "attention_tiled": ("mn", HEADS, {}),
    "attention_window": ("mk", HEADS, {"window": 70}),
    "attention_alibi": ("mk", HEADS, {}),
    "attention_softcap": ("mk", HEADS, {"cap": 2.0}),
    "attention_varlen": ("mn", None, {}),
    "attention_fp8": ("mk", None, {}),
}
SWITCHES = ["stagger", "slack", "rescaling_warps", "pairs", "queue"]
OPTIONS = dict.fromkeys(SWITCHES, st.booleans()) | {
    "polynomial": st.integers(0, 8),
    "depth": st.integers(1, 3),
    "blocks": st.sampled_from([0, 2]),
    "cluster": st.sampled_from([1, 2]),
    "split": st.sampled_from([1, 1, 2]),
}


def check_random_schedules(name, examples, **options):
    (rows, keys), signature, constants = RANDOM[name]
    module = importlib.import_module(name)
    arguments = arguments_for(signature, {}) if signature else module.inputs(Draw())
    expected = module.reference(*widened(arguments), **constants)
    shapes = st.sampled_from([(256, 8), (256, 8), (128, 4), (384, 12), (256, 4)])

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(shapes, st.sampled_from([32, 64, 96]), st.fixed_dictionaries(OPTIONS), st.integers(0, 9))
    def agrees(shape, length, others, seed):
        schedule = {"tiles": {rows: shape[0], keys: length}, "warps": shape[1], "products": ["tcgen05 rows"] * 2}
        with sim.recording(seed=seed) as records:
            got = run_legally(getattr(module, name), schedule | others, arguments, constants, arch="sm_100", **options)
        assert not any(record.assumed_orders for record in records)
        tolerance = getattr(module, "TOLERANCE", 4e-3) * np.abs(expected).max()
        np.testing.assert_allclose(got.astype(float), expected, rtol=0, atol=tolerance)

    agrees()


@pytest.mark.parametrize("name", sampled(list(RANDOM), ["attention"]))
def test_random_schedules_on_the_scheduled_interpreter(name):
    check_random_schedules(name, max(settings().max_examples // 25, 4), backend="interpreter", stage="scheduled")


@pytest.mark.thorough
@pytest.mark.parametrize("name", RANDOM)
def test_random_schedules_on_the_simulator(name):
    check_random_schedules(name, max(settings().max_examples // 50, 4), backend="sim")
