"""Any legal schedule keeps the sparse and block-scaled instructions, and their results."""

import numpy as np
import pytest
from codegen.common import sampled
from codegen.test_random_schedules import run_legally, schedules
from encoded.operands import assert_close, lowered, numbers, scaled, sparse
from encoded.test_scaled import repeated, whole
from encoded.test_sparse import on_the_left, on_the_right
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tkdsl as tk
from benchmarks import static_encoded
from tkdsl.backends import sim

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")


def negate_some(codes):
    codes[::5, 3::4] |= 0x80


def case(name, rows, columns, depth):
    """The program, its arguments and its result."""
    if name in ("f16", "i8"):
        dtype, depth = {"f16": np.float16, "i8": np.int8}[name], depth // 2
        w, x = sparse(rows, depth, dtype=dtype), numbers(columns, depth, dtype=dtype)
        if name == "f16":
            return on_the_left, (*w[:2], x.T.copy()), w.dense @ x.T
        return on_the_right, (*w[:2], x), x @ w.dense.T
    left, _, right = name.partition(" ")
    edit = negate_some if left == "nvfp4" else None
    a, b = scaled(left, rows, depth, edit=edit), scaled(right or left, columns, depth, edit=edit)
    return whole, (*a[:2], *b[:2]), a.dense @ b.dense.T


CASES = [(name, arch) for name in ("f16", "i8") for arch in ("sm_80", "sm_90a", "sm_100")]
CASES += [(name, arch) for name in ("e4m3", "mxfp4", "nvfp4", "mxfp4 e5m2") for arch in ("sm_100", "sm_120")]
SIDES, DEPTHS = st.sampled_from([128, 80, 96]), st.sampled_from([128, 64, 96, 256])
TILES = st.fixed_dictionaries({"m": SIDES, "n": SIDES, "k": DEPTHS})


def check(name, arch, examples, after=lambda: None, **options):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(schedules("", 1, arch), TILES, st.sampled_from([352, 512]), st.integers(0, 9))
    def agrees(schedule, tiles, depth, seed):
        (program, arguments, expected), schedule = case(name, 150, 136, depth), {**schedule, "tiles": tiles}
        with sim.recording(seed=seed):
            result = run_legally(tk.kernel(program), schedule, arguments, {}, arch=arch, **options)
        if result is not None:
            assert_close(result, expected)
            after()

    agrees()


@pytest.mark.parametrize("name, arch", sampled(CASES, []))
def test_random_ones_on_the_simulator(name, arch, binaries):
    def has_the_instruction():
        assert any(word in binaries[-1].ptx for word in ("mma.sp", "mma_async.sp", ".block_scale"))

    check(name, arch, max(settings().max_examples // 25, 3), has_the_instruction, backend="sim")


@pytest.mark.parametrize("name, arch", sampled(CASES, []))
def test_random_ones_on_the_scheduled_interpreter(name, arch):
    check(name, arch, max(settings().max_examples // 10, 3), backend="interpreter", stage="scheduled")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["f16", "i8", "e4m3", "mxfp4"])
def test_pairs_of_blocks_share_each_mma(name, binaries):
    program, arguments, expected = case(name, 300, 272, 1024)
    plan = {"products": ["tcgen05 rows"], "warps": 4, "pairs": True, "split": 1, "blocks": 2}
    tiles = {"m": 256, "n": 128} if name == "i8" else {"m": 128, "n": 256}
    got = tk.kernel(program).on("sim", arch="sm_100", schedule={**plan, "tiles": {**tiles, "k": 128}})(*arguments)
    assert_close(got, expected)
    assert "cta_group::2.kind" in binaries[-1].ptx


@pytest.mark.thorough
def test_no_peer_refills_a_tile_that_has_taken_signs():
    program, arguments, expected = case("nvfp4", 150, 136, 512)
    schedule = {"tiles": {"m": 128, "n": 128, "k": 256}, "depth": 1, "blocks": 2, "cluster": 2}
    assert_close(run_legally(tk.kernel(program), schedule, arguments, {}, backend="sim", arch="sm_100"), expected)


@pytest.mark.parametrize("name, arch", sampled(CASES, []))
def test_blocks_may_split_the_sum(name, arch):
    program, arguments, expected = case(name, 20, 40, 1440)
    got = lowered(program, *arguments, arch=arch, schedule={"split": 3})
    assert_close(got.result, expected)
    assert all(got.extras)


def gated(x, x_scales, gate, gate_scales, up, up_scales):
    x = repeated(x, x_scales)
    return tk.relu(x @ repeated(gate, gate_scales).T) * (x @ repeated(up, up_scales).T)


def rescaled(x, x_scales, w, w_scales, other_scales):
    return whole(x, x_scales, w, w_scales) * whole(x, x_scales, w, other_scales)


def by_all_columns(x, x_scales, w, w_scales):
    out = tk.empty((len(x), len(w)), tk.float32)
    for m in tk.grid(tk.tiles(len(x))):
        for n in tk.tiles(len(w), size=128):
            out[m, n] = whole(x[m], x_scales[m], w[n], w_scales[n])
    return out


X, W, U = (scaled("nvfp4", rows, 256, seed=i, edit=negate_some) for i, rows in enumerate((24, 136, 136)))
SHARING = {
    "two matmuls": (gated, (*X[:2], *W[:2], *U[:2]), np.maximum(X.dense @ W.dense.T, 0) * (X.dense @ U.dense.T)),
    "two scales": (rescaled, (*X[:2], *W[:2], -W.extra), -((X.dense @ W.dense.T) ** 2)),
    "a loop": (by_all_columns, (*X[:2], *W[:2]), X.dense @ W.dense.T),
    "by columns": (whole, map(np.asfortranarray, (*X[:2], *W[:2])), X.dense @ W.dense.T),
}


@pytest.mark.parametrize("name", sampled(list(SHARING), ["two matmuls"]))
def test_a_tile_takes_the_signs_of_its_scales_once(name, binaries):
    program, arguments, expected = SHARING[name]
    assert_close(tk.kernel(program).on("sim", arch="sm_100")(*arguments), expected)
    assert "mxf4nvf4" in binaries[-1].ptx


@pytest.mark.parametrize("name, arch", sampled(list(static_encoded.TARGETS), []))
def test_the_examples_have_short_loops_and_a_floor_below_their_time(name, arch):
    *cells, holds = static_encoded.row(name, arch)
    call = getattr(__import__(name), name).compile(arch=arch).report.to_dict()
    assert holds, cells
    assert (
        len(call["launches"]) == 1 and call["floor_seconds"] <= call["predicted_seconds"] <= 3 * call["floor_seconds"]
    )
