"""Prices the ops that torch's libraries may run faster than a kernel, even at the cost of splitting the call."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tkdsl.backends.cpu.llvm.native import host
from tkdsl.lowering.chip import HOPPER, Rates
from tkdsl.lowering.cpu.targets import Machine
from tkdsl.lowering.fusion.cost_model.array_costs import duration
from tkdsl.torch.backend.formulas import Formula, Kind
from tkdsl.torch.backend.sizes import Node, elements, hint_of, is_tensor, memory_order, nbytes, value_of
from tkdsl.torch.backend.translation.sampling import BILINEAR

aten = torch.ops.aten

# Two calls in place of one, torch's own call, and the tensors that pass between them.
SPLIT_SECONDS = {"cpu": 10e-6, "cuda": 40e-6}
# Measured for each element on one core of the host: a kernel's seconds, and torch's.
FLOAT64_LIBM = 10e-9, 2e-9  # A kernel calls the C library for each lane, where torch has vector code.
ROW_PRODUCTS = {aten.prod: (1.4e-9, 0.15e-9), aten.cumprod: (2.3e-9, 1e-9)}  # A kernel carries the exponents apart.
BAGS = 0.55e-9, 0.2e-9  # Torch prefetches the rows.
PADS = 0.8e-9, 0.35e-9  # Torch copies the middle of each row whole, where a kernel permutes every vector.
BILINEAR_SAMPLES = 6e-9, 4e-9  # Torch works out the addresses once for all channels.
_PADS = {getattr(aten, f"{name}_pad{rank}d") for name in ("reflection", "replication") for rank in (1, 2, 3)}
_LIBM = {getattr(aten, name) for name in ("log10", "sin", "cos", "tan", "erf", "erfc", "pow")}


def faster_in_torch(formulas: Mapping[Node, Formula]) -> dict[Node, str]:
    """The reason for each such op."""
    found = {}
    for node, formula in formulas.items():
        if formula.kind is Kind.MATMUL:
            ours, theirs = _matmul_seconds(node, *formula.operands[:2])
        elif formula.kind is Kind.ATTENTION and isinstance(node.target, torch._ops.OpOverload):
            ours, theirs = _attention_seconds(node)
        elif measured := _measured(node, formula):
            count, each = measured
            ours, theirs = (count * seconds / host().cores for seconds in each)
            result = node if is_tensor(node) else next(iter(node.users))
            theirs += SPLIT_SECONDS["cpu"] if _stands_alone(result, formulas) else _split_seconds(result)
        else:
            continue
        if theirs < ours:
            found[node] = f"torch is predicted to take {duration(theirs)} with the split, and a kernel {duration(ours)}"
    return found


def _stands_alone(node: Node, formulas: Mapping[Node, Formula]) -> bool:
    """Whether a kernel would have nothing to fuse with it."""
    return not any(neighbour in formulas for neighbour in (*node.all_input_nodes, *node.users))


def _rates(node: Node) -> Rates:
    return HOPPER.rates if value_of(node).is_cuda else host().chip.rates


def _split_seconds(node: Node, *stored: Node) -> float:
    """What a kernel could have fused must now be written and read again."""
    return SPLIT_SECONDS[value_of(node).device.type] + 2 * max(map(nbytes, (node, *stored))) / _rates(node).memory


def _matmul_seconds(node: Node, a: Node, b: Node) -> tuple[float, float]:
    rates, left = _rates(node), value_of(a)
    rate = rates.tensor_cores if rates.tensor_cores and left.dtype.itemsize < 4 else rates.matmul
    arithmetic = elements(node) * hint_of(left.shape[-1]) / rate * max(left.dtype.itemsize // 4, 1)
    memory = (nbytes(a) + nbytes(b) + nbytes(node)) / rates.memory
    speed = _cublas_speed(left.dtype) if left.is_cuda else host_library_speed(left.dtype, host())
    return max(arithmetic, memory), max(arithmetic / speed, memory) + _split_seconds(node, a)


def _attention_seconds(node: Node) -> tuple[float, float]:
    """Torch's fused attention gains only by matrix units that a kernel would not use."""
    is_backward = "backward" in node.target.name()
    q, k = node.args[1:3] if is_backward else node.args[:2]
    like = value_of(q)
    if (like.dtype.itemsize < 4) == like.is_cuda:
        return 0, 0
    seconds = (5 if is_backward else 2) * elements(q) * hint_of(value_of(k).shape[2]) / _rates(q).matmul
    speed = _cublas_speed(like.dtype) if like.is_cuda else host_library_speed(like.dtype, host())
    return seconds, seconds / speed + _split_seconds(q)


def _cublas_speed(dtype: torch.dtype) -> float:
    """Over a kernel's, on a large matmul. Kernels multiply float32 and float64 without tensor cores."""
    if dtype is torch.float32:
        return 8 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 1.3
    return 2 if dtype is torch.float64 else 1


def host_library_speed(dtype: torch.dtype, machine: Machine) -> float:
    """The speed of torch's large matmuls over a kernel's. Kernels do not use AMX."""
    if dtype in (torch.bfloat16, torch.float16):
        return 4 if machine.has("amx-bf16" if dtype is torch.bfloat16 else "amx-fp16") else 1
    if torch.backends.mkl.is_available() and machine.cpu.startswith("znver"):
        return 0.5 if machine.vector_bytes == 64 else 1  # MKL does not use AVX-512 on AMD's processors.
    return 1.05


def _measured(node: Node, formula: Formula) -> tuple[int, tuple[float, float]] | None:
    """For an op that a kernel on the host is known to do slowly: its count of elements, and the two prices of each."""
    op, x = getattr(node.target, "overloadpacket", None), next(filter(is_tensor, formula.operands), None)
    if x is None or not value_of(x).is_cpu:
        return None
    if op in _LIBM and value_of(node).dtype is torch.float64:
        return elements(node), FLOAT64_LIBM
    if op in ROW_PRODUCTS and value_of(node).is_floating_point() and value_of(x).dim():
        is_along_rows = len(node.args) < 2 or node.args[1] % value_of(x).dim() == memory_order(x)[-1]
        return (elements(x), ROW_PRODUCTS[op]) if is_along_rows else None
    if op is aten.grid_sampler_2d and node.args[2] == BILINEAR and value_of(x).dtype is torch.float32:
        return elements(node), BILINEAR_SAMPLES
    if op in _PADS and memory_order(x)[-1] == value_of(x).dim() - 1:
        return elements(node), PADS
    if op in (aten._embedding_bag, aten._embedding_bag_forward_only):
        return elements(formula.operands[1]) * hint_of(value_of(x).shape[1]), BAGS
    return None
