"""How a schedule's decisions about an online softmax change the work of its loop."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.core import Op
from tkdsl.lowering.gpu.scheduler.footprint import Footprint
from tkdsl.lowering.gpu.scheduler.op_costs import Work
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.schedule import EIGHTHS, Schedule

LONG_LOOP = 24  # iterations, after which a softmax's running maximum rarely changes
SLACK_LOOP = 4  # the same for an anchor with slack, which mostly moves in the first
RESCALING_SHARE = 1 / 16  # of a loop's iterations, with slack
RANGE_REDUCTION = 4  # a polynomial's other operations on the FMA lanes, which take no less time in pairs
OTHER_INSTRUCTIONS = 2  # to clamp and to shift, which pairs leave time for


def skips_rescaling(trips: float, has_slack: bool) -> bool:
    """Whether a warp so often finds all its factors to be 1 that the test pays."""
    return trips > (SLACK_LOOP if has_slack else LONG_LOOP)


def move_to_polynomials(
    work: Work, ops: Sequence[Op], footprint: Footprint, schedule: Schedule, machine: Machine
) -> None:
    if not schedule.polynomial:
        return
    degrees = footprint.analysis.polynomial_degrees
    for op in (op for op in ops if op in degrees):
        elements = footprint.elements(op.result) * footprint.copies(op.result) * schedule.polynomial / EIGHTHS
        each = degrees[op] + RANGE_REDUCTION + (0 if machine.paired_floats else OTHER_INSTRUCTIONS)
        work["special"] -= elements / machine.special_lanes
        work["alu"] += elements * (each - 1) / machine.lanes
