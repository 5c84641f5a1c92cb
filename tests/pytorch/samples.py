"""Runs torch's own operator samples through the back end, beside eager."""

import contextlib
import functools
import itertools
import random
import warnings
from collections import defaultdict

import torch
from pytorch.eager import layouts
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tkdsl.torch.backend.decompositions import decompositions
from tkdsl.torch.backend.translation import is_supported, rule_for

aten = torch.ops.aten
FOR_INFERENCE = {  # in training, these run otherwise
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
    aten.max_pool1d.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
}
ONLY_WITH_OTHERS = {aten.clone.default, aten._to_copy.default, aten.zeros.default, aten.new_zeros.default}
DECOMPOSED = set(decompositions())
SAMPLES_PER_GRAPH = 8
OTHER_DTYPES = torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool
LEAVE_TIES_OPEN = {"topk", "sort", "argsort"}  # and samples in those dtypes have ties
TRUE = torch.tensor(True)  # a kernel needs a tensor to read, which `arange` and `full` lack
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def tensors_in(items):
    return [item for item in tree_leaves(items) if isinstance(item, torch.Tensor)]


class Watcher(TorchDispatchMode):
    """Notes the ops that eager runs, and those of them that the back end translates or decomposes."""

    def __init__(self):
        super().__init__()
        self.ops, self.known = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        if (op in DECOMPOSED or rule_for(op)) and all(map(is_supported, tensors_in(args))):
            self.known.add(op)
        return op(*args, **kwargs or {})


def kind_of(function, sample):
    """How a sample concerns the back end, judged by the ops that eager runs. None if torch would run it all anyway."""
    (args, kwargs), forward, backward = tree_map_only(torch.Tensor, copied, sample), Watcher(), Watcher()
    try:
        with forward:
            results = function(*args, **kwargs)
        if ends := [x for x in tensors_in(results) if x.requires_grad]:
            weights = list(map(torch.ones_like, ends))
            with backward:
                torch.autograd.backward(ends, weights)
    except Exception:
        return "raises" if forward.known else None
    if forward.ops & FOR_INFERENCE and not ends:
        return "pools or attends"
    if forward.known and all(op.is_view for op in forward.ops) and isinstance(args[0], torch.Tensor):
        return "views"
    for kind, watcher in (("computes", forward), ("differentiates", backward)):
        if any(not op.is_view and op not in ONLY_WITH_OTHERS for op in watcher.known):
            return kind
    return "computes" if forward.known and forward.ops <= ONLY_WITH_OTHERS else None


def copied(x):
    """With its strides, which `clone` keeps only for a dense tensor."""
    if x.layout is not torch.strided:
        return x.detach().clone().requires_grad_(x.requires_grad)
    twin = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return twin.requires_grad_(x.requires_grad)


def program_for(function, is_view):
    """Calls `function` on each of several samples. An op alone may be left to torch, where it is as fast, so it gets
    neighbours to fuse with."""

    def one(args, kwargs):
        results = function(*args, **kwargs)
        inner = function(args[0] * 1, *args[1:], **kwargs) if is_view else results
        listed = inner if isinstance(inner, tuple | list) else [inner]
        return results, [x.detach() * TRUE for x in listed if isinstance(x, torch.Tensor) and x.layout is torch.strided]

    return lambda samples: [one(args, kwargs) for args, kwargs in samples]


def outcome(program, samples):
    """The arguments after a call, the results, the neighbours' results, and the gradients."""
    samples = tree_map_only(torch.Tensor, copied, samples)
    torch.default_generator.manual_seed(0)
    results, fused = zip(*program(samples))
    leaves, ends = ([x for x in tensors_in(items) if x.requires_grad] for items in (samples, results))
    gradients = ()
    if leaves and ends:
        weights = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x.dtype) for x in ends]
        gradients = torch.autograd.grad(ends, leaves, weights, allow_unused=True, materialize_grads=True)
    return samples, results, fused, gradients


def in_float64(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.dtype in TOLERANCES else x


def assert_as_accurate(found, wanted, exact):
    """Each tensor is close to eager's, or about as close to the float64 result as eager's is."""
    for i, (ours, theirs) in enumerate(zip(tensors_in(found), tensors_in(wanted), strict=True)):
        if not (tolerance := TOLERANCES.get(theirs.dtype)) or theirs.layout is not torch.strided or not theirs.numel():
            assert_close(ours, theirs, equal_nan=True)
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        slack = tolerance * max(1, theirs.detach().nan_to_num(0, 0, 0).abs().max().item())
        if not torch.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True):
            truth = tensors_in(exact())[i].detach()
            slack += 4 * (theirs.detach() - truth).nan_to_num(0, 0, 0).abs().max().item()
            assert_close(ours.double(), truth.to(ours.dtype).double(), rtol=0, atol=slack, equal_nan=True)


def _compare(program, samples, **options):
    torch.compiler.reset()
    compiled = torch.compile(program, dynamic=False, **options)
    try:
        wanted = outcome(program, samples)
    except Exception:
        try:
            outcome(compiled, samples)
        except Exception:
            return
        raise AssertionError("only eager raises") from None
    found = outcome(compiled, samples)
    exact = functools.cache(lambda: outcome(program, tree_map_only(torch.Tensor, in_float64, samples)))
    assert_as_accurate(found, wanted, exact)
    assert layouts(found[:2]) == layouts(wanted[:2])


def check_samples(function, kind, samples):
    """Compiles samples of one kind as one graph, compares them with eager, and tells what became of each."""
    program, reports = program_for(function, kind == "views"), []
    try:
        _compare(program, samples, backend="tkdsl", options={"report": reports.append})
    except Exception:
        if len(samples) > 1:
            return [verdict for sample in samples for verdict in check_samples(function, kind, [sample])]
        try:
            _compare(program, samples, backend="eager")
        except Exception:
            return [["differs before any back end sees it"]]
        raise
    if kind == "raises":
        return [["raises"]]
    kernels = [kernel for report in reports for kernel in report.kernels]
    left = {pair for report in reports for pair in report.left}
    assert not [kernel.failure for kernel in kernels if kernel.failure]
    if any(why.startswith("DynamicOutputShapeException") for _, why in left):
        return [["torch cannot trace its gradient"]] * len(samples)
    assert not [(op, why) for op, why in left if op == "a whole graph" or why.startswith("eager refuses")]
    return [["compiled" if kernels else "no kernel", *left, *{op for x in kernels for op in x.ops}]] * len(samples)


def batches(function, cases):
    """The names of the cases that concern the back end, in groups that can share a graph, with their kinds."""
    by_kind = defaultdict(list)
    for name, sample in cases.items():
        by_kind[kind_of(function, sample)].append(name)
    for kind, names in by_kind.items():
        count = 1 if kind == "raises" else SAMPLES_PER_GRAPH
        for start in range(0, len(names) if kind else 0, count):
            yield kind, names[start : start + count]


def transposed(x):
    """The same values, with the axes the other way round in memory."""
    order = list(reversed(range(x.dim())))
    is_dense = x.layout is torch.strided
    return x.detach().permute(order).contiguous().permute(order).requires_grad_(x.requires_grad) if is_dense else x


def cases_of(info):
    """By name: all of an `OpInfo`'s float32 samples and error cases, and a seeded few in other dtypes and layouts."""
    choose, cases = random.Random(info.full_name).choice, {}

    def samples(dtype, trains=False, most=None):
        """Torch cannot make some samples in dtypes that their op does not support."""
        torch.default_generator.manual_seed(0)
        tolerated = () if dtype in supported else (Exception,)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(*tolerated):
            made = info.sample_inputs_func(info, "cpu", dtype, trains)  # `sample_inputs` spends far longer on its stack
            return [((x.input, *x.args), x.kwargs) for x in itertools.islice(made, most)]
        return []

    supported = info.supported_dtypes("cpu")
    ordinary = samples(torch.float32, info.supports_autograd) if torch.float32 in supported else []
    cases |= {f"float32 {i}": arguments for i, arguments in enumerate(ordinary)}
    if any(kind_of(info.op, tree_map_only(torch.Tensor, torch.detach, x)) == "pools or attends" for x in ordinary[:8]):
        cases |= {f"inference {i}": arguments for i, arguments in enumerate(samples(torch.float32))}
    if matrices := [
        arguments for arguments in ordinary if any(sum(n > 1 for n in x.shape) > 1 for x in tensors_in(arguments))
    ]:
        cases["transposed"] = tree_map_only(torch.Tensor, transposed, choose(matrices))
    for dtype in () if info.name in LEAVE_TIES_OPEN else OTHER_DTYPES:
        if others := [
            arguments for arguments in samples(dtype, most=24) if all(x.numel() > 1 for x in tensors_in(arguments)[:1])
        ]:
            cases[str(dtype).removeprefix("torch.")] = choose(others)
    for i, error in enumerate(info.error_inputs_func(info, "cpu") if info.error_inputs_func else ()):
        cases[f"error {i}"] = (error.sample_input.input, *error.sample_input.args), error.sample_input.kwargs
    return cases
