"""Gradients through loops, grids and branches agree with differences, however their states are kept."""

from dataclasses import replace

import numpy as np
import pytest
from attention_tiled import attention_tiled
from fusion.tools import TINY_CHIP, kernel_from, normal
from gradients import loop_programs, random_loops
from gradients.derived import Derived, assert_matches_differences, gradients
from gradients.loop_programs import PROGRAMS
from gradients.test_rules import PICKS, W, X, Y
from support import require

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.lowering.autodiff import NotDifferentiable
from tkdsl.lowering.chip import Rates

pytestmark = pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
ARGUMENTS = [X, Y, W, PICKS]
# Memory is dear on the first, so loops get checkpoints. The second has workers to spare, so loops are distributed.
SCARCE = replace(TINY_CHIP, workers=2, cache_bytes=256, rates=Rates(memory=1e7, iteration_seconds=0))
WIDE = replace(TINY_CHIP, workers=64, rates=Rates(memory=1e15, cache=1e15))
thorough = pytest.mark.thorough


def named(program):
    return getattr(program, "__name__", None)


def loops_in(function):
    return [(op, outer) for op, outer in function.body.walk_with_loops() if op.name == "for"]


@pytest.mark.parametrize("chip", [SCARCE, WIDE], ids=["scarce", "wide"])
@pytest.mark.parametrize("program", PROGRAMS, ids=named)
@pytest.mark.sampled(10)
def test_matches_differences(program, chip):
    assert_matches_differences(program, ARGUMENTS, chip=chip)


@thorough
@pytest.mark.parametrize(
    "where", [{"stage": "tile"}, {"stage": "scheduled"}, {"backend": "cpu"}, {"backend": "sim"}], ids=str
)
@pytest.mark.parametrize("program", PROGRAMS, ids=named)
def test_matches_differences_when_compiled(program, where):
    assert_matches_differences(program, ARGUMENTS, **where)


@pytest.mark.parametrize(
    "seeds", [range(12), *(pytest.param(range(n, n + 50), marks=thorough) for n in range(12, 600, 50))], ids=str
)
def test_random_programs_match_differences(seeds):
    assert sum(random_loops.check(seed, stage="tile" if seed % 3 == 0 else None) for seed in seeds) > len(seeds) / 5


def test_the_cost_decides_between_a_tape_checkpoints_and_distribution():
    def recurrence(x):
        out = tk.empty_like(x)
        for m in tk.grid(tk.tiles(len(x))):
            state = x[m, 0]
            for t in range(x.shape[1]):
                state = state * tk.sin(x[m, t]) + x[m, t]
                out[m, t] = state
        return out

    x = normal(3, 101, dtype=np.float64)
    plain, scarce, wide = (
        Derived(recurrence, [x], chip=chip).gradient.backward
        for chip in (replace(WIDE, workers=1, rates=replace(WIDE.rates, iteration_seconds=0)), SCARCE, WIDE)
    )
    assert [len(outer) for _, outer in loops_in(plain)] == [1, 1]
    assert max(len(outer) for _, outer in loops_in(scarce)) == 2
    assert len(wide.grids()) == 3
    for chip in (SCARCE, WIDE):
        assert_matches_differences(recurrence, [x], chip=chip, stage="tile")


SCANS = [
    "return (scan(decay, drive) * c[:, :, None]).sum(-1)",
    "return (scan(decay, drive, reverse=True) ** 2).max(-1)",
    "h = scan(decay, drive); return tk.tanh(tk.einsum('bldn,bln->bld', h, c)), h[:, -1]",
    "return (tk.cumsum(drive, 1) @ a[:, :2]).sum(-1)",
]


@pytest.mark.parametrize("line", SCANS)
@pytest.mark.sampled(2)
def test_a_scan_with_large_states_keeps_only_checkpoints(line):
    program = kernel_from(
        "def program(x, a, c):\n"
        "    scan = lambda *xs, **way: tk.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), xs, 1, **way)[1]\n"
        "    decay, drive = tk.sigmoid(x[..., None] * a), x[..., None] * c[:, :, None]\n"
        f"    {line}\n"
    )
    arguments = [normal(*shape, dtype=np.float64) for shape in [(2, 37, 4), (4, 4), (2, 37, 4)]]
    backward = Derived(program, arguments, chip=SCARCE).gradient.backward
    assert not any(op.name == "scan" for op in backward.body.walk())
    assert max(len(outer) for _, outer in loops_in(backward)) >= 2
    assert_matches_differences(program, arguments, chip=SCARCE)


@pytest.mark.parametrize("causal", [False, True])
def test_tiled_attention_needs_no_tape(causal):
    q, k, v, g = (normal(1, 2, n, 8, seed=seed) for seed, n in enumerate((40, 50, 50, 40)))

    def plain(q, k, v):
        scores = q @ k.mT * 8**-0.5
        return tk.softmax(tk.where(tk.arange(40)[:, None] >= tk.arange(50), scores, -tk.inf) if causal else scores) @ v

    assert not loops_in(Derived(attention_tiled, [q, k, v], causal=causal).gradient.backward)
    for got, want in zip(gradients(attention_tiled, [q, k, v], [g], causal=causal), gradients(plain, [q, k, v], [g])):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    "term",
    [
        "x[k].sum() + 1",
        "x[k].max()",
        "(x[k] * tk.arange(k.size)).sum()",
        "x[k].sum() ** 2",
        "x[k].cumsum(0).sum()",
        "x[k.start] * x[k].sum()",
        "x[k].mean()",
    ],
)
def test_a_pinned_tile_size_that_matters_is_kept(term):
    loop = f"for k in tk.tiles(len(x), size=6): total += {term}"
    source = f"def program(x):\n    total = x[0]\n    {loop}\n    return total**2\n"
    assert_matches_differences(kernel_from(source), [X[0]])


def test_a_while_may_outlast_its_checkpoints():
    def program(x, count):
        state, i = x, 0
        while i < count[0]:
            state, i = state + 0.01 * tk.sin(state * x), i + 1
        return state

    for count in (0, 150):
        assert_matches_differences(program, [X[0], np.array([count])], chip=SCARCE)


@pytest.mark.parametrize("shapes", [[(0, 20), (20, 5)], [(6, 0), (0, 5)]], ids=str)
@pytest.mark.parametrize("program", [loop_programs.matmul, loop_programs.chunks_with_a_state], ids=named)
def test_empty_arrays(program, shapes):
    x, w = (normal(*shape, dtype=np.float64) for shape in shapes)
    assert_matches_differences(program, [x, x.copy(), w, PICKS])


def test_an_untaken_branch_gives_no_nan():
    assert all(np.isfinite(g).all() for g in gradients(loop_programs.branches, ARGUMENTS))
    (got,) = gradients(
        lambda x: tk.sqrt(x[0]) if x[0] > 0 else 3 * x[1], [np.float32([-1, 2])], [np.ones((), np.float32)]
    )
    assert got.tolist() == [0, 3]


def test_stop_gradient():
    def straight_through(x):
        for _ in range(2):
            x = x + tk.stop_gradient(tk.round(x) - x)
        return x * tk.stop_gradient(x)

    x = normal(9)
    np.testing.assert_allclose(tk.kernel(straight_through).on("interpreter", stage="tile")(x), x.round() ** 2)
    np.testing.assert_allclose(gradients(straight_through, [x], [np.ones_like(x)], stage="tile")[0], x.round())


def gathered(table, ids):
    out = tk.empty((len(ids), table.shape[1]), table.dtype)
    for m in tk.grid(tk.tiles(len(ids), size=16)):
        out[m] = table[ids[m]].cumsum(axis=0)
    return out


def test_sums_at_gathered_rows_are_exact_so_their_order_cannot_matter():
    def lookup(table, ids):
        out = tk.empty((len(ids), table.shape[1]), table.dtype)
        for i in tk.grid(len(ids)):
            out[i] = table[ids[i]]
        return out

    table, ids = normal(3, 4), np.arange(300) % 3
    g = normal(300, 4) * np.float32(10) ** (np.arange(300, dtype=np.float32) % 7)[:, None]
    g[0, :2] = np.inf, np.nan
    order = np.random.default_rng(0).permutation(300)
    (first,), (second,) = gradients(lookup, [table, ids], [g]), gradients(lookup, [table, ids[order]], [g[order]])
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, g.astype(float).reshape(100, 3, 4).sum(0), rtol=1e-6)


@thorough
def test_the_bits_do_not_depend_on_how_blocks_interleave():
    require("cupy")
    derived, found = Derived(gathered, [normal(3, 8), np.arange(100) % 3], backend="sim"), set()
    derived.forward()
    for seed in range(3):
        with sim.recording(seed=seed):
            found.add(derived.backward([normal(100, 8)])[0].tobytes())
    assert len(found) == 1


def test_an_unbounded_tape_is_a_located_error():
    def program(x, count):
        state = tk.zeros_like(x)
        for m in tk.grid(tk.tiles(len(x))):
            for _ in range(count[0]):
                state[m] = tk.sin(state[m] + x[m])
        return state

    with pytest.raises(NotDifferentiable, match="nothing known at the launch bounds") as refusal:
        Derived(program, [X, PICKS])
    assert "state[m] = tk.sin" in str(refusal.value) and "min(n, most)" in refusal.value.hint
