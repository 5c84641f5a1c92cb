"""What is compiled for lists, how often, and what is refused."""

import math

import adamw
import demo
import numpy as np
import pytest
from lists import kernels
from lists.kernels import agrees, arrays
from support import require

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.backends.interface import View, row_major
from tkdsl.lowering.pass_manager import observe_passes


def test_other_lengths_and_shapes_compile_nothing():
    kernel, passes = tk.kernel(kernels.clipped_step), []
    agrees(kernels.clipped_step, "cpu", (arrays(0, [(3, 4)] * 3), arrays(1, [(3, 4)] * 3), 0.1, 1.0), kernel)
    shapes = [(1 + i % 7,) * (1 + i % 4) for i in range(300)] + [(70_000,)]
    with observe_passes(lambda name, _: passes.append(name)):
        agrees(kernels.clipped_step, "cpu", (arrays(0, shapes), arrays(1, shapes), 0.2, 3.0), kernel)
    assert passes == []


def test_a_repeated_call_sees_new_arrays_numbers_and_overlaps():
    kernel = tk.kernel(kernels.momentum)
    for seed in range(2):
        agrees(kernels.momentum, "cpu", (arrays(seed), arrays(5), arrays(6), 0.1 + seed), kernel)

    def chained(is_chained):
        a, b, c, d = arrays(0, [(4,)] * 4)
        return [a, b], [c, a if is_chained else d], [a * 0, b * 0], 1.0

    for is_chained in (False, True, False):
        agrees(kernels.momentum, "cpu", lambda is_chained=is_chained: chained(is_chained), kernel)


def test_assertions_are_checked_on_every_call_before_anything_runs():
    @tk.kernel
    def scale(xs, factor):
        assert factor > 0
        for x in xs:
            assert len(x) < 5
            x *= factor

    xs = [np.ones(2), np.ones(3)]
    scale.on("interpreter")(xs, 2.0)
    for arguments, message in [((xs, -1.0), "factor > 0"), (([*xs, np.ones(9)], 2.0), r"len\(x\) < 5")]:
        with pytest.raises(tk.ArgumentError, match=message):
            scale.on("interpreter")(*arguments)
    assert xs[0].tolist() == [2, 2]


def stand_ins(shapes, count):
    places = iter(range(1, 1 + count * len(shapes)))
    return [[View(None, next(places) << 32, tk.float32, x, row_major(x)) for x in shapes] for _ in range(count)]


@pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning")
def test_gpt2_steps_in_one_launch_whose_blocks_follow_the_elements():
    shapes = adamw.gpt2_shapes()
    (launch,) = adamw.adamw.compile_for(*stand_ins(shapes, 4), 0.1, 1).report.to_dict()["launches"]
    (tile,) = launch["schedule"]["tiles"].values()
    assert len(shapes) == 148 and launch["starts"] == 1
    assert launch["blocks"] == sum(-(-math.prod(shape) // tile) for shape in shapes)
    (launch,) = adamw.adamw.compile_for(*stand_ins(shapes * 7, 4), 0.1, 1).report.to_dict()["launches"]
    assert launch["starts"] == 3


def test_norms_give_short_members_one_block_and_long_ones_the_whole_gpu():
    kernel = tk.kernel(kernels.lamb)
    for shapes, least, most in [([(768,)] * 100, 100, 100), ([(50257, 768)], 132, 10_000)]:
        launches = kernel.compile_for(*stand_ins(shapes, 2), 0.1).report.to_dict()["launches"]
        assert len(launches) <= 2 and all(x["starts"] == 1 and least <= x["blocks"] <= most for x in launches)


@pytest.mark.thorough
def test_the_simulator_runs_many_members_in_one_launch():
    require("cupy")
    with sim.recording() as records:
        adamw.adamw.on("sim")(*adamw.inputs(demo.Draw(), layers=3))
    assert len(records) == 1


@pytest.mark.thorough
def test_signatures_spell_lists_and_tuples():
    built = tk.kernel(kernels.clipped_step).compile("[f32[M, N=64]] * 300, [f32[M, N]] * 300, f32, f32", arch="sm_80")
    assert "launches started: 3" in str(built.report).splitlines()[-1] and "__grid_constant__" in built.source
    with pytest.raises(tk.ArgumentError, match="no C launcher"):
        _ = built.header
    assert "_launch(" in tk.kernel(lambda pair: tk.add(*pair)).compile("(f32[N], f32[N])").header


def carried(xs):
    y = xs[0]
    for x in xs:
        y = tk.tanh(y + x)
    return y


def first_two(xs):
    return xs[0] + xs[7]


def read_only():
    return [np.ones(3), np.broadcast_to(np.ones(3), 3)]


ONES = [np.ones(3, np.float32)]
REFUSED = [
    (carried, (ONES * 100,), tk.CompileError, r"(?s)`y` is carried.*100 members.*tk.tanh\(y \+ x\)"),
    (first_two, (ONES * 3,), tk.ArgumentError, r"(?s)`xs` has no member 7.*xs\[7\]"),
    (kernels.lamb, (ONES * 3, ONES * 2, 1.0), tk.ArgumentError, r"(?s)`params` has 3, `updates` has 2.*zip\("),
    (kernels.lamb, (ONES * 3, [], 1.0), tk.ArgumentError, "differ in length"),
    (kernels.lamb, (arrays(0, [(3,), (4,)]), arrays(0, [(3,), (2,)]), 1.0), tk.ArgumentError, "4 and 2|2 and 4"),
    (kernels.lamb, (read_only(), [np.ones(3)] * 2, 1.0), tk.ArgumentError, r"`params\[1\]`, which is read-only"),
    (kernels.lamb, ([ONES], ONES, 1.0), tk.ArgumentError, r"`params\[0\]` must be an array"),
    (kernels.lamb, (iter(ONES), ONES, 1.0), tk.ArgumentError, r"pass `list\(params\)`"),
    (kernels.lamb, (ONES, [ONES[0][::-1]], 1.0), tk.ArgumentError, r"`params\[0\]`, which overlaps `updates\[0\]`"),
]


@pytest.mark.parametrize("function, arguments, error, message", REFUSED)
def test_refusals(function, arguments, error, message):
    with pytest.raises(error, match=message):
        tk.kernel(function)(*arguments)
