"""Reverse-mode differentiation of loop-free functions, from IR to IR. Fusion treats the result like any program."""

from tkdsl.lowering.gradients.functions import Gradient, differentiate
from tkdsl.lowering.gradients.primal import NotDifferentiable

__all__ = ["Gradient", "NotDifferentiable", "differentiate"]
