"""Has a share of an online softmax's exponentials computed by polynomial, as in FlashAttention-4.

The ordinary lanes then relieve the special-function units. Those weights cannot overflow, and they end only in sums
whose last bits depend on the schedule anyway, so no two copies of a value can come to differ.
"""

from __future__ import annotations

from tkdsl.ir.core import Block
from tkdsl.lowering.gpu.peepholes.softmax_loops import SoftmaxLoop, softmax_loops
from tkdsl.lowering.schedule import Schedule


def degree_for(found: SoftmaxLoop) -> int:
    """Degree 4 is within 4e-6, which suits weights that are then rounded. Degree 5 is as exact as the instruction."""
    return 4 if found.formats and all(dtype.is_narrow_float for dtype in found.formats) else 5


def mark_polynomials(consumer: Block, schedule: Schedule) -> None:
    for found in softmax_loops(consumer) if schedule.polynomial else ():
        for op in found.weights:
            op.attributes.update(polynomial=schedule.polynomial, degree=degree_for(found))
