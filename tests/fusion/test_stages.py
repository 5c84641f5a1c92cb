"""Butterflies, iterated stencils and other chains of stages that each read the one before at several patterns."""

import random
from unittest import mock

import numpy as np
import pytest
from fusion.tools import ONE_CORE, TINY_CHIP, Fused, assert_agree, kernel_from, normal, planned
from gradients.derived import assert_matches_differences
from support import thorough

import tkdsl as tk
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.lowering.chip import HOPPER
from tkdsl.lowering.pass_manager import observe_passes


def roll(x, k):
    return tk.concatenate([x[..., -k:], x[..., :-k]], axis=-1)


def walsh(x, n):
    shape, h = x.shape, 1
    while h < n:
        y = x.reshape(-1, 2, h)
        x = tk.stack([y[:, 0] + y[:, 1], y[:, 0] - y[:, 1]], axis=1)
        h *= 2
    return x.reshape(shape)


def sorted_along_last_axis(v, n):
    i, k = tk.arange(n), 2
    while k <= n:
        j = k // 2
        while j > 0:
            other = v[..., i ^ j]
            v = tk.where(((i & k) == 0) == ((i & j) == 0), tk.minimum(v, other), tk.maximum(v, other))
            j //= 2
        k *= 2
    return v


def halved(x, n):
    while n > 1:
        n //= 2
        x = tk.maximum(x[:, :n], x[:, n:])
    return x[:, 0]


def sort(x, *, n=32):
    return sorted_along_last_axis(x, n)


def sort_in_grid(x, *, n=32):
    out = tk.empty_like(x)
    for b in tk.grid(len(x)):
        out[b] = sorted_along_last_axis(x[b], n)
    return out


def fft(x, *, n=32):
    re, im, done = x.reshape(len(x), 1, n), (x * x).reshape(len(x), 1, n), 1
    while done < n:
        half, angle = n // (2 * done), -tk.pi * tk.arange(done)[:, None] / done
        c, s = tk.cos(angle), tk.sin(angle)
        turned = re[..., half:] * c - im[..., half:] * s, re[..., half:] * s + im[..., half:] * c
        re, im = (tk.concatenate([y[..., :half] + t, y[..., :half] - t], axis=1) for y, t in zip((re, im), turned))
        done *= 2
    return re[..., 0], im[..., 0]


def hadamard(x, *, n=32):
    return walsh(x, n)


def hadamard_in_grid(x, *, n=32):
    out = tk.empty_like(x)
    for b in tk.grid(tk.tiles(len(x))):
        out[b, :n] = walsh(x[b, :n], n)
    return out


def normalised_hadamard(x, *, n=32):
    y = walsh(x * tk.rsqrt((x * x).mean(axis=-1, keepdims=True)), n)
    return y / tk.abs(y).max(axis=-1, keepdims=True)


def hillis_steele(x, *, n=32):
    d = 1
    while d < n:
        x = x + tk.concatenate([tk.zeros((len(x), d)), x[:, :-d]], axis=1)
        d *= 2
    return x


def tree(x, *, n=32):
    return halved(x, n)


def tree_in_grid(x, *, n=32):
    out = tk.empty(len(x))
    for b in tk.grid(tk.tiles(len(x))):
        out[b] = halved(x[b] * 2, n)
    return out


def haar(x, *, n=32):
    details = []
    while n > 1:
        n //= 2
        x, details = x[:, ::2] + x[:, 1::2], [x[:, ::2] - x[:, 1::2], *details]
    return tk.concatenate([x, *details], axis=1)


def heat(x, *, n=32):
    for _ in (0,) * n.bit_length():
        x = x + 0.1 * (roll(x, 1) + roll(x, -1) - 2 * x)
    return x


def jacobi(x, *, n=32):
    x = x.reshape(len(x), 8, n // 8)
    for _ in (0, 1, 2):
        x = 0.25 * (roll(x, 1) + roll(x, -1) + roll(x.mT, 1).mT + roll(x.mT, -1).mT)
    return x


def scramble(x, *, n=32):
    for _ in (0,) * (2 * n.bit_length()):
        x = (x * 1.5)[:, (tk.arange(n) * 3 + 1) % n]
    return x


CHAINS = [sort, sort_in_grid, fft, hadamard, hadamard_in_grid, normalised_hadamard, hillis_steele, tree, tree_in_grid]
CHAINS += [haar, heat, jacobi, scramble]


@pytest.mark.parametrize("program", CHAINS)
@pytest.mark.sampled(6)
def test_a_chain_is_one_launch_that_stores_nothing(program):
    fused = planned(program, normal(5, 32), chip=HOPPER)
    assert (fused.launches, fused.stored) == (1, [])


@pytest.mark.parametrize("program", [sort, fft, hadamard, hillis_steele, thorough(hadamard_in_grid)])
@pytest.mark.sampled(2)
def test_a_chain_that_no_tile_holds_goes_through_memory(program):
    fused, x = Fused(TINY_CHIP), normal(3, 128)
    assert_agree(fused(program, x, n=128), tk.kernel(program).on("interpreter")(x, n=128))
    assert fused.stored


def test_the_chains_compute_what_numpy_does():
    x = normal(5, 32)
    np.testing.assert_array_equal(Fused()(sort, x), np.sort(x))
    re, im = Fused()(fft, x)
    np.testing.assert_allclose(re + 1j * im, np.fft.fft(x + 1j * x * x), atol=2e-5)
    np.testing.assert_allclose(Fused()(hillis_steele, x), np.cumsum(x, axis=1), atol=1e-5)


def prepared(program, n, gradient=False):
    """The program, or its gradient, as fusion leaves it for Hopper."""
    functions = {}
    with mock.patch.object(nvrtc, "is_available", lambda: False), observe_passes(functions.__setitem__):
        tk.kernel(program).compile(f"f32[B=4096, {n}]", constants={"n": n}, gradient=gradient)
    return functions["bound_whole_axes"]


@pytest.mark.parametrize(
    "program", [hadamard, tree_in_grid, *map(thorough, [fft, hillis_steele, haar, heat, scramble])]
)
def test_twice_the_stages_give_about_twice_the_ops(program):
    few, many = (len(list(prepared(program, n).body.walk())) for n in (32, 1024))
    assert many < 2.5 * few


@pytest.mark.parametrize("program", [hadamard, *map(thorough, [fft, tree, haar, heat, scramble])])
def test_the_gradient_of_a_chain_is_one_launch(program):
    assert len(prepared(program, 64, gradient=True).grids()) == 1


@pytest.mark.parametrize("program", [hadamard, scramble, *map(thorough, [sort, fft, tree, haar, heat, hillis_steele])])
@pytest.mark.sampled(1)
def test_the_gradient_of_a_chain_matches_differences(program):
    assert_matches_differences(program, [normal(3, 32, dtype=np.float64)], stage="tile")


@pytest.mark.thorough
def test_a_chain_with_a_reader_at_each_stage_is_not_copied_for_each():
    def eliminate(x, *, n):
        out = tk.empty_like(x)
        for b in tk.grid(tk.tiles(len(x))):
            v = x[b]
            for j in tuple(range(n)):
                out[b, j] = v[:, j]
                v = v * 0.5 + out[b, j][:, None]
        return out

    few, many = (len(list(prepared(eliminate, n).body.walk())) for n in (16, 32))
    assert many < 2.3 * few


def test_a_transform_of_groups_holds_one_group_and_feeds_a_matmul_through_memory():
    def program(x, w):
        return walsh(x, 16) @ w

    fused = planned(program, normal(6, 96), normal(96, 80), chip=ONE_CORE)
    assert fused.launches == 2
    assert {op.result.shape[-1] for op in fused.ops("take")} == {16}


def test_a_chain_along_columns_follows_one_along_rows():
    def program(x):
        return walsh(walsh(x, 32).T, 32).T

    assert planned(program, normal(32, 32), chip=HOPPER).launches == 1
    assert planned(program, normal(32, 32), chip=ONE_CORE).launches > 1


def test_a_long_transform_is_two_launches_of_near_and_of_far_pairs():
    assert len(prepared(hadamard, 1 << 18).grids()) == 2


STEPS = [
    "x + roll(x, {k})",
    "tk.maximum(x, x[:, tk.arange({n}) * {odd} % {n}] - 0.5)",
    "x - tk.padded(x)[:, tk.arange({n}) + {k}]",
    "tk.concatenate([x[:, ::2] + x[:, 1::2], x[:, ::2] - x[:, 1::2]], axis=1)",
    "tk.stack([x[:, : {n} // 2] * 2, x[:, {n} // 2 :] + x[:, : {n} // 2]], axis=-1).reshape(x.shape)",
    "x + x.reshape(len(x), 2, -1).mT.reshape(x.shape)",
    "x * 0.5 + x[:, ::-1]",
    "x + x[:, {k}][:, None]",
    "x / (1 + tk.abs(x).max(axis=1, keepdims=True))",
    "x + x[::-1]",
    "x + tk.repeat(x.reshape(len(x), -1, 2).sum(axis=-1), 2, axis=1)",
    "x + x.cumsum(axis=1) / {n}",
]
ENDS = ["x", "x.T", "x.sum(axis=0)", "x.max(axis=1)", "x[:, 1:], x * 2", "x @ x.T", "tk.softmax(x).sum()"]


def random_chain(seed):
    choices = random.Random(seed)
    n = choices.choice([8, 12, 32, 40])
    steps = choices.choices(choices.sample(STEPS, 3), k=choices.randint(4, 8))
    lines = [f"x = {step}".format(n=n, k=choices.randrange(1, n), odd=choices.choice([3, 5, 7])) for step in steps]
    helper = "def roll(x, k):\n    return tk.concatenate([x[:, -k:], x[:, :-k]], axis=1)\n"
    body = "".join(f"    {line}\n" for line in [*lines, f"return {choices.choice(ENDS)}"])
    return kernel_from(f"{helper}def program(x):\n{body}"), normal(choices.choice([1, 3, 6]), n)


@pytest.mark.parametrize("seed", [*range(3), *map(thorough, range(3, 60))])
def test_random_chains(seed):
    program, x = random_chain(seed)
    planned(program, x, chip=[HOPPER, ONE_CORE, TINY_CHIP][seed % 3])


@pytest.mark.parametrize("backend", ["cpu", "sim"])
@pytest.mark.parametrize("seed", [*map(thorough, range(100, 110))])
def test_random_chains_when_compiled(seed, backend):
    program, x = random_chain(seed)
    assert_agree(program.on(backend)(x), program.on("interpreter")(x))


def test_a_sort_within_a_warp_needs_no_shared_memory():
    x, kernel = normal(9, 32), tk.kernel(sort_in_grid).on("sim")
    np.testing.assert_array_equal(kernel(x), np.sort(x))
    assert [launch["shared_bytes"] for launch in kernel.compile_for(x).report.to_dict()["launches"]] == [0]


@pytest.mark.parametrize("backend", ["cpu", "sim"])
@pytest.mark.parametrize("program", [hillis_steele, *map(thorough, [sort, fft, hadamard, haar, heat, jacobi])])
def test_chains_that_span_warps_and_vectors(program, backend):
    x, kernel = normal(3, 512), tk.kernel(program)
    assert_agree(kernel.on(backend)(x, n=512), kernel.on("interpreter")(x, n=512))


def test_a_short_chain_of_costly_stages_is_held_because_that_is_predicted_to_be_faster():
    def smoothed(x):
        for _ in (0, 1, 2):
            x = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) * 0.3
            x = tk.tanh(x) + tk.erf(x)
        return x

    built = tk.kernel(smoothed).compile_for(np.empty((8192, 1024), np.float32))
    report = built.report.to_dict()
    assert built.ir.count("tanh(") == 3 and report["predicted_seconds"] < 1.5 * report["floor_seconds"]
