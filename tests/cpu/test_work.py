"""What the loops leave out, read from the plan and the machine code instead of being timed."""

import numpy as np
import pytest
from cpu.kit import agrees, disassembled, planned, random

import tkdsl as tk
from tkdsl.lowering.cpu.scheduler.dynamic_tiles import dynamic_steps


def planned_ops(function, *args):
    return list(planned(function, *args).function.body.walk())


def softmax(x):
    return tk.softmax(x, -1)


def logsumexp(x):
    return tk.logsumexp(x, 0)


def attention(x):
    return tk.softmax(x @ x.mT, -1) @ x


@pytest.mark.parametrize(
    ("function", "shape"), [(softmax, (9, 1100)), (logsumexp, (40, 300)), (attention, (2, 197, 64))]
)
def test_sums_of_exponentials_stop_where_their_rows_do(function, shape):
    ops = planned_ops(function, random(shape))
    assert "mask" not in {op.name for op in ops}
    assert not any(isinstance(depth, int) for op in ops if op.name == "reduce" for depth in op["depth"])
    agrees(function, random(shape) / 4)


def test_reductions_that_share_an_array_share_a_loop():
    def distances(a, b, c):
        return ((a - b) ** 2).sum(1) - ((a - c) ** 2).sum(1)

    arrays = random((3, 50, 2000))
    (plan,) = planned(distances, *arrays).grids.values()
    nests = [step for steps in plan.steps.values() for step in steps if getattr(step, "reduced", ())]
    assert [sum(op.name == "reduce" for op in nest.ops) for nest in nests] == [2]
    agrees(distances, *arrays)


def test_scores_become_a_packed_operand_in_place():
    ((grid, plan),) = planned(attention, random((2, 700, 64))).grids.items()
    scores, values = (op for op in grid.walk() if op.name == "dot")
    weights = values.operands[plan.storage.layouts.vector_operand(values)]
    assert plan.scratch.buffers[scores.result] is plan.scratch.buffers[weights]


@pytest.mark.parametrize("level", ["avx512", "avx2"])
def test_a_maximum_uses_the_instruction_for_it(level, tmp_path):
    assert "vmaxps" in disassembled(tmp_path, level, tk.kernel(lambda x: x.max(1)), random((9, 1100)))


@pytest.mark.parametrize(
    "function", [lambda x, p: abs(x[..., None] - p).var(1), lambda x, p: abs(p - x[..., None]).var(1)]
)
def test_two_broadcasts_meet_along_the_axis_that_fills_a_vector(function):
    ((grid, plan),) = planned(function, random((256, 8192)), random((4,))).grids.items()
    assert {plan.storage.layouts[op.result] for op in grid.walk() if op.name == "abs" and op.result.rank == 3} == {2}


@pytest.mark.parametrize(("rows", "axis"), [(3, 1), (21, 0)])
def test_a_costly_scan_takes_a_row_in_each_lane_if_it_has_enough(rows, axis):
    function, x = lambda x: tk.cumprod(1 + x / 100, 1), random((rows, 700))
    for grid, plan in planned(function, x).grids.items():
        assert {plan.storage.layouts[op.results[0]] for op in grid.walk() if op.name == "scan"} == {axis}
    agrees(function, x)


def test_a_product_of_long_rows_keeps_numpys_order():
    x = np.tile(np.float32([[1e30], [1e-30]]), (3, 20, 600)) * random((3, 40, 600))
    assert "scan" not in {op.name for op in planned_ops(lambda x: x.prod(1), x)}
    np.testing.assert_array_equal(tk.kernel(lambda x: x.prod(1))(x), x.prod(1))


def test_threads_can_share_a_few_rows_one_by_one():
    (grid,) = planned(lambda x: tk.softmax(x, -1), random((6, 1000))).grids
    assert [span.divisor for span, _ in dynamic_steps(grid).values()] == [1]


def test_a_vector_for_each_channel_does_not_make_tiles_cross_the_images():
    ops = planned_ops(lambda x, scale: x * scale[:, None, None], random((2, 40, 50, 60)), random((40,)))
    assert sorted(op.result.rank for op in ops if op.name == "load") == [0, 2]


def test_a_table_may_have_one_value_throughout():
    agrees(lambda labels: tk.broadcast_to(tk.float32(2), (10,))[labels].sum(), np.arange(300) % 10)


def test_short_axes_of_rows_make_one_tall_matmul():
    function, args = lambda x, w: x.transpose(1, 0, 2) @ w, (random((7, 9, 300)), random((300, 200)))
    assert all(op.result.type.static_shape[0] > 32 for op in planned_ops(function, *args) if op.name == "dot")
    agrees(function, *args)
