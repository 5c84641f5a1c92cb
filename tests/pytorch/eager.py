"""Compares the back end's results with eager torch's."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only


class Compiled:
    def __init__(self, function, **options):
        self.reports = []
        self.run = torch.compile(
            function, backend="tkdsl", fullgraph=True, options={"report": self.reports.append}, **options
        )

    def __call__(self, *args):
        results = self.run(*args)
        assert "a whole graph" not in self.left and not any(kernel.failure for kernel in self.kernels)
        return results

    @property
    def kernels(self):
        return [kernel for report in self.reports for kernel in report.kernels]

    @property
    def left(self):
        return {op.removeprefix("aten.") for report in self.reports for op, _ in report.left}


def layouts(tensors):
    """The strides that matter, and which tensors share memory."""
    tensors = [x for x in tree_leaves(tensors) if isinstance(x, torch.Tensor) and x.numel()]
    tensors = [x for x in tensors if x.layout is torch.strided]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [([s for s, n in zip(x.stride(), x.shape) if n > 1], storages.index(at)) for x, at in zip(tensors, storages)]


def assert_like_eager(function, *args, compiled=None, tolerance=1e-4, **options):
    compiled, theirs = compiled or Compiled(function, **options), tree_map_only(torch.Tensor, torch.clone, args)
    ours = copy.deepcopy(theirs)
    with torch.no_grad():
        torch.manual_seed(1)
        wanted = theirs, function(*theirs)
        torch.manual_seed(1)
        found = ours, compiled(*ours)
    assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert layouts(found) == layouts(wanted)
    return compiled


def assert_trains_like_eager(function, *args, tolerance=1e-4, **options):
    """The results agree, and so do the gradients by every float argument."""
    compiled, outcomes = Compiled(function, **options), []
    for run in (function, compiled):
        inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in args]
        torch.manual_seed(1)
        results = run(*inputs)
        ends = [x for x in tree_leaves(results) if x.requires_grad]
        weights = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x.dtype) for x in ends]
        outcomes.append((results, torch.autograd.grad(ends, [x for x in inputs if x.requires_grad], weights)))
    assert_close(outcomes[1], outcomes[0], rtol=tolerance, atol=tolerance, equal_nan=True)
    assert not any(kernel.failure for kernel in compiled.kernels)
    return compiled
