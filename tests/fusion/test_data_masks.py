"""Masks that come from data skip the tiles that they leave empty, and change no result."""

import numpy as np
import pytest
from codegen.test_both_axes import small_gpus  # noqa: F401
from fusion.tools import Fused, assert_agree, kernel_from, normal
from gradients.derived import Derived, cotangents_for
from support import thorough

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.runtime.backends import find_backend

N = 600  # four whole blocks and a ragged one
POSITIONS = np.arange(N)
DOCUMENTS = np.searchsorted([130, 140, 400], POSITIONS, side="right").astype(np.int32)
TIMES = np.cumsum(np.random.default_rng(0).random(N)).astype(np.float32)


def flags(*shape, density=0.3):
    return (np.random.default_rng(shape).random(shape) < density) | np.eye(*shape, dtype=bool)


def with_holes(x, *holes):
    x = x.copy()
    x[np.arange(len(holes)) * 170 + 5] = holes
    return x


# Each mask keeps the diagonal, and hides some whole blocks.
MASKS = {
    "documents": ("(m[:, None] == m) & (i >= j)", DOCUMENTS),
    "unsorted ids": ("m[:, None] == m", np.array([7, -2, 9, -2], np.int64)[DOCUMENTS]),
    "blocks": ("m[i // 128, j // 128]", flags(5, 5)),
    "short blocks": ("(m[i // 64, j // 64] != 0) & (j <= i)", flags(10, 10, density=0.1).astype(np.uint8)),
    "odd blocks": ("m[i // 100, j // 100]", np.eye(6, dtype=bool)),
    "shifted blocks": ("m[i >> 7, j >> 7]", flags(5, 5)),
    "run-time blocks": ("m[i // (len(k) // len(m)), j // (len(k) // len(m))]", np.eye(2, dtype=bool)),
    "repeated blocks": ("tk.repeat(tk.repeat(m, 120, 0), 120, 1)", flags(5, 5)),
    "chosen blocks": ("(m[:, :, None] == tk.arange(5)).any(1)[i // 128, j // 128]", np.c_[0:5, [0, 0, 0, 1, 4]]),
    "table of ids": ("m[m[0, :, None] + 1, m[0]] == 1", np.vstack([DOCUMENTS, np.eye(4, N, dtype=np.int32)])),
    "padding": ("~m | (i == j)", (POSITIONS > 100) & (POSITIONS < 520)),
    "row lengths": ("j <= m[:, None]", POSITIONS // 2),
    "times": ("(tk.abs(m[:, None] - m) < 20) | (i == j)", with_holes(TIMES, np.nan)),
    "not after": ("~(m[:, None] < m - 9)", with_holes(TIMES, np.inf, np.nan)),
    "wrapping": ("tk.abs(m[:, None] - m) < 3", (np.array([0, 9, 120, -120])[DOCUMENTS]).astype(np.int8)),
    "bits": ("(m[:, None] & m) != 0", 1 << DOCUMENTS),
    "prefix": ("(j <= i) | (j < m[0])", np.array([150])),
    "window in documents": ("(m[:, None] == m) & (i - j < 150) & (j - i < 30)", DOCUMENTS),
}
RARE = ("short blocks", "odd blocks", "shifted blocks", "table of ids", "row lengths", "bits", "prefix")
RARE += ("run-time blocks", "chosen blocks", "padding", "not after", "unsorted ids")
USES = {
    "where": "tk.softmax(tk.where(mask, q @ k.T, -tk.inf)).astype(v.dtype) @ v",
    "add": "tk.softmax(q @ k.T + tk.where(mask, 0.0, -tk.inf)).astype(v.dtype) @ v",
    "bias": "tk.softmax(q @ k.T + mask).astype(v.dtype) @ v",
    "multiply": "(tk.tanh(q @ k.T) * mask).astype(v.dtype) @ v",
}


def program(mask, use="where"):
    return kernel_from(f"""
def program(q, k, v, m):
    i, j = tk.arange(len(q))[:, None], tk.arange(len(k))
    mask = {mask}
    return {USES[use]}
""")


def operands(dtype=np.float32, n=N, width=16):
    return [(normal(n, width, seed=seed) / 2).astype(dtype) for seed in range(3)]


def skipped_some(run, arguments):
    """Whether a NaN among the values fails to reach some row, as it would if every tile were multiplied."""
    q, k, v, m = arguments
    spoiled = (np.where(POSITIONS[:, None] == at, np.nan, v) for at in (N - 1, 300, 0))
    return any(not np.isnan(run(q, k, values, m)).all() for values in spoiled)


@pytest.mark.parametrize("name", [thorough(name) if name in RARE else name for name in MASKS])
@pytest.mark.sampled(3)
def test_a_mask_skips_tiles_and_changes_nothing(name):
    source, data = MASKS[name]
    kernel, arguments, fused = program(source), [*operands(), data], Fused(step=64)
    assert_agree(fused(kernel, *arguments), kernel.on("interpreter")(*arguments))
    assert skipped_some(lambda *x: fused(kernel, *x), arguments)


@pytest.mark.parametrize("use", ["add", "multiply"])
def test_a_mask_may_be_added_or_multiplied(use):
    kernel, arguments, fused = program("m[:, None] == m", use), [*operands(), DOCUMENTS], Fused(step=64)
    assert_agree(fused(kernel, *arguments), kernel.on("interpreter")(*arguments))
    assert skipped_some(lambda *x: fused(kernel, *x), arguments)


def test_an_argument_of_floats_may_hold_the_mask():
    kernel, fused = program("m", "bias"), Fused(step=64)
    arguments = [*operands(), np.where(POSITIONS < 200, TIMES / N, -np.inf).astype(np.float32)]
    assert_agree(fused(kernel, *arguments), kernel.on("interpreter")(*arguments))
    assert skipped_some(lambda *x: fused(kernel, *x), arguments)


@pytest.mark.parametrize(
    "mask", ["j <= i", "j < m[0]", "(i - j) % 2 == 0", "q @ k.T > m[0]", "tk.ones((len(q), 1)) > m[0]"]
)
def test_other_masks_need_no_list(mask):
    fused = Fused(step=128)
    fused(program(mask), *operands(), np.array([5]))
    assert not any("lists_tiles" in grid.attributes for grid in fused.functions[-1].grids())


@pytest.mark.thorough
def test_a_row_that_sees_nothing_is_as_the_source_has_it():
    kernel, blocks = program("m[i // 128, j // 128]"), flags(5, 5) & (np.arange(5) != 2)[:, None]
    got = kernel.on("cpu")(*operands(), blocks)
    assert np.isnan(got[256:384]).all()
    assert_agree(got, kernel.on("interpreter")(*operands(), blocks))


@pytest.mark.parametrize("name", ["times", *(thorough(name) for name in MASKS if name != "times")])
def test_on_the_cpu(name):
    source, data = MASKS[name]
    kernel, arguments = program(source), [*operands(), data]
    assert_agree(kernel.on("cpu")(*arguments), kernel.on("interpreter")(*arguments))
    assert skipped_some(kernel.on("cpu"), arguments)


@pytest.mark.parametrize(
    "tiles", [thorough({"m": 48, "k": 32}), thorough({"m": 32, "k": 256}), thorough({"m": 32, "k": 16})]
)
def test_any_pinned_tiles_are_right(tiles):
    kernel, arguments = program(MASKS["documents"][0]), [*operands(), DOCUMENTS]
    assert_agree(kernel.on("cpu", schedule=tk.Schedule(tiles=tiles))(*arguments), kernel.on("interpreter")(*arguments))


def flops_of(run):
    with sim.recording() as records:
        result = run()
    return result, sum(record.flops for record in records)


def visible_flops(source, data, matmuls, width):
    mask = eval(source, {"tk": np, "m": data, "i": POSITIONS[:, None], "j": POSITIONS})
    blocks = np.pad(mask, (0, -N % 128)).reshape(5, 128, 5, 128).any((1, 3))
    return blocks.sum() * matmuls * 2 * 128 * 128 * width


@pytest.mark.parametrize(
    ("name", "arch", "schedule"),
    [
        ("documents", "sm_90a", {"tiles": {"m": 128, "k": 64}, "stagger": True}),
        thorough("documents", "sm_90a", {"split": 2}),
        thorough("blocks", "sm_90a", {}),
        thorough("window in documents", "sm_80", {}),
        thorough("unsorted ids", "sm_120", {}),
    ],
)
def test_a_gpu_multiplies_only_the_visible_tiles(name, arch, schedule):
    source, data = MASKS[name]
    kernel, arguments = program(source), [*operands(np.float16, width=64), data]
    got, flops = flops_of(lambda: kernel.on("sim", arch=arch, schedule=tk.Schedule(**schedule))(*arguments))
    assert_agree(got, kernel.on("interpreter")(*arguments), 3e-3)
    assert flops <= visible_flops(source, data, 2, 64)


@pytest.mark.parametrize(
    ("name", "backend"),
    [("blocks", "cpu"), thorough("documents", "cpu"), thorough("documents", "sim")],
)
@pytest.mark.thorough
def test_gradients_skip_the_same_tiles(name, backend):
    source, data = MASKS[name]
    dtype, tolerance = (np.float16, 5e-3) if backend == "sim" else (np.float32, 3e-5)
    arguments = [*operands(dtype, width=64), data]
    ours, exact = Derived(program(source), arguments, backend), Derived(program(source), arguments)
    ours.forward()
    cotangents = cotangents_for(exact.forward())
    got, flops = flops_of(lambda: ours.backward(cotangents))
    assert_agree(tuple(got), tuple(exact.backward(cotangents)), tolerance)
    assert flops <= visible_flops(source, data, 7, 64)
    if backend == "cpu":
        cotangents[0][0] = np.nan  # The first row sees no key of this block.
        assert not np.isnan(ours.backward(cotangents)[2][256:384]).any()


@pytest.mark.thorough
def test_a_gradient_with_a_head_for_each_core_skips_tiles_too():
    def documents(q, k, v, ids):
        return tk.softmax(tk.where(ids[:, None] == ids, q @ k.mT, -tk.inf)) @ v

    derived = Derived(documents, [*(normal(64, N, 16, seed=seed) for seed in range(3)), DOCUMENTS], "cpu")
    (cotangent,) = cotangents_for(derived.forward())
    cotangent[:, 0] = np.nan
    assert not np.isnan(derived.backward([cotangent])[2][:, 256:]).any()


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.usefixtures("small_gpus")
def test_tiles_that_skip_keep_their_turns_to_add():
    source, data = "m[i // 64, j // 64]", flags(3, 9, density=0.4)
    arguments = [operands(np.float16, 150, 64)[0], *operands(np.float16, 520, 64)[1:], data]
    ours, exact = Derived(program(source), arguments, "sim"), Derived(program(source), arguments)
    ours.backend = exact.backend
    ours.forward()
    ours.backend, cotangents, runs = find_backend("sim"), cotangents_for(exact.forward()), []
    for seed in (1, 2):
        with sim.recording(seed=seed) as records:
            runs.append(tuple(ours.backward(cotangents)))
    np.testing.assert_equal(*runs)
    assert_agree(runs[0], tuple(exact.backward(cotangents)), 5e-3)
    assert sum(record.flops for record in records) <= 1.3 * data.sum() * 5 * 2 * 64**3
    assert any("ld.acquire" in line.text for record in records for line in record.lines)
