"""Kernels in PyTorch. A call on tensors imports this package when it has to, and enters at `calls`.

`operators` and `shapes` register custom ops, `autograd` and `gradients` differentiate them, `vmap` batches them,
`tracing` and `guards` serve Dynamo, `lists` takes lists of tensors, `exporting` stores kernels in exported programs,
and `backend/` is `torch.compile(model, backend="tkdsl")`, which `report` describes.
"""

from tkdsl.torch import exporting  # noqa: F401  (for the operators that saved programs name)
from tkdsl.torch.operators import operator
from tkdsl.torch.report import Report, explain

__all__ = ["Report", "explain", "operator"]
