"""Kernels in PyTorch, and `torch.compile(model, backend="tkdsl")`. A call on tensors imports this when it has to."""

from tkdsl.torch.operators import operator
from tkdsl.torch.report import Report, explain

__all__ = ["Report", "explain", "operator"]
