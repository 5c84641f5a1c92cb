"""Reverse-mode automatic differentiation of the array stage. The result is fused like any other program.

forward_backward    the entry point: builds both functions, and chooses what to save and what to rematerialize
saved_matmuls       chooses the large matmuls that are quicker to save than to repeat
primal              activity analysis of the original function, and the errors for what has no gradient
reverse_mode        the backward pass, with a vector-Jacobian product (VJP) rule for each op
derivatives         the derivatives of elementwise ops
data_movement       the VJPs of loads, slices and gathers
scans               the VJP of a scan, which is a scan in the opposite direction
rounded_results     lowers the precision of a solve's gradient, where only 16-bit matmuls use the solution
norms               finds norms, whose subgradient at 0 is 0
normalizers         factors the sum of a softmax out of its gradient
shift_invariance    finds maxima that need no gradient, such as the one that softmax subtracts
one_hot_sums        matches sums that select one element of a row, and builds argmax masks
atomics             refuses the gradients that depend on what an atomic returned
complex_arrays      differentiates each complex array as a pair of real ones
loops/              gradients through loops, grids and branches
"""

from tkdsl.lowering.autodiff.forward_backward import Gradient, differentiate
from tkdsl.lowering.autodiff.primal import NotDifferentiable

__all__ = ["Gradient", "NotDifferentiable", "differentiate"]
