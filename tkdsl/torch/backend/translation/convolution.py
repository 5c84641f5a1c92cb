"""Convolutions, their gradients, and the batch norm that folds into their epilogues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import tkdsl as tk
from tkdsl.ir.ops.convolution import INPUT, OUTPUT, WEIGHT, Sliding
from tkdsl.language.library.convolution import convolved
from tkdsl.language.library.support import fixed
from tkdsl.language.scope import builtin
from tkdsl.torch.backend.formulas import NO_FORM, Formula, Kind, Untranslatable, helper
from tkdsl.torch.backend.sizes import Node, value_of
from tkdsl.torch.backend.translation.casts import cast, literal, wide
from tkdsl.torch.backend.translation.editing import items_of
from tkdsl.torch.backend.translation.operands import Operands, rank_of, tuple_text
from tkdsl.torch.backend.translation.rules import aten, rule


def uses_tf32(x: Node) -> bool:
    """As cuDNN does by default."""
    is_allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"
    return bool(value_of(x).is_cuda and value_of(x).dtype is torch.float32 and is_allowed)


def _dtype_of(*arrays: Node | None) -> Any:
    dtype, *others = {value_of(x).dtype for x in arrays if x is not None}
    if others or not dtype.is_floating_point:
        raise Untranslatable(NO_FORM)
    return dtype


def _settings(rank: int, *given: Sequence[Any]) -> list[tuple[int, ...]]:
    if not all(isinstance(number, int) for setting in given for number in setting):
        raise Untranslatable("a stride, a dilation or a padding has no fixed size")
    return [tuple(setting) * rank if len(setting) == 1 else tuple(setting) for setting in given]


@rule(aten.convolution.default, asks_eager=False)
def _convolution(node: Node, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Formula:
    stride, padding, dilation, transposed, output_padding, groups = settings
    operands, dtype = Operands(), _dtype_of(x, weight, bias)
    *geometry, extra, (groups, *_) = _settings(rank_of(x) - 2, stride, padding, dilation, output_padding, [groups])
    arguments = [*map(operands, (x, weight, bias)), *map(str, geometry), str(groups)]
    if transposed:
        arguments.append(f"transposed=True, output_padding={extra}")
    if uses_tf32(x):
        arguments.append('precision="tf32"')
    text = cast(f"tk.conv({', '.join(arguments)})", wide(dtype), dtype)
    return Formula(Kind.WINDOW, text, operands, interleaves=transposed and max(geometry[0]) > 1)


@helper
@builtin
def convolution_gradient(of_weight: bool, g: Any, x: Any, weight: Any, transposed: bool, *settings: Any) -> Any:
    """Of the input or of the weight. It reads only the shape of that one."""
    *geometry, groups, precision = settings
    window = [fixed(size, "the weight's shape") for size in weight.shape]
    axes = list(map(Sliding, window[2:], *geometry))
    arrays = [g, weight, x] if transposed else [x, weight, g]
    gives = WEIGHT if of_weight else OUTPUT if transposed else INPUT
    shape = arrays.pop(gives).shape
    return convolved(gives, arrays, shape, axes, groups, precision)


@rule(aten.convolution_backward.default, asks_eager=False)
def _convolution_backward(node: Node, g: Node, x: Node, weight: Node, bias_sizes: Any, *settings: Any) -> Formula:
    stride, padding, dilation, transposed, _, groups, _ = settings
    dtype, rank = _dtype_of(g, x, weight), rank_of(x)
    *geometry, (groups, *_) = _settings(rank - 2, stride, dilation, padding, [groups])
    rest = ", ".join(map(repr, (transposed, *geometry, groups, "tf32" if uses_tf32(x) else None)))
    texts = [f"convolution_gradient({of_weight}, {{0}}, {{1}}, {{2}}, {rest})" for of_weight in (False, True)]
    texts.append(f"tk.sum({{0}}, {(0, *range(2, rank))})")
    used = dict(items_of(node))
    results = (cast(text, wide(dtype), dtype) if i in used else "None" for i, text in enumerate(texts))
    return Formula(Kind.WINDOW, tuple_text(results), [g, x, weight])


@helper
def normalized(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: Any) -> Any:
    """Batch norm in inference. Each channel's factors are multiplied together first."""
    dtype, channels = tk.result_type(x.dtype, tk.float32), (..., *[None] * (x.ndim - 2))
    scale = 1 / tk.sqrt(variance.astype(dtype) + eps)
    scale = scale if weight is None else scale * weight.astype(dtype)
    result = (x.astype(dtype) - mean.astype(dtype)[channels]) * scale[channels]
    return (result if bias is None else result + bias.astype(dtype)[channels]).astype(x.dtype)


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(node: Node, x: Node, *arguments: Any) -> Formula:
    *vectors, _, eps = arguments
    if any(position for position, _ in items_of(node)):
        raise Untranslatable(NO_FORM)
    operands = Operands()
    text = f"(normalized({', '.join(map(operands, (x, *vectors)))}, {literal(eps)}),)"
    return Formula(Kind.POINTWISE, text, operands)
