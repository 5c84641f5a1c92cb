"""The batched form of a kernel, against a Python loop over the items."""

import numpy as np
import pytest
from attention import attention
from examples.cases import CASES
from fusion.tools import as_tuple, kernel_from, normal
from gradients.loop_programs import PROGRAMS
from gradients.test_rules import PICKS, W, X, Y
from matmul import matmul
from support import thorough
from vmap import programs

import tkdsl as tk
from tests.random.generator import Program
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.runtime.arguments import describe
from tkdsl.runtime.backends import find_backend
from tkdsl.runtime.batched import batched
from tkdsl.runtime.built import Built
from tkdsl.runtime.derived import Derivative

COUNT = 3


def stacked(x, axis):
    """Items that differ, and that hold the numbers of `x`."""
    return np.stack([np.roll(x, shift) for shift in range(COUNT)], axis)


def assert_batches(kernel, args, axes, backend="interpreter", tolerance=1e-5, **constants):
    """Compares the results, and the arguments afterwards."""
    theirs = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    items = [
        [x if axis is None else np.moveaxis(x, axis, 0)[i, ...] for x, axis in zip(theirs, axes)] for i in range(COUNT)
    ]
    expected = [np.stack(x) for x in zip(*(as_tuple(kernel.on("interpreter")(*item, **constants)) for item in items))]
    found = as_tuple(batched(kernel.on(backend), axes)._call(*kernel._bind(args, constants)))
    arrays = [pair for pair in zip(args, theirs) if isinstance(pair[0], np.ndarray)]
    for a, b in (*zip(found, expected, strict=True), *arrays):
        assert a.dtype == b.dtype and a.shape in (b.shape, b.shape[1:])
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        scale = np.abs(np.nan_to_num(b.astype(wide), posinf=0, neginf=0)).max(initial=0) * (a.dtype.kind not in "biu")
        slack = tolerance if a.itemsize >= 4 else max(tolerance, 0.13 if a.itemsize == 1 else 0.01)
        np.testing.assert_allclose(np.broadcast_to(a, b.shape).astype(wide), b.astype(wide), 0, slack * scale)


AXES = [(0, None, None), (2, 1, 0), (None, 0, None), (None, None, 0)]


def cases():
    for name in programs.NAMES:
        yield name, AXES[1]
        yield from (thorough(name, axes) for axes in AXES[::2] + AXES[3:] if name != "in_place" or axes[0] is not None)


def check_body(name, axes, backend):
    whole = stacked(normal(6, 8), axes[0] or 0), stacked(normal(8, 5), axes[1] or 0), np.int32([2, 1, 3])
    args = [x[0, ...] if axis is None else x for x, axis in zip(whole, axes)]
    assert_batches(tk.kernel(getattr(programs, name)), args, axes, backend)


@pytest.mark.parametrize("name, axes", list(cases()), ids=str)
def test_on_the_interpreter(name, axes):
    check_body(name, axes, "interpreter")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("backend", ["cpu", thorough("sim")])
@pytest.mark.parametrize("name", programs.NAMES)
@pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning")
def test_compiled(name, backend):
    check_body(name, AXES[1], backend)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("axes", [(0, None, None, None), (1, 2, 0, 1), (None, None, 1, 0)], ids=str)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_loops(program, axes):
    args = X, Y, W, PICKS
    assert_batches(tk.kernel(program), [x if axis is None else stacked(x, axis) for x, axis in zip(args, axes)], axes)


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES, ids=str)
def test_examples(case):
    """Every array is batched, and those of floats differ between items."""
    args = case.arguments()
    if any(isinstance(x, list) for x in args):
        pytest.skip("lists are batched member by member")
    args = list(case.kernel._bind(args, {})[0])
    axes = [0 if isinstance(x, np.ndarray) else None for x in args]
    for i in (i for i, axis in enumerate(axes) if axis == 0):
        args[i] = np.stack([args[i]] * COUNT) if args[i].dtype.kind in "iub" else stacked(args[i], 0)
    assert_batches(case.kernel, args, axes, tolerance=case.tolerance, **case.constants)


@pytest.mark.parametrize("seeds", [range(4), thorough(range(4, 150))], ids=str)
def test_random_programs(seeds):
    compared = 0
    for seed in seeds:
        case, numbers = Program(seed).case(), np.random.default_rng(seed)
        args = {name: spec.make(name) for name, spec in case.inputs.items()}
        arrays = [name for name, x in args.items() if isinstance(x, np.ndarray)]
        chosen = [name for name in arrays if name.startswith("out") or name == arrays[0] or numbers.random() < 0.5]
        axes = [int(numbers.integers(x.ndim + 1)) if name in chosen else None for name, x in args.items()]
        items = [x if axis is None else stacked(x, axis) for x, axis in zip(args.values(), axes)]
        kernel = kernel_from(case.source)
        try:
            for i in range(COUNT):  # Shifted numbers may make an index that is out of range, or a race.
                kernel.on("interpreter")(*(x if at is None else np.array(x.take(i, at)) for x, at in zip(items, axes)))
        except tk.Error:
            continue
        if chosen:
            assert_batches(kernel, items, axes, tolerance=1e-3)
            compared += 1
    assert compared > len(seeds) // 2


def gradients(program, args, wanted):
    """Of half the sum of the squares of the results."""
    variant, _ = program._preview([describe(x, "") for x in args], {})
    derivative = Derivative(program, variant, wanted, None)
    outputs = as_tuple(derivative.forwards._call(args, {}))
    cotangents = [x for x in outputs[: derivative.results] if x.dtype.kind in "fc"]
    return derivative.backwards._call([*args, *outputs, *cotangents], {})


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", sorted(set(programs.NAMES) - {"in_place", "packed"}))
def test_the_gradient_of_a_batch_is_that_of_its_items(name):
    """Each result is made to depend on `n`, so that every item has its own."""
    kernel = tk.kernel(lambda x, w, n: [y + 0 * n.astype(y.dtype) for y in as_tuple(getattr(programs, name)(x, w, n))])
    kernel, x, w, n = kernel.on("interpreter"), stacked(normal(6, 8), 0), normal(8, 5), np.int32([2, 1, 3])
    items = [gradients(kernel, [x[i], w, n[i, ...]], [0, 1]) for i in range(COUNT)]
    found = gradients(batched(kernel, (0, None, 0)), [x, w, n], [0, 1])
    for ours, theirs in zip(found, (np.stack([dx for dx, _ in items]), sum(dw for _, dw in items))):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_an_array_may_be_passed_twice():
    @tk.kernel
    def reverse(out, x):
        out[:] = x[::-1]

    x = normal(4, 3)
    batched(reverse.on("interpreter"), (1, 1))._call([twice := x.copy(), twice], {})
    np.testing.assert_array_equal(twice, x[::-1])


def test_errors_are_found_as_in_one_item():
    kernel = tk.kernel(lambda x, n: x[n] + x[tk.arange(3) * 2].sum()).on("cpu")
    with pytest.raises(tk.BoundsError, match="index 4 is outside"):
        batched(kernel, (0, 0))._call([normal(2, 4), np.int32([0, 1])], {})
    with pytest.raises(tk.BoundsError, match="index 5 is outside axis 0 of `x`"):
        batched(kernel, (0, 0))._call([normal(2, 5), np.int32([0, 5])], {})
    assert batched(kernel, (0, 0))._call([normal(0, 5), np.int32([])], {}).shape == (0,)


def report_of(program, *args):
    variant, _, backend = program._prepare(args, {}, find_backend("sim"))
    return Built(variant.function, variant.formals.assumptions, backend.machine(), ()).report.to_dict()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "kernel, by_hand, shapes, axes",
    [
        (tk.kernel(lambda x, w: x @ w), None, [(4096, 1024), (1024, 1024)], (0, None)),
        (tk.kernel(lambda x, w: w @ x), tk.kernel(lambda x, w: x @ w.T), [(4096, 1024), (512, 1024)], (0, None)),
        (tk.kernel(lambda x, w: x @ w), None, [(16, 512, 1024), (1024, 1024)], (0, None)),
        (matmul, tk.kernel(lambda x, w: (x @ w).astype(x.dtype)), [(16, 512, 1024), (1024, 1024)], (0, None)),
        (attention, None, [(4, 8, 2048, 128)] * 3, (0, 0, 0)),
    ],
)
def test_the_plan_is_as_quick_as_one_batched_by_hand(kernel, by_hand, shapes, axes, monkeypatch):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)
    args = [np.empty(shape, np.float16) for shape in shapes]
    ours, theirs = report_of(batched(kernel, axes), *args), report_of(by_hand or kernel, *args)
    assert len(ours["launches"]) == 1 and ours["temporary_bytes"] <= theirs["temporary_bytes"]
    assert ours["predicted_seconds"] <= 1.05 * theirs["predicted_seconds"]
