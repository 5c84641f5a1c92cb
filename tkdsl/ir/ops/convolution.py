"""Convolution and its two gradients, as one op. `lowering/convolution/` expands it, so no back end meets it.

A convolution relates an input `[B, C, ...]`, a weight `[F, C / groups, ...]` and an output `[B, F, ...]`. Each of the
three is a sum of products of the other two, so the op's gradients are again the op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tkdsl.ir.builder import Builder
from tkdsl.ir.core import Op, Shape, Tensor, Value
from tkdsl.ir.ops import ARRAY_ONLY, OPS, TF32_BITS, Measure, OpDef, accumulator_dtype
from tkdsl.ir.records import record
from tkdsl.ir.sizes import Size

T = TypeVar("T")
INPUT, WEIGHT, OUTPUT = range(3)


@record
@dataclass(frozen=True)
class Sliding:
    """Along one axis, tap `t` of output `o` meets the input at `o * stride + t * dilation - padding`."""

    taps: int
    stride: int
    dilation: int
    padding: int


def convolution(
    builder: Builder, gives: int, operands: Sequence[Value], shape: Shape, axes: Sequence[Sliding], **options: Any
) -> Value:
    """`operands` are the two arrays that it does not give, in order. `options` has `groups`, and maybe `precision`."""
    type = Tensor(accumulator_dtype(operands[0]), shape)
    return builder.value("conv", operands, type, gives=gives, sliding=tuple(axes), **options)


def in_roles(op: Op, operands: Sequence[T], result: T) -> list[T]:
    """What stands for the input, the weight and the output."""
    return [*operands[: op["gives"]], result, *operands[op["gives"] :]]


def multiply_adds(op: Op) -> Size:
    _, weight, output = in_roles(op, op.operands, op.result)
    return math.prod(output.shape) * math.prod(weight.shape[1:])


def _fits(op: Op) -> bool:
    x, w, y = (value.shape for value in in_roles(op, op.operands, op.result))
    has_window = w[2:] == tuple(axis.taps for axis in op["sliding"]) and len(x) == len(w) == len(y)
    return has_window and (x[0], x[1], w[0]) == (y[0], w[1] * op["groups"], y[1])


def _meaning(op: Op, measure: Measure, *operands: Any) -> Any:
    if op.attributes.get("precision") == "tf32":
        operands = tuple((np.asarray(x).view(np.uint32) & np.uint32(TF32_BITS)).view(np.float32) for x in operands)
    result = np.zeros([measure(size) for size in op.result.shape], op.result.dtype)
    x, w, y = in_roles(op, [array.astype(result.dtype) for array in operands], result)
    axes, groups, pixels = op["sliding"], op["groups"], math.prod(y.shape[2:])
    ends = (max(a.padding + n, m * a.stride + a.taps * a.dilation) for a, n, m in zip(axes, x.shape[2:], y.shape[2:]))
    padded: Any = np.zeros((*x.shape[:2], *ends), x.dtype)
    inside = padded[(..., *(slice(axis.padding, axis.padding + n) for axis, n in zip(axes, x.shape[2:])))]
    inside[...] = x
    outputs = y.reshape(len(y), groups, len(w) // groups, pixels)
    for tap in np.ndindex(w.shape[2:]):
        starts = (t * axis.dilation for t, axis in zip(tap, axes))
        met = padded[(..., *(slice(at, at + n * a.stride, a.stride) for at, n, a in zip(starts, y.shape[2:], axes)))]
        inputs = met.reshape(len(x), groups, w.shape[1], pixels)
        weights = w[(..., *tap)].reshape(groups, len(w) // groups, w.shape[1])
        if op["gives"] == INPUT:
            met += (weights.swapaxes(1, 2) @ outputs).reshape(met.shape)
        elif op["gives"] == WEIGHT:
            w[(..., *tap)] = (outputs @ inputs.swapaxes(2, 3)).sum(0).reshape(w.shape[:2])
        else:
            outputs += weights @ inputs
    return inside if op["gives"] == INPUT else result


# {gives, sliding, groups}, and optionally {precision}. The input is 0 outside its bounds. Dtypes are those of `dot`.
OPS["conv"] = OpDef(_fits, meaning=_meaning, stages=ARRAY_ONLY)
