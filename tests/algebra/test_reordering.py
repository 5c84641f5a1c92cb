"""Contractions are reordered where that halves their cost, and keep their values, their range and their casts."""

import functools
import itertools
import math
from random import Random

import numpy as np
import pytest
from accuracy.judge import MULTIPLE, assert_accurate, excess
from accuracy.programs import hard_row
from algebra.contractions import Program, Reordered
from fusion.tools import as_tuple, blank, error, kernel_from, normal
from gradients.derived import Derived, gradients
from numpy.testing import assert_allclose, assert_array_equal
from support import require, thorough

import tkdsl as tk
from benchmarks.contractions import CONTRACTIONS
from tkdsl.backends.cpu.llvm.native import host
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.lowering.algebra.costs import Variation
from tkdsl.lowering.algebra.reassociation import ReorderedNote, reorder_contractions
from tkdsl.lowering.chip import HOPPER
from tkdsl.lowering.passes.simplify import simplify

SQUARE, THIN, HEADS = (2048, 2048), (2048, 16), (8, 4096, 64)


def in_numpy(source, arguments):
    names = {"tk": np}
    exec(source, names)
    return [np.asarray(result) for result in as_tuple(names["program"](*arguments))]


def reordered(program, shapes, dtype=np.float32, chip=HOPPER):
    """The function after the pass, and what it assumes."""
    variant = tk.kernel(program).on("interpreter")._prepare([blank(*shape, dtype=dtype) for shape in shapes], {})[0]
    assumptions = variant.formals.assumptions
    return reorder_contractions(simplify(variant.function), assumptions, chip), assumptions


def work(function, assumptions):
    """The terms of all its matmuls and sums."""
    total, variation = 0, Variation()
    for op in (op for op in function.body.walk() if op.name in ("dot", "reduce")):
        source = op.operands[0]
        lengths = [op.result.shape[axis] for axis in variation.of(op.result)]
        lengths += [source.shape[axis] for axis in op.attributes.get("axes", [-1])]
        total += math.prod(map(assumptions.peek, lengths))
    return total


@pytest.mark.parametrize("first", [0, *map(thorough, range(25, 1500, 25))])
def test_random_programs_on_small_integers_are_exact(first):
    changed = 0
    for seed in range(first, first + 25):
        random, numbers = Random(seed), np.random.default_rng(seed)
        dtype = random.choice([np.float32, np.float64, np.float64, np.int64])
        program = Program(random, dtype)
        arguments = [numbers.integers(-1, 2, shape).astype(dtype) for shape in program.arguments.values()]
        kernel = kernel_from(program.source)
        run = Reordered(kernel, arguments, stage="tile" if seed % 8 == 0 and first else None)
        results = run(*arguments)
        changed += bool(run.notes)
        for got, want in zip(results, in_numpy(program.source, arguments), strict=True):
            assert error(got, want) <= (1e-6 if dtype is np.float32 else 0), program.source
        if dtype is np.float64:
            cotangents = [numbers.integers(-1, 2, result.shape).astype(dtype) for result in results]
            forward, found = run.gradients(arguments, cotangents)
            for got, want in zip([*forward, *found], [*results, *gradients(kernel, arguments, cotangents)]):
                assert_array_equal(got, want, program.source)
    assert changed >= 2


@pytest.mark.parametrize("name", CONTRACTIONS)
@pytest.mark.parametrize("target", ["gpu", thorough("cpu")])
def test_it_finds_the_order_that_an_expert_would_write(name, target):
    written, by_hand, shapes = CONTRACTIONS[name]
    chip = HOPPER if target == "gpu" else host().chip
    shapes = [(2048, 2048)] * 2 if name == "broadcast and sum" else shapes
    ours, theirs = (reordered(program, shapes, chip=chip) for program in (written, by_hand))
    assert ours[0].notes and not theirs[0].notes
    assert work(*ours) <= 1.05 * work(*theirs)


def long_chain(a, v):
    product = a
    for _ in (0,) * 20:
        product = product @ a
    return product @ v


@pytest.mark.parametrize(
    ("program", "shapes", "most"),
    [
        (long_chain, [SQUARE, (2048,)], 22 * 2048**2),
        (lambda a, b, u, v: (lambda y: (y @ u, y @ v))(a @ b), [SQUARE, SQUARE, THIN, THIN], 70 * 2048**2),
        (lambda u, v, w: (u[:, None] * v) @ w, [(2048,), (2048,), SQUARE], 2 * 2048**2),
        (lambda a, b, c: (a @ b)[tk.arange(2048), tk.arange(2048)] @ c, [SQUARE, SQUARE, (2048,)], 2 * 2048**2),
        (lambda x, a, b: (x @ a).reshape(8, 256, -1) @ b, [SQUARE, SQUARE, THIN], 35 * 2048**2),
        (lambda x, w: (x @ w).sum(0), [(64, *SQUARE), SQUARE], 1.1 * 2048**3),
    ],
    ids=["long chain", "two users", "outer product", "diagonal", "reshape", "batch"],
)
def test_other_spellings_are_found(program, shapes, most):
    assert work(*reordered(program, shapes)) <= most


@pytest.mark.parametrize(
    ("program", "shapes", "dtype"),
    [
        (lambda q, k, v: (q @ k.mT).astype(v.dtype) @ v, [HEADS] * 3, np.float16),
        (lambda q, k, v: tk.tril(q @ k.mT) @ v, [HEADS] * 3, np.float32),
        (lambda a, b, c: a @ b @ c, [SQUARE, SQUARE, (2048, 1024)], np.float32),
        (lambda x, a, b: x @ a + x @ b, [SQUARE] * 3, np.float16),
        (lambda x, a, b: tk.matmul(x, a, "tf32") + tk.matmul(x, b, "tf32"), [SQUARE] * 3, np.float32),
        (lambda x, y, w: (x[:, None] - y) @ w, [SQUARE, SQUARE, THIN], np.float32),
        (lambda a, b: ((a @ b) ** 2).sum(), [THIN, THIN[::-1]], np.float32),
        (lambda a, b: (lambda y: y.max(1) - y.sum(1))(a @ b), [SQUARE] * 2, np.float32),
        (lambda a, b: (a @ b).sum(1), [SQUARE] * 2, np.int32),
        (lambda q, k, v: (tk.softmax(q @ k.mT).astype(v.dtype) @ v).sum(1), [HEADS] * 3, np.float16),
    ],
    ids=[
        "cast",
        "mask",
        "small gain",
        "tensor cores",
        "tf32",
        "difference",
        "square",
        "needed anyway",
        "wraps",
        "attention",
    ],
)
def test_the_written_order_stays(program, shapes, dtype):
    assert not reordered(program, shapes, dtype)[0].notes


def test_a_scale_leaves_16_bit_operands_so_that_they_reach_the_tensor_cores():
    function, _ = reordered(lambda a, b: (a.astype(tk.float32) * 0.3) @ b, [SQUARE] * 2, np.float16)
    assert [op.operands[0].dtype for op in function.body.ops if op.name == "dot"] == [tk.float16]


def test_16_bit_operands_keep_the_tensor_cores_and_their_product_its_digits():
    function, _ = reordered(lambda q, k, v: (q @ k.mT) @ v, [HEADS] * 3, np.float16)
    assert [op.operands[1].dtype for op in function.body.ops if op.name == "dot"] == [tk.float16, tk.float32]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "name", ["(q @ k.mT) @ v", "(a @ b).sum(-1)", thorough("linear attention"), thorough("a @ b @ thin")]
)
def test_gradients_are_reordered_too(name, dtype):
    written, by_hand, shapes = CONTRACTIONS[name]
    shapes = [tuple(4096 if n == 1024 else n for n in shape) for shape in shapes]
    derived = Derived(written, [blank(*shape, dtype=dtype) for shape in shapes], chip=HOPPER)
    forward, backward = derived.gradient.forward, derived.gradient.backward
    least = work(*reordered(by_hand, shapes, dtype))
    assert work(forward, derived.assumptions) <= 1.1 * least
    assert work(reorder_contractions(backward, derived.assumptions, HOPPER), derived.assumptions) <= 5 * least


EXTREMES = {
    "chain": (lambda a, b, c: (a @ b) @ c, [(30, 4), (4, 40), (40, 3)]),
    "vector": (lambda a, b, c: a @ b @ c, [(20, 30), (30, 40), (40,)]),
    "sum": (lambda a, b, c: (a @ b * c).sum(1), [(20, 30), (30, 40), (20, 1)]),
    "scaled": (lambda a, b, c: (a @ b / c) @ b.T, [(30, 2), (2, 40), (40,)]),
    "outer": (lambda a, b, c: (a[:, None] * b) @ c, [(20,), (30,), (30, 40)]),
    "factored": (lambda a, b, c: a @ b + a @ c, [(40, 40)] * 3),
}


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.sampled(2)
def test_a_new_order_has_the_range_of_the_written_one(name):
    program, shapes = EXTREMES[name]
    data = [abs(normal(*shape, seed=i)).clip(0.5, 2) for i, shape in enumerate(shapes)]
    run, judged = Reordered(program, data), 0
    for scales in itertools.product([1e-30, 1e-5, 1e25, 1e36 if name == "scaled" else 1.5e38], repeat=3):
        arguments = [x * np.float32(scale) for x, scale in zip(data, scales)]
        found = excess(run(*arguments), lambda xs: [program(*xs)], arguments, by_row=False)
        assert not (found > MULTIPLE).any(), scales
        judged += not np.isnan(found).any()
    assert run.notes and judged >= 16


@pytest.mark.parametrize("name", ["chain", "vector"])
@pytest.mark.parametrize("scale", [1e37, 3.3e38])
def test_both_arrays_that_newly_meet_may_be_near_the_largest_float(name, scale):
    program, shapes = EXTREMES[name]
    data = [abs(normal(*shape, seed=i)).clip(0.9, 1) for i, shape in enumerate(shapes)]
    arguments = [x * np.float32(each) for x, each in zip(data, (2e-42, scale, 3.3e38))]
    run, want = Reordered(program, data), program(*(x.astype(np.float64) for x in arguments))
    assert_allclose(run(*arguments)[0], want, rtol=1e-5)
    assert run.notes and np.isfinite(program(*arguments)).all()


@pytest.mark.parametrize("scales", [(1e-38, 3e38), (1e30, 2e-38)], ids=str)
def test_a_sum_that_moves_before_a_matmul_neither_overflows_nor_underflows(scales):
    def total(a, b):
        return (a @ b).sum(-1)

    a, b = (abs(normal(600, 600, seed=i)).clip(0.6, 1) * np.float32(scale) for i, scale in enumerate(scales))
    assert_allclose(tk.kernel(total)(a, b), total(a.astype(np.float64), b.astype(np.float64)), rtol=1e-5)


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_or_an_infinity_reaches_the_same_results(name, poison):
    program, shapes = EXTREMES[name]
    clean = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    run = Reordered(program, clean)
    for i in range(3):
        arguments = [x.copy() for x in clean]
        arguments[i].flat[1] = poison
        with np.errstate(all="ignore"):
            (got,), want = run(*arguments), program(*arguments)
        assert_array_equal(np.isfinite(got), np.isfinite(want))
        assert_allclose(got[np.isfinite(want)], want[np.isfinite(want)], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("on", ["cpu", thorough("sim")])
def test_compiled_linear_attention_is_accurate_where_keys_times_values_overflow(on):
    def attention(q, k, v):
        return (q @ k.mT * 0.25) @ v

    arguments = [normal(2, 2100, 16, seed=i) * np.float32(scale) for i, scale in enumerate((1e-20, 1e20, 1e20))]
    assert_accurate([tk.kernel(attention).on(on)(*arguments)], lambda xs: [attention(*xs)], arguments)


def test_tracking_gradients_changes_no_bit_and_they_keep_torchs_range():
    torch = require("torch")
    from accuracy.libraries import gradients as in_torch

    def chain(a, b, c):
        return (a @ b) @ c

    kernel, shapes = tk.kernel(chain), [(600, 8), (8, 700), (700, 4)]
    arguments = [normal(*shape) * np.float32(scale) for shape, scale in zip(shapes, (1e-20, 1e20, 1e17))]
    tracked = kernel(*(torch.tensor(x, requires_grad=True) for x in arguments))
    assert_array_equal(tracked.detach(), kernel(*arguments))
    arguments[1] /= np.float32(1e4)
    arguments.append(np.float32(1))
    assert_accurate(in_torch(kernel, arguments), lambda xs: in_torch(chain, xs), arguments, by_row=False)


@pytest.mark.parametrize("first", list(map(thorough, range(0, 600, 50))))
def test_random_programs_on_hard_data_are_as_accurate_as_numpy(first):
    judged = 0
    for seed in range(first, first + 50):
        random = Random(seed)
        program = Program(random)
        shapes = program.arguments.values()
        arguments = [hard_row(random, math.prod(shape)).reshape(shape).astype(np.float32) for shape in shapes]
        run = Reordered(kernel_from(program.source), arguments)
        results = run(*arguments)
        if run.notes:
            found = excess(results, functools.partial(in_numpy, program.source), arguments, by_row=False)
            assert not (found > MULTIPLE).any(), f"seed {seed}:\n{program.source}"
            judged += not np.isnan(found).all()
    assert judged


def test_explain_tells_of_it(monkeypatch):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)
    report = tk.kernel(lambda a, b, v: a @ b @ v).compile("f32[4096, 4096], f32[4096, 4096], f32[4096]").report
    (note,) = (note for note in report.to_dict()["notes"] if note["kind"] == "reordered")
    assert note["order"] == "a @ (b @ v)" and note["speedup"] > 10
    assert "reordered `a @ b @ v`" in str(report)


@pytest.mark.thorough
def test_a_loop_of_the_users_is_reordered_inside():
    def per_head(q, k, v):
        out = tk.empty_like(v)
        for h in tk.grid(len(q)):
            out[h] = q[h] @ k[h].T @ v[h]
        return out

    assert [type(note) for note in reordered(per_head, [HEADS] * 3)[0].notes] == [ReorderedNote]
    q, k, v = normal(3, 2, 600, 8)
    assert error(tk.kernel(per_head)(q, k, v), q @ k.mT @ v) < 1e-5
